"""Decides whether a rewritten model is right, and finds the rewrite to blame if it isn't.

Both models are run whole. Only if that doesn't settle it are the rewrites made again, on the
reopened model, and checked one by one; so the usual run records nothing.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from rewritelang.check.error import output_error
from rewritelang.check.verdicts import Verdict
from rewritelang.check.verify import memory
from rewritelang.check.verify.compare import Difference, compare, telling
from rewritelang.check.verify.findings import Mismatch, ModelRun, Verification, listed
from rewritelang.check.verify.inputs import Arrays
from rewritelang.check.verify.isolation import GaveUp, Progress, Task, isolated, supervised
from rewritelang.check.verify.rounding import Rounding
from rewritelang.check.verify.sites import SiteChecker, blame
from rewritelang.check.verify.whole import Case, original_cases
from rewritelang.errors import InputError
from rewritelang.ir import Node
from rewritelang.ir.backend import Backend
from rewritelang.ir.semantics import CannotRun, Runner
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.change import Change
from rewritelang.rewrite.driver import rewrite
from rewritelang.rewrite.run import Options, Outcome

Outputs = Arrays | CannotRun


@dataclass(frozen=True)
class Verifier:
    """`backend` has been rewritten by `rules`, with this `outcome`; `nodes` are those it had.

    `result` runs the model that the user gets. `unconverted` opens the model as it was before
    inlining or a change of opset, if there was any, and `inlined` opens it without functions.
    The last `held_out` of the given inputs played no part in choosing approximations.
    """

    backend: Backend
    nodes: Sequence[Node]
    rules: Sequence[Rule]
    options: Options
    outcome: Outcome
    result: Callable[[], Runner]
    unconverted: Callable[[], Backend] | None = None
    inlined: Callable[[], Backend] | None = None
    held_out: int = 0

    def verify(
        self, given: Sequence[Arrays], timeout: float | None = None, started: Task | None = None
    ) -> Verification:
        """`timeout` is the deadline of each run, in seconds, and `started` the original's
        `head_start`. Raises `Mismatch`."""
        found = self._isolated(given, timeout, started)
        if self._has_budget() and found.verdict is not Verdict.WITHIN_BUDGET:
            raise Mismatch(f"the error can't be held to --max-error, since {found.note}")
        return found

    def _isolated(
        self, given: Sequence[Arrays], timeout: float | None, started: Task | None
    ) -> Verification:
        def work(progress: Progress) -> Verification:
            options = replace(self.options, progress=self.options.progress and progress)
            return replace(self, options=options)._verify(given, known)

        known: list[Case] | Exception | None = None
        try:
            if started is not None:
                self._progress("running the original")
                known, timeout = _outcome_of(started), started.seconds
            return isolated(self.backend, work, self.options.progress, timeout)
        except GaveUp as reason:
            return Verification(note=f"neither the model nor its parts can be run: {reason}")

    def _verify(
        self, given: Sequence[Arrays], known: list[Case] | Exception | None
    ) -> Verification:
        try:
            if isinstance(known, Exception):
                raise known
            self._progress("running the original")
            cases = known or original_cases(self.backend, given, self.nodes)
            for place in range(len(cases) - self.held_out, len(cases)):
                cases[place] = cases[place]._replace(source="held-out")
            return self._on(cases)
        except CannotRun as reason:
            found = self._by_sites(f"the original can't be run whole: {reason}")
            self._check_loading()
            return found
        except MemoryError as error:
            return self._by_sites(f"the model can't be run whole: {memory.complaint(error)}")

    def _check_loading(self) -> None:
        """Without inputs, the result must at least load if the original does."""
        with suppress(CannotRun, MemoryError):
            try:
                supervised(self.result)
            except CannotRun as reason:
                supervised(partial(self.backend.runner, original=True))
                fired = (rule for rule in self.rules if rule.name in self.outcome.counts)
                if not any("trusted" in rule.assumptions for rule in fired):
                    raise Mismatch(f"the original loads, but not the result: {reason}") from None

    def _on(self, cases: Sequence[Case]) -> Verification:
        self._progress("running the result")
        outputs = _outputs(self.result, cases)
        for case, each in zip(cases, outputs):
            if isinstance(each, CannotRun):
                return self._without_result(cases, case, each)
        runs = [self._record(*pair) for pair in zip(cases, outputs)]
        found = Verification(Verdict.VERIFIED, runs)
        seen = [any(each) for each in zip(*(telling(case.expected) for case in cases))]
        if self._has_budget() and any(seen):
            return self._within_budget(cases, runs)
        if not all(run.agrees for run in runs):
            return self._account_for(cases, outputs, found)
        if not any(seen):
            note = "those outputs are empty or not finite, so they prove little"
            return replace(self._by_sites(note), runs=runs)
        is_fed = any(all(map(np.size, case.inputs)) for case in cases)  # a sum of nothing is 0
        self._check_unseen(cases[0], found, all(seen) and is_fed)
        return found

    def _approximations(self) -> list[str]:
        return [r.name for r in self.rules if r.approximates and r.name in self.outcome.counts]

    def _has_budget(self) -> bool:
        return self.options.max_error is not None and bool(self._approximations())

    def _within_budget(self, cases: Sequence[Case], runs: list[ModelRun]) -> Verification:
        """The budget is for approximations alone: no other rule's mistake may hide in it."""
        if not all(run.agrees for run in runs):
            self._verify_without({rule.name for rule in self.rules if rule.approximates}, cases)
        found, budget = Verification(Verdict.WITHIN_BUDGET, runs), self.options.max_error
        names = ", ".join(self._approximations())
        assert found.error is not None and budget is not None
        if found.error > budget:
            worst = next(run for run in runs if run.error == found.error)
            raise Mismatch(
                f"the error is {found.error:.3g} on {worst.source} inputs, above --max-error "
                f"{budget:g}; it comes from {names}"
            )
        found.note = f"at most {budget:g} was allowed; the error comes from {names}"
        if any(case.source == "generated" for case in cases):
            found.note += "\nthese inputs are made up; real ones (--inputs) may give another error"
        return found

    def _check_unseen(self, case: Case, found: Verification, all_outputs_tell: bool) -> None:
        """Equal outputs say nothing of a rewrite that a branch, a mask or a NaN hides.

        The library's rules are fuzzed, and making the rewrites again takes time.
        """
        fired = [rule for rule in self.rules if rule.name in self.outcome.counts]
        own = [rule for rule in fired if "trusted" in rule.assumptions or not rule.is_standard]
        has_branches = any(node.bodies for node in self.nodes)
        if own or (fired and (has_branches or not all_outputs_tell)):
            backend = self.backend.reopen()

            def wanted(change: Change) -> bool:
                is_in_branch = has_branches and change.graph is not backend.graphs[0]
                # An approximation differs at its site; what counts is that the outputs agree.
                is_own = change.rule in own and not (change.rule and change.rule.close)
                return is_own or is_in_branch or not all_outputs_tell

            self._check_sites(backend, found, case.inputs, wanted)

    def _by_sites(self, note: str) -> Verification:
        found = Verification(note=note)
        if self.unconverted:
            checker = SiteChecker(self.backend.reopen(), found, None)
            checker.check_conversion(self.unconverted())
        self._check_sites(self.backend.reopen(), found, None)
        return _judged_by_sites(found)

    def _without_result(self, cases: Sequence[Case], case: Case, why: CannotRun) -> Verification:
        """Only a trusted rule may write what the local runtime can't run."""
        found = Verification(note=f"the result can't be run whole: {why}")
        checker = self._sites_on(case, why, self.backend.reopen(), found)
        if not checker.deliberate.intersection(site.rule for site in found.unchecked):
            raise self._culprit(case, why)
        self._verify_without(checker.deliberate, cases)
        return _judged_by_sites(found)

    def _account_for(
        self, cases: Sequence[Case], outputs: Sequence[Any], found: Verification
    ) -> Verification:
        """Returns only with evidence that the difference was asked for, or comes from rounding."""
        failed = [place for place, run in enumerate(found.runs) if not run.agrees]
        case, differing = cases[failed[0]], outputs[failed[0]]
        backend = self.backend.reopen()
        rounding = Rounding(backend)
        checker = self._sites_on(case, differing, backend, found)
        sees_functions = self._verify_inlined(cases)
        if checker.deliberate:
            self._verify_without(checker.deliberate, cases)
            (unwritten,) = _outputs(backend.runner, [case])
            if not _difference(differing, unwritten).agrees:
                raise self._fault_of("writing the file", case, differing)
            names = ", ".join(sorted(checker.deliberate))
            found.note = f"the difference comes from rules that may change results: {names}"
            return replace(found, verdict=Verdict.DELIBERATE)
        self._progress("measuring the effect of rounding")
        for place in failed:
            case, differing = cases[place], outputs[place]
            cause = rounding.explain(case, differing, checker.rounded, sees_functions)
            if cause is None:
                return self._unless_erratic(case, differing)
            found.runs[place] = replace(
                found.runs[place], agrees=cause.is_slight, noise=cause.noise
            )
            if not cause.is_slight:
                found.verdict = Verdict.ROUNDING
                found.note = (
                    f"{cause.step} turns a change in the last digits into a whole step; "
                    "the two models agree up to such nodes, and from them on"
                    if cause.step
                    else found.note or "the model magnifies changes in the last digits"
                )
        return found

    def _unless_erratic(self, case: Case, differing: Arrays) -> Verification:
        (again,) = _outputs(partial(self.backend.runner, original=True), [case])
        if _difference(case.expected, again).agrees:
            raise self._culprit(case, differing)
        return self._by_sites("the original gives other outputs each time that it is run")

    def _verify_without(self, names: set[str], cases: Sequence[Case]) -> None:
        """The other rules must give the original's outputs."""
        rules = [rule for rule in self.rules if rule.name not in names]
        self._variant(self.backend.reopen(), rules)._on(cases)

    def _verify_inlined(self, cases: Sequence[Case]) -> bool:
        """Once inlined, rewrites in functions meet real arrays, and steps there can be pinned."""
        if self.inlined is None or not self.backend.graphs[1:]:
            return False
        try:
            backend = self.inlined()
        except InputError:
            return False
        self._variant(backend, self.rules)._on(cases)
        return True

    def _variant(self, backend: Backend, rules: Sequence[Rule]) -> Verifier:
        outcome = rewrite(backend, rules, replace(self.options, progress=None))
        return replace(self, backend=backend, rules=rules, outcome=outcome, result=backend.runner)

    # Making the rewrites again

    def _replay(self, backend: Backend, **settings: Any) -> Backend:
        rewrite(backend, self.rules, replace(self.options, progress=None, **settings))
        return backend

    def _check_sites(
        self,
        backend: Backend,
        found: Verification,
        inputs: Arrays | None,
        wanted: Callable[[Change], bool] | None = None,
    ) -> SiteChecker:
        checker, steps = SiteChecker(backend, found, inputs, wanted), itertools.count()

        def observe(change: Change) -> None:
            self._progress("checking each rewrite", next(steps), self.outcome.steps)
            checker.observe(change)

        self._replay(backend, observe=observe)
        return checker

    def _sites_on(
        self, case: Case, outputs: Outputs, backend: Backend, found: Verification
    ) -> SiteChecker:
        try:
            return self._check_sites(backend, found, case.inputs)
        except Mismatch as error:
            whole = self._complaint(case, outputs)
            raise Mismatch(f"{error}; {whole}", error.rule, error.node) from None

    def _culprit(self, case: Case, outputs: Outputs) -> Mismatch:
        """Bisects for the step that brings most of the difference."""
        steps, rounds = self.outcome.steps, itertools.count()
        enough = max(_difference(case.expected, outputs).excess / 2, 1)

        def is_bad(limit: int) -> bool:
            self._progress("bisecting", next(rounds), (steps + 1).bit_length())
            backend = self._replay(self.backend.reopen(), step_limit=limit)
            (now,) = _outputs(backend.runner, [case])
            if isinstance(outputs, CannotRun):
                return isinstance(now, CannotRun)
            return _difference(case.expected, now).excess >= enough

        step = bisect.bisect_left(range(steps + 1), True, key=is_bad)
        if not 1 <= step <= steps:
            stage = "writing the file" if step else "reading or converting the model"
            return self._fault_of(stage, case, outputs)
        changes: list[Change] = []
        backend = self._replay(self.backend.reopen(), step_limit=step, observe=changes.append)
        what = f"it is the first rewrite after which, {self._complaint(case, outputs)}"
        return blame(backend, changes[-1], what)

    # Words

    def _fault_of(self, stage: str, case: Case, outputs: Outputs) -> Mismatch:
        what = self._complaint(case, outputs)
        return Mismatch(f"no rule is to blame, but {stage} went wrong: {what}")

    def _complaint(self, case: Case, outputs: Outputs) -> str:
        shown = listed(case.described(self.backend.graphs[0])) or "none"
        if isinstance(outputs, CannotRun):
            return f"on {case.source} inputs ({shown}), the rewritten model can't be run: {outputs}"
        detail = compare(case.expected, outputs).detail.removeprefix("the ")
        return f"on {case.source} inputs ({shown}), the model's {detail}"

    def _record(self, case: Case, outputs: Outputs) -> ModelRun:
        difference = _difference(case.expected, outputs)
        inputs = case.described(self.backend.graphs[0])
        error = output_error(case.expected, outputs) if self._approximations() else None
        return ModelRun(case.source, inputs, difference.deviation, difference.agrees, error=error)

    def _progress(self, stage: str, done: int = 0, total: int = 0) -> None:
        if self.options.progress:
            self.options.progress(stage, done, total)


def _outcome_of(task: Task[list[Case]]) -> list[Case] | Exception:
    with task:
        try:
            return task.outcome()
        except (CannotRun, MemoryError) as reason:
            return reason


def _outputs(new_runner: Callable[[], Runner], cases: Sequence[Case]) -> list[Outputs]:
    try:
        run = supervised(new_runner)
    except CannotRun as reason:
        return [reason] * len(cases)
    outputs: list[Outputs] = []
    for case in cases:
        try:
            outputs.append(run(case.inputs))
        except CannotRun as reason:
            outputs.append(reason)
    return outputs


def _difference(expected: Arrays, outputs: Outputs) -> Difference:
    failed = Difference(float("inf"), float("inf"))
    return failed if isinstance(outputs, CannotRun) else compare(expected, outputs)


def _judged_by_sites(found: Verification) -> Verification:
    if found.sites_checked or found.trusted:
        found.verdict = Verdict.SOME_SITES if found.unchecked else Verdict.ALL_SITES
    if found.verdict is Verdict.ALL_SITES and any(t.deviation for t in found.trusted.values()):
        found.verdict = Verdict.DELIBERATE
    return found
