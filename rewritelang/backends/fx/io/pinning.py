"""Copies of an exported program in which some dynamic sizes are numbers."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils import _pytree as pytree

from rewritelang.backends.fx.io.source import attribute
from rewritelang.errors import InputError

_SYMBOLIC = torch.SymInt | torch.SymBool | torch.SymFloat
_CHECKS = (
    torch.ops.aten._assert_scalar.default,
    torch.ops.aten.sym_constrain_range.default,
    torch.ops.aten.sym_constrain_range_for_size.default,
)


def with_graph(program: ExportedProgram, graph: fx.Graph, held: dict[str, Any]) -> ExportedProgram:
    """A shallow copy. The constructor would generate code that is seldom run, and lose guards."""
    result = copy.copy(program)
    result._graph_module = _LazyGraphModule(held, graph)
    result._graph_module.meta.update(program.graph_module.meta)
    return result


def pinned(program: ExportedProgram, numbers: Mapping[str, int]) -> ExportedProgram:
    """`numbers` is by the symbols' names. Raises `InputError` if a check then fails."""
    pins = _Pins(numbers)
    result = with_graph(program, *pins.graph_of(program.graph_module, is_body=False))
    signature = program.graph_signature
    given = [node.meta.get("val") for node in result.graph.find_nodes(op="placeholder")]
    inputs = list(map(_spec, signature.input_specs, given))
    outputs = list(map(_spec, signature.output_specs, result.graph.output_node().args[0]))
    result._graph_signature = dataclasses.replace(
        signature, input_specs=inputs, output_specs=outputs
    )
    ranges = program.range_constraints.items()
    result._range_constraints = {s: r for s, r in ranges if pins.substituted(s).free_symbols}
    if program.example_inputs is not None:
        wanted = (each for each, spec in zip(given, inputs) if spec.kind == InputKind.USER_INPUT)
        args, kwargs = program.example_inputs
        in_order = {name: kwargs[name] for name in program.call_spec.in_spec.child(1).context}
        result._example_inputs = pytree.tree_map(lambda x: _fit(x, next(wanted)), (args, in_order))
    return result


def _spec(spec: Any, now: Any) -> Any:
    if isinstance(now, int | float) and not isinstance(spec.arg, ConstantArgument):
        return dataclasses.replace(spec, arg=ConstantArgument(spec.arg.name, now))
    return spec


def _fit(example: Any, wanted: Any) -> Any:
    """The example's elements are repeated or cropped, so that indices among them stay valid."""
    if not isinstance(example, torch.Tensor):
        return wanted if isinstance(wanted, int) else example
    for axis, size in enumerate(wanted.shape):
        if isinstance(size, int) and size != (have := example.shape[axis]):
            example = example.index_select(axis, torch.arange(size, device=example.device) % have)
    return example


class _Pins:
    def __init__(self, numbers: Mapping[str, int]) -> None:
        self._numbers = numbers
        self._sizes: dict[Any, Any] = {}
        self._tensors: dict[Any, torch.Tensor] = {}

    def graph_of(self, module: fx.GraphModule, is_body: bool) -> tuple[fx.Graph, dict[str, Any]]:
        """A node that has become a number is left out, and its users get the number."""
        graph, held, now = fx.Graph(), {}, dict[fx.Node, Any]()
        for node in module.graph.nodes:
            before = node.meta.get("val")
            value = pytree.tree_map(self._example, before)
            is_number = isinstance(before, _SYMBOLIC) and not isinstance(value, _SYMBOLIC)
            if node.target in _CHECKS and not isinstance(now.get(node.args[0]), fx.Node):
                if now.get(node.args[0]) is False:
                    raise InputError(f"these sizes contradict the model's check: {node.args[1]}")
                continue
            if not is_number or (node.op == "placeholder" and not is_body):
                copied = now[node] = graph.node_copy(node, now.__getitem__)
                copied.name = node.name
                copied.meta.update({"val": value} if "val" in node.meta else {})
            if is_number:
                now[node] = value
            elif node.op == "get_attr":
                held[str(node.target)] = self._attribute(attribute(module, str(node.target)))
            elif isinstance(node.target, torch._ops.HigherOrderOperator):
                copied.args = (copied.args[0], *_without_numbers(node.args[1:], now))
        return graph, held

    def substituted(self, expr: Any) -> Any:
        numbers = self._numbers
        return expr.subs({s: numbers[s.name] for s in expr.free_symbols if s.name in numbers})

    def _attribute(self, found: Any) -> Any:
        if not isinstance(found, fx.GraphModule):
            return found
        graph, held = self.graph_of(found, is_body=True)
        return fx.GraphModule(held, graph)

    def _example(self, value: Any) -> Any:
        if isinstance(value, _SYMBOLIC):
            return self._size(value)
        if not isinstance(value, torch.Tensor) or not value._has_symbolic_sizes_strides:
            return value
        shape, strides = (tuple(map(self._example, each)) for each in (value.shape, value.stride()))
        settings = {name: getattr(value, name) for name in ("dtype", "device", "requires_grad")}
        if (key := (repr((shape, strides)), *settings.values())) not in self._tensors:
            with value.fake_mode as mode, mode.shape_env.suppress_guards():  # type: ignore[attr-defined]
                self._tensors[key] = torch.empty_strided(shape, strides, **settings)
        return self._tensors[key]

    def _size(self, size: Any) -> Any:
        node = size.node
        if (key := (node.pytype, node._expr)) not in self._sizes:
            expr, env = self.substituted(node.expr), node.shape_env
            if not expr.free_symbols:
                self._sizes[key] = node.pytype(expr)
            elif expr == node.expr:
                return size
            else:
                hint = expr.subs(env.backed_var_to_val)
                hint = None if hint.free_symbols else node.pytype(hint)
                self._sizes[key] = type(size)(type(node)(expr, env, node.pytype, hint))
        return self._sizes[key]


def _without_numbers(operands: Any, now: Mapping[fx.Node, Any]) -> Any:
    """A body has no placeholder left for an operand that has become a number."""
    kept = (x for x in operands if not isinstance(x, fx.Node) or isinstance(now[x], fx.Node))
    return tuple(
        _without_numbers(x, now) if isinstance(x, tuple | list) else fx.map_arg(x, now.__getitem__)
        for x in kept
    )
