"""Applies the rules that change a model's inputs and outputs, before any other.

What they give is the model's own nodes with the rules' adapters at the border. That is opened
afresh, and is the original for all that follows, verification too.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rewritelang.errors import printable
from rewritelang.ir import Node, Refused, Unknown, Value
from rewritelang.ir.backend import Backend, Port
from rewritelang.ir.builder import Builder
from rewritelang.ir.edit import Edit
from rewritelang.ir.index import Index
from rewritelang.ir.ops import Op
from rewritelang.lang.compile.border import INPUT, OUTPUT, Output
from rewritelang.lang.compile.rule import LOWERING_PHASES, Rule
from rewritelang.lang.compile.target import Target
from rewritelang.rewrite.change import Change
from rewritelang.rewrite.driver import Attempt, first_legal, new_run
from rewritelang.rewrite.legality import Unchanged, as_tensor, check_order, check_type
from rewritelang.rewrite.markers import mark, unmark
from rewritelang.rewrite.match.matcher import Match, matches
from rewritelang.rewrite.match.search import Miss
from rewritelang.rewrite.rewriter import Rewriter
from rewritelang.rewrite.run import Options
from rewritelang.rewrite.wording import SHORT_LIST


class BorderChange(NamedTuple):
    """`outputs` take the place of the matched ones, and `inputs` of those left without a user."""

    edit: Change
    inputs: list[Value]
    outputs: list[Output]


def border_change(backend: Backend, match: Match) -> BorderChange:
    """Raises `Refused` or `Unknown`."""
    builder, rule = match.scope.builder, match.rule
    results = [each for part in rule.replacements for each in _spread(part.evaluate(match.scope))]
    outputs = [each for each in results if isinstance(each, Output)]
    given = [each for each in results if not isinstance(each, Output)]
    roots = [value for value in match.outputs if _marker_of(value) is not OUTPUT]
    if len(given) != len(roots):
        raise Refused(f"the replacement has {len(given)} results beside outputs, for {len(roots)}")
    pairs = {old: as_tensor(builder, result, old) for old, result in zip(roots, given)}
    pairs = {old: new for old, new in pairs.items() if not _is_same(old, new)}
    matched = [Output(n.args[1], n.args[0]) for n in match.nodes if n.op is OUTPUT]
    if not pairs and outputs == matched:
        raise Unchanged("the border is what the replacement says already")
    added = builder.needed_for([*pairs.values(), *(each.value for each in outputs)])
    edit = Change(rule.name, builder.graph, [*pairs], [*pairs.values()], match.nodes, added)
    for old, new in pairs.items():
        check_type(edit, old, new)
        is_input = _marker_of(old) is INPUT
        if not is_input and not _reads(builder, [new], builder.inputs.values()):
            # It would pass for a part of the original, unverified.
            raise Refused("beside the border, only a new input may take a value's place")
        replaced = old.producer.args[0] if is_input and old.producer else old
        if objection := backend.objection(builder.graph, replaced, new):
            raise Refused(objection)
    check_order(edit, builder)
    results = [*pairs.values(), *(each.value for each in outputs)]
    inputs = [value for value in builder.inputs.values() if _reads(builder, results, [value])]
    return BorderChange(edit, inputs, outputs)


def _spread(result: Any) -> list[Any]:
    several = isinstance(result, tuple) and all(isinstance(r, Value | Output) for r in result)
    return list(result) if several else [result]


def _marker_of(value: Value) -> Any:
    return value.producer and value.producer.op


def _is_same(old: Value, new: Value) -> bool:
    return new is old or (_marker_of(old) is INPUT and old.producer in new.users)


def _reads(builder: Builder, results: Sequence[Value], values: Any) -> bool:
    operands = (value for node in builder.needed_for(results) for value in node.operands())
    return not {*results, *operands}.isdisjoint(values)


class BorderEditor:
    """Each rule sees the border as the rules before it left it, and passes over it once.

    The backend's graphs serve as a draft, so only `opened` can be used afterwards.
    """

    def __init__(
        self,
        backend: Backend,
        observe: Callable[[Rule, Attempt], None] | None = None,
        target: Target | None = None,
    ) -> None:
        self._backend = backend
        self._graph = graph = backend.graphs[0]
        self._observe = observe
        self._run = new_run(backend, [], Options(target=target))
        self.outcome = self._run.outcome
        self.nodes_before = backend.node_count()
        backend.type_graphs()
        self.inputs = [Port(value.name, value, at) for at, value in enumerate(graph.inputs)]
        outputs = enumerate(zip(backend.output_names(), graph.outputs))
        self.outputs = [Port(name, value, at) for at, (name, value) in outputs]

    def rename(self, inputs: Sequence[str | None], outputs: Sequence[str | None]) -> None:
        """For models that were generated without names; None keeps one."""
        self.inputs = [p._replace(name=name or p.name) for p, name in zip(self.inputs, inputs)]
        self.outputs = [p._replace(name=name or p.name) for p, name in zip(self.outputs, outputs)]

    def opened(self) -> Backend:
        """A new backend, for the model with the border that it has now."""
        if not self.outcome.counts:
            return self._backend.reopen()
        edited = self._backend.with_border(self.inputs, self.outputs)
        edited.declarations = self._backend.declarations
        return edited

    def remarks(self) -> list[str]:
        if not self.outcome.counts:
            return []
        gives = ports_text([port for port in self.outputs if port.name])
        names = ", ".join(self.outcome.counts)
        return [
            f"The result takes {ports_text(self.inputs) or 'nothing'} and gives {gives}.",
            f"What counts as the original has that border too, as these rules define it: {names}",
        ]

    def apply_all(self, rules: Sequence[Rule]) -> None:
        for rule in sorted(rules, key=lambda rule: rule.precedence):
            if rule.edits_border:
                self._apply(rule)

    def _apply(self, rule: Rule) -> None:
        markers = list(self._marked())
        for node in self._graph.ordered():
            if node.live and (node.op in (INPUT, OUTPUT) or not self._is_lowering(rule)):
                self._try(rule, node)
        for marker in markers:
            self.outcome.held.detach(marker)
            unmark(self._graph, marker)
        self._note_outputs()

    def _marked(self) -> Iterator[Node]:
        backend, graph = self._backend, self._graph
        places: list[tuple[Op, Port, int | None]] = [(INPUT, port, None) for port in self.inputs]
        places += [(OUTPUT, port, at) for at, port in enumerate(self.outputs) if port.name]
        for op, port, at in places:
            value = port.value if at is None else graph.outputs[at]
            if marker := mark(backend, graph, value, at):
                marker.op, marker.args, marker.stale = op, (value, port.name), False
                yield marker

    def _note_outputs(self) -> None:
        pairs = zip(self.outputs, self._graph.outputs)
        self.outputs = [port._replace(value=value) for port, value in pairs]

    def _try(self, rule: Rule, node: Node) -> None:
        misses: list[Miss] = []
        listen = self._observe and misses.append
        found = matches(self._backend, self._graph, rule, node, self._new_builder, listen)
        match, result = first_legal(found, self._change)
        if self._observe:
            self._observe(rule, Attempt.of(self._graph, node, match, result, misses))
        if isinstance(result, BorderChange):
            self._commit(result)
        elif not isinstance(result, Unchanged | Unknown):
            self.outcome.held.note(node, rule.name, result)

    def _new_builder(self, roots: Sequence[Node], matched: dict[Node, None]) -> Builder:
        """A matched input is the last to be asked for a size, since that would keep it."""
        index = Index()
        index.add_values([p.value for p in self.inputs if matched.keys().isdisjoint(p.value.users)])
        return Builder(self._backend, self._graph, index, roots, matched)

    def _change(self, match: Match) -> BorderChange:
        change = border_change(self._backend, match)
        inputs, outputs = self._ports_after(change)
        before = self.inputs, self.outputs
        if self._is_lowering(match.rule) and self._faults(inputs, outputs) >= self._faults(*before):
            raise Unchanged("it brings the border no nearer to the target")
        named: dict[str, Value] = {}
        for name, value, _ in (*inputs, *(port for port in outputs if port.name)):
            if named.setdefault(name, value) is not value and not self._shared(name, change):
                raise Refused(f"the model would have two inputs or outputs named '{name}'")
        if not outputs:
            raise Refused("the model would have no output left")
        return change

    def _is_lowering(self, rule: Rule) -> bool:
        return self._run.target is not None and rule.phase in LOWERING_PHASES

    def _faults(self, inputs: list[Port], outputs: list[Port]) -> int:
        assert self._run.target is not None
        return sum(len([*self._run.target.of_value(port.value)]) for port in (*inputs, *outputs))

    @staticmethod
    def _shared(name: str, change: BorderChange) -> bool:
        """Whether the model had this name twice already, as where an input is an output too."""
        return name not in [*(v.name for v in change.inputs), *(o.name for o in change.outputs)]

    def _ports_after(self, change: BorderChange) -> tuple[list[Port], list[Port]]:
        edit = change.edit
        kept = {*edit.used, *(each.value for each in change.outputs)}
        ended = [node for node in edit.matched if node.op is OUTPUT]
        unread = [*edit.old, *(node.outputs[0] for node in ended)]
        after = Edit(edit.name, edit.graph, unread, [*kept], edit.matched)
        dropped = {node.args[0] for node in after.dying if node.op is INPUT} - kept
        self._note_outputs()
        return (
            _replaced(
                self.inputs,
                [port for port in self.inputs if port.value in dropped],
                [(value.name, value) for value in change.inputs],
            ),
            _replaced(
                self.outputs,
                [port for port in self.outputs if port.value.producer in ended],
                [(each.name, each.value) for each in change.outputs],
            ),
        )

    def _commit(self, change: BorderChange) -> None:
        edit, graph = change.edit, self._graph
        self.inputs, self.outputs = self._ports_after(change)
        self.outcome.counts[edit.name] += 1
        graph.inputs = [port.value for port in self.inputs]
        for node, position in edit.hoisted.items():
            node.position = position
        for node in edit.added:
            node.rule = edit.name
            graph.insert(node)
        graph.set_outputs(port.value for port in self.outputs)
        for old, new in zip(edit.old, edit.new):
            graph.redirect(old, new)
        Rewriter(self._run, graph, lambda _: None).remove_unused(edit.matched)


def ports_text(ports: Sequence[Port]) -> str:
    shown = [f"{port.name}: {port.value.type}" for port in ports[:SHORT_LIST]]
    more = f" and {len(ports) - SHORT_LIST} more" if ports[SHORT_LIST:] else ""
    return printable(", ".join(shown) + more)


def _replaced(ports: list[Port], old: list[Port], new: list[tuple[str, Value]]) -> list[Port]:
    """Each new one takes the place of the old one of its name, or else of the next that is free."""
    free = [port for port in old if port.name not in dict(new)]
    heirs: dict[Port, Port] = {}
    further = []
    for name, value in new:
        same = next((port for port in old if port.name == name and port not in heirs), None)
        if taken := same or (free.pop(0) if free else None):
            heirs[taken] = Port(name, value, taken.place)
        else:
            further.append(Port(name, value, None))
    return [heirs.get(port, port) for port in ports if port in heirs or port not in old] + further
