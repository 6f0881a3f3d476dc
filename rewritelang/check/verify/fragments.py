"""Parts of a model that are run on their own."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from rewritelang.check.verify.isolation import supervised
from rewritelang.check.verify.sizes import recorded_sizes
from rewritelang.ir import Graph, Node, Value, dtypes, in_running_order
from rewritelang.ir.backend import Backend
from rewritelang.ir.constant import KEPT_BYTES
from rewritelang.ir.ops.analysis import uniform_value, value_range
from rewritelang.ir.semantics import Runner


@dataclass(eq=False)
class Fragment:
    """`nodes` are in running order. They read only `inputs`, each other and stored tensors."""

    backend: Backend
    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]

    @cached_property
    def run(self) -> Runner:
        inputs, outputs = self.inputs, self.outputs
        if self.nodes or not all(value.const or value in inputs for value in outputs):
            return supervised(partial(self.backend.fragment, inputs, self.nodes, outputs))
        return lambda arrays: [
            value.const.array() if value.const else arrays[inputs.index(value)] for value in outputs
        ]

    @cached_property
    def computed(self) -> list[Value]:
        return [value for node in self.nodes for value in node.outputs]

    def key(self) -> Hashable | None:
        """Equal for fragments that compute the very same; None for one with large weights."""
        names: dict[Value | None, Hashable] = {None: None}
        names |= {value: place for place, value in enumerate((*self.inputs, *self.computed))}
        for value in (*(v for node in self.nodes for v in node.operands()), *self.outputs):
            if const := value.const:
                if const.nbytes > KEPT_BYTES or const.dtype not in dtypes.COMPUTABLE:
                    return None
                names[value] = const.dtype, const.shape, const.literal, const.array().tobytes()
            names.setdefault(value, value)
        return (
            *((v.type, uniform_value(v), value_range(v), *recorded_sizes(v)) for v in self.inputs),
            *((n.kind, n.attrs, *n.bodies, *(names[v] for v in n.inputs)) for n in self.nodes),
            *(names[value] for value in self.outputs),
        )


def ancestors(values: Iterable[Value], follow: Callable[[Value], bool]) -> list[Node]:
    """In running order, the nodes behind these values, through the values to `follow` only."""
    found: dict[Node, None] = {}
    stack = list(values)
    while stack:
        value = stack.pop()
        if (node := value.producer) and node not in found and follow(value):
            found[node] = None
            stack += node.operands()
    return in_running_order(found)


def is_stored(graph: Graph, value: Value) -> bool:
    """A constant, or a weight that may be trained or overridden: the backend supplies it."""
    return bool(value.const) or not (
        value.producer or value in graph.inputs or value in graph.captures
    )
