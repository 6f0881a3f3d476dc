"""Rules that say the same, whatever they call their variables."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from rewritelang.errors import Span
from rewritelang.lang.compile import patterns as p
from rewritelang.lang.compile.rule import Rule
from rewritelang.lang.syntax import tree


def duplicates(rules: Iterable[Rule]) -> Iterator[tuple[Rule, Rule]]:
    """Each rule that repeats one of higher precedence, with that one."""
    first: dict[Hashable, Rule] = {}
    for rule in sorted(rules, key=lambda rule: rule.precedence):
        if (original := first.setdefault(_fingerprint(rule), rule)) is not rule:
            yield rule, original


def _fingerprint(rule: Rule) -> Hashable:
    shapes = [variable.shape for variable in rule.variables.values() if variable.shape]
    own = p.names_in(*rule.written_roots, *shapes) | rule.lazy.keys()
    numbers: dict[str, int] = {}

    def plain(syntax: Any) -> Hashable:
        if isinstance(syntax, tree.Name) and syntax.id in own:
            return "variable", numbers.setdefault(syntax.id, len(numbers))
        if isinstance(syntax, tree.Binary) and syntax.operator == "and":
            return frozenset([plain(syntax.left), plain(syntax.right)])
        if not isinstance(syntax, tuple):
            return repr(syntax)
        return type(syntax), *(plain(part) for part in syntax if not isinstance(part, Span))

    def clauses(kind: type) -> list[Hashable]:
        return [plain(clause) for clause in rule.syntax.clauses if isinstance(clause, kind)]

    rewrite = clauses(tree.Rewrite)
    header = sorted(rule.syntax.header, key=lambda each: numbers.get(each.name.id, -1))
    written = [*rewrite, *map(plain, header), *clauses(tree.Let), frozenset(clauses(tree.Where))]
    parts = p.walk(*rule.written_roots)
    # Two files may give one name to different patterns.
    expanded = [(getattr(part, "op", None), getattr(part, "value", None)) for part in parts]
    return rule.phase, *written, *expanded
