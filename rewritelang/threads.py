"""Lets threads share rules and models."""

import os
import threading

# Held while a model is read, rewritten or exported. Everything derived from a torch program shares
# its fake mode, and exporting changes the whole process. Python runs one thread at a time anyway.
exclusive = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A child would find another thread's work and imports half done, and wait for them for ever.
    os.register_at_fork(
        before=exclusive.acquire,
        after_in_parent=exclusive.release,
        after_in_child=exclusive.release,
    )
