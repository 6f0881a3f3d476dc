"""Checks rewrites one by one, by running what each removes against what it adds."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from rewritelang.authoring.sites import Site
from rewritelang.backends.base import Backend, CannotRun, Runner
from rewritelang.engine.change import BRANCHING, Change
from rewritelang.graph import dtypes
from rewritelang.verify.activations import Activations
from rewritelang.verify.compare import Difference, compare, is_float, is_telling
from rewritelang.verify.findings import Mismatch, TrustedSites, UncheckedSite, Verification
from rewritelang.verify.inputs import Arrays, CannotGuess, generated
from rewritelang.verify.region import Region
from rewritelang.verify.sizes import SizeChooser, Sizes, evaluated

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
        self._change = region.change
        self._assumptions = _assumptions(region.change)
        self._runners: dict[bool, Runner] = {}

    def on_activations(self, activations: Activations) -> _Verdict:
        try:
            arrays = activations.of(self._region.inputs)
            expected = self._run(arrays, before=True)
        except CannotRun as reason:
            return _Verdict(unchecked=str(reason))
        activations.keep(self._change.new, expected)
        return self._judge(arrays, expected)

    def on_generated_inputs(self) -> _Verdict:
        try:
            verdicts = [self._judge(*case) for case in self._cases()]
        except (CannotGuess, CannotRun) as reason:
            return _Verdict(unchecked=str(reason))
        return max(verdicts, key=lambda each: (each.broken, each.difference.excess))

    def _cases(self) -> Iterator[tuple[Arrays, Arrays]]:
        """For either draw, the first inputs that the old side accepts, with its outputs."""
        inputs = self._region.inputs
        chooser = SizeChooser(inputs, self._region.before)
        failure: Exception | None = CannotGuess("no made-up inputs give it a finite result")
        for draw in (0, 1) if inputs else (0,):
            for sizes, arrays in generated(inputs, chooser, draw, whole_model=False):
                try:
                    expected = self._run(arrays, before=True)
                except CannotRun as reason:
                    if not self._runners:
                        raise
                    failure = failure and reason
                    continue
                if self._has_recorded_shapes(expected, sizes):
                    yield arrays, expected
                    if is_telling(expected) or not inputs:
                        failure = None
                        break
        if failure:
            raise failure

    def _has_recorded_shapes(self, outputs: Arrays, sizes: Sizes) -> bool:
        """If not, these inputs can't occur in the model, and a rule may have relied on that."""
        return all(
            evaluated(dim, sizes) in (None, size)
            for value, array in zip(self._change.old, outputs)
            for dim, size in zip(value.shape or (), array.shape)
        )

    def _run(self, arrays: Arrays, before: bool) -> Arrays:
        region, change = self._region, self._change
        nodes, outputs = (region.before, change.old) if before else (region.after, change.new)
        if not nodes:
            given = dict(zip(region.inputs, arrays))
            return [value.const.array() if value.const else given[value] for value in outputs]
        if before not in self._runners:
            self._runners[before] = self._backend.fragment(region.inputs, nodes, outputs)
        return self._runners[before](arrays)

    def _judge(self, arrays: Arrays, expected: Arrays) -> _Verdict:
        try:
            found = self._run(arrays, before=False)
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
            moved = compare(expected, self._run(list(map(nudged, arrays)), before=True)).deviation
        except CannotRun:
            return 0.0
        return moved if np.isfinite(moved) else 0.0
