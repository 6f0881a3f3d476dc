"""The one measure of how far an approximation is from the original."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from rewritelang.ir import dtypes


def error(expected: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> float:
    """The largest over the outputs: the L2 norm of the difference over that of the original, or,
    where the output is no float, the share of its elements that differ."""
    if len(expected) != len(found):
        return math.inf
    return max(map(_error_of, expected, found), default=0.0)


def _error_of(expected: np.ndarray, found: np.ndarray) -> float:
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        return math.inf
    if dtypes.from_numpy(expected.dtype) not in dtypes.FLOATS:
        return np.count_nonzero(expected != found) / max(expected.size, 1)
    old, new = expected.astype(np.float64), found.astype(np.float64)
    finite = np.isfinite(old)
    if (finite != np.isfinite(new)).any():
        return math.inf
    old, new = old[finite], new[finite]
    if np.array_equal(old, new):
        return 0.0
    if not (largest := abs(old).max()):
        return math.inf
    with np.errstate(over="ignore"):  # scaled, so that the original's squares stay in range
        return float(np.linalg.norm((new - old) / largest) / np.linalg.norm(old / largest))
