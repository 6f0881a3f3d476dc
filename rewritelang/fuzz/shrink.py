"""Makes a failing case small and its numbers plain, and writes it down."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from rewritelang.fuzz.choices import Choices
from rewritelang.fuzz.inputs import input_sets
from rewritelang.fuzz.report import Counterexample
from rewritelang.fuzz.search import Case, Stage
from rewritelang.fuzz.trial import Failure, Trial
from rewritelang.fuzz.writing import example_line, graph_lines, tensor_text
from rewritelang.graph import Constant, Refused, Unknown, Value

_MOST_MODELS = 60
_MOST_RUNS = 60
_SINGLE_ELEMENTS = 12


def shrunk(trial: Trial, failure: Failure) -> Counterexample:
    trial, failure = _with_simpler_choices(trial, failure)
    trial, failure = _with_plainer_constants(trial, failure)
    return counterexample(trial.case, _with_plainer_inputs(trial, failure))


def counterexample(case: Case, failure: Failure) -> Counterexample:
    sketch, rule = case.sketch, case.problem.rule
    arrays = dict(zip(sketch.graph.inputs, failure.inputs))
    arrays |= {value: value.const.array() for value in _named_constants(case) if value.const}
    tensors = {value.name: tensor_text(array, value) for value, array in arrays.items()}
    opset = sketch.variant if sketch.target.setting == "opset" else None
    return Counterexample(
        failure.reason,
        f"{sketch.target.setting} {sketch.variant}",
        graph_lines(sketch.graph),
        tensors,
        [tensor_text(each) for each in failure.before],
        [tensor_text(each) for each in failure.after],
        example_line(rule, case.left.bindings, tensors, opset),
    )


def _named_constants(case: Case) -> list[Value]:
    return [value for value in case.sketch.graph.constants() if value.name]


def _with_simpler_choices(trial: Trial, failure: Failure) -> tuple[Trial, Failure]:
    models = 0
    for index in (0, 1, 0):
        for key in dict.fromkeys(trial.case.choices.asked):
            choices = trial.case.choices
            if choices.made.get(key, 0) <= index or key not in choices.asked:
                continue
            made = choices.made | {key: index}
            case = Case(trial.case.problem, Choices(lambda _: 0, made, choices.forced))
            if case.stage is not Stage.DONE or _bulk(case) > _bulk(trial.case):
                continue
            if (models := models + 1) > _MOST_MODELS:
                return trial, failure
            simpler = Trial(case, case.model)
            if simpler.fired and (found := simpler.first_failure(input_sets(case))):
                trial, failure = simpler, found
    return trial, failure


def _bulk(case: Case) -> int:
    constants = sum(value.const.size for value in _named_constants(case) if value.const)
    return constants + sum(array.size for array in next(input_sets(case)))


def _with_plainer_constants(trial: Trial, failure: Failure) -> tuple[Trial, Failure]:
    case = trial.case
    for value in _named_constants(case):
        kept = value.const
        assert kept is not None
        for array in _plainer(kept.array()):
            value.const = Constant.of(array)
            try:
                plainer = Trial(case, case.sketch.model())
            except (Refused, Unknown):
                plainer = None
            if plainer and plainer.fired and (found := plainer.failure(failure.inputs)):
                trial, failure = plainer, found
                break
            value.const = kept
    return trial, failure


def _with_plainer_inputs(trial: Trial, failure: Failure) -> Failure:
    runs = 0

    def attempt(index: int, arrays: Iterator[np.ndarray]) -> None:
        nonlocal failure, runs
        for array in arrays:
            if (runs := runs + 1) > _MOST_RUNS:
                return
            inputs = [*failure.inputs[:index], array, *failure.inputs[index + 1 :]]
            if found := trial.failure(inputs):
                failure = found
                return

    for index, array in enumerate(failure.inputs):
        attempt(index, _plainer(array))
    for index, array in enumerate(failure.inputs):
        for place in list(np.ndindex(array.shape))[:_SINGLE_ELEMENTS]:
            attempt(index, _plainer(failure.inputs[index], place))
    return failure


def _plainer(array: np.ndarray, place: Any = ...) -> Iterator[np.ndarray]:
    """Copies with plainer numbers in the given place, the plainest first."""
    part = array[place]
    options = [0, 1]
    if array.dtype.kind == "f":
        with np.errstate(all="ignore"):
            options += [np.where(abs(part) < 1000, part.round(n), part) for n in (0, 1)]
    for option in options:
        plainer = array.copy()
        plainer[place] = option
        if plainer.tobytes() == array.tobytes():
            return
        yield plainer
