"""Decides whether a rewritten model is right, and finds the rewrite to blame if it isn't.

Both models are run whole. Only if that doesn't settle it are the rewrites made again, on the
reopened model, and checked one by one; so the usual run records nothing.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rewritelang.authoring.sites import all_nodes
from rewritelang.backends import open_model
from rewritelang.backends.base import Backend, CannotRun, Runner
from rewritelang.compile.rule import Rule
from rewritelang.engine.change import Change
from rewritelang.engine.driver import rewrite
from rewritelang.engine.run import Options, Outcome
from rewritelang.errors import InputError
from rewritelang.graph import Effect, Node, dtypes
from rewritelang.verify import memory
from rewritelang.verify.compare import Difference, compare, is_telling
from rewritelang.verify.findings import Mismatch, ModelRun, Verification, listed
from rewritelang.verify.inputs import Arrays, Given, given_arrays
from rewritelang.verify.sites import SiteChecker, blame
from rewritelang.verify.whole import Case, original_cases

Progress = Callable[[str, int, int], None]
Trial = Difference | CannotRun

_SLIGHT_EXCESS = 30  # times the tolerance; deep networks magnify rounding that much
# Operators that can turn a change in the last place into a whole step.
_STEP_OPERATORS = frozenset(["floor", "ceil", "round", "argmax", "argmin", "lt", "le", "gt", "ge"])
_STEP_WORDS = ("quantize", "topk", "sort", "nonmaxsuppression", "sign")


class Verifier:
    """Made before the rewrite, so that unusable `inputs` are refused at once."""

    def __init__(
        self,
        backend: Backend,
        rules: Sequence[Rule],
        inputs: Sequence[Given] = (),
        options: Options | None = None,
    ) -> None:
        self._backend = backend
        self._rules = rules
        self._given = [given_arrays(each, backend.graphs[0].inputs) for each in inputs]
        self._computed = [value for _, node in all_nodes(backend) for value in node.outputs]
        self._options = options or Options()
        self._progress = self._options.progress or (lambda *_: None)

    def needless(self) -> Verification:
        return Verification(needed=False, note="nothing changed, so nothing was run")

    @memory.capped()
    def verify(self, outcome: Outcome, written: Path | None = None) -> Verification:
        """`written` holds the rewritten graphs. Raises `Mismatch`."""
        found = Verification()
        trusted = any("trusted" in r.assumptions and r.name in outcome.counts for r in self._rules)
        try:
            self._progress("running the original", 0, 0)
            cases = original_cases(self._backend, self._given, self._computed)
            self._progress("running the result", 0, 0)
            trials = _trials(partial(self._runner, written), cases)
        except CannotRun as reason:
            found.note = f"the original can't be run whole: {reason}"
        except MemoryError as error:
            found.note = f"the model can't be run whole: {memory.complaint(error)}"
        if found.note:
            self._check_sites(outcome, found, None)
            return found
        found.written_file = written is not None
        found.runs = [self._record(*pair) for pair in zip(cases, trials)]
        if failed := [pair for pair, run in zip(zip(cases, trials), found.runs) if not run.agrees]:
            case, trial = max(failed, key=lambda pair: isinstance(pair[1], CannotRun))
            self._account_for(case, trial, outcome, found)
        elif not any(is_telling(case.expected) for case in cases):
            found.note = "those outputs are empty or not finite, so they prove little"
            self._check_sites(outcome, found, None)
        elif trusted:
            self._check_sites(outcome, found, cases[0].inputs, only_trusted=True)
        return found

    def _replay(self, backend: Backend, **settings: Any) -> None:
        rewrite(backend, self._rules, replace(self._options, progress=None, **settings))

    def _runner(self, written: Path | None) -> Runner:
        if written is None:
            return self._backend.runner()
        try:
            return open_model(written, trust=True).runner(original=True)
        except InputError as error:
            raise CannotRun(f"the written file doesn't open: {error}") from None

    def _record(self, case: Case, trial: Trial) -> ModelRun:
        deviation = None if isinstance(trial, CannotRun) else trial.deviation
        inputs = case.described(self._backend.graphs[0])
        return ModelRun(case.source, inputs, deviation, _agrees(trial))

    def _check_sites(
        self,
        outcome: Outcome,
        found: Verification,
        inputs: Arrays | None,
        only_trusted: bool = False,
    ) -> SiteChecker:
        backend = self._backend.reopen()
        checker = SiteChecker(backend, found, inputs, only_trusted)

        def observe(change: Change) -> None:
            self._progress("checking each rewrite", checker.steps, outcome.steps)
            checker.observe(change)

        self._replay(backend, observe=observe)
        return checker

    def _account_for(self, case: Case, trial: Trial, outcome: Outcome, found: Verification) -> None:
        """Returns only if the difference comes from rounding or was asked for."""
        shown = listed(case.described(self._backend.graphs[0])) or "none"
        whole = f"on {case.source} inputs ({shown}), {_complaint(trial)}"
        try:
            checker = self._check_sites(outcome, found, case.inputs)
        except Mismatch as error:
            raise Mismatch(f"{error}; {whole}", error.rule, error.node) from None
        runs = not isinstance(trial, CannotRun)
        if checker.trusted_cannot_run or (runs and found.trusted):
            found.note = "a trusted rule fired, so the sites decide"
            return
        nodes = (node for _, node in all_nodes(self._backend))
        if runs and (node := next(filter(_amplifies, nodes), None)):
            found.note = f"{node.kind} can turn rounding into a larger change, so the sites decide"
            return
        found.note = "the model magnifies rounding, so the sites decide"
        is_slight = isinstance(trial, Difference) and trial.excess <= _SLIGHT_EXCESS
        if is_slight and checker.rounded_steps and not found.unchecked:
            return
        step = self._first_bad_step(case, outcome.steps, must_run_only=not runs)
        if runs and step in checker.rounded_steps:
            return
        if not 1 <= step <= outcome.steps:
            stage = "writing the file" if step else "reading or converting the model"
            raise Mismatch(f"no rule is to blame, but {stage} went wrong: {whole}")
        raise self._blame_step(step, f"it is the first rewrite after which, {whole}")

    def _first_bad_step(self, case: Case, steps: int, must_run_only: bool) -> int:
        """0 if the model is wrong before any step, and `steps + 1` if it never is."""
        rounds = iter(range(steps + 2))

        def is_bad(limit: int) -> bool:
            self._progress("bisecting", next(rounds), (steps + 1).bit_length())
            backend = self._backend.reopen()
            self._replay(backend, step_limit=limit)
            (trial,) = _trials(backend.runner, [case])
            return isinstance(trial, CannotRun) if must_run_only else not _agrees(trial)

        return bisect.bisect_left(range(steps + 1), True, key=is_bad)

    def _blame_step(self, step: int, what: str) -> Mismatch:
        backend = self._backend.reopen()
        changes: list[Change] = []
        self._replay(backend, step_limit=step, observe=changes.append)
        return blame(backend, changes[-1], what)


def _trials(new_runner: Callable[[], Runner], cases: Sequence[Case]) -> list[Trial]:
    try:
        run = memory.watched(new_runner)
    except CannotRun as reason:
        return [reason] * len(cases)
    trials: list[Trial] = []
    for case in cases:
        try:
            trials.append(compare(case.expected, run(case.inputs)))
        except CannotRun as reason:
            trials.append(reason)
    return trials


def _agrees(trial: Trial) -> bool:
    return isinstance(trial, Difference) and trial.agrees


def _complaint(trial: Trial) -> str:
    if isinstance(trial, CannotRun):
        return f"the rewritten model can't be run: {trial}"
    return f"the model's {trial.detail.removeprefix('the ')}"


def _amplifies(node: Node) -> bool:
    """Whether equal outputs can't be expected past this node, even of a right rewrite."""
    if node.op is None:
        is_random = node.effects & Effect.NO_MERGE and not node.bodies
        return bool(is_random) or any(word in node.kind.lower() for word in _STEP_WORDS)
    precision = dtypes.PRECISION_BITS.get(node.operands()[0].dtype or "") if node.inputs else None
    if node.op.name == "cast":
        return bool(precision) and node.args[1] not in ("f32", "f64", "bool")
    return bool(precision) and node.op.name in _STEP_OPERATORS
