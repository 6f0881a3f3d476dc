"""An ATen call's arguments, as the lifters ask for them."""

import math
from typing import Any

import torch

from rewritelang.backends.fx.io.source import Source, first_inputs, recorded
from rewritelang.backends.fx.ops.calls import Call
from rewritelang.backends.fx.ops.traits import VIEW_COPIES
from rewritelang.backends.fx.types.tensors import dtype_name
from rewritelang.ir import Constant, Dim, Graph, Node, Number, Shape, Unknown, Value, dtypes
from rewritelang.ir.constant import HALVES
from rewritelang.ir.types import need

# Arguments that don't bear on the result, with the values for which that is so.
_ANY = None
_IRRELEVANT: dict[str, tuple[Any, ...] | None] = {
    "cudnn_enable": _ANY, "cudnn_enabled": _ANY, "momentum": _ANY, "non_blocking": _ANY,
    "exponential_average_factor": _ANY, "implicit": _ANY, "path": _ANY, "copy": _ANY,
    "pin_memory": (False,), "layout": (torch.strided,),
    "memory_format": (torch.contiguous_format, torch.preserve_format),
}  # fmt: skip
# Beside a half-precision tensor these may keep a Python number in float32; others round it first.
_KEEP_NUMBERS = ("add", "sub", "subtract", "rsub", "pow")
_KEEP_SECOND = ("mul", "multiply", "div", "divide", "true_divide", "floor_divide")


class Arguments:
    """Remembers which were asked for. Asking for one of an unexpected form raises `Unknown`."""

    def __init__(self, node: Node, graph: Graph, source: Source) -> None:
        call: Call = node.attrs
        assert call.schema is not None
        self.node = node
        self.graph = graph
        self.source = source
        self.name = VIEW_COPIES.get(call.name, call.name)
        self.result = node.outputs[0]
        self._schema = call.schema
        self._values = call.named(node.inputs)
        self._asked: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> Any:
        value = self.raw(name)
        takes_tensors = name in self._schema.tensor_names
        for item in value if isinstance(value, list) else (value,):
            if isinstance(item, Value):
                need(takes_tensors and item.is_tensor)
            elif item is not None:
                need(not takes_tensors and not isinstance(item, complex))
        return value

    def raw(self, name: str) -> Any:
        value = self._values[name]
        self._asked.add(name)
        return value

    def get(self, name: str, otherwise: Any = None) -> Any:
        return self[name] if name in self._values else otherwise

    @property
    def x(self) -> Value:
        """The first argument."""
        return self[self._schema.names[0]]

    def all_understood(self) -> bool:
        if len(self._asked) == len(self._values):
            return True
        for index, (name, value) in enumerate(self._values.items()):
            if name not in self._asked and not self._schema.is_default(index, value):
                harmless = _IRRELEVANT.get(name, ())
                if harmless is not _ANY and value not in harmless:
                    return False
        return True

    def size(self, name: str, otherwise: Any = None) -> Dim:
        given = self.raw(name)
        return otherwise if given is None else _size(given)

    def sizes(self, name: str) -> Shape:
        given = self.raw(name)
        if isinstance(given, Value):
            if given.contents is None or given.contents.ndim != 1:
                raise Unknown
            return tuple(given.contents)
        return tuple(map(_size, given))

    def ints(self, name: str, count: int) -> tuple[int, ...]:
        """One for each spatial axis."""
        given = self[name]
        given = [given] if isinstance(given, int) else given
        return tuple(given * count if len(given) == 1 else given)

    def operands(self, *names: str) -> list[Value]:
        """Tensors, with numbers as literals of their dtype."""
        given = [self.raw(name) for name in names]
        tensors = [each for each in given if isinstance(each, Value)]
        for each in tensors:
            need(each.is_tensor)
        if len(tensors) == len(given):
            return tensors
        dtype = tensors[0].dtype if tensors else self.result.dtype
        values = []
        for place, each in enumerate(given):
            if not isinstance(each, Value):
                is_kept = self.name in _KEEP_NUMBERS or (place and self.name in _KEEP_SECOND)
                scalar = number(each, dtype) if is_kept else element(each, dtype)
                each = self.graph.literal(scalar, str(dtype))
            values.append(each)
        return values

    def dtype(self, otherwise: str | None) -> str:
        """The dtype that the call asks for."""
        given = self.get("dtype")
        found = self.result.dtype or otherwise if given is None else dtype_name(given)
        if found is None:
            raise Unknown
        return found

    def require_same_device(self, as_tensor: Value | None = None) -> None:
        """For calls that take a device, or move their operand to that of another tensor."""
        if self.get("device") is None and as_tensor is None:
            return
        ends = recorded(first_inputs(self.node)[0]), recorded(self.result)
        if not self.source.exact or any(end is None for end in ends):
            raise Unknown
        need(ends[0].device == ends[1].device)


def number(given: Any, dtype: str | None) -> Number:
    """A Python number beside a tensor, if it neither promotes that nor overflows its dtype."""
    if not isinstance(given, Number) or dtype not in dtypes.COMPUTABLE:
        raise Unknown
    low, high = dtypes.limits(dtype)
    if dtype in dtypes.FLOATS:
        need(low <= given <= high or not math.isfinite(given))
        return float(given)
    need(isinstance(given, bool if dtype == "bool" else int) and low <= given <= high)
    return given if dtype == "bool" else int(given)


def element(given: Any, dtype: str | None) -> Number:
    """Likewise for one that torch rounds to the dtype."""
    scalar = number(given, dtype)
    return float(Constant.scalar(scalar, dtype).array()) if dtype in HALVES else scalar


def _size(given: Any) -> Dim:
    if isinstance(given, Value):
        if given.is_tensor or given.contents is None or given.contents.ndim:
            raise Unknown
        return given.contents.item()
    need(type(given) is int)
    return given
