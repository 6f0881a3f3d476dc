"""Tells torch of declared operators that no imported library has defined."""

from __future__ import annotations

import json
from collections.abc import Iterable

import torch

from rewritelang.backends.fx.ops.calls import overloads
from rewritelang.ir.ops import Kind
from rewritelang.lang.compile.declarations import Declared
from rewritelang.lang.syntax import tree

_TYPES = {
    Kind.TENSOR: "Tensor", Kind.TENSORS: "Tensor[]", Kind.NUMBER: "float", Kind.INTEGER: "int",
    Kind.AXIS: "int", Kind.SIZE: "SymInt", Kind.INTS: "int[]", Kind.AXES: "int[]",
    Kind.SIZES: "SymInt[]", Kind.FLAG: "bool", Kind.STRING: "str", Kind.DTYPE: "ScalarType",
}  # fmt: skip


def define_missing(operators: Iterable[Declared]) -> None:
    """Each gets a schema and no kernel. That lasts, so it is only for a process of our own."""
    for declared in operators:
        name = declared.definition.name.id
        namespace, *stem = name.split(".")
        words = [name, *declared.kinds]
        is_torch_name = len(stem) == 1 and namespace not in ("aten", "onnx", "prim")
        if is_torch_name and all(map(str.isascii, words)) and not overloads(name):
            results = ", ".join(["Tensor"] * len(declared.results))
            torch.library.define(f"{namespace}::{stem[0]}", f"({_header(declared)}) -> ({results})")


def _header(declared: Declared) -> str:
    """A saved program leaves out an argument that is at its default, so the schema needs them."""
    parts: list[str] = []
    may_omit = True  # only at the end of the list
    for name, kind in reversed(declared.kinds.items()):
        default = _default_text(kind, declared.defaults[name]) if name in declared.defaults else ""
        may_omit &= bool(default)
        parts.append(f"{_TYPES[kind]}{'?' * (default == 'None')} {name}{f'={default}' * may_omit}")
    return ", ".join(reversed(parts))


def _default_text(kind: Kind, default: tree.Expr) -> str:
    if kind is Kind.TENSOR:
        return "None"
    if isinstance(default, tree.ListOf):
        items = [_default_text(Kind.INTEGER, item) for item in default.items]
        return f"[{', '.join(items)}]" if all(items) else ""
    if not isinstance(default, tree.Literal):
        return ""
    if isinstance(default.value, str):
        return json.dumps(default.value) if default.value.isascii() else ""
    if default.value is None:
        return "None"
    return repr({Kind.NUMBER: float, Kind.FLAG: bool}.get(kind, int)(default.value))
