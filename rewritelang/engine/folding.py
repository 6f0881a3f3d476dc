"""Computing on constants, and the limit on how much that may enlarge a model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rewritelang.graph import Constant, Node, TensorType, Unknown, Value, dims, dtypes
from rewritelang.graph.constant import KEPT_BYTES
from rewritelang.ops import Op, tensors_in
from rewritelang.ops.definition import has_symbolic_parameter

# A constant this small takes about as much room as the node that it replaces.
FREE_BYTES = 256
LEAST_ALLOWANCE = 8 << 10
ALLOWANCE_SHARE = 0.005
LARGEST_FOLD = 2 << 30
# A large constant is computed when it is written; a longer recipe is run at once instead.
_LONGEST_RECIPE = 24


class Allowance:
    """How many bytes of constants the model may still gain."""

    def __init__(self, weight_bytes: int) -> None:
        self.left = max(LEAST_ALLOWANCE, int(weight_bytes * ALLOWANCE_SHARE))

    def spend(self, gained: Iterable[int], freed: Iterable[int]) -> bool:
        """What is freed comes back, but each step of a chain of folds has to fit."""
        growth = _counted(gained) - _counted(freed)
        if growth > self.left:
            return False
        self.left -= growth
        return True


def _counted(sizes: Iterable[int]) -> int:
    return sum(size for size in sizes if size > FREE_BYTES)


def static_bytes(result: TensorType) -> int | None:
    """The size of a result that can be stored as a constant."""
    if result.dtype not in dtypes.COMPUTABLE or result.shape is None:
        return None
    size = dims.product(result.shape) * dtypes.item_size(result.dtype)
    return size if isinstance(size, int) and dims.is_static(result.shape) else None


def is_computable(args: Sequence[Any], results: Sequence[TensorType]) -> bool:
    for value in tensors_in(args):
        if value.const is None or value.dtype not in dtypes.COMPUTABLE:
            return False
    return not has_symbolic_parameter(args) and all(
        (size := static_bytes(each)) is not None and size <= LARGEST_FOLD for each in results
    )


def inflates(args: Sequence[Any], results: Sequence[TensorType]) -> bool:
    """Whether a replacement is better off keeping this call than storing its results."""
    given = sum(value.const.nbytes for value in tensors_in(args) if value.const)
    return sum(static_bytes(each) or 0 for each in results) > max(LEAST_ALLOWANCE, 4 * given)


def compute(op: Op, args: Sequence[Any], results: Sequence[TensorType]) -> list[Constant] | None:
    """The results of a call that `is_computable`; None if it would fail at run time too."""

    def unwrap(arg: Any) -> Any:
        if isinstance(arg, tuple):
            return tuple(map(unwrap, arg))
        return arg.const if isinstance(arg, Value) else arg

    dtype: Any = results[0].dtype
    run = partial(op.compute, unwrap(tuple(args)), dtype)
    sources = unwrap(tuple(tensors_in(args)))
    large = sum(static_bytes(each) or 0 for each in results) > KEPT_BYTES
    if large and op.name not in _MAY_FAIL and _recipe_length(sources) < _LONGEST_RECIPE:
        shapes: Any = [each.shape for each in results]
        return [
            Constant(dtype, shape, partial(_nth, run, index), sources=sources)
            for index, shape in enumerate(shapes)
        ]
    try:
        if op.name in _DIVISIONS and dtype in dtypes.INTEGERS and not sources[1].array().all():
            return None
        if op.name in _UNSPECIFIED_AT_EDGES and _is_edge_case(op, sources[0].array()):
            return None
        return [Constant.of(array) for array in run()]
    except (Unknown, IndexError, ValueError, OverflowError):
        return None


def known_contents(node: Node) -> list[Constant] | None:
    """The outputs of a node whose symbolic elements all turned out to be numbers."""
    constants = []
    for value in node.outputs:
        if value.contents is None or not value.is_tensor or not dims.is_static(value.contents.flat):
            return None
        assert value.dtype is not None
        try:
            constants.append(Constant.of(value.contents.astype(dtypes.to_numpy(value.dtype))))
        except OverflowError:
            return None
    return constants


_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_UNSPECIFIED_AT_EDGES = ("amax", "amin", "argmax", "argmin", "max_pool", "mean")
_MAY_FAIL = ("take", "take_along_axis", "pad", "pow", *_UNSPECIFIED_AT_EDGES)


def _is_edge_case(op: Op, x: np.ndarray) -> bool:
    """onnxruntime skips some NaNs, pools minus infinity to a finite number, and averages no
    elements to 0. Folding would change what the model gives."""
    if op.name == "mean":
        return not x.size
    return bool((~np.isfinite(x) if op.name == "max_pool" else np.isnan(x)).any())


def _nth(run: Any, index: int) -> np.ndarray:
    return run()[index]


def _recipe_length(sources: Iterable[Constant]) -> int:
    return sum(1 + _recipe_length(source.sources) for source in sources)
