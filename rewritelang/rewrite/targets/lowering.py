"""Takes the first step of the cheapest lowering at a node that the target lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rewritelang.ir import Node, Refused, Unknown
from rewritelang.rewrite.change import CHECKS, RESPELLING, Change
from rewritelang.rewrite.legality import legal_change
from rewritelang.rewrite.match.matcher import matches
from rewritelang.rewrite.match.tree import DecisionTree
from rewritelang.rewrite.rewriter import Rewriter
from rewritelang.rewrite.targets.conformance import Conformance
from rewritelang.rewrite.targets.planning import Planner, Step, respelt

_MOST_ALTERNATIVES = 3


class Lowering:
    """A lowering has to be made, so it may add work and weights, and round ahead of a quantizer."""

    def __init__(self, rewriter: Rewriter, target: Conformance, rules: DecisionTree) -> None:
        self._rewriter = rewriter
        self._backend = backend = rewriter.backend
        self._target = target
        self._planner = Planner(backend, rewriter.graph, rewriter.index, target, rules)

    def change_at(self, node: Node) -> Change | None:
        """None if the node is fine, gone by now, or can't be lowered; the outcome then says why."""
        rewriter, obstacles = self._rewriter, self._rewriter.run.outcome.obstacles
        if not self._target.faults(node):
            return None
        if self._backend.only_checks(node):
            rewriter.remove_unused([node], even=[node])
            rewriter.run.outcome.cleanups[CHECKS] += 1
            return None
        steps = self._planner.steps(node)
        obstacles[node] = _dead_ends(node, steps)
        for step in (each for each in steps if each.total() < math.inf):
            if step.folds and rewriter.fold(node, at_any_size=True):
                return None
            try:
                return self._by_rule(step, node) if step.rule else self._respelling(node)
            except (Refused, Unknown) as refusal:
                if step.rule:
                    obstacles[node] = f"{step.rule.name} can't be applied: {refusal}"
        if node.op is None and all(value.const for value in node.operands()):
            rewriter.fold(node, at_any_size=True)
        return None

    def _by_rule(self, step: Step, node: Node) -> Change:
        rewriter, refusal = self._rewriter, Refused("it no longer matches")
        assert step.rule is not None
        for match in matches(self._backend, rewriter.graph, step.rule, node, rewriter.new_builder):
            try:
                return legal_change(self._backend, match, may_add_work=True)
            except Refused as reason:
                refusal = reason
        raise refusal

    def _respelling(self, node: Node) -> Change:
        graph, builder = self._rewriter.graph, self._rewriter.new_builder([node], {node: None})
        new = respelt(builder, node)
        old, unwritten = node.outputs[: len(new)], node.outputs[len(new) :]
        change = Change(RESPELLING, graph, old, new, (node,), builder.needed_for(new))
        objections = (self._backend.objection(graph, *pair) for pair in zip(old, new))
        is_needed = node not in change.dying or any(value.users for value in unwritten)
        if is_needed or any(objections) or self._backend.review(change):
            raise Refused("it can't be written otherwise")
        return change


def _dead_ends(node: Node, steps: Sequence[Step]) -> str:
    """What the target would need for one of the lowerings to get through."""
    needs: dict[str, None] = {}
    for step in steps:
        stuck = (call for call in step.further if call.cost == math.inf)
        lacking = dict.fromkeys(str(call.faults[0]) for call in stuck)
        if step.rule and lacking and node.kind not in lacking:
            needs[" and ".join(lacking)] = None
    cheapest = sorted(needs, key=len)[:_MOST_ALTERNATIVES]
    return f"its lowerings need {', or '.join(cheapest)}" if needs else ""
