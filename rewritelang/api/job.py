"""One application of rules to a model, stage by stage, for the library and the command alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewritelang.api.result import Result
from rewritelang.backends import open_model
from rewritelang.collector import collector_paused
from rewritelang.compile.rule import Rule
from rewritelang.engine.change import Change
from rewritelang.engine.driver import rewrite
from rewritelang.engine.run import Options, Outcome

if TYPE_CHECKING:
    from rewritelang.verify import Verifier
    from rewritelang.verify.inputs import Given


class Job:
    """Call `rewrite`, then `finish`. `inputs` are to verify on; None switches verification off."""

    def __init__(
        self,
        rules: Sequence[Rule],
        model: Any,
        inputs: Sequence[Given] | None,
        options: Options,
        **opening: Any,
    ) -> None:
        self.seconds: dict[str, float] = {}
        self.outcome = Outcome()
        self._rules = rules
        self._model = model
        self._options = options
        self._is_converted = opening.get("opset") is not None or opening.get("inline")
        with self._stage("read model"), collector_paused():
            self.backend = open_model(model, **opening)
        self._verifier: Verifier | None = None
        if inputs is not None:
            from rewritelang import verify

            self._verifier = verify.Verifier(self.backend, rules, inputs, options)

    def rewrite(self, observe: Callable[[Change], None] | None = None) -> Result:
        with self._stage("rewrite"), collector_paused():
            before = self.backend.node_count()
            options = replace(self._options, observe=observe)
            self.outcome = rewrite(self.backend, self._rules, options)
            return Result(self._model, self.backend, before, self.outcome)

    def finish(self, result: Result, output: Path | None = None) -> None:
        """Verify the result, and write it only if it is right. Raises `Mismatch`."""
        if output is None:
            self._verify(result, None)
            return
        with self._stage("write"):
            self.backend.save(output, lambda written: self._verify(result, written))
        self.seconds["write"] -= self.seconds.get("verify", 0)

    def _verify(self, result: Result, written: Path | None) -> None:
        if self._verifier is None:
            return
        if not (result.counts or result.cleanups or self._is_converted):
            result.verification = self._verifier.needless()
            return
        # A pickled module opens without the examples that typed it, so perhaps with other inputs.
        is_pickle = written and self.backend.name == "fx" and written.suffix.lower() != ".pt2"
        with self._stage("verify"):
            result.verification = self._verifier.verify(
                self.outcome, None if is_pickle else written
            )

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        if self._options.progress:
            self._options.progress(name, 0, 0)
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start
