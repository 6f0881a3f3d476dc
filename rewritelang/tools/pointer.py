"""A place in a rule file, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

from rewritelang.errors import Span


@dataclass(frozen=True)
class Pointer:
    """`text` is what stands there, and `excerpt` its line with carets under it."""

    file: str
    line: int
    column: int
    text: str
    excerpt: str

    @classmethod
    def of(cls, span: Span) -> Pointer:
        return cls(span.source.name, span.line, span.column, span.text, span.excerpt())

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"
