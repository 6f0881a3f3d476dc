"""What fuzzing found."""

import enum
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any

from rewritelang.errors import CheckError


class Status(enum.StrEnum):
    PASSED = "passed"
    REFUTED = "refuted"
    UNTESTED = "untested"  # it fired too seldom to tell
    TRUSTED = "trusted"  # not checked
    UNSUPPORTED = "unsupported"  # the backend can't express it


@dataclass(frozen=True)
class Counterexample:
    """Tensors are written as in rules. `after` is empty if the rewritten model doesn't run.

    One of a transform has the `transformed` graph, and no `example`.
    """

    reason: str
    target: str  # "opset 13" or "dialect core"
    graph: list[str]
    inputs: dict[str, str]  # constants too
    before: list[str]
    after: list[str]
    example: str
    transformed: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        sections = {
            f"graph ({self.target})": self.graph,
            "transformed": self.transformed,
            "inputs": [f"{name}: {tensor}" for name, tensor in self.inputs.items()],
            "before": self.before,
            "after": self.after,
            "to keep this case, add to the rule": [self.example] if self.example else [],
        }
        lines = [self.reason]
        for title, items in sections.items():
            lines += [f"{title}:", *(f"    {item}" for item in items)] if items else []
        return "\n".join(lines)


@dataclass
class RuleResult:
    """`generated` counts the cases drawn, and `fired` those in which elements were compared."""

    rule: str
    backend: str
    status: Status
    location: str
    generated: int = 0
    fired: int = 0
    seconds: float = 0
    reason: str = ""  # why it is untested or unsupported
    counterexample: Counterexample | None = None

    def __str__(self) -> str:
        head = f"{self.rule} on {self.backend}: {self.status}"
        if self.status is Status.TRUSTED:
            return f"{head}, not checked"
        if self.status is Status.UNSUPPORTED:
            return f"{head} ({self.reason})"
        head += f" ({self.fired} of {self.generated} cases fired, {self.seconds:.1f} s)"
        if self.status is Status.PASSED:
            return head
        details = textwrap.indent(str(self.counterexample or self.reason), "    ")
        return f"{self.location}: {head}\n{details}"


@dataclass
class FuzzReport:
    results: list[RuleResult]
    seed: int
    seconds: float

    @property
    def untestable(self) -> list[str]:
        """The rules that no backend can express."""
        served = {each.rule for each in self.results if each.status is not Status.UNSUPPORTED}
        return list(dict.fromkeys(each.rule for each in self.results if each.rule not in served))

    @property
    def failures(self) -> list[RuleResult]:
        failed, untestable = (Status.REFUTED, Status.UNTESTED), self.untestable
        return [each for each in self.results if each.status in failed or each.rule in untestable]

    @property
    def ok(self) -> bool:
        return not self.failures

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, "untestable": self.untestable, **asdict(self)}

    def raise_on_failure(self) -> None:
        if failures := self.failures:
            raise CheckError("\n".join([*map(str, failures), f"repeat with seed {self.seed}"]))


@dataclass(frozen=True)
class ExampleResult:
    """`status` is passed, refuted (the line doesn't hold) or unsupported; `reason` says why.

    A line that is unsupported on every backend tests nothing, so it is an error.
    """

    status: Status
    reason: str = ""
    counterexample: Counterexample | None = None

    def __str__(self) -> str:
        return str(self.counterexample or self.reason or self.status)
