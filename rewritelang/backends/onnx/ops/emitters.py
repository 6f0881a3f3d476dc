"""Neutral operators as ONNX nodes: one node each, or a refusal."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from rewritelang.backends.forms import is_fusing, is_plain_equation, may_absorb_scores, registrar
from rewritelang.backends.onnx.io.protos import CODES, Packed
from rewritelang.backends.onnx.ops import dialect, spelling
from rewritelang.backends.onnx.ops.emission import Emission
from rewritelang.backends.onnx.types.emptiness import least_in, lowest
from rewritelang.ir import Dim, Number, Refused, Shape, Sym, Unknown, Value, dims, dtypes
from rewritelang.ir.op import same_in_float32
from rewritelang.ir.ops import OPS, Op
from rewritelang.ir.ops.analysis import value_range

Ints = tuple[int, ...]
_EMITTERS: dict[str, Callable[..., Any]] = {}
emits = registrar(_EMITTERS)


def emit(b: Emission, op: Op, args: tuple[Any, ...]) -> Sequence[Value]:
    if op.name in dialect.PLAIN:
        if op.name in ("maximum", "minimum") and args[0].shape != args[1].shape:
            b.needs(8, f"{op.name} with broadcasting")
        return [b.node(dialect.PLAIN[op.name], *args)]
    if op.name not in _EMITTERS:
        raise Refused(f"ONNX has no operator for {op.name}")
    result = _EMITTERS[op.name](b, op.name, *args)
    return result if op.multiple else [result]


def _refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise Refused(reason)


def _unless(value: Any, default: int) -> Any:
    """None for a list that holds only its default."""
    return None if all(each == default for each in value) else value


def _filled(b: Emission, given: Value | None, fill: int, shape: Shape, like: Value) -> Value:
    """`given`, or a constant in its place where ONNX can't do without."""
    if given is not None:
        return given
    if not dims.is_static(shape) or like.dtype is None:
        raise Unknown("ONNX needs a weight here, and its type isn't known")
    sizes: Any = shape
    return b.builder.constant(np.full(sizes, fill, dtypes.to_numpy(like.dtype)))


# Elementwise

emits("rsqrt")(lambda b, _, x: b.node("Reciprocal", b.node("Sqrt", x)))
emits("ne")(lambda b, _, x, y: b.node("Not", b.node("Equal", x, y)))
emits("elu")(lambda b, _, x, alpha: b.node("Elu", x, alpha=alpha))
emits("leaky_relu")(lambda b, _, x, slope: b.node("LeakyRelu", x, alpha=slope))
emits("hardsigmoid")(lambda b, _, x, a, c: b.node("HardSigmoid", x, alpha=a, beta=c))
emits("gelu")(lambda b, _, x, approximate: b.node("Gelu", x, approximate=approximate))


@emits("cast")
def _cast(b: Emission, _: str, x: Value, dtype: str) -> Value:
    _refuse_if(dtype not in dtypes.COMPUTABLE, f"can't cast to {dtype}")
    if dtype == "bf16":
        b.needs(13, "a cast to bf16")
    return b.node("Cast", x, to=CODES[dtype])


@emits("pow")
def _pow(b: Emission, _: str, x: Value, y: Value) -> Value:
    _refuse_if(x.dtype not in dtypes.FLOATS, "onnxruntime's Pow is exact only on floats")
    return b.node("Pow", x, y)


@emits("remainder", "fmod")
def _mod(b: Emission, name: str, x: Value, y: Value) -> Value:
    unfit = dialect.WIDE_INTEGERS if name == "fmod" else dtypes.FLOATS
    _refuse_if(x.dtype in (None, *unfit), f"ONNX has no exact {name} on {x.dtype}")
    return b.node("Mod", x, y, fmod=name == "fmod")


@emits("floor_divide")
def _floor_divide(b: Emission, _: str, x: Value, y: Value) -> Value:
    alike = x.dtype in dtypes.INTEGERS and min(value_range(x)[0], value_range(y)[0]) >= 0
    _refuse_if(not alike, "ONNX's Div rounds toward zero, not down")
    return b.node("Div", x, y)


@emits("clip")
def _clip(b: Emission, _: str, x: Value, low: Number, high: Number) -> Value:
    bounds = [None if n == d else n for n, d in zip((low, high), dialect.clip_defaults(x.dtype))]
    if x.dtype == "f16":  # onnxruntime may clip it as float32, with that dtype's defaults
        bounds = [low, high]
    if x.dtype != "f32" or low > high:
        b.needs(11, "this Clip")
    if b.opset < 11:
        return b.node("Clip", x, min=bounds[0], max=bounds[1])
    return b.node(
        "Clip", x, *(None if n is None else b.builder.literal(n, x.dtype) for n in bounds)
    )


# Reductions and normalizations


def _axis(b: Emission, *axes: int) -> None:
    if min(axes, default=0) < 0:
        b.needs(11, "a negative axis")


@emits(*dialect.REDUCTIONS)
def _reduce(b: Emission, name: str, x: Value, axes: Ints | None, keepdim: bool) -> Value:
    if axes == ():
        return b.node("Identity", x)
    _axis(b, *axes or ())
    return b.with_list(dialect.REDUCTIONS[name], x, "axes", axes, keepdims=keepdim)


@emits("argmax", "argmin")
def _position(b: Emission, name: str, x: Value, axis: int, keepdim: bool) -> Value:
    _axis(b, axis)
    return b.node("ArgMax" if name == "argmax" else "ArgMin", x, axis=axis, keepdims=keepdim)


@emits("softmax", "log_softmax")
def _softmax(b: Emission, name: str, x: Value, axis: int) -> Value:
    _axis(b, axis)
    if b.opset < 13 and axis != -1 and set(x.dims[axis + 1 :]) - {1}:
        b.needs(13, f"{name} on an inner axis")
    return b.node("Softmax" if name == "softmax" else "LogSoftmax", x, axis=axis)


@emits("layer_norm", "rms_norm")
def _trailing_norm(b: Emission, name: str, x: Value, weight: Any, *rest: Any) -> Value:
    *bias, axis, eps = rest
    op_type = "LayerNormalization" if name == "layer_norm" else "RMSNormalization"
    if x.shape is not None:
        axis -= x.rank
    weight = weight or _filled(b, None, 1, x.dims[axis:], x)
    stash = CODES["f64"] if x.dtype == "f64" and name == "rms_norm" else None
    return b.node(op_type, x, weight, *bias, axis=axis, epsilon=eps, stash_type=stash)


def _per_channel(b: Emission, x: Value, weight: Any, bias: Any) -> tuple[Value, Value, Value]:
    return x, _filled(b, weight, 1, x.dims[1:2], x), _filled(b, bias, 0, x.dims[1:2], x)


@emits("batch_norm")
def _batch_norm(b: Emission, _: str, x: Value, weight: Any, bias: Any, *rest: Any) -> Value:
    return b.node(
        "BatchNormalization", *_per_channel(b, x, weight, bias), *rest[:2], epsilon=rest[2]
    )


@emits("group_norm")
def _group_norm(
    b: Emission, _: str, x: Value, groups: int, weight: Any, bias: Any, eps: float
) -> Value:
    b.needs(21, "onnx.GroupNormalization")
    operands = _per_channel(b, x, weight, bias)
    return b.node("GroupNormalization", *operands, num_groups=groups, epsilon=eps)


@emits("instance_norm")
def _instance_norm(b: Emission, _: str, x: Value, weight: Any, bias: Any, eps: float) -> Value:
    return b.node("InstanceNormalization", *_per_channel(b, x, weight, bias), epsilon=eps)


emits("cumsum")(lambda b, _, x, axis: b.node("CumSum", x, b.ints(axis)))


# Products and attention


@emits("addmm")
def _addmm(b: Emission, _: str, c: Value, x: Value, y: Value, beta: float, alpha: float) -> Value:
    _refuse_if(x.rank != 2 or y.rank != 2 or c.rank > 2, "Gemm takes matrices only")
    return b.node("Gemm", x, y, c, alpha=alpha, beta=beta)


@emits("linear")
def _linear(b: Emission, _: str, x: Value, weight: Value, bias: Value | None) -> Value:
    _refuse_if(x.rank != 2, "Gemm takes matrices only")
    return b.node("Gemm", x, weight, bias, transB=1)


@emits("einsum")
def _einsum(b: Emission, _: str, equation: str, operands: tuple[Value, ...]) -> Value:
    _refuse_if(not is_plain_equation(equation), "ONNX reads this equation differently")
    return b.node("Einsum", *operands, equation=equation)


@emits("attention")
def _attention(
    b: Emission, _: str, q: Value, k: Value, v: Value, mask: Any, scale: float, causal: bool
) -> Value:
    b.needs(23, "onnx.Attention")
    _refuse_if(q.rank != 4 or not scale > 0, "Attention takes rank 4 and a positive scale")
    if mask is not None:
        if may_absorb_scores(mask) and is_fusing(b.builder, "attention"):
            # The kernel adds the mask in float16, where onnxruntime's separate steps keep float32.
            apply, least = b.builder.apply, dtypes.limits("f16")[0]
            mask = apply("sub", mask, apply("maximum", apply("amax", mask, (-1,), True), least))
        if dialect.may_hold_minimum(mask):
            below_one = 1 - 2.0 ** -dtypes.PRECISION_BITS.get(q.dtype or "", 0)
            mask = b.builder.apply("mul", mask, below_one)
        # The kernel broadcasts the batch and the heads only.
        whole = OPS["expand"].normalized([mask, (q.dims[2], k.dims[2])])[1]
        if whole != mask.shape:
            mask = b.node("Expand", mask, spelling.expansion(b, mask, whole))
    width = q.dims[3]
    usual = isinstance(width, int) and width > 0 and same_in_float32(scale, width**-0.5)
    return b.node("Attention", q, k, v, mask, scale=None if usual else scale, is_causal=causal)


emits("rotary")(lambda b, _, x, cos, sin: b.node("RotaryEmbedding", x, cos, sin))


# Convolutions and pools


def _window(stride: Ints, padding: Ints, dilation: Ints) -> dict[str, Any]:
    return {
        "strides": _unless(stride, 1),
        "pads": _unless(padding, 0),
        "dilations": _unless(dilation, 1),
    }


@emits("conv", "conv_transpose")
def _conv(b: Emission, name: str, x: Value, w: Value, bias: Any, *geometry: Any) -> Value:
    stride, padding, *extra, dilation, groups = geometry
    # Optional in ONNX, but many converters can't do without the kernel's shape.
    kernel = w.dims[2:] if dims.is_static(w.dims[2:]) else None
    window = {"kernel_shape": kernel, "group": groups, **_window(stride, padding, dilation)}
    if name == "conv":
        return b.node("Conv", x, w, bias, **window)
    beyond = any(more >= step for more, step in zip(extra[0], stride))
    _refuse_if(beyond, "ConvTranspose needs its output padding below its stride")
    return b.node("ConvTranspose", x, w, bias, output_padding=_unless(extra[0], 0), **window)


@emits("max_pool", "avg_pool")
def _pool(b: Emission, name: str, x: Value, kernel: Ints, *rest: Any) -> Value:
    stride, padding, dilation, ceil_mode, *count_padding = rest
    too_wide = any(amount >= width for amount, width in zip(padding, kernel * 2))
    _refuse_if(too_wide, "onnxruntime's pools need less padding than the kernel is wide")
    _refuse_if(len(kernel) > 3, "onnxruntime pools over three axes at most")
    spans = [gap * (width - 1) + 1 for gap, width in zip(dilation, kernel)]
    overhangs = (a + step > span for a, step, span in zip(padding[len(kernel) :], stride, spans))
    if ceil_mode and any(overhangs):  # earlier opsets count a window that starts in the padding
        b.needs(22, "this pool's ceil mode")
    window = {"kernel_shape": kernel, "ceil_mode": ceil_mode or None}
    window |= _window(stride, padding, dilation)
    if name == "max_pool":
        return b.node("MaxPool", x, **window)
    if (
        b.opset < 19 and b.builder.roots and not ceil_mode
    ):  # its divisor then depends on the spelling
        lows = [lowest(least_in(b.builder.graph), size) for size in x.dims[2:]]
        axes = zip(lows, padding, padding[len(kernel) :], stride, spans)
        is_short = any(step > 1 and n + one + other < span for n, one, other, step, span in axes)
        _refuse_if(is_short, "the input may be smaller than the window")
    return b.node("AveragePool", x, count_include_pad=count_padding[0] and any(padding), **window)


# Layout


@emits("squeeze", "unsqueeze")
def _axes_of_size_one(b: Emission, name: str, x: Value, axes: Ints) -> Value:
    _axis(b, *axes)
    return b.with_list(name.capitalize(), x, "axes", axes) if axes else b.node("Identity", x)


@emits("concat")
def _concat(b: Emission, _: str, tensors: tuple[Value, ...], axis: int) -> Value:
    _axis(b, axis)
    return b.node("Concat", *tensors, axis=axis)


@emits("split")
def _split(b: Emission, _: str, x: Value, sizes: Shape, axis: int) -> Sequence[Value]:
    _axis(b, axis)
    if not dims.is_static(sizes):
        b.needs(13, "a Split into dynamic sizes")
    if b.opset < 13:
        return b.add("onnx.Split", [x], {"axis": axis, "split": sizes}, len(sizes))
    return b.add("onnx.Split", [x, spelling.vector(b, sizes)], {"axis": axis}, len(sizes))


@emits("pad")
def _pad(b: Emission, _: str, x: Value, padding: Shape, mode: str, value: Number) -> Value:
    _refuse_if(not padding, "onnxruntime can't pad a scalar")
    value = value if mode == "constant" else 0
    if mode == "wrap":
        b.needs(19, "wrapping padding")
    if not dims.is_static(padding) or (x.dtype == "f64" and value):
        b.needs(11, "this Pad")
    if b.opset < 11:
        return b.node("Pad", x, pads=padding, mode=mode, value=value)
    is_zero = value == 0 and math.copysign(1, value) > 0
    fill = None if is_zero else b.builder.literal(value, x.dtype)
    return b.node("Pad", x, spelling.vector(b, padding), fill, mode=mode)


emits("reshape")(lambda b, _, x, shape: spelling.reshape(b, x, shape))
emits("permute")(lambda b, _, x, order: b.node("Transpose", x, perm=order or None))
emits("expand")(lambda b, _, x, shape: b.node("Expand", x, spelling.expansion(b, x, shape)))
emits("tile")(lambda b, _, x, repeats: b.node("Tile", x, spelling.vector(b, repeats)))


# Indexing and sizes


@emits("slice")
def _slice(
    b: Emission, _: str, x: Value, starts: Any, stops: Any, axes: Ints, steps: Ints
) -> Value:
    _axis(b, *axes)
    lengths = [x.shape[axis] if x.shape else None for axis in axes]
    starts, stops = (list(map(spelling.slice_bound, each, lengths)) for each in (starts, stops))
    alike = dialect.slices_as_python(x, starts, stops, axes, steps)
    _refuse_if(not alike, "ONNX may clamp these backward bounds differently")
    if not dims.is_static([*starts, *stops]) or _unless(steps, 1):
        b.needs(10, "a Slice with steps or dynamic bounds")
    if b.opset < 10:
        return b.node("Slice", x, starts=starts, ends=stops, axes=axes)
    bounds = spelling.vector(b, starts), spelling.vector(b, stops)
    return b.node("Slice", x, *bounds, b.ints(axes), b.ints(steps) if _unless(steps, 1) else None)


@emits("take", "take_along_axis")
def _take(b: Emission, name: str, x: Value, indices: Value, axis: int) -> Value:
    return b.node("Gather" if name == "take" else "GatherElements", x, indices, axis=axis)


@emits("tril", "triu")
def _triangle(b: Emission, name: str, x: Value, diagonal: int) -> Value:
    return b.node("Trilu", x, b.ints(diagonal) if diagonal else None, upper=name == "triu")


@emits("shape")
def _shape(b: Emission, _: str, x: Value, start: int, stop: int) -> Value:
    return b.node("Shape", x, start=start or None, end=stop if stop < x.rank else None)


@emits("sizes")
def _sizes(b: Emission, _: str, values: Shape | Dim) -> Value:
    return spelling.vector(b, values) if isinstance(values, tuple) else spelling.scalar(b, values)


@emits("full")
def _full(b: Emission, _: str, shape: Shape, value: Number, dtype: str) -> Value:
    if dtype == "bf16":
        b.needs(21, "a ConstantOfShape of bf16")
    fill: Any = b.builder.literal(value, dtype).const
    attribute = helper.make_attribute("value", numpy_helper.from_array(fill.array().reshape(1)))
    packed = Packed(attribute.SerializeToString())
    return b.node("ConstantOfShape", spelling.vector(b, shape), value=packed)


@emits("arange")
def _arange(b: Emission, _: str, start: Dim, stop: Dim, step: int, dtype: str) -> Value:
    def bound(size: Dim) -> Value:
        if not isinstance(size, Sym):
            return b.builder.literal(size, dtype)
        value = spelling.scalar(b, size)
        return value if dtype == "i64" else _cast(b, "cast", value, dtype)

    _refuse_if(dtype in ("f16", "bf16"), f"{dtype} is too coarse to count in")
    return b.node("Range", bound(start), bound(stop), bound(step))
