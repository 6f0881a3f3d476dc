"""Writes a plan as an FX graph."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import fx

from rewritelang.backends.fx.io.loading import COND, Model
from rewritelang.backends.fx.io.planning import Plan, Step
from rewritelang.backends.fx.io.source import (
    EXAMPLE_VALUE,
    attribute,
    first_inputs,
    original_target,
    record_of,
    recorded,
)
from rewritelang.backends.fx.memory.effects import Sharing, sharing
from rewritelang.backends.fx.memory.layouts import Placements
from rewritelang.backends.fx.types.tensors import strides, to_tensor
from rewritelang.ir import Unknown, Value

RULE_KEY = "rewritelang.rule"
# Where a node comes from, and what the partitioner of a training graph is to do with it.
INHERITED = (
    "stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom", "debug_handle",
    "seq_nr", "partitioner_tag", "recompute", "ac_graph_id",
)  # fmt: skip


def outside_values(model: Model, plan: Plan) -> dict[Value, torch.device]:
    """The constants and lifted state that a plan and its bodies read, and where they belong."""
    found: dict[Value, torch.device] = {}

    def note(values: Iterable[Value], firsts: Iterable[Value], neighbour: Value | None) -> None:
        for value, first in zip(values, firsts):
            if value.producer is None and value not in found:
                found[value] = model.devices.of(neighbour if first is value else first)

    for step in plan.steps:
        firsts = first_inputs(step.node) if step.verbatim else step.inputs
        note(step.inputs, firsts, next(iter(step.node.origin.outputs), None))
        for body in step.bodies:
            found = outside_values(model, body) | found
    note(plan.outputs, plan.graph.native.outputs if plan.graph.native else plan.outputs, None)
    given = {*plan.graph.inputs, *plan.graph.captures}
    given.update(value for value in model.paths if not (model.source.in_place and value.const))
    return {
        value: device
        for value, device in found.items()
        if value not in given and value not in model.fixed
    }


def tensor_of(model: Model, value: Value, device: torch.device) -> Any:
    """The stored object behind a value, or a new tensor for a computed constant."""
    if value in model.stored:
        return model.stored[value]
    assert value.const is not None
    if value.const.native is not None:
        return value.const.native
    return to_tensor(value.const.array(), device)


def _is_loaded(step: Step) -> bool:
    """A step that the plan inserted borrows a loaded node, but has an output of its own."""
    return step.node.native is not None and step.outputs is step.node.outputs


class Writer:
    """Its user binds the values that come from outside, then calls `write`.

    `originals` has the loaded node behind each that differs from it in its operands at most.
    `attributes` collects what the graph's module must hold. `typed` gives new nodes a fake value.
    """

    def __init__(self, model: Model, module: torch.nn.Module | None, typed: bool) -> None:
        self.model = model
        self.typed = typed
        self.graph = fx.Graph()
        self.nodes: dict[Value, fx.Node] = {}
        self.originals: dict[fx.Node, fx.Node | None] = {}
        self.attributes: dict[str, Any] = {}
        self._module = module
        self._key = model.source.record_key
        self._taken = {node.name for node in module.graph.nodes} if module else set()  # type: ignore[union-attr]
        self._serials: dict[str, int] = {}
        self._results: dict[Hashable, Any] = {}

    def placeholder(self, value: Value, name: str = "", device: Any = None) -> fx.Node:
        """A loaded placeholder as it was, or a new one."""
        old = value.native
        if not name and old is not None:
            node = self.graph.create_node(
                "placeholder", old.target, old.args, {}, old.name, old.type
            )
            node.name, node.meta = old.name, dict(old.meta)  # even a name such as `input`
            self.originals[node] = old
            if hasattr(old, "_dynamo_source"):  # AOTAutograd asks for it
                node._dynamo_source = old._dynamo_source
        else:
            node = self.graph.placeholder(self.fresh_name(name or value.name))
            node.target = node.name
            if self.typed:
                node.meta[self._key] = self._fake(value, device or self.model.device)
        self.nodes[value] = node
        return node

    def hold(self, value: Value, device: torch.device) -> None:
        """Bind a constant or lifted state to a new attribute, or to a call that makes it."""
        tensor = tensor_of(self.model, value, device)
        is_compiled = self._key == EXAMPLE_VALUE or self.model.source.in_place
        make = self._made if is_compiled and value.const else self._attribute
        node = self.nodes[value] = make(value, tensor)
        if self.typed:
            node.meta[self._key] = self._fake(value, device)

    def _attribute(self, _: Value, tensor: Any) -> fx.Node:
        return self.graph.create_node("get_attr", self._attach("folded", tensor))

    def _made(self, value: Value, tensor: Any) -> fx.Node:
        """A compiler runs its graph on fake tensors, and a real one among them would stop it."""
        assert value.const is not None
        call = partial(self.graph.create_node, "call_function", name=self.fresh_name("constant"))
        placed = {"dtype": tensor.dtype, "device": tensor.device}
        if (fill := value.const.uniform() if tensor.numel() else 0) is not None:
            return call(torch.ops.aten.full.default, (list(tensor.shape), fill), placed)
        if self._key == EXAMPLE_VALUE:
            return call(torch.tensor, (tensor.tolist(),), placed)
        return call(torch.ops.aten.lift_fresh_copy.default, (self._attribute(value, tensor),))

    def fresh_name(self, stem: str) -> str:
        """One that no loaded node or attribute has, so that theirs stay as they were."""
        name = stem
        while name in self._taken or hasattr(self._module, name):
            self._serials[stem] = self._serials.get(stem, 0) + 1
            name = f"{stem}_{self._serials[stem]}"
        self._taken.add(name)
        return name

    def write(self, plan: Plan) -> fx.Node:
        """Gives the output node."""
        read = {value for step in plan.steps for value in step.inputs} | set(plan.outputs)
        for step in plan.steps:
            node = self._step(step, plan.placements)
            if not step.call.unpacked:
                self.nodes[step.outputs[0]] = node
            for index, value in enumerate(step.outputs if step.call.unpacked else ()):
                if value in read or value in self.model.boundaries:
                    self.nodes[value] = self._item(node, index, value)
        results = [self._node_of(value) for value in plan.outputs]
        if plan.graph.native is None:
            return self.graph.output(tuple(results))
        old = plan.graph.native.module.graph.output_node()
        self._keep_names(plan.graph.native.outputs, results)
        remaining = iter(results)
        output = self.graph.output(fx.map_arg(old.args[0], lambda _: next(remaining)), old.type)
        output.meta, self.originals[output] = dict(old.meta), old
        return output

    def _keep_names(self, firsts: Sequence[Value], results: Sequence[fx.Node]) -> None:
        """A program's outputs go by the names of their nodes."""
        holders = {node.name: node for node in self.graph.nodes}
        fixed = {v.name for v in (*firsts, *self.nodes) if v in self.model.boundaries}
        for first, node in zip(firsts, results):
            is_free = node.op == "call_function" and not fixed & {node.name, first.name}
            if first.producer and first.name and is_free:
                other = holders.get(first.name, node)
                other.name, node.name = node.name, first.name
                holders.update({other.name: other, node.name: node})
            fixed.add(node.name)

    def _node_of(self, value: Value) -> fx.Node:
        if value not in self.nodes:
            path = self._attach(self.model.paths[value], self.model.stored[value])
            node = self.nodes[value] = self.graph.create_node("get_attr", path)
            node.meta = dict(value.native.meta) if value.native else {}
            self.originals[node] = value.native
        return self.nodes[value]

    def _attach(self, path: str, held: Any, replaces: bool = False) -> str:
        """The same path where the module has this there already, and otherwise a new one."""
        try:
            stays = replaces or attribute(self._module, path) is held
        except AttributeError:
            stays = False
        if not stays or self.attributes.get(path, held) is not held:
            path = self.fresh_name(path.replace(".", "_"))
        self.attributes[path] = held
        return path

    def _step(self, step: Step, placements: Placements) -> fx.Node:
        node = self._verbatim(step) if step.verbatim else self._from_call(step)
        origin = step.node.origin.native
        if _is_loaded(step):
            node.meta = dict(step.node.native.node.meta)
            if self.typed and self._may_have_other_strides(step):
                node.meta[self._key] = self._example(step, placements)
            return node
        if origin is not None:
            node.meta = {key: kept for key, kept in origin.node.meta.items() if key in INHERITED}
        if step.node.rule:
            own = step.node.meta or {}
            node.meta["custom"] = {**node.meta.get("custom", {}), **own, RULE_KEY: step.node.rule}
        if self.typed:
            node.meta[self._key] = self._example(step, placements)
        return node

    def _verbatim(self, step: Step) -> fx.Node:
        loaded = step.node.native
        old: fx.Node = loaded.node
        target = old.target
        if step.bodies:
            args, kwargs = self._with_bodies(step), old.kwargs
        else:
            now = dict(zip(loaded.inputs, step.inputs))
            both = (old.args, old.kwargs)
            args, kwargs = fx.map_arg(both, lambda each: self._node_of(now[loaded.values[each]]))
        if old.op == "call_module":
            target = self._attach(str(target), original_target(old))
        node = self.graph.create_node(old.op, target, name=old.name, type_expr=old.type)
        node._update_args_kwargs(args, kwargs)  # `create_node` would search them for SymInts
        self.originals[node] = old
        return node

    def _from_call(self, step: Step) -> fx.Node:
        call, kind, target = step.call, "call_function", step.call.target
        args, kwargs = call.filled([self._node_of(value) for value in step.inputs])
        if call.schema:
            args, kwargs = call.schema.spelled(args)
            stem = target._opname
        elif isinstance(target, str):
            kind, stem = "call_method", target
        elif isinstance(target, torch.nn.Module):
            stem = type(target).__name__.lower()
            modules = self._module.named_modules() if self._module else ()
            path = next((path for path, each in modules if each is target), stem)
            kind, target = "call_module", self._attach(path, target)
        else:
            stem = getattr(target, "__name__", "call")
        is_own = step.outputs is step.node.outputs and step.node.name
        name = step.node.name if is_own else self.fresh_name(stem.strip("_"))
        return self.graph.create_node(kind, target, args, kwargs, name)

    def _item(self, sequence: fx.Node, index: int, value: Value) -> fx.Node:
        old = value.native
        name = old.name if old else self.fresh_name("getitem")
        node = self.graph.create_node(
            "call_function", operator.getitem, (sequence, index), {}, name
        )
        node.meta, self.originals[node] = dict((old or sequence).meta), old
        if self._key in sequence.meta and (old is None or value.is_tensor):
            node.meta[self._key] = sequence.meta[self._key][index]
        return node

    def _fake(self, value: Value, device: torch.device, order: tuple[int, ...] = ()) -> Any:
        return self.model.symbols.fake(value, self.model.devices.as_recorded(device), order)

    def _may_have_other_strides(self, step: Step) -> bool:
        """Of a loaded call. One that defines sizes keeps its record, which others refer to."""
        if step.call.schema is None or "unbacked_bindings" in step.node.native.node.meta:
            return False
        now = (record_of(self._node_of(value)) for value in step.inputs)
        before = map(recorded, first_inputs(step.node))
        is_tensor = all(value.is_tensor for value in step.outputs)
        return is_tensor and list(map(strides, now)) != list(map(strides, before))

    def _example(self, step: Step, placements: Placements) -> Any:
        """Built from the type and the layout if they are known, as a fake run is much slower."""
        symbols = self.model.symbols
        operands = [record_of(self._node_of(value)) for value in step.inputs]
        layouts = [placements[value].layout for value in step.outputs]
        is_view = sharing(step.call, step.inputs, step.outputs[0]) is Sharing.STRIDED
        runs = step.call.schema is not None and all(each is not None for each in operands)
        device = self.model.devices.of(next(iter(step.node.origin.outputs), None))
        if runs and (is_view or not all(isinstance(each, tuple) for each in layouts)):
            with suppress(Unknown):
                return self._run(step, operands, device)
        try:
            orders = (each if isinstance(each, tuple) else () for each in layouts)
            examples = [self._fake(v, device, order) for v, order in zip(step.outputs, orders)]
        except Unknown:
            return symbols.run(step.call, operands) if step.call.schema else None
        return examples if step.call.unpacked else examples[0]

    def _run(self, step: Step, operands: Sequence[Any], device: torch.device) -> Any:
        """Once for all like calls, since a model's layers repeat."""
        described = (strides(o) if v.is_tensor else o for v, o in zip(step.inputs, operands))
        key = step.call, device, repr(list(described)), *(value.type for value in step.inputs)
        if key not in self._results:
            self._results[key] = self.model.symbols.run(step.call, operands)
        return self._results[key]

    def _with_bodies(self, step: Step) -> tuple[Any, ...]:
        """A body can hold no constants, so they become further operands."""
        count = len(step.bodies[0].graph.captures)
        captured = step.inputs[len(step.inputs) - count :]
        constants: dict[Value, torch.device] = {}
        for body in step.bodies:
            constants |= outside_values(self.model, body)
        # Torch refuses the same operand twice when it traces the program again.
        operands = list(dict.fromkeys([*captured, *constants]))
        holders = [self._body(body, captured, operands, constants) for body in step.bodies]
        first = step.call.filled([self._node_of(value) for value in step.inputs[:1]])[0]
        given = tuple(map(self._node_of, operands))
        return (*first, *holders, given) if step.call.target is COND else (*first, *holders, *given)

    def _body(
        self, plan: Plan, captured: Sequence[Value], operands: list[Value], devices: dict
    ) -> fx.Node:
        frame = plan.graph.native
        writer = Writer(self.model, frame.module, self.typed)
        stand_ins = dict(zip(reversed(captured), reversed(plan.graph.captures)))
        for value in operands:
            if value in stand_ins:
                writer.nodes[value] = writer.placeholder(stand_ins[value])
            else:
                writer.placeholder(value, "folded", devices[value])
        writer.nodes.update({s: writer.nodes[v] for s, v in zip(plan.graph.captures, captured)})
        writer.write(plan)
        module = fx.GraphModule(writer.attributes, writer.graph)
        path = self._attach(frame.attribute, module, replaces=True)
        return self.graph.create_node("get_attr", path)
