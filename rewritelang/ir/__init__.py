"""The intermediate representation: graphs, operators, and what a backend has to provide."""

from rewritelang.ir.constant import Constant, Number
from rewritelang.ir.dims import Dim, Shape, Sym
from rewritelang.ir.graph import (
    Effect,
    Graph,
    Node,
    Value,
    depends_on,
    in_running_order,
    tensors_in,
)
from rewritelang.ir.types import Refused, TensorType, Unknown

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
    "tensors_in",
]
