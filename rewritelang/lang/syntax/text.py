"""The text of a rule file, before any parsing."""

import re
from pathlib import Path

from rewritelang.errors import InputError, Source
from rewritelang.lang.syntax.limits import MAX_CHARACTERS

_OPTIONAL = re.compile(r"(?:\s|#.*)*+optional\b")


def make_source(name: str, text: str) -> Source:
    return Source(name, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def read_source(path: Path) -> Source:
    try:
        with path.open(encoding="utf-8-sig") as file:
            # One character over the limit is enough for the parser to refuse the file.
            return make_source(str(path), file.read(MAX_CHARACTERS + 1))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read {path}: it is not UTF-8 text ({error.reason})") from error


def is_optional(source: Source) -> bool:
    """Whether the first word is `optional`, without reading on."""
    return bool(_OPTIONAL.match(source.text))
