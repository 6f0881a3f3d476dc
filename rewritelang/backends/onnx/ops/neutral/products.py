"""Matrix products and attention."""

from typing import Any

from rewritelang.backends.forms import is_fusing, is_plain_equation, may_absorb_scores
from rewritelang.backends.onnx.ops import dialect, spelling
from rewritelang.backends.onnx.ops.emission import Emission
from rewritelang.backends.onnx.ops.neutral.registry import (
    NodeView,
    direct,
    emits,
    lifts,
    refuse_if,
)
from rewritelang.ir import Value, dtypes
from rewritelang.ir.op import same_in_float32
from rewritelang.ir.ops import OPS
from rewritelang.ir.types import need

direct("matmul", "MatMul")


@lifts("Gemm")
def _gemm(
    _: NodeView, a: Value, b: Value, c: Any = None, *, alpha: float, beta: float, transB: int
) -> tuple:
    if transB:
        need(alpha == 1 and b.rank == 2 and (c is None or (beta == 1 and c.dims == b.dims[:1])))
        return "linear", a, b, c
    need(c is not None or alpha == 1)
    return ("matmul", a, b) if c is None else ("addmm", c, a, b, beta, alpha)


@emits("addmm")
def _emit_addmm(
    b: Emission, _: str, c: Value, x: Value, y: Value, beta: float, alpha: float
) -> Value:
    refuse_if(x.rank != 2 or y.rank != 2 or c.rank > 2, "Gemm takes matrices only")
    return b.node("Gemm", x, y, c, alpha=alpha, beta=beta)


@emits("linear")
def _emit_linear(b: Emission, _: str, x: Value, weight: Value, bias: Value | None) -> Value:
    refuse_if(x.rank != 2, "Gemm takes matrices only")
    return b.node("Gemm", x, weight, bias, transB=1)


@lifts("Einsum")
def _einsum(_: NodeView, *operands: Value, equation: str) -> tuple:
    need(is_plain_equation(equation))
    return "einsum", equation, operands


@emits("einsum")
def _emit_einsum(b: Emission, _: str, equation: str, operands: tuple[Value, ...]) -> Value:
    refuse_if(not is_plain_equation(equation), "ONNX reads this equation differently")
    return b.node("Einsum", *operands, equation=equation)


@lifts("Attention")
def _attention(
    _: NodeView,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *cache: Value,
    is_causal: int,
    softcap: float,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
) -> tuple:
    need(not cache and q.rank == 4 and (scale is None or scale > 0))
    if mask is not None:
        # A short last axis is padded, not broadcast.
        need(mask.rank >= 2 and (mask.dims[-1] != 1 or k.dims[2:3] == (1,)))
        need(not dialect.may_hold_minimum(mask))
    return "attention", q, k, v, mask, scale, bool(is_causal), softcap


@emits("attention")
def _emit_attention(
    b: Emission, _: str, q: Value, k: Value, v: Value, mask: Any, *rest: Any
) -> Value:
    scale, causal, softcap = rest
    b.needs(23, "onnx.Attention")
    refuse_if(q.rank != 4 or not scale > 0, "Attention takes rank 4 and a positive scale")
    if mask is not None:
        if may_absorb_scores(mask) and is_fusing(b.builder, "attention"):
            # The kernel adds the mask in float16, where onnxruntime's separate steps keep float32.
            apply, least = b.builder.apply, dtypes.limits("f16")[0]
            # A row is only raised, so that no element grows and loses digits.
            mask = apply("sub", mask, apply("clip", apply("amax", mask, (-1,), True), least, 0))
        if dialect.may_hold_minimum(mask):
            below_one = 1 - 2.0 ** -dtypes.PRECISION_BITS.get(q.dtype or "", 0)
            mask = b.builder.apply("mul", mask, below_one)
        # The kernel broadcasts the batch and the heads only.
        whole = OPS["expand"].normalized([mask, (q.dims[2], k.dims[2])])[1]
        if whole != mask.shape:
            mask = b.node("Expand", mask, spelling.expansion(b, mask, whole))
    width = q.dims[3]
    usual = isinstance(width, int) and width > 0 and same_in_float32(scale, width**-0.5)
    return b.node(
        "Attention",
        q,
        k,
        v,
        mask,
        scale=None if usual else scale,
        is_causal=causal,
        softcap=softcap or None,
    )


@lifts("RotaryEmbedding")
def _rotary(
    _: NodeView, x: Value, *tables: Value, rotary_embedding_dim: int, num_heads: int = 0
) -> tuple:
    need(len(tables) == 2 and x.rank == 4 and rotary_embedding_dim in (0, x.dims[3]))
    return "rotary", x, *tables


emits("rotary")(lambda b, _, x, cos, sin: b.node("RotaryEmbedding", x, cos, sin))
