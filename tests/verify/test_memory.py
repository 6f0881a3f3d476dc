"""Tiny models that would fill the memory are verified site by site, or not at all."""

import sys

import pytest

import rewritelang
from rewritelang.backends.onnx import OnnxBackend
from rewritelang.check.verify import memory
from rewritelang.ir.semantics import CannotRun
from tests.verify.helpers import RIGHT, model, simple

SUM = "y = ReduceSum<keepdims = 0>(c)"


def verified(signature, body, **weights):
    proto = model(signature, f"a = Neg(x) b = Neg(a) {body}", **weights)
    return rewritelang.parse(RIGHT).apply(proto).verification


@pytest.mark.parametrize(
    ("signature", "body", "reason"),
    [
        ("(float[100000, 10000] x) => (float y)", f"c = Relu(b) {SUM}", "too large"),
        ("(float[1] x) => (float y)", f"c = Expand(b, huge) {SUM}", "'c' (f32[10000000, "),
        ("(float[n] x) => (float y)", f"c = Expand(b, huge) {SUM}", "'c' (f32[10000000, "),
        ("(float[1] x) => (int64[3] y)", "c = Expand(b, huge) y = Shape(c)", "'c' (f32["),
    ],
)
def test_what_the_types_show_to_be_too_large_is_not_run(signature, body, reason):
    found = verified(signature, body, huge=[10**7, 10**7, 1])
    assert not found.runs and reason in found.note


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
def test_a_size_that_only_the_run_tells_meets_a_cap(monkeypatch):
    import resource

    monkeypatch.setattr(memory, "memory_bytes", lambda: 1 << 30)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    body = f"m = Mul(b, factor) c = ConstantOfShape(m) {SUM}"
    found = verified("(int64 x) => (float y)", body, factor=[2 * 10**8])
    assert "more memory than is free" in found.note and found.sites_checked
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


def test_no_rule_is_blamed_when_the_result_lacks_memory(monkeypatch):
    def runner(backend, original=False, tuned=False, real=OnnxBackend.runner):
        if not original:
            raise CannotRun("std::bad_alloc")
        return real(backend, original)

    monkeypatch.setattr(OnnxBackend, "runner", runner)
    found = rewritelang.parse(RIGHT).apply(simple()).verification
    assert "more memory than is free" in found.note and found.sites_checked == 2
