"""Where to look for a rule's further roots, in time that is linear in a graph's width."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

from rewritelang.ir import Graph, Node, Value
from rewritelang.ir.graph import POSITION
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.match.transparency import is_no_op

# Guards can ask for any combination of siblings, so a rule has a credit of tries. Each search adds
# to it, up to what it starts with.
MOST_TRIES = 2048
TRIES_PER_SEARCH = 32
WIDE = 32  # nodes below one tensor
Anchor = Value | Graph  # a tensor that the roots share, or the whole graph for want of one
Groups = dict[tuple[Node, Hashable], list[Node]]  # by a member and what it shares with the others


class _Listed(NamedTuple):
    users: set[Node]
    candidates: list[Node]  # by position


class Siblings:
    """For one graph. The nodes below a widely read tensor are listed once, until `forget`.

    So what is added meanwhile waits, and rewrites that feed themselves merge as a balanced tree.
    `unsure` has the first roots whose search went by such a list.
    """

    def __init__(self) -> None:
        self.unsure: dict[Node, None] = {}
        self.groups: dict[tuple[Anchor, p.Each], Groups] = {}
        self._lists: dict[tuple[Anchor, p.Pattern], _Listed] = {}
        self._credit: dict[Rule, int] = {}

    def forget(self) -> None:
        self._lists, self.groups, self.unsure = {}, {}, {}

    def begin(self, rule: Rule) -> None:
        self._credit[rule] = min(self._credit.get(rule, MOST_TRIES) + TRIES_PER_SEARCH, MOST_TRIES)

    def spend(self, rule: Rule) -> bool:
        self._credit[rule] -= (has_credit := self._credit[rule] > 0)
        return has_credit

    def below(
        self,
        shared: Anchor,
        pattern: p.Pattern,
        matched: Collection[Node],
        fits: Callable[[Node], bool],
    ) -> Iterator[Node]:
        """Of many, only those that `fits` accepts, starting after the first of `matched`."""
        if (listed := self._lists.get((shared, pattern))) is None:
            found = descendants(shared, p.depth(pattern), fits)
            if len(found) < WIDE:
                # A neighbour that doesn't fit is still a near miss; any other node is not.
                return (node for node in found if found[node] or isinstance(shared, Value))
            candidates = filter(found.__getitem__, found)
            listed = _Listed(set(_users(shared)), sorted(candidates, key=POSITION))
            self._lists[shared, pattern] = listed
        root, nodes = next(iter(matched)), listed.candidates
        self.unsure[root] = None
        if any(node in _users(shared) and node not in listed.users for node in matched):
            return iter(())
        start = bisect.bisect_right(nodes, root.position, key=POSITION)
        places = itertools.chain(range(start, len(nodes)), range(start))
        return (nodes[place] for place in places if nodes[place].live)


def rarest(bound: Iterable[object]) -> Value | None:
    """Of the tensors among these, the one with the fewest users."""
    tensors = (value for value in bound if isinstance(value, Value))
    return min(tensors, key=lambda value: (not value.users, len(value.users)), default=None)


def _users(anchor: Anchor) -> Collection[Node]:
    return anchor.nodes if isinstance(anchor, Graph) else anchor.users


def descendants(value: Anchor, levels: int, fits: Callable[[Node], bool]) -> dict[Node, bool]:
    if isinstance(value, Graph):
        return {node: fits(node) for node in value.nodes}
    found: dict[Node, bool] = {}
    frontier = [(value, 0)]
    for each, distance in frontier:
        for user in each.users:
            if user not in found and user.live:
                found[user] = fits(user)
                if (further := distance + (not is_no_op(user))) < levels:
                    frontier += [(output, further) for output in user.outputs]
    return found
