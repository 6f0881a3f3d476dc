"""The numbers that fill tensors and stand for parameters."""

from __future__ import annotations

import contextlib
import math
import re
from functools import cache

import numpy as np

from rewritelang.compile.rule import Rule
from rewritelang.graph import Number, Refused, dtypes

STYLES = ("plain", "special", "round", "positive", "wide", "small")
_NUMBER = re.compile(r"(?<![\w.])\d+\.?\d*(?:e[-+]?\d+)?")
_WHOLE = (1, 0, 2, -1, 3, 4, -2, 6, 7, -3)
_FRACTIONS = (0.5, 0.1, 1e-3, -2.5, 1e-5, 0.3, 1.5, -0.25)
_NOT_FINITE = (math.inf, -math.inf, math.nan)
_MOST_LITERALS = 8
_MODERATE_DIGITS = 4


class Palette:
    """Suits the data to what a rule assumes, and puts some of it near the rule's literals.

    Under `assume rounding`, overflow excuses a difference, so extreme magnitudes would only waste
    cases.
    """

    def __init__(self, rule: Rule) -> None:
        self._moderate = "rounding" in rule.assumptions
        self._finite = "finite" in rule.assumptions
        text = " ".join(each.span.text for each in (*rule.written_roots, *rule.guards))
        self._literals = list(dict.fromkeys(map(float, _NUMBER.findall(text))))[:_MOST_LITERALS]
        self.numbers = cache(self._numbers)

    def _numbers(self, dtype: str) -> tuple[Number, ...]:
        """Scalars worth trying, the simplest first."""
        if dtype == "bool":
            return True, False
        low, high = dtypes.limits(dtype)
        if dtype in dtypes.INTEGERS:
            beside = [int(n) + step for n in self._literals if n <= high for step in (0, 1, -1)]
            return tuple(n for n in (*_WHOLE, *beside, high, low) if low <= n <= high)
        near = [n * factor for n in self._literals for factor in (1, -1, 1.001, 0.999)]
        extreme = () if self._moderate else (1e-9, high, low)
        rare = (-0.0, *extreme, *(() if self._finite else _NOT_FINITE))
        usable = (float(n) for n in (*_WHOLE, *_FRACTIONS, *near) if low <= n <= high)
        return *usable, *rare

    def tensor(
        self, rng: np.random.Generator, dtype: str, shape: tuple[int, ...], style: str
    ) -> np.ndarray:
        count = math.prod(shape)
        if dtype == "bool":
            data = rng.random(count) < {"positive": 0.9, "small": 0.1}.get(style, 0.5)
        elif dtype in dtypes.INTEGERS:
            data = _integers(rng, dtype, count, style)
        else:
            data = self._floats(rng, dtype, count, style)
        data = as_dtype(data, dtype)
        if style == "special":
            places = rng.random(count) < rng.choice([0.15, 0.5, 1])
            data[places] = rng.choice(self._specials(dtype), places.sum())
        return data.reshape(shape)

    def _specials(self, dtype: str) -> np.ndarray:
        numbers = self.numbers(dtype)
        edges = numbers[-2:] if dtype not in dtypes.FLOATS else () if self._finite else _NOT_FINITE
        return as_dtype([*numbers, *(0, *edges) * (len(numbers) // 5)], dtype)

    def _floats(self, rng: np.random.Generator, dtype: str, count: int, style: str) -> np.ndarray:
        if style == "round":
            return rng.integers(-4, 5, count) / 2
        data = rng.standard_normal(count) * 1.5
        if style == "positive":
            return abs(data) + 0.1
        if style == "small":
            return data * (0.05 if dtype == "f16" else 0.003)
        if style != "wide":
            return data
        largest = math.log10(dtypes.limits(dtype)[1]) - 1
        furthest = largest / 2 if self._moderate else largest  # so that a product stays finite
        reach = min(largest / 2, _MODERATE_DIGITS) if rng.random() < 0.5 else furthest
        return data * 10 ** rng.uniform(-reach, reach, count)


def _integers(rng: np.random.Generator, dtype: str, count: int, style: str) -> np.ndarray:
    low, high = map(int, dtypes.limits(dtype))
    if style == "wide":
        kind = dtypes.to_numpy(dtype)
        data = rng.integers(low, high, count, kind, endpoint=True)
        return data >> rng.integers(0, 8 * kind.itemsize - 1, count, kind)
    if style in ("round", "small"):
        return rng.integers(max(low, -2), 3, count)
    signs = rng.choice([-1, 1], count) if low < 0 and style != "positive" else 1
    return rng.integers(1, 10, count) * signs


def indices(
    rng: np.random.Generator, dtype: str, shape: tuple[int, ...], size: int, style: str
) -> np.ndarray:
    """Valid places in an axis of this size."""
    low = -size if style in ("round", "wide") else 0
    return as_dtype(rng.integers(low, max(size, 1), shape), dtype)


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
