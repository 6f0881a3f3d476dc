"""Keeps a rule that assumes rounding within the range of floats, where algebra holds.

`x * a * b` may be finite where `a * b` is not, and no rounding explains that difference.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from rewritelang.ir import Node, Refused, Value, dtypes, tensors_in
from rewritelang.ir.backend import Backend
from rewritelang.ir.builder import Builder
from rewritelang.ir.constant import HALVES, KEPT_BYTES
from rewritelang.ir.op import mapped
from rewritelang.ir.ops import Op
from rewritelang.ir.traits import Trait
from rewritelang.rewrite.change import Change

_FACTORS = ("alpha", "beta", "gamma", "scale")
_SUMS, _TERMS = ("add", "sub"), ("bias", "c")  # operators, and the parameters of others
_LEAST_HARMLESS = 2.0**-20  # a factor from here to 1 takes no real weight out of float32's range
_SPARE_BITS = 3  # that a subnormal number may lack
_TOO_LARGE = "a new constant would overflow {}"
_TOO_SMALL = "a new constant would be too small for {}"


class OutOfRange(Refused):
    """A number is beyond its dtype. Unlike a plain refusal, it is no sign of a wrong rule."""


def require_range(backend: Backend, change: Change, builder: Builder) -> None:
    matched = [(node, _parameters(backend, node)) for node in change.matched]
    for node, parameters in matched:
        for name, number in parameters:
            if name in _FACTORS and isinstance(number, float) and not math.isfinite(number):
                raise OutOfRange(f"the {name} of {node.kind} is {number}")
    calls = [(node, _parameters(backend, node)) for node in change.added]
    # A new constant may equal an old one, and its reader then be an old node.
    calls += matched if builder.folds else []
    waiting = [each for call in calls for each in _uses(*call)]
    waiting += [(value, False) for value in change.new]
    seen = set()
    while waiting:
        value, is_factor = use = waiting.pop()
        if use in seen or value.const is None or value.dtype not in dtypes.FLOATS:
            continue
        seen.add(use)
        for op, args in builder.folds.get(value, ()):
            waiting += [(each, is_factor and op.name not in _SUMS) for each in tensors_in(args)]
            _check_fold(op, args, value, is_factor)
        if value.const.literal and not value.users:
            kept_as = "f32" if backend.takes_numbers and value.dtype in HALVES else value.dtype
            _check_number(value.const.literal, kept_as, is_factor)


def _parameters(backend: Backend, node: Node) -> list[tuple[str, Any]]:
    if node.op is None:
        return list(backend.native_call(node).values.items())
    return [(param.name, arg) for param, arg in zip(node.op.params, node.args)]


def _uses(node: Node, parameters: list[tuple[str, Any]]) -> Iterator[tuple[Value, bool]]:
    """Each operand, and whether it may be a factor. What a term loses to underflow stays tiny."""
    scales = not (node.op and node.op.elementwise) or Trait.SCALES in node.op.traits
    for name, arg in parameters:
        yield from ((each, scales and name.lower() not in _TERMS) for each in tensors_in([arg]))


def _check_number(number: float, dtype: str, is_factor: bool) -> None:
    if dtypes.limits(dtype)[1] < abs(number) < math.inf:
        raise OutOfRange(_TOO_LARGE.format(dtype))
    if is_factor and abs(number) * 2**_SPARE_BITS < dtypes.LEAST_NORMAL[dtype]:
        raise OutOfRange(_TOO_SMALL.format(dtype))


@np.errstate(all="ignore")
def _check_fold(op: Op, args: tuple, value: Value, is_factor: bool) -> None:
    if Trait.EXACT in op.traits or not (operands := tensors_in(args)):
        return
    assert value.const is not None
    dtype = value.const.dtype
    smallest = _data(min(operands[::-1], key=lambda v: (v.const and v.const.size) or math.inf))
    if Trait.SCALES in op.traits:
        if not np.isfinite(smallest).all():
            raise OutOfRange("a constant factor isn't finite")
        is_large = value.const.nbytes > KEPT_BYTES and dtype != "f16"
        if is_large and op.name == "mul" and _LEAST_HARMLESS <= abs(smallest).max() <= 1:
            return  # so the weight needn't be read
    if not np.isfinite(result := _data(value)).all():
        if np.isnan(result).any():
            raise OutOfRange("a new constant would hold a NaN")
        given = (np.isinf(_data(each)) for each in operands)
        inherited = (each if op.elementwise else each.any() for each in given)
        if not reduce(np.logical_or, inherited, np.isfinite(result)).all():
            raise OutOfRange(_TOO_LARGE.format(dtype))
    if is_factor and op.elementwise and _loses_digits(op, args, result, dtype, smallest.shape):
        raise OutOfRange(_TOO_SMALL.format(dtype))


def _loses_digits(op: Op, args: tuple, result: np.ndarray, dtype: str, scales: tuple) -> bool:
    """Whether most elements do. In float16, most of those that share a scale are enough."""
    if not (is_subnormal := abs(result) < dtypes.LEAST_NORMAL[dtype]).any():
        return False
    wide = np.float32 if dtype == "f16" and result.nbytes > KEPT_BYTES else np.float64
    exact = op.reference(*mapped(lambda each: _data(each).astype(wide), Value, args))
    share = 2.0 ** (_SPARE_BITS - dtypes.PRECISION_BITS[dtype])
    lost = is_subnormal & (abs(result - exact) > share * abs(exact))
    sizes = (1,) * (result.ndim - len(scales)) + scales
    axes = tuple(axis for axis, size in enumerate(sizes) if size == 1 or dtype != "f16")
    return bool((2 * lost.sum(axes) > np.count_nonzero(exact, axes)).any())


def _data(value: Value) -> np.ndarray:
    assert value.const is not None
    array = np.asarray(value.const.array() if value.const.literal is None else value.const.literal)
    return array.astype(np.promote_types(array.dtype, np.float32), copy=False)
