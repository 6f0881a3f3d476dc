"""Element types, under the names that rules use.

A backend may give other names (`f8e4m3fn`, `string`); such tensors pass through but are never
computed on.
"""

from functools import cache

import numpy as np

FLOATS = ("f16", "bf16", "f32", "f64")
SIGNED = ("i8", "i16", "i32", "i64")
UNSIGNED = ("u8", "u16", "u32", "u64")
INTEGERS = SIGNED + UNSIGNED
COMPUTABLE = (*FLOATS, *INTEGERS, "bool")
PACKED = ("i4", "u4")  # two to a byte in a file; quantized, moved and cast, but not computed on
NAMED = COMPUTABLE + PACKED

_PREFIXES = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint", "bool": "bool"}
_NUMPY_NAMES = {
    name: _PREFIXES[stem := name.rstrip("0123456789")] + name[len(stem) :] for name in NAMED
}
OWN_NAMES = {long: short for short, long in _NUMPY_NAMES.items()}


@cache
def to_numpy(dtype: str) -> np.dtype:
    if dtype in ("bf16", *PACKED):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, _NUMPY_NAMES[dtype]))
    return np.dtype(_NUMPY_NAMES[dtype])


@cache
def from_numpy(dtype: np.dtype) -> str:
    return OWN_NAMES.get(dtype.name, dtype.name)


@cache
def item_size(dtype: str | None) -> int:
    return to_numpy(dtype).itemsize if dtype in COMPUTABLE else 1


def byte_count(dtype: str | None, count: int) -> int:
    return (count + 1) // 2 if dtype in PACKED else count * item_size(dtype)


@cache
def limits(dtype: str) -> tuple[float, float]:
    """The smallest and the largest finite value."""
    if dtype == "bool":
        return 0, 1
    if dtype in PACKED:
        return (-8, 7) if dtype == "i4" else (0, 15)
    if dtype in INTEGERS:
        info = np.iinfo(to_numpy(dtype))
        return info.min, info.max
    largest = {"f16": 65504.0, "bf16": 3.3895313892515355e38}.get(dtype)
    largest = largest or float(np.finfo(to_numpy(dtype)).max)
    return -largest, largest


PRECISION_BITS = {"f16": 11, "bf16": 8, "f32": 24, "f64": 53}
LEAST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126, "f32": 2.0**-126, "f64": 2.0**-1022}


def holds(wide: str, narrow: str) -> bool:
    """Whether every value of `narrow` is exactly a value of `wide`."""
    if wide == narrow:
        return True
    if wide not in NAMED or narrow not in NAMED:
        return False
    (low, high), (narrow_low, narrow_high) = limits(wide), limits(narrow)
    in_range = low <= narrow_low and narrow_high <= high
    if narrow in FLOATS:
        return in_range and PRECISION_BITS.get(wide, 0) >= PRECISION_BITS[narrow]
    return in_range and (wide not in FLOATS or narrow_high <= 2 ** PRECISION_BITS[wide])
