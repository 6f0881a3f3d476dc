"""Where rule files are."""

import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from rewritelang.errors import InputError, suggestion


def standard_library() -> Path:
    """A wheel carries `rules/` inside the package; a checkout has it beside."""
    package = Path(__file__).parents[1]
    return package / "std" if (package / "std").is_dir() else package.parent / "rules"


@lru_cache(maxsize=1 << 10)
def is_in_library(path: str) -> bool:
    return Path(path).resolve().is_relative_to(standard_library().resolve())


def rule_files(locations: Iterable[str | os.PathLike]) -> dict[Path, bool]:
    """Each `.rw` file once, with whether it or its own folder was named."""
    found: dict[Path, bool] = {}
    first_spelling: dict[Path, Path] = {}
    for location in map(_located, locations):
        files = [location]
        if location.is_dir():
            files = sorted(path for path in location.rglob("*") if _is_rule_file(path, location))
            if not files:
                raise InputError(f"there is no .rw file in {location}")
        elif location.suffix.lower() != ".rw":
            raise InputError(f"{location} is no rule file: those end in .rw")
        for file in files:
            file = first_spelling.setdefault(file.resolve(), named := file)
            found[file] = found.get(file, False) or location in (named, named.parent)
    return found


def _is_rule_file(path: Path, folder: Path) -> bool:
    hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    return path.suffix.lower() == ".rw" and not hidden and not path.is_dir()


def _located(location: str | os.PathLike) -> Path:
    path = Path(location)
    if path.parts[:1] == ("std",) and not os.fspath(location).startswith("."):
        library = standard_library()
        inside = library.joinpath(*path.parts[1:])
        for candidate in (inside, inside.with_name(f"{inside.name}.rw")):
            if candidate.exists():
                return candidate
        known = [f"std/{entry.stem}" for entry in sorted(library.iterdir())]
        raise InputError(f"the standard library has no {path}{suggestion(str(path), known)}")
    if not os.path.exists(path):
        raise InputError(f"there is no rule file or folder {path}")
    return path
