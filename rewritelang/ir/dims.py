"""Symbolic sizes: integer polynomials over symbols and a few opaque functions of them.

`==` on sizes is structural, so it says "provably equal" and `!=` says nothing. `equal` and
`at_most` answer with True, False or None (unknown).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

# No tensor has an axis this long; a slice that ends beyond it ends at the axis's end.
LARGEST_SIZE = 2**31 - 1
_LARGEST_COUNT = 2**61  # likewise for anything computed from sizes
# A size past these limits becomes a new symbol, so that arithmetic on sizes stays quick.
_HEAVIEST = 4096  # see `_weight`
_HIGHEST_DEGREE = 12
_LARGEST_FACTOR = 2**200  # with the degree, keeps a term's bounds within a float's range
_serials = itertools.count()
_in_use: WeakValueDictionary[frozenset, Sym] = WeakValueDictionary()
# A model asks the same few questions of the same few sizes in every layer.
_remembered = lru_cache(maxsize=1 << 12)


class Atom(NamedTuple):
    """A symbol (`operands` holds its serial) or `floordiv`, `min`, `max` or `broadcast`."""

    kind: str
    operands: tuple[Dim, ...]
    low: float
    high: float
    name: str = ""

    def __str__(self) -> str:
        if self.kind == "symbol":
            return self.name
        if self.kind == "floordiv":
            a, b = (f"({each})" if " " in str(each) else each for each in self.operands)
            return f"({a} // {b})"
        return f"{self.kind}({', '.join(map(str, self.operands))})"


Monomial = tuple[Atom, ...]


class Sym:
    """A size that isn't a plain integer. Immutable; `terms` is sorted and has no zero.

    Equal sizes are one object (see `_limited`), so shapes are compared and hashed at C speed.
    """

    __slots__ = ("__weakref__", "high", "low", "order", "terms", "weight")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.order: tuple = tuple((_monomial_order(atoms), k) for atoms, k in terms)
        self.weight: int = sum(_weight(atoms) for atoms, _ in self.terms)
        ranges = [_term_range(atoms, k) for atoms, k in self.terms]
        self.low: float = sum(low for low, _ in ranges)
        self.high: float = sum(high for _, high in ranges)
        if math.isfinite(self.low - self.high):
            self.low, self.high = max(self.low, -_LARGEST_COUNT), min(self.high, _LARGEST_COUNT)

    def __reduce__(self) -> tuple:
        return _limited, (list(self.terms),)

    @_remembered
    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _collect([*self.terms, *_terms(other)])

    @_remembered
    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        if isinstance(other, Sym) and len(self.terms) * len(other.terms) > _HEAVIEST:
            return unknown_integer()
        return _collect(
            (tuple(sorted(a + b, key=_atom_order)), j * k)
            for a, j in self.terms
            for b, k in _terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return 0 if self is other else self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - floor_divide(self, other) * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - floor_divide(other, self) * self

    @property
    def atom(self) -> Atom | None:
        """The atom that this size consists of, if it is nothing more."""
        (atoms, factor), *others = self.terms
        return atoms[0] if not others and factor == 1 and len(atoms) == 1 else None

    def __repr__(self) -> str:
        parts = [
            " * ".join([*([str(k)] if k != 1 or not atoms else []), *map(str, atoms)])
            for atoms, k in reversed(self.terms)
        ]
        return " + ".join(parts).replace("+ -1 * ", "- ").replace("+ -", "- ")


Dim = int | Sym
Shape = tuple[Dim, ...]


def symbol(name: str = "?", low: float = 0, high: float = LARGEST_SIZE) -> Sym:
    """A new size, equal to no other whatever its name."""
    return from_atom(Atom("symbol", (next(_serials),), low, high, name))


def unknown_integer() -> Sym:
    """A new symbol for an element of an integer tensor, which may be negative."""
    return symbol("?", -math.inf, math.inf)


def from_atom(atom: Atom) -> Sym:
    return _limited([((atom,), 1)])


def bounds(dim: Dim) -> tuple[float, float]:
    return (dim.low, dim.high) if isinstance(dim, Sym) else (dim, dim)


def is_static(shape: Iterable[Dim]) -> bool:
    return Sym not in map(type, shape)


def total(sizes: Iterable[Dim]) -> Dim:
    """Unlike `sum`, in linear time."""
    return _collect(term for size in sizes for term in _terms(size))


def product(shape: Iterable[Dim]) -> Dim:
    factor, symbolic = 1, []
    for dim in shape:
        if isinstance(dim, Sym):
            symbolic.append(dim)
        else:
            factor *= dim
    return math.prod(symbolic) * factor if symbolic else factor


@_remembered
def at_most(a: Dim, b: Dim) -> bool | None:
    if _provably_at_most(a, b):
        return True
    return False if _provably_at_most(b + 1, a) else None


def equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    low, high = bounds(a - b)
    return False if low > 0 or high < 0 else None


def minimum(a: Dim, b: Dim) -> Dim:
    if _provably_at_most(a, b):
        return a
    return b if _provably_at_most(b, a) else _extremum("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    if _provably_at_most(a, b):
        return b
    return a if _provably_at_most(b, a) else _extremum("max", a, b)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that broadcasting gives, in every run where it succeeds."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if not isinstance(a, Sym):
        if not isinstance(b, Sym):
            raise ValueError(f"sizes {a} and {b} don't broadcast")
        return a
    if not isinstance(b, Sym):
        return b
    parts = {part for dim in (a, b) for part in _operands(dim, "broadcast") or (dim,)}
    # min(n, limit) broadcasts with n only where it equals n, unless the limit can be 1.
    kept = [part for part in parts if not any(_is_capped(part, other) for other in parts)]
    if len(kept) == 1:
        return kept[0]
    lows, highs = zip(*map(bounds, kept))
    return from_atom(Atom("broadcast", tuple(sorted(kept, key=_order)), min(lows), max(highs)))


@_remembered
def floor_divide(a: Dim, b: Dim) -> Dim:
    if not isinstance(a, Sym) and not isinstance(b, Sym):
        return a // b
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    low, high = bounds(a)
    if isinstance(b, Sym):
        positive = low >= 0 and b.low >= 0
        return from_atom(Atom("floordiv", (a, b), *((0, high) if positive else _UNBOUNDED)))
    if b < 0:
        return floor_divide(-a, -b)
    whole = _collect((atoms, k // b) for atoms, k in _terms(a) if k % b == 0 or not atoms)
    rest = a - whole * b
    if not isinstance(rest, Sym):
        return whole
    offset = sum(k for atoms, k in rest.terms if not atoms)
    inner = _operands(rest - offset, "floordiv")
    if inner and isinstance(inner[1], int):  # (n // a + k) // b is (n + k * a) // (a * b)
        return whole + floor_divide(inner[0] + offset * inner[1], inner[1] * b)
    low, high = (end // b if math.isfinite(end) else end for end in bounds(rest))
    return whole + from_atom(Atom("floordiv", (rest, b), low, high))


def truncating_divide(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded toward zero. Where that isn't rounding down, only its bounds are known."""
    low, high = bounds(a)
    if b == 0 or bounds(b)[0] < 0:
        return unknown_integer()
    if low >= 0:
        return floor_divide(a, b)
    if not isinstance(b, Sym) and not isinstance(a, Sym):
        return -(-a // b)
    if isinstance(b, Sym) or not math.isfinite(low - high):
        return unknown_integer()
    return symbol("?", -(-low // b), max(high, 0) // b)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b` where the polynomials divide without remainder."""
    if b == 0:
        raise ZeroDivisionError("a size is divided by zero")
    lead_atoms, lead_factor = _terms(b)[-1]
    quotient: Dim = 0
    while a != 0:
        atoms, factor = _terms(a)[-1]
        remaining = list(atoms)
        for atom in lead_atoms:
            if atom not in remaining:
                return None
            remaining.remove(atom)
        if factor % lead_factor:
            return None
        step = _collect([(tuple(remaining), factor // lead_factor)])
        quotient, a = quotient + step, a - step * b
    return quotient


def symbols_in(dim: Dim) -> list[Sym]:
    """The plain symbols that a size is made of, each once."""
    found: dict[Sym, None] = {}
    for atoms, _ in _terms(dim):
        for atom in atoms:
            if atom.kind == "symbol":
                found[from_atom(atom)] = None
            else:
                found.update((s, None) for part in atom.operands for s in symbols_in(part))
    return list(found)


def atoms_in(sizes: Iterable[Dim]) -> list[Atom]:
    """The atoms that these sizes are polynomials of, each once."""
    return list({atom: None for size in sizes for atoms, _ in _terms(size) for atom in atoms})


def substituted(dim: Dim, values: Mapping[Atom, Dim]) -> Dim:
    """The size with other sizes for some of `atoms_in([dim])`."""
    return sum(
        factor * product(values[atom] if atom in values else from_atom(atom) for atom in atoms)
        for atoms, factor in _terms(dim)
    )


def evaluate(dim: Dim, sizes: Mapping[Sym, int]) -> int:
    """The size's value, given the value of each of its symbols."""

    def atom_value(atom: Atom) -> int:
        if atom.kind == "symbol":
            return sizes[from_atom(atom)]
        values = [evaluate(part, sizes) for part in atom.operands]
        if atom.kind == "floordiv":
            return values[0] // values[1]
        if atom.kind == "broadcast":
            return next((value for value in values if value != 1), 1)
        return min(values) if atom.kind == "min" else max(values)

    return sum(k * math.prod(map(atom_value, atoms)) for atoms, k in _terms(dim))


_UNBOUNDED = (-math.inf, math.inf)


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Sym) else (((), int(dim)),)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for atoms, factor in terms:
        sums[atoms] = sums.get(atoms, 0) + factor
    if not any(atoms and factor for atoms, factor in sums.items()):
        return sums.get((), 0)
    return _limited([term for term in sums.items() if term[1]])


def _limited(terms: list[tuple[Monomial, int]]) -> Sym:
    """The one object for these terms."""
    if (size := _in_use.get(key := frozenset(terms))) is not None:
        return size
    if all(len(atoms) <= _HIGHEST_DEGREE and abs(k) < _LARGEST_FACTOR for atoms, k in terms):
        size = Sym(tuple(sorted(terms, key=lambda term: _monomial_order(term[0]))))
        if size.weight <= _HEAVIEST:
            return _in_use.setdefault(key, size)
    return unknown_integer()


def _weight(atoms: Monomial) -> int:
    """Doubles with each level of nesting, as the work of comparing two sizes can."""
    inner = (part.weight for atom in atoms for part in atom.operands if isinstance(part, Sym))
    return len(atoms) + 2 * sum(inner)


def _order(dim: Dim) -> tuple:
    return dim.order if isinstance(dim, Sym) else (((0, ()), dim),)


def _atom_order(atom: Atom) -> tuple:
    return atom.kind, tuple(map(_order, atom.operands))


def _monomial_order(atoms: Monomial) -> tuple:
    """Graded, so that long division ends."""
    return len(atoms), tuple(map(_atom_order, reversed(atoms)))


def _term_range(atoms: Monomial, factor: int) -> tuple[float, float]:
    if any(atom.low < 0 for atom in atoms) and len(atoms) > 1:
        return _UNBOUNDED
    low = factor * math.prod(atom.low for atom in atoms)
    high = factor * math.prod(atom.high for atom in atoms)
    return (low, high) if factor > 0 else (high, low)


def _operands(dim: Dim, kind: str) -> tuple[Dim, ...]:
    atom = dim.atom if isinstance(dim, Sym) else None
    return atom.operands if atom and atom.kind == kind else ()


@_remembered
def _provably_at_most(a: Dim, b: Dim) -> bool:
    return (
        bounds(a)[1] <= bounds(b)[0]
        or bounds(b - a)[0] >= 0
        or any(_provably_at_most(part, b) for part in _operands(a, "min"))
        or any(_provably_at_most(a, part) for part in _operands(b, "max"))
    )


def _extremum(kind: str, a: Dim, b: Dim) -> Sym:
    choose = min if kind == "min" else max
    low, high = map(choose, zip(bounds(a), bounds(b)))
    return from_atom(Atom(kind, tuple(sorted((a, b), key=_order)), low, high))


def _is_capped(dim: Dim, size: Dim) -> bool:
    if _operands(dim, "max") == (0, size):  # what broadcasts is a size, so it isn't negative
        return True
    parts = _operands(dim, "min")
    if 1 in parts:  # it is 1, or else 0 along with any multiple of the other part
        return any(isinstance(n, Sym) and exact_quotient(size, n) is not None for n in parts)
    return size in parts and all(part == size or bounds(part)[0] > 1 for part in parts)
