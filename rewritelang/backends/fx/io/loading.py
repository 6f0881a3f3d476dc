"""Reads an FX graph into the engine's graph."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload

from rewritelang.backends.fx.io.boundaries import Boundaries
from rewritelang.backends.fx.io.source import (
    Frame,
    Loaded,
    Source,
    attribute,
    nested_nodes,
    original_target,
    record_of,
    recorded,
)
from rewritelang.backends.fx.memory.devices import Devices
from rewritelang.backends.fx.memory.effects import effects_of, is_foreign
from rewritelang.backends.fx.memory.layouts import Placements
from rewritelang.backends.fx.memory.mutation import freeze_mutation
from rewritelang.backends.fx.ops.calls import Call, Schema, aten_call, make_call, schema_of
from rewritelang.backends.fx.ops.names import kind_of
from rewritelang.backends.fx.ops.spellings import as_aten, prim_as_aten
from rewritelang.backends.fx.types import traced
from rewritelang.backends.fx.types.records import correct_sizes
from rewritelang.backends.fx.types.symbols import Symbols
from rewritelang.backends.fx.types.tensors import (
    axis_order,
    dtype_name,
    has_data,
    is_dense,
    stored_constant,
)
from rewritelang.errors import InputError
from rewritelang.ir import Effect, Graph, Node, Value

METADATA_ASSERT = "_assert_tensor_metadata"
COND = torch.ops.higher_order.cond
WITH_GRAD_MODE = "higher_order.wrap_with_set_grad_enabled"
_TRACED_LITERAL = "_tensor_constant"  # how make_fx names the data of a `torch.tensor` call


class Model:
    """A source's graph, and what was learnt while loading it.

    `stored` has the object behind each value that is part of the model's state, and `paths` the
    attribute that holds it, unless it is lifted. `fixed` has the arguments for the placeholders
    that are neither state nor inputs of the graph. `exposed` has the values in memory that Python
    code is given. `placements` and `used_state` describe the graph as it was loaded.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.symbols = Symbols(source.ranges, source.bounds)
        self.graph = Graph()
        self.placeholders: list[Value] = []
        self.stored: dict[Value, Any] = {}
        self.paths: dict[Value, str] = {}
        self.fixed: dict[Value, Any] = {}
        self.targets: dict[str, Any] = {}
        self.mutated: set[Value] = set()
        self.exposed: set[Value] = set()
        self.used_state: list[Value] = []
        self.boundaries = Boundaries(source.program)
        self.orders: dict[Value, Any] = {}
        self.placements = Placements(self.orders, {})
        self.devices = Devices(source.module)
        self.stand_in: Callable[[Any], Any] = lambda _: None  # for an operator without a kernel

    @property
    def device(self) -> torch.device:
        return self.devices.main

    def state(self) -> Iterator[Any]:
        """All that the model stores, also within layers that the graph only calls."""
        yield from self.stored.values()
        if self.source.module is not None:
            yield from self.source.module.parameters()

    def note_layout(self, value: Value, tensor: Any) -> None:
        if isinstance(tensor, torch.Tensor):
            if has_data(tensor) and tensor.is_contiguous():
                self.orders[value] = ()
            elif is_dense(tensor):
                self.orders[value] = axis_order(tensor)

    def load(self, read: Callable[[Graph, Node], None]) -> None:
        """`read` types a node of a graph whose metadata doesn't."""
        assert self.source.module is not None
        _Loader(self, self.graph, self.source.module, read).load("")
        self.used_state = [v for v in self.stored if v.users and v.is_tensor]


class _Loader:
    def __init__(
        self, model: Model, graph: Graph, module: fx.GraphModule, read: Callable[..., None]
    ) -> None:
        self.model = model
        self.source = model.source
        self.graph = graph
        self.module = module
        self.read = read
        self.values: dict[fx.Node, Value] = {}
        self.state: dict[int, Value] = {}
        self.writers: set[Node] = set()
        self.corrected: set[Value] = set()

    def load(self, body_name: str) -> Graph:
        graph, model = self.graph, self.model
        for node in self.module.graph.nodes:
            if node.op == "placeholder":
                self.values[node] = self._capture(node) if body_name else self._placeholder(node)
            elif node.op == "get_attr":
                self.values[node] = self._attribute(str(node.target), node)
            elif node.op == "output":
                graph.set_outputs(make_call(None, self._as_values(node.args))[1])
            elif node not in self.values:
                self._call(node)
        graph.native = Frame(self.module, body_name, tuple(graph.outputs))
        self._keep_asserts_fallible()
        stored = () if body_name else model.stored.items()
        state = [value for value, held in stored if isinstance(held, torch.Tensor)]
        tied = _tied(state, model.stored)
        mutated, exposed = freeze_mutation(graph, tied, self.writers)
        model.mutated |= mutated | exposed.intersection(state)
        model.exposed |= exposed
        for each in () if body_name else graph.nodes:
            if any(value in model.boundaries for value in each.outputs):
                each.effects = Effect.FROZEN
        self._find_constants(state, tied)
        for each in graph.nodes:
            model.placements.note(each.attrs, each.operands(), each.outputs)
        return graph

    # Values that no node produces

    def _value(self, node: fx.Node | None, example: Any) -> Value:
        value, key = Value(name=node.name if node else "", native=node), self.source.record_key
        if self.source.exact and (example is not None or (node and key in node.meta)):
            self.model.symbols.describe(value, example)
        seen = self.source.examples.get(node) if node and not self.source.exact else example
        self.model.devices.note_example(value, seen)
        return value

    def _capture(self, node: fx.Node) -> Value:
        value = self._value(node, record_of(node))
        self.model.note_layout(value, record_of(node))
        self.graph.captures.append(value)
        return value

    def _placeholder(self, node: fx.Node) -> Value:
        model, example = self.model, record_of(node)
        value = self._value(node, example)
        model.placeholders.append(value)
        if node.name in self.source.lifted:
            model.stored[value] = example = self.source.lifted[node.name]
            model.devices.note(value, example)
        else:
            if not self.source.exact:
                example = traced.describe_input(value, node, self.source.examples, model.symbols)
            if value.is_tensor or value.contents is not None:
                self.graph.inputs.append(value)
            else:
                model.fixed[value] = example
        if self.source.exact:
            self.model.note_layout(value, example)
        return value

    def _attribute(self, path: str, node: fx.Node | None = None) -> Value:
        held = attribute(self.module, path)
        if id(held) not in self.state:
            value = self.state[id(held)] = Value(name=path, native=node)
            value.is_tensor = isinstance(held, torch.Tensor)
            if value.is_tensor and not torch.nn.parameter.is_lazy(held):
                value.dtype, value.shape = dtype_name(held.dtype), tuple(held.shape)
                self.model.note_layout(value, held)
                self.model.devices.note(value, held)
            self.model.stored[value], self.model.paths[value] = held, path
        return self.state[id(held)]

    def _find_constants(self, state: list[Value], groups: list[list[Value]]) -> None:
        model = self.model
        changing = model.mutated | {v for v in state if v.name in self.source.updated}
        changing.update(v for tied in groups if changing & {*tied} for v in tied)
        for value in state:
            tensor = model.stored[value]
            stays = self.source.trained or value in changing or value in model.boundaries
            if self.source.in_place:
                stays = stays or not value.name.startswith(_TRACED_LITERAL)
            if not stays and has_data(tensor):
                value.const = stored_constant(tensor)

    # Calls

    def _as_values(self, arguments: Any) -> Any:
        return fx.map_arg(arguments, self.values.__getitem__)  # type: ignore[arg-type]

    def _call(self, source: fx.Node) -> None:
        target = original_target(source)
        kind = schema_of(target).kind if isinstance(target, OpOverload) else kind_of(target)
        self.model.targets.setdefault(kind, target)
        bodies = [] if self.source.in_place else self._bodies(source, kind)
        call, inputs = self._arguments(source, target, bool(bodies))
        outputs, unpacked = self._outputs(source, call)
        if unpacked:
            call = Call(call.target, call.args, call.kwargs, True)
        loaded = Loaded(source, tuple(inputs), self.values)
        effects = _body_effects(bodies) if bodies else effects_of(call)
        if source.meta.get("unbacked_bindings"):
            effects |= Effect.OPAQUE  # it defines sizes that other nodes' types mention
        if self.source.in_place and effects and source.is_impure():
            effects |= Effect.NO_REMOVE  # such as the wait for a collective
        if call.name == METADATA_ASSERT and self._always_holds(call, inputs[0]):
            # Reading nothing, it blocks no match, and goes with the dead code.
            call, inputs, effects = make_call(target, call.filled([None])[0])[0], [], Effect.OPAQUE
        node = Node(
            kind, inputs, outputs, call,
            name=source.name, native=loaded, effects=effects, bodies=bodies,
        )  # fmt: skip
        self._split_off_cast(node)
        self.graph.append(node)
        if self._may_write_anything(node, source):
            self.writers.add(node)
        read = partial(self.read, self.graph, node)
        if not self.source.exact:
            traced.describe_call(node, self.source.examples, self.model.symbols, read)
            self.model.devices.follow(node)
        elif not self.source.in_place:  # a compiler guards its graph against sizes below 2
            correct_sizes(node, self.corrected, self.model.symbols, read)

    def _arguments(
        self, source: fx.Node, target: Any, has_bodies: bool
    ) -> tuple[Call, list[Value]]:
        if has_bodies:
            operands = source.args[3] if target is COND else source.args[2:]
            call, inputs = make_call(target, self._as_values(source.args[:1]))
            return call, [*inputs, *self._as_values(operands)]
        args, kwargs = self._as_values((source.args, source.kwargs))
        if isinstance(target, OpOverload):
            values = schema_of(target).arranged(args, kwargs)
            if values is None:
                raise InputError(f"the arguments of {source.name} don't fit {target}")
            return prim_as_aten(target, values) or make_call(target, values)
        own: dict[int, str] = {}
        if isinstance(target, torch.nn.Module):
            own = {id(t): n for n, t in (*target.named_parameters(), *target.named_buffers())}

        def state(tensor: torch.Tensor) -> Value:
            return self._attribute(f"{source.target}.{own[id(tensor)]}")

        call, inputs = make_call(target, args, kwargs)
        if found := as_aten(target, args, kwargs, self.source.trained, state):
            spelled, read = make_call(found[0].overload, found[1])
            if set(inputs) <= set(read):  # or the call would be written without an operand
                return spelled, read
        if own:
            weights = target.parameters() if getattr(target, "max_norm", None) else ()
            inputs += map(state, (*target.buffers(), *weights))
        return call, inputs

    def _split_off_cast(self, node: Node) -> None:
        """A softmax that converts its operand first is read as a cast and a softmax."""
        dtype = node.attrs.argument("dtype")
        if node.attrs.name in ("softmax", "log_softmax") and isinstance(dtype, torch.dtype):
            x = node.operands()[0]
            if x.dtype not in (None, dtype_name(dtype)):
                call, inputs = aten_call("to.dtype", x, dtype)
                cast = Node(str(call.target), inputs, [Value(dtype_name(dtype), x.shape)], call)
                self.model.targets.setdefault(cast.kind, call.target)
                cast.origin, node.inputs[0] = node, cast.outputs[0]
                self.graph.append(cast)

    def _outputs(self, source: fx.Node, call: Call) -> tuple[list[Value], bool]:
        """A sequence that is only ever indexed becomes one output for each item."""
        example = record_of(source) if self.source.exact else self.source.examples.get(source)
        several = isinstance(example, tuple | list) and not isinstance(example, torch.Size)
        several = several or bool(call.schema and call.schema.returns_several)
        # An edit in place keeps a user's target, so there it has to be `getitem` already.
        schema = None if self.source.in_place else call.schema
        places: Any = {user: _place_picked(user, schema) for user in source.users if several}
        if several and None not in places.values():
            picks = {places[user]: user for user in reversed(source.users)}
            items = list(example or ())
            fixed = len(call.schema.returns) if call.schema else 0
            items += [None] * (max(fixed, max(picks, default=0) + 1) - len(items))
            outputs = [self._value(picks.get(index), item) for index, item in enumerate(items)]
            self.values.update({user: outputs[place] for user, place in places.items()})
            return outputs, True
        value = self.values[source] = self._value(source, example)
        if several or (call.schema and not call.schema.returns):
            value.is_tensor = False
        return [value], False

    def _bodies(self, source: fx.Node, kind: str) -> list[Graph]:
        holders: Any
        if source.target is COND:
            holders, operands = source.args[1:3], source.args[3]
        elif kind == WITH_GRAD_MODE:
            holders, operands = source.args[1:2], source.args[2:]
        else:
            return []
        if not all(isinstance(each, fx.Node) for each in (*holders, *operands)):  # type: ignore
            return []
        return [
            _Loader(self.model, Graph(), attribute(self.module, each.target), self.read).load(
                each.target
            )
            for each in holders
        ]

    def _may_write_anything(self, node: Node, source: fx.Node) -> bool:
        if node.attrs.schema is not None:
            return False
        if node.bodies:
            return any(v in self.model.mutated for body in node.bodies for v in body.captures)
        if isinstance(node.attrs.target, HigherOrderOperator):
            held = (self.model.stored.get(value) for value in node.operands())
            return any(_mutates(each) for each in held if isinstance(each, fx.GraphModule))
        if source in self.source.seen_writing:
            return True
        # Unknown code whose result is unread can only be there for what it does to its arguments.
        is_guard = source.target == "_guards_fn"
        return not source.users and not is_guard and is_foreign(node.attrs.target)

    def _always_holds(self, call: Call, subject: Value) -> bool:
        """An input's dtype is the caller's choice, so that check stays."""
        example = recorded(subject) if subject.native else self.model.stored[subject]
        if not self.source.exact or example is None or subject in self.graph.inputs:
            return False
        stated = {name: call.argument(name) for name in ("dtype", "device", "layout")}
        agrees = all(given in (None, getattr(example, name)) for name, given in stated.items())
        return agrees and call.argument("size") is None and call.argument("stride") is None

    def _keep_asserts_fallible(self) -> None:
        """Sizes are equal *because* of these checks, so their operands must not be merged."""
        stack = [v for n in self.graph.nodes if n.attrs.name == "_assert_scalar" for v in n.inputs]
        seen = set()
        while stack:
            value = stack.pop()
            if value is not None and not value.is_tensor and value.producer and value not in seen:
                seen.add(value)
                value.contents = None
                stack.extend(value.producer.inputs)


def _place_picked(node: fx.Node, schema: Schema | None) -> int | None:
    """Which of a call's results the node takes: by number, or by name as in `x.max(1).values`."""
    if node.target is operator.getitem and type(node.args[1]) is int and node.args[1] >= 0:
        return node.args[1]
    if node.target is getattr and schema and schema.returns_several:
        fields: list[object] = [result.name for result in schema.overload._schema.returns]
        return fields.index(node.args[1]) if node.args[1] in fields else None
    return None


def _body_effects(bodies: list[Graph]) -> Effect:
    effects = Effect.OPAQUE
    for node in (node for body in bodies for node in body.nodes):
        effects |= node.effects & Effect.NO_REMOVE
    return effects


def _mutates(module: fx.GraphModule) -> bool:
    targets = (node.target for node in nested_nodes(module))
    return any(isinstance(each, OpOverload) and schema_of(each).written for each in targets)


def _tied(state: list[Value], stored: dict[Value, Any]) -> list[list[Value]]:
    """The groups of stored tensors that share memory."""
    groups = defaultdict(list)
    for value in state:
        if has_data(stored[value]) and stored[value].numel():
            groups[stored[value].untyped_storage().data_ptr()].append(value)
    return [group for group in groups.values() if len(group) > 1]
