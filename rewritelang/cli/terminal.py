"""All that the command prints. Text from models and rules never reaches the terminal as codes."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol, TextIO

import click

from rewritelang.errors import RewritelangError, RuleError, printable

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 0.7  # shorter work gets no progress bar
_REDRAW_SECONDS = 0.1
_STYLES = {
    "red": r"^error:|^ +\^+$|(?<=: )(?:refuted|untested)\b",
    "yellow": r"^Not verified\b|^Verified in part\b|^ *not checked\b|\bwarning:",
    "green": r"^Verified\b|^Wrote\b|(?<=: )passed\b",
    "cyan": r"^\S+:\d+:\d+:|^# .*|^\w[\w ,-]*:$",
}
_STYLED = re.compile("|".join(f"(?P<{name}>{each})" for name, each in _STYLES.items()), re.M)


class PipeClosed(Exception):
    """Nobody reads the output. No `OSError`, which click would turn into exit status 1."""


class Report(Protocol):
    def to_json(self) -> dict[str, Any]: ...


class Terminal:
    """With `as_json`, standard output gets exactly one JSON object, on failure too."""

    def __init__(self) -> None:
        self.as_json = False
        self.check_failed = False
        self._has_reported = False

    def report(self, report: Report, ok: bool = True) -> None:
        self.show(str(report), report.to_json, ok)

    def show(self, text: str, data: Callable[[], dict[str, Any]], ok: bool = True) -> None:
        self._has_reported = True
        self.check_failed = not ok
        if self.as_json:
            _print(json.dumps({"ok": ok, **data()}, indent=2), sys.stdout)
        elif text:
            _write(text, sys.stdout)

    def fail(self, error: RewritelangError) -> None:
        if self.as_json and not self._has_reported:
            culprits = {key: getattr(error, key) for key in ("rule", "node") if hasattr(error, key)}
            self.show("", lambda: {"error": str(error), **culprits}, ok=False)
        _write(str(error) if isinstance(error, RuleError) else f"error: {error}", sys.stderr)

    @contextmanager
    def progress(self) -> Iterator[Callable[[str, int, int], None]]:
        """Gives a function that takes a stage, and the work done and in all (0 if unknown)."""
        bar = _Bar()
        try:
            yield bar.update if _is_terminal(sys.stderr) else lambda *_: None
        finally:
            bar.close()


class _Bar:
    """Drawn only when told of progress: a drawing thread wouldn't mix with forked workers."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._drawn = ("", 0.0)
        self._display: Progress | None = None

    def update(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        is_recent = stage == self._drawn[0] and now - self._drawn[1] < _REDRAW_SECONDS
        if now - self._start < _QUIET_SECONDS or is_recent:
            return
        self._drawn = stage, now
        display = self._display = self._display or _new_display()
        for task in display.task_ids:
            display.remove_task(task)
        display.add_task(stage, total=total or None, completed=done)
        display.start()

    def close(self) -> None:
        if self._display:
            self._display.stop()


def _new_display() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _write(text: str, stream: TextIO) -> None:
    text = "\n".join(map(printable, text.expandtabs(4).split("\n")))
    if _is_terminal(stream) and not os.environ.get("NO_COLOR"):
        text = _STYLED.sub(lambda match: click.style(match[0], fg=match.lastgroup), text)
    _print(text, stream)


def _print(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        raise PipeClosed from None
