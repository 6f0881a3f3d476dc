import numpy as np
import pytest

from rewritelang.check.verify.compare import compare, telling

DATA = np.random.default_rng(0).normal(size=200).astype(np.float32)
LOWEST = np.finfo(np.float32).min


def agrees(expected, found, *assumptions):
    return compare([np.float32(expected)], [np.float32(found)], assumptions).agrees


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_rounding_passes_and_a_small_error_does_not(scale):
    assert agrees(DATA * scale, (DATA + 1e-6) * scale)
    assert not agrees(DATA * scale, DATA * 1.001 * scale)


def test_mask_fill_hides_no_error():
    assert not agrees([*DATA, LOWEST], [*DATA * 1.01, LOWEST])


def test_half_precision_has_its_own_tolerance():
    half = DATA.astype(np.float16)
    assert compare([half], [np.nextafter(half, np.float16(9))]).agrees
    assert not compare([half], [half * np.float16(1.05)]).agrees


def test_values_that_are_not_finite():
    assert agrees([np.nan, np.inf, 1], [np.nan, np.inf, 1 + 1e-6])
    assert not agrees([np.inf], [-np.inf])
    assert not agrees([np.nan], [0], "rounding")
    assert agrees([np.nan], [np.inf], "rounding")
    assert agrees([np.nan], [0], "finite")
    assert not agrees([0], [np.nan], "finite")
    assert not any(telling([np.float32([np.nan]), np.int64([3])]))
    assert telling([np.float32([1]), np.int64([])]) == [True, False]
    assert telling([np.float32([np.nan, 1]), np.float32([])]) == [True, False]


@pytest.mark.parametrize(
    ("found", "detail"),
    [
        ([np.int64([1, 10**9 + 1])], "the output has 1000000001 at [1] instead of 1000000000"),
        ([np.int32([1, 10**9])], "the output is i32[2] instead of i64[2]"),
        ([np.int64([[1, 10**9]])], "the output is i64[1, 2] instead of i64[2]"),
        ([], "the output has 0 tensors instead of 1"),
    ],
)
def test_integers_and_types_are_exact(found, detail):
    difference = compare([np.int64([1, 10**9])], found)
    assert not difference.agrees
    assert difference.detail == detail


def test_sequences_and_maps():
    ragged = [np.float32([1, 2]), np.float32([3])]
    assert compare([ragged, [{0: 0.5}]], [ragged, [{0: 0.5000001}]]).agrees
    assert not compare([ragged], [ragged[::-1]]).agrees
    assert not compare([[{0: 0.5}]], [[{1: 0.5}]]).agrees
    assert not compare([None], [np.float32(1)]).agrees


@pytest.mark.parametrize("fill", [-100, -9984, LOWEST])
def test_a_masks_fill_widens_no_tolerance(fill):
    masked = np.where(np.arange(200) % 4, DATA + np.float32(fill), DATA)
    assert not compare([masked], [masked + np.float32(1e-3) * (masked > -50)]).agrees


def test_a_subnormal_number_is_rounded_like_the_least_normal_one():
    units = np.float16([1, 30, -50]) * np.float16(2**-24)
    assert compare([units], [units - np.float16(2**-24)]).agrees
    assert not compare([units], [units * 2]).agrees
