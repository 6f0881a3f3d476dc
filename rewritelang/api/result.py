"""What applying rules to a model gave."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from rewritelang.backends.base import Backend


@dataclass(eq=False)
class Result:
    _backend: Backend = field(repr=False)
    counts: dict[str, int]
    cleanups: dict[str, int]
    nodes_before: int
    nodes_after: int

    @cached_property
    def model(self) -> Any:
        return self._backend.export()

    @property
    def operators(self) -> Counter[str]:
        return Counter(n.kind for top in self._backend.graphs for g in top.walk() for n in g.nodes)

    def save(self, path: str | os.PathLike) -> None:
        self._backend.save(Path(path))
