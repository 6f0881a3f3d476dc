"""Backtracking over goals, with the state of one match in the making.

A goal is a step with all its arguments but the search, among them the goal that comes after it.
A step gives the next goal, or None at a dead end, so a choice costs nothing and nothing recurses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rewritelang.errors import Span
from rewritelang.ir import Graph, Node, Refused, Unknown, Value
from rewritelang.ir.backend import Backend
from rewritelang.ir.builder import Builder
from rewritelang.ir.lifting import lift
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.rule import Rule
from rewritelang.lang.compile.scope import Expression, Scope
from rewritelang.rewrite.match.places import Place, equals
from rewritelang.rewrite.match.siblings import Siblings
from rewritelang.rewrite.match.transparency import is_no_op

# Choices that one search may go back on. Keeps a node's cost constant, whatever the rule.
MOST_STEPS = 200_000
Goal = Callable[["Search"], "Goal | None"]
Next = Goal | None
NewBuilder = Callable[[Sequence[Node], dict[Node, None]], Builder]  # for roots and matched nodes


def done(_: Search) -> Next:
    """The goal after the last."""
    return None


def progress_of(nodes: Iterable[Node], bindings: Sized) -> int:
    """How much has matched; an operator counts for more than a variable."""
    return 4 * sum(not is_no_op(node) for node in nodes) + len(bindings)


class Miss(NamedTuple):
    """Where matching stopped. `progress` counts the parts that had matched by then.

    `cause` is operator, type, constant, parameter, different, alone, guard or unknown, and `found`
    is what the graph has there (for a guard, the scope or the reason). `pattern` is the part that
    failed: a pattern, a header variable or a guard. `scope` is there if the structure matched,
    and `node` is the last that did.
    """

    progress: int
    span: Span
    cause: str
    pattern: Any
    found: Any
    scope: Scope | None = None
    node: Node | None = None


@dataclass(slots=True)
class Search:
    """`nodes` are those covered so far, and `outputs` the values that the roots stand for.

    `computed` are the expressions in the pattern, which wait until all variables are bound.
    `lists` wait likewise for their `each`, so that no single item decides on a shared variable.
    """

    backend: Backend
    graph: Graph
    rule: Rule
    new_builder: NewBuilder
    on_miss: Callable[[Miss], None] | None
    siblings: Siblings
    bindings: dict[str, Any] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    computed: list[tuple[p.Computed, Any, Place]] = field(default_factory=list)
    lists: list[tuple[p.Each, tuple, Place]] = field(default_factory=list)
    gave_up: bool = False
    _steps: int = 0
    _choices: list[tuple[Iterator[Goal], int, int, int, int, int]] = field(default_factory=list)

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
        self._choices.append((iter(options), *counts, len(self.lists)))

    def choose(self, options: Iterable[Goal]) -> Next:
        self.otherwise(options)
        return None

    def _next_option(self) -> Next:
        options, bound, nodes, outputs, computed, lists = self._choices[-1]
        if (goal := next(options, None)) is None:
            self._choices.pop()
            return None
        while len(self.bindings) > bound:
            self.bindings.popitem()
        del self.nodes[nodes:], self.outputs[outputs:], self.computed[computed:], self.lists[lists:]
        return goal

    def scope(self) -> Scope:
        """For the match as it stands, with a builder for its replacement."""
        roots = list({value.producer: None for value in self.outputs if value.producer})
        bindings = {name: found for name, found in self.bindings.items() if found is not None}
        return Scope(bindings, self.rule.lazy, self.new_builder(roots, dict.fromkeys(self.nodes)))

    def holds(self, guards: Sequence[Expression], scope: Scope) -> bool:
        """Whether the pattern's own expressions agree with the graph, and the guards are true."""
        part: Any = None
        held = 1
        try:
            for part, found, place in self.computed:
                if not equals(part.expression.evaluate(scope), 0, found, place):
                    cause = "constant" if isinstance(found, Value) else "parameter"
                    self.miss(part, cause, found, held, scope)
                    return False
                held += 1
            for part in guards:
                if not part.evaluate(scope):
                    self.miss(part, "guard", scope, held, scope)
                    return False
                held += 1
        except (Unknown, Refused) as reason:
            self.miss(part, "unknown", reason, held, scope)
            return False
        return True

    def miss(
        self, pattern: Any, cause: str, found: Any, extra: int = 0, scope: Scope | None = None
    ) -> Next:
        if self.on_miss:
            progress = progress_of(self.nodes, self.bindings) + extra
            # The wrong constant or operand is nearer than something of another sort altogether.
            progress += cause == "constant" and found.const is not None
            progress += cause == "operator" and isinstance(found, Node) and bool(self.nodes)
            last = self.nodes[-1] if self.nodes else None
            self.on_miss(Miss(progress, pattern.span, cause, pattern, found, scope, last))
        return None

    def refresh(self, node: Node) -> None:
        """A further root may lie ahead of the worklist, which will still tidy it."""
        if node.stale:
            lift(self.backend, self.graph, node)
            node.stale = True
