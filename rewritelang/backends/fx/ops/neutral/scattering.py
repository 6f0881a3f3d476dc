"""The operators that give a copy of a tensor with some elements updated."""

from typing import Any

from rewritelang.backends.forms import OPEN_END, broadcast, put_as_scatter
from rewritelang.backends.fx.ops.arguments import Arguments
from rewritelang.backends.fx.ops.emission import Emission, as_number
from rewritelang.backends.fx.ops.neutral.layout import from_front
from rewritelang.backends.fx.ops.neutral.registry import Lifted, emits, lifts, must_have, scalar
from rewritelang.ir import Value, dims
from rewritelang.ir.types import need

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_REDUCTION_NAMES = {None: "none", "add": "add", "multiply": "mul"}
_REDUCTION_NAMES |= {theirs: ours for ours, theirs in _REDUCTIONS.items()}


@lifts("scatter", "scatter_add", "scatter_reduce")
def _scatter(a: Arguments) -> Lifted:
    x, updates = a.operands("self", "src" if "src" in a else "value")
    indices = a["index"]
    need("value" in a or updates.dims == indices.dims)  # torch also takes a larger one
    reduce = "add" if a.name == "scatter_add" else _REDUCTION_NAMES[a.get("reduce")]
    return "scatter", x, indices, updates, a["dim"], reduce


@emits("scatter")
def _emit_scatter(e: Emission, _: str, x: Value, at: Value, updates: Value, *rest: Any) -> Value:
    axis, reduce = rest
    at = from_front(e, at if at.dtype == "i64" else e.builder.apply("cast", at, "i64"), x, axis)
    if reduce == "none" and not isinstance(number := as_number(updates), Value):
        return e.aten("scatter.value", x, axis, at, scalar(e, number, x.dtype))
    updates = broadcast(e.builder, updates, at.dims)
    if reduce in ("none", "add"):
        return e.aten("scatter.src" if reduce == "none" else "scatter_add", x, axis, at, updates)
    return e.aten("scatter_reduce.two", x, axis, at, updates, _REDUCTIONS[reduce])


@lifts("index_put")
def _index_put(a: Arguments) -> Lifted:
    given = [(axis, each) for axis, each in enumerate(a["indices"]) if each is not None]
    need(len(given) == 1 and given[0][1].dtype in ("i32", "i64"))
    return "put", a.x, given[0][1], a["values"], given[0][0], "add" if a["accumulate"] else "none"


@lifts("index_copy", "index_add", "index_fill")
def _by_index(a: Arguments) -> Lifted:
    x, updates = a.operands("self", "value" if "value" in a else "source")
    need(a["index"].rank == 1)
    return "put", x, a["index"], updates, a["dim"], "add" if a.name == "index_add" else "none"


@lifts("select_scatter")
def _select_scatter(a: Arguments) -> Lifted:
    return "put", a.x, a.graph.literal(a["index"], "i64"), a["src"], a["dim"], "none"


@emits("put")
def _emit_put(e: Emission, _: str, x: Value, at: Value, updates: Value, *rest: Any) -> Value:
    axis, reduce = rest
    if reduce not in ("none", "add"):
        return put_as_scatter(e.builder, x, at, updates, axis, reduce)
    if at.const and not at.rank and reduce == "none" and updates.rank == x.rank - 1:
        updates = broadcast(e.builder, updates, (*x.dims[:axis], *x.dims[axis + 1 :]))
        return e.aten("select_scatter", x, updates, axis, int(at.const.array()))
    return e.aten("index_put", x, [None] * axis + [at], updates, reduce == "add")


@emits("scatter_nd")
def _emit_scatter_nd(
    e: Emission, name: str, x: Value, at: Value, updates: Value, how: str
) -> Value:
    must_have(how in ("none", "add"), f"{name} with {how}")
    depth: Any = at.dims[-1]
    coordinates = [e.builder.apply("take", at, axis, -1) for axis in range(depth)]
    return e.aten("index_put", x, coordinates, updates, how == "add")


@lifts("slice_scatter")
def _slice_scatter(a: Arguments) -> Lifted:
    bounds = a.size("start", 0), a.size("end", OPEN_END)
    return "slice_scatter", a.x, a["src"], *bounds, a["dim"], a["step"]


@emits("slice_scatter")
def _emit_slice_scatter(e: Emission, name: str, x: Value, updates: Value, *rest: Any) -> Value:
    start, stop, axis, step = rest
    stop = OPEN_END if dims.equal(stop, x.dims[axis]) else stop
    return e.aten(name, x, updates, axis, *e.sizes((start, stop)), step)
