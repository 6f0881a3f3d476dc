"""How far two lists of outputs are apart."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from rewritelang.ir import TensorType, dtypes

# Some hundred roundings of float32, but only a few of the half precisions. float64 allows for
# parameters that ONNX stores in float32.
TOLERANCES = {"f64": 1e-6, "f32": 1e-4, "f16": 8e-3, "bf16": 6e-2}
_LEAST_MASK_FILL = 64
_MASK_LEVELS = 3  # masks that are added up give several


class Difference(NamedTuple):
    """`deviation` is the worst element's, and infinite where it has no size; `mean` is over all.

    An `excess` over 1 is too much.
    """

    deviation: float = 0.0
    excess: float = 0.0
    detail: str = ""
    mean: float = 0.0

    @property
    def agrees(self) -> bool:
        return self.excess <= 1


def type_of(array: np.ndarray) -> TensorType:
    return TensorType(dtypes.from_numpy(array.dtype), array.shape)


def is_float(array: np.ndarray) -> bool:
    return type_of(array).dtype in dtypes.FLOATS


def flattened(output: Any) -> list[np.ndarray]:
    """ONNX also has sequences, maps and optional outputs."""
    if isinstance(output, dict):
        return [np.array(list(output)), np.array(list(output.values()), np.float32)]
    if isinstance(output, list | tuple):
        return [array for part in output for array in flattened(part)]
    return [] if output is None else [np.asarray(output)]


def telling(outputs: Sequence[Any]) -> list[bool]:
    """For each output, whether it has a number; beside floats, all the others count as one.

    One that is empty or NaN throughout would agree with nearly anything.
    """
    outputs = flattened(outputs)
    floats = [bool(np.isfinite(array).any()) for array in outputs if is_float(array)]
    others = [bool(array.size) for array in outputs if not is_float(array)]
    return [*floats, any(floats) and all(others)] if floats and others else floats or others


def differences(
    expected: Sequence[np.ndarray],
    found: Sequence[np.ndarray],
    assumptions: Collection[str] = (),
    tolerance: float | None = None,
) -> list[Difference]:
    """One for each output. `tolerance` takes the place of that of the outputs' own dtypes."""
    expected, found = flattened(expected), flattened(found)
    if len(expected) != len(found):
        return [_unmeasurable(f"has {len(found)} tensors instead of {len(expected)}")]
    return [_compare(a, b, assumptions, tolerance) for a, b in zip(expected, found)]


def compare(
    expected: Sequence[np.ndarray],
    found: Sequence[np.ndarray],
    assumptions: Collection[str] = (),
    tolerance: float | None = None,
) -> Difference:
    """The worst output's difference."""
    each = differences(expected, found, assumptions, tolerance) or [Difference()]
    place, worst = max(enumerate(each), key=lambda pair: pair[1].excess)
    name = f"output {place}" if each[1:] else "the output"
    return worst._replace(deviation=max(d.deviation for d in each), detail=f"{name} {worst.detail}")


def _unmeasurable(detail: str) -> Difference:
    return Difference(math.inf, math.inf, detail, math.inf)


def _compare(
    expected: np.ndarray, found: np.ndarray, assumptions: Collection[str], tolerance: float | None
) -> Difference:
    kind = type_of(expected)
    if kind != type_of(found):
        return _unmeasurable(f"is {type_of(found)} instead of {kind}")
    differs = np.ravel((expected != found) & ((expected == expected) | (found == found)))
    if not differs.any():
        return Difference()

    def element(place: int) -> str:
        at = f" at {list(map(int, np.unravel_index(place, found.shape)))}" if found.ndim else ""
        return f"has {found.flat[place]!s}{at} instead of {expected.flat[place]!s}"

    if expected.dtype.kind == "c":
        parts = (np.stack([array.real, array.imag], -1) for array in (expected, found))
        return _compare(next(parts), next(parts), assumptions, tolerance)
    if kind.dtype not in dtypes.FLOATS:
        return _unmeasurable(element(int(differs.argmax())))
    wide = np.promote_types(expected.dtype, np.float32)
    a, b = expected.astype(wide, copy=False).ravel(), found.astype(wide, copy=False).ravel()
    finite_a, finite_b = np.isfinite(a), np.isfinite(b)
    if "finite" in assumptions:
        differs &= finite_a
    elif "rounding" in assumptions:
        differs &= finite_a | finite_b
    if (broken := differs & ~(finite_a & finite_b)).any():
        return _unmeasurable(element(int(broken.argmax())))
    errors = _relative_errors(a, b, differs, dtypes.LEAST_NORMAL[kind.dtype])
    worst = int(errors.argmax())
    deviation = float(errors[worst])
    allowed = TOLERANCES[kind.dtype] if tolerance is None else tolerance
    excess = deviation / allowed if allowed else math.inf if deviation else 0.0
    return Difference(deviation, excess, element(worst), float(errors.mean()))


def _relative_errors(
    a: np.ndarray, b: np.ndarray, differs: np.ndarray, least_normal: float
) -> np.ndarray:
    """Relative to the element plus a typical one: a sum near zero carries its terms' errors.

    Below the least normal number, a rounding is as large as it is there.
    """
    magnitudes = np.abs(a)
    ordinary = np.isfinite(a)
    for _ in range(_MASK_LEVELS):  # a mask's fill says nothing about the other elements
        if (largest := magnitudes.max(where=ordinary, initial=0)) < _LEAST_MASK_FILL:
            break
        ordinary &= magnitudes < 0.9 * largest
    with np.errstate(all="ignore"):
        typical = float(magnitudes.sum(where=ordinary, dtype=np.float64)) / max(ordinary.sum(), 1)
        floor = max(typical, least_normal)
        return np.where(differs, np.abs(a - b) / (magnitudes + a.dtype.type(floor)), 0)
