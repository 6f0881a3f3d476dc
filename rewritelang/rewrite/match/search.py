"""Backtracking over goals, with the state of one match in the making.

A goal is a step with its three arguments, and links to the goals that come after it. A step gives
the goals that are left, so a choice keeps them at no cost, and nothing recurses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from rewritelang.errors import Span
from rewritelang.ir import Graph, Node, Value
from rewritelang.ir.lifting import lift
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.rule import Rule
from rewritelang.lang.compile.scope import Scope
from rewritelang.rewrite.match.places import Place
from rewritelang.rewrite.match.siblings import Siblings
from rewritelang.rewrite.match.transparency import is_no_op

if TYPE_CHECKING:
    from rewritelang.ir.backend import Backend

# Choices that one search may go back on. Keeps a node's cost constant, whatever the rule.
MOST_STEPS = 200_000
# (step, what is wanted, what the graph has, where, later goals), `DONE`, or None for a dead end.
# Each step's signature says what the three are for it; mostly a pattern, an argument and a `Place`.
Goals = tuple | None
DONE: Goals = ()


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


class Search:
    """`nodes` are those covered so far, and `outputs` the values that the roots stand for.

    `computed` are the expressions in the pattern, which wait until all variables are bound.
    """

    __slots__ = (
        "_choices", "_steps", "backend", "bindings", "computed", "gave_up", "graph", "nodes",
        "on_miss", "outputs", "rule", "siblings",
    )  # fmt: skip

    def __init__(
        self,
        backend: Backend,
        graph: Graph,
        rule: Rule,
        on_miss: Callable[[Miss], None] | None,
        siblings: Siblings,
    ) -> None:
        self.backend = backend
        self.graph = graph
        self.rule = rule
        self.on_miss = on_miss
        self.bindings: dict[str, Any] = {}
        self.nodes: list[Node] = []
        self.outputs: list[Value] = []
        self.computed: list[tuple[p.Computed, Any, Place]] = []
        self.siblings = siblings
        self.gave_up = False
        self._steps = 0
        self._choices: list[tuple[Iterator[Goals], int, int, int, int]] = []

    def meet(self, goals: Goals) -> bool:
        """Work until no goal is left, or no choice. With None, find the next way of doing so."""
        while True:
            while goals:
                step, pattern, found, place, later = goals
                goals = step(self, pattern, found, place, later)
            if goals is DONE:
                return True
            self._steps += 1
            if not self._choices:
                return False
            if self._steps > MOST_STEPS:
                self.gave_up = True
                return False
            goals = self._next_option()

    def otherwise(self, options: Iterable[Goals]) -> None:
        """Ways to go on from here, once the present one has ended."""
        counts = len(self.bindings), len(self.nodes), len(self.outputs), len(self.computed)
        self._choices.append((iter(options), *counts))

    def choose(self, options: Iterable[Goals]) -> Goals:
        self.otherwise(options)
        return None

    def _next_option(self) -> Goals:
        options, bound, nodes, outputs, computed = self._choices[-1]
        if (goals := next(options, None)) is None:
            self._choices.pop()
            return None
        while len(self.bindings) > bound:
            self.bindings.popitem()
        del self.nodes[nodes:], self.outputs[outputs:], self.computed[computed:]
        return goals

    def miss(
        self, pattern: Any, cause: str, found: Any, extra: int = 0, scope: Scope | None = None
    ) -> Goals:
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
