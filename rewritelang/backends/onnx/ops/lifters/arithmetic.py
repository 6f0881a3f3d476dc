"""Lifters of elementwise operators, reductions, normalizations and products."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rewritelang.backends.forms import is_plain_equation
from rewritelang.backends.onnx.io.protos import DTYPES
from rewritelang.backends.onnx.model import is_training
from rewritelang.backends.onnx.ops import dialect
from rewritelang.backends.onnx.ops.dialect import need
from rewritelang.backends.onnx.ops.lifters.registry import (
    NodeView,
    ints,
    lifts,
    number_in,
    only,
    op_type_at,
)
from rewritelang.ir import Value, dims, dtypes

# Elementwise


_VARIADIC = {"Sum": "add", "Max": "maximum", "Min": "minimum"}


def _plain(name: str) -> Callable[..., tuple]:
    return lambda _, *inputs: (name, *inputs)


for _name, _op_type in dialect.PLAIN.items():
    if _op_type not in (*_VARIADIC, "Div"):
        lifts(_op_type)(_plain(_name))


@lifts("Div")
def _divide(at: NodeView, a: Value, b: Value) -> tuple:
    if a.contents is not None and a.contents.size and b.contents is not None:
        for size in b.contents.flat:  # a division of integers by 0 fails
            if dims.at_most(0, size):
                at.note_least(size, 1)
    return "div", a, b


@lifts(*_VARIADIC)
def _variadic(at: NodeView, *inputs: Value) -> tuple:
    need(len(inputs) <= 2)
    return _VARIADIC[op_type_at(at)] if len(inputs) == 2 else "identity", *inputs


@lifts("Pow")
def _pow(at: NodeView, a: Value, b: Value) -> tuple:
    if a.dtype != b.dtype:
        need(a.dtype in dtypes.FLOATS and b.shape == ())
        exponent = number_in(b)
        b = at.graph.literal(float(exponent), a.dtype or "")
        need(number_in(b) == exponent)
    need(a.dtype not in dtypes.INTEGERS)  # the runtime goes through float64
    return "pow", a, b


@lifts("Mod")
def _mod(_: NodeView, a: Value, b: Value, fmod: int) -> tuple:
    need(a.dtype is not None and a.dtype not in (dialect.WIDE_INTEGERS if fmod else dtypes.FLOATS))
    return "fmod" if fmod else "remainder", a, b


@lifts("Cast")
def _cast(_: NodeView, x: Value, to: int) -> tuple:
    need(DTYPES.get(to) in dtypes.COMPUTABLE and x.dtype in (None, *dtypes.COMPUTABLE))
    return "cast", x, DTYPES[to]


@lifts("CastLike")
def _cast_like(_: NodeView, x: Value, like: Value) -> tuple:
    need(like.dtype in dtypes.COMPUTABLE and x.dtype in (None, *dtypes.COMPUTABLE))
    return "cast", x, like.dtype


@lifts("Dropout")
def _dropout(at: NodeView, x: Value, *_: Value, ratio: float = 0, seed: int = 0) -> tuple:
    need(not is_training(at.node.kind, at.node.inputs, (), 1))
    return "identity", x


@lifts("Clip")
def _clip(_: NodeView, x: Value, min: Any = None, max: Any = None) -> tuple:
    """A bound that is left out is the largest finite number, so it does clip an infinity."""
    need(x.dtype in dtypes.COMPUTABLE)
    need(x.dtype != "f16" or None not in (min, max))  # onnxruntime may use float32's defaults
    defaults = dialect.clip_defaults(x.dtype)
    low, high = (d if b is None else number_in(b) for b, d in zip((min, max), defaults))
    need(not math.isnan(low) and not math.isnan(high))
    return "clip", x, low, high


lifts("Elu")(lambda _, x, alpha: ("elu", x, alpha))
lifts("LeakyRelu")(lambda _, x, alpha: ("leaky_relu", x, alpha))
lifts("HardSigmoid")(lambda _, x, alpha, beta: ("hardsigmoid", x, alpha, beta))
lifts("Gelu")(lambda _, x, approximate: ("gelu", x, approximate))


# Reductions and normalizations


@lifts(*dialect.REDUCTIONS.values())
def _reduce(
    at: NodeView, x: Value, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> tuple:
    axes = () if axes is None else ints(axes)
    if not axes and noop_with_empty_axes:
        return "identity", x
    return dialect.REDUCTION_NAMES[op_type_at(at)], x, axes or None, bool(keepdims)


@lifts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(at: NodeView, x: Value) -> tuple:
    need(x.rank > 2)
    return "mean" if "Average" in at.node.kind else "amax", x, tuple(range(2, x.rank)), True


@lifts("ArgMax", "ArgMin")
def _position(at: NodeView, x: Value, axis: int, keepdims: int) -> tuple:
    return op_type_at(at).lower(), x, axis, bool(keepdims)


@lifts("Softmax", "LogSoftmax")
def _softmax(at: NodeView, x: Value, axis: int) -> tuple:
    if at.since < 13:
        axis = dialect.only_softmax_axis(x.shape, axis)
    return "softmax" if op_type_at(at) == "Softmax" else "log_softmax", x, axis


@lifts("BatchNormalization")
def _batch_norm(at: NodeView, *inputs: Value, epsilon: float, momentum: float) -> tuple:
    need(len(at.node.outputs) == 1)
    return "batch_norm", *inputs, epsilon


@lifts("LayerNormalization")
def _layer_norm(
    _: NodeView, x: Value, w: Value, b: Any = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple:
    need(dialect.stashes_well(x, stash_type))
    return "layer_norm", x, w, b, axis, epsilon


@lifts("RMSNormalization")
def _rms_norm(_: NodeView, x: Value, w: Value, axis: int, epsilon: float, stash_type: int) -> tuple:
    need(dialect.stashes_well(x, stash_type))
    return "rms_norm", x, w, axis, epsilon


@lifts("GroupNormalization")
def _group_norm(
    at: NodeView, x: Value, w: Value, b: Value, num_groups: int, epsilon: float
) -> tuple:
    # Before opset 21 the weight and bias are for each group.
    need((at.since >= 21 or x.dims[1:2] == (num_groups,)) and x.dtype != "f64")
    return "group_norm", x, num_groups, w, b, epsilon


lifts("InstanceNormalization")(lambda _, x, w, b, epsilon: ("instance_norm", x, w, b, epsilon))
lifts("CumSum")(lambda _, x, axis: ("cumsum", x, only(ints(axis))))


# Products and attention


@lifts("Gemm")
def _gemm(
    _: NodeView, a: Value, b: Value, c: Any = None, *, alpha: float, beta: float, transB: int
) -> tuple:
    if transB:
        need(alpha == 1 and b.rank == 2 and (c is None or (beta == 1 and c.dims == b.dims[:1])))
        return "linear", a, b, c
    need(c is not None or alpha == 1)
    return ("matmul", a, b) if c is None else ("addmm", c, a, b, beta, alpha)


@lifts("Einsum")
def _einsum(_: NodeView, *operands: Value, equation: str) -> tuple:
    need(is_plain_equation(equation))
    return "einsum", equation, operands


@lifts("Attention")
def _attention(
    _: NodeView,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *cache: Value,
    is_causal: int,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
) -> tuple:
    need(not cache and q.rank == 4 and (scale is None or scale > 0))
    if mask is not None:
        # A short last axis is padded, not broadcast.
        need(mask.rank >= 2 and (mask.dims[-1] != 1 or k.dims[2:3] == (1,)))
        need(not dialect.may_hold_minimum(mask))
    return "attention", q, k, v, mask, scale, bool(is_causal)


@lifts("RotaryEmbedding")
def _rotary(
    _: NodeView, x: Value, *tables: Value, rotary_embedding_dim: int, num_heads: int = 0
) -> tuple:
    need(len(tables) == 2 and x.rank == 4 and rotary_embedding_dim in (0, x.dims[3]))
    return "rotary", x, *tables
