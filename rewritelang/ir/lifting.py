"""Gives a node its neutral form and its outputs their types."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

import numpy as np

from rewritelang.ir import Dim, Effect, Graph, Node, Shape, Sym, TensorType, Unknown, Value, dims
from rewritelang.ir.ops import IllTyped, Op
from rewritelang.ir.ops.analysis import TRACKED_DTYPES, derive_contents, is_tracked
from rewritelang.ir.semantics import Semantics

_TYPE = attrgetter("dtype", "shape", "is_tensor")


def lift(backend: Semantics, graph: Graph, node: Node) -> None:
    """A plain call is worked out once for all like it, since a model's layers repeat."""
    node.stale = False
    inputs = node.inputs
    if len(node.outputs) != 1 or None in inputs:
        _lift_afresh(backend, graph, node)
        return
    result = node.outputs[0]
    likeness = node.kind, node.attrs, _TYPE(result), *map(_TYPE, inputs)
    if plain := graph.plain_calls.get(likeness):
        node.op, parameters, result.dtype, result.shape = plain
        node.args = (*inputs, *parameters)
        return
    _lift_afresh(backend, graph, node)
    if _is_plain(backend, node):
        graph.plain_calls[likeness] = node.op, node.args[len(inputs) :], *result.type


def lift_anew(backend: Semantics, graph: Graph, node: Node) -> list[Value]:
    """For a node of whose operands more is known now. Gives the results of which that is so too."""
    before = [(value.shape, value.contents) for value in node.outputs]
    for value in node.outputs:
        value.shape = value.contents = None
    lift(backend, graph, node)
    given = {symbol for value in node.operands() for symbol in _symbols(sizes_known_of(value))}

    def better(old: Dim, new: Dim) -> Dim:
        is_derived = given.issuperset(_symbols([new])) and not given.issuperset(_symbols([old]))
        return new if is_derived or isinstance(new, int) else old

    improved = []
    for value, (shape, contents) in zip(node.outputs, before):
        if shape is not None:
            fits = value.shape is not None and value.rank == len(shape)
            value.shape = tuple(map(better, shape, value.dims)) if fits else shape
        if contents is not None:
            derived, value.contents = value.contents, contents
            if derived is not None and derived.shape == contents.shape:
                elements = list(map(better, contents.flat, derived.flat))
                value.contents = np.array(elements, object).reshape(contents.shape)
        if sizes_known_of(value) != _flat(shape, contents) or (shape is None) != (
            value.shape is None
        ):
            improved.append(value)
    return improved


def sizes_known_of(value: Value) -> Shape:
    """Those of its axes, and those that it holds."""
    return _flat(value.shape, value.contents)


def _flat(shape: Shape | None, contents: np.ndarray | None) -> Shape:
    return (shape or ()) if contents is None else (*(shape or ()), *contents.flat)


def _symbols(sizes: Iterable[Dim]) -> list[Sym]:
    return [symbol for size in sizes for symbol in dims.symbols_in(size)]


def _is_plain(backend: Semantics, node: Node) -> bool:
    """Whether the neutral form and the result's type follow from the attributes and the types."""
    op, inputs = node.op, node.operands()
    return (
        op is not None
        and list(node.args[: len(inputs)]) == inputs
        # `rsub(x, x)` hides that it swaps its operands, as does `rsub(one, 1)` for a literal `one`.
        and len(set(inputs)) == len(inputs)
        and all(value.const is None or value.const.literal is None for value in inputs)
        and not (op.multiple or op.name in backend.lifted_in_context)
        and node.outputs[0].dtype not in TRACKED_DTYPES
        # Results may share a new symbol only if their operands are of the same sizes.
        and None not in [value.shape for value in inputs]
    )


def _lift_afresh(backend: Semantics, graph: Graph, node: Node) -> None:
    outputs = node.outputs
    node.op, node.args, types = _lifted(backend, graph, node)
    if len(types) > len(outputs) or False in map(Value.may_have, outputs, types):
        node.op, node.args = None, ()  # the model records that the node does something else
    if node.op is not None:
        for value, derived in zip(outputs, types):
            value.learn_type(derived)
        may_be_sizes = outputs[0].dtype in TRACKED_DTYPES and outputs[0].contents is None
        may_change = node.effects & Effect.NO_MATCH
        if may_be_sizes and not may_change and all(is_tracked(*each) for each in types):
            for value, contents in zip(outputs, derive_contents(node.op, node.args) or ()):
                value.contents = contents
    if node.op is None or len(types) < len(outputs):
        backend.infer(node)


def _lifted(
    backend: Semantics, graph: Graph, node: Node
) -> tuple[Op | None, tuple, Sequence[TensorType]]:
    try:
        if (lifted := backend.lift(node, graph)) is not None:
            op, args = lifted[0], lifted[0].normalized(lifted[1])
            return op, args, op.result_types(args)
    except (Unknown, IllTyped):
        pass
    return None, (), ()
