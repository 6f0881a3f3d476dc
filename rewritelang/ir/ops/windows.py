"""Convolutions and pools, on [batch, channels, *space].

`padding` lists the amounts before each spatial axis, then those after.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rewritelang.ir import Dim, Shape, Value, dims, dtypes
from rewritelang.ir.dtypes import FLOATS
from rewritelang.ir.op import Cost, Kind, Op, Param, require, require_equal
from rewritelang.ir.traits import Trait

Array = np.ndarray
Ints = tuple[int, ...]
OPERANDS = (Param("x"), Param("weight"), Param("bias", default=None))
KERNEL = Param("kernel", Kind.INTS)
STRIDE = Param("stride", Kind.INTS, 1)
PADDING = Param("padding", Kind.INTS, 0)
DILATION = Param("dilation", Kind.INTS, 1)
OUTPUT_PADDING = Param("output_padding", Kind.INTS, 0)
GROUPS = Param("groups", Kind.INTEGER, 1)
CEIL_MODE = Param("ceil_mode", Kind.FLAG, False)


def _conv_is_specified(x: Array, w: Array, bias: Any, stride: Ints, padding: Ints, *_: Any) -> Any:
    """Some kernels multiply by the padding. torch's for bf16 reads channels in pairs, and so
    multiplies a neighbour of an odd last one by 0."""
    reads_beyond = (
        dtypes.from_numpy(x.dtype) == "bf16" and x.shape[1] == w.shape[1] and x.shape[1] % 2
    )
    return (not any(padding) or np.isfinite(w).all()) and (not reads_beyond or np.isfinite(x).all())


def _window_op(
    name: str,
    doc: str,
    params: tuple[Param, ...],
    shape: Callable,
    reference: Callable,
    **more: Any,
) -> Op:
    def normalize(*args: Any) -> tuple:
        space = args[1].rank - 2 if isinstance(args[1], Value) else len(args[1])
        require(space > 0, f"{name} needs a spatial axis")
        require(args[0].shape is None or args[0].rank == space + 2, "the ranks don't agree")
        spelt_out = list(args)
        for index, param in enumerate(params):
            if param.kind is Kind.INTS:
                length, given = space * (2 if param is PADDING else 1), args[index]
                spelt_out[index] = given = (given,) * length if isinstance(given, int) else given
                least = 0 if param.default == 0 else 1
                require(len(given) == length, f"{param.name} needs {length} entries")
                require(min(given) >= least, f"{param.name} must be at least {least}")
        return tuple(spelt_out)

    more["traits"] = more.get("traits", Trait.NONE) | Trait.PADS
    return Op(name, doc, params, shape, reference, FLOATS, normalize=normalize, **more)


def _steps(
    space: Shape, kernel: Shape, stride: Ints, padding: Ints, dilation: Ints, ceil: bool = False
) -> Shape:
    def count(size: Dim, width: Dim, step: int, before: int, after: int, gap: int) -> Dim:
        room = size + before + after - gap * (width - 1) - 1
        require(dims.at_most(0, room), "the window is larger than the input")
        if not ceil:
            return room // step + 1
        # A last window that would start in the padding is dropped.
        return dims.minimum((room + step - 1) // step, (size + before - 1) // step) + 1

    return tuple(map(count, space, kernel, stride, padding, padding[len(space) :], dilation))


def _require_channels(x: Value, wanted: Dim, bias: Value | None, made: Dim) -> None:
    require_equal(x.dims[1], wanted, "the weight is for another number of channels")
    if bias is not None and bias.shape is not None:
        require(bias.rank == 1 and dims.equal(bias.dims[0], made), "the bias has another size")


def _conv_shape(x: Value, w: Value, bias: Any, *geometry: Any) -> Shape:
    stride, padding, dilation, groups = geometry
    _require_channels(x, w.dims[1] * groups, bias, w.dims[0])
    require(dims.equal(w.dims[0] % groups, 0), "groups must divide the channels")
    return (x.dims[0], w.dims[0], *_steps(x.dims[2:], w.dims[2:], stride, padding, dilation))


def _spread_out(space: Shape, kernel: Shape, stride: Ints, extra: Ints, dilation: Ints) -> Shape:
    each = zip(space, kernel, stride, extra, dilation)
    return tuple((n - 1) * step + gap * (k - 1) + 1 + more for n, k, step, more, gap in each)


def _conv_transpose_shape(x: Value, w: Value, bias: Any, *geometry: Any) -> Shape:
    stride, padding, extra, dilation, groups = geometry
    _require_channels(x, w.dims[0], bias, w.dims[1] * groups)
    require(dims.equal(w.dims[0] % groups, 0), "groups must divide the channels")
    full = _spread_out(x.dims[2:], w.dims[2:], stride, extra, dilation)
    space = [size - a - b for size, a, b in zip(full, padding, padding[len(full) :])]
    for size in space:
        require(dims.at_most(1, size), "the padding leaves nothing")
    return (x.dims[0], w.dims[1] * groups, *space)


def _taps(kernel: Any, counts: Any, stride: Ints, dilation: Ints) -> Iterator[tuple[Any, Any]]:
    """For each place in the window: its index, and the elements that it meets."""
    for tap in np.ndindex(*kernel):
        each = zip(tap, counts, stride, dilation)
        yield (..., *tap), (..., *(slice(t * d, t * d + n * s, s) for t, n, s, d in each))


def _padded(x: Array, padding: Ints, fill: float, spare: Ints | None = None) -> Array:
    space = x.ndim - 2
    after = np.add(padding[space:], spare or 0)
    return np.pad(x, [(0, 0), (0, 0), *zip(padding, after)], constant_values=fill)


def _mix_channels(x: Array, matrices: Array) -> Array:
    """Apply [groups, out, in] matrices to axis 1."""
    groups, made, taken = matrices.shape
    grouped = x.reshape(len(x), groups, taken, *x.shape[2:])
    mixed = np.einsum("goi,ngi...->ngo...", matrices, grouped)
    return mixed.reshape(len(x), groups * made, *x.shape[2:])


def _biased(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def _conv(x: Array, w: Array, bias: Any, *geometry: Any) -> Array:
    stride, padding, dilation, groups = geometry
    counts = _steps(x.shape[2:], w.shape[2:], stride, padding, dilation)
    x, w = _padded(x, padding, 0), w.reshape(groups, -1, *w.shape[1:])
    taps = _taps(w.shape[3:], counts, stride, dilation)
    return _biased(np.sum([_mix_channels(x[met], w[tap]) for tap, met in taps], 0), bias)


def _conv_transpose(x: Array, w: Array, bias: Any, *geometry: Any) -> Array:
    stride, padding, extra, dilation, groups = geometry
    full: Any = _spread_out(x.shape[2:], w.shape[2:], stride, extra, dilation)
    y = np.zeros((len(x), w.shape[1] * groups, *full), x.dtype)
    w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
    for tap, met in _taps(w.shape[3:], x.shape[2:], stride, dilation):
        y[met] += _mix_channels(x, w[tap])
    kept: Any = (slice(a, size - b) for size, a, b in zip(full, padding, padding[len(full) :]))
    return _biased(y[(..., *kept)], bias)


def _pool_shape(x: Value, *geometry: Any) -> Shape:
    return (*x.dims[:2], *_steps(x.dims[2:], *geometry[:5]))


def _windows(x: Array, fill: float, beyond: float, *geometry: Any) -> list[Array]:
    """`beyond` fills what a last window overhangs in ceil mode."""
    kernel, stride, padding, dilation, _ = geometry
    counts = _steps(x.shape[2:], *geometry)
    x = _padded(_padded(x, padding, fill), (0,) * len(padding), beyond, stride)
    return [x[met] for _, met in _taps(kernel, counts, stride, dilation)]


def _max_pool_with_indices(x: Array, *rest: Any) -> list[Array]:
    *geometry, flat = rest
    places = np.arange(x.size).reshape(x.shape) % (x.size if flat else math.prod(x.shape[2:]) or 1)
    values = np.array(_windows(x, -np.inf, -np.inf, *geometry))
    indices = np.array(_windows(places, -1, -1, *geometry))
    return [values.max(0), np.take_along_axis(indices, values.argmax(0)[None], 0)[0]]


def _avg_pool(x: Array, *rest: Any) -> Array:
    *geometry, count_padding = rest
    counted = _windows(np.ones_like(x), float(count_padding), 0, *geometry)
    return np.sum(_windows(x, 0, 0, *geometry), 0) / np.sum(counted, 0)


_POOL = (Param("x"), KERNEL, STRIDE, PADDING, DILATION, CEIL_MODE)
OPS = [
    _window_op(
        "conv",
        "Convolution with a [out, in / groups, *kernel] weight. `padding` lists the zeros before"
        " each spatial axis, then those after.",
        (*OPERANDS, STRIDE, PADDING, DILATION, GROUPS),
        _conv_shape,
        _conv,
        cost=Cost.PRODUCT,
        specified=_conv_is_specified,
    ),
    _window_op(
        "conv_transpose",
        "Transposed convolution with a [in, out / groups, *kernel] weight.",
        (*OPERANDS, STRIDE, PADDING, OUTPUT_PADDING, DILATION, GROUPS),
        _conv_transpose_shape,
        _conv_transpose,
        cost=Cost.PRODUCT,
        specified=lambda x, w, *_: np.isfinite(w).all(),
        traits=Trait.SUMS_IN_HALF,
    ),
    _window_op(
        "max_pool",
        "The largest element of each window; padding never wins. Unspecified for a window with NaN"
        " or with only minus infinity.",
        _POOL,
        _pool_shape,
        lambda x, *geometry: np.max(_windows(x, -np.inf, -np.inf, *geometry), 0),
        traits=Trait.EXACT | Trait.ORDERS,
    ),
    _window_op(
        "max_pool_with_indices",
        "`max_pool`, and where the first largest element of each window is. Places are counted"
        " through one channel of one image, as in torch, or if `flat` through all of `x`, as in"
        " ONNX. Core ATen has no other pool, so there it is `max_pool` while they are unread.",
        (*_POOL, Param("flat", Kind.FLAG, False)),
        lambda *args: [_pool_shape(*args)] * 2,
        _max_pool_with_indices,
        dtype=(None, "i64"),
        specified=lambda x, *_: (x > dtypes.limits(dtypes.from_numpy(x.dtype))[0]).all(),
        traits=Trait.EXACT | Trait.ORDERS | Trait.DISCONTINUOUS,
        multiple=True,
    ),
    _window_op(
        "avg_pool",
        "The mean of each window. A global pool reads as `mean`.",
        (*_POOL, Param("count_padding", Kind.FLAG, True)),
        _pool_shape,
        _avg_pool,
    ),
]
