"""Checks a rule's `example` and `reject` lines."""

import random
from itertools import zip_longest

from rewritelang.backends import backend_named
from rewritelang.check.fuzz.case import Case, Problem, Stage
from rewritelang.check.fuzz.generate.choices import Choices
from rewritelang.check.fuzz.generate.parameters import as_list
from rewritelang.check.fuzz.interpreter import Operators
from rewritelang.check.fuzz.report import ExampleResult, Status
from rewritelang.check.fuzz.search import Explorer, repaired
from rewritelang.check.fuzz.shrink import counterexample
from rewritelang.check.fuzz.trial import Trial
from rewritelang.ir import Refused, Unknown, Value
from rewritelang.lang.compile.rule import Example, ExampleTensor, Rule

# A line can't give alternatives, wildcards or `**rest`, so several completions are tried.
_COMPLETIONS = 3
_COMPLETIONS_WITH_DATA = 48
_SEARCHES = 12
_REJECT_ATTEMPTS = 10


def check_example(
    rule: Rule, example: Example, backend_name: str, operators: Operators | None = None
) -> ExampleResult:
    """An `example` holds if the rule fires and keeps the results; a `reject`, if it never fires."""
    target = backend_named(backend_name)
    if example.opset is not None and target.setting != "opset":
        return ExampleResult(Status.UNSUPPORTED, "the line names an ONNX opset")
    runs = example.fires and "trusted" not in rule.assumptions
    problem = Problem(rule, target, operators or {}, example.values, example.opset, runs)
    return _fires(problem) if example.fires else _is_rejected(problem)


def _fires(problem: Problem) -> ExampleResult:
    given = [each for value in problem.pinned.values() for each in (value, *as_list(value))]
    tensors = [each for each in given if isinstance(each, ExampleTensor)]
    has_data = any(each.data is not None and not each.const for each in tensors)
    wanted = _COMPLETIONS_WITH_DATA if has_data else _COMPLETIONS
    explorer, draw, fired = Explorer(problem), random.Random(0).randrange, 0
    verdicts: list[tuple[tuple[int, int], bool, str]] = []
    for _ in range(wanted + _SEARCHES):
        if fired == wanted or (not fired and len(verdicts) == _SEARCHES):
            break
        trial = explorer.attempt(Choices(draw))
        case = trial.case
        if problem.runs and (failure := trial.first_failure()):
            return ExampleResult(Status.REFUTED, failure.reason, counterexample(case, failure))
        if trial.compared or (trial.fired and not problem.runs):
            fired += 1
        else:
            verdicts.append((case.score, case.backend_at_fault or trial.fired, trial.obstacle()))
    if fired:
        return ExampleResult(Status.PASSED)
    _, backend_at_fault, reason = max(verdicts)
    if backend_at_fault:
        return ExampleResult(Status.UNSUPPORTED, reason)
    return ExampleResult(Status.REFUTED, f"the rule doesn't fire: {reason}")


def _is_rejected(problem: Problem) -> ExampleResult:
    problem.least_size = 0
    rng, built, reason = random.Random(0), 0, ""
    for _ in range(_SEARCHES):
        case = Case(problem, Choices(rng.randrange))
        case = repaired(case, rng, _REJECT_ATTEMPTS if built else 3 * _REJECT_ATTEMPTS)
        try:
            if case.stage is Stage.BUILDING:
                raise Refused(case.reason)
            case.model = case.model or case.sketch.model()
        except (Refused, Unknown) as refusal:
            reason = str(refusal)
            continue
        if _is_as_given(case) and Trial(case).fired:
            return ExampleResult(Status.REFUTED, "the rule fires")
        if (built := built + 1) == _COMPLETIONS:
            break
    if built:
        return ExampleResult(Status.PASSED)
    return ExampleResult(Status.UNSUPPORTED, f"the pattern can't be built so: {reason}")


def _is_as_given(case: Case) -> bool:
    """A value that the pattern computes may come out with other sizes than the line gives it."""
    for name, given in case.problem.pinned.items():
        found = case.left.bindings.get(name)
        if isinstance(given, ExampleTensor) and isinstance(found, Value):
            sizes = zip_longest(given.shape, found.shape or ())
            if any(not isinstance(wanted, str) and wanted != size for wanted, size in sizes):
                return False
    return True
