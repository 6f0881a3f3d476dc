"""The PyTorch backend: ExportedPrograms and GraphModules."""

import dataclasses
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from rewritelang.backends import PICKLE_SUFFIXES
from rewritelang.backends.border import Border, Bounds, Cut
from rewritelang.backends.files import replacing
from rewritelang.backends.fx.archive.unusable import explain_unusable
from rewritelang.backends.fx.io import border, pinning, planning, ports, running, saving
from rewritelang.backends.fx.io.loading import COND, Model
from rewritelang.backends.fx.io.modules import write_module
from rewritelang.backends.fx.io.opening import open_source
from rewritelang.backends.fx.io.programs import (
    decomposed,
    program_source,
    takes_only_core,
    write_program,
)
from rewritelang.backends.fx.io.source import DIALECTS, Source
from rewritelang.backends.fx.memory.formats import Formats
from rewritelang.backends.fx.memory.gradients import Gradients
from rewritelang.backends.fx.ops import names, native, traits
from rewritelang.backends.fx.ops.calls import Call, make_call, schema_of
from rewritelang.backends.fx.ops.emission import Emission
from rewritelang.backends.fx.ops.neutral import registry
from rewritelang.backends.fx.types.bounds import admits, resolve
from rewritelang.backends.fx.types.tensors import CPU, has_data, to_array, to_tensor
from rewritelang.backends.fx.types.traced import follow_sizes
from rewritelang.errors import InputError
from rewritelang.ir import (
    Constant,
    Dim,
    Effect,
    Graph,
    Node,
    TensorType,
    Unknown,
    Value,
    folding,
    in_running_order,
    lifting,
)
from rewritelang.ir.backend import Backend, NativeCall, Port
from rewritelang.ir.builder import Builder
from rewritelang.ir.edit import Edit
from rewritelang.ir.folding import ROOM_KEY, recorded_room
from rewritelang.ir.ops import Op
from rewritelang.ir.semantics import Runner
from rewritelang.ir.traits import Trait
from rewritelang.lang.compile.target import Target
from rewritelang.rewrite import declared
from rewritelang.threads import exclusive


class FxBackend(Backend):
    name = "fx"
    emission = Emission
    # By whether the tensor moves to another device, and by whether it has a gradient.
    lifted_in_context = ("cast", "identity", "take")

    def __init__(self, source: Source) -> None:
        self.source = source
        self.model = Model(source)
        self._given = self.model  # before it was decomposed
        self.graphs = [self.model.graph]
        self._is_loaded = False  # until then lifting only types a node
        self.gradients = Gradients(self.model)
        self._formats = Formats(self.model.placements)
        self._declared_types = declared.DeclaredTypes(self)
        self.model.stand_in = self._stand_in
        if source.module is not None:
            self.room = recorded_room(_custom_metadata(source.module))
            with exclusive:
                self.model.load(partial(lifting.lift, self))
        self._is_loaded = True

    @classmethod
    def open(
        cls,
        model: Any,
        example_inputs: Any = None,
        trust: bool = False,
        training: bool = False,
        sizes: Bounds | None = None,
        edits: Border | None = None,
        target: Target | None = None,
    ) -> Self:
        """From a path, `package.module:function`, an ExportedProgram or a GraphModule.

        `example_inputs` are a traced module's positional arguments, and tell dtypes and ranks.
        """
        if isinstance(model, Path) and model.suffix.lower() in PICKLE_SUFFIXES and not trust:
            raise InputError(explain_unusable(model))
        with exclusive:
            source = open_source(model, trust)
        backend = cls(dataclasses.replace(source, trained=source.trained or training))
        if example_inputs is not None and not source.exact:
            backend = cls(running.with_examples(backend.model, example_inputs))
        backend = (edits or Border()).applied_to(backend.bounded(sizes, {}) if sizes else backend)
        if target and takes_only_core(target) and backend.source.dialect != "core":
            given, backend = backend.model, backend._edited(decomposed, backend.source.bounds)
            # A functional program gives its updates as outputs, so they couldn't be compared.
            if not given.mutated.intersection(given.placeholders):
                backend._given = given
        return backend

    @classmethod
    def blank(cls, inputs: Mapping[str, TensorType], **target: Any) -> Self:
        dialect = target.get("dialect", "default")
        if dialect not in DIALECTS:
            raise InputError(f"the dialect is one of {', '.join(DIALECTS)}, not {dialect}")
        backend = cls(Source(None, dialect))
        model = backend.model
        model.placeholders = [Value(*each, name) for name, each in inputs.items()]
        model.graph.inputs = list(model.placeholders)
        model.orders.update(dict.fromkeys(model.placeholders, ()))
        return backend

    def reopen(self) -> Self:
        if self.source.module is None:
            inputs = {value.name: value.type for value in self.model.placeholders}
            fresh = self.blank(inputs, dialect=self.source.dialect)
        else:
            fresh = type(self)(self.source)
        fresh.declarations = self.declarations
        fresh._given = fresh.model if self._given is self.model else self._given
        return fresh

    # Editing the border

    def named_values(self) -> Mapping[str, Value]:
        computed = (value for node in self.model.graph.nodes for value in node.outputs)
        return {v.name: v for v in (*self.model.placeholders, *computed) if v.native is not None}

    def bounded(self, sizes: Bounds, ranks: Mapping[str, int]) -> Self:
        if ranks:
            raise InputError(f"the rank of input '{min(ranks)}' is unknown; give example_inputs")
        bounds = {**self.source.bounds, **resolve(self.model.graph.inputs, sizes)}
        pins = {name: low for name, (low, high) in bounds.items() if low == high}
        if self.source.program is None or not pins:
            return type(self)(dataclasses.replace(self.source, bounds=bounds))
        left = {name: ends for name, ends in bounds.items() if name not in pins}
        return self._edited(partial(pinning.pinned, numbers=pins), left)

    def cut(self, part: Cut) -> Self:
        return self._edited(partial(border.cut, model=self.model, part=part), self.source.bounds)

    def renamed(self, names: Mapping[str, str]) -> Self:
        return self._edited(partial(border.renamed, names=names), self.source.bounds)

    def _edited(self, edit: Callable[[ExportedProgram], ExportedProgram], bounds: Any) -> Self:
        source = self.source
        if source.program is None:
            raise InputError("this takes an exported program; pass the module to torch.export")
        with exclusive:
            edited = program_source(edit(source.program), source.extra_files)
        return type(self)(dataclasses.replace(edited, trained=source.trained, bounds=bounds))

    def with_border(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> Self:
        with torch.inference_mode(False):
            edit = partial(ports.written, model=self.model, inputs=inputs, outputs=outputs)
            return self._edited(edit, self.source.bounds)

    # Reading

    def output_names(self) -> list[str]:
        return ports.output_names(self.model)

    def lift(self, node: Node, graph: Graph) -> tuple[Op, Sequence[Any]] | None:
        if self._is_loaded and self.gradients.depend_on(node):
            return None
        return registry.lift(node, graph, self.source)

    def infer(self, node: Node) -> None:
        if node.native is not None and self.source.exact:
            return
        self._infer_by_torch(node)
        self._declared_types.infer(node)

    def _infer_by_torch(self, node: Node) -> None:
        follow_sizes(node)
        call: Call = node.attrs
        untyped = [v for v in node.outputs if v.is_tensor and v.shape is None]
        if node.native is not None or call.schema is None or not untyped:
            return
        symbols = self.model.symbols
        with exclusive, suppress(Unknown):
            operands = [symbols.fake(value, self.model.device) for value in node.operands()]
            result = symbols.run(call, operands)
            for value, example in zip(node.outputs, result if call.unpacked else [result]):
                if value in untyped:
                    symbols.describe(value, example)
                    self.model.note_layout(value, example)

    def native_names(self, kind: str) -> tuple[str, ...]:
        if (target := self.model.targets.get(kind)) is None:  # copied from another model's graph
            target = next((s.overload for s in names.operators_named(kind) if s.kind == kind), None)
        return (kind,) if target is None else names.names_of(target)

    def traits_named(self, name: str) -> Trait:
        return traits.named(self.native_names(name))

    def native_call(self, node: Node) -> NativeCall:
        return native.native_call(node)

    def metadata(self, node: Node) -> Mapping[str, Any]:
        recorded = node.native.node.meta if node.native else {}
        return {**recorded, **(recorded.get("custom") or {})}

    def memory_order(self, value: Value) -> tuple[int, ...]:
        return self._formats.order_of(value)

    def location(self, node: Node) -> str:
        if node.origin.native is None:
            return ""
        source = node.origin.native.node
        modules = list((source.meta.get("nn_module_stack") or {}).values())
        path = source.target if source.op == "call_module" else modules[-1][0] if modules else ""
        lines = re.findall(r'File "(.*)", line (\d+)', source.meta.get("stack_trace") or "")
        line = ":".join(lines[-1]) if lines else ""
        return f"{path} ({line})" if path and line else path or line

    # Rewriting

    def emit(self, builder: Builder, op: Op, args: tuple[Any, ...]) -> Sequence[Value]:
        return registry.emit(self.emission(builder, self.model), op, args)

    def emit_native(
        self,
        builder: Builder,
        name: str,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        count: int,
    ) -> Sequence[Value]:
        return native.emit_native(self.emission(builder, self.model), name, args, keywords, count)

    def objection(self, graph: Graph, old: Value, new: Value) -> str | None:
        return planning.objection(self.model, graph, old, new)

    def required_sizes(self, node: Node) -> Sequence[Dim]:
        return traits.required_sizes(node)

    def review(self, change: Edit) -> str | None:
        must_stay = self.source.trained and not change.is_deliberate
        if must_stay and (reason := self.gradients.difference(change)):
            return f"training would give other gradients: {reason}"
        return self.model.boundaries.objection(change)

    def note(self, change: Edit) -> None:
        self.gradients.note(change)
        self._formats.forget()

    def remarks(self) -> list[str]:
        if self.source.trained or not self.gradients.changed:
            return []
        effect = (
            "its parameters are frozen"
            if self.gradients.freezes
            else "its gradients may differ at ties"
        )
        return [f"The result is for inference: {effect}. --training keeps the gradients."]

    def evaluate(self, node: Node) -> list[np.ndarray] | None:
        call: Call = node.attrs
        sizes = [folding.static_bytes(value.type) for value in node.outputs]
        is_known = call.name or node.op  # the quantizers aren't ATen's
        if (
            not (call.schema and is_known and names.computes_on_tensors(call.schema))
            or any(size is None or size > folding.LARGEST_FOLD for size in sizes)
            or call.argument("device") not in (None, CPU if self.source.exact else None)
        ):
            return None
        operands = [to_tensor(value.const.array()) for value in node.operands() if value.const]
        args, kwargs = call.schema.spelled(call.filled(operands)[0])
        try:
            with torch.autocast("cpu", enabled=False), CPU:  # whatever the caller has set
                result = call.target(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return None
        results = result if call.unpacked else [result]
        return list(map(to_array, results)) if all(map(has_data, results)) else None

    def only_checks(self, node: Node) -> bool:
        return node.is_unused() and node.attrs.name.startswith(("_assert", "sym_constrain_range"))

    def written_copies(self) -> list[tuple[str, str, str]]:
        steps = (step for step in self._plan().steps if step.outputs is not step.node.outputs)
        copies = [(str(step.call.target), f"ahead of {step.node.origin.name}") for step in steps]
        # To a chip, which knows no strides, `contiguous` is a reshape that changes nothing.
        return [(k, "reshape" if "contiguous" in k else "identity", at) for k, at in copies]

    def taken_branch(self, node: Node) -> Graph | None:
        inner = (each for body in node.bodies for each in body.nodes)
        if not node.bodies or any(each.effects & Effect.NO_MATCH for each in (node, *inner)):
            return None
        if node.attrs.target is not COND:  # only switches gradients on or off
            stays = self.source.trained or not self.gradients.detach_operands(node)
            return None if stays else node.bodies[0]
        condition = node.attrs.filled(node.inputs)[0][0]
        if isinstance(condition, Value):
            condition = condition.const and condition.const.uniform()
        return None if condition is None else node.bodies[0 if condition else 1]

    def sharing_key(self, value: Value) -> Hashable | None:
        if value in self.model.paths:
            return None  # a submodule reads its own tensors
        stored = self.model.stored.get(value)
        if stored is not None:
            # Norms reject running statistics that require a gradient.
            return stored.device, self.model.orders.get(value, value), stored.requires_grad
        return (self.model.device, (), False) if len(self.model.devices) < 2 else None

    # Writing

    def _plan(self) -> planning.Plan:
        return planning.plan(self.model, self.model.graph)

    def node_count(self) -> int:
        return self._plan().call_count()

    def export(self) -> Any:
        is_module = self.source.module is not None and self.source.program is None
        write = write_module if is_module else write_program
        with exclusive, torch.inference_mode(False):  # or autograd couldn't use new constants
            written: Any = write(self.model, self._plan(), self.gradients.freezes)
        if self.room is not None:
            module = written if is_module else written.graph_module
            custom = {**_custom_metadata(module), ROOM_KEY: self.room}
            module.meta = {**module.meta, "custom": custom}
        return written

    def save(self, path: Path, check: Callable[[Path], None] | None = None) -> None:
        model = self.export()
        with replacing(path) as temporary:
            with exclusive:
                saving.save(model, temporary, self.source.extra_files)
            if check is not None:
                check(temporary)

    # Running

    def runner(self, original: bool = False, tuned: bool = False) -> Runner:
        if original:
            return running.original_runner(self._given)
        return running.plan_runner(self.model, self._plan(), tuned)

    def has_kernel(self, kind: str) -> bool:
        if not (schemas := names.operators_named(kind)):
            return kind in self.model.targets or names.registered(kind) is not None
        return any(names.has_kernel(each, self.model.device) for each in schemas)

    def _stand_in(self, target: Any) -> Callable[..., Any] | None:
        """A function that computes what the operator is declared to, if nothing else can."""
        kind = names.kind_of(target)
        self.model.targets.setdefault(kind, target)
        return partial(self._as_declared, target) if declared.stands_in(self, kind) else None

    def _as_declared(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        schema, scratch = schema_of(target), self.blank({})
        scratch.declarations, scratch.model.targets = self.declarations, self.model.targets
        given = pytree.tree_map_only(
            torch.Tensor, lambda each: Value.of(Constant.of(to_array(each))), (args, kwargs)
        )
        call, inputs = make_call(
            target, schema.arranged(*given) or (), None, schema.returns_several
        )
        node = Node(schema.kind, inputs, [Value() for _ in schema.returns], call)
        nodes, results = declared.expansion(scratch, scratch.graphs[0], node)
        defined = list(filter(None, results))
        arrays = dict(zip(defined, scratch.fragment([], nodes, defined)([])))
        tensors = [value and to_tensor(arrays[value], self.model.device) for value in results]
        return tensors if schema.returns_several else tensors[0]

    def prepare_fork(self) -> bool:
        return all(device.type in ("cpu", "meta") for device in self.model.devices)

    def sample_inputs(self) -> list[np.ndarray] | None:
        model = self.model
        arguments = [value for value in model.placeholders if value not in model.stored]
        samples = dict(zip(arguments, self.source.samples or ()))
        given: list[Any] = [samples.get(value) for value in model.graph.inputs]
        if not samples or not all(has_data(each) or isinstance(each, int) for each in given):
            return None
        arrays = [np.array(each if isinstance(each, int) else to_array(each)) for each in given]
        fits = not self.source.bounds or all(map(admits, model.graph.inputs, arrays))
        return arrays if fits else None

    def fragment(
        self,
        inputs: Sequence[Value],
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        tuned: bool = False,
    ) -> Runner:
        plan = planning.loose_plan(self.model, in_running_order(nodes), outputs)
        return running.fragment_runner(self.model, inputs, plan, tuned)


def _custom_metadata(module: torch.fx.GraphModule) -> Mapping[str, Any]:
    return found if isinstance(found := module.meta.get("custom"), Mapping) else {}
