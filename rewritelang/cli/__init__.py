"""The `rewritelang` command: how it starts, and how it ends."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence

import click

from rewritelang.cli.commands import commands
from rewritelang.cli.terminal import PipeClosed, Terminal
from rewritelang.errors import CheckError, InputError
from rewritelang.threads import ALLOCATIONS_PER_COLLECTION

DONE, CHECK_FAILED, BAD_INPUT = range(3)
# As a shell reports SIGINT, SIGPIPE and SIGTERM.
INTERRUPTED, PIPE_CLOSED, TERMINATED = 130, 141, 143


def main() -> int:
    """The process's entry point."""
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    # NumPy's idle threads would spin for a tenth of a second, which slows the start.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))  # removes partial files
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        return run(sys.argv[1:])
    except PipeClosed:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return PIPE_CLOSED
    finally:
        gc.freeze()  # spares the collections at exit


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and give its exit status."""
    terminal = Terminal()
    try:
        commands.main(arguments, "rewritelang", standalone_mode=False, obj=terminal)
    except click.ClickException as error:
        error.show()
        return BAD_INPUT
    except CheckError as error:
        terminal.fail(error)
        return CHECK_FAILED
    except InputError as error:
        terminal.fail(error)
        return BAD_INPUT
    except (click.Abort, KeyboardInterrupt):
        terminal.fail(InputError("interrupted"))
        return INTERRUPTED
    except MemoryError:
        terminal.fail(InputError("out of memory"))
        return BAD_INPUT
    except OSError as error:
        terminal.fail(InputError(error))
        return BAD_INPUT
    return CHECK_FAILED if terminal.check_failed else DONE
