"""Turns a rewritten graph into the calls to write.

Rules keep each value's elements, but not its strides or whose memory it is in. Where a reader
could tell, the plan makes up for that with a reshape or a copy.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OperatorBase

from rewritelang.backends.fx.behaviour import VIEWS, Sharing, is_foreign, is_pure_python, sharing
from rewritelang.backends.fx.calls import Call, aten_call
from rewritelang.backends.fx.layouts import CONTIGUOUS
from rewritelang.backends.fx.loading import Model
from rewritelang.backends.fx.source import first_inputs, recorded
from rewritelang.backends.fx.tensors import axis_order, inverse_order
from rewritelang.graph import Graph, Node, Value

_READ_STRIDES = (*VIEWS, "view_as_complex", "sym_stride", "is_contiguous", "native_group_norm")
_COPIES = ("clone", "contiguous")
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
        call = _as_reshape(node.attrs, inputs) if _is_plain_view(node) else node.attrs
        verbatim = call is node.attrs and node.native is not None and not node.native.in_place
        bodies = [plan(model, body) for body in node.bodies]
        steps.append(Step(node, call, inputs, node.outputs, verbatim, bodies))
    return Plan(Graph(), steps, list(outputs))


def objection(model: Model, graph: Graph, old: Value, new: Value) -> str | None:
    if old in model.mutated or new in model.mutated:
        return "the value is in memory that the model mutates"
    if old.is_tensor != new.is_tensor:
        return "a Python number and a tensor can't stand for each other"
    node, leaves = old.producer, graph.result in old.readers
    if node is None:
        return "the constant is an output" if leaves else None
    if leaves and new.const is not None and not any(v.is_tensor for v in node.operands()):
        return "the output would have to be a copy of the constant"
    if node.attrs.name not in _COPIES or (new.producer and new.producer.attrs.name in _COPIES):
        return None
    # The plan would only put this copy back.
    before, after = model.placements[old], model.placements[new]
    if before.sure_base is old:
        others = (model.placements[each].base for each in graph.outputs if each is not old)
        shown = leaves or any(_is_shown_to_python(reader) for reader in old.readers)
        if shown and (after.base.producer is None or (leaves and after.base in others)):
            return "without the copy, the result would share memory with another tensor"
    if before.layout != after.layout:
        for reader in old.readers:
            if reader is graph.result or _minds_layout(model, reader):
                return "without the copy, the result would have other strides"
    return None


class _Planner:
    def __init__(self, model: Model, graph: Graph) -> None:
        self.model = model
        self.graph = graph
        self.before = model.placements
        self.now = model.placements.afresh()
        self.core = model.source.dialect == "core"
        self.steps: list[Step] = []
        self.rehoused: set[Value] = set()  # views of something else than at first

    def run(self) -> Plan:
        for node in self.graph.ordered():
            self._plan(node)
        return Plan(self.graph, self.steps, self._outputs())

    def _plan(self, node: Node) -> None:
        call, inputs, firsts = node.attrs, node.operands(), first_inputs(node)
        verbatim = node.native is not None
        if _is_plain_view(node) and node.outputs[0] not in self.model.mutated:
            layout = self.now[inputs[0]].layout
            # A caller may pass an input with other strides than the example's.
            exposed = (
                not self.core and inputs[0] is not firsts[0] and inputs[0] in self.graph.inputs
            )
            unchanged = verbatim and layout == self.before[firsts[0]].layout
            if exposed or not (unchanged or layout == CONTIGUOUS):
                if self.core:
                    inputs[0] = self._dense(node, inputs[0], CONTIGUOUS)
                else:
                    call, verbatim = _as_reshape(call, inputs), False
        elif node.native is None and call.name in _READ_STRIDES:
            if self.now[inputs[0]].layout != CONTIGUOUS:
                inputs[0] = self._dense(node, inputs[0], CONTIGUOUS)
        elif verbatim and _minds_layout(self.model, node):
            inputs = [self._restrided(node, *pair, True) for pair in zip(inputs, firsts)]
            if _is_shown_to_python(node):
                inputs = [self._unshared(node, *pair, {}) for pair in zip(inputs, firsts)]
        if verbatim and node.native.in_place:
            verbatim = self._may_overwrite(node, inputs, firsts[0])
        if inputs and sharing(call, inputs, node.outputs[0]) is not Sharing.FRESH:
            if node.native is None or self._is_rehoused(inputs[0], firsts[0]):
                self.rehoused.update(node.outputs)
        bodies = [plan(self.model, body) for body in node.bodies]
        self._add(Step(node, call, inputs, node.outputs, verbatim, bodies))

    def _add(self, step: Step) -> None:
        self.steps.append(step)
        self.now.note(step.call, step.inputs, step.outputs)

    def _outputs(self) -> list[Value]:
        outputs, frame = self.graph.outputs, self.graph.native
        if frame is None:
            return outputs
        exactly = self.model.source.keeps_strides or bool(frame.attribute)
        pairs = list(zip(outputs, frame.outputs))
        owners = {
            self.now[value].base: self.before[first].sure_base
            for value, first in pairs
            if not self._is_rehoused(value, first)
        }
        results: dict[Value, Value] = {}
        for value, first in pairs:
            if first not in results:
                node = first.producer or self.graph.result
                value = self._restrided(node, value, first, exactly)
                results[first] = self._unshared(node, value, first, owners)
        return [results[first] for first in frame.outputs]

    def _is_rehoused(self, value: Value, first: Value) -> bool:
        return value is not first or value in self.rehoused

    def _unshared(self, node: Node, value: Value, first: Value, owners: dict) -> Value:
        """A copy, if the value shares memory with something that `first` didn't."""
        if not value.is_tensor or not self._is_rehoused(value, first):
            return value
        base, first_base = self.now[value].base, self.before[first].sure_base
        if base.producer is None:
            was_shared = first_base is base or bool(first_base.const and base.const)
            was_shared = was_shared and first_base.producer is None
        else:
            was_shared = owners.setdefault(base, first_base) is first_base
        return value if was_shared else self._insert(node, value.shape, "clone", value)

    def _restrided(self, node: Node, value: Value, first: Value, exactly: bool) -> Value:
        """The value laid out as `first` was; unless `exactly`, only if that was contiguous."""
        layout, wanted = self.now[value].layout, self.before[first].layout
        if not value.is_tensor or layout == wanted:
            return value
        if not isinstance(wanted, tuple):
            example = recorded(first) if self.model.source.exact else None
            wanted = axis_order(example) if isinstance(example, torch.Tensor) else None
        if wanted is None and node.attrs and node.attrs.name in _READ_STRIDES:
            wanted = CONTIGUOUS
        if wanted is None or wanted == layout or (wanted and not exactly):
            return value
        return self._dense(node, value, wanted)

    def _dense(self, node: Node, value: Value, order: Any) -> Value:
        shape = value.shape
        if order:
            permuted = None if shape is None else tuple(shape[axis] for axis in order)
            value = self._insert(node, permuted, "permute", value, order)
        name = "contiguous" if self.model.source.dialect == "default" else "clone"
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
        if value in inputs[1:] or not (untouched or isinstance(self.now[value].layout, tuple)):
            return False
        while len(value.readers) == 1 and (producer := value.producer) is not None:
            shares = sharing(producer.attrs, producer.operands(), value)
            if shares is Sharing.FRESH:
                return untouched or (producer.op is not None and producer.op.name in _OVERWRITABLE)
            if shares is Sharing.UNKNOWN or len(producer.outputs) > 1:
                break
            value = producer.operands()[0]
        return False


def _is_plain_view(node: Node) -> bool:
    return node.attrs.name in VIEWS and node.op is not None


def _as_reshape(call: Call, inputs: Sequence[Value]) -> Call:
    name = "reshape_as" if call.name == "view_as" else "reshape"
    return aten_call(name, *call.filled(inputs)[0])[0]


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
