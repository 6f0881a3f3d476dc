"""The words that may be typed at a place, the most local first. Editors filter them."""

from pathlib import Path

from rewritelang.check.fuzz import installed_backends
from rewritelang.errors import Source
from rewritelang.ir.ops import OPS
from rewritelang.lang.syntax.lexer import CLAUSE_KEYWORDS
from rewritelang.tools import natives
from rewritelang.tools.lsp import vocabulary
from rewritelang.tools.lsp.context import Context
from rewritelang.tools.lsp.vocabulary import Entry


def completions(source: Source, path: Path | None, offset: int) -> list[Entry]:
    start = offset
    while start and f"_{source.text[start - 1]}".isidentifier():
        start -= 1
    context = Context(source, start)
    if not context.is_code or source.text[start:offset][:1].isdigit():
        return []
    if (words := context.closed_list()) is not None:
        return list(words.values())
    if context.before[-1:] == ["."]:
        return _members(context.dotted(), vocabulary.named_patterns(source, path))
    if context.before[:1] in (["rule"], ["from"], ["priority"]):
        return []
    keywords = [] if context.before else [vocabulary.KEYWORDS[k] for k in CLAUSE_KEYWORDS]
    own = vocabulary.variables(source, start) | vocabulary.named_patterns(source, path)
    general = vocabulary.CALLABLES | vocabulary.VALUES
    unhidden = [entry for name, entry in general.items() if name not in own]
    return [*keywords, *own.values(), *_parameters(context.callee() or "", own), *unhidden]


def _members(owner: str, declared: vocabulary.Entries) -> list[Entry]:
    backend = natives.backend_of(owner)
    known = natives.native_operators(backend) if backend in installed_backends() else ()
    names = sorted(n.removeprefix(owner) for n in {*known, *declared} if n.startswith(owner))
    if not names and not backend:
        return list(vocabulary.ATTRIBUTES.values())
    return [Entry(name, "Function") for name in names]


def _parameters(callee: str, own: vocabulary.Entries) -> list[Entry]:
    if callee in own:
        return list(own[callee].parameters)
    if callee in OPS:
        params = OPS[callee].params
        return [Entry(f"{each.name}=", "Field", vocabulary.parameter_text(each)) for each in params]
    backend = natives.backend_of(callee)
    if backend not in installed_backends():
        return []
    return [Entry(f"{name}=", "Field") for name in natives.native_parameters(backend, callee) or ()]
