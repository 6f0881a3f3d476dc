"""Measures speed in processor time, which other work on the machine disturbs least."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from rewritelang.check.verify.inputs import Arrays
from rewritelang.ir.semantics import Runner

_LEAST_ROUNDS = 3
_MOST_ROUNDS = 30
_LEAST_READING = 5e-4  # seconds; a run that is shorter is repeated


def seconds(contestants: Sequence[tuple[Runner, Sequence[Arrays]]], effort: float) -> list[float]:
    """The least time that each runner takes for all its inputs. They take turns, for about
    `effort` seconds each."""
    best = [math.inf] * len(contestants)
    start = time.process_time()
    for done in range(_MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and time.process_time() - start > effort * len(contestants):
            break
        best = [min(least, _reading(*each)) for least, each in zip(best, contestants)]
    return best


def _reading(run: Runner, cases: Sequence[Arrays]) -> float:
    start, count = time.process_time(), 0
    while (elapsed := time.process_time() - start) < _LEAST_READING or not count:
        for arrays in cases:
            run(arrays)
        count += 1
    return elapsed / count
