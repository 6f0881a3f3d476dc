"""One decision tree over all rules, which says which of them may match at a node.

Each state looks at one operand below the node, and follows an edge for its operator or its
constant value. States are built when a node first reaches them, so loading rules costs nothing
and a node costs the length of its path, however many rules there are. The tree may offer a rule
that doesn't match, and never omits one that does.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from rewritelang.compile import patterns as p
from rewritelang.compile.rule import Rule
from rewritelang.graph import Node, Number
from rewritelang.match.literals import accepted_range, precision_of, rounded
from rewritelang.match.transparency import TRANSPARENT_OPS, behind
from rewritelang.ops import Kind, Op
from rewritelang.ops.facts import uniform_value

Path = tuple[int, ...]  # parameter indices, from the node down
Demands = tuple[tuple[Path, p.Pattern], ...]
_DEEPEST_LOOK = 4
_MOST_ROWS_PER_RULE = 256


class _Row(NamedTuple):
    rule: int
    demands: Demands


class _Sight(NamedTuple):
    """What stands at a path. `number` is one of the numbers that take the same edge."""

    names: tuple[str, ...] = ()
    op: Op | None = None
    const: bool = False
    behind_no_op: bool = False
    number: Number | None = None
    dtype: str | None = None


class _State:
    """`asks` has each head that a row allows at `path`, with the rest of that row. `others` are
    the rows that ask nothing there."""

    __slots__ = ("asks", "bounds", "edges", "literals", "others", "path", "rules")

    def __init__(self, rows: Iterable[_Row], rules: Sequence[Rule]) -> None:
        rows = _without_needless(rows)
        paths = {path for row in rows for path, _ in row.demands}
        self.path = min(paths, key=lambda path: (len(path), path), default=None)
        self.rules = [rules[index] for index in sorted({row.rule for row in rows})]
        self.edges: dict[Hashable, _State] = {}
        self.asks: list[tuple[p.Pattern, _Row]] = []
        self.others: list[_Row] = []
        for row in rows:
            demands = dict(row.demands)
            if self.path in demands:
                pattern = demands.pop(self.path)
                rest = _Row(row.rule, tuple(demands.items()))
                self.asks += [(head, rest) for head in p.heads(pattern)]
            else:
                self.others.append(row)
        self.literals = {
            (head.value, head.tolerance)
            for head, _ in self.asks
            if isinstance(head, p.Exact) and _is_comparable(head.value)
        }
        self.bounds: dict[str | None, list[float]] = {}

    def interval_of(self, number: Number, dtype: str | None) -> tuple[int, int]:
        """Numbers in the same interval match the same literals."""
        if dtype not in self.bounds:
            ranges = (accepted_range(*literal, dtype) for literal in self.literals)
            self.bounds[dtype] = sorted({end for both in ranges for end in both})
        return bisect_left(self.bounds[dtype], number), bisect_right(self.bounds[dtype], number)


class DecisionTree:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self._start = _State((_Row(i, (((), r.roots[0]),)) for i, r in enumerate(rules)), rules)

    def candidates(self, node: Node, names_of: Callable[[str], tuple[str, ...]]) -> list[Rule]:
        """In the order that the rules were given."""
        state = self._start
        nodes: dict[Path, Node] = {(): node}
        while (path := state.path) is not None:
            value, skipped, number, dtype, interval = None, False, None, None, None
            below: Node | None = node
            if path:
                value = nodes[path[:-1]].args[path[-1]]
                while value is not None and (inner := behind(value)) is not None:
                    value, skipped = inner, True
                below = value.producer if value else None
                if state.literals and value and _is_comparable(number := uniform_value(value)):
                    dtype = precision_of(value)
                    number = rounded(number, dtype)  # type: ignore[arg-type]
                    interval = dtype, state.interval_of(number, dtype)
            const = value is not None and value.const is not None
            kind, op = (below.kind, below.op) if below else (None, None)
            key = kind, op, const, skipped, interval
            if below is not None:
                nodes[path] = below
            if key not in state.edges:
                names = names_of(below.kind) if below else ()
                number = number if interval else None
                sight = _Sight(names, op, const, skipped, number, dtype)
                state.edges[key] = _State(self._advanced(state, path, sight), self.rules)
            state = state.edges[key]
        return state.rules

    def _advanced(self, state: _State, path: Path, sight: _Sight) -> Iterator[_Row]:
        yield from state.others
        for head, rest in state.asks:
            if type(head) is p.Call and head.op is not sight.op and not sight.behind_no_op:
                continue  # the usual case, told quickly
            rule = self.rules[rest.rule]
            for operands in _operand_orders(head, sight, rule):
                below = [((*path, index), arg) for index, arg in operands if _demands(arg, rule)]
                is_deepest = len(path) >= _DEEPEST_LOOK
                yield rest if is_deepest else _Row(rest.rule, (*rest.demands, *below))


def _operand_orders(
    head: p.Pattern, sight: _Sight, rule: Rule
) -> Iterator[list[tuple[int, p.Pattern]]]:
    """Nothing if the head can't match, else what each way of matching asks of the operands."""
    match head:
        case p.Call() if sight.behind_no_op and head.op in TRANSPARENT_OPS:
            yield []
        case p.Call() if head.op is sight.op:
            for args in (head.args, head.args[::-1]) if head.op.commutative else (head.args,):
                given = enumerate(zip(args, head.op.params))
                yield [(i, arg) for i, (arg, param) in given if arg and param.kind is Kind.TENSOR]
        case p.Call():
            pass
        case p.Native():
            if sight.behind_no_op or head.name in sight.names:
                yield []
        case p.Exact() if _is_comparable(head.value):
            low, high = accepted_range(head.value, head.tolerance, sight.dtype)
            if sight.number is not None and low <= sight.number <= high:
                yield []
        case _:
            if (
                not _needs_constant(head, rule)
                or sight.const
                or sight.op is not None
                and (sight.op.name in ("full", "expand"))
            ):
                yield []


def _needs_constant(head: p.Pattern, rule: Rule) -> bool:
    variable = rule.variables.get(head.name) if isinstance(head, p.Capture) else None
    return bool(
        variable and not variable.default and (variable.const or variable.kind is Kind.NUMBER)
    )


@lru_cache(maxsize=1 << 12)
def _demands(pattern: p.Pattern, rule: Rule) -> bool:
    """Whether looking at the operand can rule the pattern out."""
    return all(
        isinstance(head, p.Call | p.Native)
        or (isinstance(head, p.Exact) and _is_comparable(head.value))
        or _needs_constant(head, rule)
        for head in p.heads(pattern)
    )


def _is_comparable(number: object) -> bool:
    return isinstance(number, Number) and not math.isnan(number)


def _without_needless(rows: Iterable[_Row]) -> list[_Row]:
    """A rule that is a candidate already, or has too many spellings left, is asked no further."""
    by_rule: dict[int, dict[frozenset, _Row]] = {}
    for row in rows:
        by_rule.setdefault(row.rule, {})[frozenset(row.demands)] = row
    return [
        row
        for rule, own in by_rule.items()
        for row in (
            [_Row(rule, ())]
            if frozenset() in own or len(own) > _MOST_ROWS_PER_RULE
            else own.values()
        )
    ]
