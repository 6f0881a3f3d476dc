"""The `fuzz` command's work."""

from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import Any

from rewritelang.api.rules import Rules
from rewritelang.check.fuzz import FuzzReport, installed_backends
from rewritelang.cli.terminal import Terminal


def run_fuzzer(terminal: Terminal, rules: Rules, backends: Sequence[str], **options: Any) -> None:
    backends = list(dict.fromkeys(backends or installed_backends()))
    done, total = count(1), len(rules) * len(backends)
    with terminal.progress() as progress:
        report = rules.fuzz(
            backends=backends, on_result=lambda _: progress("fuzzing", next(done), total), **options
        )
    terminal.show(_text(report), report.to_json, report.ok)


def _text(report: FuzzReport) -> str:
    """Failures come last, where they stay in sight."""
    failures = report.failures
    lines = [*(str(each) for each in report.results if each not in failures), *map(str, failures)]
    lines += [f"error: no backend can test {name}" for name in report.untestable]
    statuses = Counter(each.status for each in report.results).most_common()
    tally = ", ".join(f"{number} {status}" for status, number in statuses)
    fired = sum(each.fired for each in report.results)
    generated = sum(each.generated for each in report.results)
    cases = f"{fired:,} of {generated:,} cases fired"
    lines.append(f"{tally}; {cases} in {report.seconds:.1f} s; repeat with --seed {report.seed}")
    return "\n".join(lines)
