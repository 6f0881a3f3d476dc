"""Writes a case in the language's own notation."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rewritelang.ir import Graph, Number, Value, dtypes
from rewritelang.ir.backend import Backend
from rewritelang.ir.ops import REQUIRED
from rewritelang.lang.compile.rule import Rule

_LONGEST_RESULT = 400
_MOST_ELEMENTS = 1000


def data_text(data: Any) -> str:
    """Each number has the fewest digits that read back as the same one of its dtype."""
    if isinstance(data, np.ndarray) and not data.ndim:
        return str(data[()])
    if isinstance(data, np.ndarray | tuple):
        return f"[{', '.join(map(data_text, data))}]"
    if isinstance(data, str) and data not in dtypes.NAMED:
        return json.dumps(data)
    return str(data)


def type_text(array: np.ndarray) -> str:
    return f"{dtypes.from_numpy(array.dtype)}{list(array.shape)}"


def tensor_text(array: np.ndarray, value: Value | None = None) -> str:
    """As in an example line. `value` gives the names of dynamic sizes, and constness.

    Without one it is a result, which needn't read back, and is cut short. Data that would
    fill pages is left out, for `check` to draw again.
    """
    if value is None:
        elements = textwrap.shorten(data_text(array), _LONGEST_RESULT, placeholder=" ...")
        return f"{type_text(array)} = {elements}"
    static = all(isinstance(size, int) for size in value.dims)
    bits = {each.tobytes() for each in array.flat}
    const = "const " * bool(value.const)
    if array.size <= _MOST_ELEMENTS and not (static and len(bits) == 1):
        return f"{const}{value.type} = {data_text(array)}"
    return const + type_text(array) + f" = {data_text(array.flat[0])}" * (len(bits) == 1)


def example_line(
    rule: Rule, bindings: Mapping[str, Any], tensors: Mapping[str, str], opset: int | None
) -> str:
    """What a header variable can't say is left for `check` to find again."""
    parts = []
    for name, variable in rule.variables.items():
        bound = bindings.get(name)
        if isinstance(bound, Value):
            if bound.name in tensors:
                parts.append(f"{name}: {tensors[bound.name]}")
        elif isinstance(bound, tuple) and bound and isinstance(bound[0], Value):
            if all(isinstance(each, Value) and each.name in tensors for each in bound):
                parts.append(f"{name}: [{', '.join(tensors[each.name] for each in bound)}]")
        elif bound is None:
            parts += [f"{name} = None"] if variable.default else []
        elif is_literal(bound):
            parts.append(f"{name} = {data_text(bound)}")
    if opset is not None and "opset" not in rule.variables:
        parts.append(f"opset = {opset}")
    return f"example {', '.join(parts)}"


def is_literal(given: Any) -> bool:
    if isinstance(given, tuple):
        return all(map(is_literal, given))
    return isinstance(given, Number | str)


def graph_lines(backend: Backend, graph: Graph, natives: Collection[str] = ()) -> list[str]:
    """Calls have their neutral names, unless they have none or are among `natives`."""
    names: dict[Value, str] = {}

    def text(arg: Any) -> str:
        if isinstance(arg, tuple):
            return f"[{', '.join(map(text, arg))}]"
        if not isinstance(arg, Value):
            return data_text(arg)
        if arg.const is not None and not arg.name:
            return data_text(arg.const.array())
        return names.get(arg, arg.name)

    lines = []
    for node in graph.ordered():
        names.update({v: f"t{len(names) + i}" for i, v in enumerate(node.outputs)})
        if node.op is None or {*backend.native_names(node.kind)} & {*natives}:
            given, defaults = backend.native_call(node)
            args: list[str] = []
            for index, (name, arg) in enumerate(given.items()):
                if name not in defaults:
                    by_position = isinstance(arg, Value) and len(args) == index
                    args.append(text(arg) if by_position else f"{name}={text(arg)}")
            call = f"{node.kind}({', '.join(args)})"
        else:
            args = [
                text(arg) if param.default is REQUIRED else f"{param.name}={text(arg)}"
                for index, (param, arg) in enumerate(zip(node.op.params, node.args))
                if not node.op.is_default(node.args, index)
            ]
            call = f"{node.op.name}({', '.join(args)})"
        lines.append(f"{', '.join(map(text, node.outputs))} = {call}")
    return [*lines, f"return {', '.join(map(text, graph.outputs))}"]
