"""Learns from a guard that failed: which choices it rests on, and values that might satisfy it."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from rewritelang.check.fuzz.generate.choices import amounts_among, largest_amount
from rewritelang.check.fuzz.generate.left_side import LeftSide
from rewritelang.ir import Number, Refused, Sym, Unknown, Value
from rewritelang.ir.op import listed
from rewritelang.lang.compile.scope import Scope
from rewritelang.rewrite.match.search import Miss

_MOST_COMPARISONS = 3
_MOST_DRAWN = 4  # larger amounts are too rare to be left to chance
_MOST_AMOUNTS = 4


class GuardTrace(Scope):
    """Evaluates the guard again, noting what it reads and compares."""

    __slots__ = ("_comparisons", "_left", "_read")

    def __init__(self, left: LeftSide, miss: Miss) -> None:
        bindings = miss.scope.bindings if miss.scope else left.bindings
        lets = left.rule.lazy.keys() - left.rule.variables.keys()
        bound = {name: value for name, value in bindings.items() if name not in lets}
        super().__init__(bound, left.rule.lazy, left.sketch.new_builder((), {}))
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

    @property
    def reads_variables(self) -> bool:
        return bool(self._read)

    def blamed(self) -> list[str]:
        origins = self._left.parameters.origins
        keys = [key for name in self._read for key in origins.get(name, ())]
        if any(isinstance(self.bindings.get(name), Value) for name in self._read):
            keys += self._left.choices.named("dtype", "rank", "dynamic")
        return keys

    def solutions(self) -> list[tuple[str, Any]]:
        """A variable that was one side of a comparison is given the other."""
        found = []
        for own, _, wanted in self._wishes():
            found += [each for name in self._read for each in self._set(name, own, wanted)]
        return found + self._amounts()

    def _wishes(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each side of the last comparisons, the other side, and what the first might become."""
        for symbol, a, b in self._comparisons[-_MOST_COMPARISONS:]:
            for own, other in ((a, b), (b, a)):
                yield from ((own, other, wanted) for wanted in _satisfying(symbol, other))

    def _amounts(self) -> list[tuple[str, int]]:
        """A few sizes, ranks or lengths beyond those that are drawn, which the guard asks for."""
        choices, literals = self._left.choices, self._left.rule.literals
        keys = amounts_among(self.blamed()) or amounts_among(choices.asked)
        drawn = {key: n for key in keys if type(n := choices.picked.get(key)) is int}
        found = []
        for own, other, wanted in self._wishes():
            is_fixed = type(own) is not int or (own in literals and other not in literals)
            if not is_fixed and type(wanted) is int and wanted > max(own, _MOST_DRAWN):
                found += [(key, n + wanted - own) for key, n in drawn.items()]
                found += [(key, -(-n * wanted // (own or 1))) for key, n in drawn.items()]
        found += itertools.product(drawn, self._left.palette.sizes)
        found = [(key, n) for key, n in found if 0 < n <= largest_amount(key)]
        rng = choices.rng(repr(choices.picked))
        return [found[index] for index in rng.permutation(len(found))[:_MOST_AMOUNTS]]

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
            if not _is_size(bound) or _is_size(wanted):
                yield name, wanted
        elif isinstance(bound, tuple) and _is_size(wanted) and own in bound:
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


def _is_size(given: Any) -> bool:
    return type(given) in (int, Sym)


def _is_data(given: Any) -> bool:
    return all(isinstance(item, Number) for item in listed(given))
