"""For a backend whose models keep more than each value's elements."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from rewritelang.backends.base import Backend

if TYPE_CHECKING:
    from rewritelang.engine.change import Change


class ReviewingBackend(Backend):
    """Sees each rewrite, fold and merge whole, where `objection` sees one value at a time."""

    @abstractmethod
    def review(self, change: Change) -> str | None:
        """Why the change may not be made."""

    @abstractmethod
    def note(self, change: Change) -> None:
        """The change is about to be made."""

    @abstractmethod
    def remarks(self) -> list[str]:
        """What the user has to be told of the result."""
