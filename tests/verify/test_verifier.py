import math
import time

import numpy as np
import pytest
import torch

import rewritelang
from rewritelang.backends.onnx import OnnxBackend
from rewritelang.backends.onnx import backend as onnx_backend
from rewritelang.check.verify import memory
from rewritelang.ir.semantics import CannotRun
from tests.verify.helpers import RIGHT, WRONG, model, simple, weight

TRUSTED = """
rule rough_tanh(x):
    tanh(x) -> clip(x, -1, 1)
    assume trusted
"""


def verified(text, proto, **options):
    return rewritelang.parse(text).apply(proto, **options).verification


def mismatch(text, proto, **options):
    with pytest.raises(rewritelang.Mismatch) as caught:
        verified(text, proto, **options)
    return caught.value


def with_custom_operator():
    return model(
        "(float[n, 4] x) => (float[n, 4] y)",
        "a = Neg(x) b = Neg(a) [halve] c = Div(b, two) d = my.domain.Op(c) y = Relu(d)",
        two=2.0,
    )


def test_a_right_result_of_the_library_needs_no_site_check():
    found = rewritelang.load("std").apply(simple()).verification
    assert [run.agrees for run in found.runs] == [True, True]
    assert found.complete and not found.sites_checked


def test_writing_is_checked_though_no_rule_fired(monkeypatch):
    def write(*args, real=onnx_backend.write, **keywords):
        proto = real(*args, **keywords)
        proto.graph.node[0].op_type = "Abs"
        return proto

    plain = model("(float[8] x) => (float[8] y)", "y = Relu(x)")
    assert verified(RIGHT, plain).runs
    monkeypatch.setattr(onnx_backend, "write", write)
    assert "no rule is to blame" in str(mismatch(RIGHT, plain))


def test_one_percent_in_one_of_many_layers_is_named():
    layers = [
        f"m{i} = MatMul(x{i}, w) [scale{i}] s{i} = Div(m{i}, {'two' if i == 5 else 'three'})"
        f" a{i} = Neg(s{i}) b{i} = Neg(a{i}) t{i} = Tanh(b{i}) x{i + 1} = Add(x{i}, t{i})"
        for i in range(12)
    ]
    signature = "(float[n, 16] x0) => (float[n, 16] x12)"
    proto = model(signature, " ".join(layers), w=weight(16, 16), two=2.0, three=3.0)
    error = mismatch(RIGHT + WRONG, proto)
    assert (error.rule, error.node) == ("sloppy_half", "scale5")
    assert isinstance(error, rewritelang.CheckError)


def test_a_rule_that_is_wrong_only_on_the_models_own_data():
    proto = model(
        "(float[n, 4] x) => (float[n, 4] y)",
        "big = Mul(x, many) [cap] y = Min(big, limit)",
        many=1000.0,
        limit=100.0,
    )
    assert mismatch("rule no_cap(x):\n    minimum(x, 100) -> x", proto).node == "cap"


def test_a_size_baked_in_is_caught():
    proto = model("(float[n, 4] x) => (float[n, 4] y)", "y = Softmax<axis = 0>(x)")
    error = mismatch("rule one_row(x):\n    softmax(x, 0) -> x * 0 + 1", proto)
    assert error.rule == "one_row"


def test_a_replacement_that_cannot_run():
    text = 'rule own(x):\n    tanh(x) -> call("my.domain.Tanh", x)\n'
    assert "assume trusted" in str(mismatch(text, simple()))
    found = verified(RIGHT + text + "    assume trusted", simple())
    assert (found.sites_checked, [site.rule for site in found.unchecked]) == (2, ["own"])
    assert not found.complete


def test_trusted_sites_report_their_deviation_while_other_rules_are_checked():
    found = verified(RIGHT + TRUSTED, simple())
    assert found.trusted["rough_tanh"].sites == 1
    assert found.trusted["rough_tanh"].deviation > 1e-3
    assert "trusted rule rough_tanh" in str(found)
    assert found.verdict == found.to_json()["verdict"] == "Changed on purpose"
    assert mismatch(WRONG + TRUSTED, simple()).rule == "sloppy_half"


def test_sites_are_checked_where_the_original_cannot_run():
    text = 'rule swap(x):\n    relu(call("my.domain.Op", x)) -> relu(x)\n    assume trusted'
    found = verified(RIGHT + text, with_custom_operator())
    assert not found.runs
    assert (found.sites_checked, [site.rule for site in found.unchecked]) == (1, ["swap"])
    assert "1 of 2 rewrites" in str(found) and found.verdict == "Verified in part"
    assert "onnxruntime has no operator my.domain.Op" in found.note
    assert mismatch(RIGHT + WRONG, with_custom_operator()).node == "halve"


def test_sites_are_checked_when_the_model_is_too_large(monkeypatch):
    monkeypatch.setattr(memory, "_PER_WEIGHT_BYTE", math.inf)
    found = verified(RIGHT, simple())
    assert "too large" in found.note
    assert found.sites_checked and not found.runs and not found.complete
    assert mismatch(WRONG, simple()).node == "halve"


def test_sites_that_differ_only_in_a_constant_are_told_apart():
    proto = model(
        "(float[n] x) => (float[n] y)",
        "a = Pow(x, two) [cube] b = Pow(a, three) y = my.domain.Op(b)",
        two=2.0,
        three=3.0,
    )
    assert mismatch("rule square(x, n: number):\n    x ** n -> x * x", proto).node == "cube"


def test_made_up_site_inputs_keep_what_the_graph_says_of_them():
    proto = model(
        "(float[n, 4] x) => (float[n, 4] y)",
        "s = Shape(x) zeros = ConstantOfShape(s) a = Add(x, zeros)"
        " known = Relu(a) unknown = Neg(known) again = Neg(unknown)"
        " twin = Abs(x) b = Add(again, twin) y = my.domain.Op(b)",
    )
    found = verified(RIGHT + "rule plus_zero(x):\n    x + 0 -> x", proto)
    assert found.sites_checked == 2 and found.verdict == "Checked rewrite by rewrite"


def test_a_site_in_a_branch():
    proto = model(
        "(float[n] x, bool c) => (float[n] y)",
        """y = If(c) <then_branch = a () => (float[n] t) { t = Relu(x) },
                      else_branch = b () => (float[n] e) { [halve] e = Div(x, two) }>""",
        two=2.0,
    )
    assert mismatch(WRONG, proto).node == "halve"


def test_random_operators_repeat_their_draws():
    body = "a = Neg(x) b = Neg(a) r = RandomNormalLike(b) y = Add(r, b)"
    found = verified(RIGHT, model("(float[n, 4] x) => (float[n, 4] y)", body))
    assert [run.deviation for run in found.runs] == [0, 0]


def test_outputs_that_are_all_nan_do_not_hide_a_wrong_rule():
    body = "[halve] h = Div(x, two) y = Add(h, nan)"
    proto = model("(float[n] x) => (float[n] y)", body, two=2.0, nan=np.nan)
    assert mismatch(WRONG, proto).node == "halve"


def test_bisection_names_a_rewrite_whose_site_cannot_be_run(monkeypatch):
    def refuse(*_):
        raise CannotRun("no fragments")

    monkeypatch.setattr(OnnxBackend, "fragment", refuse)
    error = mismatch(RIGHT + WRONG, simple())
    assert (error.rule, error.node) == ("sloppy_half", "halve")
    assert "the first rewrite after which" in str(error)


def test_inputs_that_cannot_be_made_up():
    proto = model(
        "(string[n] text) => (float[n] y)",
        "x = Cast<to = 1>(text) a = Neg(x) b = Neg(a) y = Abs(b)",
    )
    assert verified(RIGHT, proto).sites_checked == 1
    assert verified(RIGHT, proto, inputs={"text": np.array(["1.5"])}).runs[0].agrees


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(5, 5)
        self.register_buffer("total", torch.zeros(5))

    def forward(self, x):
        y = torch.neg(torch.neg(self.linear(x)))
        self.total.add_((y / 2).sum(0))
        return torch.nn.functional.dropout(y, training=True)


def test_a_programs_mutated_state_is_compared_too():
    shapes = [{0: torch.export.Dim("n")}]
    program = torch.export.export(Layer(), (torch.ones(3, 5),), dynamic_shapes=shapes)
    assert [run.agrees for run in verified(RIGHT, program).runs] == [True, True]
    assert mismatch(WRONG, program).node == "div"
    assert not program.state_dict["total"].any()


def test_a_traced_module_is_run_on_its_example_inputs():
    traced = torch.fx.symbolic_trace(Layer())
    example = (torch.randn(3, 5),)
    assert all(run.agrees for run in verified(RIGHT, traced, example_inputs=example).runs)
    assert mismatch(WRONG, traced, example_inputs=example).rule == "sloppy_half"


def test_a_weight_that_can_be_overridden_keeps_its_default():
    proto = model(
        "(float[n, 4] x, float[4] bias) => (float[n, 4] y)",
        "a = Neg(bias) b = Neg(a) c = Add(x, b) [halve] y = Div(c, two)",
        bias=weight(4),
        two=2.0,
    )
    assert list(verified(RIGHT, proto).runs[0].inputs) == ["x"]
    assert mismatch(RIGHT + WRONG, proto).node == "halve"


def test_a_branch_that_no_run_takes_is_checked():
    proto = model(
        "(float[n] x) => (float[n] y)",
        """top = ReduceMax<keepdims = 0>(x) c = Less(top, large)
           y = If(c) <then_branch = a () => (float[n] t) { t = Relu(x) },
                      else_branch = b () => (float[n] e) { [halve] e = Div(x, two) }>""",
        two=2.0,
        large=1e6,
    )
    assert mismatch(WRONG, proto).node == "halve"


def test_one_output_of_nan_does_not_hide_a_wrong_rule():
    body = "[halve] h = Div(x, two) y = Add(h, nan) z = Relu(x)"
    proto = model("(float[n] x) => (float[n] y, float[n] z)", body, two=2.0, nan=np.nan)
    assert mismatch(WRONG, proto).node == "halve"


def test_a_conversion_is_checked_where_the_original_cannot_run(monkeypatch):
    def converted(*args, real=onnx_backend.converted):
        proto = real(*args)
        proto.graph.node[0].op_type = "LogSoftmax"
        return proto

    body = "[weigh] a = Softmax(x) b = ReduceMax<axes = [0]>(a) y = my.domain.Op(b)"
    proto = model("(float[n, 4] x) => (float[1, 4] y)", body, opset=13)
    assert verified(RIGHT, proto, opset=18).sites_checked == 1
    monkeypatch.setattr(onnx_backend, "converted", converted)
    assert "the conversion is wrong at node weigh" in str(mismatch(RIGHT, proto, opset=18))


def test_an_original_that_never_repeats_is_not_held_against_the_result():
    graph = torch.fx.Graph()
    noise = graph.call_function(time.perf_counter_ns)
    twice = graph.call_function(
        torch.neg, (graph.call_function(torch.neg, (graph.placeholder("x"),)),)
    )
    graph.output((twice, noise))
    module = torch.fx.GraphModule(torch.nn.Module(), graph)
    found = verified(RIGHT, module, example_inputs=(torch.ones(3),))
    assert "each time" in found.note and found.sites_checked and not found.complete


def test_sites_that_give_sequences():
    proto = model(
        "(float[n] x) => (float[m] y)",
        "a = SequenceConstruct(x, x) b = SequenceConstruct(x, x)"
        " c = ConcatFromSequence<axis = 0>(a) d = ConcatFromSequence<axis = 0>(b)"
        " y = my.domain.Op(c, d)",
    )
    assert verified(RIGHT, proto).sites_checked


SWAP = "rule swap(x):\n    sigmoid(x) -> tanh(x)\n"


def test_a_rewrite_that_the_outputs_hide():
    body = "s = Sigmoid(x) hidden = Mul(s, gate) y = Add(x, hidden)"
    proto = model("(float[4] x) => (float[4] y)", body, gate=np.zeros(4))
    assert mismatch(SWAP, proto).rule == "swap"


def test_a_static_model_meets_wide_data_too():
    proto = model("(float[999] x) => (float[999] y)", "y = Min(x, six)", six=6.0)
    assert mismatch("rule no_cap(x):\n    minimum(x, 6) -> x", proto).rule == "no_cap"


def test_random_nodes_draw_apart():
    body = "[draw] a = RandomNormalLike(x) [draw_1] b = RandomNormalLike(x) y = Sub(a, b)"
    proto = model("(float[4] x) => (float[4] y)", body)
    assert mismatch("rule same(a, b):\n    a - b -> a - a", proto).rule == "same"


def test_draws_do_not_follow_the_strides():
    class Dropping(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.dropout(x.t().contiguous().t(), training=True)

    result = rewritelang.load("std").apply(torch.export.export(Dropping(), (torch.ones(8, 16),)))
    assert result.counts and result.verification.complete


def test_bfloat16_at_the_border():
    body = "a = Cast<to = 1>(x) b = Neg(a) c = Neg(b) y = Cast<to = 16>(c)"
    assert verified(RIGHT, model("(bfloat16[n, 4] x) => (bfloat16[n, 4] y)", body)).complete
