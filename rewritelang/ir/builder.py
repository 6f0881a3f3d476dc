"""New nodes under construction. The graph doesn't change until the engine accepts them."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from rewritelang.ir import (
    Constant,
    Dim,
    Effect,
    Graph,
    Node,
    Number,
    Refused,
    Sym,
    TensorType,
    Unknown,
    Value,
    dtypes,
    folding,
    in_running_order,
    tensors_in,
)
from rewritelang.ir.constant import HALVES
from rewritelang.ir.evaluation import evaluate
from rewritelang.ir.graph import POSITION, ancestors
from rewritelang.ir.index import Index, call_key, contents_key, exists
from rewritelang.ir.lifting import lift
from rewritelang.ir.observation import Observer
from rewritelang.ir.ops import OPS, IllTyped, Kind, Op
from rewritelang.ir.semantics import Semantics
from rewritelang.ir.traits import Trait

_NEUTRAL_OPERANDS = {"bias": 0, "weight": 1, "zero": 0}  # left out where they have this value


class Emitter(Semantics):
    """The part of a backend that writes operators as native nodes."""

    @abstractmethod
    def emit(self, builder: Builder, op: Op, args: tuple[Any, ...]) -> Sequence[Value]:
        """Add native nodes for an operator to the builder, or raise `Refused`.

        `args` are normalized and well typed. Emitting the same twice gives the same nodes, which
        is how the engine sees that a rewrite changes nothing.
        """

    @abstractmethod
    def emit_native(
        self,
        builder: Builder,
        name: str,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        count: int,
    ) -> Sequence[Value]:
        """Likewise for a native name. `count` outputs are wanted, where the operator is free."""

    @abstractmethod
    def metadata(self, node: Node) -> Mapping[str, Any]:
        """What the model records of a loaded node. New nodes inherit that of their origin."""

    def memory_order(self, value: Value) -> tuple[int, ...]:
        """The tensor's axes, from the outermost in memory to the innermost. May raise `Unknown`."""
        return tuple(range(value.rank))


class Builder:
    """Builds a replacement for `roots`, which are among the `matched` nodes.

    Without roots it builds at the end of the graph: `finish` then makes a whole model of a blank
    one. `fold=False` keeps calls on constants as nodes.
    """

    def __init__(
        self,
        backend: Emitter,
        graph: Graph,
        index: Index | None = None,
        roots: Sequence[Node] = (),
        matched: Collection[Node] = (),
        fold: bool = True,
    ) -> None:
        self.backend = backend
        self.graph = graph
        self.roots = roots
        self.position = min(map(POSITION, roots)) if roots else len(graph.nodes)
        self.nodes: dict[Node, None] = {}
        self._index = index or Index()
        self.matched = matched
        self.fold = fold
        self.inputs: dict[str, Value] = {}  # those that the replacement gives the model
        self.observer: Observer | None = None  # an approximation's, whose last digits don't count
        self.folds: dict[Value, list[tuple[Op, tuple]]] = {}  # the calls that gave each constant
        self._calls: dict[Hashable, Node] = {}
        if index is None:
            self._index.add_values(graph.inputs)

    # For rules and backends

    def apply(self, name: str, *positional: Any, **keywords: Any) -> Any:
        """Call a neutral operator. Gives a value, or a list of them for `split`."""
        op = OPS[name]
        try:
            args = op.normalized(self._with_tensors(op, op.bind(positional, keywords)))
            types = op.result_types(args)
        except IllTyped as reason:
            raise Refused(f"the replacement is ill-typed: {reason}") from None
        if op.rearranges or Trait.CONVERTS in op.traits:
            _require_digits(args)
        may_fold = self.fold and Trait.QUANTIZED not in op.traits
        if may_fold and folding.is_computable(args, types) and not folding.inflates(args, types):
            values: Sequence[Value] = self._folded(op, args, types)
            self.folds.setdefault(values[0], []).append((op, args))
        else:
            values = self.backend.emit(self, op, args)
            for value, expected in zip(values, types):
                self.assume_type(value, expected)
        return list(values) if op.multiple else values[0]

    def constant(self, array: np.ndarray) -> Value:
        return self.shared(Value.of(Constant.of(array)))

    def new_input(self, name: str, wanted: TensorType) -> Value:
        if name not in self.inputs:
            self.inputs[name] = Value(*wanted, name)
            self._index.add_values([self.inputs[name]])
        if self.inputs[name].type != wanted:
            raise Refused(f"input '{name}' is both {self.inputs[name].type} and {wanted}")
        return self.inputs[name]

    def meta(self, value: Value) -> Mapping[str, Any]:
        if (node := value.producer) is None:
            return {}
        return {**self.backend.metadata(node.origin), **(node.meta or {})}

    def with_meta(self, value: Value, entries: Mapping[str, Any]) -> Value:
        """The value of a like node that has these entries too, and is never merged with another."""
        if (old := value.producer) is None or old.bodies:
            raise Refused("only an operator's result has a node to hold metadata")
        read = (user for result in old.outputs for user in result.users)
        if old not in self.roots and not all(user in self.matched for user in read):
            raise Refused(f"other nodes read this {old.kind}, so its metadata has to stay")
        outputs = [Value(*result.type) for result in old.outputs]
        node = Node(old.kind, old.inputs, outputs, old.attrs, effects=old.effects | Effect.NO_MERGE)
        node.position, node.meta = old.position, {**(old.meta or {}), **entries}
        lift(self.backend, self.graph, node)
        self.nodes[node] = None
        return outputs[old.outputs.index(value)]

    def part_between(self, whole: Value, start: Dim, stop: Dim) -> Value | None:
        """The operand that fills just this stretch of a concatenation."""
        if (node := whole.producer) is None or node.op is not OPS["concat"]:
            return None
        return self._index.parts(node).get((start, stop))

    def unfolded(self, name: str, *args: Any) -> Value:
        """A call on constants that stays in the graph."""
        may_fold, self.fold = self.fold, False
        try:
            value = self.apply(name, *args)
        finally:
            self.fold = may_fold
        if value.producer in self.nodes:
            value.producer.effects |= Effect.NO_FOLD
        return value

    def literal(self, number: Number, dtype: str | None) -> Value:
        """A Python number as a scalar of the dtype, which must be able to hold it."""
        if dtype not in dtypes.COMPUTABLE:
            raise Unknown(f"no dtype is known for the literal {number}")
        if dtype in dtypes.FLOATS:
            number = float(number)
        else:
            low, high = dtypes.limits(dtype)
            if not low <= number <= high or number != int(number):
                raise Refused(f"{number} is no {dtype}")
            number = bool(number) if dtype == "bool" else int(number)
        value = self.graph.literal(number, dtype)
        return value if self.backend.takes_numbers or dtype in HALVES else self.shared(value)

    # For backends

    def add(
        self,
        kind: str,
        inputs: Sequence[Value | None],
        attrs: Hashable = (),
        outputs: int = 1,
        effects: Effect = Effect.NONE,
    ) -> tuple[Value, ...]:
        """A native node, read and typed; or the equal one that exists already."""
        node = Node(kind, inputs, [Value() for _ in range(outputs)], attrs, effects=effects)
        node.position = self.position
        for value in inputs:
            if value and value.producer and value.producer.position > node.position:
                node.position = value.producer.position
        key = call_key(node)
        twin = self._root_calls.get(key)
        if twin is None and not (effects and effects & Effect.NO_MERGE):
            twin = self._calls.get(key) or self._index.caller(key)
        if twin is not None:
            twin.position = min(twin.position, node.position)  # it needs only these inputs
            return twin.outputs
        lift(self.backend, self.graph, node)
        self._calls[key] = node
        self.nodes[node] = None
        return node.outputs

    def shared(self, value: Value) -> Value:
        """The graph's own copy of a constant, if it has one."""
        return self._index.shared(value, self.backend)

    def with_contents(self, sizes: Dim | Sequence[Dim], is_tensor: bool = True) -> Value | None:
        """An i64 scalar or vector, usable here, that holds these sizes."""
        key = contents_key(np.array(sizes, object), "i64", is_tensor)
        value = self._index.with_contents(key)
        if value is not None and self._is_usable(value):
            return value
        for value in (value for node in self.nodes for value in node.outputs):
            contents = value.contents
            if contents is not None and contents_key(contents, value.dtype, value.is_tensor) == key:
                return value
        return None

    def holder_of(self, size: Sym) -> tuple[Value, int] | None:
        """A tensor, usable here, with an axis of this size, and that axis."""
        nearby = (value for node in self.matched for value in node.operands())
        for candidates in (self._index.holders(size), nearby):
            for value in candidates:
                if value.is_tensor and size in (value.shape or ()) and self._is_usable(value):
                    return value, value.dims.index(size)
        return None

    # For the engine and for building models

    def apart(self, op: Op, args: tuple[Any, ...]) -> list[Node]:
        """A call on constants as nodes that join no graph; none if the backend can't write it."""
        if self.observer and not any(param.name == "padding" for param in op.params):
            return []  # NumPy will do, and needs no copies of the weights
        scratch = Builder(self.backend, self.graph, Index(), matched=self.matched, fold=False)
        try:
            return scratch.needed_for(self.backend.emit(scratch, op, args))
        except (Refused, Unknown):
            return []

    def assume_type(self, value: Value, expected: TensorType) -> None:
        """Fill in what isn't known of a new value's type."""
        if value.producer in self.nodes:
            value.learn_type(expected)

    def needed_for(self, results: Sequence[Value]) -> list[Node]:
        """The new nodes that these values come from, in running order."""
        if not self.nodes:
            return []
        needed: set[Node] = set()
        stack = list(results)
        while stack:
            node = stack.pop().producer
            if node is not None and node in self.nodes and node not in needed:
                needed.add(node)
                stack.extend(node.operands())
        return in_running_order(filter(needed.__contains__, self.nodes))

    def finish(self, outputs: Sequence[Value]) -> None:
        for node in self.needed_for(outputs):
            self.graph.append(node)
        self.graph.set_outputs(outputs)

    @cached_property
    def _root_calls(self) -> dict[Hashable, Node]:
        return {call_key(root): root for root in self.roots}

    def _folded(self, op: Op, args: tuple[Any, ...], types: Sequence[TensorType]) -> list[Value]:
        dtype = types[0].dtype
        if dtype in HALVES and Trait.SCALES in op.traits:
            # A factor stays a number, which torch doesn't round to half precision.
            numbers = [each.const.literal for each in args]
            if None not in numbers:
                with np.errstate(all="ignore"):
                    return [self.literal(float(op.reference(*np.array(numbers, float))), dtype)]
        earlier = self._index.large_folds.get((op, args))
        if earlier and all(map(exists, earlier)):
            return earlier
        emit = partial(self.apart, op)
        constants = evaluate(self.backend, op, args, types, emit, stays_lazy=bool(self.observer))
        if constants is None:
            raise Refused(f"{op.name} fails on these constants")
        values = [self.shared(Value.of(each)) for each in constants]
        if all(each.sources for each in constants):
            self._index.large_folds[op, args] = values
        return values

    def _is_usable(self, value: Value) -> bool:
        producer = value.producer
        return producer is None or (
            producer not in self.matched
            and producer.position <= self.position
            and ancestors([value], self.position).keys().isdisjoint(self.roots)
        )

    def _with_tensors(self, op: Op, args: list[Any]) -> list[Any]:
        """Numbers in tensor positions take the dtype of their neighbours."""
        if {type(args[index]) for index in op.tensor_places} <= {Value}:
            return args
        numbers, dtype, neighbours = [], None, []
        for index, (param, arg) in enumerate(zip(op.params, args)):
            if param.default is None and arg == _NEUTRAL_OPERANDS.get(param.name):
                args[index] = None
            elif arg is None and param.kind is Kind.TENSOR and param.default is not None:
                raise Refused(f"{op.name} is given None; declare another default, such as `= 0`")
            elif param.kind is Kind.TENSOR and isinstance(arg, Number):
                numbers.append(index)
            elif isinstance(arg, Value) and not param.accepts:
                dtype = dtype or arg.dtype
                neighbours.append(index)
        replaced = self.roots[0].outputs[0].dtype if self.roots else None
        if (
            dtype in (*dtypes.INTEGERS, "bool")
            and replaced in dtypes.FLOATS
            and op.dtype is None
            and any(isinstance(args[i], float) and not op.params[i].accepts for i in numbers)
        ):
            # As in torch, a float scalar makes the arithmetic floating-point.
            dtype = replaced
            for index in neighbours:
                args[index] = self.apply("cast", args[index], dtype)
        for index in numbers:
            own = op.params[index].accepts
            if own:
                args[index] = self.literal(args[index], own[-1])
            else:
                args[index] = self.literal(args[index], dtype if neighbours else replaced)
        return args


def _require_digits(args: Sequence[Any]) -> None:
    """A number may become a tensor at the cost of a rounding, but not of an underflow."""
    for value in tensors_in(args):
        if (constant := value.const) and constant.has_wider_literal:
            precision = 2.0 ** -dtypes.PRECISION_BITS[constant.dtype]
            if not math.isclose(float(constant.array()), constant.literal or 0, rel_tol=precision):
                raise Refused(f"{constant.dtype} can't hold {constant.literal}")
