"""What the lifters and emitters of both backends have in common."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from rewritelang.ir import Dim, Shape, Value, dims
from rewritelang.ir.builder import Builder
from rewritelang.ir.ops.analysis import value_range
from rewritelang.ir.ops.indexing import taken_shape
from rewritelang.ir.ops.layout import with_size
from rewritelang.ir.traits import Trait
from rewritelang.ir.types import need

OPEN_END = 2**63 - 1  # a slice's bound that stands for the end of the axis
_MILD_MASK = -64  # added to a float16 score, it leaves four binary places
_SOUNDS_QUANTIZING = re.compile(
    r"(?<!de)quantize(?!d)|(quantized|qlinear).*dynamic|fake_quant|quantized_linear", re.IGNORECASE
)


def guessed_traits(name: str) -> Trait:
    """For a custom operator, which no table can list. A wrong guess only holds rules back."""
    return Trait.QUANTIZES if _SOUNDS_QUANTIZING.search(name) else Trait.NONE


def registrar(table: dict[str, Any]) -> Callable[..., Callable[[Any], Any]]:
    """Gives a decorator that enters a function in the table under some names."""

    def under(*names: str) -> Callable[[Any], Any]:
        def enter(function: Any) -> Any:
            table.update(dict.fromkeys(names, function))
            return function

        return enter

    return under


def import_submodules(package: str, path: Iterable[str]) -> None:
    """So that they register what they define."""
    for module in iter_modules(path):
        import_module(f"{package}.{module.name}")


def is_plain_equation(equation: str) -> bool:
    """Whether NumPy, ONNX and torch read it alike: the output names its own letters once each."""
    term = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
    equation = equation.replace(" ", "")
    given, arrow, wanted = equation.partition("->")
    letters = wanted.replace("...", ".")
    return (
        bool(re.fullmatch(rf"{term}(,{term})*(->{term})?", equation))
        and len(set(letters)) == len(letters)
        and set(letters) <= set(given)
        and ("." in wanted or "." not in given if arrow else given.islower())
    )


def is_fusing(builder: Builder, name: str) -> bool:
    """Whether the operator replaces separate steps, whose results its kernel has to match."""
    return bool(builder.matched) and not any(n.op and n.op.name == name for n in builder.matched)


def may_absorb_scores(mask: Value) -> bool:
    """Whether a whole row of the mask may be so low that adding it rounds attention's scores."""
    if mask.dtype == "f16" and mask.const is not None:
        return bool((mask.const.array() < _MILD_MASK).all(-1).any())
    return mask.dtype == "f16" and value_range(mask)[0] < _MILD_MASK


def put_as_scatter(builder: Builder, x: Value, indices: Value, updates: Value, *rest: Any) -> Value:
    """With an index for each element that is updated."""
    axis, reduce = rest
    count = dims.product(indices.dims)
    shape = with_size(x.dims, axis, count)
    if updates.rank:
        updates = broadcast(builder, updates, taken_shape(x, indices, axis))
        updates = updates if updates.dims == shape else builder.apply("reshape", updates, shape)
    indices = builder.apply("reshape", indices, with_size((1,) * x.rank, axis, count))
    return builder.apply("scatter", x, broadcast(builder, indices, shape), updates, axis, reduce)


def broadcast(builder: Builder, x: Value, shape: Shape) -> Value:
    return x if x.dims == shape else builder.apply("expand", x, shape)


def whole_factors(x: Value, sizes: Shape) -> list[float] | None:
    """By which the axes after the channels grow to these sizes, if all are integers."""
    factors = [dims.exact_quotient(new, old) for old, new in zip(x.dims[2:], sizes)]
    return [float(n) for n in factors] if set(map(type, factors)) == {int} else None  # type: ignore[arg-type]


def scaled(size: Dim, factor: float) -> Dim:
    """If that is a whole size, so that the factor is the quotient of the two."""
    need(0 < factor < dims.LARGEST_SIZE)
    above, below = float(factor).as_integer_ratio()
    found: Any = dims.exact_quotient(size * above, below)
    need(found is not None)
    return found
