"""Lifters of operators that rearrange or pick elements, or turn sizes into tensors."""

from __future__ import annotations

from typing import Any

from onnx import numpy_helper

from rewritelang.backends.onnx.io.protos import DTYPES, Packed
from rewritelang.backends.onnx.ops import dialect
from rewritelang.backends.onnx.ops.dialect import need
from rewritelang.backends.onnx.ops.lifters.registry import (
    Ints,
    NodeView,
    ints,
    lifts,
    number_in,
    only,
    sizes,
)
from rewritelang.backends.onnx.types.emptiness import may_be_zero
from rewritelang.ir import Dim, Unknown, Value, dims, dtypes
from rewritelang.ir.constant import to_number
from rewritelang.ir.ops import OPS

# Layout


@lifts("Flatten")
def _flatten(_: NodeView, x: Value, axis: int) -> tuple:
    need(-x.rank <= axis <= x.rank)
    return "reshape", x, (dims.product(x.dims[:axis]), dims.product(x.dims[axis:]))


@lifts("Transpose")
def _transpose(_: NodeView, x: Value, perm: Ints | None = None) -> tuple:
    return "permute", x, perm or tuple(reversed(range(x.rank)))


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


lifts("Unsqueeze")(lambda _, x, axes: ("unsqueeze", x, ints(axes)))
lifts("Expand")(lambda _, x, shape: ("expand", x, sizes(shape)))
lifts("Tile")(lambda _, x, repeats: ("tile", x, sizes(repeats)))


# Indexing and sizes


@lifts("Slice")
def _slice(
    _: NodeView, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> tuple:
    starts, ends = sizes(starts), sizes(ends)
    axes = tuple(range(len(starts))) if axes is None else ints(axes)
    steps = (1,) * len(starts) if steps is None else ints(steps)
    need(dialect.slices_as_python(x, starts, ends, axes, steps))
    return "slice", x, starts, ends, axes, steps


@lifts("Trilu")
def _trilu(_: NodeView, x: Value, k: Value | None = None, *, upper: int) -> tuple:
    return "triu" if upper else "tril", x, 0 if k is None else only(ints(k))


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


@lifts("Shape")
def _shape(at: NodeView, x: Value, start: int = 0, end: int | None = None) -> tuple:
    for size in x.dims:  # whatever its formula allows
        at.note_least(size, 0)
    return "shape", x, start, end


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


lifts("Gather")(lambda _, x, indices, axis: ("take", x, indices, axis))
lifts("GatherElements")(lambda _, x, indices, axis: ("take_along_axis", x, indices, axis))
