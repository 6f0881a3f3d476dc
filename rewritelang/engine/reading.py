"""Gives a node its neutral reading and its outputs their types."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rewritelang.graph import Graph, Node, TensorType, Unknown, Value
from rewritelang.ops import IllTyped
from rewritelang.ops.facts import TRACKED_DTYPES, derive_contents, is_tracked

if TYPE_CHECKING:
    from rewritelang.backends.base import Backend


def read(backend: Backend, graph: Graph, node: Node) -> None:
    node.stale = False
    node.op, node.args = None, ()
    outputs, types = node.outputs, []
    try:
        if reading := backend.read(node, graph):
            op, args = reading[0], reading[0].normalized(reading[1])
            types = op.result_types(args)
            if len(types) <= len(outputs) and False not in map(_agrees, outputs, types):
                node.op, node.args = op, args
    except (Unknown, IllTyped):
        pass
    if node.op is not None:
        for value, derived in zip(outputs, types):
            value.learn_type(derived)
        may_be_sizes = outputs[0].dtype in TRACKED_DTYPES and outputs[0].contents is None
        if may_be_sizes and all(is_tracked(*each) for each in types):
            for value, contents in zip(outputs, derive_contents(op, args) or ()):
                value.contents = contents
    if node.op is None or len(types) < len(outputs):
        backend.infer(node)


def _agrees(value: Value, derived: TensorType) -> bool:
    """A reading that contradicts what the model records isn't what the node does."""
    if value.dtype and derived.dtype and value.dtype != derived.dtype:
        return False
    return value.shape is None or derived.shape is None or len(value.shape) == len(derived.shape)
