"""`assume close`, `allow growth`, and the count of what is held back."""

import numpy as np
import onnx
import pytest
import torch

import rewritelang
from tests.models import model, op_types, rules

VECTOR = "(float[N,8] x) => (float[N,8] y)"


def approximation(rewrite, bound):
    return rules(f"rule r(x: f32):\n  {rewrite}\n  assume close({bound})")


@pytest.mark.parametrize("backend", ["onnx", "fx"])
@pytest.mark.parametrize(
    ("rewrite", "bound", "complaint"),
    [
        ('gelu(x) -> gelu(x, "tanh")', 1e-3, None),
        ('gelu(x) -> gelu(x, "tanh")', 1e-5, "but the rule assumes close(1e-05)"),
        ("gelu(x) -> relu(x)", 1e-2, "the error is 0."),
        ("tanh(x) -> (exp(2 * x) - 1) / (exp(2 * x) + 1)", 1e-3, "and is nan"),
    ],
)
def test_the_fuzzer_holds_a_rule_to_its_bound(backend, rewrite, bound, complaint):
    report = approximation(rewrite, bound).fuzz(
        backends=[backend], examples=5, seed=0, jobs=1, remember=False
    )
    (result,) = report.results
    assert result.status == ("refuted" if complaint else "passed")
    assert not complaint or complaint in result.counterexample.reason


def test_without_a_budget_the_result_has_to_agree():
    given = model(VECTOR, "y = Tanh(x)")
    with pytest.raises(rewritelang.Mismatch, match="'r'.*--max-error"):
        approximation("tanh(x) -> clip(x, -1, 1)", 0.3).apply(given)
    slight = approximation("tanh(x) -> clip(2 * sigmoid(2 * x) - 1, -0.999999, 0.999999)", 1e-5)
    assert slight.apply(given).verification.complete


@pytest.mark.parametrize(
    ("clause", "complaint"),
    [
        ("assume close", "close needs the error"),
        ("assume close(0)", "above 0 and below 1"),
        ("assume close(1e-3), close(1e-2)", "only one bound"),
        ("assume rounding(1e-3)", "takes no bound"),
        ("assume close(1e-3), trusted", "isn't tested"),
        ("assume clos(1e-3)", "did you mean 'close'"),
        ("allow grow", "did you mean 'growth'"),
        ("assume growth", "write `allow growth`"),
    ],
)
def test_a_misuse_is_an_error(clause, complaint):
    with pytest.raises(rewritelang.RuleError, match=f"(?s):3:.*{complaint}"):
        rules(f"rule r(x):\n  relu(x) -> x\n  {clause}")


def test_the_new_words_are_still_names():
    text = "pattern allow(close) = -close\nrule r(allow):\n  allow + 0 -> allow\n"
    assert rules(text + "rule s(x):\n  allow(-x) -> x").names == ["s", "r"]


def half_product(body="y = MatMul(x, w)"):
    given = model("(float16[N,128] x) => (float16[N,128] y)", body)
    weight = np.random.default_rng(0).standard_normal((128, 128)).astype(np.float16)
    given.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return given


WIDE = """
rule wide(a: f16, b: f16):
    a @ b -> cast(cast(a, f32) @ cast(b, f32), f16)
    assume rounding
"""


def test_weights_grow_only_on_request():
    held = rules(WIDE).apply(half_product())
    assert not held.counts
    assert "1  wide  the new constants would enlarge the model by 32,768 bytes; `allow" in str(held)
    assert [group.cause for group in rules(WIDE).explain(half_product(), "wide").misses] == [
        "growth"
    ]
    grown = rules(WIDE + "    allow growth").apply(half_product())
    assert op_types(grown) == ["Cast", "MatMul", "Cast"]
    assert grown.held_back == []


def test_a_weight_that_has_to_stay_is_the_reason():
    given = half_product("h = MatMul(x, w) y = Gemm(h, w)")
    (held,) = rules(WIDE).apply(given).held_back
    assert "as other nodes still read the old ones" in held["reason"]


def test_every_refusal_is_counted_with_its_reason():
    given = model(VECTOR, "a = Relu(x) b = Neg(a) c = Relu(b) d = Tanh(c) y = Add(d, c)")
    result = rules("""
        rule longer(x):
            relu(x) -> unsqueeze(x, [0])
        rule twice(x):
            tanh(relu(x)) -> relu(tanh(x))
        rule idle(x):
            -x -> -x
    """).apply(given)
    assert [(held["rule"], held["nodes"]) for held in result.held_back] == [
        ("longer", 2),
        ("twice", 1),
    ]
    assert "is f32[1, N, 8], but" in str(result) and "done twice" in str(result)


def test_a_weight_is_stored_in_half_precision():
    rules = rewritelang.load("std") + rewritelang.parse(
        "rule halve(c: const f32):\n    c -> stored_as(c, f16)\n    assume close(1e-3)"
    )
    source = model("(float[n, 64] x) => (float[n, 64] y)", "y = MatMul(x, w)")
    weight = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    source.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    result = rules.apply(source, max_error=0.01)
    assert result.operators == {"onnx.Cast": 1, "onnx.MatMul": 1}
    assert result.model.ByteSize() < 0.6 * source.ByteSize() and 0 < result.error < 1e-3
    layer = torch.export.export(torch.nn.Linear(64, 64, bias=False), (torch.randn(2, 64),))
    stored = rules.apply(layer, max_error=0.01).model.state_dict
    assert [each.dtype for each in stored.values()] == [torch.float16]


def test_along_takes_no_bare_list():
    rules = rewritelang.parse("rule r(x: f32[2, 2]):\n    abs(x) -> x * along([1.0, 2.0], 0, 2)")
    result = rules.apply(model("(float[2, 2] x) => (float[2, 2] y)", "y = Abs(x)"), verify=False)
    assert not result.counts and "cast([...], dtype)" in str(result)
