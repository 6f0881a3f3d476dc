"""Matches one rule at one node: its patterns, then its guards."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rewritelang.ir import Graph, Node, Refused, Unknown, Value
from rewritelang.ir.backend import Backend
from rewritelang.ir.builder import Builder
from rewritelang.lang.compile.rule import Rule
from rewritelang.lang.compile.scope import Scope
from rewritelang.rewrite.match.places import equals
from rewritelang.rewrite.match.roots import goal_at
from rewritelang.rewrite.match.search import Miss, Next, Search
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
    new_builder: Callable[[Sequence[Node], dict[Node, None]], Builder],
    on_miss: Callable[[Miss], None] | None = None,
    siblings: Siblings | None = None,
) -> Iterator[Match]:
    """Every way in which the pattern and the guards hold with the first root at this node.

    Ends with `TooManyWays` if there may be more. The searches in one graph share `siblings`.
    """
    search = Search(backend, graph, rule, on_miss, siblings or Siblings())
    goal: Next = goal_at(rule, node)
    if rule.roots[1:]:
        search.siblings.begin(rule)
    while search.meet(goal):
        goal, nodes, outputs = None, dict.fromkeys(search.nodes), tuple(search.outputs)
        roots = list({value.producer: None for value in outputs if value.producer})
        bindings = {name: found for name, found in search.bindings.items() if found is not None}
        scope = Scope(bindings, rule.lazy, new_builder(roots, nodes))
        if _guards_hold(search, scope):
            yield Match(rule, scope, outputs, nodes)
    if search.gave_up:
        raise TooManyWays("the pattern can be tried in too many ways, so matches may be missed")


def _guards_hold(search: Search, scope: Scope) -> bool:
    part: Any = None
    held = 1
    try:
        for part, found, place in search.computed:
            if not equals(part.expression.evaluate(scope), 0, found, place):
                cause = "constant" if isinstance(found, Value) else "parameter"
                search.miss(part, cause, found, held, scope)
                return False
            held += 1
        for part in search.rule.guards:
            if not part.evaluate(scope):
                search.miss(part, "guard", scope, held, scope)
                return False
            held += 1
    except (Unknown, Refused) as reason:
        search.miss(part, "unknown", reason, held, scope)
        return False
    return True
