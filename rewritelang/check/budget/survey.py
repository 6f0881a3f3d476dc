"""Measures every form of every site, in one sweep through the model."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from rewritelang.check.budget import timing
from rewritelang.check.budget.ladder import Candidate, Choice, Form
from rewritelang.check.budget.sensitivity import AMPLITUDE, Probes, local_error
from rewritelang.check.budget.sweep import Sweep
from rewritelang.check.verify.fragments import Fragment
from rewritelang.check.verify.inputs import Arrays
from rewritelang.check.verify.isolation import Progress
from rewritelang.check.verify.region import sides_of
from rewritelang.ir import Value, dtypes
from rewritelang.ir.observation import Question
from rewritelang.ir.semantics import CannotRun, Runner
from rewritelang.rewrite.change import Change
from rewritelang.rewrite.offers import Offers, Selection
from rewritelang.rewrite.sites import Site

_TIMING_EFFORT = 0.01  # seconds for each form, at one site of each shape
_LEAST_GAIN = 0.05  # of the site's time or size; less may be noise
_TIE = 0.025
_TOKEN_GAIN = 1e-9


class Data(NamedTuple):
    """The inputs to measure errors and observe on, to time on, and to probe the effects on."""

    choosing: list[Arrays]
    timed: list[Arrays]
    probed: Arrays


@dataclass
class _Offer:
    change: Change
    before: Fragment
    after: Fragment

    @cached_property
    def run(self) -> Runner:
        return _tuned(self.after)


class _Measured(NamedTuple):
    """`form` has the site's own error as its cost. `probed` are its results in the probed lane."""

    form: Form
    probed: Arrays


class Surveyed(NamedTuple):
    """All that outlasts a survey, so that its graph can be freed."""

    sites: list[Candidate]
    observations: dict[Hashable, np.ndarray]

    def selection(self, choice: Choice) -> Selection | None:
        forms = {site.place: form.rule for site, form in choice.items()}
        return Selection(forms, self.observations) if forms else None


class Survey:
    """Rules that are `wanted` count as gaining in any case."""

    def __init__(self, offers: Offers, data: Data, smallest: bool, wanted: Collection[str]) -> None:
        self._offers = offers
        self._smallest = smallest
        self._wanted = wanted
        self._places = {node: place for place, node in enumerate(offers.nodes)}
        self._probes = Probes(len(offers.rules))
        plain = list(
            {id(each): each for each in (data.probed, *data.choosing, *data.timed)}.values()
        )
        lane_of = {id(arrays): lane for lane, arrays in enumerate(plain)}
        self._choosing = [lane_of[id(each)] for each in data.choosing]
        self._timed = [lane_of[id(each)] for each in data.timed]
        self._first_probe = len(plain)
        lanes = [*plain, *[data.probed] * self._probes.count]
        self._sweep = Sweep(offers.backend, lanes, self._note_output)
        self._gains: dict[Hashable, float] = {}
        self._probed: list[tuple[Candidate, int, float]] = []  # with column and squared noise
        self._sites: dict[int, tuple[Candidate, set[str]]] = {}  # with the rules that match
        self._observations: dict[Hashable, np.ndarray] = {}

    def run(self, progress: Progress) -> Surveyed:
        offers = self._offers
        for column, (place, rules) in enumerate(offers.rules.items()):
            progress("measuring each site", column, len(offers.rules))
            for _, peers in groupby(rules, attrgetter("priority")):
                changes = [offers.form(place, rule, self._observe) for rule in peers]
                if forms := [each for each in changes if each and _gives_floats(each)]:
                    self._survey_site(place, column, [f for f in forms if f.old == forms[0].old])
                    break
        self._sweep.finish()
        effects = self._probes.effects([column for _, column, _ in self._probed])
        for (site, _, noise), effect in zip(self._probed, effects.tolist()):
            site.forms = [form._replace(cost=form.cost * effect / noise) for form in site.forms]
        return Surveyed([site for site, _ in self._sites.values()], self._observations)

    def _note_output(self, lanes: Arrays) -> None:
        self._probes.note_output(lanes[0], lanes[self._first_probe :])

    def _observe(self, value: Value, question: Question) -> np.ndarray:
        if (key := self._offers.key(value, question)) not in self._observations:
            lanes = self._sweep.lanes([value])
            self._observations[key] = question.answer([lanes[lane][0] for lane in self._choosing])
        return self._observations[key]

    def _survey_site(self, place: int, column: int, changes: Sequence[Change]) -> None:
        backend, old = self._offers.backend, changes[0].old
        sides = [sides_of(backend, change) for change in changes]
        inputs = list(dict.fromkeys(value for before, _ in sides for value in before.inputs))
        self._sweep.lanes(inputs)
        self._sweep.release(keep=inputs)
        exact = self._sweep.lanes(old)
        forms = [_Offer(change, *pair) for change, pair in zip(changes, sides)]
        gains = _gains(list(map(_bytes, changes))) if self._smallest else self._seconds_saved(forms)
        measured = []
        for form, gain in zip(forms, gains):
            if gain := gain or _TOKEN_GAIN * (form.change.name in self._wanted):
                with suppress(CannotRun):  # a form that the runtime refuses is no choice
                    measured += self._measure(form, gain, exact)
        covers = frozenset(self._places[node] for change in changes for node in change.dying)
        site = Site.of(backend, changes[0].root)
        candidate = Candidate(place, str(site), covers, [each.form for each in measured])
        self._enter(candidate, {change.name for change in changes})
        if inexact := sorted((m for m in measured if m.form.cost), key=lambda m: m.form.cost):
            typical = inexact[len(inexact) // 2]
            if 0 < (size := local_error(exact[0], typical.probed)) < math.inf:
                self._disturb(old, column, exact[0], typical.probed, AMPLITUDE / math.sqrt(size))
                noise = typical.form.cost * AMPLITUDE**2 / size
                self._probed.append((candidate, column, noise))

    def _enter(self, site: Candidate, rules: set[str]) -> None:
        """A match gives way to a wider one of the same rules, as a conv to one with its ReLU."""
        for place in site.covers & self._sites.keys():
            inner, own = self._sites[place]
            if own <= rules and inner.covers < site.covers and (site.forms or not inner.forms):
                del self._sites[place]
        self._sites[site.place] = site, rules

    def _seconds_saved(self, forms: Sequence[_Offer]) -> list[float]:
        """Timed at the first site of each shape, all in turns, so that all meet the same noise."""
        keys = [_timing_key(form, self._timed_inputs(form)) for form in forms]
        contestants: dict[Hashable, tuple[Runner, list[Arrays]]] = {}
        pairs: dict[Hashable, Hashable] = {}
        for key, form in zip(keys, forms):
            if key not in self._gains:
                self._gains[key], cases = 0, self._timed_inputs(form)
                with suppress(CannotRun):
                    form.run(cases[0])
                    if (side := (*form.before.inputs, *form.before.nodes)) not in contestants:
                        contestants[side] = _tuned(form.before), cases
                    contestants[key], pairs[key] = (form.run, cases), side
        found = dict(zip(contestants, timing.seconds(list(contestants.values()), _TIMING_EFFORT)))
        gains = _gains([(found[side], found[key]) for key, side in pairs.items()])
        self._gains.update(zip(pairs, gains))
        return [self._gains[key] for key in keys]

    def _timed_inputs(self, form: _Offer) -> list[Arrays]:
        lanes = self._sweep.lanes(form.before.inputs)
        return [lanes[lane] for lane in self._timed]

    def _measure(self, form: _Offer, gain: float, exact: list[Arrays]) -> list[_Measured]:
        lanes = self._sweep.lanes(form.after.inputs)
        found = {lane: form.run(lanes[lane]) for lane in dict.fromkeys([0, *self._choosing])}
        error = float(np.mean([local_error(exact[lane], found[lane]) for lane in self._choosing]))
        return [_Measured(Form(form.change.name, gain, error), found[0])] * math.isfinite(error)

    def _disturb(
        self, values: Sequence[Value], column: int, exact: Arrays, rough: Arrays, scale: float
    ) -> None:
        """Adds a form's own error, scaled down, since its shape decides how it travels."""
        for value, a, b in zip(values, exact, rough):
            with np.errstate(invalid="ignore"):
                error = np.where(np.isfinite(a), b.astype(np.float32) - a.astype(np.float32), 0)
            error *= scale
            for probe, sign in enumerate(self._probes.signs[:, column]):
                if sign:
                    self._sweep.add(value, self._first_probe + probe, error if sign > 0 else -error)


def _gives_floats(change: Change) -> bool:
    return all(value.dtype in dtypes.FLOATS for value in change.old)


def _tuned(part: Fragment) -> Runner:
    if not part.nodes:
        return part.run
    return part.backend.fragment(part.inputs, part.nodes, part.outputs, tuned=True)


def _timing_key(form: _Offer, cases: Sequence[Arrays]) -> Hashable:
    """Layers repeat, and their weights don't change their speed."""
    calls = (
        (node.kind, node.attrs, *(value.type for value in node.operands() if value.const))
        for node in form.before.nodes
    )
    types = ((each.dtype, each.shape) for arrays in cases for each in arrays)
    return form.change.name, *calls, *types


def _bytes(change: Change) -> tuple[float, float]:
    """Before and after. A weight that several sites read counts as a share in each."""
    read = {value for node in change.dying for value in node.operands()} - change.used.keys()
    freed = sum(value.const.nbytes / len(value.users) for value in read if value.const)
    return freed, sum(change.gained_bytes())


def _gains(costs: Sequence[tuple[float, float]]) -> list[float]:
    """From each form's cost before and after. Close ones count as equal, so that errors decide."""
    gains, level = [0.0] * len(costs), math.inf
    for place in sorted(range(len(costs)), key=lambda i: costs[i][1] - costs[i][0]):
        before, after = costs[place]
        if (saved := before - after) > _LEAST_GAIN * before:
            gains[place] = level = level if level - saved < _TIE * before else saved
    return gains
