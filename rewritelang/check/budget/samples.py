"""Divides the inputs into those to choose on and those that play no part in the choice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rewritelang.check.error import output_error
from rewritelang.check.verify.inputs import Arrays
from rewritelang.check.verify.whole import Case
from rewritelang.ir import Value, dims
from rewritelang.ir.semantics import CannotRun, Runner

_HELD_OUT = slice(1, None, 3)
_SAME_OUTPUTS = 1e-2  # room for a quantizer that reads the whole batch


@dataclass(frozen=True)
class Samples:
    """`whole` are the cases that the choice draws on, at the sizes in which they came.

    `has_rows` says that the first of `choosing` is a batch that may be cut further.
    """

    choosing: list[Case]
    held_out: list[Case]
    whole: list[Case]
    has_rows: bool = False


def divided(cases: Sequence[Case], inputs: Sequence[Value], run: Runner) -> Samples:
    """Every third row of each batch is held out, or without batches every third case."""
    cases = [cases[place] for place in _distinct([case.inputs for case in cases])]
    halves = [_by_rows(case, inputs, run) for case in cases]
    if any(halves):
        choosing = [pair[0] if pair else case for pair, case in zip(halves, cases)]
        return Samples(choosing, [pair[1] for pair in halves if pair], cases, bool(halves[0]))
    held_out = cases[_HELD_OUT]
    del cases[_HELD_OUT]
    return Samples(cases, held_out, cases)


def row_count(arrays: Arrays, inputs: Sequence[Value]) -> int:
    """The size that all dynamic first axes share, or else 1."""
    sizes = {len(array) for array, value in zip(arrays, inputs) if _has_rows(value)}
    return sizes.pop() if len(sizes) == 1 else 1


def fewest_rows(inputs: Sequence[Value]) -> int:
    """The result may rely on a bound that --size gave."""
    return max([1, *(int(dims.bounds(value.dims[0])[0]) for value in inputs if _has_rows(value))])


def rows_of(arrays: Arrays, inputs: Sequence[Value], rows: Sequence[int]) -> Arrays:
    return [a[list(rows)] if _has_rows(value) else a for a, value in zip(arrays, inputs)]


def _has_rows(value: Value) -> bool:
    return bool(value.shape) and not isinstance(value.dims[0], int)


def _distinct(samples: Sequence[Arrays]) -> list[int]:
    """The places of the first of each, since a repeated sample is no unseen one."""
    first: dict[tuple, int] = {}
    for place, arrays in enumerate(samples):
        plain = (np.asarray(each) + 0 for each in arrays)  # without negative zeros
        first.setdefault(tuple(hash(each.tobytes()) for each in plain), place)
    return list(first.values())


def _by_rows(case: Case, inputs: Sequence[Value], run: Runner) -> tuple[Case, Case] | None:
    """Only if the rows prove to be samples: on their own, they give their part of the outputs."""
    count = row_count(case.inputs, inputs)
    rows = _distinct([rows_of(case.inputs, inputs, [row]) for row in range(count)])
    if len(held_out := rows[_HELD_OUT]) < fewest_rows(inputs):
        return None
    del rows[_HELD_OUT]
    parts = []
    for part in (rows, held_out):
        arrays = rows_of(case.inputs, inputs, part)
        try:
            outputs = run(arrays)
        except CannotRun:
            return None
        batched = [
            (whole[part], own)
            for whole, own in zip(case.expected, outputs)
            if isinstance(whole, np.ndarray) and whole.shape[:1] == (count,)
        ]
        if not batched or any(output_error(*pair) > _SAME_OUTPUTS for pair in batched):
            return None
        parts.append(Case(case.source, arrays, outputs))
    return parts[0], parts[1]
