"""From the text of a rule file to its syntax tree, with every syntax error at once."""

import re
from collections.abc import Container, Iterator
from typing import Any

from lark import UnexpectedToken

from rewritelang.errors import Diagnostic, RuleError, Source, Span
from rewritelang.lang.syntax import tree
from rewritelang.lang.syntax.builder import OptionalMark
from rewritelang.lang.syntax.grammar import END, PARSER
from rewritelang.lang.syntax.lexer import (
    SOFT_KEYWORDS,
    Line,
    has_arrow,
    logical_lines,
)
from rewritelang.lang.syntax.limits import (
    MAX_CHARACTERS,
    MAX_DEPTH,
    MAX_ERRORS,
    MAX_LINE_TOKENS,
    TOO_DEEP,
)
from rewritelang.lang.syntax.messages import explain
from rewritelang.lang.syntax.tokens import Token, between, error_at

_INFIX_WORDS = frozenset({"and", "or", "not", "in", "is", "if", "else", "for"})
_RESERVED = _INFIX_WORDS | {"True", "False", "None"}
_OPERAND = re.compile(r"""[\w"'~]|\.\d""")
_KEYWORDS = _RESERVED | SOFT_KEYWORDS


def parse_file(source: Source) -> tuple[tree.File, list[Diagnostic]]:
    """The items that have no syntax error, and the errors of all the others."""
    try:
        lines = _lines(source)
    except RuleError as error:
        return tree.File(source, False, ()), error.diagnostics
    optional = False
    items: list[tree.Item] = []
    diagnostics: list[Diagnostic] = []
    for head, body in _blocks(lines):
        item = _parse_block(head, body, diagnostics)
        if isinstance(item, OptionalMark):
            if head is lines[0]:
                optional = True
            else:
                diagnostics.append(Diagnostic(item.span, "'optional' must come first in its file"))
        elif item:
            items.append(item)
        if len(diagnostics) > MAX_ERRORS:
            message = f"more than {MAX_ERRORS} syntax errors; the rest of the file was not read"
            diagnostics[MAX_ERRORS:] = [Diagnostic(diagnostics[MAX_ERRORS].span, message)]
            break
    return tree.File(source, optional, tuple(items)), diagnostics


def parse_pattern(source: Source) -> tuple[tuple[tree.Expr, ...], tree.Expr | None]:
    """The roots and the guard of a bare `root, root where condition`."""
    tokens = [token for line in _lines(source) for token in line.tokens]
    if not tokens:
        raise error_at(Span(source, 0, 0), "the pattern is empty")
    return _parse_line(tokens, "search")


def _lines(source: Source) -> list[Line]:
    if len(source.text) > MAX_CHARACTERS:
        message = f"a rule file may have at most {MAX_CHARACTERS:,} characters"
        raise error_at(Span(source, 0, 0), message)
    lines = logical_lines(source)
    if "each" in source.text:
        _settle_each(lines)
    return lines


def _settle_each(lines: list[Line]) -> None:
    """`each` is a keyword in a type and before a pattern, and else a name.

    `each(x)`, `each[0]` and `each -x` may be either: the name, if the file has one of its own.
    """
    names, unclear = [], []
    for _, tokens in lines:
        texts = ["", *(token.text for token in tokens), ""]
        for index in (index for index, token in enumerate(tokens) if token.text == "each"):
            before, after = texts[index], texts[index + 2]
            if before == ":" and tokens[0].text in ("rule", "operator"):
                continue
            if before != "pattern" and after in ("(", "[", "-"):
                unclear.append((tokens, index))
            elif before == "pattern" or after in _INFIX_WORDS or not _OPERAND.match(after):
                names.append((tokens, index))
    for tokens, index in names and names + unclear:
        tokens[index] = tokens[index]._replace(type="NAME")


def _blocks(lines: list[Line]) -> Iterator[tuple[Line, list[Line]]]:
    """Each item's line, with the indented lines that follow it."""
    starts = [index for index, line in enumerate(lines) if index == 0 or line.indent == 0]
    for start, end in zip(starts, [*starts[1:], len(lines)]):
        yield lines[start], lines[start + 1 : end]


def _parse_block(
    head: Line, body: list[Line], diagnostics: list[Diagnostic]
) -> tree.Item | OptionalMark | None:
    if head.indent:
        message = "the first item of a file must start at the left margin"
        diagnostics.append(Diagnostic(head.tokens[0].span, message))
        return None
    nodes, inner = [], "setting" if head.tokens[0].text == "target" else "clause"
    for line in [head, *body]:
        try:
            if line is not head and line.indent < body[0].indent:
                message = "this line is indented less than the rule's first clause"
                raise error_at(line.tokens[0].span, message)
            nodes.append(_parse_line(line.tokens, "item" if line is head else inner))
        except RuleError as error:
            diagnostics += error.diagnostics
            if len(diagnostics) > MAX_ERRORS:
                break
    if len(nodes) <= len(body):
        return None
    item, *clauses = nodes
    if not clauses:
        return item
    return item._replace(span=between(item.span, clauses[-1].span), clauses=tuple(clauses))


def _parse_line(tokens: list[Token], start: str) -> Any:
    if len(tokens) > MAX_LINE_TOKENS:
        message = f"a clause may have at most {MAX_LINE_TOKENS:,} names, numbers and signs"
        raise error_at(tokens[0].span, message)
    last = tokens[-1].span
    tokens = [*tokens, Token(Span(last.source, last.end, last.end), END, "")]
    # Any, since Lark takes our tokens too: it only reads their `type`.
    parser: Any = PARSER.parse_interactive("", start)
    for index, token in enumerate(tokens):
        if token.text in _KEYWORDS and _is_name(tokens, index, parser.choices()):
            token = tokens[index] = token._replace(type="NAME")
        try:
            node = parser.feed_token(token)
        except UnexpectedToken:
            raise RuleError([explain(tokens, index, parser.accepts(), start)]) from None
    if len(tokens) > MAX_DEPTH:
        _check_depth(node)
    return node


def _is_name(tokens: list[Token], index: int, possible: Container[str]) -> bool:
    """Whether a word of the grammar is a name here, where the parser can take `possible`."""
    word, after = tokens[index], tokens[index + 1]
    before = tokens[index - 1].text if index else ""
    if word.text in _RESERVED:
        return before == "." or (before in ("(", ",") and after.text == "=")
    if word.text == "each":
        return word.type not in possible
    if index == 0 and after.type not in ("NAME", "NUMBER", "STRING") and has_arrow(tokens):
        # `where(c, a, b) -> ...` is a rewrite, and `where (a or b) and c` a guard.
        return "NAME" in possible
    return (before == "," and after.type != "NAME") or word.type not in possible


def _check_depth(root: Any) -> None:
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        if type(node) is tuple:
            pending += [(child, depth) for child in node]
        elif isinstance(node, tuple):
            span, *children = node
            if depth > MAX_DEPTH:
                raise error_at(span, TOO_DEEP)
            pending += [(child, depth + 1) for child in children]
