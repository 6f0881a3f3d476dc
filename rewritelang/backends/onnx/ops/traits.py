"""What passes need to know of native operators, and of onnxruntime's kernels for neutral ones."""

from functools import cache

from rewritelang.backends.forms import guessed_traits
from rewritelang.ir.traits import Trait, by_name


def _kinds(*op_types: str, microsoft: tuple[str, ...] = ()) -> list[str]:
    return [
        *(f"onnx.{each}" for each in op_types),
        *(f"com.microsoft.{each}" for each in microsoft),
    ]


_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_TRAILING_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_TRAITS = by_name({
    Trait.QUANTIZES: _kinds(
        "QuantizeLinear", "DynamicQuantizeLinear",
        microsoft=("QuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "QuantizeBFP",
                   "QuantizeWithOrder"),
    ),
    Trait.QUANTIZED: _kinds(
        "DequantizeLinear", "QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "Pack",
        "Unpack",
    ),
    Trait.PHASE_ANGLE: _kinds("Atan"),  # ONNX has nothing else to spell one with
    Trait.PRECISE: _kinds("Asin", "Asinh", "Atan", "Atanh", "Sinh", "Tan"),
    Trait.SUMS_SQUARES: _kinds(
        *_TRAILING_NORMS, "GroupNormalization", "InstanceNormalization",
        microsoft=(*_SKIP_NORMS, "EmbedLayerNormalization"),
    ),
    Trait.AVERAGES: _kinds("Attention", microsoft=("MultiHeadAttention", "GroupQueryAttention")),
    Trait.ANY_LAYOUT: _kinds("Resize"),
    Trait.SIZED_BY_DATA: _kinds("NonZero", "Unique", "Compress", "NonMaxSuppression"),
    Trait.CRASHES_IF_EMPTY: [
        "einsum", "conv_transpose", "instance_norm",
        *_kinds("LSTM", "GRU", "RNN", microsoft=("MultiHeadAttention", "GroupQueryAttention")),
    ],
    Trait.BIT_EXACT: ["sqrt"],  # unlike torch's
})  # fmt: skip
RANDOM = _kinds(
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
)  # fmt: skip
# These fail on onnxruntime if an input in these places is empty, unlike the steps that they fuse.
NEVER_EMPTY = {
    "onnx.Attention": slice(0, 3),
    "com.microsoft.GroupQueryAttention": slice(0, 3),
    "onnx.GroupNormalization": slice(0, 1),
    **dict.fromkeys(_kinds(*_TRAILING_NORMS), slice(1, 2)),
    **dict.fromkeys(_kinds(microsoft=_SKIP_NORMS), slice(2, 3)),
}


@cache
def named(name: str) -> Trait:
    is_custom = "." in name and not name.startswith(("onnx.", "com.microsoft."))
    return guessed_traits(name) if is_custom else _TRAITS.get(name, Trait.NONE)
