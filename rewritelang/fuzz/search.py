"""Finds choices under which a rule fires, by changing those that are to blame for a failure."""

from __future__ import annotations

import enum
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rewritelang.backends.base import CannotRun, NeedsOpset
from rewritelang.compile import patterns as p
from rewritelang.compile.rule import Rule
from rewritelang.compile.scope import Expression
from rewritelang.engine import folding
from rewritelang.engine.change import Change
from rewritelang.engine.proposal import propose
from rewritelang.fuzz import layout_recipes  # noqa: F401
from rewritelang.fuzz.choices import Choices, Draw
from rewritelang.fuzz.custom import Operators
from rewritelang.fuzz.data import Palette
from rewritelang.fuzz.guards import GuardTrace
from rewritelang.fuzz.inputs import input_sets
from rewritelang.fuzz.interpreter import Interpreter, Undefined
from rewritelang.fuzz.left_side import LeftSide
from rewritelang.fuzz.sketch import Inexpressible, Sketch
from rewritelang.fuzz.targets import Target
from rewritelang.graph import Node, Refused, Unknown, Value
from rewritelang.match.matcher import Matcher, Miss
from rewritelang.ops import IllTyped

ATTEMPTS = 60
_WRITING_ATTEMPTS = 5
# A recipe that is handed an operand of an unsuitable rank fails in any of these ways.
_MISFITS = (Refused, Unknown, IllTyped, LookupError, ValueError, TypeError, ZeroDivisionError)


class Stage(enum.IntEnum):
    """How far an attempt came: the step at which it failed."""

    BUILDING = 0
    MATCHING = 1
    REPLACING = 2
    RUNNING = 3
    WRITING = 4
    DONE = 5


@dataclass
class Problem:
    """A rule on a backend. `pinned` and `opset` come from an example line.

    Unless it `runs`, its models are only rewritten, so they may have any custom operator.
    """

    rule: Rule
    target: Target
    operators: Operators
    pinned: Mapping[str, Any] = field(default_factory=dict)
    opset: int | None = None
    runs: bool = True

    @cached_property
    def palette(self) -> Palette:
        return Palette(self.rule)

    @cached_property
    def neutral_reader(self) -> str | None:
        """An operator that can read the roots without becoming part of a match."""
        calls = (each for each in p.walk(*self.rule.roots) if isinstance(each, p.Call | p.Native))
        names = " ".join(c.op.name if isinstance(c, p.Call) else c.name.lower() for c in calls)
        readers = {"unsqueeze": ("squeeze",), "concat": ("cat",)}
        return next((k for k, words in readers.items() if not any(w in names for w in words)), None)


class Case:
    """One attempt. `model` is there if it came through; `reason` says why if not."""

    def __init__(self, problem: Problem, choices: Choices) -> None:
        self.problem = problem
        self.choices = choices
        target = problem.target
        variant = problem.opset or choices.forced.get(" opset")
        variant = variant or choices.pick("variant", target.variants)
        self.sketch = Sketch(target, variant, problem.operators if problem.runs else None)
        self.left = LeftSide(problem.rule, problem.palette, problem.pinned, self.sketch, choices)
        self.stage = Stage.BUILDING
        self.progress = 0
        self.reason = ""
        self.model: Any = None
        self.blamed: list[str] = []
        self.solutions: list[tuple[str, Any]] = []
        self.backend_at_fault = False
        try:
            self._attempt()
        except NeedsOpset as refusal:
            self.reason, self.backend_at_fault = str(refusal), True
            self.solutions = [(" opset", refusal.opset)]
        except (Refused, Unknown, Undefined, CannotRun) as failure:
            self.reason = str(failure)
            self.backend_at_fault |= isinstance(failure, Inexpressible | CannotRun)
            self.backend_at_fault |= self.stage is Stage.WRITING

    @property
    def score(self) -> tuple[int, int]:
        return self.stage, self.progress

    def _attempt(self) -> None:
        try:
            self.left.build()
            self._finish()
        except _MISFITS as misfit:
            self.progress, self.blamed = len(self.sketch.draft.nodes), self.left.blamed
            raise misfit if isinstance(misfit, Refused) else Refused(str(misfit)) from None
        self.stage = Stage.MATCHING
        self._require_unfolded()
        change = self._change()
        self.stage, self.progress, self.blamed, self.solutions = Stage.RUNNING, 0, [], []
        if self.problem.runs:
            finite = "finite" in self.problem.rule.assumptions
            self.interpreter.as_typed(next(input_sets(self)), finite)
        self.stage = Stage.WRITING
        self.blamed = [k for k in self.choices.asked if k.endswith(("dtype", "option", "variant"))]
        self.model = self.sketch.model(list(change.added))
        self.stage = Stage.DONE

    @cached_property
    def interpreter(self) -> Interpreter:
        return Interpreter(self.sketch.backend, self.sketch.graph, self.problem.operators)

    def _finish(self) -> None:
        draft, roots, choices = self.sketch.draft, self.left.roots, self.choices
        outputs = list(dict.fromkeys(roots))
        inner = [node.outputs[0] for node in draft.needed_for(roots)]
        inner = [value for value in inner if value not in roots and value.is_tensor]
        reader = self.problem.neutral_reader
        if reader and choices.one_in("read", 3):
            outputs = [self._read(reader, value) for value in outputs]
        if inner and choices.one_in("shared", 6):
            outputs.append(choices.pick("shared.value", inner))
        draft.finish(outputs)

    def _read(self, reader: str, value: Value) -> Value:
        if reader == "unsqueeze":
            return self.sketch.draft.apply(reader, value, 0)
        return self.sketch.draft.apply(reader, (value, value)) if value.shape else value

    def _require_unfolded(self) -> None:
        for node in self.sketch.graph.nodes:
            if _is_folded(node):
                self.blamed = [key for key in self.choices.asked if key.endswith(".const")]
                raise Refused("a part of the pattern is constant, and is folded before rules run")

    def _change(self) -> Change:
        misses: list[Miss] = []
        root = self.left.roots[0].producer
        assert root is not None
        matcher = Matcher(
            self.sketch.backend,
            self.sketch.graph,
            self.problem.rule,
            self.sketch.new_draft,
            misses.append,
        )
        refusal = None
        for match in matcher.matches(root):
            self.stage = Stage.REPLACING
            try:
                return propose(match)
            except (Refused, Unknown) as reason:
                refusal = refusal or reason
        if refusal is not None:
            self.blamed = ["shared"] * 8 * ("shared.value" in self.choices.asked)
            raise refusal
        raise self._missed(max(misses, key=lambda miss: miss.progress))

    def _missed(self, miss: Miss) -> Refused:
        self.progress = 1 + miss.progress
        if not isinstance(miss.pattern, Expression):
            name = getattr(miss.pattern, "name", "")
            self.blamed = self.left.parameters.origins.get(name, [])
            return Refused(f"{miss.span}: `{miss.span.text}` doesn't match")
        settings = self.sketch.settings_read
        trace = GuardTrace(self.left, miss)
        self.blamed, self.solutions = trace.blamed(), trace.solutions()
        if self.sketch.settings_read > settings:
            self.blamed.append("variant")
            self.backend_at_fault = True
        return Refused(f"{miss.span}: `{miss.span.text}` doesn't hold")

    def repaired(self, rng: random.Random, keep_options: bool) -> Choices:
        choices = Choices(rng.randrange, self.choices.made, self.choices.forced)
        if self.solutions and (rng.random() < 0.7 or self.solutions[0][0] == " opset"):
            name, value = rng.choice(self.solutions)
            choices.forced[name] = value
            return choices
        if choices.forced and rng.random() < 0.3:
            del choices.forced[rng.choice(sorted(choices.forced))]
        focused = self.blamed and rng.random() < 0.7
        keys = self.blamed if focused else self.choices.asked
        if keep_options and not self.backend_at_fault:
            keys = [key for key in keys if not key.endswith("option")] or keys
        simplest = rng.random() < 0.15
        for key in rng.choices(keys, k=rng.choice((1, 1, 2, 3, 6))):
            choices.made.pop(key, None)
            if simplest:
                choices.made[key] = 0
        return choices


def search(problem: Problem, first: Choices, attempts: int = ATTEMPTS) -> Case:
    """The case that came furthest. The same first choices always lead to the same case."""
    best = current = Case(problem, first)
    rng = random.Random(repr(sorted(first.made.items())))
    refusals = 0
    for attempt in range(attempts):
        refusals += current.stage is Stage.WRITING
        if current.stage is Stage.DONE or refusals > _WRITING_ATTEMPTS:
            break
        # Changing the alternative comes last, or the hard ones would never be tested.
        case = Case(problem, current.repaired(rng, keep_options=attempt < attempts // 2))
        if case.score >= current.score or rng.random() < 0.1:
            current = case
        if case.score >= best.score:
            best = case
    return best


def drawn_case(problem: Problem, draw: Draw, attempts: int = ATTEMPTS) -> Case:
    return search(problem, Choices(draw), attempts)


def _is_folded(node: Node) -> bool:
    if folding.known_contents(node):
        return True
    sizes = [folding.static_bytes(value.type) for value in node.outputs]
    small = all(size is not None and size <= folding.LEAST_ALLOWANCE for size in sizes)
    return small and all(value.const for value in node.operands()) and not node.effects
