"""Writes a program whose inputs and outputs rules have changed."""

import copy
import dataclasses
import keyword
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.utils import _pytree as pytree

from rewritelang.backends.fx.io import planning
from rewritelang.backends.fx.io.loading import Model
from rewritelang.backends.fx.io.programs import output_spec, write_program
from rewritelang.errors import InputError
from rewritelang.ir import Value
from rewritelang.ir.backend import Port


def output_names(model: Model) -> list[str]:
    """Its key where the program returns a mapping, or else its node's name; none for an update."""
    program, outputs = model.source.program, model.graph.native.outputs
    if program is None:
        return [value.name for value in outputs]
    spec = program.call_spec.out_spec
    keys = iter(_leaf_keys(spec))
    labels = []
    for each, result in zip(
        program.graph_signature.output_specs, program.graph.output_node().args[0]
    ):
        key = next(keys) if each.kind == OutputKind.USER_OUTPUT else ""
        if isinstance(result, torch.fx.Node):
            labels.append(result.name if key is None else key)
    return labels


def _leaf_keys(spec: Any) -> list[str | None]:
    """Only those of the outermost container name a result."""
    context = spec.context
    is_named = isinstance(context, list) and len(context) == spec.num_children > 0
    if not is_named or not all(isinstance(key, str) for key in context):
        return [None] * spec.num_leaves
    pairs = zip(context, spec.children())
    return [
        key if child.is_leaf() else None for key, child in pairs for _ in range(child.num_leaves)
    ]


def written(
    program: ExportedProgram, model: Model, inputs: Sequence[Port], outputs: Sequence[Port]
) -> ExportedProgram:
    """The model is used up. Arguments and results keep their containers where they can."""
    shell = copy.copy(program)
    calling = copy.copy(program.module_call_graph[0].signature)
    shell._module_call_graph = [ModuleCallEntry("", calling), *program.module_call_graph[1:]]
    input_specs = _take_inputs(model, shell, inputs)
    output_specs, results = _give_outputs(model, shell, outputs)
    tensors = [spec for spec, result in zip(output_specs, results) if isinstance(result, Port)]
    shell._graph_signature = ExportGraphSignature(input_specs, tensors)
    model.source = dataclasses.replace(model.source, program=shell, bounds={})
    model.graph.native = None
    model.graph.set_outputs(result.value for result in results if isinstance(result, Port))
    result = write_program(model, planning.plan(model, model.graph), freezes=False)
    _restore_names(result)
    _name_outputs(result, model, [each for each in results if isinstance(each, Port)])
    _restore_constants(result, output_specs, results)
    return result


def _take_inputs(model: Model, shell: ExportedProgram, ports: Sequence[Port]) -> list[InputSpec]:
    """Sets the placeholders, the examples and the calling convention."""
    specs = dict(zip(model.placeholders, shell.graph_signature.input_specs))
    arguments = [value for value in model.placeholders if value not in model.stored]
    before = [value for value in arguments if value not in model.fixed]
    heirs = {before[port.place]: port.value for port in ports if port.place is not None}
    heirs |= {value: value for value in model.fixed}
    further = [port.value for port in ports if port.place is None]
    for old in before:
        if old.name in model.source.updated and heirs.get(old) is not old:
            raise InputError(f"the program updates its input '{old.name}', which so has to stay")
    samples = dict(zip(arguments, model.source.samples or ()))
    examples = {new: _example(model, new, old, samples.get(old)) for old, new in heirs.items()}
    examples |= {new: _example(model, new, new, None) for new in further}
    calling: Any = shell.module_call_graph[0].signature
    args, kwargs = pytree.tree_unflatten(arguments, calling.in_spec)
    if all(old in heirs for old in arguments) and not further and _keep_names(heirs):
        given = pytree.tree_map(heirs.get, (args, kwargs))
    else:
        given = _rearranged(args, kwargs, heirs, further)
        calling.forward_arg_names = [*(value.name for value in given[0]), *given[1]]
    now, calling.in_spec = pytree.tree_flatten(given)
    shell._example_inputs = pytree.tree_map(examples.get, given) if samples else None
    if [(v.name, v.shape) for v in now] != [(v.name, v.shape) for v in arguments]:
        shell._guards_code = []  # they name the old arguments' axes
    model.placeholders = [*(value for value in model.placeholders if value in model.stored), *now]
    model.orders.update({value: () for value in now if value not in specs})
    return [
        specs.get(value) or InputSpec(InputKind.USER_INPUT, TensorArgument(value.name), None)
        for value in model.placeholders
    ]


def _keep_names(heirs: dict[Value, Value]) -> bool:
    return all(old.name == new.name for old, new in heirs.items())


def _rearranged(
    args: Sequence[Any], kwargs: dict[str, Any], heirs: dict[Value, Value], further: list[Value]
) -> tuple[tuple[Value, ...], dict[str, Value]]:
    """Containers are flattened. A further input goes by keyword if all the others did."""
    positional = [heirs[old] for old in pytree.tree_leaves(args) if old in heirs]
    named = [heirs[old] for old in pytree.tree_leaves(kwargs) if old in heirs]
    (named if kwargs and not args else positional).extend(further)
    return tuple(positional), {value.name: value for value in named}


def _example(model: Model, new: Value, old: Value, sample: Any) -> Any:
    if new is old and new.native is not None:
        return sample
    if not is_usable_name(new.name):
        raise InputError(f"a program's input can't be named '{new.name}'")
    fake = model.symbols.fake(new, model.device)
    if isinstance(sample, torch.Tensor) and old.shape == new.shape:
        return sample.to(fake.dtype)
    sizes = [size if isinstance(size, int) else size.node.hint for size in fake.shape]
    return torch.ones(sizes, dtype=fake.dtype, device=model.device)


def _give_outputs(
    model: Model, shell: ExportedProgram, ports: Sequence[Port]
) -> tuple[list[OutputSpec], list[Any]]:
    """A spec for each result, which is a port or a Python constant. Sets their container."""
    labels, places = output_names(model), iter(range(len(model.graph.native.outputs)))
    heirs = {port.place: port for port in ports}
    pairs: list[tuple[OutputSpec, Any]] = []
    for spec, result in zip(shell.graph_signature.output_specs, shell.graph.output_node().args[0]):
        if not isinstance(result, torch.fx.Node):
            pairs.append((spec, result))
        elif (place := next(places)) in heirs:
            pairs.append((spec, heirs[place]))
    if [(port.place, port.name) for port in ports] != list(enumerate(labels)):
        new = OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(""), None)
        pairs = [pair for pair in pairs if isinstance(pair[1], Port)]
        pairs += [(new, port) for port in ports if port.place is None]
        calling: Any = shell.module_call_graph[0].signature
        names = [port.name for port in ports if port.name]
        has_keys = any(_leaf_keys(calling.out_spec))
        blank = dict.fromkeys(names, 0) if has_keys else (0,) * len(names) if names[1:] else 0
        calling.out_spec = pytree.tree_structure(blank)
    return [spec for spec, _ in pairs], [result for _, result in pairs]


def _restore_names(program: ExportedProgram) -> None:
    """The writer kept the new inputs' names clear of those of the old nodes."""
    nodes = {node.name: node for node in program.graph.nodes}
    given = [
        spec for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT
    ]
    placeholders = list(program.graph.find_nodes(op="placeholder"))[-len(given) :]
    for spec, node in zip(given, placeholders):
        if nodes.setdefault(spec.arg.name, node) is not node:
            raise InputError(f"the program has a node named '{spec.arg.name}' already")
        node.name = node.target = spec.arg.name


def _name_outputs(program: ExportedProgram, model: Model, ports: Sequence[Port]) -> None:
    """Where the name is free, and the node has none that anything refers to."""
    taken = {node.name for node in program.graph.nodes}
    for port, node in zip(ports, program.graph.output_node().args[0]):
        is_bound = node.op == "placeholder" or port.value in model.boundaries
        if is_usable_name(port.name) and port.name not in taken and not is_bound:
            node.name = port.name


def is_usable_name(name: str) -> bool:
    is_taken = keyword.iskeyword(name) or name in ("self", "torch")
    return name.isascii() and name.isidentifier() and not is_taken


def _restore_constants(
    program: ExportedProgram, specs: Sequence[OutputSpec], results: Sequence[Any]
) -> None:
    """Also renews the outputs' names, as an input may be one."""
    output = program.graph.output_node()
    tensors = iter(output.args[0])
    output.args = (tuple(next(tensors) if isinstance(r, Port) else r for r in results),)
    program.graph_signature.output_specs = list(map(output_spec, specs, output.args[0]))
