"""What the lifters and emitters of both backends have in common."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

OPEN_END = 2**63 - 1  # a slice's bound that stands for the end of the axis


def registrar(table: dict[str, Any]) -> Callable[..., Callable[[Any], Any]]:
    """Gives a decorator that enters a function in the table under some names."""

    def under(*names: str) -> Callable[[Any], Any]:
        def enter(function: Any) -> Any:
            table.update(dict.fromkeys(names, function))
            return function

        return enter

    return under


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
