"""Matches the items of an `each` pattern, with a small search for every one.

The first item is tried in all its ways. The others take their first way that agrees with those
before, so the time is linear in their number.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from rewritelang.ir import Node, Refused, Unknown, Value
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.scope import Scope
from rewritelang.rewrite.match.search import Goal, Miss, Next, Search, done, progress_of
from rewritelang.rewrite.match.steps import any_pattern


class Item(NamedTuple):
    """`own` has a value for each of the pattern's `names`, and `shared` all other bindings."""

    own: tuple
    shared: dict[str, Any]
    nodes: list[Node]
    outputs: list[Value]


def ways(
    each: p.Each, goal: Goal, shared: Mapping[str, Any], outer: Search, is_needed: bool = True
) -> Iterator[Item]:
    """How one item can match. If a needed one can't, `outer` is told why."""
    misses: list[Miss] = []
    on_miss = misses.append if outer.on_miss and is_needed else None
    search = Search(
        outer.backend, outer.graph, outer.rule, outer.new_builder, on_miss, outer.siblings
    )
    search.bindings = {name: found for name, found in shared.items() if name not in each.names}
    known = len(search.bindings)
    pending: Next = goal
    while search.meet(pending):
        pending, scope = None, search.scope()
        if search.holds(each.conditions, scope) and (own := _own(each, scope)) is not None:
            bound = {k: found for k, found in search.bindings.items() if k not in each.names}
            is_needed = False
            yield Item(own, bound, search.nodes[:], search.outputs[:])
    outer.gave_up |= search.gave_up
    if outer.on_miss and is_needed:
        before = progress_of(outer.nodes, outer.bindings) - known
        for miss in misses:
            outer.on_miss(miss._replace(progress=before + max(miss.progress, known)))


def _own(each: p.Each, scope: Scope) -> tuple | None:
    """None if a default makes no sense here."""
    try:
        return tuple(
            scope.lazy[name].evaluate(scope)
            if name in scope.lazy and name not in scope.bindings
            else scope.bindings.get(name)
            for name in each.names
        )
    except (Refused, Unknown):
        return None


def adopt(each: p.Each, items: Sequence[Item], later: Goal, search: Search) -> Next:
    """Makes the items part of the match."""
    for item in items:
        search.nodes += item.nodes
        search.outputs += item.outputs
    for name, found in items[-1].shared.items():
        search.bindings.setdefault(name, found)
    for name, column in zip(each.names, zip(*(item.own for item in items))):
        if search.bindings.setdefault(name, column) != column:
            return search.miss(each, "different", (search.bindings[name], column))
    return later


def whole_lists(search: Search, index: int = 0) -> Next:
    """The last goal of a match: the lists that have waited, from this one on."""
    if index == len(search.lists):
        return done
    each, found, place = search.lists[index]
    first, *others = (partial(any_pattern, each.inner, item, place, done) for item in found)
    later = partial(whole_lists, index=index + 1)
    firsts = ways(each, first, dict(search.bindings), search)
    return search.choose(partial(_after_first, each, item, others, later) for item in firsts)


def _after_first(
    each: p.Each, first: Item, others: Sequence[Goal], later: Goal, search: Search
) -> Next:
    items = [first]
    for goal in others:
        if (item := next(ways(each, goal, items[-1].shared, search), None)) is None:
            return None
        items.append(item)
    return adopt(each, items, later, search)
