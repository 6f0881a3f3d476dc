"""Checks rewrites one by one, by running what each removes against what it adds."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from rewritelang.authoring.sites import Site
from rewritelang.backends.base import Backend, CannotRun, Runner
from rewritelang.engine.change import BRANCHING, Change
from rewritelang.graph import Node, Value, dtypes
from rewritelang.verify import memory
from rewritelang.verify.activations import Activations
from rewritelang.verify.compare import Difference, compare, is_float, is_telling
from rewritelang.verify.findings import Mismatch, TrustedSites, UncheckedSite, Verification
from rewritelang.verify.inputs import Arrays, CannotGuess, generated
from rewritelang.verify.region import Region
from rewritelang.verify.sizes import SizeChooser, Sizes, evaluated, recorded_sizes

# A site may deviate this many times as much as a last-place change of its inputs moves it.
_ROUNDINGS_ALLOWED = 16


class _Verdict(NamedTuple):
    """At most one of the reasons is set, and then there is no difference."""

    difference: Difference = Difference()
    unchecked: str = ""
    broken: str = ""  # why the replacement can't run, though what it replaces can


def blame(backend: Backend, change: Change, what: str) -> Mismatch:
    site = _site_of(backend, change)
    rule = change.rule
    who = f"rule '{rule.name}' ({rule.span})" if rule else f"the engine's step '{change.name}'"
    return Mismatch(f"{who} is wrong at node {site}: {what}", change.name, site.node)


def _site_of(backend: Backend, change: Change) -> Site:
    return Site.of(backend, change.root.origin if change.old else next(iter(change.matched)))


class SiteChecker:
    """Observes a run of the engine, and raises `Mismatch` at the first bad rewrite.

    Each site is checked just before it is made, so nothing of it has to be kept. With the
    model's `inputs`, sites are run on the arrays that reach them; otherwise on made-up ones.
    """

    def __init__(
        self, backend: Backend, found: Verification, inputs: Arrays | None, only_trusted: bool
    ) -> None:
        self._backend = backend
        self._found = found
        self._activations = None if inputs is None else Activations(backend, inputs)
        self._only_trusted = only_trusted
        self._verdicts: dict[Hashable, _Verdict] = {}
        self.steps = 0
        self.rounded_steps: set[int] = set()  # the ones that agree, though not bit for bit
        self.trusted_cannot_run = False

    def observe(self, change: Change) -> None:
        self.steps += 1
        trusted = "trusted" in _assumptions(change)
        if not change.old or (self._only_trusted and not trusted):
            return
        difference, unchecked, broken = self._verdict(change)
        if unchecked or (broken and trusted):
            self.trusted_cannot_run |= trusted
            reason = unchecked or f"the replacement can't be run: {broken}"
            node = _site_of(self._backend, change).node
            self._found.unchecked.append(UncheckedSite(change.name, node, reason))
        elif trusted:
            sites = self._found.trusted.setdefault(change.name, TrustedSites())
            sites.sites += 1
            sites.deviation = max(sites.deviation, difference.deviation)
        elif broken:
            hint = "; if only your own runtime has it, say `assume trusted`" * bool(change.rule)
            raise blame(self._backend, change, f"the replacement can't be run: {broken}{hint}")
        elif not difference.agrees:
            raise blame(self._backend, change, difference.detail)
        else:
            self._found.sites_checked += 1
            if difference.deviation or "finite" in _assumptions(change):
                self.rounded_steps.add(self.steps)

    def _verdict(self, change: Change) -> _Verdict:
        if change.name == BRANCHING:
            return _Verdict(unchecked="the branch's nodes are moved as they are")
        region = Region(change)
        has_data = any(value.contents is None for value in region.inputs)
        in_main_graph = change.graph is self._backend.graphs[0]
        if self._activations and change.rule and has_data and in_main_graph:
            verdict = _Trial(self._backend, region).on_activations(self._activations)
            if not verdict.unchecked:
                return verdict
        if (key := region.key()) not in self._verdicts or key is None:
            self._verdicts[key] = _Trial(self._backend, region).on_generated_inputs()
        return self._verdicts[key]


def _assumptions(change: Change) -> Collection[str]:
    return change.rule.assumptions if change.rule else ("rounding",)


class _Trial:
    def __init__(self, backend: Backend, region: Region) -> None:
        self._backend = backend
        self._region = region
        self._assumptions = _assumptions(region.change)
        self._old, self._new = region.change.old, region.change.new

    @cached_property
    def _before(self) -> Runner:
        """Gives the replaced values, and then the inner ones with sizes on record."""
        return self._runner(self._region.before, [*self._old, *self._region.sized])

    @cached_property
    def _after(self) -> Runner:
        return self._runner(self._region.after, self._new)

    def _runner(self, nodes: list[Node], outputs: Sequence[Value]) -> Runner:
        inputs = self._region.inputs
        if nodes or not all(value.const or value in inputs for value in outputs):
            return memory.watched(partial(self._backend.fragment, inputs, nodes, outputs))
        return lambda arrays: [
            value.const.array() if value.const else arrays[inputs.index(value)] for value in outputs
        ]

    def on_activations(self, activations: Activations) -> _Verdict:
        try:
            arrays = activations.of(self._region.inputs)
            expected = self._before(arrays)[: len(self._old)]
        except CannotRun as reason:
            return _Verdict(unchecked=str(reason))
        activations.keep(self._new, expected)
        return self._judge(arrays, expected)

    def on_generated_inputs(self) -> _Verdict:
        try:
            verdicts = [self._judge(*case) for case in self._cases()]
        except (CannotGuess, CannotRun) as reason:
            return _Verdict(unchecked=str(reason))
        except MemoryError as error:
            return _Verdict(unchecked=memory.complaint(error))
        return max(verdicts, key=lambda each: (each.broken, each.difference.excess))

    def _cases(self) -> Iterator[tuple[Arrays, Arrays]]:
        """For either draw, the first inputs that the old side accepts, with its outputs."""
        inputs, run = self._region.inputs, self._before
        chooser = SizeChooser(inputs, self._region.before)
        is_fixed = not inputs or all(0 in (value.shape or ()) for value in self._old)
        failure: Exception | None = CannotGuess("no made-up inputs fit it and give finite results")
        for draw in (0,) if is_fixed else (0, 1):
            for sizes, arrays in generated(inputs, self._region.computed, chooser, draw):
                try:
                    outputs = run(arrays)
                except CannotRun as reason:
                    failure = failure and reason
                    continue
                recorded = zip([*self._old, *self._region.sized], outputs)
                if all(_is_as_recorded(value, array, sizes) for value, array in recorded):
                    yield arrays, (expected := outputs[: len(self._old)])
                    if is_fixed or is_telling(expected):
                        failure = None
                        break
        if failure:
            raise failure

    def _judge(self, arrays: Arrays, expected: Arrays) -> _Verdict:
        try:
            found = self._after(arrays)
        except CannotRun as reason:
            return _Verdict(broken=str(reason))
        rounds = "rounding" in self._assumptions
        tolerance = self._region.loosest_tolerance() if rounds else 0.0
        difference = compare(expected, found, self._assumptions, tolerance)
        if rounds and not difference.agrees and np.isfinite(difference.deviation):
            tolerance = max(tolerance, _ROUNDINGS_ALLOWED * self._sensitivity(arrays, expected))
            difference = compare(expected, found, self._assumptions, tolerance)
        return _Verdict(difference)

    def _sensitivity(self, arrays: Arrays, expected: Arrays) -> float:
        """How far the old side's own outputs move when its inputs are rounded otherwise."""
        random = np.random.default_rng(0)

        def nudged(array: np.ndarray) -> np.ndarray:
            if not is_float(array):
                return array
            last_place = 2.0 ** (1 - dtypes.PRECISION_BITS[dtypes.from_numpy(array.dtype)])
            factors = 1 - last_place * random.integers(0, 3, array.shape)
            return np.asarray(array * factors).astype(array.dtype)

        try:
            moved = self._before(list(map(nudged, arrays)))[: len(expected)]
        except CannotRun:
            return 0.0
        deviation = compare(expected, moved).deviation
        return deviation if np.isfinite(deviation) else 0.0


def _is_as_recorded(value: Value, array: np.ndarray, sizes: Sizes) -> bool:
    """If not, these inputs can't occur in the model, and a rule may have relied on that."""
    if value.shape is None:  # perhaps no array at all
        return True
    found = [*array.shape, *(() if value.contents is None else array.flat)]
    return all(evaluated(dim, sizes) in (None, n) for dim, n in zip(recorded_sizes(value), found))
