"""One neutral call of a pattern while its arguments are made."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rewritelang.check.fuzz.generate.leaves import Wish
from rewritelang.check.fuzz.generate.operands import Operands
from rewritelang.check.fuzz.generate.parameters import as_list
from rewritelang.ir import Dim, Refused, Shape, Sym, Value, dtypes
from rewritelang.ir.ops import REQUIRED, Kind, Param
from rewritelang.ir.ops.layout import PAD_MODES, with_size
from rewritelang.lang.compile import patterns as p

Option = TypeVar("Option")
_SCALES = (1.0, 0.5, 2.0, 0.125, -1.5, 0.3)
SUGGESTIONS: dict[str, tuple] = {
    "eps": (1e-5, 1e-3, 0.1, 1e-6, 1e-5, 0.5, 1e-12, 0.0),
    "approximate": ("none", "tanh"),
    "mode": ("constant", "constant", *PAD_MODES),
    "diagonal": (0, 1, -1, 2, -2),
    "alpha": _SCALES,
    "beta": (*_SCALES, 0.0),
    "scale": _SCALES,
    "slope": (0.01, 1 / 6, 0.2, 0.5, 1.5, -0.5, 0.0),
    "correction": (0, 1, 1, 0, 2, 0.5),
    "p": (2.0, 1.0, 2.0, 2.0, 3.0, math.inf, 0.5),
    "offset": (0.5, 0.0, 0.25),
}


class PendingCall:
    """A generator asks for arguments in the order that suits it; `finish` adds the rest."""

    def __init__(self, left: Operands, call: p.Call, wish: Wish, key: str) -> None:
        self.op = call.op
        self.output = call.output
        self.wish = wish
        self.wanted = wish.shape
        self.dtype = left.operand_dtype(call, wish, key)
        self.operand_names = [call.op.params[place].name for place in call.op.tensor_places]
        self.symbols = left.parameters.symbols
        self.backend = left.parameters.sketch.target.name
        self._left = left
        self._parameters = left.parameters
        self._key = key
        self._rest = call.rest
        self._params = {param.name: param for param in call.op.params}
        given = call.args
        if call.op.commutative and left.choices.one_in(f"{key}.swap", 2):
            given = given[::-1]
        self._patterns = dict(zip(self._params, given))
        self._args: dict[str, Any] = {}
        if call.rest in left.bindings:
            self._args.update(left.bindings[call.rest])

    # Drawing

    def pick(self, label: str, options: Sequence[Option]) -> Option:
        if not options:
            raise Refused(f"no {label} suits this {self.op.name}")
        return self._left.choices.pick(f"{self._key}.{label}", options)

    def size(self, label: str, static: bool = False) -> Dim:
        return self._parameters.size(f"{self._key}.{label}", static)

    def ranked(self, least: int, most: int = 5) -> Shape:
        """The wanted shape, lengthened or shortened at its front."""
        missing = max(least - len(self.wanted), 0)
        return (*self._parameters.shape(self._key, missing), *self.wanted)[-most:]

    def axis(self, rank: int, label: str = "axis") -> int:
        return self.pick(label, range(rank - 1, -1, -1))

    def thinned(self, label: str, shape: Shape, rarely: bool = False) -> Shape:
        """A shape that broadcasts to the given one."""
        ways = ("whole",) * (12 if rarely else 3) + ("scalar", "last", "tail", "some", "one")
        way = self.pick(f"{label}.broadcast", ways) if shape else "whole"
        if way in ("some", "one"):
            axis = self.axis(len(shape), f"{label}.broadcast.axis")
            ones = [1 if (i == axis) == (way == "some") else size for i, size in enumerate(shape)]
            return tuple(ones[self.pick(f"{label}.from", (0, 0, min(axis, 1), axis)) :])
        return {"whole": shape, "scalar": (), "last": shape[-1:], "tail": shape[1:]}[way]

    def shortened(self, label: str, shape: Shape) -> Shape:
        """Now and then shorter on one axis, as indices along another may be."""
        axis = self.pick(f"{label}.shortened", (None,) * 2 * len(shape) + (*range(len(shape)),))
        if axis is None or isinstance(size := shape[axis], Sym) or size < 2:
            return shape
        return with_size(shape, axis, self.pick(f"{label}.shorter", (1, size - 1)))

    def order(self, rank: int) -> tuple[int, ...]:
        left = list(range(rank))
        return tuple(left.pop(self.pick(f"order.{i}", range(rank - i))) for i in range(rank))

    def some_axes(self, rank: int, count: int) -> tuple[int, ...]:
        axes = self.order(rank) if self.pick("axes.scattered", (False, True, True)) else range(rank)
        return tuple(sorted(axes[::-1][:count]))

    def static(self, label: str, size: Dim) -> int:
        found: Any = self.size(f"{label}.size", static=True) if isinstance(size, Sym) else size
        return found

    # Arguments

    def by_weight(self, *names: str) -> list[str]:
        """The operands that leave least freedom come first."""
        return sorted(names, key=lambda name: -self._left.weight(self._patterns[name]))

    def tensor(self, name: str, shape: Shape, indices: int | None = None, dtype: str = "") -> Value:
        value = self.optional(name, shape, indices, dtype)
        if value is None:
            raise Refused(f"{self.op.name} needs '{name}'")
        return value

    def optional(
        self, name: str, shape: Shape, indices: int | None = None, dtype: str = ""
    ) -> Value | None:
        if name in self._args:
            return self._args[name]
        param, pattern, key = self._params[name], self._patterns[name], f"{self._key}.{name}"
        if pattern is None and not self._rest:
            return None
        if param.accepts and not dtype:
            usable = (self.dtype, "bool") if self.dtype in param.accepts else param.accepts[::-1]
            dtype = self.pick(f"{name}.dtype", usable)
        if indices is None and not param.accepts:
            indices = self.wish.indices
        wish = Wish(dtype or self.dtype, shape, indices)
        if param.default is None and self._left.leaves_out(pattern, key):
            value = None
        else:
            scalar = self.op.elementwise or name in ("indices", "mask", "c", "updates", "slope")
            value = self._left.tensor(pattern, wish, key, scalar)
        if value is not None and not param.accepts:
            self.dtype = value.dtype or self.dtype
        self._args[name] = value
        return value

    def tensors(
        self,
        name: str,
        shape_of: Callable[[int, int, list[Value]], Shape],
        count: int | None = None,
    ) -> tuple[Value, ...]:
        """`shape_of` is told the place in the list, the list's length and the tensors so far."""

        def wish(index: int, length: int, earlier: list[Value]) -> Wish:
            dtype = earlier[0].dtype if earlier else None
            return Wish(dtype or self.dtype, shape_of(index, length, earlier), self.wish.indices)

        key = f"{self._key}.{name}"
        self._args[name] = self._left.tensors(self._patterns[name], wish, key, count)
        return self._args[name]

    def peek(self, name: str, suggested: Any) -> Any:
        return self._argument(name, suggested, self._parameters.peek)

    def param(self, name: str, suggested: Any) -> Any:
        self._args[name] = self._argument(name, suggested, self._parameters.value)
        return self._args[name]

    def length(self, names: Sequence[str], suggested: int) -> int:
        """How long some lists of equal length are, which the pattern may have settled."""
        found = (self.peek(name, (0,) * suggested) for name in names)
        lengths = [len(as_list(each)) for each in found if each is not None]
        return next((length for length in lengths if length != suggested), suggested)

    def finish(self) -> list[Any]:
        for name, param in self._params.items():
            if name not in self._args and param.kind is not Kind.TENSOR:
                is_free = self._patterns[name] is not None or self._rest
                self.param(name, self._suggestion(param) if is_free else None)
        args = [self._args.get(name) for name in self._params]
        if self._rest:
            rest = {n: self._args.get(n) for n, given in self._patterns.items() if given is None}
            self._parameters.variable(self._rest, rest)
        return args

    def _argument(self, name: str, suggested: Any, realize: Callable[..., Any]) -> Any:
        if name in self._args:
            return self._args[name]
        param, pattern = self._params[name], self._patterns[name]
        if pattern is None:
            return suggested if self._rest or param.default is REQUIRED else param.default
        return realize(pattern, suggested, f"{self._key}.{name}")

    def _suggestion(self, param: Param) -> Any:
        name = param.name
        if param.kind is Kind.FLAG:
            return self.pick(name, (False, True))
        if param.kind is Kind.DTYPE:
            return self.wish.dtype
        if param.kind is Kind.AXIS:
            return self.axis(self._args["x"].rank)
        if name in SUGGESTIONS:
            return self.pick(name, SUGGESTIONS[name])
        numbers = self._left.palette.numbers(self.dtype)
        if self.dtype in dtypes.FLOATS and name != "value":
            numbers = (*(n for n in numbers if not math.isnan(n)), *[param.default] * 4)
        return self.pick(name, numbers)
