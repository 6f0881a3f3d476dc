"""What the word or sign under the pointer means."""

from pathlib import Path

from rewritelang.errors import Source, Span
from rewritelang.lang.compile.values import ARITHMETIC, COMPARISONS
from rewritelang.lang.syntax.lexer import has_arrow, logical_lines
from rewritelang.tools.lsp import vocabulary
from rewritelang.tools.lsp.context import Context
from rewritelang.tools.lsp.vocabulary import Entries, Entry

_SIGNS = {sign: name for sign, (name, _) in ARITHMETIC.items()} | COMPARISONS


def hover(source: Source, path: Path | None, offset: int) -> tuple[Span, Entry] | None:
    for line in logical_lines(source):
        for index, (span, _, word) in enumerate(line.tokens):
            if span.start <= offset < span.end:
                following = [token.text for token in line.tokens[index + 1 : index + 2]]
                if index == 0 and word in vocabulary.KEYWORDS and not has_arrow(line.tokens):
                    return span, vocabulary.KEYWORDS[word]
                entry = _meanings(source, path, span, following).get(word)
                return (span, entry) if entry else None
    return None


def _meanings(source: Source, path: Path | None, span: Span, following: list[str]) -> Entries:
    context = Context(source, span.start)
    last = context.before[-1] if context.before else ","
    if span.text in _SIGNS:
        follows_operand = last[-1].isalnum() or last[-1] in "_)]"
        return {span.text: vocabulary.CALLABLES[_SIGNS[span.text]]} if follows_operand else {}
    if (words := context.closed_list()) is not None:
        return words
    if last == "." and following == ["("]:
        declared = vocabulary.named_patterns(source, path).get(context.dotted() + span.text)
        return {span.text: declared} if declared else {}
    if last == ".":
        return vocabulary.ATTRIBUTES
    patterns = vocabulary.named_patterns(source, path)
    callee = (vocabulary.CALLABLES | patterns).get(context.callee() or "")
    if callee and following == ["="]:
        return {span.text: callee}
    variables = vocabulary.variables(source, span.start)
    if following == ["("]:
        return {} if last == "rule" else variables | vocabulary.CALLABLES | patterns
    return vocabulary.VALUES | patterns | variables
