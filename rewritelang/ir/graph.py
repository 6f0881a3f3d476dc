"""The one graph type that the engine works on.

Every node is a native node of its backend. Its neutral form (`op`, `args`) is a view that the
backend derives, so writing a node back never depends on having understood it.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from rewritelang.ir.constant import Constant, Number
from rewritelang.ir.dims import Shape
from rewritelang.ir.op import Op
from rewritelang.ir.types import TensorType, Unknown

# For passes over all nodes that need no Python code for each.
POSITION, _INPUTS, _BODIES, _CONST = map(attrgetter, ("position", "inputs", "bodies", "const"))


class Effect(enum.IntFlag):
    """What the engine may not do to a node."""

    NONE = 0
    NO_MERGE = 1  # random, or an operator that nothing is known of
    NO_FOLD = 2
    NO_REMOVE = 4  # stays even when nothing reads it, unless a rule replaces it
    NO_MATCH = 8  # touches memory that is mutated, so it has to stay where it is
    OPAQUE = NO_MERGE | NO_FOLD
    FROZEN = NO_MERGE | NO_FOLD | NO_REMOVE | NO_MATCH

    __and__ = int.__and__  # type: ignore[assignment]  # a flag's own is twenty times slower


class Value:
    """A tensor, or anything else that flows along an edge (then dtype and shape are None).

    `contents` holds the elements of a small integer or boolean tensor that depends on dynamic
    sizes, as an object array of `Dim`. `is_tensor` is false for a Python-level integer, whose
    `contents` are tracked likewise. `users` has the places among each user's inputs.
    `native` and `name` belong to the backend.
    """

    __slots__ = (
        "const", "contents", "dtype", "is_tensor", "name", "native", "producer", "users",
        "replacement", "shape",
    )  # fmt: skip

    def __init__(
        self,
        dtype: str | None = None,
        shape: Shape | None = None,
        name: str = "",
        native: Any = None,
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.name = name
        self.native = native
        self.is_tensor = True
        self.const: Constant | None = None
        self.contents: np.ndarray | None = None
        self.producer: Node | None = None
        self.users: dict[Node, list[int]] = {}
        self.replacement: Value | None = None

    @classmethod
    def of(cls, constant: Constant, name: str = "", native: Any = None) -> Value:
        value = cls(constant.dtype, constant.shape, name, native)
        value.const = constant
        return value

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape or self.dims)

    @property
    def dims(self) -> Shape:
        """The shape, for callers that can't go on without it."""
        if self.shape is None:
            raise Unknown(f"the rank of {self.name or 'a value'} is unknown")
        return self.shape

    def learn_type(self, found: TensorType) -> None:
        """Fill in what is unknown. What is known stays, since other shapes share its symbols."""
        self.dtype = self.dtype or found.dtype
        if self.shape is None:
            self.shape = found.shape

    def may_have(self, found: TensorType) -> bool:
        """Whether the dtype and the rank agree, as far as both are known."""
        if self.dtype and found.dtype and self.dtype != found.dtype:
            return False
        return self.shape is None or found.shape is None or len(self.shape) == len(found.shape)

    def current(self) -> Value:
        """The value that stands in this one's place after all rewrites so far."""
        value = self
        while value.replacement is not None:
            value = value.replacement
        if value is not self:
            self.replacement = value
        return value

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.type}>"


class Node:
    """One native operator call.

    `kind` is its native name (`onnx.Add`, `aten.add.Tensor`, `com.microsoft.Gelu`). `attrs` is the
    backend's hashable record of all arguments that aren't values: two nodes with equal kind,
    inputs, attrs and output count compute the same. `native` is the node it was loaded from, and
    None for a new one, which has `rule` and `origin` (the loaded node it descends from) instead.
    A producer's `position` is never above its users'; nodes may share a position.
    """

    __slots__ = (
        "args", "attrs", "bodies", "effects", "generation", "inputs", "kind", "live", "meta",
        "name", "native", "op", "origin", "outputs", "position", "rule", "stale",
    )  # fmt: skip

    def __init__(
        self,
        kind: str,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value],
        attrs: Hashable = (),
        *,
        name: str = "",
        native: Any = None,
        effects: Effect = Effect.NONE,
        bodies: Sequence[Graph] = (),
    ) -> None:
        self.kind = kind
        self.inputs = list(inputs)
        self.outputs = tuple(outputs)
        self.attrs: Any = attrs
        self.name = name
        self.native = native
        self.effects = effects
        self.bodies = bodies
        self.op: Op | None = None
        self.args: tuple[Any, ...] = ()
        self.stale = True  # it has to be lifted again
        self.live = False
        self.position = 0
        self.rule = ""
        self.meta: dict[str, Any] | None = None  # what rules have set of its metadata
        self.origin = self
        self.generation = 0
        for value in self.outputs:
            value.producer = self

    def operands(self) -> list[Value]:
        return list(filter(None, self.inputs))

    def is_unused(self) -> bool:
        for value in self.outputs:  # noqa: SIM110 - a generator takes five times as long
            if value.users:
                return False
        return True

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"


class Graph:
    """A main graph, a function or the body of a control-flow node.

    A body never reads an outer value directly: it has a stand-in in `captures` for each, and these
    correspond to the last `len(captures)` inputs of the node that owns it. All bodies of one node
    have captures of the same length. Constants have no producer, and belong to whichever graph
    reads them. `result` is a pseudo-node that reads the outputs.
    """

    def __init__(self, native: Any = None) -> None:
        self.native = native
        self.inputs: list[Value] = []
        self.captures: list[Value] = []
        self.nodes: dict[Node, None] = {}
        self.result = Node("result", [], [], effects=Effect.FROZEN)
        self.result.position = 1 << 62
        self.plain_calls: dict[Hashable, Any] = {}  # lifted forms to reuse; see `Backend.lift`
        self._literals: dict[tuple[str, str], Value] = {}

    @property
    def outputs(self) -> list[Value]:
        return self.result.operands()

    def set_outputs(self, values: Iterable[Value]) -> None:
        self.set_inputs(self.result, list(values))

    def literal(self, number: Number, dtype: str) -> Value:
        """The graph's one value for a Python number that is used as a `dtype` scalar."""
        key = (repr(number), dtype)
        if key not in self._literals:
            self._literals[key] = Value.of(Constant.scalar(number, dtype))
        return self._literals[key]

    def append(self, node: Node) -> None:
        """Add a node while loading, after those that it reads."""
        node.position = len(self.nodes)
        self.insert(node)

    def insert(self, node: Node) -> None:
        node.live = True
        self.nodes[node] = None
        _link(node)

    def remove(self, node: Node) -> None:
        node.live = False
        del self.nodes[node]
        _unlink(node)

    def set_inputs(self, node: Node, inputs: Sequence[Value | None]) -> None:
        _unlink(node)
        node.inputs = list(inputs)
        node.stale = True
        _link(node)

    def redirect(self, old: Value, new: Value) -> None:
        """Make every user of `old` read `new`."""
        users, old.users = old.users, {}
        for user, places in users.items():
            for place in places:
                user.inputs[place] = new
            user.stale = True
            new.users.setdefault(user, []).extend(places)
        old.replacement = new

    def ordered(self) -> list[Node]:
        """The nodes in running order, which for loaded nodes is the order they came in."""
        return in_running_order(self.nodes)

    def constants(self) -> list[Value]:
        """The constants that this graph reads, apart from captured ones."""
        read = chain(*map(_INPUTS, self.nodes), self.result.inputs)
        found = dict.fromkeys(filter(_CONST, filter(None, read)))
        for stand_in in self.captures:
            found.pop(stand_in, None)
        return list(found)

    def verify(self) -> None:
        """Raises `AssertionError` unless order, users and types are consistent. Linear in time."""
        given = {*self.inputs, *self.captures}
        for node in (*self.nodes, self.result):
            for place, value in enumerate(node.inputs):
                if value is None:
                    continue
                producer = value.producer
                assert place in value.users.get(node, ()), f"{value} lacks its user {node}"
                assert value in given or value.replacement is None, f"{node} reads a replaced value"
                assert producer is None or producer in self.nodes, f"{node} reads a removed node"
                assert not producer or producer.position <= node.position, f"{node} runs too early"
                assert not value.const or value.const.shape == value.shape, f"{value} is misshapen"
        for node in self.nodes:
            for value in node.outputs:
                for user, places in value.users.items():
                    assert user.live or user is self.result, f"{value} has a removed user"
                    assert {user.inputs[i] for i in places} == {value}, f"{user} is no user"
            lifted = node.op.result_types(node.args) if node.op and not node.stale else ()
            assert all(map(Value.may_have, node.outputs, lifted)), f"{node} is ill-typed"

    def walk(self) -> Iterator[Graph]:
        """This graph and all bodies within it."""
        yield self
        for node in filter(_BODIES, self.nodes):
            for body in node.bodies:
                yield from body.walk()


def tensors_in(args: Sequence[Any]) -> list[Value]:
    """The tensor operands among normalized arguments."""
    found = []
    for arg in args:
        if isinstance(arg, Value):
            found.append(arg)
        elif isinstance(arg, tuple) and arg and isinstance(arg[0], Value):
            found.extend(arg)
    return found


def _link(node: Node) -> None:
    for place, value in enumerate(node.inputs):
        if value is not None:
            value.users.setdefault(node, []).append(place)


def _unlink(node: Node) -> None:
    for value in node.inputs:
        if value is not None:
            value.users.pop(node, None)


def in_running_order(nodes: Iterable[Node]) -> list[Node]:
    """Sorted by position, and by dependence among nodes that share one."""
    by_position = sorted(nodes, key=POSITION)
    if len(by_position) < 2 or len(set(map(POSITION, by_position))) == len(by_position):
        return by_position
    waiting = dict.fromkeys(by_position)
    order = []
    for first in by_position:
        stack = [first]
        while stack:
            node = stack[-1]
            needed = [v.producer for v in node.inputs if v is not None and v.producer in waiting]
            if needed:
                stack.extend(reversed(needed))
                continue
            stack.pop()
            if node in waiting:
                del waiting[node]
                order.append(node)
    return order


def ancestors(values: Iterable[Value], position: int) -> dict[Node, None]:
    """The nodes that have to run before the values exist, as far back as a position."""
    stack, found = list(values)[::-1], dict[Node, None]()
    while stack:
        producer = stack.pop().producer
        if producer is not None and producer.position >= position and producer not in found:
            found[producer] = None
            stack.extend(producer.operands())
    return found


def depends_on(value: Value, node: Node) -> bool:
    """Whether `node` has to run before `value` exists. Costs the nodes positioned between them."""
    return node in ancestors([value], node.position)
