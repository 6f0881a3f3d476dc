"""Computes nodes whose operands are constant, or come from constants that were too large to store.

A table of relative positions is small, but is made by way of large ones. Only the end of such a
chain has to fit into the model.
"""

from collections.abc import Iterable

from rewritelang.ir import Constant, Graph, Node, Value, folding, in_running_order, tensors_in
from rewritelang.ir.backend import Backend
from rewritelang.ir.builder import Builder
from rewritelang.ir.evaluation import evaluate, evaluate_native
from rewritelang.ir.index import Index
from rewritelang.ir.op import mapped
from rewritelang.ir.traits import Trait

_LONGEST_CHAIN = 256
_MOST_PASSING_BYTES = 64 << 20  # in one graph, of results that are computed but not stored


def data_read(node: Node) -> list[Value]:
    """Without an input that gives only a dtype or known sizes, as CastLike's second does."""
    return node.operands() if node.op is None else tensors_in(node.args)


def _results(node: Node) -> tuple[Value, ...]:
    return node.outputs if node.op is None or node.op.multiple else node.outputs[:1]


def result_bytes(node: Node) -> int:
    """What storing the results would count as, as far as their sizes are known."""
    sizes = (folding.static_bytes(value.type) for value in _results(node))
    return sum(size for size in sizes if size and size > folding.FREE_BYTES)


class ConstantChains:
    def __init__(self, backend: Backend, graph: Graph) -> None:
        self._backend = backend
        self._graph = graph
        self.unstored: dict[Node, None] = {}
        self._stand_ins: dict[Value, Value] = {}
        self._bytes_left = _MOST_PASSING_BYTES

    def is_constant(self, value: Value) -> bool:
        return value.const is not None or value.producer in self.unstored

    def leave(self, node: Node) -> None:
        """The node stays, but its users may yet be folded."""
        if node not in self.unstored and (size := result_bytes(node)) <= self._bytes_left:
            self._bytes_left -= size
            self.unstored[node] = None

    def ending_at(self, node: Node) -> list[Node]:
        """The unstored nodes that it needs and then itself; none if it can't be computed."""
        if not (node.outputs[0].is_tensor and all(map(self.is_constant, data_read(node)))):
            return []
        is_sized = all(folding.static_bytes(value.type) is not None for value in _results(node))
        if not is_sized and Trait.SIZED_BY_DATA not in self._backend.traits(node):
            return []
        chain = [node]
        for each in chain:
            earlier = (value.producer for value in data_read(each) if value.const is None)
            chain += [n for n in dict.fromkeys(earlier) if n is not None and n not in chain]
            if len(chain) > _LONGEST_CHAIN:
                return []
        return in_running_order(chain) if chain[1:] else chain

    def results_of(self, chain: list[Node]) -> list[Constant] | None:
        for node in chain[:-1]:
            if node.outputs[0] not in self._stand_ins:
                if (constants := self._computed(node)) is None:
                    del self.unstored[node]
                    return None
                self._stand_ins.update(zip(node.outputs, map(Value.of, constants)))
        return self._computed(chain[-1])

    def _computed(self, node: Node) -> list[Constant] | None:
        def constant(value: Value) -> Value:
            return self._stand_ins.get(value, value)

        is_direct = _are_stored(node.operands())
        if (op := node.op) is None:
            if not is_direct:
                inputs = [value and constant(value) for value in node.inputs]
                node = Node(node.kind, inputs, [Value(*v.type) for v in node.outputs], node.attrs)
            return evaluate_native(self._backend, node) if _are_stored(node.operands()) else None
        args = node.args if is_direct else mapped(constant, Value, node.args)
        types = [value.type for value in _results(node)]
        if not folding.is_computable(args, types):
            return None

        def emit(given: tuple) -> list[Node]:
            if given is args and is_direct:
                return [node]
            return Builder(self._backend, self._graph, Index(), (), {node: None}).apart(op, given)

        return evaluate(self._backend, op, args, types, emit)


def _are_stored(values: Iterable[Value]) -> bool:
    return all(value.const for value in values)
