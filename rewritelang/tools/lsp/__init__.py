"""The language server for rule files."""

from importlib.util import find_spec

from rewritelang.errors import InputError


def serve() -> None:
    """Speak the Language Server Protocol on standard input and output, until the editor leaves."""
    if find_spec("pygls") is None:
        raise InputError("the language server needs pygls: pip install 'rewritelang[lsp]'")
    from rewritelang.tools.lsp.server import server

    server.start_io()
