"""Runs verification in a child process, where a model may hang, crash or fill the memory.

The child announces each run of a model. If one doesn't end, the child is killed and the work starts
over; it is deterministic, so this time that run fails at once, like any that a runtime rejects.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any, Generic, NoReturn, TypeVar

from rewritelang.check.verify import memory
from rewritelang.check.verify.findings import Mismatch
from rewritelang.errors import CheckError, InputError
from rewritelang.ir.backend import Backend
from rewritelang.ir.semantics import CannotRun, Runner
from rewritelang.threads import exclusive

T = TypeVar("T")
Progress = Callable[[str, int, int], None]

# Elsewhere a process that has started threads can't be forked safely, or not at all.
CAN_FORK = sys.platform == "linux"
_LEAST_SECONDS = 20
_WEIGHT_BYTES_PER_SECOND = 1 << 20
_MOST_RESTARTS = 4
_SLOWEST_RATIO = 10  # a run may always take this many times as long as any before it


class TimedOut(CannotRun):
    pass


class GaveUp(Exception):
    """Too many runs had to be stopped."""


class _Child:
    def __init__(self, pipe: Connection, failures: dict[int, Exception]) -> None:
        self._pipe = pipe
        self._failures = failures
        self._runs = itertools.count()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if (run := next(self._runs)) in self._failures:
            raise self._failures[run]
        self._pipe.send(("running", run))
        start = time.monotonic()
        try:
            yield
        finally:
            self._pipe.send(("ran", time.monotonic() - start))

    def work(self, work: Callable[[Progress], Any]) -> None:
        try:
            self._pipe.send(("done", work(lambda *state: self._pipe.send(("progress", state)))))
        except (Mismatch, InputError, MemoryError, GaveUp, CannotRun) as error:
            self._pipe.send(("failed", error))
        except CheckError as error:
            self._pipe.send(("failed", CheckError(error)))
        except Exception:
            self._pipe.send(("failed", RuntimeError(traceback.format_exc())))


_child: _Child | None = None  # set in the child process alone


def supervised(new_runner: Callable[[], Runner]) -> Runner:
    """Loading and each run get a deadline. A lack of memory, which is no rule's fault, raises
    `MemoryError` and not `CannotRun`."""

    @contextlib.contextmanager
    def watching() -> Iterator[None]:
        try:
            with _child.running() if _child else contextlib.nullcontext():
                yield
        except CannotRun as reason:
            if memory.is_exhausted(reason):
                raise MemoryError from None
            raise

    with watching():
        return watching()(new_runner())


def isolated(
    backend: Backend,
    work: Callable[[Progress], T],
    progress: Progress | None,
    timeout: float | None,
) -> T:
    """In a child where the model can run in one, with `timeout` or else the usual deadline."""
    if not can_isolate(backend):
        return work(progress or (lambda *_: None))
    with Task(work, timeout or usual_deadline(backend)) as task:
        return task.outcome(progress)


def can_isolate(backend: Backend) -> bool:
    return CAN_FORK and backend.prepare_fork()


def usual_deadline(backend: Backend) -> float:
    return _LEAST_SECONDS + backend.weight_bytes() / _WEIGHT_BYTES_PER_SECOND


class Task(contextlib.ExitStack, Generic[T]):
    """Work that starts in a child at once. `seconds` is the deadline of each run."""

    def __init__(self, work: Callable[[Progress], T], seconds: float) -> None:
        super().__init__()
        self.seconds = seconds
        self._work = work
        self._failures: dict[int, Exception] = {}
        self._start()

    def _start(self) -> None:
        self.close()
        self._pipe, self._process = self.enter_context(_forked(self._work, self._failures))

    def outcome(self, progress: Progress | None = None) -> T:
        """What the work gives or raises, or else `GaveUp`."""
        run = None
        while True:
            kind, content = self._next_message(None if run is None else self.seconds)
            if kind == "done":
                return content
            if kind == "failed":
                raise content
            if kind == "progress" and progress:
                progress(*content)
            elif kind == "running":
                run = content
            elif kind == "ran":
                run, self.seconds = None, max(self.seconds, _SLOWEST_RATIO * content)
            elif kind == "lost":
                if run is None or len(self._failures) == _MOST_RESTARTS:
                    is_memory = isinstance(content, MemoryError)
                    raise GaveUp(memory.complaint(content) if is_memory else content)
                self._failures[run], run = content, None
                self._start()

    def _next_message(self, seconds: float | None) -> tuple[str, Any]:
        if not self._pipe.poll(seconds):
            return "lost", TimedOut(f"it was stopped after {seconds:.3g} s; --timeout allows more")
        try:
            return self._pipe.recv()
        except EOFError:
            return "lost", _cause_of_death(self._process)


@contextlib.contextmanager
def _forked(
    work: Callable[[Progress], Any], failures: dict[int, Exception]
) -> Iterator[tuple[Connection, int]]:
    parent = os.getpid()
    with exclusive:  # so that no other thread's child inherits the pipe
        ours, theirs = Pipe(duplex=False)
        with theirs:
            try:
                process = os.fork()
            except OSError as error:
                raise GaveUp(f"no process can be started: {error.strerror}") from None
            if not process:
                _serve(work, _Child(theirs, failures), parent)
    try:
        with ours:
            yield ours, process
    finally:
        with contextlib.suppress(ChildProcessError, ProcessLookupError):  # the host may reap it
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)


def _serve(work: Callable[[Progress], Any], child: _Child, parent: int) -> NoReturn:
    global _child
    try:
        _child = child
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
        gc.freeze()  # a collection would copy every page that is shared with the parent
        faulthandler.disable()
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        for descriptor in (1, 2):
            os.dup2(sys.stdout.fileno(), descriptor)
        memory.cap_this_process()
        with contextlib.suppress(RuntimeError):  # as often as this thread has taken it
            while True:
                exclusive.release()
        # OpenMP keeps a pool for each thread, and the forked thread's has no workers here.
        worker = threading.Thread(target=child.work, args=[work])
        worker.start()
        while worker.is_alive() and os.getppid() == parent:
            worker.join(0.5)
    finally:
        os._exit(0)


def _cause_of_death(process: int) -> Exception:
    with contextlib.suppress(ChildProcessError):
        end = os.waitid(os.P_PID, process, os.WEXITED | os.WNOWAIT)
        if end and end.si_code == os.CLD_KILLED and end.si_status == signal.SIGKILL:
            return MemoryError()  # that is how the kernel frees memory
    return CannotRun("the runtime crashed")
