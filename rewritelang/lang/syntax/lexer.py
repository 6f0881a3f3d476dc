"""Splits a source into tokens, and the tokens into logical lines. Nothing here fails."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple

from rewritelang.errors import Source, Span
from rewritelang.lang.syntax.grammar import TERMINALS
from rewritelang.lang.syntax.tokens import Token

BRACKETS = {"(": ")", "[": "]"}
ITEM_KEYWORDS = ("rule", "pattern", "operator", "target", "from", "phase", "optional")
CLAUSE_KEYWORDS = (
    "let",
    "where",
    "assume",
    "allow",
    "example",
    "reject",
    "phase",
    "priority",
    "return",
)
# These are names wherever the grammar has no use for them as keywords.
SOFT_KEYWORDS = frozenset({*ITEM_KEYWORDS, *CLAUSE_KEYWORDS, "const", "each", "import"})

_TOKEN = re.compile(
    r"""\s*(?:
      (?P<NAME>[^\W\d]\w*)
    | (?P<NUMBER>(?:\d[\d_]*\.?|\.\d)(?:[eE][-+]\d|\w)*)
    | (?P<STRING>"(?!"")(?:[^"\\\n]|\\.)*"|'(?!'')(?:[^'\\\n]|\\.)*')
    | (?P<COMMENT>\#.*)
    | (?P<INVALID>->|=>|:=|[=!<>]=|\*\*|//|\.\.\.|&&|\|\||["'].*|\S)
    )""",
    re.VERBOSE,
)
_TYPES = {**TERMINALS, "→": TERMINALS["->"]}
_BRACKET_STEP = {"(": 1, "[": 1, ")": -1, "]": -1}
_TEXT = attrgetter("text")
_ITEM_START = re.compile(r"""(?:rule|pattern|operator)[ \t]+[\w.]+[ \t]*\(|from[ \t]*["']""")


class Line(NamedTuple):
    """An item or a clause, with all its continuation lines and without comments."""

    indent: int
    tokens: list[Token]

    @property
    def opens_rule(self) -> bool:
        """Whether clauses follow. The colon is enough, so that a misspelt `rule` is one error."""
        is_named = self.tokens[0].text in ("rule", "target")
        return self.indent == 0 and (is_named or self.tokens[-1].text == ":")


def physical_lines(source: Source) -> Iterator[Line]:
    """Each line of the text that isn't blank, its comment included."""
    # The constructors of named tuples would be a tenth of the time that a parse takes.
    new = tuple.__new__
    offset = 0
    for text in source.text.split("\n"):
        tokens = []
        for match in _TOKEN.finditer(source.text, offset, offset + len(text.rstrip())):
            kind = match.lastgroup or ""
            word = match[kind]
            end = match.end()
            span = new(Span, (source, end - len(word), end))
            tokens.append(new(Token, (span, _TYPES.get(word, kind), word)))
        if tokens:
            yield Line(len(text[: tokens[0].span.start - offset].expandtabs(4)), tokens)
        offset += len(text) + 1


def logical_lines(source: Source) -> list[Line]:
    """Joins to each line those that continue it: inside brackets, or indented deeper."""
    lines: list[Line] = []
    depth = 0
    for line in physical_lines(source):
        if line.tokens[-1].type == "COMMENT":
            line.tokens.pop()
        if not line.tokens:
            continue
        if lines and _continues(lines[-1], line, depth):
            lines[-1].tokens.extend(line.tokens)
        else:
            lines.append(line)
            depth = 0
        depth += sum(map(_BRACKET_STEP.get, map(_TEXT, line.tokens), repeat(0)))
    return lines


def has_arrow(tokens: list[Token]) -> bool:
    """Whether there is an arrow outside all brackets."""
    depth = 0
    for token in tokens:
        depth += _BRACKET_STEP.get(token.text, 0)
        if depth == 0 and token.text in ("->", "→"):
            return True
    return False


def _continues(previous: Line, line: Line, depth: int) -> bool:
    if depth > 0:
        # A bracket that was left open must not swallow the rest of the file.
        first = line.tokens[0].span
        return line.indent > 0 or not _ITEM_START.match(first.source.text, first.start)
    return line.indent > previous.indent and not previous.opens_rule
