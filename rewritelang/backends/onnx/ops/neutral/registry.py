"""Finds a node's lifter and an operator's emitter, and helps both to their operands."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from rewritelang.backends.forms import registrar
from rewritelang.backends.onnx.model import Model
from rewritelang.backends.onnx.ops.emission import Emission
from rewritelang.backends.onnx.ops.schemas import Signature
from rewritelang.backends.onnx.types.emptiness import Least, least_in, note_least
from rewritelang.ir import Dim, Graph, Node, Number, Refused, Shape, TensorType, Value, dims, dtypes
from rewritelang.ir.constant import to_number
from rewritelang.ir.op import listed
from rewritelang.ir.ops import OPS, Kind, Op
from rewritelang.ir.ops.analysis import sizes_in
from rewritelang.ir.types import need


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
        for value in self.node.outputs:
            value.learn_type(TensorType(None, shape))


Ints = tuple[int, ...]
_LIFTERS: dict[str, Callable[..., tuple]] = {}
_EMITTERS: dict[str, Callable[..., Any]] = {}
emits = registrar(_EMITTERS)


def lift(model: Model, graph: Graph, node: Node) -> tuple[Op, list] | None:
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
    name, *args = lifter(NodeView(model, graph, node, known.since), *node.inputs, **keywords)
    is_whole = OPS[name].multiple or not any(value.users for value in outputs[1:])
    return (OPS[name], args) if is_whole else None


def emit(b: Emission, op: Op, args: tuple[Any, ...]) -> Sequence[Value]:
    refuse_if(op.name not in _EMITTERS, f"ONNX has no operator for {op.name}")
    for param, arg in zip(op.params, args) if b.opset < 11 else ():
        if param.kind in (Kind.AXIS, Kind.AXES) and arg and min(listed(arg)) < 0:
            b.needs(11, "a negative axis")
    result = _EMITTERS[op.name](b, op.name, *args)
    return result if op.multiple else [result]


@cache
def _lifter_of(known: Signature) -> tuple[Callable[..., tuple], set[str], dict[str, Any]] | None:
    """With the names that it takes, and the defaults of those."""
    if (lifter := _LIFTERS.get(known.kind)) is None:
        return None
    parameters = set(getattr(lifter, "attributes", None) or inspect.signature(lifter).parameters)
    return lifter, parameters, {n: v for n, v in known.defaults.items() if n in parameters}


def lifts(*op_types: str) -> Callable[[Any], Any]:
    return registrar(_LIFTERS)(*(f"onnx.{op_type}" for op_type in op_types))


def direct(name: str, op_type: str, *attributes: str) -> None:
    """Spells an operator whose tensors are the inputs, and other parameters these attributes."""
    params = OPS[name].params
    count = len(params) - len(attributes)

    def lifter(_: NodeView, *inputs: Value, **given: Any) -> tuple:
        flags = (param.kind is Kind.FLAG for param in params[count:])
        return (
            name,
            *inputs,
            *(bool(given[a]) if f else given[a] for a, f in zip(attributes, flags)),
        )

    def emitter(b: Emission, _: str, *args: Any) -> Value:
        return b.node(op_type, *args[:count], **dict(zip(attributes, args[count:])))

    lifts(op_type)(lifter).attributes = attributes
    emits(name)(emitter)


def refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise Refused(reason)


def unless(value: Any, default: int) -> Any:
    """None for a list that holds only its default."""
    return None if all(each == default for each in value) else value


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
