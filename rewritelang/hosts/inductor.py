"""Rules inside `torch.compile`: as a pass in Inductor's hooks, and ahead of any backend."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import fx
from torch._dynamo.backends.registry import list_backends, lookup_backend
from torch._dynamo.exc import InvalidBackend
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import unset_fake_temporarily

from rewritelang.backends.fx.backend import FxBackend
from rewritelang.backends.fx.io.editing import Decompositions, Editor
from rewritelang.backends.fx.io.modules import is_from_dynamo, module_source, write_graph
from rewritelang.backends.fx.io.source import VAL, Source, record_of
from rewritelang.backends.fx.ops.calls import is_composite
from rewritelang.backends.fx.ops.names import operators_named
from rewritelang.errors import InputError, suggestion
from rewritelang.ir import Node, Unknown, Value
from rewritelang.ir.edit import Edit
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.driver import rewrite
from rewritelang.rewrite.run import Options
from rewritelang.threads import graph_work

aten = torch.ops.aten


class InductorPass(CustomGraphPass):
    """Serves any of the pre-grad, joint and post-grad hooks.

    `counts` says how often each rule has fired. It never sees a graph that Inductor had cached.
    """

    def __init__(self, rules: Sequence[Rule], options: Options) -> None:
        self.counts: Counter[str] = Counter()
        self._rules = rules
        self._options = options

    def __call__(self, graph: fx.Graph) -> None:
        module = graph.owning_module or fx.GraphModule({}, graph)
        is_functional = any(VAL in node.meta for node in graph.nodes) and not is_from_dynamo(graph)
        stage = _AfterAutograd if is_functional else _BeforeAutograd
        # The casts of autocast are calls in a functional graph, and mustn't be made again.
        casting = torch._C._DisableAutocast() if is_functional else nullcontext()
        with graph_work(), unset_fake_temporarily(), casting:
            backend = stage.of(module)
            if counts := rewrite(backend, self._rules, self._options).counts:
                backend.write_back()
                self.counts.update(counts)

    def uuid(self) -> bytes:
        """Inductor's cache key: the rules' text, which of them are on, which of their operators
        are defined, and this package's code."""
        declared = {each for r in self._rules for rules in r.operators.values() for each in rules}
        texts = sorted({s.text for rule in (*self._rules, *declared) for s in rule.sources})
        names = [rule.name for rule in self._rules]
        called = {name for rule in self._rules for name in rule.native_calls.values()}
        defined = sorted(filter(operators_named, called))
        code = tuple(sorted(map(str, Path(__file__).parents[1].rglob("*.py"))))
        return get_hash_for_files(code, repr((texts, names, defined, self._options)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # Inductor copies its settings, and `counts` has to stay one


class RewritingBackend:
    """A backend for `torch.compile` that rewrites Dynamo's graph, and hands it to another."""

    def __init__(self, rewriting: InductorPass, compiler: str | Callable[..., Any]) -> None:
        if not (isinstance(compiler, str) or callable(compiler)):
            raise InputError(f"a backend is a name or a callable, not {type(compiler).__name__}")
        try:
            lookup_backend(compiler)
        except InvalidBackend:
            hint = suggestion(str(compiler), list_backends(exclude_tags=()))
            raise InputError(f"torch.compile has no backend '{compiler}'{hint}") from None
        self.counts = rewriting.counts
        self._rewriting = rewriting
        self._compiler = compiler

    def __call__(
        self, module: fx.GraphModule, inputs: Any, mode: str | None = None, options: Any = None
    ) -> Any:
        for each in module.modules():
            if isinstance(each, fx.GraphModule):
                self._rewriting(each.graph)
                each.recompile()
        if self._compiler == "inductor":
            return torch._TorchCompileInductorWrapper(mode, options, None)(module, inputs)
        return torch._TorchCompileWrapper(self._compiler, mode, options, None)(module, inputs)


class _Stage(FxBackend):
    """A compiler's own graph."""

    def write_back(self) -> None:
        assert self.source.module is not None
        editor = Editor(self.model, self.source.module)
        added = editor.take_over(write_graph(self.model, self._plan(), typed=False))
        editor.drop_needless_copies(self._lowered(editor, added))

    def _lowered(self, editor: Editor, added: list[fx.Node]) -> list[fx.Node]:
        """The new nodes, once they call only what the stage accepts."""
        return added


class _BeforeAutograd(_Stage):
    """Torch's functions and methods as the model calls them. Any operator may be written."""

    @classmethod
    def of(cls, module: fx.GraphModule) -> Self:
        source = module_source(module)
        results = (record_of(node) for node in module.graph.nodes if node.op.startswith("call"))
        trained = not source.exact or any(getattr(r, "requires_grad", False) for r in results)
        return cls(dataclasses.replace(source, trained=trained, in_place=True, keeps_strides=True))

    def review(self, change: Edit) -> str | None:
        if torch._C._is_any_autocast_enabled() and any(map(self._is_recast, change.added)):
            return "autocast would give the replacement another dtype"
        return super().review(change)

    def _is_recast(self, node: Node) -> bool:
        if node.attrs.schema is None or not node.outputs[0].is_tensor:
            return False
        symbols = self.model.symbols
        with suppress(Unknown):
            fakes = [symbols.fake(value, self.model.device) for value in node.operands()]
            result = symbols.run(node.attrs, fakes)
            first = result[0] if node.attrs.unpacked else result
            return first.dtype != symbols.fake(node.outputs[0], self.model.device).dtype
        return True


class _AfterAutograd(_Stage):
    """Functional ATen, decomposed: the joint graph, or a forward or a backward one."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._is_backward: dict[Value, bool] = {}
        self._has_views = str(aten.view.default) in self.model.targets

    @classmethod
    def of(cls, module: fx.GraphModule) -> Self:
        from torch._inductor.pattern_matcher import stable_topological_sort

        stable_topological_sort(module.graph)  # Inductor's own patterns may leave it unsorted
        return cls(Source(module, "core", differentiable=False, keeps_strides=True, in_place=True))

    def review(self, change: Edit) -> str | None:
        read = (value for value in change.used if value.native is not None and not value.const)
        if any(record_of(value.native) is None for value in read):
            return "the compiler has recorded no type for an operand"
        for old, new in zip(change.old, change.new):
            if self._needs_tangent(new) and not self._needs_tangent(old):
                return "the forward pass would need a value of the backward pass"
        return super().review(change)

    def _needs_tangent(self, value: Value) -> bool:
        known, stack = self._is_backward, [value]
        while stack:
            top = stack.pop()
            operands = top.producer.operands() if top.producer else []
            if missing := [each for each in operands if each not in known]:
                stack += [top, *missing]
            else:
                is_tangent = top.producer is None and top.name.startswith("tangents")
                known[top] = is_tangent or any(known[each] for each in operands)
        return known[value]

    def _lowered(self, editor: Editor, added: list[fx.Node]) -> list[fx.Node]:
        from torch._inductor.decomposition import select_decomp_table

        table = select_decomp_table()
        added = editor.decompose(added, lambda target: _is_decomposed(target, table), table)
        for node in added:
            if node.target is aten.view.default and not self._has_views:
                # After the joint graph Inductor picks layouts freely, so it has only reshapes.
                node.target = aten.reshape.default
            elif isinstance(node.target, OpOverload) and node.target.namespace != "aten":
                # By these it gives a custom kernel the strides that eager would.
                node.meta["eager_input_vals"] = fx.map_arg((node.args, node.kwargs), record_of)
        return added


def _is_decomposed(target: OpOverload, table: Decompositions) -> bool:
    return target in table or (target.namespace == "aten" and is_composite(target))
