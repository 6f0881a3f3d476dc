"""Elementwise operators."""

import math
from typing import Any

from rewritelang.backends.onnx.io.protos import CODES, DTYPES
from rewritelang.backends.onnx.model import is_training
from rewritelang.backends.onnx.ops import dialect
from rewritelang.backends.onnx.ops.emission import Emission
from rewritelang.backends.onnx.ops.neutral.registry import (
    NodeView,
    direct,
    emits,
    lifts,
    number_in,
    op_type_at,
    refuse_if,
)
from rewritelang.ir import Number, Value, dims, dtypes
from rewritelang.ir.ops.analysis import value_range
from rewritelang.ir.types import need

_VARIADIC = {"Sum": "add", "Max": "maximum", "Min": "minimum"}
for _name in (
    "abs", "add", "ceil", "cos", "erf", "exp", "floor", "identity", "log", "mish", "mul", "neg",
    "reciprocal", "relu", "round", "sigmoid", "sin", "softplus", "sqrt", "sub", "tanh", "where",
    "sign", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
):  # fmt: skip
    direct(_name, _name.capitalize())
for _name, _op_type in {
    "eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less",
    "logical_and": "And", "logical_not": "Not", "logical_or": "Or", "logical_xor": "Xor",
    "hardswish": "HardSwish", "isinf": "IsInf", "isnan": "IsNaN", "silu": "Swish",
}.items():  # fmt: skip
    direct(_name, _op_type)
direct("elu", "Elu", "alpha")
direct("leaky_relu", "LeakyRelu", "alpha")
direct("hardsigmoid", "HardSigmoid", "alpha", "beta")
direct("gelu", "Gelu", "approximate")
emits("div")(lambda b, _, x, y: b.node("Div", x, y))


@lifts("Div")
def _divide(at: NodeView, a: Value, b: Value) -> tuple:
    if a.contents is not None and a.contents.size and b.contents is not None:
        for size in b.contents.flat:  # a division of integers by 0 fails
            if dims.at_most(0, size):
                at.note_least(size, 1)
    return "div", a, b


@lifts(*_VARIADIC)
def _variadic(at: NodeView, *inputs: Value) -> tuple:
    need(len(inputs) <= 2)
    return _VARIADIC[op_type_at(at)] if len(inputs) == 2 else "identity", *inputs


@emits("maximum", "minimum")
def _emit_variadic(b: Emission, name: str, x: Value, y: Value) -> Value:
    if x.shape != y.shape:
        b.needs(8, f"{name} with broadcasting")
    return b.node(name[:3].capitalize(), x, y)


@lifts("Pow")
def _pow(at: NodeView, a: Value, b: Value) -> tuple:
    if a.dtype != b.dtype:
        need(a.dtype in dtypes.FLOATS and b.shape == ())
        exponent = number_in(b)
        b = at.graph.literal(float(exponent), a.dtype or "")
        need(number_in(b) == exponent)
    need(a.dtype not in dtypes.INTEGERS)  # the runtime goes through float64
    return "pow", a, b


@emits("pow")
def _emit_pow(b: Emission, _: str, x: Value, y: Value) -> Value:
    refuse_if(x.dtype not in dtypes.FLOATS, "onnxruntime's Pow is exact only on floats")
    return b.node("Pow", x, y)


@lifts("Mod")
def _mod(_: NodeView, a: Value, b: Value, fmod: int) -> tuple:
    need(a.dtype is not None and a.dtype not in (dialect.WIDE_INTEGERS if fmod else dtypes.FLOATS))
    return "fmod" if fmod else "remainder", a, b


@emits("remainder", "fmod")
def _emit_mod(b: Emission, name: str, x: Value, y: Value) -> Value:
    unfit = dialect.WIDE_INTEGERS if name == "fmod" else dtypes.FLOATS
    refuse_if(x.dtype in (None, *unfit), f"ONNX has no exact {name} on {x.dtype}")
    return b.node("Mod", x, y, fmod=name == "fmod")


@lifts("Cast")
def _cast(_: NodeView, x: Value, to: int) -> tuple:
    need(DTYPES.get(to) in dtypes.COMPUTABLE and x.dtype in (None, *dtypes.COMPUTABLE))
    return "cast", x, DTYPES[to]


@emits("cast")
def _emit_cast(b: Emission, _: str, x: Value, dtype: str) -> Value:
    refuse_if(dtype not in dtypes.COMPUTABLE, f"can't cast to {dtype}")
    if dtype == "bf16":
        b.needs(13, "a cast to bf16")
    return b.node("Cast", x, to=CODES[dtype])


@lifts("CastLike")
def _cast_like(_: NodeView, x: Value, like: Value) -> tuple:
    need(like.dtype in dtypes.COMPUTABLE and x.dtype in (None, *dtypes.COMPUTABLE))
    return "cast", x, like.dtype


@lifts("Dropout")
def _dropout(at: NodeView, x: Value, *_: Value, ratio: float = 0, seed: int = 0) -> tuple:
    need(not is_training(at.node.kind, at.node.inputs, (), 1))
    return "identity", x


@lifts("Clip")
def _clip(_: NodeView, x: Value, min: Any = None, max: Any = None) -> tuple:
    """A bound that is left out is the largest finite number, so it does clip an infinity."""
    need(x.dtype in dtypes.COMPUTABLE)
    need(x.dtype != "f16" or None not in (min, max))  # onnxruntime may use float32's defaults
    defaults = dialect.clip_defaults(x.dtype)
    low, high = (d if b is None else number_in(b) for b, d in zip((min, max), defaults))
    need(not math.isnan(low) and not math.isnan(high))
    return "clip", x, low, high


emits("rsqrt")(lambda b, _, x: b.node("Reciprocal", b.node("Sqrt", x)))
emits("ne")(lambda b, _, x, y: b.node("Not", b.node("Equal", x, y)))


@emits("floor_divide")
def _emit_floor_divide(b: Emission, _: str, x: Value, y: Value) -> Value:
    alike = x.dtype in dtypes.INTEGERS and min(value_range(x)[0], value_range(y)[0]) >= 0
    refuse_if(not alike, "ONNX's Div rounds toward zero, not down")
    return b.node("Div", x, y)


@emits("clip")
def _emit_clip(b: Emission, _: str, x: Value, low: Number, high: Number) -> Value:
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


lifts("PRelu")(lambda _, x, slope: ("prelu", x, slope, None))


@emits("prelu")
def _emit_prelu(b: Emission, _: str, x: Value, slope: Value, axis: int | None) -> Value:
    if axis is not None and axis < x.rank - 1:
        slope = b.builder.apply("unsqueeze", slope, tuple(range(1, x.rank - axis)))
    return b.node("PRelu", x, slope)


@emits("atan2")
def _emit_atan2(b: Emission, _: str, y: Value, x: Value) -> Value:
    apply = b.builder.apply

    def unit(z: Value) -> Value:
        """The reciprocal tells the sign of a zero."""
        is_negative = apply("lt", apply("add", z, apply("reciprocal", z)), 0)
        return apply("where", is_negative, b.builder.literal(-1, z.dtype), 1)

    # Two zeros or two infinities have no quotient.
    is_even = apply("eq", apply("abs", y), apply("abs", x))
    even = apply("mul", apply("sign", y), unit(x))
    angle = apply("atan", apply("where", is_even, even, apply("div", y, x)))
    turned = apply("add", angle, apply("mul", unit(y), math.pi))
    return apply("where", apply("lt", unit(x), 0), turned, angle)
