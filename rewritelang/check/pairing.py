"""Runs two models of which neither need come from the other, on the same inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rewritelang.check.budget.timing import seconds
from rewritelang.check.error import output_error
from rewritelang.check.verify.compare import TOLERANCES, compare, flattened, telling, type_of
from rewritelang.check.verify.findings import listed
from rewritelang.check.verify.inputs import Arrays, Given, given_arrays
from rewritelang.check.verify.isolation import GaveUp, isolated, supervised
from rewritelang.check.verify.whole import original_cases
from rewritelang.errors import InputError
from rewritelang.ir import Node, Sym, dtypes
from rewritelang.ir.backend import Backend
from rewritelang.ir.semantics import CannotRun

_ELEMENT_FACTOR = 10  # a single element may be this much further off than the whole
_TIMING_SECONDS = 1.0
_ORDINALS = "first", "second"


class Comparison(NamedTuple):
    ok: bool
    error: float
    deviation: float
    note: str
    inputs: list[str]
    seconds: tuple[float, float] | None = None


def paired(first: Sequence[str], second: Sequence[str]) -> dict[str, str]:
    """Equal names go together, and the others in order if there are as many on both sides."""
    left, right = [n for n in first if n not in second], [n for n in second if n not in first]
    in_order = dict(zip(left, right)) if len(left) == len(right) else {}
    return {name: name for name in first if name in second} | in_order


def compare_models(
    models: Sequence[Backend],
    nodes: Sequence[Sequence[Node]],
    given: Sequence[Given],
    max_error: float | None,
    times: bool,
) -> Comparison:
    """`nodes` are those that each model came with, typed. Raises `InputError`."""

    def work(_: Any) -> Comparison:
        try:
            return _compare(models, nodes, given, max_error, times)
        except MemoryError:
            raise InputError("there isn't enough memory to run both models") from None

    demanding = min(models, key=lambda model: (model.prepare_fork(), -model.weight_bytes()))
    try:
        return isolated(demanding, work, None, None)
    except GaveUp as reason:
        raise InputError(f"the models can't be run: {reason}") from None


def _compare(
    models: Sequence[Backend],
    nodes: Sequence[Sequence[Node]],
    given: Sequence[Given],
    max_error: float | None,
    times: bool,
) -> Comparison:
    lead = min((0, 1), key=lambda side: _freedom(models[side]))
    leader, follower = models[lead], models[1 - lead]
    arrays = [_given(each, leader, follower) for each in given]
    try:
        cases = original_cases(leader, arrays, nodes[lead])
    except CannotRun as reason:
        raise InputError(f"the {_ORDINALS[lead]} model can't be run: {reason}") from None
    feeds = [[case.inputs for case in cases]] * 2
    outputs = [[case.expected for case in cases]] * 2
    try:
        feeds[1 - lead] = [_for_other(case.inputs, leader, follower) for case in cases]
        run = supervised(partial(follower.runner, original=True))
        outputs[1 - lead] = list(map(run, feeds[1 - lead]))
    except (CannotRun, InputError) as reason:
        return _apart(f"the {_ORDINALS[1 - lead]} model fails on the other's inputs: {reason}")
    first, second = (each.output_names() for each in models)
    partners = paired(first, second)
    if missing := [name for name in first if name not in partners]:
        return _apart(f"the second model has no output '{missing[0]}'")
    places = [second.index(partners[name]) for name in first]
    # What follows the outputs is state that a run has changed.
    found = [[*(each[i] for i in places), *each[len(second) :]] for each in outputs[1]]
    described = [f"{c.source} inputs ({listed(c.described(leader.graphs[0]))})" for c in cases]
    comparison = Comparison(*_judged(outputs[0], found, max_error), described)
    if times:
        runners = (supervised(partial(each.runner, original=True, tuned=True)) for each in models)
        contestants = [(run, own[:1]) for run, own in zip(runners, feeds)]
        one, other = seconds(contestants, _TIMING_SECONDS)
        return comparison._replace(seconds=(one, other))
    return comparison


def _freedom(model: Backend) -> tuple[int, int]:
    """Inputs are made for the model that has the most of them, and then the fewest free sizes."""
    shapes = [value.shape for value in model.graphs[0].inputs]
    free = (99 if shape is None else sum(isinstance(n, Sym) for n in shape) for shape in shapes)
    return -len(shapes), sum(free)


def _given(given: Given, leader: Backend, follower: Backend) -> Arrays:
    try:
        return given_arrays(given, leader.graphs[0].inputs)
    except InputError as misfit:
        try:
            return _for_other(given_arrays(given, follower.graphs[0].inputs), follower, leader)
        except InputError:
            raise misfit from None


def _for_other(arrays: Arrays, own: Backend, other: Backend) -> Arrays:
    names, wanted = [value.name for value in own.graphs[0].inputs], other.graphs[0].inputs
    partners = paired(names, [value.name for value in wanted])
    return given_arrays({partners[n]: x for n, x in zip(names, arrays) if n in partners}, wanted)


def _apart(note: str) -> Comparison:
    return Comparison(False, math.inf, math.inf, note, [])


def _judged(
    expected: Sequence[Arrays], found: Sequence[Arrays], max_error: float | None
) -> tuple[bool, float, float, str]:
    firsts, seconds = flattened(expected), flattened(found)
    if len(firsts) != len(seconds):
        return False, math.inf, math.inf, "they give or change different numbers of tensors"
    if not any(telling(firsts)):
        raise InputError("the outputs are empty or not finite here; give other --inputs")
    error = deviation = excess = 0.0
    for a, b in zip(firsts, seconds):
        own = output_error(a, b)
        tolerance = max(TOLERANCES.get(type_of(each).dtype or "", 0) for each in (a, b))
        first, second = _in_one_dtype(a, b)
        apart = compare([first], [second]).deviation
        worst = max(own, apart / _ELEMENT_FACTOR)
        excess = max(excess, worst / tolerance if tolerance else math.inf if worst else 0)
        error, deviation = max(error, own), max(deviation, apart)
    ok = excess <= 1 if max_error is None else error <= max_error
    limit = "what rounding explains" if max_error is None else f"--max-error {max_error:g}"
    return ok, error, deviation, f"the outputs are {'within' if ok else 'beyond'} {limit}"


def _in_one_dtype(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    for kind, widest in ((dtypes.FLOATS, np.float64), (dtypes.INTEGERS, np.int64)):
        if a.dtype != b.dtype and all(type_of(each).dtype in kind for each in (a, b)):
            return a.astype(widest), b.astype(widest)
    return a, b
