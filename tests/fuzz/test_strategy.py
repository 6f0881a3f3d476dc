import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import HealthCheck, find, given, settings

import rewritelang
from rewritelang.testing import cases

TEXT = """rule both_ways(x: f32, y: f32):
    -(-x) * y -> x * y
    assume finite
"""
SETTINGS = settings(
    max_examples=8,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)


@SETTINGS
@given(cases(TEXT, "onnx"))
def test_an_onnx_case_runs_and_its_rule_fires(case):
    onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, case.inputs)
    assert all(np.isfinite(array).all() for array in case.inputs.values())
    assert rewritelang.parse(TEXT).apply(case.model, inputs=case.inputs).counts["both_ways"] == 1


@settings(SETTINGS, max_examples=3)
@given(cases(TEXT, "fx"))
def test_a_torch_case_runs_and_its_rule_fires(case):
    case.model.module()(*map(torch.from_numpy, case.inputs.values()))
    assert rewritelang.parse(TEXT).apply(case.model, verify=False).counts["both_ways"] == 1


def test_hypothesis_shrinks_a_case():
    def has_a_matrix(case):
        return any(array.ndim > 1 for array in case.inputs.values())

    strategy = cases("rule twice(x):\n    -(-x) -> x", "onnx")
    found = find(strategy, has_a_matrix, settings=settings(SETTINGS, max_examples=50))
    assert (found.inputs["x"].shape, found.inputs["x"].dtype) == ((1, 1), np.float32)


@pytest.mark.parametrize("text, backend", [("", "onnx"), (TEXT, "onxx")])
def test_bad_arguments(text, backend):
    with pytest.raises(rewritelang.InputError):
        cases(text, backend)
