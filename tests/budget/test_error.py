import math

import ml_dtypes
import numpy as np
import pytest

from rewritelang.check.error import output_error

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    "expected, actual, error",
    [
        ([3.0, 4.0], [3.0, 5.0], 0.2),
        ([3.0, 4.0, -INF, NAN], [3.0, 5.0, -INF, NAN], 0.2),
        ([3e200, 4e200], [3e200, 5e200], 0.2),
        ([3e-200, 4e-200], [3e-200, 5e-200], 0.2),
        ([3j, 4.0], [3j, 4 + 1j], 0.2),
        ([3.0, 4.0], [3.0, NAN], INF),
        ([3.0, INF], [3.0, 4.0], INF),
        ([3.0, INF], [3.0, -INF], INF),
        ([0.0, 0.0], [0.0, -0.0], 0),
        ([0.0, 0.0], [0.0, 1e-9], INF),
        ([3.0, 4.0], [[3.0, 4.0]], INF),
        ([3.0, 4.0], [3, 4], INF),
        ([1, 2, 3, 4], [1, 2, 3, 400], 0.25),
        ([True, False], [True, True], 0.5),
        (["a", "b"], ["a", "c"], 0.5),
        ([], [], 0),
    ],
)
def test_error_of_one_output(expected, actual, error):
    assert output_error(np.array(expected), np.array(actual)) == pytest.approx(error)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_does_not_overflow(dtype):
    expected = np.full(3_000_000, 1024, dtype)
    assert output_error(expected, expected + dtype(256)) == pytest.approx(0.25)


def test_several_outputs_count_by_the_worst():
    large, small = np.full(4, 1000.0), np.ones(4)
    assert output_error([large, [small]], [large + 1, [small * 1.5]]) == pytest.approx(0.5)
    assert output_error([large, small], [large]) == INF
    assert output_error({"a": 3.0, "b": 4.0}, {"b": 5.0, "a": 3.0}) == pytest.approx(0.2)
    assert output_error([None], [None]) == 0
