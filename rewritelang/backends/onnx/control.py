"""Types that flow into and out of If, Loop and Scan bodies, and into local functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import TypeProto

from rewritelang.backends.onnx import protos
from rewritelang.backends.onnx.model import Model, own_inputs
from rewritelang.graph import Graph, Node, Shape, Sym, TensorType, Value, dims


def taken_branch(node: Node) -> Graph | None:
    if node.kind != "onnx.If" or len(node.bodies) != 2 or len(own_inputs(node)) != 1:
        return None
    condition = node.inputs[0] and node.inputs[0].const
    if not condition or condition.size != 1 or condition.dtype != "bool":
        return None
    wanted = "then_branch" if condition.array().all() else "else_branch"
    names = [each.name for each in node.native.attribute if each.HasField("g")]
    body = dict(zip(names, node.bodies)).get(wanted)
    if body is None or body.inputs or body.native.fixed or len(body.outputs) != len(node.outputs):
        return None
    return body


def enter_bodies(model: Model, node: Node) -> None:
    inputs, body = own_inputs(node), node.bodies[0]
    if node.kind == "onnx.Loop":
        given: list[Value | None] = [None, None, *inputs[2:]]
        for formal, actual in zip(body.inputs, given):
            formal.dtype = formal.dtype or (actual.dtype if actual else None)
            # A carried value may change its sizes, and its rank too unless one is declared.
            declared = _declared_rank(formal)
            if formal.shape is None and declared is not None:
                if formal is body.inputs[0] and declared <= 1:
                    formal.shape = (1,) * declared
                elif actual and actual.shape is not None and actual.rank == declared:
                    formal.shape = _any_sizes(declared)
    elif node.kind == "onnx.Scan" and model.opset >= 9:
        for formal, actual, axis in zip(body.inputs, inputs, _scan_axes(node)):
            if actual is not None and actual.shape is not None and formal.shape is None:
                formal.dtype = formal.dtype or actual.dtype
                gone = None if axis is None else axis % max(actual.rank, 1)
                formal.shape = tuple(n for i, n in enumerate(actual.shape) if i != gone)


def result_types(model: Model, node: Node) -> Iterator[TensorType]:
    inputs, body = own_inputs(node), node.bodies[0]
    if node.kind == "onnx.If":
        yield from map(common_type, zip(*(branch.outputs for branch in node.bodies)))
    elif node.kind == "onnx.Loop":
        carried = inputs[2:]
        for index, last in enumerate(body.outputs[1:]):
            first = carried[index] if index < len(carried) else None
            if first is not None:
                yield common_type([first, last])
            else:
                yield TensorType(
                    last.dtype, None if last.shape is None else _any_sizes(last.rank + 1)
                )
    elif node.kind == "onnx.Scan" and model.opset >= 9:
        states = _scan_axes(node).count(None)
        for index, each in enumerate(body.outputs):
            rank = None if each.shape is None else each.rank + (index >= states)
            yield TensorType(each.dtype, None if rank is None else _any_sizes(rank))


class Calls:
    """Gives a function's inputs the dtypes, ranks and static sizes that all its calls agree on.

    Callers come before their callees among the graphs, so every call is noted in time.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._called: set[str] = set()

    def note(self, call: Node) -> None:
        function = self._model.functions[call.kind]
        for formal, actual in zip(function.inputs, call.inputs):
            actual = actual or Value()
            known = [formal, actual] if call.kind in self._called else [actual]
            formal.dtype, shape = common_type(known)
            formal.shape = shape and tuple(
                dims.symbol() if isinstance(n, Sym) else n for n in shape
            )
        self._called.add(call.kind)


def common_type(values: Sequence[Value]) -> TensorType:
    """What is certain of a value that may be any of these."""
    kinds = {value.dtype for value in values}
    dtype = kinds.pop() if len(kinds) == 1 else None
    if any(v.shape is None for v in values) or len({value.rank for value in values}) > 1:
        return TensorType(dtype)
    columns = zip(*(value.dims for value in values))
    return TensorType(dtype, tuple(n[0] if len(set(n)) == 1 else dims.symbol() for n in columns))


def _any_sizes(rank: int) -> Shape:
    return tuple(dims.symbol() for _ in range(rank))


def _declared_rank(formal: Value) -> int | None:
    if not isinstance(formal.native, TypeProto):
        return None
    shape = protos.tensor_type(formal.native, lambda _: 0).shape
    return None if shape is None else len(shape)


def _scan_axes(node: Node) -> list[int | None]:
    """For each input, the axis that is scanned, or None for a state."""
    attrs, count = dict(node.attrs), len(own_inputs(node))
    scanned = attrs.get("num_scan_inputs")
    if not isinstance(scanned, int) or not 0 <= scanned <= count:
        return []
    axes = attrs.get("scan_input_axes", (0,) * scanned)
    if type(axes) is not tuple or not all(isinstance(axis, int) for axis in axes):
        return []
    return [*[None] * (count - scanned), *axes]
