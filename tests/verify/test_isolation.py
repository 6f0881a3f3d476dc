"""A model that hangs or crashes takes neither the caller nor the verdict with it."""

import os
import select
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest
import torch

import rewritelang
from rewritelang.backends.onnx import OnnxBackend
from rewritelang.check.verify import whole
from rewritelang.check.verify.isolation import CAN_FORK
from tests.verify.helpers import RIGHT, WRONG, model, simple

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="models run in the caller's process")


def doubling(until):
    return model(
        "(float[16] x) => (float[16] y)",
        f"""a = Neg(x) b = Neg(a) y = Loop("", go, b) <
            body = step (int64 i, bool c, float[16] v) => (bool again, float[16] w) {{
                w = Mul(v, two) least = ReduceMin<keepdims = 0>(w) {until} }}>""",
        go=True,
        one=1.0,
        two=2.0,
    )


def verified(proto, text=RIGHT):
    return rewritelang.parse(text).apply(proto, timeout=1).verification


def test_a_loop_that_ends_on_positive_inputs_only():
    assert verified(doubling("again = Less(least, one)")).verdict == "Verified"


def test_a_loop_that_never_ends():
    found = verified(doubling("again = Identity(c)"))
    assert "--timeout" in found.note and found.verdict == "Checked rewrite by rewrite"


@pytest.mark.parametrize(("end", "words"), [(os.abort, "crashed"), (signal.pause, "stopped after")])
def test_a_result_that_crashes_or_hangs_is_wrong(monkeypatch, end, words):
    def runner(backend, original=False, tuned=False, real=OnnxBackend.runner):
        return real(backend, original) if len(backend.graphs[0].nodes) > 3 or original else end()

    monkeypatch.setattr(OnnxBackend, "runner", runner)
    with pytest.raises(rewritelang.Mismatch, match=words):
        verified(simple())


def test_torch_runs_on_several_threads_after_the_caller_has_used_them():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        layer, x = torch.nn.Linear(256, 256).eval(), torch.randn(512, 256)
        layer(x).exp()
        assert rewritelang.parse(RIGHT).apply(torch.export.export(layer, (x,))).verification.runs
    finally:
        torch.set_num_threads(threads)


def test_threads_verify_side_by_side():
    rules, proto = rewritelang.parse(RIGHT), simple()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: rules.apply(proto).verification.complete, range(16)))


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_child_ends_with_the_command(tmp_path, sent, status):
    onnx.save(doubling("again = Identity(c)"), tmp_path / "model.onnx")
    line = [sys.executable, "-m", "rewritelang", "apply", "std", tmp_path / "model.onnx"]
    command = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    children = Path(f"/proc/{command.pid}/task/{command.pid}/children")
    while not (found := children.read_text().split()):
        assert command.poll() is None
        time.sleep(0.05)
    child = os.pidfd_open(int(found[0]))
    command.send_signal(sent)
    command.communicate(timeout=60)
    assert command.returncode == status
    assert select.select([child], [], [], 60)[0]
    assert not (tmp_path / "model.rewritten.onnx").exists()


def test_an_original_with_a_head_start_gives_the_same_verdicts(monkeypatch):
    usual = verified(simple())
    monkeypatch.setattr(whole, "_WORTH_A_HEAD_START", 0)
    monkeypatch.setattr("rewritelang.check.verify.verifier.original_cases", None)
    assert verified(simple()) == usual
    assert verified(doubling("again = Identity(c)")).verdict == "Checked rewrite by rewrite"
    with pytest.raises(rewritelang.Mismatch, match="sloppy_half"):
        verified(simple(), WRONG)


def test_a_failed_rewrite_ends_the_originals_run(monkeypatch):
    monkeypatch.setattr(whole, "_WORTH_A_HEAD_START", 0)
    children = Path(f"/proc/self/task/{os.getpid()}/children")
    before = children.read_text()
    with pytest.raises(rewritelang.CheckError, match="without end"):
        verified(doubling("again = Identity(c)"), "rule grow(x):\n    -x -> -abs(x)\n")
    assert children.read_text() == before
