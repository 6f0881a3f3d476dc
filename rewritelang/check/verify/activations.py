"""The arrays that flow through a graph on given inputs, computed as sites ask for them."""

from collections.abc import Sequence

import numpy as np

from rewritelang.check.verify.fragments import Fragment, ancestors
from rewritelang.ir import Value, dtypes
from rewritelang.ir.backend import Backend

_MOST_BYTES = 256 << 20


class Activations:
    """Keeps the most recent ones, so a sweep through the graph costs about one run of it."""

    def __init__(self, backend: Backend, arrays: Sequence[np.ndarray]) -> None:
        self._backend = backend
        self._inputs = dict(zip(backend.graphs[0].inputs, arrays))
        self._recent: dict[Value, np.ndarray] = {}
        self._bytes = 0

    def of(self, values: Sequence[Value]) -> list[np.ndarray]:
        """For values of the main graph. Raises `CannotRun`."""
        if missing := [value for value in values if self._known(value) is None]:
            self._compute(missing)
        arrays = [self._get(value) for value in values]
        while self._bytes > _MOST_BYTES:
            self._bytes -= self._recent.pop(next(iter(self._recent))).nbytes
        return arrays

    def keep(self, values: Sequence[Value], arrays: Sequence[np.ndarray]) -> None:
        for value, array in zip(values, arrays):
            if value.producer and self._known(value) is None:
                self._recent[value] = array
                self._bytes += array.nbytes

    def _known(self, value: Value) -> np.ndarray | None:
        return self._inputs.get(value, self._recent.get(value))

    def _get(self, value: Value) -> np.ndarray:
        if value in self._inputs:
            return self._inputs[value]
        array = self._recent[value] = self._recent.pop(value)
        return array

    def _compute(self, wanted: Sequence[Value]) -> None:
        """Also whatever later nodes will read of the part that is run."""
        nodes = ancestors(wanted, lambda value: self._known(value) is None)
        inside = set(nodes)
        read = dict.fromkeys(value for node in nodes for value in node.operands())
        inputs = [v for v in read if v.producer not in inside and self._known(v) is not None]
        frontier = [
            value
            for node in nodes
            for value in node.outputs
            if value.dtype in dtypes.COMPUTABLE and not inside.issuperset(value.users)
        ]
        outputs = list(dict.fromkeys([*frontier, *wanted]))
        run = Fragment(self._backend, inputs, nodes, outputs).run
        self.keep(outputs, run([self._get(value) for value in inputs]))
