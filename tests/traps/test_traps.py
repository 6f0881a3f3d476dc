"""Models that careless rewriters get wrong. Each file says what its trap is."""

from pathlib import Path

import pytest

import rewritelang
from tests.traps.check import check_onnx, check_torch

HERE = Path(__file__).parent
TRAPS = sorted([*HERE.glob("onnx/*.onnxtxt"), *HERE.glob("torch/*.py")])


@pytest.fixture(scope="module")
def std():
    return rewritelang.load("std")


@pytest.mark.parametrize("path", TRAPS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_default_rules_keep_the_results(std, path):
    check = check_onnx if path.parent.name == "onnx" else check_torch
    check(path, lambda model: std.apply(model, verify=False).model)


@pytest.mark.parametrize("path", HERE.glob("onnx/*.onnxtxt"), ids=lambda path: path.stem)
def test_verification_raises_no_false_alarm(std, path):
    assert std.apply(path).verification.complete


def test_a_trap_catches_a_wrong_rule():
    wrong = rewritelang.parse("rule wrong(x):\n    x * 0 -> 0")
    with pytest.raises(AssertionError):
        check_onnx(
            HERE / "onnx/mul_zero_keeps_nan.onnxtxt", lambda m: wrong.apply(m, verify=False).model
        )
