"""How far rounding alone may move a graph's results.

The graph is run in float64, and then again with every inexact step disturbed by as much as its
dtype rounds. The spread follows the conditioning of the very case, whatever the operators.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any

import numpy as np

from rewritelang.check.fuzz.generate.data import as_dtype
from rewritelang.check.fuzz.interpreter import ArrayOf, Arrays, Interpreter, reference_errors
from rewritelang.ir import Node, Value, dtypes
from rewritelang.ir.op import mapped
from rewritelang.ir.ops import OPS, Cost
from rewritelang.ir.ops.reductions import mean
from rewritelang.ir.traits import Trait

# Kernels round many times, and approximate. In half precision they round only their result.
_ROUNDINGS = {"f16": 1, "bf16": 1, "f32": 8, "f64": 8}
_TERMS_PER_ROUNDING = 64  # of a long sum
_PARAMETER_ERROR = 2.0**-22  # ONNX keeps an operator's parameters in float32, whatever its dtype
_KERNEL_ERROR = 2.0**-32  # approximations stop short of float64's last digits
_WIDEST_GATE = 32  # a sigmoid of anything larger is 0 or 1
_MARGIN = 2  # for what a few random runs miss
# Below these, values lose precision or are flushed to zero.
_SMALLEST = dtypes.LEAST_NORMAL | {"f16": 2.0**-24}
_SUBNORMAL = {"f16": 2.0**-24, "bf16": 2.0**-133, "f32": 2.0**-149, "f64": 2.0**-1074}
# Of the axes that a norm takes its statistics over.
_FIRST_POOLED_AXIS = {
    "layer_norm": lambda args: args[-2],
    "rms_norm": lambda args: args[-2],
    "group_norm": lambda _: 1,
    "instance_norm": lambda _: 2,
}


def epsilon(dtype: str | None) -> float:
    return 2.0 ** (1 - dtypes.PRECISION_BITS[dtype]) if dtype in dtypes.FLOATS else 0


def is_exact(node: Node) -> bool:
    if node.outputs[0].dtype not in (*dtypes.FLOATS, None):
        return True
    return node.op is not None and Trait.EXACT in node.op.traits


def _divisor(node: Node) -> Value | None:
    is_quotient = (
        node.op and node.op.traits & (Trait.DIVIDES | Trait.DISCONTINUOUS) is Trait.DIVIDES
    )
    return node.args[-1] if is_quotient else None


def _unscaled(value: Value) -> Value:
    node = value.producer
    if node is None or node.op not in (OPS["mul"], OPS["div"]):
        return value
    varying = [each for each in node.operands() if each.const is None]
    return varying[0] if len(varying) == 1 else value


class Reference:
    """`results` are the float64 ones, and their `bound` grows with each `disturb`.

    `overflows` says that a step left the range of its dtype, and `beyond_float64` that even
    float64 overflowed or underflowed.
    """

    def __init__(
        self, interpreter: Interpreter, inputs: Arrays, slack: Mapping[Hashable, float]
    ) -> None:
        self._interpreter = interpreter
        self._inputs = inputs
        self._slack = slack
        self._rng: np.random.Generator | None = None
        self._clean: dict[Value, np.ndarray] = {}
        self._error_scales: dict[Node, Any] = {}
        self._noises: dict[Node, float] = {}
        self._lengths: dict[Node, float] = {}
        self._gain = 1.0  # the most that the graph's factors come to, in any grouping
        self.overflows = self.beyond_float64 = False
        with np.errstate(all="ignore", over="call", under="call", call=self._note_range):
            self.results = [_widened(each) for each in interpreter.run(inputs, self._first_step)]
        self.beyond_float64 |= math.isinf(self._gain)  # NumPy's products don't report it
        present = {value.dtype for value in self._clean}
        self._narrowest = next((each for each in dtypes.FLOATS if each in present), "f64")
        self._spread = [np.zeros(each.shape) for each in self.results]
        self._rng = np.random.default_rng(0)

    @property
    def regrouping_may_overflow(self) -> bool:
        return self._gain > dtypes.limits(self._narrowest)[1] / 4

    def bound(self, index: int, dtype: str) -> np.ndarray:
        """How far a result's elements may be off. Infinite where the graph's own steps overflow."""
        if dtype not in dtypes.FLOATS:
            return self._spread[index]
        size = np.where(np.isfinite(self.results[index]), abs(self.results[index]), 0)
        # In another grouping a product may underflow, and the other factors magnify that loss.
        lost = _SUBNORMAL[self._narrowest] * min(self._gain, dtypes.limits(self._narrowest)[1])
        if dtype == "bf16":  # or each term of a sum may be flushed
            lost += _SMALLEST[dtype] * max(self._lengths.values(), default=1)
        return _MARGIN * (self._spread[index] + epsilon(dtype) * size + lost * (1 + size))

    def disturb(self) -> None:
        with np.errstate(all="ignore"):
            results = self._interpreter.run(self._inputs, self._step)
            for index, (clean, noisy) in enumerate(zip(self.results, results)):
                clean, noisy = clean.astype(np.float64), noisy.astype(np.float64)
                moved = np.where(same(clean, noisy), 0, abs(noisy - clean))
                moved = np.where(np.isnan(moved), np.inf, moved)
                self._spread[index] = np.maximum(self._spread[index], moved)

    def _note_range(self, kind: str, _: int) -> None:
        self.overflows |= kind == "overflow"
        self.beyond_float64 = True

    def _first_step(self, node: Node, array_of: ArrayOf) -> Arrays:
        results = self._step(node, array_of)
        leaves = [value for value in node.operands() if value.producer is None]
        factors = [_widened(array_of(value)) for value in leaves]
        self._clean.update(zip([*leaves, *node.outputs], [*factors, *results]))
        self._lengths[node] = self._longest_sum(node)
        self._noises[node] = self._noise(node)
        with np.errstate(all="ignore"):
            # Of the undisturbed operands: a disturbance gives a row of equal numbers a variance.
            if node.op and node.op.error_scale:
                args = self._interpreter.arguments(node, lambda value: _widened(array_of(value)))
                self._error_scales[node] = node.op.error_scale(*args) if args else 0
            terms, partial_product = self._summed_terms(node), self._largest_partial_product(node)
            self.overflows |= self._overflows(node, terms, partial_product)
            if divisor := _divisor(node):
                factors.append(1 / _widened(array_of(divisor)))
            if offset := self._scaled_mean(node):  # a norm divides by a row's spread
                factors.append(np.array(offset / _largest(self._clean[node.args[0]])))
            self._gain *= terms * partial_product
            for factor in factors:
                self._gain *= max(_largest(factor), 1) if factor.dtype.kind == "f" else 1
        return results

    def _overflows(self, node: Node, terms: int, partial_product: float) -> bool:
        if (dtype := node.outputs[0].dtype) not in dtypes.FLOATS:
            return False
        result, limit = self._clean[node.outputs[0]], dtypes.limits(dtype)[1]
        operands = [self._clean[value] for value in node.operands() if value in self._clean]
        inner = 0.0  # of a kernel that works in float32 at least
        if Trait.SUMS_SQUARES in (traits := self._interpreter.backend.traits(node)):
            squares = _largest(operands[0]) * _largest(operands[0]) * operands[0].size
            inner = max(squares, self._scaled_mean(node))
        elif node.op and Trait.SCALES_LATE in traits:
            inner = math.prod(_largest(self._clean[value]) for value in node.args[:2])
        if inner > max(limit, dtypes.limits("f32")[1]) or partial_product > limit:
            return True
        if node.op is None and np.isinf(result).any():  # it ran in its own dtype
            return all(np.isfinite(each).all() for each in operands) or self._shrinks_back(node)
        # Where terms cancel, a partial sum is larger than the whole. Most of f16 are kept in f32.
        is_sum = node.op is not None and (node.op.cost is Cost.PRODUCT or Trait.SUMS in traits)
        if is_sum and (dtype != "f16" or Trait.SUMS_IN_HALF in traits):
            return self._largest_on_sizes(node, 0) * terms > limit
        return _largest(result) * terms > limit

    def _scaled_mean(self, node: Node) -> float:
        """The kernel of a norm may scale a row and its mean apart, and then subtract."""
        is_norm = node.op is not None and Trait.SUMS_SQUARES in node.op.traits
        return _largest(np.asarray(self._error_scales.get(node, 0), np.float64)) if is_norm else 0

    def _shrinks_back(self, node: Node) -> bool:
        """Whether smaller operands make an infinite element finite, as no infinite one would."""

        def smaller(value: Value) -> np.ndarray:
            if value.dtype not in dtypes.FLOATS:
                return self._clean[value]
            return self._clean[value] / math.sqrt(dtypes.limits(value.dtype)[1])

        result, shrunk = self._clean[node.outputs[0]], self._native(node, smaller)[0]
        return shrunk.shape == result.shape and bool((np.isinf(result) & np.isfinite(shrunk)).any())

    def _largest_partial_product(self, node: Node) -> float:
        """The large factors of a `prod`, or of a scatter that multiplies, may come in any order."""
        multiplies = node.op is OPS["prod"] or (node.op and "mul" in node.args[-1:])
        is_float = node.outputs[0].dtype in dtypes.FLOATS
        return self._largest_on_sizes(node, 1) if multiplies and is_float else 1

    def _largest_on_sizes(self, node: Node, least: float) -> float:
        """The largest result on the finite magnitudes of the operands, raised to `least`."""

        def sizes(value: Value) -> np.ndarray:
            if value.dtype not in dtypes.FLOATS:
                return self._clean[value]
            return np.maximum(abs(np.nan_to_num(self._clean[value], posinf=0, neginf=0)), least)

        if node.op is None or (args := self._interpreter.arguments(node, sizes)) is None:
            return least
        return float(np.max(node.op.reference(*mapped(abs, float, args)), initial=least))

    def _summed_terms(self, node: Node) -> int:
        """How many times its result a mean's sum is. That of float16 is kept in float32."""
        traits = self._interpreter.backend.traits(node)
        if Trait.AVERAGES not in traits or node.outputs[0].dtype == "f16":
            return 1
        # Attention may weigh all its values before it divides by the sum of the weights.
        return self._terms(node) if Trait.SUMS in traits else int(self._lengths[node])

    def _terms(self, node: Node) -> int:
        """The elements of the largest operand for each of the result."""
        sizes = (self._clean[value].size for value in node.operands() if value in self._clean)
        return max(max(sizes, default=1) // (self._clean[node.outputs[0]].size or 1), 1)

    def _step(self, node: Node, array_of: ArrayOf) -> Arrays:
        name = node.op.name if node.op else None
        traits = self._interpreter.backend.traits(node)
        eps = self._noises.get(node, 0)  # none in the first run
        jumps = Trait.DISCONTINUOUS in traits or node.outputs[0].dtype not in (*dtypes.FLOATS, None)
        # A native call that makes floats of integers alone rounds those first.
        promotes = node.op is None and all(v.dtype in dtypes.INTEGERS for v in node.operands())

        def operand(value: Value) -> np.ndarray:
            array = _widened(array_of(value))
            if promotes and self._rng is not None:
                shares = eps * self._rng.random(array.shape)
                return np.asarray(array - np.asarray(array * shares).astype(array.dtype))
            if value.dtype not in dtypes.FLOATS or self._rng is None:
                return array
            # An exponent that isn't whole has no power of a negative base.
            if name != "pow" or value is not node.args[1]:
                is_scalar = eps and value.const is not None and value.const.uniform() is not None
                relative = max(eps, _PARAMETER_ERROR) if is_scalar else eps
                array = self._shaken(array, relative * abs(array) + 1.5 * self._slack.get(value, 0))
            if not jumps:
                return array
            # A tie between numbers that needed no rounding is no accident.
            # Any other may come about by rounding, though hardly by noise alone.
            clean = self._clean.get(value, array)
            return np.where(_is_short(clean, value), clean, _widened(_narrowed(array, value)))

        args = self._interpreter.arguments(node, operand)
        if node.op is None or args is None:
            results = self._native(node, operand)
        else:
            args = tuple(map(self._loosened, args)) if eps or self._slack else args
            with reference_errors():
                results = node.op.reference(*args)
            results = _typed(results if node.op.multiple else [results], node)
        if not eps:
            return results
        inverted = node.args[0] if name == "pow" and args and (args[1] < 0).all() else None
        if (divisor := _divisor(node) or inverted) and divisor in self._clean:
            # Where rounding may change a divisor by half, nothing bounds the quotient.
            moved, clean = array_of(divisor), self._clean[divisor]
            results = [np.where(abs(moved - clean) > abs(clean) / 2, np.nan, results[0])]
        elif name in ("rms_norm", "layer_norm") and args:  # they divide by a row's size or spread
            clean, row = self._clean[node.args[0]], tuple(range(args[-2], args[0].ndim))
            centred = clean - mean(clean, row) if name == "layer_norm" else clean
            shift, size = (mean(each**2, row) for each in (array_of(node.args[0]) - clean, centred))
            results = [np.where(shift > (size + args[-1]) / 4, np.nan, results[0])]
        scale = 0 if Trait.PRECISE in traits else self._error_scales.get(node, 0)
        if node.op is None and Trait.PRECISE not in traits:
            x = next(map(self._clean.get, node.operands()), None)
            is_gate = x is not None and all(each.shape == x.shape for each in results)
            scale = np.clip(abs(x), 1, _WIDEST_GATE) if x is not None and is_gate else 1
        if node.outputs[0].dtype == "bf16":  # its kernels may flush each tiny term to 0
            scale = scale + _SMALLEST["bf16"] * self._lengths[node] / eps
        return [self._rounded(each, v.dtype, eps, scale) for each, v in zip(results, node.outputs)]

    def _noise(self, node: Node) -> float:
        """The relative error of a step, on each operand and on its result."""
        if is_exact(node) or (dtype := node.outputs[0].dtype) is None:
            return 0
        # A term after a product, scaled or not, may join its sum at any place.
        is_sum = node.op in (OPS["add"], OPS["sub"])
        makers = ((_unscaled(value) if is_sum else value).producer for value in node.operands())
        sums = (self._noises[n] for n in makers if n and n.op and n.op.cost is Cost.PRODUCT)
        own = max([epsilon(dtype) * _ROUNDINGS[dtype], *sums])
        if node.op and node.op.elementwise:
            return own if Trait.CORRECTLY_ROUNDED in node.op.traits else max(own, _KERNEL_ERROR)
        total = "f64" if dtype == "f64" else "f32"
        per_term = epsilon(total) * _ROUNDINGS[total] / _TERMS_PER_ROUNDING
        return max(own, per_term * self._lengths[node])

    def _longest_sum(self, node: Node) -> float:
        """The most terms that an element of the result may have."""
        if is_exact(node) or not node.outputs[0].dtype or (node.op and node.op.elementwise):
            return 1
        shapes = (self._clean[value].shape for value in node.operands() if value in self._clean)
        longest: float = max(sum(shapes, (self._terms(node),)))
        if node.op in (OPS["conv"], OPS["conv_transpose"]):  # over several axes at once
            w = self._clean[node.args[1]]
            return max(longest, w.size / max(w.shape[node.op is not OPS["conv"]], 1))
        if node.op and (first := _FIRST_POOLED_AXIS.get(node.op.name)):
            groups = node.args[1] if node.op is OPS["group_norm"] else 1
            pooled = self._clean[node.args[0]].shape[first(node.args) :]
            return max(longest, math.prod(pooled) / groups)
        return longest

    def _native(self, node: Node, operand: ArrayOf) -> Arrays:
        """It may jump anywhere. At a tie only one of two opposite disturbances makes it jump."""

        def run(array_of: ArrayOf) -> Arrays:
            return _typed(
                self._interpreter.on_backend(node, lambda v: _narrowed(array_of(v), v)), node
            )

        if self._rng is None:
            return run(operand)
        given = cache(operand)

        def mirrored(value: Value) -> np.ndarray:
            if value.dtype not in dtypes.FLOATS:
                return given(value)
            clean = self._clean.get(value, given(value))
            shift = given(value) - clean
            may_tie = np.isfinite(shift) & _is_short(clean, value)
            return np.asarray(given(value) - 2 * np.where(may_tie, shift, 0))

        results = []
        for value, one, other in zip(node.outputs, run(given), run(mirrored)):
            clean = self._clean[value].astype(np.float64)
            if not clean.shape == one.shape == other.shape:
                results.append(self._clean[value])
            else:
                results.append(np.where(abs(other - clean) < abs(one - clean), other, one))
        return results

    def _loosened(self, arg: Any) -> Any:
        if not isinstance(arg, float) or self._rng is None:
            return arg
        amount = _PARAMETER_ERROR * abs(arg) + 1.5 * self._slack.get(arg, 0)
        return float(self._shaken(np.array(arg), amount))

    def _rounded(self, array: np.ndarray, dtype: str | None, eps: float, scale: Any) -> np.ndarray:
        if dtype not in dtypes.FLOATS or self._rng is None:
            return array
        smallest = _SMALLEST[dtype]
        array = self._shaken(array, eps * (abs(array) + scale) + smallest * (array != 0))
        if self._rng.random() < 0.5:
            array = np.where(abs(array) < 2 * smallest, 0 * array, array)
        return np.where(abs(array) > dtypes.limits(dtype)[1] * 0.99, array * np.inf, array)

    def _shaken(self, array: np.ndarray, amount: Any) -> np.ndarray:
        assert self._rng is not None
        noise = amount * self._rng.uniform(-1, 1, array.shape)
        return np.asarray(array + np.where(np.isfinite(noise), noise, 0))


def same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.array((a == b) | ((a != a) & (b != b)))


def _largest(array: np.ndarray) -> float:
    """The largest finite magnitude."""
    return float(np.max(abs(array), initial=0, where=np.isfinite(array)))


def _widened(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.kind in "biu" else array.astype(np.float64)


def _narrowed(array: np.ndarray, value: Value) -> np.ndarray:
    return as_dtype(array, value.dtype) if value.dtype in dtypes.FLOATS else array


def _is_short(array: np.ndarray, value: Value) -> np.ndarray:
    """Which elements needed no rounding, though they were computed in float64."""
    short = as_dtype(array, "f32") if value.dtype == "f64" else _narrowed(array, value)
    return np.asarray(short.astype(np.float64) == array)


def _typed(results: Arrays, node: Node) -> list[np.ndarray]:
    def typed(array: np.ndarray, dtype: str | None) -> np.ndarray:
        if dtype is None:
            return _widened(array)
        return array.astype(np.float64 if dtype in dtypes.FLOATS else dtypes.to_numpy(dtype))

    return [typed(np.asarray(each), value.dtype) for each, value in zip(results, node.outputs)]
