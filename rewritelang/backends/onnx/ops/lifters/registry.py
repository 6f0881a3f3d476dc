"""Finds a node's lifter, and helps lifters to the values of their operands."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from rewritelang.backends.forms import registrar
from rewritelang.backends.onnx.model import Model
from rewritelang.backends.onnx.ops.dialect import need
from rewritelang.backends.onnx.ops.schemas import Signature
from rewritelang.backends.onnx.types.emptiness import Least, least_in, note_least
from rewritelang.ir import Dim, Graph, Node, Number, Shape, TensorType, Value, dims, dtypes
from rewritelang.ir.constant import to_number
from rewritelang.ir.ops import OPS, Op
from rewritelang.ir.ops.analysis import sizes_in


@dataclass(slots=True)
class NodeView:
    model: Model
    graph: Graph
    node: Node
    since: int  # the version of the operator

    @property
    def least(self) -> Least:
        return least_in(self.graph)

    def note_least(self, size: Dim, bound: int) -> None:
        """The node fails unless `size >= bound`, which tells something if it is the model's own."""
        if self.node.native is not None:
            note_least(self.least, size, bound)

    def correct_shape(self, shape: Shape) -> None:
        """For a node that onnxruntime runs on sizes for which the neutral operator is undefined."""
        self.node.outputs[0].learn_type(TensorType(None, shape))


Ints = tuple[int, ...]
_LIFTERS: dict[str, Callable[..., tuple]] = {}


def lift(model: Model, graph: Graph, node: Node) -> tuple[Op, tuple] | None:
    known, attrs, outputs = model.signature(node.kind), node.attrs, node.outputs
    if known is None or (found := _lifter_of(known)) is None:
        return None
    lifter, parameters, keywords = found
    if attrs:
        keywords = keywords | dict(attrs)
        if not parameters.issuperset(keywords):
            return None
    if not known.fits(node.inputs, attrs, len(outputs)):
        return None
    if len(outputs) > 1 and node.kind != "onnx.Split" and any(v.users for v in outputs[1:]):
        return None
    lifted = lifter(NodeView(model, graph, node, known.since), *node.inputs, **keywords)
    return OPS[lifted[0]], lifted[1:]


@cache
def _lifter_of(known: Signature) -> tuple[Callable[..., tuple], set[str], dict[str, Any]] | None:
    """With the names that it takes, and the defaults of those."""
    if (lifter := _LIFTERS.get(known.kind)) is None:
        return None
    parameters = set(inspect.signature(lifter).parameters)
    return lifter, parameters, {n: v for n, v in known.defaults.items() if n in parameters}


def lifts(*op_types: str) -> Callable[[Any], Any]:
    return registrar(_LIFTERS)(*(f"onnx.{op_type}" for op_type in op_types))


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


def result_shape(name: str, *args: Any) -> Any:
    return OPS[name].shape(*OPS[name].normalized(args))


def op_type_at(at: NodeView) -> str:
    return at.node.kind.removeprefix("onnx.")
