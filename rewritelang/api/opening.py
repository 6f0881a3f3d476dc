"""Opens a model with the options as users give them."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from rewritelang import backends, hosts
from rewritelang.errors import InputError
from rewritelang.ir.backend import Backend
from rewritelang.ir.dims import LARGEST_SIZE

Size = int | tuple[int | None, int | None]


def open_model(model: Any, sizes: Mapping[str, Size] | None = None, **opening: Any) -> Backend:
    if not isinstance(sizes, Mapping | None) or not all(isinstance(n, str) for n in sizes or ()):
        raise InputError("sizes are a dict of numbers or (low, high) pairs by name")
    bounds = {name: _bounds(name, size) for name, size in (sizes or {}).items()}
    opener = hosts.adapter(host) if (host := hosts.host_of(model)) else backends
    return opener.open_model(model, sizes=bounds, **opening)


def _bounds(name: str, size: Size) -> tuple[int, int | None]:
    ends: Any = size if isinstance(size, tuple | list) else (size, size)
    given = [end for end in ends if end is not None]
    if len(ends) != 2 or not all(isinstance(end, Integral) for end in given):
        raise InputError(f"size '{name}' takes a whole number or a pair (low, high), not {size!r}")
    if given != sorted(given) or not all(0 <= end <= LARGEST_SIZE for end in given):
        shown = "..".join(dict.fromkeys("" if end is None else str(end) for end in ends))
        raise InputError(f"size '{name}' can't be {shown}")
    return int(ends[0] or 0), None if ends[1] is None else int(ends[1])
