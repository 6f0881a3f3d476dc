"""Arguments for a native operator in a pattern.

The header says what kind each is. The values are guesses, which the backend's checks sort out.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rewritelang.compile import patterns as p
from rewritelang.fuzz.generate import data
from rewritelang.fuzz.generate.site import Wish
from rewritelang.fuzz.generate.sketch import Sketch
from rewritelang.fuzz.interpreter import Interpreter
from rewritelang.graph import Dim, Graph, Refused, Sym, TensorType, Value, dtypes
from rewritelang.ops import Kind

if TYPE_CHECKING:
    from rewritelang.fuzz.generate.left_side import LeftSide

_DTYPES = ("f32", "i64", "f16", "i32", "f64", "bool")
_TELLING_SIZE = 17  # no static size that is drawn
_TENSOR_KINDS = (None, Kind.TENSOR, Kind.NUMBER)


def native_call(left: LeftSide, call: p.Native, wish: Wish, key: str) -> Sequence[Value]:
    arguments = _Arguments(left, wish, key)
    args: list[Any] = []
    for index, pattern in enumerate(call.args):
        if isinstance(pattern, p.Star):
            args += left.tensors(pattern.inner, arguments.like_first, f"{key}.{index}", None)
        else:
            args.append(arguments.make(pattern, str(index)))
    # A wildcard in a keyword's place also matches the default.
    named = {k: v for k, v in call.keywords.items() if not isinstance(v, p.Wildcard)}
    keywords = {name: arguments.make(pattern, name) for name, pattern in named.items()}
    if call.rest:
        left.parameters.variable(call.rest, {})
    sketch = left.sketch
    sketch.hold([n for arg in (*args, *keywords.values()) if type(arg) is tuple for n in arg])
    count = (call.output or 0) + 1
    results = sketch.emit_native(sketch.draft, call.name, args, keywords, count)
    if len(results) < count:
        raise Refused(f"{call.name} has only {len(results)} results")
    if not call.name.startswith(("onnx.", "aten.")):
        _learn_types(sketch, results, arguments.first)
    return results


def _learn_types(sketch: Sketch, results: Sequence[Value], first: Value | None) -> None:
    """Nothing may be known of a custom operator's results until it is run."""
    node = results[0].producer
    if node is None or results[0].shape is not None:
        return
    if sketch.operators is None:
        sketch.draft.assume_type(results[0], first.type if first else TensorType())
        return
    symbols = (n for value in node.operands() for n in value.dims if isinstance(n, Sym))
    sizes = dict(zip(dict.fromkeys(symbols), itertools.count(_TELLING_SIZE, 2)))

    def ones(value: Value) -> np.ndarray:
        shape = tuple(sizes[n] if isinstance(n, Sym) else n for n in value.dims)
        return value.const.array() if value.const else data.shaped(1, value.dtype or "f32", shape)

    arrays = Interpreter(sketch.backend, Graph(), sketch.operators).on_backend(node, ones)
    names: dict[int, Dim] = {size: symbol for symbol, size in sizes.items()}
    for value, array in zip(results, arrays):
        shape = tuple(names.get(size) or size for size in array.shape)
        sketch.draft.assume_type(value, TensorType(dtypes.from_numpy(array.dtype), shape))


class _Arguments:
    """Later operands are modelled on the first."""

    def __init__(self, left: LeftSide, wish: Wish, key: str) -> None:
        self.first: Value | None = None
        self._left = left
        self._wish = wish
        self._key = key

    def like_first(self, _: int, __: int, earlier: list[Value]) -> Wish:
        self.first = self.first or next(iter(earlier), None)
        if self.first is None or self.first.dtype is None or self.first.shape is None:
            return self._wish
        return Wish(self.first.dtype, self.first.dims)

    def make(self, pattern: p.Pattern, label: str) -> Any:
        left, key = self._left, f"{self._key}.{label}"
        while isinstance(pattern, p.Either):
            pattern = left.parameters.option(pattern, key)
        variable = left.rule.variables.get(pattern.name) if isinstance(pattern, p.Capture) else None
        if variable and variable.default and left.leaves_out(pattern, key):
            return None
        kind = variable.kind if variable else None
        if kind is None and self.first and (variable or isinstance(pattern, p.Wildcard)):
            kinds = (None,) * (3 if label.isdigit() else 1) + (Kind.INTEGER, Kind.INTS)
            kind = left.choices.pick(f"{key}.kind", kinds)
        if isinstance(pattern, p.Listing):
            if any(self._is_tensor(item) for item in pattern.items):
                return left.tensors(pattern, self.like_first, key, None)
            kind = Kind.INTS
        if kind is Kind.TENSORS:
            return left.tensors(pattern, self.like_first, key, None)
        if kind not in _TENSOR_KINDS:
            return left.parameters.value(pattern, self._parameter(kind, key), key)
        result = left.operand(pattern, self._tensor_wish(pattern, key), key)
        if self.first is None and isinstance(result, Value):
            self.first = result
        return result

    def _is_tensor(self, pattern: p.Pattern) -> bool:
        pattern = pattern.inner if isinstance(pattern, p.Star) else pattern
        if not isinstance(pattern, p.Capture):
            return p.depth(pattern) > 0
        variable = self._left.rule.variables.get(pattern.name)
        return variable is not None and variable.kind in (None, Kind.TENSOR, Kind.TENSORS)

    def _tensor_wish(self, pattern: p.Pattern, key: str) -> Wish:
        left, like = self._left, self.like_first(0, 0, [])
        if self.first is None:
            other = left.choices.one_in(f"{key}.retyped", 6)
            return like._replace(dtype=left.dtype(pattern, None if other else like.dtype, key))
        shape, same = like.shape, like.dtype
        dtype = left.dtype(pattern, left.choices.pick(f"{key}.dtype", (same,) * 6 + _DTYPES), key)
        shapes = (shape, shape[-1:], (), (1,), shape, shape[1:2], (len(shape),), shape[::-1])
        least = min((2 if isinstance(size, Sym) else size for size in shape), default=None)
        indices = least if left.choices.pick(f"{key}.indices", (True, False)) else None
        shape = left.choices.pick(f"{key}.shape", shapes)
        return Wish(dtype, shape, indices if dtype in dtypes.INTEGERS else None)

    def _parameter(self, kind: Kind | None, key: str) -> Any:
        pick, shape = self._left.choices.pick, self.like_first(0, 0, []).shape
        axes = [*range(len(shape)), *range(-len(shape), 0)] or [0]
        if kind is Kind.FLAG:
            return pick(key, (False, True))
        if kind is Kind.DTYPE:
            return pick(f"{key}.dtype", _DTYPES)
        if kind is Kind.STRING:
            return None
        if kind is Kind.AXIS:
            return pick(key, axes)
        if kind in (Kind.INTEGER, Kind.SIZE):
            return pick(key, (*axes, *axes, 1, 2, 3))
        one, order = (pick(f"{key}.axis", axes),), tuple(range(len(shape)))
        ones = (1,) * max(len(shape) - 2, 1)
        lists: tuple = (one, order, order[::-1], shape, shape[::-1], shape[-1:], (-1,), ones)
        lists += ((0,) * len(shape), (*shape, 1), (2, *shape))
        return pick(key, (one, order[-2:], order) if kind is Kind.AXES else lists)
