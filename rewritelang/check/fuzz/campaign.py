"""Fuzzes one rule on one backend, with Hypothesis drawing the cases."""

from __future__ import annotations

import json
import time
import zlib
from collections import Counter
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

from rewritelang.check.fuzz.case import Case, Problem, Stage
from rewritelang.check.fuzz.generate.choices import SEED_KEYS, Choices, Draw
from rewritelang.check.fuzz.inputs import input_sets
from rewritelang.check.fuzz.report import RuleResult, Status
from rewritelang.check.fuzz.search import Explorer
from rewritelang.check.fuzz.shrink import shrunk
from rewritelang.check.fuzz.writing import is_literal
from rewritelang.lang.compile import patterns as p

_CASES_PER_EXAMPLE = 2
_LEAST_CASES = 48
_DRAWS_PER_CASE = 2
# To count as tested, a rule has to fire in this share of the wanted cases, and in this many.
_LEAST_SHARE = 0.25
_LEAST_FIRED = 10
_REFUSALS_TO_GIVE_UP = 12


class _Obstacle(NamedTuple):
    stage: Stage
    is_backends: bool
    reason: str


class _Finished(BaseException):
    """Leaves Hypothesis's loop, which would take an ordinary exception for a failure to replay."""


def fuzz_rule(problem: Problem, examples: int, seed: int, remember: bool) -> RuleResult:
    rule, start = problem.rule, time.perf_counter()
    result = RuleResult(rule.name, problem.target.name, Status.TRUSTED, str(rule.span))
    if "trusted" in rule.assumptions:
        return result
    if name := _foreign_root(problem):
        result.status, result.reason = Status.UNSUPPORTED, f"{problem.target.runtime} has no {name}"
    else:
        _Campaign(problem, result, examples).run(seed, remember)
    result.seconds = time.perf_counter() - start
    return result


def _foreign_root(problem: Problem) -> str | None:
    """The other backend's operator, if a pattern can start with nothing else."""
    for root in problem.rule.roots:
        names = [head.name if isinstance(head, p.Native) else "" for head in p.heads(root)]
        if all(map(problem.target.lacks, names)):
            return names[0]
    return None


class _Campaign:
    def __init__(self, problem: Problem, result: RuleResult, examples: int) -> None:
        self._problem = problem
        self._explorer = Explorer(problem)
        self._result = result
        self._examples = examples
        self._most_cases = max(examples * _CASES_PER_EXAMPLE, _LEAST_CASES)
        self._obstacles: list[_Obstacle] = []

    def run(self, seed: int, remember: bool) -> None:
        result = self._result
        database: Any = _database() if remember else None
        key = f"rewritelang {result.rule} {result.backend}".encode()
        for entry in list(database.fetch(key)) if database else ():
            if self._refuting_case(Case(self._problem, _decoded(entry))):
                return
            database.delete(key, entry)

        def test(draw: Draw) -> None:
            choices = Choices(draw)
            # Hypothesis starts with many examples that are all zeros after their first draw.
            if choices.seed and not any(choices.made[key] for key in SEED_KEYS[1:]):
                return
            case = Case(self._problem, choices)
            if (refuting := self._refuting_case(case)) and database:
                database.save(key, _encoded(refuting.choices))
            if self._is_finished():
                raise _Finished

        _explore(test, self._most_cases * _DRAWS_PER_CASE, zlib.crc32(key) + (seed << 32))
        if result.counterexample is None:
            self._conclude()

    def _refuting_case(self, drawn: Case) -> Case | None:
        result = self._result
        result.generated += 1
        case, trial = self._explorer.attempt(drawn)
        if trial is None:
            self._obstacles.append(_Obstacle(case.stage, case.backend_at_fault, case.reason))
            return None
        failure = trial.first_failure(input_sets(case)) if trial.fired else None
        if trial.elements or failure:
            result.fired += 1
        else:
            self._obstacles.append(_Obstacle(case.stage, False, trial.obstacle or trial.refusal()))
        if failure is None:
            return None
        result.status, result.counterexample = Status.REFUTED, shrunk(trial, failure)
        return case

    def _is_finished(self) -> bool:
        result = self._result
        if result.counterexample or result.generated >= self._most_cases:
            return True
        is_hopeless = self._is_unsupported() and len(self._last_obstacles()) >= _REFUSALS_TO_GIVE_UP
        return result.fired >= self._examples or is_hopeless

    def _last_obstacles(self) -> list[_Obstacle]:
        """What stopped the cases that came furthest."""
        furthest = max((each.stage for each in self._obstacles), default=None)
        return [each for each in self._obstacles if each.stage == furthest]

    def _is_unsupported(self) -> bool:
        last = self._last_obstacles()
        return not self._result.fired and 2 * sum(each.is_backends for each in last) > len(last)

    def _conclude(self) -> None:
        result = self._result
        if result.fired >= max(self._examples * _LEAST_SHARE, min(self._examples, _LEAST_FIRED)):
            result.status = Status.PASSED
            return
        result.status = Status.UNSUPPORTED if self._is_unsupported() else Status.UNTESTED
        reasons = Counter(each.reason for each in self._last_obstacles())
        result.reason = max(reasons, key=reasons.__getitem__, default="its cases are all alike")


def _database() -> Any:
    from hypothesis import settings

    return settings.get_profile("default").database


def _explore(test: Callable[[Draw], None], count: int, seed: int) -> None:
    import hypothesis
    from hypothesis import strategies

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
    @hypothesis.given(strategies.randoms(use_true_random=False))
    def explore(drawn: Random) -> None:
        test(drawn.randrange)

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
