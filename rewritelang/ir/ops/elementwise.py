"""Operators that work element by element, with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np

from rewritelang.ir import Dim, Shape, Sym, Unknown, Value, dims, dtypes
from rewritelang.ir.dtypes import COMPUTABLE, FLOATS, SIGNED
from rewritelang.ir.op import (
    NUMERIC,
    Cost,
    IllTyped,
    Kind,
    Op,
    Param,
    note_demand,
    require,
    require_equal,
    same_shape,
)
from rewritelang.ir.ops import ranges
from rewritelang.ir.traits import Trait

BOOL = ("bool",)
X = Param("x")
EXACT = Trait.EXACT | Trait.BIT_EXACT
MOVES = EXACT | Trait.SELECTS | Trait.MAKES_NO_NAN
_STEP = EXACT | Trait.DISCONTINUOUS
_ROUNDED = Trait.CORRECTLY_ROUNDED | Trait.BIT_EXACT
_ARITHMETIC = _ROUNDED | Trait.WRAPS | Trait.MONOTONE
_NEGATES = EXACT | Trait.WRAPS | Trait.SCALES
_PRODUCT = _ARITHMETIC | Trait.SCALES
_QUOTIENT = _ROUNDED | Trait.SCALES | Trait.DIVIDES
_CLAMP = Trait.EXACT | Trait.MONOTONE
_WHOLE = Trait.STEADY | Trait.DIVIDES | Trait.DISCONTINUOUS


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    return reduce(_broadcast_pair, shapes, ())


def _broadcast_pair(a: Shape, b: Shape) -> Shape:
    if len(a) < len(b):
        a, b = b, a
    lead = len(a) - len(b)
    if a[lead:] == b:
        return a
    for pair in zip(a[lead:], b):
        if 1 not in pair:
            note_demand(*pair)
    try:
        return (*a[:lead], *map(dims.broadcast, a[lead:], b))
    except ValueError as mismatch:
        raise IllTyped(str(mismatch)) from None


def require_broadcast_to(value: Value | None, shape: Shape, what: str) -> None:
    if value is not None and value.shape is not None:
        require(len(value.shape) <= len(shape), f"{what} has too many axes")
        for size, target in zip(reversed(value.shape), reversed(shape)):
            fits = dims.equal(size, 1) is not False or dims.equal(size, target)
            require(fits, f"{what} doesn't broadcast to the result")
            if 1 not in (size, target):
                note_demand(size, target)


def _broadcast(first: Value, *others: Value) -> Shape:
    shape = first.dims
    for other in others:
        shape = _broadcast_pair(shape, other.dims)
    return shape


def _unary(
    name: str, doc: str, reference: Callable, *params: Param, accepts: Any = FLOATS, **more: Any
) -> Op:
    return Op(name, doc, (X, *params), same_shape, reference, accepts, elementwise=True, **more)


def _binary(name: str, doc: str, reference: Callable, accepts: Any = NUMERIC, **more: Any) -> Op:
    params = (Param("a"), Param("b"))
    return Op(name, doc, params, _broadcast, reference, accepts, elementwise=True, **more)


def _gated(name: str, doc: str, gate: Callable) -> Op:
    return _unary(name, doc, lambda x: x * gate(x), error_scale=like_operand)


def _each(function: Callable, count: int = 2) -> Callable:
    return np.frompyfunc(function, count, 1)


def _comparison(
    name: str, doc: str, reference: Callable, decide: Callable, negated: bool = False, **more: Any
) -> Op:
    def symbolic(a: Dim, b: Dim) -> bool:
        if (answer := decide(a, b)) is None:
            raise Unknown
        return answer != negated

    return _binary(
        name, doc, reference, dtype="bool", symbolic=_each(symbolic), traits=_STEP, **more
    )


def _division(name: str, doc: str, reference: Callable, symbolic: Callable, traits: Trait) -> Op:
    def defined(a: np.ndarray, b: np.ndarray) -> Any:
        wraps = a.dtype.kind == "i" and (a == np.iinfo(a.dtype).min) & (b == -1)
        return a.dtype.kind not in "iu" or (b.all() and not np.any(wraps))

    scale = like_operand if symbolic is _remainder else None
    more = {"symbolic": symbolic, "defined": defined, "error_scale": scale}
    bounds = ranges.remainder if name == "remainder" else None if scale else ranges.quotient
    return _binary(name, doc, reference, traits=traits, integer_range=bounds, **more)


def absolute(*_: Any) -> int:
    return 1


def like_operand(x: np.ndarray, *_: Any) -> np.ndarray:
    return abs(x)


def has_no_nan(x: np.ndarray, *_: Any) -> Any:
    return (x == x).all()


def _slope_on_axis(x: Value, slope: Value, axis: int | None) -> tuple:
    """Where the slope broadcasts as it is, there is no axis."""
    is_last = axis == x.rank - 1 and slope.dims == x.dims[-1:]
    return x, slope, None if is_last or slope.dims == (1,) else axis


def _prelu_shape(x: Value, slope: Value, axis: int | None) -> Shape:
    require(axis is None or slope.rank == 1, "along an axis, the slope is a vector")
    if axis is not None and isinstance(slope.dims[0], int):
        require_equal(x.dims[axis], slope.dims[0], "the slope has another size than the axis")
        return x.dims
    sizes = x.dims[: None if axis is None else axis + 1]
    # Runtimes would also broadcast `x`, so a size that may differ won't do.
    fits = slope.rank <= len(sizes) and all(
        a in (1, b) for a, b in zip(slope.dims[::-1], sizes[::-1])
    )
    require(fits, "the slope isn't sure to broadcast to x")
    return x.dims


def _prelu(x: np.ndarray, slope: np.ndarray, axis: int | None) -> np.ndarray:
    slope = slope if axis is None else slope.reshape(-1, *[1] * (x.ndim - 1 - axis))
    return np.where(x > 0, x, x * slope)


def _cast_fits(x: np.ndarray, dtype: str) -> Any:
    if x.dtype.kind in "biu" or dtype not in dtypes.INTEGERS:
        return True
    (low, high), wide = dtypes.limits(dtype), x.astype(np.float64)
    return ((wide >= low) & (wide < high + 1)).all()


def _power_fits(a: np.ndarray, b: np.ndarray) -> Any:
    if a.dtype.kind not in "iu":
        return True
    return (abs(a.astype(np.float64)) ** b <= min(np.iinfo(a.dtype).max, 2**53)).all()


def _number(name: str, default: float) -> Param:
    return Param(name, Kind.NUMBER, default)


def _erf(x: np.ndarray) -> np.ndarray:
    return np.asarray(_each(math.erf, 1)(x), np.float64)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _gelu(x: np.ndarray, approximate: str) -> np.ndarray:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + _erf(x / math.sqrt(2)))


def _checked_gelu(x: Value, approximate: str) -> tuple:
    require(approximate in ("none", "tanh"), 'approximate is "none" or "tanh"')
    return x, approximate


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _of_non_negative(function: Callable[[Dim, Dim], Dim]) -> Callable:
    """Rounding down and rounding toward zero agree on these."""

    def checked(a: Dim, b: Dim) -> Dim:
        if dims.bounds(a)[0] < 0 or dims.bounds(b)[0] < 0 or b == 0:
            raise Unknown
        return function(a, b)

    return _each(checked)


def _clip(x: np.ndarray, low: float, high: float) -> np.ndarray:
    x = x if low == -math.inf else np.maximum(x, np.asarray(low).astype(x.dtype))
    return x if high == math.inf else np.minimum(x, np.asarray(high).astype(x.dtype))


def _abs_of_size(size: Dim) -> Dim:
    if isinstance(size, Sym) and size.low < 0:
        raise Unknown
    return size if isinstance(size, Sym) else abs(size)


def _cast_sizes(x: np.ndarray, dtype: str) -> np.ndarray:
    low, high = dtypes.limits(dtype)
    ranges = [dims.bounds(size) for size in x.flat]
    if dtype != "i64" and not all(low <= least and most <= high for least, most in ranges):
        raise Unknown
    return x


def _where_sizes(condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if any(isinstance(flag, Sym) for flag in condition.flat):
        raise Unknown
    return np.where(condition.astype(bool), a, b)


_CHAIN = {"commutative": True, "associative": True}
_EXTREME = {"commutative": True, "traits": _CLAMP}
_SIGNED = FLOATS + SIGNED
_LOGICAL: dict[str, Any] = {"accepts": BOOL, "commutative": True, "traits": EXACT}
_truncated = _each(dims.truncating_divide)
_remainder = _of_non_negative(lambda a, b: a % b)
_quotient = _of_non_negative(dims.floor_divide)

OPS = [
    _unary(
        "identity",
        "`x` itself: also a copy, an alias or a dropout that is switched off.",
        lambda x: x,
        accepts=None,
        symbolic=lambda x: x,
        cost=Cost.VIEW,
        rearranges=True,
        traits=MOVES,
    ),
    _unary(
        "cast",
        "`x` as another dtype; floats are truncated to integers.",
        lambda x, _: x,
        Param("dtype", Kind.DTYPE),
        accepts=None,
        dtype=lambda _, dtype: dtype,
        symbolic=_cast_sizes,
        defined=_cast_fits,
        traits=Trait.CORRECTLY_ROUNDED | Trait.CONVERTS | Trait.SELECTS | Trait.MAKES_NO_NAN,
    ),
    _unary(
        "neg",
        "`-x`.",
        np.negative,
        accepts=_SIGNED,
        symbolic=np.negative,
        traits=_NEGATES,
        integer_range=ranges.negated,
    ),
    _unary(
        "abs",
        "The magnitude.",
        np.abs,
        accepts=NUMERIC,
        symbolic=_each(_abs_of_size, 1),
        traits=EXACT | Trait.WRAPS,
        integer_range=ranges.magnitude,
    ),
    _unary(
        "sign",
        "-1, 0 or 1; unspecified of NaN.",
        np.sign,
        accepts=NUMERIC,
        specified=has_no_nan,
        bounds=(-1, 1),
        traits=Trait.EXACT | Trait.DISCONTINUOUS,
    ),
    _unary("sqrt", "The square root.", np.sqrt, traits=Trait.CORRECTLY_ROUNDED),
    _unary("rsqrt", "`1 / sqrt(x)`.", lambda x: 1 / np.sqrt(x), traits=Trait.DIVIDES),
    _unary("reciprocal", "`1 / x`.", lambda x: 1 / x, traits=_QUOTIENT),
    _unary("exp", "The exponential.", np.exp, bounds=(0, math.inf)),
    _unary("log", "The natural logarithm.", np.log),
    _unary("sin", "The sine.", np.sin, error_scale=absolute, bounds=(-1, 1)),
    _unary("cos", "The cosine.", np.cos, error_scale=absolute, bounds=(-1, 1)),
    _unary("tan", "The tangent.", np.tan),
    _unary("asin", "The inverse sine.", np.arcsin),
    _unary("acos", "The inverse cosine.", np.arccos),
    _unary("atan", "The inverse tangent.", np.arctan),
    _unary("sinh", "The hyperbolic sine.", np.sinh),
    _unary("cosh", "The hyperbolic cosine.", np.cosh),
    _unary("asinh", "The inverse hyperbolic sine.", np.arcsinh),
    _unary("acosh", "The inverse hyperbolic cosine.", np.arccosh),
    _unary("atanh", "The inverse hyperbolic tangent.", np.arctanh),
    _unary("tanh", "The hyperbolic tangent.", np.tanh, error_scale=absolute, bounds=(-1, 1)),
    _unary("erf", "The error function.", _erf, error_scale=absolute),
    _unary("floor", "Rounded down.", np.floor, traits=_STEP),
    _unary("ceil", "Rounded up.", np.ceil, traits=_STEP),
    _unary("round", "Rounded to the nearest integer, halves to even.", np.rint, traits=_STEP),
    _unary("isnan", "Whether `x` is NaN.", np.isnan, dtype="bool", traits=EXACT),
    _unary("isinf", "Whether `x` is infinite.", np.isinf, dtype="bool", traits=EXACT),
    _unary("logical_not", "The opposite truth value.", np.logical_not, accepts=BOOL, traits=EXACT),
    _unary("relu", "`maximum(x, 0)`.", lambda x: np.maximum(x, 0), accepts=NUMERIC, traits=_CLAMP),
    _unary("sigmoid", "`1 / (1 + exp(-x))`.", _sigmoid, error_scale=absolute, bounds=(0, 1)),
    _unary("softplus", "`log(1 + exp(x))`.", lambda x: np.logaddexp(x, 0), error_scale=absolute),
    _gated("silu", "`x * sigmoid(x)`.", _sigmoid),
    _gated("mish", "`x * tanh(softplus(x))`.", lambda x: np.tanh(np.logaddexp(x, 0))),
    _gated("hardswish", "`x * hardsigmoid(x)`.", lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    _unary(
        "hardsigmoid",
        "`clip(slope * x + offset, 0, 1)`.",
        lambda x, slope, offset: np.clip(x * slope + offset, 0, 1),
        _number("slope", 1 / 6),
        _number("offset", 0.5),
        error_scale=absolute,
    ),
    _unary(
        "leaky_relu",
        "`x` where it is positive, else `slope * x`.",
        lambda x, slope: np.where(x > 0, x, x * slope),
        _number("slope", 0.01),
        traits=Trait.STEADY,
    ),
    Op(
        "prelu",
        "`leaky_relu` with a tensor as its slope: one that broadcasts to `x`, or a vector along"
        " `axis`, as in torch. Unspecified unless the slope is finite.",
        (X, Param("slope"), Param("axis", Kind.AXIS, None)),
        _prelu_shape,
        _prelu,
        FLOATS,
        normalize=_slope_on_axis,
        specified=lambda _, slope, axis: np.isfinite(slope).all(),
        traits=Trait.STEADY | Trait.KEEPS_SHAPE | Trait.ANY_LAYOUT,
    ),
    _unary(
        "elu",
        "`x` where it is positive, else `alpha * (exp(x) - 1)`.",
        lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
        _number("alpha", 1.0),
        error_scale=absolute,
    ),
    _unary(
        "gelu",
        'The Gaussian error linear unit; `approximate` is `"none"` or `"tanh"`.',
        _gelu,
        Param("approximate", Kind.STRING, "none"),
        normalize=_checked_gelu,
        error_scale=like_operand,
    ),
    _unary(
        "clip",
        "`minimum(maximum(x, min), max)`, with constant bounds.",
        _clip,
        _number("min", -math.inf),
        _number("max", math.inf),
        accepts=NUMERIC,
        traits=_CLAMP,
    ),
    _binary("add", "`a + b`.", np.add, symbolic=np.add, traits=_ARITHMETIC, **_CHAIN),
    _binary("sub", "`a - b`.", np.subtract, symbolic=np.subtract, traits=_ARITHMETIC),
    _binary("mul", "`a * b`.", np.multiply, symbolic=np.multiply, traits=_PRODUCT, **_CHAIN),
    _division("div", "`a / b`; integers are rounded toward zero.", _divide, _truncated, _QUOTIENT),
    _division("floor_divide", "`a // b`, rounded down.", np.floor_divide, _quotient, _WHOLE),
    _division("remainder", "`a % b`, with the sign of `b`.", np.mod, _remainder, _WHOLE),
    _division("fmod", "The remainder with the sign of `a`.", np.fmod, _remainder, _WHOLE),
    _binary("pow", "`a ** b`.", np.power, defined=_power_fits, traits=Trait.MAY_FAIL),
    _binary(
        "atan2",
        "The angle of the point (`b`, `a`), from -pi to pi.",
        np.arctan2,
        FLOATS,
        traits=Trait.PHASE_ANGLE | Trait.DISCONTINUOUS,
    ),
    _binary("maximum", "The larger.", np.maximum, symbolic=_each(dims.maximum), **_EXTREME),
    _binary("minimum", "The smaller.", np.minimum, symbolic=_each(dims.minimum), **_EXTREME),
    _comparison("eq", "`a == b`.", np.equal, dims.equal, accepts=COMPUTABLE, commutative=True),
    _comparison(
        "ne", "`a != b`.", np.not_equal, dims.equal, True, accepts=COMPUTABLE, commutative=True
    ),
    _comparison("le", "`a <= b`.", np.less_equal, dims.at_most),
    _comparison("gt", "`a > b`.", np.greater, dims.at_most, True),
    _comparison("ge", "`a >= b`.", np.greater_equal, lambda a, b: dims.at_most(b, a)),
    _comparison("lt", "`a < b`.", np.less, lambda a, b: dims.at_most(b, a), True),
    _binary("logical_and", "`a & b`.", np.logical_and, **_LOGICAL),
    _binary("logical_or", "Either is true.", np.logical_or, **_LOGICAL),
    _binary("logical_xor", "Exactly one is true.", np.logical_xor, **_LOGICAL),
    Op(
        "where",
        "`a` where `condition` holds, else `b`.",
        (Param("condition", accepts=BOOL), Param("a"), Param("b")),
        _broadcast,
        np.where,
        symbolic=_where_sizes,
        traits=Trait.EXACT | Trait.SELECTS | Trait.MAKES_NO_NAN,
        elementwise=True,
    ),
]
