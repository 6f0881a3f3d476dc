"""Models on which a rule fires, for tools that only rewrite them, so they are never exported."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace

from rewritelang.backends import backend_named
from rewritelang.check.fuzz import border
from rewritelang.check.fuzz.case import Case, Problem
from rewritelang.check.fuzz.generate.choices import OPSET, Choices, Draw
from rewritelang.check.fuzz.search import Explorer
from rewritelang.ir.backend import Backend
from rewritelang.lang.compile.rule import Example, Rule
from rewritelang.rewrite.driver import rewrite
from rewritelang.rewrite.offers import take_last
from rewritelang.rewrite.run import Options

_SEARCHES = 12
_MOST_REFUSALS = 3
# These matter to results, but only slow the search for a match.
_ORDINARY = {"long": 0, "empty": 0, "shared": 0}


def fires_alone(case: Case, model: Backend | None = None) -> bool:
    model, rule = model or case.sketch.emitted(), case.problem.rule
    if rule.edits_border:  # only an exported model has a border
        return bool(border.edited(case.left, case.sketch.open(model.export())).outcome.counts)
    options = Options(rule_limit=1, choose=take_last)
    return bool(rewrite(model, [rule], options).counts)


def sample_cases(
    rule: Rule,
    backend: str,
    count: int,
    fires: Callable[[Case, Backend], bool] = fires_alone,
    seed: int = 0,
    opset: int | None = None,
    like: Case | None = None,
    example: Example | None = None,
) -> Iterator[Case]:
    """Up to `count` for which `fires` holds. It may use up the model; `sketch.emitted` gives more.

    The search starts from the choices of `like`, a case on another backend or opset.
    """
    target = backend_named(backend)
    pinned, opset = (example.values, example.opset) if example else ({}, opset)
    explorer = Explorer(Problem(rule, target, {}, pinned, opset, runs=False, probe=fires))
    draw, found, refusals = random.Random(seed).randrange, 0, 0
    first = _choices_of(like, draw) if like else Choices(draw, _ORDINARY)
    if not like and not seed and target.setting == "opset":
        # The simplest case at the oldest opset mostly settles where a rule starts to serve.
        first = Choices(lambda _: 0, forced={OPSET: min(target.variants)})
    for attempt in range(3 * count + _SEARCHES):
        if found == count or (refusals == _MOST_REFUSALS and not found):
            return
        trial = explorer.attempt(Choices(draw, _ORDINARY) if attempt else first)
        refusals += trial.case.backend_at_fault
        if trial.fired:
            found += 1
            yield trial.case


def fires_at(case: Case, opset: int) -> bool:
    """Whether this very case fires at another opset, which is quick to tell."""
    problem = replace(case.problem, opset=opset, probe=fires_alone)
    twin = Case(problem, _choices_of(case, lambda _: 0)).write()
    return not twin.reason and fires_alone(twin, twin.model)


def _choices_of(case: Case, draw: Draw) -> Choices:
    forced = {name: value for name, value in case.choices.forced.items() if name != OPSET}
    return Choices(draw, case.choices.made, forced)
