"""The ATen calls for each neutral operator, in the model's dialect."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewritelang.backends.forms import OPEN_END, is_fusing, may_absorb_scores, registrar
from rewritelang.backends.fx.ops.calls import aten_call
from rewritelang.backends.fx.ops.emission import Emission, as_number
from rewritelang.backends.fx.ops.table import COMPARISONS, DIRECT, PAD_MODES, SUMMED_AS_THEY_ARE
from rewritelang.backends.fx.types.tensors import TORCH_DTYPES
from rewritelang.ir import Dim, Refused, Shape, Sym, Value, dims, dtypes, tensors_in
from rewritelang.ir.ops import Op
from rewritelang.ir.ops.analysis import value_range

Ints = tuple[int, ...]
Emitter = Callable[..., Any]  # takes the emission, the operator's name and its arguments
EMITTERS: dict[str, Emitter] = {}
emits = registrar(EMITTERS)
# Torch stores these dtypes, but has almost no kernels for them.
_STORAGE_ONLY = ("u16", "u32", "u64")
_TENSOR_POWER = torch.ops.aten.pow.Tensor_Tensor
_ON_ANY_DTYPE = (
    "identity", "cast", "reshape", "permute", "squeeze", "unsqueeze", "expand", "tile", "concat",
    "split", "slice", "full",
)  # fmt: skip


def emit(e: Emission, op: Op, args: tuple[Any, ...]) -> Sequence[Value]:
    if op.name not in EMITTERS:
        raise Refused(f"torch has no operator for {op.name}")
    for dtype in (value.dtype for value in tensors_in(args)):
        runs = dtype is None or dtype in dtypes.COMPUTABLE and dtype not in _STORAGE_ONLY
        _need(runs or op.name in _ON_ANY_DTYPE, f"{op.name} on {dtype}")
    results = EMITTERS[op.name](e, op.name, *args)
    return results if op.multiple else [results]


def _need(condition: object, what: str) -> None:
    if not condition:
        raise Refused(f"torch has no {what}")


def _dtype(name: str) -> torch.dtype:
    _need(name in TORCH_DTYPES, f"dtype {name}")
    return TORCH_DTYPES[name]


def _scalar(e: Emission, number: float, dtype: str | None) -> Any:
    """A parameter that torch converts to the dtype, which fails on overflow."""
    scalar = as_number(e.builder.literal(number, dtype))
    low, high = dtypes.limits(dtype)
    _need(low <= scalar <= high or not math.isfinite(scalar), f"{number} as {dtype}")
    return scalar


@emits(*DIRECT)
def _direct(e: Emission, name: str, *args: Any) -> Value:
    return e.aten(name, **dict(zip(DIRECT[name], args)))


# Elementwise


@emits("identity")
def _identity(e: Emission, _: str, x: Value) -> Value:
    return e.aten("clone", x)


@emits("cast")
def _cast(e: Emission, _: str, x: Value, dtype: str) -> Value:
    return e.aten("_to_copy" if e.core else "to.dtype", x, dtype=_dtype(dtype))


@emits("hardsigmoid")
def _hardsigmoid(e: Emission, name: str, x: Value, slope: float, offset: float) -> Value:
    _need(math.isclose(slope, 1 / 6, rel_tol=1e-7) and offset == 0.5, f"{name} of another slope")
    return e.aten(name, x)


@emits("clip")
def _clip(e: Emission, _: str, x: Value, low: float, high: float) -> Value:
    ends = (low, -math.inf), (high, math.inf)
    bounds = tuple(None if given == end else _scalar(e, given, x.dtype) for given, end in ends)
    return e.aten("clone", x) if bounds == (None, None) else e.aten("clamp", x, *bounds)


def _with_scalar(a: Value, b: Value) -> tuple[Any, Any]:
    """At most one of the two as a Python number, for then the other decides the dtype."""
    second = as_number(b)
    return (as_number(a), b) if second is b else (a, second)


@emits("add", "sub", "mul", "div", "floor_divide")
def _arithmetic(e: Emission, name: str, a: Value, b: Value) -> Value:
    x, y = _with_scalar(a, b)
    if name in ("add", "mul") and not isinstance(x, Value):
        x, y = y, x
    if name == "floor_divide" or (name == "div" and a.dtype in dtypes.INTEGERS):
        mode = "trunc" if name == "div" else "floor"
        return e.aten("div.Tensor_mode", x, y, rounding_mode=mode)
    return e.aten(f"{name}.Tensor", x, y)


@emits(*COMPARISONS, "remainder", "fmod")
def _with_scalar_overload(e: Emission, name: str, a: Value, b: Value) -> Value:
    x, y = _with_scalar(a, b)
    if not isinstance(x, Value):
        name, x, y = (COMPARISONS[name], y, x) if name in COMPARISONS else (name, a, b)
    return e.aten(f"{name}.{'Tensor' if isinstance(y, Value) else 'Scalar'}", x, y)


@emits("pow")
def _pow(e: Emission, _: str, a: Value, b: Value) -> Value:
    """A number as the exponent takes other kernels, such as `sqrt`, so a tensor stays one."""
    had_tensor = any(node.attrs.target is _TENSOR_POWER for node in e.builder.matched)
    x, y = (a, b) if had_tensor else _with_scalar(a, b)
    if not isinstance(y, Value):
        _need(a.dtype in dtypes.FLOATS or y >= 0, "negative power of an integer")
        y = _scalar(e, y, a.dtype)
        return e.aten("pow.Tensor_Scalar", x, y)
    return e.aten("pow.Tensor_Tensor" if x is a else "pow.Scalar", x, y)


@emits("where")
def _where(e: Emission, _: str, condition: Value, a: Value, b: Value) -> Value:
    x, y = (a, b) if e.core else _with_scalar(a, b)
    overload = "ScalarSelf" if x is not a else "ScalarOther" if y is not b else "self"
    return e.aten(f"where.{overload}", condition, x, y)


# Reductions and normalizations


def _unwidened(x: Value) -> dict[str, Any]:
    """Torch would accumulate these integers in an i64."""
    narrow = x.dtype in dtypes.INTEGERS and x.dtype != "i64"
    return {"dtype": _dtype(str(x.dtype))} if narrow else {}


@emits("sum", "prod", "mean", "amax", "amin")
def _reduction(e: Emission, name: str, x: Value, axes: Ints | None, keepdim: bool) -> Value:
    if axes == () and x.shape != ():
        return e.aten("clone", x)
    if name in ("amax", "amin"):
        _need(x.shape is None or all(x.shape[axis] != 0 for axis in axes or ()), f"empty {name}")
        return e.aten(name, x, axes or [], keepdim)
    if name != "prod":
        overload = "sum.dim_IntList" if name == "sum" else "mean.dim"
        return e.aten(overload, x, axes or [], keepdim, **_unwidened(x))
    if not keepdim and (axes is None or len(axes) == x.rank):
        return e.aten(name, x, **_unwidened(x))
    for axis in reversed(range(x.rank) if axes is None else axes):
        x = e.aten("prod.dim_int", x, axis, keepdim, **_unwidened(x))
    return x


@emits("argmax", "argmin")
def _position(e: Emission, name: str, *args: Any) -> Value:
    return e.aten(name, *args)


@emits("cumsum")
def _cumsum(e: Emission, name: str, x: Value, axis: int) -> Value:
    return e.aten(name, x, axis, **_unwidened(x))


@emits("softmax", "log_softmax")
def _softmax(e: Emission, name: str, x: Value, axis: int) -> Value:
    return e.aten(f"_{name}", x, axis, False) if e.core else e.aten(f"{name}.int", x, axis)


@emits("batch_norm")
def _batch_norm(e: Emission, name: str, *args: Any) -> Value:
    *tensors, eps = args
    if e.core:
        return e.aten("_native_batch_norm_legit_no_training", *tensors, 0.1, float(eps))
    return e.aten(name, *tensors, False, 0.1, float(eps), True)


@emits("layer_norm", "rms_norm")
def _trailing_norm(e: Emission, name: str, x: Value, *rest: Any) -> Value:
    *vectors, axis, eps = rest
    sized = next((v.shape for v in vectors if v is not None and v.shape is not None), None)
    name = "native_layer_norm" if e.core and name == "layer_norm" else name
    return e.aten(name, x, e.sizes(sized or x.dims[axis:]), *vectors, float(eps))


@emits("group_norm")
def _group_norm(e: Emission, name: str, x: Value, groups: int, *rest: Any) -> Value:
    weight, bias, eps = rest
    if e.core:
        sizes = e.sizes((*x.dims[:2], dims.product(x.dims[2:])))
        return e.aten("native_group_norm", x, weight, bias, *sizes, groups, float(eps))
    return e.aten(name, x, groups, weight, bias, float(eps))


@emits("instance_norm")
def _instance_norm(e: Emission, name: str, x: Value, weight: Any, bias: Any, eps: float) -> Value:
    return e.aten(name, x, weight, bias, None, None, True, 0.1, float(eps), True)


# Products and windows


@emits("matmul")
def _matmul(e: Emission, name: str, a: Value, b: Value) -> Value:
    if e.core and a.shape and b.shape and a.rank == b.rank and a.shape[:-2] == b.shape[:-2]:
        name = {2: "mm", 3: "bmm"}.get(a.rank, name)
    return e.aten(name, a, b)


@emits("einsum")
def _einsum(e: Emission, name: str, equation: str, operands: Sequence[Value]) -> Value:
    _need(operands[0].dtype in SUMMED_AS_THEY_ARE, f"{name} that gives {operands[0].dtype}")
    return e.aten(name, equation, operands)


@emits("attention")
def _attention(e: Emission, _: str, q: Value, k: Value, v: Value, mask: Any, *rest: Any) -> Value:
    scale, causal = rest
    while mask is not None and mask.rank < 2:
        mask = e.builder.apply("unsqueeze", mask, (0,))
    apply, fusing = e.builder.apply, is_fusing(e.builder, "attention")
    if fusing and mask is not None and may_absorb_scores(mask):
        # The kernel adds the mask in float32. Separate steps lose a masked row's scores in float16.
        sees_a_key = e.aten("any.dim", apply("gt", mask, dtypes.limits("f16")[0] / 2), -1, True)
        q = apply("mul", q, apply("cast", sees_a_key, "f16"))
    grouped = q.dims[1] != k.dims[1]
    name = "scaled_dot_product_attention"
    y = e.aten(name, q, k, v, mask, 0.0, bool(causal), scale=scale, enable_gqa=grouped)
    if not fusing:
        return y
    # The kernel gives zeros for a row without a finite score, which would hide an overflow.
    of_keys = apply("sum", apply("mul", k, 0), tuple(range(k.rank)))
    nan_or_zero = apply("sum", apply("mul", q, of_keys), (-1,), True)
    return apply("add", y, apply("where", apply("eq", y, 0), nan_or_zero, 0))  # keeps y's gradient


def _symmetric(name: str, padding: Ints) -> Ints:
    space = len(padding) // 2
    _need(space <= 3, f"{name} over {space} axes")
    _need(padding[:space] == padding[space:], f"{name} with uneven padding")
    return padding[:space]


@emits("conv")
def _conv(e: Emission, name: str, x: Value, weight: Value, bias: Any, *geometry: Any) -> Value:
    stride, padding, dilation, groups = geometry
    window = stride, _symmetric(name, padding), dilation
    if e.core:
        return e.aten("convolution", x, weight, bias, *window, False, [0] * len(stride), groups)
    return e.aten(f"conv{len(stride)}d", x, weight, bias, *window, groups)


@emits("conv_transpose")
def _conv_transpose(e: Emission, name: str, *args: Any) -> Value:
    *operands, stride, padding, extra, dilation, groups = args
    padding = _symmetric(name, padding)
    small = all(more < max(each) for more, *each in zip(extra, stride, dilation))
    _need(small, f"{name} with this much output padding")
    if e.core:
        return e.aten("convolution", *operands, stride, padding, dilation, True, extra, groups)
    overload = f"{name}{len(stride)}d{'.input' * (len(stride) > 1)}"
    return e.aten(overload, *operands, stride, padding, extra, groups, dilation)


@emits("max_pool", "avg_pool")
def _pool(e: Emission, name: str, x: Value, kernel: Ints, stride: Ints, *rest: Any) -> Value:
    padding, dilation, *flags = rest
    padding, overload = _symmetric(name, padding), f"{name}{len(kernel)}d"
    _need(all(2 * p <= k for p, k in zip(padding, kernel)), f"{name} padded by over half a window")
    if name == "max_pool":
        overload += "_with_indices" * (e.core and len(kernel) > 1)
        return e.aten(overload, x, kernel, stride, padding, dilation, *flags)
    _need(set(dilation) == {1}, f"dilated {name}")
    if len(kernel) == 3:
        _need(x.dtype in ("f32", "f64"), f"{overload} on {x.dtype}")
        _need(all(map(dims.at_most, kernel, x.dims[2:])), f"{overload} wider than its input")
    return e.aten(overload, x, kernel, stride, padding, *flags)


# Layout and indexing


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
def _reshape(e: Emission, _: str, x: Value, shape: Shape) -> Value:
    return e.aten("view" if e.core else "reshape", x, e.sizes(_with_one_inferred(e, x, shape)))


@emits("squeeze")
def _squeeze(e: Emission, _: str, x: Value, axes: Ints) -> Value:
    return e.aten("squeeze.dims", x, axes)


@emits("unsqueeze")
def _unsqueeze(e: Emission, name: str, x: Value, axes: Ints) -> Value:
    if len(axes) > 1 and e.builder.roots and x.shape is not None and not e.core:
        # One reshape is cheaper than a call for each axis, if its sizes cost nothing.
        shape = list(x.shape)
        for axis in axes:
            shape.insert(axis, 1)
        if all(map(e.is_at_hand, _with_one_inferred(e, x, tuple(shape)))):
            return _reshape(e, name, x, tuple(shape))
    for axis in [*(a for a in axes if a >= 0), *(a for a in reversed(axes) if a < 0)]:
        x = e.aten(name, x, axis)
    return x


@emits("expand")
def _expand(e: Emission, name: str, x: Value, shape: Shape) -> Value:
    old = (None,) * (len(shape) - x.rank) + x.dims
    kept = [-1 if isinstance(size, Sym) and size == was else size for size, was in zip(shape, old)]
    return e.aten(name, x, e.sizes(kept))


@emits("tile")
def _tile(e: Emission, _: str, x: Value, repeats: Shape) -> Value:
    return e.aten("repeat", x, e.sizes(repeats))


@emits("concat")
def _concat(e: Emission, _: str, tensors: Sequence[Value], axis: int) -> Value:
    return e.aten("cat", tensors, axis)


@emits("split")
def _split(e: Emission, _: str, x: Value, sizes: Shape, axis: int) -> Sequence[Value]:
    return e.add(*aten_call("split_with_sizes", x, e.sizes(sizes), axis), len(sizes))


@emits("pad")
def _pad(e: Emission, name: str, x: Value, padding: Shape, mode: str, value: float) -> Value:
    rank = len(padding) // 2
    pairs = list(zip(padding, padding[rank:]))[::-1]
    count = max((i + 1 for i, pair in enumerate(pairs) if pair != (0, 0)), default=0)
    if mode != "constant":
        count = max(count, rank - 2, 1)
        _need(count <= min(3, rank - 1), f"{mode} padding on these axes")
        _need(x.dtype != "bool" and min(dims.bounds(n)[0] for n in padding) >= 0, f"such {name}")
        for pair, size in zip(pairs, x.dims[::-1] if mode != "edge" else ()):
            most = size - 1 if mode == "reflect" else size
            fits = all(dims.at_most(amount, most) is not False for amount in pair)
            _need(fits, f"{mode} padding wider than the axis")
    for axis, pair in enumerate(pairs[:count]):
        cropped = -sum(dims.minimum(amount, 0) for amount in pair)
        is_there = cropped == 0 or dims.at_most(cropped, x.dims[-1 - axis])
        _need(is_there, f"{name} that may crop what it adds")  # it crops first
    amounts = e.sizes([amount for pair in pairs[:count] for amount in pair])
    if mode == "constant":
        fill = _scalar(e, value, x.dtype) if value else 0
        return e.aten("constant_pad_nd", x, amounts, fill)
    if e.core and mode != "wrap":
        return e.aten(
            f"{'reflection' if mode == 'reflect' else 'replication'}_pad{count}d", x, amounts
        )
    return e.aten(name, x, amounts, PAD_MODES[mode])


@emits("slice")
def _slice(e: Emission, _: str, x: Value, *rows: Any) -> Value:
    for start, stop, axis, step in zip(*rows):
        _need(step > 0, "slice that runs backwards")
        size = None if x.shape is None else x.shape[axis]
        bounds = [_from_end(start, size), OPEN_END if stop == size else _from_end(stop, size)]
        x = e.aten("slice.Tensor", x, axis, *e.sizes(bounds), step)
    return x


def _from_end(index: Dim, size: Dim | None) -> Dim:
    """A dynamic bound as a negative number, where it is one."""
    if isinstance(index, Sym) and size is not None and index.low >= 0:
        distance = index - size
        if isinstance(distance, int) and distance < 0:
            return distance
    return index


def _never_negative(indices: Value) -> bool:
    """Of torch's operators, only `index` and `select` count from the end."""
    checked = ("embedding", "index_select", "gather")
    users = (node for node in indices.users if node.attrs and node.attrs.name in checked)
    return any(node.inputs[1] is indices for node in users) or value_range(indices)[0] >= 0


@emits("take")
def _take(e: Emission, _: str, x: Value, indices: Value, axis: int) -> Value:
    if indices.const is not None and indices.shape == ():
        return e.aten("select.int", x, axis, int(indices.const.array()))
    if _never_negative(indices):
        if axis == 0 and x.shape is not None and x.rank == 2:
            return e.aten("embedding", x, indices)
        if indices.shape is not None and indices.rank == 1:
            return e.aten("index_select", x, axis, indices)
    return e.aten("index.Tensor", x, [None] * (axis % x.rank) + [indices])


@emits("take_along_axis")
def _take_along_axis(e: Emission, _: str, x: Value, indices: Value, axis: int) -> Value:
    if not _never_negative(indices):
        indices = e.aten("remainder.Scalar", indices, e.size(dims.maximum(x.dims[axis], 1)))
    return e.aten("gather", x, axis, indices)


# Tensors made from sizes


@emits("full")
def _full(e: Emission, name: str, shape: Shape, value: float, dtype: str) -> Value:
    fill = _scalar(e, value, dtype)
    if not e.model.source.exact and len(e.model.devices) < 2:
        # A traced module runs on whichever device its inputs are on.
        for neighbour in e.builder.graph.inputs:
            if neighbour.dtype:
                return e.aten("new_full", neighbour, e.sizes(shape), fill, dtype=_dtype(dtype))
    return e.aten(name, e.sizes(shape), fill, dtype=_dtype(dtype), device=e.device)


@emits("arange")
def _arange(e: Emission, name: str, start: Dim, stop: Dim, step: int, dtype: str) -> Value:
    _need(dtype not in (*_STORAGE_ONLY, "bool"), f"{name} of {dtype}")
    stop = dims.maximum(start, stop) if step > 0 else dims.minimum(start, stop)
    bounds = e.sizes((start, stop))
    return e.aten("arange.start_step", *bounds, step, dtype=_dtype(dtype), device=e.device)
