"""GraphModules: what they say of their graph, and a new one round a rewritten graph."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._ops import OperatorBase

from rewritelang.backends.fx.io.loading import Model
from rewritelang.backends.fx.io.planning import Plan
from rewritelang.backends.fx.io.programs import dialect_of, has_training_calls
from rewritelang.backends.fx.io.source import EXAMPLE_VALUE, VAL, Source
from rewritelang.backends.fx.io.writing import Writer, outside_values
from rewritelang.backends.fx.memory.effects import is_pure_python
from rewritelang.backends.fx.memory.gradients import frozen


def module_source(module: fx.GraphModule) -> Source:
    """Sizes in the metadata are an example's, unless the graph was made for just those."""
    ranges = getattr(module, "range_constraints", None)
    if ranges is not None:
        return Source(module, trained=has_training_calls(module), ranges=ranges)
    if is_from_dynamo(module.graph):
        return Source(module, trained=module.training, record_key=EXAMPLE_VALUE)
    if _is_from_make_fx(module.graph):
        return Source(module, dialect_of(module.graph), trained=module.training)
    examples = {
        node: node.meta[key]
        for node in module.graph.nodes
        for key in (EXAMPLE_VALUE, VAL)
        if key in node.meta
    }
    return Source(module, exact=False, trained=module.training, examples=examples)


def is_from_dynamo(graph: fx.Graph) -> bool:
    """Its guards hold each run to the static sizes in the metadata."""
    return any(EXAMPLE_VALUE in node.meta for node in graph.nodes) and not any(
        VAL in node.meta for node in graph.find_nodes(op="placeholder")
    )


def _is_from_make_fx(graph: fx.Graph) -> bool:
    """Such a graph has its sizes written into its calls, unlike one that fakes merely ran on."""
    calls = [node for node in graph.nodes if node.op.startswith("call")]
    operators = [node for node in calls if isinstance(node.target, OperatorBase)]
    return (
        bool(operators)
        and all(VAL in node.meta for node in graph.find_nodes(op="placeholder") if node.users)
        and all(node.op == "call_function" for node in calls)
        and all(isinstance(n.target, OperatorBase) or is_pure_python(n.target) for n in calls)
    )


def write_graph(model: Model, plan: Plan, typed: bool) -> Writer:
    """The graph with a placeholder for each of the caller's arguments, and state as attributes."""
    writer = Writer(model, model.source.module, typed)
    for value in model.placeholders:
        if value not in model.stored:
            writer.placeholder(value)
    for value, device in outside_values(model, plan).items():
        writer.hold(value, device)
    writer.write(plan)
    return writer


def write_module(model: Model, plan: Plan, freezes: bool) -> fx.GraphModule:
    """Shares its submodules and parameters with the original, as a traced module does.

    If all the state that the graph read is still read, none is dropped, so checkpoints still load.
    """
    old = model.source.module
    assert old is not None
    writer = write_graph(model, plan, typed=model.source.exact)
    writer.graph.set_codegen(copy.copy(old.graph._codegen))
    writer.graph._tracer_cls = old.graph._tracer_cls
    wanted = list(writer.attributes.values())
    if model.source.trained or all(value.users for value in model.used_state):
        wanted += [*old.children(), *old.parameters(), *old.buffers()]
    module = fx.GraphModule(nn.Module(), fx.Graph(), type(old).__name__)
    _Copier(wanted, freezes).fill(module, old)
    for path, held in writer.attributes.items():
        if isinstance(held, torch.Tensor) and not hasattr(old, path.split(".")[0]):
            module.register_buffer(path, held)
        elif "." not in path and getattr(old, path, None) is not held:
            setattr(module, path, held)
    module.graph, module._tracer_cls = writer.graph, old._tracer_cls
    module.meta.update(old.meta)
    for name, held in vars(old).items():
        is_hooks = "hook" in name and name in vars(nn.Module())
        if is_hooks or not (hasattr(module, name) or isinstance(held, torch.Tensor)):
            vars(module)[name] = copy.copy(held) if is_hooks else held
    return module


class _Copier:
    """Puts the wanted layers and tensors where a module has them, each as what it was there."""

    def __init__(self, wanted: Sequence[Any], freezes: bool) -> None:
        layers = [each for each in wanted if isinstance(each, nn.Module)]
        within = (each for layer in layers for each in (*layer.parameters(), *layer.buffers()))
        self._wanted = set(map(id, (*wanted, *within)))
        self._freezes = freezes
        self._copies: dict[int, Any] = {}

    def fill(self, new: nn.Module, old: nn.Module) -> bool:
        """Says whether the old module had anything that is wanted."""
        new.training = old.training
        found = False
        for table in _tables(old):
            for name, held in table.items():
                if id(held) in self._wanted:
                    kept = self._shared(held)
                elif not (isinstance(held, nn.Module) and self.fill(kept := nn.Module(), held)):
                    continue
                if table is old._buffers:
                    new.register_buffer(name, kept, name not in old._non_persistent_buffers_set)
                else:
                    setattr(new, name, kept)
                found = True
        return found

    def _shared(self, held: Any) -> Any:
        """The thing itself, unless it has parameters to freeze."""
        if not self._freezes:
            return held
        if not isinstance(held, nn.Module) or not any(p.requires_grad for p in held.parameters()):
            return frozen(held, self._copies)
        if id(held) not in self._copies:
            layer = self._copies[id(held)] = object.__new__(type(held))
            vars(layer).update(
                {n: copy.copy(v) if isinstance(v, dict | set) else v for n, v in vars(held).items()}
            )
            for table in _tables(layer):
                table.update({name: self._shared(each) for name, each in table.items()})
        return self._copies[id(held)]


def _tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers, module._modules, vars(module)
