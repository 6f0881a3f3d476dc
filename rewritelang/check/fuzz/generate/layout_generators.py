"""Generators for the operators that move elements about."""

from __future__ import annotations

from typing import Any

from rewritelang.check.fuzz.generate.generators import bound_of, counted, divisors, generates
from rewritelang.check.fuzz.generate.operands import LENGTHS
from rewritelang.check.fuzz.generate.parameters import as_list
from rewritelang.check.fuzz.generate.pending_call import SUGGESTIONS, PendingCall
from rewritelang.ir import Dim, Shape, Sym, Value, dims
from rewritelang.ir.ops import IllTyped
from rewritelang.ir.ops.elementwise import broadcast_shapes
from rewritelang.ir.ops.layout import with_size

_FAR = 2**63 - 1


def _regrouped(call: PendingCall, label: str, shape: Shape, rank: int) -> Shape:
    """As many elements in `rank` axes."""
    sizes = list(shape)
    if len(sizes) == rank and call.pick(f"{label}.changed", (False, True, True)):
        sizes = sizes[::-1] if call.pick(f"{label}.reversed", (True, False)) else [*sizes, 1]
    elif call.pick(f"{label}.turned", (False, False, False, True)):
        sizes = sizes[1:] + sizes[:1]
    if 0 in sizes:  # then the other sizes are free
        sizes = [n and n + call.pick(f"{label}.more", (0, 1)) for n in sizes]
    while len(sizes) > rank and sizes[1:]:
        axis = call.axis(len(sizes) - 1, f"{label}.merged{len(sizes)}")
        sizes[axis : axis + 2] = [sizes[axis] * sizes[axis + 1]]
    while len(sizes) < rank:
        sizes = sizes or [1]
        axis = call.axis(len(sizes), f"{label}.parted{len(sizes)}")
        options = divisors(sizes[axis])
        part = call.pick(f"{label}.part{len(sizes)}", options[1:-1] * 3 + options)
        sizes[axis : axis + 1] = [part, sizes[axis] // part][len(sizes) == rank :]
    return tuple(sizes) if rank or sizes != [1] else ()


@generates("reshape")
def _reshape(call: PendingCall) -> None:
    guess = as_list(call.peek("shape", call.wanted))
    sizes = tuple(2 if size == -1 else size for size in guess)
    rank = max(len(guess) + call.pick("more axes", (0, 1, -1, -1, 2, -2)), 1)
    x = call.tensor("x", _regrouped(call, "x", sizes, rank))
    if dims.product(x.dims) != dims.product(sizes):
        sizes = _regrouped(call, "shape", x.dims, len(guess))
    call.param("shape", sizes)


@generates("permute")
def _permute(call: PendingCall) -> None:
    shape = call.ranked(call.pick("least.rank", (2, 2, 2, 3, 3, 1)))
    order = call.peek("order", call.order(len(shape)))
    shape = call.ranked(len(order))[-len(order) :] if len(order) != len(shape) else shape
    sources = {axis % len(order): size for axis, size in zip(order, shape)}
    x = call.tensor("x", tuple(sources.get(axis, 1) for axis in range(len(order))))
    call.param("order", call.order(x.rank))


@generates("squeeze")
def _squeeze(call: PendingCall) -> None:
    shape = list(call.wanted[-4:])
    count = call.length(["axes"], call.pick("count", (1, 1, 2)))
    rank = len(shape) + count
    guess = sorted(counted(call.peek("axes", call.some_axes(rank, count)), rank))
    for axis in guess:
        shape.insert(axis, 1)
    x = call.tensor("x", tuple(shape))
    ones = [axis for axis, size in enumerate(x.dims) if size == 1]
    call.param("axes", tuple(guess) if set(guess) <= set(ones) else (call.pick("one", ones),))


@generates("unsqueeze")
def _unsqueeze(call: PendingCall) -> None:
    count = call.length(["axes"], call.pick("count", (1, 1, 2)))
    shape = call.ranked(count)
    ones = tuple(axis for axis, size in enumerate(shape) if size == 1)[:count]
    suggested = ones if len(ones) == count else call.some_axes(len(shape), count)
    guess = counted(call.peek("axes", suggested), len(shape))
    x = call.tensor("x", tuple(size for axis, size in enumerate(shape) if axis not in guess))
    fits = x.rank + count == len(shape)
    call.param("axes", suggested if fits else call.some_axes(x.rank + count, count))


@generates("expand")
def _expand(call: PendingCall) -> None:
    guess = as_list(call.peek("shape", call.wanted))
    x = call.tensor("x", call.thinned("x", guess))
    try:
        shape = broadcast_shapes([x.dims, guess])
    except IllTyped:
        shape = x.dims
    if shape == x.dims and call.pick("grown", (False, True, True)):
        shape = tuple(call.size(f"size{i}") if n == 1 else n for i, n in enumerate(shape))
    call.param("shape", shape)


@generates("tile")
def _tile(call: PendingCall) -> None:
    x = call.tensor("x", call.ranked(call.length(["repeats"], 1)))
    counts = (1, 1, 2, 3, 2, call.size("repeats.size"))
    call.param("repeats", tuple(call.pick(f"repeats.{i}", counts) for i in range(x.rank)))


def _parts(call: PendingCall, size: Dim, count: int) -> Shape:
    if isinstance(size, Sym):
        return (*[1] * (count - 1), size - count + 1)
    even = size // count
    parts = [call.pick(f"part{i}", (even, even, 1, 2)) for i in range(count - 1)]
    return (*parts, size - sum(parts)) if sum(parts) <= size else (*[0] * (count - 1), size)


@generates("concat")
def _concat(call: PendingCall) -> None:
    wanted = call.ranked(1)
    guess = call.peek("axis", call.axis(len(wanted)))
    wanted = call.ranked(max(guess + 1, -guess))

    def shape(index: int, count: int, earlier: list[Value]) -> Shape:
        like = earlier[0].dims if earlier else wanted
        axis = call.peek("axis", call.axis(len(like))) % len(like)
        total = wanted[guess]
        size = call.size(f"size{index}")
        if isinstance(total, int) and total >= count > index:
            size = _parts(call, total, count)[index]
        return with_size(like, axis, size)

    call.param("axis", call.axis(call.tensors("tensors", shape)[0].rank))


@generates("split")
def _split(call: PendingCall) -> None:
    count = max(call.length(["sizes"], call.pick("count", LENGTHS)), (call.output or 0) + 1)
    wanted = call.ranked(1)
    guess = call.peek("axis", call.axis(len(wanted))) % len(wanted)
    size = wanted[guess]
    x = call.tensor("x", with_size(wanted, guess, size * count if isinstance(size, int) else size))
    axis = call.param("axis", call.axis(x.rank))
    call.param("sizes", _parts(call, x.dims[axis], count))


@generates("flip", "roll")
def _along_axes(call: PendingCall) -> None:
    lists = [param.name for param in call.op.params[1:]]
    count = call.length(lists, call.pick("count", (1, 1, 2)))
    x = call.tensor("x", call.ranked(count))
    count = len(as_list(call.param("axes", call.some_axes(x.rank, count))))
    if "shifts" in lists:
        shifts = (1, -1, 2, 0, -2, 3, 7, -9)
        call.param("shifts", tuple(call.pick(f"shift{i}", shifts) for i in range(count)))


@generates("pad")
def _pad(call: PendingCall) -> None:
    rank = call.length(["padding"], 2 * len(call.ranked(1))) // 2
    shape = call.ranked(rank, rank)
    way = call.pick("way", ("any",) * 4 + ("around nothing", "shift"))
    if way == "around nothing":
        shape = with_size(shape, call.pick("empty", range(rank)[min(2, rank - 1) :]), 0)
    x = call.tensor("x", shape)
    untouched = call.pick("untouched", (x.rank, 2, 2, 2, 0, 0, x.rank - 1))
    kinds = (0, 1, 2), (1, 2), (0, 1, 2), (0, 1, -1), (0, x.dims[-1]), (0, -1)
    amounts = call.pick("amounts", kinds)
    places = [*range(x.rank)] * 2
    padding = [call.pick(f"pad{i}", amounts) * (axis >= untouched) for i, axis in enumerate(places)]
    if way == "shift":  # it keeps the shape
        padding[x.rank :] = [-n for n in padding[: x.rank]]
    elif way == "around nothing":
        padding = [2 if x.dims[axis] == 0 else n for n, axis in zip(padding, places)]
    if (mode := call.param("mode", call.pick("mode", SUGGESTIONS["mode"]))) != "constant":
        call.param("value", 0)
    if mode in ("reflect", "wrap"):
        padding = [min(bound_of(n), bound_of(size) - 1) for n, size in zip(padding, x.dims * 2)]
    call.param("padding", tuple(padding))


@generates("slice")
def _slice(call: PendingCall) -> None:
    count = call.length(["starts", "stops", "axes"], call.pick("count", (1, 1, 1, 2)))
    wanted = call.ranked(count)
    guess = as_list(call.peek("axes", call.some_axes(len(wanted), count)))
    wanted = call.ranked(max(max(axis + 1, -axis) for axis in (*guess, len(wanted) - 1)))
    shape = list(wanted)
    for axis in counted(guess, len(wanted)):
        if isinstance(shape[axis], int):
            shape[axis] += call.pick(f"spare.size{axis}", (0, 1, 2, shape[axis], 4))
    x = call.tensor("x", tuple(shape))
    axes = as_list(call.param("axes", call.some_axes(x.rank, count)))
    steps = [call.pick(f"step{i}", (1, 1, 1, 1, 2, -1, -1, 3)) for i in range(count)]
    steps = list(as_list(call.param("steps", tuple(steps))) * count)
    sizes = [x.dims[axis] for axis in axes]

    def start(i: int) -> Dim:
        if steps[i] < 0:
            return call.pick(f"start{i}", (-1, -1, -1, -2, 2, sizes[i] - 1, 99))
        return call.pick(f"start{i}", (0, 0, 0, 1, 1, 2, bound_of(sizes[i]) // 2, -2, -99))

    starts = as_list(call.param("starts", tuple(map(start, range(len(axes))))))

    def stop(i: int) -> Any:
        if steps[i] < 0:
            return call.pick(f"stop{i}", (-_FAR, -_FAR, -_FAR, 0, -3))
        length = wanted[axes[i]] if x.rank == len(wanted) else 1
        fitted = starts[i] + bound_of(length) * steps[i]
        return call.pick(f"stop{i}", (fitted, sizes[i], fitted, sizes[i], starts[i] + 1, -1, _FAR))

    call.param("stops", tuple(map(stop, range(len(axes)))))


@generates("take")
def _take(call: PendingCall) -> None:
    wanted = call.wanted
    count = min(call.pick("indices.rank", (1, 0, 1, 2)), len(wanted))
    rank = len(wanted) - count + 1
    guess = call.peek("axis", call.axis(rank)) % rank
    x = call.tensor("x", (*wanted[:guess], call.size("size"), *wanted[guess + count :]))
    axis = call.param("axis", call.axis(x.rank))
    call.tensor("indices", wanted[guess : guess + count], bound_of(x.dims[axis]))


@generates("take_along_axis")
def _take_along_axis(call: PendingCall) -> None:
    x = call.tensor("x", call.ranked(1))
    axis = call.param("axis", call.axis(x.rank)) % x.rank
    shape = with_size(call.shortened("indices", x.dims), axis, call.size("size"))
    call.tensor("indices", shape, bound_of(x.dims[axis]))
