"""What a rule may ask about the data that reaches a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from rewritelang.ir import Unknown, Value, dims

Statistic = Literal["max", "lowest", "highest", "mean", "median", "rms"]

_FEWEST_FOR_A_MEDIAN = 8


class Question(NamedTuple):
    """For each index along `axis`, or with None for the whole tensor."""

    statistic: Statistic
    axis: int | None

    def answer(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Over all the arrays together, in float64."""
        rows = np.concatenate([self._rows(array) for array in arrays])
        if not rows.size:
            raise Unknown("the tensor is empty on these inputs")
        match self.statistic:
            case "max":
                found = np.abs(rows).max(0)
            case "lowest":
                found = rows.min(0)
            case "highest":
                found = rows.max(0)
            case "mean":
                found = rows.mean(0, np.float64)
            case "median":
                # That of a few rows would be those rows themselves, which no other input is like.
                found = np.median(rows, 0) * (len(rows) >= _FEWEST_FOR_A_MEDIAN)
            case "rms":
                found = np.sqrt(np.einsum("ij,ij->j", rows, rows, dtype=np.float64) / len(rows))
        return np.asarray(found[0] if self.axis is None else found, np.float64)

    def _rows(self, array: np.ndarray) -> np.ndarray:
        array = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
        if self.axis is None:
            return array.reshape(-1, 1)
        return np.moveaxis(array, self.axis, -1).reshape(-1, max(array.shape[self.axis], 1))


Observer = Callable[[Value, Question], np.ndarray]


def stand_in(value: Value, question: Question) -> np.ndarray:
    """Where rules are only tested or explained: ordinary data, a little unlike in each channel."""
    channels = 1 if question.axis is None else dims.bounds(value.dims[question.axis])[0]
    spread = 1 + np.arange(channels) % 4 / 4
    sample = np.array([-4, -1, -0.5, 0, 0, 0.5, 1, 1, 4])[:, None] * spread
    return question._replace(axis=question.axis if question.axis is None else 1).answer([sample])
