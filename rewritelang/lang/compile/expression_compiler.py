"""Compiles guards, lets and replacements into closures. No text is ever evaluated by Python."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from rewritelang.errors import suggestion
from rewritelang.ir import Refused, Unknown, Value, dtypes
from rewritelang.ir.ops import OPS
from rewritelang.lang.compile import strings, values
from rewritelang.lang.compile.border import MARKERS
from rewritelang.lang.compile.builtins import ATTRIBUTES, CONSTANTS, FUNCTIONS, SETTINGS
from rewritelang.lang.compile.names import Argument, Context, Names, is_native, parameters_key
from rewritelang.lang.compile.scope import Code, Expression, Scope
from rewritelang.lang.syntax import tree

_MOST_OUTPUTS = 10_000
_PLAIN_POWER = re.compile(r"(2|10) *\*\* *(-?\d\d?)")
_PARAMETER_NAMES = {param.name for op in OPS.values() for param in op.params}


def _invalid(_: Scope) -> Any:
    raise AssertionError("a rule with errors is never run")


class ExpressionCompiler:
    def __init__(self, context: Context) -> None:
        self.context = context

    def expression(self, expr: tree.Expr, names: Names, whole: bool = False) -> Expression:
        """`whole` says that this alone is the replacement, so it may have several results."""
        return Expression(expr.span, self.compile(expr, names, whole))

    def constant(self, expr: tree.Expr) -> Any:
        """The value of an expression that needs no match; after an error, 0."""
        if isinstance(expr, tree.Literal) and not expr.approximate:
            return expr.value
        errors_before = len(self.context.diagnostics)
        expression = self.expression(expr, Names({}))
        if len(self.context.diagnostics) == errors_before:
            try:
                return expression.evaluate(Scope({}))
            except (Refused, Unknown) as reason:
                self.context.error(expr.span, str(reason))
        return 0

    def guards(self, expr: tree.Expr, names: Names) -> tuple[Expression, ...]:
        """The sides of an `and` are kept apart, so that `explain` can point at the false one."""
        if isinstance(expr, tree.Binary) and expr.operator == "and":
            return self.guards(expr.left, names) + self.guards(expr.right, names)
        code = self.compile(expr, names)
        return (Expression(expr.span, lambda scope: values.truth(code(scope))),)

    def compile(self, expr: tree.Expr, names: Names, whole: bool = False) -> Code:
        given = names.local.get(expr.id) if isinstance(expr, tree.Name) else None
        if isinstance(given, Argument):
            code = self.context.once(self.compile, given, whole)
            return code if whole else partial(_argument, id(given), code)
        with self.context:
            match expr:
                case tree.Literal(value=value, approximate=False):
                    self.context.literals.append(value)
                    return lambda _: value
                case tree.Name():
                    return self._name(expr, names)
                case tree.Attribute():
                    return self._attribute(expr, names)
                case tree.Call():
                    return self._call(expr, names, whole)
                case tree.Unary():
                    return self._unary(expr, names)
                case tree.Binary():
                    return self._binary(expr, names)
                case tree.Compare():
                    return self._compare(expr, names)
                case tree.Conditional():
                    then, test, otherwise = (self.compile(part, names) for part in expr[1:])
                    return lambda scope: (then if values.truth(test(scope)) else otherwise)(scope)
                case tree.ListOf():
                    return self._items(expr.items, names)
                case tree.Comprehension(element=tree.Starred(value=items)):
                    lists = self.compile(expr._replace(element=items), names)
                    return lambda scope: tuple(chain.from_iterable(lists(scope)))
                case tree.Comprehension():
                    questions = self._questions(expr, names)
                    return lambda scope: tuple(scope.counted(ask()) for ask in questions(scope))
                case tree.Subscript():
                    return self._subscript(expr, names)
                case tree.Slice():
                    parts = [part and self.compile(part, names) for part in expr[1:]]
                    return lambda scope: slice(*(part and part(scope) for part in parts))
            what = {
                tree.Literal: "'~'",
                tree.Alternatives: "'|'",
                tree.Named: "':='",
                tree.Each: "'each'",
                tree.Dots: "'...'",
            }.get(type(expr), "'*'")
            self.context.error(expr.span, f"{what} can't stand here; it belongs in a pattern")
            return _invalid

    def _name(self, name: tree.Name, names: Names) -> Code:
        if isinstance(key := names.local.get(name.id), str):
            self.context.reads.setdefault(key, name.span)
            return lambda scope: scope.lookup(key)
        if name.id in CONSTANTS:
            self.context.literals.append(CONSTANTS[name.id])
            return lambda _: CONSTANTS[name.id]
        if name.id in SETTINGS:
            return SETTINGS[name.id]
        self.context.undeclared(name, names)
        return _invalid

    def _attribute(self, expr: tree.Attribute, names: Names) -> Code:
        owner, name = self.compile(expr.value, names), expr.name
        if name not in ATTRIBUTES and name not in _PARAMETER_NAMES:
            hint = suggestion({"ndim": "rank", "numel": "size"}.get(name, name), ATTRIBUTES)
            if name in ("T", "mT"):
                hint = f"; write transpose({expr.value.span.text}, -2, -1)"
            elif name in FUNCTIONS or name in OPS:
                hint = f"; call '{name}' as a function"
            self.context.error(expr.span, f"there is no attribute '{name}'{hint}")

        def code(scope: Scope) -> Any:
            value = owner(scope)
            if isinstance(value, dict):
                return value[name]
            if isinstance(value, Value):
                return scope.counted(ATTRIBUTES[name](value))
            if isinstance(value, int | float):  # an operand's default stands for a scalar
                return {"shape": (), "rank": 0, "size": 1}[name]
            raise TypeError(f"{value!r} has no {name}")

        return code

    def _unary(self, expr: tree.Unary, names: Names) -> Code:
        operand = self.compile(expr.operand, names)
        if expr.operator == "not":
            return lambda scope: not values.truth(operand(scope))

        def code(scope: Scope) -> Any:
            value = operand(scope)
            return scope.builder.apply("neg", value) if isinstance(value, Value) else -value

        return code

    def _binary(self, expr: tree.Binary, names: Names) -> Code:
        if found := _PLAIN_POWER.fullmatch(expr.span.text):  # one number, to the fuzzer
            return self.compile(tree.Literal(expr.span, int(found[1]) ** int(found[2])), names)
        left, right = self.compile(expr.left, names), self.compile(expr.right, names)
        symbol = expr.operator
        if symbol in ("and", "or"):
            combine: Callable = values.every if symbol == "and" else values.some
            return lambda scope: combine((partial(left, scope), partial(right, scope)))
        return lambda scope: values.arithmetic(scope, symbol, left(scope), right(scope))

    def _compare(self, expr: tree.Compare, names: Names) -> Code:
        operands = [self.compile(operand, names) for operand in expr.operands]
        if expr.operators in (("==",), ("!=",)):
            strings.check_comparison(expr.operands[0], expr.operands[1], names, self.context)

        def link(index: int, scope: Scope) -> Any:
            a, b = operands[index](scope), operands[index + 1](scope)
            return values.compare(scope, expr.operators[index], a, b)

        if len(operands) == 2:
            return partial(link, 0)
        return lambda scope: values.every(partial(link, i, scope) for i in range(len(operands) - 1))

    def _items(self, items: Sequence[tree.Expr], names: Names) -> Code:
        parts = [
            (True, self.compile(item.value, names))
            if isinstance(item, tree.Starred)
            else (False, self.compile(item, names))
            for item in items
        ]

        def code(scope: Scope) -> tuple:
            result: list[Any] = []
            for starred, part in parts:
                (result.extend if starred else result.append)(scope.counted(part(scope)))
            return tuple(result)

        return code

    def _questions(
        self, expr: tree.Comprehension, names: Names
    ) -> Callable[[Scope], Iterator[Callable[[], Any]]]:
        """The elements, each to be computed before the next is asked for."""
        iterable = self.compile(expr.iterable, names)
        keys = {target.id: self.context.private(target.id) for target in expr.targets}
        inner = replace(names, local={**names.local, **keys})
        element = self.compile(expr.element, inner)
        condition = expr.condition and self.compile(expr.condition, inner)
        targets = [keys[target.id] for target in expr.targets]

        def questions(scope: Scope) -> Iterator[Callable[[], Any]]:
            for item in scope.counted(iterable(scope)):
                scope.bindings.update(zip(targets, item if targets[1:] else [item], strict=True))
                if condition is None or values.truth(condition(scope)):
                    yield partial(element, scope)

        return questions

    def _subscript(self, expr: tree.Subscript, names: Names) -> Code:
        inner, index = expr.value, getattr(expr.item, "value", None)
        if isinstance(inner, tree.Call) and is_native(inner) and isinstance(index, int):
            self.context.check_result(inner, expr.item.span, index, names)
            outputs = self._native(inner, names, lambda _: index + 1)
            return lambda scope: outputs(scope)[index]
        owner, item = self.compile(inner, names), self.compile(expr.item, names)
        return lambda scope: values.subscript(scope, owner(scope), item(scope))

    def _keywords(
        self, call: tree.Call, names: Names, keywords: Sequence[tree.Keyword] | None = None
    ) -> Code:
        rest = call.rest and self.compile(call.rest, names)
        keywords = call.keywords if keywords is None else keywords
        given = {keyword.name: self.compile(keyword.value, names) for keyword in keywords}
        if not rest and not given:
            return lambda _: {}
        return lambda scope: {
            **(rest(scope) if rest else {}),
            **{name: code(scope) for name, code in given.items()},
        }

    def _native(self, call: tree.Call, names: Names, count: Callable[[Scope], int]) -> Code:
        if (use := self.context.native_use(call, names)) is None:
            return _invalid
        name, declared = use.name, use.declared
        args, keywords = (
            self._items(use.arguments, names),
            self._keywords(call, names, use.keywords),
        )
        self.context.emits.setdefault(name, call.span)

        def code(scope: Scope) -> tuple:
            named = keywords(scope)
            wanted = named.pop("outputs", len(declared.results) if declared else count(scope))
            if declared:
                named = values.as_parameters(name, declared.parameters, named)
            if wanted > _MOST_OUTPUTS:
                raise ValueError(f"a call may have at most {_MOST_OUTPUTS:,} outputs")
            builder = scope.builder
            return tuple(builder.backend.emit_native(builder, name, args(scope), named, wanted))

        return code

    def _call(self, call: tree.Call, names: Names, whole: bool) -> Code:
        if is_native(call):
            outputs = self._native(call, names, lambda scope: scope.outputs if whole else 1)
            return lambda scope: found[0] if len(found := outputs(scope)) == 1 else found
        assert isinstance(call.function, tree.Name)
        name = call.function.id
        if variable := self.context.operator_variable(call, names):
            return self._operator_variable(variable, call, names)
        if name in names.macros:
            return self._named_pattern(call, names, whole)
        if name in ("fold", "scan"):
            return self._fold(name, call, names)
        if name in FUNCTIONS:
            return self._function(name, call, names)
        args, keywords = self._items(call.arguments, names), self._keywords(call, names)
        if name not in OPS:
            self.context.unknown_function(call.function, names)
            return _invalid
        if not any(isinstance(argument, tree.Starred) for argument in call.arguments):
            self.context.arguments(OPS[name], call)
        self.context.emits.setdefault(name, call.span)
        return lambda scope: values.call_operator(scope, name, args(scope), keywords(scope))

    def _operator_variable(self, variable: str, call: tree.Call, names: Names) -> Code:
        self.context.operator_choices(variable, call)
        self.context.reads.setdefault(variable, call.span)
        args, keywords = self._items(call.arguments, names), self._keywords(call, names)
        key = parameters_key(variable)

        def code(scope: Scope) -> Any:
            name, given = scope.lookup(variable), args(scope)
            free = {param.name for param in OPS[name].params[len(given) :]}
            kept = {k: value for k, value in scope.lookup(key).items() if k in free}
            return values.call_operator(scope, name, given, kept | keywords(scope))

        return code

    def _named_pattern(self, call: tree.Call, names: Names, whole: bool) -> Code:
        if (expansion := self.context.expand(call, names)) is None:
            return _invalid
        body, inner = expansion
        compiled = self.compile(body, inner, whole)
        keys = [id(given) for given in inner.local.values() if isinstance(given, Argument)]

        def code(scope: Scope) -> Any:
            for key in keys:  # in a comprehension, the arguments differ from call to call
                scope.arguments.pop(key, None)
            return compiled(scope)

        return code

    def _fold(self, name: str, call: tree.Call, names: Names) -> Code:
        """The keywords name the state and give its start; each element is the next state."""
        steps = call.arguments[0] if len(call.arguments) == 1 else None
        if not isinstance(steps, tree.Comprehension) or not call.keywords or call.rest:
            example = f"{name}(total + x for x in xs, total=0)"
            self.context.error(call.span, f"{name} takes a step and a start, as in {example}")
            return _invalid
        keys = {keyword.name: self.context.private(keyword.name) for keyword in call.keywords}
        start = self._items([keyword.value for keyword in call.keywords], names)
        questions = self._questions(steps, replace(names, local={**names.local, **keys}))
        is_single = len(call.keywords) == 1

        def code(scope: Scope) -> Any:
            states = [start(scope)[0] if is_single else start(scope)]
            pending = questions(scope)
            while True:
                parts = states[-1:] if is_single else states[-1]
                scope.bindings.update(zip(keys.values(), parts, strict=True))
                if (ask := next(pending, None)) is None:
                    return FUNCTIONS[name](scope, tuple(states))
                states.append(scope.counted(ask()))

        return code

    def _function(self, name: str, call: tree.Call, names: Names) -> Code:
        function, given = FUNCTIONS[name], call.arguments
        code = function.__code__
        variadic = code.co_flags & inspect.CO_VARARGS or tree.Starred in map(type, given)
        if call.keywords or call.rest or not (variadic or len(given) == code.co_argcount - 1):
            wanted = ", ".join(code.co_varnames[1 : code.co_argcount]) or "values"
            self.context.error(call.span, f"{name} takes ({wanted}), by position")
            return _invalid
        if not given or given[0].span.text.rpartition(".")[2] not in ("dtype", *dtypes.COMPUTABLE):
            self.context.functions.setdefault(name, call.span)
        if name in ("all", "any") and isinstance(given[0], tree.Comprehension):
            questions = self._questions(given[0], names)
            combine: Callable = values.every if name == "all" else values.some
            return lambda scope: combine(questions(scope))
        if name in MARKERS:
            self.context.makes_port = call.span
        if not variadic:
            strings.check_arguments(name, given, names, self.context)
        args = self._items(given, names)
        if name == "known":
            return partial(_provably, args)
        return lambda scope: scope.counted(function(scope, *args(scope)))


def _argument(key: int, code: Code, scope: Scope) -> Any:
    """Computed once in a call of a named pattern, however often its body reads it."""
    if key not in scope.arguments:
        scope.arguments[key] = code(scope)
    return scope.arguments[key]


def _provably(args: Code, scope: Scope) -> bool:
    try:
        return values.truth(*args(scope))
    except Unknown:
        return False
