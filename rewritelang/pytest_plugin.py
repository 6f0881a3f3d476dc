"""Makes each rule of a `.rw` file a test. Pytest always imports this, so it imports little."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from rewritelang.errors import RewritelangError

_ON = "collect .rw files, with a test for each rule"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("rewritelang", _ON, "bool", default=False)
    add = parser.getgroup("rewritelang").addoption
    add("--rewritelang", action="store_true", help=_ON)
    add("--rewritelang-examples", type=int, metavar="N", help="models for each rule and backend")
    add("--rewritelang-seed", type=int, default=0, metavar="N", help="the fuzzer's seed")
    add("--rewritelang-backend", action="append", metavar="NAME", help="only onnx, or only fx")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() != ".rw":
        return None
    is_on = parent.config.getoption("rewritelang") or parent.config.getini("rewritelang")
    is_named = parent.session.isinitpath(file_path)
    return RuleFile.from_parent(parent, path=file_path) if is_on or is_named else None


class RuleFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        from rewritelang.lang.compile.loader import rules_from_text
        from rewritelang.lang.syntax.text import read_source

        try:
            source = read_source(self.path)
            rules = rules_from_text(source.text, source.name, self.path)
        except RewritelangError as error:
            raise self.CollectError(str(error)) from None
        for rule in sorted(rules, key=lambda rule: rule.span.start):
            yield RuleTest.from_parent(self, name=rule.name, rule=rule)


class RuleTest(pytest.Item):
    """Runs the rule's `example` and `reject` lines, and then fuzzes it."""

    def __init__(self, *, rule: Any, **node: Any) -> None:
        super().__init__(**node)
        self._rule = rule

    def runtest(self) -> None:
        from rewritelang.backends import BACKENDS, installed_backends
        from rewritelang.check.fuzz import LEAST_EXAMPLES, fuzz_rules
        from rewritelang.errors import CheckError, RuleError
        from rewritelang.tools.lint import example_problems
        from rewritelang.tools.natives import misspelt_natives

        option = self.config.getoption
        backends = list(dict.fromkeys(option("rewritelang_backend") or installed_backends()))
        if mistakes := list(misspelt_natives([self._rule], backends)):
            raise RuleError(mistakes)
        if problems := example_problems(self._rule, backends)[0]:
            raise CheckError("\n\n".join(map(str, problems)))
        examples = option("rewritelang_examples")
        examples = LEAST_EXAMPLES if examples is None else examples
        # Stored failures would make a run depend on earlier ones, and pytest has its own workers.
        report = fuzz_rules(
            [self._rule], backends, examples, option("rewritelang_seed"), 1, remember=False
        )
        if report.untestable and len(backends) < len(BACKENDS):
            pytest.skip(report.results[0].reason)
        report.raise_on_failure()

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, RewritelangError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._rule.span.line - 1, f"rule {self.name}"
