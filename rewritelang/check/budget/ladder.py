"""Which form to take at which site, for a given sum of squared errors: a knapsack, by greed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Form(NamedTuple):
    """`gain` is in seconds or in bytes. `cost` is what it adds to the outputs' squared error."""

    rule: str
    gain: float
    cost: float


EXACT = Form("", 0.0, 0.0)


@dataclass(eq=False)
class Candidate:
    """A site, with the forms that gain something there. `covers` are the places of its nodes."""

    place: int
    name: str
    covers: frozenset[int]
    forms: list[Form]


class Step(NamedTuple):
    site: Candidate
    before: Form
    after: Form

    @property
    def price(self) -> float:
        return (self.after.cost - self.before.cost) / (self.after.gain - self.before.gain)


Choice = dict[Candidate, Form]


class Ladder:
    """Each step gives one site its next coarser form. The cheapest for their gain come first."""

    def __init__(self, sites: Sequence[Candidate]) -> None:
        steps = [step for site in sites for step in _steps(site)]
        self._steps = sorted(steps, key=lambda step: step.price)

    def climb(self, allowance: float) -> Iterator[Step]:
        """A step that doesn't fit is passed over, for smaller ones that do."""
        taken: Choice = {}
        covered: set[int] = set()
        for step in self._steps:
            site, before = step.site, taken.get(step.site, EXACT)
            is_free = site in taken or covered.isdisjoint(site.covers)
            if is_free and (cost := step.after.cost - before.cost) <= allowance:
                allowance -= cost
                taken[site] = step.after
                covered |= site.covers
                yield Step(site, before, step.after)

    def within(self, allowance: float) -> Choice:
        return {step.site: step.after for step in self.climb(allowance)}


def _steps(site: Candidate) -> Iterator[Step]:
    """Along the lower hull of its forms, so that each step costs more than the one before."""
    current = EXACT
    while better := [Step(site, current, f) for f in site.forms if f.gain > current.gain]:
        yield (step := min(better, key=lambda each: (each.price, -each.after.gain)))
        current = step.after


def cost_of(choice: Choice) -> float:
    return sum(form.cost for form in choice.values())


def gain_of(choice: Choice) -> float:
    return sum(form.gain for form in choice.values())
