"""Holds a rule that says `assume close(e)` to its bound."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from rewritelang.check.error import output_error
from rewritelang.check.fuzz.interpreter import Arrays
from rewritelang.check.fuzz.rounding import epsilon
from rewritelang.check.fuzz.writing import type_text
from rewritelang.ir import Node, dtypes

# The error of a few elements is chance, so runs are pooled until each result has this many.
_POOLED_ELEMENTS = 512
_LEAST_ELEMENTS = 32
_DEVIATIONS = 6
MOST_POOLED_RUNS = 128
_ROUNDINGS = 2  # that either side may add to the bound


def lost_finiteness(
    nodes: Iterable[Node], inputs: Arrays, before: Arrays, after: Arrays
) -> str | None:
    """What holds on any data whose squares fit the floats that the rewritten `nodes` use."""
    if (kinds := list(map(type_text, before))) != list(map(type_text, after)):
        return f"the result was {', '.join(kinds)} and is {', '.join(map(type_text, after))}"
    used = {value.dtype for node in nodes for value in (*node.operands(), *node.outputs)}
    limit = math.sqrt(min(dtypes.limits(each)[1] for each in {"f64", *used} & {*dtypes.FLOATS}))
    if not all((abs(each.astype(np.float64)) <= limit).all() for each in inputs):
        return None
    for old, new in zip(before, after):
        if (dtype := dtypes.from_numpy(old.dtype)) not in dtypes.FLOATS:
            continue
        # Rounding alone may take the very largest numbers beyond the range.
        largest = dtypes.limits(dtype)[1] * (1 - _ROUNDINGS * epsilon(dtype))
        if (lost := (abs(old.astype(np.float64)) < largest) & ~np.isfinite(new)).any():
            place = tuple(np.argwhere(lost)[0].tolist())
            return f"a result was {old[place]!s} and is {new[place]!s}"
    return None


def suffice(bound: float, inputs: Arrays, runs: Sequence[tuple[Arrays, Arrays]]) -> bool:
    """Fewer elements do if their error is further below the bound than chance would put it."""
    results = runs[0][0]
    # Results that follow from a few inputs share their chance.
    sizes = [sum(each.size for each in inputs), *(each.size for each in results)]
    elements = len(runs) * min(filter(None, sizes), default=math.inf)
    if elements >= _POOLED_ELEMENTS:
        return True
    are_floats = all(dtypes.from_numpy(each.dtype) in dtypes.FLOATS for each in results)
    if elements < _LEAST_ELEMENTS or len(runs).bit_count() > 1 or not are_floats:
        return False
    return not excess(bound / (1 + _DEVIATIONS / math.sqrt(elements)), runs)


def excess(bound: float, runs: Sequence[tuple[Arrays, Arrays]]) -> str | None:
    """Why these results, before and after, are too far apart for the bound."""
    before, after = (
        [np.concatenate([run[side][index].ravel() for run in runs]) for index in range(len(kept))]
        for side, kept in enumerate(runs[0])
    )
    for old, new in zip(before, after):
        finite = np.isfinite(old)
        measured = output_error(old[finite], new[finite])
        if measured > bound + _ROUNDINGS * epsilon(dtypes.from_numpy(old.dtype)):
            return (
                f"on ordinary data like this the error is {measured:.2g}, over {old.size} "
                f"elements, but the rule assumes close({bound:g})"
            )
    return None
