"""Inverse shape functions: for each neutral operator, arguments that give the wanted shape.

A recipe guesses the parameters, wishes for a first operand to suit, and then fits everything else
to the operand that it really got.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from rewritelang.check.fuzz.generate.parameters import as_list
from rewritelang.check.fuzz.generate.site import PendingCall
from rewritelang.ir import Dim, Shape, Sym, Value, dims
from rewritelang.ir.ops import IllTyped, Kind, Op
from rewritelang.ir.ops.elementwise import broadcast_shapes

Recipe = Callable[[PendingCall], Any]
RECIPES: dict[str, Recipe] = {}
_LARGEST_DIVISOR = 1 << 12
_EQUATIONS = ("ij,jk->ik", "bij,bjk->bik", "ij,kj->ik", "ij->ji", "ij,ij->i", "bhqd,bhkd->bhqk")


def recipe_for(op: Op) -> Recipe:
    return RECIPES.get(op.name, _elementwise)


def recipe(*names: str) -> Callable[[Recipe], Recipe]:
    def register(function: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(names, function))
        return function

    return register


def thinned(site: PendingCall, label: str, shape: Shape, rarely: bool = False) -> Shape:
    """A shape that broadcasts to the given one."""
    ways = ("whole",) * (12 if rarely else 3) + ("scalar", "last", "tail", "some", "one")
    way = site.pick(f"{label}.broadcast", ways) if shape else "whole"
    if way in ("some", "one"):
        axis = site.axis(len(shape), f"{label}.axis")
        ones = [1 if (i == axis) == (way == "some") else size for i, size in enumerate(shape)]
        return tuple(ones[site.pick(f"{label}.from", (0, 0, min(axis, 1), axis)) :])
    return {"whole": shape, "scalar": (), "last": shape[-1:], "tail": shape[1:]}[way]


def some_axes(site: PendingCall, rank: int, count: int) -> tuple[int, ...]:
    count = min(rank, count)
    left = list(reversed(range(rank)))
    if site.pick("axes.scattered", (False, True, True)):
        left = [left.pop(site.pick(f"axes.{i}", range(len(left)))) for i in range(count)]
    return tuple(sorted(left[:count]))


def counted(axes: Any, rank: int) -> set[int]:
    """Guessed axes as positions, without those that the rank lacks."""
    return {axis % rank for axis in as_list(axes) if type(axis) is int and -rank <= axis < rank}


def static(site: PendingCall, label: str, size: Dim) -> int:
    found: Any = site.size(f"{label}.size", static=True) if isinstance(size, Sym) else size
    return found


def bound_of(size: Dim) -> int:
    """Indices below this are valid in most runs."""
    return 2 if isinstance(size, Sym) else size


def _elementwise(site: PendingCall) -> None:
    """Also serves any operator that keeps its operand's shape."""
    names = site.by_weight(*(each.name for each in site.op.params if each.kind is Kind.TENSOR))
    target = site.wanted if site.op.elementwise else site.ranked(1)
    first = thinned(site, names[0], target, rarely=True) if names[1:] else target
    made = site.tensor(names[0], first).dims
    for name in names[1:]:
        target = target if made == first else made
        shape = target if made != target else thinned(site, name, target)
        operand = site.tensor(name, shape)
        with contextlib.suppress(IllTyped):
            made = broadcast_shapes([made, operand.dims])


@recipe("tril", "triu")
def _triangle(site: PendingCall) -> None:
    site.tensor("x", site.ranked(2))


# Reductions and normalizations


@recipe("sum", "prod", "mean", "amax", "amin", "argmax", "argmin")
def _reduction(site: PendingCall) -> None:
    name = site.op.params[1].name
    count = site.length([name], site.pick("count", (1, 1, 1, 2, 2, 3))) if name == "axes" else 1

    def suggested(rank: int) -> Any:
        return some_axes(site, rank, count) if name == "axes" else site.axis(rank)

    if site.param("keepdim", site.pick("keepdim", (False, True))):
        shape = list(site.ranked(count))
        for axis in counted(site.peek(name, suggested(len(shape))), len(shape)):
            shape[axis] = site.size(f"size{axis}") if shape[axis] == 1 else shape[axis]
    else:
        shape = list(site.wanted[count - 5 :])
        rank = len(shape) + count
        for axis in sorted(counted(site.peek(name, suggested(rank)), rank)):
            shape.insert(axis, site.size(f"size{axis}"))
    site.param(name, suggested(site.tensor("x", tuple(shape)).rank))


@recipe("batch_norm", "instance_norm", "group_norm")
def _over_channels(site: PendingCall) -> None:
    shape = site.ranked(3 if site.op.name == "instance_norm" else 2)
    x = site.tensor("x", (shape[0], static(site, "channels", shape[1]), *shape[2:]))
    if site.op.name == "group_norm":
        site.param("groups", site.pick("groups", divisors(x.dims[1])))
    for param in site.op.params[1:]:
        if param.kind is Kind.TENSOR:
            site.optional(param.name, x.dims[1:2])


@recipe("layer_norm", "rms_norm")
def _over_trailing_axes(site: PendingCall) -> None:
    x = site.tensor("x", site.ranked(1))
    axis = site.param("axis", site.pick("axis", (x.rank - 1, *reversed(range(x.rank)))))
    for param in site.op.params[1:]:
        if param.kind is Kind.TENSOR:
            site.optional(param.name, x.dims[axis:])


def divisors(size: Dim) -> list[int]:
    if isinstance(size, Sym):
        return [1]
    return [n for n in range(1, min(size, _LARGEST_DIVISOR) + 1) if size % n == 0] or [1]


# Products


@recipe("matmul")
def _matmul(site: PendingCall) -> None:
    *batch, rows, columns = site.ranked(2)
    inner = site.size("inner.size")
    form = site.pick("form", ("matrices",) * (6 if len(site.wanted) > 1 else 1) + ("a", "b"))
    for place, name in enumerate(site.by_weight("a", "b")):
        lead = thinned(site, name, tuple(batch)) if place else tuple(batch)
        shape = (*lead, rows, inner) if name == "a" else (*lead, inner, columns)
        made = site.tensor(name, (inner,) if form == name else shape).dims
        inner = made[-1] if name == "a" else made[-2:][0]
        batch = list(made[:-2]) if len(made) > 2 else batch


@recipe("addmm")
def _addmm(site: PendingCall) -> None:
    rows, columns = site.ranked(2, 2)
    a = site.tensor("a", (rows, site.size("inner.size")))
    b = site.tensor("b", (a.dims[-1], columns))
    site.tensor("c", thinned(site, "c", (a.dims[0], b.dims[-1])))


@recipe("linear")
def _linear(site: PendingCall) -> None:
    *lead, columns = site.ranked(1)
    x = site.tensor("x", (*lead, site.size("inner.size", static=True)))
    site.optional("bias", site.tensor("weight", (columns, x.dims[-1])).dims[:1])


@recipe("einsum")
def _einsum(site: PendingCall) -> None:
    equation = site.param("equation", site.pick("equation", _EQUATIONS))
    terms = equation.replace(" ", "").replace("...", ".").split("->")[0].split(",")

    def shape(index: int, _: int, earlier: list[Value]) -> Shape:
        sizes = {c: n for term, x in zip(terms, earlier) for c, n in zip(term[::-1], x.dims[::-1])}
        return tuple(sizes.get(c, site.size(f"size.{c}")) for c in terms[index])

    site.tensors("operands", shape, len(terms))


@recipe("attention")
def _attention(site: PendingCall) -> None:
    *lead, value_width = site.ranked(4, 4)
    batch, heads, length, width = site.tensor("q", (*lead, site.size("width.size", True))).dims
    shared = site.pick("heads", (heads, heads, *divisors(heads)))
    k = site.tensor("k", (batch, shared, site.pick("keys.size", (length, 2, 3, 5)), width))
    site.tensor("v", (*k.dims[:3], site.pick("width.v", (width, value_width))))
    if site.optional("mask", thinned(site, "mask", (batch, heads, length, k.dims[2]))):
        site.param("causal", False)


@recipe("rotary")
def _rotary(site: PendingCall) -> None:
    x = site.tensor("x", (*site.ranked(4, 4)[:3], site.pick("width.size", (2, 4, 6, 8))))
    batch, _, length, width = x.dims
    for name in ("cos", "sin"):
        site.tensor(name, (batch, length, width // 2))


# Windows


def extents(pick: Callable[[str, tuple], Dim], space: int) -> list[Dim]:
    sizes = (3, 4, 5, 7, 1, 2, 6, 9, 8) if space < 3 else (3, 4, 2, 5)
    return [pick(f"extent.size{axis}", sizes) for axis in range(space)]


def _image(site: PendingCall, channels: int) -> Value:
    space = site.pick("space", (1, 2, 2, 2, 3)) if len(site.wanted) < 3 else len(site.wanted) - 2
    space = site.length(["kernel"] if "pool" in site.op.name else [], min(space, 3))
    extent = extents(site.pick, space)
    for axis, size in zip(reversed(range(space)), reversed(site.wanted)):
        if isinstance(size, Sym) or not 0 < size <= 8:  # dynamic, empty or long
            extent[axis] = size
    return site.tensor("x", (site.ranked(1)[0], channels, *extent))


def _each(site: PendingCall, name: str, count: int, options: tuple[int, ...]) -> tuple[int, ...]:
    """Often the simplest value throughout, since many guards ask for that."""
    if not site.pick(f"{name}.varied", (False, True)):
        return options[:1] * count
    return tuple(site.pick(f"{name}.{index}", options) for index in range(count))


def _geometry(site: PendingCall, kernel: Shape, most_padding: Callable[[Any], int]) -> None:
    space = len(kernel)
    site.param("stride", _each(site, "stride", space, (1, 2, 2, 3, 4)))
    site.param("dilation", _each(site, "dilation", space, (1, 2, 2, 3)))
    padding = _each(site, "padding", 2 * space, (0, 1, 1, 2))
    if site.pick("padding.even", (True, True, False)):
        padding = padding[:space] * 2
    site.param("padding", tuple(min(n, most_padding(k)) for n, k in zip(padding, kernel * 2)))


def _kernel(site: PendingCall, x: Value) -> Shape:
    sizes = [
        site.pick(f"kernel.size{axis}", (1, 2, 3, 3, 2, 3, 4, 5)) for axis in range(x.rank - 2)
    ]
    return tuple(k if isinstance(n, Sym) else min(k, max(n, 1)) for k, n in zip(sizes, x.dims[2:]))


@recipe("conv", "conv_transpose")
def _conv(site: PendingCall) -> None:
    groups = site.peek("groups", site.pick("groups", (1, 1, 1, 2, 3)))
    x = _image(site, groups * site.pick("channels.size", (1, 2, 3)))
    taken = static(site, "channels", x.dims[1])
    groups = site.param("groups", groups if taken % groups == 0 else 1)
    made = static(site, "filters", site.ranked(2)[1]) or 1
    made *= groups if made % groups else 1
    transposed = site.op.name == "conv_transpose"
    lead = (taken, made // groups) if transposed else (made, taken // groups)
    weight = site.tensor("weight", (*lead, *_kernel(site, x)))
    site.optional("bias", (weight.dims[1] * groups,) if transposed else weight.dims[:1])
    _geometry(site, weight.dims[2:], lambda _: 2)
    if transposed:
        strides = as_list(site.peek("stride", 1)) * (x.rank - 2)
        extra = _each(site, "output_padding", x.rank - 2, (0, 1))
        site.param("output_padding", tuple(min(n, step - 1) for n, step in zip(extra, strides)))


@recipe("max_pool", "avg_pool")
def _pool(site: PendingCall) -> None:
    x = _image(site, static(site, "channels", site.ranked(2)[1]))
    _geometry(site, as_list(site.param("kernel", _kernel(site, x))), lambda width: width // 2)


# Sizes. A call on static sizes alone would be folded before any rule saw it.


def _dynamic(site: PendingCall, shape: Shape) -> Shape:
    if not dims.is_static(shape):
        return shape
    axis = site.axis(len(shape), "dynamic")
    return (*shape[:axis], site.symbols[0], *shape[axis + 1 :])


@recipe("shape", "numel")
def _shape(site: PendingCall) -> None:
    wanted = site.wanted[-1] if site.wanted else None
    rank: Any = site.pick("x.axes", (wanted if wanted in (1, 2, 3, 4) else 2, 1, 2, 3, 4))
    sizes: Shape = (*site.symbols, 2, 3)
    shape = [site.pick(f"size{axis}", sizes) for axis in range(rank)]
    rank = site.tensor("x", _dynamic(site, tuple(shape))).rank
    if site.op.name == "shape":
        start = site.param("start", site.pick("start", (0, *range(rank))))
        site.param("stop", site.pick("stop", (rank, *range(rank, min(start, rank), -1))))


@recipe("full")
def _full(site: PendingCall) -> None:
    site.param("shape", _dynamic(site, site.ranked(1)))
    site.dtype = site.param("dtype", site.wish.dtype)


@recipe("arange")
def _arange(site: PendingCall) -> None:
    site.param("start", site.pick("start", (0, 0, 1, 2)))
    site.param("stop", _dynamic(site, site.ranked(1, 1))[0])
    site.param("step", site.pick("step", (1, 1, 2)))
