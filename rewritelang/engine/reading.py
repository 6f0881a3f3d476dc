"""Gives a node its neutral reading and its outputs their types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rewritelang.graph import Graph, Node, TensorType, Unknown, Value
from rewritelang.ops import IllTyped, Op
from rewritelang.ops.facts import TRACKED_DTYPES, derive_contents, is_tracked

if TYPE_CHECKING:
    from rewritelang.backends.base import Backend

Types = Sequence[TensorType]


def read(backend: Backend, graph: Graph, node: Node) -> None:
    node.stale = False
    outputs = node.outputs
    node.op, node.args, types = _reading(backend, graph, node)
    if len(types) > len(outputs) or False in map(_agrees, outputs, types):
        node.op, node.args = None, ()
    if node.op is not None:
        for value, derived in zip(outputs, types):
            value.learn_type(derived)
        may_be_sizes = outputs[0].dtype in TRACKED_DTYPES and outputs[0].contents is None
        if may_be_sizes and all(is_tracked(*each) for each in types):
            for value, contents in zip(outputs, derive_contents(node.op, node.args) or ()):
                value.contents = contents
    if node.op is None or len(types) < len(outputs):
        backend.infer(node)


def _reading(backend: Backend, graph: Graph, node: Node) -> tuple[Op | None, tuple, Types]:
    """A plain call is worked out once for all like it, since a model's layers repeat."""
    inputs = node.inputs
    operand_types = [value and (value.dtype, value.shape, value.is_tensor) for value in inputs]
    likeness = node.kind, node.attrs, len(node.outputs), *operand_types
    if plain := backend.plain_calls.get(likeness):
        op, left_out, types = plain
        return op, (*inputs, *left_out), types
    try:
        if (reading := backend.read(node, graph)) is None:
            return None, (), ()
        op, args = reading[0], reading[0].normalized(reading[1])
        types = op.result_types(args)
    except (Unknown, IllTyped):
        return None, (), ()
    given, left_out = args[: len(inputs)], args[len(inputs) :]
    takes_only_inputs = len(op.tensor_places) == len(args) and list(given) == inputs
    shows_order = len(set(inputs)) == len(inputs)  # `rsub(x, x)` hides that it swaps its operands
    if takes_only_inputs and shows_order and not any(left_out) and len(node.outputs) == 1:
        backend.plain_calls[likeness] = op, left_out, types
    return op, args, types


def _agrees(value: Value, derived: TensorType) -> bool:
    """A reading that contradicts what the model records isn't what the node does."""
    if value.dtype and derived.dtype and value.dtype != derived.dtype:
        return False
    return value.shape is None or derived.shape is None or len(value.shape) == len(derived.shape)
