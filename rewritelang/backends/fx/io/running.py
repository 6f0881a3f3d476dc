"""Runs FX graphs without leaving a trace on the model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from rewritelang.backends.fx.io.loading import Model
from rewritelang.backends.fx.io.modules import write_graph
from rewritelang.backends.fx.io.planning import Plan
from rewritelang.backends.fx.io.source import Source, attribute
from rewritelang.backends.fx.io.writing import Writer, outside_values
from rewritelang.backends.fx.memory.devices import holds_data, repeatable
from rewritelang.backends.fx.types.tensors import CPU, inverse_order, to_array, to_tensor
from rewritelang.errors import InputError
from rewritelang.ir import Value
from rewritelang.ir.semantics import CannotRun, Runner


class _DrawsInOrder(TorchDispatchMode):
    """Random operators fill memory in its order, so other strides would move the draws about."""

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in str(func)
        if not (is_random and isinstance(first, torch.Tensor)) or first.is_contiguous():
            return func(*args, **kwargs)
        results = func(in_order := first.contiguous(), *args[1:], **kwargs)

        def as_laid_out(result: torch.Tensor) -> torch.Tensor:
            if result is in_order:
                return first.copy_(result)
            is_alike = result.shape == first.shape
            return torch.empty_like(first, dtype=result.dtype).copy_(result) if is_alike else result

        return pytree.tree_map_only(torch.Tensor, as_laid_out, results)


class _Run(fx.Interpreter):
    """One seeded run, on copies of the tensors in `changing`."""

    def __init__(
        self, model: Model, graph: fx.Graph, fetch: Callable[[str], Any], changing: Iterable[Any]
    ) -> None:
        super().__init__(torch.nn.Module(), graph=graph)
        self.extra_traceback = False
        self.copies = {id(tensor): tensor.detach().clone() for tensor in changing}
        self._fetch = fetch
        self._stand_in = model.stand_in
        self._devices = list(model.devices)

    def own(self, held: Any) -> Any:
        return self.copies.get(id(held), held)

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call"):
            return super().run_node(node)
        tags = getattr(node.target, "tags", None)  # of an ATen operator; anything else may draw
        is_plain = tags is not None and torch.Tag.nondeterministic_seeded not in tags
        is_nested = isinstance(node.target, torch._ops.HigherOrderOperator)  # takes no mode
        with nullcontext() if is_plain or is_nested else _DrawsInOrder():
            return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_custom = isinstance(target, torch._ops.OpOverload) and target.namespace != "aten"
        return (is_custom and self._stand_in(target) or target)(*args, **kwargs)

    def fetch_attr(self, target: str) -> Any:
        return self.own(self._fetch(target))

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = self._fetch(target)
        state = (*module.named_buffers(), *module.named_parameters())
        swapped = {name: self.own(held) for name, held in state if id(held) in self.copies}
        if swapped:
            return torch.func.functional_call(module, swapped, tuple(args), dict(kwargs))
        return module(*args, **kwargs)

    def __call__(self, arguments: Sequence[Any]) -> Any:
        given = [each.device for each in arguments if isinstance(each, torch.Tensor)]
        try:
            with torch.no_grad(), repeatable({*self._devices, *given}):
                return self.run(*map(self.own, arguments), enable_io_processing=False)
        except Exception as failure:  # the model's own code may raise anything
            raise CannotRun(_first_line(failure)) from None


class _ExampleRun(_Run):
    """Notes each result's dtype, rank and device, and which calls alter their arguments."""

    def __init__(self, model: Model, module: fx.GraphModule) -> None:
        changing = [*_changing_state(model), *module.buffers()]
        super().__init__(model, module.graph, partial(attribute, module), changing)
        self.examples: dict[fx.Node, Any] = {}
        self.writing: set[fx.Node] = set()

    def run_node(self, node: fx.Node) -> Any:
        operands = pytree.tree_leaves([self.env[each] for each in node.all_input_nodes])
        tensors = [t for t in operands if isinstance(t, torch.Tensor) and not t.is_inference()]
        versions = [tensor._version for tensor in tensors]
        result = super().run_node(node)
        if versions != [tensor._version for tensor in tensors]:
            self.writing.add(node)
        self.examples[node] = _without_data(result)
        return result


def _without_data(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return torch.empty((0,) * result.ndim, dtype=result.dtype, device=result.device)
    is_sequence = isinstance(result, tuple | list) and not isinstance(result, torch.Size)
    return [_without_data(item) for item in result] if is_sequence else None


def with_examples(model: Model, example_inputs: Any) -> Source:
    """A traced module's source, with what one run on these positional arguments shows."""
    module = model.source.module
    assert module is not None
    given = example_inputs if isinstance(example_inputs, tuple | list) else (example_inputs,)
    samples = list(module.graph.process_inputs(*given))
    run = _ExampleRun(model, module)
    try:
        run(pytree.tree_map_only(torch.Tensor, torch.clone, samples))
    except CannotRun as failure:
        raise InputError(f"the module doesn't run on the example inputs: {failure}") from None
    return dataclasses.replace(
        model.source, samples=samples, examples=run.examples, seen_writing=frozenset(run.writing)
    )


def original_runner(model: Model) -> Runner:
    module = model.source.module
    if module is None:
        return lambda _: []
    if empty := [device for device in model.devices if not holds_data(device)]:
        raise CannotRun(f"it is on the {empty[0]} device, which holds no data here")
    return _runner(model, module.graph, partial(attribute, module), model.placeholders)


def plan_runner(model: Model, plan: Plan, tuned: bool = False) -> Runner:
    writer = write_graph(model, plan, typed=False)
    placeholders = [value for value in model.placeholders if value not in model.stored]
    if tuned and not model.mutated:
        return _compiled(model, writer, placeholders, model.graph.inputs)
    return _runner(model, writer.graph, writer.attributes.__getitem__, placeholders)


def fragment_runner(model: Model, inputs: Sequence[Value], plan: Plan, tuned: bool) -> Runner:
    writer = Writer(model, model.source.module, typed=False)
    plan.graph.inputs = list(inputs)
    for value in inputs:
        writer.placeholder(value, "given")
    try:
        for value, device in outside_values(model, plan).items():
            if value.const is not None or value in model.stored:
                writer.hold(value, _with_data(device))
        writer.write(plan)
    except KeyError as missing:
        raise CannotRun(f"the nodes also read {missing}") from None
    if tuned and not _changing_state(model):
        return _compiled(model, writer, inputs, inputs)

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        arguments = [_argument(model, *pair) for pair in zip(inputs, arrays)]
        once = _Run(model, writer.graph, writer.attributes.__getitem__, _changing_state(model))
        return _arrays(once(arguments))

    return run


def _compiled(
    model: Model, writer: Writer, placeholders: Sequence[Value], inputs: Sequence[Value]
) -> Runner:
    """For timing, in which the interpreter's own work on each node would count."""
    module = fx.GraphModule(writer.attributes, writer.graph)

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        known = model.fixed | {v: _argument(model, v, array) for v, array in zip(inputs, arrays)}
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.no_grad(), repeatable(set(model.devices)):
                return _arrays(module.forward(*(known[value] for value in placeholders)))
        except Exception as failure:  # the model's own code may raise anything
            raise CannotRun(_first_line(failure)) from None
        finally:
            torch.set_num_threads(threads)

    return run


def _runner(
    model: Model, graph: fx.Graph, fetch: Callable[[str], Any], placeholders: list[Value]
) -> Runner:
    inputs, state = list(model.graph.inputs), _changing_state(model)

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if len(arrays) != len(inputs):
            raise CannotRun(f"the model takes {len(inputs)} inputs, not {len(arrays)}")
        given = {value: _argument(model, value, array) for value, array in zip(inputs, arrays)}
        known = model.stored | model.fixed | given
        once = _Run(model, graph, fetch, state)
        results = once([known[value] for value in placeholders])
        changed = [given[value] for value in inputs if value in model.mutated]
        return _arrays([results, changed, [once.own(held) for held in state]])

    return run


def _changing_state(model: Model) -> list[torch.Tensor]:
    held = (each for value, each in model.stored.items() if value in model.mutated)
    return [each for each in held if isinstance(each, torch.Tensor)]


def _with_data(device: torch.device) -> torch.device:
    """The CPU stands in for the meta device, which serves for sites without weights."""
    return device if holds_data(device) else CPU


def _argument(model: Model, value: Value, array: np.ndarray) -> Any:
    """A copy, laid out like the example that the graph was traced with."""
    if not value.is_tensor:
        return np.asarray(array).tolist()
    device, order = _with_data(model.devices.of(value)), model.orders.get(value)
    if order and len(order) == array.ndim:
        return to_tensor(array.transpose(order), device).permute(inverse_order(order))
    return to_tensor(array, device)


def _arrays(results: Any) -> list[np.ndarray]:
    try:
        return [
            to_array(each) if isinstance(each, torch.Tensor) else np.array(each)
            for each in pytree.tree_leaves(results)
            if isinstance(each, torch.Tensor | int | float)
        ]
    except (TypeError, RuntimeError) as failure:  # no data, or a dtype that NumPy lacks
        raise CannotRun(_first_line(failure)) from None


def _first_line(failure: Exception) -> str:
    return (str(failure).strip() or type(failure).__name__).splitlines()[0][:300]
