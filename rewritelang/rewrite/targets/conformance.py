"""What a target can't take of a node or a value."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import cache
from typing import Literal, NamedTuple

from rewritelang.ir import Node, Refused, Value, tensors_in
from rewritelang.ir.backend import Backend
from rewritelang.ir.edit import Edit
from rewritelang.ir.folding import FREE_BYTES
from rewritelang.ir.ops import OPS
from rewritelang.lang.compile.target import Target


class Fault(NamedTuple):
    """`subject` is the operator's native name, the dtype, or empty for a rank."""

    kind: Literal["operator", "opset", "dtype", "rank"]
    subject: str = ""
    reason: str = ""

    def __str__(self) -> str:
        if self.kind == "opset":
            return f"this form of {self.subject}"
        return self.subject or "a rank so high"


# The operators that carry a value between a type that the target has and one that it lacks.
_ADAPTERS = {OPS["cast"]: "dtype", OPS["reshape"]: "rank"}


class OutsideTarget(Refused):
    """The replacement has what the target lacks, and what it replaces doesn't."""


class Conformance:
    """A lowering of a dtype or a rank leaves adapters round the operator that it changes. They
    have faults themselves, but cancel with those of the neighbours."""

    def __init__(self, target: Target, backend: Backend) -> None:
        self.target = target
        self._backend = backend
        self._is_listed = cache(self._lists)
        self._opset_objections: dict[Hashable, str | None] = {}

    def faults(self, node: Node) -> list[Fault]:
        """None for arithmetic on Python's numbers, which is no operator. Sizes aren't judged."""
        if node.outputs and all(v.contents is not None and not v.is_tensor for v in node.outputs):
            return []
        found = dict.fromkeys(fault for v in _judged(node) for fault in self.of_value(v))
        if not self._is_listed(node.kind, node.op and node.op.name):
            return [Fault("operator", node.kind), *found]
        if self.target.opset and (reason := self._opset_objection(node)):
            return [Fault("opset", node.kind, reason), *found]
        return list(found)

    def of_value(self, value: Value) -> Iterator[Fault]:
        dtypes, rank = self.target.dtypes, self.target.rank
        if value.is_tensor and dtypes is not None and value.dtype not in dtypes:
            yield Fault("dtype", value.dtype or "an unknown dtype")
        if value.is_tensor and rank is not None and (value.shape is None or value.rank > rank):
            yield Fault("rank")

    def is_adapter(self, node: Node, faults: list[Fault]) -> bool:
        """The dtype is changed first, so a reshape of a wrong dtype is no adapter yet."""
        kinds = [fault.kind for fault in faults if fault.kind in ("dtype", "rank")]
        return node.op in _ADAPTERS and _ADAPTERS[node.op] == min(kinds, default=None)

    def require_no_new_fault(self, change: Edit) -> None:
        """Raises `OutsideTarget`."""
        if brought := {each for node in change.added for each in self._marked(node)}:
            brought.difference_update(each for node in change.dying for each in self._marked(node))
        if brought:
            raise OutsideTarget(f"target {self.target.name} lacks {min(brought)[0]}")

    def _marked(self, node: Node) -> list[tuple[Fault, bool]]:
        faults = self.faults(node)
        return [(fault, self.is_adapter(node, faults)) for fault in faults]

    def _lists(self, kind: str, neutral: str | None) -> bool:
        names = self._backend.native_names(kind)
        return self.target.has_operator((*names, neutral) if neutral else names)

    def _opset_objection(self, node: Node) -> str | None:
        if (key := likeness(node)) not in self._opset_objections:
            self._opset_objections[key] = self._backend.opset_objection(node)
        return self._opset_objections[key]


def likeness(node: Node) -> Hashable:
    """Equal for calls that differ only in which tensors, and which large constants, they read."""

    def described(value: Value | None) -> Hashable:
        if value is None or (constant := value.const) is None:
            return value and value.type
        return value.type, constant.nbytes <= FREE_BYTES and constant.array().tobytes()

    operands = map(described, node.inputs)
    return node.kind, node.attrs, *operands, *(value.type for value in node.outputs)


def _judged(node: Node) -> list[Value]:
    """Not the constants that the format demands as i64, such as shapes and axes."""
    data = tensors_in(node.args) if node.op else ()
    operands = (
        value
        for value in node.operands()
        if value.const is None or value in data or (node.op is None and value.dtype != "i64")
    )
    return [*operands, *node.outputs[:1], *(value for value in node.outputs[1:] if value.users)]
