"""Generators for `quantize` and `dequantize`."""

import math

from rewritelang.check.fuzz.generate.generators import divisors, generates
from rewritelang.check.fuzz.generate.pending_call import PendingCall
from rewritelang.ir import Shape, dtypes
from rewritelang.ir.ops.layout import with_size

_BYTES = ("u8", "i8")


@generates("quantize", "dequantize")
def _quantized(call: PendingCall) -> None:
    is_quantize, wished = call.op.name == "quantize", call.wish.dtype
    if call.dtype not in (*_BYTES, "f32") and call.pick("usual", (True, True, False)):
        call.dtype = "f32" if is_quantize else call.pick("levels", _BYTES)
    form = call.pick("form", ("tensor", "axis", "tensor", "block"))
    has_axis = call.peek("axis", None if form == "tensor" else -1) is not None
    has_blocks = call.peek("block", 2 if form == "block" else 0)
    form = "block" if has_blocks else "axis" if has_axis else "tensor"
    shape = call.wanted if form == "tensor" else call.ranked(2 if form == "block" else 1)
    x = call.tensor("x", tuple(call.static(f"size{i}", n) if i else n for i, n in enumerate(shape)))
    axis = call.param("axis", None if form == "tensor" else call.axis(x.rank))
    sizes = (*divisors(x.dims[axis])[::-1], 2, 3) if form == "block" else (0,)
    block = call.param("block", call.pick("block", sizes))
    each: Shape = () if axis is None else (x.dims[axis],)
    if block:
        each = with_size(x.dims, axis % x.rank, (each[0] + block - 1) // block)
    if is_quantize:
        usual = wished if wished in (*_BYTES, "i16", "i32") else call.pick("levels", _BYTES)
        real, levels = x.dtype, call.param("dtype", usual)
        low, high = dtypes.limits(levels)
        call.param("min", call.pick("min", (-math.inf,) * 4 + (low + 1, 0)))
        call.param("max", call.pick("max", (math.inf,) * 4 + (high // 2,)))
    else:
        real, levels = call.param("dtype", wished if wished == "f16" else "f32"), x.dtype
    call.tensor("scale", each, dtype=str(real))
    # ONNX wants it in the dtype of the levels, and torch in a wider one.
    call.optional("zero", each, 8, str(levels) if call.backend == "onnx" else "i64")
