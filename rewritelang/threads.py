"""Lets threads share rules and models."""

import threading

# Held while a model is read, rewritten or exported, and to fork: a child process would find another
# thread's imports half done, and wait for them for ever. Python runs one thread at a time anyway.
exclusive = threading.RLock()
