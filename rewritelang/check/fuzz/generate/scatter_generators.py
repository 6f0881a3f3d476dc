"""Generators for the operators that update some elements."""

from rewritelang.check.fuzz.generate.generators import bound_of, generates
from rewritelang.check.fuzz.generate.pending_call import PendingCall
from rewritelang.ir import Shape
from rewritelang.ir.ops.indexing import slice_shape, taken_shape
from rewritelang.ir.ops.layout import with_size
from rewritelang.ir.ops.scattering import REDUCTIONS


@generates("scatter", "put", "scatter_nd")
def _scatter(call: PendingCall) -> None:
    x = call.tensor("x", call.ranked(1))
    reduce = call.param("reduce", call.pick("reduce", ("none",) * 4 + ("add", *REDUCTIONS)))
    # Without a reduction no place may come up twice, so there are few.
    count = call.pick("count.size", (1, 1, 1, 2) if reduce == "none" else (2, 1, 3, 5))
    places: Shape = call.pick("places", ((count,), (count,), (), (1, count)))
    if call.op.name == "scatter_nd":
        depth = call.pick("depth", range(1, x.rank + 1))
        indices = call.tensor("indices", (*places, depth), min(map(bound_of, x.dims[:depth])))
        picked = (*indices.dims[:-1], *x.dims[indices.dims[-1] :])  # type: ignore[index]
    else:
        axis = call.param("axis", call.axis(x.rank)) % x.rank
        if call.op.name == "scatter":
            places = with_size(call.shortened("indices", x.dims), axis, count)
        indices = call.tensor("indices", places, bound_of(x.dims[axis]))
        picked = taken_shape(x, indices, axis) if call.op.name == "put" else indices.dims
    call.tensor("updates", call.thinned("updates", picked, rarely=True))


@generates("slice_scatter")
def _slice_scatter(call: PendingCall) -> None:
    x = call.tensor("x", call.ranked(1))
    axis = call.param("axis", call.axis(x.rank)) % x.rank
    size = x.dims[axis]
    is_static = isinstance(size, int)  # or the updates would have a size that no input can have
    start = call.param("start", call.pick("start", (0, 1, 0, 2, -2) if is_static else (0,)))
    stop = call.param("stop", call.pick("stop", (size, 2, -1, 3, 1) if is_static else (size,)))
    step = call.param("step", call.pick("step", (1, 1, 1, 2) if is_static else (1,)))
    call.tensor("updates", slice_shape(x, (start,), (stop,), (axis,), (step,)))
