"""QuantizeLinear and DequantizeLinear."""

import math
from typing import Any

import numpy as np

from rewritelang.backends.onnx.io.protos import CODES, DTYPES
from rewritelang.backends.onnx.ops.emission import Emission
from rewritelang.backends.onnx.ops.neutral.registry import NodeView, emits, lifts, refuse_if
from rewritelang.ir import Value, dtypes
from rewritelang.ir.ops.analysis import value_range
from rewritelang.ir.types import need


@lifts("QuantizeLinear", "DequantizeLinear")
def _linear(
    at: NodeView,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> tuple:
    is_whole = not block_size and scale.dims in ((), (1,))
    granularity = None if is_whole else axis, block_size
    if at.node.kind == "onnx.DequantizeLinear":
        need(scale.dtype and DTYPES.get(output_dtype) in (None, scale.dtype))
        return "dequantize", x, scale, zero, *granularity, scale.dtype
    need(x.dtype and x.dtype == scale.dtype)
    dtype = zero.dtype if zero else DTYPES.get(output_dtype, "u8")
    return "quantize", x, scale, zero, dtype, *granularity, -math.inf, math.inf


@emits("quantize")
def _emit_quantize(b: Emission, _: str, x: Value, scale: Value, zero: Any, *rest: Any) -> Value:
    dtype, axis, block, low, high = rest
    refuse_if(dtype == "i32", "QuantizeLinear gives no i32")
    attributes = _granularity(b, axis, block)
    if zero is None and dtype != "u8":
        if b.opset < 21 and dtype == "i8":
            zero = b.builder.literal(0, dtype)
        else:
            attributes["output_dtype"] = CODES[dtype]
    y = b.node("QuantizeLinear", x, *_parameters(b, scale, x.dtype, zero, dtype), **attributes)
    if (low, high) == (-math.inf, math.inf):
        return y
    refuse_if(dtype in dtypes.PACKED, f"ONNX can't clip {dtype} to fewer levels")
    return b.builder.apply("clip", y, low, high)


@emits("dequantize")
def _emit_dequantize(b: Emission, _: str, x: Value, scale: Value, zero: Any, *rest: Any) -> Value:
    axis, block, dtype = rest
    is_shifted = zero is not None and value_range(zero) != (0, 0)
    refuse_if(x.dtype == "i32" and is_shifted, "DequantizeLinear takes no zero point for i32")
    attributes = _granularity(b, axis, block)
    return b.node("DequantizeLinear", x, *_parameters(b, scale, dtype, zero, x.dtype), **attributes)


def _granularity(b: Emission, axis: int | None, block: int) -> dict[str, Any]:
    if axis is not None:
        b.needs(21 if block else 13, f"a scale for each {'block' if block else 'channel'}")
    return {"axis": axis, "block_size": block or None}


def _parameters(b: Emission, scale: Value, real: Any, zero: Any, levels: Any) -> list[Any]:
    """In the dtypes of the two sides, and of one shape."""
    refuse_if(real is None or levels is None, "a dtype is unknown")
    apply = b.builder.apply
    if zero is not None and zero.dtype != levels:
        (low, high), (least, most) = value_range(zero), dtypes.limits(levels)
        refuse_if(low < least or high > most, f"the zero point may be no {levels}")
        zero = apply("cast", zero, levels)
    if zero is not None and zero.dims != scale.dims and math.prod(zero.dims) == 1:
        if zero.const and all(isinstance(size, int) for size in scale.dims):
            shape: Any = scale.dims
            zero = b.builder.constant(np.full(shape, zero.const.array().reshape(())))
        else:
            zero = apply("expand", apply("reshape", zero, ()), scale.dims)
    return [scale if scale.dtype == real else apply("cast", scale, real), zero]
