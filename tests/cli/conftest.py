import json
import shlex
from pathlib import Path
from typing import NamedTuple

import onnx
import pytest

from rewritelang.cli import run
from tests.verify.helpers import RIGHT, WRONG, simple


class Ran(NamedTuple):
    status: int
    out: str
    err: str
    new_files: list[str]

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that has model.onnx, right.rw and wrong.rw."""
    monkeypatch.chdir(tmp_path)
    onnx.save(simple(), "model.onnx")
    Path("right.rw").write_text(RIGHT.lstrip())
    Path("wrong.rw").write_text(WRONG.lstrip())

    def run_line(line):
        before = set(Path().rglob("*"))
        capsys.readouterr()
        status = run(shlex.split(line))
        new_files = sorted(map(str, set(Path().rglob("*")) - before))
        return Ran(status, *capsys.readouterr(), new_files)

    return run_line
