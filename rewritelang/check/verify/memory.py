"""Keeps verification within the machine's memory. Whatever doesn't fit raises `MemoryError`."""

import contextlib
import ctypes
import gc
import math
import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from rewritelang.check.verify.sizes import Sizes, evaluated
from rewritelang.ir import Value, dtypes
from rewritelang.ir.semantics import CannotRun

_PER_WEIGHT_BYTE = 2  # the weights, and as much again for copies and activations
_PER_ARRAY_BYTE = 8  # comparing two outputs takes several more of their size
_SHARE_OF_FREE = 0.75
_LEAST_ROOM = 1 << 30  # a runtime needs some to start at all
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_STARVED = re.compile(r"bad_alloc|Failed to allocate|can't allocate memory|out of memory")


@cache
def memory_bytes() -> float:
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):  # not every system tells
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(_CONTAINER_LIMIT.read_text()))
    return min(limits)


def require_room_for_weights(count: int) -> None:
    if count * _PER_WEIGHT_BYTE > memory_bytes():
        raise MemoryError(f"its {count / 2**30:.1f} GiB of weights are too large for this machine")


def require_room(values: Iterable[Value], sizes: Sizes) -> None:
    """Goes by the types, so that nothing is allocated in vain. An unknown size counts as 1."""
    for (dtype, shape), value in {value.type: value for value in values}.items():
        lengths = (evaluated(dim, sizes) for dim in shape or ())
        count = math.prod(1 if n is None else n for n in lengths) * dtypes.item_size(dtype)
        if count * _PER_ARRAY_BYTE > memory_bytes():
            name = f"'{value.name}'" if value.name else "a value"
            raise MemoryError(f"{name} ({value.type}) is too large for this machine")


def is_exhausted(reason: CannotRun) -> bool:
    """A runtime reports a lack of memory like any other failure."""
    return bool(_STARVED.search(str(reason)))


def complaint(error: MemoryError) -> str:
    return str(error) or "it takes more memory than is free"


def give_back() -> None:
    """glibc keeps the memory of a model that was unloaded, and the next may not fit its gaps."""
    gc.collect()  # graphs are full of cycles
    with contextlib.suppress(AttributeError, OSError, TypeError):  # other systems lack it
        ctypes.CDLL(None).malloc_trim(0)


def cap_this_process() -> None:
    """For sizes that only a run tells: Linux then fails an allocation, and kills no process."""
    import resource

    with contextlib.suppress(OSError):  # no /proc
        free = _figure("meminfo", "MemAvailable")
        free = min(free, memory_bytes() - _figure("self/status", "RssAnon"))
        cap = int(_figure("self/status", "VmData") + max(free * _SHARE_OF_FREE, _LEAST_ROOM))
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if soft == resource.RLIM_INFINITY or cap < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))


def _figure(file: str, name: str) -> float:
    found = re.search(rf"^{name}:\s*(\d+) kB".encode(), Path("/proc", file).read_bytes(), re.M)
    if found is None:
        raise OSError(f"/proc/{file} has no {name}")
    return int(found[1]) * 1024
