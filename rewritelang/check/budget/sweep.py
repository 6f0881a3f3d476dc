"""Runs a graph piece by piece on several sets of inputs, so that values can be read and altered."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from rewritelang.check.verify.fragments import ancestors
from rewritelang.check.verify.inputs import Arrays
from rewritelang.ir import Node, Value, dtypes
from rewritelang.ir.backend import Backend


class Sweep:
    """Each set of inputs is a lane. Asked in running order, a lane costs one run of the model.

    Only one piece is loaded at a time, and only the arrays that later nodes read are kept.
    `on_output` is given each of the model's outputs, in all lanes, once it is final.
    """

    def __init__(
        self, backend: Backend, lanes: Sequence[Arrays], on_output: Callable[[Arrays], None]
    ) -> None:
        self._backend = backend
        self._graph = backend.graphs[0]
        self._on_output = on_output
        self._count = len(lanes)
        self._given = {v: [lane[i] for lane in lanes] for i, v in enumerate(self._graph.inputs)}
        self._arrays: dict[Value, Arrays] = {}
        self._done: set[Node] = {self._graph.result}

    def lanes(self, values: Sequence[Value]) -> list[Arrays]:
        """For each lane, these values. Raises `CannotRun`."""
        if missing := [value for value in values if not self._has(value)]:
            self._compute(missing)
        columns = [self._given.get(value) or self._arrays[value] for value in values]
        return [[column[lane] for column in columns] for lane in range(self._count)]

    def add(self, value: Value, lane: int, change: np.ndarray) -> None:
        """The nodes that are still to run will read the sum."""
        array = self._arrays[value][lane]
        self._arrays[value][lane] = (array + change).astype(array.dtype, copy=False)

    def release(self, keep: Collection[Value] = ()) -> None:
        for value in list(self._arrays):
            if value not in keep and self._done.issuperset(value.users):
                arrays = self._arrays.pop(value)
                if self._graph.result in value.users:
                    self._on_output(arrays)

    def finish(self) -> None:
        outputs = [v for v in self._graph.outputs if v.producer and _can_be_passed(v)]
        self.lanes([value for value in outputs if value.producer not in self._done])
        self._done.update(self._graph.nodes)
        self.release()

    def _has(self, value: Value) -> bool:
        return value in self._arrays or value in self._given

    def _compute(self, wanted: Sequence[Value]) -> None:
        nodes = ancestors(wanted, lambda value: not self._has(value))
        inside = set(nodes)
        read = dict.fromkeys(value for node in nodes for value in node.operands())
        inputs = [value for value in read if value.producer not in inside and self._has(value)]
        outputs = dict.fromkeys(wanted)
        for node in reversed(nodes):
            later = [
                value
                for value in node.outputs
                if self._graph.result in value.users or not self._done.issuperset(value.users)
            ]
            outputs.update((v, None) for v in later if _can_be_passed(v) and not self._has(v))
            if all(map(_can_be_passed, later)):  # or it is run again by those who read it
                self._done.add(node)
        run = self._backend.fragment(inputs, nodes, list(outputs))
        results = list(map(run, self.lanes(inputs)))
        for place, value in enumerate(outputs):
            self._arrays[value] = [result[place] for result in results]


def _can_be_passed(value: Value) -> bool:
    return value.dtype in dtypes.COMPUTABLE
