"""Finds the nodes whose rounding a quantizer would magnify to a whole quantization step."""

from collections.abc import Iterable

from rewritelang.ir import Effect, Graph, Node, Refused, Value
from rewritelang.ir.backend import Backend
from rewritelang.ir.traits import Trait

_MAGNIFIES = Trait.QUANTIZES | Trait.PHASE_ANGLE


def is_approximated(node: Node) -> bool:
    """Whether an element's last digit depends on the kernel, and even on its place."""
    return node.op is not None and node.op.elementwise and Trait.STEADY not in node.op.traits


class AheadOfQuantizer(Refused):
    remedy = "--allow-quantization-noise"

    def __init__(self) -> None:
        super().__init__(
            f"a quantizer or a phase angle would magnify its rounding; {self.remedy} permits that"
        )


class Quantizers:
    """Only the main graph is traced. What a body or a function gives may reach any quantizer."""

    def __init__(self, backend: Backend) -> None:
        self._main = backend.graphs[0]
        graphs = [inner for top in backend.graphs for inner in top.walk()]
        found = [
            node for graph in graphs for node in graph.nodes if backend.traits(node) & _MAGNIFIES
        ]
        found = [node for node in found if not all(value.const for value in node.operands())]
        self.exist = bool(found)
        self._are_traceable = all(node in self._main.nodes for node in found)
        self._ahead: set[Node] = set()
        self._mark(value for node in found for value in node.operands())
        # What is written through a view reaches its users along no edge.
        mutated = [n for n in self._main.nodes if n.effects & Effect.NO_MATCH] if found else []
        if not self._ahead.union(found).isdisjoint(mutated):
            self._mark(value for node in mutated for value in node.operands())

    def follow(self, graph: Graph, node: Node) -> bool:
        """Whether a quantizer may read something that depends on the node."""
        is_traced = self._are_traceable and graph is self._main
        return self.exist and (node in self._ahead or not is_traced)

    def note_replacement(self, old: Value, new: Value) -> None:
        if old.producer in self._ahead:
            self._mark([new])

    def _mark(self, values: Iterable[Value]) -> None:
        stack = list(values)
        while stack:
            node = stack.pop().producer
            if node is not None and node not in self._ahead:
                self._ahead.add(node)
                stack += node.operands()
