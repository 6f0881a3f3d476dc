"""Random calls of ONNX operators. They needn't be valid: those that fail to run are dropped.

A generator names its arguments as the schema does. One that is an attribute in some opsets and an
input in others goes where this opset wants it, and one that the opset lacks is left out. Attributes
that hold 0 or 1 are drawn without being named.
"""

import math
import random
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from rewritelang.backends.onnx.io.protos import CODES
from rewritelang.ir import dtypes

GENERATORS = {}
OPEN = 2**63 - 1


class Data(NamedTuple):
    """An input whose sizes may be dynamic. Its elements are drawn from `values`, if given."""

    shape: tuple
    dtype: str
    values: tuple = ()


class Call:
    """An input is `Data`, another `Call`, None, or numbers that steer the operator."""

    def __init__(self, *inputs, outputs=1, kind=None, **named):
        self.inputs, self.outputs, self.kind, self.named = list(inputs), outputs, kind, named


class Draw(random.Random):
    opset = 0
    dtype = "f32"

    def pick(self, *options):
        return self.choice(options)

    def maybe(self, value):
        return self.pick(value, None)

    def some(self, options, count):
        return self.choices(options, k=count)

    def size(self):
        return self.pick(0, *[1, 1, 2, 2, 3, 4, 5, 6] * 2)

    def shape(self, least=0, most=4):
        return [self.size() for _ in range(self.randint(least, most))]

    def data(self, *shape, dtype=None, values=()):
        return Data(shape, dtype or self.dtype, tuple(values))

    def any(self, least=0, most=4, **options):
        return self.data(*self.shape(least, most), **options)

    def indices(self, shape, size):
        return self.data(*shape, dtype="i64", values=range(-size, size) or [0])

    def scalar(self, number, dtype=None):
        dtype = dtype or self.dtype
        return np.array(str(number) if dtype == "string" else number).astype(numpy_dtype(dtype))

    def axis(self, rank):
        return self.randrange(-rank, max(rank, 1))

    def axes(self, rank):
        chosen = self.sample(range(rank), self.randint(0, rank))
        return [axis - self.pick(0, 0, rank) for axis in chosen]

    def narrowed(self, shape):
        """A shape that broadcasts to this one."""
        return [self.pick(n, n, 1) for n in shape[self.pick(0, self.randint(0, len(shape))) :]]

    def code(self):
        return CODES[self.pick("f32", "f64", "f16", "i64", "i32", "u8", "bool")]


def numpy_dtype(dtype):
    return np.dtype(object) if dtype == "string" else dtypes.to_numpy(dtype)


def calls(names, domain="onnx"):
    def register(generator):
        GENERATORS.update({f"{domain}.{name}": generator for name in names.split()})
        return generator

    return register


def contrib(names):
    return calls(names, "com.microsoft")


def ml(names):
    return calls(names, "ai.onnx.ml")


def with_size(shape, axis, size):
    return [size if index == axis % len(shape) else n for index, n in enumerate(shape)]


# Elementwise


@calls("Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Erf Exp Floor HardSwish")
@calls("Identity IsInf IsNaN Log Mish Neg NonZero Not Reciprocal Relu Round Sigmoid Sign Sin Sinh")
@calls("Size Softplus Softsign Sqrt Tan Tanh")
@contrib("FastGelu Gelu")
@ml("Binarizer")
def _unary(d):
    return Call(d.any())


@calls("Celu Elu HardSigmoid LeakyRelu Selu Shrink Swish ThresholdedRelu Gelu")
@contrib("QuickGelu")
def _activation(d):
    numbers = {name: d.maybe(d.uniform(0.1, 2)) for name in ("alpha", "beta", "gamma", "lambd")}
    return Call(d.any(), approximate=d.maybe("tanh"), **numbers)


@calls("Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less")
@calls("LessOrEqual Mod Mul Or PRelu Pow StringConcat Sub Xor")
def _binary(d):
    shape = d.shape()
    second = d.data(*d.narrowed(shape), values=(1, 2, 3, -2))
    return Call(d.data(*d.narrowed(shape)), second, direction=d.pick("LEFT", "RIGHT"))


@calls("Max Mean Min Sum")
def _variadic(d):
    shape = d.shape()
    return Call(*(d.data(*d.narrowed(shape)) for _ in range(d.randint(1, 3))))


@calls("Where")
def _where(d):
    shape = d.shape()
    return Call(*(d.data(*d.narrowed(shape), dtype=each) for each in ("bool", None, None)))


@calls("Clip")
def _clip(d):
    return Call(d.any(), min=d.maybe(d.scalar(d.pick(0, 1))), max=d.maybe(d.scalar(d.pick(0, 2))))


@calls("Dropout")
def _dropout(d):
    return Call(d.any(), ratio=d.maybe(np.float32(0.25)), outputs=d.pick(1, 2))


calls("Cast BitCast")(lambda d: Call(d.any(values=(0, 1, 2, 3)), to=d.code()))
calls("CastLike")(lambda d: Call(d.any(values=(0, 1, 2)), d.any(dtype=d.pick("f64", "i32"))))
calls("Bernoulli RandomNormalLike RandomUniformLike")(lambda d: Call(d.any(), seed=1.0))
calls("RandomNormal RandomUniform")(lambda d: Call(shape=d.shape(1), seed=1.0))
calls("Multinomial")(lambda d: Call(d.any(2, 2), sample_size=d.maybe(3), seed=1.0))


# Reductions and normalizations


@calls("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd")
@calls("ReduceSum ReduceSumSquare MeanVarianceNormalization")
def _reduction(d):
    x = d.any()
    return Call(x, axes=d.maybe(d.axes(len(x.shape))))


@calls("ArgMax ArgMin Flatten Hardmax LogSoftmax LpNormalization Softmax")
def _along_axis(d):
    x = d.any()
    return Call(x, axis=d.pick(None, len(x.shape), *[d.axis(len(x.shape))] * 4), p=d.pick(1, 2))


@calls("CumProd CumSum")
def _running(d):
    x = d.any(1)
    return Call(x, d.axis(len(x.shape)))


@calls("TopK")
def _top_k(d):
    x = d.any(1)
    axis = d.axis(len(x.shape))
    k = d.randint(0, x.shape[axis])
    return Call(x, axis=axis, k=k, K=[k], sorted=1, outputs=2)


@calls("Unique")
def _unique(d):
    x = d.any(values=(1, 2))
    return Call(x, axis=d.maybe(d.axis(len(x.shape))), outputs=d.randint(1, 4))


@calls("BatchNormalization")
def _batch_norm(d):
    x, training = d.any(1), d.pick(0, 0, 0, 1)
    vectors = [d.data(*x.shape[1:2] or [1], values=(1, 2))] * 4
    count = (3 if d.opset >= 14 else 5) if training else 1
    return Call(x, *vectors, training_mode=training, outputs=count)


@calls("GroupNormalization InstanceNormalization")
def _channel_norm(d):
    x = d.any(2)
    vector = d.data(x.shape[1])
    return Call(x, vector, vector, num_groups=d.pick(1, 2, x.shape[1]))


@calls("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _trailing_norm(d):
    x = d.any(1)
    axis = d.axis(len(x.shape))
    weight = d.data(*d.pick(x.shape[axis:], d.narrowed(x.shape)))
    return Call(x, weight, B=d.maybe(weight), axis=axis, stash_type=1, outputs=d.pick(1, 1, 2, 3))


@contrib("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_norm(d):
    x = d.any(2, 3)
    skip, vector = d.data(*d.pick(x.shape, x.shape[-2:])), d.data(x.shape[-1])
    return Call(x, skip, vector, bias=d.maybe(vector), outputs=d.pick(1, 4))


@contrib("BiasGelu")
def _bias_gelu(d):
    x = d.any(1)
    return Call(x, d.data(x.shape[-1]))


@calls("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _loss(d):
    x = d.any(2)
    labels = d.data(x.shape[0], *x.shape[2:], dtype="i64", values=[0])
    reduction = d.pick("none", "sum", "mean")
    return Call(x, labels, d.maybe(d.data(x.shape[1])), reduction=reduction, outputs=d.pick(1, 2))


calls("LRN")(lambda d: Call(d.any(4, 4), size=3))
calls("GlobalAveragePool GlobalLpPool GlobalMaxPool")(lambda d: Call(d.any(2, 5)))


# Products and attention


def factors(d, **options):
    batch, (m, k, n) = d.shape(0, 2), d.shape(3, 3)
    a = d.pick([k], *[[*d.narrowed(batch), m, k]] * 3)
    b = d.pick([k], *[[*d.narrowed(batch), k, n]] * 3)
    return d.data(*a, **options), d.data(*b, **options)


def matrices(d):
    (m, k, n), flips = d.shape(3, 3), {"transA": d.pick(0, 1), "transB": d.pick(0, 1)}
    a, b = [m, k][:: 1 - 2 * flips["transA"]], [k, n][:: 1 - 2 * flips["transB"]]
    return d.data(*a), d.data(*b), d.narrowed([m, n]), flips


def quantization(d, dtype=None):
    return np.float32(0.5), d.scalar(1, dtype)


@calls("Gemm")
def _gemm(d):
    a, b, c, flips = matrices(d)
    return Call(a, b, d.maybe(d.data(*c)), alpha=d.maybe(0.5), beta=d.maybe(2.0), **flips)


@contrib("QGemm")
def _quantized_gemm(d):
    (a, b, _, flips), q = matrices(d), quantization(d)
    return Call(a, *q, b, *q, None, *d.pick(q, ()), **flips)


@contrib("FusedMatMul")
def _fused_product(d):
    rank, size = d.randint(1, 4), d.size()
    return Call(*d.pick(factors(d), [d.data(*d.some([size, size, size, 1], rank)) for _ in "ab"]))


@calls("QLinearMatMul")
def _quantized_product(d):
    (a, b), q = factors(d), quantization(d)
    return Call(a, *q, b, *q, *q)


@calls("Einsum")
def _einsum(d):
    sizes = {letter: [d.size()] for letter in "ijkA"} | {".": d.shape(0, 2)}
    terms = ["".join(d.some("ijkA", d.randint(0, 3))) for _ in range(d.randint(1, 3))]
    terms = [d.pick("", "", ".") + term for term in terms]
    letters = sorted(set("".join(terms)))
    result = "".join(each for each in d.sample(letters, len(letters)) if d.pick(each == ".", 1))
    equation = ",".join(terms) + d.pick("", f"->{result}", f" -> {result}")
    shapes = [[d.pick(*[n] * 7, 1) for each in term for n in sizes[each]] for term in terms]
    return Call(*(d.data(*shape) for shape in shapes), equation=equation.replace(".", "..."))


@calls("Attention")
@contrib("MultiHeadAttention")
def _attention(d):
    (batch, length, keys, past), width, shared = d.shape(4, 4), d.pick(2, 4), d.pick(1, 2)
    heads, last, flat = shared * d.pick(1, 1, 2), d.pick(width, 3), d.pick(0, 1)
    shapes = [(heads, length, width), (shared, keys, width), (shared, keys, last)]
    q, k, v = (d.data(batch, *((n, h * w) if flat else (h, n, w))) for h, n, w in shapes)
    counts = {"q_num_heads": heads, "kv_num_heads": shared} if flat else {}
    if d.pick(0, 1):
        caches = [d.data(batch, shared, past, each) for each in (width, last)]
        counts |= {"past_key": caches[0], "past_value": caches[1], "outputs": d.pick(3, 4)}
        keys += past
    mask = d.maybe(d.data(*d.narrowed([batch, heads]), length, keys))
    return Call(q, k, v, attn_mask=mask, num_heads=heads, **counts)


@contrib("GroupQueryAttention")
def _grouped_query(d):
    batch, length, shared = d.pick(1, 2), d.pick(1, 2, 5), d.pick(1, 2)
    heads = shared * d.pick(1, 2)
    q, k, v = (d.data(batch, length, 8 * count) for count in (heads, shared, shared))
    if d.pick(0, 1):
        q, k, v = d.data(batch, length, 8 * (heads + 2 * shared)), None, None
    lengths = np.full(batch, length - 1, np.int32), np.array(length, np.int32)
    return Call(q, k, v, None, None, *lengths, num_heads=heads, kv_num_heads=shared, outputs=3)


@calls("RotaryEmbedding")
def _rotary(d):
    batch, heads, length = d.shape(3, 3)
    x = d.data(*d.pick((batch, heads, length, 4), (batch, length, heads * 4)))
    table = d.data(batch, length, 2)
    return Call(x, table, table, num_heads=heads, rotary_embedding_dim=d.maybe(4))


@contrib("RotaryEmbedding")
def _rotary_by_position(d):
    batch, heads, length = d.shape(3, 3)
    x = d.data(*d.pick((batch, heads, length, 4), (batch, length, heads * 4)))
    positions = d.data(batch, length, dtype="i64", values=[0, 1])
    return Call(x, positions, d.data(8, 2), d.data(8, 2), is_packed_batching=0)


@calls("LinearAttention")
def _linear_attention(d):
    (batch, length), heads = d.shape(2, 2), d.pick(1, 2)
    q, k, v = (d.data(batch, length, width) for width in (heads * 2, 2, 3))
    return Call(q, k, v, q_num_heads=heads, kv_num_heads=1, update_rule="linear", outputs=2)


@calls("GRU LSTM RNN")
def _recurrent(d):
    (length, batch, width), hidden, gates = d.shape(3, 3), d.randint(1, 3), d.pick(1, 3, 4)
    direction = d.pick("forward", "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    weights = (d.data(ways, gates * hidden, each) for each in (width, hidden))
    x = d.data(length, batch, width)
    return Call(x, *weights, hidden_size=hidden, direction=direction, outputs=d.randint(1, 3))


@calls("Det")
def _det(d):
    return Call(d.data(*d.shape(0, 2), *[d.size()] * 2))


calls("MatMul MatMulInteger")(lambda d: Call(*factors(d)))


# Windows and images


def window(d, space):
    auto_pad = d.pick(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    return {
        "auto_pad": auto_pad,
        "strides": d.maybe(d.some([1, 2, 2, 3], space)),
        "dilations": d.pick(None, None, d.some([1, 2], space)),
        "pads": None if auto_pad else d.maybe(d.some([0, 0, 1, 2], 2 * space)),
    }


def image(d, channels=None):
    space = [d.pick(d.size(), d.randint(4, 9)) for _ in range(d.pick(1, 1, 2, 2, 3))]
    kernel = d.some([1, 2, 3, 3, 4], len(space))
    return d.data(d.size(), channels or d.size(), *space), kernel


def convolution(d):
    group = d.pick(1, 1, 2)
    x, kernel = image(d, 2 * group)
    named = window(d, len(kernel)) | {"group": group, "kernel_shape": d.maybe(kernel)}
    return x, d.data(2 * group, 2, *kernel), named


@calls("Conv ConvInteger")
def _conv(d):
    x, w, named = convolution(d)
    return Call(x, w, B=d.maybe(d.data(w.shape[0])), **named)


@calls("QLinearConv")
def _quantized_conv(d):
    (x, w, named), q = convolution(d), quantization(d)
    return Call(x, *q, w, *q, *q, **named)


@calls("ConvTranspose")
def _conv_transpose(d):
    x, w, named = convolution(d)
    wanted = [n * d.pick(1, 2) + d.randint(-1, 2) for n in x.shape[2:]]
    extra = d.maybe(d.some([0, 1], len(wanted)))
    return Call(x, w, output_padding=extra, output_shape=d.pick(None, None, wanted), **named)


@calls("DeformConv")
def _deformed_conv(d):
    batch, height, width = d.size(), d.randint(2, 5), d.randint(2, 5)
    step, pad = d.pick(1, 2), d.pick(0, 1)
    offsets = d.data(batch, 8, *((n + 2 * pad - 2) // step + 1 for n in (height, width)))
    x, w = d.data(batch, 2, height, width), d.data(3, 2, 2, 2)
    return Call(x, w, offsets, strides=[step] * 2, pads=[pad] * 4)


@calls("CausalConvWithState")
def _causal_conv(d):
    x = d.any(3, 3)
    return Call(x, d.data(x.shape[1], 1, d.randint(1, 3)), outputs=2)


@calls("AveragePool LpPool MaxPool")
def _pool(d):
    x, kernel = image(d)
    return Call(x, kernel_shape=kernel, outputs=d.pick(1, 1, 2), **window(d, len(kernel)))


@calls("MaxUnpool")
def _unpool(d):
    x, kernel = image(d)
    places = d.data(*x.shape, dtype="i64", values=[0])
    wanted = d.maybe([*x.shape[:2], *(n * 4 + 1 for n in x.shape[2:])])
    return Call(x, places, wanted, kernel_shape=kernel, **window(d, len(kernel)))


@calls("Col2Im")
def _col2im(d):
    space, block, step = d.some([3, 4, 5], 2), d.some([1, 2], 2), d.pick(1, 2)
    count = math.prod((n - k) // step + 1 for n, k in zip(space, block))
    x = d.data(d.size(), d.size() * math.prod(block), count)
    return Call(x, space, block, strides=[step] * 2)


@calls("Resize Upsample")
def _resize(d):
    x = d.any(1)
    rank = len(x.shape)
    axes = d.maybe(d.axes(rank)) or None if d.opset >= 18 else None
    count, moved = len(axes or x.shape), d.randint(1, 2)
    factors = d.some(d.pick([1, 2, 3, 1.5], [1, 0.5, 0.7, 0.25, 1 / 3, 2, 1.7]), count)
    named = {"scales": np.float32([1] * (count - moved) + factors[-moved:])}
    if d.opset >= 11:
        mode = d.pick(None, None, "asymmetric", "align_corners", "tf_crop_and_resize")
        region = [0.25] * count + [0.75] * count if mode == "tf_crop_and_resize" else []
        named |= {"roi": np.float32(region), "coordinate_transformation_mode": mode}
        if d.pick(0, 1):
            policy = d.pick(None, "not_larger", "not_smaller")
            sizes = [d.size() for _ in range(count)]
            named |= {"scales": np.float32([]), "sizes": sizes, "keep_aspect_ratio_policy": policy}
    return Call(x, axes=axes, mode=d.pick("nearest", "nearest", "linear"), **named)


@calls("GridSample")
def _grid_sample(d):
    x = d.any(4, 5)
    space = len(x.shape) - 2
    mode = d.pick(None, "nearest", *(["cubic"] if d.opset >= 20 else ["bilinear", "bicubic"]))
    return Call(x, d.data(x.shape[0], *d.shape(space, space), space), mode=mode)


@calls("AffineGrid")
def _affine_grid(d):
    size = d.shape(4, 5)
    return Call(d.data(size[0], len(size) - 2, len(size) - 1, dtype="f32"), size)


@calls("RoiAlign")
def _roi_align(d):
    count = d.size()
    boxes, batches = d.data(count, 4, values=(0, 1, 2)), d.data(count, dtype="i64", values=[0])
    sizes = {"output_height": d.maybe(2), "output_width": d.maybe(3)}
    return Call(d.any(4, 4), boxes, batches, mode=d.pick("avg", "max"), **sizes)


@calls("MaxRoiPool")
def _roi_pool(d):
    return Call(d.any(4, 4), d.data(d.size(), 5, values=[0]), pooled_shape=d.some([1, 2, 3], 2))


@calls("NonMaxSuppression")
def _suppression(d):
    batch, classes, boxes = d.shape(3, 3)
    return Call(d.data(batch, boxes, 4), d.data(batch, classes, boxes), d.maybe([d.size()]))


@calls("DepthToSpace SpaceToDepth")
def _blocks(d):
    x = d.data(d.size(), 4 * d.size(), 2 * d.size(), 2 * d.size())
    return Call(x, blocksize=d.pick(1, 2), mode=d.maybe("CRD"))


@calls("CenterCropPad")
def _center(d):
    x = d.any(1)
    axes = d.axes(len(x.shape)) or None
    return Call(x, [d.size() for _ in axes or x.shape], axes=axes)


# Signals


@calls("DFT")
def _dft(d):
    x = d.data(*d.shape(1, 3), d.pick(1, 2))
    return Call(x, d.maybe(d.randint(1, 8)), axis=d.maybe(d.axis(len(x.shape))))


@calls("STFT")
def _stft(d):
    x, frame = d.data(d.size(), d.randint(1, 12), d.pick(1, 2)), d.randint(1, 5)
    return Call(x, d.randint(1, 3), d.maybe(d.data(frame)), d.maybe(frame))


@calls("MelWeightMatrix")
def _mel(d):
    return Call(d.size(), d.randint(4, 17), 8000, np.float32(0), np.float32(2000))


calls("BlackmanWindow HammingWindow HannWindow")(lambda d: Call(d.size(), output_datatype=1))


# Layout and indexing


@calls("Reshape")
def _reshape(d):
    x = d.any()
    cut = d.randint(0, len(x.shape))
    merged = [math.prod(x.shape[:cut]), *x.shape[cut:]]
    target = d.pick(merged, [*x.shape, 1], d.sample(merged, len(merged)))
    return Call(x, [d.pick(n, n, n, n, 0, -1) for n in target])


@calls("Transpose")
def _transpose(d):
    x = d.any()
    return Call(x, perm=d.maybe(d.sample(range(len(x.shape)), len(x.shape))))


@calls("Squeeze")
def _squeeze(d):
    x = d.data(*d.some([1, 1, d.size()], d.randint(0, 4)))
    return Call(
        x, axes=d.pick(None, [], *[[a for a in d.axes(len(x.shape)) if x.shape[a] == 1]] * 2)
    )


@calls("Unsqueeze")
def _unsqueeze(d):
    x = d.any(0, 3)
    return Call(x, axes=d.axes(len(x.shape) + 1)[:2])


@calls("Expand")
def _expand(d):
    shape = d.shape()
    return Call(d.data(*d.narrowed(shape)), d.narrowed(shape))


@calls("Tile")
def _tile(d):
    x = d.any()
    return Call(x, d.some([0, 1, 1, 2, 3], len(x.shape)))


def pieces(d):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    return [d.data(*with_size(shape, axis, d.size())) for _ in range(d.randint(1, 3))], axis


@calls("Concat")
def _concat(d):
    tensors, axis = pieces(d)
    return Call(*tensors, axis=axis)


@calls("Split")
def _split(d):
    shape, sizes = d.shape(1), d.shape(1, 3)
    axis, split = d.axis(len(shape)), d.maybe(sizes)
    x, count = d.data(*with_size(shape, axis, sum(sizes))), len(sizes)
    return Call(x, split=split, axis=axis, num_outputs=None if split else count, outputs=count)


@calls("Pad")
def _pad(d):
    x = d.any()
    axes = d.maybe(d.axes(len(x.shape))) if d.opset >= 18 else None
    pads = d.some([0, 0, 0, 1, 2, -1], 2 * len(x.shape if axes is None else axes))
    fill, mode = d.maybe(d.scalar(2)), d.pick(None, None, "reflect", "edge", "wrap")
    return Call(x, pads=pads, value=fill, constant_value=fill, axes=axes, mode=mode)


@calls("Slice")
def _slice(d):
    x = d.any(1)
    axes = d.axes(len(x.shape))
    bounds = [*range(-3, 5), 0, 9, -9, OPEN, -OPEN - 1, 2**31 - 1]
    starts, ends = (d.some(bounds, len(axes)) for _ in "ab")
    steps = d.maybe(d.some([1, 1, 2, 3, -1, -1, -2, OPEN], len(axes)))
    return Call(x, starts=starts, ends=ends, axes=d.pick(axes, axes, None), steps=steps)


@calls("Gather")
def _gather(d):
    x = d.any(1)
    axis = d.axis(len(x.shape))
    index = d.axis(x.shape[axis])
    return Call(x, d.pick(index, [index], d.indices(d.shape(0, 2), x.shape[axis])), axis=axis)


@calls("GatherElements Scatter ScatterElements")
def _elements(d):
    x = d.any(1)
    axis, shape = d.axis(len(x.shape)), [d.pick(n, min(n, 1)) for n in x.shape]
    return Call(x, d.indices(shape, x.shape[axis]), updates=d.data(*shape), axis=axis)


@calls("GatherND ScatterND")
def _by_coordinates(d):
    x, batch = d.any(2), d.pick(0, 0, 1)
    lead, depth = [*x.shape[:batch], *d.shape(0, 2)], d.randint(0, len(x.shape) - batch)
    updates = d.data(*lead, *x.shape[depth:])
    return Call(x, d.indices([*lead, depth], 1), updates=updates, batch_dims=batch)


@calls("TensorScatter")
def _tensor_scatter(d):
    x = d.any(3)
    return Call(x, d.data(*with_size(x.shape, -2, d.randint(0, x.shape[-2]))))


@calls("Compress")
def _compress(d):
    x = d.any(1)
    return Call(x, d.any(1, 1, dtype="bool"), axis=d.maybe(d.axis(len(x.shape))))


@calls("OneHot")
def _one_hot(d):
    x = d.any(0, 3, dtype="i64", values=range(-3 * (d.opset >= 11), 3))
    depth = d.pick(d.size(), [3], np.float32(2.5))
    return Call(x, depth, np.float32([0, 1]), axis=d.maybe(d.axis(len(x.shape) + 1)))


@calls("ReverseSequence")
def _reverse(d):
    x, batch = d.any(2), d.pick(0, 1)
    lengths = d.data(x.shape[batch], dtype="i64", values=[0, 1])
    return Call(x, lengths, batch_axis=batch, time_axis=1 - batch)


@calls("Range")
def _range(d):
    scale = d.pick(1, 1, 0.1, 0.3) if d.dtype in dtypes.FLOATS else 1
    bounds = d.randint(-2, 3), d.randint(-3, 9), d.pick(1, 1, 2, 3, -1, -2)
    return Call(*(d.scalar(each * scale) for each in bounds), stash_type=1)


@calls("ConstantOfShape")
def _full(d):
    return Call(d.shape(), value=d.maybe(numpy_helper.from_array(d.scalar([2]))))


@calls("Constant")
def _constant(d):
    tensor = numpy_helper.from_array(np.ones(d.shape(), np.float32))
    name, value = d.pick(("value", tensor), ("value_ints", [1, 2]), ("value_strings", ["a"]))
    return Call(**{name: value})


calls("Shape")(lambda d: Call(d.any(), start=d.maybe(d.axis(5)), end=d.maybe(d.axis(5))))
calls("Trilu")(lambda d: Call(d.any(2), d.maybe(d.axis(3))))
calls("EyeLike")(lambda d: Call(d.any(2, 2), k=d.axis(3), dtype=d.maybe(d.code())))


# Quantization


@calls("DequantizeLinear QuantizeLinear")
def _quantize(d):
    x = d.any(1)
    axis = d.axis(len(x.shape))
    scale = d.pick(np.float32(0.5), d.data(x.shape[axis], dtype="f32", values=[0.5]))
    return Call(x, scale, axis=axis, block_size=0, output_dtype=0, precision=0)


@contrib("QLinearAdd QLinearMul")
def _quantized_binary(d):
    (a, b), q = _binary(d).inputs, quantization(d)
    return Call(a, *q, b, *q, *q)


@contrib("QLinearLeakyRelu QLinearSigmoid QLinearSoftmax")
def _quantized_unary(d):
    return Call(d.any(1), *quantization(d), *quantization(d), opset=13)


calls("DynamicQuantizeLinear")(lambda d: Call(d.any(), outputs=3))


# Sequences, optionals and bodies


def sequence(d):
    return d.pick(Call(*pieces(d)[0], kind="onnx.SequenceConstruct"), _split_to_sequence(d))


def body(nodes, inputs, outputs):
    """Each input and output is a name with a dtype, and a shape or None."""
    declared = [
        [helper.make_tensor_value_info(name, CODES[dtype], shape) for name, dtype, shape in each]
        for each in (inputs, outputs)
    ]
    return helper.make_graph(nodes, "body", *declared)


def step(d, source, result):
    """A node that may change the sizes or the rank."""
    op_type, attributes = d.pick(
        ("Identity", {}), ("Transpose", {}), ("Flatten", {}), ("Concat", {"axis": 0})
    )
    inputs = [source] * (2 if op_type == "Concat" else 1)
    return helper.make_node(op_type, inputs, [result], **attributes)


@calls("SplitToSequence")
def _split_to_sequence(d):
    call = _split(d)
    split = d.pick(None, 1, 1, 2, call.named["split"])
    return Call(*call.inputs, split, axis=call.named["axis"], kind="onnx.SplitToSequence")


@calls("ConcatFromSequence")
def _from_sequence(d):
    return Call(Call(*pieces(d)[0], kind="onnx.SequenceConstruct"), axis=d.axis(2))


@calls("SequenceMap")
def _sequence_map(d):
    declared = [[(name, d.dtype, None)] for name in ("item", "mapped")]
    return Call(sequence(d), body=body([step(d, "item", "mapped")], *declared))


@calls("If")
def _if(d):
    def branch(name):
        start = helper.make_node("RandomNormal", [], [f"{name}0"], shape=d.shape(1, 2), seed=1.0)
        return body([start, step(d, f"{name}0", name)], [], [(name, "f32", None)])

    return Call(d.data(dtype="bool"), then_branch=branch("yes"), else_branch=branch("no"))


@calls("Loop")
def _loop(d):
    x = d.any(1, 3)
    declared = d.pick(None, [None] * len(x.shape), x.shape)
    nodes = [step(d, "state", "next"), step(d, "state", "piece")]
    nodes += [helper.make_node("Identity", ["go"], ["more"])]
    inputs = [("count", "i64", d.pick([], [1])), ("go", "bool", []), ("state", d.dtype, declared)]
    outputs = [("more", "bool", []), ("next", d.dtype, None), ("piece", d.dtype, d.maybe(declared))]
    count = d.pick(2, 3)
    looped = body(nodes, inputs, outputs[:count])
    return Call(d.pick(0, 1, 2, 3), np.array(True), x, body=looped, outputs=count - 1)


@calls("Scan")
def _scan(d):
    x, state = d.any(2), d.any(1, 2)
    nodes = [step(d, "state", "next"), step(d, "item", "piece")]
    declared = [[(n, d.dtype, None) for n in ns] for ns in (("state", "item"), ("next", "piece"))]
    axes = {"scan_input_axes": [d.axis(len(x.shape))], "scan_output_axes": [d.axis(2)]}
    inputs = [None] * (d.opset < 9) + [state, x]
    return Call(*inputs, body=body(nodes, *declared), num_scan_inputs=1, outputs=2, **axes)


calls("SequenceConstruct")(lambda d: Call(*pieces(d)[0]))
calls("SequenceEmpty")(lambda d: Call(dtype=d.code()))
calls("SequenceAt SequenceErase")(lambda d: Call(sequence(d), d.axis(2)))
calls("SequenceInsert")(lambda d: Call(sequence(d), d.any(), d.maybe(d.axis(2))))
calls("SequenceLength")(lambda d: Call(sequence(d)))
calls("Optional")(lambda d: Call(d.any()))
calls("OptionalGetElement OptionalHasElement")(lambda d: Call(Call(d.any(), kind="onnx.Optional")))


# Text and classical machine learning


@calls("TfIdfVectorizer")
def _tf_idf(d):
    grams = {"ngram_counts": [0], "ngram_indexes": [0, d.randint(1, 3)], "pool_int64s": [1, 2]}
    lengths = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0}
    return Call(d.any(0, 2), mode="TF", **grams, **lengths)


@calls("StringNormalizer")
def _normalizer(d):
    x = d.data(*d.pick([], [1]), d.size())
    return Call(x, stopwords=d.maybe(["a b", "1"]), locale="C")


@ml("CategoryMapper LabelEncoder OneHotEncoder")
def _categories(d):
    numbers, words = [1, 2, 3], ["a", "b", "c"]
    cats = {"cats_int64s": numbers, "cats_strings": d.maybe(words)}
    return Call(d.any(dtype="i64"), keys_int64s=numbers, values_strings=words, **cats)


@ml("Imputer Normalizer Scaler")
def _features(d):
    return Call(d.any(), imputed_value_floats=[1.0], offset=[1.0], scale=[2.0], norm="L1")


@ml("LinearClassifier LinearRegressor SVMClassifier SVMRegressor")
def _linear_model(d):
    count, labels = d.randint(1, 3), list(range(d.randint(2, 3)))
    numbers = {"coefficients": [0.5] * 2 * count, "intercepts": [0.5] * count, "rho": [0.5]}
    numbers |= {"kernel_params": [1.0, 0.0, 1.0]}
    x = d.data(*d.shape(0, 1), 2)
    return Call(x, classlabels_ints=labels, targets=count, outputs=2, n_supports=0, **numbers)


@ml("TreeEnsembleClassifier TreeEnsembleRegressor")
def _stump(d):
    nodes = {"nodeids": [0, 1, 2], "treeids": [0] * 3, "featureids": [0] * 3, "values": [0.0] * 3}
    nodes |= {"modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "truenodeids": [1, 0, 0]}
    nodes |= {"falsenodeids": [2, 0, 0]}
    leaves = {"nodeids": [1, 2], "treeids": [0, 0], "ids": [0, d.pick(0, 1)], "weights": [0.3, 0.8]}
    parts = {"nodes": nodes, "class": leaves, "target": leaves}
    named = {f"{part}_{name}": value for part in parts for name, value in parts[part].items()}
    count = d.randint(1, 3)
    return Call(
        d.any(1, 2), classlabels_int64s=[*range(count)], n_targets=count, outputs=2, **named
    )


@ml("TreeEnsemble")
def _ensemble(d):
    nodes = {"featureids": [0], "trueleafs": [1], "truenodeids": [0], "falseleafs": [1]}
    nodes |= {"falsenodeids": [1], "modes": np.uint8([0]), "splits": d.scalar([0])}
    leaves = {"leaf_targetids": [0, 0], "leaf_weights": d.scalar([1, 2]), "tree_roots": [0]}
    named = {f"nodes_{name}": value for name, value in nodes.items()}
    return Call(d.any(1, 2), n_targets=d.randint(1, 3), **leaves, **named)


def labelled(d):
    return Call(d.data(*d.shape(0, 1), 2), classlabels_int64s=[0, 1], kind="ai.onnx.ml.ZipMap")


calls("RegexFullMatch")(lambda d: Call(d.any(), pattern="a.*"))
calls("StringSplit")(lambda d: Call(d.any(), maxsplit=d.maybe(1), outputs=2))
ml("ArrayFeatureExtractor")(lambda d: Call(d.any(1), d.any(0, 2, dtype="i64", values=[0])))
ml("FeatureVectorizer")(lambda d: Call(d.any(1, 2), inputdimensions=[d.randint(1, 3)]))
ml("ZipMap")(labelled)
ml("CastMap")(lambda d: Call({0: 1.0, 2: 2.0}, map_form=d.maybe("SPARSE"), max_map=4))
ml("DictVectorizer")(lambda d: Call({0: 1.0, 2: 2.0}, int64_vocabulary=[0, 1, 2]))
