"""Attention under masks that cover whole rows, or hold what no mask should."""

import numpy as np
import onnxruntime
import pytest

import rewritelang
from tests.models import model, rules

SAFE_ATTENTION = """
    scores = MatMul(q, keys) logits = Add(scores, mask) weights = Softmax<axis=-1>(logits)
    nans = IsNaN(weights) safe = Where(nans, zero, weights) y = MatMul(safe, v)
"""


def before_and_after(mask):
    name = "float16" if mask.dtype == np.float16 else "float"
    operands = ", ".join(f"{name}[1,1,4,4] {each}" for each in ("q", "keys", "v"))
    signature = f"({operands}, {name}[4,4] mask) => ({name}[1,1,4,4] y)"
    before = model(signature, SAFE_ATTENTION, f"{name} zero = {{0}}", opset=23)
    result = rewritelang.load("std").apply(before, verify=False)
    assert result.counts["fuse_safe_attention"] == 1
    data = np.random.default_rng(0).standard_normal((3, 1, 1, 4, 4)).astype(mask.dtype)
    feeds = dict(zip(("q", "keys", "v"), data), mask=mask)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return (
        onnxruntime.InferenceSession(each.SerializeToString(), options).run(None, feeds)[0][0, 0]
        for each in (before, result.model)
    )


def test_rows_that_a_test_for_nan_zeroed_stay_zero():
    expected, found = before_and_after(np.diag(np.float32([np.inf, np.nan, -np.inf, 1])))
    assert not expected[:2].any()
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_rows_under_a_finite_half_precision_mask_keep_their_scores():
    rows = np.float16([-1e4, np.finfo(np.float16).min, -np.inf, 0])
    expected, found = before_and_after(np.repeat(rows[:, None], 4, 1))
    np.testing.assert_allclose(found, expected, atol=1e-2)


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
