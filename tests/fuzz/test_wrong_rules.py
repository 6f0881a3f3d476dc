from pathlib import Path

import pytest

from rewritelang.check.fuzz import Status, fuzz_rules
from rewritelang.lang.compile.loader import load_rules

WRONG = {rule.name: rule for rule in load_rules([Path(__file__).parent / "wrong.rw"])}
SUBTLE = load_rules([Path(__file__).parent / "subtle.rw"])
ON_FX = [
    "rsub_without_alpha",
    "times_zero",
    "divide_and_multiply",
    "permutes_in_wrong_order",
    "slightly_too_large",
    "batch_norm_without_eps",
    "attention_with_default_scale",
]
ON_ONNX = [name for name in WRONG if name != "rsub_without_alpha"]


def survivors(names, backend, seed):
    report = fuzz_rules([WRONG[name] for name in names], [backend], 60, seed, remember=False)
    return [str(result) for result in report.results if result.status is not Status.REFUTED]


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_each_is_refuted_on_onnx(seed):
    assert len(ON_ONNX) >= 40
    assert survivors(ON_ONNX, "onnx", seed) == []


def test_some_are_refuted_on_fx():
    assert survivors(ON_FX, "fx", 1) == []


@pytest.mark.parametrize("rule", SUBTLE, ids=lambda rule: rule.name)
def test_a_subtle_fault_is_refuted(rule):
    runs = (fuzz_rules([rule], [backend], 60, 1, remember=False) for backend in ("onnx", "fx"))
    assert any(report.results[0].counterexample for report in runs)
