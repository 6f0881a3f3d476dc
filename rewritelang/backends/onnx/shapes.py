"""Result types that ONNX's inference lacks, or gives without the symbolic sizes.

A function takes the node and its attributes with defaults, and gives types for the first outputs.
It may raise `Unknown` or `IndexError` for inputs that are unknown or don't fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rewritelang.backends.onnx.dialect import need
from rewritelang.backends.onnx.readers import ints, sizes
from rewritelang.backends.onnx.schemas import Signature
from rewritelang.graph import Dim, Node, Shape, Sym, TensorType, Unknown, Value, dims
from rewritelang.ops import OPS
from rewritelang.ops.elementwise import broadcast_shapes
from rewritelang.ops.layout import as_size, with_size

Types = Sequence[TensorType]
Attributes = dict[str, Any]
_FUNCTIONS: dict[str, Callable[..., Types]] = {}
_LARGEST_RANK = 64


def own_types(node: Node, known: Signature) -> Types:
    function = _FUNCTIONS.get(node.kind)
    return function(known.defaults | dict(node.attrs), *node.inputs) if function else ()


def types(*names: str, domain: str = "onnx") -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _FUNCTIONS.update({f"{domain}.{name}": function for name in names})
        return function

    return register


def _any_sizes(rank: Dim) -> Shape:
    need(isinstance(rank, int) and 0 <= rank <= _LARGEST_RANK)
    return tuple(dims.symbol() for _ in range(rank))  # type: ignore[arg-type]


def _result_shape(name: str, *args: Any) -> Any:
    return OPS[name].shape(*OPS[name].normalized(args))


@types("ScatterND", "ScatterElements", "Scatter", "Clip", "CumSum", "Trilu", "Softmax")
@types("LogSoftmax", "RotaryEmbedding", "SimplifiedLayerNormalization")
@types("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "RotaryEmbedding", domain="com.microsoft")
@types("QLinearSoftmax", "QLinearSigmoid", "QLinearLeakyRelu", domain="com.microsoft")
def _like_first(_: Attributes, x: Value, *rest: Any) -> Types:
    return [x.type]


@types("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain="com.microsoft")
def _skip_norm(_: Attributes, x: Value, *rest: Any) -> Types:
    return [x.type, TensorType("f32"), TensorType("f32"), x.type]


@types("Pow", "Mod", "Sum", "Mean", "Max", "Min", "PRelu", "BitShift")
@types("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def _broadcast(_: Attributes, *operands: Value) -> Types:
    return [TensorType(operands[0].dtype, broadcast_shapes(v.dims for v in operands))]


@types("Reshape")
def _reshape(_: Attributes, x: Value, shape: Value) -> Types:
    return [TensorType(x.dtype, _any_sizes(shape.dims[0]))]


@types("Slice")
def _slice(_: Attributes, x: Value, starts: Any = None, ends: Any = None, *rest: Any) -> Types:
    cut: Any = range(x.rank)
    with suppress(Unknown, IndexError):
        cut = [cut[axis] for axis in ints(rest[0])] if rest[0] else cut
    shape = tuple(dims.symbol() if axis in cut else n for axis, n in enumerate(x.dims))
    return [TensorType(x.dtype, shape)]


@types("Pad")
def _pad(attrs: Attributes, x: Value, pads: Any = None, _: Any = None, axes: Any = None) -> Types:
    need(axes is None)
    padding = sizes(pads or attrs["pads"])
    return [TensorType(x.dtype, _result_shape("pad", x, padding, "constant", 0))]


@types("Resize", "Upsample")
def _resize(attrs: Attributes, x: Value, *rest: Any) -> Types:
    need(attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    need(attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize")
    shape, axes = list(x.dims), attrs.get("axes", range(x.rank))
    if len(rest) == 3 and rest[2].shape != (0,):
        for axis, size in zip(axes, sizes(rest[2])):
            shape[axis] = as_size(size)
        return [TensorType(x.dtype, tuple(shape))]
    factors = rest[min(len(rest), 2) - 1] if rest else None
    need(not rest or (factors and factors.const and factors.dtype == "f32"))
    scales = factors.const.array().ravel().tolist() if factors else attrs.get("scales", ())
    need(len(scales) == len(axes) and all(0 < scale < 2**31 for scale in scales))
    for axis, scale in zip(axes, scales):
        size = shape[axis]
        if not isinstance(size, Sym):
            shape[axis] = int(np.float32(scale) * np.float32(size))
        elif scale == int(scale) or math.frexp(scale)[0] == 0.5:
            above, below = scale.as_integer_ratio()
            shape[axis] = size * above // below
        else:
            shape[axis] = dims.symbol()
    return [TensorType(x.dtype, tuple(shape))]


@types("GatherND")
def _gather_nd(attrs: Attributes, x: Value, indices: Value) -> Types:
    depth = indices.dims[-1]
    need(isinstance(depth, int))
    return [
        TensorType(x.dtype, (*indices.dims[:-1], *x.dims[attrs.get("batch_dims", 0) + depth :]))
    ]


@types("NonZero")
def _non_zero(_: Attributes, x: Value) -> Types:
    return [TensorType("i64", (max(x.rank, 1), dims.symbol()))]


@types("TopK")
def _top_k(attrs: Attributes, x: Value, k: Value | None = None) -> Types:
    count = as_size(sizes(k)[0]) if k else attrs["k"]
    shape = with_size(x.dims, range(x.rank)[attrs["axis"]], count)
    return [TensorType(x.dtype, shape), TensorType("i64", shape)]


@types("MatMulInteger")
def _integer_product(_: Attributes, a: Value, b: Value, *rest: Any) -> Types:
    return [TensorType("i32", _result_shape("matmul", a, b))]


@types("ConvInteger")
def _integer_conv(attrs: Attributes, x: Value, w: Value, *rest: Any) -> Types:
    need(attrs["auto_pad"] == "NOTSET" and attrs["group"] > 0)
    window = attrs.get("strides", 1), attrs.get("pads", 0), attrs.get("dilations", 1)
    return [TensorType("i32", _result_shape("conv", x, w, None, *window, attrs["group"]))]


@types("QLinearMatMul")
def _quantized_product(attrs: Attributes, *inputs: Value) -> Types:
    return [_integer_product(attrs, inputs[0], inputs[3])[0]._replace(dtype=inputs[7].dtype)]


@types("QLinearConv")
def _quantized_conv(attrs: Attributes, *inputs: Value) -> Types:
    return [_integer_conv(attrs, inputs[0], inputs[3])[0]._replace(dtype=inputs[7].dtype)]


@types("QLinearAdd", "QLinearMul", domain="com.microsoft")
def _quantized_binary(_: Attributes, *inputs: Value) -> Types:
    return [TensorType(inputs[0].dtype, _result_shape("add", inputs[0], inputs[3]))]


@types("QGemm", domain="com.microsoft")
def _quantized_gemm(attrs: Attributes, *inputs: Any) -> Types:
    a, b = inputs[0], inputs[3]
    zero_point = inputs[8] if len(inputs) > 8 else None
    shape = a.dims[1 if attrs["transA"] else 0], b.dims[0 if attrs["transB"] else 1]
    return [TensorType(zero_point and zero_point.dtype, shape)]


@types("Conv", "MaxPool", "AveragePool", "LpPool")
def _window(attrs: Attributes, x: Value, w: Value | None = None, *rest: Any) -> Types:
    strides, same = attrs.get("strides") or (1,) * x.rank, attrs["auto_pad"].startswith("SAME")
    if attrs.get("ceil_mode") or (same and set(attrs.get("dilations", ())) - {1}):
        space = _any_sizes(x.rank - 2)  # onnxruntime and ONNX's inference count these differently
    else:
        need(same and min(strides, default=0) > 0)
        space = tuple((size + step - 1) // step for size, step in zip(x.dims[2:], strides))
    shape = (x.dims[0], w.dims[0] if w else x.dims[1], *space)
    return [TensorType(x.dtype, shape), TensorType("i64", shape)]


@types("SequenceAt")
def _sequence_at(_: Attributes, sequence: Any, position: Value) -> Types:
    """Exporters spell a split as a sequence and its elements."""
    source = sequence.producer
    need(source and source.kind == "onnx.SplitToSequence" and len(source.operands()) == 2)
    (x, split), axis, index = source.inputs, dict(source.attrs).get("axis", 0), ints(position)[0]
    need(isinstance(axis, int))
    whole, given = x.dims[axis], sizes(split)
    if split.rank == 0:
        need(isinstance(whole, int) and isinstance(given[0], int) and given[0] > 0)
        size = min(given[0], whole - range(0, whole, given[0])[index])  # type: ignore[arg-type, type-var]
    else:
        size = as_size(given[index])
    return [TensorType(x.dtype, with_size(x.dims, axis % x.rank, size))]


@types("Attention")
def _attention(attrs: Attributes, q: Value, k: Value, v: Value, *rest: Any) -> Types:
    if q.rank == 4:
        result = (*q.dims[:3], v.dims[3])
    else:
        heads, shared = attrs.get("q_num_heads", 0), attrs.get("kv_num_heads", 0)
        need(heads > 0 and shared > 0)
        result = (*q.dims[:2], v.dims[2] // shared * heads)
    length = k.dims[-2]
    caches = [TensorType(p.dtype, with_size(p.dims, 2, p.dims[2] + length)) for p in rest[1:3] if p]
    return [TensorType(q.dtype, result), *caches]


@types("MultiHeadAttention", domain="com.microsoft")
def _multi_head(attrs: Attributes, q: Value, k: Any = None, v: Any = None, *rest: Any) -> Types:
    need(v is not None)
    width = v.dims[2] if v.rank == 3 else v.dims[1] * v.dims[3]
    return [TensorType(q.dtype, (*q.dims[:2], width))]


@types("FusedMatMul", domain="com.microsoft")
def _fused_product(attrs: Attributes, a: Value, b: Value) -> Types:
    def arranged(x: Value, name: str) -> Value:
        shape = x.dims
        if attrs[f"transBatch{name}"]:
            shape = (*shape[1:-1], shape[0], shape[-1])
        if attrs[f"trans{name}"]:
            shape = (*shape[:-2], *reversed(shape[-2:]))
        return Value(x.dtype, shape)

    return [TensorType(a.dtype, _result_shape("matmul", arranged(a, "A"), arranged(b, "B")))]
