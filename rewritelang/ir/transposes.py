"""Finds the parts of a channels-last model that could as well run with the channels first.

Where a transpose has several readers, moving it below one of them copies it. That pays only if
all the copies meet their inverses further down, which no single match can see.
"""

from rewritelang.ir.graph import Node, Value, tensors_in
from rewritelang.ir.ops import GROUPS, OPS
from rewritelang.ir.semantics import Semantics
from rewritelang.ir.traits import Trait

_LARGEST_REGION = 128


def channels_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def order_of(node: Node | None) -> tuple[int, ...] | None:
    return node.args[1] if node and node.op is OPS["permute"] else None


def cancels_out(backend: Semantics, moved: Value) -> bool:
    """Whether the value's region is entered only by like transposes, and left by their inverses."""
    rank = len(order_of(moved.producer) or ())
    last, first = channels_last(rank), (0, rank - 1, *range(1, rank - 1))
    if rank < 4 or order_of(moved.producer) != last:
        return False
    region = [moved]
    for value in region:
        readers = [user for user in value.users if not _reads_only_sizes(user)]
        inner = [user for user in readers if order_of(user) != first]
        if value.producer is None:
            if len(inner) == len(readers):  # an input that nothing transposes yet
                return False
        elif order_of(value.producer) != last:
            inner.append(value.producer)
        for node in inner:
            if not _takes_any_layout(backend, node, rank):
                return False
            given = tensors_in(node.args) if node.op else node.operands()[:1]
            region += [v for v in (*given, *node.outputs) if not v.const and v not in region]
            if len(region) > _LARGEST_REGION:
                return False
    return True


def _reads_only_sizes(node: Node) -> bool:
    return bool(node.outputs) and node.outputs[0].contents is not None


def _takes_any_layout(backend: Semantics, node: Node, rank: int) -> bool:
    if not node.outputs or len(node.outputs[0].shape or ()) != rank:
        return False
    if node.op is OPS["mean"] and node.args[1] == (rank - 1,):
        # A norm's steps stay on the last axis, where runtimes fuse them.
        return not any(user.op and user.op.elementwise for user in node.outputs[0].users)
    if node.op and (node.op.elementwise or node.op in GROUPS["reduction"]):
        return True
    return Trait.ANY_LAYOUT in backend.traits(node)
