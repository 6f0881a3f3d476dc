"""Fuzzes one rule on one backend, with Hypothesis drawing the cases."""

from __future__ import annotations

import contextlib
import json
import time
import traceback
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import hypothesis
from hypothesis import strategies

from rewritelang.check.fuzz.case import Problem, Stage
from rewritelang.check.fuzz.generate.choices import SEED_KEYS, Choices
from rewritelang.check.fuzz.report import RuleResult, Status
from rewritelang.check.fuzz.search import Explorer
from rewritelang.check.fuzz.shrink import shrunk
from rewritelang.check.fuzz.trial import Trial
from rewritelang.check.fuzz.writing import is_literal
from rewritelang.errors import RewritelangError

_CASES_PER_EXAMPLE = 2
LEAST_CASES = 48
# To count as tested, a rule has to fire in this share of the wanted cases, and in this many.
_LEAST_SHARE = 0.25
_LEAST_FIRED = 10
_REFUSALS_TO_GIVE_UP = 12
_FRAMES_SHOWN = 5
_PATIENCE = 3  # times the usual cases, before a rule is called untested
_SETTINGS = hypothesis.settings(
    hypothesis.settings.get_profile("default"),
    max_examples=10**9,  # we stop it, so a longer run begins with the cases of a shorter one
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
    verbosity=hypothesis.Verbosity.quiet,
)


class _Obstacle(NamedTuple):
    reached: tuple[Stage, int]
    is_backends: bool
    reason: str


class _Finished(BaseException):
    """Leaves Hypothesis's loop, which would take an ordinary exception for a failure to replay."""


def fuzz_rule(problem: Problem, examples: int, seed: int, remember: bool) -> RuleResult:
    rule, start = problem.rule, time.perf_counter()
    result = RuleResult(rule.name, problem.target.name, Status.TRUSTED, str(rule.span))
    if "trusted" not in rule.assumptions:
        try:
            _Campaign(problem, result, examples).run(seed, remember)
        except RewritelangError:
            raise
        except Exception:  # the other rules' results are still worth having
            result.status = Status.UNTESTED
            result.reason = f"the fuzzer itself failed:\n{traceback.format_exc(-_FRAMES_SHOWN)}"
        result.seconds = time.perf_counter() - start
    return result


@strategies.composite
def trials(draw: strategies.DrawFn, new_explorer: Callable[[], Explorer]) -> Trial:
    """Hypothesis draws the choices, and an explorer changes those that keep a rule from firing."""
    choices = Choices(draw(strategies.randoms(use_true_random=False)).randrange)
    # Hypothesis starts with many examples that are all zeros after their first draw.
    hypothesis.assume(not choices.seed or any(choices.made[key] for key in SEED_KEYS[1:]))
    return new_explorer().attempt(choices)


class _Campaign:
    def __init__(self, problem: Problem, result: RuleResult, examples: int) -> None:
        self._explorer = Explorer(problem)
        self._result = result
        self._examples = examples
        self._most_cases = max(examples * _CASES_PER_EXAMPLE, LEAST_CASES)
        self._most_misses = max(examples // 6, LEAST_CASES)  # before the first case that fires
        self._obstacles: list[_Obstacle] = []

    def run(self, seed: int, remember: bool) -> None:
        result = self._result
        database: Any = _database() if remember else None
        subject = "rewritelang transform" if self._explorer.problem.transform else "rewritelang"
        key = f"{subject} {result.rule} {result.backend}".encode()
        for entry in list(database.fetch(key)) if database else ():
            if self._is_refuted_by(self._explorer.attempt(_decoded(entry))):
                return
            database.delete(key, entry)

        # Shrinking is ours: it has to know which choice is which, and each step builds a model.
        @hypothesis.seed(zlib.crc32(key) + (seed << 32))
        @_SETTINGS
        @hypothesis.given(trials(lambda: self._explorer))
        def explore(trial: Trial) -> None:
            if self._is_refuted_by(trial) and database:
                database.save(key, _encoded(trial.case.choices))
            if self._is_finished():
                raise _Finished

        with contextlib.suppress(_Finished):
            explore()
        if result.counterexample is None:
            self._conclude()

    def _is_refuted_by(self, trial: Trial) -> bool:
        result, case, failure = self._result, trial.case, trial.first_failure()
        result.generated += 1
        if trial.elements or failure:
            result.fired += 1
        else:
            reached = case.stage, case.progress if case.stage is Stage.MATCHING else 0
            self._obstacles.append(_Obstacle(reached, case.backend_at_fault, trial.obstacle()))
        if failure:
            result.status, result.counterexample = Status.REFUTED, shrunk(trial, failure)
        return failure is not None

    def _is_finished(self) -> bool:
        result = self._result
        most_cases = self._most_cases if result.fired else self._most_misses
        last = self._last_obstacles()
        # What the runtime rejects may be only the drawn arguments.
        is_inexpressible = self._is_unsupported() and last[0].reached[0] is not Stage.RUNNING
        most_cases *= 1 if self._is_tested() or is_inexpressible else _PATIENCE
        if result.counterexample or result.generated >= most_cases:
            return True
        is_hopeless = is_inexpressible and len(last) >= _REFUSALS_TO_GIVE_UP
        return result.fired >= self._examples or is_hopeless

    def _last_obstacles(self) -> list[_Obstacle]:
        """What stopped the cases that came furthest."""
        furthest = max((each.reached for each in self._obstacles), default=None)
        return [each for each in self._obstacles if each.reached == furthest]

    def _is_unsupported(self) -> bool:
        last = self._last_obstacles()
        return not self._result.fired and 2 * sum(each.is_backends for each in last) > len(last)

    def _is_tested(self) -> bool:
        least = max(self._examples * _LEAST_SHARE, min(self._examples, _LEAST_FIRED))
        return self._result.fired >= least

    def _conclude(self) -> None:
        result = self._result
        if self._is_tested():
            result.status = Status.PASSED
            return
        result.status = Status.UNSUPPORTED if self._is_unsupported() else Status.UNTESTED
        reasons = Counter(each.reason for each in self._last_obstacles())
        result.reason = max(reasons, key=reasons.__getitem__, default="its cases are all alike")


def _database() -> Any:
    return hypothesis.settings.get_profile("default").database


def _encoded(choices: Choices) -> bytes:
    """A dynamic size that was solved for is left out; the search solves for it again."""
    forced = {name: value for name, value in choices.forced.items() if is_literal(value)}
    return json.dumps([choices.made, forced]).encode()


def _decoded(entry: bytes) -> Choices:
    """An entry that isn't ours stands for the simplest case."""
    try:
        made, forced = json.loads(entry)
        made = {key: int(index) for key, index in made.items()}
        forced = {name: tuple(v) if isinstance(v, list) else v for name, v in forced.items()}
    except (ValueError, TypeError, AttributeError):
        made, forced = {}, {}
    return Choices(lambda _: 0, made, forced)
