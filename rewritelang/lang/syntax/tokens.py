"""Tokens, and the values that number and string tokens stand for."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from rewritelang.errors import Diagnostic, RuleError, Span
from rewritelang.lang.syntax.limits import MAX_DIGITS

_ESCAPES = {"\\": "\\", '"': '"', "'": "'", "n": "\n", "t": "\t"}


class Token(NamedTuple):
    """`type` is the grammar's name for the token, or `INVALID` if it has none."""

    span: Span
    type: str
    text: str


def error_at(span: Span, message: str) -> RuleError:
    return RuleError([Diagnostic(span, message)])


def between(first: Span, last: Span) -> Span:
    return tuple.__new__(Span, (first.source, first.start, last.end))  # twice as quick as Span()


def number_value(token: Token) -> int | float:
    text = token.text
    if len(text) > MAX_DIGITS:
        raise error_at(token.span, f"a number may have at most {MAX_DIGITS} digits")
    is_whole = text.replace("_", "").isdigit() or text[:2].lower() in ("0x", "0o", "0b")
    try:
        value = int(text, 0) if is_whole else float(text)
    except ValueError:
        raise error_at(token.span, f"'{text}' is not a number") from None
    if math.isinf(value):
        raise error_at(token.span, f"'{text}' is too large for a float; write 'inf' for infinity")
    return value


def string_value(token: Token) -> str:
    def unescape(match: re.Match[str]) -> str:
        if match[1] not in _ESCAPES:
            start = token.span.start + 1 + match.start()
            message = f"unknown escape '{match[0]}'; write '\\\\' for a backslash"
            raise error_at(Span(token.span.source, start, start + 2), message)
        return _ESCAPES[match[1]]

    return re.sub(r"\\(.)", unescape, token.text[1:-1])
