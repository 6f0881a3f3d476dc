"""Runs the phases over each graph of a model until no rule applies."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple, TypeVar

from rewritelang.ir import Graph, Node, Refused, Unknown
from rewritelang.ir.backend import Backend, NeedsOpset
from rewritelang.ir.folding import Allowance
from rewritelang.ir.observation import Observer
from rewritelang.lang.compile.rule import (
    BUDGET_PHASES,
    DEFAULT_PHASE,
    LOWERING_PHASES,
    OFFERING_PHASE,
    PHASES,
    Rule,
)
from rewritelang.rewrite.change import Change
from rewritelang.rewrite.declared import declare
from rewritelang.rewrite.emptiness import NeedsBounds
from rewritelang.rewrite.held import HeldBack, awaits_option
from rewritelang.rewrite.legality import Growth, OtherUser, Unchanged, growth_reason, legal_change
from rewritelang.rewrite.markers import marked_constants
from rewritelang.rewrite.match.matcher import Match, TooManyWays, matches
from rewritelang.rewrite.match.search import Miss
from rewritelang.rewrite.match.siblings import Siblings
from rewritelang.rewrite.match.tree import DecisionTree
from rewritelang.rewrite.offers import NeedsBudget, Offers
from rewritelang.rewrite.quantizers import AheadOfQuantizer, Quantizers
from rewritelang.rewrite.rewriter import Rewriter
from rewritelang.rewrite.run import Options, Outcome, RewriteLoop, Run, StepLimitReached
from rewritelang.rewrite.targets.conformance import Conformance
from rewritelang.rewrite.targets.lowering import Lowering

# Rewrites in a row that one node's descendants may undergo without the graph shrinking.
MOST_GENERATIONS = 500
MOST_REWRITES_PER_NODE = 100
_LEAST_REWRITE_LIMIT = 10_000
_PROGRESS_INTERVAL = 512
_MAY_BE_OVERCOME = (OtherUser, Growth, NeedsOpset, NeedsBounds, AheadOfQuantizer)
Result = TypeVar("Result")


class Phase(NamedTuple):
    """`own` says where the phase starts looking; `all` has the default phase's rules too."""

    name: str
    own: DecisionTree
    all: DecisionTree
    depth: int
    last_turn: Collection[str] = ()  # the rules that no later phase runs
    on_constants: Sequence[Rule] = ()
    lowerings: DecisionTree | None = None  # for the nodes that the target lacks
    fusions: "Phase | None" = None  # those that get a second turn after this phase


class Attempt(NamedTuple):
    """What a rule would do at a node: its first match, if any, and why it would not fire."""

    graph: Graph
    node: Node
    match: Match | None
    refusal: Exception | None
    miss: Miss | None

    @classmethod
    def of(
        cls, graph: Graph, node: Node, match: Match | None, result: object, misses: list[Miss]
    ) -> "Attempt":
        nearest = max(misses, key=lambda miss: miss.progress, default=None)
        refusal = result if isinstance(result, Exception) else None
        return cls(graph, node, match, refusal, None if match else nearest)


def rewrite(backend: Backend, rules: Sequence[Rule], options: Options | None = None) -> Outcome:
    """Rewrite the backend's graphs in place. Raises `RewriteLoop`."""
    run = new_run(backend, rules, options or Options())
    phases = _phases(tuple(rules), run.target is not None)
    with contextlib.suppress(StepLimitReached):
        for graph in backend.graphs:
            _GraphDriver(run, phases, graph).rewrite()
    if run.allowance.left < run.allowance.granted and run.outcome.held.by_rule(Growth):
        backend.room = run.allowance.left
    return run.outcome


def candidates(backend: Backend, rules: Sequence[Rule], phase: str, node: Node) -> list[Rule]:
    """The rules that may match at a node in this phase."""
    tree = next(each.all for each in _phases(tuple(rules), False) if each.name == phase)
    return tree.candidates(node, backend.native_names)


def survey(backend: Backend, rule: Rule) -> Iterator[Attempt]:
    """Try a rule at every node without applying it. Call `rewrite` first, if only with no rules."""
    run = new_run(backend, [rule], Options())
    for graph in (inner for top in backend.graphs for inner in top.walk()):
        rewriter, siblings = Rewriter(run, graph, lambda _: None), Siblings()
        nodes = graph.ordered()
        rewriter.index.add_values([*graph.inputs, *graph.captures])
        for value in graph.constants():
            rewriter.shared(value)
        for node in nodes:
            rewriter.index.add(node)
        for node in marked_constants(backend, graph) if rule.on_constants else nodes:
            misses: list[Miss] = []
            match, result = _first_change(rewriter, siblings, rule, node, misses.append)
            yield Attempt.of(graph, node, match, result, misses)


def new_run(backend: Backend, rules: Sequence[Rule], options: Options) -> Run:
    declare(backend, rules)
    target = Conformance(options.target, backend) if options.target else None
    allowance = Allowance(backend.weight_bytes(), backend.room)
    return Run(backend, options, allowance, Quantizers(backend), target)


def second_turn(rules: Sequence[Rule]) -> list[Rule]:
    """The fusions that tuning may uncover. A user's rules in `tune` may rely on coming last."""
    if any(rule.phase == "tune" and not rule.is_standard for rule in rules):
        return []
    return [rule for rule in rules if rule.phase == "fuse" and rule.is_standard]


@lru_cache(maxsize=8)
def _phases(rules: tuple[Rule, ...], has_target: bool) -> list[Phase]:
    """Cached, so that the trees that one model grew serve the next."""
    ordered = sorted((r for r in rules if not r.edits_border), key=lambda rule: rule.precedence)
    phases: list[Phase] = []
    for name in PHASES:
        if has_target and name in LOWERING_PHASES:
            return [*phases, _lowering_phase(ordered)]
        if any(rule.phase == name for rule in ordered):
            phases.append(_phase(name, ordered))
            if name == "tune" and (repeated := second_turn(ordered)):
                kept = [rule for rule in ordered if rule.phase != "fuse"] + repeated
                phases[-1] = phases[-1]._replace(fusions=_phase("fuse", kept))
    return phases


def _phase(name: str, rules: Sequence[Rule]) -> Phase:
    also = DEFAULT_PHASE if PHASES.index(name) > PHASES.index(DEFAULT_PHASE) else name
    on_constants = [rule for rule in rules if rule.phase == name and rule.on_constants]
    active = [rule for rule in rules if rule.phase in (name, also) and not rule.on_constants]
    own = [rule for rule in active if rule.phase == name]
    tree = DecisionTree(active)
    start = tree if len(own) == len(active) else DecisionTree(own)
    if name == OFFERING_PHASE:
        tree = DecisionTree([rule for rule in active if rule.phase != name])
    depth = max((rule.depth for rule in active), default=1)
    last_turn = {rule.name for rule in own if name != DEFAULT_PHASE}
    return Phase(name, start, tree, depth, last_turn, on_constants)


def _lowering_phase(rules: Sequence[Rule]) -> Phase:
    """A user's rule of an earlier phase was held back if its result needs lowering in turn. The
    simplifications of single nodes tell the search which new nodes would vanish, and those of
    native operators may be the only way out of one."""
    on_constants = [rule for rule in rules if rule.on_constants and rule.phase in LOWERING_PHASES]
    rules = [rule for rule in rules if not rule.on_constants]
    always = [rule for rule in rules if rule.phase == DEFAULT_PHASE]
    lowerings = [
        rule
        for rule in rules
        if rule.phase in LOWERING_PHASES
        or not (rule.is_standard or rule.phase in BUDGET_PHASES)
        or (rule.phase == DEFAULT_PHASE and (rule.depth == 1 or rule.native_calls))
    ]
    tree, depth = DecisionTree(always), max((r.depth for r in (*always, *lowerings)), default=1)
    return Phase(LOWERING_PHASES[0], tree, tree, depth, (), on_constants, DecisionTree(lowerings))


def _first_change(
    rewriter: Rewriter,
    siblings: Siblings,
    rule: Rule,
    node: Node,
    on_miss: Callable[[Miss], None] | None = None,
) -> tuple[Match | None, Change | Exception | None]:
    found = matches(
        rewriter.backend, rewriter.graph, rule, node, rewriter.new_builder, on_miss, siblings
    )
    return first_legal(found, partial(_allowed_change, rewriter))


def first_legal(
    found: Iterator[Match], change_for: Callable[[Match], Result]
) -> tuple[Match | None, Result | Exception | None]:
    """The first match that may be applied, or else the most telling refusal."""
    refused: tuple[Match | None, Exception | None] = None, None
    try:
        for match in found:
            try:
                return match, change_for(match)
            except (Refused, Unknown) as refusal:
                if refused[1] is None or isinstance(refusal, _MAY_BE_OVERCOME):
                    refused = match, refusal
    except TooManyWays as limit:
        return refused[0], limit
    return refused


def _allowed_change(rewriter: Rewriter, match: Match) -> Change:
    change = legal_change(rewriter.backend, match)
    if rewriter.run.target:
        rewriter.run.target.require_no_new_fault(change)
    if rewriter.run.magnifies(match):
        raise AheadOfQuantizer
    if not match.rule.grows and not rewriter.affords(change):
        raise Growth(f"{growth_reason(change)}; `allow growth` in the rule permits that")
    return change


class _GraphDriver:
    def __init__(self, run: Run, phases: Sequence[Phase], graph: Graph) -> None:
        self._run = run
        self._phases = phases
        self._graph = graph
        self._rewriter = Rewriter(
            run, graph, lambda body: _GraphDriver(run, phases, body).rewrite()
        )
        self._names_of = cache(run.backend.native_names)
        self._rewrites_left = _LEAST_REWRITE_LIMIT + MOST_REWRITES_PER_NODE * len(graph.nodes)
        self._recent: deque[str] = deque(maxlen=100)
        self._blocked: dict[Node, None] = {}
        self._awaiting_option: set[Node] = set()
        self._siblings = Siblings()
        self._lowering: Lowering | None = None

    def rewrite(self) -> None:
        with self._timed("clean-up"):
            self._rewriter.prepare()
            self._drain("clean-up", None)
        last = next((each for each in self._phases[::-1] if each.name not in BUDGET_PHASES), None)
        for phase in self._phases:
            with self._timed(phase.name):
                if phase.name in BUDGET_PHASES:
                    self._run_on_budget(phase)
                else:
                    steps = self._run.outcome.steps
                    self._run_phase(phase, is_last=phase is last)
                    if phase.fusions and self._run.outcome.steps != steps:
                        self._fuse_again(phase.fusions, phase, is_last=phase is last)
                    self._run.outcome.held.close_phase(phase.last_turn)

    def _fuse_again(self, fusions: Phase, phase: Phase, is_last: bool) -> None:
        outcome = self._run.outcome
        steps, held, outcome.held = outcome.steps, outcome.held, HeldBack()  # none counts twice
        try:
            self._run_phase(fusions, passing=self._awaiting_option)
        finally:
            held.adopt_hints(outcome.held)
            outcome.held = held
        if outcome.steps != steps:
            self._run_phase(phase, is_last)

    def _run_on_budget(self, phase: Phase) -> None:
        """Only in the main graph, where the data of each site can be seen."""
        run, rewriter = self._run, self._rewriter
        if self._graph is not run.backend.graphs[0]:
            return
        if phase.name != OFFERING_PHASE:
            if run.options.choose:
                self._run_phase(phase)
            return
        candidates = partial(phase.own.candidates, names_of=self._names_of)
        offers = Offers(run.backend, candidates, self._offer, rewriter.commit)
        if run.options.choose:
            rewriter.reach = phase.depth - 1
            rewriter.worklist.start([])
            run.options.choose(offers)
            self._drain(phase.name, phase.all)
        elif run.options.max_error is None:
            for place, rules in offers.rules.items():
                if rule := next((rule for rule in rules if offers.form(place, rule)), None):
                    run.outcome.held.note(offers.nodes[place], rule.name, NeedsBudget())

    def _offer(self, rule: Rule, node: Node, observer: Observer) -> Change | Exception | None:
        self._rewriter.observer = observer
        result = _first_change(self._rewriter, self._siblings, rule, node)[1]
        self._rewriter.observer = None
        if isinstance(result, Refused) and result.remedy:
            self._run.outcome.held.note(node, rule.name, result)
        return result

    def _run_phase(
        self, phase: Phase, is_last: bool = False, passing: Collection[Node] = ()
    ) -> None:
        self._rewriter.reach, outcome = phase.depth - 1, self._run.outcome
        self._rewrite_constants(phase)
        is_sweep = phase.own is phase.all
        waiting = phase.own.starts(self._graph.nodes, self._names_of)
        if phase.lowerings and (target := self._run.target):
            self._lowering = Lowering(self._rewriter, target, phase.lowerings)
            waiting, is_sweep = list(filter(target.faults, self._graph.nodes)), False
        elif not is_sweep:
            waiting = [node for node in waiting if node.origin not in passing]
            waiting = [node for node in waiting if phase.own.candidates(node, self._names_of)]
        steps = -1
        while steps != outcome.steps:
            steps = outcome.steps
            if is_last and not is_sweep:
                waiting += self._rewriter.unsettled()
            self._rewriter.worklist.start(waiting, is_sweep)
            self._drain(phase.name, phase.all)
            waiting = list(self._blocked | self._siblings.unsure)
            self._blocked, is_sweep = {}, False
            self._siblings.forget()

    def _rewrite_constants(self, phase: Phase) -> None:
        """Each rule passes once over the constants, so none meets its own results."""
        for rule in phase.on_constants:
            self._rewriter.worklist.start([])
            for marker in marked_constants(self._run.backend, self._graph):
                self._apply(rule, marker)
                self._run.outcome.held.detach(marker)
            self._drain(phase.name, phase.all)

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._graph in self._run.backend.graphs:
            seconds = self._run.outcome.phase_seconds
            seconds[phase] = seconds.get(phase, 0) + time.perf_counter() - start

    def _drain(self, phase: str, tree: DecisionTree | None) -> None:
        rewriter, worklist, progress = (
            self._rewriter,
            self._rewriter.worklist,
            self._run.options.progress,
        )
        apply = self._apply_timed if self._run.options.profile else self._apply
        for visited, (node, reach) in enumerate(worklist.drain(), 1):
            if progress and not visited % _PROGRESS_INTERVAL:
                progress(phase, visited, visited + len(worklist))
            if node.live and node.stale:
                rewriter.simplify(node)
            if node.live and tree:
                for rule in tree.candidates(node, self._names_of):
                    if apply(rule, node):
                        break
                else:
                    if self._lowering and (change := self._lowering.change_at(node)):
                        self._commit(change, node)
            if node.live and reach:
                worklist.spread(node, reach - 1)

    def _apply(self, rule: Rule, node: Node) -> bool:
        match, result = _first_change(self._rewriter, self._siblings, rule, node)
        if isinstance(result, Change):
            self._commit(result, node)
            return True
        if awaits_option(result):
            self._awaiting_option.add(node.origin)
        if isinstance(result, OtherUser | Growth):
            self._blocked[node] = None
        elif isinstance(result, Unchanged | Unknown):  # the rule itself has nothing to say here
            result = None
        elif isinstance(result, NeedsOpset) and (target := self._run.options.target):
            result = None if target.opset or target.operators else result
        elif match and isinstance(result, NeedsOpset | NeedsBounds) and self._run.magnifies(match):
            result = Refused(f"{result}, and a quantizer would magnify its rounding")
        self._run.outcome.held.note(node, rule.name, result)
        return False

    def _commit(self, change: Change, node: Node) -> None:
        self._recent.append(change.name)
        self._rewrites_left -= 1
        if change.root.generation >= MOST_GENERATIONS or not self._rewrites_left:
            raise RewriteLoop(sorted(set(self._recent)), node)
        self._rewriter.commit(change)
        self._run.outcome.held.note(node, change.name, None)
        if node.live:
            self._rewriter.worklist.push(node)

    def _apply_timed(self, rule: Rule, node: Node) -> bool:
        outcome, start = self._run.outcome, time.perf_counter()
        fired = self._apply(rule, node)
        outcome.attempts[rule.name] += 1
        outcome.seconds[rule.name] = outcome.seconds.get(rule.name, 0) + time.perf_counter() - start
        return fired
