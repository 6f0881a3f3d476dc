"""Fuzzes one rule on one backend, with Hypothesis drawing the cases."""

from __future__ import annotations

import json
import time
import zlib
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

from rewritelang.fuzz.case import Problem
from rewritelang.fuzz.choices import Choices, Draw
from rewritelang.fuzz.inputs import input_sets
from rewritelang.fuzz.report import RuleResult, Status
from rewritelang.fuzz.search import Explorer
from rewritelang.fuzz.shrink import shrunk
from rewritelang.fuzz.writing import is_literal

_DRAWS_PER_EXAMPLE = 2
_LEAST_DRAWS = 30
# A rule has to fire in this share of the wanted cases to count as tested.
_LEAST_SHARE = 0.25
_REFUSALS_TO_GIVE_UP = 8


class _Finished(BaseException):
    """Leaves Hypothesis's loop, which would take an ordinary exception for a failure to replay."""


def fuzz_rule(problem: Problem, examples: int, seed: int, remember: bool) -> RuleResult:
    rule, start = problem.rule, time.perf_counter()
    result = RuleResult(rule.name, problem.target.name, Status.TRUSTED, str(rule.span))
    if "trusted" not in rule.assumptions:
        _Campaign(problem, result, examples).run(seed, remember)
    result.seconds = time.perf_counter() - start
    return result


class _Campaign:
    def __init__(self, problem: Problem, result: RuleResult, examples: int) -> None:
        self._explorer = Explorer(problem)
        self._refuting = b""
        self._result = result
        self._examples = examples
        self._obstacles: Counter[str] = Counter()
        self._refusals = 0

    def run(self, seed: int, remember: bool) -> None:
        from hypothesis import settings

        result = self._result
        database = settings.get_profile("default").database if remember else None
        key = f"rewritelang {result.rule} {result.backend}".encode()
        for entry in list(database.fetch(key)) if database else ():
            if self._refutes(_decoded(entry)):
                return
            database.delete(key, entry)  # type: ignore[union-attr]

        def test(draw: Draw) -> None:
            if self._refutes(Choices(draw)) and database:
                database.save(key, self._refuting)
            if result.counterexample or result.fired >= self._examples or self._is_unsupported():
                raise _Finished

        draws = max(self._examples * _DRAWS_PER_EXAMPLE, _LEAST_DRAWS)
        _explore(test, draws, zlib.crc32(key) + (seed << 32))
        if result.counterexample is None:
            self._conclude()

    def _refutes(self, drawn: Choices) -> bool:
        result = self._result
        result.generated += 1
        case, trial = self._explorer.attempt(drawn)
        if trial is None:
            self._refusals += case.backend_at_fault
            self._obstacles[case.reason] += 1
            return False
        failure = trial.first_failure(input_sets(case)) if trial.fired else None
        if trial.compared:
            result.fired += 1
        else:
            self._obstacles[trial.obstacle or trial.refusal()] += 1
        if failure:
            self._refuting = _encoded(case.choices)
            result.status, result.counterexample = Status.REFUTED, shrunk(trial, failure)
        return failure is not None

    def _is_unsupported(self) -> bool:
        result = self._result
        mostly = self._refusals >= max(_REFUSALS_TO_GIVE_UP, result.generated / 2)
        return mostly and not result.fired

    def _conclude(self) -> None:
        result = self._result
        if result.fired >= self._examples * _LEAST_SHARE:
            result.status = Status.PASSED
            return
        result.status = Status.UNSUPPORTED if self._is_unsupported() else Status.UNTESTED
        result.reason = self._obstacles.most_common(1)[0][0]


def _explore(test: Callable[[Draw], None], count: int, seed: int) -> None:
    import hypothesis
    from hypothesis import strategies

    below = cache(lambda limit: strategies.integers(0, limit - 1))

    # Shrinking is ours: it has to know which choice is which, and each step builds a model.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategies.data())
    def explore(data: Any) -> None:
        test(lambda limit: data.draw(below(limit)))

    try:
        explore()
    except _Finished:
        return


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
