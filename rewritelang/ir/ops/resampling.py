"""Operators that give [batch, channels, *space] another extent in space."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rewritelang.ir import Shape, Value, dims
from rewritelang.ir.dtypes import FLOATS
from rewritelang.ir.op import Kind, Op, Param, require, require_equal
from rewritelang.ir.ops.elementwise import X
from rewritelang.ir.ops.layout import Array, Ints, as_size, rearrangement
from rewritelang.ir.traits import Trait

SIZES = Param("sizes", Kind.SIZES)
MODES = ("nearest", "linear", "cubic")
COORDINATES = ("asymmetric", "half_pixel", "align_corners")
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "ceil": np.ceil,
}
CUBIC_COEFFICIENT = -0.75
DEPTH_ORDERS = ("CRD", "DCR")


def _resized(x: Value, sizes: Shape, *_: Any) -> Shape:
    require(isinstance(sizes, tuple) and sizes, "sizes is a list")
    require(x.rank == len(sizes) + 2, "sizes has one for each axis after the channels")
    for size in (*sizes, *x.dims[2:]):
        require(dims.at_most(1, size), "an axis is empty")
    return (*x.dims[:2], *map(as_size, sizes))


def _checked_resize(x: Value, sizes: Shape, mode: str, coordinates: str, rounding: str) -> tuple:
    for given, known in ((mode, MODES), (coordinates, COORDINATES), (rounding, ROUNDINGS)):
        require(given in known, f"'{given}' is none of {', '.join(known)}")
    return x, sizes, mode, coordinates, rounding if mode == "nearest" else "floor"


def _sources(old: int, new: int, coordinates: str) -> Array:
    """Where each new element lies among the old ones."""
    places = np.arange(new)
    if coordinates == "align_corners":
        return places * (old - 1) / max(new - 1, 1)
    if coordinates == "half_pixel":
        return ((2 * places + 1) * old - new) / (2 * new)
    return places * old / new


def _cubic(distance: Array) -> Array:
    a, d = CUBIC_COEFFICIENT, distance
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


def _resize(x: Array, sizes: Ints, mode: str, coordinates: str, rounding: str) -> Array:
    for axis, size in enumerate(sizes, 2):
        at = _sources(x.shape[axis], size, coordinates)
        nearest = ROUNDINGS[rounding](at).astype(np.int64)
        if mode == "nearest":
            x = x.take(nearest, axis, mode="clip")
            continue
        taps = nearest + np.array([0, 1] if mode == "linear" else [-1, 0, 1, 2])[:, None]
        weights = 1 - abs(taps - at) if mode == "linear" else _cubic(abs(taps - at))
        weights = weights.reshape(*taps.shape, *[1] * (x.ndim - 1 - axis))
        x = (x.take(taps, axis, mode="clip") * weights).sum(axis)
    return x


def _resizes_alike(x: Array, sizes: Ints, mode: str, coordinates: str, rounding: str) -> Any:
    """Kernels compute places in float32, and multiply by weights of 0."""
    if mode != "nearest":
        return (abs(x.astype(np.float64)) < 1e30).all()
    choose = ROUNDINGS[rounding]
    for old, new in zip(x.shape[2:], sizes):
        at = _sources(old, new, coordinates)[coordinates != "half_pixel" :]
        is_whole = coordinates != "align_corners" and new % old == 0 and new // old <= 16
        if old != new and not is_whole and (choose(at - 1e-3) != choose(at + 1e-3)).any():
            return False
    return True


def _resize_error(x: Array, sizes: Ints, mode: str, *_: Any) -> Any:
    return 0 if mode == "nearest" else np.max(abs(x), initial=0) * max(x.shape[2:])


def _adaptive(combine: Callable, x: Array, sizes: Ints) -> Array:
    for axis, size in enumerate(sizes, 2):
        old = x.shape[axis]
        windows = (range(i * old // size, -(-(i + 1) * old // size)) for i in range(size))
        x = np.stack([combine(x.take(window, axis), axis) for window in windows], axis)
    return x


def _blocked_shape(to_space: bool, x: Value, block: int, mode: str) -> Shape:
    require(x.rank == 4 and block > 0, "needs [batch, channels, height, width] and a block size")
    require(mode in DEPTH_ORDERS, f"mode is {' or '.join(DEPTH_ORDERS)}")
    batch, channels, *space = x.dims
    for size, step in [(channels, block * block)] if to_space else [(n, block) for n in space]:
        require_equal(size // step * step, size, "the block doesn't divide the size")
    if to_space:
        return batch, channels // (block * block), *(size * block for size in space)
    return batch, channels * block * block, *(size // block for size in space)


def _depth_to_space(x: Array, block: int, mode: str) -> Array:
    n, c, h, w = len(x), x.shape[1] // (block * block), *x.shape[2:]
    if mode == "CRD":
        x = x.reshape(n, c, block, block, h, w).transpose(0, 1, 4, 2, 5, 3)
    else:
        x = x.reshape(n, block, block, c, h, w).transpose(0, 3, 4, 1, 5, 2)
    return x.reshape(n, c, h * block, w * block)


def _space_to_depth(x: Array, block: int, mode: str) -> Array:
    n, c, h, w = *x.shape[:2], x.shape[2] // block, x.shape[3] // block
    order = (0, 1, 3, 5, 2, 4) if mode == "CRD" else (0, 3, 5, 1, 2, 4)
    return x.reshape(n, c, h, block, w, block).transpose(order).reshape(n, c * block**2, h, w)


_BLOCKS = (X, Param("block", Kind.INTEGER), Param("mode", Kind.STRING, "CRD"))
OPS = [
    Op(
        "resize",
        'Interpolates to `sizes`, one for each axis after the channels. `mode` is `"nearest"`,'
        ' `"linear"` or `"cubic"`; `coordinates` is `"asymmetric"`, `"half_pixel"` or'
        " `\"align_corners\"`; `rounding` is ONNX's `nearest_mode`. The defaults are torch's"
        " nearest upsampling. A factor that gives no whole size has no neutral form.",
        (
            *(X, SIZES, Param("mode", Kind.STRING, "nearest")),
            *(
                Param("coordinates", Kind.STRING, "asymmetric"),
                Param("rounding", Kind.STRING, "floor"),
            ),
        ),
        _resized,
        _resize,
        FLOATS,
        normalize=_checked_resize,
        specified=_resizes_alike,
        error_scale=_resize_error,
    ),
    Op(
        "adaptive_avg_pool",
        "The means of windows that are placed so that there are `sizes` of them. A global pool,"
        " with one window, reads as `mean`.",
        (X, SIZES),
        _resized,
        partial(_adaptive, np.mean),
        FLOATS,
    ),
    Op(
        "adaptive_max_pool",
        "Likewise the largest elements, unspecified with NaN. A global pool reads as `amax`.",
        (X, SIZES),
        _resized,
        partial(_adaptive, np.max),
        FLOATS,
        traits=Trait.EXACT | Trait.ORDERS,
    ),
    rearrangement(
        "depth_to_space",
        'Spreads channels over squares of side `block`. With `mode` `"CRD"` a square comes from'
        " neighbouring channels, as in torch's `pixel_shuffle`; with `\"DCR\"`, ONNX's default,"
        " from evenly spaced ones. Torch has only the first.",
        _BLOCKS,
        partial(_blocked_shape, True),
        _depth_to_space,
    ),
    rearrangement(
        "space_to_depth",
        'The inverse of `depth_to_space`. Torch has it for `"CRD"`, and ONNX for `"DCR"`.',
        _BLOCKS,
        partial(_blocked_shape, False),
        _space_to_depth,
        specified=lambda x, *_: x.size,  # torch leaves an empty tensor's shape as it is
    ),
]
