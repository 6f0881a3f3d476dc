"""Solves for sizes of the dynamic dimensions that the graph accepts."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from rewritelang.check.verify.constraints import Constraint, constraints_of
from rewritelang.ir import Dim, Node, Sym, Value, dims

Sizes = dict[Sym, int]

# Each has an entry for either draw. The first axis is taken for a batch, and stays small.
_BATCHES = ((2, 3, 6), (1,))
_SMALL = ((7, 5, 3, 9, 11), (4, 6, 8, 10))
_EQUAL = (4, 2)
_ROUND = ((16, 64, 224), (48, 96, 256))  # for operators whose demands the graph doesn't tell
_MOST_GUESSED_ELEMENTS = 1 << 20
_MOST_SUMS = 4
_LARGEST_SOLUTION = 1 << 16
_NEIGHBOURS = 64  # sizes tried in a row, for what has to divide evenly
_MOST_ATTEMPTS = 20_000


class SizeChooser:
    """Sizes for the symbols of `inputs`, which meet the constraints of `nodes`.

    An equation that gives a symbol as a sum of other sizes defines it. The others are `_free`, and
    are searched for, one constraint after the other.
    """

    def __init__(self, inputs: Sequence[Value], nodes: Iterable[Node]) -> None:
        every = [dim for value in inputs for dim in recorded_sizes(value)]
        self._symbols = list(dict.fromkeys(s for dim in every for s in dims.symbols_in(dim)))
        self._shapes = [value.shape or () for value in inputs]
        self._defined: dict[Sym, Dim] = {}
        self._attempts_left = 0
        known = set(self._symbols)
        constraints = [
            each
            for each in constraints_of(nodes if known else ())
            if each.left != each.right and set() < set(_symbols_of(each)) <= known
        ]
        searched = [each for each in constraints if not self._defines(each)]
        self._constraints = [
            *(Constraint(int(s.low), s, False) for s in self._defined if s.low > 0),
            *(Constraint(s, int(s.high), False) for s in self._defined if s.high < 2**20),
            *searched,
        ]
        self._free = [symbol for symbol in self._symbols if symbol not in self._defined]
        firsts = [shape[0] for shape in self._shapes if shape[1:]]
        self._batches = {s for s in self._free if any(self._sources(n) == [s] for n in firsts)}

    def candidates(self, draw: int, guess: bool = True) -> Iterator[Sizes]:
        """The solution nearest to small and distinct sizes, then others. `draw` is 0 or 1."""
        tried: list[Sizes] = []
        for wish in self._wishes(draw, guess):
            sizes = self._solved({symbol: _clamped(symbol, n) for symbol, n in wish.items()})
            shapes = [[evaluated(dim, sizes) for dim in shape] for shape in self._shapes]
            is_valid = all(n is not None and n >= 0 for shape in shapes for n in shape)
            if sizes not in tried and is_valid and self._broadcasts(sizes):
                tried.append(sizes)
                yield sizes

    def _wishes(self, draw: int, guess: bool) -> Iterator[Sizes]:
        """All but the first are for what native operators demand, which the graph doesn't tell."""
        lengths = [symbol for symbol in self._free if symbol not in self._batches]
        one_batch = dict.fromkeys(self._batches, _BATCHES[draw][0])
        distinct, equal = self._distinct(draw), dict.fromkeys(self._free, _EQUAL[draw])
        yield from (distinct, distinct | one_batch, equal)
        # One length may span two others, as a mask does a cache and the new tokens.
        for symbol in lengths[:_MOST_SUMS] if guess and lengths[2:] else ():
            others = sum(distinct[each] for each in lengths if each is not symbol)
            yield distinct | one_batch | {symbol: others}
            yield equal | one_batch | {symbol: 2 * _EQUAL[draw]}
            yield distinct | dict.fromkeys(self._batches, 1) | {symbol: others}
        for size in _ROUND[draw][: None if guess else 1]:
            wish = dict.fromkeys(lengths, size) | one_batch
            counts = (evaluated(dims.product(each), self._completed(wish)) for each in self._shapes)
            if sum(filter(None, counts)) <= _MOST_GUESSED_ELEMENTS:
                yield wish

    def _distinct(self, draw: int) -> Sizes:
        """A lower bound shifts both draws, so that they still differ."""
        sizes: Sizes = {}
        small = itertools.cycle(_SMALL[draw])
        batches = itertools.cycle(_BATCHES[draw])
        for symbol in self._free:
            wish = next(batches) if symbol in self._batches else next(small)
            sizes[symbol] = wish + int(max(symbol.low - 1, 0))
            if sizes[symbol] > symbol.high:
                sizes[symbol] = int(symbol.high) - draw
        return sizes

    def _defines(self, constraint: Constraint) -> bool:
        gap = self._resolved(constraint.left) - self._resolved(constraint.right)
        for symbol in reversed(dims.symbols_in(gap)) if constraint.is_equation else ():
            for value in (symbol - gap, symbol + gap):
                low, high = dims.bounds(value)
                fits = low >= 0 and low <= symbol.high and high >= symbol.low
                if fits and symbol not in self._defined and symbol not in self._sources(value):
                    self._defined[symbol] = value
                    return True
        return constraint.is_equation and gap == 0

    def _resolved(self, size: Dim) -> Dim:
        while isinstance(size, Sym) and size in self._defined:
            size = self._defined[size]
        return size

    def _sources(self, size: Dim) -> list[Sym]:
        """The free symbols that a size depends on."""
        found = (
            source
            for symbol in dims.symbols_in(size)
            for source in (
                self._sources(self._defined[symbol]) if symbol in self._defined else [symbol]
            )
        )
        return list(dict.fromkeys(found))

    def _completed(self, free: Sizes) -> Sizes:
        return _Completed(free, self._defined)

    def _solved(self, free: Sizes) -> Sizes:
        """Meet each constraint in turn, where that breaks no earlier one."""
        met: list[Constraint] = []
        self._attempts_left = _MOST_ATTEMPTS
        for constraint in self._constraints:
            for attempt in itertools.chain([free], self._attempts(constraint, free)):
                sizes = self._completed(attempt)
                if _holds(constraint, sizes) and (
                    attempt is free or all(_holds(each, sizes) for each in met)
                ):
                    free = attempt
                    met.append(constraint)
                    break
        sizes = self._completed(free)
        return {symbol: evaluated(symbol, sizes) or 0 for symbol in self._symbols}

    def _attempts(self, constraint: Constraint, free: Sizes) -> Iterator[Sizes]:
        """Some symbols change, and all alike, as the sides of a square image do.

        Slightly larger sizes come first, since a size of 1 hides mistakes.
        """
        groups = list(self._groups(constraint))
        for is_near, (group, held) in itertools.product((True, False), groups):
            changed = partial(_changed, free | {s: _clamped(s, n) for s, n in held.items()}, group)
            start = (
                max(map(free.__getitem__, group)) if is_near else self._root(constraint, changed)
            )
            for size in range(start, min(start + _NEIGHBOURS, _LARGEST_SOLUTION)):
                if self._attempts_left:
                    self._attempts_left -= 1
                    yield changed(size)

    def _root(self, constraint: Constraint, changed: Callable[[int], Sizes]) -> int:
        """The last size before the gap changes its sign. Most sizes grow with their symbols."""

        def gap(size: int) -> int:
            return _gap(constraint, self._completed(changed(size)))

        sign = -1 if gap(1) > 0 else 1
        tried = range(1, _LARGEST_SOLUTION)
        return max(bisect.bisect_left(tried, 0, key=lambda size: sign * gap(size)), 1)

    def _groups(self, constraint: Constraint) -> Iterator[tuple[list[Sym], Sizes]]:
        """The symbols to change, and values for others that take part."""
        involved = self._sources(constraint.left) + self._sources(constraint.right)
        symbols = [symbol for symbol in reversed(self._free) if symbol in involved]
        lengths = [symbol for symbol in symbols if symbol not in self._batches]
        several = lengths[1:] and constraint.is_equation
        groups = [lengths] if several else []
        groups += [*([each] for each in lengths), lengths, *([each] for each in symbols), symbols]
        yield from ((list(group), {}) for group in dict.fromkeys(map(tuple, groups)) if group)
        if several:  # in a product, some factors may be small, like an image's channels
            yield from ((lengths[:-1], {lengths[-1]: size}) for size in (3, 1, 2, 4))
            yield lengths[:1], dict.fromkeys(symbols, 1)

    def _broadcasts(self, sizes: Sizes) -> bool:
        """What the graph broadcasts to get an input's size has to fit together."""
        for dim in (dim for shape in self._shapes for dim in shape if isinstance(dim, Sym)):
            parts = dim.atom.operands if dim.atom and dim.atom.kind == "broadcast" else ()
            if any(evaluated(part, sizes) not in (1, evaluated(dim, sizes)) for part in parts):
                return False
        return True


class _Completed(dict[Sym, int]):
    """The free symbols' values, and those that follow from them."""

    def __init__(self, free: Sizes, defined: Mapping[Sym, Dim]) -> None:
        super().__init__(free)
        self._defined = defined

    def __missing__(self, symbol: Sym) -> int:
        return self.setdefault(symbol, dims.evaluate(self._defined[symbol], self))


def recorded_sizes(value: Value) -> list[Dim]:
    return [*(value.shape or ()), *(() if value.contents is None else value.contents.flat)]


def evaluated(dim: Dim, sizes: Sizes) -> int | None:
    """None where the size depends on other symbols, or can't be computed."""
    try:
        return dims.evaluate(dim, sizes)
    except (KeyError, ZeroDivisionError):
        return None


def _symbols_of(constraint: Constraint) -> list[Sym]:
    return dims.symbols_in(constraint.left) + dims.symbols_in(constraint.right)


def _changed(sizes: Sizes, symbols: list[Sym], size: int) -> Sizes:
    return sizes | {symbol: _clamped(symbol, size) for symbol in symbols}


def _clamped(symbol: Sym, size: int) -> int:
    return int(min(max(size, symbol.low), symbol.high))


def _gap(constraint: Constraint, sizes: Sizes) -> int:
    left, right = evaluated(constraint.left, sizes), evaluated(constraint.right, sizes)
    return 1 if left is None or right is None else left - right


def _holds(constraint: Constraint, sizes: Sizes) -> bool:
    gap = _gap(constraint, sizes)
    return gap == 0 if constraint.is_equation else gap <= 0
