"""The one canonical layout of a rule file."""

from __future__ import annotations

import re

from rewritelang.errors import RuleError, Source, Span
from rewritelang.lang.syntax import tree
from rewritelang.lang.syntax.layout import INDENT, Comment, Layout, render
from rewritelang.lang.syntax.parser import parse_file
from rewritelang.lang.syntax.printer import Printer
from rewritelang.lang.syntax.tokens import between
from rewritelang.lang.syntax.written import Written

_REST_OF_LINE = re.compile(r".*")
_INDENTED_COMMENTS = re.compile(r".*+(?:\n\s*[^\S\n]#.*)+")
_BLANK_LINE_NEXT = re.compile(r".*\n[^\S\n]*\n")


def format_source(source: Source) -> str:
    """The same tree and the same comments, laid out anew. Raises `RuleError` on syntax errors."""
    file, diagnostics = parse_file(source)
    if diagnostics:
        raise RuleError(diagnostics)
    text = "\n".join(_Formatter(file).lines()).rstrip("\n")
    return text + "\n" if text else ""


class _Formatter:
    def __init__(self, file: tree.File) -> None:
        self._file = file
        self._written = Written(file.source)
        self._printer = Printer(self._written)

    def lines(self) -> list[str]:
        lines = []
        if self._file.optional:
            span = self._written.tokens[0].span
            lines += self._comments_before(span.start)
            lines += [*self._statement("optional", span, 0), *self._end_of_item(span)]
        for item in self._file.items:
            lines += self._comments_before(item.span.start)
            lines += [*self._item(item), *self._end_of_item(item.span)]
        return lines + self._comments_before(len(self._file.source.text))

    def _item(self, item: tree.Item) -> list[str]:
        if isinstance(item, tree.PatternDefinition | tree.Import | tree.Phase) or (
            isinstance(item, tree.OperatorDefinition) and item.body
        ):
            return self._statement(self._printer.line(item), item.span, 0)
        body_start = item.clauses[0].span.start if item.clauses else item.span.end
        colon = self._written.within(item.span.start, body_start)[-1].span
        header: Layout = [self._printer.header(item, colon.end), ":"]
        lines = self._statement(header, between(item.span, colon), 0)
        for clause in item.clauses:
            start = self._written.start(_opening(clause))
            lines += _own_lines(self._written.take_comments(start), INDENT)
            lines += self._statement(self._printer.line(clause), clause.span, INDENT)
        return lines

    def _statement(self, layout: Layout, span: Span, margin: int) -> list[str]:
        """A logical line. Of the comments that no break took, one can end it; the rest go above."""
        comments = self._comments_matching(_REST_OF_LINE, span.end)
        lines = render(layout, margin)
        if comments and comments[-1].follows_code:
            lines[-1] += f"  {comments[-1].text}"
            comments = comments[:-1]
        return _own_lines(comments, margin) + lines

    def _end_of_item(self, item: Span) -> list[str]:
        """Indented comments after an item still belong to it."""
        return [*_own_lines(self._comments_matching(_INDENTED_COMMENTS, item.end), INDENT), ""]

    def _comments_matching(self, pattern: re.Pattern[str], offset: int) -> tuple[Comment, ...]:
        match = pattern.match(self._file.source.text, offset)
        return self._written.take_comments(match.end()) if match else ()

    def _comments_before(self, offset: int) -> list[str]:
        """Comments between items, in the paragraphs that they were written in."""
        lines = []
        for comment in self._written.take_comments(offset):
            lines.append(comment.text)
            if _BLANK_LINE_NEXT.match(self._file.source.text, comment.start):
                lines.append("")
        return lines


def _opening(clause: tree.Clause | tree.Setting) -> Span:
    """The part of a clause before which it can't break, so that comments there go above it."""
    match clause:
        case tree.Where(condition=first) | tree.Let(value=first) | tree.Return(values=(first, *_)):
            return first.span
    return clause.span


def _own_lines(comments: tuple[Comment, ...], margin: int) -> list[str]:
    return [" " * margin + comment.text for comment in comments]
