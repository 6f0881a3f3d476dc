"""What is in a model: its operators, and the surroundings of one node as a rule."""

from collections import Counter
from dataclasses import dataclass

from rewritelang.errors import InputError, suggestion
from rewritelang.ir import Node
from rewritelang.ir.backend import Backend
from rewritelang.rewrite.sites import Site, simplified_nodes, users_of
from rewritelang.rewrite.wording import (
    Result,
    counted,
    described,
    node_name,
    operator_name,
    printable,
    table,
)
from rewritelang.tools.skeleton import can_spell, skeleton

DEFAULT_DEPTH = 4
# Keeps a printed pattern within the nesting that a rule may have.
MOST_LEVELS = 24
_USERS_LISTED = 4


@dataclass(frozen=True)
class Operator:
    """`name` is None for nodes without a neutral form. `first` names the first node."""

    name: str | None
    count: int
    native: dict[str, int]
    first: str


@dataclass(frozen=True)
class Histogram(Result):
    """`nodes` are those that rules see; `loaded` were there before constant folding and CSE."""

    backend: str
    opset: int | None
    inputs: list[str]
    outputs: list[str]
    loaded: int
    nodes: int
    operators: list[Operator]

    def __str__(self) -> str:
        opset = f", opset {self.opset}" if self.opset else ""
        size = counted(self.nodes, "node")
        if self.loaded > self.nodes:
            size += f" ({self.loaded:,} before constants were folded and repeats merged)"
        ends = [("input", text) for text in self.inputs]
        ends += [("output", text) for text in self.outputs]
        rows = [
            (op.count, op.name or "-", printable(", ".join(op.native)), printable(op.first))
            for op in self.operators
        ]
        operators = table([("nodes", "operator", "native", "first node"), *rows])
        return f"{table([(self.backend + opset, size), *ends])}\n\n{operators}"


@dataclass(frozen=True)
class Neighbourhood(Result):
    """`rule` is the text of a rule that matches at `root`, and as yet changes nothing."""

    site: Site
    root: Site
    readers: list[Site]
    rule: str

    def __str__(self) -> str:
        notes = [f"Around {self.site}"]
        notes += [f"Ends at {self.root}"] * (self.root != self.site)
        notes += [f"Read by {user}" for user in self.readers[:_USERS_LISTED]]
        if more := self.readers[_USERS_LISTED:]:
            notes.append(f"and by {len(more):,} more")
        return "".join(f"# {note}\n" for note in notes) + self.rule.rstrip()


def histogram(backend: Backend) -> Histogram:
    """The operators of all the model's graphs, commonest first."""
    loaded = sum(len(graph.nodes) for top in backend.graphs for graph in top.walk())
    groups: dict[str, list[Node]] = {}
    for _, node in simplified_nodes(backend):
        groups.setdefault(operator_name(node), []).append(node)
    operators = [
        Operator(
            name if nodes[0].op else None,
            len(nodes),
            dict(Counter(node.kind for node in nodes).most_common()),
            node_name(nodes[0]),
        )
        for name, nodes in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0]))
    ]
    main = backend.graphs[0]
    return Histogram(
        backend.name,
        getattr(backend, "opset", None),
        list(map(described, main.inputs)),
        [
            f"{name}, from {described(value)}" if name not in ("", value.name) else described(value)
            for name, value in zip(backend.output_names(), main.outputs)
        ],
        loaded,
        sum(op.count for op in operators),
        operators,
    )


def neighbourhood(
    backend: Backend, node: str, nth: int | None = None, depth: int = DEFAULT_DEPTH, below: int = 0
) -> Neighbourhood:
    """The rule that matches a node, `depth` levels of operators up to it, and `below` after it.

    `node` is the name of a node or of its result, or else an operator, neutral or native.
    Then `nth` picks among those nodes, from 1.
    """
    if depth < 1 or below < 0 or depth + below > MOST_LEVELS:
        limits = f"at least 1, below at least 0, and both together at most {MOST_LEVELS}"
        raise InputError(f"depth must be {limits}")
    root = chosen = _chosen(backend, node, nth)
    if not can_spell(chosen):
        reason = "it has subgraphs, touches memory that is mutated, or has an unprintable kind"
        raise InputError(f"no pattern can match {Site.of(backend, chosen)}: {reason}")
    for _ in range(below):
        if user := next(filter(can_spell, users_of(root)), None):
            root, depth = user, depth + 1
    users = [Site.of(backend, user) for user in users_of(root)]
    sites = Site.of(backend, chosen), Site.of(backend, root)
    return Neighbourhood(*sites, users, skeleton(backend, root, depth))


def _chosen(backend: Backend, wanted: str, nth: int | None) -> Node:
    nodes = [node for _, node in simplified_nodes(backend)]
    named = {value.name: node for node in reversed(nodes) for value in node.outputs}
    named |= {node.name: node for node in reversed(nodes)}
    named.pop("", None)
    by_operator: dict[str, list[Node]] = {}
    for node in nodes:
        natives = backend.native_names(node.kind)
        for name in {operator_name(node), node.kind, *natives}:
            by_operator.setdefault(name, []).append(node)
    alike = by_operator.get(wanted, [])
    if wanted in named and (not alike or (nth is None and named[wanted] in alike)):
        alike = [named[wanted]]
    if not alike:
        hint = suggestion(wanted, by_operator) or suggestion(wanted, named)
        hint = hint or "; a node that is constant, unread or repeated is gone before rules run"
        raise InputError(printable(f"the model has no node or operator '{wanted}'{hint}"))
    if nth is not None and not 1 <= nth <= len(alike):
        has = counted(len(alike), f"'{printable(wanted)}' node")
        raise InputError(f"the model has {has}, counted from 1, so there is no number {nth}")
    return alike[(nth or 1) - 1]
