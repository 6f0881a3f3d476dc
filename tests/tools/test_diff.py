import math

import numpy as np
import onnx
import pytest
import torch

import rewritelang
from rewritelang.cli import run
from tests.fx_backend.helpers import Model, exported
from tests.models import model

PLAIN = "(float[N,4] x) => (float[N,4] y)"
ORIGINAL = model(PLAIN, "a = Neg(x) b = Neg(a) y = Relu(b)")


def scaled(factor):
    return model(PLAIN, "a = Relu(x) y = Mul(a, c)", f"float c = {{{factor}}}")


def test_a_pinned_and_renamed_result_is_equal_and_its_differences_are_listed():
    result = rewritelang.load("std").apply(ORIGINAL, sizes={"N": 3}, rename={"x": "image"})
    found = rewritelang.diff(ORIGINAL, result.model, time=True)
    assert (found.ok, found.error, found.nodes) == (True, 0, (3, 1))
    assert found.operators == {"onnx.Neg": (2, 0), "onnx.Relu": (1, 1)}
    assert found.interface[0] == ("input", "x: f32[N, 4]", "image: f32[3, 4]")
    assert min(found.seconds) > 0


def test_the_error_is_held_to_rounding_or_to_the_budget():
    found = rewritelang.diff(ORIGINAL, scaled(1.01))
    assert not found.ok and found.error == pytest.approx(0.01, rel=1e-3)
    assert rewritelang.diff(ORIGINAL, scaled(1.01), max_error=0.02).ok
    assert not rewritelang.diff(ORIGINAL, scaled(1.03), max_error=0.02).ok


def test_one_wrong_element_among_many_is_a_difference():
    x = np.ones((1 << 18, 4), np.float32)
    x[5, 1] = -0.01
    found = rewritelang.diff(ORIGINAL, model(PLAIN, "y = Abs(x)"), inputs={"x": x})
    assert found.error < 1e-4 and not found.ok


def test_outputs_go_together_by_name_and_a_missing_one_is_a_difference():
    both = model("(float[4] x) => (float[4] a, float[4] b)", "a = Sin(x) b = Cos(x)")
    swapped = model("(float[4] x) => (float[4] b, float[4] a)", "a = Sin(x) b = Cos(x)")
    assert rewritelang.diff(both, swapped).ok
    found = rewritelang.diff(both, model("(float[4] x) => (float[4] a)", "a = Sin(x)"))
    assert (found.ok, found.error, found.note) == (
        False,
        math.inf,
        "the second model has no output 'b'",
    )


def test_a_program_is_compared_with_an_onnx_model():
    program = exported(Model(lambda _, x: x.relu()), torch.ones(3, 4))
    assert rewritelang.diff(program, ORIGINAL).ok
    assert not rewritelang.diff(program, scaled(2)).ok


def test_the_command_exits_1_on_a_difference(tmp_path, capsys):
    onnx.save(ORIGINAL, first := str(tmp_path / "a.onnx"))
    onnx.save(scaled(1.01), second := str(tmp_path / "b.onnx"))
    assert run(["diff", first, second]) == 1
    assert "Different: the outputs are beyond what rounding explains" in capsys.readouterr().out
    assert run(["diff", first, second, "--max-error", "0.1"]) == 0
    assert run(["diff", first, "none.onnx"]) == 2
