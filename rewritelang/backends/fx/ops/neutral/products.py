"""Matrix products, attention, convolutions and pools."""

import math
from collections.abc import Sequence
from typing import Any

from rewritelang.backends.forms import (
    is_fusing,
    is_plain_equation,
    may_absorb_scores,
)
from rewritelang.backends.fx.ops.arguments import Arguments
from rewritelang.backends.fx.ops.calls import aten_call
from rewritelang.backends.fx.ops.emission import Emission
from rewritelang.backends.fx.ops.neutral.registry import (
    SUMMED_AS_THEY_ARE,
    Ints,
    Lifted,
    direct,
    emits,
    lifts,
    must_have,
)
from rewritelang.ir import (
    Shape,
    Value,
    dims,
    dtypes,
)
from rewritelang.ir.ops.analysis import value_range
from rewritelang.ir.types import need

_SAFE_MASK = -1e37  # lower numbers are moved toward this one, and keep their order

direct("addmm", "linear")
lifts("matmul")(lambda a: ("matmul", a.x, a["other"]))
lifts("mm", "bmm")(lambda a: ("matmul", a.x, a["mat2"]))


@emits("matmul")
def _emit_matmul(e: Emission, name: str, a: Value, b: Value) -> Value:
    if e.core and a.shape and b.shape and a.rank == b.rank and a.shape[:-2] == b.shape[:-2]:
        name = {2: "mm", 3: "bmm"}.get(a.rank, name)
    return e.aten(name, a, b)


@lifts("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu")
def _attention(a: Arguments) -> Lifted:
    a.get("enable_gqa")  # implied by the numbers of heads
    q, k, v = a["query"], a["key"], a["value"]
    need(q.rank == k.rank == v.rank == 4 and k.dims[:2] == v.dims[:2])
    need(q.dims[0] == k.dims[0] or 1 not in (q.dims[0], k.dims[0]))  # no broadcasting
    return "attention", q, k, v, a["attn_mask"], a["scale"], a["is_causal"], 0.0


@emits("attention")
def _emit_attention(
    e: Emission, _: str, q: Value, k: Value, v: Value, mask: Any, *rest: Any
) -> Value:
    scale, causal, softcap = rest
    must_have(not softcap, "attention with a soft cap")
    # The kernel scales what it has masked, which gives NaN.
    must_have(not causal or scale is None or scale > 0, "causal attention with such a scale")
    while mask is not None and mask.rank < 2:
        mask = e.builder.apply("unsqueeze", mask, (0,))
    apply, fusing = e.builder.apply, is_fusing(e.builder, "attention")
    if fusing and mask is not None and may_absorb_scores(mask):
        # The kernel adds the mask in float32. Separate steps lose a masked row's scores in float16.
        sees_a_key = e.aten("any.dim", apply("gt", mask, dtypes.limits("f16")[0] / 2), -1, True)
        q = apply("mul", q, apply("cast", sees_a_key, "f16"))
    elif fusing and mask is not None and _may_overflow_on_a_gpu(mask):
        mask = apply("maximum", mask, apply("add", apply("mul", mask, 0.25), _SAFE_MASK))
    grouped = q.dims[1] != k.dims[1]
    name = "scaled_dot_product_attention"
    y = e.aten(name, q, k, v, mask, 0.0, bool(causal), scale=scale, enable_gqa=grouped)
    if not fusing:
        return y
    # The kernel gives zeros for a row without a finite score, which would hide an overflow.
    of_keys = apply("sum", apply("mul", k, 0), tuple(range(k.rank)))
    nan_or_zero = apply("sum", apply("mul", q, of_keys), (-1,), True)
    return apply("add", y, apply("where", apply("eq", y, 0), nan_or_zero, 0))  # keeps y's gradient


def _may_overflow_on_a_gpu(mask: Value) -> bool:
    """CUDA's kernels multiply by log2(e), so a row of the least finite number would give zeros."""
    if mask.dtype not in ("f32", "bf16"):
        return False
    if mask.const is None:
        return value_range(mask)[0] < _SAFE_MASK
    greatest = mask.const.array().astype(float).max(-1, initial=-math.inf)
    return bool(((greatest < _SAFE_MASK) & (greatest > -math.inf)).any())


@lifts("einsum")
def _einsum(a: Arguments) -> Lifted:
    need(is_plain_equation(a["equation"]) and a["tensors"][0].dtype in SUMMED_AS_THEY_ARE)
    return "einsum", a["equation"], a["tensors"]


@emits("einsum")
def _emit_einsum(e: Emission, name: str, equation: str, operands: Sequence[Value]) -> Value:
    must_have(operands[0].dtype in SUMMED_AS_THEY_ARE, f"{name} that gives {operands[0].dtype}")
    return e.aten(name, equation, operands)


@lifts("convolution", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)))
def _conv(a: Arguments) -> Lifted:
    x, weight = a.x, a["weight"]
    need(x.rank == weight.rank)
    space = x.rank - 2
    stride, dilation = a.ints("stride", space), a.ints("dilation", space)
    if a["padding"] == "same":
        total = [gap * (width - 1) for gap, width in zip(dilation, weight.dims[2:])]
        need(dims.is_static(total))
        padding: Any = (*(n // 2 for n in total), *(n - n // 2 for n in total))
    else:
        padding = 0 if a["padding"] == "valid" else a.ints("padding", space) * 2
    extra = a.ints("output_padding", space) if "output_padding" in a else ()
    if a.get("transposed", "transpose" in a.name):
        return "conv_transpose", x, weight, a["bias"], stride, padding, extra, dilation, a["groups"]
    return "conv", x, weight, a["bias"], stride, padding, dilation, a["groups"]


def _symmetric(name: str, padding: Ints) -> Ints:
    space = len(padding) // 2
    must_have(space <= 3, f"{name} over {space} axes")
    must_have(padding[:space] == padding[space:], f"{name} with uneven padding")
    return padding[:space]


@emits("conv")
def _emit_conv(e: Emission, name: str, x: Value, weight: Value, bias: Any, *geometry: Any) -> Value:
    stride, padding, dilation, groups = geometry
    window = stride, _symmetric(name, padding), dilation
    if e.core:
        return e.aten("convolution", x, weight, bias, *window, False, [0] * len(stride), groups)
    return e.aten(f"conv{len(stride)}d", x, weight, bias, *window, groups)


@emits("conv_transpose")
def _emit_conv_transpose(e: Emission, name: str, *args: Any) -> Value:
    *operands, stride, padding, extra, dilation, groups = args
    padding = _symmetric(name, padding)
    small = all(more < max(each) for more, *each in zip(extra, stride, dilation))
    must_have(small, f"{name} with this much output padding")
    if e.core:
        return e.aten("convolution", *operands, stride, padding, dilation, True, extra, groups)
    overload = f"{name}{len(stride)}d{'.input' * (len(stride) > 1)}"
    return e.aten(overload, *operands, stride, padding, extra, groups, dilation)


@lifts(*(f"max_pool{n}d{tail}" for n in (1, 2, 3) for tail in ("", "_with_indices")))
@lifts("avg_pool1d", "avg_pool2d", "avg_pool3d")
def _pool(a: Arguments) -> Lifted:
    name, space = a.name[:8], int(a.name[8])
    need(a.x.rank == space + 2)
    kernel = a.ints("kernel_size", space)
    window = kernel, a.ints("stride", space) or kernel, a.ints("padding", space) * 2
    indices = a.node.outputs[1:]
    if indices and (indices[0].users or a.source.dialect != "core"):
        return (
            "max_pool_with_indices",
            a.x,
            *window,
            a.ints("dilation", space),
            a["ceil_mode"],
            False,
        )
    if name == "max_pool":
        return name, a.x, *window, a.ints("dilation", space), a["ceil_mode"]
    return name, a.x, *window, 1, a["ceil_mode"], a["count_include_pad"]


@emits("max_pool", "max_pool_with_indices", "avg_pool")
def _emit_pool(e: Emission, name: str, x: Value, kernel: Ints, stride: Ints, *rest: Any) -> Any:
    padding, dilation, *flags = rest
    padding, overload = _symmetric(name, padding), f"{name[:8]}{len(kernel)}d"
    must_have(
        all(2 * p <= k for p, k in zip(padding, kernel)), f"{name} padded by over half a window"
    )
    if name == "max_pool":
        overload += "_with_indices" * (e.core and len(kernel) > 1)
        return e.aten(overload, x, kernel, stride, padding, dilation, *flags)
    if name == "max_pool_with_indices":
        window = kernel, stride, padding, dilation, flags[0]
        y, indices = e.add(*aten_call(f"{overload}_with_indices", x, *window))
        return y, _flattened(e, indices, x.dims) if flags[1] else indices
    must_have(set(dilation) == {1}, f"dilated {name}")
    if len(kernel) == 3:
        must_have(x.dtype in ("f32", "f64"), f"{overload} on {x.dtype}")
        must_have(all(map(dims.at_most, kernel, x.dims[2:])), f"{overload} wider than its input")
    return e.aten(overload, x, kernel, stride, padding, *flags)


def _flattened(e: Emission, indices: Value, shape: Shape) -> Value:
    """Places in a channel as places in the whole tensor."""
    apply = e.builder.apply
    planes = apply("arange", 0, shape[0] * shape[1])
    planes = apply("reshape", planes, (*shape[:2], *[1] * (len(shape) - 2)))
    return apply("add", indices, e.aten("mul.Tensor", planes, e.size(dims.product(shape[2:]))))
