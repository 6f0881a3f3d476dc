"""Recipes for the operators that move elements about."""

from __future__ import annotations

from typing import Any

from rewritelang.check.fuzz.generate.parameters import as_list
from rewritelang.check.fuzz.generate.recipes import (
    bound_of,
    counted,
    divisors,
    recipe,
    some_axes,
    thinned,
)
from rewritelang.check.fuzz.generate.site import LENGTHS, PendingCall
from rewritelang.ir import Dim, Shape, Sym, Value, dims
from rewritelang.ir.ops import IllTyped
from rewritelang.ir.ops.elementwise import broadcast_shapes
from rewritelang.ir.ops.layout import with_size

_FAR = 2**63 - 1


def _regrouped(site: PendingCall, label: str, shape: Shape, rank: int) -> Shape:
    """As many elements in `rank` axes."""
    sizes = list(shape)
    if len(sizes) == rank and site.pick(f"{label}.changed", (False, True, True)):
        sizes = sizes[::-1] if site.pick(f"{label}.reversed", (True, False)) else [*sizes, 1]
    while len(sizes) > rank and sizes[1:]:
        axis = site.axis(len(sizes) - 1, f"{label}.merged{len(sizes)}")
        sizes[axis : axis + 2] = [sizes[axis] * sizes[axis + 1]]
    while len(sizes) < rank:
        sizes = sizes or [1]
        axis = site.axis(len(sizes), f"{label}.parted{len(sizes)}")
        options = divisors(sizes[axis])
        part = site.pick(f"{label}.part{len(sizes)}", options[1:-1] * 3 + options)
        sizes[axis : axis + 1] = [part, sizes[axis] // part][len(sizes) == rank :]
    return tuple(sizes) if rank or sizes != [1] else ()


@recipe("reshape")
def _reshape(site: PendingCall) -> None:
    guess = as_list(site.peek("shape", site.wanted))
    sizes = tuple(2 if size == -1 else size for size in guess)
    rank = max(len(guess) + site.pick("more axes", (0, 1, -1, -1, 2, -2)), 1)
    x = site.tensor("x", _regrouped(site, "x", sizes, rank))
    if dims.product(x.dims) != dims.product(sizes):
        sizes = _regrouped(site, "shape", x.dims, len(guess))
    site.param("shape", sizes)


def _order(site: PendingCall, rank: int) -> tuple[int, ...]:
    left = list(range(rank))
    return tuple(left.pop(site.pick(f"order.{i}", range(rank - i))) for i in range(rank))


@recipe("permute")
def _permute(site: PendingCall) -> None:
    shape = site.ranked(site.pick("rank", (2, 2, 2, 3, 3, 1)))
    order = site.peek("order", _order(site, len(shape)))
    shape = site.ranked(len(order))[-len(order) :] if len(order) != len(shape) else shape
    sources = {axis % len(order): size for axis, size in zip(order, shape)}
    x = site.tensor("x", tuple(sources.get(axis, 1) for axis in range(len(order))))
    site.param("order", _order(site, x.rank))


@recipe("squeeze")
def _squeeze(site: PendingCall) -> None:
    shape = list(site.wanted[-4:])
    count = site.length(["axes"], site.pick("count", (1, 1, 2)))
    rank = len(shape) + count
    guess = sorted(counted(site.peek("axes", some_axes(site, rank, count)), rank))
    for axis in guess:
        shape.insert(axis, 1)
    x = site.tensor("x", tuple(shape))
    ones = [axis for axis, size in enumerate(x.dims) if size == 1]
    site.param("axes", tuple(guess) if set(guess) <= set(ones) else (site.pick("one", ones),))


@recipe("unsqueeze")
def _unsqueeze(site: PendingCall) -> None:
    count = site.length(["axes"], site.pick("count", (1, 1, 2)))
    shape = site.ranked(count)
    ones = tuple(axis for axis, size in enumerate(shape) if size == 1)[:count]
    suggested = ones if len(ones) == count else some_axes(site, len(shape), count)
    guess = counted(site.peek("axes", suggested), len(shape))
    x = site.tensor("x", tuple(size for axis, size in enumerate(shape) if axis not in guess))
    fits = x.rank + count == len(shape)
    site.param("axes", suggested if fits else some_axes(site, x.rank + count, count))


@recipe("expand")
def _expand(site: PendingCall) -> None:
    guess = as_list(site.peek("shape", site.wanted))
    x = site.tensor("x", thinned(site, "x", guess))
    try:
        shape = broadcast_shapes([x.dims, guess])
    except IllTyped:
        shape = x.dims
    if shape == x.dims and site.pick("grown", (False, True, True)):
        shape = tuple(site.size(f"size{i}") if n == 1 else n for i, n in enumerate(shape))
    site.param("shape", shape)


@recipe("tile")
def _tile(site: PendingCall) -> None:
    x = site.tensor("x", site.ranked(site.length(["repeats"], 1)))
    site.param("repeats", tuple(site.pick(f"repeats.{i}", (1, 1, 2, 3)) for i in range(x.rank)))


def _parts(site: PendingCall, size: Dim, count: int) -> Shape:
    if isinstance(size, Sym):
        return (*[1] * (count - 1), size - count + 1)
    even = size // count
    parts = [site.pick(f"part{i}", (even, even, 1, 2)) for i in range(count - 1)]
    return (*parts, size - sum(parts)) if sum(parts) <= size else (*[0] * (count - 1), size)


@recipe("concat")
def _concat(site: PendingCall) -> None:
    wanted = site.ranked(1)
    guess = site.peek("axis", site.axis(len(wanted)))
    wanted = site.ranked(max(guess + 1, -guess))

    def shape(index: int, count: int, earlier: list[Value]) -> Shape:
        like = earlier[0].dims if earlier else wanted
        axis = site.peek("axis", site.axis(len(like))) % len(like)
        total = wanted[guess]
        size = site.size(f"size{index}")
        if isinstance(total, int) and total >= count > index:
            size = _parts(site, total, count)[index]
        return with_size(like, axis, size)

    site.param("axis", site.axis(site.tensors("tensors", shape)[0].rank))


@recipe("split")
def _split(site: PendingCall) -> None:
    count = max(site.length(["sizes"], site.pick("count", LENGTHS)), (site.output or 0) + 1)
    wanted = site.ranked(1)
    guess = site.peek("axis", site.axis(len(wanted))) % len(wanted)
    size = wanted[guess]
    x = site.tensor("x", with_size(wanted, guess, size * count if isinstance(size, int) else size))
    axis = site.param("axis", site.axis(x.rank))
    site.param("sizes", _parts(site, x.dims[axis], count))


@recipe("pad")
def _pad(site: PendingCall) -> None:
    rank = site.length(["padding"], 2 * len(site.ranked(1))) // 2
    x = site.tensor("x", site.ranked(rank, rank))
    untouched = site.pick("untouched", (x.rank, 2, 2, 2, 0, 0, x.rank - 1))
    amounts = site.pick("amounts", ((0, 1, 2), (1, 2), (0, 1, 2), (0, 1, -1)))
    places = [*range(x.rank)] * 2
    padding = [site.pick(f"pad{i}", amounts) * (axis >= untouched) for i, axis in enumerate(places)]
    site.param("padding", tuple(padding))


@recipe("slice")
def _slice(site: PendingCall) -> None:
    count = site.length(["starts", "stops", "axes"], site.pick("count", (1, 1, 1, 2)))
    wanted = site.ranked(count)
    guess = as_list(site.peek("axes", some_axes(site, len(wanted), count)))
    wanted = site.ranked(max(max(axis + 1, -axis) for axis in (*guess, len(wanted) - 1)))
    shape = list(wanted)
    for axis in counted(guess, len(wanted)):
        if isinstance(shape[axis], int):
            shape[axis] += site.pick(f"spare.size{axis}", (0, 1, 2, shape[axis], 4))
    x = site.tensor("x", tuple(shape))
    axes = as_list(site.param("axes", some_axes(site, x.rank, count)))
    steps = [site.pick(f"step{i}", (1, 1, 1, 1, 2, -1, -1, 3)) for i in range(count)]
    steps = list(as_list(site.param("steps", tuple(steps))) * count)
    sizes = [x.dims[axis] for axis in axes]

    def start(i: int) -> Dim:
        if steps[i] < 0:
            return site.pick(f"start{i}", (-1, -1, -1, -2, 2))
        return site.pick(f"start{i}", (0, 0, 0, 1, 1, 2, bound_of(sizes[i]) // 2, -2))

    starts = as_list(site.param("starts", tuple(map(start, range(len(axes))))))

    def stop(i: int) -> Any:
        if steps[i] < 0:
            return site.pick(f"stop{i}", (-_FAR, -_FAR, -_FAR, 0, -3))
        length = wanted[axes[i]] if x.rank == len(wanted) else 1
        fitted = starts[i] + bound_of(length) * steps[i]
        return site.pick(f"stop{i}", (fitted, sizes[i], fitted, sizes[i], starts[i] + 1, -1, _FAR))

    site.param("stops", tuple(map(stop, range(len(axes)))))


@recipe("take")
def _take(site: PendingCall) -> None:
    wanted = site.wanted
    count = min(site.pick("indices.rank", (1, 0, 1, 2)), len(wanted))
    rank = len(wanted) - count + 1
    guess = site.peek("axis", site.axis(rank)) % rank
    x = site.tensor("x", (*wanted[:guess], site.size("size"), *wanted[guess + count :]))
    axis = site.param("axis", site.axis(x.rank))
    site.tensor("indices", wanted[guess : guess + count], bound_of(x.dims[axis]))


@recipe("take_along_axis")
def _take_along_axis(site: PendingCall) -> None:
    x = site.tensor("x", site.ranked(1))
    axis = site.param("axis", site.axis(x.rank)) % x.rank
    site.tensor("indices", with_size(x.dims, axis, site.size("size")), bound_of(x.dims[axis]))
