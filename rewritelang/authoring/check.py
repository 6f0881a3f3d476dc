"""What can be told of a set of rules without a model of the user's."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rewritelang.authoring.duplicates import duplicates
from rewritelang.authoring.interplay import Interplay
from rewritelang.authoring.natives import misspelt_natives
from rewritelang.authoring.pointer import Pointer
from rewritelang.authoring.wording import Result, counted
from rewritelang.compile.rule import Rule
from rewritelang.engine.run import loop_message
from rewritelang.errors import Span
from rewritelang.fuzz import Operators, Status, check_example, installed_backends
from rewritelang.fuzz.targets import TARGETS, target_named

_WARNINGS = ("duplicate", "shadowed", "idle")


@dataclass(frozen=True)
class Problem:
    """`kind` is native, loop or example, which fail the check, or duplicate, shadowed or idle."""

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
) -> Checked:
    """`backends` default to those installed; `progress` is told rules done and in all.

    `operators` says how to run custom operators, as for the fuzzer. The same rules always give
    the same result.
    """
    names = [target_named(name).name for name in dict.fromkeys(backends or installed_backends())]
    checker = _Checker(rules, names, operators)
    for done, rule in enumerate(rules, 1):
        checker.check(rule)
        if progress:
            progress(done, len(rules))
    problems = sorted(checker.problems, key=lambda p: (p.fails, p.at.file, p.at.line))
    examples = sum(len(rule.examples) for rule in rules)
    ok = not any(problem.fails for problem in problems)
    return Checked(ok, names, problems, checker.served, examples, checker.skipped)


class _Checker:
    def __init__(
        self, rules: Sequence[Rule], backends: list[str], operators: Operators | None
    ) -> None:
        self._rules = {rule.name: rule for rule in rules}
        self._backends = backends
        self._operators = operators
        self.problems: list[Problem] = []
        self.served: list[Served] = []
        self.skipped = 0
        for mistake in misspelt_natives(rules, backends):
            self._report("native", _around(mistake.span, rules), mistake.message, mistake.span)
        for rule, original in duplicates(rules):
            message = f"'{rule.name}' repeats '{original.name}' ({original.span})"
            self._report("duplicate", [rule.name, original.name], message, rule.span)

    def _report(self, kind: str, rules: Iterable[str], message: str, span: Span) -> None:
        problem = Problem(kind, kind not in _WARNINGS, list(rules), message, Pointer.of(span))
        if problem not in self.problems:
            self.problems.append(problem)

    def check(self, rule: Rule) -> None:
        is_reported = any(problem.rules[:1] == [rule.name] for problem in self.problems)
        interplay = Interplay(rule, list(self._rules.values()), self._backends)
        self.served.append(
            Served(rule.name, interplay.backends, *interplay.opsets() or (None,) * 2)
        )
        for names in interplay.loops:
            self._report("loop", names, loop_message(names), self._rules[names[0]].span)
        if not interplay.fires and not is_reported:
            self._report_silence(rule, interplay)
        self._check_examples(rule)

    def _report_silence(self, rule: Rule, interplay: Interplay) -> None:
        if rivals := [name for name, _ in interplay.rivals.most_common()]:
            where = " or ".join(f"'{name}' ({self._rules[name].span})" for name in rivals)
            cases = f"in all {counted(interplay.cases, 'generated case')}"
            message = f"'{rule.name}' is shadowed: {cases}, {where} came first"
            self._report("shadowed", [rule.name, *rivals], message, rule.span)
        elif len(self._backends) == len(TARGETS):
            message = f"no model could be generated on which '{rule.name}' fires; `fuzz` says why"
            self._report("idle", [rule.name], message, rule.span)

    def _check_examples(self, rule: Rule) -> None:
        for example in rule.examples:
            results = {b: check_example(rule, example, b, self._operators) for b in self._backends}
            failed = {b: each for b, each in results.items() if each.status is Status.REFUTED}
            what = "fails"
            if all(each.status is Status.UNSUPPORTED for each in results.values()):
                if len(results) < len(TARGETS):
                    self.skipped += 1
                    continue
                failed, what = results, "can't be run"
            if failed:
                line = "example" if example.fires else "reject"
                message = f"this {line} of '{rule.name}' {what} on {' and '.join(failed)}"
                details = "\n".join(f"{backend}: {each}" for backend, each in failed.items())
                self._report("example", [rule.name], f"{message}\n{details}", example.span)


def _around(span: Span, rules: Iterable[Rule]) -> Iterator[str]:
    for rule in rules:
        if (text := rule.definition) and text.source.name == span.source.name:
            yield from [rule.name] * (text.start <= span.start < text.end)
