"""Walking over a model as rules see it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from rewritelang.ir import Graph, Node, Refused, Unknown
from rewritelang.ir.backend import Backend
from rewritelang.ir.builder import Builder
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.change import Change
from rewritelang.rewrite.driver import rewrite
from rewritelang.rewrite.legality import legal_change
from rewritelang.rewrite.match.matcher import Match, matches
from rewritelang.rewrite.match.siblings import Siblings
from rewritelang.rewrite.match.transparency import is_no_op
from rewritelang.rewrite.wording import node_name, printable

# An installed package's file is clear without the path of its environment.
_INSTALLED = re.compile(r"\([^(]*[/\\](?:site|dist)-packages[/\\]")


@dataclass(frozen=True)
class Site:
    """A node for people to find again. `location` is a module path or a source line, or empty."""

    node: str
    kind: str
    location: str

    @classmethod
    def of(cls, backend: Backend, node: Node) -> Site:
        return cls(node_name(node), node.kind, _INSTALLED.sub("(", backend.location(node)))

    def __str__(self) -> str:
        name = f"{self.node} ({self.kind})" if self.node else self.kind
        return printable(f"{name} in {self.location}" if self.location else name)


def all_nodes(backend: Backend) -> Iterator[tuple[Graph, Node]]:
    for graph in (inner for top in backend.graphs for inner in top.walk()):
        for node in graph.ordered():
            yield graph, node


def simplified_nodes(backend: Backend) -> list[tuple[Graph, Node]]:
    """The nodes, lifted and typed, that constant folding and CSE leave for rules."""
    rewrite(backend, [])
    return list(all_nodes(backend))


def users_of(node: Node) -> list[Node]:
    """In running order, and beyond any no-op, since patterns see through those."""
    found: dict[Node, None] = {}
    sources = [node]
    for source in sources:
        for user in (r for value in source.outputs for r in value.users if r.live):
            if is_no_op(user):
                sources.append(user)
            else:
                found[user] = None
    return sorted(found, key=lambda user: user.position)


def first_match(
    backend: Backend, graph: Graph, rule: Rule, node: Node, siblings: Siblings | None = None
) -> Match | None:
    """Raises `TooManyWays`."""
    new_builder = partial(Builder, backend, graph, None)
    return next(matches(backend, graph, rule, node, new_builder, siblings=siblings), None)


def rival_change(backend: Backend, rule: Rule, change: Change) -> Change | None:
    """What the rule would do at the root of another's change, which is about to be made."""
    try:
        match = first_match(backend, change.graph, rule, change.root)
        return legal_change(backend, match) if match else None
    except (Refused, Unknown):
        return None
