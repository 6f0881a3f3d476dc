"""A real process that is stopped, or runs out of room, while it writes."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tests.verify.helpers import RIGHT, model, weight

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
ROOT = Path(__file__).parents[2]
SIGNAL_AFTER_FIRST_WRITE = """
from rewritelang.backends.onnx import saving
write = saving._write
saving._write = lambda *given: (write(*given), os.kill(os.getpid(), {}))
signal.signal(signal.SIGINT, signal.default_int_handler)
"""
LITTLE_ROOM = "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"


@pytest.mark.parametrize(
    ("setup", "status", "message"),
    [
        (SIGNAL_AFTER_FIRST_WRITE.format("signal.SIGINT"), 130, "error: interrupted"),
        (SIGNAL_AFTER_FIRST_WRITE.format("signal.SIGTERM"), 143, ""),
        (SIGNAL_AFTER_FIRST_WRITE.format("signal.SIGKILL"), -9, ""),
        (LITTLE_ROOM, 2, "error: can't write out.onnx: File too large"),
    ],
    ids=["ctrl-c", "terminated", "killed", "no room"],
)
def test_the_input_and_an_earlier_output_stay(tmp_path, setup, status, message):
    body = "a = Neg(x) b = Neg(a) c = MatMul(b, u) y = MatMul(c, v)"
    for name in ("in.onnx", "out.onnx"):
        weights = {"u": weight(100, 200), "v": weight(200, 100)}
        proto = model("(float[n, 100] x) => (float[n, 100] y)", body, **weights)
        onnx.save(proto, tmp_path / name, save_as_external_data=True, location=f"{name}.data")
    (tmp_path / "right.rw").write_text(RIGHT)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code = f"import os, resource, signal\n{setup}\nimport rewritelang.__main__"
    ran = subprocess.run(
        [sys.executable, "-B", "-c", code, "apply", "right.rw", "in.onnx", "-o", "out.onnx"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, ran.stderr.strip()) == (status, message)
    assert {path: path.read_bytes() for path in before} == before
    left = [path.name for path in tmp_path.iterdir() if path not in before]
    assert all(name.startswith(".partial-") for name in left) if status < 0 else not left
