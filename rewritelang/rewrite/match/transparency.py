"""Nodes that change nothing, which patterns see through."""

from rewritelang.ir import Effect, Node, Value
from rewritelang.ir.ops import OPS

_IDENTITY, _CAST = OPS["identity"], OPS["cast"]
TRANSPARENT_OPS = (_IDENTITY, _CAST)


def is_matchable(node: Node) -> bool:
    return not (node.effects and node.effects & Effect.NO_MATCH) and not node.bodies


def is_no_op(node: Node) -> bool:
    op = node.op
    return (op is _IDENTITY or (op is _CAST and node.args[0].dtype == node.args[1])) and (
        is_matchable(node)
    )


def behind(value: Value) -> Value | None:
    """The operand of the no-op that gives this value, if that is where it comes from."""
    node = value.producer
    if node and node.op in TRANSPARENT_OPS and is_no_op(node) and value is node.outputs[0]:
        return node.args[0].current()
    return None


def beneath(value: Value) -> Value:
    """The value that comes before all no-ops."""
    while (inner := behind(value)) is not None:
        value = inner
    return value
