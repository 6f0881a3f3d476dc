"""Runs the two sides of one site, and holds them to what the rule assumes."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rewritelang.check.verify import memory
from rewritelang.check.verify.activations import Activations
from rewritelang.check.verify.compare import (
    TOLERANCES,
    Difference,
    compare,
    flattened,
    is_float,
    telling,
)
from rewritelang.check.verify.fragments import Fragment
from rewritelang.check.verify.inputs import Arrays, CannotGuess, generated
from rewritelang.check.verify.sizes import SizeChooser, Sizes, evaluated, recorded_sizes
from rewritelang.ir import Node, Value, dims, dtypes
from rewritelang.ir.semantics import CannotRun
from rewritelang.ir.traits import Trait

# A site may deviate this many times as much as a last-place change of its inputs moves it.
_ROUNDINGS_ALLOWED = 16
_LAST_PLACES = 4  # by which one kernel may differ from itself on another layout


class Finding(NamedTuple):
    """At most one of the reasons is set, and then there is no difference."""

    difference: Difference = Difference()
    unchecked: str = ""
    broken: str = ""  # why the replacement can't run, though what it replaces can
    made_finite: bool = False  # `assume finite` was needed
    is_empty: bool = False  # there was no element to compare

    @property
    def fault(self) -> str:
        if self.broken:
            return f"the replacement can't be run: {self.broken}"
        return "" if self.difference.agrees else self.difference.detail


class SiteRun:
    """Unless `is_strict`, an exact rule may be off by as much as a kernel."""

    def __init__(
        self,
        before: Fragment,
        after: Fragment,
        assumptions: Collection[str],
        is_strict: bool = True,
    ) -> None:
        self._is_strict = is_strict
        self.before = before
        self._after = after
        self._assumptions = assumptions
        self._count = len(before.outputs)
        # Also the inner values whose recorded sizes hold for some inputs only.
        sized = (
            value
            for value in before.computed
            if value not in before.outputs and value.dtype in dtypes.COMPUTABLE
            if value.users and not dims.is_static(recorded_sizes(value))
        )
        self._probe = replace(before, outputs=[*before.outputs, *sized])

    @cached_property
    def key(self) -> Hashable | None:
        """Equal for trials that compute the very same; None for one with large weights."""
        keys = self.before.key(), self._after.key()
        return None if None in keys else (*keys, *sorted(self._assumptions))

    def on_activations(self, activations: Activations) -> Finding:
        try:
            arrays = activations.of(self.before.inputs)
            expected = self._probe.run(arrays)[: self._count]
            activations.keep(self._after.outputs, expected)
            is_empty = not any(np.size(each) for each in flattened(expected))
            return self._judge(arrays, expected)._replace(is_empty=is_empty)
        except CannotRun as reason:
            return Finding(unchecked=str(reason))
        except MemoryError as error:
            return Finding(unchecked=memory.complaint(error))

    def on_made_up_inputs(self) -> Finding:
        try:
            findings = [self._judge(*case) for case in self._cases()]
        except (CannotGuess, CannotRun) as reason:
            return Finding(unchecked=str(reason))
        except MemoryError as error:
            return Finding(unchecked=memory.complaint(error))
        return max(findings, key=lambda each: (each.broken, each.difference.excess))

    def _cases(self) -> Iterator[tuple[Arrays, Arrays]]:
        """For either draw, the first inputs that the old side accepts, with its outputs."""
        before, run = self.before, self._probe.run
        chooser = SizeChooser(before.inputs, before.nodes)
        computed = [*before.computed, *self._after.computed]
        is_fixed = not before.inputs or all(0 in (value.shape or ()) for value in before.outputs)
        failure: Exception | None = CannotGuess("no made-up inputs fit it and give finite results")
        for draw in (0,) if is_fixed else (0, 1):
            for sizes, arrays, _ in generated(before.inputs, computed, chooser, draw):
                try:
                    outputs = run(arrays)
                except CannotRun as reason:
                    failure = failure and reason
                    continue
                recorded = zip(self._probe.outputs, outputs)
                if all(_is_as_recorded(value, array, sizes) for value, array in recorded):
                    yield arrays, (expected := outputs[: self._count])
                    if is_fixed or any(telling(expected)):
                        failure = None
                        break
        if failure:
            raise failure

    def _judge(self, arrays: Arrays, expected: Arrays) -> Finding:
        try:
            found = self._after.run(arrays)
        except CannotRun as reason:
            return Finding(broken=str(reason))
        assumptions, tolerance = self._assumptions, self._tolerance()
        difference = compare(expected, found, assumptions, tolerance)
        if tolerance and not difference.agrees and np.isfinite(difference.deviation):
            tolerance = max(tolerance, _ROUNDINGS_ALLOWED * self._sensitivity(arrays, expected))
            difference = compare(expected, found, assumptions, tolerance)
        made_finite = "finite" in assumptions and np.isinf(compare(expected, found).deviation)
        return Finding(difference, made_finite=bool(made_finite))

    def _tolerance(self) -> float:
        """By the least precise float on either side. Exact arithmetic gets none."""
        values = (*self.before.computed, *self._after.computed, *self.before.outputs)
        floats = {value.dtype or "f32" for value in values}.intersection(dtypes.FLOATS)
        least_precise = min(floats, key=dtypes.PRECISION_BITS.__getitem__, default="f32")
        if "rounding" in self._assumptions:
            return TOLERANCES[least_precise]
        is_inexact = not self._is_strict or any(map(_is_inexact, self._after.nodes))
        return _LAST_PLACES * last_place(least_precise) * is_inexact

    def _sensitivity(self, arrays: Arrays, expected: Arrays) -> float:
        """How far the old side's own outputs move when its inputs are rounded otherwise."""
        random = np.random.default_rng(0)

        def nudged(array: np.ndarray) -> np.ndarray:
            if not is_float(array):
                return array
            steps = random.integers(0, 3, array.shape)
            factors = 1 - last_place(dtypes.from_numpy(array.dtype)) * steps
            return np.asarray(array * factors).astype(array.dtype)

        try:
            moved = self._probe.run(list(map(nudged, arrays)))[: len(expected)]
        except CannotRun:
            return 0.0
        deviation = compare(expected, moved).deviation
        return deviation if np.isfinite(deviation) else 0.0


def last_place(dtype: str) -> float:
    return 2.0 ** (1 - dtypes.PRECISION_BITS[dtype])


def _is_inexact(node: Node) -> bool:
    """onnxruntime computes neighbouring half-precision nodes in float32, without rounding."""
    is_half = any(value.dtype in ("f16", "bf16") for value in node.outputs)
    is_float = node.outputs[0].dtype in dtypes.FLOATS
    return node.op is None or is_half or (is_float and Trait.STEADY not in node.op.traits)


def _is_as_recorded(value: Value, array: np.ndarray, sizes: Sizes) -> bool:
    """If not, these inputs can't occur in the model, and a rule may have relied on that."""
    if value.shape is None:  # perhaps no array at all
        return True
    found = [*array.shape, *(() if value.contents is None else array.flat)]
    return all(evaluated(dim, sizes) in (None, n) for dim, n in zip(recorded_sizes(value), found))
