"""Builds whole models from choices, and searches for the best that keeps to the budget."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from rewritelang.check.budget.ladder import Choice, Ladder, cost_of, gain_of
from rewritelang.check.budget.samples import Samples
from rewritelang.check.error import output_error
from rewritelang.check.verify.isolation import supervised
from rewritelang.ir.backend import Backend
from rewritelang.ir.semantics import CannotRun, Runner

MOST_TRIALS = 6
_AIM = 0.9  # of the budget, since other inputs give a somewhat other error
_WORTH_A_TRIAL = 0.02  # of what is gained so far, or of what remains if that is less
_SHORT = 0.95  # of the allowance that would just do, by the last trial
_AFTER_INFINITY = 0.3


class Trial(NamedTuple):
    """`error` is on the inputs to choose on, and `worst` on all. `seconds` is a single reading."""

    choice: Choice
    error: float
    worst: float
    seconds: float
    bytes: int


def tried(choice: Choice, backend: Backend, samples: Samples) -> tuple[Trial, Runner | None]:
    """With the runner, unless the model fails."""
    errors, seconds, size = {}, {}, backend.weight_bytes()
    try:
        plain = backend.runner(tuned=True)
        run = supervised(lambda: plain)
        for case in (*samples.choosing, *samples.whole, *samples.held_out):
            if id(case) not in errors:
                start, outputs = time.process_time(), run(case.inputs)
                seconds[id(case)] = time.process_time() - start
                errors[id(case)] = output_error(case.expected, outputs)
    except CannotRun:
        return Trial(choice, math.inf, math.inf, math.inf, size), None
    error = max(errors[id(case)] for case in samples.choosing)
    total = sum(seconds[id(case)] for case in samples.whole)
    return Trial(choice, error, max(errors.values()), total, size), plain


class Search:
    """`base` is the model that takes no form. `attempt` builds and measures another."""

    def __init__(
        self,
        ladder: Ladder,
        base: Trial,
        budget: float,
        attempt: Callable[[Choice], Trial],
        remaining: Callable[[Trial], float],
    ) -> None:
        self._ladder = ladder
        self._base = base
        self._budget = budget
        self._attempt = attempt
        self._remaining = remaining
        self.trials: list[Trial] = []
        self.consulted_held_out = False

    def best(self) -> Trial:
        """The held-out inputs have a say only if they refuse what was chosen without them."""
        best = self._best_by(lambda trial: trial.error / _AIM)
        if best.choice and best.worst > self._budget:
            self.consulted_held_out = True
            best = self._best_by(lambda trial: max(trial.error / _AIM, trial.worst), best)
        return best

    def _best_by(self, error_of: Callable[[Trial], float], last: Trial | None = None) -> Trial:
        """Squared errors about add up, so each trial tells the scale of the estimates."""
        spent = error_of(self._base) ** 2
        room, left = self._budget**2 - spent, MOST_TRIALS
        while True:
            passed = [trial for trial in self.trials if error_of(trial) <= self._budget]
            failed = [cost_of(trial.choice) for trial in self.trials if trial not in passed]
            best = max(passed, key=lambda trial: gain_of(trial.choice), default=self._base)
            allowance = room * _AIM**2
            if last is not None:
                found = max(error_of(last) ** 2 - spent, 1e-30)
                scale = room / found if found < math.inf else _AFTER_INFINITY
                # Each failure leaves more to spare, so that the search ends on one that passes.
                allowance = cost_of(last.choice) * scale * _SHORT ** (2 ** len(failed))
            choice = self._ladder.within(min([allowance, *(_SHORT * cost for cost in failed)]))
            gained = gain_of(best.choice)
            is_better = gain_of(choice) - gained > _WORTH_A_TRIAL * min(
                self._remaining(best), gained
            )
            if not (left and is_better) or any(choice == trial.choice for trial in self.trials):
                return best
            self.trials.append(last := self._attempt(choice))
            left -= 1
