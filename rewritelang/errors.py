"""The errors that users see. Each class stands for one exit status of the command."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class RewritelangError(Exception):
    """Base of every error whose message is meant for the user."""


class InputError(RewritelangError):
    """A model, a rule file or an argument can't be used (exit status 2)."""


class CheckError(RewritelangError):
    """The input was usable, but a check on it failed (exit status 1)."""


@dataclass(frozen=True, eq=False)
class Source:
    """The text of one rule file, under the name that messages show."""

    name: str
    text: str = field(repr=False)


class Span(NamedTuple):
    """A stretch of a source, as character offsets."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    def contains(self, inner: "Span") -> bool:
        return self.source is inner.source and self.start <= inner.start < self.end

    def excerpt(self) -> str:
        """The span's first line with carets under the span."""
        text = self.source.text
        end = text.find("\n", self.start)
        line = text[self.start - self.column + 1 : None if end < 0 else end]
        lead = len(line[: self.column - 1].expandtabs(4))
        width = max(1, len(self.text.split("\n")[0]))
        return f"    {line.expandtabs(4)}\n    {' ' * lead}{'^' * width}"


@dataclass(frozen=True)
class Diagnostic:
    span: Span
    message: str

    def __str__(self) -> str:
        return f"{self.span}: {self.message}\n{self.span.excerpt()}"


class RuleError(InputError):
    """Everything that is wrong with a set of rule files."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = list(dict.fromkeys(diagnostics))
        super().__init__("\n".join(map(str, self.diagnostics)))


def suggestion(name: str, known: Iterable[str], most: int = 1) -> str:
    """A "did you mean" clause to append to a message, or nothing."""
    known = list(known)
    close = [each for each in known if each != name and each.lower() == name.lower()]
    close = close or difflib.get_close_matches(name, known, n=most)
    names = " or ".join(f"'{each}'" for each in close[:most])
    return f"; did you mean {names}?" if close else ""


def printable(text: str) -> str:
    """Line breaks and a terminal's control codes as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
