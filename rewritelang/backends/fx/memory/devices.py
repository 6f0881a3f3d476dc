"""Which device each value is on. Neutral operators know of none, so rewrites are held to this."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import fx

from rewritelang.backends.fx.io.source import attribute
from rewritelang.backends.fx.types.tensors import CPU
from rewritelang.ir import Node, Value
from rewritelang.threads import exclusive

_MOVES = ("cpu", "cuda", "xpu", "to", "type_as")


class Devices:
    """Iterating gives the devices in use. Metadata is stale in a module that was moved since."""

    def __init__(self, module: fx.GraphModule | None) -> None:
        self._used: dict[torch.device, None] = {}
        self._homes: dict[Value, torch.device] = {}
        self._moved: dict[torch.device, torch.device] = {}
        for node in module.graph.find_nodes(op="get_attr") if module else ():
            was, held = node.meta.get("val"), attribute(module, node.target)
            if isinstance(was, torch.Tensor) and isinstance(held, torch.Tensor) and held.ndim:
                self._moved.setdefault(was.device, held.device)

    def __iter__(self) -> Iterator[torch.device]:
        return iter(self._used)

    def __len__(self) -> int:
        return len(self._used)

    @property
    def main(self) -> torch.device:
        """Where most of the work is done."""
        return _foremost(self._used) or CPU

    def of(self, value: Value | None) -> torch.device:
        return (value and self._home(value)) or self.main

    def as_recorded(self, device: torch.device) -> torch.device:
        """The device's name in the metadata, so that new entries are as stale as the others."""
        return next((was for was, now in self._moved.items() if now == device), device)

    def note(self, value: Value, held: Any) -> None:
        if isinstance(held, torch.Tensor):
            self._place(value, held.device)

    def note_example(self, value: Value, example: Any) -> None:
        if isinstance(example, torch.Tensor):
            self._place(value, self._moved.get(example.device, example.device))

    def follow(self, node: Node) -> None:
        """Place the outputs that have no example with the operands, or where the call says."""
        call, sources = node.attrs, [value for value in node.operands() if value.is_tensor]
        name = call.name or (call.target if isinstance(call.target, str) else "")
        device = _foremost(self._homes[value] for value in sources if value in self._homes)
        if (name in _MOVES or call.argument("device")) and node.op is None:
            device = _named_device(name, (*call.args, *call.kwargs.values()))
        for value in node.outputs:
            if device and value.is_tensor and value not in self._homes:
                self._place(value, device)

    def objection(self, old: Value, new: Value) -> str | None:
        """Torch lets indices and scalars come from the CPU, but not in every operator."""
        is_moot = len(self._used) == 1 and not is_absent(*self._used)
        if is_moot or (home := self._home(old)) is None:
            return None
        sources = [new]
        for value in sources:
            if value.is_tensor and self._home(value) not in (None, home):
                return "the replacement reads a tensor on another device"
            if value.const and value.const.native is None and is_absent(home):
                return f"a new constant can't be made on {home}, which this machine lacks"
            if value.is_tensor and value.producer and not value.producer.live:
                sources += [each for each in value.producer.operands() if each not in sources]
        return None

    def _home(self, value: Value) -> torch.device | None:
        """A new value is where the one is that it helped to replace."""
        origin = value.producer and value.producer.origin
        return self._homes.get(value) or (self._homes.get(origin.outputs[0]) if origin else None)

    def _place(self, value: Value, device: torch.device) -> None:
        self._homes[value] = device
        self._used[device] = None


def _foremost(devices: Iterable[torch.device]) -> torch.device | None:
    return min(devices, key=lambda device: device == CPU, default=None)


def _named_device(name: str, arguments: Iterable[Any]) -> torch.device | None:
    for given in (name, *arguments):
        if isinstance(given, str | torch.device):
            with suppress(RuntimeError):
                device = torch.device(given)
                return device if device == CPU or device.index is not None else None
    return None


@cache
def holds_data(device: torch.device) -> bool:
    """False for the meta device, and for one that this machine lacks."""
    try:
        torch.empty(1, device=device).cpu()
    except Exception:  # each kind of device has its own way to fail
        return False
    return True


@cache
def is_absent(device: torch.device) -> bool:
    return device.type != "meta" and not holds_data(device)


@contextmanager
def repeatable(devices: Iterable[torch.device]) -> Iterator[None]:
    """Seeded draws and full float32 precision, with the caller's settings back afterwards."""
    with exclusive, ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)
        for kind in {device.type for device in devices if device != CPU and holds_data(device)}:
            every = range(torch.get_device_module(kind).device_count())
            stack.enter_context(torch.random.fork_rng(every, device_type=kind))
            torch.manual_seed(0)
            # By default a GPU convolves with ten bits of precision, which no tolerance allows for.
            backends: Any = torch.backends
            for kernels in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul):
                stack.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
                kernels.fp32_precision = "ieee"
        yield
