"""The nodes that are still to be looked at, earliest first."""

from __future__ import annotations

import heapq
import itertools

from rewritelang.graph import Node


class Worklist:
    """Each entry has a reach: how many levels of readers may be affected beyond the node."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, int, Node]] = []
        self._reach: dict[Node, int] = {}
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._reach)

    def push(self, node: Node, reach: int = 0) -> None:
        if node not in self._reach:
            # At one position, newer nodes feed older ones.
            heapq.heappush(self._heap, (node.position, -node.generation, next(self._serials), node))
            self._reach[node] = reach
        elif reach > self._reach[node]:
            self._reach[node] = reach

    def pop(self) -> tuple[Node, int]:
        node = heapq.heappop(self._heap)[-1]
        return node, self._reach.pop(node)
