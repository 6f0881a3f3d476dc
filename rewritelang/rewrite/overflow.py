"""Keeps a rule that assumes rounding within the range of floats, where algebra holds.

`x * a * b` may be finite where `a * b` is not, and no rounding explains that difference.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from rewritelang.ir import Constant, Node, Refused, dtypes
from rewritelang.ir.backend import Backend
from rewritelang.ir.builder import Builder
from rewritelang.ir.constant import HALVES, KEPT_BYTES
from rewritelang.ir.ops import Op
from rewritelang.ir.traits import Trait
from rewritelang.rewrite.change import Change

_FACTORS = ("alpha", "beta", "gamma", "scale")
_LEAST_HARMLESS = 2.0**-20  # a factor from here to 1 takes no real weight out of float32's range


class OutOfRange(Refused):
    """The rule computes with a number, or computes one, that is beyond its dtype."""


def require_range(backend: Backend, change: Change, builder: Builder) -> None:
    for node in change.matched:
        for name, number in _parameters(backend, node):
            if name in _FACTORS and isinstance(number, float) and not math.isfinite(number):
                raise OutOfRange(f"the {name} of {node.kind} is {number}")
    # A new constant may equal an old one, and its reader then be an old node.
    waiting, seen = [*change.used, *(v for node in change.matched for v in node.operands())], set()
    while waiting:
        value = waiting.pop()
        if value in seen or value.const is None or value.dtype not in dtypes.FLOATS:
            continue
        seen.add(value)
        if fold := builder.folds.get(value):
            op, operands = fold
            waiting += operands
            _check_fold(op, [each.const for each in operands if each.const], value.const)
        if (number := value.const.literal) is not None and not value.users:
            kept_as = "f32" if backend.takes_numbers and value.dtype in HALVES else value.dtype
            if dtypes.limits(kept_as)[1] < abs(number) < math.inf:
                raise OutOfRange(f"a new constant would overflow {kept_as}")


def _parameters(backend: Backend, node: Node) -> list[tuple[str, object]]:
    if node.op is None:
        return list(backend.native_call(node).values.items())
    return [(param.name, arg) for param, arg in zip(node.op.params, node.args)]


def _check_fold(op: Op, operands: Sequence[Constant], result: Constant) -> None:
    if Trait.EXACT in op.traits or not result.size:
        return
    is_product = Trait.SCALES in op.traits
    if is_product:
        factor = _magnitudes(min(operands[::-1], key=lambda each: each.size))
        if not np.isfinite(factor).all():
            raise OutOfRange("a constant factor isn't finite")
        is_large = result.nbytes > KEPT_BYTES and result.dtype != "f16"
        if is_large and Trait.DIVIDES not in op.traits and _LEAST_HARMLESS <= factor.max() <= 1:
            return  # so the weight needn't be read
    sizes, least = _magnitudes(result), dtypes.LEAST_NORMAL[result.dtype]
    if not np.isfinite(largest := sizes.max()):
        finite = (np.isfinite(_magnitudes(each)) for each in operands)
        finite_here = (each if op.elementwise else each.all() for each in finite)
        if reduce(np.logical_and, finite_here, ~np.isfinite(sizes)).any():
            raise OutOfRange(f"a new constant would overflow {result.dtype}")
    elif is_product and largest < least and all(_magnitudes(c).max() > largest for c in operands):
        raise OutOfRange(f"a new constant would be too small for {result.dtype}")


def _magnitudes(constant: Constant) -> np.ndarray:
    array = np.asarray(constant.array() if constant.literal is None else constant.literal)
    return abs(array.astype(np.promote_types(array.dtype, np.float32), copy=False))
