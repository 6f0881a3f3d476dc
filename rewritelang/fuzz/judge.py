"""Decides whether two runs are equivalent under a rule's assumptions."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np

from rewritelang.fuzz.interpreter import Arrays, Interpreter, Undefined, Unspecified
from rewritelang.fuzz.rounding import CORRECTLY_ROUNDED, MARGIN, Reference, epsilon, is_exact
from rewritelang.fuzz.writing import number_text, type_text
from rewritelang.graph import dtypes

_DISTURBED_RUNS = 32


class Judge:
    """Elements on which the original itself strays from the reference aren't judged.

    There the runtime does something that no specification promises, so a rule needn't keep it.
    """

    def __init__(
        self,
        original: Interpreter,
        rewritten: Interpreter,
        rounding: bool,
        slack: Mapping[Hashable, float],
    ) -> None:
        self._original = original
        self._rewritten = rewritten
        self._rounding = rounding
        self._slack = slack

    def difference(self, inputs: Arrays, before: Arrays, after: Arrays) -> str | None:
        """What is wrong with `after`, if anything. May raise `Undefined` or `CannotRun`."""
        if (kinds := list(map(type_text, before))) != list(map(type_text, after)):
            return f"the result was {', '.join(kinds)} and is {', '.join(map(type_text, after))}"
        suspects = [~_same(a, b) for a, b in zip(before, after)]
        if not any(each.any() for each in suspects):
            return None
        try:
            typed = self._rewritten.as_typed(inputs)
        except Unspecified:
            raise
        except Undefined as fault:
            return f"the rewritten model has no defined result: {fault}"
        loose = self._rounding or self._differ_in_kernels_only(inputs, typed)
        values = [v for node in self._original.nodes for v in (*node.operands(), *node.outputs)]
        coarsest = max(epsilon(value.dtype) for value in values)
        reference = Reference(self._original, inputs, self._slack, coarsest)
        references = [reference]
        if loose:
            references.append(Reference(self._rewritten, inputs, {}, coarsest))
        for _ in range(_DISTURBED_RUNS):
            for each in references:
                each.disturb()
            if loose:
                for index, pair in enumerate(zip(before, after)):
                    suspects[index] &= ~_within_rounding(references, index, *pair)
                if not any(each.any() for each in suspects):
                    return None
        for index, (old, new) in enumerate(zip(before, after)):
            wrong = suspects[index] & _agrees(reference, index, old)
            if wrong.any():
                return self._message(index, tuple(np.argwhere(wrong)[0].tolist()), old, new)
        return None

    def _differ_in_kernels_only(self, inputs: Arrays, typed: Arrays) -> bool:
        """The same approximate kernel may round otherwise on data that is laid out otherwise."""
        if not _approximate(self._rewritten) <= _approximate(self._original):
            return False
        pairs = zip(self._original.as_typed(inputs), typed)
        return all(a.shape == b.shape and _same(a, b).all() for a, b in pairs)

    def _message(self, index: int, place: tuple[int, ...], old: np.ndarray, new: np.ndarray) -> str:
        where = f"result {index}" if self._original.graph.outputs[1:] else "the result"
        where += f" at {list(place)}" if place else ""
        message = f"{where} was {number_text(old[place])} and is {number_text(new[place])}"
        if not self._rounding and old.dtype.kind == "f":
            close = np.isclose(old[place], new[place], 64 * np.finfo(old.dtype).eps, 0)
            message += "; if that is only rounding, add `assume rounding`" * bool(close)
        return message


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.array((a == b) | ((a != a) & (b != b)))


def _approximate(interpreter: Interpreter) -> set[str]:
    inexact = (node for node in interpreter.nodes if not is_exact(node))
    return {node.op.name if node.op else node.kind for node in inexact} - {*CORRECTLY_ROUNDED}


def _bound(references: list[Reference], index: int, like: np.ndarray) -> np.ndarray:
    exact = references[0].results[index].astype(np.float64)
    spreads = [each.spread[index] for each in references if each.spread[index].shape == exact.shape]
    own = epsilon(dtypes.from_numpy(like.dtype)) * np.where(np.isfinite(exact), abs(exact), 0)
    return MARGIN * sum(spreads) + 2 * own


def _within_rounding(
    references: list[Reference], index: int, before: np.ndarray, after: np.ndarray
) -> np.ndarray:
    exact = references[0].results[index]
    if exact.shape != before.shape:
        raise Undefined("the original's shape isn't the specified one")
    with np.errstate(all="ignore"):
        bound = _bound(references, index, before)
        new = after.astype(np.float64)
        near = (bound > 0) & ((abs(new - exact) <= bound) | (abs(new - before) <= bound))
    stays_infinite = ~np.isfinite(new) | references[0].out_of_range
    return np.isinf(bound) | np.where(np.isfinite(exact), near, stays_infinite)


def _agrees(reference: Reference, index: int, before: np.ndarray) -> np.ndarray:
    exact = reference.results[index]
    if exact.shape != before.shape:
        return np.zeros(before.shape, bool)
    with np.errstate(all="ignore"):
        bound = _bound([reference], index, before)
        near = (before == exact) | ((bound > 0) & (abs(before.astype(np.float64) - exact) <= bound))
    return np.isinf(bound) | np.where(np.isfinite(exact), near, ~np.isfinite(before))
