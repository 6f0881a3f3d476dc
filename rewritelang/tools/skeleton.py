"""Writes the operators that lead up to a node as a rule that matches there."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rewritelang.ir import Node, Number, Sym, Value, dtypes
from rewritelang.ir.backend import Backend
from rewritelang.ir.ops import OPS, REQUIRED, Kind, Op
from rewritelang.lang.compile.names import NATIVE_PREFIXES
from rewritelang.lang.compile.pattern_compiler import TWO_STEP_SPELLINGS
from rewritelang.lang.compile.values import ARITHMETIC, COMPARISONS
from rewritelang.lang.syntax.formatter import format_source
from rewritelang.lang.syntax.text import make_source
from rewritelang.rewrite.match.places import Place
from rewritelang.rewrite.match.transparency import beneath, is_matchable
from rewritelang.rewrite.wording import constant_literal, number_literal, parameter_literal

_SYMBOLS = {name: symbol for symbol, (name, _) in ARITHMETIC.items()}
_SYMBOLS |= {name: symbol for symbol, name in COMPARISONS.items()}
_ONE_STEP = {steps: OPS[name] for name, steps in TWO_STEP_SPELLINGS.items()}
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_LONGEST_LIST = 64
_ANYTHING = "_"


def can_spell(node: Node) -> bool:
    return is_matchable(node) and bool(node.outputs) and node.kind.isprintable()


def skeleton(backend: Backend, root: Node, depth: int) -> str:
    """The rule's replacement is its own match, so that pasting it changes nothing."""
    writer = _Writer(backend, root, depth)
    pattern = writer.call(root)
    text = (
        f"rule my_rule({', '.join(writer.header)}):\n"
        f"    # Put the replacement after the arrow.\n"
        f"    out := {pattern} -> out\n"
    )
    # Every operator is written in parentheses; the formatter keeps those that are needed.
    return format_source(make_source("<skeleton>", text))


def _names(*stems: str) -> Iterator[str]:
    yield from stems
    yield from (f"{stems[0]}{number}" for number in itertools.count(2))


def _values_in(argument: Any) -> list[Value]:
    if isinstance(argument, tuple):
        return [value for item in argument for value in _values_in(item)]
    return [argument] if isinstance(argument, Value) else []


class _Writer:
    def __init__(self, backend: Backend, root: Node, depth: int) -> None:
        self._backend = backend
        self._inside = self._region(root, depth)
        self._uses: Counter[Value] = Counter()
        self._count_uses(root)
        self.header: list[str] = []
        self._named: dict[Value | Sym, str] = {}
        self._tensors, self._weights = _names("x", "y", "z"), _names("w")
        self._shared, self._rests = _names("t", "u", "v"), _names("rest")
        self._sizes = _names(*"NMKLPQRS")

    def _operands(self, node: Node) -> list[Value]:
        given = node.args if node.op else tuple(self._backend.native_call(node).values.values())
        return [beneath(value) for value in _values_in(given)]

    def _region(self, root: Node, depth: int) -> set[Node]:
        """Levels go by the longest path, so that a block's input is a variable on every path."""
        levels, frontier = {root: 0}, {root}
        for level in range(1, depth + 1):
            producers = (v.producer for node in frontier for v in self._operands(node))
            frontier = {node for node in producers if node and can_spell(node)}
            levels |= dict.fromkeys(frontier, level)
        return {node for node, level in levels.items() if level < depth}

    def _source(self, value: Value) -> Node | None:
        """The node that is written in this value's place; a neutral one has no side results."""
        node = value.producer
        if node is None or node not in self._inside:
            return None
        return node if not node.op or node.op.multiple or value is node.outputs[0] else None

    def _count_uses(self, node: Node) -> None:
        for value in self._operands(node):
            self._uses[value] += 1
            if self._uses[value] == 1 and (source := self._source(value)):
                self._count_uses(source)

    # Operators

    def call(self, node: Node) -> str:
        if node.op is None:
            return self._native(node)
        op = node.op
        if isinstance(node.args[0], Value) and self._uses[first := beneath(node.args[0])] == 1:
            inner = self._source(first)
            if inner and inner.op and (op.name, inner.op.name) in _ONE_STEP:
                return self._neutral(_ONE_STEP[op.name, inner.op.name], inner)
        return self._neutral(op, node)

    def _neutral(self, op: Op, node: Node) -> str:
        args = node.args
        # Arithmetic on literals alone would be computed, not matched.
        literals = not op.elementwise or not all(beneath(v).const for v in _values_in(args))
        if op.name == "permute":
            moved = [axis for axis, source in enumerate(args[1]) if axis != source]
            if len(moved) == 2:
                a, b = _from_the_end(moved, len(args[1]))
                return f"transpose({self._argument(args[0], Place(node))}, {a}, {b})"
        parts: list[str] = []
        by_position = True
        for index, (param, arg) in enumerate(zip(op.params, args)):
            if op.is_default(args, index):
                by_position = False
                continue
            if param.name in ("axis", "axes") and arg is not None:
                axes = _from_the_end(arg if isinstance(arg, tuple) else [arg], op.axis_range(args))
                arg = axes if isinstance(arg, tuple) else axes[0]
            text = self._argument(arg, Place(node, param) if literals else None)
            by_position &= param.default is REQUIRED or param.kind is Kind.TENSOR
            parts.append(text if by_position else f"{param.name}={text}")
        if op.name in _SYMBOLS:
            return f"(({parts[0]}) {_SYMBOLS[op.name]} ({parts[1]}))"
        return f"(-({parts[0]}))" if op.name == "neg" else f"{op.name}({', '.join(parts)})"

    def _native(self, node: Node) -> str:
        values, optional = self._backend.native_call(node)
        names, place = list(values), Place(node)
        count = max((i + 1 for i, name in enumerate(names) if _values_in(values[name])), default=0)
        parts = [self._argument(values[name], place) for name in names[:count]]
        given = [name for name in names[count:] if name not in optional]
        writable = list(filter(_IDENTIFIER.fullmatch, given))
        parts += [f"{name}={self._argument(values[name], place)}" for name in writable]
        if len(writable) < len(given):
            parts.append(f"**{next(self._rests)}")
        known = self._backend.native_names(node.kind)
        name = node.kind if node.kind in known else known[0]
        prefix, *path = name.split(".")
        if prefix in NATIVE_PREFIXES and path and all(map(_IDENTIFIER.fullmatch, path)):
            return f"{name}({', '.join(parts)})"
        return f"call({', '.join([_string(name), *parts])})"

    # Arguments

    def _argument(self, found: Any, place: Place | None) -> str:
        """Without a `place`, constants become variables."""
        if isinstance(found, Value):
            return self._operand(beneath(found), place)
        if isinstance(found, tuple) and (len(found) <= _LONGEST_LIST or _values_in(found)):
            return f"[{', '.join(self._argument(x, place and place.of_item()) for x in found)}]"
        if isinstance(found, Sym):
            return self._named.get(found, _ANYTHING)
        if isinstance(found, Number):
            return parameter_literal(found)
        if isinstance(found, str) and found.replace("\n", "").replace("\t", "").isprintable():
            return found if found in dtypes.NAMED else _string(found)
        return "None" if found is None else _ANYTHING

    def _operand(self, value: Value, place: Place | None) -> str:
        if place and value.const and (literal := _literal(value, place)):
            return literal
        if value in self._named:
            return self._named[value]
        if (node := self._source(value)) is None:
            return self._declare(value)
        text = self.call(node)
        index = node.outputs.index(value)
        if index or (node.op and node.op.multiple):
            text += f"[{index}]"
        if self._uses[value] == 1:
            return text
        name = self._named[value] = next(self._shared)
        return f"({name} := {text})"

    def _declare(self, value: Value) -> str:
        name = self._named[value] = next(self._weights if value.const else self._tensors)
        if not value.is_tensor or (value.dtype is None and value.shape is None):
            self.header.append(name)
            return name
        dtype = value.dtype if value.dtype in dtypes.NAMED else "tensor"
        for size in value.shape or ():
            if isinstance(size, Sym) and size not in self._named:
                self._named[size] = next(self._sizes)
        shape = "" if value.shape is None else self._argument(value.shape, None)
        self.header.append(f"{name}: {'const ' if value.const else ''}{dtype}{shape}")
        return name


def _literal(value: Value, place: Place) -> str | None:
    """A number where a scalar would do the same, else a list where the constant is one."""
    assert value.const is not None
    if value.const.size == 1 and place.number_in(value) is not None:
        return number_literal(value)
    return constant_literal(value) if value.rank == 1 and value.dtype in dtypes.INTEGERS else None


def _from_the_end(axes: Sequence[int], rank: int | None) -> tuple[int, ...]:
    """Axes that include the last are counted from the end, which holds at any rank."""
    if rank is None or rank - 1 not in axes or 0 in axes:
        return tuple(axes)
    return tuple(axis - rank for axis in axes)


def _string(text: str) -> str:
    escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"}
    return f'"{text.translate(str.maketrans(escapes))}"'
