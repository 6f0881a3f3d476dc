"""Builds a graph that has a rule's pattern, from the root down.

Each reader wishes for the type that it needs, and takes what it gets: variables that are bound or
typed in the header have their own way. A mismatch raises `Refused`, and the search tries again.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from rewritelang.compile import patterns as p
from rewritelang.compile.rule import ExampleTensor, Rule
from rewritelang.engine import folding
from rewritelang.fuzz import data
from rewritelang.fuzz.choices import Choices
from rewritelang.fuzz.natives import native_call
from rewritelang.fuzz.parameters import Parameters, is_plain
from rewritelang.fuzz.recipes import recipe_for
from rewritelang.fuzz.site import Site, Wish
from rewritelang.fuzz.sketch import Feed, Sketch
from rewritelang.graph import Constant, Node, Number, Refused, Sym, TensorType, Value, dims, dtypes
from rewritelang.ops import Kind

# bfloat16 is left out, as onnxruntime computes nothing in it.
DTYPES = ("f32", "i64", "f16", "f32", "f64", "i32", "f32", "bool", "f32", "u8", "i8", "f32")
_CONSTANT_STYLES = ("plain",) * 8 + ("uniform", *data.STYLES[1:])
_MOST_ELEMENTS = 2048
WishForItem = Callable[[int, int, list[Value]], Wish]


class LeftSide:
    """`blamed` has the choices behind the call that failed, if one did."""

    def __init__(
        self,
        rule: Rule,
        palette: data.Palette,
        pinned: Mapping[str, Any],
        sketch: Sketch,
        choices: Choices,
    ) -> None:
        self.rule = rule
        self.palette = palette
        self.sketch = sketch
        self.choices = choices
        self.parameters = Parameters(rule, choices, pinned, sketch.draft, self._on_demand)
        self.bindings = self.parameters.bindings
        self.roots: list[Value] = []
        self.blamed: list[str] = []
        self._pinned = pinned
        self._symbols = cache(dims.symbol)
        self._names: set[str] = set()

    def build(self) -> None:
        for name, given in self._pinned.items():
            variable = self.rule.variables.get(name)
            if isinstance(given, ExampleTensor) and variable and variable.shape:
                self.parameters.value(variable.shape, self._example_shape(given), name)
        for index, root in enumerate(self.rule.roots):
            key = f"root{index}"
            result = self.operand(root, self.free_wish(root, key), key)
            self.roots += result if isinstance(result, tuple) else [result]
        self.sketch.slack.update(self.parameters.slack.items())

    def free_wish(self, pattern: p.Pattern | None, key: str) -> Wish:
        return Wish(self.dtype(pattern, None, key), self.parameters.shape(key))

    def dtype(self, pattern: p.Pattern | None, wanted: str | None, key: str) -> str:
        """The wanted dtype if the pattern can have it, or else one that it can."""
        return self._among(_possible_dtypes(self.rule, pattern), wanted, key)

    def weight(self, pattern: p.Pattern | None) -> int:
        """How much of its type a pattern dictates."""
        if pattern is None:
            return 0
        names = _tensor_names(self.rule, pattern)
        fixed = any(name in self.bindings or name in self._pinned for name in names)
        return 1000 * fixed + p.size(pattern) + bool(names) - isinstance(pattern, p.Exact)

    # Tensors

    def tensor(self, pattern: p.Pattern | None, wish: Wish, key: str, scalar: bool) -> Value | None:
        """`scalar` says whether a number may stay one here, or has to fill the wished shape."""
        return self.as_tensor(self.operand(pattern, wish, key), wish, key, scalar)

    def operand(self, pattern: p.Pattern | None, wish: Wish, key: str) -> Any:
        """A value, several of them, or a number or list that stands for one."""
        match pattern:
            case None | p.Wildcard():
                return self._leaf("any", wish, key)
            case p.Either():
                return self.operand(self.parameters.option(pattern, key), wish, key)
            case p.Capture() | p.Named():
                return self._variable(pattern, wish, key)
            case p.Call() | p.Native():
                return self._call(pattern, wish, key)
        return self.parameters.value(pattern, self._suggested_list(wish, key), key)

    def as_tensor(self, given: Any, wish: Wish, key: str, scalar: bool) -> Value | None:
        draft = self.sketch.draft
        if given is None or isinstance(given, Value):
            return given
        if isinstance(given, Number):
            value = draft.literal(given, wish.dtype)
            static = tuple(1 if isinstance(size, Sym) else size for size in wish.shape)
            forms = (None, None, None, (), (1,) * len(static), static) if scalar else (static,)
            if (shape := self.choices.pick(f"{key}.form", forms)) is not None:
                value = draft.constant(np.full(shape, data.as_dtype(given, wish.dtype)))
            if given in self.parameters.slack:
                self.sketch.slack[value] = self.parameters.slack[given]
            return value
        items = given if isinstance(given, tuple) else (given,)
        if dims.is_static(items):
            return draft.constant(data.as_dtype(given, wish.dtype))
        self.sketch.hold(items)
        return draft.apply("sizes", given)

    def leaves_out(self, pattern: p.Pattern | None, key: str) -> bool:
        """Whether an optional operand is absent."""
        if pattern is None or isinstance(pattern, p.Wildcard):
            return self.choices.one_in(f"{key}.absent", 3)
        variable = self.rule.variables.get(pattern.name) if isinstance(pattern, p.Capture) else None
        if variable is None or variable.default is None or variable.name in self.bindings:
            return False
        if variable.name in self._pinned:
            return self._pinned[variable.name] is None
        return self.choices.one_in(f"{key}.absent", 3)

    def tensors(
        self, pattern: p.Pattern | None, wish: WishForItem, key: str, count: int | None
    ) -> tuple[Value, ...]:
        if isinstance(pattern, p.Either):
            return self.tensors(self.parameters.option(pattern, key), wish, key, count)
        items = pattern.items if isinstance(pattern, p.Listing) else (pattern,)
        if not isinstance(pattern, p.Listing):
            lengths = [count or self.choices.pick(f"{key}.length", (2, 1, 3))]
        else:
            lengths = [
                self.choices.pick(f"{key}.{i}.length", (0, 1, 2)) if type(item) is p.Star else None
                for i, item in enumerate(items)
            ]
        total = sum(1 if length is None else length for length in lengths)
        made: list[Value] = []

        def one(item: p.Pattern | None, own: str) -> Any:
            start = len(self.choices.asked)
            wished = wish(len(made), total, made)
            found = self.operand(item, wished, own)
            if not isinstance(found, tuple):
                found = (self.as_tensor(found, wished, own, False),)
            made.extend(found)
            return self.choices.asked[start:]

        parts: dict[int, list[Value]] = {}
        for index in sorted(range(len(items)), key=lambda i: -self.weight(items[i])):
            item, length, start = items[index], lengths[index], len(made)
            item = item.inner if isinstance(item, p.Star) else item
            name = item.name if isinstance(item, p.Capture) else None
            if length is None or not (item is None or isinstance(item, p.Capture | p.Wildcard)):
                one(item, f"{key}.{index}")
            elif name in self.bindings or self._pinned.get(name or "") == ():
                made += self.bindings.setdefault(name or "", ())
            else:
                origins = [f"{key}.{index}.length", f"{key}.length"]
                const = bool(name) and self.rule.variables[name or ""].const
                for place in range(length):
                    own, asked = f"{key}.{index}.{place}", len(self.choices.asked)
                    wished = wish(len(made), total, made)
                    made.append(self._leaf(name or "any", wished, own, const or None))
                    origins += self.choices.asked[asked:]
                if name:
                    self.bindings[name], self.parameters.origins[name] = (*made[start:],), origins
            parts[index] = made[start:]
        return tuple(value for index in sorted(parts) for value in parts[index])

    # Calls

    def _call(self, call: p.Call | p.Native, wish: Wish, key: str) -> Any:
        start = len(self.choices.asked)
        try:
            if isinstance(call, p.Native):
                results = native_call(self, call, wish, key)
                return results[call.output or 0]
            if call.variable:
                self.bindings[call.variable] = call.op.name
            site = Site(self, call, wish, self._operand_dtype(call, wish, key), key)
            recipe_for(call.op)(site)
            args = site.finish()
            self.sketch.hold([n for arg in args for n in (arg if type(arg) is tuple else [arg])])
            results = self.sketch.draft.apply(call.op.name, *args)
            if _is_folded((results[0] if call.op.multiple else results).producer):
                raise Refused(f"{call.span}: this is constant, so it is folded before rules run")
            if not call.op.multiple:
                return results
            return tuple(results) if call.output is None else results[call.output]
        except Exception:
            self.blamed = self.blamed or self.choices.asked[start:] + self._wished_before(start)
            raise

    def _operand_dtype(self, call: p.Call, wish: Wish, key: str) -> str:
        if not any(param.kind in (Kind.TENSOR, Kind.TENSORS) for param in call.op.params):
            return wish.dtype
        wanted = None if call.op.dtype else wish.dtype
        return self._among(_operand_dtypes(self.rule, call), wanted, key)

    def _among(self, possible: frozenset[str], wanted: str | None, key: str) -> str:
        if wanted is not None and (wanted in possible or not possible):
            return wanted
        options = [dtype for dtype in DTYPES if dtype in possible] or sorted(possible) or DTYPES
        return self.choices.pick(f"{key}.dtype", options)

    # Variables

    def _variable(self, pattern: p.Capture | p.Named, wish: Wish, key: str) -> Any:
        name, start = pattern.name, len(self.choices.asked)
        if name in self.bindings:
            self.choices.asked += self.parameters.origins.get(name, ())
            return self.bindings[name]
        variable, given = self.rule.variables.get(name), self._pinned.get(name)
        named = pattern if isinstance(pattern, p.Named) else _definitions(self.rule).get(name)
        if isinstance(given, ExampleTensor) and not (named and p.depth(named)):
            value = self._example_tensor(name, given, wish)
        elif named is not None:
            if variable and variable.shape:
                wish = wish._replace(shape=self.parameters.peek(variable.shape, wish.shape, name))
            value = self.operand(named.inner, wish, key)
            if isinstance(value, Number) and not (variable and variable.kind is Kind.NUMBER):
                value = self.as_tensor(value, wish, key, True)
            if variable and variable.shape and isinstance(value, Value):
                self.parameters.value(variable.shape, value.dims, name)
        elif variable and variable.kind in (None, Kind.TENSOR) and name not in self._pinned:
            value = self._declared_tensor(name, wish, key)
        else:
            value = self.parameters.variable(name, self._suggested(name, wish, key))
        self.bindings[name] = value
        self.parameters.origins[name] = self.choices.asked[start:] + self._wished_before(start)
        return value

    def _wished_before(self, start: int) -> list[str]:
        """The latest choices that may have gone into a wish."""
        kinds = (".size", ".broadcast", ".rank")
        return [key for key in self.choices.asked[:start] if any(k in key for k in kinds)][-4:]

    def _on_demand(self, name: str) -> Any:
        capture = p.Capture(self.rule.span, name)
        return self._variable(capture, self.free_wish(capture, name), name)

    def _suggested(self, name: str, wish: Wish, key: str) -> Any:
        variable = self.rule.variables.get(name)
        kind = variable.kind if variable else Kind.SIZE
        if kind is Kind.SIZE:
            return self.parameters.size(f"{name}.size")
        if kind in (Kind.INTS, Kind.AXES, Kind.SIZES):
            return self._suggested_list(wish, key)
        options: Any = self.palette.numbers(wish.dtype if kind is Kind.NUMBER else "i8")
        if wish.indices:
            options = [*range(wish.indices), *range(-wish.indices, 0)]
        return self.choices.pick(f"{name}.number", options)

    def _suggested_list(self, wish: Wish, key: str) -> tuple[int, ...]:
        length = wish.shape[-1] if wish.shape and isinstance(wish.shape[-1], int) else 1
        options = (*range(wish.indices), -1) if wish.indices else (0, 1, 2, -1, 3)
        return tuple(self.choices.pick(f"{key}.item{i}", options) for i in range(length))

    def _declared_tensor(self, name: str, wish: Wish, key: str) -> Value:
        variable = self.rule.variables[name]
        dtype = self.dtype(p.Capture(variable.span, name), wish.dtype, name)
        shape = self._input_shape(wish, name, variable.const)
        if variable.shape is not None:
            shape = self.parameters.value(variable.shape, shape, name)
        if variable.const and not dims.is_static(shape):
            self.blamed = ["dynamic", *self.choices.asked]
            raise Refused(f"the constant '{name}' would have a dynamic size")
        return self._leaf(name, Wish(dtype, shape, wish.indices), name, variable.const or None)

    def _input_shape(self, wish: Wish, key: str, const: bool) -> tuple:
        def usable(axis: int, size: Any) -> Any:
            if isinstance(size, Sym) and (const or not is_plain(size)):
                return self.parameters.size(f"{key}.size{axis}", static=True)
            return size

        return tuple(usable(axis, size) for axis, size in enumerate(wish.shape))

    def _leaf(self, name: str, wish: Wish, key: str, const: bool | None = None) -> Value:
        shape = self._input_shape(wish, key, bool(const))
        static = [size for size in shape if not isinstance(size, Sym)]
        if dims.product(static) > _MOST_ELEMENTS or min(static, default=0) < 0:
            raise Refused(f"'{name}' would have the shape {list(shape)}")
        if const is None:
            const = dims.is_static(shape) and self.choices.one_in(f"{key}.const", 5)
        return self._new_tensor(name, wish._replace(shape=shape), key, const, None)

    def _example_shape(self, given: ExampleTensor) -> tuple:
        return tuple(self._symbols(n) if isinstance(n, str) else n for n in given.shape)

    def _example_tensor(self, name: str, given: ExampleTensor, wish: Wish) -> Value:
        wish = Wish(given.dtype, self._example_shape(given), wish.indices)
        if given.const and not dims.is_static(wish.shape):
            raise Refused(f"the constant '{name}' can't have a dynamic size")
        return self._new_tensor(name, wish, name, given.const, given.data)

    def _new_tensor(self, name: str, wish: Wish, key: str, const: bool, given: Any) -> Value:
        unique = next(
            n for i in range(len(self._names) + 1) if (n := f"{name}{i or ''}") not in self._names
        )
        self._names.add(unique)
        if not const:
            feed = Feed(given, wish.indices if wish.dtype in dtypes.INTEGERS else None)
            return self.sketch.add_input(unique, TensorType(wish.dtype, wish.shape), feed)
        shape: Any = wish.shape
        given = self.choices.forced.get(name) if given is None else given
        if given is None:
            return Value.of(Constant.of(self._constant(wish, key)), unique)
        return Value.of(Constant.of(data.shaped(given, wish.dtype, shape)), unique)

    def _constant(self, wish: Wish, key: str) -> np.ndarray:
        style, rng = (
            self.choices.pick(f"{key}.style", _CONSTANT_STYLES),
            self.choices.generator(key),
        )
        if style == "plain" and self.choices.one_in("positive", 2):
            style = "positive"  # a variance, say
        shape: Any = wish.shape
        if wish.indices is not None and wish.dtype in dtypes.INTEGERS:
            return data.indices(rng, wish.dtype, shape, wish.indices, style)
        if style != "uniform":
            return self.palette.tensor(rng, wish.dtype, shape, style)
        number = self.choices.pick(f"{key}.number", self.palette.numbers(wish.dtype))
        return data.shaped(number, wish.dtype, shape)


def _is_folded(node: Node) -> bool:
    if folding.known_contents(node):
        return True
    sizes = [folding.static_bytes(value.type) for value in node.outputs]
    small = all(size is not None and size <= folding.LEAST_ALLOWANCE for size in sizes)
    return small and all(value.const for value in node.operands())


@cache
def _definitions(rule: Rule) -> dict[str, p.Named]:
    return {each.name: each for each in p.walk(*rule.roots) if isinstance(each, p.Named)}


@cache
def _tensor_names(rule: Rule, pattern: p.Pattern) -> list[str]:
    kinds = (None, Kind.TENSOR, Kind.TENSORS)
    names = sorted(p.names_in(pattern))
    known = _definitions(rule)
    return [
        n for n in names if n in known or (n in rule.variables and rule.variables[n].kind in kinds)
    ]


_ANY = frozenset(dtypes.COMPUTABLE)


def _possible_dtypes(rule: Rule, pattern: p.Pattern | None) -> frozenset[str]:
    match pattern:
        case p.Capture() if pattern.name in rule.variables:
            return frozenset(rule.variables[pattern.name].dtypes or _ANY)
        case p.Named() | p.Star():
            return _possible_dtypes(rule, pattern.inner)
        case p.Exact(value=bool()):
            return frozenset(["bool"])
        case p.Exact(value=float(number)) if not number.is_integer():
            return frozenset(dtypes.FLOATS)
        case p.Either():
            return frozenset().union(*(_possible_dtypes(rule, each) for each in pattern.options))
        case p.Listing():
            return _ANY.intersection(*(_possible_dtypes(rule, each) for each in pattern.items))
        case p.Call() if isinstance(pattern.op.dtype, str):
            return frozenset([pattern.op.dtype])
        case p.Call() if pattern.op.dtype is None:
            return _operand_dtypes(rule, pattern)
    return _ANY


@cache
def _operand_dtypes(rule: Rule, call: p.Call) -> frozenset[str]:
    shared = [
        _possible_dtypes(rule, arg)
        for arg, param in zip(call.args, call.op.params)
        if param.kind in (Kind.TENSOR, Kind.TENSORS) and not param.accepts
    ]
    return frozenset(call.op.accepts or _ANY).intersection(*shared)
