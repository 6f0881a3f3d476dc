"""Reshape. In its target, 0 copies a size and -1 takes the rest, also when computed.

A dynamic size is taken as it stands only if that is right in every run that doesn't fail.
"""

import math
from collections.abc import Sequence

from rewritelang.backends.onnx.ops import spelling
from rewritelang.backends.onnx.ops.neutral.registry import NodeView, emits, lifts, sizes
from rewritelang.backends.onnx.types.emptiness import cases, lowest, may_be_zero
from rewritelang.ir import Dim, Shape, Unknown, Value, dims

emits("reshape")(lambda b, _, x, shape: spelling.reshape(b, x, shape))


@lifts("Reshape")
def _reshape(at: NodeView, x: Value, shape: Value, allowzero: int = 0) -> tuple:
    target = sizes(shape)
    if not allowzero:
        if 0 in target and 0 in target[x.rank :]:
            at.note_least(0, 1)
            raise Unknown("there is no size to copy")
        target = tuple(x.dims[axis] if size == 0 else size for axis, size in enumerate(target))
    if dims.is_static(target) and 0 not in (*target, *(x.shape or ())):
        return "reshape", x, target
    least, have = at.least, x.shape
    parts = [*target, *map(dims.from_atom, dims.atoms_in((*target, *(have or ()))))]
    # Equal calls share the symbols that stand for what is unknown.
    key = x if have is None else have, target, allowzero, *(lowest(least, n) for n in parts)
    if key not in at.model.reshapes:
        at.model.reshapes[key] = _resolved(at, have, target, bool(allowzero))
    resolved, positive = at.model.reshapes[key]
    for size in positive:
        at.note_least(size, 1)
    return "reshape", x, resolved


def _resolved(
    at: NodeView, have: Shape | None, target: Shape, allowzero: bool
) -> tuple[Shape, list[Dim]]:
    """The sizes of the result, and those that have to be positive for it not to fail."""
    least = at.least
    rest = None
    if -1 in target and have is not None and (others := _beside_rest(target)) != 0:
        rest = dims.exact_quotient(dims.product(have), others)
    # A tensor's size isn't -1, nor is a second size.
    not_rest = [
        size != -1 and (-1 in target or size in (have or ()) or lowest(least, size) >= 0)
        for size in target
    ]
    unsure: set[int] = set()
    runs = []
    for case in cases(least, (*target, *(have or ()))):
        given = [dims.substituted(size, case) for size in target]
        source = have and tuple(dims.substituted(size, case) for size in have)
        lows = [max(dims.bounds(n)[0], lowest(least, size)) for n, size in zip(given, target)]
        lows = [max(low, 0) if is_size else low for low, is_size in zip(lows, not_rest)]
        if (found := _result(source, given, lows, allowzero)) is None:
            continue
        fits = [
            size == -1 or (rest is not None and size == dims.substituted(rest, case))
            if written == -1
            else size == wanted != -1
            for size, wanted, written in zip(found, given, target)
        ]
        zeros = frozenset(dims.from_atom(atom) for atom in case if case[atom] == 0)
        if all(fits) or not at.model.fails_at(zeros):
            runs.append(case)
            unsure.update(axis for axis, is_right in enumerate(fits) if not is_right)
    positive: list[Dim] = [0]
    if runs:
        atoms = [atom for atom in runs[0] if all(case[atom] != 0 for case in runs)]
        positive = [size for size in map(dims.from_atom, atoms) if lowest(least, size) == 0]
    sure = [size for axis, size in enumerate(target) if axis not in unsure]
    # A lone doubtful size is what the others leave. One that comes from data is left to that data.
    is_rest = len(unsure) == 1 and have is not None and -1 not in sure
    is_rest = is_rest and all(lowest(least, size) > -math.inf for size in target)
    is_rest = is_rest and not may_be_zero(least, dims.product(sure))
    resolved = tuple(
        size if axis not in unsure else -1 if is_rest else dims.symbol()
        for axis, size in enumerate(target)
    )
    return resolved, positive


def _result(
    have: Shape | None, target: Sequence[Dim], lows: Sequence[float], allowzero: bool
) -> list[Dim | None] | None:
    """None if the Reshape fails. A size is None if it is unknown, and -1 if it is the quotient."""
    result: list[Dim | None] = []
    for axis, (size, low) in enumerate(zip(target, lows)):
        copied = have[axis] if have is not None and axis < len(have) else None
        cannot_copy = have is not None and copied is None
        if dims.bounds(size)[1] < max(low, -1) or (size == 0 and cannot_copy and not allowzero):
            return None
        if size == -1 or low > 0 or (low == 0 and (allowzero or cannot_copy or size == copied)):
            result.append(size)
        else:
            result.append(copied if size == 0 else None)
    known = [size for size in result if size is not None]
    if -1 not in known:
        if have is None or None in result:
            return result
        return None if dims.equal(dims.product(have), dims.product(known)) is False else result
    if not allowzero:
        return None if 0 in known else result
    if None in result or dims.bounds(_beside_rest(known))[0] <= 0:
        result[result.index(-1)] = _rest_beside_zero(have, known) if None not in result else None
    return result


def _rest_beside_zero(have: Shape | None, target: Sequence[Dim]) -> Dim | None:
    """ONNX forbids this, but onnxruntime divides the sizes that aren't 0."""
    if have is None or any(dims.equal(size, 0) is None for size in (*have, *target)):
        return None
    whole, others = ([size for size in each if size != 0] for each in (have, target))
    return dims.exact_quotient(dims.product(whole), _beside_rest(others))


def _beside_rest(target: Sequence[Dim]) -> Dim:
    return dims.product(size for size in target if size != -1)
