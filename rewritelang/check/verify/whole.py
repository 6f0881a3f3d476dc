"""Runs the original model whole, for outputs to hold the result to."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

from rewritelang.check.verify import memory
from rewritelang.check.verify.compare import telling, type_of
from rewritelang.check.verify.findings import Source
from rewritelang.check.verify.inputs import Arrays, CannotGuess, MadeUp, generated, roles_of
from rewritelang.check.verify.isolation import (
    GaveUp,
    Task,
    TimedOut,
    can_isolate,
    supervised,
    usual_deadline,
)
from rewritelang.check.verify.sizes import SizeChooser
from rewritelang.errors import InputError
from rewritelang.ir import Graph, Node
from rewritelang.ir.backend import Backend
from rewritelang.ir.semantics import CannotRun, Runner
from rewritelang.rewrite.driver import rewrite

_MOST_UNTELLING = 3  # runs for one draw, in search of outputs that are finite and not empty
_WORTH_A_HEAD_START = 1 << 20  # bytes of weights; a smaller model runs faster than a process starts


class Case(NamedTuple):
    source: Source
    inputs: Arrays
    expected: Arrays

    def described(self, graph: Graph) -> dict[str, str]:
        return {value.name: str(type_of(array)) for value, array in zip(graph.inputs, self.inputs)}


def original_cases(backend: Backend, given: Sequence[Arrays], nodes: Sequence[Node]) -> list[Case]:
    """At least one, or else `CannotRun` or `MemoryError`.

    `nodes` are the original's, and have been typed by a rewrite.
    """
    memory.require_room_for_weights(backend.weight_bytes())
    memory.require_room((value for node in nodes for value in node.outputs), {})
    run = supervised(partial(backend.runner, original=True))
    if not given:
        return _Search(backend, run, nodes).cases()
    try:
        return [Case("given", arrays, run(arrays)) for arrays in given]
    except TimedOut:
        raise
    except CannotRun as reason:
        raise InputError(f"the original model rejects the given inputs: {reason}") from None


def head_start(
    backend: Backend, given: Sequence[Arrays], nodes: Sequence[Node], timeout: float | None
) -> Task[list[Case]] | None:
    """Runs the original in a child while the caller rewrites it, where that pays."""

    def work(_: object) -> list[Case]:
        rewrite(backend, [])  # for the types
        return original_cases(backend, given, nodes)

    if backend.weight_bytes() >= _WORTH_A_HEAD_START and can_isolate(backend):
        with suppress(GaveUp):
            return Task(work, timeout or usual_deadline(backend))
    return None


class _Search:
    """For inputs that the original accepts."""

    def __init__(self, backend: Backend, run: Runner, nodes: Sequence[Node]) -> None:
        self._inputs = backend.graphs[0].inputs
        self._samples = backend.sample_inputs()
        self._run = run
        self._nodes = nodes
        self._reasons: list[str] = []
        self._timeouts = 0

    def cases(self) -> list[Case]:
        inputs, samples = self._inputs, self._samples
        chooser, roles = SizeChooser(inputs, self._nodes), roles_of(inputs, samples)
        computed = [value for node in self._nodes for value in node.outputs]
        draws = (0, 1) if inputs else (0,)
        cases: list[Case] = []
        try:
            for draw in draws:
                cases += self._first_accepted(generated(inputs, computed, chooser, draw, roles))
        except CannotGuess as reason:
            self._reasons.append(str(reason))
        if len(cases) < len(draws) and samples is not None:
            cases += self._tried("example", samples)
        if not cases:
            reason_text = self._reasons[0] if self._reasons else "no sizes fit its inputs"
            raise CannotRun(f"{reason_text}; give it some with --inputs")
        return cases

    def _first_accepted(self, tries: Iterable[MadeUp]) -> list[Case]:
        accepted: list[Case] = []
        for _, arrays, tame in tries:
            # A loop that doesn't end may end on tame data, but hardly at other sizes.
            if self._timeouts > 1 or len(accepted) == _MOST_UNTELLING:
                break
            if tame or not self._timeouts:
                accepted += self._tried("generated", arrays)
            if accepted and all(telling(accepted[-1].expected)):
                break
        return sorted(accepted, key=lambda case: -sum(telling(case.expected)))[:1]

    def _tried(self, source: Literal["generated", "example"], arrays: Arrays) -> list[Case]:
        try:
            return [Case(source, arrays, self._run(arrays))]
        except CannotRun as reason:
            self._timeouts += isinstance(reason, TimedOut)
            self._reasons.append(f"it fails on made-up inputs ({reason})")
            return []
