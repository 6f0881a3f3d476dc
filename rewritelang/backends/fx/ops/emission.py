"""Adds FX calls to a builder, and computes the dynamic sizes that they need."""

from collections.abc import Sequence
from typing import Any

import torch

from rewritelang.backends.fx.io.loading import Model
from rewritelang.backends.fx.memory import effects
from rewritelang.backends.fx.ops.calls import Call, aten_call, make_call
from rewritelang.backends.fx.ops.names import kind_of
from rewritelang.backends.fx.types.symbols import build_size
from rewritelang.ir import Dim, Refused, Sym, Unknown, Value
from rewritelang.ir.builder import Builder
from rewritelang.ir.constant import to_number


class Emission:
    def __init__(self, builder: Builder, model: Model) -> None:
        self.builder = builder
        self.model = model
        self.core = model.source.dialect == "core"

    def add(self, call: Call, inputs: Sequence[Value], count: int = 1) -> tuple[Value, ...]:
        kind = call.schema.kind if call.schema else kind_of(call.target)
        self.model.targets.setdefault(kind, call.target)
        if call.schema and not call.schema.returns_list:
            count = len(call.schema.returns)
        return self.builder.add(kind, inputs, call, count, effects.effects_of(call))

    def aten(self, name: str, /, *args: Any, **kwargs: Any) -> Value:
        """The first result of an overload."""
        return self.add(*aten_call(name, *args, **kwargs))[0]

    def size(self, size: Dim) -> Value | int:
        try:
            return build_size(size, self._held, self._arithmetic)
        except Unknown as reason:
            raise Refused(str(reason)) from None

    def sizes(self, sizes: Sequence[Dim]) -> list[Value | int]:
        return [self.size(size) for size in sizes]

    def is_at_hand(self, size: Dim) -> bool:
        return not isinstance(size, Sym) or bool(self.builder.with_contents(size, is_tensor=False))

    @property
    def device(self) -> torch.device:
        """That of the value being replaced."""
        return self.model.devices.of(
            self.builder.roots[0].outputs[0] if self.builder.roots else None
        )

    def _held(self, size: Sym) -> Value | None:
        if value := self.builder.with_contents(size, is_tensor=False):
            return value
        holder = self.builder.holder_of(size)
        return holder and self.aten("sym_size.int", *holder)

    def _arithmetic(self, function: Any, a: Any, b: Any) -> Value:
        return self.add(*make_call(function, (a, b)))[0]


def as_number(value: Value) -> Any:
    """A literal, or a scalar that was computed while rewriting, as a number; else the value."""
    constant = value.const
    if constant is None or constant.shape or constant.native is not None:
        return value
    return to_number(constant.array()[()]) if constant.literal is None else constant.literal
