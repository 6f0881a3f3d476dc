"""Decides whether two runs are equivalent under a rule's assumptions."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from rewritelang.check.fuzz.interpreter import Arrays, Interpreter, Undefined
from rewritelang.check.fuzz.rounding import Reference, epsilon, is_exact, same
from rewritelang.check.fuzz.writing import type_text
from rewritelang.ir import dtypes
from rewritelang.ir.traits import Trait

_DISTURBED_RUNS = 32
# A few runs may miss the rare outcome of a near tie, so a difference that is near gets more.
_NEAR, _MOST_RUNS = 8, 256


@dataclass
class Judge:
    """The tolerance comes from the original alone, so a replacement can't excuse itself.

    `stored` gives the original as the backend keeps it, whose parameters may have fewer digits.
    """

    original: Interpreter
    rewritten: Interpreter
    rounding: bool
    slack: Mapping[Hashable, float]
    stored: Callable[[], Interpreter]

    @np.errstate(all="ignore")
    def difference(self, inputs: Arrays, before: Arrays, after: Arrays) -> str | None:
        """What is wrong with `after`, if anything. May raise `Undefined` or `CannotRun`."""
        if (kinds := list(map(type_text, before))) != list(map(type_text, after)):
            return f"the result was {', '.join(kinds)} and is {', '.join(map(type_text, after))}"
        close = _last_digit_apart if self.rounding else same
        suspects = [~close(a, b) for a, b in zip(before, after)]
        if not any(each.any() for each in suspects):
            return None
        try:
            typed = self.rewritten.as_typed(inputs)
        except Undefined as fault:
            return f"the rewritten model has no defined result: {fault}"
        loose = self.rounding or self._differ_in_kernels_only(inputs, typed)
        reference = Reference(self.original, inputs, self.slack)
        if [each.shape for each in reference.results] != [each.shape for each in before]:
            raise Undefined("the original's shape isn't the specified one")
        for run in range(1, _MOST_RUNS + 1):
            reference.disturb()
            for index, (old, new) in enumerate(zip(before, after) if loose else ()):
                suspects[index] &= ~_within_rounding(reference, index, new, old)
            if not any(each.any() for each in suspects):
                return None
            if run >= _DISTURBED_RUNS and not (loose and _near(reference, suspects, before, after)):
                break
        rewritten = Reference(self.rewritten, inputs, {})
        regrouped = rewritten.overflows and reference.regrouping_may_overflow
        if self.rounding and (reference.overflows or regrouped):
            raise Undefined("it overflows, or would with its factors in another order")
        for index, (old, new) in enumerate(zip(before, after)):
            # Where the runtime departs from the definitions, the rule is held to those.
            departs = ~_within_rounding(reference, index, old, old)
            if (defined := rewritten.results[index]).shape == old.shape:
                suspects[index] &= ~(departs & _within_rounding(reference, index, defined, old))
            if suspects[index].any():
                place = tuple(np.argwhere(suspects[index])[0].tolist())
                return self._message(index, place, old, new)
        return None

    def _differ_in_kernels_only(self, inputs: Arrays, typed: Arrays) -> bool:
        """The same approximate kernel may round otherwise on data that is laid out otherwise."""
        if not _approximate(self.rewritten) <= _approximate(self.original):
            return False
        pairs = zip(self.stored().as_typed(inputs), typed)
        return all(a.shape == b.shape and same(a, b).all() for a, b in pairs)

    def _message(self, index: int, place: tuple[int, ...], old: np.ndarray, new: np.ndarray) -> str:
        where = f"result {index}" if self.original.graph.outputs[1:] else "the result"
        where += f" at {list(place)}" if place else ""
        message = f"{where} was {old[place]!s} and is {new[place]!s}"
        if not self.rounding and _last_digit_apart(old, new, 64)[place]:
            message += "; if that is only rounding, add `assume rounding`"
        return message


def _approximate(interpreter: Interpreter) -> set[str]:
    inexact = (node for node in interpreter.nodes if not is_exact(node))
    free = (n for n in inexact if Trait.CORRECTLY_ROUNDED not in interpreter.backend.traits(n))
    return {node.op.name if node.op else node.kind for node in free}


def _last_digit_apart(before: np.ndarray, after: np.ndarray, units: int = 2) -> np.ndarray:
    eps = units * epsilon(dtypes.from_numpy(before.dtype))
    if not eps:
        return same(before, after)
    return np.array(np.isclose(after.astype(np.float64), before.astype(np.float64), eps, 0, True))


def _near(reference: Reference, suspects: Arrays, before: Arrays, after: Arrays) -> bool:
    return all(
        _within_rounding(reference, index, new, old, _NEAR)[suspect].all()
        for index, (suspect, old, new) in enumerate(zip(suspects, before, after))
    )


def _within_rounding(
    reference: Reference, index: int, result: np.ndarray, before: np.ndarray, times: int = 1
) -> np.ndarray:
    """Whether a result's elements are as near to the float64 ones as rounding allows."""
    bound = times * reference.bound(index, dtypes.from_numpy(before.dtype))
    new, exact = result.astype(np.float64), reference.results[index].astype(np.float64)
    near = (result == reference.results[index]) | ((bound > 0) & (abs(new - exact) <= bound))
    # Which of infinity and NaN comes out depends on the grouping; an infinity's sign doesn't.
    alike = ~np.isfinite(new) & ((new != -exact) | np.isinf(bound))
    return np.where(np.isfinite(exact), near | np.isinf(bound), alike | reference.beyond_float64)
