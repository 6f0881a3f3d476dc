"""Calls whose sizes ONNX's inference and onnxruntime's kernels count differently.

onnxruntime loads a model and plans its memory by the inferred sizes, so a rewrite that makes them
plain could stop it from running. Such calls are written in a form on which both agree.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, ValueInfoProto

from rewritelang.backends.onnx.io import protos
from rewritelang.backends.onnx.ops.dialect import OPEN_ENDS
from rewritelang.backends.onnx.ops.schemas import may_start_in_padding
from rewritelang.ir import Constant, Node, Shape, Value

POOLS = ("onnx.MaxPool", "onnx.AveragePool", "onnx.LpPool")
POOLS_AGREE_SINCE = 22
SLICES_AGREE_SINCE = 11


def agreed_inputs(node: Node) -> list[Value | None]:
    """Going backward, onnxruntime takes the largest integer for an open end, but ONNX's inference
    for the start."""
    if node.kind != "onnx.Slice" or len(node.inputs) != 5:
        return node.inputs
    ends, steps = (value and value.const for value in node.inputs[2::2])
    if not ends or not steps or ends.shape != steps.shape or ends.dtype not in ("i32", "i64"):
        return node.inputs
    given = ends.array()
    is_open = (steps.array() < 0) & np.isin(given, OPEN_ENDS)
    if not is_open.any():
        return node.inputs
    agreed = Constant.of(np.where(is_open, np.iinfo(given.dtype).min, given))
    return [*node.inputs[:2], Value.of(agreed), *node.inputs[3:]]


def name_sizes_apart(record: ValueInfoProto) -> None:
    """Or the inference gives a sliced axis the name of the whole, and so its buffer's size."""
    for axis, dim in enumerate(record.type.tensor_type.shape.dim):
        if not dim.WhichOneof("value"):
            dim.dim_param = f"{record.name}_size_{axis}"


def may_broadcast_unseen(node: Node) -> bool:
    """The inference of an Einsum keeps a size of 1 beside one that it doesn't know."""
    operands = node.operands() if node.kind == "onnx.Einsum" else ()
    return len(operands) > 1 and any(1 in (value.shape or ()) for value in operands)


def drop_idle_ceil_mode(pool: NodeProto, shape: Shape, records: Iterable[ValueInfoProto]) -> None:
    """Where it only adds windows that start in the padding, which onnxruntime leaves out."""
    given = {each.name: each for each in pool.attribute}
    if "ceil_mode" not in given or any(each.ref_attr_name for each in pool.attribute):
        return
    if not given["ceil_mode"].i or ("auto_pad" in given and b"SAME" in given["auto_pad"].s):
        return
    count = len(shape) - 2
    kernel, steps, gaps, pads = (
        given[name].ints if name in given else [int(name != "pads")] * 2 * count
        for name in ("kernel_shape", "strides", "dilations", "pads")
    )
    miscounts = {}
    axes = zip(shape[2:], kernel, steps, gaps, pads, pads[count:])
    for axis, (size, width, step, gap, before, after) in enumerate(axes, 2):
        if not isinstance(size, int) or step < 1:
            return
        last, left = divmod(before + size + after - gap * (width - 1) - 1, step)
        if last < 0 or (left and (last + 1) * step < before + size):
            return
        if left:
            miscounts[axis] = last + 2
    recorded = (each.type.tensor_type.shape.dim for each in records)
    alike = (sizes for sizes in recorded if len(sizes) == len(shape))
    # A record that follows ONNX's count would contradict the new form.
    if miscounts and not any(s[i].dim_value == n for s in alike for i, n in miscounts.items()):
        given["ceil_mode"].i = 0


def has_disputed_pool(roots: Iterable[GraphProto | FunctionProto]) -> bool:
    """ONNX's checker would reject the true sizes after such a pool."""
    nodes = (node for graph in protos.graphs_in(roots) for node in graph.node)
    pools = (node for node in nodes if f"onnx.{node.op_type}" in POOLS)
    return any(
        any(each.ref_attr_name for each in pool.attribute)
        or may_start_in_padding({each.name: each.ints or each.i for each in pool.attribute})
        for pool in pools
        if not protos.domain_of(pool.domain)
    )
