"""Runs tasks on all cores."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from rewritelang.interrupts import uninterrupted

Outcome = TypeVar("Outcome")
_inherited: Sequence[Callable[[], Any]] = ()


def run_tasks(
    tasks: Sequence[Callable[[], Outcome]],
    on_crash: Callable[[int], Outcome],
    jobs: int | None = None,
    on_outcome: Callable[[Outcome], Any] | None = None,
) -> list[Outcome]:
    """The outcomes, in order. `on_crash` gives that of a task which killed its process."""
    # Rules hold closures, so workers have to inherit them; only on Linux is that safe.
    jobs = min(jobs or len(os.sched_getaffinity(0)), len(tasks)) if sys.platform == "linux" else 1
    found = _surviving(tasks, jobs, on_crash) if jobs > 1 else enumerate(map(_quietly, tasks))
    outcomes: dict[int, Outcome] = {}
    for index, outcome in found:
        outcomes[index] = outcome
        if on_outcome:
            on_outcome(outcome)
    return [outcomes[index] for index in range(len(tasks))]


def _surviving(
    tasks: Sequence[Callable[[], Any]], jobs: int, on_crash: Callable[[int], Any]
) -> Iterator[tuple[int, Any]]:
    waiting = dict.fromkeys(range(len(tasks)))
    while waiting:
        with suppress(BrokenProcessPool):
            for index, outcome in _as_they_come(tasks, list(waiting), jobs):
                del waiting[index]
                yield index, outcome
        # A crash ends all workers, so the tasks that were running get a process each.
        for index in list(waiting)[:jobs]:
            del waiting[index]
            try:
                yield from _as_they_come(tasks, [index], 1)
            except BrokenProcessPool:
                yield index, on_crash(index)


def _as_they_come(
    tasks: Sequence[Callable[[], Any]], indices: Sequence[int], jobs: int
) -> Iterator[tuple[int, Any]]:
    fork = multiprocessing.get_context("fork")
    stopped, stop = fork.Pipe(duplex=False)
    with stopped, stop, ProcessPoolExecutor(jobs, fork, _inherit, (tasks, stopped)) as pool:
        try:
            with uninterrupted():  # the first task forks the workers
                futures = {pool.submit(_run_inherited, index): index for index in indices}
            for future in as_completed(futures):
                yield futures[future], future.result()
        except BaseException:
            stop.send(None)  # or the pool would wait for its tasks
            raise


def _end_with_parent(stopped: Connection) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([stopped, parent.sentinel])
    os._exit(1)


def _inherit(tasks: Sequence[Callable[[], Any]], stopped: Connection) -> None:
    global _inherited
    _inherited = tasks
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a broken pool ends its workers with it
    threading.Thread(target=_end_with_parent, args=[stopped], daemon=True).start()
    gc.freeze()  # a collection would visit, and so copy, all that the parent has imported
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # the parent's threads don't exist here


def _run_inherited(index: int) -> Any:
    return _quietly(_inherited[index])


def _quietly(task: Callable[[], Outcome]) -> Outcome:
    """Generated models are odd on purpose, so what the runtimes warn of is of no use."""
    with warnings.catch_warnings(action="ignore"):
        if not (torch := sys.modules.get("torch")):
            return task()
        outcomes: list[Outcome] = []

        def run(element: float) -> float:
            outcomes.append(task())
            return element

        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # on small tensors, more would only spin
        try:
            # `torch.ops` writes its warnings to stderr; in a tensor's method they become Python's.
            torch.zeros(1).apply_(run)
        finally:
            torch.set_num_threads(threads)
        return outcomes[0]
