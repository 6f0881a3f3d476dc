"""One step of rewriting, worked out but not yet made."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from rewritelang.ir import Graph, Node, Value, in_running_order


@dataclass(eq=False, slots=True)
class Edit:
    """The users of each of `old` are to read the `new` value in the same place.

    `matched` are the nodes that the step is about, and `added` the new ones, in running order.
    `used` are the values that the replacement reads or is, and `dying` the matched nodes that
    nothing will read afterwards. A deliberate edit is meant to change the results.
    Nodes go on changing after the step, so an observer copies what it wants to keep.
    """

    name: str
    graph: Graph
    old: Sequence[Value]
    new: Sequence[Value]
    matched: Collection[Node]
    added: Sequence[Node] = ()
    is_deliberate: bool = False
    used: dict[Value, None] = field(init=False)
    dying: dict[Node, None] = field(init=False)

    def __post_init__(self) -> None:
        self.used = dict.fromkeys(self.new)
        for node in self.added:
            self.used.update(dict.fromkeys(filter(None, node.inputs)))
        self.dying = {}
        dying, old = self.dying.keys(), set(self.old)
        for node in reversed(in_running_order(self.matched)):
            for value in node.outputs:
                if value in self.used or not (value in old or value.users.keys() <= dying):
                    break
            else:
                self.dying[node] = None

    @property
    def root(self) -> Node:
        root = self.old[0].producer
        assert root is not None
        return root

    def gained_bytes(self) -> list[int]:
        return [value.const.nbytes for value in self.used if value.const and not value.users]

    def freed_bytes(self) -> list[int]:
        return freed_bytes([self])


def freed_bytes(edits: Sequence[Edit]) -> list[int]:
    """Of each constant that nothing reads once all these edits of one graph are made."""
    dying = {node: None for edit in edits for node in edit.dying}
    kept = {value for edit in edits for value in edit.used}
    return [
        value.const.nbytes
        for value in dict.fromkeys(value for node in dying for value in node.operands())
        if value.const
        and value not in kept
        and value.users.keys() <= dying.keys()
        and value not in edits[0].graph.captures
    ]
