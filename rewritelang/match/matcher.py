"""Matches one rule at one node, by backtracking. This is the definition of what matches.

Each step gives its ways of succeeding, and makes a way's bindings when that way is taken. Most
steps have one way or none, and need no generator. A step with a choice undoes all that was bound
since it began before it tries the next option.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from rewritelang.compile import patterns as p
from rewritelang.compile.rule import Rule
from rewritelang.compile.scope import Scope
from rewritelang.engine.reading import read
from rewritelang.errors import Span
from rewritelang.graph import Graph, Node, Refused, Unknown, Value
from rewritelang.match.places import Place, as_kind, equals, items_of
from rewritelang.match.transparency import TRANSPARENT_OPS, behind, beneath, is_matchable, is_no_op
from rewritelang.ops import Op

if TYPE_CHECKING:
    from rewritelang.backends.base import Backend
    from rewritelang.engine.draft import Draft

# Bounds that keep a node's cost constant, whatever the rule and the graph's fan-out.
MOST_STEPS = 200_000
MOST_SIBLINGS = 256
_ITEMS_PER_STEP = 8
Ways = Iterable[None]
Work = Sequence[tuple[p.Pattern, Any, Place]]
_ONE_WAY: Ways = (None,)
_NO_WAY: Ways = ()
_NOWHERE = Place()
_remembered = lru_cache(maxsize=1 << 12)
Option = TypeVar("Option")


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
            nodes, outputs = dict.fromkeys(self._nodes), tuple(self._outputs)
            roots = list({value.producer: None for value in outputs if value.producer})
            bindings = {name: found for name, found in self._bindings.items() if found is not None}
            scope = Scope(bindings, self._rule.lazy, self._new_draft(roots, nodes))
            if self._guards_hold(scope):
                yield Match(self._rule, scope, outputs, nodes)

    def _afresh(self, options: Iterable[Option]) -> Iterator[Option]:
        """The options, each with the match as it is now."""
        bindings, bound = self._bindings, len(self._bindings)
        nodes, outputs, computed = len(self._nodes), len(self._outputs), len(self._computed)
        for option in options:
            yield option
            while len(bindings) > bound:
                bindings.popitem()
            del self._nodes[nodes:], self._outputs[outputs:], self._computed[computed:]

    def _miss(
        self, pattern: Any, cause: str, found: Any, extra: int = 0, scope: Scope | None = None
    ) -> Ways:
        if self._on_miss:
            operators = sum(not is_no_op(node) for node in self._nodes)
            progress = 4 * operators + len(self._bindings) + extra
            # The wrong constant or operand is nearer than something of another sort altogether.
            progress += cause == "constant" and found.const is not None
            progress += cause == "operator" and isinstance(found, Node) and bool(self._nodes)
            self._on_miss(Miss(progress, pattern.span, cause, pattern, found, scope))
        return _NO_WAY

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
        ways = self._further_root(index) if index else self._root(self._rule.roots[0], first)
        if index + 1 == len(self._rule.roots):
            return ways
        return (None for _ in ways for _ in self._roots(index + 1, first))

    def _further_root(self, index: int) -> Ways:
        pattern = self._rule.roots[index]
        for node in self._afresh(self._siblings(pattern)):
            for _ in self._root(pattern, node):
                if len(set(self._outputs)) == len(self._outputs):
                    yield None

    def _root(self, pattern: p.Pattern, node: Node) -> Ways:
        """Adds the values that the pattern stands for to the outputs."""
        if isinstance(pattern, p.Call | p.Native):
            outputs = node.outputs
            if pattern.output is not None:
                outputs = outputs[pattern.output : pattern.output + 1]
            elif len(self._rule.roots) > 1 and not (node.op and node.op.multiple):
                outputs = outputs[:1]
            self._outputs += outputs
            return self._node(pattern, node) if outputs else _NO_WAY
        if isinstance(pattern, p.Either):
            self._refresh(node)
            # An operator variable has dozens of options, of which one can fit.
            options = pattern.options if self._on_miss else _options_for(pattern, node.op)
            return (None for each in self._afresh(options) for _ in self._root(each, node))
        if isinstance(pattern, p.Named):
            return self._named_root(pattern, node)
        assert isinstance(pattern, p.Capture)
        self._outputs.append(self._bindings[pattern.name])
        return _ONE_WAY

    def _named_root(self, pattern: p.Named, node: Node) -> Ways:
        earlier = len(self._outputs)
        for _ in self._root(pattern.inner, node):
            outputs = tuple(self._outputs[earlier:])
            several = node.op and node.op.multiple and outputs[1:]
            yield from self._bind(pattern, outputs if several else outputs[0], _NOWHERE)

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
        if type(pattern) is p.Call:
            fits = node.op is pattern.op
        else:
            fits = pattern.name in self._backend.native_names(node.kind)  # type: ignore[union-attr]
        if not fits or not is_matchable(node) or self._steps > MOST_STEPS:
            return self._miss(pattern, "operator", node)
        self._nodes.append(node)
        if isinstance(pattern, p.Native):
            return self._native_arguments(pattern, node)
        return self._neutral_arguments(pattern, node)

    def _neutral_arguments(self, pattern: p.Call, node: Node) -> Ways:
        op, args = pattern.op, node.args
        work: list[Any] = []
        rest = {}
        for index, given in enumerate(pattern.args):
            if given is not None:
                work.append((given, args[index], Place(node, op.params[index])))
            elif pattern.rest:
                rest[op.params[index].name] = args[index]
            elif not op.is_default(args, index):
                return self._miss(pattern, "parameter", {op.params[index].name: args[index]})
        if pattern.variable:
            work.append((p.Capture(pattern.span, pattern.variable), op.name, _NOWHERE))
        if pattern.rest:
            work += self._rest(pattern, rest)
        if op.commutative and not rest and args[0] is not args[1]:
            return self._in_both_orders(work)
        return self._all(work)

    def _in_both_orders(self, work: Work) -> Ways:
        (left, a, here), (right, b, there), *others = work
        for order in self._afresh((work, [(left, b, here), (right, a, there), *others])):
            yield from self._all(order)

    def _native_arguments(self, pattern: p.Native, node: Node) -> Ways:
        values, optional = self._backend.native_call(node)
        orders = [values]
        if node.op and node.op.commutative and node.args[0] is not node.args[1]:
            a, b = node.args
            names = [name for name, value in values.items() if value is a or value is b]
            if len(names) == 2:
                orders.append(values | dict(zip(names, map(values.get, names[::-1]))))
        for order in self._afresh(orders):
            yield from self._named_arguments(pattern, node, order, optional)

    def _named_arguments(
        self, pattern: p.Native, node: Node, values: dict[str, Any], optional: frozenset[str]
    ) -> Ways:
        if missing := pattern.keywords.keys() - values.keys():
            return self._miss(pattern, "parameter", dict.fromkeys(missing))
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
            return self._miss(pattern, "parameter", given)
        rest = {name: value for name, value in rest.items() if name not in optional}
        if has_star:
            first: Any = [(p.Listing(pattern.span, pattern.args), tuple(positional), Place(node))]
        else:
            places = (Place(node, None, name) for name in chain(free, repeat("")))
            first = zip(pattern.args, positional, places)
        return self._all([*first, *work, *self._rest(pattern, rest)])

    def _rest(self, pattern: p.Call | p.Native, rest: dict[str, Any]) -> list[Any]:
        return [(p.Capture(pattern.span, pattern.rest), rest, _NOWHERE)] if pattern.rest else []

    # Arguments

    def _all(self, work: Work) -> Ways:
        ways, done = self._up_to_a_choice(work, 0)
        return ways if ways is _NO_WAY or done == len(work) else self._choosing(work, ways, done)

    def _up_to_a_choice(self, work: Work, done: int) -> tuple[Ways, int]:
        """The ways of the first item that hasn't just one, and how many are done with that."""
        ways = _ONE_WAY
        while ways is _ONE_WAY and done < len(work):
            ways = self._one(*work[done])
            done += 1
        return ways, done

    def _choosing(self, work: Work, ways: Ways, done: int) -> Ways:
        """Iterative, since a list may be longer than the stack is deep."""
        choices = [(iter(ways), done)]
        while choices:
            remaining, done = choices[-1]
            if next(remaining, True):
                choices.pop()
            elif done == len(work):
                yield None
            else:
                ways, done = self._up_to_a_choice(work, done)
                choices.append((iter(ways), done))

    def _one(self, pattern: p.Pattern, found: Any, place: Place) -> Ways:
        kind = type(pattern)
        inner = behind(found) if type(found) is Value and kind is not p.Either else None
        if inner is not None and not (kind is p.Named and _asks_for_no_op(pattern)):
            return self._through_no_ops(pattern, found, inner, place)
        return _HANDLERS[kind](self, pattern, found, place)

    def _through_no_ops(self, pattern: p.Pattern, found: Any, inner: Any, place: Place) -> Ways:
        while inner is not None:
            for value in self._afresh([found] if _asks_for_no_op(pattern) else []):
                yield from self._operand(pattern, value, place)  # type: ignore[arg-type]
            self._nodes.append(found.producer)
            found, inner = inner, behind(inner)
        yield from self._one(pattern, found, place)

    def _wildcard(self, *_: Any) -> Ways:
        return _ONE_WAY

    def _either(self, pattern: p.Either, found: Any, place: Place) -> Ways:
        self._steps += 1
        for option in self._afresh(pattern.options if self._steps <= MOST_STEPS else ()):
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
        return self._miss(pattern, "operator", node or found)

    def _exact(self, pattern: p.Exact, found: Any, place: Place) -> Ways:
        if equals(pattern.value, pattern.tolerance, found, place):
            return _ONE_WAY
        return self._miss(pattern, "constant" if isinstance(found, Value) else "parameter", found)

    def _deferred(self, pattern: p.Computed, found: Any, place: Place) -> Ways:
        self._computed.append((pattern, found, place))
        return _ONE_WAY

    def _swap(self, pattern: p.Swap, order: tuple[int, ...], place: Place) -> Ways:
        moved = [axis for axis, source in enumerate(order) if axis != source]
        if len(moved) != 2:
            self._miss(pattern, "parameter", order)
            return
        for a, b in self._afresh((moved, moved[::-1])):
            axis = place.of_axis()
            yield from self._all([(pattern.first, a, axis), (pattern.second, b, axis)])

    def _listing(self, pattern: p.Listing, found: Any, place: Place) -> Ways:
        items, stars = items_of(found), _star_places(pattern)
        fixed = len(pattern.items) - len(stars)
        if items is None or len(items) < fixed or (not stars and len(items) > fixed):
            return self._miss(pattern, "parameter", found)
        return self._stretch(pattern.items, stars, items, place)

    def _stretch(self, parts: tuple, stars: Sequence[int], items: tuple, place: Place) -> Ways:
        """`stars` says which of the parts are stars."""
        if len(stars) > 1:
            return self._sharing_out(parts, stars, items, place)
        inner = place.of_item()
        if not stars:
            return self._all(list(zip(parts, items, repeat(inner))))
        star = stars[0]
        end = star + 1 + len(items) - len(parts)
        work = list(zip(parts, (*items[:star], None, *items[end:]), repeat(inner)))
        work[star] = parts[star].inner, items[star:end], place
        return self._all(work)

    def _sharing_out(self, parts: tuple, stars: Sequence[int], items: tuple, place: Place) -> Ways:
        """Tries each length for the first star, the shortest first."""
        count, later = stars[1], [star - stars[1] for star in stars[1:]]
        spare = len(items) - len(parts) + len(stars)
        for end in self._afresh(range(count - 1, count + spare)):
            self._steps += 1 + len(items) // _ITEMS_PER_STEP
            if self._steps > MOST_STEPS:
                break
            for _ in self._stretch(parts[:count], stars[:1], items[:end], place):
                yield from self._stretch(parts[count:], later, items[end:], place)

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
            return self._miss(variable or pattern, "type", found)
        if name in self._bindings:
            if _same(self._bindings[name], found):
                return _ONE_WAY
            return self._miss(pattern, "different", (self._bindings[name], found))
        self._bindings[name] = found
        if variable is None or variable.shape is None or found is None:
            return _ONE_WAY
        return self._listing(variable.shape, found.shape, _NOWHERE)


def _same(bound: Any, found: Any) -> bool:
    """`name := cast(...)` may have been bound above a no-op that a later use sees through."""
    if type(bound) is Value and type(found) is Value:
        return beneath(bound) is beneath(found)
    return bool(bound == found)


@_remembered
def _star_places(listing: p.Listing) -> list[int]:
    return [index for index, part in enumerate(listing.items) if type(part) is p.Star]


@_remembered
def _options_for(either: p.Either, op: Op | None) -> list[p.Pattern]:
    return [option for option in either.options if type(option) is not p.Call or option.op is op]


@_remembered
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
