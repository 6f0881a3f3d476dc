"""ExportedPrograms: what they say of their graph, and a new one round a rewritten graph."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.utils import _pytree as pytree

from rewritelang.backends.fx.io.loading import Model
from rewritelang.backends.fx.io.pinning import with_graph
from rewritelang.backends.fx.io.planning import Plan
from rewritelang.backends.fx.io.source import Source, nested_nodes
from rewritelang.backends.fx.io.writing import Writer, outside_values, tensor_of
from rewritelang.backends.fx.memory.gradients import frozen
from rewritelang.backends.fx.ops.calls import is_composite, schema_of
from rewritelang.backends.fx.ops.names import operators_named
from rewritelang.backends.fx.types.bounds import assert_bounds, narrowed_ranges
from rewritelang.backends.fx.types.tensors import has_data
from rewritelang.errors import InputError
from rewritelang.ir import Value
from rewritelang.lang.compile.target import Target

_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
# A core program may hold these: torch leaves the first, and rules ask for the others.
_BESIDE_CORE = (
    "item", "linear", "matmul", "einsum", "scaled_dot_product_attention", "rms_norm",
    "instance_norm", "max_pool1d", "pad",
)  # fmt: skip
_MODE_ARGUMENTS = {"train", "training", "use_input_stats", "dropout_p"}
_BEFORE_NEW_BUFFERS = (InputKind.TOKEN, InputKind.PARAMETER, InputKind.BUFFER)


def program_source(program: ExportedProgram, extra_files: Mapping[str, Any]) -> Source:
    signature = program.graph_signature
    # An effect token has no target, and stands for state that every run changes.
    state = {**program.constants, **program.state_dict, None: torch.empty(0)}
    lifted = [spec for spec in signature.input_specs if spec.kind != InputKind.USER_INPUT]
    updated = {spec.target for spec in signature.output_specs if spec.kind in _UPDATES} | {None}
    updated_state = [spec.arg.name for spec in lifted if spec.target in updated]
    learns = signature.backward_signature is not None or bool(signature.parameters_to_mutate)
    samples = None
    if program.example_inputs is not None:
        args, kwargs = program.example_inputs
        keywords = program.call_spec.in_spec.child(1).context
        if set(keywords) == set(kwargs):
            samples = pytree.tree_leaves((args, [kwargs[name] for name in keywords]))
    return Source(
        program.graph_module,
        dialect="default" if program.dialect == "TRAINING" else dialect_of(program.graph),
        trained=learns or has_training_calls(program.graph_module),
        program=program,
        extra_files=extra_files,
        lifted={spec.arg.name: state[spec.target] for spec in lifted},
        updated=frozenset([*signature.user_inputs_to_mutate.values(), *updated_state]),
        ranges=program.range_constraints,
        samples=samples,
    )


def has_training_calls(module: fx.GraphModule) -> bool:
    """An export doesn't record its module's mode, but dropout or a norm's update shows it."""
    for node in nested_nodes(module):
        if isinstance(node.target, torch._ops.OpOverload):
            schema = schema_of(node.target)
            if not _MODE_ARGUMENTS.isdisjoint(schema.names):
                given = dict(zip(schema.names, schema.arranged(node.args, node.kwargs) or ()))
                # A norm without running statistics is the same in either mode.
                tells = "momentum" not in given or given.get("running_mean")
                if tells and any(map(given.get, _MODE_ARGUMENTS)):
                    return True
    return False


def dialect_of(graph: fx.Graph) -> str:
    """Of a graph that went through the dispatcher."""
    targets = {node.target for node in graph.nodes}
    operators = (each for each in targets if isinstance(each, torch._ops.OpOverload))
    return "functional" if any(map(_would_be_decomposed, operators)) else "core"


def takes_only_core(target: Target) -> bool:
    """Whether it names ATen operators, and none that torch would decompose."""
    names = [name for name in target.operators or () if name.startswith("aten.")]
    overloads = [list(operators_named(name)) for name in names]
    return bool(names) and all(any("core" in schema.tags for schema in each) for each in overloads)


def decomposed(program: ExportedProgram) -> ExportedProgram:
    """In core ATen, by torch's own table, which also covers operators that have no neutral form."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return program.run_decompositions()
    except Exception as failure:  # tracing may raise anything
        raise InputError(f"torch can't decompose the program: {failure}") from None


def _would_be_decomposed(operator: torch._ops.OpOverload) -> bool:
    schema = schema_of(operator)
    if not schema.name or "core" in schema.tags or schema.name in _BESIDE_CORE:
        return False
    return schema.name in ("t", "transpose") or is_composite(operator)


def write_program(model: Model, plan: Plan, freezes: bool) -> ExportedProgram:
    """Shares every unchanged weight with the original, and copies the state that a run changes."""
    writer = Writer(model, model.source.module, typed=True)
    old = model.source.program or _blank_program(model, len(plan.outputs))
    needed = outside_values(model, plan)
    state_dict: dict[str, Any] = type(old.state_dict)()
    constants: dict[str, Any] = {}
    copies: dict[int, Any] = {}
    aliases: dict[int, Any] = {}
    inputs: list[InputSpec] = []
    kept = {_identity(model.stored[value]) for value in needed if value in model.stored}

    def keep(spec: InputSpec, value: Value) -> None:
        if spec.target is not None:
            held = model.stored[value]
            changes = value in model.mutated or value.name in model.source.updated
            stays = changes or model.source.trained or value in model.boundaries
            if not stays and _identity(held) not in kept:
                return
            held = copy.deepcopy(held, copies) if changes else held
            held = frozen(held, aliases) if freezes else held
            (state_dict if spec.target in old.state_dict else constants)[spec.target] = held
        writer.placeholder(value)
        inputs.append(dataclasses.replace(spec, arg=copy.copy(spec.arg)))

    pairs = list(zip(old.graph_signature.input_specs, model.placeholders))
    lead = next(
        (i for i, (s, _) in enumerate(pairs) if s.kind not in _BEFORE_NEW_BUFFERS), len(pairs)
    )
    for pair in pairs[:lead]:
        keep(*pair)
    taken = {path.split(".")[0] for path in (*old.state_dict, *old.constants)}
    for value, device in needed.items():
        if value not in model.stored:
            while (target := writer.fresh_name("folded")) in taken:
                pass
            state_dict[target] = tensor_of(model, value, device)
            argument = specs.TensorArgument(writer.placeholder(value, f"b_{target}", device).name)
            inputs.append(InputSpec(InputKind.BUFFER, argument, target, persistent=True))
    for pair in pairs[lead:]:
        keep(*pair)
    results: Any = writer.write(plan).args[0]
    assert_bounds(writer.graph, model.source.bounds)
    outputs = list(map(output_spec, old.graph_signature.output_specs, results))

    program = with_graph(old, writer.graph, writer.attributes)
    program._graph_signature = specs.ExportGraphSignature(inputs, outputs)
    program._state_dict, program._constants = state_dict, constants
    program._range_constraints = narrowed_ranges(
        old.range_constraints, model.source.bounds, old.graph_module
    )
    program._guards_code = list(old._guards_code)
    program._module_call_graph = list(map(_call_entry, old.module_call_graph))
    return program


def output_spec(spec: OutputSpec, result: Any) -> OutputSpec:
    if not isinstance(result, fx.Node):
        return spec
    return dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=result.name))


def _call_entry(entry: ModuleCallEntry) -> ModuleCallEntry:
    """A copy, since torch's passes rename its arguments in place."""
    if (old := entry.signature) is None:
        return copy.copy(entry)
    inputs, outputs = copy.deepcopy((old.inputs, old.outputs))
    return ModuleCallEntry(entry.fqn, dataclasses.replace(old, inputs=inputs, outputs=outputs))


def _identity(held: Any) -> Hashable:
    """Equal for tied weights, which a file gives back as two tensors in one memory."""
    if has_data(held) and held.numel():
        return held.device, held.data_ptr(), held.shape, held.stride()
    return id(held)


def _blank_program(model: Model, output_count: int) -> ExportedProgram:
    """A program with a blank model's interface, and nothing in between."""
    from torch._export.verifier import TrainingIRVerifier, Verifier

    writer = Writer(model, None, typed=True)
    nodes = [writer.placeholder(value) for value in model.placeholders]
    writer.graph.output(())
    examples = tuple(
        torch.zeros(
            [n if isinstance(n, int) else n.node.hint for n in fake.shape], dtype=fake.dtype
        )
        for fake in (node.meta["val"] for node in nodes)
    )
    in_spec, out_spec = map(pytree.tree_structure, ((examples, {}), (0,) * output_count))
    signature = ModuleCallSignature([], [], in_spec, out_spec, [node.name for node in nodes])
    inputs = [InputSpec(InputKind.USER_INPUT, specs.TensorArgument(n.name), None) for n in nodes]
    program = ExportedProgram(
        {}, writer.graph, specs.ExportGraphSignature(inputs, []), {}, model.symbols.ranges,
        [ModuleCallEntry("", signature)], (examples, {}),
        verifiers=[TrainingIRVerifier if model.source.dialect == "default" else Verifier],
    )  # fmt: skip
    output = OutputSpec(OutputKind.USER_OUTPUT, specs.TensorArgument(""), None)
    program.graph_signature.output_specs += [output] * output_count
    return program
