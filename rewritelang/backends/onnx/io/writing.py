"""Turns graphs into protos again. Whatever was loaded and is still there is copied as it came."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    helper,
)

from rewritelang.backends.onnx.io import disputes, protos
from rewritelang.backends.onnx.io.declarations import declare_types
from rewritelang.backends.onnx.io.naming import FreshNames
from rewritelang.backends.onnx.io.protos import Packed, copy_except, domain_of, split_kind
from rewritelang.backends.onnx.model import Model, Scope, own_inputs
from rewritelang.backends.onnx.ops.schemas import Signature
from rewritelang.ir import Constant, Graph, Node, Value
from rewritelang.ir.constant import KEPT_BYTES
from rewritelang.ir.dtypes import FLOATS

Named = dict[str, list[Value]]
RULE_KEY = "rewritelang.rule"
_REBUILT = ("node", "input", "output", "initializer", "value_info", "quantization_annotation")


def write(model: Model, main: Graph, whole: bool = True, named: Named | None = None) -> ModelProto:
    """Its large tensors are tokens or references that `model.store` knows.

    Unless `whole`, `main` is some part of the model, and only what it needs to run is written.
    `named` collects the values that bear each name.
    """
    result = ModelProto()
    copy_except(model.proto, result, ("graph", "functions", *(() if whole else ["training_info"])))
    names = FreshNames(model.names), FreshNames(model.node_names)
    domains: dict[str, None] = {}
    writers = [_Writer(model, main, result.graph, names, domains).write()]
    calls = whole or any(n.kind in model.functions for body in main.walk() for n in body.nodes)
    for function in model.proto.functions if calls else ():
        graph = model.functions[protos.kind_of(function.domain, function.name, function.overload)]
        target, own = result.functions.add(), dict[str, None]()
        writers.append(_Writer(model, graph, target, names, own).write())
        _import(target, own, model)
        domains |= own
    _import(result, domains, model)
    for writer in writers if named is not None else ():
        writers += writer.inner
        for value, name in writer.names.items():
            named.setdefault(name, []).append(value)  # type: ignore[union-attr]
    return result


def node_proto(node: Node, known: Signature | None, target: NodeProto) -> None:
    """Fill in the operator and the attributes of a new node."""
    domain, target.op_type = split_kind(node.kind)
    if domain:
        target.domain = domain
    for name, value in node.attrs:
        if isinstance(value, Packed):
            target.attribute.append(value.unpacked())
        else:
            declared = known.attribute_types[name] if known else None
            declared = declared or (AttributeProto.INTS if value == () else None)
            target.attribute.append(
                helper.make_attribute(name, protos.as_bytes(value), attr_type=declared)
            )


def _copied_places(graph: Graph, value: Value, places: Iterable[int]) -> list[int]:
    """Those outputs that are written as copies of the value, since it must bear another name."""
    declared = graph.native.proto.output
    names = {place: _output_name(declared, place) for place in sorted(places)}
    own = next(iter(names.values()), None)
    if value.producer is None and value in graph.captures:
        own = None
    elif value in graph.native.fixed or (value.producer is None and value in graph.inputs):
        own = value.name
    return [place for place, name in names.items() if name != own]


def _identities(graph: Graph, value: Value, places: Iterable[int]) -> int:
    return 0 if _is_small_constant(value) else len(_copied_places(graph, value, places))


def _places(graph: Graph, value: Value) -> list[int]:
    return value.users.get(graph.result, [])


def copied_outputs(graph: Graph) -> list[Value]:
    """Each as often as a node has to copy it."""
    values = dict.fromkeys(graph.outputs)
    return [v for v in values for _ in range(_identities(graph, v, _places(graph, v)))]


def copying_operator(model: Model, value: Value) -> str:
    """One that the target has, if it has any that can copy the value."""
    able = {"Identity": True, "Cast": value.dtype, "Reshape": value.shape is not None}
    return next((name for name in able if able[name] and model.target_has(name)), "Identity")


def adds_copy(graph: Graph, old: Value, new: Value) -> bool:
    """Whether more outputs are written as an Identity once `new` replaces `old`."""
    now = sum(_identities(graph, value, _places(graph, value)) for value in (old, new))
    return _identities(graph, new, _places(graph, old) + _places(graph, new)) > now


def _is_small_constant(value: Value) -> bool:
    return value.const is not None and value.const.nbytes <= KEPT_BYTES


def _output_name(declared: Any, place: int) -> str:
    """A graph that was built here declares no outputs."""
    return getattr(declared[place], "name", declared[place]) if declared else f"output_{place}"


def _import(target: ModelProto | FunctionProto, domains: Iterable[str], model: Model) -> None:
    present = {domain_of(entry.domain): entry for entry in target.opset_import}
    for domain in domains:
        entry = present.get(domain) or target.opset_import.add(domain=domain)
        entry.version = model.opsets.get(domain, 1) if domain else model.opset


class _Writer:
    def __init__(
        self,
        model: Model,
        graph: Graph,
        target: GraphProto | FunctionProto,
        fresh: tuple[FreshNames, FreshNames],
        domains: dict[str, None],
        outer: _Writer | None = None,
        captured: Mapping[Value, str] | None = None,
    ) -> None:
        self.model = model
        self.graph = graph
        self.scope: Scope = graph.native
        self.source: Any = self.scope.proto
        self.target: Any = target
        self._root = outer and outer.root
        self.fresh = fresh
        self.domains = domains  # those of new nodes
        self.names = dict(captured or {})
        self.own_names: dict[str, None] = {}
        self.visible: Any = ChainMap(self.own_names, outer.visible) if outer else self.own_names
        self.node_names: set[str] = set()
        self.is_function = isinstance(target, FunctionProto)
        # Before IR 4 an initializer is an input too, and only the main graph's may be added to.
        self.lists_initializers = model.proto.ir_version < 4
        self.has_initializers = not self.is_function and not (outer and self.lists_initializers)
        self.nodes = graph.ordered()
        self.inputs = {node: disputes.agreed_inputs(node) for node in (*self.nodes, graph.result)}
        self.read = dict.fromkeys(v for each in self.inputs.values() for v in each if v)
        inputs = set(graph.inputs)
        self.constants = {
            value: None
            for value in (*(v for v in self.read if v not in inputs), *self.scope.fixed)
            if value.const or isinstance(value.native, TensorProto)
            if value not in self.names and value.producer not in graph.nodes
        }
        self.initializers: dict[str, Value] = {}
        self.outputs: list[str] = []
        self.inner: list[_Writer] = []

    @property
    def root(self) -> _Writer:
        """Not stored: a cycle would keep the written weights in memory until a collection."""
        return self._root or self

    def write(self) -> _Writer:
        copy_except(self.source, self.target, _REBUILT)
        self.outputs, copies = self._assign_names()
        if not self.is_function:
            self._write_initializers()
        for node in self.nodes:
            for value in (*self.model.constants_before.get(node, ()), *self.inputs[node]):
                if value in self.constants:
                    self._write_constant(value, self.names[value])
            self._write_node(node)
        for value in list(self.constants):
            self._write_constant(value, self.names[value])
        for value, name in copies:
            if _is_small_constant(value):
                self._write_constant(value, name)
            else:
                self._write_copy(value, name)
        if self.is_function:
            self.target.input.extend(self.source.input)
            self.target.output.extend(self.outputs)
        else:
            self._declare()
        self._copy_records()
        if self.source is self.model.main:
            declare_types(self.model, self.graph, self.target, [*self.names.items(), *copies])
        return self

    # Names

    def _claim(self, name: str) -> str:
        if not name or name in self.visible:
            name = self.fresh[0].after(name or "value")
        self.own_names[name] = None
        return name

    def _assign_names(self) -> tuple[list[str], list[tuple[Value, str]]]:
        """Gives the outputs' names, and the copies that they need."""
        graph, names = self.graph, self.names
        for value in (*graph.inputs, *self.scope.fixed):
            if value not in names:
                names[value] = self._claim(value.name)
        outputs: dict[str, str] = {}
        copies = []
        wanted, places = [], dict[Value, list[int]]()
        for place, value in enumerate(graph.outputs):
            wanted.append(_output_name(self.source.output, place))
            places.setdefault(value, []).append(place)
        copied = {n for value, own in places.items() for n in _copied_places(graph, value, own)}
        for place, (value, name) in enumerate(zip(graph.outputs, wanted)):
            if name in outputs:
                continue
            if place in copied:
                outputs[name] = self._claim(name)
                copies.append((value, outputs[name]))
            else:
                outputs[name] = names[value] = names.get(value) or self._claim(name)
        defined = {value: None for node in self.nodes for value in node.outputs} | self.constants
        for name, value in self.scope.values.items():
            if value in defined and value not in names and name not in self.visible:
                names[value] = self._claim(name)
        for name, value in self.scope.values.items():
            heir = value.current()
            if heir in defined and heir not in names and name not in self.visible:
                names[heir] = self._claim(name)
        for value in defined:
            if value not in names and not self._is_omitted(value):
                stem = "constant" if value.producer is None else _stem(value.producer)
                names[value] = self._claim(value.name or self.fresh[0].after(stem))
        return [outputs[name] for name in wanted], copies

    def _is_omitted(self, value: Value) -> bool:
        node = value.producer
        if node is None or value in self.read or value.name:
            return False
        if node.native is not None:
            return True
        known = self.model.signature(node.kind)
        # Some of onnxruntime's own operators need outputs that their schemas call optional.
        if known is None or (not known.standard and value is node.outputs[-1]):
            return False
        return node.outputs.index(value) in known.optional_outputs

    def _node_name(self, name: str) -> str:
        if name in self.node_names:
            name = self.fresh[1].after(name)
        if name:
            self.node_names.add(name)
        return name

    # Constants

    def _write_initializers(self) -> None:
        """Those that came in their order, then new ones. The rest are left for Constant nodes."""
        came = [self.scope.values[tensor.name] for tensor in self.source.initializer]
        outputs = set(self.graph.outputs)
        new = [
            v for v in self.constants if not isinstance(v.native, NodeProto) and v not in outputs
        ]
        for value in (*came, *(new if self.has_initializers else ())):
            if value in self.constants:
                del self.constants[value]
                self._write_initializer(value, self.names[value])

    def _write_initializer(self, value: Value, name: str) -> None:
        tensor = self.target.initializer.add()
        if value.const is None:
            tensor.CopyFrom(value.native)
        else:
            self.model.store.write(value.const, tensor)
        tensor.name = name
        self.initializers[name] = value

    def _write_constant(self, value: Value, name: str) -> None:
        self.constants.pop(value, None)
        if self.has_initializers and not self.model.target_has("Constant"):
            self._write_initializer(value, name)
        elif isinstance(value.native, NodeProto):
            proto = self.target.node.add()
            proto.CopyFrom(value.native)
            proto.output[0] = name
            if proto.name:
                proto.name = self._node_name(proto.name)
        elif value.const is None or (self.model.opset < 9 and self.has_initializers):
            self._write_initializer(value, name)  # the oldest Constant holds only floats
        elif self.model.opset < 9 and self.root is not self and value.dtype not in FLOATS:
            self.root._write_initializer(value, outer := self.fresh[0].after("constant"))
            if name in self.outputs:
                self._new_node("Identity", name).input.append(outer)
            else:
                self.names[value] = outer
        else:
            attribute = self._new_node("Constant", name).attribute.add(name="value")
            attribute.type = AttributeProto.TENSOR
            self.model.store.write(value.const, attribute.t)

    # Nodes

    def _new_node(self, op_type: str, output: str) -> NodeProto:
        self.domains[""] = None
        return self.target.node.add(
            op_type=op_type, output=[output], name=self.fresh[1].after(op_type)
        )

    def _write_copy(self, value: Value, name: str) -> None:
        op_type = copying_operator(self.model, value)
        if op_type == "Reshape":  # each 0 copies a size
            zeros = Value.of(Constant.of(np.zeros(value.rank, np.int64)))
            self._write_constant(zeros, shape := self.fresh[0].after("shape"))
        proto = self._new_node(op_type, name)
        proto.input.extend([self.names[value], *([shape] if op_type == "Reshape" else ())])
        if op_type == "Cast":
            proto.attribute.append(helper.make_attribute("to", protos.CODES[value.dtype or ""]))

    def _write_node(self, node: Node) -> None:
        proto, names = self.target.node.add(), self.names
        if node.native is None:
            node_proto(node, self.model.signature(node.kind), proto)
            self.domains[proto.domain] = None
            proto.name = self._node_name(node.name or self.fresh[1].after(_stem(node)))
            self._record_origin(node, proto)
        else:
            proto.CopyFrom(node.native)
            if (name := self._node_name(node.name)) != node.name:
                proto.name = name
        own = self.inputs[node][: len(own_inputs(node))]
        is_disputed = node.kind in disputes.POOLS and self.model.opset < disputes.POOLS_AGREE_SINCE
        if is_disputed and own and own[0] and own[0].shape:
            records = chain(self.source.value_info, () if self.is_function else self.source.output)
            disputes.drop_idle_ceil_mode(proto, own[0].shape, records)
        _set_names(proto.input, [names[value] if value else "" for value in own])
        _set_names(proto.output, [names.get(value, "") for value in node.outputs])
        for body, target in zip(node.bodies, protos.bodies_of(proto) if node.bodies else ()):
            target.Clear()
            captured = {a: names[b] for a, b in zip(body.captures, node.inputs[len(own) :]) if b}
            inner = _Writer(self.model, body, target, self.fresh, self.domains, self, captured)
            self.inner.append(inner.write())

    def _record_origin(self, node: Node, proto: NodeProto) -> None:
        origin = node.origin.native or NodeProto()
        notes = (
            [origin.doc_string] if origin.doc_string and isinstance(origin.doc_string, str) else []
        )
        own = {key: protos.encoded(entry) for key, entry in (node.meta or {}).items()}
        own |= {RULE_KEY: node.rule} if node.rule else {}
        kept = (each for each in origin.metadata_props if each.key not in (RULE_KEY, *own))
        proto.metadata_props.extend(kept)
        for key, text in own.items():
            if self.model.proto.ir_version >= 10:
                proto.metadata_props.add(key=key, value=text)
            else:
                notes.append(f"{key}: {text}")
        if notes:
            proto.doc_string = "\n".join(notes)

    # Declarations

    def _declare(self) -> None:
        source, target, names = self.source, self.target, self.names
        listed = set()
        for value in () if source.input else self.graph.inputs:
            target.input.add(name=names[value], type=protos.type_proto(value.type))
        for declared in source.input:
            if (value := self.scope.values[declared.name]) in names:
                target.input.append(declared)
                target.input[-1].name = names[value]
                listed.add(names[value])
        for name, value in self.initializers.items() if self.lists_initializers else ():
            if name not in listed:
                target.input.add(name=name, type=protos.type_proto(value.type))
        target.output.extend(source.output)
        if not source.output:
            for value in self.graph.outputs:
                target.output.add(type=protos.type_proto(value.type) if value.dtype else None)
        for declared, name in zip(target.output, self.outputs):
            declared.name = name

    def _copy_records(self) -> None:
        """Types and annotations stay with their names, for as long as those mean the same."""
        for info in self.source.value_info:
            if self._name_now(info.name) == info.name:
                self.target.value_info.append(info)
        for note in getattr(self.source, "quantization_annotation", ()):
            if name := self._name_now(note.tensor_name):
                self.target.quantization_annotation.append(note)
                self.target.quantization_annotation[-1].tensor_name = name

    def _name_now(self, name: str) -> str | None:
        value = self.scope.values.get(name)
        if value is None:  # an outer graph's, or one that never existed
            return name if name not in self.own_names else None
        return self.names.get(value) or self.names.get(value.current())


def _stem(node: Node) -> str:
    return node.kind.rpartition(".")[2]


def _set_names(field: Any, names: list[str]) -> None:
    while names and not names[-1]:
        names.pop()
    present = field[:]
    if present[: len(names)] != names or any(present[len(names) :]):
        field[:] = names
