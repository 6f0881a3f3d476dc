"""Wrong rules that inputs with too little variety would let through."""

import numpy as np
import pytest

import rewritelang
from tests.verify.helpers import model


def refuses(rule, source, **options):
    with pytest.raises(rewritelang.Mismatch, match="rule 'bad'"):
        rewritelang.parse(f"rule bad{rule}").apply(source, **options)


def test_pixels_take_all_their_values():
    body = "m = Min(x, top) y = Cast<to=1>(m)"
    source = model("(uint8[3, 32, 32] x) => (float[3, 32, 32] y)", body, top=np.uint8(200))
    refuses("(x):\n    minimum(x, 200) -> x", source)


@pytest.mark.parametrize("kept", "ab")
def test_two_masks_differ(kept):
    signature = "(float[n, s] mask_a, float[n, s] mask_b) => (float[n, s] y)"
    source = model(signature, "t = Tanh(mask_b) c = Ceil(t) y = Mul(mask_a, c)")
    refuses(f"(a, b):\n    a * ceil(tanh(b)) -> {kept}", source)


def test_empty_inputs_vouch_for_no_rewrite_ahead_of_a_sum():
    source = model("(float[n, 4] x) => (float[1, 1] y)", "r = Relu(x) y = ReduceSum(r)")
    refuses("(x):\n    relu(x) -> abs(x)", source, inputs={"x": np.zeros((0, 4), np.float32)})


@pytest.mark.parametrize("masks, length", [(2, 2), (3, 3), (4, 8)])
def test_several_masks_leave_a_place_open(masks, length):
    inputs = ", ".join(f"float[1, {length}] mask_{i}" for i in range(masks))
    body = " ".join(f"x{i + 1} = Mul(x{i}, mask_{i})" for i in range(masks))
    signature = f"(float[16, {length}] x0, {inputs}) => (float[16, {length}] y)"
    refuses("(x):\n    relu(x) -> abs(x)", model(signature, f"{body} y = Relu(x{masks})"))


@pytest.mark.parametrize("axis", [0, -1])
def test_a_rule_that_wraps_its_own_pattern_fires_on_no_spelling(axis):
    rules = rewritelang.parse("rule r(x):\n    argmax(x, 0) -> cast(cast(argmax(x, 0), u8), i64)")
    proto = model("(float[300] x) => (int64 y)", f"y = ArgMax<axis = {axis}, keepdims = 0>(x)")
    result = rules.apply(proto, verify=False)
    assert not result.counts and "reads what it replaces" in str(result)
