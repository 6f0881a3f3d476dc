"""Learns from a guard that failed: which choices it rests on, and values that might satisfy it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from rewritelang.compile.scope import Scope
from rewritelang.fuzz.generate.left_side import LeftSide
from rewritelang.graph import Number, Refused, Sym, Unknown, Value, dims
from rewritelang.match.search import Miss

_MOST_COMPARISONS = 3
_TYPE_CHOICES = ("dtype", "rank", "dynamic")


class GuardTrace(Scope):
    """Evaluates the guard again, noting what it reads and compares."""

    __slots__ = ("_comparisons", "_left", "_read")

    def __init__(self, left: LeftSide, miss: Miss) -> None:
        bindings = miss.scope.bindings if miss.scope else left.bindings
        lets = left.rule.lazy.keys() - left.rule.variables.keys()
        bound = {name: value for name, value in bindings.items() if name not in lets}
        super().__init__(bound, left.rule.lazy, left.sketch.new_draft((), {}))
        self._left = left
        self._read: dict[str, None] = {}
        self._comparisons: list[tuple[str, Any, Any]] = []
        with contextlib.suppress(Refused, Unknown):
            miss.pattern.evaluate(self)

    def lookup(self, name: str) -> Any:
        self._read[name] = None
        return super().lookup(name)

    def note_comparison(self, symbol: str, a: Any, b: Any) -> None:
        self._comparisons.append((symbol, a, b))

    def blamed(self) -> list[str]:
        origins = self._left.parameters.origins
        keys = [key for name in self._read for key in origins.get(name, ())]
        if any(isinstance(self.bindings.get(name), Value) for name in self._read):
            keys += [key for key in self._left.choices.asked if key.endswith(_TYPE_CHOICES)]
        return keys

    def solutions(self) -> list[tuple[str, Any]]:
        """A variable that was one side of a comparison is given the other."""
        found = []
        for symbol, a, b in self._comparisons[-_MOST_COMPARISONS:]:
            for own, other in ((a, b), (b, a)):
                for wanted in _satisfying(symbol, other):
                    found += [each for name in self._read for each in self._set(name, own, wanted)]
        return found

    def _set(self, name: str, own: Any, wanted: Any) -> Iterator[tuple[str, Any]]:
        bound = self._left.bindings.get(name)
        if isinstance(bound, Value):
            if bound.const is not None and _is_data(wanted):
                elements = tuple(bound.const.array().reshape(-1).tolist())
                if own is bound or own == elements or (own,) == elements:
                    yield name, wanted
        elif isinstance(own, Value) or own == wanted:
            return
        elif bound == own and isinstance(own, tuple) == isinstance(wanted, tuple):
            if not isinstance(own, int | Sym) or isinstance(wanted, int | Sym):
                yield name, wanted
        elif isinstance(bound, tuple) and isinstance(wanted, int | Sym) and own in bound:
            yield name, tuple(wanted if item == own else item for item in bound)


def _satisfying(symbol: str, other: Any) -> list[Any]:
    """The boundary, and values on both sides of it, since the comparison may be negated."""
    if symbol == "in":
        return list(other) if isinstance(other, tuple) else []
    if symbol == "==":
        return [] if isinstance(other, Value) else [other]
    if isinstance(other, int):
        return [other, other + 1, other - 1]
    return [other, other * 0.5, other * 1.5] if isinstance(other, float) else []


def _is_data(given: Any) -> bool:
    if isinstance(given, tuple):
        return dims.is_static(given) and all(isinstance(item, Number) for item in given)
    return isinstance(given, Number)
