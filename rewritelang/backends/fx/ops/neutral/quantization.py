"""The operators of `quantized_decomposed`, in which exported programs are quantized."""

import math
from importlib import import_module
from typing import Any

from rewritelang.backends.fx.ops.arguments import Arguments
from rewritelang.backends.fx.ops.calls import make_call
from rewritelang.backends.fx.ops.emission import Emission
from rewritelang.backends.fx.ops.names import operators_named
from rewritelang.backends.fx.ops.neutral.registry import Lifted, as_torch, emits, lifts, must_have
from rewritelang.backends.fx.types.tensors import dtype_name
from rewritelang.ir import Number, Value, dims, dtypes
from rewritelang.ir.constant import to_number
from rewritelang.ir.types import need

_FORMS = ("tensor", "channel", "channel_group", "token")


@lifts(*(f"quantized_decomposed.{de}quantize_per_{form}" for de in ("", "de") for form in _FORMS))
def _quantized(a: Arguments) -> Lifted:
    x, dtype, ends = a.x, dtype_name(a["dtype"]), (a["quant_min"], a["quant_max"])
    axis, block = a.get("axis"), a.get("group_size", 0)
    if "scale" in a:
        scale, zero = _tensor(a, a["scale"], "f32"), _tensor(a, a["zero_point"], "i32")
    else:
        scale, zero = a["scales"], a["zero_points"]
        if axis is None:
            axis, block = -1, block or x.dims[-1]
            need(isinstance(block, int))
    if "dequantize" not in a.node.kind:
        need(all(isinstance(end, int) for end in ends))
        return "quantize", x, scale, zero, dtype, axis, block, *ends
    need("scale" in a or zero is None or zero.dtype in ("i32", "i64"))  # or `x - zero` may wrap
    wanted = a.get("out_dtype", a.get("output_dtype"))
    return "dequantize", x, scale, zero, axis, block, dtype_name(wanted) if wanted else "f32"


def _tensor(a: Arguments, given: Value | Number, dtype: str) -> Value:
    return given if isinstance(given, Value) else a.graph.literal(given, dtype)


@emits("quantize")
def _emit_quantize(e: Emission, name: str, x: Value, scale: Value, zero: Any, *rest: Any) -> Value:
    dtype, axis, block, low, high = rest
    must_have(dtype not in dtypes.PACKED, f"{dtype} tensors; quantize to i8 with a min and a max")
    least, most = dtypes.limits(dtype)
    levels = int(max(low, least)), int(min(high, most)), as_torch(dtype)
    return _call(e, name, x, scale, zero, axis, block, levels, None)


@emits("dequantize")
def _emit_dequantize(
    e: Emission, name: str, x: Value, scale: Value, zero: Any, *rest: Any
) -> Value:
    axis, block, dtype = rest
    must_have(x.dtype is not None, f"{name} of an unknown dtype")
    ends = dtypes.limits(x.dtype)
    for node in e.builder.matched:  # it has no effect here, but later tools read it
        if "quant_min" in getattr(node.attrs.schema, "names", ()) and node.inputs[0] is x:
            ends = node.attrs.argument("quant_min"), node.attrs.argument("quant_max")
    must_have(all(isinstance(end, int) for end in ends), f"{name} without a known range")
    if x.dtype in dtypes.PACKED:  # torch keeps these in bytes
        x = e.builder.apply("cast", x, "i8")
    return _call(e, name, x, scale, zero, axis, block, (*ends, as_torch(str(x.dtype))), dtype)


def _call(e: Emission, name: str, x: Value, scale: Value, zero: Any, *rest: Any) -> Value:
    axis, block, levels, result = rest
    apply, zero = e.builder.apply, zero or e.builder.literal(0, "i64")
    if axis is None and scale.const and zero.const:
        return _add(
            e, f"{name}_per_tensor.default", result, x, _number(scale), _number(zero), *levels
        )
    if zero.dtype not in ("i32", "i64"):
        zero = apply("cast", zero, "i64")
    if axis is None:
        return _add(e, f"{name}_per_tensor.tensor", result, x, scale, zero, *levels)
    if zero.dims != scale.dims and math.prod(zero.dims) == 1:
        zero = apply("add", apply("full", scale.dims, 0, zero.dtype), apply("reshape", zero, ()))
    if not block:
        return _add(e, f"{name}_per_channel", result, x, scale, zero, axis, *levels)
    size = x.dims[axis]
    must_have(axis == x.rank - 1, f"{name} by blocks along another axis than the last")
    if dims.at_most(size, block) and (x.rank != 2 or block == 1):
        return _add(e, f"{name}_per_token", result, x, scale, zero, *levels)
    fits = x.rank == 2 and block > 1 and size % block == 0
    must_have(fits, f"{name} by blocks, but of a matrix whose rows they divide")
    return _add(e, f"{name}_per_channel_group", result, x, scale, zero, *levels, block)


def _number(scalar: Any) -> Number:
    literal = scalar.const.literal
    return to_number(scalar.const.array().flat[0]) if literal is None else literal


def _add(e: Emission, name: str, result: str | None, *args: Any) -> Value:
    import_module("torch.ao.quantization.fx._decomposed")  # torch registers them only on demand
    (schema,) = operators_named(f"quantized_decomposed.{name}")
    is_default = result is None or (result == "f32" and schema.defaults[-1] is None)
    wanted = {} if is_default else {schema.names[-1]: as_torch(str(result))}
    return e.add(*make_call(schema.overload, schema.arranged(args, wanted) or ()))[0]
