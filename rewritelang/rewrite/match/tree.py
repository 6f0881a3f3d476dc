"""One decision tree over all rules, which says which of them may match at a node.

Each state looks at one operand below the node, and follows an edge for its operator or its
constant value. States are built when a node first reaches them, so loading rules costs nothing
and a node costs the length of its path, however many rules there are. The tree may offer a rule
that doesn't match, and never omits one that does.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

from rewritelang.ir import Node, Number, Value
from rewritelang.ir.ops import OPS, Kind, Op
from rewritelang.ir.ops.analysis import uniform_value
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.match.literals import accepted_range, precision_of, rounded
from rewritelang.rewrite.match.transparency import TRANSPARENT_OPS, beneath

Path = tuple[int, ...]  # parameter indices, from the node down
Demands = dict[Path, p.Pattern]
Rows = dict[Rule, list[Demands]]  # each rule's spellings that are still possible
Names = Callable[[str], tuple[str, ...]]  # a backend's `native_names`
_OPERATOR = attrgetter("kind", "op")
_FILLING_OPS = (OPS["full"], OPS["expand"])
_LOOKED_INTO = frozenset((*TRANSPARENT_OPS, *_FILLING_OPS))
_DEEPEST_LOOK = 4
_MOST_ROWS_PER_RULE = 256


class _Sight(NamedTuple):
    """What stands at a path. `number` is one of the numbers that take the same edge."""

    names: tuple[str, ...] = ()
    op: Op | None = None
    const: bool = False
    behind_no_op: bool = False
    number: Number | None = None
    dtype: str | None = None


class _State:
    """`asks` has each head that a row allows at `path` (None for any), with the rest of the row.

    `seen` are the paths that lead here. This one is argument `place` of the node at `seen[owner]`.
    """

    __slots__ = ("asks", "bounds", "edges", "literals", "owner", "path", "place", "rules", "seen")

    def __init__(self, rows: Rows, seen: tuple[Path, ...] = ()) -> None:
        paths = {path for spellings in rows.values() for demands in spellings for path in demands}
        self.path = path = min(paths, key=lambda path: (len(path), path), default=None)
        self.seen = seen
        self.owner, self.place = (seen.index(path[:-1]), path[-1]) if path else (0, 0)
        self.rules = list(rows)
        self.edges: dict[Hashable, _State] = {}
        self.asks: list[tuple[Rule, p.Pattern | None, Demands]] = []
        self.literals: set[tuple[Number, float]] = set()
        self.bounds: dict[str | None, list[float]] = {}
        for rule, spellings in rows.items():
            for demands in spellings:
                if path not in demands:
                    self.asks.append((rule, None, demands))
                    continue
                rest = demands.copy()
                pattern = rest.pop(path)
                for head in [pattern] if type(pattern) is p.Call else p.heads(pattern):
                    self.asks.append((rule, head, rest))
                    if type(head) is p.Exact and _is_comparable(head.value):
                        self.literals.add((head.value, head.tolerance))

    def after_operator(self, node: Node, names_of: Names) -> _State:
        if (following := self.edges.get(key := (node.kind, node.op))) is None:
            following = self.edges[key] = self._after(_Sight(names_of(node.kind), node.op))
        return following

    def after_value(self, given: Value | None, names_of: Names) -> tuple[_State, Node | None]:
        """For what may be a number, or lie behind no-ops. Also gives the node that is there."""
        value = beneath(given) if given else None
        below = value.producer if value else None
        const, skipped = bool(value and value.const), value is not given
        number = dtype = interval = None
        if self.literals and value and _is_comparable(number := uniform_value(value)):
            dtype = precision_of(value)
            number = rounded(number, dtype)
            interval = dtype, self._interval_of(number, dtype)
        key = below and _OPERATOR(below), const, skipped, interval
        if (following := self.edges.get(key)) is None:
            names, op = (names_of(below.kind), below.op) if below else ((), None)
            sight = _Sight(names, op, const, skipped, number if interval else None, dtype)
            following = self.edges[key] = self._after(sight)
        return following, below

    def _after(self, sight: _Sight) -> _State:
        rows: Rows = {}
        for rule, head, rest in self.asks:
            if head is None:
                rows.setdefault(rule, []).append(rest)
            elif (
                type(head) is not p.Call or head.op is sight.op or sight.behind_no_op or sight.const
            ):
                for below in _demands_below(head, self.path or (), sight, rule):
                    rows.setdefault(rule, []).append(rest | below)
        rows = {rule: _without_needless(own) for rule, own in rows.items()}
        return _State(rows, (*self.seen, self.path or ()))

    def _interval_of(self, number: Number, dtype: str | None) -> tuple[int, int]:
        """Numbers in the same interval match the same literals."""
        if dtype not in self.bounds:
            ranges = (accepted_range(*literal, dtype) for literal in self.literals)
            self.bounds[dtype] = sorted({end for both in ranges for end in both})
        return bisect_left(self.bounds[dtype], number), bisect_right(self.bounds[dtype], number)


class DecisionTree:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._start = _State({rule: [{(): rule.roots[0]}] for rule in rules})

    def starts(self, nodes: Collection[Node], names_of: Names) -> list[Node]:
        """The nodes whose operator some rule has at its top."""
        operators = list(map(_OPERATOR, nodes))
        samples = dict(zip(operators, nodes)).items()
        rules = {each: self._start.after_operator(node, names_of).rules for each, node in samples}
        return list(compress(nodes, map(rules.get, operators)))

    def candidates(self, node: Node, names_of: Names) -> list[Rule]:
        """In the order that the rules were given."""
        state = self._start.after_operator(node, names_of)
        seen: list[Any] = [node]
        while state.path:
            value = seen[state.owner].args[state.place]
            below = value and value.producer
            if below and below.op not in _LOOKED_INTO:
                state = state.after_operator(below, names_of)
            else:
                state, below = state.after_value(value, names_of)
            seen.append(below)
        return state.rules


def _demands_below(head: p.Pattern, path: Path, sight: _Sight, rule: Rule) -> list[Demands]:
    """Nothing if the head can't match, else what each way of matching asks of the operands."""
    if not isinstance(head, p.Call):
        return [{}] if _may_match(head, sight, rule) else []
    if sight.behind_no_op and head.op in TRANSPARENT_OPS:
        return [{}]
    if head.op is not sight.op:
        return [{}] if sight.const and head.op is OPS["full"] else []
    if len(path) >= _DEEPEST_LOOK:
        return [{}]
    args = head.args
    places = [index for index in head.op.tensor_places if _is_telling(args[index], rule)]
    ways = [{(*path, index): args[index] for index in places}]
    if head.op.commutative:
        ways.append({(*path, 1 - index): args[index] for index in places})
    return ways  # type: ignore[return-value]


def _may_match(head: p.Pattern, sight: _Sight, rule: Rule) -> bool:
    if isinstance(head, p.Native):
        return sight.behind_no_op or head.name in sight.names
    if isinstance(head, p.Exact) and _is_comparable(head.value):
        low, high = accepted_range(head.value, head.tolerance, sight.dtype)
        return sight.number is not None and low <= sight.number <= high
    return sight.const or sight.op in _FILLING_OPS or not _needs_constant(head, rule)


def _needs_constant(head: p.Pattern, rule: Rule) -> bool:
    variable = rule.variables.get(head.name) if isinstance(head, p.Capture) else None
    return bool(
        variable and not variable.default and (variable.const or variable.kind is Kind.NUMBER)
    )


def _is_telling(pattern: p.Pattern | None, rule: Rule) -> bool:
    """Whether looking at the operand can rule the pattern out."""
    if pattern is None or isinstance(pattern, p.Call | p.Native):
        return pattern is not None
    if isinstance(pattern, p.Either | p.Named):
        return all(_is_telling(head, rule) for head in p.heads(pattern))
    if isinstance(pattern, p.Exact):
        return _is_comparable(pattern.value)
    return _needs_constant(pattern, rule)


def _is_comparable(number: object) -> bool:
    return isinstance(number, Number) and not math.isnan(number)


def _without_needless(spellings: list[Demands]) -> list[Demands]:
    """A rule that is a candidate already, or has too many spellings left, is asked no further."""
    if len(spellings) == 1:
        return spellings
    distinct = {frozenset(demands.items()): demands for demands in spellings}
    is_settled = frozenset() in distinct or len(distinct) > _MOST_ROWS_PER_RULE
    return [{}] if is_settled else list(distinct.values())
