import math

import numpy as np
import pytest
import torch

import rewritelang
from rewritelang.backends.base import CannotRun
from rewritelang.backends.onnx import OnnxBackend
from rewritelang.verify import memory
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


def test_a_right_result_needs_no_site_check():
    found = verified(RIGHT, simple())
    assert [run.agrees for run in found.runs] == [True, True]
    assert found.complete and not found.sites_checked


def test_nothing_is_run_when_nothing_changed(monkeypatch):
    monkeypatch.delattr(OnnxBackend, "runner")
    found = verified(RIGHT, model("(float[2] x) => (float[2] y)", "y = Relu(x)"))
    assert "nothing changed" in str(found)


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
    assert mismatch(WRONG + TRUSTED, simple()).rule == "sloppy_half"


def test_sites_are_checked_where_the_original_cannot_run():
    text = 'rule swap(x):\n    relu(call("my.domain.Op", x)) -> relu(x)\n    assume trusted'
    found = verified(RIGHT + text, with_custom_operator())
    assert not found.runs
    assert (found.sites_checked, [site.rule for site in found.unchecked]) == (1, ["swap"])
    assert "1 of 2 sites" in str(found)
    assert mismatch(RIGHT + WRONG, with_custom_operator()).node == "halve"


def test_sites_are_checked_when_the_model_is_too_large(monkeypatch):
    monkeypatch.setattr(memory, "_PER_WEIGHT_BYTE", math.inf)
    found = verified(RIGHT, simple())
    assert "too large" in found.note
    assert found.sites_checked and not found.runs and found.complete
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
    assert found.sites_checked == 2 and found.complete


def test_a_site_in_a_branch():
    proto = model(
        "(float[n] x, bool c) => (float[n] y)",
        """y = If(c) <then_branch = a () => (float[n] t) { t = Relu(x) },
                      else_branch = b () => (float[n] e) { [halve] e = Div(x, two) }>""",
        two=2.0,
    )
    assert mismatch(WRONG, proto).node == "halve"


@pytest.mark.parametrize(
    ("result", "ending"),
    [
        ("float[n, 999] y", "f = Floor(v) y = Mod<fmod = 1>(f, two)"),
        ("int32[n, 999] y", "y = Cast<to = 6>(v)"),
        ("int64[2, m] y", "f = Floor(v) h = Mod<fmod = 1>(f, two) y = NonZero(h)"),
    ],
)
def test_rounding_that_flips_a_step_is_no_alarm(result, ending):
    body = f"u = Mul(x, p) v = Mul(u, q) {ending}"
    proto = model(f"(float[n, 999] x) => ({result})", body, p=3333.3, q=777.7, two=2.0)
    found = verified(RIGHT, proto)
    assert not all(run.agrees for run in found.runs)
    assert "the sites decide" in found.note and found.complete


def test_rounding_that_a_smooth_model_magnifies_is_no_alarm():
    body = "u = Mul(x, p) v = Mul(u, q) y = Sin(v)"
    found = verified(RIGHT, model("(float[n, 99] x) => (float[n, 99] y)", body, p=3333.3, q=777.7))
    assert not found.runs[0].agrees
    assert "magnifies" in found.note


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


def test_sites_that_give_sequences():
    proto = model(
        "(float[n] x) => (float[m] y)",
        "a = SequenceConstruct(x, x) b = SequenceConstruct(x, x)"
        " c = ConcatFromSequence<axis = 0>(a) d = ConcatFromSequence<axis = 0>(b)"
        " y = my.domain.Op(c, d)",
    )
    assert verified(RIGHT, proto).sites_checked
