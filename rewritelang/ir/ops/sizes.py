"""Operators between sizes and tensors."""

from typing import Any

import numpy as np

from rewritelang.ir import Dim, Shape, Value, dims
from rewritelang.ir.op import Cost, Kind, Op, Param, require
from rewritelang.ir.ops.elementwise import EXACT
from rewritelang.ir.ops.layout import SHAPE, X, as_size
from rewritelang.ir.traits import Trait


def _resolved_range(x: Value, start: int, stop: int | None) -> tuple:
    start, stop, _ = slice(start, stop).indices(x.rank)
    return x, start, max(start, stop)


def _arange_shape(start: Dim, stop: Dim, step: int, _: str) -> Shape:
    require(step, "the step is 0")
    distance = (stop - start) * (1 if step > 0 else -1)
    return (dims.maximum((distance + abs(step) - 1) // abs(step), 0),)


def _full_shape(shape: Shape, *_: Any) -> Shape:
    require(not any(dims.at_most(size, -1) for size in shape), "a size is negative")
    # A run in which one is negative fails.
    return tuple(size if as_size(size) is size else dims.maximum(size, 0) for size in shape)


def _measure(name: str, doc: str, params: tuple[Param, ...], *functions: Any, **more: Any) -> Op:
    shape, reference = functions
    return Op(
        name, doc, params, shape, reference, None, "i64", cost=Cost.SIZES, traits=EXACT, **more
    )


OPS = [
    _measure(
        "shape",
        "`x.shape[start:stop]` as an i64 vector.",
        (X, Param("start", Kind.INTEGER, 0), Param("stop", Kind.INTEGER, None)),
        lambda _, start, stop: (stop - start,),
        lambda x, start, stop: x.shape[start:stop],
        normalize=_resolved_range,
    ),
    _measure("numel", "The number of elements, as an i64 scalar.", (X,), lambda _: (), np.size),
    _measure(
        "sizes",
        "The given sizes as an i64 vector, or one size as a scalar, computed in the cheapest way."
        " For replacements only.",
        (Param("values", Kind.SIZES),),
        np.shape,
        lambda values: values,
    ),
    Op(
        "full",
        "A tensor with one value throughout. As an operand in a pattern, also such a constant.",
        (SHAPE, Param("value", Kind.NUMBER), Param("dtype", Kind.DTYPE)),
        _full_shape,
        lambda shape, value, _: np.full(shape, value),
        traits=EXACT,
        dtype=lambda *args: args[-1],
    ),
    Op(
        "arange",
        "Python's `range` as a vector.",
        (
            Param("start", Kind.SIZE),
            Param("stop", Kind.SIZE),
            Param("step", Kind.INTEGER, 1),
            Param("dtype", Kind.DTYPE, "i64"),
        ),
        _arange_shape,
        lambda start, stop, step, _: np.arange(start, stop, step),
        traits=Trait.MAKES_NO_NAN,
        dtype=lambda *args: args[-1],
    ),
]
