"""Runs a graph node by node: on the NumPy references, or else on the backend."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rewritelang.backends.base import Backend, CannotRun, Runner
from rewritelang.fuzz.custom import Operators, call_custom, implementation
from rewritelang.graph import Constant, Graph, Node, Sym, Unknown, Value, dims, dtypes

Arrays = Sequence[np.ndarray]
ArrayOf = Callable[[Value], np.ndarray]
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
# No specification says what these do with NaN, and kernels differ with the layout.
_ORDERING = ("amax", "amin", "argmax", "argmin", "max_pool")


class Undefined(Exception):
    """The graph has no defined result on these inputs."""


class Interpreter:
    def __init__(self, backend: Backend, graph: Graph, operators: Operators) -> None:
        self.backend = backend
        self.graph = graph
        self.nodes = graph.ordered()
        self._custom = {n: implementation(backend, n, operators) for n in self.nodes}
        self._fragments: dict[Node, Runner] = {}
        self._sizes: dict[Sym, int] = {}

    @property
    def has_custom_operator(self) -> bool:
        return any(self._custom.values())

    @property
    def divides_integers(self) -> bool:
        divisions = (node for node in self.nodes if node.op and node.op.name in _DIVISIONS)
        return any(node.outputs[0].dtype in dtypes.INTEGERS for node in divisions)

    def run(self, inputs: Arrays, step: Callable[[Node, ArrayOf], Arrays]) -> list[np.ndarray]:
        known: dict[Value, np.ndarray] = {}
        self._sizes = {}

        def array_of(value: Value) -> np.ndarray:
            return known[value] if value.const is None else value.const.array()

        def note(values: Sequence[Value], arrays: Arrays) -> None:
            for value, array in zip(values, arrays):
                known[value] = array
                for size, actual in zip(value.shape or (), array.shape):
                    if isinstance(size, Sym):
                        self._sizes.setdefault(size, actual)

        note(self.graph.inputs, inputs)
        for node in self.nodes:
            note(node.outputs, step(node, array_of))
        return [array_of(value) for value in self.graph.outputs]

    def as_typed(self, inputs: Arrays, finite: bool = False) -> list[np.ndarray]:
        """Rounded to each value's dtype. Raises `Undefined`, and `CannotRun` for a native call.

        With `finite`, any other value on the way counts as undefined.
        """

        def step(node: Node, array_of: ArrayOf) -> Arrays:
            args = self.arguments(node, lambda value: Constant.of(array_of(value)))
            if node.op is None or args is None:
                results = self.on_backend(node, array_of)
            else:
                _require_defined(node, args, self.backend.name)
                dtype = node.outputs[0].dtype
                with reference_errors():
                    results = node.op.compute(args, dtype or args[0].dtype)
            seen = (*results, *map(array_of, node.operands())) if finite else ()
            if not all(np.isfinite(each).all() for each in seen):
                raise Undefined("a value isn't finite")
            return results

        return self.run(inputs, step)

    def arguments(self, node: Node, tensor: Callable[[Value], Any]) -> tuple | None:
        """The node's neutral arguments in this run, if they can be told."""

        def concrete(arg: Any) -> Any:
            if isinstance(arg, tuple):
                return tuple(map(concrete, arg))
            if isinstance(arg, Sym):
                with reference_errors(ZeroDivisionError):
                    return dims.evaluate(arg, self._sizes)
            return tensor(arg) if isinstance(arg, Value) else arg

        if node.op is None or any(
            value.readers for value in node.outputs[1:] if not node.op.multiple
        ):
            return None
        try:
            return concrete(node.args)
        except KeyError:  # a size that only the run itself knows
            return None

    def on_backend(self, node: Node, array_of: ArrayOf) -> Arrays:
        if function := self._custom[node]:
            return call_custom(self.backend, node, function, array_of)
        inputs = list(dict.fromkeys(v for v in node.operands() if v.const is None))
        arrays = [array_of(value) for value in inputs]
        for value, array in zip(inputs, arrays):
            value.dtype = value.dtype or dtypes.from_numpy(array.dtype)
        if node not in self._fragments:
            self._fragments[node] = self.backend.fragment(inputs, [node], node.outputs)
        results = self._fragments[node](arrays)
        if not all(isinstance(each, np.ndarray) for each in results):
            raise CannotRun(f"{node.kind} gives something other than tensors")
        return results


@contextlib.contextmanager
def reference_errors(*kinds: type[Exception]) -> Any:
    try:
        yield
    except kinds or (ValueError, IndexError, OverflowError, ZeroDivisionError, Unknown) as error:
        raise Undefined(str(error)) from None


def _require_defined(node: Node, args: tuple, backend: str) -> None:
    assert node.op is not None
    name, first = node.op.name, args[0]
    if not isinstance(first, Constant):
        return
    x = first.array()
    if name in _DIVISIONS and first.dtype in dtypes.INTEGERS:
        divisor = args[1].array()
        with reference_errors():
            wraps = first.dtype in dtypes.SIGNED and (x == np.iinfo(x.dtype).min) & (divisor == -1)
        if not divisor.all() or np.any(wraps):
            raise Undefined("an integer division has no result")
    elif name == "cast" and first.dtype in dtypes.FLOATS and args[1] in dtypes.INTEGERS:
        low, high = dtypes.limits(args[1])
        wide = x.astype(np.float64)
        if not ((wide >= low) & (wide < high)).all():
            raise Undefined(f"a float doesn't fit into {args[1]}")
    elif name == "pow" and first.dtype in dtypes.INTEGERS:
        with np.errstate(all="ignore"), reference_errors():
            exact = abs(x.astype(np.float64)) ** args[1].array()
        if not (exact <= min(dtypes.limits(first.dtype)[1], 2**53)).all():
            raise Undefined("an integer power overflows")
    elif name in _ORDERING and backend == "onnx" and (x != x).any():
        raise Undefined(f"ONNX doesn't say what {name} does with NaN")
