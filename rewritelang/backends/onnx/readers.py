"""ONNX nodes as neutral operators.

A reader takes the node's inputs by position and its attributes by name, so that a list which
moved from an attribute to an input needs no second reader. An attribute that it doesn't name has
to be at its default. It gives the operator's name and arguments, or raises `Unknown`.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from onnx import numpy_helper

from rewritelang.backends.onnx import dialect
from rewritelang.backends.onnx.dialect import need
from rewritelang.backends.onnx.model import Model, is_training
from rewritelang.backends.onnx.protos import DTYPES, Packed
from rewritelang.graph import Dim, Graph, Node, Number, Shape, Sym, Value, dims, dtypes
from rewritelang.graph.constant import to_number
from rewritelang.ops import OPS, Op
from rewritelang.ops.facts import sizes_in


class Site(NamedTuple):
    model: Model
    graph: Graph
    node: Node
    since: int  # the version of the operator


Ints = tuple[int, ...]
_READERS: dict[str, tuple[Callable[..., tuple], frozenset[str]]] = {}


def read(model: Model, graph: Graph, node: Node) -> tuple[Op, tuple] | None:
    known = model.signature(node.kind)
    if node.kind not in _READERS or known is None:
        return None
    reader, parameters = _READERS[node.kind]
    keywords = dict(node.attrs)
    if not parameters.issuperset(keywords):
        return None
    if not known.fits(node.inputs, node.attrs, len(node.outputs)):
        return None
    if node.kind != "onnx.Split" and any(value.readers for value in node.outputs[1:]):
        return None
    for name, default in known.defaults.items():
        if name in parameters:
            keywords.setdefault(name, default)
    name, *args = reader(Site(model, graph, node, known.since), *node.inputs, **keywords)
    return OPS[name], tuple(args)


def reads(*op_types: str) -> Callable[[Any], Any]:
    def register(reader: Any) -> Any:
        for op_type in op_types:
            _READERS[f"onnx.{op_type}"] = reader, frozenset(inspect.signature(reader).parameters)
        return reader

    return register


def sizes(given: Value | Ints) -> Shape:
    if not isinstance(given, Value):
        return given
    need(given.rank <= 1)
    return sizes_in(given)


def ints(given: Value | Ints) -> Any:
    found = sizes(given)
    need(dims.is_static(found))
    return found


def _one(found: Shape) -> Any:
    need(len(found) == 1)
    return found[0]


def _number(given: Value | Number) -> Number:
    if not isinstance(given, Value):
        return given
    constant: Any = given.const
    need(constant is not None and constant.size == 1 and constant.dtype in dtypes.COMPUTABLE)
    return to_number(constant.array().flat[0])


def _op_type(at: Site) -> str:
    return at.node.kind.removeprefix("onnx.")


# Elementwise


@reads(*dialect.PLAIN.values())
def _plain(at: Site, *inputs: Value) -> tuple:
    name = dialect.PLAIN_NAMES[_op_type(at)]
    if len(inputs) == 1 and name in ("maximum", "minimum"):
        return "identity", *inputs
    need(len(inputs) == len(OPS[name].params))
    return name, *inputs


@reads("Sum")
def _sum(_: Site, *inputs: Value) -> tuple:
    need(len(inputs) <= 2)
    return "add" if len(inputs) == 2 else "identity", *inputs


@reads("Pow")
def _pow(at: Site, a: Value, b: Value) -> tuple:
    if a.dtype != b.dtype:
        need(a.dtype in dtypes.FLOATS and b.shape == ())
        exponent = _number(b)
        b = at.graph.literal(float(exponent), a.dtype or "")
        need(_number(b) == exponent)
    need(a.dtype not in dtypes.INTEGERS)  # the runtime goes through float64
    return "pow", a, b


@reads("Mod")
def _mod(_: Site, a: Value, b: Value, fmod: int) -> tuple:
    need(a.dtype is not None and a.dtype not in (dialect.WIDE_INTEGERS if fmod else dtypes.FLOATS))
    return "fmod" if fmod else "remainder", a, b


@reads("Cast")
def _cast(_: Site, x: Value, to: int) -> tuple:
    need(DTYPES.get(to) in dtypes.COMPUTABLE and x.dtype in (None, *dtypes.COMPUTABLE))
    return "cast", x, DTYPES[to]


@reads("CastLike")
def _cast_like(_: Site, x: Value, like: Value) -> tuple:
    need(like.dtype in dtypes.COMPUTABLE and x.dtype in (None, *dtypes.COMPUTABLE))
    return "cast", x, like.dtype


@reads("Dropout")
def _dropout(at: Site, x: Value, *_: Value, ratio: float = 0, seed: int = 0) -> tuple:
    need(not is_training(at.node.kind, at.node.inputs, (), 1))
    return "identity", x


@reads("Clip")
def _clip(_: Site, x: Value, min: Any = None, max: Any = None) -> tuple:
    """A bound that is left out is the largest finite number, so it does clip an infinity."""
    need(x.dtype in dtypes.COMPUTABLE)
    defaults = dialect.clip_defaults(x.dtype)
    low, high = (d if b is None else _number(b) for b, d in zip((min, max), defaults))
    need(not math.isnan(low) and not math.isnan(high))
    return "clip", x, low, high


reads("Elu")(lambda _, x, alpha: ("elu", x, alpha))
reads("LeakyRelu")(lambda _, x, alpha: ("leaky_relu", x, alpha))
reads("HardSigmoid")(lambda _, x, alpha, beta: ("hardsigmoid", x, alpha, beta))
reads("Gelu")(lambda _, x, approximate: ("gelu", x, approximate))


# Reductions and normalizations


@reads(*dialect.REDUCTIONS.values())
def _reduce(
    at: Site, x: Value, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> tuple:
    axes = () if axes is None else ints(axes)
    if not axes and noop_with_empty_axes:
        return "identity", x
    return dialect.REDUCTION_NAMES[_op_type(at)], x, axes or None, bool(keepdims)


@reads("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(at: Site, x: Value) -> tuple:
    need(x.rank > 2)
    return "mean" if "Average" in at.node.kind else "amax", x, tuple(range(2, x.rank)), True


@reads("ArgMax", "ArgMin")
def _position(at: Site, x: Value, axis: int, keepdims: int) -> tuple:
    return _op_type(at).lower(), x, axis, bool(keepdims)


@reads("Softmax", "LogSoftmax")
def _softmax(at: Site, x: Value, axis: int) -> tuple:
    if at.since < 13:
        axis = dialect.only_softmax_axis(x.shape, axis)
    return "softmax" if _op_type(at) == "Softmax" else "log_softmax", x, axis


@reads("BatchNormalization")
def _batch_norm(at: Site, *inputs: Value, epsilon: float, momentum: float) -> tuple:
    need(len(at.node.outputs) == 1)
    return "batch_norm", *inputs, epsilon


@reads("LayerNormalization")
def _layer_norm(
    _: Site, x: Value, w: Value, b: Any = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple:
    need(dialect.stashes_well(x, stash_type))
    return "layer_norm", x, w, b, axis, epsilon


@reads("RMSNormalization")
def _rms_norm(_: Site, x: Value, w: Value, axis: int, epsilon: float, stash_type: int) -> tuple:
    need(dialect.stashes_well(x, stash_type))
    return "rms_norm", x, w, axis, epsilon


@reads("GroupNormalization")
def _group_norm(at: Site, x: Value, w: Value, b: Value, num_groups: int, epsilon: float) -> tuple:
    # Before opset 21 the weight and bias are for each group.
    need((at.since >= 21 or x.dims[1:2] == (num_groups,)) and x.dtype != "f64")
    return "group_norm", x, num_groups, w, b, epsilon


reads("InstanceNormalization")(lambda _, x, w, b, epsilon: ("instance_norm", x, w, b, epsilon))
reads("CumSum")(lambda _, x, axis: ("cumsum", x, _one(ints(axis))))


# Products and attention


@reads("Gemm")
def _gemm(
    _: Site, a: Value, b: Value, c: Any = None, *, alpha: float, beta: float, transB: int
) -> tuple:
    if transB:
        need(alpha == 1 and b.rank == 2 and (c is None or (beta == 1 and c.dims == b.dims[:1])))
        return "linear", a, b, c
    need(c is not None or alpha == 1)
    return ("matmul", a, b) if c is None else ("addmm", c, a, b, beta, alpha)


@reads("Einsum")
def _einsum(_: Site, *operands: Value, equation: str) -> tuple:
    need(dialect.is_plain_equation(equation))
    return "einsum", equation, operands


@reads("Attention")
def _attention(
    _: Site,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *cache: Value,
    is_causal: int,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
) -> tuple:
    need(not cache and q.rank == 4 and (scale is None or scale > 0))
    if mask is not None:
        # A short last axis is padded, not broadcast.
        need(mask.rank >= 2 and (mask.dims[-1] != 1 or k.dims[2:3] == (1,)))
        need(not dialect.may_hold_minimum(mask))
    return "attention", q, k, v, mask, scale, bool(is_causal)


@reads("RotaryEmbedding")
def _rotary(
    _: Site, x: Value, *tables: Value, rotary_embedding_dim: int, num_heads: int = 0
) -> tuple:
    need(len(tables) == 2 and x.rank == 4 and rotary_embedding_dim in (0, x.dims[3]))
    return "rotary", x, *tables


# Convolutions and pools


def _padding(x: Value, kernel: Any, strides: Any, dilations: Any, pads: Any, auto_pad: str) -> Any:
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


@reads("Conv", "ConvTranspose")
def _conv(
    at: Site,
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
    padding = _padding(x, w.dims[2:], strides, dilations, pads, auto_pad)
    if _op_type(at) == "Conv":
        return "conv", x, w, bias, strides or 1, padding, dilations or 1, group
    need(not auto_pad.startswith("SAME"))
    extra = output_padding or 0
    return "conv_transpose", x, w, bias, strides or 1, padding, extra, dilations or 1, group


@reads("MaxPool", "AveragePool")
def _pool(
    at: Site,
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
    padding = _padding(x, kernel_shape, strides, dilations, pads, auto_pad)
    geometry = kernel_shape, strides or 1, padding, dilations or 1, bool(ceil_mode)
    if _op_type(at) == "MaxPool":
        return "max_pool", x, *geometry
    # Without padding there is nothing to count, so both settings read as the default.
    return "avg_pool", x, *geometry, bool(count_include_pad) or not any(padding or ())


# Layout


@reads("Reshape")
def _reshape(at: Site, x: Value, shape: Value, allowzero: int = 0) -> tuple:
    target = list(sizes(shape))
    if not allowzero:
        need(0 not in target or 0 not in target[x.rank :])
        target = [x.dims[axis] if size == 0 else size for axis, size in enumerate(target)]
    if -1 in target and at.node.native is not None and at.graph.native.proto is at.model.main:
        at.model.never_zero.update(size for size in target if isinstance(size, Sym))
    return "reshape", x, target


@reads("Flatten")
def _flatten(_: Site, x: Value, axis: int) -> tuple:
    need(-x.rank <= axis <= x.rank)
    return "reshape", x, (dims.product(x.dims[:axis]), dims.product(x.dims[axis:]))


@reads("Transpose")
def _transpose(_: Site, x: Value, perm: Ints | None = None) -> tuple:
    return "permute", x, perm or tuple(reversed(range(x.rank)))


@reads("Squeeze")
def _squeeze(_: Site, x: Value, axes: Any = None) -> tuple:
    if axes is not None:
        need(ints(axes))  # runtimes differ on an empty list
        return "squeeze", x, ints(axes)
    need(all(dims.equal(size, 1) is not None for size in x.dims))
    return "squeeze", x, [axis for axis, size in enumerate(x.dims) if size == 1]


@reads("Split")
def _split(at: Site, x: Value, split: Any = None, *, axis: int, num_outputs: int = 0) -> tuple:
    count = len(at.node.outputs)
    if split is not None and (given := sizes(split)):
        need(len(given) == count)
        return "split", x, given, axis
    need(-x.rank <= axis < x.rank and num_outputs in (0, count))
    whole: Dim = x.dims[axis]
    piece = (whole + count - 1) // count if num_outputs else whole // count
    return "split", x, (*[piece] * (count - 1), whole - piece * (count - 1)), axis


@reads("Pad")
def _pad(_: Site, x: Value, pads: Any, value: Any = None, axes: Any = None, *, mode: str) -> tuple:
    padding = sizes(pads)
    if axes is not None:
        chosen = ints(axes)
        need(len(padding) == 2 * len(chosen) and all(-x.rank <= a < x.rank for a in chosen))
        halves = padding[: len(chosen)], padding[len(chosen) :]
        amounts = [{axis % x.rank: n for axis, n in zip(chosen, half)} for half in halves]
        padding = tuple(half.get(axis, 0) for half in amounts for axis in range(x.rank))
    need(x.dtype in dtypes.COMPUTABLE)
    return "pad", x, padding, mode, 0 if value is None or mode != "constant" else _number(value)


reads("Unsqueeze")(lambda _, x, axes: ("unsqueeze", x, ints(axes)))
reads("Expand")(lambda _, x, shape: ("expand", x, sizes(shape)))
reads("Tile")(lambda _, x, repeats: ("tile", x, sizes(repeats)))
reads("Concat")(lambda _, *tensors, axis: ("concat", tensors, axis))


# Indexing and sizes


@reads("Slice")
def _slice(_: Site, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> tuple:
    starts, ends = sizes(starts), sizes(ends)
    axes = tuple(range(len(starts))) if axes is None else ints(axes)
    steps = (1,) * len(starts) if steps is None else ints(steps)
    need(dialect.slices_as_python(x, starts, ends, axes, steps))
    return "slice", x, starts, ends, axes, steps


@reads("Trilu")
def _trilu(_: Site, x: Value, k: Value | None = None, *, upper: int) -> tuple:
    return "triu" if upper else "tril", x, 0 if k is None else _one(ints(k))


@reads("ConstantOfShape")
def _full(_: Site, shape: Value, value: Packed | None = None) -> tuple:
    if value is None:
        return "full", sizes(shape), 0.0, "f32"
    tensor = value.unpacked().t
    dtype = DTYPES.get(tensor.data_type)
    need(dtype in dtypes.COMPUTABLE and tensor.data_location != tensor.EXTERNAL)
    try:
        fill = numpy_helper.to_array(tensor).reshape(())
    except ValueError:
        need(False)
    return "full", sizes(shape), to_number(fill[()]), dtype


@reads("Range")
def _range(_: Site, *bounds: Value) -> tuple:
    def whole(value: Value) -> Dim:
        source = value.producer
        if source and source.op is OPS["cast"] and source.args[0].dtype == "i64":
            need(value.dtype in ("f32", "f64", "i32", "i64"))
            return whole(source.args[0])
        if value.dtype in dtypes.INTEGERS:
            return _one(sizes(value))
        number = _number(value)
        need(abs(number) < 2**24 and number == int(number) and value.dtype in ("f32", "f64"))
        return int(number)

    start, stop, step = map(whole, bounds)
    need(isinstance(step, int))
    return "arange", start, stop, step, bounds[0].dtype


reads("Gather")(lambda _, x, indices, axis: ("take", x, indices, axis))
reads("GatherElements")(lambda _, x, indices, axis: ("take_along_axis", x, indices, axis))
reads("Shape")(lambda _, x, start=0, end=None: ("shape", x, start, end))
