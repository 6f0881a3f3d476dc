"""Fuzzes a set of rules, in parallel."""

import random
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from rewritelang.backends import backend_named, installed_backends
from rewritelang.check.fuzz.case import Problem, Transform
from rewritelang.check.fuzz.generate.sketch import scratch_backend
from rewritelang.check.fuzz.interpreter import Operators
from rewritelang.check.fuzz.report import FuzzReport, RuleResult, Status
from rewritelang.check.fuzz.workers import run_tasks
from rewritelang.errors import InputError
from rewritelang.lang.compile.rule import Rule

# By default the rules of a run share this many models of each backend, within the two bounds.
_SHARED_EXAMPLES = 1500
LEAST_EXAMPLES, _MOST_EXAMPLES = 60, 600


def fuzz_rules(
    rules: Iterable[Rule],
    backends: Sequence[str] | None = None,
    examples: int | None = None,
    seed: int | None = None,
    jobs: int | None = None,
    on_result: Callable[[RuleResult], None] | None = None,
    remember: bool = True,
    operators: Operators | None = None,
    transform: Transform | None = None,
) -> FuzzReport:
    """Test each rule on `examples` models of each backend (by default, all that are installed).

    `on_result` is called as results come in. `jobs` defaults to the number of cores. With
    `remember`, cases that failed are stored in Hypothesis's database, and tried first next time.
    A `transform` is tested in place of the rules, on twice as many models, as most are near misses.
    """
    from rewritelang.check.fuzz.campaign import fuzz_rule  # Hypothesis is slow to import

    rules = list(rules)
    if examples is None:
        examples = LEAST_EXAMPLES if transform else _default_examples(len(rules))
    if examples < 1 or (jobs is not None and jobs < 1):
        raise InputError("the numbers of examples and of jobs must be at least 1")
    if transform is not None:
        if not callable(transform):
            raise InputError("transform is a function from model to model")
        if len({*(backends or installed_backends())}) > 1:
            raise InputError('say which models the transform takes: backends=["onnx"] or ["fx"]')
        examples *= 2
    start = time.perf_counter()
    seed = random.randrange(1 << 30) if seed is None else seed
    targets = [backend_named(name) for name in dict.fromkeys(backends or installed_backends())]
    for target in targets:
        target.module()  # once, for all workers
    problems = [
        Problem(rule, target, operators or {}, transform=transform)
        for rule in rules
        for target in targets
    ]
    problems = [each for each in problems if not each.rule.declared or _has_kernel(each)]
    tasks = [partial(fuzz_rule, problem, examples, seed, remember) for problem in problems]
    results = run_tasks(tasks, lambda index: _crashed(problems[index]), jobs, on_result)
    return FuzzReport(results, seed, time.perf_counter() - start)


def _default_examples(rule_count: int) -> int:
    """A rule that is wrong only in rare cases needs many, and a few rules can afford them."""
    return min(max(_SHARED_EXAMPLES // max(rule_count, 1), LEAST_EXAMPLES), _MOST_EXAMPLES)


def _crashed(problem: Problem) -> RuleResult:
    rule, why = problem.rule, "the runtime crashed on one of its models"
    return RuleResult(rule.name, problem.target.name, Status.UNTESTED, str(rule.span), reason=why)


def _has_kernel(problem: Problem) -> bool:
    """A declaration is tested against the real operator, where there is one."""
    name, target = problem.rule.name.partition("#")[0], problem.target
    return name in problem.operators or scratch_backend(target, target.variants[0]).has_kernel(name)
