"""Names for new values and nodes."""

from collections.abc import Collection


class FreshNames:
    def __init__(self, taken: Collection[str]) -> None:
        self._taken = taken
        self._counts: dict[str, int] = {}

    def after(self, stem: str) -> str:
        while True:
            self._counts[stem] = count = self._counts.get(stem, 0) + 1
            if (name := f"{stem}_{count}") not in self._taken:
                return name
