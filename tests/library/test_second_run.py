"""Applying the library to its own result changes nothing."""

import pytest
import torch

import rewritelang
from tests.verify.helpers import model, weight

STD = rewritelang.load("std")


def once_and_twice(source):
    once = STD.apply(source).model
    return once, STD.apply(once).model


def test_the_allowance_for_growth_is_not_granted_again():
    """Each fold adds 6 KiB, and the model may grow by 8."""
    body = " ".join(f"t{i} = Mul(column, row{i}) y{i} = MatMul(x, t{i})" for i in range(3))
    rows = {f"row{i}": weight(1, 40) + i for i in range(3)}
    outputs = ", ".join(f"float[n, 40] y{i}" for i in range(3))
    source = model(f"(float[n, 40] x) => ({outputs})", body, column=weight(40, 1), **rows)
    once, twice = once_and_twice(source)
    assert [node.op_type for node in once.graph.node].count("Mul") == 2
    assert twice == once


def test_a_model_that_has_room_to_spare_gets_no_record_of_it():
    body = "t = Mul(column, row) y = MatMul(x, t)"
    signature = "(float[n, 40] x) => (float[n, 40] y)"
    once = STD.apply(model(signature, body, column=weight(40, 1), row=weight(1, 40))).model
    assert len(once.graph.node) == 1 and not once.metadata_props


def test_a_rules_number_is_the_scalar_that_the_model_has_already():
    rules = rewritelang.parse("rule doubled(x: float):\n    x + x -> x * 2")
    body = "a = Add(x, x) b = Mul(x, two) y = Div(a, b)"
    result = rules.apply(model("(float[n] x) => (float[n] y)", body, two=2.0)).model
    assert [node.op_type for node in result.graph.node] == ["Mul", "Div"]
    assert len(result.graph.initializer) == 1


def test_a_program_keeps_its_record_of_room_in_a_file(tmp_path):
    class Tables(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("column", torch.randn(40, 1))
            self.register_buffer("rows", torch.randn(3, 40))

        def forward(self, x):
            return [x @ (self.column * self.rows[i]) for i in range(3)]

    STD.apply(torch.export.export(Tables(), (torch.randn(2, 40),))).save(tmp_path / "once.pt2")
    twice = STD.apply(tmp_path / "once.pt2")
    assert twice.operators["aten.mul.Tensor"] == 2 and not twice.counts


@pytest.mark.parametrize("text", ["", "-1", "lots", "9" * 5000])
def test_a_record_of_room_that_makes_no_sense_is_ignored(text):
    body = "t = Mul(column, row) y = MatMul(x, t)"
    signature = "(float[n, 40] x) => (float[n, 40] y)"
    source = model(signature, body, column=weight(40, 1), row=weight(1, 40))
    source.metadata_props.add(key="rewritelang.room", value=text)
    assert len(STD.apply(source).model.graph.node) == 1


def between_transposes(body, opset=17, **weights):
    body = f"a = Transpose<perm=[0, 2, 3, 1]>(x) {body} y = Transpose<perm=[0, 3, 1, 2]>(b)"
    return model("(float[2, 4, 6, 8] x) => (float[2, 4, 6, 8] y)", body, opset, **weights)


NORM = """m = ReduceMean<axes=[1, 2]>(a) d = Sub(a, m) q = Mul(d, d)
    v = ReduceMean<axes=[1, 2]>(q) e = Add(v, eps) s = Sqrt(e) b = Div(d, s)"""


def test_a_fusion_that_tuning_uncovers_is_explained_and_hinted_at():
    assert "never fired" not in str(
        STD.explain(between_transposes(NORM, eps=1e-3), "fuse_layer_norm")
    )
    summary = str(STD.apply(between_transposes(NORM, 13, eps=1e-3)))
    assert "With --opset 17, these would fire too:\n  1  fuse_layer_norm" in summary


def test_a_fusion_that_tuning_uncovers_is_made_in_the_first_run():
    once, twice = once_and_twice(between_transposes(NORM, eps=1e-3))
    assert [node.op_type for node in once.graph.node] == ["LayerNormalization"]
    assert twice == once


def test_a_users_tuning_rule_has_the_last_word():
    own = "rule apart(x: float):\n    gelu(x) -> x * (erf(x / sqrt(2)) + 1) * 0.5\n"
    rules = STD + rewritelang.parse(f"{own}    assume rounding\n    phase tune")
    result = rules.apply(model("(float[n] x) => (float[n] y)", "y = Gelu(x)"))
    assert result.counts == {"apart": 1}


def test_transposes_cancel_round_a_choice():
    body = "c = Greater(a, zero) k = Mul(a, slope) b = Where(c, a, k)"
    once = STD.apply(between_transposes(body, zero=0.0, slope=weight(4))).model
    assert "Transpose" not in [node.op_type for node in once.graph.node]
