"""Runs the original model whole, for outputs to hold the result to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

from rewritelang.backends.base import Backend, CannotRun, Runner
from rewritelang.errors import InputError
from rewritelang.graph import Graph, Value, dims, dtypes
from rewritelang.verify import memory
from rewritelang.verify.compare import is_telling, type_of
from rewritelang.verify.inputs import Arrays, CannotGuess, generated, roles_of
from rewritelang.verify.sizes import SizeChooser, recorded_sizes


class Case(NamedTuple):
    source: Literal["generated", "given", "example"]
    inputs: Arrays
    expected: Arrays

    def described(self, graph: Graph) -> dict[str, str]:
        return {value.name: str(type_of(array)) for value, array in zip(graph.inputs, self.inputs)}


def original_cases(
    backend: Backend, given: Sequence[Arrays], computed: Sequence[Value] = ()
) -> list[Case]:
    """At least one, or else `CannotRun` or `MemoryError`.

    The backend's graphs, and the values that were `computed` in the original, have been typed by a
    rewrite.
    """
    graphs = (inner for top in backend.graphs for inner in top.walk())
    memory.require_room_for_weights(
        sum(v.const.nbytes for graph in graphs for v in graph.constants() if v.const)
    )
    memory.require_room(computed, {})
    run = memory.watched(partial(backend.runner, original=True))
    try:
        cases = [Case("given", arrays, run(arrays)) for arrays in given]
        return cases or _made_up(backend, run, computed)
    except CannotRun as reason:
        if given:
            raise InputError(f"the original model rejects the given inputs: {reason}") from None
        raise


def _made_up(backend: Backend, run: Runner, computed: Sequence[Value]) -> list[Case]:
    graph = backend.graphs[0]
    chooser = SizeChooser(graph.inputs, graph.nodes)
    # With static sizes and float data, a second run would take the very same path.
    varies = any(
        v.dtype not in dtypes.FLOATS or not dims.is_static(recorded_sizes(v)) for v in graph.inputs
    )
    samples = backend.sample_inputs()
    roles = roles_of(graph.inputs, samples)
    reasons: list[str] = []

    def first_accepted(
        source: Literal["generated", "example"], tries: Iterator[Arrays]
    ) -> list[Case]:
        accepted: list[Case] = []
        for arrays in tries:
            try:
                accepted.append(Case(source, arrays, run(arrays)))
            except CannotRun as reason:
                reasons.append(f"it rejects made-up inputs ({reason})")
            if accepted and is_telling(accepted[-1].expected):
                return accepted[-1:]
            if accepted[2:]:
                break
        return accepted[:1]

    cases: list[Case] = []
    draws = (0, 1) if varies else (0,)
    try:
        for draw in draws:
            tries = generated(graph.inputs, computed, chooser, draw, roles)
            cases += first_accepted("generated", (arrays for _, arrays in tries))
    except CannotGuess as reason:
        reasons.append(str(reason))
    if len(cases) < len(draws) and samples is not None:
        cases += first_accepted("example", iter([samples]))
    if not cases:
        reason_text = reasons[0] if reasons else "no sizes fit its inputs"
        raise CannotRun(f"{reason_text}; give it some with --inputs")
    return cases
