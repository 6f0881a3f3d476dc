"""Look-up tables over one graph: what is computed already, and where each size can be had."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Sequence
from itertools import takewhile

import numpy as np

from rewritelang.ir import Constant, Dim, Effect, Node, Sym, Value
from rewritelang.ir.constant import KEPT_BYTES
from rewritelang.ir.semantics import Semantics


def call_key(node: Node) -> Hashable:
    return node.kind, node.attrs, len(node.outputs), *node.inputs


def contents_key(contents: np.ndarray, dtype: str | None, is_tensor: bool) -> Hashable:
    return dtype, is_tensor, contents.shape, *contents.flat


def exists(value: Value) -> bool:
    return value.replacement is None and (value.producer is None or value.producer.live)


class Index:
    """Entries aren't removed when the graph changes; they are checked when they are looked up."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, Node] = {}
        self._contents: dict[Hashable, Value] = {}
        self._constants: dict[Hashable, list[Value]] = {}
        self.large_folds: dict[Hashable, list[Value]] = {}  # by call, as `shared` skips them
        self._parts: dict[Node, tuple[tuple, dict[tuple[Dim, Dim], Value]]] = {}
        self._holders: dict[Sym, list[Value]] = {}
        self._unsorted: list[Value] = []  # not in `_holders` yet, which many graphs never need

    def without_calls(self) -> Index:
        """Shares the values, but knows no node."""
        view = copy.copy(self)
        view._calls = {}
        return view

    def caller(self, key: Hashable) -> Node | None:
        """A live node with this `call_key`."""
        other = self._calls.get(key)
        return other if other and other.live and call_key(other) == key else None

    def add_if_ordinary(self, node: Node) -> bool:
        """The short way for the first node of its call. The result must have no `contents`."""
        if node.effects or node.bodies or len(node.outputs) != 1:
            return False
        if is_first := self._calls.setdefault(call_key(node), node) is node:
            self._unsorted += node.outputs
        return is_first

    def add(self, node: Node) -> None:
        if not node.effects & Effect.NO_MERGE and not node.bodies:
            self._calls[call_key(node)] = node
        self.add_values(node.outputs)

    def add_values(self, values: Sequence[Value]) -> None:
        self._unsorted += values
        for value in values:
            if value.contents is not None:
                key = contents_key(value.contents, value.dtype, value.is_tensor)
                if self.with_contents(key) is None:
                    self._contents[key] = value

    def with_contents(self, key: Hashable) -> Value | None:
        value = self._contents.get(key)
        return value.current() if value and exists(value.current()) else None

    def holders(self, size: Sym) -> Iterator[Value]:
        """The first few tensors that have an axis of this size, earliest first."""
        for value in self._unsorted:
            for each in value.shape or ():
                if isinstance(each, Sym):
                    self._holders.setdefault(each, []).append(value)
        self._unsorted.clear()
        values = self._holders.get(size, [])
        found = index = 0
        while index < len(values) and found < 4:
            value = values[index] = values[index].current()
            if exists(value) and size in (value.shape or ()):
                yield value
                found, index = found + 1, index + 1
            else:
                del values[index]

    def parts(self, concat: Node) -> dict[tuple[Dim, Dim], Value]:
        """Its operands by where they start and stop, as far as their shapes are known."""
        args, parts = self._parts.get(concat, ((), {}))
        if args is not concat.args:
            (operands, axis), parts, start = concat.args, {}, 0
            for part in takewhile(lambda each: each.shape is not None, operands):
                stop = start + part.dims[axis]
                parts[start, stop], start = part, stop
            self._parts[concat] = concat.args, parts
        return parts

    def shared(self, value: Value, backend: Semantics) -> Value:
        """The first constant seen with the same bits as this one, if they may be merged."""
        if (sharing_key := backend.sharing_key(value)) is None:
            return value
        constant = value.const
        assert constant is not None
        if constant.nbytes > KEPT_BYTES and constant.sources:
            return value  # comparing would compute it
        small = constant.nbytes <= 256
        sample = (constant.array() if small else constant.head()).tobytes()
        number = constant.literal
        if number is not None and not backend.takes_numbers and constant.array().item() == number:
            number = None
        digits = repr(number), constant.unrounded and constant.unrounded.array().tobytes()
        key = (constant.dtype, constant.shape, sharing_key, digits, sample)
        alike = self._constants.setdefault(key, [])
        for other in alike[-16:]:  # bounded, for many weights that start alike
            if other is value or (other.replacement is None and (small or _same(other, constant))):
                return other
        alike.append(value)
        return value


def _same(value: Value, constant: Constant) -> bool:
    assert value.const is not None
    bits = f"u{min(constant.head().itemsize, 8)}"
    a, b = (np.ascontiguousarray(each.array()).view(bits) for each in (value.const, constant))
    return bool(np.array_equal(a, b))
