"""The fuzzer's cases as a Hypothesis strategy, for tests of your own."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies

from rewritelang.backends import backend_named
from rewritelang.check.fuzz.campaign import trials
from rewritelang.check.fuzz.case import Problem
from rewritelang.check.fuzz.generate.inputs import input_sets
from rewritelang.check.fuzz.search import Explorer
from rewritelang.check.fuzz.trial import Trial
from rewritelang.check.fuzz.writing import graph_lines
from rewritelang.errors import InputError
from rewritelang.lang.compile.loader import rules_from_text

__all__ = ["Case", "cases"]


@dataclass(frozen=True, eq=False)
class Case:
    """`model` is a ModelProto or an ExportedProgram, and `inputs` has its arrays, in order."""

    rule: str
    graph: list[str]
    inputs: dict[str, np.ndarray]
    model: Any = field(repr=False)


def cases(rule_text: str, backend: str) -> strategies.SearchStrategy[Case]:
    """Models on which one of the rules fires, with inputs that meet its assumptions."""
    target = backend_named(backend)
    target.module()  # or Hypothesis would count the import as time spent drawing
    problems = [Problem(rule, target, {}) for rule in rules_from_text(rule_text)]
    if not problems:
        raise InputError("the text has no rule to make cases from")
    # An explorer learns from its cases, so only a new one gives the same case for the same draws.
    each_rule = strategies.one_of([trials(partial(Explorer, problem)) for problem in problems])
    return each_rule.filter(lambda trial: trial.fired).flatmap(_with_inputs)


def _with_inputs(trial: Trial) -> strategies.SearchStrategy[Case]:
    sketch, rule = trial.case.sketch, trial.case.problem.rule
    names = [value.name for value in sketch.graph.inputs]
    lines = graph_lines(sketch.backend, sketch.graph)
    sets = strategies.sampled_from(list(input_sets(trial.case.left)))
    usable = sets.filter(lambda arrays: trial.original_results(arrays) is not None)
    return usable.map(
        lambda arrays: Case(rule.name, lines, dict(zip(names, arrays)), trial.case.model)
    )
