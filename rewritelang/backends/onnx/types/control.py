"""Types that flow into and out of If, Loop and Scan bodies, and local functions."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from onnx import GraphProto, NodeProto, TypeProto

from rewritelang.backends.onnx.io import protos
from rewritelang.backends.onnx.io.inlining import expansion
from rewritelang.backends.onnx.io.loading import load_apart
from rewritelang.backends.onnx.io.naming import FreshNames
from rewritelang.backends.onnx.model import Model, Scope, own_inputs, steering_data
from rewritelang.errors import InputError
from rewritelang.ir import Constant, Dim, Graph, Node, Shape, Sym, TensorType, Value, dims, folding
from rewritelang.ir.backend import Backend
from rewritelang.ir.evaluation import evaluate
from rewritelang.ir.lifting import lift
from rewritelang.ir.ops import IllTyped
from rewritelang.ir.ops.elementwise import broadcast_shapes

# Limits on typing copies of bodies, past which their results have unknown types.
_MOST_TRIAL_NODES = 200_000
_DEEPEST_TRIAL = 24
_MOST_FAILURE_TRIALS = 4
_BROADCASTING = ("onnx.Add", "onnx.Sub", "onnx.Mul", "onnx.Div")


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


class Bodies:
    """What depends on a body's results is found by typing a copy of it, in a trial."""

    def __init__(self, backend: Backend, model: Model) -> None:
        self._backend = backend
        self._model = model
        self._called: set[str] = set()
        self._results: dict[Hashable, list[Value]] = {}
        self._nodes_left = _MOST_TRIAL_NODES
        self._depth = 0
        self._failures: dict[frozenset[Sym], bool] = {}
        model.fails_at = self.fails_at

    def fails_at(self, zeros: frozenset[Sym]) -> bool:
        """Whether some node of the main graph is sure to fail where all these sizes are 0."""
        model, main = self._model, self._backend.graphs[0]
        zeros = zeros.intersection(size for value in main.inputs for size in value.shape or ())
        if zeros and zeros not in self._failures and len(self._failures) < _MOST_FAILURE_TRIALS:
            given = {}
            for value in (main.native.values[each.name] for each in model.main.input):
                shape = value.shape and tuple(0 if n in zeros else n for n in value.shape)
                given[value.name] = Value(value.dtype, shape)
            found, model.reshapes, model.fails_at = model.reshapes, {}, lambda _: False
            graph = self._trial(model.main, given)
            model.reshapes, model.fails_at = found, self.fails_at
            is_unmet = any(isinstance(size, int) for size in graph.native.least)
            self._failures[zeros] = is_unmet or any(map(_cannot_broadcast, graph.nodes))
        return self._failures.get(zeros, False)

    def type_graph(self, graph: Graph) -> None:
        """Reads all nodes. Small constant results are computed, but their nodes stay."""
        for node in graph.nodes:
            for body in node.bodies:
                for stand_in, outer in zip(body.captures[::-1], node.operands()[::-1]):
                    _pass(outer, stand_in)
                self.enter(node)
                self.type_graph(body)
            lift(self._backend, graph, node)
            for value, constant in zip(node.outputs, _small_constants(self._backend, node) or ()):
                value.const = constant

    def enter(self, node: Node) -> None:
        inputs, body = own_inputs(node), node.bodies[0]
        if node.kind == "onnx.Loop" and body.inputs:
            if (rank := _declared_rank(body.inputs[0].native)) in (0, 1):
                body.inputs[0].learn_type(TensorType(None, (1,) * rank))
            for formal, found in zip(body.inputs[2:], self._carried_types(body, inputs[2:])):
                formal.learn_type(found)
        elif node.kind == "onnx.Scan" and self._model.opset >= 9:
            for formal, actual, axis in zip(body.inputs, inputs, _scan_axes(node)):
                if actual is not None and actual.shape is not None:
                    gone = None if axis is None else axis % max(actual.rank, 1)
                    shape = tuple(n for i, n in enumerate(actual.shape) if i != gone)
                    formal.learn_type(TensorType(actual.dtype, shape))

    def result_types(self, node: Node) -> Iterator[TensorType]:
        inputs, body = own_inputs(node), node.bodies[0]
        if node.kind == "onnx.If" and len(node.bodies) == 2:
            yield from map(common_type, zip(*(branch.outputs for branch in node.bodies)))
        elif node.kind == "onnx.Loop":
            carried = inputs[2:]
            for index, (last, info) in enumerate(
                zip(body.outputs[1:], body.native.proto.output[1:])
            ):
                if index < len(carried):
                    yield common_type([carried[index] or Value(), last])
                elif last.shape is not None and _declared_rank(info.type) == last.rank:
                    yield TensorType(last.dtype, _any_sizes(last.rank + 1))
                else:  # after no step at all, onnxruntime goes by the declaration
                    yield TensorType(last.dtype)
        elif node.kind == "onnx.Scan" and self._model.opset >= 9 and (axes := _scan_axes(node)):
            for index, each in enumerate(body.outputs):
                rank = None if each.shape is None else each.rank + (index >= axes.count(None))
                yield TensorType(each.dtype, None if rank is None else _any_sizes(rank))

    def type_call(self, call: Node) -> None:
        """Types a call of a local function, and the function's inputs."""
        if not self._depth:
            self._note_call(call)
        if call.bodies or call.kind in self._model.unclear_functions:
            return
        key = call.kind, call.attrs, len(call.outputs), *map(_likeness, call.inputs)
        if key not in self._results:
            self._results[key] = self._call_results(call)
        # A size that the function makes may depend on the elements, and so differ between calls.
        given = {s for v in call.operands() for n in _sizes(v) for s in dims.symbols_in(n)}
        own: dict[Dim, Dim] = defaultdict(dims.symbol)
        for value, found in zip(call.outputs, self._results[key]):
            shape = found.shape and tuple(
                n if given.issuperset(dims.symbols_in(n)) else own[n] for n in found.shape
            )
            value.learn_type(TensorType(found.dtype, shape))
            if isinstance(found.native, TypeProto):
                value.native = found.native

    def _note_call(self, call: Node) -> None:
        """A function's inputs have the dtypes, ranks and static sizes that all its calls agree on.

        Callers come before their callees among the graphs, so every call is noted in time.
        """
        function = self._model.functions[call.kind]
        for formal, actual in zip(function.inputs, call.inputs):
            actual = actual or Value()
            known = [formal, actual] if call.kind in self._called else [actual]
            formal.dtype, shape = common_type(known)
            formal.shape = shape and tuple(
                dims.symbol() if isinstance(n, Sym) else n for n in shape
            )
        self._called.add(call.kind)

    def _call_results(self, call: Node) -> list[Value]:
        # No name that `FreshNames` gives is like these.
        inputs = [f"{index}i" if value else "" for index, value in enumerate(call.inputs)]
        outputs = [f"{index}o" for index in range(len(call.outputs))]
        proto = NodeProto(input=inputs, output=outputs, attribute=call.native.attribute)
        try:
            body = expansion(self._model.functions[call.kind].native.proto, proto, FreshNames(()))
            for name in outputs:
                body.output.add(name=name)
            return self._trial(body, {n: v for n, v in zip(inputs, call.inputs) if v}).outputs
        except InputError:
            return []

    def _carried_types(self, body: Graph, firsts: Sequence[Value | None]) -> list[TensorType]:
        """What holds at every step: the first values' types, widened until a step keeps them."""
        carried = [Value(*first.type) if first else Value() for first in firsts]
        given = {value.name: value for value in body.captures}
        given |= {value.name: value for value in body.inputs[:2]}
        varying: set[Dim] = set()
        while any(value.shape is not None for value in carried):
            given |= {formal.name: value for formal, value in zip(body.inputs[2:], carried)}
            lasts = self._trial(body.native.proto, given).outputs[1:]
            before = [value.shape for value in carried]
            for value, last in zip(carried, lasts + [Value()] * len(carried)):
                widened = common_type([value, last]).shape
                if widened is not None:
                    widened = tuple(a if a in varying else b for a, b in zip(value.dims, widened))
                    varying.update(set(widened) - set(value.dims))
                value.shape = widened
            if before == [value.shape for value in carried]:
                break
        return [value.type for value in carried]

    def _trial(self, proto: GraphProto, given: dict[str, Value]) -> Graph:
        """A typed copy of a body, whose inputs and captures are like the `given` ones."""
        if self._nodes_left <= 0 or self._depth >= _DEEPEST_TRIAL:
            return Graph(Scope(proto))
        graph = load_apart(self._model, proto)
        self._nodes_left -= sum(1 + len(body.nodes) for body in graph.walk())
        for value in (*graph.inputs, *graph.captures):
            _pass(given.get(value.name) or Value(), value)
        self._depth += 1
        try:
            self.type_graph(graph)
        finally:
            self._depth -= 1
        return graph


def _small_constants(backend: Backend, node: Node) -> list[Constant] | None:
    """The result of arithmetic such as sizes are computed with."""
    op, types = node.op, [value.type for value in node.outputs]
    if op is None or node.effects or len(types) != 1 or not (op.symbolic or op.name == "full"):
        return None
    is_small = (folding.static_bytes(types[0]) or 0) <= folding.FREE_BYTES
    if is_small and types[0].dtype != "f16" and folding.is_computable(node.args, types):
        return evaluate(backend, op, node.args, types, lambda _: [node])
    return folding.known_contents(node)


def _cannot_broadcast(node: Node) -> bool:
    if node.op is None and node.kind in _BROADCASTING:
        try:
            broadcast_shapes(value.shape or () for value in node.operands())
        except IllTyped:
            return True
    return False


def _pass(outer: Value, inner: Value) -> None:
    """Gives `inner` what `_likeness` tells of `outer`."""
    inner.learn_type(outer.type)
    inner.contents = outer.contents
    if steering_data(outer) is not None:
        inner.const = outer.const
    if outer.dtype is None and isinstance(outer.native, TypeProto):
        inner.native = outer.native


def _likeness(value: Value | None) -> Hashable:
    if value is not None and value.dtype is None and isinstance(value.native, TypeProto):
        return value.native.SerializeToString()
    return value and (value.type, steering_data(value), _sizes(value))


def _sizes(value: Value) -> Shape:
    return (*(value.shape or ()), *(() if value.contents is None else value.contents.flat))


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


def _declared_rank(declared: TypeProto) -> int | None:
    if not isinstance(declared, TypeProto):
        return None
    shape = protos.tensor_type(declared, lambda _: 0).shape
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
