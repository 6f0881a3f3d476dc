"""What follows from `operator` declarations: result types, and nodes to run in a kernel's place.

A declaration is a rule from a call to its meaning, so both are a matter of matching that rule.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from rewritelang.ir import Graph, Node, Refused, Sym, TensorType, Unknown, Value, dims
from rewritelang.ir.backend import Backend
from rewritelang.ir.builder import Builder
from rewritelang.ir.folding import FREE_BYTES
from rewritelang.ir.neutral import NeutralBackend
from rewritelang.lang.compile.loader import library_operators
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.match.matcher import matches


class Expansion(NamedTuple):
    """`results` has None for an output that the declaration leaves open."""

    nodes: list[Node]
    results: list[Value | None]


def declare(backend: Backend, rules: Sequence[Rule]) -> None:
    """Tells the backend of the operators that come with these rules."""
    if rules:
        shared = groupby(map(attrgetter("operators"), rules))  # the rules of one set have the same
        backend.declarations = {name: own for each, _ in shared for name, own in each.items()}


def lowerings(backend: Backend, kind: str) -> Sequence[Rule]:
    """The rules' own declarations of the operator, or else the library's."""
    names = (kind, *backend.native_names(kind))
    known = (backend.declarations, library_operators())
    return next((each[name] for each in known for name in names if name in each), ())


def stands_in(backend: Backend, kind: str) -> bool:
    """Whether only its declaration can run the operator here."""
    return not backend.has_kernel(kind) and bool(lowerings(backend, kind))


def expansion(backend: Backend, graph: Graph, node: Node) -> Expansion:
    """New nodes that compute what the node is declared to. Raises `Refused` or `Unknown`."""
    rules = lowerings(backend, node.kind)
    for rule in rules:
        for match in matches(backend, graph, rule, node, partial(Builder, backend, graph, None)):
            builder = match.scope.builder
            builder.fold = False  # the guards may have needed data; the weights stay unread
            found = rule.replacements[0].evaluate(match.scope)
            given = found if isinstance(found, tuple) else (found,)
            results = [each if isinstance(each, Value) else None for each in given]
            return Expansion(builder.needed_for(list(filter(None, results))), results)
    operands = ", ".join(str(value and value.type) for value in node.inputs)
    raise Refused(f"{node.kind}({operands}) doesn't fit its declaration at {rules[0].span}")


def expand(backend: Backend) -> None:
    """Puts their meaning in the place of all typed nodes whose declaration `stands_in`."""
    for graph in [inner for top in backend.graphs for inner in top.walk()]:
        waiting = graph.ordered()
        for node in waiting:
            if not stands_in(backend, node.kind):
                continue
            nodes, results = expansion(backend, graph, node)
            for new in nodes:
                graph.insert(new)
            for old, result in zip(node.outputs, results):
                if result is not None:
                    graph.redirect(old, result)
            if not node.is_unused():
                raise Refused(f"a result of {node.kind} is read that its declaration leaves open")
            graph.remove(node)
            waiting += nodes


def require_meaning(backend: Backend, nodes: Iterable[Node]) -> None:
    """A call that has no kernel has to fit its declaration. Raises `Refused` or `Unknown`."""
    for node in nodes:
        if node.op is None and stands_in(backend, node.kind):
            expansion(NeutralBackend(backend).backend, Graph(), node)


class DeclaredTypes:
    """Works a call's result types out once for all like it, since a model's layers repeat."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._found: dict[Hashable, list[TensorType]] = {}

    def infer(self, node: Node) -> None:
        untyped = (v for v in node.outputs if v.is_tensor and None in (v.dtype, v.shape))
        if not any(untyped) or not (rules := lowerings(self._backend, node.kind)):
            return
        likeness = rules[0], node.attrs, *map(_likeness, node.inputs)
        if (types := self._found.get(likeness)) is None:
            types = self._types(node)
            # Results may share a new symbol only if their operands are of the same sizes.
            if _symbols(types) <= _symbols(value.type for value in node.operands()):
                self._found[likeness] = types
        for value, found in zip(node.outputs, types):
            value.learn_type(found)

    def _types(self, node: Node) -> list[TensorType]:
        try:
            results = expansion(NeutralBackend(self._backend).backend, Graph(), node).results
        except (Refused, Unknown):
            return []
        return [value.type if value else TensorType() for value in results]


def _likeness(value: Value | None) -> Any:
    """Small constants and sizes may steer a shape."""
    if value is None or (value.const is not None and value.const.nbytes <= FREE_BYTES):
        return value
    sizes = () if value.contents is None else value.contents.flat
    return value.type, value.const is None, *sizes


def _symbols(types: Iterable[TensorType]) -> set[Sym]:
    return {s for each in types for size in each.shape or () for s in dims.symbols_in(size)}
