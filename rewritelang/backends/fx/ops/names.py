"""The names under which rules know FX calls, and which of them a rule may write.

Nothing here imports a module or looks a rule's name up outside `torch.ops` and the registry.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

from rewritelang.backends.fx.ops.calls import Schema, overloads
from rewritelang.backends.fx.ops.spellings import aten_name

# Torch's own namespaces whose operators reach files, processes or Python objects.
_CLOSED_NAMESPACES = (
    "prim", "profiler", "export", "inductor", "debugprims", "symm_mem", "streams", "fsdp",
    "static_runtime", "_dtensor", "onnx", "onnx_symbolic",
)  # fmt: skip
_CLOSED_OPERATORS = ("from_file",)
_registered: dict[str, Callable[..., Any]] = {}


def register(name: str, function: Callable[..., Any]) -> None:
    """Let rules call a Python function or a module under this name, in traced graphs."""
    _registered[name] = function


def registered(name: str) -> Callable[..., Any] | None:
    return _registered.get(name)


def kind_of(target: Any) -> str:
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target)
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if isinstance(target, str):
        return f"torch.Tensor.{target}"
    named = target if hasattr(target, "__name__") else type(target)
    module = (getattr(named, "__module__", None) or "builtins").replace("_operator", "operator", 1)
    if module == "torch._C._nn":
        module = "torch.nn.functional"
    return f"{module}.{named.__name__}"


def names_of(target: Any) -> tuple[str, ...]:
    """Its kind, its paths through the packages that export it, and its ATen or registered name."""
    kind = kind_of(target)
    if isinstance(target, OpOverload):
        return kind, kind.rpartition(".")[0]
    named = type(target) if isinstance(target, torch.nn.Module) else target
    *path, name = kind.split(".")
    packages = [".".join(path[:end]) for end in range(1, len(path))] + ["torch.nn.functional"]
    names = [kind]
    for package in packages:
        if getattr(sys.modules.get(package), "__dict__", {}).get(name) is named:
            names.append(f"{package}.{name}")
    if (twin := aten_name(target)) and overloads(f"aten.{twin}"):
        names.append(f"aten.{twin}")
    names += [alias for alias, function in _registered.items() if function is target]
    return tuple(dict.fromkeys(names))


def operators_named(name: str) -> list[Schema]:
    """The overloads that `namespace.operator` or `namespace.operator.overload` stands for."""
    packet = ".".join(name.split(".")[:2])
    return [schema for schema in overloads(packet) if name in (packet, schema.kind)]


def computes_on_tensors(schema: Schema) -> bool:
    """Whether a rule may write this operator: it gives new tensors, and does nothing else."""
    namespace = schema.overload.namespace
    if namespace in _CLOSED_NAMESPACES or "c10d" in namespace or schema.name in _CLOSED_OPERATORS:
        return False
    takes_tensor = any("Tensor" in kind for kind in schema.types)
    gives_tensors = bool(schema.returns) and all("Tensor" in kind for kind in schema.returns)
    return gives_tensors and not schema.written and (takes_tensor or bool(schema.name))


def has_kernel(schema: Schema, device: torch.device) -> bool:
    key = device.type.upper() if device.type in ("cuda", "xpu", "mps") else "CPU"
    name = schema.overload.name()
    return bool(schema.name) or torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, key)


def known_operators() -> list[str]:
    """Every `namespace.operator` that torch has been told of, for suggestions."""
    names = (name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())
    return sorted({name.replace("::", ".") for name in names})


def parameter_names(name: str) -> tuple[str, ...]:
    """Those of all overloads that the name stands for."""
    return tuple(dict.fromkeys(each for schema in operators_named(name) for each in schema.names))
