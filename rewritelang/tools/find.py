"""Structural search: where a pattern matches, without rewriting anything."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rewritelang.ir import Sym, Value
from rewritelang.ir.backend import Backend
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.match.matcher import Match, TooManyWays
from rewritelang.rewrite.match.siblings import Siblings
from rewritelang.rewrite.sites import Site, first_match, simplified_nodes
from rewritelang.rewrite.wording import Result, counted, described, type_text


@dataclass(frozen=True)
class Binding:
    """`name`, `dtype` and `shape` are a tensor's; a dynamic size is given as text."""

    text: str
    name: str | None = None
    dtype: str | None = None
    shape: list[int | str] | None = None

    @classmethod
    def of(cls, found: Any) -> Binding:
        if not isinstance(found, Value):
            return cls(described(found))
        sizes = [str(size) if isinstance(size, Sym) else int(size) for size in found.shape or ()]
        shape: Any = None if found.shape is None else sizes
        return cls(described(found), found.name, found.dtype, shape)


@dataclass(frozen=True)
class Occurrence:
    site: Site
    results: list[str]
    bindings: dict[str, Binding]

    def __str__(self) -> str:
        bound = (f"    {name}: {binding.text}" for name, binding in self.bindings.items())
        return "\n".join([str(self.site), *bound, f"    -> {', '.join(self.results)}"])


@dataclass(frozen=True)
class Found(Result):
    """`cut_short` counts the nodes at which the search stopped before it had tried everything."""

    count: int
    matches: list[Occurrence]
    cut_short: int = 0

    def __str__(self) -> str:
        total = counted(self.count, "match", "matches")
        if self.cut_short:
            total += f"; too many ways to try at {counted(self.cut_short, 'node')}, so maybe more"
        return "\n".join([*map(str, self.matches), total])


def find(backend: Backend, query: Rule) -> Found:
    """Every place where the pattern and guards of `query` hold, once, in running order."""
    found: dict[frozenset[Value], Occurrence] = {}
    siblings, cut_short = Siblings(), 0
    for graph, node in simplified_nodes(backend):
        try:
            match = first_match(backend, graph, query, node, siblings)
        except TooManyWays:
            match, cut_short = None, cut_short + 1
        if match:
            # Several roots that can swap places are one match.
            found.setdefault(frozenset(match.outputs), _occurrence(Site.of(backend, node), match))
    return Found(len(found), list(found.values()), cut_short)


def _occurrence(site: Site, match: Match) -> Occurrence:
    bound = match.scope.bindings
    # A name with "@" is private to a named pattern or a comprehension.
    names = [name for name in dict.fromkeys([*match.rule.variables, *bound]) if "@" not in name]
    bindings = {name: Binding.of(bound[name]) for name in names if name in bound}
    return Occurrence(site, list(map(type_text, match.outputs)), bindings)
