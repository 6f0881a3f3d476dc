"""What each kind of pattern matches, as steps of a `Search`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, repeat
from typing import Any

from rewritelang.ir import Node, Value, tensors_in
from rewritelang.ir.backend import Backend, NativeCall
from rewritelang.ir.ops import OPS, Param
from rewritelang.lang.compile import patterns as p
from rewritelang.rewrite.match.places import NOWHERE, Place, as_kind, equals, items_of
from rewritelang.rewrite.match.search import Goal, Next, Search
from rewritelang.rewrite.match.transparency import TRANSPARENT_OPS, behind, beneath, is_matchable

Step = Callable[[Any, Any, Place, Goal, Search], Next]  # for one kind of pattern
Argument = tuple[int, Step, p.Pattern, Param | None]
_remembered = lru_cache(maxsize=1 << 12)
_FULL = OPS["full"]


def any_pattern(pattern: p.Pattern, found: Any, place: Place, later: Goal, search: Search) -> Next:
    """Any pattern. It sees through a no-op, though one that asks for it is first tried on it."""
    kind = type(pattern)
    if type(found) is Value and kind is not p.Either and behind(found):
        through = partial(_past_no_op, pattern, found, place, later)
        if not _asks_for_no_op(pattern):
            return through
        if kind is not p.Named:
            search.otherwise([through])
    return _STEPS[kind](pattern, found, place, later, search)


def _past_no_op(pattern: p.Pattern, found: Any, place: Place, later: Goal, search: Search) -> Next:
    search.nodes.append(found.producer)
    return partial(any_pattern, pattern, behind(found), place, later)


def _in_turn(work: Iterable[tuple[p.Pattern, Any, Place]], later: Goal) -> Goal:
    for pattern, found, place in reversed(list(work)):
        later = partial(any_pattern, pattern, found, place, later)
    return later


def _either(pattern: p.Either, found: Any, place: Place, later: Goal, search: Search) -> Next:
    return search.choose(
        partial(any_pattern, option, found, place, later) for option in pattern.options
    )


# Operators


def _operand(pattern: p.Call | p.Native, found: Any, _: Place, later: Goal, search: Search) -> Next:
    wanted = found if isinstance(found, tuple) else (found,)
    node = wanted[0].producer if wanted and isinstance(wanted[0], Value) else None
    if node is not None:
        if type(pattern) is p.Call and pattern.index and wanted is not found:
            later = _capture(pattern, pattern.index, node.outputs.index(found), later)
            return operator(pattern, node, later, search)
        index = pattern.output or 0
        whole = pattern.output is None and (wanted is found or (node.op and node.op.multiple))
        if wanted == (node.outputs if whole else node.outputs[index : index + 1]):
            return operator(pattern, node, later, search)
    elif type(pattern) is p.Call and pattern.op is _FULL and (filling := _as_full(found)):
        return _neutral_call(pattern, filling, later, search)
    return search.miss(pattern, "operator", node or found)


def _as_full(found: Any) -> Node | None:
    """A small `full` has been folded by now, so a constant with one value stands for it."""
    if not isinstance(found, Value) or not found.const or (fill := found.const.uniform()) is None:
        return None
    node = Node("", [], [Value(*found.type)])
    node.op, node.args = _FULL, (found.shape, fill, found.dtype)
    return node


def operator(pattern: p.Call | p.Native, node: Node, later: Goal, search: Search) -> Next:
    if node.stale:
        search.refresh(node)
    if not is_call_of(pattern, node, search.backend) or not is_matchable(node):
        return search.miss(pattern, "operator", node)
    search.nodes.append(node)
    if isinstance(pattern, p.Call):
        return _neutral_call(pattern, node, later, search)
    return _native_call(pattern, node, later, search)


def is_call_of(pattern: object, node: Node, backend: Backend) -> bool:
    """Whether the node has the operator that stands at the top of the pattern."""
    if isinstance(pattern, p.Call):
        return pattern.op is node.op
    return isinstance(pattern, p.Native) and pattern.name in backend.native_names(node.kind)


def _neutral_call(pattern: p.Call, node: Node, later: Goal, search: Search) -> Next:
    op, args = pattern.op, node.args
    given, left_out = _arguments_of(pattern)
    if pattern.rest:
        rest = {op.params[index].name: args[index] for index in left_out}
        later = _capture(pattern, pattern.rest, rest, later)
    else:
        for index in left_out:
            if not op.is_default(args, index):
                return search.miss(pattern, "parameter", {op.params[index].name: args[index]})
    if pattern.variable:
        later = _capture(pattern, pattern.variable, op.name, later)
    if op.commutative and not left_out and args[0] is not args[1]:
        search.otherwise([partial(_arguments, given, args[::-1], node, later)])
    return _arguments(given, args, node, later, search)


def _arguments(given: Sequence[Argument], args: tuple, node: Node, later: Goal, _: Search) -> Next:
    for index, step, pattern, param in given:
        found = args[index]
        if type(found) is Value and found.producer and found.producer.op in TRANSPARENT_OPS:
            step = any_pattern
        later = partial(step, pattern, found, Place(node, param) if param else NOWHERE, later)
    return later


def _native_call(pattern: p.Native, node: Node, later: Goal, search: Search) -> Next:
    values, optional = call = _as_declared(pattern, search.backend.native_call(node))
    if node.op and node.op.commutative and node.args[0] is not node.args[1]:
        a, b = node.args
        names = [name for name, value in values.items() if value is a or value is b]
        if len(names) == 2:
            swapped = NativeCall(values | dict(zip(names, map(values.get, names[::-1]))), optional)
            search.otherwise([partial(_named_arguments, pattern, swapped, node, later)])
    return _named_arguments(pattern, call, node, later, search)


def _as_declared(pattern: p.Native, call: NativeCall) -> NativeCall:
    """The operands, absent ones too, then the parameters with their defaults filled in."""
    if (declared := pattern.declared) is None:
        return call
    operands: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for name, given in call.values.items():
        if name in declared or not (given is None or tensors_in([given])):
            others[name] = given
        elif isinstance(given, tuple):
            operands.update({f"{name}{index}": item for index, item in enumerate(given)})
        else:
            operands[name] = given
    operands |= {f"absent{index}": None for index in range(len(operands), len(pattern.args))}
    defaults = {name: default for name, default in declared.items() if others.get(name) is None}
    absent = (name for name, given in operands.items() if given is None)
    return NativeCall(operands | others | defaults, call.optional.union(absent, defaults))


def _named_arguments(
    pattern: p.Native, call: NativeCall, node: Node, later: Goal, search: Search
) -> Next:
    values, optional = call
    if missing := pattern.keywords.keys() - values.keys():
        return search.miss(pattern, "parameter", dict.fromkeys(missing))
    named = [(given, values[n], Place(node, None, n)) for n, given in pattern.keywords.items()]
    free = [name for name in values if name not in pattern.keywords]
    count = len(pattern.args)
    if has_star := any(isinstance(given, p.Star) for given in pattern.args):
        count = max((i + 1 for i, n in enumerate(free) if isinstance(values[n], Value)), default=0)
    positional = [values[name] for name in free[:count]]
    positional += [None] * (count - len(positional))
    rest = {name: values[name] for name in free[count:] if name not in optional}
    if pattern.rest:
        later = _capture(pattern, pattern.rest, rest, later)
    elif rest:
        return search.miss(pattern, "parameter", rest)
    if has_star:
        first: Any = [(p.Listing(pattern.span, pattern.args), tuple(positional), Place(node))]
    else:
        places = (Place(node, None, name) for name in chain(free, repeat("")))
        first = zip(pattern.args, positional, places)
    return _in_turn([*first, *named], later)


# Literals and lists


def _exact(pattern: p.Exact, found: Any, place: Place, later: Goal, search: Search) -> Next:
    if equals(pattern.value, pattern.tolerance, found, place):
        return later
    return search.miss(pattern, "constant" if isinstance(found, Value) else "parameter", found)


def _computed(pattern: p.Computed, found: Any, place: Place, later: Goal, search: Search) -> Next:
    search.computed.append((pattern, found, place))
    return later


def _swap(pattern: p.Swap, order: tuple, place: Place, later: Goal, search: Search) -> Next:
    moved = [axis for axis, source in enumerate(order) if axis != source]
    if len(moved) != 2:
        return search.miss(pattern, "parameter", order)
    parts, places = (pattern.first, pattern.second), repeat(place.of_axis())
    return search.choose(_in_turn(zip(parts, axes, places), later) for axes in (moved, moved[::-1]))


def _listing(pattern: p.Listing, found: Any, place: Place, later: Goal, search: Search) -> Next:
    items, stars = items_of(found), _star_places(pattern)
    fixed = len(pattern.items) - len(stars)
    if items is None or len(items) < fixed or (not stars and len(items) > fixed):
        return search.miss(pattern, "parameter", found)
    if len(stars) < 2:
        return _placed(pattern, items, [len(items) - fixed], place, later, search)
    sharings = _sharings(len(items) - fixed, len(stars))
    return search.choose(partial(_placed, pattern, items, each, place, later) for each in sharings)


def _sharings(spare: int, stars: int) -> Iterator[list[int]]:
    """The stars' lengths, with the first one's shortest first."""
    if stars == 1:
        yield [spare]
        return
    for length in range(spare + 1):
        yield from ([length, *others] for others in _sharings(spare - length, stars - 1))


def _placed(
    pattern: p.Listing, items: tuple, lengths: list[int], place: Place, later: Goal, _: Search
) -> Next:
    """`lengths` are the stars'. With several stars, the single items go first, so that a wrong
    sharing fails without a look at the whole list."""
    inner, end, star = place.of_item(), len(items), len(lengths)
    singles = []
    for part in reversed(pattern.items):
        if type(part) is p.Star:
            star -= 1
            start = end - lengths[star]
            if type(part.inner) is not p.Wildcard:
                later = partial(_stretch, part.inner, items, slice(start, end), place, later)
            end = start
        else:
            end -= 1
            if lengths[1:]:
                singles.append((part, items[end], inner))
            else:
                later = partial(any_pattern, part, items[end], inner, later)
    return _in_turn(singles[::-1], later) if singles else later


def _stretch(
    pattern: p.Pattern, items: tuple, part: slice, place: Place, later: Goal, search: Search
) -> Next:
    return any_pattern(pattern, items[part], place, later, search)


def _each(pattern: p.Each, items: tuple, place: Place, later: Goal, search: Search) -> Next:
    if not items:
        return search.miss(pattern, "parameter", items)
    search.lists.append((pattern, items, place.of_item()))
    return later


# Variables


def _wildcard(pattern: p.Wildcard, found: Any, place: Place, later: Goal, _: Search) -> Next:
    return later


def _named(pattern: p.Named, found: Any, place: Place, later: Goal, search: Search) -> Next:
    return any_pattern(
        pattern.inner, found, place, partial(bind, pattern, found, place, later), search
    )


def _capture(call: p.Call | p.Native, name: str, found: Any, later: Goal) -> Goal:
    return partial(bind, p.Capture(call.span, name), found, NOWHERE, later)


def bind(
    pattern: p.Capture | p.Named, found: Any, place: Place, later: Goal, search: Search
) -> Next:
    name, bindings = pattern.name, search.bindings
    variable = search.rule.variables.get(name)
    if found is None:
        fits = variable is not None and variable.default is not None
    elif variable is None or variable.kind is None:
        fits = type(found) is Value or place.is_settled(found)
    else:
        given, found = found, as_kind(found, variable, place)
        fits = found is not None
        found = found if fits else given
    if not fits:
        return search.miss(variable or pattern, "type", found)
    if name in bindings:
        if _same(bindings[name], found):
            return later
        return search.miss(pattern, "different", (bindings[name], found))
    bindings[name] = found
    if variable is None or variable.shape is None or found is None:
        return later
    return _listing(variable.shape, found.shape, NOWHERE, later, search)


def _same(bound: Any, found: Any) -> bool:
    """`name := cast(...)` may have been bound above a no-op that a later use sees through."""
    if type(bound) is Value and type(found) is Value:
        return bound is found or beneath(bound) is beneath(found)
    return bool(bound == found)


@_remembered
def _arguments_of(call: p.Call) -> tuple[list[Argument], list[int]]:
    """Those that are given, the last first, and the places of the others.

    An operator matches alike wherever it stands, so it needs no parameter.
    """
    given = [
        (index, _STEPS[type(arg)], arg, None if type(arg) is p.Call else call.op.params[index])
        for index, arg in enumerate(call.args)
        if arg is not None
    ]
    return given[::-1], [index for index, arg in enumerate(call.args) if arg is None]


@_remembered
def _star_places(listing: p.Listing) -> list[int]:
    return [index for index, part in enumerate(listing.items) if type(part) is p.Star]


@_remembered
def _asks_for_no_op(pattern: p.Pattern) -> bool:
    return any(
        isinstance(head, p.Native) or (isinstance(head, p.Call) and head.op in TRANSPARENT_OPS)
        for head in p.heads(pattern)
    )


_STEPS: dict[type, Step] = {
    p.Wildcard: _wildcard,
    p.Capture: bind,
    p.Named: _named,
    p.Exact: _exact,
    p.Computed: _computed,
    p.Listing: _listing,
    p.Each: _each,
    p.Swap: _swap,
    p.Either: _either,
    p.Call: _operand,
    p.Native: _operand,
}
