"""What the lifters and emitters of both backends have in common."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from rewritelang.ir import Value
from rewritelang.ir.builder import Builder
from rewritelang.ir.ops.analysis import value_range
from rewritelang.ir.traits import Trait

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
