"""Makes the syntax tree during the parse: one method for each name in `grammar.lark`."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

from rewritelang.errors import Span
from rewritelang.lang.syntax import tree
from rewritelang.lang.syntax.tokens import Token, between, error_at, number_value, string_value

Parts = list[Any]

_CONSTANTS = {"True": True, "False": False, "None": None}
_UNSIGNED_NUMBER = re.compile(r"~?\s*[\d.]")


class OptionalMark(NamedTuple):
    """The line `optional`."""

    span: Span


class _Several(NamedTuple):
    span: Span
    items: tuple[Any, ...]


class _Rest(NamedTuple):
    span: Span
    name: tree.Name


def _span(parts: Parts) -> Span:
    return between(parts[0].span, parts[-1].span) if len(parts) > 1 else parts[0].span


def _nodes(parts: Parts) -> tuple[Any, ...]:
    return tuple([part for part in parts if type(part) is not Token])


def _items(parts: Parts) -> tuple[Any, ...]:
    """The items of the comma-separated list among the parts, if there is one."""
    return next((part.items for part in parts if type(part) is _Several), ())


def _after(sign: str, parts: Parts) -> Any:
    for index, part in enumerate(parts):
        if type(part) is Token and part.text == sign:
            return parts[index + 1]
    return None


def _made_of_nodes(kind: Callable[..., Any]) -> staticmethod:
    """The method for a node whose fields are just its parts, without the keywords and signs."""
    return staticmethod(lambda parts: kind(_span(parts), *_nodes(parts)))


def _made_of_list(kind: Callable[..., Any]) -> staticmethod:
    """The same for a node that keeps them all in one field."""
    return staticmethod(lambda parts: kind(_span(parts), _nodes(parts)))


class TreeBuilder:
    optional = _made_of_nodes(OptionalMark)
    phase = _made_of_nodes(tree.Phase)
    target = _made_of_nodes(tree.TargetDefinition)
    let = _made_of_nodes(tree.Let)
    where = _made_of_nodes(tree.Where)
    dots = _made_of_nodes(tree.Dots)
    named = _made_of_nodes(tree.Named)
    each = _made_of_nodes(tree.Each)
    starred = _made_of_nodes(tree.Starred)
    conditional = _made_of_nodes(tree.Conditional)
    subscript = _made_of_nodes(tree.Subscript)
    listed_tensor = _made_of_nodes(tree.ListedTensor)
    rest = _made_of_nodes(_Rest)
    names = dotted_names = roots = declarations = shape = _made_of_list(_Several)
    assume = _made_of_list(tree.Assume)
    tensor_list = _made_of_list(tree.TensorList)
    list_of = _made_of_list(tree.ListOf)
    alternatives = _made_of_list(tree.Alternatives)

    def import_(self, parts: Parts) -> tree.Import:
        return tree.Import(_span(parts), string_value(parts[1]), parts[3].items)

    def pattern(self, parts: Parts) -> tree.PatternDefinition:
        return tree.PatternDefinition(_span(parts), parts[1], _items(parts), parts[-1])

    def rule(self, parts: Parts) -> tree.RuleDefinition:
        return tree.RuleDefinition(_span(parts), parts[1], _items(parts), ())

    def operator(self, parts: Parts) -> tree.OperatorDefinition:
        header, body = _after("(", parts), _after("=", parts)
        declarations = header.items if type(header) is _Several else ()
        results = body.items if body else ()
        return tree.OperatorDefinition(_span(parts), parts[1], declarations, results, ())

    def setting(self, parts: Parts) -> tree.Setting:
        return tree.Setting(_span(parts), parts[0], _nodes(parts[1:]))

    def dotted(self, parts: Parts) -> tree.Name:
        return tree.Name(_span(parts), "".join(part.text for part in parts))

    def return_(self, parts: Parts) -> tree.Return:
        return tree.Return(_span(parts), parts[1].items)

    def description(self, parts: Parts) -> tree.Description:
        return tree.Description(parts[0].span, string_value(parts[0]))

    def priority(self, parts: Parts) -> tree.Priority:
        value = number_value(parts[-1])
        if not isinstance(value, int):
            raise error_at(parts[-1].span, "a priority is a whole number")
        return tree.Priority(_span(parts), -value if parts[1].text == "-" else value)

    def rewrite(self, parts: Parts) -> tree.Rewrite:
        return tree.Rewrite(_span(parts), parts[0].items, parts[2].items)

    def allow(self, parts: Parts) -> tree.Allow:
        return tree.Allow(_span(parts), parts[1].items)

    def example(self, parts: Parts) -> tree.Example:
        return tree.Example(_span(parts), parts[0].text == "example", _items(parts))

    def search(self, parts: Parts) -> tuple[tuple[tree.Expr, ...], tree.Expr | None]:
        return parts[0].items, _after("where", parts)

    def declaration(self, parts: Parts) -> tree.Declaration:
        return tree.Declaration(_span(parts), parts[0], _after(":", parts), _after("=", parts))

    def annotation(self, parts: Parts) -> tree.Annotation:
        types = [part.type for part in parts if type(part) is Token]
        name = self.name(parts[len(types) - 1 :]) if types[-1] == "NAME" else None
        shape = None if type(parts[-1]) is Token else parts[-1].items
        return tree.Annotation(_span(parts), "CONST" in types, name, shape, "EACH" in types)

    def binary(self, parts: Parts) -> tree.Binary:
        return tree.Binary(_span(parts), parts[1].text, parts[0], parts[2])

    def unary(self, parts: Parts) -> tree.Unary | tree.Literal:
        """A minus directly before a number is part of it, but not in `-2 ** 2` or `-(2)`."""
        sign, operand = parts
        is_number = type(operand) is tree.Literal and _UNSIGNED_NUMBER.match(operand.span.text)
        if is_number and sign.text == "-":
            return operand._replace(span=_span(parts), value=-operand.value)
        return tree.Unary(_span(parts), sign.text, operand)

    def compare(self, parts: Parts) -> tree.Compare:
        signs = (run for kind, run in groupby(parts, type) if kind is Token)
        operators = tuple(" ".join(word.text for word in words) for words in signs)
        return tree.Compare(_span(parts), _nodes(parts), operators)

    def name(self, parts: Parts) -> tree.Name:
        return tuple.__new__(tree.Name, (parts[0].span, parts[0].text))  # twice as quick as Name()

    def number(self, parts: Parts) -> tree.Literal:
        *signs, digits = parts
        value = number_value(digits)
        return tree.Literal(_span(parts), -value if signs[1:] else value, bool(signs))

    def string(self, parts: Parts) -> tree.Literal:
        return tree.Literal(parts[0].span, string_value(parts[0]))

    def constant(self, parts: Parts) -> tree.Literal:
        return tree.Literal(parts[0].span, _CONSTANTS[parts[0].text])

    def parenthesized(self, parts: Parts) -> tree.Expr:
        """A node's span includes the brackets around it, so that its parent's is balanced."""
        return parts[1]._replace(span=_span(parts))

    comprehension = parenthesized

    def attribute(self, parts: Parts) -> tree.Attribute:
        return tree.Attribute(_span(parts), parts[0], parts[2].text)

    def keyword(self, parts: Parts) -> tree.Keyword:
        return tree.Keyword(_span(parts), parts[0].text, parts[2])

    def call(self, parts: Parts) -> tree.Call:
        arguments: list[tree.Expr] = []
        keywords: list[tree.Keyword] = []
        rest = None
        for part in parts[2:-1:2]:
            if rest:
                raise error_at(part.span, f"no argument can follow '**{rest.id}'")
            if type(part) is _Rest:
                rest = part.name
            elif type(part) is tree.Keyword:
                keywords.append(part)
            elif keywords:
                raise error_at(part.span, "an argument without a name can't follow a named one")
            else:
                arguments.append(part)
        return tree.Call(_span(parts), parts[0], tuple(arguments), tuple(keywords), rest)

    def generator(self, parts: Parts) -> tree.Comprehension:
        iterable, condition = _after("in", parts), _after("if", parts)
        return tree.Comprehension(_span(parts), parts[0], _items(parts), iterable, condition)

    def slice(self, parts: Parts) -> tree.Slice:
        bounds: list[tree.Expr | None] = [None, None, None]
        colons = 0
        for part in parts:
            if type(part) is Token:
                colons += 1
            else:
                bounds[colons] = part
        return tree.Slice(_span(parts), *bounds)
