"""Chooses sizes for dynamic dimensions that the graph is likely to accept."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

from rewritelang.graph import Dim, Node, Sym, Value, dims
from rewritelang.ops import tensors_in

Sizes = dict[Sym, int]
Equation = tuple[Dim, Dim]

# Each has an entry for either draw. The first axis is taken for a batch, and stays small.
_BATCHES = ((2, 3, 6), (1,))
_SMALL = ((7, 5, 3, 9, 11), (4, 6, 8, 10))
_EQUAL = (4, 2)
_GROWN = ((16, 32, 64, 128, 224, 256, 384, 512), (24, 48, 96, 192, 224, 256, 384, 512))
_LARGEST_SOLUTION = 1 << 16


class SizeChooser:
    """Sizes for the symbols of `inputs`, which fit the static sizes that they meet in `nodes`."""

    def __init__(self, inputs: Sequence[Value], nodes: Iterable[Node]) -> None:
        every = [dim for value in inputs for dim in recorded_sizes(value)]
        self._symbols = list(dict.fromkeys(s for dim in every for s in dims.symbols_in(dim)))
        self._batches = {value.dims[0] for value in inputs if len(value.shape or ()) > 1}
        self._dims = list(dict.fromkeys(dim for value in inputs for dim in value.shape or ()))
        known = set(self._symbols)
        found = (pair for node in nodes for pair in _equations(node)) if known else ()
        self._equations = [
            (a, b)
            for a, b in dict.fromkeys(found)
            if a != b and known.issuperset(dims.symbols_in(a - b) + dims.symbols_in(a))
        ]

    def candidates(self, draw: int, grow: bool = True) -> Iterator[Sizes]:
        """Small and distinct first, then equal, then larger and larger. `draw` is 0 or 1."""
        wishes = [self._distinct(draw), dict.fromkeys(self._symbols, _EQUAL[draw])]
        wishes += [self._uniform(draw, size) for size in _GROWN[draw][: None if grow else 1]]
        tried: list[Sizes] = []
        for wish in wishes:
            sizes = self._solved({symbol: _clamped(symbol, n) for symbol, n in wish.items()})
            if sizes not in tried and all(_is_size(dim, sizes) for dim in self._dims):
                tried.append(sizes)
                yield sizes

    def _uniform(self, draw: int, size: int) -> Sizes:
        return {s: _BATCHES[draw][0] if s in self._batches else size for s in self._symbols}

    def _distinct(self, draw: int) -> Sizes:
        """A lower bound shifts both draws, so that they still differ."""
        sizes: Sizes = {}
        small = itertools.cycle(_SMALL[draw])
        batches = itertools.cycle(_BATCHES[draw])
        for symbol in self._symbols:
            wish = next(batches) if symbol in self._batches else next(small)
            sizes[symbol] = wish + int(max(symbol.low - 1, 0))
            if sizes[symbol] > symbol.high:
                sizes[symbol] = int(symbol.high) - draw
        return sizes

    def _solved(self, sizes: Sizes) -> Sizes:
        """Meet each equation in turn, where that breaks no earlier one."""
        met: list[Equation] = []
        for equation in self._equations:
            for attempt in itertools.chain([sizes], self._solutions(equation, sizes)):
                to_check = [equation] if attempt is sizes else [equation, *met]
                if all(_gap(each, attempt) == 0 for each in to_check):
                    sizes = attempt
                    met.append(equation)
                    break
        return sizes

    def _solutions(self, equation: Equation, sizes: Sizes) -> Iterator[Sizes]:
        """Change all symbols alike (a square image), or else one. Sizes grow with their symbols."""
        involved = dims.symbols_in(equation[0] - equation[1])
        symbols = [symbol for symbol in reversed(self._symbols) if symbol in involved]
        for group in (symbols, *([symbol] for symbol in symbols)):

            def changed(size: int, group: list[Sym] = group) -> Sizes:
                return sizes | {symbol: _clamped(symbol, size) for symbol in group}

            sign = -1 if _gap(equation, changed(1)) > 0 else 1
            tried = range(1, _LARGEST_SOLUTION)
            place = bisect.bisect_left(tried, 0, key=lambda n: sign * _gap(equation, changed(n)))
            yield changed(place + 1)


def recorded_sizes(value: Value) -> list[Dim]:
    return [*(value.shape or ()), *(() if value.contents is None else value.contents.flat)]


def evaluated(dim: Dim, sizes: Sizes) -> int | None:
    """None where the size depends on other symbols, or can't be computed."""
    try:
        return dims.evaluate(dim, sizes)
    except (KeyError, ZeroDivisionError):
        return None


def _is_size(dim: Dim, sizes: Sizes) -> bool:
    """Also, what the graph broadcasts to get it has to fit together."""
    size = evaluated(dim, sizes)
    atom = dim.atom if isinstance(dim, Sym) else None
    parts = atom.operands if atom and atom.kind == "broadcast" else ()
    return size is not None and size >= 0 and all(evaluated(p, sizes) in (1, size) for p in parts)


def _clamped(symbol: Sym, size: int) -> int:
    return int(min(max(size, symbol.low), symbol.high))


def _gap(equation: Equation, sizes: Sizes) -> int:
    a, b = (evaluated(side, sizes) for side in equation)
    return -1 if a is None or b is None else a - b


def _equations(node: Node) -> Iterator[Equation]:
    """Pairs of sizes that the operator wants equal."""
    op, args = node.op, node.args
    shapes = [value.shape for value in tensors_in(args) if value.shape]
    if op is None or not shapes[1:]:
        return
    first, second = shapes[:2]
    if op.elementwise:
        for other in shapes[1:]:
            yield from (pair for pair in zip(first[::-1], other[::-1]) if 1 not in pair)
    elif op.name == "concat":
        for other in shapes[1:]:
            yield from (pair for axis, pair in enumerate(zip(first, other)) if axis != args[1])
    elif op.name == "matmul":
        yield first[-1], second[-2:][0]
    elif op.name == "linear":
        yield first[-1], second[-1]
    elif op.name == "conv" and first[1:] and second[1:]:
        yield first[1], second[1] * args[-1]
