"""The neutral form of ATen calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rewritelang.backends.forms import OPEN_END, is_plain_equation, registrar
from rewritelang.backends.fx.io.source import Source
from rewritelang.backends.fx.memory.effects import DROPOUTS
from rewritelang.backends.fx.ops.arguments import Arguments, element, number, require
from rewritelang.backends.fx.ops.table import COMPARISONS, DIRECT, PAD_MODES, SUMMED_AS_THEY_ARE
from rewritelang.backends.fx.types.tensors import dtype_name
from rewritelang.ir import Dim, Graph, Node, Sym, Unknown, Value, dims, dtypes, tensors_in
from rewritelang.ir.op import normalized_axis
from rewritelang.ir.ops import OPS, Op

Lifted = tuple[Any, ...]  # the operator's name, then its arguments
Lifter = Callable[[Arguments], Lifted]
LIFTERS: dict[str, Lifter] = {}
lifts = registrar(LIFTERS)
# Torch gives these the dtype of their operands, or fails; others need to know it not to promote.
_NEVER_PROMOTE = {
    "identity", "cast", "neg", "abs", "relu", "gelu", "silu", "mish", "elu", "leaky_relu",
    "hardswish", "hardsigmoid", "softplus", "softmax", "log_softmax", "mean", "amax", "amin",
    "matmul", "addmm", "linear", "attention", "reshape", "permute", "squeeze", "unsqueeze",
    "expand", "tile", "split", "slice", "take", "take_along_axis", "pad", "max_pool", "tril",
    "triu",
}  # fmt: skip


def lift(node: Node, graph: Graph, source: Source) -> tuple[Op, Sequence[Any]] | None:
    lifter = LIFTERS.get(node.attrs.name)
    if lifter is None or not node.outputs[0].is_tensor:
        return None
    arguments = Arguments(node, graph, source)
    try:
        name, *args = lifter(arguments)
    except KeyError:  # an overload with other parameters
        return None
    if name not in _NEVER_PROMOTE and None in [value.dtype for value in node.operands()]:
        listed = [tuple(arg) if isinstance(arg, list) else arg for arg in args]
        require(all(value.dtype for value in tensors_in(listed)))
    return (OPS[name], args) if arguments.all_understood() else None


def _direct(name: str) -> Lifter:
    return lambda a: (name, *map(a.__getitem__, DIRECT[name]))


def _binary(name: str, *order: str) -> Lifter:
    return lambda a: (name, *a.operands(*order or ("self", "other")))


LIFTERS.update({name: _direct(name) for name in DIRECT})
LIFTERS.update({name: _binary(name) for name in (*COMPARISONS, "add", "sub", "mul", "fmod")})
LIFTERS.update(
    remainder=_binary("remainder"),
    floor_divide=_binary("floor_divide"),
    subtract=_binary("sub"),
    multiply=_binary("mul"),
    rsub=_binary("sub", "other", "self"),
    pow=_binary("pow", "self", "exponent"),
    negative=_direct("neg"),
    bitwise_not=_direct("logical_not"),
    square=lambda a: ("pow", a.x, a.graph.literal(number(2, a.x.dtype), str(a.x.dtype))),
    hardsigmoid=lambda a: ("hardsigmoid", a.x, 1 / 6, 0.5),
    where=lambda a: ("where", a["condition"], *a.operands("self", "other")),
    matmul=lambda a: ("matmul", a.x, a["other"]),
    gather=lambda a: ("take_along_axis", a.x, a["index"], a["dim"]),
    index_select=lambda a: ("take", a.x, _vector(a["index"]), a["dim"]),
    unsqueeze=lambda a: ("unsqueeze", a.x, (a["dim"],)),
    numpy_T=lambda a: ("permute", a.x, tuple(reversed(range(a.x.rank)))),
    repeat=lambda a: ("tile", a.x, a.sizes("repeats")),
    tile=lambda a: ("tile", a.x, (1,) * (a.x.rank - len(a.sizes("dims"))) + a.sizes("dims")),
    expand_as=lambda a: ("expand", a.x, a["other"].dims),
)
for _word in ("and", "or", "xor"):
    lifts(f"bitwise_{_word}", f"__{_word}__")(_binary(f"logical_{_word}"))
lifts("mm", "bmm")(lambda a: ("matmul", a.x, a["mat2"]))
lifts("cat", "concat", "concatenate")(lambda a: ("concat", a["tensors"], a["dim"]))
lifts("view_as", "reshape_as")(lambda a: ("reshape", a.x, a["other"].dims))
lifts("clone", "contiguous", "alias", "detach", "lift_fresh_copy")(lambda a: ("identity", a.x))


def _vector(value: Value) -> Value:
    require(value.rank == 1)
    return value


# Elementwise


@lifts(*DROPOUTS, "native_dropout")
def _dropout(a: Arguments) -> Lifted:
    chance, active = a["p"], a["train"]
    require(active is False or chance == 0)
    return "identity", a.x


@lifts("to", "_to_copy", "type_as")
def _cast(a: Arguments) -> Lifted:
    like = a.get("other")
    a.require_same_device(like)
    return "cast", a.x, a.dtype((like or a.x).dtype)


@lifts("div", "true_divide", "divide")
def _divide(a: Arguments) -> Lifted:
    mode, (x, y) = a.get("rounding_mode"), a.operands("self", "other")
    if mode == "floor":
        return "floor_divide", x, y
    require(mode == (None if x.dtype in dtypes.FLOATS else "trunc"))
    return "div", x, y


@lifts("clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "relu6")
def _clip(a: Arguments) -> Lifted:
    names = ("min_val", "max_val") if "min_val" in a else ("min", "max")
    low, high = (0, 6) if a.name == "relu6" else map(a.get, names)
    if isinstance(low, Value) != isinstance(high, Value):
        require(low is None or high is None)
        return ("maximum", a.x, low) if high is None else ("minimum", a.x, high)
    low = -math.inf if low is None else number(low, a.x.dtype)
    high = math.inf if high is None else number(high, a.x.dtype)
    require(not math.isnan(low) and not math.isnan(high))
    return "clip", a.x, low, high


@lifts("masked_fill")
def _masked_fill(a: Arguments) -> Lifted:
    x, value = a.operands("self", "value")
    return "where", a["mask"], value, x


# Reductions and normalizations


def _unwidened(a: Arguments) -> Value:
    """The operand of a call that computes in the operand's own dtype."""
    x, given = a.x, a.get("dtype")
    if given is not None:
        require(dtype_name(given) == x.dtype)
    elif a.name in ("sum", "prod", "cumsum"):
        require(x.dtype in SUMMED_AS_THEY_ARE)
    return x


@lifts("sum", "prod", "mean", "amax", "amin")
def _reduction(a: Arguments) -> Lifted:
    axes = a.get("dim")
    axes = [axes] if isinstance(axes, int) else axes or None
    return a.name, _unwidened(a), axes, a.get("keepdim", False)


@lifts("max", "min")
def _extreme(a: Arguments) -> Lifted:
    if "other" in a:
        return f"{a.name}imum", a.x, a["other"]
    return f"a{a.name}", a.x, [a["dim"]] if "dim" in a else None, a.get("keepdim", False)


@lifts("argmax", "argmin")
def _position(a: Arguments) -> Lifted:
    require(a["dim"] is not None or a.x.rank == 1)
    return a.name, a.x, a["dim"] or 0, a["keepdim"]


@lifts("cumsum", "softmax", "_softmax", "log_softmax", "_log_softmax")
def _along_axis(a: Arguments) -> Lifted:
    require(not a.get("half_to_float"))
    return a.name.lstrip("_"), _unwidened(a), a["dim"]


@lifts("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
@lifts("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _global_pool(a: Arguments) -> Lifted:
    require(set(a.sizes("output_size")) == {1})
    return "mean", a.x, tuple(range(-int(a.name[-2]), 0)), True


@lifts("batch_norm", "native_batch_norm", "cudnn_batch_norm", "_batch_norm_no_update")
@lifts("_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
def _batch_norm(a: Arguments) -> Lifted:
    statistics = a["running_mean"], a["running_var"]
    require(not a.get("training") and all(statistics))
    return "batch_norm", a.x, a["weight"], a["bias"], *statistics, a.get("epsilon", a.get("eps"))


@lifts("layer_norm", "native_layer_norm")
def _layer_norm(a: Arguments) -> Lifted:
    return "layer_norm", a.x, a["weight"], a["bias"], _first_normalized_axis(a), a["eps"]


@lifts("rms_norm", "_fused_rms_norm")
def _rms_norm(a: Arguments) -> Lifted:
    eps = a["eps"]
    if eps is None:  # half precision is computed in float32
        eps = torch.finfo(torch.float64 if a.x.dtype == "f64" else torch.float32).eps
    return "rms_norm", a.x, a["weight"], _first_normalized_axis(a), eps


def _first_normalized_axis(a: Arguments) -> int:
    shape = a.raw("normalized_shape")
    return -len(shape if isinstance(shape, list) else a.sizes("normalized_shape"))


@lifts("group_norm", "native_group_norm")
def _group_norm(a: Arguments) -> Lifted:
    if "group" in a:
        for implied in ("N", "C", "HxW"):
            a.raw(implied)
    groups = a["group" if "group" in a else "num_groups"]
    return "group_norm", a.x, groups, a["weight"], a["bias"], a["eps"]


@lifts("instance_norm")
def _instance_norm(a: Arguments) -> Lifted:
    require(a["use_input_stats"] and a["running_mean"] is None and a["running_var"] is None)
    return "instance_norm", a.x, a["weight"], a["bias"], a["eps"]


# Products and windows


@lifts("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu")
def _attention(a: Arguments) -> Lifted:
    a.get("enable_gqa")  # implied by the numbers of heads
    q, k, v = a["query"], a["key"], a["value"]
    require(q.rank == k.rank == v.rank == 4 and k.dims[:2] == v.dims[:2])
    require(q.dims[0] == k.dims[0] or 1 not in (q.dims[0], k.dims[0]))  # no broadcasting
    return "attention", q, k, v, a["attn_mask"], a["scale"], a["is_causal"]


@lifts("einsum")
def _einsum(a: Arguments) -> Lifted:
    require(is_plain_equation(a["equation"]) and a["tensors"][0].dtype in SUMMED_AS_THEY_ARE)
    return "einsum", a["equation"], a["tensors"]


@lifts("convolution", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)))
def _conv(a: Arguments) -> Lifted:
    x, weight = a.x, a["weight"]
    require(x.rank == weight.rank)
    space = x.rank - 2
    stride, dilation = a.ints("stride", space), a.ints("dilation", space)
    if a["padding"] == "same":
        total = [gap * (width - 1) for gap, width in zip(dilation, weight.dims[2:])]
        require(dims.is_static(total))
        padding: Any = (*(n // 2 for n in total), *(n - n // 2 for n in total))
    else:
        padding = 0 if a["padding"] == "valid" else a.ints("padding", space) * 2
    extra = a.ints("output_padding", space) if "output_padding" in a else ()
    if a.get("transposed", "transpose" in a.name):
        return "conv_transpose", x, weight, a["bias"], stride, padding, extra, dilation, a["groups"]
    return "conv", x, weight, a["bias"], stride, padding, dilation, a["groups"]


@lifts(*(f"max_pool{n}d{tail}" for n in (1, 2, 3) for tail in ("", "_with_indices")))
@lifts("avg_pool1d", "avg_pool2d", "avg_pool3d")
def _pool(a: Arguments) -> Lifted:
    name, space = a.name[:8], int(a.name[8])
    require(a.x.rank == space + 2)
    kernel = a.ints("kernel_size", space)
    window = kernel, a.ints("stride", space) or kernel, a.ints("padding", space) * 2
    if name == "max_pool":
        return name, a.x, *window, a.ints("dilation", space), a["ceil_mode"]
    return name, a.x, *window, 1, a["ceil_mode"], a["count_include_pad"]


# Layout and indexing


@lifts("view", "_unsafe_view", "reshape")
def _reshape(a: Arguments) -> Lifted:
    name = "size" if "size" in a else "shape"
    a.raw(name)
    return "reshape", a.x, a.sizes(name) if a.result.shape is None else a.result.shape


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
    require(None not in is_one.values())
    axes = [axis for axis, drop in is_one.items() if drop]
    return ("squeeze", a.x, axes) if axes else ("identity", a.x)


@lifts("expand", "broadcast_to")
def _expand(a: Arguments) -> Lifted:
    a.raw("size")
    if a.result.shape is not None:
        return "expand", a.x, a.result.shape
    return "expand", a.x, [1 if size == -1 else size for size in a.sizes("size")]


@lifts("split", "split_with_sizes", "chunk")
def _split(a: Arguments) -> Lifted:
    axis = a["dim"]
    name = next(each for each in ("chunks", "split_sizes", "split_size") if each in a)
    require(a.node.attrs.unpacked)
    if isinstance(a.raw(name), list):
        return "split", a.x, a.sizes(name), axis
    if a.source.exact and all(piece.shape is not None for piece in a.node.outputs):
        return "split", a.x, [piece.dims[axis] for piece in a.node.outputs], axis
    whole, given = a.x.dims[axis], a.size(name)
    if isinstance(whole, Sym) or isinstance(given, Sym) or not whole:
        raise Unknown
    step = -(-whole // given) if name == "chunks" else given
    return "split", a.x, [min(step, whole - start) for start in range(0, whole, step)], axis


@lifts("pad", "constant_pad_nd")
@lifts(*(f"{mode}_pad{n}d" for mode in ("reflection", "replication") for n in (1, 2, 3)))
def _pad(a: Arguments) -> Lifted:
    amounts = a.sizes("pad" if "pad" in a else "padding")
    given = a.get("mode", {"ref": "reflect", "rep": "replicate"}.get(a.name[:3], "constant"))
    mode = {theirs: ours for ours, theirs in PAD_MODES.items()}[given]
    lead = (0,) * (a.x.rank - len(amounts) // 2)
    padding = (*lead, *amounts[-2::-2], *lead, *amounts[::-2])
    return "pad", a.x, padding, mode, a.get("value") or 0


@lifts("slice")
def _slice(a: Arguments) -> Lifted:
    bounds = a.size("start", 0), a.size("end", OPEN_END)
    return "slice", a.x, bounds[:1], bounds[1:], (a["dim"],), (a["step"],)


@lifts("narrow")
def _narrow(a: Arguments) -> Lifted:
    start = a.size("start")
    require(dims.at_most(0, start))
    return "slice", a.x, (start,), (start + a.size("length"),), (a["dim"],), 1


@lifts("select")
def _select(a: Arguments) -> Lifted:
    return "take", a.x, a.graph.literal(a["index"], "i64"), a["dim"]


@lifts("embedding")
def _embedding(a: Arguments) -> Lifted:
    for of_gradients in ("padding_idx", "scale_grad_by_freq", "sparse"):
        a.raw(of_gradients)
    return "take", a["weight"], a["indices"], 0


@lifts("index")
def _index(a: Arguments) -> Lifted:
    given = [(axis, each) for axis, each in enumerate(a["indices"]) if each is not None]
    require(len(given) == 1 and given[0][1].dtype in ("i32", "i64"))
    return "take", a.x, given[0][1], given[0][0]


# Tensors made from sizes


def _require_device_on_record(a: Arguments) -> None:
    """Whatever replaces the call is put on the device that the metadata gives."""
    require(a.get("device") is None or a.source.exact)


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


@lifts("arange")
def _arange(a: Arguments) -> Lifted:
    _require_device_on_record(a)
    step = a.get("step", 1)
    require(type(step) is int)
    return "arange", a.size("start") if "start" in a else 0, a.size("end"), step, a.dtype("i64")
