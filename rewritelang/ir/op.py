"""What an entry of the operator table holds."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from rewritelang.ir import dims, dtypes
from rewritelang.ir.constant import Constant
from rewritelang.ir.dims import Dim, Shape, Sym
from rewritelang.ir.traits import Trait
from rewritelang.ir.types import TensorType, Unknown

NUMERIC = dtypes.FLOATS + dtypes.INTEGERS
REQUIRED: Any = type("Required", (), {"__repr__": lambda _: "REQUIRED"})()
_demands: ContextVar[list[tuple[Dim, Dim]] | None] = ContextVar("demands", default=None)


class IllTyped(ValueError):
    """The arguments don't fit the operator."""


class Kind(enum.Enum):
    """What a parameter holds; the values are the names used in rule headers."""

    TENSOR = "tensor"
    TENSORS = "tensors"
    NUMBER = "number"
    INTEGER = "integer"
    INTS = "ints"
    AXIS = "axis"
    AXES = "axes"  # a set: kept sorted
    SIZE = "size"  # an integer that may be symbolic
    SIZES = "sizes"
    FLAG = "flag"
    STRING = "string"
    DTYPE = "dtype"

    __hash__ = object.__hash__  # an enum's own is written in Python


class Cost(enum.IntEnum):
    """Rough work per call, only ever compared to see whether a rewrite duplicates work."""

    SIZES = 0
    VIEW = 1
    PASS = 4
    PRODUCT = 100
    TWO_PRODUCTS = 200


class Param(NamedTuple):
    """A list's default may be one integer, which stands for that value in every place.

    A tensor shares the dtype of the others unless `accepts` lists dtypes of its own.
    """

    name: str
    kind: Kind = Kind.TENSOR
    default: Any = REQUIRED
    accepts: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Op:
    """A neutral operator. Every function below takes one argument for each parameter.

    `shape` gives the result's shape (a list of them if `multiple`) from normalized arguments. It
    raises `Unknown` for want of a rank and `IllTyped` for arguments that can't work.
    `normalize` gives equal calls equal arguments, beyond what the parameter kinds do by themselves.
    `reference` computes on arrays, and `symbolic` on object arrays of sizes.
    On arrays too: without `defined` a call has no result, without `specified` runtimes may differ
    on it, and `error_scale` is what a kernel's error is relative to, besides the result.
    """

    name: str
    doc: str
    params: tuple[Param, ...]
    shape: Callable[..., Any]
    reference: Callable[..., Any]
    accepts: tuple[str, ...] | None = None  # the dtypes it is defined for; None is all
    # None is that of its operands; a tuple has one for each result.
    dtype: str | Callable[..., str] | tuple[str | None, ...] | None = None
    normalize: Callable[..., tuple] | None = None
    symbolic: Callable[..., Any] | None = None
    defined: Callable[..., Any] | None = None
    specified: Callable[..., Any] | None = None
    error_scale: Callable[..., Any] | None = None
    bounds: tuple[float, float] | None = None  # of the result's elements
    integer_range: Callable[..., Any] | None = None  # likewise, from those of the operands
    traits: Trait = Trait.NONE
    cost: Cost = Cost.PASS
    commutative: bool = False
    associative: bool = False  # up to rounding
    elementwise: bool = False
    rearranges: bool = False  # every element of the result is an element of an operand
    multiple: bool = False

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def tensor_places(self) -> tuple[int, ...]:
        return tuple(i for i, param in enumerate(self.params) if param.kind is Kind.TENSOR)

    @cached_property
    def _list_and_axis_places(self) -> tuple[tuple[int, Kind | None], ...]:
        """Each with its kind if it holds axes."""
        return tuple(
            (index, param.kind if param.kind in (Kind.AXIS, Kind.AXES) else None)
            for index, param in enumerate(self.params)
            if param.kind in (Kind.TENSORS, Kind.INTS, Kind.AXIS, Kind.AXES, Kind.SIZES)
        )

    @cached_property
    def _operand_places(self) -> tuple[tuple[int, Param], ...]:
        kinds = (Kind.TENSOR, Kind.TENSORS)
        return tuple((i, param) for i, param in enumerate(self.params) if param.kind in kinds)

    def own_dtype(self, result: int = 0) -> str | Callable[..., str] | None:
        return self.dtype[result] if isinstance(self.dtype, tuple) else self.dtype

    def data_operands(self, args: Sequence[Any]) -> list[Any]:
        """The tensors that share a dtype: no indices, conditions or masks."""
        shared = (args[i] for i, param in self._operand_places if not param.accepts)
        return [value for arg in shared for value in listed(arg) if value is not None]

    def bind(self, positional: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        """One argument for each parameter, with defaults filled in."""
        if len(positional) == len(self.params) and not keywords:
            return list(positional)
        rest = self.params[len(positional) :]
        unused = dict(keywords)
        args = [*positional, *[unused.pop(param.name, param.default) for param in rest]]
        if unused:
            raise IllTyped(f"{self.name} has no free parameter '{min(unused)}'")
        if len(args) > len(self.params) or any(map(partial(operator.is_, REQUIRED), args)):
            raise IllTyped(f"{self.name} takes {', '.join(p.name for p in self.params)}")
        return args

    def normalized(self, args: Sequence[Any]) -> tuple:
        """Axes non-negative wherever the rank is known, lists as tuples, defaults spelt out."""
        if self._list_and_axis_places:
            args = list(args)
            for index, kind in self._list_and_axis_places:
                if isinstance(args[index], list):
                    args[index] = tuple(args[index])
                if kind is not None:
                    args[index] = _normalized_axes(args[index], kind, self.axis_range(args))
        return self.normalize(*args) if self.normalize else tuple(args)

    def axis_range(self, args: Sequence[Any]) -> int | None:
        """The rank that this call's axes count in."""
        first = args[0]
        if not isinstance(first, tuple | list):
            added = len(listed(args[1])) if self.name == "unsqueeze" else 0
            return None if first.shape is None else len(first.shape) + added
        return next((len(value.shape) for value in first if value.shape is not None), None)

    def is_default(self, args: Sequence[Any], index: int) -> bool:
        default, given = self.params[index].default, args[index]
        if default is REQUIRED or self.params[index].kind is Kind.TENSOR:
            return given is default
        try:
            expected = self.normalized([*args[:index], default, *args[index + 1 :]])[index]
        except (Unknown, IllTyped):
            return False
        if isinstance(given, float) and isinstance(expected, float):
            return same_in_float32(given, expected)
        return bool(given == expected)

    def result_types(self, args: Sequence[Any]) -> list[TensorType]:
        dtype = self._operand_dtype(args)
        if callable(self.dtype):
            dtype = self.dtype(*args)
        try:
            shape = self.shape(*args)
        except Unknown:
            if self.multiple:
                raise
            shape = None
        shapes = shape if self.multiple else [shape]
        for one in shapes:
            for size in one or ():
                if not isinstance(size, Sym) and size >= 2**63:
                    raise IllTyped("a size doesn't fit 64 bits")
        return [TensorType(self._dtype_of(i, dtype), one) for i, one in enumerate(shapes)]

    def _dtype_of(self, result: int, otherwise: Any) -> Any:
        return own if isinstance(own := self.own_dtype(result), str) else otherwise

    def demands(self, args: Sequence[Any]) -> list[tuple[Dim, Dim]]:
        """The pairs of sizes that have to be equal for the call to run, or else to broadcast."""
        pairs: list[tuple[Dim, Dim]] = []
        token = _demands.set(pairs)
        with suppress(Unknown, IllTyped):
            self.shape(*self.normalized(args))
        _demands.reset(token)
        return pairs

    def _operand_dtype(self, args: Sequence[Any]) -> str | None:
        """The dtype that the operands share. Neutral operators never promote."""
        shared: set[str | None] = set()
        for index, param in self._operand_places:
            arg = args[index]
            if arg is None:
                continue
            if isinstance(arg, tuple):
                shared.update([value.dtype for value in arg])
            elif not param.accepts:
                shared.add(arg.dtype)
            elif arg.dtype is not None and arg.dtype not in param.accepts:
                raise IllTyped(f"{self.name} takes no {arg.dtype} as '{param.name}'")
        if len(shared) != 1:
            if len(shared - {None}) > 1:
                raise IllTyped(f"{self.name} mixes {' and '.join(sorted(filter(None, shared)))}")
            return None
        dtype = shared.pop()
        if dtype and self.accepts and dtype not in self.accepts:
            raise IllTyped(f"{self.name} isn't defined for {dtype}")
        return dtype

    def compute(self, args: Sequence[Any], dtype: str) -> list[np.ndarray]:
        """The results for arguments whose tensors are `Constant`s and whose sizes are static."""

        def data(arg: Constant) -> np.ndarray:
            # Both runtimes do half-precision arithmetic in float32, and round once.
            widen = arg.dtype in ("f16", "bf16") and not self.rearranges
            return arg.array().astype(np.float32) if widen else arg.array()

        with np.errstate(all="ignore"):
            results = self.reference(*mapped(data, Constant, tuple(args)))
            return [
                np.asarray(result).astype(dtypes.to_numpy(self._dtype_of(i, dtype)), copy=False)
                for i, result in enumerate(results if self.multiple else [results])
            ]


def mapped(function: Callable[[Any], Any], kind: type, arg: Any) -> Any:
    """Arguments, with the function applied to each of this type, also within lists."""
    if isinstance(arg, tuple):
        return tuple(mapped(function, kind, each) for each in arg)
    return function(arg) if isinstance(arg, kind) else arg


def has_symbolic_parameter(args: Sequence[Any]) -> bool:
    return any(
        isinstance(arg, Sym) or (isinstance(arg, tuple) and has_symbolic_parameter(arg))
        for arg in args
    )


def same_in_float32(a: float, b: float) -> bool:
    """ONNX stores parameters in float32, so 1e-5 comes back as a neighbour of 1e-5."""
    return a == b or (math.isclose(a, b, rel_tol=1e-6) and np.float32(a) == np.float32(b))


def require(condition: object, message: str) -> None:
    """Unknown (None) passes: the model is taken to be one that runs."""
    if condition is not None and not condition:
        raise IllTyped(message)


def require_equal(a: Dim, b: Dim, message: str) -> None:
    require(dims.equal(a, b), message)
    note_demand(a, b)


def note_demand(a: Dim, b: Dim) -> None:
    if (pairs := _demands.get()) is not None and a != b:
        pairs.append((a, b))


def same_shape(x: Any, *_: Any) -> Shape | None:
    return x.shape


def normalized_axis(axis: int, rank: int | None) -> int:
    if rank is None:
        return axis
    if not -rank <= axis < rank:
        raise IllTyped(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def listed(axes: Any) -> Sequence[Any]:
    """One axis, or several, as several."""
    return axes if isinstance(axes, tuple | list | range) else (axes,)


@lru_cache(maxsize=1 << 10, typed=True)
def _normalized_axes(given: Any, kind: Kind, rank: int | None) -> Any:
    if kind is Kind.AXIS:
        return None if given is None else normalized_axis(given, rank)
    if given is None:
        return None if rank is None else tuple(range(rank))
    axes = tuple(sorted(normalized_axis(axis, rank) for axis in listed(given)))
    require(len(set(axes)) == len(axes), "an axis is named twice")
    return axes
