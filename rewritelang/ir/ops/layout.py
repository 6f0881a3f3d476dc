"""Operators that move elements about without computing on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rewritelang.ir import Dim, Shape, Sym, Unknown, Value, dims
from rewritelang.ir.op import (
    Cost,
    Kind,
    Op,
    Param,
    listed,
    normalized_axis,
    note_demand,
    require,
    require_equal,
    same_shape,
)
from rewritelang.ir.ops import ranges
from rewritelang.ir.ops.elementwise import MOVES, X, broadcast_shapes
from rewritelang.ir.traits import Trait

Array = np.ndarray
Ints = tuple[int, ...]
SHAPE = Param("shape", Kind.SIZES)
AXES = Param("axes", Kind.AXES)
AXIS = Param("axis", Kind.AXIS, 0)
PAD_MODES = ("constant", "reflect", "edge", "wrap")


def rearrangement(
    name: str, doc: str, params: tuple[Param, ...], shape: Callable, move: Callable, **more: Any
) -> Op:
    usual: dict[str, Any] = {"symbolic": move, "traits": MOVES}
    return Op(name, doc, params, shape, move, rearranges=True, **usual | more)


def as_size(dim: Dim) -> Dim:
    """A result's size. One that might be negative may have a special meaning, so it is unknown."""
    return dims.symbol() if isinstance(dim, Sym) and dim.low == -np.inf else dim


def _resolved_reshape(x: Value, shape: Shape) -> tuple:
    """-1 becomes the size it stands for, unless the rank of `x` is unknown."""
    sizes = list(map(as_size, shape))
    require(all(isinstance(size, Sym) or size >= -1 for size in sizes), "a size is negative")
    require(sizes.count(-1) <= 1, "only one size may be -1")
    if -1 in sizes and x.shape is not None:
        others = dims.product(size for size in sizes if size != -1)
        require(others != 0, "-1 is ambiguous beside a size of 0")
        sizes[sizes.index(-1)] = dims.product(x.shape) // others
    return x, tuple(sizes)


def _reshape_shape(x: Value, shape: Shape) -> Shape:
    if x.shape is not None and dims.is_static((*x.shape, *shape)):
        require(dims.product(x.shape) == dims.product(shape), "the number of elements differs")
    elif x.shape and -1 not in shape:
        note_demand(dims.product(x.shape), dims.product(shape))
    return tuple(dims.symbol() if size == -1 else size for size in shape)


def _checked_order(x: Value, order: Ints) -> tuple:
    order = tuple(normalized_axis(axis, len(order)) for axis in order)
    fits = x.shape is None or len(order) == x.rank
    require(fits and len(set(order)) == len(order), "the order must name each axis once")
    return x, order


def _squeeze_shape(x: Value, axes: Ints) -> Shape:
    for axis in axes:
        require_equal(x.dims[axis], 1, "only an axis of size 1 can be squeezed")
    return tuple(size for axis, size in enumerate(x.dims) if axis not in axes)


def _unsqueeze_shape(x: Value, axes: Ints) -> Shape:
    sizes = iter(x.dims)
    return tuple(1 if axis in axes else next(sizes) for axis in range(x.rank + len(axes)))


def _full_expansion(x: Value, shape: Shape) -> tuple:
    require(all(isinstance(size, Sym) or size >= 0 for size in shape), "a size is negative")
    return x, broadcast_shapes([x.dims, tuple(map(as_size, shape))])


def _tile_shape(x: Value, repeats: Shape) -> Shape:
    require(len(repeats) == x.rank, "tile needs one count for each axis")
    return tuple(size * as_size(count) for size, count in zip(x.dims, repeats))


def with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _concat_shape(tensors: tuple[Value, ...], axis: int) -> Shape:
    require(tensors, "concat needs a tensor")
    require(len({tensor.rank for tensor in tensors}) == 1, "the ranks differ")

    def common(index: int, sizes: Shape) -> Dim:
        if index == axis:
            return dims.total(sizes)
        static = {size for size in sizes if not isinstance(size, Sym)}
        require(len(static) <= 1, "the other sizes differ")
        for size in sizes:
            note_demand(sizes[0], size)
        return static.pop() if static else sizes[0]

    return tuple(common(*column) for column in enumerate(zip(*(t.dims for t in tensors))))


def _split_shapes(x: Value, sizes: Shape, axis: int) -> list[Shape | None]:
    if x.shape is None:
        return [None] * len(sizes)
    require_equal(x.shape[axis], dims.total(sizes), "the sizes don't add up")
    return [with_size(x.shape, axis, as_size(size)) for size in sizes]


def _sorted_roll(x: Value, shifts: Any, axes: Any) -> tuple:
    shifts, axes = listed(shifts), [normalized_axis(axis, x.rank) for axis in listed(axes)]
    require(axes and len(shifts) == len(axes), "roll needs a shift for each axis")
    require(len(set(axes)) == len(axes), "an axis is named twice")
    return x, *reversed([*zip(*sorted(zip(axes, shifts)))])


def _pad_shape(x: Value, padding: Shape, mode: str, _: float) -> Shape:
    require(len(padding) == 2 * x.rank, "padding needs two amounts for each axis")
    require(mode in PAD_MODES, f"mode is one of {', '.join(PAD_MODES)}")
    return tuple(as_size(n + a + b) for n, a, b in zip(x.dims, padding, padding[x.rank :]))


def _pad(x: Array, padding: Ints, mode: Any, value: float) -> Array:
    if not padding:
        return x
    pairs = list(zip(padding, padding[x.ndim :]))
    if mode != "constant" and min(padding) < 0:
        raise Unknown("runtimes differ on whether cropping comes before mirroring")
    if mode != "constant":
        return np.pad(x, pairs, mode)
    # Not by growing and then cropping, which a huge amount on both sides would make endless.
    result = np.full([n + a + b for n, (a, b) in zip(x.shape, pairs)], value, x.dtype)
    kept = [(max(-a, 0), max(n + min(b, 0), -a, 0), a) for n, (a, b) in zip(x.shape, pairs)]
    source = tuple(slice(start, stop) for start, stop, _ in kept)
    result[tuple(slice(start + a, stop + a) for start, stop, a in kept)] = x[source]
    return result


OPS = [
    rearrangement(
        "reshape",
        "The same elements in another shape; also `view` and `flatten`. A pattern sees every size"
        " resolved. A replacement may give one as -1; 0 is a size.",
        (X, SHAPE),
        _reshape_shape,
        np.reshape,
        normalize=_resolved_reshape,
        cost=Cost.VIEW,
    ),
    rearrangement(
        "permute",
        "Axis i of the result is axis `order[i]` of `x`; also every transpose.",
        (X, Param("order", Kind.INTS)),
        lambda x, order: tuple(x.dims[axis] for axis in order),
        np.transpose,
        normalize=_checked_order,
    ),
    rearrangement(
        "squeeze", "Drops axes of size 1.", (X, AXES), _squeeze_shape, np.squeeze, cost=Cost.VIEW
    ),
    rearrangement(
        "unsqueeze",
        "Inserts axes of size 1, counted in the result.",
        (X, AXES),
        _unsqueeze_shape,
        np.expand_dims,
        cost=Cost.VIEW,
    ),
    rearrangement(
        "expand",
        "`x` broadcast with `shape`. A pattern sees the result's whole shape.",
        (X, SHAPE),
        lambda _, shape: shape,
        np.broadcast_to,
        normalize=_full_expansion,
    ),
    rearrangement(
        "tile",
        "`x` repeated along each axis.",
        (X, Param("repeats", Kind.SIZES)),
        _tile_shape,
        np.tile,
    ),
    rearrangement(
        "concat",
        "The tensors joined along `axis`.",
        (Param("tensors", Kind.TENSORS), AXIS),
        _concat_shape,
        np.concatenate,
        traits=MOVES | Trait.ANY_LAYOUT,
    ),
    rearrangement(
        "split",
        "A list of pieces with the given sizes along `axis`.",
        (X, Param("sizes", Kind.SIZES), AXIS),
        _split_shapes,
        lambda x, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
        multiple=True,
        traits=MOVES | Trait.ANY_LAYOUT,
    ),
    rearrangement(
        "flip", "`x` reversed along `axes`; on ONNX a `slice`.", (X, AXES), same_shape, np.flip
    ),
    rearrangement(
        "roll",
        "`x` moved by each of `shifts` along its axis. What leaves at one end enters at the other.",
        (X, Param("shifts", Kind.INTS), Param("axes", Kind.INTS)),
        same_shape,
        np.roll,
        normalize=_sorted_roll,
    ),
    Op(
        "pad",
        "`padding` lists the amounts before each axis, then those after; a negative one crops."
        ' `mode` is `"constant"`, `"reflect"`, `"edge"` or `"wrap"`.',
        (
            X,
            Param("padding", Kind.SIZES),
            Param("mode", Kind.STRING, "constant"),
            Param("value", Kind.NUMBER, 0),
        ),
        _pad_shape,
        _pad,
        traits=Trait.EXACT | Trait.PADS | Trait.ANY_LAYOUT,
        integer_range=ranges.padded,
    ),
]
