"""The steps for the tops of a rule's patterns, which stand for the values to replace."""

from collections.abc import Iterator
from functools import lru_cache, partial

from rewritelang.ir import Node, Value
from rewritelang.ir.ops import Op
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.match.items import whole_lists
from rewritelang.rewrite.match.places import NOWHERE
from rewritelang.rewrite.match.search import Goal, Next, Search
from rewritelang.rewrite.match.siblings import rarest
from rewritelang.rewrite.match.steps import bind, is_call_of, operator


def goal_at(rule: Rule, node: Node) -> Goal:
    """All the rule's roots, the first at this node."""
    later: Goal = whole_lists
    for pattern in rule.roots[:0:-1]:
        later = partial(_further_root, pattern, partial(_distinct, later))
    return partial(root, rule.roots[0], node, later)


def root(pattern: p.Pattern, node: Node, later: Goal, search: Search) -> Next:
    """Adds the values that the pattern stands for to the outputs."""
    if isinstance(pattern, (p.Call, p.Native)):
        outputs = node.outputs
        if pattern.output is not None:
            outputs = outputs[pattern.output : pattern.output + 1]
        elif search.rule.has_several_roots and not (node.op and node.op.multiple):
            outputs = outputs[:1]
        search.outputs += outputs
        return operator(pattern, node, later, search) if outputs else None
    if isinstance(pattern, p.Either):
        search.refresh(node)
        # An operator variable has dozens of options, of which one can fit.
        options = pattern.options if search.on_miss else _options_for(pattern, node.op)
        return search.choose([partial(root, each, node, later) for each in options])
    if isinstance(pattern, p.Named):
        naming = partial(_name_root, pattern, node, len(search.outputs), later)
        return root(pattern.inner, node, naming, search)
    assert isinstance(pattern, p.Capture)
    search.outputs.append(search.bindings[pattern.name])
    return later


def _name_root(pattern: p.Named, node: Node, earlier: int, later: Goal, search: Search) -> Next:
    outputs = tuple(search.outputs[earlier:])
    several = node.op and node.op.multiple and outputs[1:]
    return bind(pattern, outputs if several else outputs[0], NOWHERE, later, search)


def _further_root(pattern: p.Pattern, later: Goal, search: Search) -> Next:
    search.miss(pattern, "alone", None)  # unless a sibling gets further
    siblings = _siblings(search, pattern)
    return search.choose(partial(root, pattern, node, later) for node in siblings)


def _distinct(later: Goal, search: Search) -> Next:
    return later if len(set(search.outputs)) == len(search.outputs) else None


def _siblings(search: Search, pattern: p.Pattern) -> Iterator[Node]:
    """The nodes below a tensor that a further root shares with the earlier ones, or else all."""
    bound = [search.bindings.get(name) for name in sorted(p.always_bound(pattern))]
    if isinstance(pattern, p.Capture):
        yield from (each.producer for each in bound if isinstance(each, Value) and each.producer)
    else:
        fits = partial(may_head, search, pattern)
        anchor = rarest(bound) or search.graph
        for node in search.siblings.below(anchor, pattern, search.nodes[:], fits):
            if fits(node) and not search.siblings.spend(search.rule):
                search.gave_up = True
                return
            yield node


def may_head(search: Search, pattern: p.Pattern, node: Node) -> bool:
    search.refresh(node)
    return any(is_call_of(head, node, search.backend) for head in p.heads(pattern))


@lru_cache(maxsize=1 << 12)
def _options_for(either: p.Either, op: Op | None) -> list[p.Pattern]:
    return [option for option in either.options if type(option) is not p.Call or option.op is op]
