"""Makes the operands that the parts of a pattern stand for.

Each user wishes for the type that it needs, and takes what it gets: variables that are bound or
typed in the header have their own way. A mismatch raises `Refused`, and the search tries again.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

from rewritelang.check.fuzz.generate import data
from rewritelang.check.fuzz.generate.choices import Choices
from rewritelang.check.fuzz.generate.leaves import Leaves, Wish
from rewritelang.check.fuzz.generate.parameters import Parameters, as_list
from rewritelang.check.fuzz.generate.sketch import Sketch
from rewritelang.ir import Number, Refused, Value, dims, dtypes
from rewritelang.ir.ops import Kind
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.rule import ExampleTensor, Rule

LENGTHS = (2, 1, 3, 2, 4, 3, 5, 6, 4, 7, 8)  # of lists of tensors
_STRETCHES = (0, 1, 2, 1, 0, 3, 4)  # of a starred item
_DTYPES = ("f32", "i64", "f16", "f64", "i32", "bf16", "bool", "u8", "i8", "f16", *("f32",) * 3)
_NARROW = ("f16", "f16", "i8", "u8", "bf16", "f16")  # what a long axis overflows
WishForItem = Callable[[int, int, list[Value]], Wish]


class Operands(ABC):
    """`blamed` has the choices behind the call that failed, if one did."""

    def __init__(
        self, rule: Rule, pinned: Mapping[str, Any], sketch: Sketch, choices: Choices
    ) -> None:
        self.rule = rule
        self.palette = palette = data.palette_of(rule)
        self.sketch = sketch
        self.choices = choices
        self.parameters = Parameters(rule, pinned, sketch, choices, self._on_demand)
        self.bindings = self.parameters.bindings
        usual = (
            *_DTYPES,
            *_NARROW * self.parameters.is_long,
            *[*dict.fromkeys(palette.dtypes)] * 2,
        )
        # onnxruntime computes nothing in bfloat16.
        self.dtypes = [each for each in usual if each != "bf16" or sketch.target.name != "onnx"]
        self.blamed: list[str] = []
        self._pinned = self.parameters.pinned
        self._leaves = Leaves(self.parameters)

    @abstractmethod
    def call(self, call: p.Call | p.Native, wish: Wish, key: str) -> Any:
        """The result of a call, whose operands are made in turn."""

    def free_wish(self, pattern: p.Pattern | None, key: str) -> Wish:
        return Wish(self.dtype(pattern, None, key), self.parameters.shape(key))

    def dtype(self, pattern: p.Pattern | None, wanted: str | None, key: str) -> str:
        """The wanted dtype if the pattern can have it, or else one that it can."""
        return self._among(_possible_dtypes(self.rule, pattern), wanted, key)

    def operand_dtype(self, call: p.Call, wish: Wish, key: str) -> str:
        if not any(param.kind in (Kind.TENSOR, Kind.TENSORS) for param in call.op.params):
            return wish.dtype
        wanted = None if call.op.own_dtype(call.output or 0) else wish.dtype
        # Under the result's own key, a cast would draw the dtype that it casts to.
        return self._among(_operand_dtypes(self.rule, call), wanted, f"{key}.operands")

    def _among(self, possible: frozenset[str], wanted: str | None, key: str) -> str:
        if wanted is not None and (wanted in possible or not possible):
            return wanted
        options = [dtype for dtype in self.dtypes if dtype in possible]
        return self.choices.pick(f"{key}.dtype", options or sorted(possible) or self.dtypes)

    def weight(self, pattern: p.Pattern | None) -> int:
        """How much of its type a pattern dictates."""
        if pattern is None:
            return 0
        names = _tensor_names(self.rule) & p.names_in(pattern)
        fixed = any(name in self.bindings or name in self._pinned for name in names)
        return 1000 * fixed + p.size(pattern) + bool(names) - isinstance(pattern, p.Exact)

    # Tensors

    def tensor(self, pattern: p.Pattern | None, wish: Wish, key: str, scalar: bool) -> Value | None:
        """`scalar` says whether a number may stay one here, or has to fill the wished shape."""
        given = self.operand(pattern, wish, key)
        if given is None or isinstance(given, Value):
            return given
        return self._leaves.holding(given, wish, key, scalar)

    def operand(self, pattern: p.Pattern | None, wish: Wish, key: str) -> Any:
        """A value, several of them, or a number or list that stands for one."""
        match pattern:
            case None | p.Wildcard():
                return self._leaves.drawn("any", wish, key)
            case p.Exact(tolerance=0):
                return self.choices.number(key, pattern.value, wish.dtype in dtypes.FLOATS)
            case p.Either():
                return self.operand(self.parameters.option(pattern, key), wish, key)
            case p.Capture() | p.Named():
                return self._variable(pattern, wish, key)
            case p.Call() | p.Native():
                start = len(self.choices.asked)
                try:
                    return self.call(pattern, wish, key)
                except Exception:
                    self.blamed = self.blamed or self._origins(start)
                    raise
        return self.parameters.value(pattern, self._suggested_list(wish, key), key)

    def leaves_out(self, pattern: p.Pattern | None, key: str) -> bool:
        """Whether an optional operand is absent."""
        variable = self.rule.variables.get(pattern.name) if isinstance(pattern, p.Capture) else None
        if not isinstance(pattern, p.Wildcard | None):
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
        # A length of None stands for an item that isn't starred.
        items: list[tuple[p.Pattern | None, str, int | None]] = []
        if not isinstance(pattern, p.Listing):
            items.append((pattern, key, count or self.choices.pick(f"{key}.length", LENGTHS)))
        for index, part in enumerate(pattern.items if isinstance(pattern, p.Listing) else ()):
            own = f"{key}.{index}"
            if isinstance(part, p.Star):
                lengths = LENGTHS if isinstance(part.inner, p.Each) else _STRETCHES
                items.append((part.inner, own, self.choices.pick(f"{own}.length", lengths)))
            else:
                items.append((part, own, None))
        total = sum(1 if length is None else length for _, _, length in items)
        made: list[Value] = []
        parts: dict[str, list[Value]] = {}

        def next_wish() -> Wish:
            return wish(len(made), total, made)

        def add(item: p.Pattern | None, key: str) -> None:
            if (single := self.tensor(item, next_wish(), key, False)) is not None:
                made.append(single)

        for item, own, length in sorted(items, key=lambda each: -self.weight(each[0])):
            start = len(made)
            if length is not None and isinstance(item, p.Capture | p.Wildcard | None):
                for value in self._free_tensors(item, next_wish, own, length):
                    made.append(value)  # one by one, since each wish looks at those before
            elif isinstance(item, p.Each):
                self.parameters.items(item, length or 1, partial(add, item.inner, own))
            elif length is not None:
                made += self.operand(item, next_wish(), own)
            else:
                add(item, own)
            parts[own] = made[start:]
        return tuple(value for _, own, _ in items for value in parts[own])

    def _free_tensors(
        self, pattern: p.Pattern | None, wish: Callable[[], Wish], key: str, length: int
    ) -> Iterator[Value]:
        name = pattern.name if isinstance(pattern, p.Capture) else ""
        if name in self._pinned and name not in self.bindings:
            listed = as_list(self._pinned[name])
            if not all(isinstance(each, ExampleTensor) for each in listed):
                raise Refused(f"'{name}' takes a list such as `{name}: [f32[2], f32[3]]`")
            self.bindings[name] = tuple(self._leaves.from_example(name, t, None) for t in listed)
        if name in self.bindings:
            yield from self.bindings[name]
            return
        const = name in self.rule.variables and self.rule.variables[name].const
        start, values = len(self.choices.asked), []
        for place in range(length):
            values.append(self._leaves.drawn(name or "any", wish(), f"{key}.{place}", const))
            yield values[-1]
        if name:
            self.bindings[name] = tuple(values)
            self.parameters.origins[name] = [f"{key}.length", *self.choices.asked[start:]]

    # Variables

    def _variable(self, pattern: p.Capture | p.Named, wish: Wish, key: str) -> Any:
        name, start = pattern.name, len(self.choices.asked)
        if name in self.bindings:
            self.choices.asked += self.parameters.origins.get(name, ())
            return self.bindings[name]
        variable, given = self.rule.variables.get(name), self._pinned.get(name)
        named = pattern if isinstance(pattern, p.Named) else _definitions(self.rule).get(name)
        if isinstance(given, ExampleTensor) and (given.const or not (named and p.depth(named))):
            value: Any = self._leaves.from_example(name, given, wish.indices)
        elif named is not None:
            if isinstance(given, ExampleTensor):
                wish = wish._replace(dtype=given.dtype, shape=self._leaves.example_shape(given))
            elif variable and variable.shape:
                wish = wish._replace(shape=self.parameters.peek(variable.shape, wish.shape, name))
            value = self.operand(named.inner, wish, key)
            if isinstance(value, Number) and not (variable and variable.kind is Kind.NUMBER):
                value = self._leaves.holding(value, wish, key, True)
            if variable and variable.shape and isinstance(value, Value):
                self.parameters.value(variable.shape, value.dims, name)
        elif variable and variable.kind in (None, Kind.TENSOR) and name not in self._pinned:
            value = self._declared_tensor(name, wish)
        else:
            value = self.parameters.variable(name, self._suggested(name, wish, key))
        self.bindings[name] = value
        self.parameters.origins[name] = self._origins(start)
        return value

    def _origins(self, start: int) -> list[str]:
        """The choices since `start`, and the latest before it that may have gone into a wish."""
        asked, kinds = self.choices.asked, (".size", ".broadcast", ".rank")
        return asked[start:] + [key for key in asked[:start] if any(k in key for k in kinds)][-4:]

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
        options = (*options, *options[1:2] * (len(options) // 8))  # 0, which is often special
        if wish.indices:
            options = [*range(wish.indices), *range(-wish.indices, 0)]
        return self.choices.pick(f"{name}.number", options)

    def _suggested_list(self, wish: Wish, key: str) -> tuple[int, ...]:
        length = wish.shape[-1] if wish.shape and isinstance(wish.shape[-1], int) else 1
        options = (*range(wish.indices), -1) if wish.indices else (0, 1, 2, -1, 3)
        return tuple(self.choices.pick(f"{key}.item{i}", options) for i in range(min(length, 8)))

    def _declared_tensor(self, name: str, wish: Wish) -> Value:
        variable = self.rule.variables[name]
        dtype = self.dtype(p.Capture(variable.span, name), wish.dtype, name)
        shape = self._leaves.possible_shape(wish.shape, name, variable.const)
        if variable.shape is not None:
            shape = self.parameters.value(variable.shape, shape, name)
        if variable.const and not dims.is_static(shape):
            self.blamed = ["dynamic", *self.choices.asked]
            raise Refused(f"the constant '{name}' would have a dynamic size")
        return self._leaves.drawn(name, Wish(dtype, shape, wish.indices), name, variable.const)


@cache
def _definitions(rule: Rule) -> dict[str, p.Named]:
    return {each.name: each for each in p.walk(*rule.roots) if isinstance(each, p.Named)}


@cache
def _tensor_names(rule: Rule) -> set[str]:
    kinds = (None, Kind.TENSOR, Kind.TENSORS)
    return {*_definitions(rule), *(n for n, each in rule.variables.items() if each.kind in kinds)}


_ANY = frozenset(dtypes.COMPUTABLE)


def _possible_dtypes(rule: Rule, pattern: p.Pattern | None) -> frozenset[str]:
    match pattern:
        case p.Capture() if pattern.name in rule.variables:
            return frozenset(rule.variables[pattern.name].dtypes or _ANY)
        case p.Named() | p.Star() | p.Each():
            return _possible_dtypes(rule, pattern.inner)
        case p.Exact(value=bool()):
            return frozenset(["bool"])
        case p.Exact(value=float(number)) if not number.is_integer():
            return frozenset(dtypes.FLOATS)
        case p.Either():
            return frozenset().union(*(_possible_dtypes(rule, each) for each in pattern.options))
        case p.Listing():
            return _ANY.intersection(*(_possible_dtypes(rule, each) for each in pattern.items))
        case p.Call() if isinstance(own := pattern.op.own_dtype(pattern.output or 0), str):
            return frozenset([own])
        case p.Call() if pattern.op.own_dtype(pattern.output or 0) is None:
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
