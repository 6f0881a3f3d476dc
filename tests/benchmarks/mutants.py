"""Small changes to a rule's text, each of which gives a rule of its own."""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from rewritelang.errors import RuleError, Span
from rewritelang.ir.ops import OPS, Kind
from rewritelang.lang.compile.loader import patterns_in, rules_from_text
from rewritelang.lang.compile.names import parts_of
from rewritelang.lang.compile.rule import Rule
from rewritelang.lang.syntax import tree
from rewritelang.lang.syntax.parser import parse_file
from rewritelang.lang.syntax.text import make_source

KINDS = ("guard", "operands", "literal", "axis", "operator")
_COMMUTATIVE = {"+", "*", "&", "and", "or"}
_SIGNS = {
    "+": "-", "-": "+", "*": "/", "/": "*", "//": "%", "%": "//", "and": "or", "or": "and",
    "<": "<=", "<=": "<", ">": ">=", ">=": ">", "==": ">=", "!=": "==",
}  # fmt: skip
_PAIRS = (
    "min max", "minimum maximum", "amin amax", "all any", "sum prod", "mean sum", "sin cos",
    "sqrt rsqrt", "floor ceil", "sigmoid tanh", "erf tanh", "relu abs", "softmax log_softmax",
    "argmax argmin", "tril triu", "lowest highest", "silu gelu", "mish silu", "softplus exp",
    "hardswish hardsigmoid", "layer_norm rms_norm", "logical_or logical_xor",
)  # fmt: skip
_SIBLINGS = {a: b for pair in _PAIRS[::-1] for a, b in (pair.split(), pair.split()[::-1])}
_TAKES_AXES = re.compile(
    r"mean|sum|prod|a(min|max)|softmax|concat|(un)?squeeze|permute|transpose|along|split"
)


class Mutant(NamedTuple):
    """`change` names it among the mutants of its rule. `text` is a whole rule file."""

    rule: str
    kind: str
    change: str
    text: str


def sample(rules: Iterable[Rule], count: int, seed: int) -> list[Mutant]:
    """One each of `count` rules: first a kind is drawn, then a mutant of it that compiles.

    Names seed the draws, so a new rule in the library leaves the rest of a sample as it was.
    """

    def shuffled(items: Iterable[Any], name: Callable[[Any], str]) -> list[Any]:
        return sorted(items, key=lambda each: random.Random(f"{seed} {name(each)}").random())

    def one_of(rule: Rule) -> Mutant | None:
        kinds = shuffled(KINDS, lambda kind: f"{rule.name} {kind}")
        found = shuffled(mutants(rule), lambda each: f"{rule.name} {each.change}")
        return next(filter(_compiles, sorted(found, key=lambda m: kinds.index(m.kind))), None)

    return list(islice(filter(None, map(one_of, shuffled(rules, lambda rule: rule.name))), count))


def mutants(rule: Rule) -> Iterator[Mutant]:
    text = _standalone(rule)
    file, _ = parse_file(make_source(rule.name, text))
    axes = {name for name, each in rule.variables.items() if each.kind is Kind.AXIS}
    seen: Counter[str] = Counter()
    for item in file.items:
        clauses = item.clauses if isinstance(item, tree.RuleDefinition) else (item,)
        for clause in clauses:
            if isinstance(clause, tree.Rewrite | tree.Where | tree.Let | tree.PatternDefinition):
                for kind, span, new in _changes(clause, axes):
                    change = " ".join(f"{span.text} => {new}".split())
                    seen[change] += 1
                    change += f" #{seen[change]}" * (seen[change] > 1)
                    changed = text[: span.start] + new + text[span.end :]
                    yield Mutant(rule.name, kind, change, changed)


def _compiles(mutant: Mutant) -> bool:
    try:
        rules_from_text(mutant.text)
    except RuleError:
        return False
    return True


def _standalone(rule: Rule) -> str:
    """The rule with the named patterns that it uses, so that those are changed too."""
    source = rule.definition.source
    pieces = [(rule.definition.text, patterns_in(source, Path(source.name)))]
    for text, macros in pieces:
        for name in re.findall(r"(?<![\w.])(\w+)\(", text):
            if name in macros and all(macros[name].definition.span.text != t for t, _ in pieces):
                pieces.append((macros[name].definition.span.text, macros[name].macros))
    return "".join(f"{text}\n" for text, _ in pieces)


def _changes(clause: tuple, axes: set[str]) -> Iterator[tuple[str, Span, str]]:
    parts = parts_of(clause)
    conditions = [clause.condition] if isinstance(clause, tree.Where) else []
    for part in parts:
        if isinstance(part, tree.Binary) and part.operator == "and":
            conditions += [part.left, part.right]
    for condition in conditions:
        if getattr(condition, "operator", "") != "and":
            yield "guard", condition.span, "True"
    calls = [part for part in parts if isinstance(part, tree.Call)]
    of_axes = [
        call.arguments[1:] for call in calls if _TAKES_AXES.fullmatch(call.function.span.text)
    ]
    in_axes = [part for arguments in of_axes for part in parts_of(arguments)]
    replaced = parts_of(clause.replacements) if isinstance(clause, tree.Rewrite) else []
    for part in parts:
        match part:
            case tree.Literal(value=bool(truth)):
                yield "literal", part.span, str(not truth)
            case tree.Literal(value=int(number)):
                kind = "axis" if part in in_axes else "literal"
                yield kind, part.span, str(number + (1 if number >= 0 else -1))
            case tree.Literal(value=float(number)):
                yield "literal", part.span, f"{number * 1.1:.6g}"
            case tree.Name() if part.id in axes and part in replaced:
                yield "axis", part.span, f"({part.id} - 1)"
            case tree.Unary():
                yield "operator", part.span, part.operand.span.text
            case tree.Binary():
                yield from _resigned(part.span, part.left, part.operator, part.right)
                if part.operator not in _COMMUTATIVE:
                    yield _swapped(part.span, part.left, part.right)
            case tree.Compare():
                for (a, b), sign in zip(pairwise(part.operands), part.operators):
                    yield from _resigned(part.span, a, sign, b)
            case tree.Call() | tree.ListOf():
                items = part.items if isinstance(part, tree.ListOf) else part.arguments
                for place, (a, b) in enumerate(pairwise(items)):
                    if a.span.text != b.span.text and _may_swap(part, place):
                        yield _swapped(part.span, a, b)
                if isinstance(part, tree.Call) and (name := part.function.span.text) in _SIBLINGS:
                    yield "operator", part.function.span, _SIBLINGS[name]


def _may_swap(part: tree.Call | tree.ListOf, place: int) -> bool:
    """A tensor in the place of an axis, say, is a type error and tests nothing."""
    op = OPS.get(part.function.span.text) if isinstance(part, tree.Call) else None
    return op is None or len({param.kind for param in op.params[place : place + 2]}) == 1


def _resigned(span: Span, a: tuple, sign: str, b: tuple) -> Iterator[tuple[str, Span, str]]:
    if sign in _SIGNS:
        text = span.source.text
        between = text[a.span.end : b.span.start].replace(sign, _SIGNS[sign], 1)
        yield (
            "operator",
            span,
            text[span.start : a.span.end] + between + text[b.span.start : span.end],
        )


def _swapped(span: Span, a: tuple, b: tuple) -> tuple[str, Span, str]:
    text, first, second = span.source.text, a.span, b.span
    middle = second.text + text[first.end : second.start] + first.text
    return "operands", span, text[span.start : first.start] + middle + text[second.end : span.end]
