"""The error measure that verification, tuning, batching and `compare` share."""

import math

import numpy as np
import pytest

from camshaft.ir.scalars import BFLOAT16
from camshaft.numerics import ErrorNorm, relative_error, tactic_error, tactic_tolerance

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", BFLOAT16])
def test_both_norms_leave_out_what_is_not_finite_on_both_sides(dtype):
    got, wanted = (np.array([*values, NAN, -INF], dtype) for values in ([4, -5], [3, -4]))
    assert relative_error(got, wanted) == 0.25
    assert relative_error(got, wanted, ErrorNorm.L2) == pytest.approx(2**0.5 / 5)


@pytest.mark.parametrize("norm", ErrorNorm)
@pytest.mark.parametrize(("got", "wanted"), [([NAN], [1]), ([1], [NAN]), ([INF], [1]), ([INF], [-INF]), ([1, 1], [1])])
def test_what_cannot_be_compared_is_infinitely_wrong(got, wanted, norm):
    assert relative_error(np.float32(got), np.float32(wanted), norm) == INF


def test_long_arrays_are_compared_to_their_ends_whatever_their_strides():
    wanted = np.ones((300, 400), "f4")
    wanted[0, 0], got = 4, np.asfortranarray(wanted)
    got[0, 0], got[-1, -1] = 4, 3
    assert relative_error(got, wanted) == 0.5
    assert relative_error(got, wanted, ErrorNorm.L2) == pytest.approx(2 / math.sqrt(300 * 400 + 15))
    got[150, 7] = NAN
    assert relative_error(got, wanted) == INF


def test_integers_count_the_share_that_differs():
    assert relative_error(np.array([1, 2, 3, 1000]), np.array([1, 2, 3, 1001])) == 0.25
    assert relative_error(np.array([], int), np.array([], int)) == 0
    assert relative_error(np.int32([1]), np.int64([1])) == INF


def test_a_reference_near_zero_counts_as_the_least_magnitude():
    got, zero = np.float64([1e-4]), np.float64([0])
    assert relative_error(got, zero) == pytest.approx(1e-2)
    assert (relative_error(got, zero, min_magnitude=0), relative_error(zero, zero, min_magnitude=0)) == (INF, 0)


def test_a_tactic_is_judged_on_tiny_results_too():
    wanted = np.full(100, 1e-9, "f4")
    assert tactic_error(wanted * np.float32(1.001), wanted) > tactic_tolerance("fp32", wanted.dtype)


def test_a_tactic_may_round_int8_the_other_way_but_no_further():
    assert tactic_error(np.int8([1, -128, 7, 127]), np.int8([0, -127, 5, -128])) == 0.5
    assert tactic_error(np.uint8([255, 0]), np.uint8([254, 1])) == 0
