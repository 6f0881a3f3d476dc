"""Models that careless rewriters get wrong. Each file says what its trap is."""

from pathlib import Path

import onnx.parser
import pytest

import rewritelang
from tests.traps.check import check_onnx, check_torch

HERE = Path(__file__).parent
ONNX_TRAPS = sorted(HERE.glob("onnx/*.onnxtxt"))
TRAPS = [*ONNX_TRAPS, *sorted(HERE.glob("torch/*.py"))]


@pytest.fixture(scope="module")
def std():
    return rewritelang.load("std")


@pytest.mark.parametrize("path", TRAPS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_default_rules_keep_the_results(std, path):
    check = check_onnx if path.parent.name == "onnx" else check_torch
    check(path, lambda model: std.apply(model, verify=False).model)


@pytest.mark.parametrize("path", ONNX_TRAPS, ids=lambda path: path.stem)
def test_verification_raises_no_false_alarm(std, path):
    verification = std.apply(path).verification  # an alarm raises
    assert verification.runs or not verification.needed


@pytest.mark.parametrize("path", ONNX_TRAPS, ids=lambda path: path.stem)
def test_a_second_run_finds_nothing(std, path):
    once = std.apply(onnx.parser.parse_model(path.read_text()), verify=False).model
    assert not std.apply(once, verify=False).counts


def test_a_range_is_told_at_the_end_of_a_long_residual_chain(std):
    blocks = (f"t{i} = Mul(x{i}, w) x{i + 1} = Add(x{i}, t{i})" for i in range(400))
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        chain (float[1,1,8] x0, float[8] w) => (float[1,1,8] y) <int64[6] pads = {{0,0,1,0,0,1}}> {{
          {" ".join(blocks)}
          positive = Relu(x400)
          padded = Pad(positive, pads)
          y = MaxPool<kernel_shape = [3]>(padded)
        }}""")
    assert std.apply(model, verify=False).counts == {"pad_into_max_pool": 1}


def test_a_trap_catches_a_wrong_rule():
    wrong = rewritelang.parse("rule wrong(x):\n    x * 0 -> 0")
    with pytest.raises(AssertionError):
        check_onnx(
            HERE / "onnx/mul_zero_keeps_nan.onnxtxt", lambda m: wrong.apply(m, verify=False).model
        )
