"""Holds Ctrl-C and `kill` back from the steps that they would break."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Their handlers, which raise exceptions, run after the block."""
    is_main = threading.current_thread() is threading.main_thread()  # no other runs handlers
    held: list[int] = []
    usual = {
        number: signal.signal(number, lambda sent, _: held.append(sent))
        for number in (signal.SIGINT, signal.SIGTERM)
        if is_main and callable(signal.getsignal(number))
    }
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
        for sent in held:
            signal.raise_signal(sent)


@uninterrupted()
def imported(name: str) -> Any:
    """The runtimes' native modules crash on an exception while they load."""
    return import_module(name)
