"""Runs a whole set of rules on models that were generated for one of them."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

from rewritelang.check.fuzz.case import Case
from rewritelang.check.fuzz.samples import fires_alone, fires_at, sample_cases
from rewritelang.ir import Value
from rewritelang.ir.backend import Backend
from rewritelang.lang.compile.rule import BUDGET_PHASES, OFFERING_PHASE, Rule
from rewritelang.rewrite.change import Change
from rewritelang.rewrite.driver import candidates, rewrite
from rewritelang.rewrite.offers import Offers
from rewritelang.rewrite.run import Options, RewriteLoop
from rewritelang.rewrite.sites import rival_change

SAMPLES = 3  # on the first backend that a rule serves; on a further one, a single model
# A rule is called shadowed only when it loses this many more cases, on each backend.
CONFIRMING_SAMPLES = 24
_MAY_END = re.compile(r"\b(opset|onnx)\b")


class Interplay:
    """How `rule` fares among `rules`. `rivals` counts the cases in which each came first.

    `ties` are the pairs of a winner and a loser between which only the names decided.
    """

    def __init__(self, rule: Rule, rules: Sequence[Rule], backends: Sequence[str]) -> None:
        self._rule = rule
        self._rules = rules
        self._samples: list[Case] = []
        self._is_contested = False  # by a rule of its rank whose pattern fits the same node
        self.fires = False
        self.rivals: Counter[str] = Counter()
        self.loops: list[list[str]] = []
        self.ties: dict[tuple[str, str], None] = {}
        self.backends: list[str] = []
        for backend in backends:
            like = next(iter(self._samples), None)
            if list(sample_cases(rule, backend, 1 if like else SAMPLES, self._run, like=like)):
                self.backends.append(backend)
        for backend in self.backends:
            # Other rules tend to simplify a drawn case, with its sizes and scales of 1.
            for line in (each for each in rule.examples if each.fires and not self.fires):
                next(sample_cases(rule, backend, 1, self._run, seed=1, example=line), None)
            more = sample_cases(rule, backend, CONFIRMING_SAMPLES, self._run, seed=1)
            while self._is_in_doubt() and next(more, None):
                pass

    @property
    def cases(self) -> int:
        return len(self._samples)

    def _is_in_doubt(self) -> bool:
        may_tie = self._is_contested and not self.ties and self.cases < CONFIRMING_SAMPLES
        return may_tie or not self.fires

    def _run(self, case: Case, model: Backend) -> bool:
        """Whether the case counts, as the rule fires on it, at least when it is alone."""
        try:
            choose = self._take_own if self._rule.phase in BUDGET_PHASES else None
            options = Options(observe=partial(self._note_ties, model), choose=choose)
            fired = list(rewrite(model, self._rules, options).counts)
        except RewriteLoop as loop:
            self.loops.append(loop.rules)
            fired = [self._rule.name]  # whether it is shadowed can't be told
        if self._rule.name not in fired and not fires_alone(case):
            return False
        self._samples.append(case)
        self.fires |= self._rule.name in fired or self._rule.edits_border
        self.rivals.update(fired[:1])
        return True

    def _take_own(self, offers: Offers) -> None:
        """The forms of one site are no rivals, since a budget may pick any."""
        for place, rules in offers.rules.items():
            if self._rule in rules and (form := offers.form(place, self._rule)):
                offers.take(form)

    def _note_ties(self, model: Backend, change: Change) -> None:
        if (winner := change.rule) is None or winner.phase == OFFERING_PHASE:
            return
        others = candidates(model, self._rules, winner.phase, change.root)
        for peer in (r for r in others if r is not winner and r.rank == winner.rank):
            if rival_change(model, replace(peer, guards=()), change):
                self._is_contested |= self._rule in (winner, peer)
                if (rival := rival_change(model, peer, change)) and _effect(rival) != _effect(
                    change
                ):
                    self.ties[winner.name, peer.name] = None

    def opsets(self) -> tuple[int | None, int | None]:
        """The lowest and highest at which it fires; the highest is None if nothing limits it."""
        cases = [case for case in self._samples if case.sketch.target.name == "onnx"]
        if not cases:
            return None, None
        cases.sort(key=lambda case: case.sketch.variant)
        from rewritelang.backends.onnx.backend import BLANK_OPSET
        from rewritelang.backends.onnx.ops.schemas import OLDEST_OPSET

        lowest = _furthest(cases[0], OLDEST_OPSET, 1)
        # Neutral operators outlast any opset, so only a guard or a native name sets an end.
        if not _MAY_END.search(self._rule.definition.text):
            return lowest, None
        highest = _furthest(cases[-1], BLANK_OPSET, -1)
        return lowest, None if highest == BLANK_OPSET else highest


def _furthest(case: Case, end: int, step: int) -> int:
    """The opset nearest to `end` at which the case's rule fires. `step` leads from there to it.

    One case is quickly tried at many opsets. To establish that none fires takes long, so that is
    done only once.
    """
    if not (between := range(end, case.sketch.variant, step)) or fires_at(case, end):
        return end
    reached = end + step * bisect_left(between, True, 1, key=partial(fires_at, case))
    beyond = sample_cases(case.problem.rule, "onnx", 1, opset=reached - step, like=case)
    return _furthest(other, end, step) if (other := next(beyond, None)) else reached


def _effect(change: Change) -> dict[Value, Hashable]:
    """What takes each value's place, in a form that is equal for equal replacements."""
    forms: dict[Value | None, Hashable] = {
        value: (value.type, value.const.array().tobytes()) for value in change.used if value.const
    }
    for node in change.added:
        call = node.kind, node.attrs, *(forms.get(value, value) for value in node.inputs)
        forms |= {value: (call, index) for index, value in enumerate(node.outputs)}
    return {old: forms.get(new, new) for old, new in zip(change.old, change.new)}
