"""The two sides of one rewrite, as fragments over the same inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property

from rewritelang.engine.change import Change
from rewritelang.graph import Node, Value, dims, dtypes, in_running_order
from rewritelang.graph.constant import KEPT_BYTES
from rewritelang.ops.facts import uniform_value, value_range
from rewritelang.verify.compare import TOLERANCES
from rewritelang.verify.sizes import recorded_sizes

_DEEPEST_REUSE = 16


class Region:
    """`before` has the graph's own nodes, and `after` those that give the new values.

    Valid only until the change is made, since nodes go on changing.
    """

    def __init__(self, change: Change) -> None:
        self.change = change
        self._nodes = dict.fromkeys(change.matched)
        self._free = dict.fromkeys(self._read_from_outside(self._nodes))
        self._nodes.update(dict.fromkeys(change.added))
        self._computable: dict[Node, bool] = {}
        for value in change.used:
            self._adopt(value, _DEEPEST_REUSE)
        self.after = ancestors(change.new, lambda value: value.producer in self._nodes)
        reused = [value for node in self.after if node.live for value in node.outputs]
        self.before = ancestors([*change.old, *reused], lambda value: value.producer in self._nodes)
        outside = self._read_from_outside([*self.before, *self.after], change.new)
        self.inputs = list(dict.fromkeys(outside))

    @cached_property
    def computed(self) -> list[Value]:
        return [value for node in (*self.before, *self.after) for value in node.outputs]

    @cached_property
    def sized(self) -> list[Value]:
        """The old side's inner values whose recorded sizes hold for some inputs only."""
        inner = (v for node in self.before for v in node.outputs if v not in self.change.old)
        return [
            value
            for value in inner
            if value.dtype in dtypes.COMPUTABLE
            and value.readers
            and not dims.is_static(recorded_sizes(value))
        ]

    def _read_from_outside(self, nodes: Iterable[Node], also: Sequence[Value] = ()) -> list[Value]:
        read = [*(value for node in nodes for value in node.operands()), *also]
        return [v for v in read if not self._is_stored(v) and v.producer not in self._nodes]

    def _is_stored(self, value: Value) -> bool:
        """A constant, or a weight that may be trained or overridden: the backend supplies it."""
        graph = self.change.graph
        return bool(value.const) or not (
            value.producer or value in graph.inputs or value in graph.captures
        )

    def _adopt(self, value: Value, depth: int) -> bool:
        """Take in the nodes of the graph that the replacement reuses instead of building them."""
        node = value.producer
        if self._is_stored(value) or value in self._free or node in self._nodes:
            return True
        if value.contents is not None:
            return True
        if node is None or node.bodies or not depth:
            return False
        if node not in self._computable:
            self._computable[node] = all(self._adopt(v, depth - 1) for v in node.operands())
        if self._computable[node]:
            self._nodes[node] = None
        return self._computable[node]

    def loosest_tolerance(self) -> float:
        """That of the least precise float that is computed on either side."""
        return max((TOLERANCES.get(v.dtype or "", 0.0) for v in self.computed), default=0.0)

    def key(self) -> Hashable | None:
        """Equal for sites that compute the very same; None for one with large weights."""
        nodes = [*self.before, *self.after]
        names: dict[Value | None, Hashable] = {None: None}
        names |= {value: place for place, value in enumerate((*self.inputs, *self.computed))}
        for value in (*(v for node in nodes for v in node.operands()), *self.change.new):
            if const := value.const:
                if const.nbytes > KEPT_BYTES or const.dtype not in dtypes.COMPUTABLE:
                    return None
                names[value] = const.dtype, const.shape, const.literal, const.array().tobytes()
            names.setdefault(value, value)
        return (
            self.change.name,
            tuple(
                (v.type, uniform_value(v), value_range(v), *recorded_sizes(v)) for v in self.inputs
            ),
            tuple((node.kind, node.attrs, *(names[v] for v in node.inputs)) for node in nodes),
            tuple(names[value] for value in (*self.change.old, *self.change.new)),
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
