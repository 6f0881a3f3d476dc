"""Moves a model to another opset, node by node, so that all else in it stays as it is.

ONNX's own converter rebuilds the whole model and drops functions and metadata on the way.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, helper

from rewritelang.backends.onnx.io import protos
from rewritelang.backends.onnx.io.conversion.downward import Downward
from rewritelang.backends.onnx.io.conversion.step import Lookup, Route, Step, Unconvertible
from rewritelang.backends.onnx.io.conversion.upward import Upward
from rewritelang.backends.onnx.io.naming import FreshNames
from rewritelang.backends.onnx.io.protos import domain_of
from rewritelang.backends.onnx.ops.schemas import NEWEST_OPSET, OLDEST_OPSET
from rewritelang.errors import InputError

_IR_VERSION_OF_FUNCTIONS = 10  # the first that has all of their fields


def converted(source: ModelProto, target: int, lookup: Lookup, names: set[str]) -> ModelProto:
    """`lookup` gives a named value with its type, and `names` are those in use."""
    if not OLDEST_OPSET <= target <= NEWEST_OPSET:
        raise InputError(f"the opset must be between {OLDEST_OPSET} and {NEWEST_OPSET}")
    model = ModelProto()
    model.CopyFrom(source)
    fresh, is_older, read = FreshNames(names), False, _read_in(source)
    for owner, root in [(model, model.graph), *((each, each) for each in model.functions)]:
        entries = [entry for entry in owner.opset_import if not domain_of(entry.domain)]
        roots = [root, *(protos.training_graphs(model) if owner is model else ())]
        if entries:
            route = Route(entries[0].version, target, lookup, fresh)
            is_older |= target < route.version
            for graph in list(protos.graphs_in(roots)):
                _convert_graph(graph, route)
        for entry in entries or [owner.opset_import.add(domain="")]:
            entry.version = target
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    if model.ir_version < 4 <= needed:  # from then on, a listed initializer could be overridden
        for graph in protos.graphs_in([model.graph]):
            constant = {tensor.name for tensor in graph.initializer}
            protos.drop(graph.input, lambda declared, names=constant: declared.name in names)  # type: ignore[misc]
    if is_older:  # a runtime of that opset's day would refuse a later format
        _drop_constants(model, read - _read_in(model))
        model.ir_version = min(model.ir_version, _IR_VERSION_OF_FUNCTIONS if model.functions else 4)
    model.ir_version = max(model.ir_version, needed)
    return model


def objection(node: NodeProto, version: int, target: int, lookup: Lookup) -> str | None:
    """Why the node, which is used up, has no form in the target opset."""
    try:
        _step(node, Route(version, target, lookup, FreshNames(node.input))).make()
    except Unconvertible as refusal:
        return refusal.reason
    return None


def _step(node: NodeProto, route: Route) -> Step:
    return (Downward if route.target < route.version else Upward)(node, route)


def _read_in(model: ModelProto) -> set[str]:
    names: set[str] = set()
    for graph in protos.all_graphs(model):
        names.update(name for node in graph.node for name in node.input)
        names.update(getattr(each, "name", each) for each in (*graph.input, *graph.output))
    return names


def _drop_constants(model: ModelProto, unread: Collection[str]) -> None:
    for graph in protos.all_graphs(model):
        protos.drop(graph.node, lambda n: n.op_type == "Constant" and n.output[0] in unread)
        protos.drop(getattr(graph, "initializer", []), lambda tensor: tensor.name in unread)


def _convert_graph(graph: Any, route: Route) -> None:
    # Nodes are edited in place and sorted at the end, since their bodies are being held on to.
    places: dict[str, float] = {}
    count = len(graph.node)
    for index in range(count):
        node = graph.node[index]
        change = _step(node, route)
        if not domain_of(node.domain):
            change.make()
        elif node.domain == "com.microsoft" and route.target < 9 <= route.version:
            raise Unconvertible(node, route.target, "onnxruntime defines it by later operators")
        if route.target < route.version and isinstance(graph, GraphProto):
            for constant in change.before:  # the target may have no such operator
                graph.initializer.append(constant.attribute[0].t)
                graph.initializer[-1].name = constant.output[0]
            continue
        for offset, added in ((-0.5, change.before), (0.5, change.after)):
            graph.node.extend(added)
            places.update((each.output[0], index + offset) for each in added)
        places[next(filter(None, node.output), "")] = index
    if len(graph.node) > count:
        graph.node.sort(key=lambda node: places[next(filter(None, node.output), "")])
