"""The `apply` command's work."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewritelang.api.job import Job
from rewritelang.api.opening import BORDER_OPTIONS, Size
from rewritelang.api.outputs import check_output, check_writable, default_output
from rewritelang.api.result import Result
from rewritelang.api.rules import Rules
from rewritelang.backends import backend_name
from rewritelang.check.verdicts import Verdict
from rewritelang.cli.expectations import ExpectedRule, ForbiddenOperators
from rewritelang.cli.terminal import Terminal
from rewritelang.errors import CheckError, InputError
from rewritelang.rewrite.run import Options
from rewritelang.rewrite.wording import table

if TYPE_CHECKING:
    from rewritelang.tools.report.record import Recorder

_OPENING = ("opset", "inline", "training", "trust", *BORDER_OPTIONS)


@dataclass
class Application:
    """The command's options, by name."""

    model: str
    output: Path | None
    dry_run: bool
    no_verify: bool
    inputs: Sequence[Path]
    timeout: int | None
    opset: int | None
    inline: bool
    sizes: dict[str, Size]
    shapes: dict[str, list[int | None]]
    cut_from: Sequence[str]
    cut_to: Sequence[str]
    rename: dict[str, str]
    training: bool
    trust: bool
    allow_quantization_noise: bool
    max_error: float | None
    smallest: bool
    expect: Sequence[str]
    forbid: Sequence[str]
    report: Path | None
    profile: bool

    def run(self, terminal: Terminal, load_rules: Callable[[], Rules]) -> None:
        output = self._checked_output()
        start = time.perf_counter()
        rules = load_rules()
        seconds = {"load rules": time.perf_counter() - start}
        expected = [ExpectedRule(text, rules) for text in self.expect]
        with terminal.progress() as progress:
            inputs = None if self.no_verify else self.inputs
            options = Options(
                progress=progress,
                profile=self.profile,
                allow_quantization_noise=self.allow_quantization_noise,
                max_error=self.max_error,
                target=rules.target,
            )
            opening = {name: getattr(self, name) for name in _OPENING}
            job = Job(
                rules.active, self.model, inputs, options, self.timeout, self.smallest, **opening
            )
            gc.freeze()  # no collection need visit the model, which lives to the end
            with job:
                result = self._work(job, expected, output)
        lines = [str(result), f"Wrote {output}" if output else "Wrote no model: a dry run."]
        lines += [f"Wrote {self.report}"] if self.report else []
        extras: dict[str, Any] = {"output": output and str(output)}
        if self.profile:
            extras["profile"] = profile = _profile(job, seconds)
            lines.insert(0, _profile_text(profile))
        terminal.show("\n".join(lines), lambda: {"model": self.model} | result.to_json() | extras)

    def _checked_output(self) -> Path | None:
        """Also refuses the other mistakes that show before any work."""
        backend_name(self.model)
        if self.inputs and self.no_verify:
            raise InputError("--inputs are only used to verify, which --no-verify switches off")
        if self.report:
            check_writable(self.report)
            if self.report.suffix.lower() not in (".html", ".htm"):
                raise InputError(
                    f"the report is a web page, so its name ends in .html: {self.report}"
                )
        if self.dry_run:
            return None
        output = self.output or default_output(self.model)
        check_output(output, self.model)
        return output

    def _work(self, job: Job, expected: Sequence[ExpectedRule], output: Path | None) -> Result:
        forbidden = ForbiddenOperators(self.forbid, job.backend)
        recorder = self._recorder(job)
        result = job.rewrite(recorder)
        if recorder:
            recorder.approximation = result.approximation
        unmet = [failure for each in expected for failure in each.failures(result.counts)]
        if unmet := [*unmet, *forbidden.failures()]:
            self._write_report(recorder, Verdict.NOTHING, "\n".join(unmet))
            raise CheckError("\nerror: ".join(unmet))
        try:
            job.finish(result, output)
        except CheckError as error:
            self._write_report(recorder, Verdict.FAILED, str(error))
            raise
        found = result.verification
        text = "\n".join([*(found.lines() if found else ()), *result.remarks])
        self._write_report(recorder, found.verdict if found else Verdict.NOTHING, text)
        return result

    def _recorder(self, job: Job) -> Recorder | None:
        if self.report is None:
            return None
        from rewritelang.tools.report.record import Recorder

        return Recorder(job.backend)

    def _write_report(self, recorder: Recorder | None, verdict: Verdict, text: str) -> None:
        if recorder and self.report:
            from rewritelang.tools.report.page import write_page

            write_page(recorder.report(Path(self.model).name, verdict, text), self.report)


def _profile(job: Job, seconds: dict[str, float]) -> dict[str, Any]:
    outcome = job.outcome
    slowest = sorted(outcome.seconds, key=lambda name: -outcome.seconds[name])
    return {
        "stages": seconds | job.seconds,
        "phases": outcome.phase_seconds,
        "rules": {
            name: {
                "seconds": outcome.seconds[name],
                "tries": outcome.attempts[name],
                "hits": outcome.counts[name],
            }
            for name in slowest
        },
    }


def _profile_text(profile: dict[str, Any]) -> str:
    stages: list[tuple] = [("Stage", "ms")]
    for stage, seconds in profile["stages"].items():
        phases = profile["phases"] if stage == "rewrite" else {}
        stages.append((stage, round(seconds * 1000)))
        stages += [(f"  {phase}", round(part * 1000)) for phase, part in phases.items()]
    rules: list[tuple] = [("Rule", "ms", "tries", "hits")]
    for name, each in profile["rules"].items():
        rules.append((name, round(each["seconds"] * 1000), each["tries"], each["hits"]))
    return f"{table(stages)}\n\n{table(rules)}\n"
