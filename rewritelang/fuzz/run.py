"""Fuzzes a set of rules, in parallel."""

from __future__ import annotations

import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from functools import partial

from rewritelang.compile.rule import Rule
from rewritelang.errors import CheckError, InputError
from rewritelang.fuzz.campaign import fuzz_rule
from rewritelang.fuzz.case import Problem
from rewritelang.fuzz.custom import Operators
from rewritelang.fuzz.report import FuzzReport, RuleResult
from rewritelang.fuzz.targets import installed_backends, target_named

DEFAULT_EXAMPLES = 60
Task = Callable[[], RuleResult]
_inherited: Sequence[Task] = ()


def fuzz_rules(
    rules: Iterable[Rule],
    backends: Sequence[str] | None = None,
    examples: int = DEFAULT_EXAMPLES,
    seed: int | None = None,
    jobs: int | None = None,
    on_result: Callable[[RuleResult], None] | None = None,
    remember: bool = True,
    operators: Operators | None = None,
) -> FuzzReport:
    """Test each rule on `examples` models of each backend (by default, all that are installed).

    `on_result` is called as results come in. `jobs` defaults to the number of cores. With
    `remember`, cases that failed are stored in Hypothesis's database, and tried first next time.
    """
    if examples < 1 or (jobs is not None and jobs < 1):
        raise InputError("the numbers of examples and of jobs must be at least 1")
    start = time.perf_counter()
    seed = random.randrange(1 << 30) if seed is None else seed
    targets = [target_named(name) for name in dict.fromkeys(backends or installed_backends())]
    problems = [Problem(rule, target, operators or {}) for rule in rules for target in targets]
    tasks = [partial(fuzz_rule, problem, examples, seed, remember) for problem in problems]
    # Rules hold closures, so workers have to inherit them; only on Linux is that safe.
    jobs = min(jobs or len(os.sched_getaffinity(0)), len(tasks)) if sys.platform == "linux" else 1
    for target in targets:
        target.module()
    results: dict[int, RuleResult] = {}
    try:
        for index, result in _in_parallel(tasks, jobs) if jobs > 1 else _in_turn(tasks):
            results[index] = result
            if on_result:
                on_result(result)
    except BrokenProcessPool:
        waiting = [each for index, each in enumerate(problems) if index not in results][:jobs]
        names = " or ".join(f"{each.rule.name} on {each.target.name}" for each in waiting)
        raise CheckError(f"the runtime crashed while fuzzing {names} with seed {seed}") from None
    return FuzzReport([results[i] for i in sorted(results)], seed, time.perf_counter() - start)


def _in_turn(tasks: Sequence[Task]) -> Iterator[tuple[int, RuleResult]]:
    return enumerate(task() for task in tasks)


def _in_parallel(tasks: Sequence[Task], jobs: int) -> Iterator[tuple[int, RuleResult]]:
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), _inherit, (tasks,))
    try:
        futures = {pool.submit(_run_inherited, index): index for index in range(len(tasks))}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _inherit(tasks: Sequence[Task]) -> None:
    global _inherited
    _inherited = tasks
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # the parent's threads don't exist here


def _run_inherited(index: int) -> RuleResult:
    return _inherited[index]()
