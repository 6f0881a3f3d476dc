"""What can be told of each value's strides and of whose memory it is, without running anything.

The strides in a model's metadata are trusted only for its inputs: kernels don't always follow
them, and earlier passes may have left them stale.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, MutableMapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch

from rewritelang.backends.fx.memory.effects import Sharing, sharing
from rewritelang.backends.fx.ops import traits
from rewritelang.backends.fx.ops.calls import Call
from rewritelang.backends.fx.types.tensors import simplest_order
from rewritelang.ir import Shape, Value, dims

CONTIGUOUS = ()


class Placement(NamedTuple):
    """`layout` is the order of a dense tensor's axes in memory (empty if contiguous), or else a
    token that is equal for values with equal strides. `base` is the value that may own the memory,
    and `sure_base` the furthest that certainly does.
    """

    layout: Hashable
    base: Value
    sure_base: Value


class Placements:
    """`orders` has the layouts of values that no node produces, and of some new calls' results.

    The latter hold for contiguous operands.
    """

    def __init__(self, orders: dict[Value, Any], tokens: dict[Hashable, int]) -> None:
        self._orders = orders
        self._tokens = tokens
        self._found: MutableMapping[Value, Placement] = {}

    def afresh(self) -> Placements:
        """An empty table whose layouts can be compared with this one's."""
        return Placements(self._orders, self._tokens)

    def supposing(self, old: Value, new: Value) -> Placements:
        """A scratch copy in which `old` is placed as `new` is."""
        scratch = self.afresh()
        scratch._found = ChainMap({old: self[new]}, self._found)
        return scratch

    def __getitem__(self, value: Value) -> Placement:
        """As it was when first asked for."""
        found = self._found
        stack = [] if value in found else [value]
        while stack:
            top = stack[-1]
            node = top.producer
            if top in found:
                stack.pop()
            elif node is None:
                computed = top.const is not None and top.const.native is None
                found[top] = Placement(self._orders.get(top, () if computed else top), top, top)
            elif missing := [each for each in node.operands() if each not in found]:
                stack.extend(missing)
            else:
                self.note(node.attrs, node.operands(), node.outputs)
        return found[value]

    def note(self, call: Call, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        shares = sharing(call, inputs, outputs[0])
        may_copy = shares is Sharing.SAME_OR_COPY
        if may_copy and _must_copy(self[inputs[0]].layout, inputs[0].shape, outputs[0].shape):
            self._found[outputs[0]] = Placement(CONTIGUOUS, outputs[0], outputs[0])
            return
        for index, value in enumerate(outputs):
            base = sure_base = value
            if shares is not Sharing.FRESH and shares is not Sharing.UNKNOWN:
                first = self[inputs[0]]
                base = first.base
                as_given = first.layout == CONTIGUOUS or first.layout is first.base
                if shares is not Sharing.SAME_OR_COPY or as_given:
                    sure_base = first.sure_base
            layout = self._layout(call, shares, inputs, value) if value.is_tensor else CONTIGUOUS
            if layout is None and all(self[each].layout == CONTIGUOUS for each in inputs):
                layout = self._orders.get(value)
            if layout is None:
                operands = [(self[each].layout, each.shape) for each in inputs if each.is_tensor]
                derivation = (call, index, value.shape, *operands)
                layout = self._tokens.setdefault(derivation, len(self._tokens))
            self._found[value] = Placement(layout, base, sure_base)

    def _layout(self, call: Call, shares: Sharing, inputs: Sequence[Value], result: Value) -> Any:
        name, wanted = call.name, call.argument("memory_format")
        if name == "contiguous" and wanted == 0:  # the schema's default, which comes as a number
            wanted = torch.contiguous_format
        if (
            name in traits.ALWAYS_CONTIGUOUS
            or wanted == torch.contiguous_format
            or result.shape == ()
        ):
            return CONTIGUOUS
        if not name or not inputs or wanted not in (None, torch.preserve_format):
            return None
        first, layout = inputs[0], self[inputs[0]].layout
        same_shape = first.shape == result.shape and first.shape is not None
        if shares is Sharing.SAME or shares is Sharing.SAME_OR_COPY:
            if same_shape or layout == CONTIGUOUS:
                return layout
            return _viewed(layout, first.shape, result.shape)
        if shares is Sharing.STRIDED:
            if name in ("expand", "slice") and same_shape:
                return layout
            return _permuted(call, layout, result) if isinstance(layout, tuple) else None
        assert call.schema is not None
        if "pointwise" in call.schema.tags or name in traits.LIKE_POINTWISE:
            if same_shape and isinstance(layout, tuple):
                return layout
        elif name not in traits.KEEP_CONTIGUOUS:
            return None
        return CONTIGUOUS if all(self[each].layout == CONTIGUOUS for each in inputs) else None


def _regrouping(old: Shape | None, new: Shape | None) -> list[tuple[list[int], list[int]]]:
    """The runs of old and of new axes that hold the same elements, without axes of size 1."""
    if old is None or new is None or 0 in old:
        return []
    olds, news = ([axis for axis, size in enumerate(each) if size != 1] for each in (old, new))
    groups = []
    while olds:
        for count, other in product(range(1, len(olds) + 1), range(1, len(news) + 1)):
            if dims.product(old[i] for i in olds[:count]) == dims.product(
                new[i] for i in news[:other]
            ):
                groups.append((olds[:count], news[:other]))
                olds, news = olds[count:], news[other:]
                break
        else:
            return []
    return groups


def _are_adjacent(axes: list[int], layout: list[int]) -> bool:
    start = layout.index(axes[0]) if axes else 0
    return layout[start : start + len(axes)] == axes


def _viewed(layout: Hashable, old: Shape | None, new: Shape | None) -> tuple[int, ...] | None:
    """The layout of a dense tensor under another shape, if that needs no copy."""
    if not isinstance(layout, tuple) or old is None or new is None:
        return None
    placed = [axis for axis in layout if old[axis] != 1]
    groups = _regrouping(old, new)
    if not groups or not all(_are_adjacent(axes, placed) for axes, _ in groups):
        return None
    groups.sort(key=lambda group: placed.index(group[0][0]))
    order = [axis for _, axes in groups for axis in axes]
    moved = dict(zip(sorted(order), order))
    return simplest_order([moved.get(axis, axis) for axis in range(len(new))])


def can_view(layout: Hashable, old: Shape | None, new: Shape | None) -> bool:
    """Whether a tensor of this layout certainly takes the new shape without a copy."""
    if layout == CONTIGUOUS or _viewed(layout, old, new) is not None:
        return True
    groups = _regrouping(old, new)
    return bool(groups) and all(len(axes) == 1 for axes, _ in groups)


def _must_copy(layout: Hashable, old: Shape | None, new: Shape | None) -> bool:
    """Whether a reshape joins axes that lie apart in memory, whatever the dynamic sizes are."""
    if not isinstance(layout, tuple) or not layout or old is None:
        return False
    placed = [axis for axis in layout if dims.at_most(2, old[axis])]
    joined = ([axis for axis in axes if axis in placed] for axes, _ in _regrouping(old, new))
    return not all(_are_adjacent(axes, placed) for axes in joined)


def _permuted(call: Call, layout: tuple[int, ...], result: Value) -> tuple[int, ...] | None:
    if result.shape is None or call.name not in ("permute", "transpose", "t"):
        return None
    rank = result.rank
    given = call.args[1] if call.name == "permute" else call.args[1:] or (0, -1)
    if not isinstance(given, list | tuple) or not all(isinstance(axis, int) for axis in given):
        return None
    order = [axis % rank for axis in given]
    if call.name != "permute":
        order = [dict(zip(order, order[::-1])).get(axis, axis) for axis in range(rank)]
    return simplest_order([order.index(axis) for axis in layout or range(rank)])
