"""Compiles the left side of a rule, and the shapes in its header."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from rewritelang.errors import Span
from rewritelang.ir.ops import OPS, Kind
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.border import MARKERS
from rewritelang.lang.compile.builtins import CONSTANTS, FUNCTIONS
from rewritelang.lang.compile.declarations import Declared
from rewritelang.lang.compile.expression_compiler import ExpressionCompiler
from rewritelang.lang.compile.names import Argument, Context, Names, is_native, parameters_key
from rewritelang.lang.compile.rule import Variable
from rewritelang.lang.compile.strings import is_string
from rewritelang.lang.compile.values import ARITHMETIC, COMPARISONS, ITEM_KINDS
from rewritelang.lang.syntax import tree

LOOSEST_TOLERANCE = 1e-3
# ONNX has no such operator, so it is read and written as two.
TWO_STEP_SPELLINGS = {"rsqrt": ("reciprocal", "sqrt"), "ne": ("logical_not", "eq")}
_INTEGER_LISTS = {Kind.INTS, Kind.AXES, Kind.SIZES}
_INTEGERS = {Kind.INTEGER, Kind.AXIS, Kind.SIZE}
# The variables that may stand in each kind of place, beside those of that very kind.
_ALSO_FITS = {
    Kind.TENSOR: {Kind.NUMBER, Kind.INTEGER, Kind.INTS},
    Kind.NUMBER: {Kind.INTEGER},
    **dict.fromkeys(_INTEGER_LISTS, _INTEGER_LISTS),
    **dict.fromkeys(_INTEGERS, _INTEGERS | {Kind.NUMBER}),
}


class PatternCompiler:
    """`place` is the kind of parameter that a pattern stands in; None for a native operator's."""

    def __init__(self, context: Context, variables: dict[str, Variable]) -> None:
        self.context = context
        self.variables = variables
        self.expressions = ExpressionCompiler(context)

    def compile(self, expr: tree.Expr, names: Names, place: Kind | None) -> p.Pattern:
        given = names.local.get(expr.id) if isinstance(expr, tree.Name) else None
        if isinstance(given, Argument):
            inner = self.context.once(self.compile, given, place)
            is_one_value = isinstance(inner, p.Capture | p.Exact | p.Computed)
            return (
                p.Named(inner.span, given.key, inner) if given.key and not is_one_value else inner
            )
        with self.context:
            match expr:
                case tree.Name(id="_"):
                    return p.Wildcard(expr.span)
                case tree.Name() if place is Kind.TENSOR and self._is_named_size(expr, names):
                    return p.Computed(expr.span, self.expressions.expression(expr, names))
                case tree.Name() if isinstance(key := names.local.get(expr.id), str):
                    self._check_place(expr, key, place)
                    return p.Capture(expr.span, key)
                case tree.Name() if expr.id in CONSTANTS:
                    return p.Exact(expr.span, CONSTANTS[expr.id])
                case tree.Unary(operator="-", operand=tree.Name(id="inf")):
                    return p.Exact(expr.span, -math.inf)
                case tree.Literal():
                    self.context.literals.append(expr.value)
                    return p.Exact(expr.span, expr.value, _tolerance(expr))
                case tree.Named():
                    name, owner = names.resolve(expr.name)
                    key = owner.local.get(name.id) if isinstance(name, tree.Name) else None
                    inner = self.compile(expr.value, names, place)
                    if isinstance(key, str):
                        return p.Named(expr.span, key, inner)
                    if name.span.text != "_":
                        self.context.error(name.span, "only a declared variable can be named here")
                    return inner
                case tree.Each():
                    hint = "or an item of a list: [each ...]"
                    self.context.error(expr.span, f"`each` starts a rule's only root, {hint}")
                    return p.Wildcard(expr.span)
                case tree.Alternatives():
                    options = tuple(self.compile(each, names, place) for each in expr.options)
                    return p.Either(expr.span, options)
                case tree.ListOf():
                    return self.listing(expr.span, expr.items, names, place)
            if place is Kind.TENSOR and (call := self._extreme_of_tensor(expr, names)):
                word = call.function.span.text
                hint = f"for tensors write {word}imum(a, b), a{word}(x, axes) or aten.{word}"
                self.context.error(expr.span, f"{word} takes declared numbers or sizes; {hint}")
                arguments = self.listing(call.span, call.arguments, names, None).items
                return p.Native(expr.span, word, arguments, {})
            if place in (Kind.TENSOR, Kind.TENSORS, None) and not _is_computed(expr, names):
                return self._operator(expr, names, place)
            if isinstance(expr, tree.Call) and getattr(expr.function, "id", "") in names.macros:
                return self._call(expr, names, place)
            return p.Computed(expr.span, self.expressions.expression(expr, names))

    def root(self, expr: tree.Expr, names: Names) -> p.Pattern:
        if isinstance(expr, tree.Each):
            return self._each(expr, names, Kind.TENSOR)
        return self.compile(expr, names, Kind.TENSOR)

    def _each(self, expr: tree.Each, names: Names, place: Kind | None) -> p.Each:
        inner = self.compile(expr.value, names, place)
        conditions = self.expressions.guards(expr.condition, names) if expr.condition else ()
        return p.Each(expr.span, inner, conditions)

    def listing(
        self, span: Span, items: Sequence[tree.Expr], names: Names, place: Kind | None
    ) -> p.Listing:
        place = Kind.INTS if place is Kind.TENSOR else place
        if place is not None and place not in ITEM_KINDS:
            self.context.error(span, f"a list can't stand here; expected {place.value}")
        parts: list[p.Pattern] = []
        for item in items:
            if isinstance(item, tree.Dots):
                parts.append(p.Star(item.span, p.Wildcard(item.span)))
            elif isinstance(item, tree.Each):
                each = self._each(item, names, place and ITEM_KINDS.get(place))
                parts.append(p.Star(item.span, each))
            elif isinstance(item, tree.Starred):
                parts.append(p.Star(item.span, self.compile(item.value, names, place)))
            else:
                parts.append(self.compile(item, names, place and ITEM_KINDS.get(place)))
        stars = [part for part in parts if isinstance(part, p.Star)]
        if stars[1:] and any(isinstance(star.inner, p.Each) for star in stars):
            hint = "to pass other items, write `each pattern | _`"
            self.context.error(span, f"a list with `each` has no second stretch; {hint}")
        return p.Listing(span, tuple(parts))

    def _is_named_size(self, name: tree.Name, names: Names) -> bool:
        return name.id in names.sizes and name.id not in self.variables

    def _extreme_of_tensor(self, expr: tree.Expr, names: Names) -> tree.Call | None:
        """`max(x, 0)` would be computed from the bindings, and so never match."""
        call = expr.value if isinstance(expr, tree.Subscript) else expr
        if not isinstance(call, tree.Call) or call.function.span.text not in ("min", "max"):
            return None
        for argument, owner in map(names.resolve, call.arguments):
            key = owner.local.get(argument.id) if isinstance(argument, tree.Name) else None
            variable = self.variables.get(key) if isinstance(key, str) else None
            if variable and variable.kind in (None, Kind.TENSOR):
                return call
        return None

    def _check_place(self, name: tree.Name, key: str, place: Kind | None) -> None:
        kind = self.variables[key].kind if key in self.variables else None
        if kind and place and kind is not place and kind not in _ALSO_FITS.get(place, ()):
            declared = "a tensor" if kind is Kind.TENSOR else f"'{kind.value}'"
            message = f"'{name.id}' is declared as {declared}, but this place needs '{place.value}'"
            self.context.error(name.span, message)

    def _operator(self, expr: tree.Expr, names: Names, place: Kind | None) -> p.Pattern:
        match expr:
            case tree.Call():
                return self._call(expr, names, place)
            case tree.Unary(operator="-"):
                return self._neutral(expr.span, "neg", [expr.operand], names)
            case tree.Binary() if expr.operator in ARITHMETIC:
                name = ARITHMETIC[expr.operator][0]
                return self._neutral(expr.span, name, [expr.left, expr.right], names)
            case tree.Compare(operators=(symbol,)) if symbol in COMPARISONS:
                return self._neutral(expr.span, COMPARISONS[symbol], expr.operands, names)
            case tree.Subscript(item=tree.Literal(value=int(index))) if index >= 0:
                call = self.compile(expr.value, names, Kind.TENSORS)
                if isinstance(call, p.Native) or (isinstance(call, p.Call) and call.op.multiple):
                    return replace(call, span=expr.span, output=index)
                hint = "only picks one result of an operator that has several; see take and slice"
                self.context.error(expr.span, f"in a pattern, [{index}] {hint}")
            case tree.Subscript(item=tree.Name() as which):
                return self._any_result(expr, which, names)
            case _:
                self.context.error(expr.span, "this can't be matched against a graph")
        return p.Wildcard(expr.span)

    def _any_result(self, expr: tree.Subscript, which: tree.Name, names: Names) -> p.Pattern:
        call = self.compile(expr.value, names, Kind.TENSORS)
        index = self.compile(which, names, Kind.INTEGER)
        if isinstance(call, p.Call) and call.op.multiple:
            name = index.name if isinstance(index, p.Capture) else self.context.private("_")
            if isinstance(index, p.Capture | p.Wildcard):
                return replace(call, span=expr.span, index=name)
        hint = "picks any result of a neutral operator that has several, by a variable or `_`"
        self.context.error(expr.span, f"in a pattern, [{which.id}] {hint}")
        return p.Wildcard(expr.span)

    def _call(self, call: tree.Call, names: Names, place: Kind | None) -> p.Pattern:
        rest = call.rest and names.local.get(call.rest.id)
        rest = rest if isinstance(rest, str) else None
        if is_native(call):
            if use := self.context.native_use(call, names):
                args = self.listing(call.span, use.arguments, names, None).items
                keywords = {k.name: self.compile(k.value, names, None) for k in use.keywords}
                declared = self._declared_parameters(use.declared) if use.declared else None
                return p.Native(call.span, use.name, args, keywords, rest, None, declared)
            return p.Wildcard(call.span)
        assert isinstance(call.function, tree.Name)
        name = call.function.id
        if variable := self.context.operator_variable(call, names):
            return self._any_operator(variable, call, names)
        if name in names.macros:
            body = self.context.expand(call, names)
            return self.compile(*body, place) if body else p.Wildcard(call.span)
        if name == "transpose":
            return self._transpose(call, names)
        if name in MARKERS:
            return self._marker(name, call, names)
        if name in OPS:
            given = self.context.arguments(OPS[name], call)
            return self._neutral(call.span, name, given, names, rest)
        self.context.unknown_function(call.function, names)
        return p.Listing(call.span, tuple(self.compile(a, names, None) for a in call.arguments))

    def _declared_parameters(self, declared: Declared) -> dict[str, Any]:
        defaults, constant = declared.defaults, self.expressions.constant
        return {n: constant(defaults[n]) if n in defaults else None for n in declared.parameters}

    def _any_operator(self, variable: str, call: tree.Call, names: Names) -> p.Pattern:
        ops, arguments = self.context.operator_choices(variable, call)
        given = zip(arguments, ops[0].params)
        args = tuple(expr and self.compile(expr, names, param.kind) for expr, param in given)
        rest = parameters_key(variable)
        options = (
            p.Call(
                call.span, op, (*args, *[None] * (len(op.params) - len(args))), rest, None, variable
            )
            for op in ops
        )
        return p.Either(call.span, tuple(options))

    def _marker(self, name: str, call: tree.Call, names: Names) -> p.Pattern:
        if len(call.arguments) != 2 or call.keywords or call.rest:
            self.context.error(call.span, f'in a pattern, {name} takes ("name", x), by position')
            return p.Wildcard(call.span)
        label_is_string, x_is_string = (is_string(a, names, self.context) for a in call.arguments)
        if label_is_string is False or x_is_string:
            self.context.error(call.span, f'the name comes first, in quotes: {name}("name", x)')
        label = self.compile(call.arguments[0], names, Kind.STRING)
        x = self.compile(call.arguments[1], names, Kind.TENSOR)
        if name == "input" and p.depth(x):
            self.context.error(x.span, "an input isn't computed; write a variable here")
        return p.Call(call.span, MARKERS[name], (x, label))

    def _transpose(self, call: tree.Call, names: Names) -> p.Pattern:
        if len(call.arguments) != 3 or call.keywords or call.rest:
            self.context.error(call.span, "transpose takes (x, a, b); for an order, use permute")
            return p.Wildcard(call.span)
        x = self.compile(call.arguments[0], names, Kind.TENSOR)
        a, b = (self.compile(axis, names, Kind.AXIS) for axis in call.arguments[1:])
        return p.Call(call.span, OPS["permute"], (x, p.Swap(call.span, a, b)))

    def _neutral(
        self,
        span: Span,
        name: str,
        given: Sequence[tree.Expr | None],
        names: Names,
        rest: str | None = None,
    ) -> p.Pattern:
        op = OPS[name]
        args = tuple(e and self.compile(e, names, param.kind) for e, param in zip(given, op.params))
        call = p.Call(span, op, args, rest)
        if name not in TWO_STEP_SPELLINGS:
            return call
        outer, inner = (OPS[step] for step in TWO_STEP_SPELLINGS[name])
        return p.Either(span, (call, p.Call(span, outer, (p.Call(span, inner, args, rest),))))


def _is_computed(expr: tree.Expr, names: Names) -> bool:
    """Whether this is arithmetic on what is known when matching, such as `sqrt(2)` or `x.rank`."""
    expr, names = names.resolve(expr)
    match expr:
        case tree.Literal():
            return not expr.approximate
        case tree.Attribute() | tree.Comprehension() | tree.Conditional():
            return True
        case tree.Name():
            return expr.id != "_" and (expr.id not in names.local or expr.id in names.sizes)
        case tree.Unary():
            return _is_computed(expr.operand, names)
        case tree.Subscript():
            return _is_computed(expr.value, names)
        case tree.Binary():
            return _is_computed(expr.left, names) and _is_computed(expr.right, names)
        case tree.Call(function=tree.Name(id=name)) if name in OPS and OPS[name].elementwise:
            return bool(expr.arguments) and all(_is_computed(a, names) for a in expr.arguments)
        case tree.Call(function=tree.Name(id=name)):
            return name in FUNCTIONS and name not in ("transpose", *MARKERS)
    return False


def _tolerance(literal: tree.Literal) -> float:
    """One unit of the last digit written."""
    value = literal.value
    if not literal.approximate or not isinstance(value, int | float) or not math.isfinite(value):
        return 0
    last_digit = Decimal(repr(value)).as_tuple().exponent
    return min(10.0 ** int(last_digit), abs(value) * LOOSEST_TOLERANCE)
