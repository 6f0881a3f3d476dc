"""Lifters of convolutions and pools."""

from __future__ import annotations

from typing import Any

from rewritelang.backends.onnx.ops.dialect import need
from rewritelang.backends.onnx.ops.lifters.registry import (
    Ints,
    NodeView,
    lifts,
    op_type_at,
    result_shape,
)
from rewritelang.ir import Shape, Sym, Value, dims
from rewritelang.ir.ops import OPS


def explicit_padding(
    x: Value, kernel: Any, strides: Any, dilations: Any, pads: Any, auto_pad: str
) -> Any:
    if auto_pad == "NOTSET":
        return pads or 0
    need(not any(pads or ()))
    if auto_pad == "VALID":
        return 0
    need(auto_pad in ("SAME_UPPER", "SAME_LOWER") and set(dilations or ()) <= {1})
    need(dims.is_static(kernel) and min(strides or (1,)) > 0)
    totals = []
    for size, width, step in zip(x.dims[2:], kernel, strides or (1,) * len(kernel)):
        need(step == 1 or not isinstance(size, Sym))
        totals.append(width - 1 - (0 if step == 1 else (size - 1) % step))
    need(min(totals, default=-1) >= 0)  # the runtime doesn't treat a negative amount as none
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (*less, *more) if auto_pad == "SAME_UPPER" else (*more, *less)


def pooled_shape(x: Value, *geometry: Any) -> Shape:
    """onnxruntime rounds toward zero, so a window that is a little too large still counts."""
    _, kernel, strides, pads, gaps, ceil_mode = OPS["max_pool"].normalized([x, *geometry])
    shape = list(result_shape("max_pool", x, *geometry))
    for axis, (size, width, step, gap) in enumerate(zip(x.dims[2:], kernel, strides, gaps)):
        room = size + pads[axis] + pads[axis + len(kernel)] - gap * (width - 1) - 1
        if step > 1 and not ceil_mode and not dims.at_most(0, room):
            when_short = dims.minimum((room + step - 1) // step + 1, 1)
            shape[axis + 2] = dims.maximum(shape[axis + 2], when_short)
    return tuple(shape)


@lifts("Conv", "ConvTranspose")
def _conv(
    at: NodeView,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    output_padding: Ints | None = None,
) -> tuple:
    need(group > 0 and kernel_shape in (None, w.dims[2:]))
    padding = explicit_padding(x, w.dims[2:], strides, dilations, pads, auto_pad)
    if op_type_at(at) == "Conv":
        args = x, w, bias, strides or 1, padding, dilations or 1, group
        for size in result_shape("conv", *args)[2:] if x.shape else ():
            at.note_least(size, 1)
        return "conv", *args
    need(not auto_pad.startswith("SAME"))
    extra = output_padding or 0
    return "conv_transpose", x, w, bias, strides or 1, padding, extra, dilations or 1, group


@lifts("MaxPool", "AveragePool")
def _pool(
    at: NodeView,
    x: Value,
    auto_pad: str,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> tuple:
    need(auto_pad == "NOTSET" or not ceil_mode)
    padding = explicit_padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    geometry = kernel_shape, strides or 1, padding, dilations or 1, bool(ceil_mode)
    if x.shape is not None:
        at.correct_shape(pooled_shape(x, *geometry))
    if op_type_at(at) == "MaxPool":
        return "max_pool", x, *geometry
    # Without padding there is nothing to count, so both settings read as the default.
    return "avg_pool", x, *geometry, bool(count_include_pad) or not any(padding or ())
