"""Records the inferred types in a written graph, where viewers and quantizers look for them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from onnx import GraphProto, TypeProto

from rewritelang.backends.onnx.io import disputes, protos
from rewritelang.backends.onnx.model import Model
from rewritelang.ir import Graph, Node, TensorType, Value, dims
from rewritelang.ir.ops import OPS


def declare_types(
    model: Model, graph: Graph, target: GraphProto, names: Sequence[tuple[Value, str]]
) -> None:
    """What the model declared stays, but for sizes that are now pinned.

    Only the inputs' sizes are named: a runtime takes equal names for equal sizes.
    """
    shapes = {name: value.shape for value, name in names}
    for declared in (*target.input, *target.output, *target.value_info):
        model.sizes.declare_pinned(declared, shapes.get(declared.name))
    recorded = {declared.name for declared in (*target.output, *target.value_info)}
    axes = {declared.name: declared.type.tensor_type.shape.dim for declared in target.input}
    size_names = {
        size: dim.dim_param
        for value in graph.inputs
        for size, dim in zip(value.shape or (), axes.get(value.name, ()))
        if str(size) == dim.dim_param
    }
    if any(map(_is_norm_of_sum, graph.nodes)):
        size_names = {}
    roots = target, *model.proto.functions
    is_disputed = model.opset < disputes.POOLS_AGREE_SINCE and disputes.has_disputed_pool(roots)
    is_disputed |= any(map(disputes.may_broadcast_unseen, graph.nodes))

    @cache
    def type_proto(known: TensorType) -> TypeProto:
        if is_disputed and known.shape is not None:
            known = TensorType(known.dtype, tuple(dims.symbol("?") for _ in known.shape))
        return protos.type_proto(known, size_names.get)

    for value, name in names:
        if value.producer and value.dtype in protos.CODES and name not in recorded:
            record = target.value_info.add(name=name, type=type_proto(value.type))
            if value.producer.kind == "onnx.Slice" and model.opset < disputes.SLICES_AGREE_SINCE:
                disputes.name_sizes_apart(record)


def _is_norm_of_sum(node: Node) -> bool:
    """Told that the addends' sizes are equal, onnxruntime fuses the two into a kernel that takes
    six times as long on the CPU. A norm may be written out, and then starts with a mean."""
    if node.op not in (OPS["layer_norm"], OPS["mean"]) or len(node.args[0].shape or ()) != 3:
        return False
    total = node.args[0].current().producer
    return total is not None and total.kind == "onnx.Add"
