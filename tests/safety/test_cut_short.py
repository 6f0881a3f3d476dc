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
from rewritelang.backends.onnx.io import saving
write = saving._write
saving._write = lambda *given: (write(*given), os.kill(os.getpid(), {}))
signal.signal(signal.SIGINT, signal.default_int_handler)
"""
LITTLE_ROOM = "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
SAVE_A_PROGRAM = f"""
import torch, rewritelang
from rewritelang.backends.fx.io import saving
program = torch.export.export(torch.nn.Linear(200, 200), (torch.ones(1, 200),))
result = rewritelang.load("right.rw").apply(program)
write = saving._QuietFile.write
def interrupted(file, data):
    if len(data) > 100_000:
        os.kill(os.getpid(), signal.SIGINT)
    return write(file, data)
signal.signal(signal.SIGINT, signal.default_int_handler)
{LITTLE_ROOM}
for saving._QuietFile.write in (write, interrupted):
    try:
        result.save("out.pt2")
    except (rewritelang.InputError, KeyboardInterrupt) as error:
        print(repr(error))
"""


def python(code, folder, *arguments):
    return subprocess.run(
        [sys.executable, "-B", "-c", f"import os, resource, signal\n{code}", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=120,
    )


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
    code = f"{setup}\nimport rewritelang.__main__"
    ran = python(code, tmp_path, "apply", "right.rw", "in.onnx", "-o", "out.onnx")
    assert (ran.returncode, ran.stderr.strip()) == (status, message)
    assert {path: path.read_bytes() for path in before} == before
    left = [path.name for path in tmp_path.iterdir() if path not in before]
    assert all(name.startswith(".partial-") for name in left) if status < 0 else not left


def test_torchs_writer_survives_a_full_disk_and_ctrl_c(tmp_path):
    (tmp_path / "right.rw").write_text(RIGHT)
    ran = python(SAVE_A_PROGRAM, tmp_path)
    assert (ran.returncode, ran.stderr) == (0, "")
    full, interrupted = ran.stdout.splitlines()
    assert "can't write out.pt2: File too large" in full and interrupted == "KeyboardInterrupt()"
    assert os.listdir(tmp_path) == ["right.rw"]


@pytest.mark.parametrize(
    ("sent", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)], ids=str
)
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there are no workers")
def test_workers_end_with_the_command(tmp_path, sent, status):
    """The signal comes as the first one is forked. Any that stayed would keep the pipes open."""
    (tmp_path / "right.rw").write_text(RIGHT)
    code = f"""
signal.signal(signal.SIGINT, signal.default_int_handler)
os.register_at_fork(after_in_parent=lambda: os.kill(os.getpid(), signal.{sent}))
import rewritelang.__main__"""
    ran = python(code, tmp_path, "fuzz", "right.rw", "--examples", "1000000", "--jobs", "2")
    assert (ran.returncode, ran.stderr.strip()) == (status, "error: interrupted" * (status == 130))


@pytest.mark.parametrize("runtime", ["onnx", "onnxruntime"])
def test_ctrl_c_waits_until_a_runtime_has_loaded(tmp_path, runtime):
    onnx.save(model("(float[2] x) => (float[2] y)", "a = Neg(x) y = Neg(a)"), tmp_path / "in.onnx")
    code = f"""
import atexit, sys
class Interrupter:
    def find_spec(self, name, *_):
        if name == "{runtime}":
            os.kill(os.getpid(), signal.SIGINT)
sys.meta_path.insert(0, Interrupter())
signal.signal(signal.SIGINT, signal.default_int_handler)
atexit.register(lambda: print("{runtime}" in sys.modules))
import rewritelang.__main__"""
    ran = python(code, tmp_path, "apply", "std", "in.onnx")
    assert (ran.returncode, ran.stderr.strip(), ran.stdout) == (130, "error: interrupted", "True\n")
