"""A rule that assumes rounding is kept within the range of floats."""

import numpy as np
import onnx
import pytest

from tests.models import model, rules

NAMES = {np.float16: "float16", np.float32: "float"}


def applied(rule, body, dtype=np.float32, **constants):
    graph = model(f"({NAMES[dtype]}[2,2] x) => ({NAMES[dtype]}[2,N] y)", body)
    for name, data in constants.items():
        graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array(data, dtype), name))
    return rules(f"rule r{rule}\n  assume rounding").apply(graph, verify=False)


@pytest.mark.parametrize("kind", ["const", "number"])
@pytest.mark.parametrize(
    ("dtype", "a", "b", "fires"),
    [
        (np.float32, 1e10, 1e20, True),
        (np.float32, 1e30, 1e20, False),
        (np.float16, 30, 400, True),
        (np.float16, 300, 400, False),
        (np.float32, 1e-30, 1e-20, False),
        (np.float16, 1e-2, 1e-2, True),
        (np.float16, 1e-4, 1e-4, False),
    ],
)
def test_joined_factors_stay_in_range(kind, dtype, a, b, fires):
    rule = f"(x, a: {kind}, b: {kind}):\n  x * a * b -> x * (a * b)"
    result = applied(rule, "t = Mul(x, a) y = Mul(t, b)", dtype, a=a, b=b)
    assert bool(result.counts) == fires
    assert fires or "a new constant would" in str(result)


@pytest.mark.parametrize("columns", [2, 20_000])
@pytest.mark.parametrize(
    ("dtype", "w", "s", "fires"),
    [
        (np.float32, 1e30, 0.5, True),
        (np.float32, 1e30, 1e10, False),
        (np.float32, 1e-20, 1e-20, False),
        (np.float32, 2, np.inf, False),
        (np.float32, 2, 0, True),
        (np.float16, 1e-2, 0.5, True),
        (np.float16, 1e-3, 1e-3, False),
    ],
)
def test_a_scaled_weight_keeps_its_range(columns, dtype, w, s, fires):
    rule = "(x, w: const, s: const):\n  x @ w * s -> x @ (w * s)"
    weight = np.linspace(0.5, 1, 2 * columns).reshape(2, -1) * w
    result = applied(rule, "t = MatMul(x, w) y = Mul(t, s)", dtype, w=weight, s=s)
    assert bool(result.counts) == fires


@pytest.mark.parametrize(
    ("dtype", "w", "s", "fires"),
    [
        (np.float16, [[1e-3, 1], [1e-3, 1]], [1e-4, 1], False),
        (np.float16, [[1e-3, 1e-3], [1e-3, 100]], 1e-4, False),
        (np.float16, [[1e-5, 1], [1, 1]], [0.01, 0.01], True),
        (np.float16, [[1e-3, 1], [1e-3, 1]], [0, 1], True),
        (np.float16, [[1, 0], [1, 0]], [0, 2], True),
        (np.float32, [[1e-30, 1], [1e-30, 1]], [1e-20, 1], True),
    ],
)
def test_a_channel_keeps_its_digits_in_half_precision(dtype, w, s, fires):
    rule = "(x, w: const, s: const):\n  x @ w * s -> x @ (w * s)"
    assert bool(applied(rule, "t = MatMul(x, w) y = Mul(t, s)", dtype, w=w, s=s).counts) == fires


@pytest.mark.parametrize(("c", "fires"), [(-20, True), (-110, False)])
def test_a_factor_may_not_vanish_in_a_function(c, fires):
    rule = "(x, c: const):\n  exp(x + c) -> exp(x) * exp(c)"
    assert bool(applied(rule, "t = Add(x, c) y = Exp(t)", c=c).counts) == fires


def test_a_term_may_vanish():
    rule = "(x, b: const, s: const):\n  (x + b) * s -> x * s + b * s"
    assert applied(rule, "t = Add(x, b) y = Mul(t, s)", np.float16, b=1e-4, s=1e-3).counts


def test_a_factor_that_vanishes_is_told_from_a_zero_that_was_there():
    rule = "(x, z: const, a: const, b: const):\n  x * a * b + z -> z * 2 + x * (a * b)"
    body = "t = Mul(x, a) u = Mul(t, b) y = Add(u, z)"
    assert not applied(rule, body, z=0, a=1e-30, b=1e-20).counts


def test_no_nan_is_made():
    rule = "(x, m: const, s: const):\n  (x + m) * s -> x * s + m * s"
    assert not applied(rule, "t = Add(x, m) y = Mul(t, s)", m=[np.inf, 1], s=[0, 1]).counts


def test_an_overflow_on_the_way_counts_though_the_constant_is_finite():
    rule = "(x, a: const, b: const):\n  x / a / b -> x * (1 / (a * b))"
    assert not applied(rule, "t = Div(x, a) y = Div(t, b)", a=1e30, b=1e20).counts


@pytest.mark.parametrize(("mask", "fires"), [([-np.inf, 0], True), ([-np.inf, 3e38], False)])
def test_only_an_infinity_that_was_there_is_let_through(mask, fires):
    rule = "(x, m: const, s: const):\n  (x + m) * s -> x * s + m * s"
    assert bool(applied(rule, "t = Add(x, m) y = Mul(t, s)", m=mask, s=2).counts) == fires


@pytest.mark.parametrize(("alpha", "fires"), [("2.0", True), ("inf", False), ("nan", False)])
def test_an_operator_s_factor_has_to_be_finite(alpha, fires):
    rule = "(x, w):\n  -onnx.Gemm(x, w, **rest) -> onnx.Gemm(-x, w, **rest)"
    body = f"t = Gemm <alpha = {alpha}, transA = 1> (x, x) y = Neg(t)"
    assert bool(applied(rule, body).counts) == fires
