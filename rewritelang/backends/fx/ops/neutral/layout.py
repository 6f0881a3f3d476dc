"""Operators that rearrange or pick elements, or turn sizes into tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rewritelang.backends.forms import (
    OPEN_END,
)
from rewritelang.backends.fx.ops.arguments import Arguments, element
from rewritelang.backends.fx.ops.calls import aten_call
from rewritelang.backends.fx.ops.emission import Emission
from rewritelang.backends.fx.ops.neutral.registry import (
    STORAGE_ONLY,
    Ints,
    Lifted,
    as_torch,
    direct,
    emits,
    lifts,
    must_have,
    scalar,
)
from rewritelang.backends.fx.types.tensors import dtype_name
from rewritelang.ir import (
    Dim,
    Shape,
    Sym,
    Unknown,
    Value,
    dims,
    dtypes,
)
from rewritelang.ir.op import normalized_axis
from rewritelang.ir.ops.analysis import value_range
from rewritelang.ir.types import need

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
direct("permute", "tril", "triu")
lifts("roll")(lambda a: ("roll", a.x, a["shifts"], a["dims"]))
emits("roll", "flip")(Emission.aten)
lifts("flip")(lambda a: ("flip", a.x, a["dims"]))
lifts("flipud", "fliplr")(lambda a: ("flip", a.x, (int(a.name == "fliplr"),)))
lifts("numpy_T")(lambda a: ("permute", a.x, tuple(reversed(range(a.x.rank)))))
lifts("unsqueeze")(lambda a: ("unsqueeze", a.x, (a["dim"],)))


@emits("unsqueeze")
def _emit_unsqueeze(e: Emission, name: str, x: Value, axes: Ints) -> Value:
    if len(axes) > 1 and e.builder.roots and x.shape is not None and not e.core:
        # One reshape is cheaper than a call for each axis, if its sizes cost nothing.
        shape = list(x.shape)
        for axis in axes:
            shape.insert(axis, 1)
        if all(map(e.is_at_hand, _with_one_inferred(e, x, tuple(shape)))):
            return _emit_reshape(e, name, x, tuple(shape))
    for axis in [*(a for a in axes if a >= 0), *(a for a in reversed(axes) if a < 0)]:
        x = e.aten(name, x, axis)
    return x


lifts("repeat")(lambda a: ("tile", a.x, a.sizes("repeats")))
lifts("tile")(lambda a: ("tile", a.x, (1,) * (a.x.rank - len(a.sizes("dims"))) + a.sizes("dims")))
emits("tile")(lambda e, _, x, repeats: e.aten("repeat", x, e.sizes(repeats)))
lifts("cat", "concat", "concatenate")(lambda a: ("concat", a["tensors"], a["dim"]))
emits("concat")(lambda e, _, tensors, axis: e.aten("cat", tensors, axis))
lifts("expand_as")(lambda a: ("expand", a.x, a["other"].dims))
lifts("view_as", "reshape_as")(lambda a: ("reshape", a.x, a["other"].dims))


@lifts("view", "_unsafe_view", "reshape")
def _reshape(a: Arguments) -> Lifted:
    name = "size" if "size" in a else "shape"
    a.raw(name)
    return "reshape", a.x, a.sizes(name) if a.result.shape is None else a.result.shape


def _with_one_inferred(e: Emission, x: Value, shape: Shape) -> list[Dim]:
    """A dynamic size as -1, where no other size can be 0 and that saves computing it."""
    sizes = list(shape)
    dynamic = [axis for axis, size in enumerate(sizes) if isinstance(size, Sym)]
    wanted = dynamic if len(dynamic) == 1 else [i for i in dynamic if not e.is_at_hand(sizes[i])]
    for axis in reversed(wanted if x.shape is not None and -1 not in sizes else []):
        others = dims.product(sizes[:axis] + sizes[axis + 1 :])
        if dims.at_most(1, others) and others * sizes[axis] == dims.product(x.dims):
            sizes[axis] = -1
            break
    return sizes


@emits("reshape")
def _emit_reshape(e: Emission, _: str, x: Value, shape: Shape) -> Value:
    return e.aten("view" if e.core else "reshape", x, e.sizes(_with_one_inferred(e, x, shape)))


@lifts("flatten")
def _flatten(a: Arguments) -> Lifted:
    shape = a.x.dims or (1,)
    start, end = (normalized_axis(a[name], len(shape)) for name in ("start_dim", "end_dim"))
    return "reshape", a.x, (*shape[:start], dims.product(shape[start : end + 1]), *shape[end + 1 :])


@lifts("unflatten")
def _unflatten(a: Arguments) -> Lifted:
    axis, shape = normalized_axis(a["dim"], a.x.rank), a.x.dims
    return "reshape", a.x, (*shape[:axis], *a.sizes("sizes"), *shape[axis + 1 :])


@lifts("transpose", "swapaxes", "swapdims", "t")
def _transpose(a: Arguments) -> Lifted:
    first, second = a.get("dim0", a.get("axis0", 0)), a.get("dim1", a.get("axis1", -1))
    order = list(range(a.x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return "permute", a.x, order


@lifts("squeeze")
def _squeeze(a: Arguments) -> Lifted:
    """Torch leaves an axis alone unless its size is 1."""
    shape, given = a.x.dims, a.get("dim", range(a.x.rank))
    named = [given] if isinstance(given, int) else given
    is_one = {axis: dims.equal(shape[axis], 1) for axis in named if shape}
    need(None not in is_one.values())
    axes = [axis for axis, drop in is_one.items() if drop]
    return ("squeeze", a.x, axes) if axes else ("identity", a.x)


emits("squeeze")(lambda e, _, x, axes: e.aten("squeeze.dims", x, axes))


@lifts("expand", "broadcast_to")
def _expand(a: Arguments) -> Lifted:
    a.raw("size")
    if a.result.shape is not None:
        return "expand", a.x, a.result.shape
    return "expand", a.x, [1 if size == -1 else size for size in a.sizes("size")]


@emits("expand")
def _emit_expand(e: Emission, name: str, x: Value, shape: Shape) -> Value:
    old = (None,) * (len(shape) - x.rank) + x.dims
    kept = [-1 if isinstance(size, Sym) and size == was else size for size, was in zip(shape, old)]
    return e.aten(name, x, e.sizes(kept))


@lifts("split", "split_with_sizes", "chunk")
def _split(a: Arguments) -> Lifted:
    axis = a["dim"]
    name = next(each for each in ("chunks", "split_sizes", "split_size") if each in a)
    need(a.node.attrs.unpacked)
    if isinstance(a.raw(name), list):
        return "split", a.x, a.sizes(name), axis
    if a.source.exact and all(piece.shape is not None for piece in a.node.outputs):
        return "split", a.x, [piece.dims[axis] for piece in a.node.outputs], axis
    whole, given = a.x.dims[axis], a.size(name)
    if isinstance(whole, Sym) or isinstance(given, Sym) or not whole:
        raise Unknown
    step = -(-whole // given) if name == "chunks" else given
    return "split", a.x, [min(step, whole - start) for start in range(0, whole, step)], axis


@emits("split")
def _emit_split(e: Emission, _: str, x: Value, sizes: Shape, axis: int) -> Sequence[Value]:
    return e.add(*aten_call("split_with_sizes", x, e.sizes(sizes), axis), len(sizes))


@lifts("pad", "constant_pad_nd")
@lifts(*(f"{mode}_pad{n}d" for mode in ("reflection", "replication") for n in (1, 2, 3)))
def _pad(a: Arguments) -> Lifted:
    amounts = a.sizes("pad" if "pad" in a else "padding")
    given = a.get("mode", {"ref": "reflect", "rep": "replicate"}.get(a.name[:3], "constant"))
    mode = {theirs: ours for ours, theirs in _PAD_MODES.items()}[given]
    lead = (0,) * (a.x.rank - len(amounts) // 2)
    padding = (*lead, *amounts[-2::-2], *lead, *amounts[::-2])
    return "pad", a.x, padding, mode, a.get("value") or 0


@emits("pad")
def _emit_pad(e: Emission, name: str, x: Value, padding: Shape, mode: str, value: float) -> Value:
    rank = len(padding) // 2
    pairs = list(zip(padding, padding[rank:]))[::-1]
    count = max((i + 1 for i, pair in enumerate(pairs) if pair != (0, 0)), default=0)
    if mode != "constant":
        count = max(count, rank - 2, 1)
        must_have(count <= min(3, rank - 1), f"{mode} padding on these axes")
        must_have(
            x.dtype != "bool" and min(dims.bounds(n)[0] for n in padding) >= 0, f"such {name}"
        )
        for pair, size in zip(pairs, x.dims[::-1] if mode != "edge" else ()):
            most = size - 1 if mode == "reflect" else size
            fits = all(dims.at_most(amount, most) is not False for amount in pair)
            must_have(fits, f"{mode} padding wider than the axis")
    for axis, pair in enumerate(pairs[:count]):
        cropped = -sum(dims.minimum(amount, 0) for amount in pair)
        is_there = cropped == 0 or dims.at_most(cropped, x.dims[-1 - axis])
        must_have(is_there, f"{name} that may crop what it adds")  # it crops first
    amounts = e.sizes([amount for pair in pairs[:count] for amount in pair])
    if mode == "constant":
        fill = scalar(e, value, x.dtype) if value else 0
        return e.aten("constant_pad_nd", x, amounts, fill)
    if e.core and mode != "wrap":
        return e.aten(
            f"{'reflection' if mode == 'reflect' else 'replication'}_pad{count}d", x, amounts
        )
    return e.aten(name, x, amounts, _PAD_MODES[mode])


@lifts("slice")
def _slice(a: Arguments) -> Lifted:
    bounds = a.size("start", 0), a.size("end", OPEN_END)
    return "slice", a.x, bounds[:1], bounds[1:], (a["dim"],), (a["step"],)


@emits("slice")
def _emit_slice(e: Emission, _: str, x: Value, *rows: Any) -> Value:
    for start, stop, axis, step in zip(*rows):
        must_have(step > 0, "slice that runs backwards")
        size = None if x.shape is None else x.shape[axis]
        bounds = [_from_end(start, size), OPEN_END if stop == size else _from_end(stop, size)]
        x = e.aten("slice.Tensor", x, axis, *e.sizes(bounds), step)
    return x


@lifts("narrow")
def _narrow(a: Arguments) -> Lifted:
    start = a.size("start")
    need(dims.at_most(0, start))
    return "slice", a.x, (start,), (start + a.size("length"),), (a["dim"],), 1


@lifts("select")
def _select(a: Arguments) -> Lifted:
    return "take", a.x, a.graph.literal(a["index"], "i64"), a["dim"]


@lifts("index_select")
def _index_select(a: Arguments) -> Lifted:
    need(a["index"].rank == 1)
    return "take", a.x, a["index"], a["dim"]


@lifts("embedding")
def _embedding(a: Arguments) -> Lifted:
    for of_gradients in ("padding_idx", "scale_grad_by_freq", "sparse"):
        a.raw(of_gradients)
    return "take", a["weight"], a["indices"], 0


@lifts("index")
def _index(a: Arguments) -> Lifted:
    given = [(axis, each) for axis, each in enumerate(a["indices"]) if each is not None]
    need(len(given) == 1 and given[0][1].dtype in ("i32", "i64"))
    return "take", a.x, given[0][1], given[0][0]


def _from_end(index: Dim, size: Dim | None) -> Dim:
    """A dynamic bound as a negative number, where it is one."""
    if isinstance(index, Sym) and size is not None and index.low >= 0:
        distance = index - size
        if isinstance(distance, int) and distance < 0:
            return distance
    return index


def _never_negative(indices: Value) -> bool:
    """Of torch's operators, only `index` and `select` count from the end."""
    checked = ("embedding", "index_select", "gather", "scatter", "scatter_add", "scatter_reduce")
    users = (node for node in indices.users if node.attrs and node.attrs.name in checked)
    return any(node.inputs[1] is indices for node in users) or value_range(indices)[0] >= 0


@emits("take")
def _emit_take(e: Emission, _: str, x: Value, indices: Value, axis: int) -> Value:
    if indices.const is not None and indices.shape == ():
        return e.aten("select.int", x, axis, int(indices.const.array()))
    if _never_negative(indices):
        if axis == 0 and x.shape is not None and x.rank == 2:
            return e.aten("embedding", x, indices)
        if indices.shape is not None and indices.rank == 1:
            return e.aten("index_select", x, axis, indices)
    return e.aten("index.Tensor", x, [None] * (axis % x.rank) + [indices])


lifts("gather")(lambda a: ("take_along_axis", a.x, a["index"], a["dim"]))


@emits("take_along_axis")
def _emit_take_along_axis(e: Emission, _: str, x: Value, indices: Value, axis: int) -> Value:
    return e.aten("gather", x, axis, from_front(e, indices, x, axis))


def from_front(e: Emission, indices: Value, x: Value, axis: int) -> Value:
    if _never_negative(indices):
        return indices
    return e.aten("remainder.Scalar", indices, e.size(dims.maximum(x.dims[axis], 1)))


def _require_device_on_record(a: Arguments) -> None:
    """Whatever replaces the call is put on the device that the metadata gives."""
    need(a.get("device") is None or a.source.exact)


@lifts(*(form.format(n) for n in ("full", "zeros", "ones") for form in ("{}", "{}_like", "new_{}")))
@lifts("scalar_tensor")
def _full(a: Arguments) -> Lifted:
    _require_device_on_record(a)
    fill = a.get("fill_value", a.get("s", int("ones" in a.name)))
    shape: Sequence[Dim] = a.sizes("size") if "size" in a else a.x.dims if "self" in a else ()
    if "self" in a:
        dtype = a.dtype(a.x.dtype)
    else:
        by_value = {bool: "bool", int: "i64"}.get(type(fill)) if a.name == "full" else None
        dtype = a.dtype(by_value or dtype_name(torch.get_default_dtype()))
    if dtype not in dtypes.FLOATS and math.isfinite(fill):
        fill = bool(fill) if dtype == "bool" else int(fill)
    return "full", shape, element(fill, dtype), dtype


@emits("full")
def _emit_full(e: Emission, name: str, shape: Shape, value: float, dtype: str) -> Value:
    fill = scalar(e, value, dtype)
    if not e.model.source.exact and len(e.model.devices) < 2:
        # A traced module runs on whichever device its inputs are on.
        for neighbour in e.builder.graph.inputs:
            if neighbour.dtype:
                return e.aten("new_full", neighbour, e.sizes(shape), fill, dtype=as_torch(dtype))
    return e.aten(name, e.sizes(shape), fill, dtype=as_torch(dtype), device=e.device)


@lifts("arange")
def _arange(a: Arguments) -> Lifted:
    _require_device_on_record(a)
    step = a.get("step", 1)
    need(type(step) is int)
    return "arange", a.size("start") if "start" in a else 0, a.size("end"), step, a.dtype("i64")


@emits("arange")
def _emit_arange(e: Emission, name: str, start: Dim, stop: Dim, step: int, dtype: str) -> Value:
    must_have(dtype not in (*STORAGE_ONLY, "bool"), f"{name} of {dtype}")
    stop = dims.maximum(start, stop) if step > 0 else dims.minimum(start, stop)
    bounds = e.sizes((start, stop))
    return e.aten("arange.start_step", *bounds, step, dtype=as_torch(dtype), device=e.device)


@emits("sizes")
def _emit_sizes(e: Emission, _: str, size: Any) -> Value:
    """One size, to compute with. Lists of sizes are arguments in torch, never tensors."""
    must_have(not isinstance(size, tuple), "operator for a vector of sizes")
    result = e.aten("scalar_tensor", e.size(size), dtype=torch.int64, device=e.device)
    result.contents = np.array(size, object)
    return result
