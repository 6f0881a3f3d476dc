"""Makes a failing case small and its numbers plain, and writes it down."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rewritelang.check.fuzz.case import Case
from rewritelang.check.fuzz.generate.choices import Choices
from rewritelang.check.fuzz.generate.inputs import input_sets
from rewritelang.check.fuzz.interpreter import Arrays
from rewritelang.check.fuzz.report import Counterexample
from rewritelang.check.fuzz.transforms import TransformTrial, trial_of
from rewritelang.check.fuzz.trial import Failure, Trial
from rewritelang.check.fuzz.writing import example_line, graph_lines, tensor_text
from rewritelang.ir import Constant, Refused, Sym, Unknown, Value

_MOST_MODELS = 40
_MOST_RUNS = 80


def shrunk(trial: Trial, failure: Failure) -> Counterexample:
    trial, failure = _with_simpler_choices(trial, _with_plainer_inputs(trial, failure))
    trial, failure = _with_plainer_constants(trial, failure)
    found = counterexample(trial.case, _with_plainer_inputs(trial, failure))
    if isinstance(trial, TransformTrial):
        return replace(found, example="", transformed=trial.result_lines())
    return found


def counterexample(case: Case, failure: Failure) -> Counterexample:
    sketch, rule = case.sketch, case.problem.rule
    arrays = dict(zip(sketch.graph.inputs, failure.inputs))
    arrays |= {value: value.const.array() for value in _named_constants(case) if value.const}
    tensors = {value.name: tensor_text(array, value) for value, array in arrays.items()}
    opset = sketch.variant if sketch.target.setting == "opset" else None
    return Counterexample(
        failure.reason,
        f"{sketch.target.setting} {sketch.variant}",
        graph_lines(sketch.backend, sketch.graph, rule.native_calls.values()),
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
            if case.reason:
                continue
            if _outline(case) == _outline(trial.case):
                choices.made[key] = index
                continue
            if _bulk(case) > _bulk(trial.case) or case.write().reason:
                continue
            if (models := models + 1) > _MOST_MODELS:
                return trial, failure
            simpler = trial_of(case)
            if found := simpler.first_failure(_carried_over(failure.inputs, case)):
                trial, failure = simpler, found
    return trial, failure


def _carried_over(inputs: Arrays, case: Case) -> Arrays:
    """The numbers that failed, from the first that isn't 0, in the shapes of another case."""
    arrays = next(input_sets(case.left))
    for index, old in enumerate(inputs[: len(arrays)]):
        if old.size:
            numbers = np.roll(old.reshape(-1), -np.argmax(old != 0))
            with np.errstate(all="ignore"):
                arrays[index] = np.resize(numbers, arrays[index].shape).astype(arrays[index].dtype)
    return arrays


def _outline(case: Case) -> Any:
    """Many choices turn out to make no difference."""
    graph = case.sketch.graph
    constants = [value.const.array().tobytes() for value in graph.constants() if value.const]
    types = [str(value.type) for value in (*graph.inputs, *graph.constants())]
    return case.sketch.variant, graph_lines(case.sketch.backend, graph), types, constants


def _bulk(case: Case) -> int:
    constants = sum(value.const.size for value in _named_constants(case) if value.const)
    return constants + sum(array.size for array in next(input_sets(case.left)))


def _with_plainer_constants(trial: Trial, failure: Failure) -> tuple[Trial, Failure]:
    case = trial.case
    for value in _named_constants(case):
        kept = value.const
        assert kept is not None
        for array in _plainer(kept.array()):
            value.const = Constant.of(array)
            with contextlib.suppress(Refused, Unknown):
                case.model = case.sketch.model()
                plainer = trial_of(case)
                if plainer.fired and (found := plainer.failure(failure.inputs)):
                    trial, failure = plainer, found
                    break
            value.const = kept
    return trial, failure


def _with_plainer_inputs(trial: Trial, failure: Failure) -> Failure:
    values, runs = trial.case.sketch.graph.inputs, 0

    def attempt(candidates: Iterable[Arrays]) -> None:
        nonlocal failure, runs
        for inputs in candidates:
            if (runs := runs + 1) > _MOST_RUNS:
                return
            if found := trial.failure(inputs):
                failure = found
                return

    def plainer(index: int, place: slice) -> None:
        before, (array, *after) = failure.inputs[:index], failure.inputs[index:]
        attempt([*before, each, *after] for each in _plainer(array, place))

    for symbol in dict.fromkeys(n for value in values for n in value.dims if isinstance(n, Sym)):
        attempt(_shorter(values, failure.inputs, symbol))
    for parts in (1, 2, 4, 16):
        for index, array in enumerate(failure.inputs):
            step = -(-array.size // parts) or 1
            for start in range(0, array.size, step) if parts < 4 * array.size else ():
                plainer(index, slice(start, start + step))
    return failure


def _shorter(values: list[Value], inputs: Arrays, symbol: Sym) -> Iterator[Arrays]:
    """The inputs with one or two places left of a dynamic size."""
    size = max(n for v, x in zip(values, inputs) for s, n in zip(v.dims, x.shape) if s == symbol)
    for length in range(1, min(size, 3)):
        for start in range(min(size - length + 1, 8)):
            kept = slice(start, start + length)
            yield [
                np.array(array[tuple(kept if n == symbol else slice(None) for n in value.dims)])
                for value, array in zip(values, inputs)
            ]


def _plainer(array: np.ndarray, place: slice = slice(None)) -> Iterator[np.ndarray]:
    """Copies with plainer numbers in a stretch of the elements, the plainest first."""
    part = array.reshape(-1)[place]
    options: list[Any] = [0, 1, *part[: part.size > 8]]
    if array.dtype.kind == "f":
        with np.errstate(all="ignore"):
            options += [np.where(abs(part) < 100, part.round(n), part) for n in (0, 1)]
    for option in options:
        plainer = array.copy()
        plainer.reshape(-1)[place] = option
        if plainer.tobytes() == array.tobytes():
            return
        yield plainer
