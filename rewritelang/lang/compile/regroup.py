"""Spells a chain of sums or products as the alternatives of all its groupings."""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import cache, lru_cache

from rewritelang.ir.ops import Op
from rewritelang.lang.compile import patterns as p

# Five operands have 1,680 groupings and orders. A longer chain matches as it is written.
LONGEST_CHAIN = 5
_MOST_SPELLINGS = 32


@lru_cache(maxsize=1 << 12)  # alternatives share their parts, and go on sharing them
def regrouped(pattern: p.Pattern) -> p.Pattern:
    match pattern:
        case p.Call() if pattern.op.associative and pattern.rest is None:
            chains = _chains(pattern, pattern.op)
            if chains and max(map(len, chains)) > 2:
                return p.Either(pattern.span, tuple(_groupings(pattern, each) for each in chains))
    return _with_regrouped_parts(pattern)


def _with_regrouped_parts(pattern: p.Pattern) -> p.Pattern:
    parts = p.children(pattern)
    if tuple(map(regrouped, parts)) == parts:
        return pattern
    match pattern:
        case p.Call():
            return replace(pattern, args=tuple(arg and regrouped(arg) for arg in pattern.args))
        case p.Native():
            return replace(pattern, args=tuple(map(regrouped, pattern.args)))
        case p.Named() | p.Star() | p.Each():
            return replace(pattern, inner=regrouped(pattern.inner))
        case p.Either():
            return replace(pattern, options=tuple(map(regrouped, pattern.options)))
        case p.Listing():
            return replace(pattern, items=tuple(map(regrouped, pattern.items)))
    return pattern


def _chains(pattern: p.Pattern, op: Op) -> list[tuple[p.Pattern, ...]]:
    """The operands for each choice among alternatives; none if that is too long or too many."""
    if isinstance(pattern, p.Call) and pattern.op is op and pattern.rest is None:
        left, right = (_chains(arg, op) for arg in pattern.args if arg)
        chains = [a + b for a in left for b in right]
    elif isinstance(pattern, p.Either):
        options = [_chains(option, op) for option in pattern.options]
        chains = [chain for option in options for chain in option] if all(options) else []
        if chains and all(len(chain) == 1 for chain in chains):
            return [(pattern,)]
    else:
        return [(pattern,)]
    fits = len(chains) <= _MOST_SPELLINGS and all(len(chain) <= LONGEST_CHAIN for chain in chains)
    return chains if fits else []


def _groupings(call: p.Call, operands: tuple[p.Pattern, ...]) -> p.Pattern:
    @cache
    def over(places: tuple[int, ...]) -> p.Pattern:
        if len(places) == 1:
            return regrouped(operands[places[0]])
        # The first operand stays on the left, since the matcher tries both orders.
        rights = [
            right
            for count in range(1, len(places))
            for right in itertools.combinations(places[:0:-1], count)
        ]
        options = tuple(
            replace(
                call, args=(over(tuple(n for n in places if n not in right)), over(right[::-1]))
            )
            for right in rights
        )
        return options[0] if len(options) == 1 else p.Either(call.span, options)

    return over(tuple(range(len(operands))))
