"""Copies of a model with other inputs and outputs, or other names for them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from rewritelang.backends.border import Cut, Measure
from rewritelang.backends.onnx.io import protos
from rewritelang.backends.onnx.io.naming import FreshNames
from rewritelang.backends.onnx.model import Model
from rewritelang.errors import InputError
from rewritelang.ir import Graph, Sym, Value, dims


def _copy(model: Model) -> ModelProto:
    model.require_free_border()
    result = ModelProto()
    result.CopyFrom(model.proto)
    return result


def with_ranks(model: Model, ranks: Mapping[str, int]) -> ModelProto:
    result = _copy(model)
    for declared in result.graph.input:
        if declared.name in ranks:
            if not declared.type.HasField("tensor_type"):
                raise InputError(f"input '{declared.name}' is no tensor, so it has no shape")
            shape = declared.type.tensor_type.shape
            shape.SetInParent()
            for _ in range(ranks[declared.name]):
                shape.dim.add()
    return result


def cut(model: Model, main: Graph, part: Cut) -> ModelProto:
    result, fresh = _copy(model), FreshNames(model.names)
    graph = result.graph
    inputs = main.inputs if part.inputs is None else part.inputs
    given = {value.name for value in inputs}
    read = {v.name for node in part.nodes if node not in part.measures for v in node.operands()}
    read.update(value.name for value in part.outputs or main.outputs)
    stored = read - given
    del graph.node[:]
    for value in main.native.values.values():
        if isinstance(value.native, NodeProto) and value.name in stored:
            graph.node.append(value.native)
    for node in part.nodes:
        sizes = part.measures.get(node)
        graph.node.extend(_measuring(sizes, node.outputs[0], fresh) if sizes else [node.native])
    defined = stored | {name for node in graph.node for name in node.output}
    protos.drop(graph.initializer, lambda tensor: tensor.name not in stored)
    protos.drop(graph.sparse_initializer, lambda tensor: tensor.values.name not in stored)
    protos.drop(graph.value_info, lambda info: info.name not in defined)
    protos.drop(graph.quantization_annotation, lambda note: note.tensor_name not in defined | given)
    if part.inputs is not None:
        defaults = [info for info in model.main.input if info.name in stored]
        del graph.input[:]
        graph.input.extend([*_declared(inputs, model.main.input, main.inputs), *defaults])
    if part.outputs is not None:
        del graph.output[:]
        graph.output.extend(_declared(part.outputs, model.main.output, main.inputs))
    return result


def _declared(
    values: Sequence[Value], existing: Iterable[ValueInfoProto], inputs: Sequence[Value]
) -> list[ValueInfoProto]:
    """A size that follows from the old inputs is named by its formula, so equal ones stay tied."""
    known = {size for value in inputs for size in value.shape or ()}
    found = {info.name: info for info in existing}

    def size_name(size: Sym) -> str | None:
        return str(size) if known.issuperset(dims.symbols_in(size)) else None

    return [
        found.get(v.name) or ValueInfoProto(name=v.name, type=protos.type_proto(v.type, size_name))
        for v in values
    ]


def _measuring(sizes: Sequence[Measure], result: Value, fresh: FreshNames) -> list[NodeProto]:
    nodes: list[NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op_type, inputs, [fresh.after("size")], **attributes))
        return nodes[-1].output[0]

    def ints(*numbers: int) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(numbers, np.int64)))

    def piece(size: Measure) -> str:
        if isinstance(size, int):
            return ints(size)
        return add("Gather", add("Shape", size[0].name), ints(size[1]))

    joined = add("Concat", *map(piece, sizes), axis=0)
    if not result.rank:
        add("Reshape", joined, ints())
    nodes[-1].output[0] = result.name
    return nodes


def renamed(model: Model, names: Mapping[str, str]) -> ModelProto:
    """An inner value that has one of the new names makes way."""
    result = _copy(model)
    table = _with_displaced(names, model.names)
    for graph in protos.graphs_in([result.graph]):
        for node in graph.node:
            for field in (node.input, node.output):
                field[:] = [table.get(name, name) for name in field]
        sparse = [each.values for each in graph.sparse_initializer]
        for named in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
            named.name = table.get(named.name, named.name)
        for note in graph.quantization_annotation:
            note.tensor_name = table.get(note.tensor_name, note.tensor_name)
            for entry in note.quant_parameter_tensor_names:
                entry.value = table.get(entry.value, entry.value)
    return result


def _with_displaced(names: Mapping[str, str], taken: Collection[str]) -> dict[str, str]:
    fresh = FreshNames({*taken, *names.values()})
    return {new: fresh.after(new) for new in names.values() if new in taken} | dict(names)
