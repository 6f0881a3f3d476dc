"""Operators that rearrange or pick elements, or turn sizes into tensors."""

import math
from collections.abc import Sequence
from typing import Any

from onnx import helper, numpy_helper

from rewritelang.backends.forms import OPEN_END
from rewritelang.backends.onnx.io.protos import DTYPES, Packed
from rewritelang.backends.onnx.ops import dialect, spelling
from rewritelang.backends.onnx.ops.emission import Emission
from rewritelang.backends.onnx.ops.neutral.registry import (
    Ints,
    NodeView,
    direct,
    emits,
    ints,
    lifts,
    number_in,
    only,
    refuse_if,
    sizes,
    unless,
)
from rewritelang.backends.onnx.types.emptiness import may_be_zero
from rewritelang.ir import Dim, Number, Shape, Sym, Unknown, Value, dims, dtypes
from rewritelang.ir.constant import to_number
from rewritelang.ir.ops import OPS
from rewritelang.ir.types import need


@lifts("Flatten")
def _flatten(_: NodeView, x: Value, axis: int) -> tuple:
    need(-x.rank <= axis <= x.rank)
    return "reshape", x, (dims.product(x.dims[:axis]), dims.product(x.dims[axis:]))


@lifts("Transpose")
def _transpose(_: NodeView, x: Value, perm: Ints | None = None) -> tuple:
    return "permute", x, perm or tuple(reversed(range(x.rank)))


emits("permute")(lambda b, _, x, order: b.node("Transpose", x, perm=order or None))


@lifts("Squeeze")
def _squeeze(_: NodeView, x: Value, axes: Any = None) -> tuple:
    if axes is not None:
        need(ints(axes))  # runtimes differ on an empty list
        return "squeeze", x, ints(axes)
    need(all(dims.equal(size, 1) is not None for size in x.dims))
    return "squeeze", x, [axis for axis, size in enumerate(x.dims) if size == 1]


@lifts("Concat")
def _concat(at: NodeView, *tensors: Value, axis: int) -> tuple:
    """onnxruntime ignores the other sizes of an empty tensor, unless it is the first of all."""
    if all(tensor.shape is not None for tensor in tensors):
        least, concat = at.least, OPS["concat"]
        args = concat.normalized([tensors, axis])
        shape = list(concat.shape(*args))
        for index, size in enumerate(shape):
            if index != args[1] and any(tensor.dims[index] != size for tensor in tensors):
                counts = [(t.dims[index], dims.product(t.dims)) for t in tensors]
                filled = [n for n, count in counts if not may_be_zero(least, count)]
                first, count = counts[0]
                if not filled and any(
                    may_be_zero(least, count, c) for n, c in counts if n != first
                ):
                    first = dims.symbol()
                shape[index] = size if size in filled else next(iter(filled), first)
        at.correct_shape(tuple(shape))
    return "concat", tensors, axis


@emits("concat")
def _emit_concat(b: Emission, _: str, tensors: tuple[Value, ...], axis: int) -> Value:
    return b.node("Concat", *tensors, axis=axis)


@lifts("Split")
def _split(at: NodeView, x: Value, split: Any = None, *, axis: int, num_outputs: int = 0) -> tuple:
    count = len(at.node.outputs)
    if split is not None and (given := sizes(split)):
        need(len(given) == count)
        return "split", x, given, axis
    need(-x.rank <= axis < x.rank and num_outputs in (0, count))
    whole: Dim = x.dims[axis]
    piece = (whole + count - 1) // count if num_outputs else whole // count
    return "split", x, (*[piece] * (count - 1), whole - piece * (count - 1)), axis


@emits("split")
def _emit_split(b: Emission, _: str, x: Value, sizes: Shape, axis: int) -> Sequence[Value]:
    if not dims.is_static(sizes):
        b.needs(13, "a Split into dynamic sizes")
    if b.opset < 13:
        return b.add("onnx.Split", [x], {"axis": axis, "split": sizes}, len(sizes))
    return b.add("onnx.Split", [x, spelling.vector(b, sizes)], {"axis": axis}, len(sizes))


@lifts("Pad")
def _pad(
    _: NodeView, x: Value, pads: Any, value: Any = None, axes: Any = None, *, mode: str
) -> tuple:
    padding = sizes(pads)
    if axes is not None:
        chosen = ints(axes)
        need(len(padding) == 2 * len(chosen) and all(-x.rank <= a < x.rank for a in chosen))
        halves = padding[: len(chosen)], padding[len(chosen) :]
        amounts = [{axis % x.rank: n for axis, n in zip(chosen, half)} for half in halves]
        padding = tuple(half.get(axis, 0) for half in amounts for axis in range(x.rank))
    need(x.dtype in dtypes.COMPUTABLE)
    return "pad", x, padding, mode, 0 if value is None or mode != "constant" else number_in(value)


@emits("pad")
def _emit_pad(b: Emission, _: str, x: Value, padding: Shape, mode: str, value: Number) -> Value:
    refuse_if(not padding, "onnxruntime can't pad a scalar")
    value = value if mode == "constant" else 0
    if mode == "wrap":
        b.needs(19, "wrapping padding")
    if not dims.is_static(padding) or (x.dtype == "f64" and value):
        b.needs(11, "this Pad")
    if b.opset < 11:
        return b.node("Pad", x, pads=padding, mode=mode, value=value)
    is_zero = value == 0 and math.copysign(1, value) > 0
    fill = None if is_zero else b.builder.literal(value, x.dtype)
    return b.node("Pad", x, spelling.vector(b, padding), fill, mode=mode)


lifts("Unsqueeze")(lambda _, x, axes: ("unsqueeze", x, ints(axes)))


@emits("squeeze", "unsqueeze")
def _emit_axes_of_size_one(b: Emission, name: str, x: Value, axes: Ints) -> Value:
    return b.with_list(name.capitalize(), x, "axes", axes) if axes else b.node("Identity", x)


lifts("Expand")(lambda _, x, shape: ("expand", x, sizes(shape)))
emits("expand")(lambda b, _, x, shape: b.node("Expand", x, spelling.expansion(b, x, shape)))
lifts("Tile")(lambda _, x, repeats: ("tile", x, sizes(repeats)))
emits("tile")(lambda b, _, x, repeats: b.node("Tile", x, spelling.vector(b, repeats)))


@lifts("Slice")
def _slice(
    _: NodeView, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> tuple:
    starts, ends = sizes(starts), sizes(ends)
    axes = tuple(range(len(starts))) if axes is None else ints(axes)
    steps = (1,) * len(starts) if steps is None else ints(steps)
    need(dialect.slices_as_python(x, starts, ends, axes, steps))
    return "slice", x, starts, ends, axes, steps


@emits("slice")
def _emit_slice(
    b: Emission, _: str, x: Value, starts: Any, stops: Any, axes: Ints, steps: Ints
) -> Value:
    b.needs(11 if min(axes) < 0 else 0, "a negative axis")
    lengths = [x.shape[axis] if x.shape else None for axis in axes]
    starts, stops = (list(map(spelling.slice_bound, each, lengths)) for each in (starts, stops))
    alike = dialect.slices_as_python(x, starts, stops, axes, steps)
    refuse_if(not alike, "ONNX may clamp these backward bounds differently")
    if not dims.is_static([*starts, *stops]) or unless(steps, 1):
        b.needs(10, "a Slice with steps or dynamic bounds")
    if b.opset < 10:
        return b.node("Slice", x, starts=starts, ends=stops, axes=axes)
    bounds = spelling.vector(b, starts), spelling.vector(b, stops)
    return b.node("Slice", x, *bounds, b.ints(axes), b.ints(steps) if unless(steps, 1) else None)


@emits("flip")
def _emit_flip(b: Emission, _: str, x: Value, axes: Ints) -> Value:
    if not axes:
        return b.node("Identity", x)
    return b.builder.apply("slice", x, (-1,) * len(axes), (-OPEN_END,) * len(axes), axes, -1)


@emits("roll")
def _emit_roll(b: Emission, _: str, x: Value, shifts: Ints, axes: Ints) -> Value:
    for shift, axis in zip(shifts, axes):
        size = x.dims[axis]
        moved = abs(shift) if dims.at_most(abs(shift), size) else abs(shift) % dims.maximum(size, 1)
        cut = size - moved if shift > 0 else moved
        x = b.builder.apply(
            "concat", b.builder.apply("split", x, (cut, size - cut), axis)[::-1], axis
        )
    return x


@lifts("Trilu")
def _trilu(_: NodeView, x: Value, k: Value | None = None, *, upper: int) -> tuple:
    return "triu" if upper else "tril", x, 0 if k is None else only(ints(k))


@emits("tril", "triu")
def _emit_triangle(b: Emission, name: str, x: Value, diagonal: int) -> Value:
    return b.node("Trilu", x, b.ints(diagonal) if diagonal else None, upper=name == "triu")


@lifts("ConstantOfShape")
def _full(_: NodeView, shape: Value, value: Packed | None = None) -> tuple:
    if value is None:
        return "full", sizes(shape), 0.0, "f32"
    tensor = value.unpacked().t
    dtype = DTYPES.get(tensor.data_type)
    need(dtype in dtypes.COMPUTABLE and tensor.data_location != tensor.EXTERNAL)
    try:
        fill = numpy_helper.to_array(tensor).reshape(())
    except ValueError:
        raise Unknown("the value isn't one element") from None
    return "full", sizes(shape), to_number(fill[()]), dtype


@emits("full")
def _emit_full(b: Emission, _: str, shape: Shape, value: Number, dtype: str) -> Value:
    if dtype == "bf16":
        b.needs(21, "a ConstantOfShape of bf16")
    fill: Any = b.builder.literal(value, dtype).const
    attribute = helper.make_attribute("value", numpy_helper.from_array(fill.array().reshape(1)))
    packed = Packed(attribute.SerializeToString())
    return b.node("ConstantOfShape", spelling.vector(b, shape), value=packed)


@lifts("Shape")
def _shape(at: NodeView, x: Value, start: int = 0, end: int | None = None) -> tuple:
    for size in x.dims:  # whatever its formula allows
        at.note_least(size, 0)
    return "shape", x, start, end


@emits("shape")
def _emit_shape(b: Emission, _: str, x: Value, start: int, stop: int) -> Value:
    return b.node("Shape", x, start=start or None, end=stop if stop < x.rank else None)


@lifts("Range")
def _range(_: NodeView, *bounds: Value) -> tuple:
    def whole(value: Value) -> Dim:
        source = value.producer
        if source and source.op is OPS["cast"] and source.args[0].dtype == "i64":
            need(value.dtype in ("f32", "f64", "i32", "i64"))
            return whole(source.args[0])
        if value.dtype in dtypes.INTEGERS:
            return only(sizes(value))
        number = number_in(value)
        need(abs(number) < 2**24 and number == int(number) and value.dtype in ("f32", "f64"))
        return int(number)

    start, stop, step = map(whole, bounds)
    need(isinstance(step, int))
    return "arange", start, stop, step, bounds[0].dtype


@emits("arange")
def _emit_arange(b: Emission, _: str, start: Dim, stop: Dim, step: int, dtype: str) -> Value:
    def bound(size: Dim) -> Value:
        if not isinstance(size, Sym):
            return b.builder.literal(size, dtype)
        value = spelling.scalar(b, size)
        return value if dtype == "i64" else b.builder.apply("cast", value, dtype)

    refuse_if(dtype in ("f16", "bf16"), f"{dtype} is too coarse to count in")
    return b.node("Range", bound(start), bound(stop), bound(step))


direct("take", "Gather", "axis")
direct("take_along_axis", "GatherElements", "axis")
direct("numel", "Size")


@emits("sizes")
def _emit_sizes(b: Emission, _: str, values: Shape | Dim) -> Value:
    return spelling.vector(b, values) if isinstance(values, tuple) else spelling.scalar(b, values)
