"""A change in rounding is kept away from quantizers, which would magnify it."""

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed

import rewritelang
from rewritelang.ir import Node
from rewritelang.ir.op import Op, Param, same_shape
from rewritelang.rewrite.quantizers import is_approximated
from tests.models import model, rules
from tests.onnx_backend.helpers import floats, run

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
        ("d = Div(x, three) y = Atan(d)", 0),
        ("d = Div(x, three) y = Atanh(d)", 1),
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


def written_through_a_view(x):
    buffer = torch.zeros_like(x)
    buffer[:, :2] = x[:, :2] / 3
    return torch.fake_quantize_per_tensor_affine(buffer, 0.1, 0, 0, 255)


def faked_per_channel(x):
    steps, zeros = torch.full((3,), 0.1), torch.zeros(3, dtype=torch.int32)
    return torch.ops.quantized_decomposed.fake_quant_per_channel(x / 3, steps, zeros, 1, 0, 255)


def phase(x):
    return torch.atan2(x / 3, x)


@pytest.mark.parametrize("function", [written_through_a_view, faked_per_channel, phase])
def test_less_obvious_ways_to_a_quantizer(function):
    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    result = ROUNDING.apply(torch.export.export(Module(), (torch.ones(2, 3),)), verify=False)
    assert (result.counts, result.held_for_quantizers) == ({}, {"r": 1})


def test_a_quantizer_of_weights_holds_nothing_back_in_a_branch():
    body = f"{quantized('three', 'w')} d = {branch('b = Div(x, three)')} y = Mul(d, w)"
    assert ROUNDING.apply(model("(float[N,3] x, bool any) => (float[N,3] y)", body, THIRD)).counts


@pytest.mark.parametrize(
    "body",
    [
        "k = Tanh(w) d = Add(x, k)",
        "k = MatMul(w, w) d = Add(x, k)",
        "s = Shape(x) e = Expand(three, s) d = Pow(x, e)",
    ],
)
def test_folds_and_exact_rules_keep_every_bit_ahead_of_a_quantizer(body):
    weights = ", ".join(map(str, floats(31 * 31)))
    graph = model(
        "(float[N,31] x) => (float[N,31] y, float[N,31] d)",
        f"{body} {quantized('d', 'y')}",
        f"{THIRD}, float[31,31] w = {{{weights}}}",
    )
    result, x = rewritelang.load("std").apply(graph, verify=False), floats(31, 31)
    np.testing.assert_array_equal(run(result.model, x)[1], run(graph, x)[1])


def test_sizes_are_followed_through_quantized_operators():
    graph = model(
        "(uint8[2,3] x, uint8[4,3] w) => (int64[2] y)",
        """a = com.microsoft.QLinearAdd(x, step, zero, x, step, zero, step, zero)
        b = com.microsoft.QLinearSoftmax<opset = 13>(a, step, zero, step, zero)
        c = com.microsoft.QGemm<transB = 1>(b, step, zero, w, step, zero, , step, zero)
        y = Shape(c)""",
        f"{THIRD}, uint8 zero = {{0}}",
    )
    graph.opset_import.add(domain="com.microsoft", version=1)
    result = ROUNDING.apply(graph)
    assert "onnx.Shape" not in result.operators


def test_an_approximated_function_keeps_its_layout():
    body = f"t = Transpose(x) u = Softplus(t) d = Transpose(u) {quantized('d', 'y')}"
    result = rewritelang.load("std").apply(model(VECTOR, body, THIRD))
    assert result.held_for_quantizers == {"permute_after_unary": 1}


def test_an_operator_without_traits_counts_as_an_approximation():
    node = Node("new", [], [])
    node.op = Op("new", "", (Param("x"),), same_shape, np.tan, elementwise=True)
    assert is_approximated(node)


def test_a_custom_operator_may_sound_like_a_quantizer():
    graph = model(VECTOR, "d = Div(x, three) y = my.QuantizeRows(d)", THIRD)
    graph.opset_import.add(domain="my", version=1)
    assert ROUNDING.apply(graph, verify=False).held_for_quantizers == {"r": 1}
