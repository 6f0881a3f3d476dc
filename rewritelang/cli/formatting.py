"""The `fmt` command's work on files."""

from collections.abc import Sequence
from pathlib import Path

from rewritelang.backends.files import replacing
from rewritelang.errors import Diagnostic, RuleError
from rewritelang.lang.sources import rule_files
from rewritelang.lang.syntax.formatter import format_source
from rewritelang.lang.syntax.text import read_source


def format_files(locations: Sequence[str], write: bool) -> list[Path]:
    """The files that weren't in the canonical layout. With a syntax error, none is written."""
    changed: dict[Path, bytes] = {}
    diagnostics: list[Diagnostic] = []
    for path in rule_files(locations):
        try:
            formatted = format_source(read_source(path)).encode()
        except RuleError as error:
            diagnostics += error.diagnostics
            continue
        if formatted != path.read_bytes():
            changed[path] = formatted
    if diagnostics:
        raise RuleError(diagnostics)
    for path in changed if write else ():
        with replacing(path.resolve()) as temporary:
            temporary.write_bytes(changed[path])
    return list(changed)
