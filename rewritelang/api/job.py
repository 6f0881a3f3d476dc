"""One application of rules to a model, stage by stage, for the library and the command alike."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewritelang.api.opening import BORDER_OPTIONS, open_model
from rewritelang.api.result import Result
from rewritelang.api.targets import require_operators_for
from rewritelang.errors import InputError, RuleError, printable
from rewritelang.ir.backend import Backend
from rewritelang.ir.semantics import Runner
from rewritelang.lang.compile.rule import Rule
from rewritelang.lang.compile.target import Target
from rewritelang.rewrite.border import BorderEditor
from rewritelang.rewrite.change import Change
from rewritelang.rewrite.contradictions import require_consistent_sizes
from rewritelang.rewrite.declared import declare, stands_in
from rewritelang.rewrite.driver import rewrite
from rewritelang.rewrite.run import Options, Outcome
from rewritelang.rewrite.sites import all_nodes
from rewritelang.rewrite.targets.leftovers import TargetMissed, leftovers
from rewritelang.threads import graph_work

if TYPE_CHECKING:
    from rewritelang.check.budget.findings import Approximation
    from rewritelang.check.verify.inputs import Given
    from rewritelang.check.verify.isolation import Task


class Job(ExitStack):
    """Within `with`, call `rewrite`, then `finish`.

    `inputs` are to verify on; None switches verification off. `opening` is for `open_model`.
    """

    def __init__(
        self,
        rules: Sequence[Rule],
        model: Any,
        inputs: Sequence[Given] | None,
        options: Options,
        timeout: float | None = None,
        smallest: bool = False,
        **opening: Any,
    ) -> None:
        super().__init__()
        check_budget(options.max_error, verifies=inputs is not None)
        if smallest and options.max_error is None:
            raise InputError("--smallest says how to spend an error budget; give --max-error too")
        self.seconds: dict[str, float] = {}
        self.outcome = Outcome()
        self._rules = rules
        self._model = model
        self._options = options
        self._timeout = timeout
        opening["target"] = options.target
        if any(rule.edits_border for rule in rules):
            opening["adapt"] = self._with_rules_border
        self._opening: Any = opening
        self._border: BorderEditor | None = None
        self._smallest = smallest
        self._held_out = 0
        self._started: Task | None = None
        with self._stage("read model"), graph_work():
            self.backend = self._open(model, **opening)
            if options.target:
                require_operators_for(self.backend.name, options.target)
            self._given = None
            if inputs is not None:  # read now, so that unusable ones are refused at once
                from rewritelang.api.feeding import arrays_for

                self._given = [arrays_for(each, self.backend, model, opening) for each in inputs]
                self._nodes = [node for _, node in all_nodes(self.backend)]

    def _open(self, model: Any, **opening: Any) -> Backend:
        backend = open_model(model, **opening)
        declare(backend, self._rules)
        return backend

    def _with_rules_border(self, backend: Backend) -> Backend:
        declare(backend, self._rules)
        editor = BorderEditor(backend, target=self._options.target)
        editor.apply_all(self._rules)
        self._border = self._border or editor
        return editor.opened()

    def rewrite(self, observe: Callable[[Change], None] | None = None) -> Result:
        approximation = None if self._options.max_error is None else self._choose()
        with self._stage("rewrite"), graph_work():
            self._start_original()
            before = self.backend.node_count()
            options = replace(self._options, observe=observe)
            self.outcome = rewrite(self.backend, self._rules, options)
            if self._opening.get("sizes") or self._opening.get("shapes"):
                require_consistent_sizes(self.backend, self._unpinned)
            if options.target:
                self._require_fit(options.target)
            result = Result(self._model, self.backend, before, self.outcome, self._border)
        fired = (rule for rule in self._rules if rule.name in self.outcome.counts)
        if bold := [r.name for r in fired if r.phase == "legalize" and "finite" in r.assumptions]:
            names = ", ".join(bold)
            risk = "an infinity or a NaN, even one that the original never uses, spoils the result"
            result.remarks.append(f"The target has no exact way. With {names}, {risk}.")
        result.approximation = approximation
        return result

    def _start_original(self) -> None:
        if self._given is not None:
            from rewritelang.check.verify.whole import head_start

            task = head_start(self.backend, self._given, self._nodes, self._timeout)
            self._started = task and self.enter_context(task)

    def _choose(self) -> Approximation | None:
        """Spends the error budget, and sets the run up to carry that out."""
        from rewritelang.check.budget.chooser import decide, deferring, has_choices

        if self._given is None or not has_choices(self._rules):
            return None
        with self._stage("choose"):
            run = self.backend, self._rules, self._options, self._given
            if (decision := decide(*run, self._smallest, self._timeout)) is None:
                return None
        self._rules = deferring(self._rules, decision.deferred)
        self._options = replace(self._options, choose=decision.selection)
        self._given, self._held_out = decision.whole + decision.held_out, len(decision.held_out)
        return decision.findings

    def _require_fit(self, target: Target) -> None:
        if left := leftovers(self.backend, target, self.outcome.obstacles):
            from rewritelang.tools.natives import misspelt_operators

            if mistakes := list(misspelt_operators([target], [self.backend.name])):
                raise RuleError(mistakes)
            raise TargetMissed(target.name, left)

    def _unpinned(self) -> Backend:
        return open_model(self._model, **self._opening | dict.fromkeys(["sizes", "shapes"]))

    def finish(self, result: Result, output: Path | None = None) -> None:
        """Verify the result, and write it only if it is right. Raises `Mismatch`."""
        if output is None:
            self._verify(result, None)
            return
        with self._stage("write"):
            self.backend.save(output, lambda written: self._verify(result, written))
        self.seconds["write"] -= self.seconds.get("verify", 0)

    def _verify(self, result: Result, written: Path | None) -> None:
        if self._given is None:
            return
        from rewritelang.check.verify import Mismatch, Verifier

        # An ONNX model is exported just as it is run, but with all its weights in memory.
        is_as_run = self.backend.name == "onnx" and self._options.target is None
        shipped = written or (None if is_as_run else result.model)
        plain: Any = self._opening | {"opset": None, "inline": False, "target": None, "trust": True}

        def runner() -> Runner:
            # A runtime's optimizer picks the integer kernels, so it has a part in their error.
            tuned = self._options.choose is not None
            if shipped is None:
                return self.backend.runner(tuned=tuned)
            try:
                as_written = plain | dict.fromkeys([*BORDER_OPTIONS, "adapt"])
                return self._open(shipped, **as_written).runner(True, tuned)
            except InputError as error:
                raise Mismatch(f"no rule is to blame, but the result won't open: {error}") from None

        is_converted = self._opening.get("opset") is not None or self._opening.get("inline")
        unconverted = partial(self._open, self._model, **plain) if is_converted else None
        whole: Any = self._opening | {"inline": True}
        inlined = partial(open_model, self._model, **whole)
        run = self.backend, self._nodes, self._rules, self._options, self.outcome
        verifier = Verifier(*run, runner, unconverted, inlined, self._held_out)
        with self._stage("verify"):
            found = verifier.verify(self._given, self._timeout, self._started)
        result.verification = replace(found, written_file=bool(written and found.runs))
        kinds = {node.kind for node in self._nodes} | result.operators.keys()
        if declared := sorted(kind for kind in kinds if stands_in(self.backend, kind)):
            names = printable(", ".join(declared))
            result.remarks.append(f"With no kernel here, these were run as declared: {names}")

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        if self._options.progress:
            self._options.progress(name, 0, 0)
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start


def check_budget(max_error: Any, verifies: bool) -> None:
    if max_error is None:
        return
    if not (isinstance(max_error, Real) and 0 <= float(max_error) < math.inf):
        raise InputError(f"--max-error is a number from 0 up, such as 0.05, not {max_error!r}")
    if not verifies:
        raise InputError("--max-error is measured by verification, which is switched off")


def listed_inputs(inputs: Given | Sequence[Given]) -> list[Given]:
    given = [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else list(inputs)
    if not all(isinstance(each, str | os.PathLike | Mapping) for each in given):
        raise InputError("inputs are a dict of arrays by name, an .npz file or a list of those")
    return given
