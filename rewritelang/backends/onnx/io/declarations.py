"""Records the inferred types in a written graph, where viewers and quantizers look for them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from onnx import GraphProto, TypeProto

from rewritelang.backends.onnx.io import protos
from rewritelang.backends.onnx.model import Model
from rewritelang.ir import Graph, TensorType, Value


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

    @cache
    def type_proto(known: TensorType) -> TypeProto:
        return protos.type_proto(known, size_names.get)

    for value, name in names:
        if value.producer and value.dtype in protos.CODES and name not in recorded:
            target.value_info.add(name=name, type=type_proto(value.type))
