"""The phase whose rules only offer forms for a site; someone else chooses among them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from rewritelang.ir import Node, Refused, Unknown, Value
from rewritelang.ir.backend import Backend
from rewritelang.ir.observation import Observer, Question, stand_in
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.change import Change


class NeedsBudget(Refused):
    remedy = "--max-error E"

    def __init__(self) -> None:
        super().__init__("it approximates, so it waits for an error budget")


class Offers:
    """The nodes at which a rule of the phase may match, by their places in the graph.

    The same model and rules give the same places, so a choice can be made in one run of the
    engine and carried out in another.
    """

    def __init__(
        self,
        backend: Backend,
        candidates: Callable[[Node], list[Rule]],
        attempt: Callable[[Rule, Node, Observer], Change | Exception | None],
        take: Callable[[Change], None],
    ) -> None:
        self.backend, self.graph = backend, backend.graphs[0]
        self.take = take
        self._attempt = attempt
        self.nodes = self.graph.ordered()
        self.rules = {at: rules for at, n in enumerate(self.nodes) if (rules := candidates(n))}
        values = (*self.graph.inputs, *(value for node in self.nodes for value in node.outputs))
        self._numbers = {value: number for number, value in enumerate(values)}

    def form(self, place: int, rule: Rule, observer: Observer = stand_in) -> Change | None:
        """What the rule would do there, if it matches and the change is legal."""
        node = self.nodes[place]
        result = self._attempt(rule, node, observer) if node.live else None
        return result if isinstance(result, Change) else None

    def key(self, value: Value, question: Question) -> Hashable:
        """Names an observation in a way that outlasts this run."""
        if value not in self._numbers:
            raise Unknown("only the tensors that the model computes are observed")
        return self._numbers[value], question


@dataclass(frozen=True)
class Selection:
    """The rule to apply at each place, and what those rules read of the inputs."""

    forms: Mapping[int, str]
    observations: Mapping[Hashable, np.ndarray]

    def __call__(self, offers: Offers) -> None:
        observer = partial(self._observed, offers)
        # From the end, so that each site still has the operands with which it was measured.
        for place in sorted(self.forms, reverse=True):
            for rule in offers.rules.get(place, ()):
                if rule.name == self.forms[place] and (form := offers.form(place, rule, observer)):
                    offers.take(form)

    def _observed(self, offers: Offers, value: Value, question: Question) -> np.ndarray:
        if (key := offers.key(value, question)) not in self.observations:
            raise Unknown(f"{value.name or 'the tensor'} wasn't observed")
        return self.observations[key]


def take_last(offers: Offers, observer: Observer = stand_in) -> None:
    """The first form at the last site, whatever its error: for testing a rule at its root.

    A part of that match may be a site too, but the rule's bound doesn't hold beyond it.
    """
    place = max(offers.rules, default=0)
    forms = (offers.form(place, rule, observer) for rule in offers.rules.get(place, ()))
    if form := next(filter(None, forms), None):
        offers.take(form)
