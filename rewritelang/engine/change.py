"""One step of rewriting, worked out but not yet made."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from rewritelang.compile.rule import Rule
from rewritelang.graph import Graph, Node, Value, in_running_order

# The names of the steps that the engine takes by itself.
FOLDING = "constant folding"
MERGING = "common subexpressions"
SHARING = "duplicate weights"
BRANCHING = "constant branches"
DEAD_CODE = "dead code"


@dataclass(eq=False)
class Change:
    """The readers of each of `old` are to read the `new` value in the same place.

    `matched` are the nodes that the step is about, and `added` the new ones, in running order.
    Nodes go on changing after the step, so an observer copies what it wants to keep.
    """

    name: str
    graph: Graph
    old: Sequence[Value]
    new: Sequence[Value]
    matched: Collection[Node]
    added: Sequence[Node] = ()
    rule: Rule | None = None

    @property
    def root(self) -> Node:
        root = self.old[0].producer
        assert root is not None
        return root

    @cached_property
    def used(self) -> dict[Value, None]:
        """The values that the replacement reads or is."""
        return dict.fromkeys([*self.new, *(v for node in self.added for v in node.operands())])

    @cached_property
    def dying(self) -> dict[Node, None]:
        """The matched nodes that nothing will read afterwards."""
        dying: dict[Node, None] = {}
        for node in reversed(in_running_order(self.matched)):
            if all(
                value not in self.used and (value in self.old or _within(value.readers, dying))
                for value in node.outputs
            ):
                dying[node] = None
        return dying

    def gained_bytes(self) -> list[int]:
        return [value.const.nbytes for value in self.used if value.const and not value.readers]

    def freed_bytes(self) -> list[int]:
        read = dict.fromkeys(value for node in self.dying for value in node.operands())
        return [
            value.const.nbytes
            for value in read
            if value.const
            and value not in self.used
            and _within(value.readers, self.dying)
            and value not in self.graph.captures
        ]


def _within(readers: Collection[Node], nodes: Collection[Node]) -> bool:
    return len(readers) <= len(nodes) and all(reader in nodes for reader in readers)
