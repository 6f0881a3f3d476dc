"""Edits an FX graph in place, and keeps the fake values in its metadata true."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils import _pytree as pytree

from rewritelang.backends.fx.io.loading import Model
from rewritelang.backends.fx.io.source import VAL, attribute, record_of
from rewritelang.backends.fx.io.writing import INHERITED, Writer
from rewritelang.backends.fx.memory.effects import VIEWS, is_pure_python
from rewritelang.backends.fx.ops.calls import is_composite, schema_of

Decompositions = Mapping[Any, Callable[..., Any]]


class Editor:
    """Nodes that stay are the same objects afterwards, since compilers keep tables of them."""

    def __init__(self, model: Model, module: fx.GraphModule) -> None:
        self._module = module
        self._graph = module.graph
        self._symbols = model.symbols
        self._key = model.source.record_key
        self._traces: dict[str, fx.GraphModule] = {}

    def take_over(self, writer: Writer) -> list[fx.Node]:
        """Make the graph equal to one that was written from it. Gives the new nodes."""
        graph, end = self._graph, self._graph.output_node()
        placed: dict[fx.Node, fx.Node] = {}
        added, rewired = [], []
        for written in writer.graph.nodes:
            if (node := writer.originals.get(written)) is None:
                if written.op == "get_attr" and not _has(self._module, written.target):
                    self._module.register_buffer(written.target, writer.attributes[written.target])
                with graph.inserting_before(end):
                    node = graph.node_copy(written, placed.__getitem__)
                added.append(node)
            else:
                arguments: Any = fx.map_arg((written.args, written.kwargs), placed.__getitem__)
                if _operands(arguments) != _operands((node.args, node.kwargs)):
                    node.args, node.kwargs = arguments
                    rewired.append(node)
                if node is not end:
                    end.prepend(node)
            placed[written] = node
        kept = set(placed.values())
        for node in reversed(graph.nodes):
            if node not in kept:
                graph.erase_node(node)
        for node in added:
            node.meta.pop(self._key, None)
        self.refresh([*added, *rewired])
        return added

    def decompose(
        self, nodes: list[fx.Node], is_lacking: Callable[[OpOverload], bool], table: Decompositions
    ) -> list[fx.Node]:
        """Replace the lacking operators by what AOTAutograd would make of them.

        Gives the nodes that stay, and the new ones.
        """
        added: list[fx.Node] = []
        rewired: list[fx.Node] = []
        for node in nodes:
            if not (_gives_tensors(node) and is_lacking(node.target)):  # type: ignore[arg-type]
                continue
            traced = self._traced(node, table)
            copies = dict(zip(traced.graph.find_nodes(op="placeholder"), node.all_input_nodes))
            with self._graph.inserting_before(node):
                for inner in traced.graph.nodes:
                    if inner.op in ("call_function", "get_attr"):
                        added.append(self._inlined(inner, copies, node))
            results: Any = fx.map_arg(traced.graph.output_node().args[0], copies.__getitem__)
            is_single = isinstance(results, fx.Node)
            for old in [node] if is_single else list(node.users):
                rewired += old.replace_all_uses_with(results if is_single else results[old.args[1]])
                self._graph.erase_node(old)
            if not is_single:
                self._graph.erase_node(node)
        for node in reversed(added):
            if not node.users:  # further results that nothing reads
                self._graph.erase_node(node)
        self.refresh(rewired)
        return [node for node in (*nodes, *added) if node.users]

    def drop_needless_copies(self, nodes: Iterable[fx.Node]) -> None:
        """The plan copies where it isn't sure of a layout. The fake values settle that."""
        rewired: list[fx.Node] = []
        for node in nodes:
            if node.target is torch.ops.aten.clone.default:
                (x,) = node.all_input_nodes
                if _description(record_of(x)) == _description(record_of(node)) and _is_private(x):
                    rewired += node.replace_all_uses_with(x)
                    self._graph.erase_node(node)
        self.refresh(rewired)

    def refresh(self, nodes: Iterable[fx.Node]) -> None:
        """Work out these nodes' fake values, and those that take their strides or memory."""
        stale = set(nodes)
        for node in self._graph.nodes:
            if node in stale and self._refreshed(node):
                stale.update(node.users)

    def _refreshed(self, node: fx.Node) -> bool:
        old = record_of(node)
        if not _can_fake(node, is_new=old is None):
            return False
        args, kwargs = fx.map_arg((node.args, node.kwargs), record_of)
        with self._symbols.faking() as mode, enable_python_dispatcher():
            if node.op == "get_attr":
                held = attribute(self._module, str(node.target))
                new = mode.from_tensor(held, static_shapes=True)
            else:
                new = node.target(*args, **kwargs)  # type: ignore[operator]
            if old is not None and not _may_alias(node) and _description(new) == _description(old):
                return False
            node.meta[self._key] = new
            if isinstance(new, torch.Tensor) and self._key == VAL:
                node.meta["tensor_meta"] = _extract_tensor_metadata(new, include_contiguity=False)
        return True

    def _traced(self, node: fx.Node, table: Decompositions) -> fx.GraphModule:
        """Once for all like calls, since a model's layers repeat."""
        operands = node.all_input_nodes

        def call(*values: Any) -> Any:
            given = dict(zip(operands, values))
            args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
            return node.target(*args, **kwargs)  # type: ignore[operator]

        examples = list(map(record_of, operands))
        arguments = fx.map_arg((node.args, node.kwargs), lambda each: f"%{operands.index(each)}")
        key = repr((node.target, arguments, _description(examples)))
        if key not in self._traces:
            with self._symbols.fake_mode(), enable_python_dispatcher(), torch.no_grad():
                # Operands of one type may share a fake tensor, which the tracer would take for one.
                apart = pytree.tree_map_only(torch.Tensor, torch.detach, examples)
                traced = make_fx(dispatch_functionalize(call), table)(*apart)
            traced.graph.eliminate_dead_code()
            self._traces[key] = traced
        return self._traces[key]

    def _inlined(self, inner: fx.Node, copies: dict[fx.Node, fx.Node], outer: fx.Node) -> fx.Node:
        node = copies[inner] = self._graph.node_copy(inner, copies.__getitem__)
        node.meta = {key: kept for key, kept in outer.meta.items() if key in INHERITED}
        if inner.op == "get_attr":
            node.target = f"folded_{node.name}"
            held = attribute(inner.graph.owning_module, str(inner.target))
            self._module.register_buffer(node.target, held)
        self._refreshed(node)
        return node


def _has(module: fx.GraphModule, path: str) -> bool:
    return hasattr(module, path.partition(".")[0])


def _operands(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found


def _can_fake(node: fx.Node, is_new: bool) -> bool:
    """A call that defines sizes keeps its value, which others refer to."""
    if node.op == "get_attr":
        return is_new
    if "unbacked_bindings" in node.meta or any(record_of(n) is None for n in node.all_input_nodes):
        return False
    if isinstance(node.target, OpOverload):
        return not schema_of(node.target).written and bool(schema_of(node.target).returns)
    is_plain = node.op == "call_function" and is_pure_python(node.target)
    return is_plain and (is_new or node.target is operator.getitem) or node.target is torch.tensor


def _may_alias(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return True
    schema = schema_of(node.target)
    return schema.returns_alias or schema.name in VIEWS


def _gives_tensors(node: fx.Node) -> bool:
    returns = schema_of(node.target).returns if isinstance(node.target, OpOverload) else ()
    return any("Tensor" in kind for kind in returns)


def _is_private(node: fx.Node) -> bool:
    """Whether its one user alone can reach its memory."""
    while len(node.users) == 1 and _gives_tensors(node):
        if not _may_alias(node):
            return isinstance(node.target, torch._ops.OpOverload) and not is_composite(node.target)
        node = node.all_input_nodes[0]
    return False


def _description(examples: Any) -> str:
    """As text, since comparing symbolic sizes would add guards."""

    def described(tensor: torch.Tensor) -> Any:
        is_strided = tensor.layout == torch.strided and not tensor.is_nested
        return tensor.dtype, tensor.device, tensor.shape, is_strided and tensor.stride()

    return repr(pytree.tree_map_only(torch.Tensor, described, examples))
