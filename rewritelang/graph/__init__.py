"""Graphs, values, constants and symbolic sizes, free of any backend."""

from rewritelang.graph.constant import Constant, Number
from rewritelang.graph.core import (
    Effect,
    Graph,
    Node,
    Refused,
    TensorType,
    Unknown,
    Value,
    depends_on,
    in_running_order,
)
from rewritelang.graph.dims import Dim, Shape, Sym

__all__ = [
    "Constant",
    "Dim",
    "Effect",
    "Graph",
    "Node",
    "Number",
    "Refused",
    "Shape",
    "Sym",
    "TensorType",
    "Unknown",
    "Value",
    "depends_on",
    "in_running_order",
]
