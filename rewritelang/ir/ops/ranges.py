"""Bounds on integer results, for `Op.integer_range`. Each gets a way to ask for an operand's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rewritelang.ir import Value, dims
from rewritelang.ir.op import listed

Range = tuple[float, float]
RangeOf = Callable[[Value], Range]


def negated(range_of: RangeOf, x: Value) -> Range:
    low, high = range_of(x)
    return -high, -low


def magnitude(range_of: RangeOf, x: Value) -> Range:
    return 0, max(map(abs, range_of(x)))


def quotient(range_of: RangeOf, a: Value, b: Value) -> Range | None:
    """However it is rounded."""
    (low, high), least = range_of(a), range_of(b)[0]
    return (min(low // least, 0), max(high // least, 0)) if least > 0 else None


def remainder(range_of: RangeOf, _: Value, b: Value) -> Range:
    low, high = range_of(b)
    return min(low, 0), max(high, 0)


def summed(range_of: RangeOf, x: Value, axes: Any, *_: Any) -> Range | None:
    if x.shape is None:
        return None
    low, high = range_of(x)
    count = math.prod(dims.bounds(x.shape[axis])[1] for axis in listed(axes))
    return min(low, 0) * count, max(high, 0) * count


def extreme(range_of: RangeOf, x: Value, axes: Any, *_: Any) -> Range | None:
    """Of no elements it is the dtype's limit."""
    has_elements = x.shape is not None and all(dims.at_most(1, x.shape[axis]) for axis in axes)
    return range_of(x) if has_elements else None


def position(_: RangeOf, x: Value, axis: int, *__: Any) -> Range:
    return 0, dims.bounds(x.shape[axis])[1] if x.shape else dims.LARGEST_SIZE


def padded(range_of: RangeOf, x: Value, _: Any, __: str, value: float) -> Range:
    low, high = range_of(x)
    return min(low, value), max(high, value)
