"""What matched, but was held back by the engine, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from rewritelang.ir import Node, Refused
from rewritelang.ir.backend import NeedsOpset
from rewritelang.rewrite.emptiness import NeedsBounds, size_flags


class Held(NamedTuple):
    """At `nodes` nodes, a rule or a step of the engine's own met refusals like this first one.

    `remedy` is the option that would let it fire, or empty.
    """

    name: str
    refusal: Exception
    nodes: int
    remedy: str


class HeldBack:
    """Keeps the latest refusal of each rule at each node."""

    def __init__(self) -> None:
        self._refusals: dict[Node, dict[str, Exception]] = {}
        self._detached: list[dict[str, Exception]] = []

    def note(self, node: Node, name: str, refusal: Exception | None) -> None:
        """None says that the rule no longer applies there."""
        if refusal is not None:
            refusal.__context__ = None  # tracebacks would keep whole drafts alive
            self._refusals.setdefault(node, {})[name] = refusal.with_traceback(None)
        elif node in self._refusals:
            self._refusals[node].pop(name, None)

    def detach(self, marker: Node) -> None:
        """Its refusals stand when the node is gone."""
        if marker in self._refusals:
            self._detached.append(self._refusals.pop(marker))

    def close_phase(self, names: Collection[str]) -> None:
        """These rules' turn is over: replacing a node later doesn't undo their refusals."""
        for node, own in self._refusals.items():
            if node.live and (over := {name: own.pop(name) for name in [*own] if name in names}):
                self._detached.append(over)

    def adopt_hints(self, other: HeldBack) -> None:
        """Takes over those of its refusals that an option would lift."""
        for own in other._standing():
            self._detached.append({name: why for name, why in own.items() if awaits_option(why)})

    def __add__(self, other: HeldBack) -> HeldBack:
        both = HeldBack()
        both._detached = self._standing() + other._standing()
        return both

    def tally(self) -> list[Held]:
        """Over the nodes that are still there, the commonest first."""
        sizes = size_flags(self.wanted_sizes)
        counts: Counter[tuple] = Counter()
        first: dict[tuple, Held] = {}
        for refusals in self._standing():
            remedies = set()
            for name, refusal in refusals.items():
                remedy = sizes if isinstance(refusal, NeedsBounds) else _remedy(refusal)
                if remedy and remedy in remedies:  # only one of the rules would fire
                    continue
                remedies.add(remedy)
                key = name, type(refusal), remedy, type(refusal) is Refused and _gist(refusal)
                counts[key] += 1
                first.setdefault(key, Held(name, refusal, 0, remedy))
        found = [first[key]._replace(nodes=count) for key, count in counts.items()]
        return sorted(found, key=lambda held: (-held.nodes, held.name))

    def by_rule(self, kind: type[Exception]) -> dict[str, int]:
        return {held.name: held.nodes for held in self.tally() if isinstance(held.refusal, kind)}

    @property
    def wanted_opsets(self) -> dict[tuple[str, int], int]:
        needs = ((held, held.refusal) for held in self.tally())
        return {(h.name, why.opset): h.nodes for h, why in needs if isinstance(why, NeedsOpset)}

    @property
    def wanted_sizes(self) -> dict[str, int]:
        """By size, the lower bound that would do for all nodes."""
        wanted: dict[str, int] = {}
        for refusal in (each for own in self._standing() for each in own.values()):
            for size, low in refusal.bounds.items() if isinstance(refusal, NeedsBounds) else ():
                wanted[size] = max(low, wanted.get(size, 0))
        return wanted

    def _standing(self) -> list[dict[str, Exception]]:
        return self._detached + [own for node, own in self._refusals.items() if node.live]


def awaits_option(refusal: object) -> bool:
    return isinstance(refusal, NeedsBounds) or bool(_remedy(refusal))


def _remedy(refusal: object) -> str:
    return refusal.remedy if isinstance(refusal, Refused) else ""


def _gist(refusal: Exception) -> str:
    """A message goes on with the types and names of its own node."""
    return " ".join(str(refusal).split()[:3])
