"""Where ONNX operators and neutral ones agree. Reading and emitting both go by this."""

from __future__ import annotations

import math
from typing import Any

from rewritelang.backends.forms import OPEN_END
from rewritelang.backends.onnx.io.protos import CODES
from rewritelang.ir import Shape, Unknown, Value, dims, dtypes, tensors_in
from rewritelang.ir.ops.analysis import uniform_value, value_range

# Operators whose parameters are their inputs, in order.
PLAIN = {
    name: name.capitalize()
    for name in (
        "abs", "add", "ceil", "cos", "div", "erf", "exp", "floor", "identity", "log", "mish", "mul",
        "neg", "reciprocal", "relu", "round", "sigmoid", "sin", "softplus", "sqrt", "sub", "tanh",
        "where",
    )
} | {
    "eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less",
    "logical_and": "And", "logical_not": "Not", "logical_or": "Or", "logical_xor": "Xor",
    "hardswish": "HardSwish", "isinf": "IsInf", "isnan": "IsNaN", "matmul": "MatMul",
    "maximum": "Max", "minimum": "Min", "numel": "Size", "silu": "Swish",
}  # fmt: skip
REDUCTIONS = {
    "amax": "ReduceMax",
    "amin": "ReduceMin",
    "mean": "ReduceMean",
    "prod": "ReduceProd",
    "sum": "ReduceSum",
}
REDUCTION_NAMES = {op_type: name for name, op_type in REDUCTIONS.items()}
WIDE_INTEGERS = ("i64", "u64")  # the runtime's fmod goes through float64, which can't hold them
OPEN_ENDS = (2**31 - 1, OPEN_END)  # to onnxruntime's Slice, in either direction
_MASK_DEPTH = 8


def need(condition: object) -> None:
    if not condition:
        raise Unknown("ONNX's operator isn't known to mean the neutral one here")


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
    if node.op.rearranges or node.op.name == "where":
        sources = [v for v in tensors_in(node.args) if v.dtype == mask.dtype]
        return any(may_hold_minimum(v, (depth - 1) // len(sources)) for v in sources)
    return True
