"""The backend's face to the engine; each job is done by a module of its own."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from rewritelang.backends.border import Border, Bounds, Cut
from rewritelang.backends.onnx.io import border, conversion, ports, protos, running, saving
from rewritelang.backends.onnx.io.conversion import converted
from rewritelang.backends.onnx.io.inlining import inlined
from rewritelang.backends.onnx.io.loading import load
from rewritelang.backends.onnx.io.naming import FreshNames
from rewritelang.backends.onnx.io.storage import Store, read_model
from rewritelang.backends.onnx.io.writing import (
    Named,
    adds_copy,
    copied_outputs,
    copying_operator,
    node_proto,
    write,
)
from rewritelang.backends.onnx.model import Model, Scope, own_inputs, steering_data
from rewritelang.backends.onnx.ops import native, traits
from rewritelang.backends.onnx.ops.emission import Emission
from rewritelang.backends.onnx.ops.neutral import registry
from rewritelang.backends.onnx.types import control, emptiness
from rewritelang.backends.onnx.types.bounds import dynamic_axes
from rewritelang.backends.onnx.types.inference import Inference
from rewritelang.errors import InputError
from rewritelang.interrupts import imported
from rewritelang.ir import (
    Dim,
    Effect,
    Graph,
    Node,
    Refused,
    Sym,
    TensorType,
    Unknown,
    Value,
    dtypes,
)
from rewritelang.ir.backend import Backend, NativeCall, NeedsOpset, Port
from rewritelang.ir.builder import Builder
from rewritelang.ir.folding import LARGEST_FOLD, ROOM_KEY, recorded_room, static_bytes
from rewritelang.ir.ops import Op
from rewritelang.ir.semantics import CannotRun, Runner
from rewritelang.ir.traits import Trait
from rewritelang.lang.compile.target import Target
from rewritelang.rewrite import declared

BLANK_OPSET = 24
_TAKE_ANY_INTEGER = ("onnx.Concat", "onnx.Unsqueeze", "onnx.Slice")  # common, so not asked about


class OnnxBackend(Backend):
    name = "onnx"
    lifted_in_context = ("attention",)  # by what its mask may hold
    widens_half = True
    takes_numbers = False

    def __init__(
        self,
        proto: ModelProto,
        store: Store,
        bounds: Bounds,
        given: ModelProto | None = None,
    ) -> None:
        """`given` is the model before its conversion to another opset, or inlining."""
        self._model = Model(proto, store, bounds)
        self._given = given or proto
        self._bodies = control.Bodies(self, self._model)
        self._inference = Inference(self._model, self._bodies)
        self._declared_types = declared.DeclaredTypes(self)
        self.opset = self._model.opset
        self.graphs = load(self._model)
        self.room = recorded_room({entry.key: entry.value for entry in proto.metadata_props})

    @classmethod
    def open(
        cls,
        model: Path | ModelProto,
        opset: int | None = None,
        inline: bool = False,
        sizes: Bounds | None = None,
        store: Store | None = None,
        edits: Border | None = None,
        target: Target | None = None,
    ) -> Self:
        """Raises `InputError`. With `opset` or `inline`, the graphs are the converted ones.

        `sizes` bounds dynamic sizes of the inputs, and the result holds only within those bounds.
        `store` knows the tokens in a ModelProto.
        """
        try:
            if isinstance(model, ModelProto):
                proto, store = model, store or Store()
            else:
                proto, store = read_model(Path(model))
            opened = (edits or Border()).applied_to(cls(proto, store, sizes or {}))
            proto, bounds = opened._given, opened._model.sizes.bounds
            if target and target.opset:  # a newer one is reached first, an older one last
                if opset not in (None, target.opset):
                    raise InputError(f"target {target.name} has opset {target.opset}, not {opset}")
                opset = max(target.opset, opened.opset)
            lacks = target and not all(target.has_operator([k]) for k in opened._model.functions)
            if (inline or lacks) and proto.functions:
                opened = cls(inlined(opened._model), store, bounds, proto)
            if opset not in (None, opened.opset):
                current, lookup = opened._model, _lookup(opened._named)
                newer = converted(current.proto, opset, lookup, current.names)
                opened = cls(newer, store, bounds, proto)
            opened._model.target = target
            return opened
        except InputError as error:
            source = "the model" if isinstance(model, ModelProto) else model
            raise InputError(f"{source}: {error}") from None

    @classmethod
    def blank(cls, inputs: Mapping[str, TensorType], **target: Any) -> Self:
        imports = [helper.make_opsetid("", target.get("opset", BLANK_OPSET))]
        ir_version = max(helper.find_min_ir_version_for(imports), 4)
        proto = ModelProto(
            ir_version=ir_version, opset_import=imports, graph=GraphProto(name="main")
        )
        fresh, names = FreshNames(()), dict[Sym, str]()

        def size_name(size: Sym) -> str:
            if size not in names:  # two symbols of one name are still two sizes
                usable = str(size).isidentifier() and str(size) not in names.values()
                names[size] = str(size) if usable else fresh.after("size")
            return names[size]

        for name, given in inputs.items():
            proto.graph.input.add(name=name, type=protos.type_proto(given, size_name))
        backend = cls(proto, Store(), {})
        for value, given in zip(backend.graphs[0].inputs, inputs.values()):
            value.shape = given.shape
        return backend

    def reopen(self) -> Self:
        model = self._model
        fresh = type(self)(model.proto, model.store, model.sizes.bounds, self._given)
        fresh.declarations = self.declarations
        fresh._model.target = model.target
        return fresh

    # Editing the border

    def named_values(self) -> Mapping[str, Value]:
        self.type_graphs()
        return self.graphs[0].native.values

    def bounded(self, sizes: Bounds, ranks: Mapping[str, int]) -> Self:
        model = self._model
        proto = border.with_ranks(model, ranks) if ranks else model.proto
        return type(self)(proto, model.store, {**model.sizes.bounds, **sizes})

    def cut(self, part: Cut) -> Self:
        proto = border.cut(self._model, self.graphs[0], part)
        axes = dynamic_axes(proto.graph)
        left = {*axes, *axes.values()}
        bounds = {name: ends for name, ends in self._model.sizes.bounds.items() if name in left}
        return type(self)(proto, self._model.store, bounds)

    def renamed(self, names: Mapping[str, str]) -> Self:
        model, proto = self._model, border.renamed(self._model, names)
        places = dict(zip(dynamic_axes(model.main), dynamic_axes(proto.graph)))
        bounds = {places.get(name, name): ends for name, ends in model.sizes.bounds.items()}
        return type(self)(proto, model.store, bounds)

    def with_border(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> Self:
        proto = ports.written(self._model, self.graphs[0], inputs, outputs)
        return type(self)(proto, self._model.store, ports.bounds_of(inputs))

    # Reading

    def output_names(self) -> list[str]:
        return [declared.name for declared in self._model.main.output]

    def lift(self, node: Node, graph: Graph) -> tuple[Op, Sequence[Any]] | None:
        return registry.lift(self._model, graph, node)

    def infer(self, node: Node) -> None:
        self._inference.infer(node)
        self._declared_types.infer(node)

    def enter_bodies(self, node: Node) -> None:
        self._bodies.enter(node)

    def type_graphs(self) -> None:
        for graph in self.graphs:
            self._bodies.type_graph(graph)

    def traits_named(self, name: str) -> Trait:
        return traits.named(name)

    def traits(self, node: Node) -> Trait:
        in_int8 = node.kind == "com.microsoft.MatMulNBits" and ("accuracy_level", 4) in node.attrs
        return Trait.QUANTIZES if in_int8 else super().traits(node)

    def native_names(self, kind: str) -> tuple[str, ...]:
        spellings = [f"ai.{kind}"] if kind.startswith("onnx.") else []
        return tuple(dict.fromkeys([kind, kind.partition(":")[0], *spellings]))

    def native_call(self, node: Node) -> NativeCall:
        return native.native_call(self._model, node)

    def metadata(self, node: Node) -> Mapping[str, Any]:
        entries = node.native.metadata_props if node.native else ()
        return {each.key: protos.decoded(each.value) for each in entries}

    def location(self, node: Node) -> str:
        proto = node.origin.native
        notes = {each.key: each.value for each in proto.metadata_props} if proto else {}
        # torch's exporter lists the enclosing modules and then the node.
        with suppress(KeyError, ValueError, SyntaxError, TypeError, IndexError, MemoryError):
            return str(ast.literal_eval(notes["pkg.torch.onnx.name_scopes"][:4000])[-2])
        return node.origin.name.rpartition("/")[0]

    # Rewriting

    def emit(self, builder: Builder, op: Op, args: tuple[Any, ...]) -> Sequence[Value]:
        return registry.emit(Emission(self._model, builder), op, args)

    def emit_native(
        self,
        builder: Builder,
        name: str,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        count: int,
    ) -> Sequence[Value]:
        return native.emit_native(Emission(self._model, builder), name, args, keywords, count)

    def objection(self, graph: Graph, old: Value, new: Value) -> str | None:
        if old in self._model.annotated and (new.name or new.users):
            return "the value has a quantization annotation of its own"
        # onnxruntime computes with sizes, such as a TopK's 0, that it won't load as constants.
        if new.dtype == "i64" and old.const is None and _has_no_size(new):
            for user in old.users:
                if user.kind not in _TAKE_ANY_INTEGER and self._inference.rejects(user, old, new):
                    return f"ONNX allows {user.kind} no such constant"
        if graph.result in old.users and adds_copy(graph, old, new):
            is_identity = old.producer is not None and old.producer.kind == "onnx.Identity"
            if is_identity or not self._can_copy(old.dtype or new.dtype):
                return "the output needs a node of its own to keep its name"
        return None

    def required_sizes(self, node: Node) -> Sequence[Dim]:
        return emptiness.required_sizes(node)

    def may_be_zero(self, graph: Graph, size: Dim) -> bool:
        return emptiness.may_be_zero(emptiness.least_in(graph), size)

    def prepare_fork(self) -> bool:
        return bool(imported("onnxruntime"))

    def _can_copy(self, dtype: str | None) -> bool:
        """Identity takes no map, and onnxruntime's not every dtype."""
        known = self._model.signature("onnx.Identity")
        return bool(known and dtype and known.runs({known.type_names[0][0]: dtype}))

    def evaluate(self, node: Node) -> list[np.ndarray] | None:
        known = self._model.signature(node.kind)
        if known is None or node.bodies or node.effects & Effect.NO_FOLD:
            return None
        if any(value.dtype not in dtypes.COMPUTABLE for value in (*node.operands(), *node.outputs)):
            return None
        if any((static_bytes(value.type) or 0) > LARGEST_FOLD for value in node.outputs):
            return None
        try:
            return self.fragment([], [node], node.outputs)([])
        except CannotRun:
            return None

    def opset_objection(self, node: Node) -> str | None:
        known, wanted = self._model.signature(node.kind), self._model.written_opset
        if known is None or not known.standard or known.since <= wanted:
            return None
        values = {f"value{i}": v for i, v in enumerate((*own_inputs(node), *node.outputs)) if v}
        names = {value: name for name, value in values.items()}
        proto = NodeProto(
            input=[names[value] if value else "" for value in own_inputs(node)],
            output=[names[value] for value in node.outputs],
        )
        if node.bodies:
            proto.op_type = node.native.op_type
            proto.attribute.extend(node.native.attribute)
        else:
            node_proto(node, known, proto)
        return conversion.objection(proto, self.opset, wanted, lambda n: values.get(n) or Value())

    def written_copies(self) -> list[tuple[str, str, str]]:
        graphs = (body for graph in self.graphs for body in graph.walk())
        copied = (value for graph in graphs for value in copied_outputs(graph))
        kinds = {copying_operator(self._model, value) for value in copied}
        lacked = (name for name in kinds if not self._model.target_has(name))
        return [(f"onnx.{name}", "identity", "an output") for name in lacked]

    def taken_branch(self, node: Node) -> Graph | None:
        return control.taken_branch(node)

    def sharing_key(self, value: Value) -> Hashable | None:
        apart = value.dtype not in dtypes.COMPUTABLE or value in self._model.annotated
        return None if apart else ()

    # Writing

    def node_count(self) -> int:
        return sum(
            sum(node.kind != "onnx.Constant" for node in body.nodes) + len(copied_outputs(body))
            for graph in self.graphs
            for body in graph.walk()
        )

    def export(self) -> ModelProto:
        result = self._written()
        for tensor, _ in protos.tensors_of(result):
            self._model.store.inline(tensor)
        return result

    def save(self, path: Path, check: Callable[[Path], None] | None = None) -> None:
        saving.save(self._written(), self._model.store, Path(path), check)

    def _written(self) -> ModelProto:
        model, named = self._model, Named()
        is_converted = model.written_opset != model.opset
        proto = write(model, self.graphs[0], named=named if is_converted else None)
        if self.room is not None:
            protos.drop(proto.metadata_props, lambda entry: entry.key == ROOM_KEY)
            proto.metadata_props.add(key=ROOM_KEY, value=str(self.room))
        if not is_converted:
            return proto
        return converted(proto, model.written_opset, _lookup(lambda: named), set(named))

    # Running

    def runner(self, original: bool = False, tuned: bool = False) -> Runner:
        if original:
            proto = ModelProto()
            proto.CopyFrom(self._given)
        else:
            proto = write(self._model, self.graphs[0])
        inputs = self.graphs[0].inputs
        return self._runner(proto, inputs, [value.name for value in inputs], tuned)

    def fragment(
        self,
        inputs: Sequence[Value],
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        tuned: bool = False,
    ) -> Runner:
        if any(value.dtype is None for value in inputs):
            raise CannotRun("the dtype of an input is unknown")
        # A view of the nodes: nothing that belongs to them is changed.
        graph = Graph(Scope(GraphProto(name="fragment")))
        graph.inputs = list(inputs)
        graph.nodes = dict.fromkeys(nodes)
        graph.result.inputs = list(outputs)
        for value in {v: None for node in (*nodes, graph.result) for v in node.operands()}:
            stored = value.const is not None or isinstance(value.native, TensorProto)
            if not stored and value.producer not in graph.nodes and value not in inputs:
                raise CannotRun(f"{value.name or 'a value'} is neither given nor computed")
        proto = write(self._model, graph, whole=False)
        names = [each.name for each in proto.graph.input[: len(inputs)]]
        return self._runner(proto, inputs, names, tuned)

    def has_kernel(self, kind: str) -> bool:
        return kind in self._model.function_kinds or self._model.signature(kind) is not None

    def _runner(
        self, proto: ModelProto, inputs: Sequence[Value], names: list[str], tuned: bool
    ) -> Runner:
        nodes = (node for graph in protos.all_graphs(proto) for node in graph.node if node.domain)
        kinds = {protos.kind_of(node.domain, node.op_type, node.overload) for node in nodes}
        if any(declared.stands_in(self, kind) for kind in kinds):
            try:
                proto = self._expanded(proto, inputs)
            except (Refused, Unknown, InputError) as reason:
                raise CannotRun(str(reason)) from None
        return running.runner(proto, self._model.store, names, tuned)

    def _expanded(self, proto: ModelProto, inputs: Sequence[Value]) -> ModelProto:
        """With declared operators as their meaning, in an opset that can say it."""
        copy = type(self)(proto, self._model.store, {})
        copy.declarations = self.declarations
        for own, given in zip(copy.graphs[0].inputs, inputs):
            own.shape = given.shape
        copy.type_graphs()
        try:
            declared.expand(copy)
        except NeedsOpset as need:
            fresh = copy.reopen()
            newer = converted(proto, need.opset, _lookup(fresh._named), fresh._model.names)
            return self._expanded(newer, inputs)
        return write(copy._model, copy.graphs[0])

    def _named(self) -> Named:
        self.type_graphs()
        named = Named()
        for body in (body for graph in self.graphs for body in graph.walk()):
            for name, value in body.native.values.items():
                named.setdefault(name, []).append(value)
        return named


def _lookup(named: Callable[[], Named]) -> Callable[[str], Value]:
    """Finds a typed value by its name. `named` is called only once one is asked for."""
    named = cache(named)
    return cache(lambda name: _any_of(named().get(name) or [Value()]))


def _has_no_size(value: Value) -> bool:
    """Whether it is a small constant with an element below 1."""
    return bool(value.const and steering_data(value) and value.const.array().min() < 1)


def _any_of(values: Sequence[Value]) -> Value:
    """Sibling branches and different functions may use the same name."""
    if len(values) == 1:
        return values[0]
    merged = Value(*control.common_type(values))
    for value in values:
        merged.users.update(value.users)
    return merged
