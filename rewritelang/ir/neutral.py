"""A stand-in for a backend that writes neutral calls as they are, so that it refuses none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rewritelang.ir import Graph, Node, Value, tensors_in
from rewritelang.ir.backend import Backend
from rewritelang.ir.builder import Builder
from rewritelang.ir.ops import Op

NEUTRAL = "neutral"  # the kind of its nodes, whose attrs are the operator and its arguments


class NeutralBackend:
    """Native calls, and all other questions, go to the `real` backend."""

    def __init__(self, real: Backend) -> None:
        self._real = real

    @property
    def backend(self) -> Backend:
        return self  # type: ignore[return-value]

    def emit(self, builder: Builder, op: Op, args: tuple[Any, ...]) -> Sequence[Value]:
        count = len(op.result_types(args)) if op.multiple else 1
        results = builder.add(NEUTRAL, tensors_in(args), (op, args), count)
        if op.name == "sizes":
            results[0].contents = np.array(args[0], object)
        return results

    def lift(self, node: Node, graph: Graph) -> tuple[Op, Sequence[Any]] | None:
        return node.attrs if node.kind == NEUTRAL else self._real.lift(node, graph)

    def native_names(self, kind: str) -> tuple[str, ...]:
        return () if kind == NEUTRAL else self._real.native_names(kind)

    def memory_order(self, value: Value) -> tuple[int, ...]:
        return tuple(range(value.rank))

    def objection(self, *_: Any) -> None:
        return None

    def sharing_key(self, _: Value) -> None:
        return None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)
