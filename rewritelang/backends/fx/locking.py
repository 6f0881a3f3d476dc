"""One lock for the parts of torch that keep their state outside the calling thread.

A program's fake mode and shape environment are shared by all that is derived from it, and
exporting, loading and seeding change the whole process.
"""

from __future__ import annotations

import os
import threading

TORCH_LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A child would inherit the lock, and that state half changed, from a thread that it lacks.
    os.register_at_fork(
        before=TORCH_LOCK.acquire,
        after_in_parent=TORCH_LOCK.release,
        after_in_child=TORCH_LOCK.release,
    )
