"""Gives a pattern's parameters their values, as near to what the operator suggests as allowed."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from rewritelang.check.fuzz.generate.choices import EXAMPLE, MOST_OPTIONS, Choices
from rewritelang.check.fuzz.generate.data import LONG_SIZES, palette_of
from rewritelang.check.fuzz.generate.sketch import Sketch
from rewritelang.ir import Dim, Refused, Shape
from rewritelang.ir.ops import OPS, Kind
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.rule import Rule
from rewritelang.lang.compile.scope import Scope

Demand = Callable[[str], Any]  # makes the variable of this name
_SIZES = (1, 2, 3, 4, 2, 3, 4, 2, 3, 5, 6, 8)
_RANKS = (1, 2, 3, 0, 2, 4, 3, 2, 4, 1, 2, 3, 4, 3, 5)
_LONGEST_TWICE = 128  # only one axis is longer
_OF_RESULT = re.compile(r"root\d+\.size-")
_SCALAR_KINDS = (Kind.INTEGER, Kind.AXIS, Kind.SIZE)
_LIST_KINDS = (Kind.INTS, Kind.AXES, Kind.SIZES)


class _DemandingScope(Scope):
    """Has a variable made when an expression reads it before the pattern binds it."""

    __slots__ = ("demand",)
    demand: Demand

    def lookup(self, name: str) -> Any:
        if name not in self.bindings and name not in self.lazy:
            self.bindings[name] = self.demand(name)
        return super().lookup(name)


class Parameters:
    """`pinned` has what an example gives. `origins` has the choices behind each variable."""

    def __init__(
        self,
        rule: Rule,
        pinned: Mapping[str, Any],
        sketch: Sketch,
        choices: Choices,
        demand: Demand,
    ) -> None:
        self.rule = rule
        self.choices = choices
        self.pinned = dict(pinned)
        self.item = 0  # the place in its list of the item that is being made
        self.bindings: dict[str, Any] = {}
        self.origins: dict[str, list[str]] = {}
        self.sketch = sketch
        self._demand = demand
        # The same places hold other sizes in each mode, so changing the mode alone has an effect.
        self._static_sizes = [*_SIZES]
        self._ranks: tuple[int, ...] = _RANKS
        # Where all sizes are alike, the engine's check of the result's shape hides no mistake.
        if alike := choices.pick("alike", (0, 0, 0, 0, 2, 3)):
            self._static_sizes = [alike] * len(_SIZES)
            self._ranks = tuple(rank if rank > 1 else 3 for rank in _RANKS)
        self.is_long = choices.one_in("long", 4)
        if self.is_long:
            long = choices.pick("long.which", LONG_SIZES)
            self._static_sizes = [1, 2, long, long, long, 3, long, 2, long, long, long, 2]
        elif (near := palette_of(rule).sizes) and choices.one_in("literal sizes", 2):
            for place in (3, 4, 8, 9, 10, 11):
                self._static_sizes[place] = choices.pick(f"literal size{place % 3}", near)
        if choices.one_in("empty", 12):
            self._static_sizes[-3:] = 0, 0, 0
        self._sizes: list[Dim] = [*self._static_sizes]
        self._long_key: str | None = None
        if (not pinned or EXAMPLE in choices.forced) and choices.one_in("unbounded", 2):
            sketch.least_size = 0
        self.symbols = tuple(map(sketch.symbol, "nmk"))
        # A range is folded before rules run unless its length is dynamic.
        if "arange" in operator_names(rule) and not choices.one_in("static", 8):
            self._sizes = [*self.symbols[:2] * 3, *self.symbols, *self._static_sizes[-3:]]
        elif choices.one_in("dynamic", 3):
            self._sizes[4:8] = *self.symbols, self.symbols[0]
            if not sketch.least_size:  # each axis should be empty in some run
                self._sizes[8:11] = self.symbols

    def size(self, key: str, static: bool = False) -> Dim:
        size = self.choices.pick(key, self._static_sizes if static else self._sizes)
        if isinstance(size, int) and size > _LONGEST_TWICE and key not in self.choices.forced:
            # Mostly it is an axis that the pattern sums over or indexes, not one of the result.
            if not _OF_RESULT.match(key) or self.choices.one_in("long result", 3):
                self._long_key = self._long_key or key
            return size if key == self._long_key else 2
        return size

    def shape(self, key: str, rank: int | None = None) -> Shape:
        rank = self.choices.pick(f"{key}.rank", self._ranks) if rank is None else rank
        return tuple(self.size(f"{key}.size{axis}") for axis in range(-rank, 0))

    def peek(self, pattern: p.Pattern, suggested: Any, key: str) -> Any:
        """What `value` would give now, without binding anything."""
        saved, demand = dict(self.bindings), self._demand
        self._demand = _refuse
        try:
            return self.value(pattern, suggested, key)
        except Refused:
            return suggested
        finally:
            self.bindings.clear()
            self.bindings.update(saved)
            self._demand = demand

    def value(self, pattern: p.Pattern, suggested: Any, key: str) -> Any:
        match pattern:
            case p.Capture():
                return self.variable(pattern.name, suggested)
            case p.Named():
                return self.variable(pattern.name, self.value(pattern.inner, suggested, key))
            case p.Exact():
                return self._literal(pattern, key)
            case p.Computed():
                scope = _DemandingScope(dict(self.bindings), self.rule.lazy, self.sketch.builder)
                scope.demand = self._demand
                return pattern.expression.evaluate(scope)
            case p.Either():
                return self.value(self.option(pattern, key), suggested, key)
            case p.Listing():
                return self._listing(pattern, as_list(suggested), key)
            case p.Each():
                sizes = suggested or (self.size(f"{key}.size"),)
                return self.items(
                    pattern,
                    len(sizes),
                    lambda: self.value(pattern.inner, sizes[self.item % len(sizes)], key),
                )
            case p.Swap():
                return self._swap(pattern, len(suggested), key)
        return suggested

    def items(self, each: p.Each, count: int, make: Callable[[], Any]) -> tuple:
        """What `make` gives for every item, with the item's own variables in place of their lists.

        Lists that are given already overrule the `count`.
        """
        tables = self.choices.forced, self.pinned, self.bindings
        lists = [{n: as_list(table.pop(n)) for n in each.names if n in table} for table in tables]
        lengths = [len(given) for table in lists for given in table.values()]
        made, rows = [], []
        try:
            for self.item in range(lengths[-1] if lengths else count):
                self.choices.prefix = f"item{self.item}."
                for table, given in zip(tables, lists):
                    table.update((name, items[self.item]) for name, items in given.items())
                made.append(make())
                rows.append([self.bindings.pop(name, None) for name in each.names])
        finally:
            self.choices.prefix, self.item = "", 0
            for table, given in zip(tables, lists):
                table.update(given)
        self.bindings.update(zip(each.names, zip(*rows)))
        for name in each.names:
            self.origins[name] = [
                key for key in self.choices.asked if "item" in key or "length" in key
            ]
        return tuple(made)

    def option(self, pattern: p.Either, key: str) -> p.Pattern:
        options = pattern.options
        if name := getattr(options[0], "variable", None):
            chosen = self.bindings.get(name) or self.pinned.get(
                name, self.choices.forced.get(name, "")
            )
            if same := [each for each in options if getattr(each, "op", None) is OPS.get(chosen)]:
                return same[0]
            pages = -(-len(options) // MOST_OPTIONS)
            options = options[self.choices.pick(f"{key}.page.option", range(pages)) :: pages]
        if self.pinned:  # an example is about the alternatives that have what it gives
            fits = [self._fit_with_example(each) for each in options]
            options = tuple(each for each, fit in zip(options, fits) if fit == max(fits))
        return self.choices.alternative(
            f"{key}.{pattern.span.start}.{len(options)}.option", options
        )

    def _fit_with_example(self, option: p.Pattern) -> int:
        given = {name for name, value in self.pinned.items() if value is not None}
        absent = self.pinned.keys() - given
        return len(given & p.names_in(option)) - len(absent & p.always_bound(option))

    def variable(self, name: str, suggested: Any) -> Any:
        if name not in self.bindings:
            variable = self.rule.variables.get(name)
            kind = variable and variable.kind
            if kind in _SCALAR_KINDS and isinstance(suggested, tuple) and suggested:
                suggested = suggested[-1]
            if kind in _LIST_KINDS and suggested is not None:
                suggested = as_list(suggested)
            self.bindings[name] = self.pinned.get(name, self.choices.forced.get(name, suggested))
            self.origins.setdefault(name, self.choices.asked[-4:])
        return self.bindings[name]

    def _literal(self, pattern: p.Exact, key: str) -> Any:
        if not pattern.tolerance:
            return self.choices.number(key, pattern.value, isinstance(pattern.value, float))
        number = pattern.value + pattern.tolerance * self.choices.pick(f"{key}.off", (0, 0.9, -0.9))
        self.sketch.slack[number] = pattern.tolerance
        return number

    def _listing(self, pattern: p.Listing, suggested: tuple, key: str) -> tuple:
        """Items are paired with suggestions from the end, as in broadcasting."""
        stars = sum(isinstance(item, p.Star) for item in pattern.items)
        missing = len(pattern.items) - stars - len(suggested)
        left = [*(self.size(f"{key}.extra.size{i}") for i in range(missing)), *suggested]
        spare = max(-missing, 0)
        del left[: 0 if stars else spare]
        result: list[Any] = []
        for index, item in enumerate(pattern.items):
            own = f"{key}.{index}"
            if isinstance(item, p.Star):
                stars -= 1
                count = self.choices.pick(f"{own}.share", range(spare + 1)) if stars else spare
                result += as_list(self.value(item.inner, tuple(left[:count]), own))
                left, spare = left[count:], spare - count
            else:
                result.append(self.value(item, left.pop(0), own))
        return tuple(result)

    def _swap(self, pattern: p.Swap, rank: int, key: str) -> tuple[int, ...]:
        pairs = [(a, b) for a in reversed(range(rank)) for b in reversed(range(rank)) if a != b]
        if not pairs:
            raise Refused("a transpose needs two axes")
        a, b = self.choices.pick(f"{key}.pair", pairs)
        a, b = self.value(pattern.first, a, f"{key}.a"), self.value(pattern.second, b, f"{key}.b")
        if not all(isinstance(axis, int) and -rank <= axis < rank for axis in (a, b)):
            raise Refused(f"a tensor of rank {rank} has no axes {a} and {b}")
        order = list(range(rank))
        order[a], order[b] = order[b], order[a]
        return tuple(order)


@cache
def operator_names(rule: Rule) -> set[str]:
    """Those in the rule's patterns, neutral and native."""
    calls = (each for each in p.walk(*rule.roots) if isinstance(each, p.Call | p.Native))
    return {call.op.name if isinstance(call, p.Call) else call.name for call in calls}


def as_list(given: Any) -> tuple:
    return given if isinstance(given, tuple) else () if given is None else (given,)


def _refuse(name: str) -> Any:
    raise Refused(f"'{name}' isn't bound yet")
