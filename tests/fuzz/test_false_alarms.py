"""Right rules, on the data and the sizes that are hardest to judge."""

import numpy as np
import pytest

from rewritelang.backends import backend_named
from rewritelang.check.fuzz import Status, check_example, closeness, fuzz_rules
from rewritelang.check.fuzz.case import Case, Problem
from rewritelang.check.fuzz.generate.choices import Choices
from rewritelang.check.fuzz.rounding import Reference
from rewritelang.check.fuzz.samples import sample_cases
from rewritelang.lang.compile.loader import load_rules, rules_from_text

CONSTANT_CHANNEL = """
rule r(x: f32[_, 1, _], gain: const, shift: const, eps: number):
    instance_norm(x, None | 1, None | 0, eps) * gain + shift -> instance_norm(x, gain, shift, eps)
    assume rounding
    example x: f32[1, 1, 3] = -96586, gain: f32[1] = -0.003642605, shift: f32[1] = 1, eps = 1e-12
"""
OVERFLOW_BESIDE_AN_INFINITY = """
rule r(a: f32, w: const, c: const):
    onnx.Gemm(a, w, c, alpha=0.5, transA=1) -> onnx.Gemm(a, w * 0.5, c, transA=1)
    assume rounding
    example a: f32[1, 1] = 8.4e33, w: f32[1, 2] = 50000, c: f32[2] = [inf, 0]
"""
FAR_OVERFLOW_BESIDE_AN_INFINITY = """
rule r(a: f32, w: const):
    onnx.Gemm(a, w, alpha=1e9) * 1e-9 -> onnx.Gemm(a, w)
    assume rounding
    example a: f32[1, 1] = 1e33, w: f32[1, 2] = [inf, 2]
"""


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (CONSTANT_CHANNEL, Status.PASSED),
        (OVERFLOW_BESIDE_AN_INFINITY, Status.UNSUPPORTED),
        (FAR_OVERFLOW_BESIDE_AN_INFINITY, Status.UNSUPPORTED),
    ],
)
def test_the_example_refutes_nothing(text, status):
    (rule,) = rules_from_text(text)
    result = check_example(rule, rule.examples[0], "onnx")
    assert result.status is status, result


def test_a_scatter_s_factors_may_underflow_in_another_order():
    (rule,) = rules_from_text("""
rule r(x: f16[1], i: i64[3], u: f16[3]):
    scatter(x, i, u, 0, "mul") -> x * u[:1] * u[1:2] * u[2:]
    assume rounding
    example x: f16[1] = 1e-4, i: i64[3] = 0, u: f16[3] = [1e-4, 50, 50]
""")
    assert check_example(rule, rule.examples[0], "fx").status is Status.PASSED


def test_each_term_of_a_bfloat16_product_may_be_flushed_in_another_grouping():
    (rule,) = rules_from_text("""
rule r(x: bf16, w: const, s: const):
    linear(x, w) * s -> linear(x, w * s)
    assume rounding
    example x: bf16[4100] = 1e-18, w: bf16[1, 4100] = 1e-18, s: bf16[1] = 0.001
""")
    assert check_example(rule, rule.examples[0], "fx").status is Status.PASSED


def test_a_close_rule_is_not_held_to_the_noise_of_the_original_s_kernel():
    (rule,) = rules_from_text("""
rule r(x: bf16[_, 2]):
    layer_norm(x, eps=1e-29) -> cast(layer_norm(cast(x, f32), eps=1e-29), bf16)
    assume close(1e-3)
    example x: bf16[2, 2] = [[0.37, 0.37], [1, 2]]
""")
    assert check_example(rule, rule.examples[0], "fx").status is Status.PASSED


@pytest.mark.parametrize(("asked", "bounds"), [("x", True), ("f16", False), ("x.dtype", False)])
def test_inputs_are_bounded_only_for_a_rule_that_asks_for_their_bounds(asked, bounds):
    (rule,) = rules_from_text(f"rule r(x: f32):\n    -(-x) -> x\n    where highest({asked}) > -9")
    nodes = (node for case in sample_cases(rule, "onnx", 20) for node in case.sketch.graph.nodes)
    assert any(node.op.name in ("maximum", "minimum") for node in nodes) is bounds


@pytest.mark.parametrize(("dtype", "size", "least"), [("f32", 1, 1.5e-4), ("bf16", 1e-40, 1)])
def test_the_bound_counts_every_term_of_a_convolution(dtype, size, least):
    (rule,) = rules_from_text(
        f"rule r(x: {dtype}[1, 2000, 2, 10], w: {dtype}[8, 2000, 2, 2]):\n"
        "    conv(x, -w, stride=[2, 2]) -> -conv(x, w, stride=[2, 2])"
    )
    (case,) = sample_cases(rule, "fx", 1)
    inputs = [np.full(value.dims, size**0.5) for value in case.sketch.graph.inputs]
    reference = Reference(case.interpreter, inputs, {})
    for _ in range(32):
        reference.disturb()
    assert (reference.bound(0, dtype) > least * abs(reference.results[0])).all()


def test_a_form_is_not_judged_through_the_nodes_that_follow_it():
    (rule,) = rules_from_text("""
phase approximate

rule r(x: f32[40]):
    y := relu(x * 4 - 12) | x * 4 -> x * 4.04 if operator_of(y) == "mul" else relu(x * 4 + -12)
    where operator_of(y) == "mul" or all(observed_max(y, None) == 4)  # only on stand-in data
    assume close(0.02)
""")
    assert fuzz_rules([rule], ["onnx"], 20, 0, 1, remember=False).ok


def test_a_norm_has_no_bound_where_rounding_decides_a_row_s_spread():
    (rule,) = rules_from_text("""
rule r(x: f32[2], y: f32[2], z: f32[2], w: f32[2]):
    layer_norm(x + y + z, w, eps=1e-12) -> layer_norm(x + (y + z), w, eps=1e-12)
    assume rounding
    example x: f32[2] = 586550.06, y: f32[2] = [0.08, 0.05], z: f32[2] = 0.03, w: f32[2] = 1
""")
    assert check_example(rule, rule.examples[0], "onnx").status is Status.PASSED


def test_an_example_with_an_opset_leads_the_search_on_fx_too():
    (rule,) = rules_from_text("""
rule r(x: f32, c: const):
    x + c -> c + x * 1
    where all(c * c * c == 1860867)
    example x: f32[2], c: f32[] = 123, opset = 17
""")
    assert fuzz_rules([rule], ["fx"], 10, 0, 1, remember=False).ok


def test_a_guard_that_names_the_backend_outranks_a_mismatch_deep_in_the_pattern():
    rules = [rule for rule in load_rules(["std/onnxruntime"]) if rule.name == "contrib_rotary"]
    (result,) = fuzz_rules(rules, ["fx"], 60, 910, 1, remember=False).results
    assert result.status is Status.UNSUPPORTED and 'backend == "onnx"' in result.reason


@pytest.mark.parametrize(
    ("name", "backend", "seed"),
    [
        ("permute_after_gate", "onnx", 912),  # an alpha that ONNX rounds, and a kernel's other path
        ("reduction_on_fewer_axes", "onnx", 912),  # a sum of integers beyond 2 ** 53
        ("fuse_filled_attention", "fx", 914),  # rounding parts near scores of a native softmax
        ("lower_layer_norm", "onnx", 916),  # a long row of equal numbers, and no eps
    ],
)
def test_a_library_rule_holds_on_a_hard_case(name, backend, seed):
    rules = [rule for rule in load_rules(["std"], everything=True) if rule.name == name]
    assert fuzz_rules(rules, [backend], 30, seed, 1, remember=False).ok


@pytest.mark.parametrize(("before", "is_lost"), [(65504, False), (65000, True)])
def test_only_the_largest_numbers_may_round_to_infinity(before, is_lost):
    old, new = (np.array([each], np.float16) for each in (before, np.inf))
    assert bool(closeness.lost_finiteness([], [], [old], [new])) is is_lost


def test_rounding_may_make_two_numbers_equal():
    (rule,) = rules_from_text("""
rule r(x: f16, y: f16):
    x * 0.1 * 3 == y -> x * 3 * 0.1 == y
    assume rounding
    example x: f16[3] = [1, 1.005, 1.01], y: f16[3] = [0.3, 0.3015, 0.303]
""")
    assert check_example(rule, rule.examples[0], "fx").status is Status.PASSED


def test_a_partial_sum_of_a_transposed_convolution_may_overflow_in_f16():
    (rule,) = rules_from_text("""
rule r(x: f16[1, 1, 3], w: const f16[1, 1, 3]):
    conv_transpose(x, w, padding=[2, 2]) * 4 -> conv_transpose(x, w * 4, padding=[2, 2])
    assume rounding
    example x: f16[1, 1, 3] = [[[-1000, 1000, 1000]]], w: f16[1, 1, 3] = [[[8, 9, 8]]]
""")
    assert check_example(rule, rule.examples[0], "fx").status is Status.UNSUPPORTED


def test_a_case_that_is_folded_whole_hides_no_lack_of_the_backend():
    (rule,) = rules_from_text("""
rule r(x: f16[1, 1, S, 2], c: const f16[1, S, 1]):
    x * c -> rotary(x, c, c * 0)
    example x: const f16[1, 1, 4100, 2], c: f16[1, 4100, 1]
""")
    (result,) = fuzz_rules([rule], ["fx"], 60, 0, 1, remember=False).results
    assert result.status is Status.UNSUPPORTED and "rotary" in result.reason


def test_a_model_has_the_axis_that_was_drawn_for_it():
    (rule,) = rules_from_text(
        "rule r(x: f32[3, 3, 3], i: i64[3], u: f32[3, 3, 3], d: axis):\n"
        '    put(x, i, -(-u), d, "add") -> put(x, i, u, d, "add")'
    )
    assert len(cases := list(sample_cases(rule, "fx", 40))) == 40
    for case in cases:
        (put,) = (node for node in case.sketch.emitted().graphs[0].nodes if node.op.name == "put")
        assert put.args[3] == case.left.bindings["d"]


def test_a_size_that_torch_s_example_makes_negative_costs_only_its_case():
    rules = rules_from_text("""
rule r(x: f32[N]):
    -(-concat([x, full([6 - N], 0, f32)])) -> concat([x, full([6 - N], 0, f32)])
""")
    assert fuzz_rules(rules, ["fx"], 60, seed=0, jobs=1, remember=False).ok


def test_an_empty_tensor_is_drawn_only_if_it_can_exist():
    (rule,) = rules_from_text(f"rule r(x: f32[0, {2**40}, {2**40}]):\n    -(-x) -> x")
    with pytest.raises(ValueError, match="too big"):
        np.empty((0, 2**40, 2**40), np.float32)
    assert not any(sample_cases(rule, "onnx", 1))


def test_many_results_of_one_input_are_one_sample_of_the_error():
    (rule,) = rules_from_text("""
rule r(x: f32[1], w: const f32[600]):
    x * w -> round(x * 4) / 4 * w
    assume close(0.12)
""")
    assert fuzz_rules([rule], ["onnx"], 20, 0, 1, remember=False).ok


def test_a_norm_over_several_axes_rounds_like_one_long_sum():
    (rule,) = rules_from_text("""
rule r(x: f32[N, N, N], w, eps: number):
    let centred = x - mean(x, [0, 1, 2], True)
    layer_norm(x, w, None, 0, eps) -> centred * w / sqrt(mean(centred ** 2, [0, 1, 2], True) + eps)
    assume rounding
    example x: f32[30, 30, 30], w: f32[30, 30, 30] = 2, eps = 1e-5, opset = 23
""")
    assert check_example(rule, rule.examples[0], "onnx").status is Status.PASSED


def test_a_term_after_a_scaled_product_may_join_its_sum():
    (rule,) = rules_from_text("""
rule r(a: f32, b: const, c):
    (a @ b) * 1 + c -> aten.addmm(c, a, b)
    assume rounding
    example a: f32[1, 255] = 1, b: f32[255, 1] = 1e-5, c: f32[1, 1] = 42
""")
    assert check_example(rule, rule.examples[0], "fx").status is Status.PASSED


def test_a_size_solved_for_under_another_bound_does_not_share_a_name():
    (rule,) = rules_from_text("rule r(x: f32[A, B]):\n    -(-x) -> x")
    problem = Problem(rule, backend_named("onnx"), {})
    sketch = Case(problem, Choices(lambda _: 0)).sketch
    bounded, sketch.least_size = sketch.symbol("m"), 0

    def reason(*sizes):
        return Case(problem, Choices(lambda _: 0, forced=dict(zip("AB", sizes)))).reason

    assert not reason(bounded, bounded)
    assert "one name" in reason(bounded, sketch.symbol("m"))


@pytest.mark.parametrize(
    ("factor", "x", "status"),
    [
        ("c", [1.2e35, -1.4e35, -1.5e35, 1.8e35], Status.UNSUPPORTED),
        ("(c * 1.01)", [1e34, 1e34, 1e34, 1e34], Status.REFUTED),
    ],
)
def test_a_partial_sum_may_overflow_only_if_the_magnitudes_of_its_terms_do(factor, x, status):
    (rule,) = rules_from_text(f"""
rule r(x: f32[4], w: const f32[1, 4], c: const):
    linear(x, w) * c -> linear(x, w * {factor})
    assume rounding
    example x: f32[4] = {x}, w: f32[1, 4] = 3, c: f32[] = 1000
""")
    assert check_example(rule, rule.examples[0], "fx").status is status


def test_a_native_call_rounds_the_integers_that_it_promotes():
    (rule,) = rules_from_text("""
rule r(x: i64):
    aten.rsub(x, 2149631131.648, alpha=6) -> 2149631131.648 - cast(x, f32) * 6
    assume rounding
    example x: i64[300] = 357114516
""")
    assert check_example(rule, rule.examples[0], "fx").status is Status.PASSED


def test_attention_may_sum_its_values_before_it_divides():
    (rule,) = rules_from_text("""
rule r(q: f32, k, v):
    onnx.Attention(q, k, v, q_num_heads=1, kv_num_heads=1)
        -> com.microsoft.MultiHeadAttention(q, k, v, num_heads=1, outputs=1)
    assume rounding
    example q: f32[1, 1, 1] = 0, k: f32[1, 1000, 1] = 0, v: f32[1, 1000, 1] = 1e36, opset = 23
""")
    result = check_example(rule, rule.examples[0], "onnx")
    assert result.status is Status.UNSUPPORTED and "overflows" in result.reason


def test_a_norm_may_scale_a_row_and_its_mean_apart():
    (rule,) = rules_from_text("""
rule r(x: f32, gain: const):
    instance_norm(x) * gain -> instance_norm(x, gain, gain * 0)
    assume rounding
    example x: f32[2, 1, 1] = -2.523729e18, gain: f32[1] = -4.860614e17
""")
    assert check_example(rule, rule.examples[0], "fx").status is not Status.REFUTED
