"""Elementwise operators."""

import math
from typing import Any

from rewritelang.backends.fx.memory.effects import DROPOUTS
from rewritelang.backends.fx.ops.arguments import Arguments, number
from rewritelang.backends.fx.ops.calls import aten
from rewritelang.backends.fx.ops.emission import Emission, as_number
from rewritelang.backends.fx.ops.neutral.registry import (
    Lifted,
    Lifter,
    as_torch,
    direct,
    emits,
    lifts,
    must_have,
    scalar,
)
from rewritelang.ir import (
    Value,
    dtypes,
)
from rewritelang.ir.types import need

direct(
    "neg", "abs", "sqrt", "rsqrt", "reciprocal", "exp", "log", "sin", "cos", "tanh", "erf", "floor",
    "ceil", "round", "isnan", "isinf", "logical_not", "relu", "sigmoid", "silu", "softplus", "mish",
    "hardswish", "leaky_relu", "elu", "gelu", "maximum", "minimum", "logical_and", "logical_or",
    "logical_xor", "sign", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
    "atan2",
)  # fmt: skip
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def _binary(name: str, *order: str) -> Lifter:
    return lambda a: (name, *a.operands(*order or ("self", "other")))


for _name in (*_MIRRORED, "add", "sub", "mul", "fmod", "remainder", "floor_divide"):
    lifts(_name)(_binary(_name))


@emits(*_MIRRORED, "remainder", "fmod")
def _emit_with_scalar_overload(e: Emission, name: str, a: Value, b: Value) -> Value:
    x, y = _with_scalar(a, b)
    if not isinstance(x, Value):
        name, x, y = (_MIRRORED[name], y, x) if name in _MIRRORED else (name, a, b)
    return e.aten(f"{name}.{'Tensor' if isinstance(y, Value) else 'Scalar'}", x, y)


for _name in ("and", "or", "xor"):
    lifts(f"bitwise_{_name}", f"__{_name}__")(_binary(f"logical_{_name}"))
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    lifts(f"arc{_name}")(lambda a: (a.name.replace("arc", "a"), a.x))
lifts("sgn")(lambda a: ("sign", a.x))
lifts("arctan2")(_binary("atan2"))
lifts("subtract")(_binary("sub"))
lifts("multiply")(_binary("mul"))
lifts("rsub")(_binary("sub", "other", "self"))
lifts("negative")(lambda a: ("neg", a.x))
lifts("bitwise_not")(lambda a: ("logical_not", a.x))
lifts("pow")(_binary("pow", "self", "exponent"))
lifts("square")(lambda a: ("pow", a.x, a.graph.literal(number(2, a.x.dtype), str(a.x.dtype))))


@emits("pow")
def _emit_pow(e: Emission, _: str, a: Value, b: Value) -> Value:
    """A number as the exponent takes other kernels, such as `sqrt`, so a tensor stays one."""
    had_tensor = any(node.attrs.schema is aten("pow.Tensor_Tensor") for node in e.builder.matched)
    x, y = (a, b) if had_tensor else _with_scalar(a, b)
    if not isinstance(y, Value):
        must_have(a.dtype in dtypes.FLOATS or y >= 0, "negative power of an integer")
        y = scalar(e, y, a.dtype)
        return e.aten("pow.Tensor_Scalar", x, y)
    return e.aten("pow.Tensor_Tensor" if x is a else "pow.Scalar", x, y)


lifts("hardsigmoid")(lambda a: ("hardsigmoid", a.x, 1 / 6, 0.5))


@emits("hardsigmoid")
def _emit_hardsigmoid(e: Emission, name: str, x: Value, slope: float, offset: float) -> Value:
    must_have(
        math.isclose(slope, 1 / 6, rel_tol=1e-7) and offset == 0.5, f"{name} of another slope"
    )
    return e.aten(name, x)


lifts("clone", "contiguous", "alias", "detach", "lift_fresh_copy")(lambda a: ("identity", a.x))
lifts("where")(lambda a: ("where", a["condition"], *a.operands("self", "other")))


@lifts(*DROPOUTS, "native_dropout")
def _dropout(a: Arguments) -> Lifted:
    chance, active = a["p"], a["train"]
    need(active is False or chance == 0)
    return "identity", a.x


emits("identity")(lambda e, _, x: e.aten("clone", x))


@lifts("to", "_to_copy", "type_as")
def _cast(a: Arguments) -> Lifted:
    like = a.get("other")
    a.require_same_device(like)
    return "cast", a.x, a.dtype((like or a.x).dtype)


@emits("cast")
def _emit_cast(e: Emission, _: str, x: Value, dtype: str) -> Value:
    return e.aten("_to_copy" if e.core else "to.dtype", x, dtype=as_torch(dtype))


@lifts("div", "true_divide", "divide")
def _divide(a: Arguments) -> Lifted:
    mode, (x, y) = a.get("rounding_mode"), a.operands("self", "other")
    if mode == "floor":
        return "floor_divide", x, y
    need(mode == (None if x.dtype in dtypes.FLOATS else "trunc"))
    return "div", x, y


def _with_scalar(a: Value, b: Value) -> tuple[Any, Any]:
    """At most one of the two as a Python number, for then the other decides the dtype."""
    second = as_number(b)
    return (as_number(a), b) if second is b else (a, second)


@emits("add", "sub", "mul", "div", "floor_divide")
def _emit_arithmetic(e: Emission, name: str, a: Value, b: Value) -> Value:
    x, y = _with_scalar(a, b)
    if name in ("add", "mul") and not isinstance(x, Value):
        x, y = y, x
    if name == "floor_divide" or (name == "div" and a.dtype in dtypes.INTEGERS):
        mode = "trunc" if name == "div" else "floor"
        return e.aten("div.Tensor_mode", x, y, rounding_mode=mode)
    return e.aten(f"{name}.Tensor", x, y)


@lifts("clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "relu6")
def _clip(a: Arguments) -> Lifted:
    names = ("min_val", "max_val") if "min_val" in a else ("min", "max")
    low, high = (0, 6) if a.name == "relu6" else map(a.get, names)
    if isinstance(low, Value) != isinstance(high, Value):
        need(low is None or high is None)
        return ("maximum", a.x, low) if high is None else ("minimum", a.x, high)
    low = -math.inf if low is None else number(low, a.x.dtype)
    high = math.inf if high is None else number(high, a.x.dtype)
    need(not math.isnan(low) and not math.isnan(high))
    return "clip", a.x, low, high


@emits("clip")
def _emit_clip(e: Emission, _: str, x: Value, low: float, high: float) -> Value:
    ends = (low, -math.inf), (high, math.inf)
    bounds = tuple(None if given == end else scalar(e, given, x.dtype) for given, end in ends)
    return e.aten("clone", x) if bounds == (None, None) else e.aten("clamp", x, *bounds)


@lifts("masked_fill")
def _masked_fill(a: Arguments) -> Lifted:
    x, value = a.operands("self", "value")
    return "where", a["mask"], value, x


@emits("where")
def _emit_where(e: Emission, _: str, condition: Value, a: Value, b: Value) -> Value:
    x, y = (a, b) if e.core else _with_scalar(a, b)
    overload = "ScalarSelf" if x is not a else "ScalarOther" if y is not b else "self"
    return e.aten(f"where.{overload}", condition, x, y)


@lifts("prelu", "_prelu_kernel")
def _prelu(a: Arguments) -> Lifted:
    x, slope = a.x, a["weight"]
    return "prelu", x, slope, 1 if a.name == "prelu" and x.rank > 1 and slope.rank else None


@emits("prelu")
def _emit_prelu(e: Emission, name: str, x: Value, slope: Value, axis: int | None) -> Value:
    on_channels = slope.rank == 1 and (axis == 1 or (axis is None and x.rank == 2))
    if on_channels or slope.dims in ((), (1,)):
        return e.aten(name, x, slope)
    if axis is not None and axis < x.rank - 1:
        slope = e.builder.apply("unsqueeze", slope, tuple(range(1, x.rank - axis)))
    return e.aten("_prelu_kernel", x, slope)
