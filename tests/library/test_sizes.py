"""The library on dynamic sizes: it settles, adds no nodes, and keeps empty tensors working."""

import numpy as np
import pytest

import rewritelang
from tests.models import model, op_types
from tests.traps.check import session

STD = rewritelang.load("std")


@pytest.mark.parametrize("operator", ["Expand", "Reshape"])
def test_a_target_shape_that_others_read_settles(operator):
    given = "float[S] x" if operator == "Expand" else "float[K] x"
    signature = f"(float[B, S] like, {given}) => (float[B, S] y, int64[2] s)"
    before = model(signature, f"s = Shape(like) y = {operator}(x, s)")
    assert op_types(STD.apply(before, verify=False)) == ["Shape", operator]


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("(float[N] x) => (int64 y)", "y = Size(x)"),
        ("(float[N] x, float[N, 3] z) => (int64[2] y)", "y = Shape(z)"),
        ("(float[1, N, M] x) => (float[N, M, 1] y)", "a = Squeeze(x, zero) y = Unsqueeze(a, two)"),
    ],
)
def test_computing_sizes_adds_no_nodes(signature, body):
    before = model(signature, body, "int64[1] zero = {0}, int64[1] two = {2}")
    assert len(op_types(STD.apply(before))) <= len(before.graph.node)


@pytest.mark.parametrize("pool", ["AveragePool", "MaxPool"])
def test_a_border_stays_where_it_may_be_all_there_is(pool):
    signature = "(float[1, 1, N] x) => (float[1, 1, M] y)"
    constants = "int64[6] border = {0, 0, 1, 0, 0, 1}, float[1, 1, 2] w = {1, 2}"
    rest = f"r = Relu(c) p = Pad(r, border) y = {pool}<kernel_shape = [2]>(p)"
    result = STD.apply(model(signature, f"c = Neg(x) {rest}", constants))
    (y,) = session(result.model).run(None, {"x": np.ones((1, 1, 0), np.float32)})
    assert y.tolist() == [[[0]]]
    convolved = model(signature, f"c = Conv(x, w) {rest}", constants)
    assert op_types(STD.apply(convolved)) == ["Conv", "Relu", pool]


def test_a_length_from_a_truncating_division_is_the_same_each_time():
    """As torch.export computes a strided convolution's length: (n - 1) / 2 + 1."""
    body = """
        n = Shape(like) less = Sub(n, one) half = Div(less, two) length = Add(half, one)
        target = Concat<axis = 0>(length, two)
        a = Reshape(x, target) b = Reshape(z, target) c = Add(a, b) y = Expand(c, target)
    """
    signature = "(float[N] like, float[K] x, float[K] z) => (float[L, 2] y)"
    before = model(signature, body, "int64[1] one = {1}, int64[1] two = {2}")
    result = STD.apply(before, verify=False)
    assert "Expand" not in op_types(result)
    x = np.arange(6, dtype=np.float32)
    (y,) = session(result.model).run(None, {"like": x[:5], "x": x, "z": x})
    np.testing.assert_array_equal(y, 2 * x.reshape(3, 2))
