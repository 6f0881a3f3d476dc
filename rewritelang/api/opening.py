"""Opens a model with the options as users give them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

from rewritelang import backends, hosts
from rewritelang.backends.border import Axes, Border
from rewritelang.errors import InputError
from rewritelang.ir.backend import Backend
from rewritelang.ir.dims import LARGEST_SIZE

BORDER_OPTIONS = ("sizes", "shapes", "cut_from", "cut_to", "rename")
Size = int | tuple[int | None, int | None]


def open_model(
    model: Any,
    sizes: Mapping[str, Size] | None = None,
    shapes: Mapping[str, Axes] | None = None,
    cut_from: Sequence[str] = (),
    cut_to: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    adapt: Callable[[Any], Any] | None = None,
    **opening: Any,
) -> Backend:
    sizes = _by_name(sizes, object, "sizes are a dict of numbers or (low, high) pairs by name")
    bounds = {name: _bounds(name, size) for name, size in sizes.items()}
    shapes = _by_name(shapes, Sequence, "shapes are a dict of lists of sizes by input name")
    rename = _by_name(rename, str, "rename is a dict of new names by old name")
    if "" in rename.values():
        raise InputError("a name can't be empty")
    axes = {name: _axes(name, shape) for name, shape in shapes.items()}
    edits = Border(axes, _names(cut_from), _names(cut_to), rename, adapt)
    opener = hosts.adapter(host) if (host := hosts.host_of(model)) else backends
    return opener.open_model(model, sizes=bounds, edits=edits, **opening)


def _by_name(given: Any, kind: type, complaint: str) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise InputError(complaint)
    if not all(isinstance(k, str) and isinstance(v, kind) for k, v in (given or {}).items()):
        raise InputError(complaint)
    return dict(given or {})


def _names(given: Any) -> list[str]:
    names = [given] if isinstance(given, str) else given or ()
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise InputError(f"a cut is at a list of values' names, not at {given!r}")
    return list(names)


def _axes(name: str, shape: Sequence[Any]) -> Axes:
    given = [size for size in shape if size is not None]
    if not all(isinstance(size, Integral) and 0 <= int(size) <= LARGEST_SIZE for size in given):
        raise InputError(f"the shape of '{name}' has sizes from 0 up, or None; not {shape!r}")
    return [None if size is None else int(size) for size in shape]


def _bounds(name: str, size: Size) -> tuple[int, int | None]:
    ends: Any = size if isinstance(size, tuple | list) else (size, size)
    given = [end for end in ends if end is not None]
    if len(ends) != 2 or not all(isinstance(end, Integral) for end in given):
        raise InputError(f"size '{name}' takes a whole number or a pair (low, high), not {size!r}")
    if given != sorted(given) or not all(0 <= end <= LARGEST_SIZE for end in given):
        shown = "..".join(dict.fromkeys("" if end is None else str(end) for end in ends))
        raise InputError(f"size '{name}' can't be {shown}")
    return int(ends[0] or 0), None if ends[1] is None else int(ends[1])
