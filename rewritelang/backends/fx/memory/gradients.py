"""Which values autograd follows, and whether a change keeps their gradients.

Two expressions that are equal for all inputs have equal derivatives, except where autograd follows
a convention: at a kink, through `detach`, or in a kernel with a backward pass of its own. So a
change keeps the gradients if both sides read the same values and follow the same conventions.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from rewritelang.backends.fx.io.loading import Model
from rewritelang.backends.fx.io.source import original_target, recorded
from rewritelang.backends.fx.memory.effects import is_pure_python
from rewritelang.backends.fx.ops import traits
from rewritelang.backends.fx.ops.calls import aten_call
from rewritelang.ir import Graph, Node, Value, dtypes, tensors_in
from rewritelang.ir.edit import Edit
from rewritelang.ir.ops.analysis import value_range

_DETACHES = ("detach", "detach_copy")
_PLAIN_EMBEDDING = (-1, False, False)  # padding_idx, scale_grad_by_freq, sparse
# Where a mask is this low in a whole row, the fused kernel's backward pass loses the softmax's sum.
_ABSORBING_MASK = -1e4
_MOST_NODES = 256  # compared for one change


class Gradients:
    """`changed` says that some change so far may have given the model other gradients."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tracked: dict[Value, bool] = {}
        self._changed = False

    @property
    def changed(self) -> bool:
        stored = self._model.stored
        return self._changed or any(  # equal weights are shared without a `Edit`
            _is_trainable(held) and stored.get(value.current()) is not held
            for value, held in stored.items()
        )

    @property
    def freezes(self) -> bool:
        """Whether the result's parameters must stop requiring gradients."""
        trainable = any(map(_is_trainable, self._model.state()))
        return trainable and not self._model.source.trained and self.changed

    def note(self, change: Edit) -> None:
        if not (self._changed or self._model.source.trained):
            self._changed = self.difference(change) is not None

    def tracks(self, value: Value) -> bool:
        """Whether the value may depend on the elements of something that requires a gradient."""
        known, stack = self._tracked, [value]
        while stack:
            top = stack[-1]
            if top in known:
                stack.pop()
            elif (own := self._is_origin(top)) or top.producer is None:
                known[top] = own
            elif missing := [each for each in _data_read(top) if each not in known]:
                stack += missing
            else:
                known[top] = any(known[each] for each in _data_read(top))
        return known[value]

    def depend_on(self, node: Node) -> bool:
        """Whether a call differs from its neutral form in a gradient that has to stay."""
        if node.attrs.name not in _DETACHES and not _is_special_embedding(node):
            return False
        first = node.operands()[0]
        return first.const is None and _may_be_float(first) and self.tracks(first)

    def difference(self, change: Edit) -> str | None:
        """Walks back from both sides, latest value first, until they meet."""
        if any(self._is_overwritten(value) for value in change.used):
            return "the backward pass may need a value that the program overwrites at its end"
        ends = [dict.fromkeys(filter(self.tracks, each)) for each in (change.old, change.new)]
        sides: tuple[set[Node], set[Node]] = set(), set()
        for _ in range(_MOST_NODES):
            apart = [(v, side) for side in (0, 1) for v in ends[side] if v not in ends[1 - side]]
            if not apart:
                old, new = (Counter(c for n in each for c in _conventions(n)) for each in sides)
                odd: Any = next(iter((old - new) + (new - old)), None)
                return odd and f"{odd[0]} has a gradient of its own"
            value, side = max(apart, key=lambda each: _position(each[0]))
            if value.producer is None:
                break
            del ends[side][value]
            sides[side].add(value.producer)
            ends[side].update(dict.fromkeys(filter(self.tracks, _data_read(value))))
        return "the two sides depend on different values"

    def detach_operands(self, node: Node) -> bool:
        """Make a `no_grad` region's body the same outside it. Says whether that can be done."""
        body = node.bodies[0]
        tracked = [
            stand_in
            for stand_in, outer in zip(body.captures, node.operands())
            if _may_be_float(outer) and self.tracks(outer)
        ]
        enables = node.attrs.args[0] or any(each.bodies for each in body.nodes)
        # A call that returns its operand, as `to` may, passes the gradient on in any mode.
        if (
            tracked
            and enables
            or any(self._model.placements[v].base in tracked for v in body.outputs)
        ):
            return False
        for stand_in in tracked:
            self._detach(body, stand_in)
        return True

    def _detach(self, body: Graph, value: Value) -> None:
        users = [each for each in value.users if each.attrs.name != "detach"]
        if users:
            detached = Value(*value.type)
            call, inputs = aten_call("detach", value)
            node = Node(str(call.target), inputs, [detached], call)
            node.origin, node.position = users[0].origin, -1
            self._model.targets.setdefault(node.kind, call.target)
            self._model.devices.note_example(detached, recorded(value))
            body.insert(node)
            for user in users:
                body.set_inputs(user, [detached if v is value else v for v in user.inputs])

    def _is_overwritten(self, value: Value) -> bool:
        updated = self._model.source.updated
        base = self._model.placements[value].base if updated else None
        return base is not None and base.producer is None and base.name in updated

    def _is_origin(self, value: Value) -> bool:
        model, node = self._model, value.producer
        if not model.source.differentiable or value.contents is not None:
            return False
        if value.const is not None:
            return _is_trainable(value.const.native)
        if not _may_be_float(value):
            return False
        if value in model.mutated or value in model.exposed:
            return True
        if value in model.stored:
            held = model.stored[value]
            return _is_trainable(held) or isinstance(held, torch.nn.Parameter)
        if node is None:
            return value.is_tensor
        # Python code and layers may have parameters that the graph doesn't show.
        return not (node.attrs.schema or node.bodies or is_pure_python(node.attrs.target))


def frozen(held: Any, copies: dict[int, Any]) -> Any:
    """The same memory without a gradient. `copies` keeps tied tensors tied."""
    if not _is_trainable(held):
        return held
    if id(held) not in copies:
        is_parameter = isinstance(held, torch.nn.Parameter)
        copies[id(held)] = (
            torch.nn.Parameter(held.detach(), False) if is_parameter else held.detach()
        )
    return copies[id(held)]


def _is_trainable(held: Any) -> bool:
    is_tensor = isinstance(held, torch.Tensor) and not torch.nn.parameter.is_lazy(held)
    return is_tensor and held.requires_grad


def _may_be_float(value: Value) -> bool:
    return value.dtype not in (*dtypes.INTEGERS, "bool")


def _position(value: Value) -> int:
    return -2 if value.producer is None else value.producer.position


def _data_read(value: Value) -> Sequence[Value]:
    """The operands whose elements the value is computed from."""
    node = value.producer
    if node is None or value.contents is not None:
        return ()
    return [each.current() for each in tensors_in(node.args)] if node.op else node.operands()


def _is_special_embedding(node: Node) -> bool:
    return node.attrs.name == "embedding" and tuple(node.attrs.args[2:]) != _PLAIN_EMBEDDING


def _conventions(node: Node) -> Iterator[tuple[str, Hashable]]:
    """What the node's gradients depend on besides the function that it computes."""
    name, operands = node.attrs.name.rstrip("_"), node.operands()
    is_step = not _may_be_float(node.outputs[0]) and any(map(_may_be_float, operands))
    if name in traits.KINKED or name in _DETACHES or is_step:
        yield name, None
    elif "max_pool" in name or _is_special_embedding(node):
        yield name, node.attrs
    elif node.op is not None and node.op.name == "attention":
        mask = node.args[3]
        if mask is not None and value_range(mask)[0] < _ABSORBING_MASK:
            yield "attention with such a mask", None
    elif name == "alias" and node.native is not None:
        layer = type(original_target(node.native.node)).__name__
        if "Dropout" in layer:  # which `train()` would switch on
            yield layer, None
    # A rule may have relied on a constant parameter's value in one place, and kept it in another.
    for value in operands:
        if value.const is not None and _is_trainable(value.const.native):
            yield value.name, value
