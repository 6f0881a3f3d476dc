"""What verification found, as data and in words."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from rewritelang.check.verdicts import Verdict
from rewritelang.errors import CheckError, printable
from rewritelang.rewrite.wording import counted

Source = Literal["generated", "given", "example", "held-out"]


class Mismatch(CheckError):
    """The result differs from the original. `rule` and `node` are None if no rewrite caused it."""

    def __init__(self, message: str, rule: str | None = None, node: str | None = None) -> None:
        super().__init__(printable(message))
        self.rule = rule
        self.node = node


@dataclass(frozen=True)
class ModelRun:
    """Both models on one set of inputs.

    `noise` is how far the original itself moves when it rounds otherwise, if that was measured.
    `error` is measured if a rule that approximates has fired.
    """

    source: Source
    inputs: dict[str, str]
    deviation: float
    agrees: bool
    noise: float | None = None
    error: float | None = None


@dataclass(frozen=True)
class UncheckedSite:
    rule: str
    node: str
    reason: str


@dataclass
class TrustedSites:
    """The measured sites of a `trusted` rule, and the largest deviation among them."""

    sites: int = 0
    deviation: float = 0.0


@dataclass
class Verification:
    """Exactly what was checked. `note` gives the reason for any verdict but the first."""

    verdict: Verdict = Verdict.NOTHING
    runs: list[ModelRun] = field(default_factory=list)
    note: str = ""
    written_file: bool = False  # the result was run from the very file that was then kept
    sites_checked: int = 0
    unchecked: list[UncheckedSite] = field(default_factory=list)
    trusted: dict[str, TrustedSites] = field(default_factory=dict)

    @property
    def complete(self) -> bool:
        """Whether the result, run whole, agreed with the original."""
        return self.verdict is Verdict.VERIFIED

    @property
    def error(self) -> float | None:
        """The largest of the runs."""
        return max((run.error for run in self.runs if run.error is not None), default=None)

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity, so a deviation without a size is the string "inf"."""

        def entries(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: "inf" if value == math.inf else value for key, value in pairs}

        return {"complete": self.complete, **asdict(self, dict_factory=entries)}

    def lines(self) -> list[str]:
        has_budget = self.verdict is Verdict.WITHIN_BUDGET
        lines = list(map(_error_line if has_budget else _run_line, self.runs))
        lines += self.note.splitlines()
        if self.sites_checked or self.unchecked:
            total = self.sites_checked + len(self.unchecked)
            lines.append(
                f"{self.sites_checked} of {total} rewrites were run on their own and agree"
            )
        for name, found in self.trusted.items():
            sites = counted(found.sites, "rewrite")
            lines.append(f"trusted rule {name}: {sites} run, {_deviation(found.deviation)}")
        example = {(site.rule, site.reason): site.node for site in reversed(self.unchecked)}
        for key, count in Counter((site.rule, site.reason) for site in self.unchecked).items():
            node = f", {'such as ' * (count > 1)}'{example[key]}'" if example[key] else ""
            lines.append(f"not checked: {counted(count, 'rewrite')} by {key[0]}{node}: {key[1]}")
        return list(map(printable, lines))

    def __str__(self) -> str:
        return "\n".join(self.lines())


def listed(inputs: dict[str, str]) -> str:
    shown = [f"{name}: {kind}" for name, kind in inputs.items()]
    return ", ".join(shown[:4]) + (f" and {len(shown) - 4} more" if shown[4:] else "")


def _inputs_of(run: ModelRun) -> str:
    return f"{run.source} inputs ({listed(run.inputs) or 'none'})"


def _error_line(run: ModelRun) -> str:
    return f"an error of {run.error:.3g} on {_inputs_of(run)}"


def _run_line(run: ModelRun) -> str:
    inputs = _inputs_of(run)
    line = f"{'same' if run.agrees else 'other'} outputs on {inputs}, {_deviation(run.deviation)}"
    return line + (f"; rounding moves the original itself by {run.noise:.1e}" if run.noise else "")


def _deviation(deviation: float) -> str:
    if deviation == math.inf:
        return "with other shapes, integers or NaNs"
    return f"largest deviation {deviation:.1e}" if deviation else "no deviation"
