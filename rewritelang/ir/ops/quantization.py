"""Between floats and integers that stand for them, by a scale and a zero point."""

import math
from typing import Any

import numpy as np

from rewritelang.ir import Shape, Value, dtypes
from rewritelang.ir.op import Kind, Op, Param, require, require_equal
from rewritelang.ir.ops.elementwise import X
from rewritelang.ir.ops.layout import Array, with_size
from rewritelang.ir.traits import Trait

LEVELS = ("u8", "i8", "u16", "i16", *dtypes.PACKED, "i32")
# A number in one of these places takes the last dtype.
SCALE = Param("scale", accepts=("f64", "f16", "bf16", "f32"))
ZERO = Param("zero", default=None, accepts=("i64", *LEVELS))
GRANULARITY = (Param("axis", Kind.AXIS, None), Param("block", Kind.INTEGER, 0))
_FLOATS = ("f32", "f16", "bf16")


def _shape(x: Value, scale: Value, zero: Value | None, axis: int | None, block: int) -> Shape:
    require(block >= 0 and (axis is not None or not block), "blocks need an axis and a size")
    wanted: Shape = (1,) * min(scale.rank, 1)
    if axis is not None:
        size = x.dims[axis]
        wanted = with_size(x.dims, axis, (size + block - 1) // block) if block else (size,)
    for given in (scale, zero) if zero and zero.dims not in ((), (1,)) else (scale,):
        message = f"scale and zero need the shape {list(wanted)} here"
        require(given.rank == len(wanted), message)
        for pair in zip(given.dims, wanted):
            require_equal(*pair, message)
    return x.dims


def _spread(given: Array | None, x: Array, axis: int | None, block: int) -> Any:
    """A scale or a zero point, to be broadcast with `x`."""
    if given is None:
        return 0
    if given.dtype.kind != "f":
        given = given.astype(np.int64)
    if axis is None or given.size == 1:
        return given.reshape(())
    if block:
        return given.take(np.arange(x.shape[axis]) // block, axis)
    return given.reshape(-1, *[1] * (x.ndim - 1 - axis))


def _normalized_range(*args: Any) -> tuple:
    *rest, low, high = args
    require(args[3] in LEVELS, f"quantize gives one of {', '.join(LEVELS)}")
    least, most = dtypes.limits(args[3])
    low, high = -math.inf if low <= least else low, math.inf if high >= most else high
    is_whole = all(math.isinf(end) or float(end).is_integer() for end in (low, high))
    require(is_whole and max(low, least) <= min(high, most), "min and max are levels, in order")
    return *rest, low, high


def _quantize(x: Array, scale: Array, zero: Any, dtype: str, *rest: Any) -> Array:
    axis, block, low, high = rest
    least, most = dtypes.limits(dtype)
    steps = np.rint(x / _spread(scale, x, axis, block)).astype(np.float64)
    return np.clip(steps + _spread(zero, x, axis, block), max(low, least), min(high, most))


def _dequantize(x: Array, scale: Array, zero: Any, axis: Any, block: int, _: str) -> Array:
    steps = x.astype(np.int64) - _spread(zero, x, axis, block)
    return steps.astype(scale.dtype) * _spread(scale, x, axis, block)


def _dequantized_shape(x: Value, *rest: Any) -> Shape:
    require(rest[-1] in _FLOATS, f"dequantize gives one of {', '.join(_FLOATS)}")
    return _shape(x, *rest[:-1])


def _is_ordinary(x: Array, scale: Array, *_: Any) -> Any:
    """Torch multiplies by the scale's reciprocal, and some kernels count steps in an i32."""
    most = np.max(abs(x.astype(np.float32)), initial=1) * abs(1 / scale.astype(np.float32))
    return np.isfinite(scale).all() and (most < 2**30).all()


OPS = [
    Op(
        "quantize",
        "`clip(round(x / scale) + zero, min, max)` as `dtype`, whose range bounds it too. `scale`"
        " and `zero` are scalars; with `axis`, vectors along it; with `block` too, they have the"
        " rank of `x` and an element for each `block` along `axis`. Within rounding of a half, a"
        " runtime may take either level. On torch `zero` may be a wider integer than `dtype`.",
        (
            *(X, SCALE, ZERO, Param("dtype", Kind.DTYPE), *GRANULARITY),
            *(Param("min", Kind.NUMBER, -math.inf), Param("max", Kind.NUMBER, math.inf)),
        ),
        lambda x, scale, zero, _, axis, block, *ends: _shape(x, scale, zero, axis, block),
        _quantize,
        _FLOATS,
        dtype=lambda *args: args[3],
        normalize=_normalized_range,
        specified=_is_ordinary,
        traits=Trait.QUANTIZES | Trait.DISCONTINUOUS | Trait.KEEPS_SHAPE,
    ),
    Op(
        "dequantize",
        "`(x - zero) * scale` as `dtype`, with `scale` and `zero` as for `quantize`. It stays in"
        " the graph even where `x` is a constant.",
        (X, SCALE, ZERO, *GRANULARITY, Param("dtype", Kind.DTYPE, "f32")),
        _dequantized_shape,
        _dequantize,
        LEVELS,
        dtype=lambda *args: args[-1],
        traits=Trait.QUANTIZED | Trait.STEADY | Trait.KEEPS_SHAPE,
    ),
]
