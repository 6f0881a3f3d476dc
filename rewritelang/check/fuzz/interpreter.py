"""Runs a graph node by node: on the NumPy references, or else on the backend."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rewritelang.ir import Constant, Graph, Node, Sym, Unknown, Value, dims, dtypes
from rewritelang.ir.backend import Backend
from rewritelang.ir.op import mapped
from rewritelang.ir.semantics import CannotRun, Runner
from rewritelang.ir.traits import Trait

Arrays = Sequence[np.ndarray]
ArrayOf = Callable[[Value], np.ndarray]
# What only the user knows how to run, by the name that rules use. Operands come by position as
# arrays, and attributes by keyword.
Operators = Mapping[str, Callable[..., Any]]
Requirement = Callable[[Node, ArrayOf], None]  # raises `Undefined`
_FROM_SEQUENCES = ("onnx.SequenceAt", "onnx.SequenceLength", "onnx.ConcatFromSequence")


class Undefined(Exception):
    """The graph has no defined result on these inputs."""


class MayCrash(Undefined):
    """A kernel of the graph is known to kill the process on some inputs like these."""


class Interpreter:
    def __init__(self, backend: Backend, graph: Graph, operators: Operators) -> None:
        self.backend = backend
        self.graph = graph
        self.inputs = graph.inputs
        self.nodes = graph.ordered()
        self._operators = operators
        self._fragments: dict[Node, Runner] = {}
        self._sizes: dict[Sym, int] = {}

    @property
    def has_custom_operator(self) -> bool:
        return any(map(self._custom, self.nodes))

    @property
    def may_crash(self) -> bool:
        """Whether some inputs would kill this process. `as_typed` raises `Undefined` for those."""
        divisions = (node for node in self.nodes if Trait.DIVIDES in self.backend.traits(node))
        divides_integers = any(node.outputs[0].dtype in dtypes.INTEGERS for node in divisions)
        return divides_integers or any(map(self._dies_if_empty, self.nodes))

    def _dies_if_empty(self, node: Node) -> bool:
        return Trait.CRASHES_IF_EMPTY in self.backend.traits(node)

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

        note(self.inputs, inputs)
        for node in self.nodes:
            if not is_sequence(node.outputs[0]):
                note(node.outputs, step(node, array_of))
        return [array_of(value) for value in self.graph.outputs]

    def as_typed(self, inputs: Arrays, *requirements: Requirement) -> list[np.ndarray]:
        """Rounded to each value's dtype. Raises `Undefined`, and `CannotRun` for a native call."""

        def step(node: Node, array_of: ArrayOf) -> Arrays:
            for require in requirements:
                require(node, array_of)
            if self._dies_if_empty(node) and not all(array_of(v).size for v in node.operands()):
                raise MayCrash("an empty operand may kill onnxruntime")
            args = self.arguments(node, lambda value: Constant.of(array_of(value)))
            if node.op is None or args is None:
                return self.on_backend(node, array_of)
            self.require(node, node.op.defined, array_of)
            with reference_errors():
                dtype = node.outputs[0].dtype or args[0].dtype
                return node.op.compute(_plain(args) if node.op.elementwise else args, dtype)

        return self.run(inputs, step)

    def require(self, node: Node, holds: Callable[..., Any] | None, array_of: ArrayOf) -> None:
        """Raises `Undefined` unless a condition on the node's neutral arguments holds."""
        if holds and (args := self.arguments(node, array_of)) is not None:
            with np.errstate(all="ignore"), reference_errors():
                if not holds(*args):
                    raise Undefined(f"{node.op} has no certain result for these operands")

    def arguments(self, node: Node, tensor: Callable[[Value], Any]) -> tuple | None:
        """The node's neutral arguments in this run, if they can be told."""

        def size(symbolic: Sym) -> int:
            with reference_errors():
                return dims.evaluate(symbolic, self._sizes)

        if node.op is None or any(
            value.users for value in node.outputs[1:] if not node.op.multiple
        ):
            return None
        try:
            return mapped(tensor, Value, mapped(size, Sym, node.args))
        except KeyError:  # a size that only the run itself knows
            return None

    def on_backend(self, node: Node, array_of: ArrayOf) -> Arrays:
        if function := self._custom(node):
            return self._call_custom(node, function, array_of)
        nodes = [node]
        for each in nodes:  # a sequence can't be passed in, so it is made again
            nodes += [v.producer for v in each.operands() if v.producer and is_sequence(v)]
        read = (v for each in nodes for v in each.operands() if not is_sequence(v))
        inputs = list(dict.fromkeys(value for value in read if value.const is None))
        arrays = [array_of(value) for value in inputs]
        for value, array in zip(inputs, arrays):
            value.dtype = value.dtype or dtypes.from_numpy(array.dtype)
        if node not in self._fragments:
            self._fragments[node] = self.backend.fragment(inputs, nodes[::-1], node.outputs)
        results = self._fragments[node](arrays)
        if not all(isinstance(each, np.ndarray) for each in results):
            raise CannotRun(f"{node.kind} gives something other than tensors")
        return results

    def _custom(self, node: Node) -> Callable | None:
        names = self.backend.native_names(node.kind) if self._operators else ()
        return next(filter(None, map(self._operators.get, names)), None)

    def _call_custom(self, node: Node, function: Callable, array_of: ArrayOf) -> Arrays:
        values = self.backend.native_call(node).values
        operands = [None if value is None else array_of(value).copy() for value in node.inputs]
        attributes = {k: v for k, v in values.items() if v is not None and not isinstance(v, Value)}
        try:
            with np.errstate(all="ignore"):
                results = function(*operands, **attributes)
        except Exception as failure:  # the user's code may raise anything
            raise CannotRun(f"the function for {node.kind} raised {failure!r}") from None
        return [np.asarray(each) for each in (results if isinstance(results, tuple) else [results])]


def _plain(args: tuple) -> tuple:
    """Float operands as full float64 arrays, since NumPy rounds otherwise on its fast paths."""
    shape = np.broadcast_shapes(*(arg.shape for arg in args if isinstance(arg, Constant)))
    return tuple(
        Constant.of(np.broadcast_to(arg.array(), shape).astype(np.float64, order="C"))
        if isinstance(arg, Constant) and arg.dtype in dtypes.FLOATS
        else arg
        for arg in args
    )


def is_sequence(value: Value) -> bool:
    kind = value.producer.kind if value.producer else ""
    return kind.startswith("onnx.") and "Sequence" in kind and kind not in _FROM_SEQUENCES


@contextlib.contextmanager
def reference_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, IndexError, OverflowError, ZeroDivisionError, Unknown) as error:
        raise Undefined(str(error)) from None
