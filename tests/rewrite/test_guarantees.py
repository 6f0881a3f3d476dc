"""What the engine keeps, whatever a rule asks for."""

import numpy as np
import onnx
import pytest

import rewritelang
from rewritelang.rewrite.run import RewriteLoop
from tests.models import model, op_types, rules

VECTOR = "(float[N,3] x) => (float[N,3] y)"
NOTHING = "rule never(x):\n  sin(sin(sin(x))) -> x"


@pytest.mark.parametrize(
    "replacement", ["cast(x, f64)", "sum(x, [0], True)", "x[:2]", "gelu(x)", "y", "abs(y)", '"x"']
)
def test_a_replacement_of_another_type_or_beyond_the_opset_is_refused(replacement):
    result = rules(f"rule r(x):\n  y := -x -> {replacement}").apply(model(VECTOR, "y = Neg(x)"))
    assert result.counts == {}


def test_the_opset_that_would_help_is_named():
    result = rules("rule r(x):\n  -x -> gelu(x)").apply(model(VECTOR, "y = Neg(x)"))
    assert result.wanted_opsets == {("r", 20): 1}


def test_costly_work_is_not_duplicated_until_the_other_reader_goes():
    fuse = "rule fuse(a, b, c):\n  a @ b + c -> addmm(c, a, b)\n  assume rounding\n"
    drop = "rule drop(x, y):\n  where(True, x, y) -> x\n"
    graph = model(
        "(float[3,3] x) => (float[3,3] y)",
        "m = MatMul(x, x) a = Add(m, x) y = Where(yes, a, m)",
        "bool yes = {1}",
    )
    assert rules(fuse).apply(graph).counts == {}
    assert op_types(rules(fuse + drop).apply(graph)) == ["Gemm"]


def test_a_shared_weight_is_not_copied():
    scale = rules("rule r(x, w: const, c: number):\n  x @ w * c -> x @ (w * c)\n  assume rounding")
    for second, count in (("MatMul(m, w)", 0), ("Neg(m)", 1)):
        graph = model(
            "(float[N,64] x) => (float[N,64] y)",
            f"p = MatMul(x, w) m = Mul(p, c) y = {second}",
            "float c = {0.5}",
        )
        weight = np.random.default_rng(0).standard_normal((64, 64), np.float32)
        graph.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
        assert sum(scale.apply(graph).counts.values()) == count


def test_rules_that_undo_each_other_are_named():
    text = "rule there(x):\n  x + x -> x * 2\nrule back(x):\n  x * 2 -> x + x\n"
    with pytest.raises(RewriteLoop) as caught:
        rules(text).apply(model(VECTOR, "y = Add(x, x)"))
    assert caught.value.rules == ["back", "there"]
    assert op_types(rules(text + "  phase lower").apply(model(VECTOR, "y = Neg(x)"))) == ["Neg"]


@pytest.mark.parametrize("replacement", ["relu(-x)", "relu(x + 1) + relu(x + 2)"])
def test_a_rule_that_feeds_itself_is_stopped(replacement):
    growing = rules(f"rule grow(x):\n  relu(x) -> {replacement}")
    with pytest.raises(RewriteLoop, match="'grow' feeds itself.*its result fails"):
        growing.apply(model(VECTOR, "y = Relu(x)"), verify=False)


def test_a_rule_that_changes_nothing_does_not_count():
    assert rules("rule r(x):\n  -x -> -x").apply(model(VECTOR, "y = Neg(x)")).counts == {}


def test_clean_up_needs_no_rule():
    body = "dead = Exp(x) k = Add(c, c) a = Mul(x, k) j = Add(d, d) b = Mul(x, j) y = Sub(a, b)"
    result = rules(NOTHING).apply(model(VECTOR, body, "float c = {2}, float d = {2}"))
    assert op_types(result) == ["Mul", "Sub"]
    assert len(result.model.graph.initializer) == 1


def test_sizes_are_followed_through_shape_tensors():
    body = """s = Shape(x) n = Gather(s, zero) m = Mul(n, three) f = Reshape(x, m)
              t = Shape(f) k = Div(t, three) back = Concat<axis=0>(k, three) y = Reshape(f, back)"""
    graph = model(
        "(float[N,3] x) => (float[N,3] y)", body, "int64[1] zero = {0}, int64[1] three = {3}"
    )
    assert op_types(rewritelang.load("std").apply(graph)) == ["Identity"]


def test_long_chains_need_no_recursion():
    steps = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(3000))
    graph = model("(float[N] v0) => (float[N] y)", f"{steps} y = Abs(v3000)")
    assert op_types(rules("rule r(x):\n  -(-x) -> x").apply(graph, verify=False)) == ["Abs"]


def test_a_change_behind_the_sweep_reaches_nodes_that_it_has_passed():
    # `pair` fires at the last node, and its other root lies two levels above the `Tanh`.
    both = rules("""
        rule pair(x):
            abs(x), relu(x) -> abs(x), erf(x)
            assume trusted

        rule deep(x):
            tanh(sin(cos(erf(x)))) -> x
            assume trusted
    """)
    graph = model(
        "(float[N] x) => (float[N] y, float[N] z)",
        "r = Relu(x) c = Cos(r) s = Sin(c) y = Tanh(s) z = Abs(x)",
    )
    assert both.apply(graph, verify=False).counts == {"pair": 1, "deep": 1}


@pytest.mark.parametrize(("opset", "fires"), [(18, False), (22, True)])
def test_a_pool_s_size_is_unknown_where_onnx_and_the_runtime_differ(opset, fires):
    pool = "AveragePool <ceil_mode = 1, kernel_shape = [2], pads = [1, 1], strides = [2]>"
    body = f"p = {pool} (x) y = ReduceMean <keepdims = 0> (p, last)"
    graph = model("(float[N,3,1] x) => (float[N,3] y)", body, "int64[1] last = {2}", opset=opset)
    result = rewritelang.load("std").apply(graph)
    assert ("drop_reduction" in result.counts) == fires
    onnx.checker.check_model(result.model, full_check=True)
