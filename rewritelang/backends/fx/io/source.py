"""What is kept of the model that was opened."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram

from rewritelang.backends.fx.types.bounds import Bounds
from rewritelang.ir import Node, Value

DIALECTS = ("default", "functional", "core")
# Where a node's metadata has its fake value: as make_fx and export put it, and as Dynamo does.
VAL, EXAMPLE_VALUE = "val", "example_value"


@dataclass
class Source:
    """A model in any of its forms; a blank one has no module.

    `exact` says that the sizes in the nodes' metadata hold for every run. Where they don't,
    `examples` has a result for each node, good for its dtype and rank only.
    `in_place` marks a compiler's own graph. That compiler visits the bodies itself, and may put
    other data into the attributes.
    """

    module: fx.GraphModule | None
    dialect: str = "default"
    exact: bool = True
    trained: bool = False
    differentiable: bool = True  # false for the graphs that autograd has made
    keeps_strides: bool = False  # whoever reads the outputs relies on their exact layout
    in_place: bool = False
    record_key: str = VAL
    program: ExportedProgram | None = None
    extra_files: Mapping[str, Any] = field(default_factory=dict)
    lifted: Mapping[str, Any] = field(default_factory=dict)  # state, by its placeholder's name
    updated: frozenset[str] = frozenset()  # placeholders that an output is copied into
    ranges: Mapping[Any, Any] = field(default_factory=dict)
    bounds: Bounds = field(default_factory=dict)  # the user's, which narrow the ranges
    samples: list[Any] | None = None  # one for each placeholder that isn't lifted
    examples: Mapping[fx.Node, Any] = field(default_factory=dict)
    seen_writing: frozenset[fx.Node] = frozenset()  # altered an argument in the example run


class Loaded(NamedTuple):
    """A node's `native`: the FX node, and the values that it read at first.

    `values` holds the value of every node of its FX graph. `in_place` marks a call that writes
    to its first argument, and was loaded as its functional form.
    """

    node: fx.Node
    inputs: tuple[Value, ...]
    values: Mapping[fx.Node, Value]
    in_place: bool = False


class Frame(NamedTuple):
    """A graph's `native`: its module, the attribute that holds a body, and its first outputs."""

    module: fx.GraphModule
    attribute: str
    outputs: tuple[Value, ...]


def recorded(value: Value) -> Any:
    """The fake tensor or number that the model records for a loaded value."""
    return None if value.native is None else record_of(value.native)


def record_of(node: fx.Node) -> Any:
    return node.meta[VAL] if VAL in node.meta else node.meta.get(EXAMPLE_VALUE)


def first_inputs(node: Node) -> list[Value]:
    """For each input of a node, the value that stood there when the model was loaded."""
    inputs = node.operands()
    if node.native is None:
        return inputs
    if len(node.native.inputs) == len(inputs):
        return list(node.native.inputs)
    successors = {value.current(): value for value in node.native.inputs}
    return [successors.get(value, value) for value in inputs]


def original_arguments(node: Node) -> tuple[Any, Any]:
    """A loaded node's arguments as the model spells them, with the values that it reads now."""
    loaded: Loaded = node.native
    now = dict(zip(loaded.inputs, node.inputs))

    def value(argument: fx.Node) -> Any:
        first = loaded.values[argument]
        return now.get(first) or first.current()

    return fx.map_arg((loaded.node.args, loaded.node.kwargs), value)


def original_target(node: fx.Node) -> Any:
    """A function, an operator, a method's name or a module."""
    if node.op == "call_module":
        return attribute(node.graph.owning_module, str(node.target))
    return node.target


def nested_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Those of its graph, and of the bodies that it holds."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            yield from each.graph.nodes


def attribute(module: torch.nn.Module | None, path: str) -> Any:
    found: Any = module
    for name in path.split("."):
        found = getattr(found, name)
    return found
