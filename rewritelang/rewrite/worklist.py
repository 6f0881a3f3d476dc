"""The nodes that are still to be looked at, earliest first."""

import itertools
import math
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from operator import attrgetter

from rewritelang.ir import Node
from rewritelang.ir.graph import POSITION

Entry = tuple[int, int, int, Node]  # at one position, newer nodes feed older ones


class Worklist:
    """Each entry has a reach: how many levels of users may be affected beyond the node.

    A phase's first nodes wait in a sorted list, so that the heap stays small.
    """

    def __init__(self) -> None:
        self._latest_first: list[Node] = []
        self._heap: list[Entry] = []
        self._reach: dict[Node, int] = {}
        self._serials = itertools.count()
        self._swept = math.inf  # beyond this position, every node that matters is still to come

    def __len__(self) -> int:
        return len(self._reach)

    def start(self, nodes: Iterable[Node], is_sweep: bool = False) -> None:
        """Begin afresh. A sweep has every node whose operator some rule starts with."""
        self._swept = -1 if is_sweep else math.inf
        self._heap, self._reach = [], dict.fromkeys(nodes, 0)
        newest_first = sorted(self._reach, key=attrgetter("generation"), reverse=True)
        self._latest_first = sorted(newest_first, key=POSITION)[::-1]

    def push(self, node: Node, reach: int = 0) -> None:
        if node not in self._reach:
            heappush(self._heap, (node.position, -node.generation, next(self._serials), node))
            self._reach[node] = reach
        elif reach > self._reach[node]:
            self._reach[node] = reach

    def spread(self, node: Node, reach: int) -> None:
        """Queue the users of a node whose operands changed, unless a sweep will get to them."""
        for value in node.outputs:
            for user in value.users:
                if user.position <= self._swept and user.live:
                    self.push(user, reach)

    def drain(self) -> Iterator[tuple[Node, int]]:
        """Takes each node off, those that are pushed meanwhile too."""
        heap, listed, reach = self._heap, self._latest_first, self._reach
        while reach:
            if heap and (not listed or heap[0] < (listed[-1].position, -listed[-1].generation)):
                node = heappop(heap)[3]
            else:
                node = listed.pop()
            if node.position > self._swept:
                self._swept = node.position
            yield node, reach.pop(node)
