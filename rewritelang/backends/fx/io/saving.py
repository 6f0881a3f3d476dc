"""Writing a model's file.

Once a write has raised, torch's archive writer aborts the whole process. So it is shown neither a
full disk nor Ctrl-C, which Python raises in the main thread only.
"""

import io
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule


class _QuietFile(io.BufferedWriter):
    """Notes the first failure, and drops what is written after it."""

    failure: BaseException | None = None

    def write(self, data: Any) -> int:
        if self.failure is None:
            try:
                super().write(data)
            except OSError as error:
                self.failure = error
        return len(data)

    def flush(self) -> None:
        try:
            super().flush()
        except OSError as error:
            self.failure = self.failure or error


def save(model: ExportedProgram | GraphModule, path: Path, extra_files: Mapping[str, str]) -> None:
    with _QuietFile(io.FileIO(path, "w")) as file, ThreadPoolExecutor(1) as thread:
        try:
            if isinstance(model, GraphModule):
                thread.submit(torch.save, model, file).result()
            else:
                extras = dict(extra_files)
                thread.submit(torch.export.save, model, file, extra_files=extras).result()
        except (KeyboardInterrupt, SystemExit) as stop:
            file.failure = stop  # so that the thread ends soon
            raise
    if file.failure:
        raise file.failure
