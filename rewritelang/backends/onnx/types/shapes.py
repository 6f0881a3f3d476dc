"""Result types that ONNX's inference lacks, gives without symbolic sizes, or unlike onnxruntime.

A function takes the node and its attributes with defaults, and gives types for the first outputs.
It may raise `Unknown` or `IndexError` for inputs that are unknown or don't fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np

from rewritelang.backends.onnx.ops.neutral.registry import ints, number_in, result_shape, sizes
from rewritelang.backends.onnx.ops.neutral.windows import explicit_padding, pooled_shape
from rewritelang.backends.onnx.ops.schemas import Signature, may_start_in_padding
from rewritelang.ir import Dim, Node, Shape, Sym, TensorType, Unknown, Value, dims
from rewritelang.ir.ops import IllTyped
from rewritelang.ir.ops.elementwise import broadcast_shapes
from rewritelang.ir.ops.layout import as_size, with_size
from rewritelang.ir.types import need

Types = Sequence[TensorType]
Attributes = dict[str, Any]
_FUNCTIONS: dict[str, Callable[..., Types]] = {}
_RANK_KEEPERS: set[str] = set()
TYPED_KINDS = _FUNCTIONS.keys()
_LARGEST_RANK = 64


def own_types(node: Node, known: Signature) -> Types:
    with suppress(Unknown, IllTyped, IndexError):
        if function := _FUNCTIONS.get(node.kind):
            return function(known.defaults | dict(node.attrs), *node.inputs)
    x = node.inputs[0] if node.kind in _RANK_KEEPERS else None
    return [TensorType(x.dtype, _any_sizes(x.rank))] if x and x.shape is not None else ()


def types(*names: str, domain: str = "onnx", keeps_rank: bool = False) -> Callable[[Any], Any]:
    """With `keeps_rank`, the result has at least the first input's dtype and rank."""

    def register(function: Any) -> Any:
        kinds = [f"{domain}.{name}" for name in names]
        _FUNCTIONS.update(dict.fromkeys(kinds, function))
        _RANK_KEEPERS.update(kinds if keeps_rank else ())
        return function

    return register


def _any_sizes(rank: int) -> Shape:
    return tuple(dims.symbol() for _ in range(rank))


@types("ScatterND", "ScatterElements", "Scatter", "Clip", "CumSum", "Trilu", "Softmax")
@types("LogSoftmax", "RotaryEmbedding", "SimplifiedLayerNormalization")
@types("RotaryEmbedding", domain="com.microsoft")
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
    rank: Any = shape.dims[0]
    need(isinstance(rank, int) and rank <= _LARGEST_RANK)
    return [TensorType(x.dtype, _any_sizes(rank))]


@types("Squeeze")
def _squeeze(_: Attributes, x: Value, axes: Value | None = None) -> Types:
    """onnxruntime takes an empty list for all axes of size 1, and an axis may be named twice."""
    need(axes and axes.shape == (1,) and x.rank)
    return [TensorType(x.dtype, _any_sizes(x.rank - 1))]


@types("Slice")
def _slice(_: Attributes, x: Value, starts: Any = None, ends: Any = None, *rest: Any) -> Types:
    cut: Any = range(x.rank)
    with suppress(Unknown, IndexError):
        cut = [cut[axis] for axis in ints(rest[0])] if rest[0] else cut
    shape = tuple(dims.symbol() if axis in cut else n for axis, n in enumerate(x.dims))
    return [TensorType(x.dtype, shape)]


@types("Pad", keeps_rank=True)
def _pad(attrs: Attributes, x: Value, pads: Any = None, _: Any = None, axes: Any = None) -> Types:
    need(axes is None)
    padding = sizes(pads or attrs["pads"])
    return [TensorType(x.dtype, result_shape("pad", x, padding, "constant", 0))]


@types("Resize", "Upsample", keeps_rank=True)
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


@types("Range")
def _range(_: Attributes, *bounds: Value) -> Types:
    """With fractions, the count may depend on the precision in which it is computed."""
    size: Dim = dims.symbol()
    with suppress(Unknown, OverflowError, ValueError), np.errstate(all="ignore"):
        start, stop, step = (np.float64(number_in(each)) for each in bounds)
        near = np.float32(stop - start)
        ways = (stop - start) / step, np.float64(near) / step, near / np.float32(step)
        counts = {
            max(math.ceil(each), 0) for each in (ways if bounds[0].dtype == "f32" else ways[:1])
        }
        size = counts.pop() if len(counts) == 1 and bounds[0].dtype in ("f32", "f64") else size
    return [TensorType(bounds[0].dtype, (size,))]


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


@types("TopK", keeps_rank=True)
def _top_k(attrs: Attributes, x: Value, k: Value | None = None) -> Types:
    count = as_size(sizes(k)[0]) if k else attrs["k"]
    shape = with_size(x.dims, range(x.rank)[attrs["axis"]], count)
    return [TensorType(x.dtype, shape), TensorType("i64", shape)]


@types("MatMulInteger")
def _integer_product(_: Attributes, a: Value, b: Value, *rest: Any) -> Types:
    return [TensorType("i32", result_shape("matmul", a, b))]


@types("ConvInteger")
def _integer_conv(attrs: Attributes, x: Value, w: Value, *rest: Any) -> Types:
    return [TensorType("i32", _window(attrs, x, w)[0].shape)]


@types("QLinearMatMul")
def _quantized_product(attrs: Attributes, *inputs: Value) -> Types:
    return [_integer_product(attrs, inputs[0], inputs[3])[0]._replace(dtype=inputs[7].dtype)]


@types("QLinearConv")
def _quantized_conv(attrs: Attributes, *inputs: Value) -> Types:
    return [_integer_conv(attrs, inputs[0], inputs[3])[0]._replace(dtype=inputs[7].dtype)]


@types("QLinearAdd", "QLinearMul", domain="com.microsoft")
def _quantized_binary(_: Attributes, *inputs: Value) -> Types:
    return [TensorType(inputs[0].dtype, result_shape("add", inputs[0], inputs[3]))]


@types("QGemm", domain="com.microsoft")
def _quantized_gemm(attrs: Attributes, *inputs: Any) -> Types:
    a, b = inputs[0], inputs[3]
    zero_point = inputs[8] if len(inputs) > 8 else None
    shape = a.dims[1 if attrs["transA"] else 0], b.dims[0 if attrs["transB"] else 1]
    return [TensorType(zero_point and zero_point.dtype, shape)]


@types("Conv", "MaxPool", "AveragePool", "LpPool")
def _window(attrs: Attributes, x: Value, w: Value | None = None, *rest: Any) -> Types:
    strides, dilations = attrs.get("strides"), attrs.get("dilations")
    shape = (x.dims[0], w.dims[0] if w else x.dims[1], *_any_sizes(x.rank - 2))
    with suppress(Unknown, IllTyped):
        # With ceil mode or dilations, onnxruntime and ONNX pad automatically in different ways.
        need(attrs["auto_pad"] == "NOTSET" or not attrs.get("ceil_mode"))
        need(w is not None or not may_start_in_padding(attrs))
        kernel = w.dims[2:] if w else attrs["kernel_shape"]
        if attrs["auto_pad"].startswith("SAME"):
            need(all(dims.at_most(1, width) for width in kernel))
            need(set(dilations or ()) <= {1} and min(strides or (1,)) > 0)
            steps = zip(x.dims[2:], strides or (1,) * x.rank)
            shape = (*shape[:2], *((size + step - 1) // step for size, step in steps))
        else:
            padding = explicit_padding(
                x, kernel, strides, dilations, attrs.get("pads"), attrs["auto_pad"]
            )
            geometry = strides or 1, padding, dilations or 1
            if w is None:
                shape = pooled_shape(x, kernel, *geometry, bool(attrs.get("ceil_mode")))
            elif attrs["group"] > 0:
                shape = result_shape("conv", x, w, None, *geometry, attrs["group"])
    return [TensorType(x.dtype, shape), TensorType("i64", shape)]


@types("ConvTranspose", keeps_rank=True)
def _conv_transpose(attrs: Attributes, x: Value, w: Value, *rest: Any) -> Types:
    space = attrs.get("output_shape", ())
    if not space and attrs["auto_pad"].startswith("SAME"):
        # It is padded to the input's size times the stride, unless it is smaller than that.
        ones = (1,) * x.rank
        steps, gaps = attrs.get("strides") or ones, attrs.get("dilations") or ones
        if all(dims.at_most(s, g * (k - 1) + 1) for s, g, k in zip(steps, gaps, w.dims[2:])):
            space = tuple(size * step for size, step in zip(x.dims[2:], steps))
    space = space if len(space) == x.rank - 2 else _any_sizes(x.rank - 2)
    return [TensorType(x.dtype, (x.dims[0], w.dims[1] * attrs["group"], *space))]


@types("DFT", keeps_rank=True)
def _dft(attrs: Attributes, x: Value, length: Any = None, axis: Any = None) -> Types:
    """ONNX's inference overlooks a length that isn't constant."""
    axis = range(x.rank)[ints(axis)[0] if axis else attrs.get("axis", -2)]
    size = as_size(sizes(length)[0]) if length else x.dims[axis]
    need(not (attrs["onesided"] and attrs["inverse"]))
    shape = with_size(x.dims, axis, size // 2 + 1 if attrs["onesided"] else size)
    return [TensorType(x.dtype, (*shape[:-1], 2))]


@types("CausalConvWithState", "LinearAttention", "NegativeLogLikelihoodLoss")
@types("SoftmaxCrossEntropyLoss")
def _by_definition(_: Attributes, *inputs: Any) -> Types:
    """onnxruntime runs their definitions, which also take sizes that ONNX's inference rules out."""
    return ()


@types("SequenceAt")
def _sequence_at(_: Attributes, sequence: Any, position: Value) -> Types:
    """Exporters spell a split as a sequence and its elements."""
    source = sequence.producer
    need(source and source.kind == "onnx.SplitToSequence" and len(source.operands()) == 2)
    (x, split), axis, index = source.inputs, dict(source.attrs).get("axis", 0), ints(position)[0]
    need(isinstance(axis, int))
    whole, given = x.dims[axis], sizes(split)
    if split.rank == 0:
        need(dict(source.attrs).get("keepdims", 1))  # which only onnxruntime heeds here
        need(isinstance(whole, int) and isinstance(given[0], int) and given[0] > 0)
        size = min(given[0], whole - range(0, whole, given[0])[index])  # type: ignore[arg-type, type-var]
    else:
        size = as_size(given[index])
    return [TensorType(x.dtype, with_size(x.dims, axis % x.rank, size))]


@types("Attention")
def _attention(attrs: Attributes, q: Value, k: Value, v: Value, *rest: Any) -> Types:
    new = [k.dims, v.dims]
    if q.rank == 4:
        result = (*q.dims[:3], v.dims[3])
    else:
        heads, shared = attrs.get("q_num_heads", 0), attrs.get("kv_num_heads", 0)
        need(heads > 0 and shared > 0)
        new = [(shape[0], shared, shape[1], shape[2] // shared) for shape in new]
        result = (*q.dims[:2], new[1][3] * heads)

    def cache(past: Value, added: Shape) -> TensorType:
        """An empty one may have any other sizes."""
        common = tuple(a if a == b else dims.symbol() for a, b in zip(past.dims, added))
        return TensorType(past.dtype, with_size(common, 2, past.dims[2] + added[2]))

    return [TensorType(q.dtype, result), *map(cache, takewhile(bool, rest[1:3]), new)]


@types("MultiHeadAttention", domain="com.microsoft")
def _multi_head(attrs: Attributes, q: Value, k: Any = None, v: Any = None, *rest: Any) -> Types:
    need(v is not None)
    width = v.dims[2] if v.rank == 3 else v.dims[1] * v.dims[3]
    return [TensorType(q.dtype, (*q.dims[:2], width))]


@types("GroupQueryAttention", domain="com.microsoft")
def _grouped_query(attrs: Attributes, q: Value, k: Any = None, *rest: Any) -> Types:
    """Without `k`, the queries come packed with the keys and the values."""
    heads = attrs["num_heads"]
    width = q.dims[2] if k else q.dims[2] // (heads + 2 * attrs["kv_num_heads"]) * heads
    return [TensorType(q.dtype, (*q.dims[:2], width))]
