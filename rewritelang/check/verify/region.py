"""The two sides of one rewrite, as fragments over the same inputs."""

from collections.abc import Iterable, Iterator, Sequence

from rewritelang.check.verify.fragments import Fragment, ancestors, is_stored
from rewritelang.ir import Node, Value
from rewritelang.ir.backend import Backend
from rewritelang.ir.lifting import lift
from rewritelang.rewrite.change import Change

_DEEPEST_REUSE = 16


def sides_of(backend: Backend, change: Change) -> tuple[Fragment, Fragment]:
    """Valid only until the change is made, since nodes go on changing."""
    region = _Region(change)
    after = ancestors(change.new, lambda value: value.producer in region.nodes)
    reused = [value for node in after if node.live for value in node.outputs]
    before = ancestors([*change.old, *reused], lambda value: value.producer in region.nodes)
    inputs = list(dict.fromkeys(region.read_from_outside([*before, *after], change.new)))
    return Fragment(backend, inputs, before, change.old), Fragment(
        backend, inputs, after, change.new
    )


class _Region:
    def __init__(self, change: Change) -> None:
        self._graph = change.graph
        self.nodes = dict.fromkeys(change.matched)
        self._free = dict.fromkeys(self.read_from_outside(self.nodes))
        self.nodes.update(dict.fromkeys(change.added))
        self._computable: dict[Node, bool] = {}
        for value in change.used:
            self._adopt(value, _DEEPEST_REUSE)

    def read_from_outside(self, nodes: Iterable[Node], also: Sequence[Value] = ()) -> list[Value]:
        found = [*(value for node in nodes for value in node.operands()), *also]
        return [v for v in found if not is_stored(self._graph, v) and v.producer not in self.nodes]

    def _adopt(self, value: Value, depth: int) -> bool:
        """Take in the nodes of the graph that the replacement reuses instead of building them."""
        node = value.producer
        if is_stored(self._graph, value) or value in self._free or node in self.nodes:
            return True
        if value.contents is not None:
            return True
        if node is None or node.bodies or not depth:
            return False
        if node not in self._computable:
            self._computable[node] = all(self._adopt(v, depth - 1) for v in node.operands())
        if self._computable[node]:
            self.nodes[node] = None
        return self._computable[node]


def converted_nodes(given: Backend, converted: Backend) -> Iterator[tuple[Fragment, Fragment]]:
    """Each node of the main graph, with what inlining or another opset made of it.

    A conversion keeps the names of the values.
    """
    old, new = (_typed_values(backend) for backend in (given, converted))
    graph = given.graphs[0]
    for node in graph.ordered():
        outputs = [value for value in node.outputs if value.users and value.name in new]
        twins = [new[value.name] for value in outputs]
        after = ancestors(twins, lambda v, twins=twins: v in twins or v.name not in old)  # type: ignore[misc]
        names = (value.name for each in (node, *after) for value in each.operands())
        inputs = [
            old[name]
            for name in dict.fromkeys(names)
            if name in old and not is_stored(graph, old[name]) and old[name].producer is not node
        ]
        for value in inputs:
            twin = new.setdefault(value.name, Value())
            value.learn_type(twin.type)
            twin.learn_type(value.type)
        if outputs:
            yield (
                Fragment(given, inputs, [node], outputs),
                Fragment(converted, [new[value.name] for value in inputs], after, twins),
            )


def _typed_values(backend: Backend) -> dict[str, Value]:
    graph = backend.graphs[0]
    for node in graph.ordered():
        lift(backend, graph, node)
    found = (value for node in graph.nodes for value in (*node.operands(), *node.outputs))
    return {value.name: value for value in found if value.name}
