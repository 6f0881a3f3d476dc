"""Lets threads share rules and models."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Held while a model is read, rewritten or exported. Everything derived from a torch program shares
# its fake mode, and exporting changes the whole process. Python runs one thread at a time anyway.
exclusive = threading.RLock()
# Imports and graphs make many objects and little garbage, so the collector can wait.
ALLOCATIONS_PER_COLLECTION = 500_000

if hasattr(os, "register_at_fork"):
    # A child would find another thread's work and imports half done, and wait for them for ever.
    os.register_at_fork(
        before=exclusive.acquire,
        after_in_parent=exclusive.release,
        after_in_child=exclusive.release,
    )


@contextmanager
def graph_work() -> Iterator[None]:
    """Exclusive, and with few collections, which would take half the time on a large graph."""
    with exclusive:
        usual = gc.get_threshold()
        gc.set_threshold(usual[0] and max(usual[0], ALLOCATIONS_PER_COLLECTION))
        try:
            yield
        finally:
            gc.set_threshold(*usual)
