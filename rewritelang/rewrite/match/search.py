"""Backtracking over goals, with the state of one match in the making.

A goal is a step with all its arguments but the search, among them the goal that comes after it.
A step gives the next goal, or None at a dead end, so a choice costs nothing and nothing recurses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rewritelang.errors import Span
from rewritelang.ir import Graph, Node, Value
from rewritelang.ir.backend import Backend
from rewritelang.ir.lifting import lift
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.rule import Rule
from rewritelang.lang.compile.scope import Scope
from rewritelang.rewrite.match.places import Place
from rewritelang.rewrite.match.siblings import Siblings
from rewritelang.rewrite.match.transparency import is_no_op

# Choices that one search may go back on. Keeps a node's cost constant, whatever the rule.
MOST_STEPS = 200_000
Goal = Callable[["Search"], "Goal | None"]
Next = Goal | None


def done(_: Search) -> Next:
    """The goal after the last."""
    return None


class Miss(NamedTuple):
    """Where matching stopped. `progress` counts the parts that had matched by then.

    `cause` is operator, type, constant, parameter, different, guard or unknown, and `found` is
    what the graph has there (for a guard, the scope or the reason). `pattern` is the part that
    failed: a pattern, a header variable or a guard. `scope` is there if the structure matched.
    """

    progress: int
    span: Span
    cause: str
    pattern: Any
    found: Any
    scope: Scope | None = None


@dataclass(slots=True)
class Search:
    """`nodes` are those covered so far, and `outputs` the values that the roots stand for.

    `computed` are the expressions in the pattern, which wait until all variables are bound.
    """

    backend: Backend
    graph: Graph
    rule: Rule
    on_miss: Callable[[Miss], None] | None
    siblings: Siblings
    bindings: dict[str, Any] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    computed: list[tuple[p.Computed, Any, Place]] = field(default_factory=list)
    gave_up: bool = False
    _steps: int = 0
    _choices: list[tuple[Iterator[Goal], int, int, int, int]] = field(default_factory=list)

    def meet(self, goal: Next) -> bool:
        """Work until no goal is left, or no choice. With None, find the next way of doing so."""
        while True:
            while goal is not None and goal is not done:
                goal = goal(self)
            if goal is done:
                return True
            self._steps += 1
            if not self._choices:
                return False
            if self._steps > MOST_STEPS:
                self.gave_up = True
                return False
            goal = self._next_option()

    def otherwise(self, options: Iterable[Goal]) -> None:
        """Ways to go on from here, once the present one has ended."""
        counts = len(self.bindings), len(self.nodes), len(self.outputs), len(self.computed)
        self._choices.append((iter(options), *counts))

    def choose(self, options: Iterable[Goal]) -> Next:
        self.otherwise(options)
        return None

    def _next_option(self) -> Next:
        options, bound, nodes, outputs, computed = self._choices[-1]
        if (goal := next(options, None)) is None:
            self._choices.pop()
            return None
        while len(self.bindings) > bound:
            self.bindings.popitem()
        del self.nodes[nodes:], self.outputs[outputs:], self.computed[computed:]
        return goal

    def miss(
        self, pattern: Any, cause: str, found: Any, extra: int = 0, scope: Scope | None = None
    ) -> Next:
        if self.on_miss:
            operators = sum(not is_no_op(node) for node in self.nodes)
            progress = 4 * operators + len(self.bindings) + extra
            # The wrong constant or operand is nearer than something of another sort altogether.
            progress += cause == "constant" and found.const is not None
            progress += cause == "operator" and isinstance(found, Node) and bool(self.nodes)
            self.on_miss(Miss(progress, pattern.span, cause, pattern, found, scope))
        return None

    def refresh(self, node: Node) -> None:
        """A further root may lie ahead of the worklist, which will still tidy it."""
        if node.stale:
            lift(self.backend, self.graph, node)
            node.stale = True
