import numpy as np
import onnx
import pytest

import rewritelang
from rewritelang import InputError, Mismatch
from tests.cli.conftest import command  # noqa: F401
from tests.verify.helpers import RIGHT, WRONG, model

# Off by exactly one part in a hundred.
ROUGH = """
rule rough_third(x: float):
    x / 3 -> x * (1.01 / 3)
    assume trusted
"""
DATA = {"x": np.arange(8, dtype=np.float32).reshape(2, 4)}


def thirds(more="y = Identity(a)", **weights):
    return model("(float[n, 4] x) => (float[n, 4] y)", f"a = Div(x, c) {more}", c=3.0, **weights)


def test_a_result_within_the_budget_has_a_heading_of_its_own():
    result = rewritelang.parse(ROUGH).apply(thirds(), max_error=0.02, inputs=DATA)
    assert result.error == pytest.approx(0.01, rel=1e-3)
    assert result.verification.verdict == "Within the error budget"
    assert not result.verification.complete
    assert "an error of 0.01 on given inputs" in str(result) and "made up" not in str(result)


def test_made_up_inputs_are_pointed_out():
    assert "made up" in str(rewritelang.parse(ROUGH).apply(thirds(), max_error=0.02))


def test_an_error_above_the_budget_fails():
    with pytest.raises(Mismatch, match=r"error is 0.01 .* above --max-error 0.009; .*rough_third"):
        rewritelang.parse(ROUGH).apply(thirds(), max_error=0.009)


def test_a_wrong_rule_does_not_hide_in_the_budget():
    with pytest.raises(Mismatch, match="sloppy_half"):
        rewritelang.parse(ROUGH + WRONG).apply(thirds("y = Div(a, two)", two=2.0), max_error=0.5)


@pytest.mark.parametrize("last", ["y = my.domain.Unknown(a)", "z = Sub(a, a) y = Div(z, z)"])
def test_an_error_that_cannot_be_measured_fails(last):
    with pytest.raises(Mismatch, match="can't be held to --max-error"):
        rewritelang.parse(ROUGH).apply(thirds(last), max_error=0.5)


def test_exact_rules_have_no_error():
    result = rewritelang.parse(RIGHT).apply(thirds("b = Neg(a) y = Neg(b)"), max_error=0.1)
    assert result.counts and result.error is None and result.verification.complete


def test_the_error_is_measured_without_a_budget_too():
    result = rewritelang.parse(ROUGH).apply(thirds())
    assert result.verification.verdict == "Changed on purpose"
    assert result.error == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("budget", [-1, float("nan"), float("inf"), "0.1"])
def test_bad_budgets(budget):
    with pytest.raises(InputError, match="--max-error is a number"):
        rewritelang.parse(ROUGH).apply(thirds(), max_error=budget)


def test_the_command(command, tmp_path):  # noqa: F811
    onnx.save(thirds(), "model.onnx")
    (tmp_path / "rough.rw").write_text(ROUGH)
    assert command("apply rough.rw model.onnx --max-error 0.1 --no-verify").status == 2
    refused = command("apply rough.rw model.onnx --max-error 0.001")
    assert (refused.status, refused.new_files) == (1, [])
    found = command("apply rough.rw model.onnx --max-error 0.1 --json").json
    assert found["error"] == pytest.approx(0.01, rel=1e-3) and found["verification"]["written_file"]
