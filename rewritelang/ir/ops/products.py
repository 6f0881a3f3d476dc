"""Matrix products and attention."""

from typing import Any

import numpy as np

from rewritelang.ir import Dim, Shape, Sym, Unknown, Value
from rewritelang.ir.dtypes import FLOATS
from rewritelang.ir.op import NUMERIC, Cost, Kind, Op, Param, require, require_equal
from rewritelang.ir.ops.elementwise import broadcast_shapes, require_broadcast_to
from rewritelang.ir.ops.reductions import log_softmax
from rewritelang.ir.traits import Trait

Array = np.ndarray


def _matmul_shape(a: Value, b: Value) -> Shape:
    require(a.rank and b.rank, "matmul takes no scalar")
    require_equal(a.dims[-1], b.dims[-2:][0], "the inner sizes differ")
    columns = b.dims[-1:] if b.rank > 1 else ()
    return (*broadcast_shapes([a.dims[:-2], b.dims[:-2]]), *a.dims[-2:-1], *columns)


def _addmm_shape(c: Value, a: Value, b: Value, *_: float) -> Shape:
    require(a.rank == b.rank == 2, "addmm multiplies matrices")
    shape = _matmul_shape(a, b)
    require_broadcast_to(c, shape, "the addend")
    return shape


def _linear_shape(x: Value, weight: Value, bias: Value | None) -> Shape:
    require(x.rank and weight.rank == 2, "linear takes a matrix as its weight")
    require_equal(x.dims[-1], weight.dims[1], "the inner sizes differ")
    require_broadcast_to(bias, weight.dims[:1], "the bias")
    return (*x.dims[:-1], weight.dims[0])


def _explicit_equation(equation: str, operands: tuple[Value, ...]) -> tuple:
    equation = equation.replace(" ", "")
    if "->" not in equation:
        once = sorted(c for c in equation if c.isalpha() and equation.count(c) == 1)
        equation += "->" + ("..." if "..." in equation else "") + "".join(once)
    return equation, operands


def _einsum_shape(equation: str, operands: tuple[Value, ...]) -> Shape:
    given, wanted = equation.split("->")
    require(given.count(",") + 1 == len(operands), "the equation names another number of operands")
    sizes: dict[str, Shape] = {}
    for letters, operand in zip(given.replace("...", ".").split(","), operands):
        spare, axis = operand.rank - len(letters) + 1, 0
        require(spare >= 0 if "." in letters else spare == 1, "an operand has another rank")
        for letter in letters:
            end = axis + (spare if letter == "." else 1)
            sizes[letter] = broadcast_shapes([sizes.get(letter, ()), operand.dims[axis:end]])
            axis = end
    return tuple(size for letter in wanted.replace("...", ".") for size in sizes.get(letter, ()))


def _attention_with_scale(q: Value, k: Value, v: Value, mask: Any, scale: Any, *rest: Any) -> Any:
    if scale is None:
        if isinstance(width := q.dims[-1], Sym):
            raise Unknown("the default scale depends on a dynamic size")
        scale = max(width, 1) ** -0.5
    return q, k, v, mask, float(scale), *rest


def _attention_shape(q: Value, k: Value, v: Value, mask: Value | None, *rest: Any) -> Shape:
    require(q.rank == k.rank == v.rank == 4, "attention takes [batch, heads, length, width]")
    pairs: list[tuple[Dim, Dim]] = [*zip(k.dims[:3], v.dims[:3])]
    pairs += [(q.dims[0], k.dims[0]), (q.dims[3], k.dims[3])]
    for a, b in pairs:
        require_equal(a, b, "the sizes of q, k and v don't agree")
    require(k.dims[1] != 0 and q.dims[1] % k.dims[1] == 0, "k's heads must divide q's")
    require(mask is None or mask.dtype in (None, "bool", q.dtype), "the mask has another dtype")
    require(mask is None or not rest[1], "attention takes a mask or is causal, not both")
    require(rest[2] >= 0, "softcap is negative")
    require_broadcast_to(mask, (*q.dims[:3], k.dims[2]), "the mask")
    return (*q.dims[:3], v.dims[3])


def _scores(q: Array, k: Array, mask: Any, scale: float, causal: bool, softcap: float) -> Array:
    scores = q @ np.repeat(k, q.shape[1] // k.shape[1], 1).swapaxes(2, 3) * scale
    if softcap:
        scores = np.tanh(scores / softcap) * softcap
    if causal:
        mask = np.tri(q.shape[2], k.shape[2], dtype=bool)
    if mask is not None:
        mask = np.broadcast_to(mask, scores.shape)
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    return scores


def _attention(q: Array, k: Array, v: Array, *rest: Any) -> Array:
    scores = _scores(q, k, *rest)
    masked = (scores == -np.inf).all(3, keepdims=True)
    weights = np.where(masked, 0, np.exp(log_softmax(scores, 3)))
    return weights @ np.repeat(v, q.shape[1] // v.shape[1], 1)


def _score_error(q: Array, k: Array, v: Array, *rest: Any) -> Any:
    """A score is off by a last place, even where a cap or a mask makes all of its row alike."""
    leading = abs(_scores(q, k, *rest).max(3, keepdims=True, initial=-np.inf))
    return np.where(np.isfinite(leading), leading, 0) / 8 * _attention(q, k, abs(v), *rest)


def _rotary_shape(x: Value, cos: Value, sin: Value) -> Shape:
    require(x.rank == 4, "rotary takes [batch, heads, length, width]")
    batch, _, length, width = x.dims
    fits = cos.dims == sin.dims == (batch, length, width // 2) and width % 2 == 0
    require(fits, "cos and sin are [batch, length, width / 2]")
    return x.dims


def _rotary(x: Array, cos: Array, sin: Array) -> Array:
    (first, second), cos, sin = np.split(x, 2, 3), cos[:, None], sin[:, None]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], 3)


OPS = [
    Op(
        "matmul",
        "`a @ b`, as in NumPy.",
        (Param("a"), Param("b")),
        _matmul_shape,
        np.matmul,
        NUMERIC,
        cost=Cost.PRODUCT,
    ),
    Op(
        "addmm",
        "`beta * c + alpha * (a @ b)` for matrices `a` and `b`; `c` is unread if `beta` is 0.",
        (*map(Param, "cab"), Param("beta", Kind.NUMBER, 1.0), Param("alpha", Kind.NUMBER, 1.0)),
        _addmm_shape,
        lambda c, a, b, beta, alpha: alpha * (a @ b) + (beta * c if beta else 0),
        FLOATS,
        cost=Cost.PRODUCT,
    ),
    Op(
        "linear",
        "`x` times the transposed `weight`, plus `bias`.",
        (Param("x"), Param("weight"), Param("bias", default=None)),
        _linear_shape,
        lambda x, weight, bias: x @ weight.T + (0 if bias is None else bias),
        FLOATS,
        cost=Cost.PRODUCT,
    ),
    Op(
        "einsum",
        "A sum of products; the equation is read without spaces and with its `->` part.",
        (Param("equation", Kind.STRING), Param("operands", Kind.TENSORS)),
        _einsum_shape,
        lambda equation, operands: np.einsum(equation, *operands),
        NUMERIC,
        normalize=_explicit_equation,
        cost=Cost.PRODUCT,
    ),
    Op(
        "attention",
        "`softmax(q @ transposed k * scale + mask) @ v` on [batch, heads, length, width]. `k` and"
        " `v` may have fewer heads. A boolean mask is true where attention is allowed; a row that"
        " is wholly masked gives zeros. `scale` defaults to `width ** -0.5`. With `softcap`, the"
        " scores are `tanh(scores / softcap) * softcap` before the mask. Unspecified where `q`,"
        " `k` or `v` isn't finite.",
        (
            *map(Param, "qkv"),
            Param("mask", default=None, accepts=(*FLOATS, "bool")),
            Param("scale", Kind.NUMBER, None),
            Param("causal", Kind.FLAG, False),
            Param("softcap", Kind.NUMBER, 0.0),
        ),
        _attention_shape,
        _attention,
        FLOATS,
        normalize=_attention_with_scale,
        cost=Cost.TWO_PRODUCTS,
        error_scale=_score_error,
        traits=Trait.SCALES_LATE | Trait.AVERAGES,
    ),
    Op(
        "rotary",
        "Rotates element i of each head with element i + width / 2. `x` is [batch, heads, length,"
        " width]; `cos` and `sin` are [batch, length, width / 2].",
        (Param("x"), Param("cos"), Param("sin")),
        _rotary_shape,
        _rotary,
        FLOATS,
    ),
]
