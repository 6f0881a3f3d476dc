"""What to tell of a model in which a rule has nowhere to start."""

from collections.abc import Iterable, Iterator, Sequence

from rewritelang.errors import printable
from rewritelang.ir.backend import Backend
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.sites import all_nodes


def absence(
    backend: Backend, rule: Rule, rules: Sequence[Rule], wanted_opsets: Iterable[tuple[str, int]]
) -> Iterator[str]:
    """That the top operator is missing, then each lead on where it went."""
    heads = [h for h in p.heads(rule.written_roots[0]) if isinstance(h, p.Call | p.Native)]
    names = dict.fromkeys(h.op.name if isinstance(h, p.Call) else h.name for h in heads)
    yield f"this {backend.name} model has no {' or '.join(names)}; `show` lists what it has"
    writers = {other.name for other in rules if names.keys() & other.emits.keys()}
    for writer, opset in sorted(wanted_opsets):
        if writer in writers:
            yield f"'{writer}' would write it from opset {opset}; --opset {opset} converts it first"
    yield from _namesakes(backend, {_stem(name) for name in names})


def missing_types(backend: Backend) -> str:
    """A note for a traced module that was opened without example inputs, or nothing."""
    untyped = any(value.is_tensor and not value.dtype for value in backend.graphs[0].inputs)
    if backend.name != "fx" or not untyped:
        return ""
    return (
        "Some inputs have no known dtype, so calls on them may have no neutral form. "
        "Pass example_inputs."
    )


def _namesakes(backend: Backend, stems: set[str]) -> Iterable[str]:
    found: dict[str, None] = {}
    for _, node in all_nodes(backend):
        spellings = [*backend.native_names(node.kind), *([node.op.name] if node.op else [])]
        if stems & set(map(_stem, spellings)):
            kind = printable(node.kind)
            match = f"{node.op.name}(...)" if node.op else f'only call("{kind}", ...)'
            found[f"it has {kind}, which {match} matches"] = None
    return found


def _stem(name: str) -> str:
    return name.rpartition(".")[2].lower()
