"""Tests someone's function from model to model in place of the rule."""

from typing import Any

from rewritelang.backends import backend_name, is_location
from rewritelang.check.fuzz.case import Case
from rewritelang.check.fuzz.interpreter import Arrays
from rewritelang.check.fuzz.trial import Failure, Trial
from rewritelang.check.fuzz.writing import graph_lines
from rewritelang.errors import InputError
from rewritelang.ir import Value
from rewritelang.ir.backend import Backend
from rewritelang.ir.semantics import Runner


def trial_of(case: Case) -> Trial:
    return TransformTrial(case) if case.problem.transform else Trial(case)


class TransformTrial(Trial):
    """Each model counts as fired, since a transform may leave any as it is."""

    _fault = ""

    def _rewritten_backend(self) -> Backend:
        problem = self.case.problem
        assert problem.transform is not None
        given = self.case.sketch.model()  # a copy of its own, which it may change
        try:
            result = problem.transform(given)
        except Exception as failure:  # someone else's code may raise anything
            self._fault = f"the transform raised {failure!r}"
            return self._backend
        result = given if result is None else result
        _require_model(result, problem.target.name)
        try:
            self._result = problem.target.backend_class().open(result)
        except InputError as fault:
            self._fault = f"the transform's result can't be read: {fault}"
            return self._backend
        wanted = [value.name for value in self.case.sketch.graph.inputs]
        self._names = [value.name for value in self._result.graphs[0].inputs]
        if not {*self._names} <= {*wanted}:
            if len(self._names) != len(wanted):
                self._fault = f"the inputs were {wanted} and are {self._names}"
                return self._backend
            self._names = wanted  # they were only renamed
        return self._result

    def _prepare(self, rewritten: Backend) -> None:
        """It may have dropped or reordered inputs, which are therefore matched by name."""
        super()._prepare(rewritten)
        if not self._fault:
            named = dict(zip(self._names, rewritten.graphs[0].inputs))
            self._rewritten.inputs = [
                named.get(v.name) or Value() for v in self.case.sketch.graph.inputs
            ]

    def result_lines(self) -> list[str]:
        return [] if self._fault else graph_lines(self._result, self._result.graphs[0])

    def _compare(self, inputs: Arrays, before: Arrays) -> Failure | None:
        if self._fault:
            return Failure(self._fault, inputs, before, [])
        return super()._compare(inputs, before)

    def _new_runner(self, original: bool) -> Runner:
        if original or self._rewritten.has_custom_operator:
            return super()._new_runner(original)
        run = self._result.runner(original=True)
        places = list(map(self._rewritten.inputs.index, self._result.graphs[0].inputs))
        return lambda inputs: run([inputs[place] for place in places])


def _require_model(result: Any, backend: str) -> None:
    try:
        fits = not is_location(result) and backend_name(result) == backend
    except InputError:
        fits = False
    if not fits:
        raise InputError(
            f"the transform has to return a model for {backend}, not {type(result).__name__}"
        )
