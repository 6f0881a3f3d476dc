"""Compiled patterns: named patterns are expanded, and arguments stand in parameter order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rewritelang.errors import Span
from rewritelang.ir.ops import Op
from rewritelang.lang.compile.scope import Expression


@dataclass(eq=False, slots=True)
class Wildcard:
    span: Span


@dataclass(eq=False, slots=True)
class Capture:
    """A header variable, or a name that `:=` gave earlier."""

    span: Span
    name: str


@dataclass(eq=False, slots=True)
class Named:
    span: Span
    name: str
    inner: Pattern


@dataclass(eq=False, slots=True)
class Exact:
    """A literal; `tolerance` is the absolute one that `~` asked for."""

    span: Span
    value: Any
    tolerance: float = 0


@dataclass(eq=False, slots=True)
class Computed:
    """An expression, compared once all variables are bound."""

    span: Span
    expression: Expression


@dataclass(eq=False, slots=True)
class Star:
    """Any stretch of a list."""

    span: Span
    inner: Pattern


@dataclass(eq=False, slots=True)
class Each:
    """One pattern for every item of a stretch of a list, or for any number of roots.

    `names` are bound anew for every item, and to lists in the end. All others are shared.
    """

    span: Span
    inner: Pattern
    conditions: tuple[Expression, ...]
    names: tuple[str, ...] = ()


@dataclass(eq=False, slots=True)
class Listing:
    span: Span
    items: tuple[Pattern, ...]


@dataclass(eq=False, slots=True)
class Swap:
    """An order of axes that exchanges just these two."""

    span: Span
    first: Pattern
    second: Pattern


@dataclass(eq=False, slots=True)
class Either:
    span: Span
    options: tuple[Pattern, ...]


@dataclass(eq=False, slots=True)
class Call:
    """A neutral operator. An argument that is None was left out, or goes to `rest`.

    `variable` is the operator variable that this is one choice for; it is bound to `op`'s name.
    `index` is bound to the place of the result that is read, where any one may be.
    """

    span: Span
    op: Op
    args: tuple[Pattern | None, ...]
    rest: str | None = None
    output: int | None = None
    variable: str | None = None
    index: str | None = None


@dataclass(eq=False, slots=True)
class Native:
    """`declared` has a declared operator's parameters, with their defaults or None."""

    span: Span
    name: str
    args: tuple[Pattern, ...]
    keywords: dict[str, Pattern]
    rest: str | None = None
    output: int | None = None
    declared: dict[str, Any] | None = None


Pattern = (
    Wildcard | Capture | Named | Exact | Computed | Star | Each | Listing | Swap | Either | Call
    | Native
)  # fmt: skip


# Alternatives share their parts, so a plain recursion would be exponential.
_once_each = lru_cache(maxsize=1 << 16)


def children(pattern: Pattern) -> tuple[Pattern, ...]:
    match pattern:
        case Call():
            return tuple(filter(None, pattern.args))
        case Either():
            return pattern.options
        case Named() | Star() | Each():
            return (pattern.inner,)
        case Listing():
            return pattern.items
        case Swap():
            return pattern.first, pattern.second
        case Native():
            return *pattern.args, *pattern.keywords.values()
    return ()


def walk(*roots: Pattern, into_each: bool = True) -> Iterator[Pattern]:
    """Each pattern within these, once, though alternatives may share it."""
    seen, stack = set(), list(reversed(roots))
    while stack:
        if (pattern := stack.pop()) not in seen:
            seen.add(pattern)
            yield pattern
            if into_each or type(pattern) is not Each:
                stack.extend(reversed(children(pattern)))


def own_names(pattern: Pattern) -> set[str]:
    if isinstance(pattern, Capture | Named):
        return {pattern.name}
    return {
        name for field in ("rest", "variable", "index") if (name := getattr(pattern, field, None))
    }


def names_in(*roots: Pattern) -> set[str]:
    return set().union(*[_summary(root)[0] for root in roots])


def always_bound(pattern: Pattern) -> set[str]:
    """The names that every alternative binds."""
    return _summary(pattern)[1]


def size(pattern: Pattern) -> int:
    """The operators and literals of the largest alternative."""
    return _summary(pattern)[2]


def depth(pattern: Pattern) -> int:
    return _summary(pattern)[3]


@_once_each
def _summary(pattern: Pattern) -> tuple[set[str], set[str], int, int]:
    """All names, those always bound, the size and the depth, in one pass."""
    if type(pattern) is Capture:
        return {pattern.name}, {pattern.name}, 0, 0
    parts, own = children(pattern), own_names(pattern)
    is_operator = isinstance(pattern, Call | Native)
    if not parts:
        return own, own, 2 * is_operator + isinstance(pattern, Exact), is_operator
    if isinstance(pattern, Either):
        # The options of one operator variable have the same operands, so one stands for all.
        parts = parts[:1] if getattr(parts[0], "variable", None) else parts
        names, bound, sizes, depths = zip(*map(_summary, parts))
        return own.union(*names), set.intersection(*bound), max(sizes), max(depths)
    names, bound, sizes, depths = zip(*map(_summary, parts))
    total, deepest = sum(sizes) + 2 * is_operator, max(depths) + is_operator
    return own.union(*names), own.union(*bound), total, deepest


@_once_each
def heads(pattern: Pattern) -> list[Pattern]:
    """What may stand at the top of the pattern, names and alternatives aside."""
    if isinstance(pattern, Named | Either | Each):
        return [head for child in children(pattern) for head in heads(child)]
    return [pattern]
