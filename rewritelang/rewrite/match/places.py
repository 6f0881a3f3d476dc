"""How an argument looks to a pattern, given the place that it has in its node."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rewritelang.ir import Node, Number, Sym, Unknown, Value, dtypes, tensors_in
from rewritelang.ir.op import listed
from rewritelang.ir.ops import Kind, Param
from rewritelang.ir.ops.analysis import uniform_value
from rewritelang.ir.ops.elementwise import broadcast_shapes
from rewritelang.lang.compile.rule import Variable
from rewritelang.lang.compile.values import ITEM_KINDS, is_of_kind
from rewritelang.rewrite.match.literals import matches_element, matches_parameter, precision_of

_AXIS = Param("axis", Kind.AXIS)
_AXIS_NAMES = ("axis", "axes", "order")
_NATIVE_AXIS_NAMES = ("axis", "axes", "dim", "dims", "dim0", "dim1")


@dataclass(slots=True)
class Place:
    """`param` is None in a native call, and `native_name` is then the parameter's name."""

    node: Node | None = None
    param: Param | None = None
    native_name: str = ""

    def of_axis(self) -> Place:
        return Place(self.node, _AXIS)

    def of_item(self) -> Place:
        return Place(self.node) if self.param and self.param.kind is Kind.TENSORS else self

    @property
    def holds_axes(self) -> bool:
        return self.param is not None and self.param.name in _AXIS_NAMES

    def is_settled(self, found: Any) -> bool:
        """An axis that is still negative for want of a rank would mislead a rule's arithmetic."""
        return not self.holds_axes or found is None or min(listed(found), default=0) >= 0

    def counted_like_found(self, wanted: Any) -> Any:
        """A pattern's axes as the node's are stored: from the front, and a set of them sorted."""
        assert self.node is not None and self.node.op is not None and self.param is not None
        rank = self.node.op.axis_range(self.node.args)
        if rank is None or not all(isinstance(axis, int) for axis in listed(wanted)):
            return wanted
        axes = [axis + rank if axis < 0 else axis for axis in listed(wanted)]
        if not isinstance(wanted, tuple):
            return axes[0]
        return tuple(sorted(axes) if self.param.kind is Kind.AXES else axes)

    def is_same_native_axis(self, wanted: Any, found: Any) -> bool:
        """A native call keeps its axes as written, so either may count from the back."""
        if self.native_name not in _NATIVE_AXIS_NAMES or not (self.node and self.node.op):
            return False
        op = self.node.op
        has_axes = any(param.name in _AXIS_NAMES for param in op.params)
        rank = op.axis_range(self.node.args) if has_axes else None
        if not rank or not type(wanted) is type(found) is int:
            return False
        return -rank <= wanted < rank and (wanted - found) % rank == 0

    def number_in(self, value: Value) -> Number | None:
        """The one number in a tensor, provided that a scalar would do the same in this place."""
        number = uniform_value(value)
        if number is None or value.shape == ():
            return number
        if self.node is None or self.node.op is None:
            return None
        if not self.node.op.elementwise:
            return number if self.param is not None and self.param.default is None else None
        others = [v for v in tensors_in(self.node.args) if uniform_value(v) is None]
        try:
            adds_nothing = broadcast_shapes(v.dims for v in others) == self.node.outputs[0].dims
        except Unknown:
            return None
        return number if adds_nothing else None


NOWHERE = Place()


def equals(wanted: Any, tolerance: float, found: Any, place: Place) -> bool:
    if isinstance(found, Value):
        if isinstance(wanted, tuple | Value):
            return wanted is found or wanted == items_of(found)
        if isinstance(wanted, Sym):
            return found.shape == () and found.contents is not None and found.contents[()] == wanted
        number = place.number_in(found)
        return number is not None and matches_element(
            wanted, tolerance, number, precision_of(found)
        )
    if place.param is not None and place.param.name == "equation" and isinstance(wanted, str):
        return _without_letters(wanted) == _without_letters(found)
    if place.holds_axes:
        wanted = place.counted_like_found(wanted)
    if isinstance(wanted, int) and isinstance(found, tuple) and place.param is not None:
        return set(found) == {wanted}  # `stride=2`, `sum(x, -1)`
    return matches_parameter(wanted, tolerance, found) or place.is_same_native_axis(wanted, found)


def items_of(found: Any) -> tuple | None:
    """A list as it is, or the elements of a vector of integers or sizes."""
    if isinstance(found, tuple):
        return found
    if not isinstance(found, Value) or found.shape is None or len(found.shape) != 1:
        return None
    if found.const is not None and found.dtype in dtypes.INTEGERS:
        return tuple(found.const.array().tolist())
    return None if found.contents is None else tuple(found.contents)


def as_kind(found: Any, variable: Variable, place: Place) -> Any:
    """What the variable would be bound to, or None if the argument isn't of its type."""
    kind = variable.kind
    if kind is Kind.TENSOR:
        return found if _is_tensor_of(found, variable) else None
    if kind is Kind.TENSORS:
        fits = isinstance(found, tuple) and all(_is_tensor_of(item, variable) for item in found)
        return found if fits else None
    if kind in ITEM_KINDS:
        found = items_of(found)
    elif kind is Kind.SIZE and isinstance(found, Value) and found.contents is not None:
        found = None if found.contents.ndim else found.contents[()]
    elif isinstance(found, Value):
        found = place.number_in(found)
        if kind is Kind.INTEGER and isinstance(found, float) and found.is_integer():
            found = int(found) if matches_element(int(found), 0, found, None) else None  # not -0.0
    elif isinstance(found, tuple) and len(found) == 1 and place.holds_axes:
        found = found[0]
    if kind is Kind.FLAG and found in (0, 1):
        found = bool(found)
    return found if kind and is_of_kind(found, kind) and place.is_settled(found) else None


def _is_tensor_of(found: Any, variable: Variable) -> bool:
    return (
        isinstance(found, Value)
        and found.is_tensor
        and (not variable.const or found.const is not None)
        and (variable.dtypes is None or found.dtype in variable.dtypes)
    )


def _without_letters(equation: str) -> list[int | str]:
    """An einsum means the same under any choice of letters."""
    equation = equation.replace(" ", "")
    return [equation.index(sign) if sign.isalpha() else sign for sign in equation]
