"""Constant tensors, whose data is fetched or computed only when somebody reads it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rewritelang.ir import dtypes

# Larger data is never kept, so that memory holds one weight at a time.
KEPT_BYTES = 1 << 16
HALVES = ("f16", "bf16")
Number = bool | int | float


class Constant:
    """`load` returns the whole tensor, and `peek` (optional, cheap) its first few elements.

    `native` is the backend's own record of a stored tensor, and None for a computed one.
    `literal` is set for a scalar that was a Python number, and keeps its full precision.
    `sources` are the constants that a computed one was made from.
    `unrounded` is the float32 result that a float16 one was rounded from, where the runtime would
    go on computing with that.
    """

    __slots__ = (
        "_array", "_extremes", "_load", "_peek", "_uniform", "dtype", "literal", "native", "nbytes",
        "shape", "size", "sources", "unrounded",
    )  # fmt: skip

    def __init__(
        self,
        dtype: str,
        shape: tuple[int, ...],
        load: Callable[[], np.ndarray],
        *,
        peek: Callable[[], np.ndarray] | None = None,
        native: Any = None,
        sources: tuple[Constant, ...] = (),
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.size = math.prod(shape)
        self.nbytes = dtypes.byte_count(dtype, self.size)
        self.native = native
        self.sources = sources
        self.literal: Number | None = None
        self.unrounded: Constant | None = None
        self._load = load
        self._peek = peek
        self._array: np.ndarray | None = None
        self._uniform: tuple[Number | None] | None = None
        self._extremes: tuple[float, float] | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> Constant:
        return cls(dtypes.from_numpy(array.dtype), array.shape, lambda: array)

    @classmethod
    def scalar(cls, number: Number, dtype: str) -> Constant:
        with np.errstate(over="ignore"):
            constant = cls.of(np.array(number, dtypes.to_numpy(dtype)))
        constant.literal = number
        return constant

    @property
    def has_wider_literal(self) -> bool:
        """Whether torch, which may keep a Python number in float32, sees more than the data has."""
        return (
            self.literal is not None
            and self.dtype in HALVES
            and abs(float(self.array()) - self.literal) > 0
        )

    def array(self) -> np.ndarray:
        """The data, which the caller must not write to."""
        if self._array is not None:
            return self._array
        array = self._load()
        if array.nbytes <= KEPT_BYTES:
            self._array = array
        return array

    def head(self) -> np.ndarray:
        """The first elements (at most 16), without loading the rest where that is possible."""
        return (self._peek() if self._peek and self._array is None else self.array()).flat[:16]

    def extremes(self) -> tuple[float, float]:
        """The least and the greatest element, NaN aside; both NaN if there is no other."""
        if self._extremes is None:
            data = self.array().ravel() if self.size else np.array([np.nan])
            data = data.astype(np.float32) if self.dtype in (*HALVES, *dtypes.PACKED) else data
            self._extremes = float(np.fmin.reduce(data)), float(np.fmax.reduce(data))
        return self._extremes

    def uniform(self) -> Number | None:
        """The value of every element, if there are any and they agree bit for bit."""
        if self.literal is not None:
            return self.literal
        if self._uniform is None:
            self._uniform = (None,)
            if self.dtype in dtypes.COMPUTABLE and self.size:
                head = self.head()
                if _all_same(head) and (self.size == len(head) or _all_same(self.array())):
                    self._uniform = (to_number(head[0]),)
        return self._uniform[0]


def to_number(element: Any) -> Number:
    """A NumPy scalar as a Python number."""
    return float(element) if dtypes.from_numpy(element.dtype) in dtypes.FLOATS else element.item()


def _all_same(array: np.ndarray) -> bool:
    if array.nbytes <= 256:
        data = array.tobytes()
        return data == data[: array.itemsize] * array.size
    bits = np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")
    return bool((bits == bits[0]).all())
