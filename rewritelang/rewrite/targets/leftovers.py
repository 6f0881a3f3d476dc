"""Lists what a model has beyond its target, grouped, with why it is there and what would help."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rewritelang.errors import CheckError, printable
from rewritelang.ir import Node, Sym, Value, dims, dtypes
from rewritelang.ir.backend import Backend
from rewritelang.lang.compile.target import Target
from rewritelang.rewrite.sites import Site, all_nodes
from rewritelang.rewrite.targets.conformance import Conformance, Fault
from rewritelang.rewrite.wording import counted, node_name

_MOST_GROUPS = 12
_MOST_NAMES = 4


@dataclass(frozen=True)
class Leftover:
    """`what` stands at `count` places, which `where` describes."""

    what: str
    count: int
    where: str
    why: str
    help: str

    def __str__(self) -> str:
        lines = f"{self.what}: {self.where}", f"  why: {self.why}", f"  help: {self.help}"
        return "\n".join(map(printable, lines))


class TargetMissed(CheckError):
    """The model can't be lowered to the target. `left` has what remains, and why."""

    def __init__(self, target: str, left: Sequence[Leftover]) -> None:
        super().__init__(
            f"the model can't be lowered to target {target}; left are:\n{listed(left)}"
        )
        self.left = left


def listed(left: Sequence[Leftover]) -> str:
    lines = [line for each in left[:_MOST_GROUPS] for line in str(each).split("\n")]
    if rest := [each.what for each in left[_MOST_GROUPS:]]:
        lines.append(printable(f"and also {', '.join(rest)}"))
    return "\n".join(f"  {line}" for line in lines)


def leftovers(backend: Backend, target: Target, obstacles: Mapping[Node, str]) -> list[Leftover]:
    """`obstacles` says why nodes couldn't be lowered."""
    conformance, main = Conformance(target, backend), backend.graphs[0]
    border = {f"input '{value.name}'": value for value in main.inputs}
    border |= {f"output '{n}'": value for n, value in zip(backend.output_names(), main.outputs)}
    nodes: dict[Fault, list[Node]] = {}
    ends: dict[Fault, list[str]] = {}
    for _, node in all_nodes(backend):
        for fault in conformance.faults(node):
            nodes.setdefault(fault, []).append(node)
    for place, value in border.items():
        for fault in conformance.of_value(value):
            ends.setdefault(fault, []).append(place)
    for kind, neutral, place in backend.written_copies():
        if not target.has_operator([*backend.native_names(kind), "identity", neutral]):
            fault = Fault("operator", kind, "a name or a memory layout can't be kept without it")
            ends.setdefault(fault, []).append(place)
    found = []
    for fault in nodes | ends:
        # An adapter is only the consequence of its neighbour.
        own = sorted(
            nodes.get(fault, ()), key=lambda n: conformance.is_adapter(n, conformance.faults(n))
        )
        found.append(_leftover(backend, target, fault, own, ends.get(fault, []), obstacles))
    return [*_dynamic_sizes(backend, target), *sorted(found, key=lambda each: -each.count)]


def _leftover(
    backend: Backend,
    target: Target,
    fault: Fault,
    nodes: Sequence[Node],
    ends: list[str],
    obstacles: Mapping[Node, str],
) -> Leftover:
    where, obstacle, own_rule = [_some(ends)], "", ""
    if nodes:
        where.append(_at(backend, nodes))
        obstacle, name = obstacles.get(nodes[0], ""), shlex.quote(node_name(nodes[0]))
        own_rule = f"write a rule for it (`show MODEL {name}` drafts one)"
    if fault.kind == "rank":
        what, permit = f"rank above {target.rank}", "raise `rank`"
        is_known = all(v.shape is not None for node in nodes[:1] for v in node.outputs)
        why = "no lowering has fewer axes here" if is_known else "the rank isn't known"
    elif fault.kind == "dtype":
        what, permit = fault.subject, f"add {fault.subject} to `dtypes`"
        is_wide = fault.subject == "i64" and nodes and nodes[0].op
        may_narrow = is_wide and set(dtypes.INTEGERS).intersection(target.dtypes or ())
        why = "its values aren't known to fit 32 bits" if may_narrow else "no lowering does without"
    elif fault.kind == "opset":
        what, permit = f"{fault.subject} in opset {target.opset}", "raise `opset`"
        why, obstacle = "; ".join(filter(None, [fault.reason, obstacle])), ""
    else:
        what, permit = fault.subject, f"add {fault.subject} to `operators`"
        why = fault.reason or "no rule lowers it, with these arguments"
    advice = ", or ".join(filter(None, [f"{permit} if the target has it", own_rule]))
    places = "; ".join(filter(None, where))
    return Leftover(what, len(nodes) + len(ends), places, obstacle or why, advice)


def _at(backend: Backend, nodes: Sequence[Node]) -> str:
    first = f"{'first ' * (len(nodes) > 1)}{Site.of(backend, nodes[0])}"
    return f"{counted(len(nodes), 'node')}, {first}"


def _dynamic_sizes(backend: Backend, target: Target) -> Iterator[Leftover]:
    if not target.static:
        return
    if free := [value for value in backend.graphs[0].inputs if not _is_static(value)]:
        where = _some([f"input '{value.name}' is {value.type}" for value in free])
        flags = " ".join(dict.fromkeys(flag for value in free for flag in _pinning(value)))
        yield Leftover("dynamic sizes", len(free), where, "they aren't pinned", f"add {flags}")
    elif nodes := [n for _, n in all_nodes(backend) if not all(map(_is_static, n.outputs))]:
        why = "its result's shape depends on data, or isn't known"
        advice = "cut the model before it with --to, or write a rule that gives it a fixed size"
        yield Leftover("dynamic sizes", len(nodes), _at(backend, nodes), why, advice)


def _is_static(value: Value) -> bool:
    if not value.is_tensor:
        return value.contents is None or dims.is_static(value.contents.flat)
    is_absent = value.producer and not value.users
    return bool(is_absent) or (value.shape is not None and dims.is_static(value.shape))


def _pinning(value: Value) -> list[str]:
    if value.shape is None:
        return [f"--shape {shlex.quote(f'{value.name}=SIZES')}"]
    sizes = value.shape if value.contents is None else value.contents.flat
    symbols = (each for size in sizes if isinstance(size, Sym) for each in dims.symbols_in(size))
    return [f"--size {shlex.quote(f'{symbol}=N')}" for symbol in symbols]


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
    return ", ".join(names[:_MOST_NAMES]) + more
