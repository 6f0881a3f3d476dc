"""Reductions and normalizations."""

import math
from typing import Any

import numpy as np

from rewritelang.backends.onnx.io.protos import CODES
from rewritelang.backends.onnx.ops import dialect, spelling
from rewritelang.backends.onnx.ops.emission import Emission
from rewritelang.backends.onnx.ops.neutral.registry import (
    Ints,
    NodeView,
    direct,
    emits,
    ints,
    lifts,
    only,
    op_type_at,
    refuse_if,
    sizes,
)
from rewritelang.ir import Dim, Shape, Sym, Unknown, Value, dims, dtypes
from rewritelang.ir.constant import HALVES
from rewritelang.ir.types import need

_REDUCTIONS = {
    "amax": "ReduceMax", "amin": "ReduceMin", "mean": "ReduceMean", "prod": "ReduceProd",
    "sum": "ReduceSum",
}  # fmt: skip
_REDUCTION_NAMES = {op_type: name for name, op_type in _REDUCTIONS.items()}
direct("argmax", "ArgMax", "axis", "keepdims")
direct("argmin", "ArgMin", "axis", "keepdims")


@lifts(*_REDUCTION_NAMES)
def _reduce(
    at: NodeView, x: Value, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> tuple:
    axes = () if axes is None else ints(axes)
    if not axes and noop_with_empty_axes:
        return "identity", x
    return _REDUCTION_NAMES[op_type_at(at)], x, axes or None, bool(keepdims)


@emits(*_REDUCTIONS)
def _emit_reduce(b: Emission, name: str, x: Value, axes: Ints | None, keepdim: bool) -> Value:
    if axes == ():
        return b.node("Identity", x)
    return b.with_list(_REDUCTIONS[name], x, "axes", axes, keepdims=keepdim)


@lifts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(at: NodeView, x: Value) -> tuple:
    need(x.rank > 2)
    return "mean" if "Average" in at.node.kind else "amax", x, tuple(range(2, x.rank)), True


@emits("max_with_indices", "min_with_indices")
def _emit_with_indices(b: Emission, name: str, x: Value, axis: int, keepdim: bool) -> list[Value]:
    return [b.builder.apply(f"{stem}{name[:3]}", x, axis, keepdim) for stem in ("a", "arg")]


@emits("var")
def _emit_var(b: Emission, _: str, x: Value, axes: Ints, keepdim: bool, correction: float) -> Value:
    apply = b.builder.apply
    wide = apply("cast", x, "f32") if x.dtype in HALVES else x  # or the squares would overflow
    centred = apply("sub", wide, apply("mean", wide, axes, True))
    squares = apply("mul", centred, centred)
    if not correction:
        y = apply("mean", squares, axes, keepdim)
    else:
        count: Any = dims.product(x.dims[axis] for axis in axes)
        if isinstance(count, Sym):
            count = apply("sub", apply("cast", apply("sizes", count), wide.dtype), correction)
        else:
            count -= correction
        y = apply("div", apply("sum", squares, axes, keepdim), count)
    return y if wide is x else apply("cast", y, x.dtype)


@lifts("ReduceL1", "ReduceL2")
def _vector_norm(at: NodeView, x: Value, axes: Any = None, keepdims: int = 1) -> tuple:
    axes = None if axes is None else ints(axes) or None
    return "vector_norm", x, axes, bool(keepdims), int(at.node.kind[-1])


lifts("GlobalLpPool")(lambda _, x, p: ("vector_norm", x, tuple(range(2, x.rank)), True, p))


@emits("vector_norm")
def _emit_vector_norm(b: Emission, _: str, x: Value, axes: Ints, keepdim: bool, p: float) -> Value:
    apply = b.builder.apply
    if axes == ():
        return apply("abs", x)
    if p in (1, 2):
        return b.with_list(f"ReduceL{p:.0f}", x, "axes", axes, keepdims=keepdim)
    if p == math.inf:
        return apply("amax", apply("abs", x), axes, keepdim)
    refuse_if(x.dtype in (None, *HALVES), f"ONNX has no norm with this p for {x.dtype}")
    return apply("pow", apply("sum", apply("pow", apply("abs", x), p), axes, keepdim), 1 / p)


lifts("LpNormalization")(lambda _, x, axis, p: ("lp_normalize", x, axis, p))


@emits("lp_normalize")
def _emit_lp_normalize(b: Emission, _: str, x: Value, axis: int, p: float) -> Value:
    refuse_if(p not in (1, 2), "LpNormalization takes a p of 1 or 2")
    return b.node("LpNormalization", x, axis=axis, p=int(p))


@lifts("TopK")
def _topk(_: NodeView, x: Value, k: Any, *, axis: int, largest: int = 1) -> tuple:
    return "topk", x, k if isinstance(k, int) else only(sizes(k)), axis, bool(largest)


@emits("topk")
def _emit_topk(b: Emission, _: str, x: Value, k: Dim, axis: int, largest: bool) -> Any:
    refuse_if(k == 0, "TopK takes no constant 0")
    attributes = {"axis": axis, "largest": None if largest else 0}
    if b.opset < 10:
        return b.add("onnx.TopK", [x], attributes | {"k": k}, 2)
    return b.add("onnx.TopK", [x, spelling.vector(b, [k])], attributes, 2)


@lifts("Softmax", "LogSoftmax")
def _softmax(at: NodeView, x: Value, axis: int) -> tuple:
    if at.since < 13:
        axis = dialect.only_softmax_axis(x.shape, axis)
    return "softmax" if op_type_at(at) == "Softmax" else "log_softmax", x, axis


@emits("softmax", "log_softmax")
def _emit_softmax(b: Emission, name: str, x: Value, axis: int) -> Value:
    if b.opset < 13 and axis != -1 and set(x.dims[axis + 1 :]) - {1}:
        b.needs(13, f"{name} on an inner axis")
    return b.node("Softmax" if name == "softmax" else "LogSoftmax", x, axis=axis)


@lifts("BatchNormalization")
def _batch_norm(at: NodeView, *inputs: Value, epsilon: float, momentum: float) -> tuple:
    need(len(at.node.outputs) == 1)
    return "batch_norm", *inputs, epsilon


def _per_channel(b: Emission, x: Value, weight: Any, bias: Any) -> tuple[Value, Value, Value]:
    return x, _filled(b, weight, 1, x.dims[1:2], x), _filled(b, bias, 0, x.dims[1:2], x)


@emits("batch_norm")
def _emit_batch_norm(b: Emission, _: str, x: Value, weight: Any, bias: Any, *rest: Any) -> Value:
    return b.node(
        "BatchNormalization", *_per_channel(b, x, weight, bias), *rest[:2], epsilon=rest[2]
    )


@lifts("LayerNormalization")
def _layer_norm(
    _: NodeView, x: Value, w: Value, b: Any = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple:
    need(dialect.stashes_well(x, stash_type))
    return "layer_norm", x, w, b, axis, epsilon


@lifts("RMSNormalization")
def _rms_norm(_: NodeView, x: Value, w: Value, axis: int, epsilon: float, stash_type: int) -> tuple:
    need(dialect.stashes_well(x, stash_type))
    return "rms_norm", x, w, axis, epsilon


@emits("layer_norm", "rms_norm")
def _emit_trailing_norm(b: Emission, name: str, x: Value, weight: Any, *rest: Any) -> Value:
    *bias, axis, eps = rest
    op_type = "LayerNormalization" if name == "layer_norm" else "RMSNormalization"
    if x.shape is not None:
        axis -= x.rank
    weight = weight or _filled(b, None, 1, x.dims[axis:], x)
    stash = CODES["f64"] if x.dtype == "f64" and name == "rms_norm" else None
    return b.node(op_type, x, weight, *bias, axis=axis, epsilon=eps, stash_type=stash)


@lifts("GroupNormalization")
def _group_norm(
    at: NodeView, x: Value, w: Value, b: Value, num_groups: int, epsilon: float
) -> tuple:
    # Before opset 21 the weight and bias are for each group.
    need((at.since >= 21 or x.dims[1:2] == (num_groups,)) and x.dtype != "f64")
    return "group_norm", x, num_groups, w, b, epsilon


@emits("group_norm")
def _emit_group_norm(
    b: Emission, _: str, x: Value, groups: int, weight: Any, bias: Any, eps: float
) -> Value:
    b.needs(21, "onnx.GroupNormalization")
    operands = _per_channel(b, x, weight, bias)
    return b.node("GroupNormalization", *operands, num_groups=groups, epsilon=eps)


lifts("InstanceNormalization")(lambda _, x, w, b, epsilon: ("instance_norm", x, w, b, epsilon))


@emits("instance_norm")
def _emit_instance_norm(b: Emission, _: str, x: Value, weight: Any, bias: Any, eps: float) -> Value:
    return b.node("InstanceNormalization", *_per_channel(b, x, weight, bias), epsilon=eps)


lifts("CumSum")(lambda _, x, axis: ("cumsum", x, only(ints(axis))))
emits("cumsum")(lambda b, _, x, axis: b.node("CumSum", x, b.ints(axis)))


def _filled(b: Emission, given: Value | None, fill: int, shape: Shape, like: Value) -> Value:
    """`given`, or a constant in its place where ONNX can't do without."""
    if given is not None:
        return given
    if not dims.is_static(shape) or like.dtype is None:
        raise Unknown("ONNX needs a weight here, and its type isn't known")
    sizes: Any = shape
    return b.builder.constant(np.full(sizes, fill, dtypes.to_numpy(like.dtype)))
