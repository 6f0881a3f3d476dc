"""What an FX node calls and with which arguments, and the schemas of torch's operators."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import takewhile
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx.node import map_aggregate

from rewritelang.ir import Number, Value
from rewritelang.ir.ops import REQUIRED

_SLOT: Any = type("Slot", (), {"__repr__": lambda _: "_"})()
# These take a Python number in a tensor's place, and that is how export spells them.
_NUMBERS_AS_TENSORS = {"add", "sub", "mul", "div", "floor_divide"}
_KEYWORD_ALIASES = {"input": "self", "self": "input", "axis": "dim", "keepdims": "keepdim"}
_PYTHON_TYPES: dict[str, Any] = {
    "int": int, "SymInt": int, "float": int | float, "number": Number, "bool": bool, "str": str,
    "ScalarType": torch.dtype, "Layout": torch.layout, "MemoryFormat": torch.memory_format,
    "Device": torch.device | str,
}  # fmt: skip


class Schema:
    """An operator overload. `name` is that of an ATen operator, and empty for any other."""

    def __init__(self, overload: OpOverload) -> None:
        schema = overload._schema
        arguments = schema.arguments
        self.overload = overload
        self.kind = str(overload)
        self.name = overload._opname if overload.namespace == "aten" else ""
        self.tags = {tag.name for tag in overload.tags}
        self.names = [each.name for each in arguments]
        self.types = [_bare(str(each.real_type)) for each in arguments]
        self.tensor_names = {n for n, kind in zip(self.names, self.types) if "Tensor" in kind}
        self.nullable = [str(each.type).startswith("Optional") for each in arguments]
        self.lengths = [each.N for each in arguments]  # type: ignore[attr-defined]
        self.defaults = [a.default_value if a.has_default_value() else REQUIRED for a in arguments]
        self.positional = sum(not each.kwarg_only for each in arguments)
        self.written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self.returns = [str(each.real_type) for each in schema.returns]
        self.returns_alias = any(each.alias_info for each in schema.returns)
        self.returns_list = any(each.startswith("List") for each in self.returns)
        self.returns_several = self.returns_list or len(self.returns) > 1

    def arranged(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
        """One argument for each parameter, or None if they don't fit by number and name."""
        if len(args) > self.positional:
            return None
        values = [*args, *self.defaults[len(args) :]]
        for name, value in kwargs.items():
            name = name if name in self.names else _KEYWORD_ALIASES.get(name, name)
            if name not in self.names[len(args) :]:
                return None
            values[self.names.index(name)] = value
        if any(map(partial(operator.is_, REQUIRED), values)):
            return None
        return [list(value) if isinstance(value, tuple | list) else value for value in values]

    def fitted(self, args: Sequence[Any], kwargs: Mapping[str, Any], lenient: bool) -> Any:
        """Like `arranged`, and by type too. `lenient` lets an untyped value be a number."""
        if self.positional == 2 and self.types[1] == "List[int]" and len(args) > 1:
            spread = len(args) > 2 or not _fits("List[int]", args[1], False)
            args = (args[0], args[1:]) if spread else args  # as in x.view(2, 3)
        values = self.arranged(args, kwargs)
        for index, (value, kind) in enumerate(zip(values or (), self.types)):
            assert values is not None
            if value is self.defaults[index] or (value is None and self.nullable[index]):
                continue
            if kind == "List[int]" and self.lengths[index] and type(value) is int:
                values[index] = [value] * (self.lengths[index] or 1)
            elif kind == "Tensor" and self.name.rstrip("_") in _NUMBERS_AS_TENSORS:
                if not isinstance(value, Value | Number):
                    return None
            elif not _fits(kind, value, lenient):
                return None
        return values

    def is_default(self, index: int, value: Any) -> bool:
        default = self.defaults[index]
        return (
            value is default
            or (type(value) is not bool or type(default) is bool)
            and (not isinstance(value, Value | torch.fx.Node) and value == default)
        )

    def spelled(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The shortest call with these arguments."""
        given = [i for i, value in enumerate(values) if not self.is_default(i, value)]
        count = max((i + 1 for i in given if i < self.positional), default=0)
        return tuple(values[:count]), {self.names[i]: values[i] for i in given if i >= count}


class Call(str):
    """A node's `attrs`: its target and arguments, with a slot for each input in turn.

    The target is an operator overload (then `args` follow its schema), a Python callable, a
    method's name or a module. `unpacked` says that the node has an output for each item of the
    sequence that the call returns.

    Calls compare by their text, in which 1, 1.0 and True differ, and so do 0.0 and -0.0. Being
    that text keeps Python code out of the engine's look-ups.
    """

    __slots__ = ("_leading_slots", "args", "kwargs", "name", "schema", "target", "unpacked")

    def __new__(cls, target: Any, args: Any, kwargs: Any, unpacked: bool) -> Call:
        identity = target if isinstance(target, str) else id(target)
        return super().__new__(cls, repr((identity, args, kwargs, unpacked)))

    def __init__(self, target: Any, args: Any, kwargs: Any, unpacked: bool) -> None:
        self.target = target
        self.args = args
        self.kwargs = kwargs
        self.unpacked = unpacked
        self.schema = schema_of(target) if isinstance(target, OpOverload) else None
        self.name = self.schema.name if self.schema else ""
        self._leading_slots = len(list(takewhile(partial(operator.is_, _SLOT), args)))

    def __repr__(self) -> str:
        return f"{self.target}{self.args}{self.kwargs or ''}"

    __str__ = __repr__

    def filled(self, inputs: Sequence[Any]) -> tuple[Any, Any]:
        """The positional and keyword arguments, with these in the slots."""
        if self._leading_slots == len(inputs):
            return (*inputs, *self.args[len(inputs) :]), self.kwargs
        remaining = iter(inputs)
        both = (self.args, self.kwargs)
        return map_aggregate(both, lambda arg: next(remaining) if arg is _SLOT else arg)

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """An operator's arguments by name."""
        assert self.schema is not None
        return dict(zip(self.schema.names, self.filled(inputs)[0]))

    def argument(self, name: str, otherwise: Any = None) -> Any:
        """An operator's argument that isn't a value."""
        names = self.schema.names if self.schema else []
        return self.args[names.index(name)] if name in names else otherwise


def make_call(
    target: Any, args: Sequence[Any], kwargs: Any = None, unpacked: bool = False
) -> tuple[Call, list[Value]]:
    """Separate the values among the arguments from the rest."""
    inputs: list[Value] = []

    def slot(arg: Any) -> Any:
        if not isinstance(arg, Value):
            return arg
        inputs.append(arg)
        return _SLOT

    args, kwargs = map_aggregate((tuple(args), kwargs or {}), slot)
    return Call(target, args, kwargs, unpacked), inputs


def aten_call(name: str, *args: Any, **kwargs: Any) -> tuple[Call, list[Value]]:
    """A call of an overload such as `add.Tensor`; the default one needs no suffix."""
    schema = aten(name)
    values = schema.arranged(args, kwargs)
    assert values is not None, name
    return make_call(schema.overload, values, unpacked=schema.returns_several)


@cache
def schema_of(overload: OpOverload) -> Schema:
    return Schema(overload)


@cache
def aten(name: str) -> Schema:
    packet, _, overload = name.partition(".")
    return schema_of(getattr(getattr(torch.ops.aten, packet), overload or "default"))


def is_composite(overload: OpOverload) -> bool:
    """Whether the dispatcher takes it apart into other operators."""
    return overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


_overloads: dict[str, list[Schema]] = {}


def overloads(name: str) -> list[Schema]:
    """Those of `namespace.operator` that torch dispatches, without TorchScript's built-ins."""
    if name not in _overloads:
        namespace, _, stem = name.partition(".")
        if not (namespace.isidentifier() and stem.isidentifier() and name.isascii()):
            return []
        schemas = torch._C._jit_get_schemas_for_operator(f"{namespace}::{stem}")
        if not schemas:
            return []  # not kept: a library may define it later
        packet = getattr(getattr(torch.ops, namespace), stem)
        found = (getattr(packet, each.overload_name or "default") for each in schemas)
        _overloads[name] = [schema_of(o) for o in found if torch._C._dispatch_has_kernel(o.name())]
    return _overloads[name]


def choose_overload(
    candidates: Sequence[Schema], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Schema, list[Any]] | None:
    """The first overload that takes these arguments, and one argument for each parameter."""
    for lenient in (False, True):
        for schema in candidates:
            if (values := schema.fitted(args, kwargs, lenient)) is not None:
                return schema, values
    return None


def _bare(kind: str) -> str:
    kind = kind[len("Optional[") : -1] if kind.startswith("Optional[") else kind
    return kind.replace("SymInt", "int")


def _fits(kind: str, value: Any, lenient: bool) -> bool:
    if kind.startswith("Optional["):
        return value is None or _fits(_bare(kind), value, lenient)
    if kind.startswith("List["):
        if isinstance(value, Value):
            return not value.is_tensor and value.shape != ()
        item = kind[len("List[") : -1]
        return isinstance(value, list | tuple) and all(_fits(item, v, lenient) for v in value)
    if kind == "Tensor":
        return isinstance(value, Value) and value.is_tensor
    if isinstance(value, Value):
        may_be_number = not value.is_tensor or (lenient and value.dtype is None)
        return may_be_number and kind in ("int", "float", "number")
    if kind == "int" and isinstance(value, bool):
        return False
    return isinstance(value, _PYTHON_TYPES.get(kind, ()))
