"""What can be told of a set of rules without a model of the user's."""

import itertools
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from rewritelang.backends import BACKENDS, backend_named
from rewritelang.check.fuzz import (
    ExampleResult,
    Operators,
    Status,
    check_example,
    installed_backends,
)
from rewritelang.check.fuzz.workers import run_tasks
from rewritelang.errors import CheckError, Span
from rewritelang.lang.compile.rule import LOWERING_PHASES, Example, Rule
from rewritelang.lang.compile.target import Target
from rewritelang.rewrite.run import loop_message
from rewritelang.rewrite.wording import Result, counted
from rewritelang.tools.duplicates import duplicates
from rewritelang.tools.interplay import Interplay
from rewritelang.tools.natives import misspelt_natives, misspelt_operators
from rewritelang.tools.pointer import Pointer

_WARNINGS = ("duplicate", "shadowed", "tie", "idle")
_LEAST_FOR_WORKERS = 16  # fewer rules aren't worth a process
_LONGEST_COUNTEREXAMPLE = 1500  # characters; of a longer one, only the reason is given


@dataclass(frozen=True)
class Problem:
    """`kind` is native, loop or example, which fail the check, or one of the warnings."""

    kind: str
    fails: bool
    rules: list[str]
    message: str
    at: Pointer

    def __str__(self) -> str:
        first, _, details = self.message.partition("\n")
        head = f"{self.at}: {'' if self.fails else 'warning: '}{first}"
        return "\n".join(filter(None, [head, self.at.excerpt, textwrap.indent(details, "  ")]))


@dataclass(frozen=True)
class Served:
    """Where a rule fired on generated models. No `highest_opset` means up to the newest."""

    rule: str
    backends: list[str]
    lowest_opset: int | None
    highest_opset: int | None

    @property
    def targets(self) -> str:
        lowest, highest = self.lowest_opset, self.highest_opset
        opsets = f"opsets {lowest} to {highest}" if highest else f"opset {lowest} and later"
        names = [f"onnx ({opsets})" if name == "onnx" else name for name in self.backends]
        return " and ".join(names) or "no backend"


@dataclass(frozen=True)
class Checked(Result):
    """`ok` is false if a problem fails the check. `examples` counts `reject` lines too.

    `skipped` are the examples that only a backend outside `backends` might run.
    """

    ok: bool
    backends: list[str]
    problems: list[Problem]
    served: list[Served]
    examples: int
    skipped: int

    def __str__(self) -> str:
        groups: dict[str, list[str]] = {}
        for each in sorted(self.served, key=lambda s: (-len(s.backends), s.lowest_opset or 0)):
            groups.setdefault(each.targets, []).append(each.rule)
        served = [
            textwrap.fill(f"{targets}: {', '.join(sorted(names))}", 100, subsequent_indent="    ")
            for targets, names in groups.items()
        ]
        errors = sum(problem.fails for problem in self.problems)
        skipped = f" ({self.skipped} skipped)" if self.skipped else ""
        summary = (
            f"{counted(len(self.served), 'rule')} and {counted(self.examples, 'example')}{skipped} "
            f"checked on {' and '.join(self.backends)}: {counted(errors, 'error')}, "
            f"{counted(len(self.problems) - errors, 'warning')}"
        )
        return "\n\n".join(["\n".join(served), *map(str, self.problems), summary])


def check(
    rules: Sequence[Rule],
    backends: Sequence[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
    operators: Operators | None = None,
    targets: Iterable[Target] = (),
) -> Checked:
    """`backends` default to those installed; `progress` is told rules done and in all.

    `operators` says how to run custom operators, as for the fuzzer. The same rules always give
    the same result.
    """
    installed = [backend_named(name) for name in dict.fromkeys(backends or installed_backends())]
    names = [backend.name for backend in installed]
    problems = list(_static_problems(rules, targets, names))
    explained = {problem.rules[0] for problem in problems if problem.rules}
    for backend in installed:
        backend.module()  # once, for all workers
    spans = {rule.name: rule.span for rule in rules}
    active = tuple(filter(_meets_others, rules))
    tasks = [
        partial(
            _RuleCheck, rule, active if _meets_others(rule) else [rule], spans, names, operators
        )
        for rule in rules
    ]
    finished = itertools.count(1)
    jobs = None if len(rules) >= _LEAST_FOR_WORKERS else 1

    def crashed(index: int) -> NoReturn:
        raise CheckError(f"the runtime crashed while checking {rules[index].name}")

    in_order = run_tasks(
        tasks, crashed, jobs, lambda _: progress and progress(next(finished), len(rules))
    )
    for problem in (problem for done in in_order for problem in done.problems):
        if problem not in problems and (problem.fails or problem.rules[0] not in explained):
            problems.append(problem)
    return Checked(
        not any(problem.fails for problem in problems),
        names,
        sorted(problems, key=lambda problem: (problem.fails, problem.at.file, problem.at.line)),
        [done.served for done in in_order],
        sum(len(rule.examples) for rule in rules),
        sum(done.skipped for done in in_order),
    )


def _problem(kind: str, rules: Iterable[str], message: str, span: Span) -> Problem:
    return Problem(kind, kind not in _WARNINGS, list(rules), message, Pointer.of(span))


def _static_problems(
    rules: Sequence[Rule], targets: Iterable[Target], backends: list[str]
) -> Iterator[Problem]:
    for mistake in (*misspelt_natives(rules, backends), *misspelt_operators(targets, backends)):
        names = (rule.name for rule in rules if rule.definition.contains(mistake.span))
        yield _problem("native", names, mistake.message, mistake.span)
    for rule, original in duplicates(rules):
        message = f"'{rule.name}' repeats '{original.name}' ({original.span})"
        yield _problem("duplicate", [rule.name, original.name], message, rule.span)


def _meets_others(rule: Rule) -> bool:
    """A declaration is no rewrite, and among the ways to legalize a node the target chooses."""
    return not rule.declared and rule.phase != LOWERING_PHASES[-1]


class _RuleCheck:
    """What running one rule shows. It keeps only plain data, which a worker can send back."""

    def __init__(
        self,
        rule: Rule,
        rules: Sequence[Rule],
        spans: Mapping[str, Span],
        backends: list[str],
        operators: Operators | None,
    ) -> None:
        interplay = Interplay(rule, rules, backends)
        self.served = Served(rule.name, interplay.backends, *interplay.opsets())
        self.problems = [
            _problem("loop", names, loop_message(names), spans[names[0]])
            for names in interplay.loops
        ]
        for winner, loser in interplay.ties:
            both = f"'{winner}' and '{loser}' ({spans[loser]}) match at the same node"
            message = f"{both}, and only its name makes '{winner}' win; give one a `priority`"
            self.problems.append(_problem("tie", [loser, winner], message, spans[winner]))
        is_thorough = len(backends) == len(BACKENDS)
        if interplay.cases and not interplay.fires:
            rivals = [name for name, _ in interplay.rivals.most_common()]
            others = " or ".join(f"'{name}' ({spans[name]})" for name in rivals)
            cases = f"in all {counted(interplay.cases, 'generated case')}"
            message = f"'{rule.name}' is shadowed: {cases}, {others} came first"
            self.problems.append(_problem("shadowed", [rule.name, *rivals], message, rule.span))
        elif not interplay.cases and is_thorough:
            message = f"no model could be generated on which '{rule.name}' fires; `fuzz` says why"
            self.problems.append(_problem("idle", [rule.name], message, rule.span))
        problems, self.skipped = example_problems(rule, backends, operators)
        self.problems += problems


def example_problems(
    rule: Rule, backends: Sequence[str], operators: Operators | None = None
) -> tuple[list[Problem], int]:
    """Also counts the lines that only another backend might run."""
    problems, skipped = [], 0
    for example in rule.examples:
        results = {name: check_example(rule, example, name, operators) for name in backends}
        if refuted := {k: each for k, each in results.items() if each.status is Status.REFUTED}:
            problems.append(_example_problem(rule, example, "fails", refuted))
        elif all(each.status is Status.UNSUPPORTED for each in results.values()):
            if len(backends) == len(BACKENDS):
                problems.append(_example_problem(rule, example, "can't be run", results))
            else:
                skipped += 1
    return problems, skipped


def _example_problem(
    rule: Rule, example: Example, verdict: str, results: dict[str, ExampleResult]
) -> Problem:
    line = "example" if example.fires else "reject"
    lines = [f"this {line} of '{rule.name}' {verdict} on {' and '.join(results)}"]
    for backend, result in results.items():
        is_short = len(str(result)) <= _LONGEST_COUNTEREXAMPLE
        lines.append(f"{backend}: {result if is_short else result.reason}")
    return _problem("example", [rule.name], "\n".join(lines), example.span)
