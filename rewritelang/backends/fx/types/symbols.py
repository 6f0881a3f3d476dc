"""Symbolic sizes and fake tensors, between torch and the graph."""

from __future__ import annotations

import logging
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._mode_utils import no_dispatch

from rewritelang.backends.fx.ops.calls import Call
from rewritelang.backends.fx.types.bounds import Bounds
from rewritelang.backends.fx.types.tensors import dtype_name, torch_dtype
from rewritelang.ir import Dim, Shape, Sym, Unknown, Value, dims

_FROM_SYMPY: dict[str, Callable[[Any, Any], Dim]] = {
    "Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv, "Mod": operator.mod, "PythonMod": operator.mod,
    "Max": dims.maximum, "Min": dims.minimum,
}  # fmt: skip
_FROM_ATOM = {"floordiv": operator.floordiv, "min": torch.sym_min, "max": torch.sym_max}
SIZE_ARITHMETIC: dict[Any, Callable[[Any, Any], Dim]] = {
    **{f: f for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)},
    torch.sym_min: dims.minimum,
    torch.sym_max: dims.maximum,
}


def hold_sizes(value: Value, sizes: Dim | Sequence[Dim]) -> None:
    """Make the value a Python integer, or a tuple of them."""
    value.contents = np.array(sizes, object)
    value.is_tensor, value.dtype, value.shape = False, "i64", value.contents.shape


def build_size(size: Dim, known: Callable[[Sym], Any], apply: Callable[..., Any]) -> Any:
    """Compute a size with `apply(function, a, b)` from those for which `known` has an answer."""
    if not isinstance(size, Sym):
        return size
    if (found := known(size)) is not None:
        return found

    def combine(function: Any, parts: Sequence[Dim]) -> Any:
        built = [build_size(part, known, apply) for part in parts]
        return reduce(lambda a, b: apply(function, a, b), built)

    if atom := size.atom:
        if atom.kind not in _FROM_ATOM:
            raise Unknown(f"the size {size} can't be had here")
        return combine(_FROM_ATOM[atom.kind], atom.operands)
    terms = [([*map(dims.from_atom, atoms)], factor) for atoms, factor in reversed(size.terms)]
    if len(terms) > 1:
        return combine(operator.add, [dims.product([*parts, factor]) for parts, factor in terms])
    parts, factor = terms[0]
    return combine(operator.mul, parts if factor == 1 else [*parts, factor])


class Symbols:
    """One model's sizes. Where it has no fake mode, one is made when it is first needed.

    Its callers hold `exclusive`.
    """

    def __init__(self, ranges: Mapping[Any, Any], bounds: Bounds) -> None:
        self.ranges = dict(ranges)
        self._bounds = bounds
        self._mode: Any = None
        self._owns_mode = False
        self._dims: dict[Any, Dim] = {}
        self._symints: dict[Dim, Any] = {}
        self._fakes: dict[Any, torch.Tensor] = {}

    def describe(self, value: Value, example: Any) -> None:
        """Give a value the type of a fake tensor or symbolic number."""
        if isinstance(example, torch.Tensor):
            self._mode = self._mode or getattr(example, "fake_mode", None)
            value.dtype = dtype_name(example.dtype)
            if example.layout == torch.strided and not example.is_nested:
                value.shape = tuple(map(self._dim, example.shape))
        elif isinstance(example, torch.SymInt):
            hold_sizes(value, self._dim(example))
        else:
            value.is_tensor = False

    def free_shape(self, name: str, rank: int) -> Shape:
        """New sizes for a value of a traced module."""
        return tuple(self._bounded(f"{name}_{axis}", 0, dims.LARGEST_SIZE) for axis in range(rank))

    def fake(self, value: Value, device: torch.device, order: tuple[int, ...] = ()) -> Any:
        """A dense fake tensor of the value's type, or its symbolic integer.

        `order` is that of its axes in memory, if it isn't contiguous.
        """
        if not value.is_tensor:
            if value.contents is None or value.contents.ndim:
                raise Unknown("a value is neither a tensor nor a size")
            return self.symint(value.contents.item())
        key = (value.dtype, value.dims, device, order)
        if key not in self._fakes:
            if (dtype := torch_dtype(value.dtype or "")) is None:
                raise Unknown(f"the dtype of {value.name or 'a value'} is unknown")
            sizes = [self.symint(size) for size in value.dims]
            axes = order or range(len(sizes))
            inner = (axes[axes.index(axis) + 1 :] for axis in range(len(sizes)))
            strides = [math.prod(sizes[axis] for axis in each) for each in inner]
            with self.faking() as mode, no_dispatch():  # through the mode it takes far longer
                try:
                    meta = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
                except RuntimeError as failure:  # such as `6 - n`, at the example's value of `n`
                    raise Unknown(str(failure)) from None
                self._fakes[key] = mode.fake_tensor_converter.from_meta_and_device(
                    mode, meta, device
                )
        return self._fakes[key]

    def run(self, call: Call, operands: Sequence[Any]) -> Any:
        """An operator's result on fake operands."""
        assert call.schema is not None
        args, kwargs = call.schema.spelled(call.filled(operands)[0])
        log = logging.getLogger("torch._subclasses.fake_tensor")  # prints a traceback on failure
        was_disabled, log.disabled = log.disabled, True
        # Some C++ kernels, such as `permute_copy`, take a symbolic size for its example's value.
        is_dynamic = any(getattr(x, "_has_symbolic_sizes_strides", False) for x in operands)
        try:
            with self.faking(), enable_python_dispatcher() if is_dynamic else nullcontext():
                return call.target(*args, **kwargs)
        except Exception as failure:  # a fake kernel may raise anything
            raise Unknown(f"{call.target}: {str(failure).splitlines()[0]}") from None
        finally:
            log.disabled = was_disabled

    def symint(self, size: Dim) -> Any:
        return build_size(size, self._known_symint, lambda function, a, b: function(a, b))

    @contextmanager
    def faking(self) -> Iterator[Any]:
        """The shape environment belongs to the caller's model, which must gain no guards."""
        mode = self.fake_mode()
        if (env := mode.shape_env) is None:
            with mode:
                yield mode
        else:
            with mode, env.suppress_guards(), env.ignore_fresh_unbacked_symbols():
                yield mode

    def fake_mode(self) -> Any:
        if self._mode is None:
            from torch._subclasses import FakeTensorMode
            from torch.fx.experimental.symbolic_shapes import ShapeEnv

            self._mode, self._owns_mode = FakeTensorMode(shape_env=ShapeEnv()), True
        return self._mode

    def _known_symint(self, size: Sym) -> Any:
        if size not in self._symints and size.atom and size.atom.kind not in _FROM_ATOM:
            env = self.fake_mode().shape_env
            if self._owns_mode:
                self._symints[size] = self._new_symint(env, size)
        return self._symints.get(size)

    def _new_symint(self, env: Any, size: Sym) -> Any:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic
        from torch.utils._sympy.numbers import int_oo
        from torch.utils._sympy.value_ranges import ValueRanges

        low, high = int(max(size.low, 0)), size.high
        hint = int(max(min(max(low, 7), high), 2))  # torch takes 0 and 1 for static sizes
        source = ConstantSource(f"size{len(self._symints)}")
        symbol = env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        self._dims[symbol] = size
        self.ranges[symbol] = ValueRanges(low, high if high < dims.LARGEST_SIZE else int_oo)
        return env.create_symintnode(symbol, hint=hint)

    def _dim(self, size: Any) -> Dim:
        if isinstance(size, int):
            return size
        node = size.node
        if (dim := self._dims.get(node._expr)) is None:
            dim = self._dims[node._expr] = self._converted(node.expr, node.shape_env)
        self._symints.setdefault(dim, size)
        return dim

    def _converted(self, expr: Any, env: Any) -> Dim:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._dims:
            function, args = _FROM_SYMPY.get(type(expr).__name__), expr.args
            if expr.is_Pow and args[1].is_Integer and args[1] > 0:
                function, args = operator.mul, args[:1] * int(args[1])
            if function and all(arg.is_integer for arg in args):
                self._dims[expr] = reduce(function, [self._converted(arg, env) for arg in args])
            else:
                self._dims[expr] = self._symbol(expr, env)
        return self._dims[expr]

    def _symbol(self, expr: Any, env: Any) -> Dim:
        limits = self.ranges.get(expr) or env.bound_sympy(expr)
        low, high = (int(e) if e.is_Integer else float(e) for e in (limits.lower, limits.upper))
        if low == 2:
            low = 0  # torch reasons as if sizes were at least 2, yet lets programs run below that
        if low >= 0 and expr.is_Symbol and not env.is_unbacked_symint(expr):
            high = min(high, dims.LARGEST_SIZE)
        symbol = self._bounded(str(expr), low, high)
        if expr.is_Symbol:
            hint = env.backed_var_to_val.get(expr)
            self._symints[symbol] = env.create_symintnode(expr, hint=hint and int(hint))
        return symbol

    def _bounded(self, name: str, low: float, high: float) -> Dim:
        """A new symbol within the user's bounds, or the number that they pin it to."""
        given = self._bounds.get(name)
        return (
            given[0] if given and given[0] == given[1] else dims.symbol(name, *given or (low, high))
        )
