"""Applying the library to its own result changes nothing."""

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
