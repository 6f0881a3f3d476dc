"""Gives new nodes the names of those that they replace."""

from __future__ import annotations

from rewritelang.ir import Node
from rewritelang.ir.edit import Edit
from rewritelang.ir.ops import Cost


def _cost(node: Node) -> int:
    return node.op.cost if node.op else Cost.PRODUCT


def pass_names_on(change: Edit) -> None:
    """Quantizers and profilers go by name: a Conv with a norm folded in is still that Conv."""
    free = {node: None for node in reversed(change.dying) if node.name}
    by_kind: dict[str, list[Node]] = {}
    for node in reversed(free):
        by_kind.setdefault(node.kind, []).append(node)
    heirs = sorted(change.added, key=_cost, reverse=True)
    for node in heirs:
        if like := by_kind.get(node.kind):
            del free[former := like.pop()]
            node.name = former.name
    # The costliest of the other new nodes stands for the costliest of the other old ones.
    rest = sorted(free, key=_cost, reverse=True)
    for node, former in zip((node for node in heirs if not node.name), rest):
        node.name = former.name
