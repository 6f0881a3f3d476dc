"""How a model stands to a target: what it lacks now, and what lowering would leave."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rewritelang.errors import printable
from rewritelang.ir.backend import Backend
from rewritelang.lang.compile.rule import Rule
from rewritelang.lang.compile.target import Target
from rewritelang.rewrite.driver import rewrite
from rewritelang.rewrite.run import Options
from rewritelang.rewrite.sites import simplified_nodes
from rewritelang.rewrite.targets.conformance import Conformance
from rewritelang.rewrite.targets.leftovers import Leftover, leftovers, listed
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


def fit(backend: Backend, rules: Sequence[Rule], target: Target) -> Fit:
    lowered, faults = backend.reopen(), Conformance(target, backend).faults
    outside = Counter(str(each) for _, node in simplified_nodes(backend) for each in faults(node))
    outcome = rewrite(lowered, rules, Options(target=target))
    inexact = [rule.name for rule in rules if rule.approximates and rule.name in outcome.counts]
    left = leftovers(lowered, target, outcome.obstacles)
    return Fit(target.name, dict(outside.most_common()), left, inexact)
