"""The bounds that the user gives the dynamic sizes of a model's inputs."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx import GraphModule

from rewritelang.errors import InputError, suggestion
from rewritelang.ir import Dim, Sym, Value, dims

Bounds = Mapping[str, tuple[int, int]]  # inclusive, by the name of a symbol


def resolve(inputs: Sequence[Value], given: Mapping[str, tuple[int, int | None]]) -> Bounds:
    """`given` names a size by its symbol or as `INPUT:AXIS`. The result is within its range."""
    sizes: dict[str, Dim] = {
        f"{value.name}:{axis}": size for value in inputs for axis, size in enumerate(_sizes(value))
    }
    symbols = {str(each): each for size in sizes.values() for each in dims.symbols_in(size)}
    sizes |= symbols
    bounds: dict[str, tuple[int, int]] = {}
    for name, (low, high) in given.items():
        if name not in sizes:
            listed = f"; there are {', '.join(symbols)}" if symbols else ""
            hint = suggestion(name, sizes, 3) or listed
            raise InputError(f"no input has a dynamic size '{name}'{hint}")
        size = sizes[name]
        if isinstance(size, Sym) and str(size) not in symbols:
            parts = " and ".join(map(str, dims.symbols_in(size)))
            raise InputError(f"'{name}' is {size}; bound {parts} instead")
        least, most = bounds.get(str(size), dims.bounds(size))
        narrowed = max(least, low), min(most, math.inf if high is None else high)
        if narrowed[0] > narrowed[1]:
            raise InputError(f"the bounds of '{name}' lie outside its range, {least}..{most}")
        if isinstance(size, Sym):
            bounds[str(size)] = int(narrowed[0]), int(min(narrowed[1], dims.LARGEST_SIZE))
    return bounds


def admits(value: Value, array: np.ndarray) -> bool:
    """Whether each of the array's sizes is within the bounds of the input's."""
    actual = array.shape if value.is_tensor else array.flat
    ranges = map(dims.bounds, _sizes(value))
    return all(low <= size <= high for size, (low, high) in zip(actual, ranges))


def narrowed_ranges(
    ranges: Mapping[Any, Any], bounds: Bounds, module: GraphModule
) -> dict[Any, Any]:
    """A program's range constraints under the bounds, also those of derived sizes.

    Each still covers the size that the module was exported with, or torch couldn't load the file.
    """
    from torch._guards import detect_fake_mode
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    narrowed = dict(ranges)
    for symbol in (each for size in ranges for each in size.free_symbols if str(each) in bounds):
        mode: Any = detect_fake_mode([node.meta.get("val") for node in module.graph.nodes])
        ends = *bounds[str(symbol)], int(mode.shape_env.backed_var_to_val[symbol])
        low, high = min(ends), max(ends)
        narrowed[symbol] = ValueRanges(low, high if high < dims.LARGEST_SIZE else int_oo)
    for size in ranges:
        if not size.is_Symbol and any(str(each) in bounds for each in size.free_symbols):
            narrowed[size] = bound_sympy(size, narrowed)
    return narrowed


def assert_bounds(graph: fx.Graph, bounds: Bounds) -> None:
    """Adds a runtime check for each bound that `narrowed_ranges` has to widen."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    unchecked = dict(bounds)

    def call(target: Any, *args: Any, value: Any) -> fx.Node:
        with graph.inserting_before(first):
            node = graph.call_function(target, args)
        node.meta["val"] = value
        return node

    for given in graph.find_nodes(op="placeholder"):
        value = given.meta.get("val")
        is_tensor = isinstance(value, torch.Tensor)
        for axis, size in enumerate(value.shape if is_tensor else [value]):
            if not isinstance(size, torch.SymInt) or str(size) not in unchecked:
                continue
            low, high = unchecked.pop(str(size))
            if not low <= size.node.hint <= high:
                length = (
                    call(torch.ops.aten.sym_size.int, given, axis, value=size)
                    if is_tensor
                    else given
                )
                test, end = (operator.ge, low) if size.node.hint < low else (operator.le, high)
                holds = call(test, length, end, value=test(size, end))
                message = f"the program was rewritten for {size} in {low}..{high}"
                call(torch.ops.aten._assert_scalar.default, holds, message, value=None)


def _sizes(value: Value) -> Sequence[Dim]:
    """A tensor's shape, or an integer argument itself."""
    return (value.shape or ()) if value.contents is None else list(value.contents.flat)
