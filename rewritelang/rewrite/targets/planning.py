"""Finds the cheapest chain of lowerings from a node to what the target has.

Each lowering of a call leads to further calls, some of which need lowering in turn. Like calls
are one entry of this AND-OR graph, so its size follows the kinds of layers and not their number.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from rewritelang.ir import Effect, Graph, Node, Refused, Unknown, Value, dtypes, folding
from rewritelang.ir.backend import Backend
from rewritelang.ir.builder import Builder
from rewritelang.ir.index import Index
from rewritelang.ir.ops import Cost
from rewritelang.ir.ops.analysis import value_range
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.legality import replacements
from rewritelang.rewrite.match.matcher import matches
from rewritelang.rewrite.match.tree import DecisionTree
from rewritelang.rewrite.targets.conformance import Conformance, Fault, likeness

_MOST_CALLS = 2000  # that the search for one node's lowering may look into
_FEWEST_CALLS = 50  # once many searches have run out, so that a hopeless target fails soon
_TYPICAL_SIZE = 64  # of a dynamic axis
_LEAST_ELEMENTS = 64  # a call on fewer costs its overhead
# Any exact chain is taken before one that assumes finite values, and that before an approximation.
# Costs are integers, since a float would lose the work beside these.
_IF_FINITE, _PER_DIGIT_LOST, _IF_TRUSTED = 10**20, 10**24, 10**30


class Step(NamedTuple):
    """One way to lower a call: by a rule, by writing its operator afresh, or else by folding.

    `cost` is that of the new nodes that may stay, and `further` has the others.
    """

    rule: Rule | None
    folds: bool
    cost: float
    further: Sequence[Call]

    def total(self) -> float:
        return self.cost + sum(call.cost for call in self.further)


@dataclass(eq=False)
class Call:
    """Stands for all like nodes. `steps` is None until it is looked into."""

    node: Node
    faults: list[Fault]
    steps: list[Step] | None = None
    cost: float = math.inf
    needed_by: dict[Call, None] = field(default_factory=dict)


class Planner:
    def __init__(
        self, backend: Backend, graph: Graph, index: Index, target: Conformance, rules: DecisionTree
    ) -> None:
        self._backend = backend
        self._graph = graph
        self._target = target
        self._rules = rules
        self._names_of = cache(backend.native_names)
        # A node that exists already would look free, though it may be the one to get rid of.
        self._new_builder = partial(Builder, backend, graph, index.without_calls())
        self._calls: dict[Hashable, Call] = {}
        self._effort = _MOST_CALLS

    def steps(self, node: Node) -> list[Step]:
        """All that apply at a node of the graph, the cheapest first; a dead end costs infinity."""
        root = Call(node, self._target.faults(node))
        waiting = deque([root])
        for _ in range(self._effort):
            while waiting and waiting[0].steps is not None:
                waiting.popleft()
            if not waiting:
                break
            waiting += self._look_into(waiting.popleft())
        if waiting and root.cost == math.inf:
            self._effort = max(self._effort // 2, _FEWEST_CALLS)
        steps = root.steps or []
        if self._target.is_adapter(node, root.faults):  # it may cancel, but not become another
            steps = [step for step in steps if step.folds or (step.rule and step.rule.depth > 1)]
        return sorted(steps, key=Step.total)

    def _look_into(self, call: Call) -> list[Call]:
        """Gives the calls that it may pay to look into next."""
        call.steps = list(self._steps(call.node))
        for further in (each for step in call.steps for each in step.further):
            further.needed_by[call] = None
        _update_costs(call)
        return [each for step in call.steps if step.cost < call.cost for each in step.further]

    def _steps(self, node: Node) -> Iterator[Step]:
        if node.op and not node.effects & Effect.NO_FOLD:
            types = [value.type for value in node.outputs]
            if folding.is_computable(node.args, types):
                yield Step(None, True, Cost.PASS * _elements(node), ())
        if node.op:
            builder = self._new_builder((), {node: None})
            with suppress(Refused, Unknown):
                yield self._step(None, builder, respelt(builder, node))
        for rule in self._rules.candidates(node, self._names_of):
            if node.live or not rule.roots[1:]:
                yield from self._by_rule(rule, node, self._new_builder)

    def _by_rule(self, rule: Rule, node: Node, new_builder: Callable) -> Iterator[Step]:
        with suppress(Refused):
            for match in matches(self._backend, self._graph, rule, node, new_builder):
                with suppress(Refused, Unknown):
                    yield self._step(rule, match.scope.builder, replacements(match))
                    return

    def _step(self, rule: Rule | None, builder: Builder, results: Sequence[Value]) -> Step:
        cost, further = 0, []
        for node in builder.needed_for(results):
            faults = self._target.faults(node)
            if faults and not self._target.is_adapter(node, faults):
                further.append(self._calls.setdefault(_key(node, faults), Call(node, faults)))
            else:
                cost += (node.op.cost if node.op else Cost.PRODUCT) * _elements(node)
        if rule is not None:  # the user knows better than the library
            cost = cost + _penalty(rule) if rule.is_standard else 0
        return Step(rule, False, cost + Cost.VIEW, further)


def respelt(builder: Builder, node: Node) -> list[Value]:
    """The node's operator as the backend would write it: a Flatten as a Reshape."""
    assert node.op is not None
    results = builder.apply(node.op.name, *node.args)
    return results if node.op.multiple else [results]


def _key(node: Node, faults: list[Fault]) -> Hashable:
    """Whether integers can be narrowed depends on their range."""
    too_wide = [v for v in node.operands() if Fault("dtype", v.dtype or "") in faults]
    return likeness(node), *(value_range(v) for v in too_wide if v.dtype in dtypes.INTEGERS)


def _elements(node: Node) -> int:
    shapes = (value.shape or () for value in node.outputs)
    sizes = ([n if isinstance(n, int) else _TYPICAL_SIZE for n in shape] for shape in shapes)
    return max(sum(map(math.prod, sizes)), _LEAST_ELEMENTS)


def _penalty(rule: Rule) -> int:
    if "trusted" in rule.assumptions:
        return _IF_TRUSTED
    lost = _PER_DIGIT_LOST * max(17 + round(math.log10(rule.close)), 1) if rule.close else 0
    return lost + _IF_FINITE * ("finite" in rule.assumptions)


def _update_costs(changed: Call) -> None:
    waiting = deque([changed])
    while waiting:
        call = waiting.popleft()
        if (cost := min(map(Step.total, call.steps or ()), default=math.inf)) < call.cost:
            call.cost = cost
            waiting += call.needed_by
