"""Where an inner part of a pattern is in a model, without the operator that should read it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from rewritelang.ir import Graph, Node
from rewritelang.ir.backend import Backend
from rewritelang.ir.builder import Builder
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.match.roots import goal_at
from rewritelang.rewrite.match.search import Miss, Search, progress_of
from rewritelang.rewrite.match.siblings import Siblings
from rewritelang.rewrite.match.steps import is_call_of
from rewritelang.rewrite.sites import all_nodes, users_of
from rewritelang.rewrite.wording import operator_name
from rewritelang.tools.causes import Cause, missed

_MOST_PARTS = 100


def fragments(backend: Backend, rule: Rule) -> Iterator[tuple[Node, Cause]]:
    """The nodes that a search from the top never gets to, each with how far a part gets there."""
    nodes = list(all_nodes(backend))
    for part, readers in islice(_readers(rule).items(), _MOST_PARTS):
        alone = replace(rule, roots=(part,), guards=())
        for graph, node in nodes:
            if not is_call_of(part, node, backend):
                continue
            users = users_of(node)
            if not any(is_call_of(each, user, backend) for each in readers for user in users):
                fed = " and ".join(dict.fromkeys(map(operator_name, users))) or "only an output"
                yield node, _attempt(backend, graph, alone, node, readers[0], fed)


def _readers(rule: Rule) -> dict[p.Pattern, list[p.Pattern]]:
    """Each operator below the top, with those that may stand directly above it."""
    found: dict[p.Pattern, list[p.Pattern]] = {}
    for reader in filter(_is_operator, p.walk(*rule.written_roots)):
        below = list(p.children(reader))
        for part in below:
            if _is_operator(part):
                found.setdefault(part, []).append(reader)
            else:
                below += p.children(part)
    return found


def _is_operator(pattern: p.Pattern) -> bool:
    return isinstance(pattern, p.Call | p.Native)


def _attempt(
    backend: Backend, graph: Graph, rule: Rule, node: Node, reader: p.Pattern, fed: str
) -> Cause:
    """Only the structure counts: expressions may read variables that the part doesn't bind."""
    misses: list[Miss] = []
    new_builder = partial(Builder, backend, graph, None)
    search = Search(backend, graph, rule, new_builder, misses.append, Siblings())
    if not search.meet(goal_at(rule, node)) and misses:
        return missed(backend, max(misses, key=lambda miss: miss.progress))
    message = f"`{' '.join(rule.roots[0].span.text.split())}` matches, but it feeds {fed}"
    return Cause(progress_of(search.nodes, search.bindings), reader.span, "operator", message)
