"""Nodes that stand behind a constant, an input or an output for a while, so that it can be a root.

A marker is the backend's own identity, so the rest of the engine needn't know of it.
"""

from collections.abc import Iterator

from rewritelang.ir import Graph, Node, Refused, Unknown, Value
from rewritelang.ir.backend import Backend
from rewritelang.ir.builder import Builder
from rewritelang.ir.index import Index


def mark(backend: Backend, graph: Graph, value: Value, output: int | None = None) -> Node | None:
    """All users read the marker then, or only that output does. None if it is no such tensor."""
    if not value.is_tensor or value.dtype is None:
        return None
    builder = Builder(backend, graph, Index(), fold=False)
    builder.position = 0
    try:
        marked = builder.apply("identity", value)
    except (Refused, Unknown):
        return None
    if output is None:
        graph.redirect(value, marked)
        value.replacement = None
    else:
        graph.set_outputs(marked if at == output else v for at, v in enumerate(graph.outputs))
    graph.insert(marked.producer)
    return marked.producer


def unmark(graph: Graph, marker: Node) -> None:
    if marker.live:
        graph.redirect(marker.outputs[0], *marker.operands())
        graph.remove(marker)


def marked_constants(backend: Backend, graph: Graph) -> Iterator[Node]:
    """A marker for each constant that the graph has now, one at a time."""
    for value in graph.constants():
        if value.users and (marker := mark(backend, graph, value)):
            try:
                yield marker
            finally:
                unmark(graph, marker)
