"""When a number in a pattern equals a number in a graph."""

import math
from ctypes import c_float
from functools import lru_cache
from typing import Any

import numpy as np

from rewritelang.ir import Number, Value, dtypes
from rewritelang.ir.op import same_in_float32


def precision_of(value: Value) -> str | None:
    """The dtype that a constant's number was rounded to; a Python scalar may not be yet."""
    number = value.const and value.const.literal
    if number is not None and value.dtype in ("f16", "bf16"):
        return value.dtype if rounded(number, value.dtype) == number else "f32"
    return value.dtype


@lru_cache(maxsize=1 << 14)
def accepted_range(number: Number, tolerance: float, dtype: str | None) -> tuple[float, float]:
    """The values of a `dtype` constant, once `rounded`, that a literal matches."""
    return rounded(number - tolerance, dtype), rounded(number + tolerance, dtype)


@lru_cache(maxsize=1 << 14)
def rounded(number: Number, dtype: str | None) -> Number:
    if dtype not in dtypes.FLOATS or dtype == "f64":
        return number
    if dtype == "f32":
        return c_float(number).value
    with np.errstate(over="ignore"):
        return float(np.array(float(number)).astype(dtypes.to_numpy(dtype)))


def matches_element(wanted: Any, tolerance: float, found: Number, dtype: str | None) -> bool:
    if not isinstance(wanted, Number):
        return False
    if wanted != wanted or found != found:
        return wanted != wanted and found != found
    if found == 0 == wanted:
        return math.copysign(1, found) == math.copysign(1, wanted)  # 1 / -0.0 isn't 1 / 0.0
    low, high = accepted_range(wanted, tolerance, dtype)
    return low <= found <= high or low <= rounded(found, dtype) <= high


def matches_parameter(wanted: Any, tolerance: float, found: Any) -> bool:
    if isinstance(wanted, tuple) and isinstance(found, tuple):
        pairs = zip(wanted, found)
        return len(wanted) == len(found) and all(matches_parameter(a, 0, b) for a, b in pairs)
    if isinstance(wanted, Number) and isinstance(found, float):
        return abs(wanted - found) <= tolerance or same_in_float32(wanted, found)
    return bool(wanted == found)
