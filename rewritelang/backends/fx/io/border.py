"""Copies of an exported program with other inputs and outputs, or other names for them."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.utils import _pytree as pytree

from rewritelang.backends.border import Cut
from rewritelang.backends.fx.io.loading import Model
from rewritelang.backends.fx.io.pinning import with_graph
from rewritelang.backends.fx.io.ports import is_usable_name
from rewritelang.backends.fx.io.source import attribute
from rewritelang.errors import InputError
from rewritelang.ir import Value


def cut(program: ExportedProgram, model: Model, part: Cut) -> ExportedProgram:
    """New inputs are positional arguments, and several new outputs a tuple."""
    signature, graph, now = program.graph_signature, fx.Graph(), dict[fx.Node, Any]()
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in signature.output_specs):
        raise InputError("it updates its state or its inputs, which a cut would lose")
    given = [value.native for value in part.inputs or ()]
    inputs = []
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder")):
        if part.inputs is None or spec.kind != InputKind.USER_INPUT:
            now[node] = _placeholder(graph, node, "cut_" * (node in given) + node.name)
            inputs.append(_renamed_spec(spec, {node.name: now[node].name}))
    for node in given:
        now[node] = _placeholder(graph, node, node.name)
        inputs.append(InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None))
    for node, (size, *_) in part.measures.items():
        if node in part.nodes:
            now[node.native.node] = _measuring(graph, node.native.node, size, now)
    needed = {node.native.node for node in part.nodes if node.native}
    needed.update(value.native for node in part.nodes for value in node.outputs)
    held = {}
    for node in program.graph.nodes:
        is_body = node.op == "get_attr" and not needed.isdisjoint(node.users)
        if (node in needed or is_body) and node not in now:
            now[node] = graph.node_copy(node, now.__getitem__)
            now[node].name = node.name
        if is_body:
            held[node.target] = attribute(program.graph_module, node.target)
    calling = copy.copy(program.module_call_graph[0].signature)
    outputs = signature.output_specs
    if part.outputs is None:
        graph.node_copy(program.graph.output_node(), now.__getitem__)
    else:
        graph.output(tuple(now[value.native] for value in part.outputs))
        names = [TensorArgument(value.name) for value in part.outputs]
        outputs = [OutputSpec(OutputKind.USER_OUTPUT, name, None) for name in names]
        calling.out_spec = pytree.tree_structure((0,) * len(names) if names[1:] else 0)
    result = with_graph(program, graph, held)
    result._graph_signature = ExportGraphSignature(inputs, outputs)
    if part.inputs is not None:
        calling = _with_positional_inputs(result, calling, part.inputs, model)
    result._module_call_graph = [ModuleCallEntry("", calling)]
    return result


def _placeholder(graph: fx.Graph, like: fx.Node, name: str) -> fx.Node:
    node = graph.placeholder(name)
    node.name, node.meta = name, {"val": like.meta.get("val")}
    return node


def _measuring(graph: fx.Graph, old: fx.Node, size: Any, now: Mapping[fx.Node, Any]) -> Any:
    if isinstance(size, int):
        return size
    arguments = now[size[0].native], size[1]
    node = graph.create_node("call_function", torch.ops.aten.sym_size.int, arguments, {}, old.name)
    node.meta = dict(old.meta)
    return node


def _with_positional_inputs(
    program: ExportedProgram, calling: ModuleCallSignature, inputs: Sequence[Value], model: Model
) -> ModuleCallSignature:
    """Also drops what the program says of its old inputs."""
    from torch.fx.experimental.symbolic_shapes import optimization_hint  # sympy is slow to import

    arguments = [value for value in model.placeholders if value not in model.stored]
    samples = dict(zip(arguments, model.source.samples or ()))

    def example(value: Value) -> torch.Tensor:
        fake = value.native.meta["val"]
        shape = list(map(optimization_hint, fake.shape))
        return torch.zeros(shape, dtype=fake.dtype, device=fake.device)

    examples = tuple(samples[value] if value in samples else example(value) for value in inputs)
    program._example_inputs, program._guards_code = (examples, {}), []
    in_spec, names = pytree.tree_structure((examples, {})), [value.name for value in inputs]
    return ModuleCallSignature([], [], in_spec, calling.out_spec, names)


def renamed(program: ExportedProgram, names: Mapping[str, str]) -> ExportedProgram:
    """An input that is a whole argument gives its new name to that argument too. An output
    may go by its key in a dict."""
    spec = _with_keys(program.call_spec.out_spec, names)
    nodes = {node.name for node in program.graph.nodes}
    names = {old: new for old, new in names.items() if old in nodes}
    for new in names.values():
        if not is_usable_name(new):
            raise InputError(f"a program's names are Python's, bar self and torch; '{new}' isn't")
    taken = {node.name for node in program.graph.nodes} | set(names.values())
    table = {new: _unused(new, taken) for new in names.values()} | dict(names)
    graph, now = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in program.graph.nodes:
        copied = now[node] = graph.node_copy(node, now.__getitem__)
        copied.name = table.get(node.name, node.name)
        copied.target = copied.name if node.op == "placeholder" else node.target
    targets = (node.target for node in graph.find_nodes(op="get_attr"))
    result = with_graph(program, graph, {t: attribute(program.graph_module, t) for t in targets})
    signature = program.graph_signature
    specs = signature.input_specs, signature.output_specs
    result._graph_signature = ExportGraphSignature(
        *([_renamed_spec(spec, table) for spec in each] for each in specs)
    )
    result._module_call_graph = copy.deepcopy(program.module_call_graph)
    for calling in filter(None, (entry.signature for entry in result.module_call_graph)):
        for argument in (*calling.inputs, *calling.outputs):
            argument.name = table.get(argument.name, argument.name)
    result.module_call_graph[0].signature.out_spec = spec
    _rename_arguments(result, {n: names[n] for n in signature.user_inputs if n in names})
    return result


def _with_keys(spec: Any, names: Mapping[str, str]) -> Any:
    if spec.is_leaf():
        return spec
    keys = spec.context
    if isinstance(keys, list) and any(key in names for key in keys if isinstance(key, str)):
        if spec.type not in (dict, OrderedDict):
            raise InputError(f"the fields of a {spec.type.__name__} can't be renamed")
        keys = [names.get(key, key) for key in keys]
    return pytree.TreeSpec(spec.type, keys, [_with_keys(each, names) for each in spec.children()])


def _unused(name: str, taken: set[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _renamed_spec(spec: Any, table: Mapping[str, str]) -> Any:
    argument = dataclasses.replace(spec.arg, name=table.get(spec.arg.name, spec.arg.name))
    is_input = spec.kind == OutputKind.USER_INPUT_MUTATION
    target = table.get(spec.target, spec.target) if is_input else spec.target
    return dataclasses.replace(spec, arg=argument, target=target)


def _rename_arguments(program: ExportedProgram, names: Mapping[str, str]) -> None:
    calling: Any = program.module_call_graph[0].signature
    old_names = calling.forward_arg_names or ()
    table = {name: names[name] for name in old_names if name in names}
    calling.forward_arg_names = [table.get(name, name) for name in old_names] or None

    def with_new_keywords(given: Any) -> Any:
        return given[0], {table.get(name, name): each for name, each in given[1].items()}

    blank = pytree.tree_unflatten([0] * calling.in_spec.num_leaves, calling.in_spec)
    calling.in_spec = pytree.tree_structure(with_new_keywords(blank))
    program._example_inputs = program.example_inputs and with_new_keywords(program.example_inputs)
    program._guards_code = [
        re.sub(r"(?<=L\[')\w+(?='\])", lambda name: table.get(name[0], name[0]), guard)
        for guard in program._guards_code
    ]
