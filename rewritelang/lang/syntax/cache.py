"""Keeps the syntax trees of the library, since parsing it would be a third of a short run.

The trees are pickles, so they lie beside the bytecode: who can write there can run code anyway.
"""

import os
import pickle
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from rewritelang.errors import Diagnostic, Source
from rewritelang.lang.syntax import tree

_HERE = Path(__file__).parent
FOLDER = _HERE / "__pycache__"


def parse(source: Source, cached: bool) -> tuple[tree.File, list[Diagnostic]]:
    path = FOLDER / f"{zlib.crc32(os.fsencode(source.name)):08x}.tree"
    key = _parser_version(), source.name, source.text
    if cached:
        with suppress(OSError, EOFError, pickle.UnpicklingError), path.open("rb") as stored:
            if pickle.load(stored) == key:
                return pickle.load(stored), []
    from rewritelang.lang.syntax.parser import parse_file  # Lark is slow to import

    file, diagnostics = parse_file(source)
    if cached and not diagnostics:
        with suppress(OSError):  # the folder may be read-only
            partial = path.with_suffix(f".{os.urandom(6).hex()}")
            partial.write_bytes(pickle.dumps(key) + pickle.dumps(file))
            partial.replace(path)
    return file, diagnostics


@cache
def _parser_version() -> list[int]:
    code = [*_HERE.glob("*.*"), _HERE.parents[1] / "errors.py"]
    return sorted(path.stat().st_mtime_ns for path in code)
