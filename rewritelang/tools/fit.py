"""How a model stands to a target: what it lacks now, and what lowering would leave."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rewritelang.errors import printable
from rewritelang.ir.backend import Backend
from rewritelang.lang.compile.rule import Rule
from rewritelang.lang.compile.target import Target
from rewritelang.rewrite.sites import simplified_nodes
from rewritelang.rewrite.targets.conformance import Conformance
from rewritelang.rewrite.targets.leftovers import Leftover, listed
from rewritelang.rewrite.wording import Result, table


@dataclass(frozen=True)
class Fit(Result):
    """`outside` counts the nodes of the model as it is, by what the target lacks of them.

    `left` is what `apply` couldn't lower, and `approximations` has the inexact rules that it needs.
    """

    target: str
    outside: dict[str, int]
    left: list[Leftover]
    approximations: list[str]

    def __str__(self) -> str:
        parts = []
        if self.outside:
            rows = table([(count, printable(what)) for what, count in self.outside.items()])
            parts.append("\n  ".join([f"Nodes outside {self.target}:", *rows.split("\n")]))
        if self.left:
            return "\n".join([*parts, f"Left after lowering:\n{listed(self.left)}"])
        parts.append("All can be lowered." if self.outside else f"The model fits {self.target}.")
        if self.approximations:
            parts.append(f"These approximate: {', '.join(self.approximations)}")
        return "\n".join(parts)


def fit(given: Backend, target: Target, fired: Sequence[Rule], left: Sequence[Leftover]) -> Fit:
    """`fired` and `left` are from lowering another copy of the model."""
    faults = Conformance(target, given).faults
    outside = Counter(str(each) for _, node in simplified_nodes(given) for each in faults(node))
    inexact = [rule.name for rule in fired if rule.approximates]
    return Fit(target.name, dict(outside.most_common()), list(left), inexact)
