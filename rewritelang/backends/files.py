"""Writing a file whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rewritelang.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty file beside `path`, with its suffix, that becomes `path` if the block succeeds.

    A symbolic link at `path` is replaced, never written through.
    """
    temporary = path.with_name(f".partial-{os.urandom(6).hex()}{path.suffix}")
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"can't write {path}: it isn't a regular file")
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            if path.exists() and not path.is_symlink():
                shutil.copymode(path, temporary)
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"can't write {path}: {error.strerror or error}") from None
