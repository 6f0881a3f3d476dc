"""Makes the syntax tree during the parse: one method for each name in `grammar.lark`."""

from __future__ import annotations

from typing import Any, NamedTuple

from rewritelang.errors import Span
from rewritelang.lang.syntax import tree
from rewritelang.lang.syntax.precedence import Chain
from rewritelang.lang.syntax.tokens import Token, between, error_at, number_value, string_value

Parts = list[Any]

_CONSTANTS = {"True": True, "False": False, "None": None}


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


def _name(token: Token) -> tree.Name:
    return tuple.__new__(tree.Name, (token.span, token.text))  # twice as quick as Name()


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


class TreeBuilder:
    def optional(self, parts: Parts) -> OptionalMark:
        return OptionalMark(parts[0].span)

    def import_(self, parts: Parts) -> tree.Import:
        return tree.Import(_span(parts), string_value(parts[1]), parts[3].items)

    def pattern(self, parts: Parts) -> tree.PatternDefinition:
        return tree.PatternDefinition(_span(parts), _name(parts[1]), _items(parts), parts[-1])

    def rule(self, parts: Parts) -> tree.RuleDefinition:
        return tree.RuleDefinition(_span(parts), _name(parts[1]), _items(parts), ())

    def description(self, parts: Parts) -> tree.Description:
        return tree.Description(parts[0].span, string_value(parts[0]))

    def phase(self, parts: Parts) -> tree.Phase:
        return tree.Phase(_span(parts), _name(parts[1]))

    def priority(self, parts: Parts) -> tree.Priority:
        value = number_value(parts[-1])
        if not isinstance(value, int):
            raise error_at(parts[-1].span, "a priority is a whole number")
        return tree.Priority(_span(parts), -value if parts[1].text == "-" else value)

    def let(self, parts: Parts) -> tree.Let:
        return tree.Let(_span(parts), _name(parts[1]), parts[3])

    def rewrite(self, parts: Parts) -> tree.Rewrite:
        return tree.Rewrite(_span(parts), parts[0].items, parts[2].items)

    def where(self, parts: Parts) -> tree.Where:
        return tree.Where(_span(parts), parts[1])

    def assume(self, parts: Parts) -> tree.Assume:
        return tree.Assume(_span(parts), parts[1].items)

    def example(self, parts: Parts) -> tree.Example:
        return tree.Example(_span(parts), parts[0].text == "example", _items(parts))

    def search(self, parts: Parts) -> tuple[tuple[tree.Expr, ...], tree.Expr | None]:
        return parts[0].items, _after("where", parts)

    def names(self, parts: Parts) -> _Several:
        return _Several(_span(parts), tuple(map(_name, parts[::2])))

    def roots(self, parts: Parts) -> _Several:
        return _Several(_span(parts), _nodes(parts))

    declarations = shape = roots

    def declaration(self, parts: Parts) -> tree.Declaration:
        name = _name(parts[0])
        return tree.Declaration(_span(parts), name, _after(":", parts), _after("=", parts))

    def tensor_list(self, parts: Parts) -> tree.TensorList:
        return tree.TensorList(_span(parts), _nodes(parts))

    def listed_tensor(self, parts: Parts) -> tree.ListedTensor:
        return tree.ListedTensor(_span(parts), parts[0], _after("=", parts))

    def annotation(self, parts: Parts) -> tree.Annotation:
        const = parts[0].text == "const"
        rest = parts[1:] if const else parts
        name = _name(rest[0]) if rest else None
        return tree.Annotation(_span(parts), const, name, rest[1].items if rest[1:] else None)

    def dots(self, parts: Parts) -> tree.Dots:
        return tree.Dots(parts[0].span)

    def named(self, parts: Parts) -> tree.Named:
        return tree.Named(_span(parts), _name(parts[0]), parts[2])

    def starred(self, parts: Parts) -> tree.Starred:
        return tree.Starred(_span(parts), parts[1])

    def conditional(self, parts: Parts) -> tree.Conditional:
        return tree.Conditional(_span(parts), *parts[::2])

    def chain(self, parts: Parts) -> tree.Expr:
        return Chain(parts).group()

    def name(self, parts: Parts) -> tree.Name:
        return _name(parts[0])

    def number(self, parts: Parts) -> tree.Literal:
        return tree.Literal(parts[0].span, number_value(parts[0]))

    def string(self, parts: Parts) -> tree.Literal:
        return tree.Literal(parts[0].span, string_value(parts[0]))

    def constant(self, parts: Parts) -> tree.Literal:
        return tree.Literal(parts[0].span, _CONSTANTS[parts[0].text])

    def parenthesized(self, parts: Parts) -> tree.Expr:
        """A node's span includes the brackets around it, so that its parent's is balanced."""
        return parts[1]._replace(span=_span(parts))

    comprehension = parenthesized

    def list_of(self, parts: Parts) -> tree.ListOf:
        return tree.ListOf(_span(parts), _nodes(parts))

    def attribute(self, parts: Parts) -> tree.Attribute:
        return tree.Attribute(_span(parts), parts[0], parts[2].text)

    def subscript(self, parts: Parts) -> tree.Subscript:
        return tree.Subscript(_span(parts), parts[0], parts[2])

    def keyword(self, parts: Parts) -> tree.Keyword:
        return tree.Keyword(_span(parts), parts[0].text, parts[2])

    def rest(self, parts: Parts) -> _Rest:
        return _Rest(_span(parts), _name(parts[1]))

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
