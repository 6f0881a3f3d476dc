"""What a source holds and its tree doesn't: comments, and how literals were spelt."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque

from rewritelang.errors import Source, Span
from rewritelang.lang.syntax.layout import Comment
from rewritelang.lang.syntax.lexer import physical_lines
from rewritelang.lang.syntax.tokens import Token


class Written:
    def __init__(self, source: Source) -> None:
        self.comments: deque[Comment] = deque()
        self.tokens: list[Token] = []
        for _, tokens in physical_lines(source):
            if tokens[-1].type == "COMMENT":
                comment = tokens.pop()
                self.comments.append(Comment(comment.span.start, comment.text, bool(tokens)))
            self.tokens += tokens
        self._starts = [token.span.start for token in self.tokens]

    def take_comments(self, before: int) -> tuple[Comment, ...]:
        """Hands out each comment once, in order, so that none is lost or repeated."""
        taken = []
        while self.comments and self.comments[0].start < before:
            taken.append(self.comments.popleft())
        return tuple(taken)

    def start(self, span: Span) -> int:
        """Where a node starts, without the parentheses that formatting may add or remove."""
        index = bisect_left(self._starts, span.start)
        while self.tokens[index].text == "(":
            index += 1
        return self._starts[index]

    def within(self, start: int, end: int) -> list[Token]:
        return self.tokens[bisect_left(self._starts, start) : bisect_left(self._starts, end)]

    def spelling(self, literal: Span) -> str:
        tokens = self.within(literal.start, literal.end)
        return "".join(token.text for token in tokens if token.text not in ("(", ")"))
