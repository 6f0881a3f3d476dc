"""ScatterElements and ScatterND, which also spell the other ways to update elements."""

from typing import Any

from rewritelang.backends.forms import broadcast, put_as_scatter
from rewritelang.backends.onnx.ops.emission import Emission
from rewritelang.backends.onnx.ops.neutral.registry import NodeView, emits, lifts, refuse_if
from rewritelang.ir import Value
from rewritelang.ir.constant import HALVES


@lifts("ScatterElements", "Scatter")
def _scatter(_: NodeView, *inputs: Value, axis: int, reduction: str = "none") -> tuple:
    return "scatter", *inputs, axis, reduction


lifts("ScatterND")(lambda _, *inputs, reduction="none": ("scatter_nd", *inputs, reduction))


@emits("scatter", "scatter_nd")
def _emit_scatter(b: Emission, name: str, x: Value, at: Value, updates: Value, *rest: Any) -> Value:
    reduction = None if rest[-1] == "none" else rest[-1]
    if reduction:
        b.needs(16 if reduction in ("add", "mul") else 18, f"a scatter with {reduction}")
        refuse_if(x.dtype in HALVES, f"onnxruntime can't scatter {x.dtype} with {reduction}")
    if name == "scatter_nd":
        depth: Any = at.dims[-1]
        updates = broadcast(b.builder, updates, (*at.dims[:-1], *x.dims[depth:]))
        return b.node("ScatterND", x, at, updates, reduction=reduction)
    op_type = "ScatterElements" if b.opset >= 11 else "Scatter"
    updates = broadcast(b.builder, updates, at.dims)
    return b.node(op_type, x, at, updates, axis=rest[0], reduction=reduction)


@emits("put")
def _emit_put(b: Emission, _: str, x: Value, at: Value, updates: Value, *rest: Any) -> Value:
    axis, reduce = rest
    if axis or at.dtype != "i64" or b.opset < 11:
        return put_as_scatter(b.builder, x, at, updates, axis, reduce)
    return b.builder.apply("scatter_nd", x, b.builder.apply("unsqueeze", at, -1), updates, reduce)


@emits("slice_scatter")
def _emit_slice_scatter(b: Emission, _: str, x: Value, updates: Value, *rest: Any) -> Value:
    start, stop, axis, step = rest
    apply = b.builder.apply
    places = apply("slice", apply("arange", 0, x.dims[axis]), (start,), (stop,), (0,), step)
    return apply("put", x, places, updates, axis)
