"""Chooses the forms: a survey estimates their gains and errors, and a few trials settle it."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rewritelang.check.budget import timing
from rewritelang.check.budget.findings import Approximation, Point
from rewritelang.check.budget.ladder import Choice, Ladder, cost_of, gain_of
from rewritelang.check.budget.samples import Samples, divided, fewest_rows, row_count, rows_of
from rewritelang.check.budget.survey import Data, Survey, Surveyed
from rewritelang.check.budget.trials import MOST_TRIALS, Search, Trial, tried
from rewritelang.check.verify import memory
from rewritelang.check.verify.compare import telling
from rewritelang.check.verify.inputs import Arrays
from rewritelang.check.verify.isolation import GaveUp, Progress, isolated, supervised
from rewritelang.check.verify.whole import Case, original_cases
from rewritelang.errors import CheckError, InputError
from rewritelang.ir.backend import Backend
from rewritelang.ir.semantics import CannotRun, Runner
from rewritelang.lang.compile.rule import BUDGET_PHASES, LOWERING_PHASES, OFFERING_PHASE, Rule
from rewritelang.rewrite.driver import rewrite
from rewritelang.rewrite.offers import Offers, Selection
from rewritelang.rewrite.run import Options, StepLimitReached
from rewritelang.rewrite.sites import all_nodes
from rewritelang.rewrite.wording import counted

_TIMING_EFFORT = 0.5  # seconds for each whole model
_PROBE_SECONDS = 0.15  # a larger batch is cut for the probes


class Decision(NamedTuple):
    """`deferred` are the `close` rules of other phases that only offer forms now.

    `whole` and `held_out` are the inputs to verify on, both empty if none were given.
    """

    selection: Selection | None
    deferred: frozenset[str]
    whole: list[Arrays]
    held_out: list[Arrays]
    findings: Approximation


def has_choices(rules: Sequence[Rule]) -> bool:
    return any(rule.phase == OFFERING_PHASE or _can_wait(rule) for rule in rules)


def deferring(rules: Sequence[Rule], names: Collection[str]) -> list[Rule]:
    return [replace(r, phase=OFFERING_PHASE) if r.name in names else r for r in rules]


def _can_wait(rule: Rule) -> bool:
    """What a target needs to have lowered is no matter of choice."""
    return rule.close is not None and rule.phase not in (*BUDGET_PHASES, *LOWERING_PHASES)


def decide(
    backend: Backend,
    rules: Sequence[Rule],
    options: Options,
    given: Sequence[Arrays],
    smallest: bool = False,
    timeout: float | None = None,
) -> Decision | None:
    """None if there is nothing to choose. The backend stays as it is. Raises `CheckError`."""

    def work(progress: Progress) -> Decision | None:
        return _Chooser(backend, rules, options, smallest, progress).decide(given)

    try:
        return isolated(backend, work, options.progress, timeout)
    except (GaveUp, CannotRun, MemoryError) as error:
        reason = memory.complaint(error) if isinstance(error, MemoryError) else error
        raise CheckError(f"--max-error needs to run the model, and can't: {reason}") from None


class _Chooser:
    def __init__(
        self,
        backend: Backend,
        rules: Sequence[Rule],
        options: Options,
        smallest: bool,
        progress: Progress,
    ) -> None:
        assert options.max_error is not None
        self._backend = backend
        self._rules = rules
        self._options = replace(options, progress=None, observe=None, profile=False)
        self._budget = options.max_error
        self._smallest = smallest
        self._progress = progress
        self._samples = Samples([], [], [])
        self._attempts = 0
        self._loaded: tuple[Choice, Runner | None] = {}, None

    def decide(self, given: Sequence[Arrays]) -> Decision | None:
        self._progress("running the original", 0, 0)
        backend = self._backend.reopen()
        nodes = [node for _, node in all_nodes(backend)]
        counts = rewrite(backend, self._rules, self._options).counts
        fired = [rule for rule in self._rules if rule.approximates and rule.name in counts]
        waiting = frozenset(rule.name for rule in fired if _can_wait(rule))
        has_forms = any(rule.phase == OFFERING_PHASE for rule in self._rules)
        if not has_forms and not waiting:
            return None
        base = self._divide(backend, original_cases(backend, given, nodes))
        if fired:
            base = tried({}, backend, self._samples)[0]
        if base.worst <= self._budget:
            if not has_forms:
                return None
            waiting = frozenset()
        elif waiting:
            self._rules = deferring(self._rules, waiting)
            base = tried({}, self._rewritten(None), self._samples)[0]
        survey, held = self._survey(base, waiting)
        choice, findings = self._spend(base, survey, waiting)
        findings.held_back = held
        whole, held_out = (
            [case.inputs for case in part if given]
            for part in (self._samples.whole, self._samples.held_out)
        )
        return Decision(survey.selection(choice), waiting, whole, held_out, findings)

    def _divide(self, backend: Backend, cases: Sequence[Case]) -> Trial:
        """Gives the original as a trial."""
        if not all(any(telling(case.expected)) for case in cases if case.source == "given"):
            raise InputError("no error can be measured: the outputs are empty or not finite")
        run = supervised(partial(backend.runner, original=True))
        self._samples = divided(cases, backend.graphs[0].inputs, run)
        start = time.process_time()
        for case in self._samples.whole:
            run(case.inputs)
        return Trial({}, 0, 0, time.process_time() - start, backend.weight_bytes())

    def _survey(self, base: Trial, wanted: Collection[str]) -> tuple[Surveyed, list[str]]:
        """With what other options would let the rules offer."""
        samples, surveys = self._samples, []
        choosing, timed = ([c.inputs for c in part] for part in (samples.choosing, samples.whole))

        def look(offers: Offers) -> None:
            memory.give_back()
            inputs, probed = offers.graph.inputs, choosing[0]
            if samples.has_rows and (seconds := base.seconds / len(timed)) > _PROBE_SECONDS:
                rows = math.ceil(row_count(probed, inputs) * _PROBE_SECONDS / seconds)
                probed = rows_of(probed, inputs, range(max(rows, fewest_rows(inputs))))
            survey = Survey(offers, Data(choosing, timed, probed), self._smallest, wanted)
            surveys.append(survey.run(self._progress))
            raise StepLimitReached  # the later phases are of no interest

        outcome = rewrite(self._backend.reopen(), self._rules, replace(self._options, choose=look))
        offering = {rule.name for rule in self._rules if rule.phase == OFFERING_PHASE}
        return surveys[0], [
            f"with {held.remedy}, {held.name} would offer a form at {counted(held.nodes, 'site')}"
            for held in outcome.held.tally()
            if held.name in offering
        ]

    def _spend(
        self, base: Trial, survey: Surveyed, wanted: Collection[str]
    ) -> tuple[Choice, Approximation]:
        ladder, attempt = Ladder(survey.sites), partial(self._attempt, survey)
        search = Search(ladder, base, self._budget, attempt, self._remaining)
        best = search.best()
        found = Approximation(self._budget, self._smallest, caveat=self._caveat(search))
        self._compare(best, survey, found)
        is_free = bool(best.choice) and all(f.rule not in wanted for f in best.choice.values())
        if is_free and (best.bytes >= base.bytes if self._smallest else found.speedup < 1):
            better, worse = ("smaller", "larger") if self._smallest else ("faster", "slower")
            found.caveat = f"the forms that are {better} on their own made the whole model {worse}"
            self._compare(best := base, survey, found)
        covered = {place for site in best.choice for place in site.covers}
        left = [site for site in survey.sites if covered.isdisjoint(site.covers)]
        found.sensitive = [site.name for site in left if site.forms]
        found.gainless = [site.name for site in left if not site.forms]
        found.sites = len(best.choice)
        found.caveat *= any(site.forms for site in survey.sites)
        if math.isfinite(base.error):
            self._plot(ladder, base, best, search.trials, found)
        return best.choice, found

    def _attempt(self, survey: Surveyed, choice: Choice) -> Trial:
        self._progress("trying a choice", min(self._attempts, MOST_TRIALS - 1), MOST_TRIALS)
        self._attempts += 1
        self._loaded = {}, None
        trial, run = tried(choice, self._rewritten(survey.selection(choice)), self._samples)
        self._loaded = choice, run
        return trial

    def _rewritten(self, selection: Selection | None) -> Backend:
        memory.give_back()
        backend = self._backend.reopen()
        rewrite(backend, self._rules, replace(self._options, choose=selection))
        return backend

    def _remaining(self, trial: Trial) -> float:
        return trial.bytes if self._smallest else trial.seconds

    def _caveat(self, search: Search) -> str:
        if self._samples.choosing[0].source == "generated":
            return "the forms were chosen and timed on made-up inputs; give real ones with --inputs"
        if not self._samples.held_out:
            return (
                "there was too little data to hold any out, so the error on other inputs may be "
                "larger; give several --inputs, or a batch on a dynamic axis"
            )
        return search.consulted_held_out * (
            "the held-out inputs refused the first choice, and so had a part in this one; "
            "more --inputs would make the error surer"
        )

    def _compare(self, best: Trial, survey: Surveyed, found: Approximation) -> None:
        """Sizes and times, of the original and the chosen model."""
        self._progress("timing the result", 0, 0)
        choice, run = self._loaded
        self._loaded = {}, None
        if run is None or choice != best.choice:
            del run
            run = self._rewritten(survey.selection(best.choice)).runner(tuned=True)
        original, cases = self._backend.reopen(), [case.inputs for case in self._samples.whole]
        (found.seconds_after,) = timing.seconds([(run, cases)], _TIMING_EFFORT)
        del run  # memory holds one model at a time
        memory.give_back()
        run = original.runner(tuned=True)
        (found.seconds_before,) = timing.seconds([(run, cases)], _TIMING_EFFORT)
        found.bytes_before, found.bytes_after = original.weight_bytes(), best.bytes

    def _plot(
        self, ladder: Ladder, base: Trial, best: Trial, trials: list[Trial], found: Approximation
    ) -> None:
        """The estimates are fitted to what was measured of the chosen model."""
        cost = cost_of(best.choice)
        scale = max(best.error**2 - base.error**2, 0) / cost if cost else 1
        before, after = (
            (found.bytes_before, found.bytes_after)
            if self._smallest
            else (found.seconds_before, found.seconds_after)
        )
        exact = after + gain_of(best.choice)

        def point(sites: int, error: float, gain: float) -> Point:
            return Point(sites, error, before / max(exact - gain, exact / 100) if exact else 1)

        found.curve = [point(0, base.error, 0)]
        sites, cost, gain = set(), 0.0, 0.0
        for step in ladder.climb(math.inf):
            sites.add(step.site)
            cost += step.after.cost - step.before.cost
            gain += step.after.gain - step.before.gain
            found.curve.append(point(len(sites), math.sqrt(base.error**2 + scale * cost), gain))
        *found.trials, found.chosen = (
            point(len(trial.choice), trial.error, gain_of(trial.choice))
            for trial in (*trials, best)
            if math.isfinite(trial.error)
        )
