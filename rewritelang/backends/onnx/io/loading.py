"""Builds graphs from a model's protos."""

from __future__ import annotations

import graphlib
from collections import ChainMap
from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from rewritelang.backends.onnx.io import protos
from rewritelang.backends.onnx.io.protos import DTYPES, domain_of, kind_of
from rewritelang.backends.onnx.model import Model, Scope
from rewritelang.backends.onnx.ops.schemas import record, signature
from rewritelang.errors import InputError
from rewritelang.ir import Constant, Effect, Graph, Node, Value

_CONSTANT_DTYPES = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}


def load(model: Model) -> list[Graph]:
    """The main graph, then the functions, each before those that it calls."""
    proto = model.proto
    if not proto.HasField("graph") or not proto.opset_import:
        raise InputError("it is no ONNX model: it lacks a graph or an opset")
    _require_text(model.opsets)
    by_kind = {kind_of(each.domain, each.name, each.overload): each for each in proto.functions}
    if len(by_kind) < len(proto.functions):
        raise InputError("two functions have the same name")
    model.function_kinds = set(by_kind)
    order = _callees_first(by_kind)
    functions = {}
    for kind in order:
        functions[kind] = graph = _Loader(model, by_kind[kind]).load()
        model.effects[kind] = _effects_within([graph]) | Effect.NO_FOLD
        if doubt := _doubt(kind, graph, model):
            model.unclear_functions[kind] = doubt
        if doubt or model.opset < 9:  # it could then hold no new constant but a float
            _freeze(node for body in graph.walk() for node in body.nodes)
    model.functions = dict(reversed(functions.items()))
    main = _Loader(model, model.main).load()
    _protect_training(model, main)
    _protect_optional_inputs(model, [main, *functions.values()] if functions else [])
    _require_text(model.names, model.node_names, model.effects)
    return [main, *model.functions.values()]


def load_apart(model: Model, proto: GraphProto) -> Graph:
    """A body by itself, with a capture for each name that it doesn't define."""
    loader = _Loader(model, proto, _Loader(model, GraphProto()))
    graph = loader.load()
    graph.captures = list(loader.stand_ins.values())
    return graph


class _Loader:
    def __init__(
        self, model: Model, proto: GraphProto | FunctionProto, outer: _Loader | None = None
    ) -> None:
        self.model = model
        self.proto: Any = proto
        self.outer = outer
        self.scope: Scope = Scope(
            proto, least=outer.scope.least.new_child() if outer else ChainMap()
        )
        self.values = self.scope.values
        self.graph = Graph(self.scope)
        self.stand_ins: dict[str, Value] = {}

    def load(self) -> Graph:
        proto = self.proto
        if isinstance(proto, FunctionProto):
            self.graph.inputs = [self._define(name, Value(name=name)) for name in proto.input]
            output_names, declared = list(proto.output), list(proto.value_info)
        else:
            self._load_inputs()
            output_names = [output.name for output in proto.output]
            declared = [*proto.value_info, *proto.output]
        # Every name is defined first, since the nodes may come in any order.
        calls, constants = [], []
        for each in proto.node:
            kind = kind_of(each.domain, each.op_type, each.overload)
            self.model.node_names.add(each.name)
            if kind == "onnx.Constant" and (constant := self._constant(each)):
                name = each.output[0]
                constants.append(self._define(name, Value.of(constant, name, each)))
            else:
                names = _trimmed(each.output)
                outputs = [self._define(n, Value(name=n)) if n else Value() for n in names]
                calls.append((kind, each, outputs, constants))
                constants = []
        for node in _sorted([self._node(*call) for call in calls]):
            self.graph.append(node)
        self.graph.set_outputs(map(self._value, output_names))
        self._note_declarations(declared)
        self.model.names.update(self.values)
        return self.graph

    def _load_inputs(self) -> None:
        proto, is_main = self.proto, self.outer is None
        listed = {each.name: each for each in proto.input}
        if len(listed) < len(proto.input):
            raise InputError("two inputs have the same name")
        overridable = listed if self.model.proto.ir_version >= 4 else {}
        for tensor in proto.initializer:
            name, constant = tensor.name, self.model.store.constant(tensor)
            value = self._define(
                name, Value(DTYPES[tensor.data_type], tuple(tensor.dims), name, tensor)
            )
            if constant is None or name in overridable or name in self.model.trained:
                self.scope.fixed[value] = None
            else:
                value.const = constant
        for sparse in proto.sparse_initializer:
            name = sparse.values.name
            value = Value(DTYPES.get(sparse.values.data_type), tuple(sparse.dims), name)
            self.scope.fixed[self._define(name, value)] = None
        for name, declared in listed.items():
            has_default = name in self.values
            if has_default and name not in overridable:
                continue
            value = self.values[name] if has_default else self._define(name, Value(name=name))
            value.dtype = DTYPES.get(declared.type.tensor_type.elem_type)
            value.shape = self.model.sizes.shape_of(declared) if is_main else None
            if not has_default:
                value.native = declared.type
            if not (has_default and is_main):
                self.graph.inputs.append(value)

    def _constant(self, proto: NodeProto) -> Constant | None:
        if len(proto.attribute) != 1 or len(proto.output) != 1 or not proto.output[0]:
            raise InputError(f"the Constant node '{proto.name}' is malformed")
        attribute = proto.attribute[0]
        if attribute.HasField("t"):
            return self.model.store.constant(attribute.t)
        data = protos.attribute_value(attribute)
        known = self.model.signature("onnx.Constant")
        if (
            attribute.name in _CONSTANT_DTYPES
            and known
            and known.fits((), ((attribute.name, data),), 1)
        ):
            return Constant.of(np.array(data, _CONSTANT_DTYPES[attribute.name]))
        return None

    def _node(self, kind: str, proto: NodeProto, outputs: list[Value], above: list[Value]) -> Node:
        inputs = [self._value(name) if name else None for name in _trimmed(proto.input)]
        effects = Effect.NONE
        attrs: Any = ()
        bodies: list[Graph] = []
        if attributes := proto.attribute[:]:
            values = {each.name: _recorded(each) for each in attributes}
            _require_text(values)
            known = self.model.signature(kind)
            attrs = known.attrs(values) if known else record(sorted(values.items()))
            if any(each.ref_attr_name for each in attributes):
                effects |= Effect.NO_FOLD
            if None in values.values():
                bodies = self._bodies(proto, inputs)
                effects |= _effects_within(bodies)
        own = self.model.effects_of(kind, inputs, attrs, len(outputs))
        node = Node(kind, inputs, outputs, attrs, name=proto.name, native=proto, bodies=bodies)
        node.effects = effects | own if effects else own
        if above:
            self.model.constants_before[node] = above
        return node

    def _bodies(self, proto: NodeProto, inputs: list[Value | None]) -> list[Graph]:
        """Loads the bodies, and adds what they capture to `inputs`."""
        loaders = [_Loader(self.model, body, self) for body in protos.bodies_of(proto)]
        bodies = [loader.load() for loader in loaders]
        captured = list(dict.fromkeys(name for each in loaders for name in each.stand_ins))
        for each in loaders:
            each.graph.captures = [each.stand_ins.get(n) or Value(name=n) for n in captured]
        inputs.extend(map(self._value, captured))
        return bodies

    def _define(self, name: str, value: Value) -> Value:
        if self.values.setdefault(name, value) is not value:
            raise InputError(f"'{name}' is defined twice")
        return value

    def _value(self, name: str) -> Value:
        if (value := self.values.get(name) or self.stand_ins.get(name)) is not None:
            return value
        if self.outer is None:
            raise InputError(f"'{name}' is used but never defined")
        return self.stand_ins.setdefault(name, Value(name=name))

    def _note_declarations(self, declared: Iterable[Any]) -> None:
        """Declared shapes may be stale, but no runtime accepts a wrong dtype."""
        for info in declared:
            value = self.values.get(info.name)
            if value and (dtype := DTYPES.get(info.type.tensor_type.elem_type)):
                self.model.declared_dtypes[value] = dtype
        for note in getattr(self.proto, "quantization_annotation", ()):
            parameters = [entry.value for entry in note.quant_parameter_tensor_names]
            for value in filter(None, map(self.values.get, [note.tensor_name, *parameters])):
                self.model.annotated.add(value)
                if value.producer is None and value.name in parameters:
                    self.scope.fixed[value] = None


def _recorded(attribute: AttributeProto) -> Any:
    """None for bodies, which are graphs of their own."""
    is_body = attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS)
    return None if is_body and not attribute.ref_attr_name else protos.attribute_value(attribute)


def _trimmed(names: Any) -> list[str]:
    kept = names[:]  # much faster than iterating over the field
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _require_text(*groups: Iterable[Any]) -> None:
    if not all(isinstance(name, str) for group in groups for name in group):
        raise InputError("a name isn't valid UTF-8")


def _sorted(nodes: list[Node]) -> list[Node]:
    """In running order, and as given wherever that allows."""
    done: dict[Node, None] = {}
    for first in nodes:
        stack, open_ = [first], set()
        while stack:
            node = stack[-1]
            needed = [
                v.producer for v in node.inputs if v and v.producer and v.producer not in done
            ]
            if not needed:
                done[stack.pop()] = None
            elif node in open_:
                raise InputError(f"the graph has a cycle through {node.name or node.kind}")
            else:
                open_.add(node)
                stack.extend(reversed(needed))
    return list(done)


def _callees_first(functions: dict[str, FunctionProto]) -> list[str]:
    def callees(function: FunctionProto) -> list[str]:
        nodes = (node for graph in protos.graphs_in([function]) for node in graph.node)
        return [k for n in nodes if (k := kind_of(n.domain, n.op_type, n.overload)) in functions]

    calls = {kind: callees(function) for kind, function in functions.items()}
    try:
        return list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError as cycle:
        raise InputError(f"the function {cycle.args[1][0]} calls itself") from None


def _effects_within(bodies: Iterable[Graph]) -> Effect:
    inner = {node.effects for body in bodies for node in body.nodes}
    return Effect.OPAQUE if any(each & Effect.NO_MERGE for each in inner) else Effect.NONE


def _doubt(kind: str, function: Graph, model: Model) -> str | None:
    """Why runtimes may not take a call for the function's nodes under the model's opsets."""
    domain = protos.split_kind(kind)[0]
    if signature(kind, model.opsets.get(domain, 1)):
        return "onnxruntime runs its own operator of that name in its place"
    own = {domain_of(entry.domain): entry.version for entry in function.native.proto.opset_import}
    for inner in sorted({node.kind for body in function.walk() for node in body.nodes}):
        domain = protos.split_kind(inner)[0]
        version, wanted = own.get(domain, 0), model.opsets.get(domain, 0)
        if version != wanted and inner not in model.function_kinds:
            ours, theirs = model.signature(inner), signature(inner, version)
            if ours is None or theirs is None or ours.since != theirs.since:
                return f"its {inner} is of opset {version}, but the model's of opset {wanted}"
    return None


def _protect_training(model: Model, main: Graph) -> None:
    """Training graphs read the main graph's values by name."""
    algorithms = protos.graphs_in(info.algorithm for info in model.proto.training_info)
    for node in (node for graph in algorithms for node in graph.node):
        model.names.update(node.output)
        for value in filter(None, map(main.native.values.get, node.input)):
            main.native.fixed[value] = None
            _freeze(filter(None, [value.producer]))


def _protect_optional_inputs(model: Model, graphs: list[Graph]) -> None:
    """A function's input that some call leaves out can't be used as a tensor."""
    for call in (node for graph in graphs for body in graph.walk() for node in body.nodes):
        function = model.functions.get(call.kind)
        if function and (None in call.inputs or len(call.inputs) < len(function.inputs)):
            _freeze(node for body in function.walk() for node in body.nodes)


def _freeze(nodes: Iterable[Node]) -> None:
    for node in nodes:
        node.effects = Effect.FROZEN
