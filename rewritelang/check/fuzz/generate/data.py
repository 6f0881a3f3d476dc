"""The numbers that fill tensors and stand for parameters."""

import contextlib
import math
from functools import cache

import numpy as np

from rewritelang.ir import Number, Refused, dtypes
from rewritelang.lang.compile.rule import Rule

STYLES = ("plain", "special", "round", "positive", "wide", "small", "offset")
# One tensor at a time nears an end of its dtype's range, while the others are about one.
EXTREMES, UNIT = ("huge", "tiny"), "unit"
# Sums and counts along these overflow or lose their last digit in 8 and 16 bits.
LONG_SIZES = (300, 130, 4100, 520, 2100, 4100, 300, 66000)
_WHOLE = (1, 0, 2, -1, 3, 4, -2, 6, 7, -3)
_FRACTIONS = (0.5, 0.1, 1e-3, -2.5, 1e-5, 0.3, 1.5, -0.25)
_BEYOND_NARROWER = (2**24 + 1, 2**31, -(2**31) - 1, 2**53 + 1)  # than f32, i32 and f64 can hold
_BEYOND_F32 = {"below f32": 1e-50, "above f32": 1e42}  # styles, and their scales
_NOT_FINITE = (math.inf, -math.inf, math.nan)
_MOST_LITERALS = 8
_MODERATE_DIGITS = 4


class Palette:
    """Suits the data to what a rule assumes, and puts sizes and numbers near its literals.

    Under `assume rounding`, extreme factors may overflow in another grouping, so several of them
    at once would only waste cases. A rule that names float16 gets them all the same.
    """

    def __init__(self, rule: Rule) -> None:
        self._finite = "finite" in rule.assumptions
        declared = (v.dtypes[0] for v in rule.variables.values() if v.dtypes and not v.dtypes[1:])
        self.strings = [each for each in rule.literals if isinstance(each, str)]
        self.dtypes = [each for each in (*declared, *self.strings) if each in dtypes.COMPUTABLE]
        rounded = dtypes.FLOATS if rule.is_inexact else ()
        self._moderate = [each for each in rounded if each != "f16" or each not in self.dtypes]
        numbers = (abs(n) for n in rule.literals if type(n) in (int, float) and abs(n) < 1e300)
        unusual = [n for n in dict.fromkeys(numbers) if n not in (0, 1)]
        self._literals = unusual[:_MOST_LITERALS]
        whole = (n for n in unusual if type(n) is int and 4 <= n <= max(LONG_SIZES))
        self.sizes = [size for n in whole for size in (n, 2 * n, n + 1, 3 * n, n - 1) if size > 6]
        self.numbers = cache(self._numbers)

    def extremes(self, dtype: str) -> tuple[str, ...]:
        """The styles that all constants of a case may have at once."""
        usual = ("wide", "small") if dtype in self._moderate else EXTREMES
        return (*usual, *[*_BEYOND_F32] * 2) if dtype == "f64" and "f32" in self.dtypes else usual

    def _numbers(self, dtype: str) -> tuple[Number, ...]:
        """Scalars worth trying, the simplest first."""
        if dtype == "bool":
            return True, False
        low, high = dtypes.limits(dtype)
        if dtype not in dtypes.FLOATS:
            beside = [int(n) + step for n in self._literals if n <= high for step in (0, 1, -1)]
            beside += [-n for n in beside if n > max(_WHOLE)]
            whole = (*_WHOLE, *beside, *_BEYOND_NARROWER, high, low)
            return tuple(n for n in whole if low <= n <= high)
        near = [n * factor for n in self._literals for factor in (1, -1, 1.001, 0.999)]
        extreme = () if dtype in self._moderate else (1e-9, 1000, high, low)
        rare = (-0.0, *extreme, *(() if self._finite else _NOT_FINITE))
        usable = (float(n) for n in (*_WHOLE, *_FRACTIONS, *near) if low <= n <= high)
        return *usable, *rare

    def tensor(
        self,
        rng: np.random.Generator,
        dtype: str,
        shape: tuple[int, ...],
        style: str,
        level: float = 0.5,
    ) -> np.ndarray:
        """`level`, from 0 to 1, is for what the tensors of one run have in common."""
        count = math.prod(shape)
        data: np.ndarray
        if dtype == "bool":
            data = rng.random(count) < {"positive": 0.9, "small": 0.1, "offset": 1}.get(style, 0.5)
        elif dtype in dtypes.PACKED:
            data = rng.integers(0, 16, count) + dtypes.limits(dtype)[0]
        elif dtype in dtypes.INTEGERS:
            data = _integers(rng, dtype, count, style)
        else:
            data = self._floats(rng, dtype, count, style, level)
        data = as_dtype(data, dtype)
        if style == "special":
            places = rng.random(count) < rng.choice([0.15, 0.5, 1])
            data[places] = rng.choice(self._specials(dtype, level), places.sum())
        return data.reshape(shape)

    def _specials(self, dtype: str, level: float) -> np.ndarray:
        numbers = self.numbers(dtype)
        edges = numbers[-2:] if dtype not in dtypes.FLOATS else () if self._finite else _NOT_FINITE
        pool = [*numbers, *(0, *edges) * (len(numbers) // 5)]
        # A NaN hides what the infinities beside it do.
        return as_dtype([n for n in pool if n == n or level > 0.4], dtype)

    def _floats(
        self, rng: np.random.Generator, dtype: str, count: int, style: str, level: float
    ) -> np.ndarray:
        if style == "round":
            return rng.integers(-4, 5, count) / 2
        data = rng.standard_normal(count) * 1.5
        largest = math.log10(dtypes.limits(dtype)[1]) - 1
        if style == "positive":
            return abs(data) + 0.1
        if style == "small":
            return data * (0.05 if dtype == "f16" else 0.003)
        if style == "offset":  # its digits leave few, or none, for the differences
            offset = 2 ** (4 + level * (0.75 * dtypes.PRECISION_BITS[dtype] - 4))
            sign = 1 if round(100 * level) % 3 else -1
            return sign * round(offset) + data * rng.choice([1, 1, 1, 0])
        if style in (*EXTREMES, UNIT):
            data = rng.uniform(0.5, 1, count) * (np.sign(data) if rng.random() < 0.5 else 1)
            digits = largest * rng.uniform(0.68, 0.95)  # its square is out of range
            return data * 10 ** {"huge": digits, "tiny": -digits}.get(style, 0)
        if style != "wide":
            return data * _BEYOND_F32.get(style, 1)
        furthest = largest / 2 if dtype in self._moderate else largest
        reach = min(largest / 2, _MODERATE_DIGITS) if rng.random() < 0.5 else furthest
        return data * 10 ** rng.uniform(-reach, reach, count)


palette_of = cache(Palette)


def _integers(rng: np.random.Generator, dtype: str, count: int, style: str) -> np.ndarray:
    low, high = map(int, dtypes.limits(dtype))
    if style == "wide":
        kind = dtypes.to_numpy(dtype)
        data = rng.integers(low, high, count, kind, endpoint=True)
        return data >> rng.integers(0, 8 * kind.itemsize - 1, count, kind)
    if style in ("offset", "huge"):  # neighbours that no float of the same width tells apart
        shift, inward = int(rng.integers(3)), rng.integers(0, 4, count, dtypes.to_numpy(dtype))
        return (low >> shift) + inward if low and rng.random() < 0.5 else (high >> shift) - inward
    if style in ("round", "small"):
        return rng.integers(max(low, -2), 3, count)
    signs = rng.choice([-1, 1], count) if low < 0 and style != "positive" else 1
    return rng.integers(1, 10, count) * signs


def indices(
    rng: np.random.Generator, dtype: str, shape: tuple[int, ...], size: int, style: str
) -> np.ndarray:
    """Valid places in an axis of this size."""
    low = -size if style in ("round", "wide") else 0
    places = rng.integers(low, max(size, 1), shape)
    if style == "positive" and places.size > 2:  # a run of neighbours, but for one
        run = (places.flat[0] // 2 + np.arange(places.size)) % max(size, 1)
        run[rng.integers(1, places.size)] = places.flat[1]
        places = run.reshape(shape)
    return as_dtype(places, dtype)


def as_dtype(data: object, dtype: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        with contextlib.suppress(OverflowError):
            return np.array(data, dtypes.to_numpy(dtype))
        return np.array(data).astype(dtypes.to_numpy(dtype))


def shaped(given: object, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """One number throughout, or the elements in order. Raises `Refused`."""
    array = as_dtype(given, dtype)
    if not array.ndim:
        return np.full(shape, array)
    if array.size != math.prod(shape):
        raise Refused(f"{array.size} elements don't fill the shape {list(shape)}")
    return array.reshape(shape)
