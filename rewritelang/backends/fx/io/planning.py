"""Turns a rewritten graph into the calls to write.

Rules keep each value's elements, but not its strides or whose memory it is in. Where a user
could tell, the plan makes up for that with a reshape or a copy.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch._ops import OperatorBase

from rewritelang.backends.fx.io.loading import METADATA_ASSERT, Model
from rewritelang.backends.fx.io.source import first_inputs, recorded
from rewritelang.backends.fx.memory.effects import (
    VIEWS,
    Sharing,
    is_foreign,
    is_pure_python,
    sharing,
)
from rewritelang.backends.fx.memory.layouts import CONTIGUOUS, Placements, can_view
from rewritelang.backends.fx.ops.calls import Call, aten_call
from rewritelang.backends.fx.types.tensors import axis_order, inverse_order
from rewritelang.ir import Graph, Node, Value

_READ_STRIDES = (*VIEWS, "view_as_complex", "sym_stride", "is_contiguous", "native_group_norm")
_COPIES = ("clone", "contiguous")
_LOOK_AHEAD = 32
# Autograd doesn't keep these results, so they may be overwritten.
_OVERWRITABLE = (
    "conv", "conv_transpose", "linear", "addmm", "matmul", "add", "sub", "mul", "batch_norm",
)  # fmt: skip


class Step(NamedTuple):
    """One call. It is written as the model spelt it if `verbatim`; `node` lends its metadata."""

    node: Node
    call: Call
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    verbatim: bool = False
    bodies: Sequence[Plan] = ()


class Plan(NamedTuple):
    graph: Graph
    steps: list[Step]
    outputs: list[Value]
    placements: Placements

    def call_count(self) -> int:
        read = {value for step in self.steps for value in step.inputs} | set(self.outputs)
        items = [value for step in self.steps if step.call.unpacked for value in step.outputs]
        inner = sum(body.call_count() for step in self.steps for body in step.bodies)
        return len(self.steps) + len(read.intersection(items)) + inner


def plan(model: Model, graph: Graph) -> Plan:
    return _Planner(model, graph).run()


def loose_plan(model: Model, nodes: Iterable[Node], outputs: Sequence[Value]) -> Plan:
    """For nodes that are run apart from their graph, on operands of any layout."""
    steps = []
    for node in nodes:
        inputs = node.operands()
        call = _on_any_layout(node)
        verbatim = call is node.attrs and node.native is not None and not node.native.in_place
        bodies = [plan(model, body) for body in node.bodies]
        steps.append(Step(node, call, inputs, node.outputs, verbatim, bodies))
    return Plan(Graph(), steps, list(outputs), model.placements)


def objection(model: Model, graph: Graph, old: Value, new: Value) -> str | None:
    if old in model.mutated or new in model.mutated:
        return "the value is in memory that the model mutates"
    if old.is_tensor != new.is_tensor:
        return "a Python number and a tensor can't stand for each other"
    if reason := model.devices.objection(old, new):
        return reason
    node, leaves = old.producer, graph.result in old.users
    if node is None:
        return "the constant is an output" if leaves else None
    if leaves and new.const is not None and not any(v.is_tensor for v in node.operands()):
        return "the output would have to be a copy of the constant"
    if new.const and not model.source.exact and node.op and node.op.name == "full":
        return "a traced module makes this tensor on whichever device its inputs are on"
    if leaves and new in graph.captures and model.placements[old].sure_base is new:
        return "the operand itself would take its gradient out of the region"
    if node.attrs.name not in _COPIES or (new.producer and new.producer.attrs.name in _COPIES):
        return None
    # The plan would only put this copy back.
    before, after = model.placements[old], model.placements[new]
    if before.sure_base is old:
        others = (model.placements[each].base for each in graph.outputs if each is not old)
        shown = leaves or any(_is_shown_to_python(user) for user in old.users)
        if shown and (after.base.producer is None or (leaves and after.base in others)):
            return "without the copy, the result would share memory with another tensor"
    if _would_lose_layout(model, graph, old, new):
        return "without the copy, the result would have other strides"
    return None


def _would_lose_layout(model: Model, graph: Graph, old: Value, new: Value) -> bool:
    """Whether a nearby user that minds strides would get others, were `new` to replace `old`."""
    before, after = model.placements, model.placements.supposing(old, new)
    changed = [old] if before[old].layout != after[old].layout else []
    for value in islice(changed, _LOOK_AHEAD):
        for user in value.users:
            if user is graph.result or _minds_layout(model, user):
                return True
            inputs, wanted = user.operands(), [before[each].layout for each in user.outputs]
            after.note(_on_any_layout(user), inputs, user.outputs)
            changed += [v for v, was in zip(user.outputs, wanted) if after[v].layout != was]
    return False


class _Planner:
    def __init__(self, model: Model, graph: Graph) -> None:
        self.model = model
        self.graph = graph
        self.before = model.placements
        self.now = model.placements.afresh()
        self.core = model.source.dialect == "core"
        self.inputs = set(graph.inputs)
        self.steps: list[Step] = []
        self.rehoused: set[Value] = set()  # views of something else than at first

    def run(self) -> Plan:
        for node in self.graph.ordered():
            self._plan(node)
        return Plan(self.graph, self.steps, self._outputs(), self.now)

    def _plan(self, node: Node) -> None:
        call, inputs, firsts = node.attrs, node.operands(), first_inputs(node)
        verbatim = node.native is not None
        if _is_done_by_user(node):
            return
        if call.name == METADATA_ASSERT and not inputs:  # it always holds, and isn't removed yet
            inputs = firsts = [value.current() for value in node.native.inputs]
            if inputs[0].producer and not inputs[0].producer.live:
                return
        if inputs and inputs[0].producer and _is_done_by_user(inputs[0].producer):
            inputs[:1] = inputs[0].producer.operands()
        if _is_plain_view(node) and node.outputs[0] not in self.model.mutated:
            if self._view_may_fail(node, inputs[0], firsts[0]):
                if self.core:
                    inputs[0] = self._dense(node, inputs[0], CONTIGUOUS)
                else:
                    call, verbatim = _on_any_layout(node), False
        elif verbatim and _minds_layout(self.model, node):
            inputs = [self._restored(node, *pair) for pair in zip(inputs, firsts)]
        elif node.native is None and call.name in _READ_STRIDES:
            is_ready = self.now[inputs[0]].layout == CONTIGUOUS
            inputs[0] = inputs[0] if is_ready else self._dense(node, inputs[0], CONTIGUOUS)
        if verbatim and node.native.in_place:
            verbatim = self._may_overwrite(node, inputs, firsts[0])
        is_view = sharing(call, inputs, node.outputs[0]) is not Sharing.FRESH
        if is_view and (node.native is None or self._is_rehoused(inputs[0], firsts[0])):
            self.rehoused.update(node.outputs)
        bodies = [plan(self.model, body) for body in node.bodies]
        self._add(Step(node, call, inputs, node.outputs, verbatim, bodies))
        if call.name == "clone" and verbatim and self.graph.result in node.outputs[0].users:
            self._copy_in_order(node, inputs[0])

    def _copy_in_order(self, node: Node, x: Value) -> None:
        """The copy just planned can restore an output's strides itself, which spares a second."""
        if self._lost_order(node, node.outputs[0], node.outputs[0]) == CONTIGUOUS:
            self.steps.pop()
            call, inputs = aten_call("clone", x, memory_format=torch.contiguous_format)
            self._add(Step(node, call, inputs, node.outputs))

    def _view_may_fail(self, node: Node, value: Value, first: Value) -> bool:
        if not self.core and value is not first and value in self.inputs:
            return True  # a caller may pass other strides than the example's
        layout = self.now[value].layout
        if node.native is not None and layout == self.before[first].layout:
            return False
        return not can_view(layout, value.shape, node.outputs[0].shape)

    def _restored(self, node: Node, value: Value, first: Value) -> Value:
        """An operand for a user that can tell it from `first` by more than its elements."""
        shared = _is_shown_to_python(node) and (
            self._is_newly_shared(value, first, {})
            or (self._is_rehoused(value, first) and not _is_only_for(node, value))
        )
        return self._like(node, value, self._lost_order(node, value, first), shared)

    def _add(self, step: Step) -> None:
        self.steps.append(step)
        self.now.note(step.call, step.inputs, step.outputs)

    def _outputs(self) -> list[Value]:
        outputs, frame = self.graph.outputs, self.graph.native
        if frame is None:
            return outputs
        exactly = self.model.source.keeps_strides or bool(frame.attribute)
        values = dict(zip(frame.outputs, outputs))
        nodes = {first: first.producer or self.graph.result for first in values}
        lost = {f: self._lost_order(nodes[f], value, f) for f, value in values.items()}
        orders = {
            f: order for f, order in lost.items() if order is not None and (exactly or not order)
        }
        # What is copied for its strides anyway leaves its memory to the other outputs.
        copied = () if self.model.source.dialect == "default" else orders
        owners = {
            self.now[value].base: self.before[first].sure_base
            for first, value in values.items()
            if first not in copied and not self._is_rehoused(value, first)
        }
        results: dict[Value, Value] = {}
        for first, value in values.items():
            shared = first in copied or self._is_newly_shared(value, first, owners)
            results[first] = self._like(nodes[first], value, orders.get(first), shared)
        return [results[first] for first in frame.outputs]

    def _is_rehoused(self, value: Value, first: Value) -> bool:
        return value is not first or value in self.rehoused

    def _is_newly_shared(self, value: Value, first: Value, owners: dict[Value, Value]) -> bool:
        """`owners` has, for each temporary's memory that is taken, whose it was at first."""
        if not value.is_tensor or not self._is_rehoused(value, first):
            return False
        base, first_base = self.now[value].base, self.before[first].sure_base
        if base.producer is not None:
            return owners.setdefault(base, first_base) is not first_base
        return first_base is not base and not (first_base.const and base.const)

    def _lost_order(self, node: Node, value: Value, first: Value) -> tuple[int, ...] | None:
        """The order of `first`'s axes in memory, if that is known and the value may lack it.

        Mutated memory is never copied: the call that allocates it has its operands restored.
        """
        layout, wanted = self.now[value].layout, self.before[first].layout
        if not value.is_tensor or layout == wanted or value in self.model.mutated:
            return None
        if isinstance(wanted, tuple):
            return wanted
        example = recorded(first) if self.model.source.exact else None
        if isinstance(example, torch.Tensor):
            order = axis_order(example)
        else:
            order = CONTIGUOUS if node.attrs and node.attrs.name in _READ_STRIDES else None
        return None if order == layout else order

    def _like(self, node: Node, value: Value, order: Any, copied: bool) -> Value:
        if order is not None:
            return self._dense(node, value, order, copied)
        return self._insert(node, value.shape, "clone", value) if copied else value

    def _dense(self, node: Node, value: Value, order: Any, copied: bool = False) -> Value:
        shape = value.shape
        if order:
            permuted = None if shape is None else tuple(shape[axis] for axis in order)
            value = self._insert(node, permuted, "permute", value, order)
        name = "clone" if copied or self.model.source.dialect != "default" else "contiguous"
        value = self._insert(node, value.shape, name, value, memory_format=torch.contiguous_format)
        return self._insert(node, shape, "permute", value, inverse_order(order)) if order else value

    def _insert(
        self, node: Node, shape: Any, name: str, x: Value, *rest: Any, **named: Any
    ) -> Value:
        result = Value(x.dtype, shape)
        call, inputs = aten_call(name, x, *rest, **named)
        Node(str(call.target), inputs, [result], call)  # so that it counts as produced
        self._add(Step(node, call, inputs, [result]))
        return result

    def _may_overwrite(self, node: Node, inputs: list[Value], first: Value) -> bool:
        """Whether the first input is a temporary that only this node can reach."""
        value = inputs[0]
        untouched = not self._is_rehoused(value, first)
        may_overlap = self.now[value].base is not value and not isinstance(
            self.now[value].layout, tuple
        )
        if value in inputs[1:] or (may_overlap and not untouched):
            return False
        while len(value.users) == 1 and (producer := value.producer) is not None:
            shares = sharing(producer.attrs, producer.operands(), value)
            if shares is Sharing.FRESH:
                return untouched or (producer.op is not None and producer.op.name in _OVERWRITABLE)
            if shares is Sharing.UNKNOWN or len(producer.outputs) > 1:
                break
            value = producer.operands()[0]
        return False


def _is_only_for(node: Node, value: Value) -> bool:
    """Whether no other node can see what this one writes to the value."""
    while list(value.users) == [node] and (producer := value.producer) is not None:
        shares = sharing(producer.attrs, producer.operands(), value)
        if shares is Sharing.FRESH or shares is Sharing.UNKNOWN or len(producer.outputs) > 1:
            return shares is Sharing.FRESH
        node, value = producer, producer.operands()[0]
    return False


def _is_done_by_user(node: Node) -> bool:
    """A cast that the loader took out of a softmax goes back in, if it is still only for that."""
    user = node.origin
    return (
        user is not node
        and not node.rule
        and node.attrs.name == "to"
        and list(node.outputs[0].users) == [user]
    )


def _is_plain_view(node: Node) -> bool:
    return node.attrs.name in VIEWS and node.op is not None


def _on_any_layout(node: Node) -> Call:
    """The node's call, but a reshape for a view."""
    if not _is_plain_view(node):
        return node.attrs
    name = "reshape_as" if node.attrs.name == "view_as" else "reshape"
    return aten_call(name, *node.attrs.filled(node.inputs)[0])[0]


def _is_shown_to_python(node: Node) -> bool:
    return bool(node.attrs) and is_foreign(node.attrs.target)


def _minds_layout(model: Model, node: Node) -> bool:
    """Whether the node needs its operands' strides as they were. A view can become a reshape."""
    call: Call = node.attrs
    if node.outputs[0] in model.mutated:
        return not (call.schema and call.schema.written)
    if _is_plain_view(node):
        return model.source.dialect == "core"
    if call.name:
        return call.name in _READ_STRIDES
    if isinstance(call.target, str):
        return not is_pure_python(call.target)
    return isinstance(call.target, OperatorBase) or is_foreign(call.target)
