"""Convolutions and pools."""

from typing import Any

from rewritelang.backends.onnx.ops import spelling
from rewritelang.backends.onnx.ops.emission import Emission
from rewritelang.backends.onnx.ops.neutral.registry import (
    Ints,
    NodeView,
    emits,
    lifts,
    op_type_at,
    refuse_if,
    result_shape,
    unless,
)
from rewritelang.backends.onnx.ops.schemas import may_start_in_padding
from rewritelang.backends.onnx.types.emptiness import least_in, lowest
from rewritelang.ir import Shape, Sym, Value, dims
from rewritelang.ir.ops import OPS
from rewritelang.ir.types import need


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


def _window(stride: Ints, padding: Ints, dilation: Ints) -> dict[str, Any]:
    return {
        "strides": unless(stride, 1),
        "pads": unless(padding, 0),
        "dilations": unless(dilation, 1),
    }


@emits("conv", "conv_transpose")
def _emit_conv(b: Emission, name: str, x: Value, w: Value, bias: Any, *geometry: Any) -> Value:
    stride, padding, *extra, dilation, groups = geometry
    # Optional in ONNX, but many converters can't do without the kernel's shape.
    kernel = w.dims[2:] if dims.is_static(w.dims[2:]) else None
    window = {"kernel_shape": kernel, "group": groups, **_window(stride, padding, dilation)}
    if name == "conv":
        return b.node("Conv", x, w, bias, **window)
    beyond = any(more >= step for more, step in zip(extra[0], stride))
    refuse_if(beyond, "ConvTranspose needs its output padding below its stride")
    return b.node("ConvTranspose", x, w, bias, output_padding=unless(extra[0], 0), **window)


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
    window = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations}
    need(
        at.since >= 22 or not may_start_in_padding(window | {"pads": pads, "ceil_mode": ceil_mode})
    )
    if x.shape is not None:
        at.correct_shape(pooled_shape(x, *geometry))
    if at.node.outputs[1:]:
        return "max_pool_with_indices", x, *geometry, True
    if op_type_at(at) == "MaxPool":
        return "max_pool", x, *geometry
    # Without padding there is nothing to count, so both settings read as the default.
    return "avg_pool", x, *geometry, bool(count_include_pad) or not any(padding or ())


@emits("max_pool", "max_pool_with_indices", "avg_pool")
def _emit_pool(b: Emission, name: str, x: Value, kernel: Ints, *rest: Any) -> Any:
    stride, padding, dilation, ceil_mode, *flag = rest
    too_wide = any(amount >= width for amount, width in zip(padding, kernel * 2))
    refuse_if(too_wide, "onnxruntime's pools need less padding than the kernel is wide")
    refuse_if(len(kernel) > 3, "onnxruntime pools over three axes at most")
    window = {"kernel_shape": kernel, "ceil_mode": ceil_mode or None}
    window |= _window(stride, padding, dilation)
    if may_start_in_padding(window):
        b.needs(22, "this pool's ceil mode")
    if name == "max_pool":
        return b.node("MaxPool", x, **window)
    if name == "max_pool_with_indices":
        y, indices = b.add("onnx.MaxPool", [x], window, 2)
        if not flag[0]:
            plane = spelling.scalar(b, dims.product(x.dims[2:]))
            indices = b.builder.apply("remainder", indices, plane)
        return y, indices
    if (
        b.opset < 19 and b.builder.roots and not ceil_mode
    ):  # its divisor then depends on the spelling
        lows = [lowest(least_in(b.builder.graph), size) for size in x.dims[2:]]
        spans = [gap * (width - 1) + 1 for gap, width in zip(dilation, kernel)]
        axes = zip(lows, padding, padding[len(kernel) :], stride, spans)
        is_short = any(step > 1 and n + one + other < span for n, one, other, step, span in axes)
        refuse_if(is_short, "the input may be smaller than the window")
    return b.node("AveragePool", x, count_include_pad=flag[0] and any(padding), **window)
