"""What can be told of a set of rules without a model of the user's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rewritelang.authoring.duplicates import duplicates
from rewritelang.authoring.natives import installed_backends, misspelt_natives
from rewritelang.authoring.pointer import Pointer
from rewritelang.authoring.wording import Result, counted
from rewritelang.compile.rule import Rule


@dataclass(frozen=True)
class Problem:
    """`kind` is native, loop or example, which fail the check, or duplicate or shadowed."""

    kind: str
    fails: bool
    rules: list[str]
    message: str
    at: Pointer

    def __str__(self) -> str:
        return f"{self.at}: {'' if self.fails else 'warning: '}{self.message}\n{self.at.excerpt}"


@dataclass(frozen=True)
class Checked(Result):
    """`ok` is false if a problem fails the check."""

    ok: bool
    problems: list[Problem]

    def __str__(self) -> str:
        return "\n".join([*map(str, self.problems), counted(len(self.problems), "problem")])


def check(
    rules: Sequence[Rule],
    backends: Sequence[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Checked:
    """`backends` default to those installed; `progress` is told rules done and in all."""
    backends = backends or installed_backends()
    problems = [
        Problem("native", True, [], mistake.message, Pointer.of(mistake.span))
        for mistake in misspelt_natives(rules, backends)
    ]
    for rule, original in duplicates(rules):
        message = f"'{rule.name}' repeats '{original.name}' ({original.span})"
        names = [rule.name, original.name]
        problems.append(Problem("duplicate", False, names, message, Pointer.of(rule.span)))
    return Checked(not any(problem.fails for problem in problems), problems)
