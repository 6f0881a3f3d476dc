"""Edits of a model's inputs and outputs: pinning, cutting and renaming.

They are made before any rule runs and keep the model's nodes, so that the edited model can serve
as the reference for verification.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from rewritelang.errors import InputError, suggestion
from rewritelang.ir import Dim, Effect, Graph, Node, Sym, Value, dims

Bounds = Mapping[str, tuple[int, int | None]]  # inclusive, by a size's name or by `INPUT:AXIS`
Axes = Sequence[int | None]
Measure = int | tuple[Value, int]  # a size: a number, or an input and its axis
_MOST_LISTED = 8


class Cut(NamedTuple):
    """A part of a graph. `inputs` and `outputs` are None where they stay as they are.

    `measures` has the nodes that only ask for sizes of what is cut away, with each of those sizes.
    """

    inputs: Sequence[Value] | None
    outputs: Sequence[Value] | None
    nodes: Collection[Node]
    measures: Mapping[Node, Sequence[Measure]]


class Editable(Protocol):
    """A backend that was just opened. Each edit gives a new one."""

    graphs: list[Graph]

    def output_names(self) -> list[str]: ...

    def named_values(self) -> Mapping[str, Value]:
        """Those of the main graph, typed."""

    def bounded(self, sizes: Bounds, ranks: Mapping[str, int]) -> Self:
        """`ranks` is for inputs that don't declare theirs."""

    def cut(self, part: Cut) -> Self: ...

    def renamed(self, names: Mapping[str, str]) -> Self: ...


Opened = TypeVar("Opened", bound=Editable)


@dataclass(frozen=True)
class Border:
    """All names are those of the model as it came. `adapt` comes last, and applies rules."""

    shapes: Mapping[str, Axes] = field(default_factory=dict)
    cut_from: Sequence[str] = ()
    cut_to: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    adapt: Callable[[Any], Any] | None = None

    def applied_to(self, model: Opened) -> Opened:
        """Raises `InputError`."""
        given = {value.name for value in model.graphs[0].inputs}
        later = {n: s for n, s in self.shapes.items() if n in self.cut_from and n not in given}
        model = _pinned(model, {n: s for n, s in self.shapes.items() if n not in later})
        if self.cut_from or self.cut_to:
            model = _pinned(model.cut(_part(model, self.cut_from, self.cut_to)), later)
        if self.rename:
            _check_renaming(model, self.rename)
            model = model.renamed(self.rename)
        return self.adapt(model) if self.adapt else model


def _require_known(name: str, known: Collection[str], what: str) -> None:
    if name not in known:
        listed = f"; there are {', '.join(known)}" if 0 < len(known) <= _MOST_LISTED else ""
        raise InputError(f"there is no {what} '{name}'{suggestion(name, known, 3) or listed}")


def _pinned(model: Opened, shapes: Mapping[str, Axes]) -> Opened:
    if not shapes:
        return model
    inputs = {value.name: value for value in model.graphs[0].inputs}
    ranks, pins = {}, dict[Sym | str, tuple[str, int]]()
    for name, axes in shapes.items():
        _require_known(name, inputs, "input")
        have = inputs[name].shape
        if have is None:
            ranks[name] = len(axes)
        elif len(have) != len(axes):
            raise InputError(f"input '{name}' is {inputs[name].type}, not of rank {len(axes)}")
        for axis, wanted in enumerate(axes):
            place = f"{name}:{axis}"
            size = place if have is None else have[axis]
            if wanted is not None and (isinstance(size, str) or _is_symbol(size)):
                other, number = pins.setdefault(size, (place, wanted))  # type: ignore[arg-type]
                if number != wanted:
                    raise InputError(f"{other} and {place} are both {size}, so they can't differ")
    model = model.bounded({place: (n, n) for place, n in pins.values()}, ranks)
    for value in model.graphs[0].inputs:
        for axis, (size, wanted) in enumerate(zip(value.shape or (), shapes.get(value.name, ()))):
            if wanted not in (None, size):
                raise InputError(f"axis {axis} of input '{value.name}' is {size}, not {wanted}")
    return model


def _is_symbol(size: Dim) -> bool:
    return isinstance(size, Sym) and dims.symbols_in(size) == [size]


def _part(model: Editable, cut_from: Sequence[str], cut_to: Sequence[str]) -> Cut:
    graph, named = model.graphs[0], model.named_values()
    for name in (*cut_from, *cut_to):
        _require_known(name, named, "value")
        if named[name].dtype is None or not named[name].is_tensor:
            raise InputError(f"can't cut at '{name}': it isn't known to be a tensor of some dtype")
    inputs = list(dict.fromkeys(named[name] for name in cut_from))
    outputs = list(dict.fromkeys(named[name] for name in cut_to)) or graph.outputs
    gone = _left_behind(graph, inputs) if inputs else {}
    measures = {
        node: sizes
        for node in graph.nodes
        if any(value in gone for value in node.operands()) and (sizes := _measured(node, inputs))
    }
    nodes, read = _needed(graph, outputs, inputs, measures)
    for value in graph.inputs if inputs else ():
        if value in read and value not in inputs:
            user = next((node for node in nodes if value in node.inputs), None)
            where = f"{user.name or user.kind} needs" if user else "the outputs need"
            raise InputError(f"{where} input '{value.name}' too; add --from {value.name}")
    for value in inputs:
        if value not in read:
            raise InputError(f"no output depends on '{value.name}', so it can't be an input")
        if value.producer in nodes:
            raise InputError(f"'{value.name}' has a sibling result that is needed; cut there too")
    kept = inputs or [value for value in graph.inputs if value in read]
    return Cut(None if kept == graph.inputs else kept, outputs if cut_to else None, nodes, measures)


def _left_behind(graph: Graph, inputs: Collection[Value]) -> set[Value]:
    """The values that can't be computed from the new inputs."""
    gone = set(graph.inputs).difference(inputs)
    for node in graph.nodes:
        if not gone.isdisjoint(node.inputs) and not _measured(node, inputs):
            gone.update(set(node.outputs).difference(inputs))
    return gone


def _measured(node: Node, inputs: Iterable[Value]) -> list[Measure] | None:
    """The sizes that a node gives, if it only measures a tensor and the inputs have them all."""
    if len(node.outputs) != 1 or (held := node.outputs[0].contents) is None:
        return None
    if any(value.contents is not None or not value.is_tensor for value in node.operands()):
        return None
    axes = {size: (value, axis) for value in inputs for axis, size in enumerate(value.shape or ())}
    if not all(size in axes for size in held.flat if isinstance(size, Sym)):
        return None
    return [axes[size] if isinstance(size, Sym) else int(size) for size in held.flat]


def _needed(
    graph: Graph,
    outputs: Sequence[Value],
    inputs: Collection[Value],
    measures: Mapping[Node, Sequence[Measure]],
) -> tuple[dict[Node, None], set[Value]]:
    """The nodes that the outputs come from, and all that these read."""
    read, nodes = set(outputs), []
    for node in reversed(graph.nodes):
        # What is written in place reaches its users along no edge.
        writes = node.effects & Effect.NO_MATCH and _may_write_to(node, read, inputs)
        if writes or any(value in read and value not in inputs for value in node.outputs):
            nodes.append(node)
            sources = (each[0] for each in measures.get(node, ()) if isinstance(each, tuple))
            read.update(sources if node in measures else node.operands())
    return dict.fromkeys(reversed(nodes)), read


def _may_write_to(node: Node, read: Collection[Value], inputs: Collection[Value]) -> bool:
    """Whether its first operand may be a view of a value that a later node reads."""
    value = next(iter(node.operands()), None)
    while value is not None and value not in read:
        viewer = value.producer
        is_shared = viewer is not None and viewer.effects & Effect.NO_MATCH
        value = next(iter(viewer.operands()), None) if viewer and is_shared else None
    return value is not None and value not in inputs


def _check_renaming(model: Editable, names: Mapping[str, str]) -> None:
    border = dict.fromkeys(
        [*(v.name for v in model.graphs[0].inputs), *filter(None, model.output_names())]
    )
    for old in names:
        _require_known(old, border, "input or output")
    owners: dict[str, str] = {}
    for old in border:
        new = names.get(old, old)
        if owners.setdefault(new, old) != old:
            raise InputError(f"'{owners[new]}' and '{old}' would both be named '{new}'")
