"""The protocol: turns an editor's positions into offsets in a source, and answers back."""

from pathlib import Path

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from rewritelang.errors import RuleError, Span
from rewritelang.lang.syntax.formatter import format_source
from rewritelang.lang.syntax.text import make_source
from rewritelang.tools.lsp.completion import completions
from rewritelang.tools.lsp.diagnostics import diagnostics
from rewritelang.tools.lsp.hover import hover
from rewritelang.version import __version__

# Whole texts are sent, since pygls would apply edits by Python's wider idea of a line break.
server = LanguageServer("rewritelang", __version__, types.TextDocumentSyncKind.Full)


class _Document:
    """`path` is None for a buffer that was never saved."""

    def __init__(self, uri: str) -> None:
        file = to_fs_path(uri) if uri.startswith("file:") else None
        self.path = Path(file) if file else None
        text = server.workspace.get_text_document(uri).source
        self.source = make_source(self.path.name if self.path else "<unsaved>", text)
        self._lines = self.source.text.split("\n")
        self._units = server.workspace.position_codec.client_num_units

    def offset(self, position: types.Position) -> int:
        if position.line >= len(self._lines):
            return len(self.source.text)
        column, left = 0, position.character
        for character in self._lines[position.line]:
            if (left := left - self._units(character)) < 0:
                break
            column += 1
        return sum(len(line) + 1 for line in self._lines[: position.line]) + column

    def range(self, start: int, end: int) -> types.Range:
        places = (Span(self.source, offset, offset) for offset in (start, end))
        positions = (
            types.Position(at.line - 1, self._units(self._lines[at.line - 1][: at.column - 1]))
            for at in places
        )
        return types.Range(*positions)


def _publish(uri: str, found: list[types.Diagnostic], version: int | None = None) -> None:
    params = types.PublishDiagnosticsParams(uri=uri, diagnostics=found, version=version)
    server.text_document_publish_diagnostics(params)


def _check(uri: str) -> None:
    document = _Document(uri)
    found = [
        types.Diagnostic(
            document.range(each.span.start, each.span.end),
            each.message,
            types.DiagnosticSeverity.Error,
            source="rewritelang",
        )
        for each in diagnostics(document.source, document.path)
    ]
    _publish(uri, found, server.workspace.get_text_document(uri).version)


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def _edited(params: types.DidOpenTextDocumentParams | types.DidChangeTextDocumentParams) -> None:
    _check(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_SAVE)
def _saved(params: types.DidSaveTextDocumentParams) -> None:
    """Imports are read from disk, so a saved file may mend or break the others."""
    for document in list(server.workspace.text_documents.values()):
        _check(document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def _closed(params: types.DidCloseTextDocumentParams) -> None:
    _publish(params.text_document.uri, [])


@server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=["."]))
def _complete(params: types.CompletionParams) -> list[types.CompletionItem]:
    document = _Document(params.text_document.uri)
    entries = completions(document.source, document.path, document.offset(params.position))
    return [
        types.CompletionItem(
            entry.name,
            kind=types.CompletionItemKind[entry.kind],
            detail=entry.signature or None,
            documentation=_markdown(entry.doc) if entry.doc else None,
            sort_text=f"{index:05}",
        )
        for index, entry in enumerate(entries)
    ]


@server.feature(types.TEXT_DOCUMENT_HOVER)
def _hover(params: types.HoverParams) -> types.Hover | None:
    document = _Document(params.text_document.uri)
    found = hover(document.source, document.path, document.offset(params.position))
    if found is None:
        return None
    span, entry = found
    code = f"```rewritelang\n{entry.signature or entry.name}\n```\n"
    return types.Hover(_markdown(code + entry.doc), document.range(span.start, span.end))


@server.feature(types.TEXT_DOCUMENT_FORMATTING)
def _format(params: types.DocumentFormattingParams) -> list[types.TextEdit] | None:
    document = _Document(params.text_document.uri)
    try:
        text = format_source(document.source)
    except RuleError:
        return None  # the diagnostics say why
    if text == document.source.text:
        return []
    return [types.TextEdit(document.range(0, len(document.source.text)), text)]


def _markdown(text: str) -> types.MarkupContent:
    return types.MarkupContent(types.MarkupKind.Markdown, text)
