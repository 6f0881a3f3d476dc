"""Applies a rule once to a real model, and runs the model before and after."""

import contextlib
from functools import cache, cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from rewritelang.check.budget.sweep import Sweep
from rewritelang.check.fuzz import border, closeness
from rewritelang.check.fuzz.case import Case
from rewritelang.check.fuzz.domain import attends_to_non_finite, require_in_domain
from rewritelang.check.fuzz.generate.inputs import input_sets
from rewritelang.check.fuzz.interpreter import Arrays, Interpreter, MayCrash, Operators, Undefined
from rewritelang.check.fuzz.judge import Judge
from rewritelang.check.verify.isolation import CAN_FORK, GaveUp, isolated
from rewritelang.ir import Value
from rewritelang.ir.backend import Backend
from rewritelang.ir.lifting import lift
from rewritelang.ir.observation import Question, stand_in
from rewritelang.ir.semantics import CannotRun, Runner
from rewritelang.rewrite.driver import rewrite, survey
from rewritelang.rewrite.offers import take_last
from rewritelang.rewrite.run import Options


class Failure(NamedTuple):
    reason: str
    inputs: Arrays
    before: Arrays
    after: Arrays


class Trial:
    """`compared` counts the input sets that were judged, and `elements` those of their roots.

    A case that became no model gives a trial that hasn't `fired`.
    """

    def __init__(self, case: Case) -> None:
        self.case = case
        self.fired = False
        self.compared = self.elements = 0
        self._obstacle = case.reason
        if case.model is None:
            return
        if probe := case.problem.probe:
            self.fired = probe(case, case.model)
            return
        self._backend = case.sketch.open(case.model)
        self._runner = cache(self._new_runner)
        self._stored = cache(lambda: interpreter_of(self._backend.reopen(), case.problem.operators))
        if rewritten := self._rewritten_backend():
            self.fired = True
            self._prepare(rewritten)

    def _rewritten_backend(self) -> Backend | None:
        if self.case.problem.rule.edits_border:
            editor = border.edited(self.case.left, self._backend)
            held = editor.outcome.held.tally()
            self._obstacle = str(held[0].refusal) if held else "it doesn't fire on the model"
            return editor.opened() if editor.outcome.counts else None
        options = Options(rule_limit=1, choose=partial(take_last, observer=self._observe))
        outcome = rewrite(self._backend, [self.case.problem.rule], options)
        return self._backend if outcome.counts else None

    def _prepare(self, rewritten: Backend) -> None:
        case = self.case
        self._rewritten = interpreter_of(rewritten, case.problem.operators)
        rounding = "rounding" in case.problem.rule.assumptions
        self._judge = Judge(
            case.interpreter, self._rewritten, rounding, case.sketch.slack, self._stored
        )

    def _observe(self, value: Value, question: Question) -> np.ndarray:
        """An approximation sees the ordinary data that it will be judged on."""
        with contextlib.suppress(CannotRun):
            if self.case.problem.runs:
                return question.answer([lane[0] for lane in self._ordinary.lanes([value])])
        return stand_in(value, question)

    @cached_property
    def _ordinary(self) -> Sweep:
        sets = list(input_sets(self.case.left, closeness.MOST_POOLED_RUNS))
        return Sweep(self._backend, sets, lambda _: None)

    def obstacle(self) -> str:
        """Why the rule didn't fire, or the last set of inputs added nothing."""
        if self._obstacle or self.case.model is None:
            return self._obstacle
        attempts = list(survey(self._backend, self.case.problem.rule))
        if refusal := next((each.refusal for each in attempts if each.refusal), None):
            return str(refusal)
        misses = [each.miss for each in attempts if each.miss]
        if not misses:
            return "the pattern is folded or merged away before rules run"
        span = max(misses, key=lambda miss: miss.progress).span
        return f"{span}: `{span.text}` doesn't match or hold"

    def first_failure(self, *favoured: Arrays) -> Failure | None:
        """On the given inputs, and then on the case's own."""
        if self.fired and self.case.problem.rule.edits_border:
            return self.failure(next(input_sets(self.case.left)))
        sets = chain(favoured, input_sets(self.case.left)) if self.fired else ()
        return next(filter(None, map(self.failure, sets)), None) or self._beyond_bound()

    def _beyond_bound(self) -> Failure | None:
        """Of a rule that approximates, the error over enough ordinary data."""
        if (bound := self.case.problem.rule.close) is None or not self.elements:
            return None
        tried: list[Failure] = []
        for inputs in input_sets(self.case.left, closeness.MOST_POOLED_RUNS):
            if (before := self.original_results(inputs)) is not None:
                if (run := self._rewritten_run(inputs, before)).reason:
                    return run
                tried.append(run)
                if closeness.suffice(bound, inputs, _results(tried)):
                    break
        if not tried:
            self.compared = self.elements = 0
            return None
        if not (reason := closeness.excess(bound, _results(tried))):
            return None
        # Where the runtime departs from the definitions, the rule is held to those.
        with contextlib.suppress(Undefined, CannotRun):
            defined = [(self.case.interpreter.as_typed(run.inputs), run.after) for run in tried]
            if not closeness.excess(bound, defined):
                return None
        return tried[0]._replace(reason=reason)

    def original_results(self, inputs: Arrays) -> Arrays | None:
        """None for inputs on which the rule is held to nothing."""
        try:
            require_in_domain(self.case.problem.rule, self.case.interpreter, inputs)
            return self._runner(True)(inputs)
        except (Undefined, CannotRun) as obstacle:
            self._obstacle = f"the original doesn't run: {obstacle}"
            return None

    def _adapter_failure(self, inputs: Arrays) -> Failure | None:
        try:
            reason, self.elements = border.adapter_fault(self.case.left, self._rewritten)
        except Undefined as obstacle:
            self._obstacle = f"there is no reference result: {obstacle}"
            return None
        self.compared, self._obstacle = 1, "its results are empty"
        return Failure(reason, inputs, [], []) if reason else None

    def failure(self, inputs: Arrays) -> Failure | None:
        if self.case.problem.rule.edits_border:
            return self._adapter_failure(inputs)
        if (before := self.original_results(inputs)) is None:
            return None
        try:
            failure = self._compare(inputs, before)
        except (Undefined, CannotRun) as obstacle:
            self._obstacle = f"there is no reference result: {obstacle}"
            return None
        if failure and self._is_unspecified(failure):
            return None
        self.compared += 1
        self.elements += sum(each.size for each in before[: len({*self.case.left.roots})])
        self._obstacle = "its results are empty"
        return failure

    def _is_unspecified(self, failure: Failure) -> bool:
        """A fusion may spread a NaN among the queries, keys or values, but never lose one."""
        if attends_to_non_finite(self.case.interpreter, failure.inputs):
            return True
        if not failure.after or not attends_to_non_finite(self._rewritten, failure.inputs):
            return False
        pairs = zip(failure.before, failure.after)
        return all(
            a.shape == b.shape and (np.isfinite(a) >= np.isfinite(b)).all() for a, b in pairs
        )

    def _rewritten_run(self, inputs: Arrays, before: Arrays) -> Failure:
        """Its reason is empty if the rewritten model runs."""
        try:
            return Failure("", inputs, before, self._rewritten_results(inputs, before))
        except (Undefined, CannotRun, GaveUp) as fault:
            return Failure(f"the rewritten model doesn't run: {fault}", inputs, before, [])

    def _rewritten_results(self, inputs: Arrays, before: Arrays) -> Arrays:
        try:
            if self._rewritten.may_crash:
                self._rewritten.as_typed(inputs)
        except Undefined as fault:
            # An empty result has no element to be undefined.
            may_run = isinstance(fault, MayCrash) or not any(each.size for each in before)
            if not (may_run and CAN_FORK):
                raise
            return isolated(self._backend, lambda _: self._new_runner(False)(inputs), None, None)
        return self._runner(False)(inputs)

    def _compare(self, inputs: Arrays, before: Arrays) -> Failure | None:
        if (run := self._rewritten_run(inputs, before)).reason:
            return run
        after = run.after
        if self.case.problem.rule.close:
            reason = closeness.lost_finiteness(self._rewritten.nodes, inputs, before, after)
            return run._replace(reason=reason) if reason else None
        reason = self._judge.difference(inputs, before, after)
        if not reason and (stepwise := self._each_step_in_half(inputs)):
            after, reason = stepwise, self._judge.difference(inputs, before, stepwise)
            reason = reason and f"with each step in f16, {reason}"
        return Failure(reason, inputs, before, after) if reason else None

    def _each_step_in_half(self, inputs: Arrays) -> Arrays | None:
        """On the CPU onnxruntime keeps float32 between steps, which hides what a GPU would do."""
        inner = (value for node in self._rewritten.nodes[:-1] for value in node.outputs)
        hides = self._backend.widens_half and any(value.dtype == "f16" for value in inner)
        with contextlib.suppress(CannotRun):
            if hides and self._judge.rounding:
                return self._rewritten.run(inputs, self._rewritten.on_backend)
        return None

    def _new_runner(self, original: bool) -> Runner:
        interpreter = self.case.interpreter if original else self._rewritten
        if not interpreter.has_custom_operator:
            return self._backend.runner(original)
        if original:
            interpreter = self._stored()
        return partial(interpreter.run, step=interpreter.on_backend)


def _results(runs: list[Failure]) -> list[tuple[Arrays, Arrays]]:
    return [(run.before, run.after) for run in runs]


def interpreter_of(backend: Backend, operators: Operators) -> Interpreter:
    graph = backend.graphs[0]
    for node in graph.ordered():
        if node.stale:
            lift(backend, graph, node)
    return Interpreter(backend, graph, operators)
