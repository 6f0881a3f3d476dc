"""How far rounding alone may move a graph's results.

The graph is run in float64, and then again with every inexact step disturbed by as much as its
dtype rounds. The spread follows the conditioning of the very case, whatever the operators.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from rewritelang.fuzz.generate.data import as_dtype
from rewritelang.fuzz.interpreter import ArrayOf, Arrays, Interpreter, reference_errors
from rewritelang.graph import Node, Value, dtypes

# The spread is of one rounding per step; kernels round many times, and approximate.
MARGIN = 16
# IEEE 754 leaves these no freedom.
CORRECTLY_ROUNDED = ("add", "sub", "mul", "div", "sqrt", "reciprocal", "cast")
_EXACT = {
    *("neg", "abs", "floor", "ceil", "round", "relu", "clip", "maximum", "minimum", "where"),
    *("amax", "amin", "max_pool", "pad", "tril", "triu", "full"),
}
# Kernels approximate these to an absolute error, or to one relative to their operand.
_ABSOLUTE = {
    "erf",
    "tanh",
    "sigmoid",
    "sin",
    "cos",
    "softplus",
    "log_softmax",
    "elu",
    "hardsigmoid",
}
_LIKE_OPERAND = {"gelu", "silu", "mish", "hardswish"}
_CENTRING = ("layer_norm", "group_norm", "instance_norm")
# Below these, values lose precision or are flushed to zero.
_SMALLEST = {"f16": 2.0**-24, "bf16": 2.0**-126, "f32": 2.0**-126, "f64": 2.0**-1022}


def epsilon(dtype: str | None) -> float:
    return 2.0 ** (1 - dtypes.PRECISION_BITS[dtype]) if dtype in dtypes.FLOATS else 0


def is_exact(node: Node) -> bool:
    if node.outputs[0].dtype not in (*dtypes.FLOATS, None):
        return True
    return node.op is not None and (node.op.rearranges or node.op.name in _EXACT)


class Reference:
    """`results` are the float64 ones, and `spread` grows with each `disturb`.

    `coarsest` caps the rounding that is allowed for. `out_of_range` says that even float64
    overflowed or underflowed.
    """

    def __init__(
        self,
        interpreter: Interpreter,
        inputs: Arrays,
        slack: Mapping[Hashable, float],
        coarsest: float,
    ) -> None:
        self._interpreter = interpreter
        self._inputs = inputs
        self._slack = slack
        self._coarsest = coarsest
        self._rng: np.random.Generator | None = None
        self.out_of_range = False
        with np.errstate(all="ignore", over="call", under="call", call=self._note_range):
            self.results = [_widened(each) for each in interpreter.run(inputs, self._step)]
        self.spread = [np.zeros(each.shape) for each in self.results]
        self._rng = np.random.default_rng(0)

    def disturb(self) -> None:
        with np.errstate(all="ignore"):
            results = self._interpreter.run(self._inputs, self._step)
            for index, (clean, noisy) in enumerate(zip(self.results, results)):
                clean, noisy = clean.astype(np.float64), noisy.astype(np.float64)
                was, now = np.isfinite(clean), np.isfinite(noisy)
                moved = np.where(was & now, abs(noisy - clean), np.where(was == now, 0, np.inf))
                self.spread[index] = np.maximum(self.spread[index], moved)

    def _note_range(self, *_: Any) -> None:
        self.out_of_range = True

    def _step(self, node: Node, array_of: ArrayOf) -> Arrays:
        name = node.op.name if node.op else None
        eps = 0 if is_exact(node) else min(epsilon(node.outputs[0].dtype), self._coarsest)
        if name not in CORRECTLY_ROUNDED and not is_exact(node):
            eps = max(eps, epsilon("f32"))  # attributes and coefficients are float32

        def operand(value: Value) -> np.ndarray:
            array = _widened(array_of(value))
            if value.dtype not in dtypes.FLOATS:
                return array
            floor = self._slack.get(value, 0) * 3 / MARGIN
            if eps and value.const is not None and value.dtype == "f16":
                floor += _SMALLEST["f16"] * (value.const.literal is None or array != 0)
            # An exponent that isn't whole has no power of a negative base.
            is_exponent = name == "pow" and value is node.args[1]
            return array if is_exponent else self._shaken(array, eps * abs(array) + floor)

        args = self._interpreter.arguments(node, operand)
        if node.op is None or args is None:
            results = self._interpreter.on_backend(node, lambda v: _narrowed(operand(v), v))
        else:
            args = tuple(self._loosened(arg) for arg in args)
            with reference_errors():
                results = node.op.reference(*args)
            results = results if node.op.multiple else [results]
        results = [_typed(np.asarray(each), value) for each, value in zip(results, node.outputs)]
        if self._rng is None or not eps:
            return results
        scale: Any = 0
        if name in _ABSOLUTE or name is None:
            scale = 1
        elif name in _LIKE_OPERAND and args is not None:
            scale = abs(args[0])
        elif name in _CENTRING and args is not None:
            scale = _centring_error(name, args)
        return [self._rounded(each, v.dtype, eps, scale) for each, v in zip(results, node.outputs)]

    def _loosened(self, arg: Any) -> Any:
        if isinstance(arg, float) and arg in self._slack:
            return float(self._shaken(np.array(arg), self._slack[arg] * 3 / MARGIN))
        return arg

    def _rounded(self, array: np.ndarray, dtype: str | None, eps: float, scale: Any) -> np.ndarray:
        if dtype not in dtypes.FLOATS or self._rng is None:
            return array
        smallest = _SMALLEST[dtype]
        array = self._shaken(array, eps * (abs(array) + scale) + smallest * (array != 0))
        if self._rng.random() < 0.5:
            array = np.where(abs(array) < 2 * smallest, 0 * array, array)
        return np.where(abs(array) > dtypes.limits(dtype)[1] * 0.99, array * np.inf, array)

    def _shaken(self, array: np.ndarray, amount: Any) -> np.ndarray:
        if self._rng is None:
            return array
        noise = amount * self._rng.uniform(-1, 1, array.shape)
        return np.asarray(array + np.where(np.isfinite(noise), noise, 0))


def _centring_error(name: str, args: tuple) -> Any:
    """Kernels scale the mean apart from `x`, and may take the variance as E[x²] - E[x]²."""
    x, weight = args[0], args[2 if name == "group_norm" else 1]
    if not x.size:
        return 0
    if name == "layer_norm":
        rows = x.reshape(*x.shape[: args[3]], -1)
    else:
        rows = x.reshape(len(x), args[1] if name == "group_norm" else x.shape[1], -1)
    mean = rows.mean(-1, keepdims=True)
    deviation = np.sqrt(rows.var(-1, keepdims=True) + args[-1])
    offset = abs(mean) / deviation
    error = offset * (1 + offset * abs(rows - mean) / deviation)
    return error.reshape(x.shape) * (1 if weight is None else abs(weight).max())


def _widened(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.kind in "biu" else array.astype(np.float64)


def _narrowed(array: np.ndarray, value: Value) -> np.ndarray:
    return as_dtype(array, value.dtype) if value.dtype in dtypes.FLOATS else array


def _typed(array: np.ndarray, value: Value) -> np.ndarray:
    if value.dtype is None:
        return _widened(array)
    return array.astype(
        np.float64 if value.dtype in dtypes.FLOATS else dtypes.to_numpy(value.dtype)
    )
