"""The names that every rule knows beside the operators: functions, attributes and constants.

Their docstrings are the reference that the docs and the editor show.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from rewritelang.ir import (
    Dim,
    Number,
    Refused,
    Shape,
    Sym,
    TensorType,
    Unknown,
    Value,
    dims,
    dtypes,
    transposes,
)
from rewritelang.ir.observation import Question, Statistic, stand_in
from rewritelang.ir.op import listed
from rewritelang.ir.ops import Kind, analysis
from rewritelang.ir.ops.elementwise import broadcast_shapes
from rewritelang.lang.compile.border import Output
from rewritelang.lang.compile.scope import Scope, check_length
from rewritelang.lang.compile.values import (
    call_operator,
    data_of,
    equal,
    every,
    is_of_kind,
    some,
    truth,
)

DTYPE_CLASSES = {
    "float": dtypes.FLOATS,
    "int": dtypes.INTEGERS,
    "numeric": dtypes.FLOATS + dtypes.INTEGERS,
}
CONSTANTS: dict[str, Any] = {
    "inf": math.inf,
    "nan": math.nan,
    "pi": math.pi,
    **{dtype: dtype for dtype in dtypes.NAMED},
    **DTYPE_CLASSES,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {}
ATTRIBUTES: dict[str, Callable[[Value], Any]] = {}
SETTINGS: dict[str, Callable[[Scope], Any]] = {}
OBSERVING: dict[str, Callable[..., Any]] = {}  # the functions that read `--inputs`


def _listed_in(table: dict[str, Any]) -> Callable[[Callable], Callable]:
    def register(definition: Callable) -> Callable:
        table[definition.__name__.strip("_")] = definition
        return definition

    return register


function, attribute, setting = _listed_in(FUNCTIONS), _listed_in(ATTRIBUTES), _listed_in(SETTINGS)
observing = _listed_in(OBSERVING)


@setting
def _backend(scope: Scope) -> str:
    """`"onnx"` or `"fx"`."""
    return scope.builder.backend.name


@setting
def _opset(scope: Scope) -> int:
    """The ONNX model's opset; unknown on FX."""
    if (opset := getattr(scope.builder.backend, "opset", None)) is None:
        raise Unknown("only ONNX models have an opset")
    return opset


@attribute
def _shape(x: Value) -> Shape:
    """The list of its sizes, which may be dynamic."""
    return x.dims


@attribute
def _rank(x: Value) -> int:
    """The number of its axes."""
    return x.rank


@attribute
def _size(x: Value) -> Dim:
    """The number of its elements."""
    return dims.product(x.dims)


@attribute
def _dtype(x: Value) -> str:
    """Its element type."""
    if x.dtype is None:
        raise Unknown(f"the dtype of {x.name or 'a value'} is unknown")
    return x.dtype


@attribute
def _values(x: Value) -> tuple:
    """Its elements as a flat list: of a constant, or of a tensor that holds sizes."""
    if x.contents is not None:
        return tuple(x.contents.flat)
    check_length(dims.product(x.dims) if x.const else 0)  # type: ignore[arg-type]
    return tuple(data_of(x).reshape(-1).tolist())


@function
def _len(_: Scope, items: tuple) -> int:
    """The length of a list."""
    return len(items)


@function
def _range(_: Scope, *bounds: int) -> tuple:
    """Python's `range`, as a list."""
    if not dims.is_static(bounds):
        raise Unknown("the range depends on a dynamic size")
    check_length(len(range(*bounds)))
    return tuple(range(*bounds))


@function
def _zip(_: Scope, *lists: tuple) -> tuple:
    """The lists' items side by side; the lists must be equally long."""
    return tuple(zip(*lists, strict=True))


@function
def _enumerate(_: Scope, items: tuple) -> tuple:
    """Each item with its index before it."""
    return tuple(enumerate(items))


@function
def _sorted(_: Scope, items: tuple) -> tuple:
    """The items in ascending order."""
    return tuple(sorted(items))


@function
def _index(_: Scope, items: tuple, item: Any) -> int:
    """Where the item first stands in the list."""
    return items.index(item)


@function
def _fold(_: Scope, steps: tuple) -> Any:
    """A state after the last step: `fold(total + x for x in xs, total=0)`."""
    return steps[-1]


@function
def _scan(_: Scope, steps: tuple) -> tuple:
    """The list of the states after each step, written as `fold` is."""
    return steps[1:]


def _extreme(items: tuple, of_sizes: Callable, of_numbers: Callable) -> Any:
    items = items[0] if len(items) == 1 else items
    return of_numbers(items) if dims.is_static(items) else reduce(of_sizes, items)


@function
def _min(_: Scope, *items: Any) -> Any:
    """The least of some numbers or sizes, or of a list of them."""
    return _extreme(items, dims.minimum, min)


@function
def _max(_: Scope, *items: Any) -> Any:
    """The greatest of some numbers or sizes, or of a list of them."""
    return _extreme(items, dims.maximum, max)


@function
def _all(_: Scope, items: Any) -> bool:
    """Whether every item of a list, or every element of a constant, is true."""
    return not _has(items, False)


@function
def _any(_: Scope, items: Any) -> bool:
    """Whether some item of a list, or some element of a constant, is true."""
    return _has(items, True)


def _has(items: Any, wanted: bool) -> bool:
    if isinstance(items, Value):
        return bool(data_of(items).any() if wanted else not data_of(items).all())
    return some((partial(truth, item) for item in listed(items)), wanted)


@function
def _known(_: Scope, condition: bool) -> bool:
    """Whether the condition is provably true; never unknown, so it can be negated or chosen by."""
    return condition


@function
def _is_const(_: Scope, x: Any) -> bool:
    """Whether a tensor is a constant; a number counts as one."""
    return x.const is not None if isinstance(x, Value) else not isinstance(x, Sym)


@function
def _is_input(_: Scope, x: Value) -> bool:
    """Whether a tensor is given to the graph: neither computed in it nor a constant."""
    return x.producer is None and x.const is None


@function
def _is_static(_: Scope, sizes: Any) -> bool:
    """Whether a size, or every size of a list, is a plain number."""
    return dims.is_static(sizes if isinstance(sizes, tuple) else (sizes,))


@function
def _is_finite(_: Scope, x: Any) -> bool:
    """Whether a number, or every element of a constant, is finite."""
    return bool(np.isfinite(data_of(x)).all()) if isinstance(x, Value) else math.isfinite(x)


@function
def _never_nan(_: Scope, x: Value) -> bool:
    """Whether a tensor is sure to hold no NaN, by the constants and integers it is made from."""
    return analysis.is_never_nan(x)


@function
def _has_pole(_: Scope, x: Value) -> bool:
    """Whether the elementwise steps before a tensor may fail on small numbers, like `1 / x`."""
    return analysis.has_pole(x)


@function
def _lowest(_: Scope, x: Any) -> float:
    """A bound below a tensor's elements (NaN aside), or a dtype's least finite value."""
    return _bounds(x)[0]


@function
def _highest(_: Scope, x: Any) -> float:
    """A bound above a tensor's elements (NaN aside), or a dtype's greatest finite value."""
    return _bounds(x)[1]


def _bounds(x: Any) -> tuple[float, float]:
    if isinstance(x, Value):
        return analysis.value_range(x)
    return dtypes.limits(x) if isinstance(x, str) else dims.bounds(x)


def _observation(scope: Scope, statistic: Statistic, x: Value, axis: int | None) -> Value:
    if axis is not None and not isinstance(x.dims[axis], int):
        raise Unknown("only an axis of a fixed size has channels to observe")
    question = Question(statistic, None if axis is None else axis % x.rank)
    found = (
        question.answer([x.const.array()])
        if x.const
        else (scope.builder.observer or stand_in)(x, question)
    )
    dtype = x.dtype if x.dtype in dtypes.FLOATS else "f32"
    return scope.builder.constant(found.astype(dtypes.to_numpy(dtype)))


@function
@observing
def _observed_max(scope: Scope, x: Value, axis: int | None) -> Value:
    """The largest magnitude on `--inputs`, for each index along `axis`; with None, of all."""
    return _observation(scope, "max", x, axis)


@function
@observing
def _observed_lowest(scope: Scope, x: Value, axis: int | None) -> Value:
    """Likewise the lowest value."""
    return _observation(scope, "lowest", x, axis)


@function
@observing
def _observed_highest(scope: Scope, x: Value, axis: int | None) -> Value:
    """Likewise the highest value."""
    return _observation(scope, "highest", x, axis)


@function
@observing
def _observed_mean(scope: Scope, x: Value, axis: int | None) -> Value:
    """Likewise the mean."""
    return _observation(scope, "mean", x, axis)


@function
@observing
def _observed_median(scope: Scope, x: Value, axis: int | None) -> Value:
    """Likewise the median, which a few huge rows don't move; 0 if there are fewer than 8 rows."""
    return _observation(scope, "median", x, axis)


@function
@observing
def _observed_rms(scope: Scope, x: Value, axis: int | None) -> Value:
    """Likewise the root of the mean square."""
    return _observation(scope, "rms", x, axis)


@function
def _holds(_: Scope, wide: str, narrow: str) -> bool:
    """Whether every value of the dtype `narrow` is exactly a value of `wide`."""
    return dtypes.holds(wide, narrow)


@function
def _readers(_: Scope, x: Value) -> int:
    """How many nodes read the tensor; being an output counts as one."""
    return len(x.users)


@function
def _operator_of(_: Scope, x: Value) -> str | None:
    """The name of the operator that computes the tensor, or None if none does."""
    node = x.producer
    return (node.op.name if node.op else node.kind) if node else None


@function
def _part_between(scope: Scope, x: Value, start: Dim, stop: Dim) -> Value | None:
    """If `x` is a `concat`, its part from `start` to `stop`; else None. It takes constant time."""
    return scope.builder.part_between(x, start, stop)


@function
def _new_nodes(scope: Scope, x: Value) -> int:
    """How many nodes the graph would gain to compute the tensor."""
    return len(scope.builder.needed_for([x]))


@function
def _cancels_out(scope: Scope, x: Value) -> bool:
    """Whether a transpose to channels last could move down until only its inverses read it."""
    return transposes.cancels_out(scope.builder.backend, x)


@function
def _memory_order(scope: Scope, x: Value) -> tuple:
    """A tensor's axes from the outermost in memory: `[0, 2, 3, 1]` is torch's channels last."""
    return scope.builder.backend.memory_order(x)


@function
def _meta(scope: Scope, x: Value, key: str) -> Any:
    """An entry of the metadata of the node that computes the tensor, or None."""
    return _as_entry(scope.builder.meta(x).get(key))


@function
def _with_meta(scope: Scope, x: Value, key: str, entry: Any) -> Value:
    """The tensor, with a number, a string or a list of those in the metadata of its node."""
    if not isinstance(key, str) or _as_entry(entry) is None:
        raise TypeError("with_meta takes a tensor, a string, and numbers or strings")
    if _meta(scope, x, key) == entry:
        return x
    return scope.builder.with_meta(x, {key: entry})


def _as_entry(given: Any) -> Any:
    """None for what a rule has no type for."""
    if isinstance(given, tuple | list):
        items = tuple(map(_as_entry, given))
        return None if None in items else items
    return given if isinstance(given, Number | str) else None


@function
def _never_empty(_: Scope, x: Value, axis: int) -> bool:
    """Whether the axis is sure to have an element, as after a convolution or a pool."""
    return analysis.is_never_empty(x, x.dims[axis])


@function
def _broadcast(_: Scope, *shapes: Shape) -> Shape:
    """The shape that the shapes broadcast to."""
    return broadcast_shapes(shapes)


@function
def _broadcasts_to(_: Scope, shape: Shape, target: Shape) -> bool:
    """Whether broadcasting `shape` with `target` leaves `target` as it is."""
    pairs = zip(reversed(shape), reversed(target))
    return len(shape) <= len(target) and every(partial(equal, a, b) for a, b in pairs if a != 1)


@function
def _swapped(scope: Scope, rank: int, a: int, b: int) -> tuple:
    """The order of `rank` axes that exchanges `a` and `b`."""
    order = list(_range(scope, rank))
    order[a], order[b] = order[b], order[a]
    return tuple(order)


@function
def _subscripts(_: Scope, equation: str) -> tuple:
    """The labels of each operand of an `einsum`, then of its result, as lists of numbers."""
    terms = equation.replace("->", ",").split(",")
    if not all(term.isalpha() == bool(term) and len(set(term)) == len(term) for term in terms):
        raise Unknown(f"'{equation}' has an ellipsis or a diagonal")
    return tuple(tuple(map(ord, term)) for term in terms)


@function
def _input(scope: Scope, name: str, dtype: str, shape: tuple) -> Value:
    """A new input of the model; a string in `shape` names a new dynamic size. Also a pattern."""
    if not (isinstance(name, str) and name and dtype in dtypes.COMPUTABLE):
        raise TypeError("input takes a name, a dtype and a shape")
    known = {str(n): n for value in scope.builder.inputs.values() for n in value.dims}
    sizes = tuple(known.setdefault(n, dims.symbol(n)) if isinstance(n, str) else n for n in shape)
    if not is_of_kind(sizes, Kind.SIZES) or any(dims.bounds(size)[0] < 0 for size in sizes):
        raise TypeError("an input's shape is a list of sizes")
    if scope.builder.backend.name != "onnx" and str in map(type, shape):
        raise Refused("a program's new input can have only the dynamic sizes that it has already")
    return scope.builder.new_input(name, TensorType(dtype, sizes))


@function
def _output(_: Scope, name: str, x: Value) -> Output:
    """The tensor as an output of the model. Also a pattern."""
    if not (isinstance(name, str) and name and isinstance(x, Value)):
        raise TypeError("output takes a name and a tensor")
    return Output(name, x)


@function
def _transpose(scope: Scope, x: Value, a: int, b: int) -> Value:
    """A `permute` that exchanges two axes; also a pattern."""
    return call_operator(scope, "permute", (x, _swapped(scope, x.rank, a, b)), {})


@function
def _along(scope: Scope, vector: Any, axis: int, rank: int) -> Any:
    """A vector laid along one of `rank` axes, to be broadcast over the others."""
    if isinstance(vector, tuple):
        raise TypeError("along takes a tensor; make one of a list with cast([...], dtype)")
    if not isinstance(vector, Value):
        return vector
    check_length(rank)
    shape: list[Dim] = [1] * rank
    shape[axis] = _size(vector)
    return call_operator(scope, "reshape", (vector, tuple(shape)), {})


@function
def _stored_as(scope: Scope, c: Value, dtype: str) -> Value:
    """A constant that the file keeps in another dtype, and casts back as the model runs."""
    stored = call_operator(scope, "cast", (c, dtype), {})
    return stored if dtype == c.dtype else scope.builder.unfolded("cast", stored, c.dtype)
