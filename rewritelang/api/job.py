"""One application of rules to a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rewritelang.api.result import Result
from rewritelang.backends.base import Backend
from rewritelang.compile.rule import Rule
from rewritelang.engine.driver import rewrite


class Job:
    def __init__(self, rules: Sequence[Rule], backend: Backend, source: Any) -> None:
        self.rules, self.backend = rules, backend

    def rewrite(self) -> Result:
        before = self.backend.node_count()
        outcome = rewrite(self.backend, self.rules)
        return Result(
            self.backend,
            dict(outcome.counts.most_common()),
            dict(outcome.cleanups),
            before,
            self.backend.node_count(),
        )
