"""Lowering to a target: what is left is judged on the written model, by other code."""

import onnx
import pytest
import torch

import rewritelang
from rewritelang import InputError, RuleError, TargetMissed
from tests.fx_backend.helpers import Model, exported
from tests.models import model, op_types, rules

STD = rewritelang.load("std")
BASIC = "Add Sub Mul Div Neg Sqrt Exp Tanh ReduceMean MatMul Reshape Transpose Slice Gather Cast"


def target(operators=BASIC, *lines):
    names = ", ".join(f"onnx.{name}" for name in operators.split())
    return STD + rules("\n    ".join(["target chip:", f"operators {names}", *lines]))


def lowered(before, operators=BASIC, *lines, **options):
    result = target(operators, *lines).apply(before, target="chip", **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert {node.op_type for node in result.model.graph.node} <= set(operators.split())
    return result


def types_in(proto):
    graph = onnx.shape_inference.infer_shapes(proto, strict_mode=True).graph
    return [each.type.tensor_type for each in (*graph.input, *graph.value_info, *graph.output)]


def unary(op_type, opset=20):
    return model("(float[2,4] x) => (float[2,4] y)", f"y = {op_type}(x)", opset=opset)


def test_a_chain_of_lowerings_ends_in_an_older_opset():
    result = lowered(unary("Gelu"), BASIC, "opset 11")
    assert result.verification.complete
    assert {"lower_gelu", "erf_as_tanh"} <= result.counts.keys()
    assert (result.model.opset_import[0].version, result.model.ir_version) == (11, 6)


@pytest.mark.parametrize(
    "operators, wanted", [("Max Where Less", ["Max"]), ("Where Less", ["Less", "Where"])]
)
def test_the_cheapest_alternative_that_the_target_has_is_taken(operators, wanted):
    assert op_types(lowered(unary("Relu"), operators)) == wanted


def test_an_exact_chain_is_taken_before_a_shorter_approximation():
    assert "Exp" in op_types(lowered(unary("Sigmoid")))


def test_what_the_target_has_is_not_lowered_and_nothing_else_is_fused():
    before = model("(float[4] x) => (float[4] y)", "s = Sigmoid(x) y = Mul(x, s)", opset=24)
    assert op_types(STD.apply(before)) == ["Swish"]
    assert op_types(lowered(before, "Sigmoid Mul Exp Add Div Neg")) == ["Sigmoid", "Mul"]


def test_a_users_rule_goes_before_the_librarys_and_is_lowered_in_turn():
    own = rules("""
        rule own_abs(x: float):
            abs(x) -> sqrt(x ** 2)
            assume trusted
    """)
    result = (target(f"{BASIC} Max") + own).apply(unary("Abs"), target="chip")
    assert op_types(result) == ["Mul", "Sqrt"]


def test_a_declared_operator_is_lowered_by_its_meaning():
    declared = rules("operator my.Twice(x: float) = x + x")
    before = model("(float[4] x) => (float[4] y)", "y = my.Twice(x)")
    assert op_types((target() + declared).apply(before, target="chip")) == ["Add"]


def test_high_ranks_are_lowered():
    before = model(
        "(float[2,4,6,6] x, float[2,1,3] b) => (float[2,16,3,3] y)",
        "r = Reshape(x, split) t = Transpose<perm=[0,5,1,3,2,4]>(r) u = Unsqueeze(b, axes)"
        " s = Add(t, u) e = Exp(s) y = Reshape(e, joined)",
        "int64[6] split = {2,4,3,2,3,2}, int64[4] joined = {2,16,3,3}, int64[2] axes = {1,2}",
    )
    result = lowered(before, BASIC, "rank 4")
    assert result.verification.complete
    assert max(len(each.shape.dim) for each in types_in(result.model)) == 4


def test_indices_are_narrowed_though_their_range_is_unknown():
    before = model(
        "(int32[3] ids) => (float[3] y)",
        "w = Cast<to=7>(ids) m = Mul(w, w) i = Sub(m, m2) y = Gather(table, i)",
        "float[3] table = {1, 2, 3}, int64[3] m2 = {0, 1, 2}",
    )
    result = lowered(before, BASIC, "dtypes f32, i32", inputs={"ids": [1, 1, 2]})
    assert result.verification.complete
    assert onnx.TensorProto.INT64 not in [each.elem_type for each in types_in(result.model)]


def test_the_border_takes_the_targets_dtypes():
    before = model(
        "(int64[3] ids, double[3] x) => (double[3] y, int64 best)",
        "t = Gather(x, ids) y = Exp(t) best = ArgMax<keepdims=0>(t)",
    )
    result = lowered(before, f"{BASIC} ReduceMax Less Where", "dtypes f32, i32, bool")
    assert result.verification.complete
    border = (*result.model.graph.input, *result.model.graph.output)
    assert [each.type.tensor_type.elem_type for each in border] == [6, 1, 1, 6]
    with pytest.raises(InputError, match="'ids' has numbers that i32 can't hold"):
        lowered(before, BASIC, "dtypes f32, i32", inputs={"ids": [2**40] * 3, "x": [1.0] * 3})


def test_an_output_is_copied_by_what_the_target_has():
    before = model("(float[3] x) => (float[3] y, float[3] z)", "y = Identity(x) z = Identity(y)")
    assert op_types(lowered(before, "Reshape")) == ["Reshape"] * 2


def test_integers_that_may_not_fit_are_left():
    body = "w = Cast<to=7>(x) [sq] m = Mul(w, w) d = Div(m, w) y = Cast<to=1>(d)"
    before = model("(int32[3] x) => (float[3] y)", body)
    with pytest.raises(TargetMissed, match=r"i64: 4 nodes, first sq .*\n.*known to fit 32 bits"):
        lowered(before, BASIC, "dtypes f32, i32")


def test_what_is_left_is_grouped_with_its_cause_and_a_remedy():
    before = model(
        "(float[N,4] x) => (float[N,4] y)", "a = Log(x) b = Log(a) y = Sigmoid(b)", opset=13
    )
    with pytest.raises(TargetMissed) as missed:
        lowered(before, "Add Mul Div Neg", "static")
    sizes, log, sigmoid = missed.value.left
    assert sizes.help == "add --size N=N"
    assert (log.what, log.count, log.why) == (
        "onnx.Log",
        2,
        "its lowerings need onnx.Sqrt",
    )
    assert sigmoid.why == "its lowerings need onnx.Exp, or onnx.Tanh"
    fit = target("Add Mul Div Neg", "static").fit(before, "chip")
    assert (fit.outside, fit.left) == ({"onnx.Log": 2, "onnx.Sigmoid": 1}, missed.value.left)


def test_neutral_names_serve_a_program():
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.GELU())
    program = exported(Model(lambda m, x: m.layers(x.float()), layers=layers), torch.randn(3, 4))
    text = "target chip:\n  operators add, sub, mul, div, sqrt, tanh, mean, matmul\n  static"
    result = (STD + rules(text)).apply(program, target="chip", shapes={"x": [2, 4]})
    assert result.verification.complete
    called = {
        node.target._opname for node in result.model.graph.nodes if node.op == "call_function"
    }
    assert called == {"add", "sub", "mul", "div", "sqrt", "tanh", "mean", "matmul"}


def test_a_target_for_the_other_framework_is_refused_at_once():
    with pytest.raises(InputError, match="only another framework's operators"):
        STD.apply(unary("Relu"), target="core_aten")


def test_core_aten_is_what_torch_tags_as_core():
    from torch._export.verifier import Verifier

    def function(m, x):
        return torch.nn.functional.silu(m.layer(x).t().contiguous()).flatten().diff()

    program = exported(
        Model(function, layer=torch.nn.Linear(4, 4)), torch.randn(3, 4), dynamic=False
    )
    result = STD.apply(program, target="core_aten")
    assert result.verification.complete
    Verifier().check(result.model)
    calls = [node.target for node in result.model.graph.nodes if node.op == "call_function"]
    assert calls and all(torch.Tag.core in each.tags for each in calls)


def test_legalizing_rules_wait_for_a_target():
    assert not rewritelang.load("std/legalize").apply(unary("Relu")).counts


@pytest.mark.parametrize(
    "line, message",
    [
        ("opsets 13", "2:3: a target has no setting 'opsets'; did you mean 'opset'"),
        ("opset", "'opset' takes one whole number"),
        ("rank 0", "from 1 up"),
        ("operators Add", "for ONNX's write onnx.Add"),
        ("operators sofmax", "did you mean 'softmax'"),
        ("dtypes float32", "there is no dtype 'float32'"),
        ("static 1", "stands alone"),
        ("rank 4\n  rank 5", "given twice"),
        ("operators onnx.Add onnx.Mul", "expected"),
    ],
)
def test_a_mistake_in_a_target_is_an_error_at_its_place(line, message):
    with pytest.raises(RuleError, match=message):
        rules(f"target chip:\n  {line}")


def test_unknown_names_get_the_nearest():
    with pytest.raises(InputError, match="no target 'chp'; did you mean 'chip'"):
        target().apply(unary("Relu"), target="chp")
    with pytest.raises(RuleError, match="no native operator 'onnx.Loge'; did you mean 'Log'"):
        lowered(unary("Log"), "Loge")


def test_the_new_words_are_still_names():
    old = rules("rule target(target, rank, static):\n  target + rank * static -> target")
    assert old.names == ["target"]


def test_check_finds_a_misspelt_operator_of_a_target():
    checked = rewritelang.parse("target t:\n    operators onnx.Softmx, add").check(
        backends=["onnx"]
    )
    assert not checked.ok and "did you mean 'Softmax'" in str(checked)


def test_a_choice_that_keeps_out_a_nan_becomes_no_product():
    def choice(branch):
        body = f"c = Equal(x, zero) t = Tanh(x) {branch} y = Where(c, x, b)"
        return model("(float[4] x) => (float[4] y) <float zero = {0}>", body)

    operators = "Equal Tanh Div Mul Add Sub Cast"
    assert "spoils the result" in str(lowered(choice("b = Mul(t, x)"), operators))
    with pytest.raises(TargetMissed, match="Where"):
        lowered(choice("b = Div(t, x)"), operators)


def test_a_mask_is_inverted_and_counted_in_floats():
    body = """i = Sub(one, m) a = Cast<to = 1>(i) s = ReduceSum(m) b = Cast<to = 1>(s)
        y = Div(a, b)"""
    before = model("(int64[2,4] m) => (float[2,4] y) <int64 one = {1}>", body)
    result = lowered(before, "Sub Cast ReduceSum Div", "dtypes f32, i32")
    assert {each.elem_type for each in types_in(result.model)} <= {1, 6}


def test_a_resize_without_a_region_stays_one_at_opset_11():
    signature = "(float[1,2,H,W] x) => (float[1,2,A,B] y) <float[4] s = {1, 1, 2, 2}>"
    result = lowered(model(signature, 'y = Resize(x, "", s)', opset=17), "Resize", "opset 11")
    assert op_types(result) == ["Resize"] and result.verification.complete


def test_a_programs_embedding_needs_no_operator_for_strides():
    program = torch.export.export(torch.nn.Embedding(10, 8), (torch.tensor([[1, 2]]),))
    chip = rules("target chip:\n  operators take, cast, reshape\n  dtypes f32, i32")
    assert (STD + chip).apply(program, target="chip").verification.complete


def test_a_sequence_goes_by_way_of_a_split_that_the_target_lacks():
    body = """s = SplitToSequence(x, two) a = SequenceAt(s, zero) b = SequenceAt(s, one)
        y = Add(a, b)"""
    signature = "(float[4] x) => (float[2] y) <int64 zero = {0}, int64 one = {1}, int64 two = {2}>"
    assert op_types(lowered(model(signature, body))) == ["Slice", "Slice", "Add"]


@pytest.mark.parametrize("size, scale", [(1e30, 1e-30), (1e-30, 1e30)])
def test_a_product_is_scaled_before_it_leaves_the_range(size, scale):
    x = torch.full((3,), size)
    program = exported(Model(lambda _, x: torch.addcmul(x, x, x, value=scale)), x)
    chip = rules("target chip:\n  operators add, mul")
    result = (STD + chip).apply(program, target="chip", verify=False)
    torch.testing.assert_close(result.model.module()(x), 2 * x, rtol=1e-6, atol=0)
