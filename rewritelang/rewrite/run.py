"""The settings and the tally of one run over a model, shared by all its graphs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from rewritelang.errors import CheckError
from rewritelang.ir import Graph, Node
from rewritelang.ir.backend import Backend
from rewritelang.ir.folding import Allowance
from rewritelang.lang.compile.target import Target
from rewritelang.rewrite.change import Change
from rewritelang.rewrite.held import HeldBack
from rewritelang.rewrite.match.matcher import Match
from rewritelang.rewrite.offers import Offers
from rewritelang.rewrite.quantizers import Quantizers, is_approximated
from rewritelang.rewrite.targets.conformance import Conformance


class RewriteLoop(CheckError):
    """Rules keep rewriting each other's results."""

    def __init__(self, rules: list[str], node: Node) -> None:
        self.rules = rules
        where = f" at {node.origin.kind} {node.origin.name}".rstrip()
        super().__init__(loop_message(rules, where))


def loop_message(rules: list[str], where: str = "") -> str:
    names = ", ".join(f"'{name}'" for name in rules)
    if not rules[1:]:
        return f"rule {names} feeds itself without end{where}; add a guard that its result fails"
    who = f"rules {names} undo or feed each other"
    return f"{who} without end{where}; add a guard, or put one in a later phase"


class StepLimitReached(Exception):
    pass


@dataclass
class Options:
    """The same model, rules and options always give the same steps in the same order.

    So `step_limit` reproduces the graph as it was after that many changes. `rule_limit` counts only
    changes by rules. `observe` sees each change just before it is made, and `progress` is told the
    phase, the nodes visited and the nodes queued in all. `max_error` is the budget for the rules
    that approximate, and `choose` takes some of the forms that they offer.
    """

    step_limit: int | None = None
    rule_limit: int | None = None
    observe: Callable[[Change], None] | None = None
    progress: Callable[[str, int, int], None] | None = None
    profile: bool = False
    target: Target | None = None
    allow_quantization_noise: bool = False
    max_error: float | None = None
    choose: Callable[[Offers], None] | None = None


@dataclass
class Outcome:
    """`counts` is by rule and `cleanups` by the engine's own steps.

    `attempts` and `seconds` (by rule, and by phase) are filled when profiling.
    """

    counts: Counter[str] = field(default_factory=Counter)
    cleanups: Counter[str] = field(default_factory=Counter)
    steps: int = 0
    held: HeldBack = field(default_factory=HeldBack)
    obstacles: dict[Node, str] = field(default_factory=dict)  # to lowering for the target
    attempts: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=dict)
    phase_seconds: dict[str, float] = field(default_factory=dict)


@dataclass
class Run:
    backend: Backend
    options: Options
    allowance: Allowance
    quantizers: Quantizers
    target: Conformance | None
    outcome: Outcome = field(default_factory=Outcome)

    def magnifies(self, match: Match) -> bool:
        """Whether a quantizer could turn the rule's rounding into more than rounding."""
        if not self.quantizers.exist:
            return False
        builder, assumptions = match.scope.builder, match.rule.assumptions
        if not any(self.keeps_digits(builder.graph, root) for root in builder.roots):
            return False
        return match.rule.is_inexact or (
            "trusted" not in assumptions and any(map(is_approximated, builder.nodes))
        )

    def keeps_digits(self, graph: Graph, node: Node) -> bool:
        """Whether the node's results have to stay as they are, bit for bit."""
        return not self.options.allow_quantization_noise and self.quantizers.follow(graph, node)

    def announce(self, change: Change) -> None:
        """Count a change that is about to be made, unless a limit forbids it."""
        options, outcome = self.options, self.outcome
        out_of_rules = (
            options.rule_limit is not None and outcome.counts.total() >= options.rule_limit
        )
        if outcome.steps == options.step_limit or out_of_rules:
            raise StepLimitReached
        if options.observe:
            options.observe(change)
        outcome.steps += 1
        (outcome.counts if change.rule else outcome.cleanups)[change.name] += 1
