"""Arguments for a native operator in a pattern.

The header or the operator's schema says what kind each is. The values are guesses by its name,
which the backend's checks sort out.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rewritelang.check.fuzz.generate import data
from rewritelang.check.fuzz.generate.generators import WINDOWS, divisors, extents
from rewritelang.check.fuzz.generate.leaves import Wish
from rewritelang.check.fuzz.generate.operands import Operands
from rewritelang.check.fuzz.generate.pending_call import SUGGESTIONS
from rewritelang.check.fuzz.generate.signatures import Parameter, overloads
from rewritelang.check.fuzz.generate.sketch import Sketch
from rewritelang.check.fuzz.interpreter import Interpreter
from rewritelang.ir import Dim, Graph, Refused, Sym, TensorType, Value, dtypes
from rewritelang.ir.ops import Kind
from rewritelang.ir.ops.layout import with_size
from rewritelang.lang.compile import patterns as p

_TELLING_SIZE = 17  # a static size is seldom this
_TENSORS = (Kind.TENSOR, Kind.TENSORS)
_AXIS = re.compile(r"dim|axis|axes")
_STRINGS = {
    "approximate": "none tanh",
    "auto_pad": "NOTSET SAME_UPPER SAME_LOWER VALID",
    "coordinate_transformation_mode": "half_pixel pytorch_half_pixel asymmetric align_corners",
    "direction": "forward reverse bidirectional LEFT RIGHT",
    "mode": "constant reflect replicate circular edge wrap nearest linear cubic DCR CRD avg max",
    "nearest_mode": "round_prefer_floor round_prefer_ceil floor ceil",
    "padding": "valid same",
    "padding_mode": "zeros border reflection",
    "reduce": "sum prod mean amax amin",
    "reduction": "none add mul max min sum mean",
    "rounding_mode": "trunc floor",
    "side": "left right",
}


def native_call(
    left: Operands, call: p.Native, wish: Wish, key: str, count: int
) -> Sequence[Value]:
    sketch = left.sketch
    sketch.require_native(call.name)
    arguments = _Arguments(left, call, wish, key)
    args, keywords = arguments.positional(), arguments.keywords()
    sketch.hold([*args, *keywords.values()])
    results = sketch.emit_native(sketch.builder, call.name, args, keywords, count)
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
        sketch.builder.assume_type(results[0], first.type if first else TensorType())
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
        sketch.builder.assume_type(value, TensorType(dtypes.from_numpy(array.dtype), shape))


class _Arguments:
    """Later operands are modelled on the first."""

    def __init__(self, left: Operands, call: p.Native, wish: Wish, key: str) -> None:
        self.first: Value | None = None
        self._left = left
        self._call = call
        self._wish = wish
        self._key = key
        self._pick = left.choices.pick
        known = overloads(left.sketch.target.name, left.sketch.variant, call.name)
        fitting = list(filter(self._fits, known)) or [[]]
        self._parameters = {each.name: each for each in self._pick(f"{key}.overload", fitting)}
        lists = [each for each in self._parameters.values() if each.kind is Kind.INTS]
        if window := [each for each in lists if re.search("kernel|dilation", each.name)]:
            space = window[0].length or self._pick(f"{key}.space", (2, 1, 2))
            batch = left.parameters.size(f"{key}.batch.size")
            channels = self._pick(f"{key}.channels.size", (2, 1, 4, 3))
            extent = extents(lambda label, sizes: self._pick(f"{key}.{label}", sizes), space)
            self._wish = wish._replace(shape=(batch, channels, *extent))

    def _fits(self, parameters: list[Parameter]) -> bool:
        call, names = self._call, [each.name for each in parameters]
        given = dict(zip(names, call.args)) | call.keywords
        is_variadic = parameters and call.name.startswith("onnx.")
        if (len(call.args) > len(names) and not is_variadic) or given.keys() - {*names}:
            return False
        for each in parameters:
            if each.name not in given:
                if each.is_required and not call.rest:
                    return False
            elif self._is_tensor(given[each.name], False) and each.kind not in _TENSORS:
                return False
        return True

    def positional(self) -> list[Any]:
        args: list[Any] = []
        parameters = iter(self._parameters.values())
        for index, pattern in enumerate(self._call.args):
            if isinstance(pattern, p.Star):
                key = f"{self._key}.{index}"
                args += self._left.tensors(pattern.inner, self._listed, key, None)
            else:
                args.append(self._make(pattern, next(parameters, Parameter()), str(index)))
        return args

    def keywords(self) -> dict[str, Any]:
        """A wildcard, or what `**rest` stands for, is at its default every other time."""
        call, left = self._call, self._left
        made = {}
        free = [name for name in [*self._parameters][len(call.args) :] if name not in call.keywords]
        bound = left.bindings.get(call.rest or "")
        wildcards = {name: p.Wildcard(call.span) for name in free if call.rest and bound is None}
        for name, pattern in (call.keywords | wildcards).items():
            parameter = self._parameters.get(name, Parameter(name))
            if isinstance(pattern, p.Wildcard) and not parameter.is_required:
                odds = 2 if len(wildcards) < 4 else 3
                if not parameter.kind or not left.choices.one_in(f"{self._key}.{name}.given", odds):
                    continue
            made[name] = self._make(pattern, parameter, name)
        if call.rest:
            rest = {name: made[name] for name in wildcards if name in made}
            made |= left.parameters.variable(call.rest, rest)
        return made

    def _listed(self, index: int, _: int, earlier: list[Value]) -> Wish:
        """The tensors of a list may differ along an axis."""
        self.first = self.first or next(iter(earlier), None)
        like, key = self._like_first(), f"{self._key}.listed"
        axes = range(len(like.shape))
        axis = self._pick(key, (None, *axes, *axes) if 0 in like.shape else (None, None, *axes))
        if not index or axis is None:
            return like
        size = self._left.parameters.size(f"{key}.size{index}")
        return like._replace(shape=with_size(like.shape, axis, size))

    def _indices(self, index: int, *_: object) -> Wish:
        """A list's tensors index the first operand's axes in turn, and broadcast together."""
        size = [*self._like_first().shape[index:], 1][0]
        shape = self._pick(f"{self._key}.indices{index}", ((3,), (2, 1), (1,), (2, 3)))
        return Wish("i64", shape, 1 if isinstance(size, Sym) else size)

    def _like_first(self) -> Wish:
        if self.first is None or self.first.dtype is None or self.first.shape is None:
            return self._wish
        return Wish(self.first.dtype, self.first.dims)

    def _make(self, pattern: p.Pattern, parameter: Parameter, label: str) -> Any:
        left, key = self._left, f"{self._key}.{label}"
        while isinstance(pattern, p.Either):
            pattern = left.parameters.option(pattern, key)
        variable = left.rule.variables.get(pattern.name) if isinstance(pattern, p.Capture) else None
        if variable and variable.default and left.leaves_out(pattern, key):
            return None
        kind = variable.kind if variable else None
        if kind is None and (variable or isinstance(pattern, p.Wildcard)):
            kind = parameter.kind
            if kind is None and self.first:
                kinds = (None,) * (3 if label.isdigit() else 1) + (Kind.INTEGER, Kind.INTS)
                kind = self._pick(f"{key}.kind", kinds)
        if isinstance(pattern, p.Listing):
            kind = Kind.TENSORS if any(map(self._is_tensor, pattern.items)) else Kind.INTS
        if kind is Kind.TENSORS and parameter.name == "indices":
            return left.tensors(pattern, self._indices, key, None)
        if kind is Kind.TENSORS:
            return left.tensors(pattern, self._listed, key, None)
        is_operand = kind is Kind.NUMBER and parameter.kind is not Kind.NUMBER
        if kind not in (None, Kind.TENSOR) and not is_operand:
            return left.parameters.value(pattern, self._suggestion(kind, parameter, key), key)
        result = left.operand(pattern, self._tensor_wish(pattern, parameter, key), key)
        if self.first is None and isinstance(result, Value):
            self.first = result
        return result

    def _is_tensor(self, pattern: p.Pattern, if_untyped: bool = True) -> bool:
        pattern = pattern.inner if isinstance(pattern, p.Star) else pattern
        if not isinstance(pattern, p.Capture):
            return p.depth(pattern) > 0
        variable = self._left.rule.variables.get(pattern.name)
        return variable is not None and (variable.kind in _TENSORS if variable.kind else if_untyped)

    def _tensor_wish(self, pattern: p.Pattern, parameter: Parameter, key: str) -> Wish:
        left, like = self._left, self._like_first()
        if self.first is None:
            other = left.choices.one_in(f"{key}.retyped", 6)
            return like._replace(dtype=left.dtype(pattern, None if other else like.dtype, key))
        shape, same = like.shape, like.dtype
        usual = "i64" if parameter.name in ("index", "indices") else same
        usual = "bool" if parameter.name in ("mask", "condition") else usual
        wanted = self._pick(f"{key}.dtype", (usual,) * len(left.dtypes) * 2 + (same, *left.dtypes))
        dtype = left.dtype(pattern, wanted, key)
        if "conv" in self._call.name.lower() and parameter.name in ("weight", "W"):
            kernel = self._list("kernel", len(shape) - 2, key)
            return Wish(dtype, (shape[1], shape[1] // self._groups(), *kernel))
        shapes = (shape, shape[-1:], (), (1,), shape, shape[1:2], (len(shape),), shape[::-1])
        least = min((2 if isinstance(size, Sym) else size for size in shape), default=None)
        indices = least if self._pick(f"{key}.indices", (True, False)) else None
        shape = self._pick(f"{key}.shape", shapes)
        return Wish(dtype, shape, indices if dtype in dtypes.INTEGERS else None)

    def _groups(self) -> int:
        return self._pick(f"{self._key}.groups", (1, *divisors(self._like_first().shape[1])))

    def _list(self, word: str, length: int, key: str) -> tuple[int, ...]:
        """Often one value throughout."""
        is_even = self._pick(f"{key}.even", (True, False))
        keys = (f"{key}.{word}{0 if is_even else index}" for index in range(length))
        return tuple(self._pick(each, WINDOWS.get(word, (1, 0, 2, -1, 3))) for each in keys)

    def _suggestion(self, kind: Kind | None, parameter: Parameter, key: str) -> Any:
        pick, palette, name = self._pick, self._left.palette, parameter.name
        like = self._like_first()
        shape, rank = like.shape, len(like.shape)
        axes = [*range(rank), *range(-rank, 0)] or [0]
        if kind is Kind.FLAG:
            return pick(key, (False, True))
        if kind is Kind.INTEGER and parameter.kind is Kind.FLAG:
            return pick(key, (0, 1))
        if kind is Kind.DTYPE:
            return pick(f"{key}.dtype", self._left.dtypes)
        if kind is Kind.STRING:
            known = [w for w in _STRINGS.get(name, "").split() if w in (parameter.doc or w)]
            return pick(key, known or palette.strings or [None])
        if kind is Kind.NUMBER:
            usual = SUGGESTIONS.get(name.removesuffix("ilon"), ()) * 3
            dtype = pick(f"{key}.dtype", (like.dtype, "f32", "i64"))
            return pick(key, (*usual, *palette.numbers(dtype)))
        if kind in (Kind.AXIS, Kind.INTEGER, Kind.SIZE):
            if kind is Kind.AXIS or _AXIS.fullmatch(name.rstrip("01")):
                return pick(key, axes)
            if name in ("group", "groups") and rank > 1:
                return self._groups()
            small = (0, 1, 1, 2, 0, 1, 2, 3, 4, *axes * (not name), -1, -2, -2)
            return pick(key, (*small, *palette.sizes[:20]))
        word = next((word for word in WINDOWS if word in name), "")
        if word and "stride" in " ".join(self._parameters) and kind is Kind.INTS:
            return self._list(word, parameter.length or (rank - 2) * (1 + (name == "pads")), key)
        one, order = (pick(f"{key}.axis", axes),), tuple(range(rank))
        if kind is Kind.AXES or _AXIS.match(name):
            return pick(key, (one, order[-2:], order, one, order[::-1], order[1:] + order[:1]))
        lengths = (parameter.length,) if parameter.length else (rank, 1, 2 * rank, 2)
        items = self._list(word, pick(f"{key}.items", lengths), key)
        if word == "pad" and self._left.choices.one_in(f"{key}.shift", 4):  # it keeps the shape
            return (*items[:rank], *(-n for n in items[:rank]))
        shapes = (shape, shape[::-1], shape[-1:], (-1,), (*shape, 1), (2, *shape))
        uniform = ((0,) * rank, (1,) * max(rank - 2, 1))
        lists = (one, items, order, order[::-1], *shapes, *uniform, items, items)
        return pick(key, lists + (items,) * len(lists) * bool(word))
