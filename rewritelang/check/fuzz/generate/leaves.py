"""The inputs and constants of a left side."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from rewritelang.check.fuzz.generate import data
from rewritelang.check.fuzz.generate.choices import EXAMPLE
from rewritelang.check.fuzz.generate.parameters import Parameters
from rewritelang.check.fuzz.generate.sketch import MOST_ELEMENTS, Feed
from rewritelang.ir import Constant, Number, Refused, Shape, Sym, Value, dims, dtypes
from rewritelang.lang.compile.rule import ExampleTensor

_CONSTANT_STYLES = ("plain",) * 10 + ("uniform", *data.STYLES[1:])
_BOUNDS = ((), (), (), *[("maximum",), ("minimum",)] * 2, ("maximum", "minimum"))
_MOST_AXES = 16  # NumPy broadcasts 32, and a reference may double them
_ELEMENTS_PER_PLACE = 256  # of a tensor's longest axis


class Wish(NamedTuple):
    """What a tensor should be like for its user. Variables that are fixed already ignore it."""

    dtype: str
    shape: Shape
    indices: int | None = None  # its elements are places in an axis of this size


class Leaves:
    def __init__(self, parameters: Parameters) -> None:
        self._sketch = parameters.sketch
        self._parameters = parameters
        self._choices = parameters.choices
        self._palette = data.palette_of(parameters.rule)
        self._names: set[str] = set()
        self._asks_for_bounds = not parameters.pinned and bool(
            parameters.rule.functions.keys() & {"lowest", "highest"}
        )

    def drawn(self, name: str, wish: Wish, key: str, const: bool = False) -> Value:
        """Unless it has to be `const`, it is so by chance."""
        shape = self.possible_shape(wish.shape, key, const)
        _require_small(shape)
        const = const or (dims.is_static(shape) and self._choices.one_in(f"{key}.const", 5))
        value = self._tensor(name, wish._replace(shape=shape), key, const, None)
        may_bound = self._asks_for_bounds and not const and wish.indices is None
        return self._bounded(value, wish.dtype, key) if may_bound else value

    def _bounded(self, value: Value, dtype: str, key: str) -> Value:
        """Now and then on one side or both, since nothing is known of a plain input's values."""
        numbers = [n for n in self._palette.numbers(dtype) if math.isfinite(n)]
        numbers += [n for n in numbers if abs(n) > 2**24] * 2  # guards mostly keep these out
        is_numeric = dtype in (*dtypes.FLOATS, *dtypes.INTEGERS)
        for side in self._choices.pick(f"{key}.bounds", _BOUNDS) if is_numeric else ():
            bound = self._choices.pick(f"{key}.{side}", numbers)
            value = self._sketch.builder.apply(side, value, bound)
        return value

    def possible_shape(self, shape: Shape, key: str, const: bool) -> Shape:
        """A constant's sizes are numbers; an input's may be plain symbols too."""

        possible = list(shape)
        for axis, size in enumerate(shape):
            if isinstance(size, Sym) and (const or not size.atom or size.atom.kind != "symbol"):
                possible[axis] = self._parameters.size(f"{key}.size{axis}", static=True)
        return tuple(possible)

    def from_example(self, name: str, given: ExampleTensor, indices: int | None) -> Value:
        wish = Wish(given.dtype, self.example_shape(given), indices)
        if given.const and not dims.is_static(wish.shape):
            raise Refused(f"the constant '{name}' can't have a dynamic size")
        return self._tensor(name, wish, name, given.const, given.data)

    def example_shape(self, given: ExampleTensor) -> Shape:
        return tuple(self._sketch.symbol(n) if isinstance(n, str) else n for n in given.shape)

    def holding(self, given: Any, wish: Wish, key: str, scalar: bool) -> Value:
        """A tensor for a number, a size or a list. Unless `scalar`, a number fills the shape."""
        builder, slack = self._sketch.builder, self._sketch.slack
        if isinstance(given, Number):
            value = builder.literal(given, wish.dtype)
            static = tuple(1 if isinstance(size, Sym) else size for size in wish.shape)
            forms = (None, None, None, (), (1,) * len(static), static) if scalar else (static,)
            if (shape := self._choices.pick(f"{key}.form", forms)) is not None:
                _require_small(shape)
                value = builder.constant(data.shaped(given, wish.dtype, shape))
            if given in slack:
                slack[value] = slack[given]
            return value
        items = given if isinstance(given, tuple) else (given,)
        if dims.is_static(items):
            return builder.constant(data.as_dtype(given, wish.dtype))
        self._sketch.hold(items)
        return builder.apply("sizes", given)

    def _tensor(self, name: str, wish: Wish, key: str, const: bool, given: Any) -> Value:
        names = (f"{name}{serial or ''}" for serial in itertools.count())
        unique = next(each for each in names if each not in self._names)
        self._names.add(unique)
        if wish.dtype not in dtypes.INTEGERS:
            wish = wish._replace(indices=None)
        if not const:
            return self._sketch.add_input(unique, wish.dtype, wish.shape, Feed(given, wish.indices))
        is_exact = given is not None and EXAMPLE not in self._choices.forced  # a line being checked
        given = self._choices.forced.get(name) if given is None else given
        given = self._choices.number(key, given, wish.dtype in dtypes.FLOATS)
        elements = self._elements(wish, key, given)
        # A guard may ask less of the elements than its solution, or an example, gives.
        may_vary = given is not None and not is_exact and elements.size > 1
        if may_vary and self._choices.one_in(f"{key}.odd", 3):
            place = -1 - self._choices.pick(f"{key}.odd.place", range(min(elements.size, 4)))
            step = 0.125 if wish.dtype in dtypes.FLOATS else 1
            elements.flat[place] = data.as_dtype(elements.flat[place].item() + step, wish.dtype)
        return Value.of(Constant.of(elements), unique)

    def _elements(self, wish: Wish, key: str, given: Any) -> np.ndarray:
        choices, dtype = self._choices, wish.dtype
        shape: Any = wish.shape
        if given is not None:
            return data.shaped(given, dtype, shape)
        # Only one number throughout is likely to lie right at a guard's bound.
        styles = (*_CONSTANT_STYLES, *["uniform"] * 12 * self._asks_for_bounds)
        style, rng = choices.pick(f"{key}.style", styles), choices.rng(key)
        if style == "plain":
            style = choices.pick("constants", ("plain",) * 8 + self._palette.extremes(dtype))
        if style == "plain" and choices.one_in("positive", 2):
            style = "positive"  # a variance, say
        if wish.indices is not None:
            return data.indices(rng, dtype, shape, wish.indices, style)
        if style != "uniform":
            return self._palette.tensor(rng, dtype, shape, style, rng.random())
        number = choices.pick(f"{key}.number", self._palette.numbers(dtype))
        return data.shaped(number, dtype, shape)


def require_sizes(shape: Shape) -> None:
    """What a pattern computes for a size may be any number, and a guard may ask for any rank."""
    are_sizes = all(isinstance(n, Sym) or (isinstance(n, int) and n >= 0) for n in shape)
    if not are_sizes or len(shape) > _MOST_AXES:
        raise Refused(f"a tensor would have the shape {list(shape)}")


def _require_small(shape: Shape) -> None:
    require_sizes(shape)
    static = [size for size in shape if isinstance(size, int)]
    most = min(_ELEMENTS_PER_PLACE * max([8, *static]), MOST_ELEMENTS)
    if math.prod(static) > most:
        raise Refused(f"a tensor would have the shape {list(shape)}")
