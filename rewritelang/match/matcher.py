"""Matches one rule at one node, by backtracking. This is the definition of what matches.

Each step is a generator that yields once for every way it succeeds, with the bindings made, and
undoes them before it goes on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

from rewritelang.compile import patterns as p
from rewritelang.compile.rule import Rule
from rewritelang.compile.scope import Scope
from rewritelang.engine.reading import read
from rewritelang.errors import Span
from rewritelang.graph import Graph, Node, Refused, Unknown, Value
from rewritelang.match.places import Place, as_kind, equals, items_of
from rewritelang.match.transparency import TRANSPARENT_OPS, behind, beneath, is_matchable, is_no_op

if TYPE_CHECKING:
    from rewritelang.backends.base import Backend
    from rewritelang.engine.draft import Draft

# Bounds that keep a node's cost constant, whatever the rule and the graph's fan-out.
MOST_STEPS = 200_000
MOST_SIBLINGS = 256
_ITEMS_PER_STEP = 8
Ways = Iterator[None]
_NOWHERE = Place()


class Match(NamedTuple):
    """`outputs` are the values to replace, and `nodes` all that the pattern covers."""

    rule: Rule
    scope: Scope
    outputs: tuple[Value, ...]
    nodes: dict[Node, None]


class Miss(NamedTuple):
    """Where matching stopped. `progress` counts the parts that had matched by then.

    `cause` is operator, type, constant, parameter, different, guard or unknown, and `found` is
    what the graph has there (for a guard, the scope or the reason). `pattern` is the part that
    failed: a pattern, a header variable or a guard. `scope` is there if the structure matched.
    """

    progress: int
    span: Span
    cause: str
    pattern: Any
    found: Any
    scope: Scope | None = None


class Matcher:
    def __init__(
        self,
        backend: Backend,
        graph: Graph,
        rule: Rule,
        new_draft: Callable[[Sequence[Node], dict[Node, None]], Draft],
        on_miss: Callable[[Miss], None] | None = None,
    ) -> None:
        self._backend = backend
        self._graph = graph
        self._rule = rule
        self._new_draft = new_draft
        self._on_miss = on_miss
        self._bindings: dict[str, Any] = {}
        self._nodes: list[Node] = []
        self._outputs: list[Value] = []
        self._computed: list[tuple[p.Computed, Any, Place]] = []
        self._steps = 0

    def matches(self, node: Node) -> Iterator[Match]:
        """Every way in which the pattern and the guards hold with the first root at this node."""
        for _ in self._roots(0, node):
            nodes = dict.fromkeys(self._nodes)
            roots = list(dict.fromkeys(v.producer for v in self._outputs if v.producer))
            bindings = {name: found for name, found in self._bindings.items() if found is not None}
            scope = Scope(bindings, self._rule.lazy, self._new_draft(roots, nodes))
            if self._guards_hold(scope):
                yield Match(self._rule, scope, tuple(self._outputs), nodes)

    def _miss(
        self, pattern: Any, cause: str, found: Any, extra: int = 0, scope: Scope | None = None
    ) -> None:
        if self._on_miss:
            operators = sum(not is_no_op(node) for node in self._nodes)
            progress = 4 * operators + len(self._bindings) + extra
            # The wrong constant or operand is nearer than something of another sort altogether.
            progress += cause == "constant" and found.const is not None
            progress += cause == "operator" and isinstance(found, Node) and bool(self._nodes)
            self._on_miss(Miss(progress, pattern.span, cause, pattern, found, scope))

    def _guards_hold(self, scope: Scope) -> bool:
        part: Any = None
        held = 1
        try:
            for part, found, place in self._computed:
                if not equals(part.expression.evaluate(scope), 0, found, place):
                    cause = "constant" if isinstance(found, Value) else "parameter"
                    self._miss(part, cause, found, held, scope)
                    return False
                held += 1
            for part in self._rule.guards:
                if not part.evaluate(scope):
                    self._miss(part, "guard", scope, held, scope)
                    return False
                held += 1
        except (Unknown, Refused) as reason:
            self._miss(part, "unknown", reason, held, scope)
            return False
        return True

    # Roots

    def _roots(self, index: int, first: Node) -> Ways:
        if index == len(self._rule.roots):
            yield
            return
        pattern = self._rule.roots[index]
        for node in self._siblings(pattern) if index else (first,):
            for outputs in self._root(pattern, node):
                if not any(value in self._outputs for value in outputs):
                    self._outputs += outputs
                    yield from self._roots(index + 1, first)
                    del self._outputs[-len(outputs) :]

    def _root(self, pattern: p.Pattern, node: Node) -> Iterator[tuple[Value, ...]]:
        match pattern:
            case p.Either():
                self._refresh(node)
                for option in pattern.options:
                    # An operator variable has dozens of options, of which one can fit.
                    if self._on_miss or type(option) is not p.Call or option.op is node.op:
                        yield from self._root(option, node)
            case p.Named():
                for outputs in self._root(pattern.inner, node):
                    named = outputs if node.op and node.op.multiple and outputs[1:] else outputs[0]
                    yield from (outputs for _ in self._bind(pattern, named, _NOWHERE))
            case p.Capture():
                yield (self._bindings[pattern.name],)
            case p.Call() | p.Native():
                outputs = node.outputs
                if pattern.output is not None:
                    outputs = outputs[pattern.output : pattern.output + 1]
                elif self._rule.roots[1:] and not (node.op and node.op.multiple):
                    outputs = outputs[:1]
                if outputs:
                    yield from (outputs for _ in self._node(pattern, node))

    def _siblings(self, pattern: p.Pattern) -> list[Node]:
        """The nodes below a tensor that a further root shares with the earlier ones."""
        bound = [self._bindings.get(name) for name in sorted(p.always_bound(pattern))]
        shared = [value for value in bound if isinstance(value, Value)]
        if isinstance(pattern, p.Capture):
            return [value.producer for value in shared if value.producer]
        if not shared:
            return []
        found: dict[Node, None] = {}
        frontier = [(min(shared, key=lambda v: (not v.readers, len(v.readers))), 0)]
        deepest = p.depth(pattern)
        for value, distance in frontier:
            for reader in value.readers:
                if len(found) == MOST_SIBLINGS:
                    return list(found)
                if reader not in found and reader.live:
                    self._refresh(reader)
                    found[reader] = None
                    if (further := distance + (not is_no_op(reader))) < deepest:
                        frontier += [(output, further) for output in reader.outputs]
        return list(found)

    # Operators

    def _refresh(self, node: Node) -> None:
        """A further root may lie ahead of the worklist, which will still tidy it."""
        if node.stale:
            read(self._backend, self._graph, node)
            node.stale = True

    def _node(self, pattern: p.Call | p.Native, node: Node) -> Ways:
        self._steps += 1
        self._refresh(node)
        if isinstance(pattern, p.Call):
            fits, arguments = node.op is pattern.op, self._neutral_arguments
        else:
            fits = pattern.name in self._backend.native_names(node.kind)
            arguments = self._native_arguments  # type: ignore[assignment]
        if not fits or not is_matchable(node) or self._steps > MOST_STEPS:
            self._miss(pattern, "operator", node)
            return
        self._nodes.append(node)
        yield from arguments(pattern, node)  # type: ignore[arg-type]
        self._nodes.pop()

    def _neutral_arguments(self, pattern: p.Call, node: Node) -> Ways:
        op, rest = pattern.op, {}
        for index, given in enumerate(pattern.args):
            if given is not None:
                continue
            if pattern.rest:
                rest[op.params[index].name] = node.args[index]
            elif not op.is_default(node.args, index):
                self._miss(pattern, "parameter", {op.params[index].name: node.args[index]})
                return
        swap = op.commutative and node.args[0] is not node.args[1]
        for args in (node.args, node.args[::-1]) if swap else (node.args,):
            each = zip(pattern.args, args, op.params)
            work: list[Any] = [
                (given, arg, Place(node, param)) for given, arg, param in each if given
            ]
            if pattern.variable:
                work.append((p.Capture(pattern.span, pattern.variable), op.name, _NOWHERE))
            yield from self._all([*work, *self._rest(pattern, rest)])

    def _native_arguments(self, pattern: p.Native, node: Node) -> Ways:
        call = self._backend.native_call(node)
        yield from self._named_arguments(pattern, node, *call)
        if node.op and node.op.commutative and node.args[0] is not node.args[1]:
            a, b = node.args
            names = [name for name, value in call.values.items() if value is a or value is b]
            if len(names) == 2:
                swapped = call.values | dict(zip(names, map(call.values.get, names[::-1])))
                yield from self._named_arguments(pattern, node, swapped, call.optional)

    def _named_arguments(
        self, pattern: p.Native, node: Node, values: dict[str, Any], optional: frozenset[str]
    ) -> Ways:
        if missing := pattern.keywords.keys() - values.keys():
            self._miss(pattern, "parameter", dict.fromkeys(missing))
            return
        work = [(given, values[n], Place(node, None, n)) for n, given in pattern.keywords.items()]
        free = [name for name in values if name not in pattern.keywords]
        count = len(pattern.args)
        if has_star := any(isinstance(given, p.Star) for given in pattern.args):
            count = max(
                (i + 1 for i, n in enumerate(free) if isinstance(values[n], Value)), default=0
            )
        positional = [values[name] for name in free[:count]]
        positional += [None] * (count - len(positional))
        rest = {name: values[name] for name in free[count:]}
        if not pattern.rest and (given := {n: v for n, v in rest.items() if n not in optional}):
            self._miss(pattern, "parameter", given)
            return
        rest = {name: value for name, value in rest.items() if name not in optional}
        if has_star:
            first: Any = [(p.Listing(pattern.span, pattern.args), tuple(positional), Place(node))]
        else:
            places = (Place(node, None, name) for name in chain(free, repeat("")))
            first = zip(pattern.args, positional, places)
        yield from self._all([*first, *work, *self._rest(pattern, rest)])

    def _rest(self, pattern: p.Call | p.Native, rest: dict[str, Any]) -> list[Any]:
        return [(p.Capture(pattern.span, pattern.rest), rest, _NOWHERE)] if pattern.rest else []

    # Arguments

    def _all(self, work: Sequence[tuple[p.Pattern, Any, Place]]) -> Ways:
        """Iterative, since a list may be longer than the stack is deep."""
        if not work:
            yield
            return
        running = [self._one(*work[0])]
        while running:
            if next(running[-1], True):
                running.pop()
            elif len(running) == len(work):
                yield
            else:
                running.append(self._one(*work[len(running)]))

    def _one(self, pattern: p.Pattern, found: Any, place: Place) -> Ways:
        kind = type(pattern)
        inner = behind(found) if type(found) is Value and kind is not p.Either else None
        if inner is not None and not (kind is p.Named and _asks_for_no_op(pattern)):
            return self._through_no_ops(pattern, found, inner, place)
        return _HANDLERS[kind](self, pattern, found, place)

    def _through_no_ops(self, pattern: p.Pattern, found: Any, inner: Any, place: Place) -> Ways:
        count = len(self._nodes)
        while inner is not None:
            if _asks_for_no_op(pattern):
                yield from self._operand(pattern, found, place)  # type: ignore[arg-type]
            self._nodes.append(found.producer)
            found, inner = inner, behind(inner)
        yield from self._one(pattern, found, place)
        del self._nodes[count:]

    def _wildcard(self, *_: Any) -> Ways:
        yield

    def _either(self, pattern: p.Either, found: Any, place: Place) -> Ways:
        self._steps += 1
        for option in pattern.options if self._steps <= MOST_STEPS else ():
            yield from self._one(option, found, place)

    def _named(self, pattern: p.Named, found: Any, place: Place) -> Ways:
        for _ in self._one(pattern.inner, found, place):
            yield from self._bind(pattern, found, place)

    def _operand(self, pattern: p.Call | p.Native, found: Any, _: Place) -> Ways:
        wanted = found if isinstance(found, tuple) else (found,)
        node = wanted[0].producer if wanted and isinstance(wanted[0], Value) else None
        if node is not None:
            index = pattern.output or 0
            whole = pattern.output is None and (wanted is found or (node.op and node.op.multiple))
            if wanted == (node.outputs if whole else node.outputs[index : index + 1]):
                return self._node(pattern, node)
        self._miss(pattern, "operator", node or found)
        return iter(())

    def _exact(self, pattern: p.Exact, found: Any, place: Place) -> Ways:
        if equals(pattern.value, pattern.tolerance, found, place):
            yield
        else:
            self._miss(pattern, "constant" if isinstance(found, Value) else "parameter", found)

    def _deferred(self, pattern: p.Computed, found: Any, place: Place) -> Ways:
        self._computed.append((pattern, found, place))
        yield
        self._computed.pop()

    def _swap(self, pattern: p.Swap, order: tuple[int, ...], place: Place) -> Ways:
        moved = [axis for axis, source in enumerate(order) if axis != source]
        if len(moved) != 2:
            self._miss(pattern, "parameter", order)
            return
        for a, b in (moved, moved[::-1]):
            axis = place.of_axis()
            yield from self._all([(pattern.first, a, axis), (pattern.second, b, axis)])

    def _listing(self, pattern: p.Listing, found: Any, place: Place) -> Ways:
        items, parts = items_of(found), pattern.items
        fixed = sum(type(part) is not p.Star for part in parts)
        if items is None or len(items) < fixed or (fixed == len(parts) and len(items) > fixed):
            self._miss(pattern, "parameter", found)
            return iter(())
        return self._stretch(parts, items, place, len(items) - fixed)

    def _stretch(self, parts: Sequence[Any], items: tuple, place: Place, spare: int) -> Ways:
        """`spare` items are to be shared out among the stars."""
        stars = [index for index, part in enumerate(parts) if type(part) is p.Star]
        lead = stars[0] if stars else len(parts)
        inner = place.of_item()
        for _ in self._all([(part, item, inner) for part, item in zip(parts[:lead], items)]):
            if not stars:
                yield
                continue
            for length in range(spare + 1) if stars[1:] else (spare,):
                self._steps += 1 + len(items) // _ITEMS_PER_STEP
                if self._steps > MOST_STEPS:
                    break
                end = lead + length
                for _ in self._one(parts[lead].inner, items[lead:end], place):
                    yield from self._stretch(parts[lead + 1 :], items[end:], place, spare - length)

    # Variables

    def _bind(self, pattern: p.Capture | p.Named, found: Any, place: Place) -> Ways:
        name = pattern.name
        variable = self._rule.variables.get(name)
        if found is None:
            fits = variable is not None and variable.default is not None
        elif variable is None or variable.kind is None:
            fits = place.is_settled(found)
        else:
            given, found = found, as_kind(found, variable, place)
            fits = found is not None
            found = found if fits else given
        if not fits:
            self._miss(variable or pattern, "type", found)
        elif name in self._bindings:
            if _same(self._bindings[name], found):
                yield
            else:
                self._miss(pattern, "different", (self._bindings[name], found))
        else:
            self._bindings[name] = found
            if variable is None or variable.shape is None or found is None:
                yield
            else:
                yield from self._listing(variable.shape, found.shape, _NOWHERE)
            del self._bindings[name]


def _same(bound: Any, found: Any) -> bool:
    """`name := cast(...)` may have been bound above a no-op that a later use sees through."""
    if type(bound) is Value and type(found) is Value:
        return beneath(bound) is beneath(found)
    return bool(bound == found)


def _asks_for_no_op(pattern: p.Pattern) -> bool:
    return any(
        isinstance(head, p.Native) or (isinstance(head, p.Call) and head.op in TRANSPARENT_OPS)
        for head in p.heads(pattern)
    )


_HANDLERS: dict[type, Callable[..., Ways]] = {
    p.Wildcard: Matcher._wildcard,
    p.Capture: Matcher._bind,
    p.Named: Matcher._named,
    p.Exact: Matcher._exact,
    p.Computed: Matcher._deferred,
    p.Listing: Matcher._listing,
    p.Swap: Matcher._swap,
    p.Either: Matcher._either,
    p.Call: Matcher._operand,
    p.Native: Matcher._operand,
}
