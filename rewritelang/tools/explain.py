"""Why a rule didn't fire: its nearest misses on a model, grouped by cause.

The rule is tried at every node twice: before any rule has run, and when its last chance has gone.
The nearer miss counts, since other rules may have prepared a site for it, or done away with one.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rewritelang.errors import InputError, Span, suggestion
from rewritelang.ir import Node
from rewritelang.ir.backend import Backend
from rewritelang.lang.compile.regroup import regrouped
from rewritelang.lang.compile.rule import DEFAULT_PHASE, PHASES, Rule
from rewritelang.rewrite.border import BorderEditor, ports_text
from rewritelang.rewrite.change import Change
from rewritelang.rewrite.declared import declare
from rewritelang.rewrite.driver import Attempt, rewrite, second_turn, survey
from rewritelang.rewrite.run import Options
from rewritelang.rewrite.sites import Site, rival_change
from rewritelang.rewrite.wording import Result, counted
from rewritelang.tools.absence import absence, missing_types
from rewritelang.tools.causes import WHOLE_MATCH, Cause, cause_of
from rewritelang.tools.fragments import fragments
from rewritelang.tools.pointer import Pointer

_GROUPS_SHOWN = 6
_FINDINGS_SHOWN = 3


@dataclass(frozen=True)
class Finding:
    """What `count` nodes have instead, and the first of them."""

    message: str
    count: int
    first: Site | None


@dataclass(frozen=True)
class Group:
    """The nodes at which one part of the rule failed for one kind of cause.

    `cause` is operator, constant, parameter, type, different, alone, guard, unknown, reader,
    growth, opset, replacement, unchanged, taken, late or absent. `is_near` says that the rule got
    at least half as far as at its nearest miss.
    """

    cause: str
    at: Pointer
    count: int
    findings: list[Finding]
    is_near: bool = True

    def __str__(self) -> str:
        nodes = f" at {counted(self.count, 'node')}" if self.count else ""
        lines = [f"{self.at}: {_HEADINGS[self.cause]}{nodes}", self.at.excerpt]
        for finding in self.findings[:_FINDINGS_SHOWN]:
            lines.append(f"  {finding.message}")
            if finding.first:
                others = f", and {finding.count - 1:,} more" if finding.count > 1 else ""
                lines.append(f"      at {finding.first}{others}")
        if rest := sum(finding.count for finding in self.findings[_FINDINGS_SHOWN:]):
            lines.append(f"  and something else at {counted(rest, 'node')}")
        return "\n".join(lines)


_HEADINGS = {
    "operator": "another operator",
    "constant": "another constant",
    "parameter": "another parameter",
    "type": "another type",
    "different": "two values for one variable",
    "alone": "too few roots",
    "guard": "a false guard",
    "unknown": "an unknown guard",
    "reader": "another reader",
    "growth": "constants that would grow",
    "opset": "too low an opset",
    "replacement": "a replacement that can't be used",
    "unchanged": "nothing to change",
    "taken": "another rule came first",
    "late": "a match that came too late",
    "absent": "nowhere to start",
}


@dataclass(frozen=True)
class Explanation(Result):
    """`misses` has the nearest first. `note` is advice that belongs to no one miss."""

    rule: str
    fired: int
    misses: list[Group]
    note: str = ""

    def __str__(self) -> str:
        outcome = f"fired {counted(self.fired, 'time')}" if self.fired else "never fired"
        sequel = "Nearest misses first:" if self.misses else "It missed nowhere."
        shown = [group for group in self.misses if group.is_near][:_GROUPS_SHOWN]
        parts = [f"Rule '{self.rule}' {outcome}. {sequel}", *map(str, shown)]
        if rest := sum(group.count for group in self.misses[len(shown) :]):
            parts.append(f"At {counted(rest, 'other node')} it stopped sooner.")
        return "\n\n".join(filter(None, [*parts, self.note]))


class _Missed(NamedTuple):
    cause: Cause
    site: Site


def explain(backend: Backend, rules: Sequence[Rule], name: str) -> Explanation:
    """Runs the rules on the backend's graphs, and says where and why `name` missed."""
    rule = next((rule for rule in rules if rule.name == name), None)
    if rule is None:
        hint = suggestion(name, (rule.name for rule in rules))
        raise InputError(f"there is no rule '{name}'{hint}")
    declare(backend, rules)
    if rule.edits_border:
        return _at_border(backend, rules, rule)
    rewrite(backend, [])
    observer = _Observer(backend, rule)
    observer.look(is_over=False)
    note = missing_types(backend) or _other_groupings(backend, rule)
    parts = _fragments(backend, rule, {})
    outcome = rewrite(backend, _until_last_chance(rule, rules), Options(observe=observer.observe))
    observer.look(is_over=True)
    fired, missed = outcome.counts[name], list(observer.missed.values())
    nearest = max((each.cause.progress for each in missed), default=0)
    if not fired and nearest < WHOLE_MATCH:
        parts = _fragments(backend, rule, parts)
    nearer = [each for each in parts.values() if not fired and each.cause.progress > nearest]
    groups = _grouped(missed + nearer)
    if not missed and not fired:
        wanted = outcome.held.wanted_opsets
        findings = [Finding(text, 0, None) for text in absence(backend, rule, rules, wanted)]
        shown = sum(group.is_near for group in groups[: _GROUPS_SHOWN - 1])
        groups.insert(shown, Group("absent", Pointer.of(rule.written_roots[0].span), 0, findings))
    return Explanation(name, fired, groups, note if groups else "")


def _fragments(backend: Backend, rule: Rule, known: dict[Node, _Missed]) -> dict[Node, _Missed]:
    """Adds to `known`, for each loaded node, the part of the pattern that gets furthest there."""
    for node, cause in fragments(backend, rule):
        if node.origin not in known or known[node.origin].cause.progress < cause.progress:
            known[node.origin] = _Missed(cause, Site.of(backend, node))
    return known


def _at_border(backend: Backend, rules: Sequence[Rule], rule: Rule) -> Explanation:
    missed = []

    def observe(tried: Rule, attempt: Attempt) -> None:
        if tried is rule and (cause := cause_of(backend, rule, attempt)):
            missed.append(_Missed(cause, Site.of(backend, attempt.node)))

    editor = BorderEditor(backend, observe)
    ends = [*editor.inputs, *(port for port in editor.outputs if port.name)]
    editor.apply_all(rules)
    fired = editor.outcome.counts[rule.name]
    note = "" if fired else f"The model's inputs and outputs are {ports_text(ends)}."
    return Explanation(rule.name, fired, _grouped(missed), note)


def _other_groupings(backend: Backend, rule: Rule) -> str:
    if rule.regroups:
        return ""
    exact, loose = (
        sum(attempt.match is not None for attempt in survey(backend, each))
        for each in (rule, replace(rule, roots=tuple(map(regrouped, rule.roots))))
    )
    if loose <= exact:
        return ""
    return (
        f"At {counted(loose - exact, 'node')} a sum or product is grouped otherwise; "
        "`assume rounding` matches any grouping."
    )


def _until_last_chance(rule: Rule, rules: Sequence[Rule]) -> Sequence[Rule]:
    if rule.phase == DEFAULT_PHASE:
        return rules
    last = PHASES.index("tune" if rule in second_turn(rules) else rule.phase)
    return [other for other in rules if PHASES.index(other.phase) <= last]


class _Observer:
    """Keeps the nearest miss for each loaded node and the nodes that descend from it."""

    def __init__(self, backend: Backend, rule: Rule) -> None:
        self._backend = backend
        self._rule = rule
        self.missed: dict[Node, _Missed] = {}
        self._settled: set[Node] = set()  # covered by a match that fired
        self._waiting: dict[Node, list[Node]] = {}  # each node of a good match, and their roots

    def look(self, is_over: bool) -> None:
        for attempt in survey(self._backend, self._rule):
            if cause := cause_of(self._backend, self._rule, attempt):
                if attempt.node.rule != self._rule.name:
                    self._note(attempt.node, cause)
            elif attempt.match and is_over:
                self._note_match(attempt.node, "late", "a second run would apply it")
            elif attempt.match:
                for node in attempt.match.nodes:
                    self._waiting.setdefault(node, []).append(attempt.node)

    def observe(self, change: Change) -> None:
        if change.rule is self._rule:
            self._settled.update(change.dying)
            for node in change.dying:
                self.missed.pop(node.origin, None)
            return
        roots = [root for node in change.dying for root in self._waiting.pop(node, ())]
        if change.rule and rival_change(self._backend, self._rule, change):
            roots.append(change.root)
        for root in roots:
            self._note_match(root, "taken", _precedence(self._rule, change))

    def _note_match(self, node: Node, kind: str, message: str) -> None:
        known = self.missed.get(node.origin)
        if not known or known.cause.kind != kind:
            self._note(node, Cause(WHOLE_MATCH, self._rule.roots[0].span, kind, message))

    def _note(self, node: Node, cause: Cause) -> None:
        known = self.missed.get(node.origin)
        if node not in self._settled and (not known or known.cause.progress <= cause.progress):
            self.missed[node.origin] = _Missed(cause, Site.of(self._backend, node))


def _precedence(rule: Rule, change: Change) -> str:
    other = change.rule
    if other is None:
        return f"the match was lost to {change.name}"
    taken = f"'{other.name}' ({other.span}) rewrote the site first"
    if other.phase != rule.phase and other.precedence < rule.precedence:
        return f"{taken}: its phase, {other.phase}, comes before {rule.phase}"
    return f"{taken}; give this rule an earlier phase or, at the same node, a higher priority"


def _grouped(missed: Iterable[_Missed]) -> list[Group]:
    groups: dict[tuple[Span, str], list[_Missed]] = {}
    for each in sorted(missed, key=lambda each: -each.cause.progress):
        groups.setdefault((each.cause.span, each.cause.kind), []).append(each)
    reached = [members[0].cause.progress for members in groups.values()]
    nearest = next((progress for progress in reached if progress != WHOLE_MATCH), 0)
    return [
        Group(kind, Pointer.of(span), len(members), _findings(members), 2 * progress >= nearest)
        for ((span, kind), members), progress in zip(groups.items(), reached)
    ]


def _findings(members: list[_Missed]) -> list[Finding]:
    counts = Counter(each.cause.message for each in members)
    first = {each.cause.message: each for each in reversed(members)}
    order = sorted(counts, key=lambda message: (-first[message].cause.progress, -counts[message]))
    return [Finding(message, counts[message], first[message].site) for message in order]
