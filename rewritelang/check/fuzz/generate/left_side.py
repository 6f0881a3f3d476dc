"""Builds a graph that has a rule's pattern, from the root down."""

from typing import Any

from rewritelang.check.fuzz.generate import (  # noqa: F401  (they register themselves)
    layout_generators,
    quantization_generators,
    resampling_generators,
    scatter_generators,
)
from rewritelang.check.fuzz.generate.generators import GENERATORS, elementwise
from rewritelang.check.fuzz.generate.leaves import Wish, require_sizes
from rewritelang.check.fuzz.generate.natives import native_call
from rewritelang.check.fuzz.generate.operands import Operands
from rewritelang.check.fuzz.generate.pending_call import PendingCall
from rewritelang.ir import Node, Refused, Value, dtypes, folding
from rewritelang.ir.ops import OPS
from rewritelang.ir.ops.layout import with_size
from rewritelang.ir.traits import Trait
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.border import INPUT, is_marker
from rewritelang.lang.compile.rule import ExampleTensor, Rule
from rewritelang.lang.syntax import tree

_GROUPS = (2, 3, 3, 4, 2, 5, 3, 7)  # how many roots `each` stands for


class LeftSide(Operands):
    roots: tuple[Value, ...] = ()

    def build(self) -> None:
        self.sketch.negative_axes = not self._pinned and self.choices.one_in("negative axes", 4)
        for name, given in self._pinned.items():
            variable = self.rule.variables.get(name)
            if isinstance(given, ExampleTensor) and variable and variable.shape:
                self.parameters.value(variable.shape, self._leaves.example_shape(given), name)
        for index, root in enumerate(self.rule.roots):
            key = f"root{index}"
            for result in self._results(root, self.free_wish(root, key), key):
                self.roots += result if isinstance(result, tuple) else (result,)

    def _native(self, call: p.Native, wish: Wish, key: str) -> Value:
        """As the only root, it has as many of its results read as the replacement lists."""
        is_whole = call.output is None and call in p.heads(self.rule.roots[0])
        if not is_whole or self.rule.has_several_roots:
            return native_call(self, call, wish, key, (call.output or 0) + 1)[call.output or 0]
        most = _results_listed(self.rule)
        count = self.choices.pick(f"{key}.results", [*[most] * most, *range(1, most)])
        first, *others = native_call(self, call, wish, key, count)[:count]
        self.roots += tuple(others)
        return first

    def _results(self, root: p.Pattern, wish: Wish, key: str) -> tuple:
        if not isinstance(root, p.Each):
            return (self.operand(root, wish, key),)
        differ = self.choices.one_in(f"{key}.differ", 2)

        def item() -> Any:
            """Items are alike, or differ in the length of one axis."""
            shape = wish.shape
            if differ and shape:
                shape = with_size(shape, axis, self.parameters.size(f"{key}.size"))
            return self.operand(root.inner, wish._replace(shape=shape), key)

        axis = self.choices.pick(f"{key}.axis", range(len(wish.shape) or 1)[::-1])
        return self.parameters.items(root, self.choices.pick(f"{key}.length", _GROUPS), item)

    def call(self, call: p.Call | p.Native, wish: Wish, key: str) -> Any:
        if isinstance(call, p.Native):
            return self._native(call, wish, key)
        if is_marker(call) or (self.rule.on_constants and call in self.rule.roots):
            return self._marked(call, wish, key)
        if call.variable:
            self.bindings[call.variable] = call.op.name
        start, pending = len(self.choices.asked), PendingCall(self, call, wish, key)
        GENERATORS.get(call.op.name, elementwise)(pending)
        args = pending.finish()
        self.sketch.hold(args)
        results = self.sketch.builder.apply(call.op.name, *args)
        first = results[0] if call.op.multiple else results
        require_sizes(first.shape or ())
        if _is_folded(first.producer):
            if any(value.name for value in first.producer.operands()):
                self.blamed = [key for key in self.choices.asked[start:] if key.endswith(".const")]
            raise Refused(f"{call.span}: this is constant, so it is folded before rules run")
        if not call.op.multiple:
            return results
        if call.index:
            places = range(len(results))
            usual = [self.parameters.item % len(results)] * 4 * len(results)
            place = self.choices.pick(f"{key}.result", [*usual, *places])
            return results[self.parameters.variable(call.index, place)]
        return tuple(results) if call.output is None else results[call.output]

    def _marked(self, call: p.Call, wish: Wish, key: str) -> Value:
        value = self.tensor(call.args[0], wish, f"{key}.x", False)
        if value is None or (call.op is INPUT and value not in self.sketch.graph.inputs):
            raise Refused(f"{call.span}: this has to be an input")
        names = [each for each in self.palette.strings if each not in dtypes.COMPUTABLE]
        suggested = self.choices.pick(f"{key}.name", [key.replace(".", "_"), *names])
        name = [self.parameters.value(arg, suggested, key) for arg in call.args[1:] if arg]
        return self.sketch.emit(self.sketch.builder, call.op, (value, *name))[0]


def _results_listed(rule: Rule) -> int:
    results = rule.rewrite.replacements
    return max(len(results[0].items if isinstance(results[0], tree.ListOf) else results), 1)


def _is_folded(node: Node) -> bool:
    if folding.known_contents(node):
        return True
    if node.op in (OPS["sizes"], OPS["full"]) or not all(v.const for v in node.operands()):
        return False
    given = (value.const.nbytes for value in node.operands() if value.const)
    room = folding.LEAST_ALLOWANCE
    if node.op and Trait.QUANTIZED not in node.op.traits:
        room = max([room, *given])
    sizes = [folding.static_bytes(value.type) for value in node.outputs]
    return all(size is not None and size <= room for size in sizes)
