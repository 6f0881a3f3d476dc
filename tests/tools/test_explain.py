import json

import pytest
import torch

import rewritelang
from rewritelang.errors import InputError
from rewritelang.lang.compile.loader import rules_from_text
from rewritelang.tools.explain import explain
from tests import models
from tests.tools.models import fx_norm, onnx_norm, opened

NORM = """\
rule mine(x: float[..., D], w: const, eps: number):
    w * (x * rsqrt(mean(x ** 2, -1, True) + eps)) -> rms_norm(x, w, -1, eps)
    where eps > 0
    assume rounding
"""
VECTOR = "(float[2] x) => (float[2] y)"


def explained(backend, text):
    return explain(backend, rules_from_text(text, "my.rw"), "mine")


def nearest(backend, text):
    result = explained(backend, text)
    assert result.fired == 0
    group = result.misses[0]
    return group.cause, group.at.text, group.findings[0].message


@pytest.mark.parametrize(
    ("right", "wrong", "cause", "part", "says"),
    [
        ("** 2", "** 3", "constant", "3", "has 2 here, not 3 (off by 1)"),
        ("** 2", "** 2.0001", "constant", "2.0001", "(off by 0.0001); write 2, or ~2"),
        ("** 2", "** sqrt(9)", "constant", "sqrt(9)", "has 2 here, not 3"),
        ("mean(", "sum(", "operator", "sum(x ** 2, -1, True)", "mean (onnx.ReduceMean)"),
        ("-1, True", "0, True", "parameter", "0", "has [1] here, not 0"),
        (", True", "", "parameter", "mean(x ** 2, -1)", "keepdim=True"),
        ("x: float", "x: f16", "type", "x: f16[..., D]", "f32[batch, 4] as an input"),
        ("(x ** 2", "(w ** 2", "type", "w: const", "f32[batch, 4] as an input"),
        ("eps > 0", "eps > 0 and D > 8", "guard", "D > 8", "false, where D is 4"),
        ("eps > 0", "x.shape[0] > 1", "unknown", "x.shape[0] > 1", "x is f32[batch, 4]"),
        ("eps > 0", "opset > 20", "guard", "opset > 20", "opset is 18"),
        ("eps > 0", "True", "opset", "rms_norm(x, w, -1, eps)", "opset 23, and the model has 18"),
        ("rms_norm(x, w, -1, eps)", "sum(x, 0)", "replacement", "sum(x, 0)", "is f32[4], but"),
    ],
)
def test_the_nearest_miss_points_at_the_mistake(right, wrong, cause, part, says):
    found = nearest(onnx_norm(), NORM.replace(right, wrong))
    assert found[:2] == (cause, part) and says in found[2]


def test_the_terminal_shows_file_line_and_caret_on_fx():
    result = explained(fx_norm(), NORM.replace("** 2", "** 3"))
    assert (
        "my.rw:2:30: another constant at 1 node\n"
        "        w * (x * rsqrt(mean(x ** 3, -1, True) + eps)) -> rms_norm(x, w, -1, eps)\n"
        "                                 ^\n"
        "  the graph has 2 here, not 3 (off by 1)\n"
    ) in str(result)
    assert json.loads(json.dumps(result.to_json()))["misses"][0]["at"]["line"] == 2


def test_a_rule_that_fired_says_how_often():
    result = explained(fx_norm(), NORM)
    assert (result.fired, result.misses) == (1, [])


def test_misses_with_one_cause_are_grouped():
    body = "a = Mul(two, x) b = Mul(a, two) c = Mul(b, one) y = Mul(c, x)"
    backend = opened(VECTOR, body, weights="<float two = {2}, float one = {1}>")
    result = explained(backend, "rule mine(x):\n    x * 1 -> x")
    (group,) = result.misses
    assert (result.fired, group.count) == (1, 3)
    assert (group.findings[0].count, group.findings[0].first.node) == (2, "a")


def test_a_variable_that_stands_for_two_values():
    backend = opened(VECTOR, "a = Relu(x) y = Sub(a, x)")
    assert nearest(backend, "rule mine(v):\n    v - v -> 0")[0] == "different"


def test_another_reader():
    signature = "(float[2, 2] x) => (float[2, 2] y, float[2, 2] p)"
    backend = opened(signature, "p = MatMul(x, x) y = Add(p, x)")
    cause, part, says = nearest(backend, "rule mine(a, b, c):\n    a @ b + c -> addmm(c, a, b)")
    assert (cause, part) == ("reader", "a @ b") and "is an output" in says


def test_an_earlier_rule_that_took_the_site():
    mine = "rule mine(x):\n    relu(abs(x)) -> abs(x)\n"
    inner = "rule thief(x):\n    abs(x) -> maximum(x, -x)\n    phase first\n"
    cause, _, says = nearest(opened(VECTOR, "a = Abs(x) y = Relu(a)"), mine + inner)
    assert cause == "taken" and "'thief' (my.rw:3:6)" in says and "phase, first" in says


def test_a_site_that_one_rule_made_and_another_took():
    rules = """\
rule mine(x):
    relu(relu(x)) -> relu(x)
rule maker(x):
    maximum(x, 0) -> relu(x)
rule thief(x):
    relu(relu(x)) -> clip(x, 0)
    priority 1
"""
    backend = opened(VECTOR, "a = Max(x, zero) y = Relu(a)", weights="<float zero = {0}>")
    cause, _, says = nearest(backend, rules)
    assert cause == "taken" and "'thief'" in says


def test_a_miss_is_told_even_if_another_rule_then_removes_the_site():
    other = "rule other(x, c):\n    x ** c -> x\n    phase first\n"
    assert nearest(onnx_norm(), NORM.replace("** 2", "** 3") + other)[:2] == ("constant", "3")


def test_a_rule_with_nowhere_to_start_and_a_misspelt_name():
    assert "has no gelu" in nearest(onnx_norm(), "rule mine(x):\n    gelu(x) -> x")[2]
    with pytest.raises(InputError, match="did you mean 'mine'"):
        explain(onnx_norm(), rules_from_text(NORM), "mien")


def test_an_absent_operator_is_traced_to_the_opset_that_would_let_it_be_written():
    rules = rewritelang.parse(
        "rule fuse(x):\n  x * tanh(softplus(x)) -> mish(x)\nrule mine(x):\n  mish(x) -> x"
    )
    model = models.model(VECTOR, "s = Softplus(x) t = Tanh(s) y = Mul(x, t)", opset=14)
    assert "'fuse' would write it from opset 18" in str(rules.explain(model, "mine"))


@pytest.mark.parametrize(
    ("pattern", "says"),
    [
        ("x * 2", 'it has operator.mul, which only call("operator.mul", ...) matches'),
        ('call("ReLU", x)', "it has torch.relu, which relu(...) matches"),
    ],
)
def test_an_absent_operator_leads_to_its_namesakes_and_to_missing_types(pattern, says):
    traced = torch.fx.symbolic_trace(lambda x: torch.relu(x) * 2)
    rules = rewritelang.parse(f"rule mine(x):\n  {pattern} -> x")
    text = str(rules.explain(traced, "mine"))
    assert says in text and "Pass example_inputs" in text
    assert not rules.explain(traced, "mine", example_inputs=(torch.ones(2),)).note


def test_another_grouping_is_pointed_out():
    exact = NORM.replace("    assume rounding\n", "")
    assert not explained(onnx_norm(), exact.replace("** 2", "** 3")).note
    regrouped = exact.replace("w * (x * rsqrt", "w * x * (rsqrt")
    assert "`assume rounding` matches any grouping" in str(explained(onnx_norm(), regrouped))


def test_a_left_out_operand_in_arithmetic_is_named():
    text = "rule mine(x, b = None):\n  layer_norm(x, _, b) -> x + b"
    body = "y = LayerNormalization(x, x)"
    missed = rewritelang.parse(text).explain(models.model(VECTOR, body), "mine")
    assert "add is given None; declare another default" in str(missed)


NEGATIONS = "a = Neg(x) b = Neg(a) y = Relu(b)"


@pytest.mark.parametrize("body", [NEGATIONS, "s = Sigmoid(x) " + NEGATIONS.replace("(x)", "(s)")])
def test_the_rest_of_a_pattern_is_found_under_another_operator(body):
    found = nearest(opened(VECTOR, body), "rule mine(x):\n  sigmoid(-(-x)) -> sigmoid(x)")
    assert found == ("operator", "sigmoid(-(-x))", "`-(-x)` matches, but it feeds relu")


def test_an_inner_part_that_nearly_matches_is_shown_beside_what_is_absent():
    backend = opened(VECTOR, "a = Mul(x, two) b = Neg(a) y = Relu(b)", weights="<float two = {2}>")
    result = explained(backend, "rule mine(x):\n  sigmoid(-(x * 3)) -> x")
    assert [group.cause for group in result.misses] == ["constant", "absent"]
    assert "has 2 here, not 3" in str(result) and "has no sigmoid" in str(result)


@pytest.mark.parametrize(
    "rule",
    [
        "rule mine(x: float):\n  softmax(x, -1) -> x",
        "rule mine(x: tensor[_]):\n  softmax(x, -1) -> x",
        "rule mine(x, d: axis):\n  softmax(x, d) -> x",
        "rule mine(x):\n  softmax(x, -1) -> x\n  where x.rank == 1",
    ],
)
def test_an_unknown_type_is_traced_to_where_it_was_lost(rule):
    model = models.model(VECTOR, "a = my.Op(x) b = Neg(a) c = Softmax(b) y = my.Op(c)")
    text = str(rewritelang.parse(rule).explain(model, "mine"))
    assert "dtype and rank are unknown here, as is the type of the result of my.Op" in text
    assert "nothing to compare" not in text


@pytest.mark.parametrize("pattern", ["each relu(xs)", "concat([each relu(xs)]), abs(_)"])
def test_a_root_without_a_partner(pattern):
    backend = opened(VECTOR, "a = Relu(x) y = Concat<axis=0>(a)")
    cause, part, _ = nearest(backend, f"rule mine(xs: each):\n  {pattern} -> xs")
    assert (cause, part) == ("alone", pattern.split(", ")[-1])


def test_the_item_that_does_not_fit_is_pointed_at():
    signature = "(float[2] x) => (float[6] y)"
    backend = opened(signature, "a = Relu(x) b = Abs(x) y = Concat<axis=0>(a, a, b)")
    rule = "rule mine(xs: each):\n  concat([each relu(xs)]) -> relu(concat(xs))"
    assert nearest(backend, rule) == ("operator", "relu(xs)", "the graph has abs (onnx.Abs) here")
