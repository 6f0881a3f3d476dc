"""Operators that combine the elements along some axes, normalizations included."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rewritelang.ir import Dim, Shape, Value, dims
from rewritelang.ir.dtypes import FLOATS
from rewritelang.ir.op import (
    NUMERIC,
    Kind,
    Op,
    Param,
    note_demand,
    require,
    require_equal,
    same_shape,
)
from rewritelang.ir.ops import ranges
from rewritelang.ir.ops.elementwise import X, absolute, has_no_nan
from rewritelang.ir.ops.layout import as_size, with_size
from rewritelang.ir.traits import Trait

AXIS = Param("axis", Kind.AXIS)
AXES = Param("axes", Kind.AXES, None)
POWER = Param("p", Kind.NUMBER, 2.0)
KEEPDIM = Param("keepdim", Kind.FLAG, False)
WEIGHT, BIAS = Param("weight", default=None), Param("bias", default=None)
FROM_AXIS = Param("axis", Kind.AXIS, -1)
EPS = Param("eps", Kind.NUMBER, 1e-5)
Array = np.ndarray
_RANKS = Trait.EXACT | Trait.ORDERS | Trait.DISCONTINUOUS


def _reduced(x: Value, axes: Any, keepdim: bool) -> Shape:
    axes = (axes,) if isinstance(axes, int) else axes
    kept = [(axis not in axes, size) for axis, size in enumerate(x.dims)]
    return tuple(size if stays else 1 for stays, size in kept if stays or keepdim)


def _reduction(
    name: str, doc: str, function: Callable, accepts: Any, on_sizes: bool = False, **more: Any
) -> Op:
    def reference(x: Array, axes: tuple[int, ...], keepdim: bool) -> Array:
        return function(x, axis=axes, keepdims=keepdim)

    params = (X, AXES, KEEPDIM)
    symbolic = reference if on_sizes else None
    return Op(name, doc, params, _reduced, reference, accepts, symbolic=symbolic, **more)


def _extreme(name: str, which: str, function: Callable) -> Op:
    doc = f"The {which} element over `axes`; unspecified with NaN."
    traits = Trait.EXACT | Trait.ORDERS
    return _reduction(name, doc, function, NUMERIC, traits=traits, integer_range=ranges.extreme)


def _norm(name: str, doc: str, params: tuple[Param, ...], *functions: Any, **more: Any) -> Op:
    shape, reference = functions
    more.setdefault("traits", Trait.KEEPS_SHAPE | Trait.SUMS_SQUARES)
    return Op(name, doc, (X, *params, EPS), shape, reference, FLOATS, **more)


def _position(name: str, doc: str, function: Callable) -> Op:
    def reference(x: Array, axis: int, keepdim: bool) -> Array:
        return function(x, axis=axis, keepdims=keepdim)

    more: Any = {"traits": Trait.ORDERS | Trait.DISCONTINUOUS, "integer_range": ranges.position}
    return Op(name, doc, (X, AXIS, KEEPDIM), _reduced, reference, NUMERIC, "i64", **more)


def _with_position(name: str, extreme: str, position: str) -> Op:
    def reference(x: Array, axis: int, keepdim: bool) -> list[Array]:
        return [getattr(np, each)(x, axis, keepdims=keepdim) for each in (extreme, position)]

    return Op(
        name,
        f"`{extreme}` and `{position}` at once. While the indices are unread, it is `{extreme}`.",
        (X, AXIS, KEEPDIM),
        lambda *args: [_reduced(*args)] * 2,
        reference,
        NUMERIC,
        dtype=(None, "i64"),
        traits=_RANKS,
        multiple=True,
    )


def _topk_shapes(x: Value, k: Dim, axis: int, _: bool) -> list[Shape]:
    require(dims.at_most(0, k), "k is negative")
    require(dims.at_most(k, x.dims[axis]), "k is larger than the axis")
    return [with_size(x.dims, axis, as_size(k))] * 2


def _topk(x: Array, k: int, axis: int, largest: bool) -> list[Array]:
    keys = (-x if x.dtype.kind == "f" else ~x) if largest else x
    indices = np.argsort(keys, axis, kind="stable").take(range(k), axis)
    return [np.take_along_axis(x, indices, axis), indices]


def _has_no_tie(x: Array, k: int, axis: int, largest: bool) -> Any:
    best = _topk(x, min(k + 1, x.shape[axis]), axis, largest)[0].swapaxes(0, axis)
    return (x == x).all() and (best[1:] != best[:-1]).all()


def mean(x: Array, axis: tuple[int, ...], keepdims: bool = True) -> Array:
    """Like NumPy's, without its warning on an empty tensor."""
    return x.sum(axis, keepdims=keepdims) / dims.product(x.shape[each] for each in axis)


def _var(x: Array, axes: tuple[int, ...], keepdim: bool, correction: float) -> Array:
    count: Any = dims.product(x.shape[axis] for axis in axes)
    return np.square(x - mean(x, axes)).sum(axes, keepdims=keepdim) / (count - correction)


def _checked_power(*args: Any) -> tuple:
    require(args[-1] > 0, "p must be positive")
    return *args[:-1], float(args[-1])


def _vector_norm(x: Array, axes: Any, keepdim: bool, p: float) -> Array:
    if p == np.inf:
        return abs(x).max(axes, keepdims=keepdim)
    return (abs(x) ** p).sum(axes, keepdims=keepdim) ** (1 / p)


def _has_ordinary_powers(x: Array, *rest: Any) -> Any:
    """Kernels differ in the precision that they sum in."""
    if rest[-1] == np.inf:
        return x.size and has_no_nan(x)
    powers = abs(x[(x != 0) & np.isfinite(x)].astype(np.float64)) ** rest[-1]
    return ((powers > 1e-30) & (powers < 1e30)).all()


def _lp_normalize(x: Array, axis: int, p: float) -> Array:
    norm = _vector_norm(x, axis, True, p)
    return np.where(norm == 0, 0, x / norm)


def log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _rms(x: Array, first_axis: int, eps: float) -> Array:
    return x / np.sqrt(mean(x * x, tuple(range(first_axis, x.ndim))) + eps)


def _standardized(x: Array, first_axis: int, eps: float) -> Array:
    return _rms(x - mean(x, tuple(range(first_axis, x.ndim))), first_axis, eps)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _per_channel(x: Array, *vectors: Array | None) -> list[Any]:
    return [None if v is None else v.reshape(-1, *[1] * (x.ndim - 2)) for v in vectors]


def _batch_norm(x: Array, *rest: Any) -> Array:
    weight, bias, center, var = _per_channel(x, *rest[:4])
    return _affine((x - center) / np.sqrt(var + rest[4]), weight, bias)


def _group_norm(x: Array, groups: int, weight: Any, bias: Any, eps: float) -> Array:
    grouped = x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
    return _affine(_standardized(grouped, 2, eps).reshape(x.shape), *_per_channel(x, weight, bias))


def _centred_norm(
    name: str, doc: str, params: tuple[Param, ...], *functions: Any, rows: Callable[..., Any]
) -> Op:
    """`rows` gives the leading sizes of a shape in which each row is normalized by itself."""

    def offsets(x: Array, *rest: Any) -> Array:
        """Each row's mean, in units of its spread."""
        if not x.size:
            return x
        each = x.astype(np.float64).reshape(*rows(x, *rest), -1)
        offset = abs(each.mean(-1, keepdims=True)) / np.sqrt(each.var(-1, keepdims=True) + rest[-1])
        return np.broadcast_to(offset, each.shape).reshape(x.shape)

    def error_scale(x: Array, *rest: Any) -> Any:
        """Kernels scale the mean apart from `x`."""
        weight = rest[params.index(WEIGHT)]
        gain = 1 if weight is None else np.max(abs(weight), initial=0, where=np.isfinite(weight))
        return offsets(x, *rest) * gain

    def specified(*args: Any) -> Any:
        """Without an `eps`, equal numbers give NaN only if their mean happens not to round."""
        return args[-1] != 0 or not np.isinf(offsets(*args)).any()

    doc += " Unspecified for equal numbers if `eps` is 0."
    return _norm(name, doc, params, *functions, error_scale=error_scale, specified=specified)


def _over_trailing_axes(x: Value, *rest: Any) -> Shape | None:
    *vectors, axis, _ = rest
    for vector in vectors:
        if vector is not None and vector.shape is not None and x.shape is not None:
            spanned = x.shape[axis:]
            fits = len(spanned) == vector.rank and all(
                a == b or (a != 1 and dims.equal(a, b) is None)
                for a, b in zip(vector.shape, spanned)
            )
            require(fits, "weight and bias span the normalized axes")
            note_demand(spanned[-1], vector.shape[-1])
    return x.shape


def _over_channels(least_rank: int) -> Callable[..., Shape]:
    def shape(x: Value, *rest: Any) -> Shape:
        require(x.rank >= least_rank, f"needs rank {least_rank} or more")
        for vector in rest:
            if isinstance(vector, Value) and vector.shape is not None:
                require(vector.rank == 1, "needs one element for each channel")
                require_equal(x.dims[1], vector.dims[0], "needs one element for each channel")
        return x.dims

    return shape


def _over_groups(x: Value, groups: int, *rest: Any) -> Shape:
    shape = _over_channels(2)(x, *rest)
    require(groups > 0 and dims.equal(shape[1] % groups, 0), "groups must divide the channels")
    return shape


OPS = [
    _reduction(
        "sum",
        "The sum over `axes` (by default all).",
        np.sum,
        NUMERIC,
        on_sizes=True,
        integer_range=ranges.summed,
        traits=Trait.SUMS,
    ),
    _reduction("prod", "The product over `axes`.", np.prod, NUMERIC, on_sizes=True),
    _reduction(
        "mean",
        "The mean over `axes`; unspecified of no elements.",
        mean,
        FLOATS,
        traits=Trait.SUMS | Trait.AVERAGES,
    ),
    _extreme("amax", "largest", np.max),
    _extreme("amin", "smallest", np.min),
    _position("argmax", "The index of the first largest element, as for `amax`.", np.argmax),
    _position("argmin", "The index of the first smallest element, as for `amin`.", np.argmin),
    _with_position("max_with_indices", "amax", "argmax"),
    _with_position("min_with_indices", "amin", "argmin"),
    Op(
        "var",
        "The squared distances from the mean, summed and divided by their number less"
        " `correction`, which is 1 by default in torch. Unspecified unless that is positive.",
        (X, AXES, KEEPDIM, Param("correction", Kind.NUMBER, 0)),
        lambda x, axes, keepdim, _: _reduced(x, axes, keepdim),
        _var,
        FLOATS,
        specified=lambda x, axes, _, less: math.prod(x.shape[a] for a in axes) > max(less, 0),
        traits=Trait.SUMS_SQUARES,
    ),
    Op(
        "vector_norm",
        "`sum(abs(x) ** p) ** (1 / p)` over `axes`, or the largest magnitude if `p` is `inf`.",
        (X, AXES, KEEPDIM, POWER),
        lambda x, axes, keepdim, _: _reduced(x, axes, keepdim),
        _vector_norm,
        FLOATS,
        normalize=_checked_power,
        specified=_has_ordinary_powers,
        traits=Trait.SUMS_SQUARES | Trait.ANY_LAYOUT,
    ),
    Op(
        "lp_normalize",
        "`x` divided by its `vector_norm` along `axis`, and 0 where that is 0.",
        (X, FROM_AXIS, POWER),
        same_shape,
        _lp_normalize,
        FLOATS,
        normalize=_checked_power,
        specified=_has_ordinary_powers,
        traits=Trait.SUMS_SQUARES,
    ),
    Op(
        "topk",
        "The `k` largest or smallest elements in order, and their indices; unspecified at a tie.",
        (X, Param("k", Kind.SIZE), FROM_AXIS, Param("largest", Kind.FLAG, True)),
        _topk_shapes,
        _topk,
        NUMERIC,
        dtype=(None, "i64"),
        specified=_has_no_tie,
        traits=_RANKS,
        multiple=True,
    ),
    Op(
        "cumsum",
        "The running sum.",
        (X, AXIS),
        same_shape,
        np.cumsum,
        NUMERIC,
        traits=Trait.SUMS,
        integer_range=ranges.summed,
    ),
    Op(
        "softmax",
        "`exp(x)` divided by its sum along `axis`.",
        (X, AXIS),
        same_shape,
        lambda x, axis: np.exp(log_softmax(x, axis)),
        FLOATS,
        bounds=(0, 1),
        traits=Trait.AVERAGES,
    ),
    Op(
        "log_softmax",
        "`log(softmax(x, axis))`.",
        (X, AXIS),
        same_shape,
        log_softmax,
        FLOATS,
        error_scale=absolute,
    ),
    _norm(
        "batch_norm",
        "Normalizes axis 1 with stored statistics, as at inference.",
        (WEIGHT, BIAS, Param("mean"), Param("var")),
        _over_channels(2),
        _batch_norm,
        traits=Trait.KEEPS_SHAPE,
    ),
    _centred_norm(
        "layer_norm",
        "Zero mean and unit variance over the axes from `axis` on, times `weight`, plus `bias`.",
        (WEIGHT, BIAS, FROM_AXIS),
        _over_trailing_axes,
        lambda x, weight, bias, axis, eps: _affine(_standardized(x, axis, eps), weight, bias),
        rows=lambda x, weight, bias, axis, _: x.shape[:axis],
    ),
    _norm(
        "rms_norm",
        "Unit mean square over the axes from `axis` on, times `weight`.",
        (WEIGHT, FROM_AXIS),
        _over_trailing_axes,
        lambda x, weight, axis, eps: _affine(_rms(x, axis, eps), weight, None),
    ),
    _centred_norm(
        "group_norm",
        "Zero mean and unit variance in each group of channels; `weight` and `bias` per channel.",
        (Param("groups", Kind.INTEGER), WEIGHT, BIAS),
        _over_groups,
        _group_norm,
        rows=lambda x, groups, *_: (len(x), groups),
    ),
    _centred_norm(
        "instance_norm",
        "`group_norm` with a group for each channel.",
        (WEIGHT, BIAS),
        _over_channels(3),
        lambda x, *rest: _group_norm(x, x.shape[1], *rest),
        rows=lambda x, *_: x.shape[:2],
    ),
]
