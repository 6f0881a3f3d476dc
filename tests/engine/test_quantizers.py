"""A change in rounding is kept away from quantizers, which would magnify it."""

import numpy as np
import pytest
import torch

import rewritelang
from tests.models import model, rules

VECTOR = "(float[N,3] x) => (float[N,3] y)"
THIRD = "float three = {3}, float step = {0.1}, bool yes = {1}"
ROUNDING = rules("rule r(x: float):\n  x / 3 -> x * (1 / 3)\n  assume rounding")


def quantized(x, y):
    return f"{y}_q = QuantizeLinear({x}, step) {y} = DequantizeLinear({y}_q, step)"


def branch(body):
    return f"If(any) <then_branch = t () => (float[N,3] b) {{ {body} }}, else_branch = {ELSE}>"


ELSE = "e () => (float[N,3] c) { c = Neg(x) }"


@pytest.mark.parametrize(
    ("body", "fired"),
    [
        (f"d = Div(x, three) t = Tanh(d) {quantized('t', 'y')}", 0),
        (f"{quantized('x', 'q')} y = Div(q, three)", 1),
        (f"d = Div(x, three) {quantized('x', 'q')} y = Add(d, q)", 1),
        ("d = Div(x, three) q, s, z = DynamicQuantizeLinear(d) y = DequantizeLinear(q, s, z)", 0),
        # The copy that is kept is the one that no quantizer read.
        (f"d = Div(x, three) e = Div(x, three) {quantized('e', 'q')} y = Add(d, q)", 0),
        (f"d = Div(x, three) y = {branch(quantized('d', 'b'))}", 0),
        (f"d = {branch('b = Div(x, three)')} {quantized('d', 'y')}", 0),
    ],
)
def test_rounding_changes_only_where_no_quantizer_follows(body, fired):
    graph = model("(float[N,3] x, bool any) => (float[N,3] y)", body, THIRD)
    result = ROUNDING.apply(graph)
    assert (result.counts.get("r", 0), result.held_for_quantizers.get("r", 0)) == (fired, 1 - fired)
    assert ROUNDING.apply(graph, allow_quantization_noise=True).counts == {"r": 1}


def test_an_exact_rule_fires_and_its_result_is_guarded_too():
    exact = rules("rule split(x: float):\n  -(x / 3) -> -x / 3")
    graph = model(VECTOR, f"d = Div(x, three) n = Neg(d) {quantized('n', 'y')}", THIRD)
    result = (exact + ROUNDING).apply(graph)
    assert (result.counts, result.held_for_quantizers) == ({"split": 1}, {"r": 1})
    assert "--allow-quantization-noise" in str(result)


def test_the_outputs_of_a_quantized_model_stay_as_they_were():
    graph = model(VECTOR, f"d = Div(x, three) {quantized('d', 'y')}", THIRD)
    halfway = (np.arange(150, dtype=np.float32).reshape(50, 3) + 0.5) * np.float32(0.3)
    for allowed in (False, True):
        result = ROUNDING.apply(graph, inputs={"x": halfway}, allow_quantization_noise=allowed)
        assert any(run.deviation for run in result.verification.runs) == allowed


def test_quantized_weights_hold_nothing_back():
    body = "d = Div(x, three) w = DequantizeLinear(q, step) y = Mul(d, w)"
    assert ROUNDING.apply(model(VECTOR, body, f"{THIRD}, int8[3] q = {{1, 2, 3}}")).counts


def test_torch_has_quantizers_too():
    class Faked(torch.nn.Module):
        def forward(self, x):
            return torch.fake_quantize_per_tensor_affine(x / 3, 0.1, 0, 0, 255) / 3

    result = ROUNDING.apply(torch.export.export(Faked(), (torch.ones(2, 3),)))
    assert (result.counts, result.held_for_quantizers) == ({"r": 1}, {"r": 1})


def test_explain_names_the_quantizer():
    graph = model(VECTOR, f"d = Div(x, three) {quantized('d', 'y')}", THIRD)
    assert "quantizer" in str(ROUNDING.explain(graph, "r"))


def test_no_opset_is_suggested_that_would_not_help():
    fuse = rewritelang.parse("rule r(x: float):\n  x / 3 -> gelu(x)\n  assume rounding")
    graph = model(VECTOR, f"d = Div(x, three) {quantized('d', 'y')}", THIRD)
    assert fuse.apply(graph).wanted_opsets == {}
