"""Gathers the roots of an `each` pattern, in time that is linear in their number.

Every candidate is matched once by itself. Those that agree on the shared variables, and lie below
equally many other candidates, form a group: so none of them needs another's result.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from functools import partial
from itertools import islice
from typing import Any

from rewritelang.ir import Node, Value
from rewritelang.ir.graph import POSITION, ancestors, in_running_order
from rewritelang.lang.compile import patterns as p
from rewritelang.rewrite.match.items import Item, adopt, ways
from rewritelang.rewrite.match.roots import may_head, root
from rewritelang.rewrite.match.search import Goal, Next, Search, done, progress_of
from rewritelang.rewrite.match.siblings import WIDE, Groups, descendants, rarest
from rewritelang.rewrite.match.transparency import beneath

_MOST_WAYS = 16  # in which one node may join a group


def group_at(each: p.Each, node: Node, search: Search) -> Next:
    """The goal of a rule whose root is `each`: this node and its like, at least two."""
    firsts = ways(each, _goal(each, node), {}, search)
    return search.choose(partial(_with_peers, each, node, first) for first in firsts)


def _goal(each: p.Each, node: Node) -> Goal:
    return partial(root, each.inner, node, done)


def _with_peers(each: p.Each, node: Node, first: Item, search: Search) -> Next:
    group = _group_of(each, node, first, search)
    items = []
    for member in group:
        if member is node:
            items.append(first)
        elif member.live:  # and matched again, since the graph may have changed
            items += islice(ways(each, _goal(each, member), first.shared, search, False), 1)
    if len(items) < 2:
        reached = progress_of(first.nodes, first.shared) + len(first.own)
        return search.miss(each, "alone", None, reached) if group else None
    if len(group) >= WIDE:
        group.clear()  # its other members would only try the same again
    return adopt(each, items, done, search)


def _group_of(each: p.Each, node: Node, first: Item, search: Search) -> list[Node]:
    """In running order. Empty if the node is newer than the groups, or its own has been tried."""
    anchor = rarest(first.shared.values()) or search.graph
    stored = search.siblings.groups
    if (groups := stored.get((anchor, each))) is None:
        near = descendants(anchor, p.depth(each), partial(may_head, search, each))
        groups = _groups(each, [n for n, fits in near.items() if fits] or [node], search)
        if len(near) >= WIDE:
            stored[anchor, each] = groups
    if (anchor, each) in stored:
        search.siblings.unsure[node] = None
    return groups.get((node, _key(first.shared)), [])


def _groups(each: p.Each, candidates: list[Node], search: Search) -> Groups:
    keys: dict[Node, set[Hashable]] = {}
    for node in candidates:
        for item in islice(ways(each, _goal(each, node), {}, search, False), _MOST_WAYS):
            keys.setdefault(node, set()).add(_key(item.shared))
    members: dict[Hashable, list[Node]] = {}
    groups: Groups = {}
    for node, level in _levels(keys).items():
        for key in keys[node]:
            groups[node, key] = members.setdefault((key, level), [])
            groups[node, key].append(node)
    return groups


def _levels(members: Collection[Node]) -> dict[Node, int]:
    """For each, in running order, the most members that lie on one path above it."""
    results = [value for node in members for value in node.outputs]
    levels: dict[Node | None, int] = {}
    order = in_running_order(ancestors(results, min(map(POSITION, members), default=0)))
    for node in order:
        above = (value.producer for value in node.operands() if value.producer in levels)
        levels[node] = max((levels[each] + (each in members) for each in above), default=0)
    return {node: levels[node] for node in order if node in members}


def _key(bound: Any) -> Hashable:
    """Equal for what a shared variable takes to be the same."""
    if isinstance(bound, dict):
        return frozenset((name, _key(each)) for name, each in bound.items())
    return beneath(bound) if isinstance(bound, Value) else bound
