"""What the budget bought, as data and in words."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from rewritelang.errors import printable
from rewritelang.rewrite.wording import Result, counted

_NAMED = 2


class Point(NamedTuple):
    """A model in which this many sites approximate. It is `factor` times as fast, or as small."""

    sites: int
    error: float
    factor: float


@dataclass
class Approximation(Result):
    """Times are of one pass over the inputs, on one thread, with the runtime's optimizations on.

    `sensitive` are the sites left exact for their error, and `gainless` those with no better form.
    `curve` is the estimate as sites are added, and `trials` are the models that were built and run.
    """

    max_error: float
    smallest: bool
    sites: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    seconds_before: float = 0.0
    seconds_after: float = 0.0
    sensitive: list[str] = field(default_factory=list)
    gainless: list[str] = field(default_factory=list)
    curve: list[Point] = field(default_factory=list)
    trials: list[Point] = field(default_factory=list)
    chosen: Point | None = None
    held_back: list[str] = field(default_factory=list)
    caveat: str = ""

    @property
    def speedup(self) -> float:
        return self.seconds_before / self.seconds_after

    def exact_sites(self) -> dict[str, list[str]]:
        better = "smaller" if self.smallest else "faster"
        return {"for their error": self.sensitive, f"as no form is {better}": self.gainless}

    def figures(self) -> list[str]:
        total = self.sites + len(self.sensitive) + len(self.gainless)
        return [
            f"{self.sites} of {counted(total, 'site')} took a form",
            f"weights: {_size_text(self.bytes_before)} -> {_size_text(self.bytes_after)}",
            f"time: {_time_text(self.seconds_before)} -> {_time_text(self.seconds_after)} on one "
            f"thread, {self.speedup:.2f}x the speed",
        ]

    def notes(self) -> list[str]:
        return [*self.held_back, self.caveat] if self.caveat else self.held_back

    def lines(self) -> list[str]:
        lines = self.figures()
        for reason, names in self.exact_sites().items():
            if names:
                more = f"; and {len(names) - _NAMED} more" if names[_NAMED:] else ""
                lines.append(f"left exact {reason}: {'; '.join(names[:_NAMED])}{more}")
        return list(map(printable, [*lines, *self.notes()]))


def _size_text(count: float) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _time_text(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.1 else f"{seconds * 1e3:,.0f} ms"
