"""Takes the borders of local functions away, so that rules match across them.

onnx's own inliner ignores the defaults of attributes, and skips functions of another opset.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from rewritelang.backends.onnx.io import protos
from rewritelang.backends.onnx.io.naming import FreshNames
from rewritelang.backends.onnx.io.protos import domain_of, kind_of
from rewritelang.backends.onnx.model import COPY_MARK, Model
from rewritelang.backends.onnx.ops.traits import RANDOM
from rewritelang.errors import InputError

MOST_NODES = 2_000_000
_DEEPEST = 30  # bodies within bodies; protobuf reads no more


def inlined(model: Model) -> ModelProto:
    """A copy in which each call of a local function is its body. All other names stay."""
    _require_bounded(model)
    result = ModelProto()
    protos.copy_except(model.proto, result, ("functions",))
    values, nodes = FreshNames(model.names), FreshNames(model.node_names)
    called: dict[str, FunctionProto] = {}
    graphs = [(graph, 0) for graph in (result.graph, *protos.training_graphs(result))]
    for graph, depth in graphs:
        if depth > _DEEPEST:
            raise InputError("its functions can't be inlined: the bodies would nest too deep")
        waiting, done = list(reversed(graph.node)), []
        while waiting:
            node = waiting.pop()
            if (kind := _kind(node)) not in model.functions:
                done.append(node)
                continue
            if kind in model.unclear_functions:
                raise InputError(f"can't inline {kind}: {model.unclear_functions[kind]}")
            called[kind] = function = model.functions[kind].native.proto
            body = expansion(function, node, values)
            for inner in (each for part in protos.graphs_in([body]) for each in part.node):
                if _kind(inner) in (*RANDOM, "onnx.Dropout"):
                    # Verification seeds them by the name up to the mark.
                    inner.name = inner.name and nodes.after(inner.name + COPY_MARK)
                    continue
                inner.name = nodes.after(
                    f"{node.name or function.name}/{inner.name or inner.op_type}"
                )
            waiting += reversed(body.node)
        copies = GraphProto(node=done)
        graph.ClearField("node")
        graph.node.extend(copies.node)
        graphs += [(body, depth + 1) for node in graph.node for body in protos.bodies_of(node)]
    _renew_imports(result, model, called.values())
    return result


def expansion(function: FunctionProto, call: NodeProto, fresh: FreshNames) -> GraphProto:
    """The function's nodes with the call's inputs, outputs and attributes, and else new names."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise InputError(f"a call of {function.name} has more inputs or outputs than the function")
    names = {"": ""} | dict.fromkeys(function.input, "") | dict(zip(function.input, call.input))
    copies = []
    for formal, actual in zip(function.output, call.output):
        if actual and names.setdefault(formal, actual) != actual:
            if not names[formal]:
                raise InputError(f"{function.name} returns an input that its call leaves out")
            copies.append(helper.make_node("Identity", [names[formal]], [actual]))

    def renamed(name: str) -> str:
        if name not in names:
            names[name] = fresh.after(name)
        return names[name]

    body = GraphProto(node=function.node)
    _rename(body, renamed)
    defaults = GraphProto(node=[NodeProto(attribute=function.attribute_proto)])
    _rename(defaults, renamed)
    _bind(body, {each.name: each for each in (*defaults.node[0].attribute, *call.attribute)})
    body.node.extend(copies)
    return body


def _rename(root: GraphProto, renamed: Callable[[str], str]) -> None:
    """Declared shapes may be another call's, and their sizes' names mean something else outside."""
    for graph in protos.graphs_in([root]):
        graph.ClearField("value_info")
        sparse = (each.values for each in graph.sparse_initializer)
        for named in (*graph.input, *graph.output, *graph.initializer, *sparse):
            named.name = renamed(named.name)
        for declared in (*graph.input, *graph.output):
            for dim in declared.type.tensor_type.shape.dim:
                if dim.dim_param:
                    dim.ClearField("dim_param")
        for note in graph.quantization_annotation:
            note.tensor_name = renamed(note.tensor_name)
            for entry in note.quant_parameter_tensor_names:
                entry.value = renamed(entry.value)
        for node in graph.node:
            node.input[:] = map(renamed, node.input[:])
            node.output[:] = map(renamed, node.output[:])


def _bind(root: GraphProto, given: dict[str, AttributeProto]) -> None:
    """A body that is given belongs to the caller, so it isn't searched for references."""
    for node in [node for graph in protos.graphs_in([root]) for node in graph.node]:
        for index, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[index]


def _require_bounded(model: Model) -> None:
    """Functions that each call the next twice would never end."""
    counts: dict[str, int] = {}

    def count(root: Any) -> int:
        graphs = protos.graphs_in([root])
        return sum(1 + counts.get(_kind(node), 0) for graph in graphs for node in graph.node)

    for kind, function in reversed(model.functions.items()):
        counts[kind] = count(function.native.proto)
    if count(model.main) > MOST_NODES:
        raise InputError(f"its functions can't be inlined: that takes over {MOST_NODES:,} nodes")


def _renew_imports(result: ModelProto, model: Model, called: Iterable[FunctionProto]) -> None:
    used = {domain_of(node.domain) for graph in protos.all_graphs(result) for node in graph.node}
    gone = {domain_of(function.domain) for function in model.proto.functions} - used - {""}
    imports = {domain_of(entry.domain): entry for entry in model.proto.opset_import}
    for domain in (domain_of(e.domain) for function in called for e in function.opset_import):
        if domain in used | {""}:
            imports.setdefault(domain, helper.make_opsetid(domain, model.opsets[domain]))
    result.ClearField("opset_import")
    result.opset_import.extend(entry for domain, entry in imports.items() if domain not in gone)


def _kind(node: NodeProto) -> str:
    return kind_of(node.domain, node.op_type, node.overload)
