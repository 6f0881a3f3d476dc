"""What a set of rules holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.wording import Result, counted, printable, table


@dataclass(frozen=True)
class Entry:
    name: str
    description: str
    phase: str
    priority: int
    assumptions: list[str]
    file: str
    line: int


@dataclass(frozen=True)
class Listing(Result):
    rules: list[Entry]

    def __str__(self) -> str:
        rows = [
            (f"  {rule.name}", rule.phase, ", ".join(rule.assumptions) or "exact", rule.description)
            for rule in self.rules
        ]
        files: dict[str, list[str]] = {}
        for rule, line in zip(
            self.rules, table([list(map(printable, r)) for r in rows]).split("\n")
        ):
            files.setdefault(rule.file, [printable(rule.file)]).append(line)
        total = f"{counted(len(self.rules), 'rule')} in {counted(len(files), 'file')}"
        return "\n\n".join([*map("\n".join, files.values()), total])


def list_rules(rules: Sequence[Rule]) -> Listing:
    """By file, in the order written."""
    entries = [
        Entry(
            rule.name,
            rule.description,
            rule.phase,
            rule.priority,
            rule.levels,
            rule.span.source.name,
            rule.span.line,
        )
        for rule in rules
    ]
    return Listing(sorted(entries, key=lambda entry: (entry.file, entry.line)))
