"""Inverse shape functions: for each neutral operator, arguments that give the wanted shape.

A generator guesses the parameters, wishes for a first operand to suit, and then fits everything
else to the operand that it really got. The fuzzer and the operator tests both draw from these.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from rewritelang.check.fuzz.generate.parameters import as_list
from rewritelang.check.fuzz.generate.pending_call import PendingCall
from rewritelang.ir import Dim, Shape, Sym, Value, dims
from rewritelang.ir.ops import IllTyped
from rewritelang.ir.ops.elementwise import broadcast_shapes
from rewritelang.ir.ops.layout import with_size

Generator = Callable[[PendingCall], Any]
GENERATORS: dict[str, Generator] = {}
_LARGEST_DIVISOR = 1 << 12
_EQUATIONS = "ij,jk->ik bij,bjk->bik ij,kj->ik ij->ji ij,ij->i bhqd,bhkd->bhqk ii->i jk,ij ...i,i"
# The items of the lists that describe a window, the simplest first.
WINDOWS = {
    "kernel": (1, 2, 3, 3, 2, 3, 4, 5),
    "stride": (1, 2, 2, 3, 4, 8),  # with the longest, wrong padding keeps the shape
    "dilation": (1, 2, 2, 3),
    "pad": (0, 1, 1, 2),
}


def generates(*names: str) -> Callable[[Generator], Generator]:
    def register(function: Generator) -> Generator:
        GENERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def counted(axes: Any, rank: int) -> set[int]:
    """Guessed axes as positions, without those that the rank lacks."""
    return {axis % rank for axis in as_list(axes) if type(axis) is int and -rank <= axis < rank}


def bound_of(size: Dim) -> int:
    """Indices below this are valid in most runs."""
    return 2 if isinstance(size, Sym) else size


def elementwise(call: PendingCall) -> None:
    """Also serves any operator that keeps its operand's shape."""
    names = call.by_weight(*call.operand_names)
    target = call.wanted if call.op.elementwise else call.ranked(1)
    first = call.thinned(names[0], target, rarely=True) if names[1:] else target
    made = call.tensor(names[0], first).dims
    for name in names[1:]:
        target = target if made == first else made
        shape = target if made != target else call.thinned(name, target)
        operand = call.tensor(name, shape)
        with contextlib.suppress(IllTyped):
            made = broadcast_shapes([made, operand.dims])


@generates("prelu")
def _prelu(call: PendingCall) -> None:
    x = call.tensor("x", call.ranked(1))
    axis = call.param("axis", call.pick("axis", (None, min(1, x.rank - 1), None, 0)))
    call.tensor("slope", call.thinned("slope", x.dims) if axis is None else (x.dims[axis],))


@generates("tril", "triu")
def _triangle(call: PendingCall) -> None:
    call.tensor("x", call.ranked(2))


# Reductions and normalizations


@generates("sum", "prod", "mean", "amax", "amin", "argmax", "argmin")
@generates("max_with_indices", "min_with_indices", "var", "vector_norm")
def _reduction(call: PendingCall) -> None:
    name = call.op.params[1].name
    count = call.length([name], call.pick("count", (1, 1, 1, 2, 2, 3))) if name == "axes" else 1

    def suggested(rank: int) -> Any:
        return call.some_axes(rank, count) if name == "axes" else call.axis(rank)

    if call.param("keepdim", call.pick("keepdim", (False, True))):
        shape = list(call.ranked(count))
        for axis in counted(call.peek(name, suggested(len(shape))), len(shape)):
            shape[axis] = call.size(f"size{axis}") if shape[axis] == 1 else shape[axis]
    else:
        shape = list(call.wanted[count - 5 :])
        rank = len(shape) + count
        for axis in sorted(counted(call.peek(name, suggested(rank)), rank)):
            shape.insert(axis, call.size(f"size{axis}"))
    call.param(name, suggested(call.tensor("x", tuple(shape)).rank))


@generates("topk")
def _topk(call: PendingCall) -> None:
    shape = call.ranked(1)
    guess = call.peek("axis", call.axis(len(shape))) % len(shape)
    spare = call.pick("spare.size", (2, 0, 1, 4)) if isinstance(shape[guess], int) else 0
    x = call.tensor("x", with_size(shape, guess, shape[guess] + spare))
    size = x.dims[call.param("axis", call.axis(x.rank))]
    call.param("k", dims.maximum(size - spare, 1) if spare else call.pick("k", (size, 1)))


@generates("batch_norm", "instance_norm", "group_norm")
def _over_channels(call: PendingCall) -> None:
    shape = call.ranked(3 if call.op.name == "instance_norm" else 2)
    x = call.tensor("x", (shape[0], call.static("channels", shape[1]), *shape[2:]))
    if call.op.name == "group_norm":
        call.param("groups", call.pick("groups", divisors(x.dims[1])))
    for name in call.operand_names[1:]:
        call.optional(name, x.dims[1:2])


@generates("layer_norm", "rms_norm")
def _over_trailing_axes(call: PendingCall) -> None:
    x = call.tensor("x", call.ranked(1))
    axis = call.param("axis", call.pick("axis", (x.rank - 1, *reversed(range(x.rank)))))
    for name in call.operand_names[1:]:
        call.optional(name, x.dims[axis:])


def divisors(size: Dim) -> list[int]:
    if isinstance(size, Sym):
        return [1]
    return [n for n in range(1, min(size, _LARGEST_DIVISOR) + 1) if size % n == 0] or [1]


# Products


@generates("matmul")
def _matmul(call: PendingCall) -> None:
    *batch, rows, columns = call.ranked(2)
    inner = call.size("inner.size")
    form = call.pick("form", ("matrices",) * (6 if len(call.wanted) > 1 else 1) + ("a", "b"))
    for place, name in enumerate(call.by_weight("a", "b")):
        lead = call.thinned(name, tuple(batch)) if place else tuple(batch)
        shape = (*lead, rows, inner) if name == "a" else (*lead, inner, columns)
        made = call.tensor(name, (inner,) if form == name else shape).dims
        inner = made[-1] if name == "a" else made[-2:][0]
        batch = list(made[:-2]) if len(made) > 2 else batch


@generates("addmm")
def _addmm(call: PendingCall) -> None:
    rows, columns = call.ranked(2, 2)
    a = call.tensor("a", (rows, call.size("inner.size")))
    b = call.tensor("b", (a.dims[-1], columns))
    call.tensor("c", call.thinned("c", (a.dims[0], b.dims[-1])))


@generates("linear")
def _linear(call: PendingCall) -> None:
    *lead, columns = call.ranked(1)
    x = call.tensor("x", (*lead, call.size("inner.size", static=True)))
    call.optional("bias", call.tensor("weight", (columns, x.dims[-1])).dims[:1])


@generates("einsum")
def _einsum(call: PendingCall) -> None:
    equation = call.param("equation", call.pick("equation", _EQUATIONS.split()))
    terms = equation.replace(" ", "").replace("...", ".").split("->")[0].split(",")

    def shape(index: int, _: int, earlier: list[Value]) -> Shape:
        sizes = {c: n for term, x in zip(terms, earlier) for c, n in zip(term[::-1], x.dims[::-1])}
        return tuple(sizes.get(c, call.size(f"size.{c}")) for c in terms[index])

    call.tensors("operands", shape, len(terms))


@generates("attention")
def _attention(call: PendingCall) -> None:
    *lead, value_width = call.ranked(4, 4)
    batch, heads, length, width = call.tensor("q", (*lead, call.size("width.size", True))).dims
    shared = call.pick("heads", (heads, heads, *divisors(heads)))
    k = call.tensor("k", (batch, shared, call.pick("keys.size", (length, 2, 3, 5)), width))
    call.tensor("v", (*k.dims[:3], call.pick("width.v", (width, value_width))))
    if call.optional("mask", call.thinned("mask", (batch, heads, length, k.dims[2]))):
        call.param("causal", False)
    call.param("softcap", call.pick("softcap", (0.0, 0.0, 0.0, 2.0, 50.0)))


@generates("rotary")
def _rotary(call: PendingCall) -> None:
    x = call.tensor("x", (*call.ranked(4, 4)[:3], call.pick("width.size", (2, 4, 6, 8))))
    batch, _, length, width = x.dims
    for name in ("cos", "sin"):
        call.tensor(name, (batch, length, width // 2))


# Windows


def extents(pick: Callable[[str, tuple], Dim], space: int) -> list[Dim]:
    sizes = (3, 4, 5, 7, 1, 2, 6, 9, 8) if space < 3 else (3, 4, 2, 5)
    return [pick(f"extent.size{axis}", sizes) for axis in range(space)]


def _image(call: PendingCall, channels: int) -> Value:
    space = call.pick("space", (1, 2, 2, 2, 3)) if len(call.wanted) < 3 else len(call.wanted) - 2
    space = call.length(["kernel"] if "pool" in call.op.name else [], min(space, 3))
    extent = extents(call.pick, space)
    for axis, size in zip(reversed(range(space)), reversed(call.wanted)):
        if isinstance(size, Sym) or not 0 < size <= 8:  # dynamic, empty or long
            extent[axis] = size
    return call.tensor("x", (call.ranked(1)[0], channels, *extent))


def _each(call: PendingCall, name: str, count: int, options: tuple[int, ...]) -> tuple[int, ...]:
    """Often the simplest value throughout, since many guards ask for that."""
    if not call.pick(f"{name}.varied", (False, True)):
        return options[:1] * count
    return tuple(call.pick(f"{name}.{index}", options) for index in range(count))


def _geometry(call: PendingCall, x: Value, kernel: Shape) -> None:
    """Each window of a pool has an element that isn't padding."""
    space, is_pool = len(kernel), "pool" in call.op.name
    call.param("stride", _each(call, "stride", space, WINDOWS["stride"]))
    gaps = zip(_each(call, "dilation", space, WINDOWS["dilation"]), map(bound_of, x.dims[2:]))
    call.param("dilation", tuple(min(n, size or 1) if is_pool else n for n, size in gaps))
    padding = _each(call, "padding", 2 * space, WINDOWS["pad"])
    if call.pick("padding.even", (True, True, False)):
        padding = padding[:space] * 2
    call.param(
        "padding",
        tuple(dims.minimum(n, k // 2) if is_pool else n for n, k in zip(padding, kernel * 2)),
    )


def _kernel(call: PendingCall, x: Value) -> Shape:
    sizes = [call.pick(f"kernel.size{axis}", WINDOWS["kernel"]) for axis in range(x.rank - 2)]
    return tuple(k if isinstance(n, Sym) else min(k, max(n, 1)) for k, n in zip(sizes, x.dims[2:]))


@generates("conv", "conv_transpose")
def _conv(call: PendingCall) -> None:
    groups = call.peek("groups", call.pick("groups", (1, 1, 1, 2, 3)))
    x = _image(call, groups * call.pick("channels.size", (1, 2, 3)))
    taken = call.static("channels", x.dims[1])
    groups = call.param("groups", groups if taken % groups == 0 else 1)
    made = call.static("filters", call.ranked(2)[1]) or 1
    made *= groups if made % groups else 1
    transposed = call.op.name == "conv_transpose"
    lead = (taken, made // groups) if transposed else (made, taken // groups)
    weight = call.tensor("weight", (*lead, *_kernel(call, x)))
    call.optional("bias", (weight.dims[1] * groups,) if transposed else weight.dims[:1])
    _geometry(call, x, weight.dims[2:])
    if transposed:
        strides = as_list(call.peek("stride", 1)) * (x.rank - 2)
        extra = _each(call, "output_padding", x.rank - 2, (0, 1))
        call.param("output_padding", tuple(min(n, step - 1) for n, step in zip(extra, strides)))


@generates("max_pool", "max_pool_with_indices", "avg_pool")
def _pool(call: PendingCall) -> None:
    x = _image(call, call.static("channels", call.ranked(2)[1]))
    _geometry(call, x, as_list(call.param("kernel", _kernel(call, x))))


# Sizes. A call on static sizes alone would be folded before any rule saw it.


def _dynamic(call: PendingCall, shape: Shape) -> Shape:
    if not dims.is_static(shape):
        return shape
    axis = call.axis(len(shape), "dynamic")
    size = call.symbols[0]
    return with_size(shape, axis, call.pick("dynamic.form", (size, size, size, 2 * size + 1)))


@generates("shape", "numel")
def _shape(call: PendingCall) -> None:
    wanted = call.wanted[-1] if call.wanted else None
    rank: Any = call.pick("x.axes", (wanted if wanted in (1, 2, 3, 4) else 2, 1, 2, 3, 4))
    sizes: Shape = (*call.symbols, 2, 3)
    shape = [call.pick(f"size{axis}", sizes) for axis in range(rank)]
    rank = call.tensor("x", _dynamic(call, tuple(shape))).rank
    if call.op.name == "shape":
        start = call.param("start", call.pick("start", (0, *range(rank))))
        call.param("stop", call.pick("stop", (rank, *range(rank, min(start, rank), -1))))


@generates("sizes")
def _sizes(call: PendingCall) -> None:
    sizes = _dynamic(call, call.ranked(1))
    call.param(call.op.params[0].name, call.pick("form", (sizes, sizes[-1])))


@generates("full")
def _full(call: PendingCall) -> None:
    call.param("shape", _dynamic(call, call.ranked(1)))
    call.dtype = call.param("dtype", call.wish.dtype)


@generates("arange")
def _arange(call: PendingCall) -> None:
    step = call.param("step", call.pick("step", (1, 1, 1, 2, 3, -2)))
    low, high = call.pick("start", (0, 0, 0, 1, 2, 9)), _dynamic(call, call.ranked(1, 1))[0]
    # Now and then it crosses the end of a narrower dtype.
    origin = call.pick("origin", (0, 0, 0, 0, 2**31 - 3, -(2**31) - 3)) * (call.wish.dtype == "i64")
    call.param("start", origin + (low if step > 0 else high))
    call.param("stop", origin + (high if step > 0 else low))
