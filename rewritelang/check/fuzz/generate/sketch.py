"""A left side before it is a model. Neutral nodes are cheap, so many can be tried for one case."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from rewritelang.backends import BackendEntry
from rewritelang.check.fuzz.interpreter import Operators
from rewritelang.ir import Graph, Node, Refused, Shape, Sym, Unknown, Value, dims
from rewritelang.ir.backend import Backend, NeedsOpset
from rewritelang.ir.builder import Builder
from rewritelang.ir.index import Index
from rewritelang.ir.neutral import NEUTRAL, NeutralBackend
from rewritelang.ir.op import mapped
from rewritelang.ir.ops import Cost, Op
from rewritelang.lang.compile.border import INPUT, OUTPUT
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.declared import declare, stands_in

MOST_ELEMENTS = 1 << 18
_MOST_GROWTH = 64  # of a replacement's tensors beyond that
_AXES = ("axis", "axes")
_symbol = cache(dims.symbol)


class Inexpressible(Refused):
    """The backend has no way to write or run some call."""


class Feed(NamedTuple):
    """An input takes the given `data`, or places in an axis of size `indices`, or anything."""

    data: Any = None
    indices: int | None = None


class Sketch(NeutralBackend):
    """`slack` has the tolerance of each constant or parameter that a `~` literal stands for.
    Without `operators`, the graph is never run. `negative_axes` has the model count from the end.
    Dynamic sizes are known to be at least `least_size`.
    """

    def __init__(self, target: BackendEntry, variant: Any, operators: Operators | None) -> None:
        self.target = target
        self.variant = variant
        self.operators = operators
        self.graph = Graph()
        self.replacement: Sequence[Node] = ()
        self.feeds: dict[Value, Feed] = {}
        self.slack: dict[Hashable, float] = {}
        self.settings_read: set[str] = set()
        self.negative_axes = False
        self.least_size = 1
        super().__init__(scratch_backend(target, variant))
        self._index = Index()
        self.builder = Builder(self.backend, self.graph, self._index, fold=False)

    def add_input(self, name: str, dtype: str, shape: Shape, feed: Feed) -> Value:
        # A size that was solved for in an earlier attempt may have that attempt's bound.
        sizes = [*shape, *(size for each in self.graph.inputs for size in each.dims)]
        symbols = {size for size in sizes if isinstance(size, Sym)}
        if len({*map(str, symbols)}) < len(symbols):
            raise Refused("two dynamic sizes would have one name")
        value = Value(dtype, shape, name)
        self.graph.inputs.append(value)
        self.feeds[value] = feed
        self._index.add_values([value])
        return value

    def symbol(self, name: str) -> Sym:
        return _symbol(name, self.least_size)

    def hold(self, arg: Any) -> None:
        """A dynamic size that an argument names has to come from some input."""
        for item in arg if isinstance(arg, tuple | list) else ():
            self.hold(item)
        for symbol in dims.symbols_in(arg) if isinstance(arg, Sym) else ():
            if not any(symbol in value.dims for value in self.graph.inputs):
                self.add_input(f"of_size_{symbol}", "f32", (symbol,), Feed())

    def is_small(self, sizes: Mapping[Sym, int]) -> bool:
        """Whether a run is quick. Dynamic sizes that aren't given count as 4.

        An empty axis counts as 1, since even an array without elements can't have any shape.
        """
        known = defaultdict(lambda: 4, sizes)

        def shape(value: Value) -> list[int]:
            return [dims.evaluate(size, known) or 1 for size in value.shape or ()]

        for node in (*self.graph.nodes, *self.replacement):
            counts = [math.prod(shape(value)) for value in (*node.operands(), *node.outputs)]
            if node.op is None or node.op.cost is Cost.TWO_PRODUCTS:  # it may pair all rows
                counts.append(math.prod(max([1, *shape(v)]) for v in node.operands()[:2]) // 2)
            if max(counts) > MOST_ELEMENTS * (1 if node.live else _MOST_GROWTH):
                return False
        return True

    def require_native(self, name: str) -> None:
        if self.target.lacks(name):
            raise Inexpressible(f"{self.target.runtime} has no {name}")
        # ONNX would take any name for a custom operator.
        given = self.operators is None or name in self.operators or stands_in(self._real, name)
        if self.target.name == "onnx" and not given and name not in _known(self.target):
            cure = "declare it with `operator`, or give a function in `operators`"
            raise Inexpressible(f"onnxruntime can't run {name}; {cure}")

    def new_builder(self, roots: Sequence[Node], matched: dict[Node, None]) -> Builder:
        return Builder(self.backend, self.graph, self._index, roots, matched)

    def model(self) -> Any:
        return self.emitted().export()

    def emitted(self, replacement: Sequence[Node] = ()) -> Backend:
        """The graph in native nodes. Raises `Refused`, also if `replacement` can't be written."""
        inputs = {value.name: value.type for value in self.graph.inputs}
        backend = self.target.blank(inputs, self.variant)
        graph = backend.graphs[0]
        builder = Builder(backend, graph, fold=False)
        twins = dict(zip(self.graph.inputs, graph.inputs))

        def twin_of(value: Value) -> Value:
            if value.const is None:
                return twins[value]
            if value.const.literal is not None:
                return builder.literal(value.const.literal, value.dtype)
            return twins.setdefault(value, Value.of(value.const))

        twin = partial(mapped, twin_of, Value)
        for node in (*self.graph.ordered(), *replacement):
            if node.op in (INPUT, OUTPUT):
                results = twin(node.args[:1])
            elif node.kind == NEUTRAL:
                op, args = node.attrs
                written = _counted_from_end(op, args) if self.negative_axes and node.live else args
                results = backend.emit(builder, op, twin(written))
                if node.live and op.name != "sizes" and not _reads_as(results[0], op):
                    raise Inexpressible(f"{self.target.name} has no single operator for {op.name}")
                read = results[0].producer.args if results[0].producer else ()
                if written is not args and not _keeps_axes(op, args, read):
                    raise Refused(f"{op.name} can't be written with axes counted from the end")
            else:
                operands = twin(tuple(node.inputs))
                results = builder.add(
                    node.kind, operands, node.attrs, len(node.outputs), node.effects
                )
            for value, result in zip(node.outputs, results):
                builder.assume_type(result, value.type)
                twins[value] = result
                if node.live and value is not node.outputs[0]:  # ONNX leaves out an unnamed one
                    result.name = result.name or f"result{len(twins)}"
        builder.finish(twin(tuple(self.graph.outputs)))
        return backend

    def declare(self, rule: Rule) -> None:
        declare(self._real, [rule])

    def open(self, model: Any) -> Backend:
        """An ONNX model doesn't record the bounds of its inputs' sizes, so they are given."""
        sizes = {
            f"{value.name}:{axis}": (int(size.low), None)
            for value in (self.graph.inputs if self.target.name == "onnx" else ())
            for axis, size in enumerate(value.dims)
            if isinstance(size, Sym)
        }
        opened = self.target.backend_class().open(model, sizes=sizes)
        opened.declarations = self._real.declarations
        return opened

    # What builders, guards and the matcher ask of a backend

    @property
    def name(self) -> str:
        self.settings_read.add("backend")
        return self.target.name

    @property
    def opset(self) -> int | None:
        self.settings_read.add("opset")
        return self.variant if self.target.setting == "opset" else None

    def emit_native(
        self,
        builder: Builder,
        name: str,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        count: int,
    ) -> Sequence[Value]:
        self.require_native(name)
        try:
            return self._real.emit_native(builder, name, args, keywords, count)
        except NeedsOpset:
            raise
        except (Refused, Unknown) as refusal:
            raise Inexpressible(str(refusal)) from None


@cache
def scratch_backend(target: BackendEntry, variant: Any) -> Backend:
    """An empty model that only serves to spell and type native calls."""
    return target.blank({}, variant)


@cache
def _known(target: BackendEntry) -> frozenset[str]:
    return frozenset(target.module().known_operators())


def _counted_from_end(op: Op, args: tuple[Any, ...]) -> tuple[Any, ...]:
    written = list(args)
    for index, param in enumerate(op.params):
        if param.name in _AXES and args[index] is not None and (rank := op.axis_range(args)):
            given = args[index]
            written[index] = given - rank if type(given) is int else tuple(a - rank for a in given)
    return tuple(written)


def _keeps_axes(op: Op, args: Sequence[Any], read: Sequence[Any]) -> bool:
    return all(a == b for param, a, b in zip(op.params, args, read) if param.name in _AXES)


def _reads_as(value: Value, op: Op) -> bool:
    return value.producer is not None and value.producer.op is op
