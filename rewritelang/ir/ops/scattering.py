"""Operators that give a copy of a tensor with some elements updated."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rewritelang.ir import Dim, Shape, Value
from rewritelang.ir.op import Kind, Op, Param, require, require_equal
from rewritelang.ir.ops import indexing
from rewritelang.ir.ops.elementwise import EXACT, X, has_no_nan, require_broadcast_to
from rewritelang.ir.ops.indexing import INDICES, places_along_axis
from rewritelang.ir.ops.layout import AXIS, Array
from rewritelang.ir.traits import Trait

UPDATES = Param("updates")
REDUCE = Param("reduce", Kind.STRING, "none")
REDUCTIONS: dict[str, Any] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _scatter_op(
    name: str, doc: str, params: tuple[Param, ...], picked: Callable, places: Callable
) -> Op:
    """`picked` gives the shape of the updated elements, and `places` NumPy's index of them."""

    def shape(x: Value, indices: Value, updates: Value, *rest: Any) -> Shape:
        *axis, reduce = rest
        require(
            reduce in ("none", *REDUCTIONS), f"reduce is none or one of {', '.join(REDUCTIONS)}"
        )
        require(reduce == "none" or x.dtype != "bool", "truth values can't be reduced")
        require_broadcast_to(updates, picked(x, indices, *axis), "updates")
        return x.dims

    def reference(x: Array, indices: Array, updates: Array, *rest: Any) -> Array:
        result, at = x.copy(), places(indices, *rest[:-1])
        if rest[-1] == "none":
            result[at] = updates
        else:
            REDUCTIONS[rest[-1]].at(result, at, updates)
        return result

    def specified(x: Array, indices: Array, updates: Array, *rest: Any) -> Any:
        if rest[-1] != "none":
            return rest[-1] in ("add", "mul") or (has_no_nan(x) and has_no_nan(updates))
        writes = reference(np.zeros(x.shape, int), indices, np.array(1), *rest[:-1], "add")
        return (writes <= 1).all()

    traits = Trait.KEEPS_SHAPE | Trait.MAY_FAIL
    return Op(name, doc, (X, *params, REDUCE), shape, reference, specified=specified, traits=traits)


def _picked_by_coordinates(x: Value, indices: Value) -> Shape:
    depth: Any = indices.dims[-1] if indices.rank else None
    require(isinstance(depth, int) and 0 < depth <= x.rank, "indices ends in a place's coordinates")
    return (*indices.dims[:-1], *x.dims[depth:])


def _normalized_window(
    x: Value, updates: Value, start: Dim, stop: Dim, axis: int, step: int
) -> Any:
    require(step > 0, "the step must be positive")
    _, (start,), (stop,), *_ = indexing.normalized_slice(x, (start,), (stop,), (axis,), step)
    return x, updates, start, stop, axis, step


def _window_shape(x: Value, updates: Value, start: Dim, stop: Dim, axis: int, step: int) -> Shape:
    require(updates.rank == x.rank, "updates has another rank")
    for pair in zip(updates.dims, indexing.slice_shape(x, (start,), (stop,), (axis,), (step,))):
        require_equal(*pair, "updates has another shape than the slice")
    return x.dims


def _slice_scatter(x: Array, updates: Array, start: int, stop: int, axis: int, step: int) -> Array:
    result = x.copy()
    result[(*[slice(None)] * axis, slice(start, stop, step))] = updates
    return result


OPS = [
    _scatter_op(
        "scatter",
        "`x` with `updates`, broadcast, in the places that `take_along_axis` reads: ONNX"
        ' `ScatterElements`, torch\'s `scatter`. `reduce` may be `"add"`, `"mul"`, `"max"` or'
        ' `"min"`, to combine them with what is there. With `"none"`, a place that is named twice'
        " is unspecified.",
        (INDICES, UPDATES, AXIS),
        indexing.along_axis_shape,
        places_along_axis,
    ),
    _scatter_op(
        "put",
        "Likewise in the places that `take` reads: torch's `index_put` with one index,"
        " `index_copy`, `index_add`, `index_fill` and `select_scatter`. ONNX has it only as"
        " `scatter`.",
        (INDICES, UPDATES, AXIS),
        indexing.taken_shape,
        lambda indices, axis: (*[slice(None)] * axis, indices),
    ),
    _scatter_op(
        "scatter_nd",
        "Likewise where the last axis of `indices` holds coordinates: ONNX `ScatterND`.",
        (Param("indices", accepts=("i64",)), UPDATES),
        _picked_by_coordinates,
        lambda indices: tuple(np.moveaxis(indices, -1, 0)),
    ),
    Op(
        "slice_scatter",
        "`x` with `updates` in the place of `start:stop:step` along `axis`.",
        (
            *(X, UPDATES, Param("start", Kind.SIZE), Param("stop", Kind.SIZE), AXIS),
            Param("step", Kind.INTEGER, 1),
        ),
        _window_shape,
        _slice_scatter,
        normalize=_normalized_window,
        traits=EXACT | Trait.KEEPS_SHAPE | Trait.SELECTS | Trait.MAKES_NO_NAN,
    ),
]
