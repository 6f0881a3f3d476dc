"""The nodes that are still to be looked at, earliest first."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush

from rewritelang.graph import Node

Entry = tuple[int, int, int, Node]  # at one position, newer nodes feed older ones


class Worklist:
    """Each entry has a reach: how many levels of readers may be affected beyond the node.

    A phase's first nodes wait in a sorted list, so that the heap stays small.
    """

    def __init__(self) -> None:
        self._latest_first: list[Entry] = []
        self._heap: list[Entry] = []
        self._reach: dict[Node, int] = {}
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._reach)

    def extend(self, nodes: Iterable[Node]) -> None:
        new = [node for node in nodes if node not in self._reach]
        self._reach.update(dict.fromkeys(new, 0))
        self._latest_first += [(n.position, -n.generation, next(self._serials), n) for n in new]
        self._latest_first.sort(reverse=True)

    def push(self, node: Node, reach: int = 0) -> None:
        if node not in self._reach:
            heappush(self._heap, (node.position, -node.generation, next(self._serials), node))
            self._reach[node] = reach
        elif reach > self._reach[node]:
            self._reach[node] = reach

    def drain(self) -> Iterator[tuple[Node, int]]:
        """Takes each node off, those that are pushed meanwhile too."""
        heap, listed, reach = self._heap, self._latest_first, self._reach
        while reach:
            from_heap = heap and (not listed or heap[0] < listed[-1])
            node = (heappop(heap) if from_heap else listed.pop())[3]
            yield node, reach.pop(node)
