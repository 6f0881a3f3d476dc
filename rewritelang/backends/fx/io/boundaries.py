"""Keeps rewrites within the submodules whose call signatures a program preserves."""

from collections.abc import Iterator

from torch.export import ExportedProgram, ModuleCallSignature

from rewritelang.ir import Node, Value
from rewritelang.ir.edit import Edit


class Boundaries:
    """The arguments and results of those submodules have to stay, under their names."""

    def __init__(self, program: ExportedProgram | None) -> None:
        preserved = dict(_signatures(program))
        self._paths = {path.partition("@")[0] for path in preserved}
        self._names = {end.name for s in preserved.values() for end in (*s.inputs, *s.outputs)}

    def __contains__(self, value: Value) -> bool:
        return value.native is not None and value.name in self._names

    def objection(self, change: Edit) -> str | None:
        if not self._paths:
            return None
        read = (v.producer for v in change.used if v.is_tensor and v not in self)
        nodes = [*change.matched, *(node for node in read if node is not None and node.live)]
        if len(set(map(self._scope, nodes))) > 1:
            return "it crosses the border of a module whose call signature is preserved"
        return None

    def _scope(self, node: Node) -> tuple[str, ...]:
        """The calls of preserved submodules that the node is within."""
        loaded = node.origin.native
        stack = loaded.node.meta.get("nn_module_stack") or {} if loaded else {}
        return tuple(call for call, (path, _) in stack.items() if path in self._paths)


def _signatures(program: ExportedProgram | None) -> Iterator[tuple[str, ModuleCallSignature]]:
    for entry in program.module_call_graph if program else ():
        if entry.fqn and entry.signature is not None:
            yield entry.fqn, entry.signature
