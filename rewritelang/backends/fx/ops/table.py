"""The operators that are one ATen call with the same arguments, for reading and writing alike."""

from __future__ import annotations

from rewritelang.ir import dtypes

_UNARY = (
    "neg", "abs", "sqrt", "rsqrt", "reciprocal", "exp", "log", "sin", "cos", "tanh", "erf", "floor",
    "ceil", "round", "isnan", "isinf", "logical_not", "relu", "sigmoid", "silu", "softplus", "mish",
    "hardswish",
)  # fmt: skip
_BINARY = ("maximum", "minimum", "logical_and", "logical_or", "logical_xor")

# The ATen name of each of the neutral operator's parameters.
DIRECT: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_UNARY, ("self",)),
    **dict.fromkeys(_BINARY, ("self", "other")),
    "leaky_relu": ("self", "negative_slope"),
    "elu": ("self", "alpha"),
    "gelu": ("self", "approximate"),
    "addmm": ("self", "mat1", "mat2", "beta", "alpha"),
    "linear": ("input", "weight", "bias"),
    "permute": ("self", "dims"),
    "tril": ("self", "diagonal"),
    "triu": ("self", "diagonal"),
}
COMPARISONS = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}  # mirrored
PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
# Torch sums narrower integers in an i64.
SUMMED_AS_THEY_ARE = (*dtypes.FLOATS, "i64")
