"""Applies a rule once to a real model, and runs the model before and after."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rewritelang.backends.base import Backend, CannotRun, Runner
from rewritelang.engine.driver import rewrite, survey
from rewritelang.engine.reading import read
from rewritelang.engine.run import Options
from rewritelang.fuzz.case import Case
from rewritelang.fuzz.custom import Operators
from rewritelang.fuzz.interpreter import Arrays, Interpreter, Undefined, Unspecified
from rewritelang.fuzz.judge import Judge


class Failure(NamedTuple):
    reason: str
    inputs: Arrays
    before: Arrays
    after: Arrays


class Trial:
    """`compared` counts the input sets that were judged; `obstacle` says why one wasn't."""

    def __init__(self, case: Case, model: Any) -> None:
        self.case = case
        self.compared = 0
        self.obstacle = ""
        problem = case.problem
        self._backend = problem.target.open(model)
        outcome = rewrite(self._backend, [problem.rule], Options(rule_limit=1))
        self.fired = bool(outcome.counts)
        self._runners: dict[bool, Runner] = {}
        if self.fired:
            self._rewritten = interpreter_of(self._backend, problem.operators)
            rounding = "rounding" in problem.rule.assumptions
            self._judge = Judge(case.interpreter, self._rewritten, rounding, case.sketch.slack)

    def refusal(self) -> str:
        """Why the rule didn't fire."""
        attempts = list(survey(self._backend, self.case.problem.rule))
        if refusal := next((each.refusal for each in attempts if each.refusal), None):
            return str(refusal)
        misses = [each.miss for each in attempts if each.miss]
        if not misses:
            return "the pattern is folded or merged away before rules run"
        span = max(misses, key=lambda miss: miss.progress).span
        return f"{span}: `{span.text}` doesn't match or hold"

    def first_failure(self, input_sets: Iterable[Arrays]) -> Failure | None:
        return next(filter(None, map(self.failure, input_sets)), None)

    def failure(self, inputs: Arrays) -> Failure | None:
        try:
            self.case.interpreter.as_typed(inputs, "finite" in self.case.problem.rule.assumptions)
            before = self._run(True, inputs)
        except (Undefined, CannotRun) as obstacle:
            self.obstacle = f"the original doesn't run: {obstacle}"
            return None
        self.compared += 1
        try:
            if self._rewritten.divides_integers:  # by zero, that would kill this process
                with contextlib.suppress(Unspecified):
                    self._rewritten.as_typed(inputs)
            after = self._run(False, inputs)
        except (Undefined, CannotRun) as fault:
            return Failure(f"the rewritten model doesn't run: {fault}", inputs, before, [])
        try:
            reason = self._judge.difference(inputs, before, after)
        except (Undefined, CannotRun) as obstacle:
            self.compared -= 1
            self.obstacle = f"there is no reference result: {obstacle}"
            return None
        return Failure(reason, inputs, before, after) if reason else None

    def _run(self, original: bool, inputs: Arrays) -> list[np.ndarray]:
        if original not in self._runners:
            self._runners[original] = self._runner(original)
        return self._runners[original](inputs)

    def _runner(self, original: bool) -> Runner:
        interpreter = self.case.interpreter if original else self._rewritten
        if not interpreter.has_custom_operator:
            return self._backend.runner(original)
        if original:
            interpreter = interpreter_of(self._backend.reopen(), self.case.problem.operators)
        return partial(interpreter.run, step=interpreter.on_backend)


def interpreter_of(backend: Backend, operators: Operators) -> Interpreter:
    graph = backend.graphs[0]
    for node in graph.ordered():
        if node.stale:
            read(backend, graph, node)
    return Interpreter(backend, graph, operators)
