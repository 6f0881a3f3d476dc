"""Keeps out kernels that fail on an empty tensor, unless no tensor there can be empty."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

from rewritelang.ir import Dim, Refused, Sym, dims
from rewritelang.ir.backend import Backend
from rewritelang.rewrite.change import Change

_HIGHEST_BOUND = 4096


class NeedsBounds(Refused):
    """`bounds` has, by name, the least value that each size of the inputs would have to have."""

    def __init__(self, kind: str, bounds: Mapping[str, int]) -> None:
        super().__init__(f"{kind} fails on an empty tensor; {size_flags(bounds)} rules that out")
        self.bounds = bounds


def size_flags(bounds: Mapping[str, int]) -> str:
    return " ".join(f"--size {shlex.quote(f'{name}={low}..')}" for name, low in bounds.items())


def require_elements(backend: Backend, change: Change) -> None:
    for node in change.added:
        required = backend.required_sizes(node)
        doubtful = [size for size in required if backend.may_be_zero(change.graph, size)]
        if not doubtful:
            continue
        # Where a matched node demands the same, the original fails too.
        demanded = {n for each in change.matched for n in backend.required_sizes(each)}
        if doubtful := [size for size in doubtful if size not in demanded]:
            if (bounds := _bounds_for(backend, doubtful)) is None:
                raise Refused(f"{node.kind} fails on an empty tensor, which it may get here")
            raise NeedsBounds(node.kind, bounds)


def _bounds_for(backend: Backend, sizes: list[Dim]) -> dict[str, int] | None:
    """Lower bounds on the inputs' sizes that make these positive, none of them needless."""
    shapes = (value.shape or () for value in backend.graphs[0].inputs)
    given = [size for shape in shapes for size in shape if isinstance(size, Sym)]
    symbols = {symbol for size in sizes for symbol in dims.symbols_in(size)}
    if not symbols or not symbols.issubset(given):
        return None

    def suffice(least: Mapping[Sym, int]) -> bool:
        try:
            return all(dims.evaluate(size, least) > 0 for size in sizes)
        except ZeroDivisionError:
            return False

    alike = (dict.fromkeys(filter(symbols.__contains__, given), n) for n in range(_HIGHEST_BOUND))
    if (least := next(filter(suffice, alike), None)) is None:
        return None
    for symbol, enough in least.items():
        least[symbol] = next(n for n in range(enough + 1) if suffice(least | {symbol: n}))
    return {str(symbol): low for symbol, low in least.items() if low > symbol.low} or None
