"""When an ONNX operator and a neutral one agree. Lifters and emitters both go by this."""

import math
from typing import Any

from rewritelang.backends.forms import OPEN_END
from rewritelang.backends.onnx.io.protos import CODES
from rewritelang.ir import Shape, Value, dims, dtypes
from rewritelang.ir.ops.analysis import uniform_value, value_range
from rewritelang.ir.traits import Trait
from rewritelang.ir.types import need

WIDE_INTEGERS = ("i64", "u64")  # the runtime's fmod goes through float64, which can't hold them
OPEN_ENDS = (2**31 - 1, OPEN_END)  # to onnxruntime's Slice, in either direction
_MASK_DEPTH = 8


def clip_defaults(dtype: Any) -> tuple[float, float]:
    return dtypes.limits(dtype) if dtype in dtypes.FLOATS else (-math.inf, math.inf)


def only_softmax_axis(shape: Shape | None, first: int) -> int:
    """Before opset 13 Softmax spans all axes from `first` on; this is the one that isn't 1."""
    if first == -1:
        return first
    need(shape is not None and -len(shape) <= first < len(shape))
    assert shape is not None
    spanned = [axis for axis in range(first % len(shape), len(shape)) if shape[axis] != 1]
    need(len(spanned) <= 1)
    return spanned[0] if spanned else first


def stashes_well(x: Value, stash_type: int) -> bool:
    return stash_type == CODES["f32"] or (stash_type == CODES["f64"] and x.dtype == "f64")


def slices_as_python(x: Value, starts: Shape, stops: Shape, axes: Any, steps: Any) -> bool:
    """Going backward, ONNX moves a start before the first element onto it, and onnxruntime takes
    the largest integers for an open end."""
    for start, stop, axis, step in zip(starts, stops, axes, steps):
        if abs(step) > dims.LARGEST_SIZE:  # computing the result's size with it would overflow
            return False
        if step < 0:
            if not dims.at_most(-1, start) and not (
                -x.rank <= axis < x.rank and dims.at_most(-x.dims[axis], start)
            ):
                return False
            if stop in OPEN_ENDS:
                return False
    return True


def may_hold_minimum(mask: Value, depth: int = _MASK_DEPTH) -> bool:
    """onnxruntime's Attention takes a float's least finite value for minus infinity."""
    if mask.dtype not in dtypes.FLOATS:
        return mask.dtype != "bool"
    least = dtypes.limits(mask.dtype)[0]
    if mask.const is not None:
        return bool((mask.const.array() == least).any())
    low, high = value_range(mask)
    node = mask.producer
    if not low <= least <= high:
        return False
    if node is None or node.op is None or not depth:
        return True
    if node.op.name == "mul":
        return not any((n := uniform_value(v)) is not None and abs(n) < 1 for v in node.args)
    if Trait.SELECTS in node.op.traits and Trait.CONVERTS not in node.op.traits:
        sources = node.op.data_operands(node.args)
        return any(may_hold_minimum(v, (depth - 1) // len(sources)) for v in sources)
    return True
