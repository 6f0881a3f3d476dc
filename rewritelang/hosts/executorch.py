"""ExecuTorch's edge dialect: core ATen in wrappers, with copies for views and no bare numbers.

A program is unwrapped, rewritten as any other, and wrapped again.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from executorch.exir.passes.dim_order_ops_registry import DimOrderOpsMap, MemoryFormatOpsMap
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge, should_lower_to_edge
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument

from rewritelang import backends
from rewritelang.backends.fx.backend import FxBackend
from rewritelang.backends.fx.io.editing import Decompositions, Editor
from rewritelang.backends.fx.io.programs import output_spec
from rewritelang.backends.fx.io.source import VAL, Source, attribute, record_of
from rewritelang.backends.fx.ops.calls import Call, aten, is_composite, schema_of
from rewritelang.backends.fx.ops.emission import Emission
from rewritelang.backends.fx.types.tensors import axis_order
from rewritelang.errors import InputError
from rewritelang.ir import Value
from rewritelang.ir.builder import Builder
from rewritelang.ir.edit import Edit
from rewritelang.ir.ops import Op
from rewritelang.rewrite.change import Change
from rewritelang.threads import graph_work

# In an unwrapped node's metadata: its target, the one that it had, and its keywords if they differ.
_SPELLING = "rewritelang.edge"
_SCALAR_TENSOR = torch.ops.aten.scalar_tensor.default


class EdgePass(ExportedProgramPassBase):
    """`result` is that of the latest call."""

    def __init__(self, apply: Callable[[Any], tuple[Any, bool]]) -> None:
        self.result: Any = None
        self._apply = apply

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        self.result, is_modified = self._apply(exported_program)
        return ExportedProgramPassResult(self.result.model, is_modified)


def open_model(model: ExportedProgram, **options: Any) -> FxBackend:
    program = copy.copy(model)
    program._graph_module = _converted(model.graph_module, _unwrap)
    return backends.open_model(program, _EdgeBackend, **options)


class _EdgeEmission(Emission):
    def add(self, call: Call, inputs: Sequence[Value], count: int = 1) -> tuple[Value, ...]:
        copying = Call(_copying(call.target), call.args, call.kwargs, call.unpacked)
        return super().add(copying, inputs, count)


class _EdgeBackend(FxBackend):
    emission = _EdgeEmission

    def __init__(self, source: Source) -> None:
        super().__init__(dataclasses.replace(source, dialect="core"))
        # Such as a `linear` that was kept whole for a delegate.
        self._present = set(map(id, self.model.targets.values()))

    def emit(self, builder: Builder, op: Op, args: tuple[Any, ...]) -> Sequence[Value]:
        if op.name == "split":
            x, sizes, axis = args
            # ExecuTorch's verifier takes the first piece's `len`, which would pin a dynamic size.
            if not isinstance(sizes[0] if axis == 0 else x.dims[0], int):
                cuts = pairwise(accumulate(sizes, initial=0))
                return [builder.apply("slice", x, (a,), (b,), (axis,), 1) for a, b in cuts]
        return super().emit(builder, op, args)

    def review(self, change: Edit) -> str | None:
        fuses = isinstance(change, Change) and change.rule and change.rule.phase == "fuse"
        for node in change.added:
            lacks = node.attrs.schema and self._lacks(target := node.attrs.target)
            if lacks and (fuses or not _can_be_lowered(target)):
                return f"the edge dialect has no {node.kind}"
        return super().review(change)

    def _lacks(self, operator: OpOverload) -> bool:
        schema = schema_of(operator)
        is_core = not schema.tags.isdisjoint(("core", "view_copy"))
        return bool(schema.name) and not is_core and id(operator) not in self._present

    def export(self) -> ExportedProgram:
        program: ExportedProgram = super().export()
        with graph_work():
            for module in list(program.graph_module.modules()):
                if isinstance(module, fx.GraphModule):
                    self._lower(module)
            _lift_constants(program)
            signature, results = program.graph_signature, program.graph.output_node().args[0]
            signature.output_specs = list(map(output_spec, signature.output_specs, results))
            has_dim_order = program.verifier().use_dim_order
            wrap = partial(_wrap, has_dim_order=has_dim_order)
            program._graph_module = _converted(program.graph_module, wrap)
        return program

    def _lower(self, module: fx.GraphModule) -> None:
        """Does to the new calls what `to_edge` has done to the others."""
        editor = Editor(self.model, module)
        with self.model.symbols.faking():  # so that the program gains no guards
            added = list(filter(_is_new, module.graph.nodes))
            added = editor.decompose(added, self._lacks, _decompositions())
        added = list(filter(_is_new, added))
        for node in added:
            node.target = _copying(node.target)
        editor.refresh(added)
        editor.refresh([made for node in added for made in _numbers_as_tensors(node, module)])
        editor.drop_needless_copies(added)

    def save(self, path: Path, check: Callable[[Path], None] | None = None) -> None:
        raise InputError("torch can't save an edge program; go on to ExecuTorch with `.model`")


@cache
def _decompositions() -> Decompositions:
    return torch.export.default_decompositions().materialize()


def _can_be_lowered(operator: OpOverload) -> bool:
    return operator.is_view or is_composite(operator) or operator in _decompositions()


def _copying(target: Any) -> Any:
    if isinstance(target, OpOverload) and target.is_view and not is_composite(target):
        return aten(f"{target._opname}_copy.{target._overloadname}").overload
    return target


def _is_new(node: fx.Node) -> bool:
    loaded = node.meta.get(_SPELLING, [None])[0]
    return isinstance(node.target, OpOverload) and node.target is not loaded


def _numbers_as_tensors(node: fx.Node, module: fx.GraphModule) -> Iterator[fx.Node]:
    """Gives the nodes that it adds."""
    graph, kinds = node.graph, schema_of(node.target).types
    for place, (given, kind) in enumerate(zip(node.args, kinds)):
        example = record_of(given) if isinstance(given, fx.Node) else given
        if kind != "Tensor" or example is None or isinstance(example, torch.Tensor):
            continue
        dtype = record_of(node).dtype
        with graph.inserting_before(node):
            if isinstance(given, fx.Node):
                made = graph.call_function(_SCALAR_TENSOR, (given,), {"dtype": dtype})
            else:
                path = f"number_{node.name}_{place}"
                module.register_buffer(path, torch.tensor(given, dtype=dtype))
                made = graph.get_attr(path)
        node.update_arg(place, made)
        yield made


def _lift_constants(program: ExportedProgram) -> None:
    graph, specs = program.graph, program.graph_signature.input_specs
    place = next((i for i, s in enumerate(specs) if s.kind == InputKind.USER_INPUT), len(specs))
    after_state = list(graph.nodes)[place]
    taken = {*program.state_dict, *program.constants}
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(held := attribute(program.graph_module, node.target), torch.Tensor):
            name = node.name
            while name in taken:
                name += "_"
            with graph.inserting_before(after_state):
                lifted = graph.placeholder(f"c_{name}")
            lifted.target, lifted.meta[VAL] = lifted.name, record_of(node)
            program.constants[name] = held
            specs.insert(
                place, InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(lifted.name), name)
            )
            place += 1
            node.replace_all_uses_with(lifted)
            graph.erase_node(node)


def _converted(module: fx.GraphModule, convert: Callable[[fx.Node], None]) -> fx.GraphModule:
    """A copy that shares the module's tensors and delegates, with each call converted."""
    graph, attributes = copy.deepcopy(module.graph), {}
    for node, old in zip(graph.nodes, module.graph.nodes):
        node.name = old.name  # even a name such as `input`
        if node.op == "call_function":
            convert(node)
        elif node.op in ("get_attr", "call_module"):
            held = attribute(module, node.target)
            is_body = isinstance(held, fx.GraphModule)
            attributes[node.target] = _converted(held, convert) if is_body else held
    result = fx.GraphModule(attributes, graph)
    result.meta.update(module.meta)
    return result


def _unwrap(node: fx.Node) -> None:
    target, kwargs = node.target, node.kwargs
    if target in MemoryFormatOpsMap and (layout := _memory_format(kwargs.get("dim_order"))):
        node.target = MemoryFormatOpsMap[target]
        node.kwargs = {k: v for k, v in kwargs.items() if k not in ("dim_order", "non_blocking")}
        node.update_kwarg("memory_format", layout)
    if isinstance(node.target, EdgeOpOverload):
        node.target = node.target._op
    node.meta[_SPELLING] = node.target, target, kwargs if node.kwargs != kwargs else None


def _wrap(node: fx.Node, has_dim_order: bool) -> None:
    loaded, target, kwargs = node.meta.pop(_SPELLING, (None, None, None))
    if node.target is loaded:
        node.target, node.kwargs = target, kwargs or node.kwargs
    elif should_lower_to_edge(node.target):
        node.target = aten_to_edge(node.target)
        if has_dim_order and node.target in DimOrderOpsMap:
            node.target = DimOrderOpsMap[node.target]
            node.kwargs = {k: v for k, v in node.kwargs.items() if k != "memory_format"}
            node.update_kwarg("dim_order", _dim_order(record_of(node)))


def _memory_format(dim_order: Any) -> torch.memory_format | None:
    if dim_order is None:
        return torch.preserve_format
    if list(dim_order) == sorted(dim_order):
        return torch.contiguous_format
    return torch.channels_last if list(dim_order) == [0, 2, 3, 1] else None


def _dim_order(example: torch.Tensor) -> list[int]:
    return list(axis_order(example) or range(example.ndim))
