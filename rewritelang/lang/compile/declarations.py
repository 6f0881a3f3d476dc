"""`operator` declarations: how a call is spelt, and the rule that says what it means."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from rewritelang.errors import Span, suggestion
from rewritelang.ir.ops import Kind
from rewritelang.lang.syntax import tree

_KINDS = {kind.value: kind for kind in Kind}
_OPERANDS = (Kind.TENSOR, Kind.TENSORS)


class NativeUse(NamedTuple):
    """A call of a native operator. A `declared` one has all its parameters among the keywords."""

    name: str
    arguments: tuple[tree.Expr, ...]
    keywords: tuple[tree.Keyword, ...]
    declared: Declared | None = None


@dataclass(eq=False)
class Declared:
    """Tensors in the header are operands, which go by position; the rest go by name."""

    definition: tree.OperatorDefinition

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return {each.name.id: _kind(each) for each in self.definition.header}

    @cached_property
    def parameters(self) -> dict[str, Kind]:
        return {name: kind for name, kind in self.kinds.items() if kind not in _OPERANDS}

    @cached_property
    def defaults(self) -> dict[str, tree.Expr]:
        return {each.name.id: each.value for each in self.definition.header if each.value}

    @property
    def results(self) -> tuple[tree.Expr, ...]:
        returns = (each for each in self.definition.clauses if isinstance(each, tree.Return))
        return self.definition.body or next((each.values for each in returns), ())

    def use(self, call: tree.Call, error: Callable[[Span, str], None]) -> NativeUse:
        name, wanted = self.definition.name.id, list(self.kinds)
        given = bound_arguments(call, name, wanted, self.defaults.keys(), error, ("outputs",))
        operands: list[tree.Expr] = []
        for operand in (each for each in wanted if each not in self.parameters):
            expr = given.get(operand, tree.Literal(call.span, None))
            is_list = self.kinds[operand] is Kind.TENSORS
            if is_list and isinstance(expr, tree.ListOf):
                operands += expr.items
            else:
                operands.append(tree.Starred(expr.span, expr) if is_list else expr)
        while operands and operands[-1] == tree.Literal(call.span, None):
            operands.pop()
        named = given if call.rest else self.defaults | given
        keywords = (
            tree.Keyword(call.span, key, named[key])
            for key in (*self.parameters, "outputs")
            if key in named
        )
        return NativeUse(name, tuple(operands), tuple(keywords), self)

    def as_rule(self, name: str) -> tree.RuleDefinition:
        """From a call with the header's variables to the results."""
        definition = self.definition
        span, header = definition.name.span, definition.header
        call = tree.Call(span, definition.name, tuple(each.name for each in header))
        results = self.results
        meaning = tree.ListOf(definition.span, results) if results[1:] else results[0]
        clauses = [each for each in definition.clauses if not isinstance(each, tree.Return)]
        clauses.append(tree.Rewrite(definition.span, (call,), (meaning,)))
        if not any(isinstance(each, tree.Assume) for each in clauses):
            clauses.append(tree.Assume(span, (tree.Name(span, "rounding"),)))
        return tree.RuleDefinition(definition.span, tree.Name(span, name), header, tuple(clauses))


def bound_arguments(
    call: tree.Call,
    name: str,
    wanted: list[str],
    optional: Collection[str],
    error: Callable[[Span, str], None],
    extra: tuple[str, ...] = (),
) -> dict[str, tree.Expr]:
    """The call's arguments by parameter. `extra` may be given by name too."""
    given: dict[str, tree.Expr] = dict(zip(wanted, call.arguments))
    signature = f"{name}({', '.join(wanted)})"
    if len(call.arguments) > len(wanted):
        error(call.arguments[len(wanted)].span, f"too many arguments for {signature}")
    for keyword in call.keywords:
        if keyword.name in given:
            error(keyword.span, f"'{keyword.name}' is given twice")
        elif keyword.name not in (*wanted, *extra):
            hint = suggestion(keyword.name.replace("dim", "axis"), wanted)
            error(keyword.span, f"{signature} has no '{keyword.name}'{hint}")
        given[keyword.name] = keyword.value
    missing = [each for each in wanted if each not in optional and each not in given]
    if missing and not call.rest and given.keys() <= {*wanted, *extra}:
        error(call.span, f"{signature} needs '{missing[0]}'")
    return given


def _kind(declaration: tree.Declaration) -> Kind:
    annotation = declaration.annotation
    name = annotation.name if isinstance(annotation, tree.Annotation) else None
    return _KINDS.get(name.id if name else "", Kind.TENSOR)
