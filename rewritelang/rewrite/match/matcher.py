"""Matches one rule at one node: its patterns, then its guards."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from rewritelang.ir import Graph, Node, Refused, Value
from rewritelang.ir.backend import Backend
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.rule import Rule
from rewritelang.lang.compile.scope import Scope
from rewritelang.rewrite.match.groups import group_at
from rewritelang.rewrite.match.roots import goal_at
from rewritelang.rewrite.match.search import Miss, NewBuilder, Next, Search
from rewritelang.rewrite.match.siblings import Siblings


class TooManyWays(Refused):
    pass


@dataclass(slots=True)
class Match:
    """`outputs` are the values to replace, and `nodes` all that the pattern covers."""

    rule: Rule
    scope: Scope
    outputs: tuple[Value, ...]
    nodes: dict[Node, None]


def matches(
    backend: Backend,
    graph: Graph,
    rule: Rule,
    node: Node,
    new_builder: NewBuilder,
    on_miss: Callable[[Miss], None] | None = None,
    siblings: Siblings | None = None,
) -> Iterator[Match]:
    """Every way in which the pattern and the guards hold with the first root at this node.

    Ends with `TooManyWays` if there may be more. The searches in one graph share `siblings`.
    """
    search = Search(backend, graph, rule, new_builder, on_miss, siblings or Siblings())
    first = rule.roots[0]
    goal: Next = partial(group_at, first, node) if type(first) is p.Each else goal_at(rule, node)
    if rule.roots[1:]:
        search.siblings.begin(rule)
    while search.meet(goal):
        goal, scope = None, search.scope()
        if search.holds(rule.guards, scope):
            yield Match(rule, scope, tuple(search.outputs), dict.fromkeys(search.nodes))
    if search.gave_up:
        raise TooManyWays("the pattern can be tried in too many ways, so matches may be missed")
