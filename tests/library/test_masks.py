"""Masks that hold what no mask should."""

import numpy as np
import onnxruntime
import pytest

import rewritelang
from tests.models import model, rules

SAFE_ATTENTION = """
    scores = MatMul(q, keys) logits = Add(scores, mask) weights = Softmax<axis=-1>(logits)
    nans = IsNaN(weights) safe = Where(nans, zero, weights) y = MatMul(safe, v)
"""


def test_rows_that_a_test_for_nan_shut_stay_shut():
    operands = ", ".join(f"float[1,1,4,4] {name}" for name in ("q", "keys", "v"))
    signature = f"({operands}, float[4,4] mask) => (float[1,1,4,4] y)"
    before = model(signature, SAFE_ATTENTION, "float zero = {0}", opset=23)
    result = rewritelang.load("std").apply(before, verify=False)
    assert result.counts["fuse_safe_attention"] == 1
    draw = np.random.default_rng(0).standard_normal
    feeds = {name: draw((1, 1, 4, 4), np.float32) for name in ("q", "keys", "v")}
    feeds["mask"] = np.diag(np.float32([np.inf, np.nan, -np.inf, 1]))
    expected, found = (
        onnxruntime.InferenceSession(each.SerializeToString()).run(None, feeds)[0]
        for each in (before, result.model)
    )
    assert not expected[0, 0, :2].any()
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("m = Where(b, zero, low)", True),
        ("c = Cast<to=1>(b) m = Mul(c, two)", True),
        ("c = Cast<to=1>(b) m = Mul(c, low)", False),
        ("m = Where(b, zero, spoilt)", False),
        ("m = Where(b, zero, x)", False),
        ("m = Tanh(x)", False),
    ],
)
def test_a_guard_can_tell_that_a_tensor_holds_no_nan(body, expected):
    constants = "float zero = {0}, float two = {2}, float low = {-inf}, float spoilt = {nan}"
    graph = model("(bool[N] b, float[N] x) => (float[N] y)", f"{body} y = Neg(m)", constants)
    rule = rules("rule r(m):\n  -m -> m\n  where never_nan(m)\n  assume trusted")
    assert bool(rule.apply(graph, verify=False).counts) == expected
