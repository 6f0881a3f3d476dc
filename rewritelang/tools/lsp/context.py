"""What kind of word stands at a place, told from the tokens before it."""

from rewritelang.errors import Source
from rewritelang.lang.syntax.lexer import BRACKETS, ITEM_KEYWORDS, logical_lines
from rewritelang.tools.lsp import vocabulary
from rewritelang.tools.lsp.vocabulary import Entries


class Context:
    """`before` are the words and signs of the clause so far, without the word at `start`."""

    def __init__(self, source: Source, start: int) -> None:
        # A stand-in for the word shows which clause it would belong to.
        lines = logical_lines(Source(source.name, source.text[:start] + "_"))
        tokens = lines[-1].tokens if lines else []
        self.is_code = bool(tokens) and tokens[-1].span.start == start  # no comment or string
        self.is_indented = bool(lines) and lines[-1].indent > 0
        heads = [line.tokens[0].text for line in lines if not line.indent]
        self._is_in_target = self.is_indented and heads[-1:] == ["target"]
        self.before = [token.text for token in tokens[:-1]]

    def closed_list(self) -> Entries | None:
        """All the words that can stand here, unless it is a place for an expression."""
        if self._is_in_target and not self.before:
            return vocabulary.SETTINGS
        if not self.before:
            return None if self.is_indented else {k: vocabulary.KEYWORDS[k] for k in ITEM_KEYWORDS}
        first, last = self.before[0], self.before[-1]
        if first in ("rule", "operator", "example", "reject") and last in (":", "each", "const"):
            return vocabulary.TYPES
        lists = {"assume": vocabulary.LEVELS, "allow": vocabulary.ALLOWED}
        return vocabulary.PHASE_NAMES if first == "phase" else lists.get(first)

    def dotted(self, end: int | None = None) -> str:
        """The dotted name that ends before `end`, with a last dot if it has one: `aten.add.`."""
        words = self.before[:end]
        start = len(words) - 1
        while start > 0 and "." in words[start - 1 : start + 1]:
            start -= 1
        return "".join(words[start:])

    def callee(self) -> str | None:
        """The name of the call in which an argument starts here."""
        opened = []
        for index, text in enumerate(self.before):
            if text in BRACKETS:
                opened.append(index)
            elif text in BRACKETS.values() and opened:
                opened.pop()
        if opened and self.before[opened[-1]] == "(" and self.before[-1] in ("(", ","):
            return self.dotted(opened[-1])
        return None
