"""What can be told of a value's elements without running the model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from rewritelang.ir import (
    Dim,
    Effect,
    Node,
    Number,
    Shape,
    Unknown,
    Value,
    dims,
    dtypes,
    tensors_in,
)
from rewritelang.ir.op import Op, has_symbolic_parameter, mapped
from rewritelang.ir.traits import Trait

Range = tuple[float, float]
TRACKED_DTYPES = ("i64", "i32", "bool")
TRACKED_ELEMENTS = 32
_RANGE_VISITS = 64  # nodes that one question about a range may look at
_MODERATE = (-100, -1, -0.5, 0, 0.5, 1, 100)


def is_tracked(dtype: str | None, shape: Shape | None) -> bool:
    """Whether the elements of such a tensor are followed symbolically."""
    return (
        dtype in TRACKED_DTYPES
        and shape is not None
        and dims.is_static(shape)
        and math.prod(shape) <= TRACKED_ELEMENTS  # type: ignore[operator]
    )


def contents_of(value: Value) -> np.ndarray:
    """A small integer tensor's elements as sizes; those that aren't known become new symbols."""
    if value.contents is None:
        if value.const is not None and is_tracked(value.dtype, value.shape):
            return value.const.array().astype(object)
        if value.dtype == "bool" or not is_tracked(value.dtype, value.shape):
            raise Unknown(f"the elements of {value.name or 'a value'} are unknown")
        count: Any = math.prod(value.dims)
        unknowns = [dims.unknown_integer() for _ in range(count)]
        value.contents = np.array(unknowns, object).reshape(value.dims)  # type: ignore[arg-type]
    return value.contents


def sizes_in(value: Value) -> Shape:
    """The elements of an integer scalar or vector that stands for sizes. Raises `Unknown`."""
    if value.const is not None and value.dtype in dtypes.INTEGERS:
        return tuple(value.const.array().reshape(-1).tolist())
    return tuple(contents_of(value).flat)


def derive_contents(op: Op, args: Sequence[Any]) -> list[np.ndarray] | None:
    """The symbolic elements of a call's results, which must be of a tracked type."""
    try:
        if op.name == "shape":
            return [np.array(args[0].dims[args[1] : args[2]], object)]
        if op.name == "numel":
            return [np.array(dims.product(args[0].dims), object)]
        operands = tensors_in(args)
        if op.symbolic is None or has_symbolic_parameter(args):
            return None
        if all(operand.contents is None for operand in operands) and op.name != "concat":
            return None
        if (
            op.elementwise
            and Trait.CONVERTS not in op.traits
            and any(v.dtype == "i32" for v in operands)
        ):
            return None  # 32-bit arithmetic may wrap round
        results = op.symbolic(*mapped(contents_of, Value, tuple(args)))
    except (Unknown, IndexError):
        return None
    return [np.asarray(result, object) for result in (results if op.multiple else [results])]


def uniform_value(value: Value) -> Number | None:
    """The number that fills the whole tensor, be it stored or made at run time."""
    while value.const is None:
        node = value.producer
        if node is None or node.op is None:
            return None
        if node.op.name == "full":
            return node.args[1]
        if node.op.name != "expand":
            return None
        value = node.args[0]
    return value.const.uniform()


def is_never_empty(value: Value, size: Dim) -> bool:
    """Whether one of the value's sizes is positive. No runtime convolves over no places."""
    for _ in range(_RANGE_VISITS):
        node = value.producer
        if node is None or node.op is None:
            break
        if node.op.name == "conv" and size in value.dims[2:]:
            return True
        sources = [each for each in tensors_in(node.args) if size in (each.shape or ())]
        if not sources:
            break
        value = sources[0]
    return dims.bounds(size)[0] > 0


def is_never_nan(value: Value) -> bool:
    sources = [value]
    for each in sources:
        node = each.producer
        if each.dtype in (*dtypes.INTEGERS, "bool"):
            continue
        if each.const is not None and each.dtype in dtypes.FLOATS:
            if np.isnan(each.const.array()).any():
                return False
        elif node is None or len(sources) > _RANGE_VISITS or _may_make_nan(node, each):
            return False
        else:
            sources += [operand for operand in tensors_in(node.args) if operand not in sources]
    return True


def _may_make_nan(node: Node, result: Value) -> bool:
    """From operands that hold none."""
    if (op := node.op) is None or node.effects & Effect.NO_MATCH:
        return True
    if Trait.WRAPS | Trait.MONOTONE in op.traits:  # the range is open wherever a NaN may arise
        return value_range(result) == (-math.inf, math.inf)
    if op.name == "full":
        return math.isnan(node.args[1])
    return Trait.MAKES_NO_NAN not in op.traits


def has_pole(value: Value) -> bool:
    """Whether an elementwise step on the way to it may make moderate numbers infinite or NaN."""
    sources = [value]
    for each in sources:
        node = each.producer
        if node is None or node.op is None or not node.op.elementwise:
            continue
        operands = tensors_in(node.args)
        if each.dtype in dtypes.FLOATS and Trait.MAKES_NO_NAN not in node.op.traits:
            probes = [np.clip(_MODERATE, *value_range(x), dtype=np.float32) for x in operands]
            with np.errstate(all="ignore"):
                found = node.op.reference(*np.ix_(*probes), *node.args[len(operands) :])
            if not np.isfinite(found).all() or len(sources) > _RANGE_VISITS:
                return True
        sources += [operand for operand in operands if operand not in sources]
    return False


def value_range(value: Value) -> Range:
    """Bounds on the elements that aren't NaN; infinite where a float may be."""
    visits = itertools.count()

    @cache
    def range_of(each: Value) -> Range:
        return _range(each, range_of if next(visits) < _RANGE_VISITS else None)

    return range_of(value)


def _range(value: Value, range_of: Callable[[Value], Range] | None) -> Range:
    dtype = value.dtype
    if dtype not in dtypes.NAMED:
        return -math.inf, math.inf
    least, most = dtypes.limits(dtype)
    anything = (-math.inf, math.inf) if dtype in dtypes.FLOATS else (least, most)
    if value.const is not None:
        return anything if math.isnan(value.const.extremes()[0]) else value.const.extremes()
    node = value.producer
    if node is None or node.op is None or range_of is None or node.effects & Effect.NO_MATCH:
        return anything
    if node.op.integer_range and dtype in dtypes.INTEGERS:
        found = node.op.integer_range(range_of, *node.args)
    else:
        found = _computed_range(node.op, node.args, range_of)
    if found is None or math.isnan(found[0]) or math.isnan(found[1]):
        return anything
    low, high = found
    if dtype in dtypes.FLOATS:
        with np.errstate(over="ignore"):
            low, high = map(float, np.array(found, np.float64).astype(dtypes.to_numpy(dtype)))
        return low, high
    return (math.floor(low), math.ceil(high)) if least <= low and high <= most else anything


def _computed_range(
    op: Op, args: Sequence[Any], range_of: Callable[[Value], Range]
) -> Range | None:
    if op.name == "full":
        return args[1], args[1]
    if op.name == "arange":
        ends = [*dims.bounds(args[0]), *dims.bounds(args[1])]
        return min(ends), max(ends)
    if Trait.SELECTS in op.traits:
        lows, highs = zip(*map(range_of, op.data_operands(args)))
        return min(lows), max(highs)
    if Trait.MONOTONE in op.traits:
        ranges = [np.array(range_of(operand), np.float64) for operand in tensors_in(args)]
        with np.errstate(all="ignore"):
            corners = op.reference(*np.ix_(*ranges), *args[len(ranges) :])
        return corners.min(), corners.max()
    return op.bounds
