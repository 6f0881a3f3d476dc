"""GraphModules: what they say of their graph, and a new one round a rewritten graph."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import fx

from rewritelang.backends.fx.loading import Model
from rewritelang.backends.fx.planning import Plan
from rewritelang.backends.fx.programs import has_training_calls
from rewritelang.backends.fx.source import Source
from rewritelang.backends.fx.writing import Writer, outside_values


def module_source(module: fx.GraphModule) -> Source:
    """Sizes in the metadata are an example's, unless an exported program guarantees them."""
    ranges = getattr(module, "range_constraints", None)
    if ranges is not None:
        return Source(module, trained=has_training_calls(module), ranges=ranges)
    examples = {
        node: node.meta[key]
        for node in module.graph.nodes
        for key in ("example_value", "val")
        if key in node.meta
    }
    return Source(module, exact=False, trained=module.training, examples=examples)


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


class _Holder(torch.nn.Module):
    """New attributes in front of a module's own, for a GraphModule to take what it needs from."""

    def __init__(self, module: torch.nn.Module, attributes: dict[str, Any]) -> None:
        super().__init__()
        self.training = module.training
        vars(self).update({path: held for path, held in attributes.items() if "." not in path})
        for path in attributes:
            first = path.split(".")[0]
            if first not in vars(self):
                vars(self)[first] = getattr(module, first)


def write_module(model: Model, plan: Plan) -> fx.GraphModule:
    """Shares its submodules and parameters with the original, as a traced module does."""
    old = model.source.module
    assert old is not None
    writer = write_graph(model, plan, typed=model.source.exact)
    writer.graph.set_codegen(copy.copy(old.graph._codegen))
    writer.graph._tracer_cls = old.graph._tracer_cls
    module = fx.GraphModule(_Holder(old, writer.attributes), writer.graph, type(old).__name__)
    module.meta.update(old.meta)
    for name, held in vars(old).items():
        is_hooks = name.startswith(("_forward_", "_backward_"))
        if is_hooks or not (hasattr(module, name) or isinstance(held, torch.Tensor)):
            vars(module)[name] = copy.copy(held) if is_hooks else held
    return module
