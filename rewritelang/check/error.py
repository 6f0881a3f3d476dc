"""The one measure of how far an approximation is from the original."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

_CHUNK = 1 << 20  # elements that are widened at a time, so that large outputs take little room


def output_error(expected: Any, actual: Any) -> float:
    """For floats, the L2 norm of the difference over that of `expected`; for other elements, the
    share that differs. Of a list or a map of outputs, the largest error.

    Infinities and NaNs that both have are left out. Any other makes the error infinite, and so
    does another shape, or any difference from an output of zeros.
    """
    if isinstance(expected, dict):
        if not (isinstance(actual, dict) and actual.keys() == expected.keys()):
            return math.inf
        return output_error(*(np.array([each[k] for k in expected]) for each in (expected, actual)))
    if isinstance(expected, list | tuple):
        if not (isinstance(actual, list | tuple) and len(actual) == len(expected)):
            return math.inf
        return max(map(output_error, expected, actual), default=0.0)
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape or _is_inexact(expected) != _is_inexact(actual):
        return math.inf
    if not _is_inexact(expected):
        return float(np.count_nonzero(expected != actual) / max(expected.size, 1))
    return _relative_distance(expected.reshape(-1), actual.reshape(-1))


def _is_inexact(array: np.ndarray) -> bool:
    return array.dtype.kind == "c" or "float" in array.dtype.name


def _relative_distance(expected: np.ndarray, actual: np.ndarray) -> float:
    wide = np.complex128 if "c" in (expected.dtype.kind, actual.dtype.kind) else np.float64
    distance = length = 0.0
    for start in range(0, expected.size, _CHUNK):
        a, b = (each[start : start + _CHUNK].astype(wide) for each in (expected, actual))
        if not (finite := np.isfinite(a) & np.isfinite(b)).all():
            if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
                return math.inf
            a, b = a[finite], b[finite]
        distance, length = math.hypot(distance, _norm(a - b)), math.hypot(length, _norm(a))
    return distance / length if length else math.inf if distance else 0.0


def _norm(vector: np.ndarray) -> float:
    """Scaled first, since the squares of float64 may overflow or vanish."""
    largest = float(np.abs(vector).max(initial=0))
    return largest * float(np.linalg.norm(vector / largest)) if 0 < largest < math.inf else largest
