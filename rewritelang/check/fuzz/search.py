"""Finds choices under which a rule fires, by changing those that are to blame for a failure."""

import random
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from rewritelang.check.fuzz.case import Case, Problem, Stage
from rewritelang.check.fuzz.generate.choices import (
    EXAMPLE,
    FLOAT_MISSES,
    NEAR_MISS,
    OPSET,
    SEED_KEYS,
    Choices,
    amounts_among,
)
from rewritelang.check.fuzz.transforms import trial_of
from rewritelang.check.fuzz.trial import Trial

ATTEMPTS = 50
_ATTEMPTS_WITH_ANCESTORS = 10
_MOST_REFUSALS = 8
_RESIZINGS = 20
_STEPS, _MOST_STEPS = 4, 10
_OF_TYPES = re.compile(  # beside amounts
    r"^example\.from|(dtype|bounds)$|^(long|empty|dynamic|unbounded|alike)$"
)
_TRIES_PER_ALTERNATIVE = 3
_ATTEMPTS_FOR_ALTERNATIVE = 15
_SHARE_OF_NEAR_MISSES = 0.6
_ATTEMPTS_PER_STEP = 2


class Explorer:
    """Turns fresh draws into trials.

    Where few fresh draws can be repaired, it varies a case that has fired, or an example line.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._ancestors: dict[tuple, Case] = {}  # the latest case that fired, by its types
        # Each alternative of the pattern, with the latest case that fired and had that choice.
        self._alternatives: dict[tuple[str, int], Case] = {}
        self._tries: Counter[tuple[str, int]] = Counter()
        self._misses = 0  # of fresh draws, less their successes
        has_opsets = problem.target.setting == "opset"
        self._examples = [
            {EXAMPLE: index} | ({OPSET: each.opset} if each.opset and has_opsets else {})
            for index, each in enumerate(problem.rule.examples)
            if each.fires and not problem.pinned
        ]

    def attempt(self, drawn: Choices) -> Trial:
        """The trial that came furthest."""
        case, rng = Case(self.problem, drawn), random.Random(repr(drawn.made))
        if self.problem.transform and self._ancestors and rng.random() < _SHARE_OF_NEAR_MISSES:
            return trial_of(_near_miss(rng.choice([*self._ancestors.values()]), rng))
        if rng.random() < 0.5 and (trial := self._new_alternative(drawn, rng)) and trial.fired:
            return self._noted(trial)
        is_fresh = not self._ancestors or rng.random() * self._misses < 1
        if is_fresh:
            case = repaired(case, rng, _ATTEMPTS_WITH_ANCESTORS if self._ancestors else ATTEMPTS)
        trial = trial_of(case)
        if is_fresh:
            self._misses = max(self._misses + (-1 if trial.fired else 1), 0)
        relative = None if trial.fired else self._relative(drawn, rng)
        if relative and (not is_fresh or not relative.reason or relative.stage > case.stage):
            trial = trial_of(relative)
        if self.problem.transform and not trial.fired and trial.case.stage > Stage.BUILDING:
            return trial_of(_unmatched(trial.case))
        return self._noted(trial) if trial.fired else trial

    def _noted(self, trial: Trial) -> Trial:
        case = self._ancestors[trial.case.types] = trial.case
        for key, (taken, count) in case.choices.alternatives.items():
            self._tries[key, taken] = _TRIES_PER_ALTERNATIVE
            self._alternatives.update({(key, index): case for index in range(count)})
        return trial

    def _new_alternative(self, drawn: Choices, rng: random.Random) -> Trial | None:
        """Chance alone would seldom reach those that are deep in a pattern or hard to fit."""
        open_ones = [
            each for each in self._alternatives if self._tries[each] < _TRIES_PER_ALTERNATIVE
        ]
        if not open_ones or self.problem.pinned:
            return None
        key, index = wanted = rng.choice(open_ones)
        self._tries[wanted] += 1
        like = self._alternatives[wanted].choices
        made = like.made | {each: drawn.made[each] for each in SEED_KEYS}
        case = Case(self.problem, Choices(rng.randrange, made, like.forced | {key: index}))
        return trial_of(repaired(case, rng, _ATTEMPTS_FOR_ALTERNATIVE))

    def _relative(self, drawn: Choices, rng: random.Random) -> Case | None:
        if self._examples:
            example = self._examples.pop(0)
            self._examples += [] if self._ancestors else [example]
            choices = Choices(rng.randrange, forced=example)
            return repaired(Case(self.problem, choices), rng, ATTEMPTS)
        if self._ancestors:
            return repaired(_varied(self._ancestors, drawn, rng), rng, _STEPS)
        return None


def repaired(case: Case, rng: random.Random, attempts: int, write: bool = True) -> Case:
    """The case that came furthest, climbing from this one."""
    best = current = case.write() if write else case
    refusals, may_resize = 0, not case.problem.pinned
    for _ in range(attempts):
        if not current.reason or refusals > _MOST_REFUSALS:
            break
        if current.misfits and may_resize:
            case, may_resize = _resized(current, rng), False
        else:
            case = Case(case.problem, _changed(current, rng))
        case = case.write() if write else case
        refusals += case.backend_at_fault and case.stage >= Stage.REPLACING
        if case.score >= current.score or rng.random() < 0.1:
            current = case
        if case.score >= best.score:
            best = case
    return best


def _near_miss(ancestor: Case, rng: random.Random) -> Case:
    """Like a case that has fired, but with a number slightly off, or with a guard that fails."""
    choices, moves_number = ancestor.choices, ancestor.choices.numbers and rng.random() < 0.6
    for _ in range(_ATTEMPTS_WITH_ANCESTORS):
        changed = _redrawn(choices, choices.asked, rng)
        if moves_number:
            changed.forced[rng.choice(choices.numbers)] = rng.randrange(len(FLOAT_MISSES))
        case = Case(ancestor.problem, changed)
        # A number may be off by less than the matcher's own tolerance.
        if case.stage > Stage.BUILDING and (case.reason or moves_number):
            break
    return _unmatched(case)


def _unmatched(case: Case) -> Case:
    """The same model, whether or not the rule fires on it."""
    forced = case.choices.forced | {NEAR_MISS: True}
    return Case(case.problem, Choices(lambda _: 0, case.choices.made, forced)).write()


def _resized(case: Case, rng: random.Random) -> Case:
    """A replacement that misfits is likely wrong, and at other sizes the engine may not notice."""
    for _ in range(_RESIZINGS):
        asked = case.choices.asked
        keys = amounts_among(asked) + [key for key in asked if ".stride" in key]
        choices = _redrawn(case.choices, keys, rng)
        sizes = [n for x in case.sketch.graph.inputs for n in x.dims if isinstance(n, int)]
        if sizes and (places := [key for key in amounts_among(asked) if ".size" in key]):
            # Axes that were mixed up fit if they are of one length.
            equal = rng.choices(places, k=rng.choice((0, 0, 1, 2)))
            choices.forced |= dict.fromkeys(equal, rng.choice(sizes))
        other = Case(case.problem, choices)
        if not other.reason:
            return other
        case = other if other.misfits else case
    return case


def _changed(case: Case, rng: random.Random) -> Choices:
    if case.solutions and (case.solutions[0][0] == OPSET or rng.random() < 0.7):
        forced = case.choices.forced | dict([rng.choice(case.solutions)])
        return Choices(rng.randrange, case.choices.made, forced)
    keys = case.blamed if case.blamed and rng.random() < 0.7 else case.choices.asked
    # Alternatives are seldom given up, or the hard ones would never be tested.
    if not case.backend_at_fault and rng.random() < (0.7 if case.stage else 0.4):
        keys = [key for key in keys if not key.endswith("option")] or keys
    return _redrawn(case.choices, keys, rng)


def _redrawn(choices: Choices, keys: list[str], rng: random.Random) -> Choices:
    """A few of the keys are drawn again, or now and then given their simplest option."""
    chosen = rng.choices(keys, k=rng.choice((1, 1, 2, 3, 6))) if keys else []
    made = {key: index for key, index in choices.made.items() if key not in chosen}
    made |= dict.fromkeys(chosen, 0) if rng.random() < 0.15 else {}
    return Choices(rng.randrange, made, _released(choices.forced, rng))


def _released(forced: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    """A value that was solved for earlier may be in the way now."""
    names = sorted(name for name in forced if name != EXAMPLE and not name.endswith("option"))
    dropped = rng.choice(names) if names and rng.random() < 0.3 else None
    return {name: value for name, value in forced.items() if name != dropped}


def _varied(ancestors: Mapping[tuple, Case], drawn: Choices, rng: random.Random) -> Case:
    """One of them takes over the drawn choices a few at a time, as long as the rule still matches.

    It goes on for a while if its types are still those of an earlier case.
    """
    ancestor = rng.choice([*ancestors.values()])
    made = ancestor.choices.made | {key: drawn.made[key] for key in SEED_KEYS}
    forced, keys = ancestor.choices.forced, list(dict.fromkeys(ancestor.choices.asked))
    of_types = [*amounts_among(keys), *filter(_OF_TYPES.search, keys)] or keys
    case = None
    for count in range(_MOST_STEPS):
        if count >= _STEPS and case and case.types not in ancestors:
            break
        among, most = (keys, 2 + len(keys) // 8) if count < _STEPS else (of_types, 1)
        taken = rng.sample(among, min(len(among), rng.randint(1, most)))
        changes = {key: drawn.made.get(key, rng.randrange(1 << 16)) for key in taken}
        choices = Choices(rng.randrange, made | changes, _released(forced, rng))
        step = repaired(Case(ancestor.problem, choices), rng, _ATTEMPTS_PER_STEP, write=False)
        if not step.reason:
            case, made, forced = step, step.choices.made, step.choices.forced
    return case or Case(ancestor.problem, Choices(rng.randrange, made, forced))
