"""The steps for the tops of a rule's patterns, which stand for the values to replace."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial

from rewritelang.ir import Node, Value
from rewritelang.ir.ops import Op
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.match.places import NOWHERE
from rewritelang.rewrite.match.search import DONE, Goals, Search
from rewritelang.rewrite.match.steps import bind, operator


def goals_at(rule: Rule, node: Node) -> Goals:
    """All the rule's roots, the first at this node."""
    later = DONE
    for pattern in rule.roots[:0:-1]:
        later = _further_root, pattern, None, None, (_distinct, None, None, None, later)
    return _root, rule.roots[0], node, None, later


def _root(search: Search, pattern: p.Pattern, node: Node, _: None, later: Goals) -> Goals:
    """Adds the values that the pattern stands for to the outputs."""
    if isinstance(pattern, (p.Call, p.Native)):
        outputs = node.outputs
        if pattern.output is not None:
            outputs = outputs[pattern.output : pattern.output + 1]
        elif len(search.rule.roots) > 1 and not (node.op and node.op.multiple):
            outputs = outputs[:1]
        search.outputs += outputs
        return operator(search, pattern, node, later) if outputs else None
    if isinstance(pattern, p.Either):
        search.refresh(node)
        # An operator variable has dozens of options, of which one can fit.
        options = pattern.options if search.on_miss else _options_for(pattern, node.op)
        return search.choose([(_root, each, node, None, later) for each in options])
    if isinstance(pattern, p.Named):
        naming = _name_root, pattern, node, len(search.outputs), later
        return _root, pattern.inner, node, None, naming
    assert isinstance(pattern, p.Capture)
    search.outputs.append(search.bindings[pattern.name])
    return later


def _name_root(search: Search, pattern: p.Named, node: Node, earlier: int, later: Goals) -> Goals:
    outputs = tuple(search.outputs[earlier:])
    several = node.op and node.op.multiple and outputs[1:]
    return bind(search, pattern, outputs if several else outputs[0], NOWHERE, later)


def _further_root(search: Search, pattern: p.Pattern, _: None, __: None, later: Goals) -> Goals:
    siblings = _siblings(search, pattern)
    return search.choose((_root, pattern, node, None, later) for node in siblings)


def _distinct(search: Search, _: None, __: None, ___: None, later: Goals) -> Goals:
    return later if len(set(search.outputs)) == len(search.outputs) else None


def _siblings(search: Search, pattern: p.Pattern) -> Iterator[Node]:
    """The nodes below a tensor that a further root shares with the earlier ones."""
    bound = [search.bindings.get(name) for name in sorted(p.always_bound(pattern))]
    shared = [value for value in bound if isinstance(value, Value)]
    if isinstance(pattern, p.Capture):
        yield from (value.producer for value in shared if value.producer)
    elif shared:
        rarest = min(shared, key=lambda value: (not value.users, len(value.users)))
        fits = partial(_may_head, search, pattern)
        for node in search.siblings.below(rarest, pattern, search.nodes[:], fits):
            if fits(node) and not search.siblings.spend(search.rule):
                search.gave_up = True
                return
            yield node


def _may_head(search: Search, pattern: p.Pattern, node: Node) -> bool:
    search.refresh(node)
    return any(
        head.op is node.op
        if isinstance(head, p.Call)
        else not isinstance(head, p.Native) or head.name in search.backend.native_names(node.kind)
        for head in p.heads(pattern)
    )


@lru_cache(maxsize=1 << 12)
def _options_for(either: p.Either, op: Op | None) -> list[p.Pattern]:
    return [option for option in either.options if type(option) is not p.Call or option.op is op]
