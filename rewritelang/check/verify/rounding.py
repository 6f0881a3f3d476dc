"""Finds out whether rounding explains a difference between two whole models.

Two experiments give the evidence. *Nudging* moves the original's values by a last place wherever a
rewrite may round otherwise, which shows how far rounding alone moves its outputs. *Pinning* gives
both models the original's values at the discontinuous nodes, so that neither can take another step
there; what each computes up to those nodes, and from them on, then has to agree.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from rewritelang.check.verify.compare import (
    TOLERANCES,
    Difference,
    compare,
    differences,
    flattened,
    is_float,
)
from rewritelang.check.verify.fragments import Fragment
from rewritelang.check.verify.inputs import Arrays
from rewritelang.check.verify.isolation import supervised
from rewritelang.check.verify.site_run import last_place
from rewritelang.check.verify.whole import Case
from rewritelang.ir import Effect, Graph, Node, Refused, Unknown, Value, dtypes
from rewritelang.ir.backend import Backend
from rewritelang.ir.builder import Builder
from rewritelang.ir.index import exists
from rewritelang.ir.semantics import CannotRun
from rewritelang.ir.traits import Trait
from rewritelang.rewrite.sites import Site, all_nodes

_NOISE_ALLOWED = 4  # times what nudging does to the original
_NUDGES = 3  # runs: at random, all up, and all down


class Explanation(NamedTuple):
    """`step` is where rounding becomes a whole step. Without one, the model magnifies it smoothly:
    nudges move the original by `noise`. If `is_slight`, the outputs keep half their precision."""

    step: Site | None = None
    noise: float | None = None
    is_slight: bool = False


class Rounding:
    """Made before `result` is rewritten, so that it can follow the original's values."""

    def __init__(self, result: Backend) -> None:
        self._result = result
        self._nodes = [node for _, node in all_nodes(result)]
        self._in_functions = [node for graph in result.graphs[1:] for node in graph.nodes]
        bodies = (body for top in result.graphs for body in top.walk() if body is not top)
        self._in_bodies = [node for body in bodies for node in body.nodes]
        self._operands = {node: node.operands() for node in result.graphs[0].ordered()}

    def explain(
        self, case: Case, found: Arrays, rounded: Collection[Node], functions_agree: bool
    ) -> Explanation | None:
        """`found` are the result's outputs, and `rounded` the nodes that may round otherwise."""
        if not rounded:
            return None
        # A step that can't be pinned makes noise that would cover unrelated mistakes.
        is_smooth = not any(map(_is_discontinuous, self._in_bodies)) and (
            functions_agree or not any(map(_is_discontinuous, self._in_functions))
        )
        if pins := self._pins():
            try:
                own = self._agrees_when_pinned(case, found, pins, rounded if is_smooth else ())
                if own is None:
                    return None
                if step := self._first_step(case, pins, own):
                    return Explanation(step)
            except CannotRun:
                is_smooth = False
        noise = _noise_that_covers(case.expected, found, partial(self._nudged_run, case, rounded))
        is_slight = all(
            each.agrees or each.deviation * each.excess <= 1  # within the tolerance's square root
            for each in differences(case.expected, found)
        )
        if noise is None or not (is_smooth or is_slight):
            return None
        return Explanation(None, noise, is_slight)

    def _pins(self) -> list[Value]:
        """The floats that discontinuous nodes read; for those that are gone, the ones before."""
        stack = [
            v for node, read in self._operands.items() if _is_discontinuous(node) for v in read
        ]
        seen: set[Value] = set()
        pins: dict[Value, Value] = {}
        while stack:
            value = stack.pop()
            node, heir = value.producer, value.current()
            if node is None or value in seen or value.dtype not in dtypes.FLOATS:
                continue
            seen.add(value)
            if not (exists(heir) and heir.users):
                stack += self._operands[node]
            elif value.is_tensor and not node.effects & Effect.NO_MATCH:
                pins.setdefault(heir, value)
        return list(pins.values())

    def _agrees_when_pinned(
        self, case: Case, found: Arrays, pins: list[Value], rounded: Collection[Node]
    ) -> tuple[Arrays, Arrays] | None:
        """If so, what the original and the result compute for the pins."""
        original = self._original()
        twins = original.twins(pins)
        expected = _run_pinned(original.backend, [], twins, case.inputs)
        inputs = [*case.inputs, *expected[: len(pins)]]
        heirs = [value.current() for value in pins]
        pinned = _run_pinned(self._result, heirs, heirs, inputs)
        # The graphs stand in for files, so they have to give what those gave.
        for backend, outputs in ((original.backend, case.expected), (self._result, found)):
            if not compare(outputs, supervised(backend.runner)(case.inputs)).agrees:
                return None

        def nudged_run(round_: int) -> Arrays:
            nudged = self._nudged(rounded, round_)
            values = [value.current() for value in nudged.twins(pins)]
            return _run_pinned(nudged.backend, values, values, inputs)

        count = len(expected) - len(pins)  # a file also gives the state that it mutates

        def nudged_state(round_: int) -> Arrays:
            return self._nudged_run(case, rounded, round_)[count:]

        if (
            _noise_that_covers(expected, pinned, nudged_run) is None
            or _noise_that_covers(case.expected[count:], found[count:], nudged_state) is None
        ):
            return None
        return expected[: len(pins)], pinned[: len(pins)]

    def _first_step(
        self, case: Case, pins: list[Value], computed: tuple[Arrays, Arrays]
    ) -> Site | None:
        """The first discontinuous node that tells the result's values from the original's."""
        original = self._original()
        nodes = [node for node in self._operands if _is_discontinuous(node)]
        values = [value for node in nodes for value in node.outputs if value.dtype]
        twins = original.twins(pins), original.twins(values)
        runs = [_run_pinned(original.backend, *twins, [*case.inputs, *each]) for each in computed]
        for value, a, b in zip(values, *runs):
            # A node of which nothing is known may just pass the last digits on.
            if node := value.producer:
                tolerance = 0.0 if node.op and not node.outputs[1:] else TOLERANCES["f32"]
                if not compare([a], [b], tolerance=tolerance).agrees:
                    return Site.of(self._result, node)
        # What a traced call gives as a tuple can't be shown, but the model's integers can.
        hidden = [node for node in nodes if not all(value.dtype for value in node.outputs)]
        has_stepped = hidden and np.isinf(compare(runs[0], runs[1], ["rounding"]).deviation)
        return Site.of(self._result, hidden[0]) if has_stepped else None

    def _nudged_run(self, case: Case, rounded: Collection[Node], round_: int) -> Arrays:
        return supervised(self._nudged(rounded, round_).backend.runner)(case.inputs)

    def _original(self) -> _Copy:
        return _Copy(self._result.reopen(), self._nodes)

    def _nudged(self, rounded: Collection[Node], round_: int) -> _Copy:
        copy, signs = self._original(), random.Random(0)
        for node in rounded:
            graph, twin = copy.places[node]
            for value in twin.outputs:
                sign = (signs.choice((1, -1)), 1, -1)[round_]
                if value.dtype in dtypes.FLOATS and value.is_tensor and value.users:
                    _scale(copy.backend, graph, value, 1 + sign * last_place(value.dtype))
        return copy


class _Copy:
    """The original's graphs once more, with the dtypes that rewriting `nodes` has found."""

    def __init__(self, backend: Backend, nodes: Sequence[Node]) -> None:
        self.backend = backend
        self.places = dict(zip(nodes, all_nodes(backend), strict=True))
        self._twins: dict[Value, Value] = {}
        for node, (_, twin) in self.places.items():
            for typed, value in zip(node.outputs, twin.outputs):
                self._twins[typed] = value
                value.dtype = value.dtype or typed.dtype

    def twins(self, values: Sequence[Value]) -> list[Value]:
        return [self._twins[value] for value in values]


def _is_discontinuous(node: Node) -> bool:
    """Any node may be, of which nothing is known."""
    if node.op is None or (node.outputs[1:] and not node.op.multiple):  # or it gives indices too
        return True
    if Trait.CONVERTS in node.op.traits:
        return not dtypes.holds(node.args[1], node.args[0].dtype or "")
    return Trait.DISCONTINUOUS in node.op.traits


def _scale(backend: Backend, graph: Graph, value: Value, factor: float) -> None:
    assert value.producer is not None
    builder = Builder(backend, graph, fold=False)
    builder.position = value.producer.position
    with suppress(Refused, Unknown):  # the runtime can't multiply this dtype
        graph.redirect(value, builder.apply("mul", value, factor))
        for node in builder.nodes:
            graph.insert(node)


def _run_pinned(
    backend: Backend, pins: Sequence[Value], shown: Sequence[Value], arrays: Arrays
) -> Arrays:
    """Gives the `shown` values, then the outputs. Nodes read the last `arrays` for the `pins`."""
    graph = backend.graphs[0]
    stand_ins = {value: Value(value.dtype, value.shape) for value in pins}
    users = {node: node.inputs for value in pins for node in value.users if node.live}
    try:
        for node, inputs in users.items():
            node.inputs = [each and stand_ins.get(each, each) for each in inputs]
        given = [*graph.inputs, *stand_ins.values()]
        return Fragment(backend, given, graph.ordered(), [*shown, *graph.outputs]).run(arrays)
    finally:
        for node, inputs in users.items():
            node.inputs = inputs


def _noise_that_covers(
    expected: Arrays, found: Arrays, nudged_run: Callable[[int], Arrays]
) -> float | None:
    """How far nudges move the original, if that is about as far as `found` is, in each output."""
    expected, found = flattened(expected), flattened(found)
    unexplained = [i for i, each in enumerate(_differences(expected, found)) if not each.agrees]
    noise = 0.0
    for round_ in range(_NUDGES) if unexplained and len(found) == len(expected) else ():
        try:
            moved = flattened(nudged_run(round_))
        except CannotRun:
            continue
        for place in unexplained[:] if len(moved) == len(expected) else ():
            a, b, nudged = expected[place], found[place], moved[place]
            if is_float(a) and a.shape == b.shape == nudged.shape:
                # Where a nudge decides whether there is a number at all, any result will do.
                is_stable = np.isfinite(a) == np.isfinite(nudged)
                found[place], nudged = (np.where(is_stable, each, a) for each in (b, nudged))
                own, difference = _differences([a, a], [nudged, found[place]])
                if difference.agrees or _covers(own, difference):
                    unexplained.remove(place)
                    noise = max(noise, own.deviation)
        if not unexplained:
            break
    return None if unexplained else noise


def _differences(expected: Arrays, found: Arrays) -> list[Difference]:
    return differences(expected, found, ["rounding"])


def _covers(noise: Difference, difference: Difference) -> bool:
    """The mean counts too, so that a few sensitive elements don't excuse all the others."""
    return (
        difference.deviation <= _NOISE_ALLOWED * noise.deviation
        and difference.mean <= _NOISE_ALLOWED * noise.mean
    )
