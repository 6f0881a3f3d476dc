"""Tells which names of an `each` pattern are its items' own, and checks their use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.names import Context
from rewritelang.lang.compile.rule import Variable
from rewritelang.lang.syntax import tree


def settle_each(
    roots: Sequence[p.Pattern],
    variables: Mapping[str, Variable],
    lets: Sequence[tree.Let],
    context: Context,
) -> None:
    """An item's own are the variables declared `each`, and what `:=` names only there."""
    declared = {name for name, variable in variables.items() if variable.each}
    outer = list(p.walk(*roots, into_each=False))
    shared = (v.shape for v in variables.values() if v.shape and not v.each)
    for part in (*outer, *p.walk(*shared)) if declared else ():
        for name in sorted(declared & p.own_names(part)):
            hint = "as a root, `each f(xs)`, or in a list, `[each f(xs)]`"
            context.error(part.span, f"'{name}' is declared `each`, so it needs one: {hint}")
    for each in (part for part in outer if isinstance(part, p.Each)):
        parts = list(p.walk(each.inner))
        given = {part.name for part in parts if isinstance(part, p.Named)}
        given |= {part.index for part in parts if isinstance(part, p.Call) and part.index}
        given -= variables.keys() | set().union(*map(p.own_names, outer))
        each.names = tuple(sorted(given | declared & _with_sizes(each.inner, variables)))
        _check(each, parts, lets, context)


def _with_sizes(pattern: p.Pattern, variables: Mapping[str, Variable]) -> set[str]:
    names = p.names_in(pattern)
    return names | p.names_in(*(v.shape for v in variables.values() if v.name in names and v.shape))


def _check(
    each: p.Each, parts: Sequence[p.Pattern], lets: Iterable[tree.Let], context: Context
) -> None:
    for inner in (part for part in parts if isinstance(part, p.Each)):
        context.error(inner.span, "one `each` can't stand inside another; use a `tensors` variable")
    leaves = [part for part in parts if isinstance(part, p.Capture | p.Wildcard)]
    varies = each.names or any(isinstance(leaf, p.Wildcard) for leaf in leaves)
    if leaves and p.depth(each.inner) and not varies:
        hint = f"declare what differs with `each`, as in `{leaves[-1].span.text}: each tensor`"
        context.error(each.span, f"all items would be the same; {hint}")
    # Patterns are compiled first, so a `let` that has been read by now was read in one.
    for name in (let.name.id for let in lets):
        if (read := context.reads.get(name)) and each.span.contains(read):
            context.error(read, f"the `let` '{name}' sees whole lists, so no item can read it")
