"""A record of one run, for a page that shows what changed."""

from collections import Counter
from dataclasses import dataclass, field

from rewritelang.check.budget.findings import Approximation
from rewritelang.check.verdicts import Verdict
from rewritelang.ir.backend import Backend
from rewritelang.lang.compile.rule import Rule
from rewritelang.rewrite.change import Change
from rewritelang.rewrite.sites import Site
from rewritelang.rewrite.wording import Result, counted
from rewritelang.tools.report.drawing import Box, sketches

MOST_SITES = 200  # for each rule


@dataclass
class RuleRecord:
    """`sites` are the first of `count`, and `before` and `after` a drawing of the very first."""

    name: str
    description: str
    assumptions: list[str]
    text: str
    before: list[Box]
    after: list[Box]
    count: int = 0
    sites: list[Site] = field(default_factory=list)


@dataclass(frozen=True)
class Report(Result):
    """`before` and `after` count native operators."""

    model: str
    backend: str
    before: dict[str, int]
    after: dict[str, int]
    rules: list[RuleRecord]
    cleanups: dict[str, int]
    verdict: Verdict
    verification: str
    approximation: Approximation | None = None

    def __str__(self) -> str:
        nodes = f"{sum(self.before.values()):,} -> {counted(sum(self.after.values()), 'node')}"
        return f"{self.model}: {nodes} by {counted(len(self.rules), 'rule')}"


class Recorder:
    """Make it before rewriting, and pass it as `Options.observe`.

    It keeps a bounded amount of text for each rule, and never a node.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._before = _operator_counts(backend)
        self._rules: dict[Rule, RuleRecord] = {}
        self._cleanups: Counter[str] = Counter()
        self.approximation: Approximation | None = None

    def __call__(self, change: Change) -> None:
        if (rule := change.rule) is None:
            self._cleanups[change.name] += 1
            return
        if rule not in self._rules:
            text = rule.definition.text
            about = rule.name, rule.description, rule.levels, text
            self._rules[rule] = RuleRecord(*about, *sketches(change))
        record = self._rules[rule]
        record.count += 1
        if len(record.sites) < MOST_SITES:
            record.sites.append(Site.of(self._backend, change.root))

    def report(
        self, model: str, verdict: Verdict = Verdict.NOTHING, verification: str = ""
    ) -> Report:
        """After the run. `model` is the page's title, and `verification` says what was checked."""
        rules = sorted(self._rules.values(), key=lambda record: (-record.count, record.name))
        counts = self._before, _operator_counts(self._backend)
        cleanups = dict(self._cleanups.most_common())
        about = model, self._backend.name, *counts, rules, cleanups
        return Report(*about, verdict, verification, self.approximation)


def _operator_counts(backend: Backend) -> dict[str, int]:
    graphs = (inner for top in backend.graphs for inner in top.walk())
    return dict(Counter(node.kind for graph in graphs for node in graph.nodes))
