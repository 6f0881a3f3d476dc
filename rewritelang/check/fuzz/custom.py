"""Operators that only the user knows how to run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rewritelang.ir import Node, Value
from rewritelang.ir.backend import Backend
from rewritelang.ir.semantics import CannotRun

# By the name that rules use. Operands come by position as arrays, and attributes by keyword.
Operators = Mapping[str, Callable[..., Any]]


def implementation(backend: Backend, node: Node, operators: Operators) -> Callable | None:
    names = backend.native_names(node.kind) if operators else ()
    return next((operators[name] for name in names if name in operators), None)


def call_custom(
    backend: Backend, node: Node, function: Callable, array_of: Callable[[Value], np.ndarray]
) -> Sequence[np.ndarray]:
    values = backend.native_call(node).values
    operands = [None if value is None else array_of(value).copy() for value in node.inputs]
    attributes = {k: v for k, v in values.items() if v is not None and not isinstance(v, Value)}
    try:
        with np.errstate(all="ignore"):
            results = function(*operands, **attributes)
    except Exception as failure:  # the user's code may raise anything
        raise CannotRun(f"the function for {node.kind} raised {failure!r}") from None
    return [np.asarray(each) for each in (results if isinstance(results, tuple) else [results])]
