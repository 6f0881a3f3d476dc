"""Finds a node's reader, and helps readers to the values of their operands."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from rewritelang.backends.onnx.dialect import need
from rewritelang.backends.onnx.model import Model
from rewritelang.graph import Graph, Node, Number, Shape, Value, dims, dtypes
from rewritelang.graph.constant import to_number
from rewritelang.ops import OPS, Op
from rewritelang.ops.facts import sizes_in


class Site(NamedTuple):
    model: Model
    graph: Graph
    node: Node
    since: int  # the version of the operator


Ints = tuple[int, ...]
_READERS: dict[str, tuple[Callable[..., tuple], frozenset[str]]] = {}


def read(model: Model, graph: Graph, node: Node) -> tuple[Op, tuple] | None:
    known = model.signature(node.kind)
    if node.kind not in _READERS or known is None:
        return None
    reader, parameters = _READERS[node.kind]
    keywords = dict(node.attrs)
    if not parameters.issuperset(keywords):
        return None
    if not known.fits(node.inputs, node.attrs, len(node.outputs)):
        return None
    if node.kind != "onnx.Split" and any(value.readers for value in node.outputs[1:]):
        return None
    for name, default in known.defaults.items():
        if name in parameters:
            keywords.setdefault(name, default)
    name, *args = reader(Site(model, graph, node, known.since), *node.inputs, **keywords)
    return OPS[name], tuple(args)


def reads(*op_types: str) -> Callable[[Any], Any]:
    def register(reader: Any) -> Any:
        for op_type in op_types:
            _READERS[f"onnx.{op_type}"] = reader, frozenset(inspect.signature(reader).parameters)
        return reader

    return register


def sizes(given: Value | Ints) -> Shape:
    if not isinstance(given, Value):
        return given
    need(given.rank <= 1)
    return sizes_in(given)


def ints(given: Value | Ints) -> Any:
    found = sizes(given)
    need(dims.is_static(found))
    return found


def only(found: Shape) -> Any:
    need(len(found) == 1)
    return found[0]


def number_in(given: Value | Number) -> Number:
    if not isinstance(given, Value):
        return given
    constant: Any = given.const
    need(constant is not None and constant.size == 1 and constant.dtype in dtypes.COMPUTABLE)
    return to_number(constant.array().flat[0])


def op_type_at(at: Site) -> str:
    return at.node.kind.removeprefix("onnx.")
