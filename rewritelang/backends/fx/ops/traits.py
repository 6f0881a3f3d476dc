"""What passes need to know of ATen operators, by their names. One that isn't listed is safe."""

from collections.abc import Sequence
from functools import cache

from rewritelang.backends.forms import guessed_traits
from rewritelang.ir import Dim, Node
from rewritelang.ir.op import Kind, listed
from rewritelang.ir.traits import Trait, by_name


def _spatial(*stems: str) -> list[str]:
    return [stem.format(f"{n}d") for stem in stems for n in (1, 2, 3)]


_NORMS = ("group_norm", "native_group_norm", "instance_norm", "rms_norm")
_TRAITS = by_name({
    Trait.QUANTIZES: (
        "quantize_per_tensor", "quantize_per_tensor_dynamic", "quantize_per_channel",
        *(f"fake_quantize_per_{n}_affine{tail}" for n in ("tensor", "channel")
          for tail in ("", "_cachemask")),
        "_fake_quantize_learnable_per_tensor_affine", "_fake_quantize_learnable_per_channel_affine",
        "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", "_dyn_quant_matmul_4bit",
        "fused_moving_avg_obs_fake_quant", "_fused_moving_avg_obs_fq_helper",
        "_fused_moving_avg_obs_fq_helper_functional", "_wrapped_quantized_linear_prepacked",
        "fbgemm_linear_int8_weight", "fbgemm_linear_int8_weight_fp32_activation",
        "fbgemm_linear_quantize_weight", "quantized_gru", "quantized_lstm",
        *(f"quantized_{n}_cell" for n in ("gru", "lstm", "rnn_relu", "rnn_tanh")),
    ),
    Trait.QUANTIZED: ("dequantize", "fbgemm_pack_quantized_matrix"),
    Trait.PHASE_ANGLE: ("atan2", "atan2_", "arctan2", "arctan2_", "angle"),
    Trait.PRECISE: (
        "asin", "asinh", "atan", "atanh", "sinh", "tan", "expm1", "log1p", "erfc", "hypot",
        "special_expm1", "special_log1p", "special_erfc",
    ),
    Trait.SUMS_SQUARES: (
        *_NORMS, "layer_norm", "native_layer_norm", "var", "var_mean", "std", "std_mean",
    ),
})  # fmt: skip
# What torch's kernels add to neutral operators.
_NEUTRAL_TRAITS = by_name(
    {Trait.PRECISE: ("sin", "cos", "tanh", "erf", "sigmoid", "softplus", "silu", "mish")}
)
# Each has its own idea of the derivative at a tie.
KINKED = {
    "relu", "relu6", "leaky_relu", "prelu", "rrelu", "elu", "celu", "selu", "threshold", "hardtanh",
    "hardswish", "hardsigmoid", "hardshrink", "softshrink", "abs", "absolute", "clamp", "clip",
    "clamp_min", "clamp_max", "maximum", "minimum", "fmax", "fmin", "max", "min", "amax", "amin",
    "aminmax", "cummax", "cummin", "median", "sort", "topk", "norm", "linalg_norm",
    "linalg_vector_norm", "_prelu_kernel", "scatter_reduce", "std", "hypot", "cdist",
}  # fmt: skip
ALWAYS_CONTIGUOUS = {
    "linear", "matmul", "mm", "bmm", "addmm", "softmax", "_softmax", "log_softmax", "_log_softmax",
    "layer_norm", "native_layer_norm", "embedding", "index_select", "repeat", "sum", "mean", "amax",
    "amin", "arange", "full", "zeros", "ones", "new_full", "new_zeros", "new_ones", "scalar_tensor",
}  # fmt: skip
LIKE_POINTWISE = {
    "clone", "to", "_to_copy", "type_as", "full_like", "zeros_like", "ones_like", "gelu", "elu",
    "hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "relu6", "softplus", "mish", "rsub",
    "__and__", "__or__", "floor_divide", "lift_fresh_copy", "where",
}  # fmt: skip
# Contiguous operands give a contiguous result.
KEEP_CONTIGUOUS = {
    *_spatial("conv{}", "conv_transpose{}", "max_pool{}", "max_pool{}_with_indices", "avg_pool{}"),
    *_spatial("adaptive_avg_pool{}", "_adaptive_avg_pool{}"),
    *_spatial("reflection_pad{}", "replication_pad{}"),
    *_NORMS, "batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training",
    "_native_batch_norm_legit_functional", "convolution", "cat", "stack", "pad", "constant_pad_nd",
    "tril", "triu", "cumsum", "gather", "masked_fill", "tile", "prod", "argmax", "argmin",
}  # fmt: skip
# In-place operators whose functional form gives the same dtype, if the operands share one.
HAVE_FUNCTIONAL_FORM = {
    "add", "sub", "mul", "div", "pow", "neg", "abs", "sqrt", "rsqrt", "reciprocal", "exp", "log",
    "sin", "cos", "tanh", "erf", "floor", "ceil", "relu", "relu6", "sigmoid", "silu", "mish",
    "gelu", "elu", "leaky_relu", "hardswish", "hardsigmoid", "hardtanh", "clamp", "clip",
    "clamp_min", "clamp_max", "masked_fill", "tril", "triu", "addmm", "detach",
}  # fmt: skip
# These see memory beyond their operand's elements.
READ_STORAGE = ("as_strided", "as_strided_copy", "as_strided_scatter", "sym_storage_offset")
# Each gives the elements of a view in memory of its own.
VIEW_COPIES = {
    f"{view}_copy": view
    for view in (
        "alias", "detach", "expand", "narrow", "permute", "select", "slice", "split",
        "split_with_sizes", "squeeze", "t", "transpose", "unsqueeze", "view",
    )
}  # fmt: skip


@cache
def named(names: Sequence[str]) -> Trait:
    """`names` are those of one call; a traced function has its ATen twin among them."""
    own = [name.split(".")[1] for name in names if name.startswith(("aten.", "prims."))]
    if own:
        return _TRAITS.get(own[0], Trait.NONE)
    if "." in names[0]:
        return guessed_traits(names[0])
    return _NEUTRAL_TRAITS.get(names[0], Trait.NONE)


def required_sizes(node: Node) -> Sequence[Dim]:
    """An extreme needs elements to choose from, a pool or a mirror channels, and a convolution
    filters and places, even if it pads."""
    if (op := node.op) is None:
        return ()
    if Trait.ORDERS in op.traits and op.params[1].kind in (Kind.AXES, Kind.AXIS):
        return [node.args[0].dims[axis] for axis in listed(node.args[1])]
    if op.name in ("conv", "conv_transpose"):
        return [*node.args[1].dims[:1], *(node.args[0].shape or ())[2:]]
    if op.name == "pad" and node.args[2] != "constant":
        shape, amounts = node.args[0].shape or (), node.args[1]
        # With only one axis ahead of those that it pads, torch takes that for the channels.
        has_batch = len(shape) > 2 and amounts[1] == amounts[len(shape) + 1] == 0
        return shape[1:] if has_batch or node.args[2] == "wrap" else shape
    is_pool = op.name in ("avg_pool", "max_pool", "max_pool_with_indices")
    return (node.args[0].shape or ())[1:2] if is_pool else ()
