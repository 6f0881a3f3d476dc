"""Operators that pick elements out of a tensor."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rewritelang.ir import Dim, Shape, Sym, Unknown, Value, dims
from rewritelang.ir.op import Kind, Op, Param, normalized_axis, require
from rewritelang.ir.ops.elementwise import EXACT, MOVES
from rewritelang.ir.ops.layout import AXIS, Array, Ints, X, rearrangement
from rewritelang.ir.traits import Trait

INDICES = Param("indices", accepts=("i32", "i64"))


def _clamped(index: Dim, size: Dim) -> Dim:
    """A forward slice's bound within 0..size, as far as that can be said without min and max."""
    if dims.at_most(size, index) or dims.at_most(2**62, index):
        return size
    if dims.at_most(index, -size) and dims.at_most(index, -1):
        return 0
    if dims.at_most(index, -1) and dims.at_most(0, index + size):
        return index + size
    return index


def normalized_slice(x: Value, starts: Shape, stops: Shape, axes: Ints, steps: Ints | int) -> tuple:
    steps = (steps,) * len(axes) if isinstance(steps, int) else steps
    require(len(starts) == len(stops) == len(axes) == len(steps), "the lists differ in length")
    require(axes and all(steps), "a slice needs an axis, and steps other than 0")
    rows = []
    for start, stop, axis, step in zip(starts, stops, axes, steps):
        if x.shape is not None:
            axis = normalized_axis(axis, x.rank)
            if step > 0:
                start, stop = _clamped(start, x.shape[axis]), _clamped(stop, x.shape[axis])
        rows.append((start, stop, axis, step))
    require(len({row[2] for row in rows}) == len(rows), "an axis is named twice")
    return (x, *zip(*sorted(rows, key=lambda row: row[2])))


def _slice_length(size: Dim, start: Dim, stop: Dim, step: int) -> Dim:
    if dims.is_static((size, start, stop)):
        return len(range(size)[start:stop:step])  # type: ignore[arg-type, index]
    if step == 1 and isinstance(start, int) and start < 0 and dims.at_most(size, stop):
        return dims.minimum(size, -start)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def position(index: Dim) -> Dim:
        if dims.at_most(size, index):  # a size is never negative, whatever its formula allows
            return high
        if index == 0 == low:
            return 0
        if dims.at_most(0, index):
            return dims.minimum(index, high)
        if dims.at_most(index, -1):
            return dims.maximum(index + size, low)
        raise Unknown

    try:
        distance = (position(stop) - position(start)) * (1 if step > 0 else -1)
    except Unknown:
        return dims.symbol()
    length = (distance + abs(step) - 1) // abs(step)
    return length if length == size else dims.maximum(length, 0)


def slice_shape(x: Value, starts: Shape, stops: Shape, axes: Ints, steps: Ints) -> Shape:
    shape = list(x.dims)
    for start, stop, axis, step in zip(starts, stops, axes, steps):
        shape[axis] = _slice_length(shape[axis], start, stop, step)
    return tuple(shape)


def _slice(x: Array, starts: Ints, stops: Ints, axes: Ints, steps: Ints) -> Array:
    cuts = dict(zip(axes, map(slice, starts, stops, steps)))
    return x[tuple(cuts.get(axis, slice(None)) for axis in range(x.ndim))]


def _take(x: Array, indices: Array, axis: int) -> Array:
    if indices.dtype == object and any(isinstance(index, Sym) for index in indices.flat):
        raise Unknown
    return np.take(x, indices.astype(np.int64), axis)


def taken_shape(x: Value, indices: Value, axis: int) -> Shape:
    return (*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :])


def places_along_axis(indices: Array, axis: int) -> tuple[Array, ...]:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


def along_axis_shape(x: Value, indices: Value, _: int) -> Shape:
    require(x.rank == indices.rank, "the indices have another rank")
    return indices.dims


def indexed_axis(op: Op, args: tuple) -> Shape:
    """The size of the axis that a call's indices name places of, if there is a known one."""
    if INDICES not in op.params or not args[0].shape:
        return ()
    return (args[0].shape[args[op.params.index(AXIS)]],)


def _triangle(name: str, doc: str, reference: Callable) -> Op:
    def shape(x: Value, _: int) -> Shape:
        require(x.rank >= 2, f"{name} needs a matrix")
        return x.dims

    return Op(
        name,
        doc,
        (X, Param("diagonal", Kind.INTEGER, 0)),
        shape,
        reference,
        traits=EXACT | Trait.MAKES_NO_NAN,
    )


OPS = [
    rearrangement(
        "slice",
        "Python's `start:stop:step` on each of `axes`. A pattern sees the axes sorted, and forward"
        " bounds within 0..size wherever that is certain: an open end is the axis's size. torch"
        " slices one axis in each call, so there a pattern for two axes is two nested slices.",
        (
            X,
            Param("starts", Kind.SIZES),
            Param("stops", Kind.SIZES),
            Param("axes", Kind.INTS),
            Param("steps", Kind.INTS, 1),
        ),
        slice_shape,
        _slice,
        normalize=normalized_slice,
        traits=MOVES | Trait.ANY_LAYOUT,
    ),
    rearrangement(
        "take",
        "NumPy's `take`: ONNX `Gather`, and torch's `embedding`, `index_select` and `select`.",
        (X, INDICES, AXIS),
        taken_shape,
        _take,
        traits=MOVES | Trait.MAY_FAIL,
    ),
    rearrangement(
        "take_along_axis",
        "One element for each index: ONNX `GatherElements`, torch's `gather`.",
        (X, INDICES, AXIS),
        along_axis_shape,
        lambda x, indices, axis: x[places_along_axis(indices, axis)],
        symbolic=None,
        traits=MOVES | Trait.MAY_FAIL,
    ),
    _triangle("tril", "Zeros above the `diagonal` of the last two axes.", np.tril),
    _triangle("triu", "Zeros below the `diagonal` of the last two axes.", np.triu),
]
