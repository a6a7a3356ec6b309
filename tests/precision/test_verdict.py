import ml_dtypes
import numpy as np
import pytest

from narrowcast.precision.compare import relative_error
from narrowcast.precision.verdict import Tally
from tests.networks import normal


def verdict(expected, actual, name="y"):
    """One request for each row."""
    tally = Tally()
    for want, got in zip(expected, actual, strict=True):
        tally.add({name: np.asarray(want)[None]}, {name: np.asarray(got)[None]})
    return tally.verdict()


@pytest.mark.parametrize(
    ("expected", "actual", "error"),
    [
        ([3.0, 4.0], [3.0, 4.5], 0.1),
        ([0.0, 0.0], [0.3, 0.4], 0.5),
        ([1.0, -np.inf, np.nan], [1.0, -np.inf, np.nan], 0),
        ([1.0, -np.inf], [1.0, np.inf], np.inf),
        ([1.0, 2.0], [1.0, np.nan], np.inf),
        ([1.0, np.nan], [1.0, 0.0], np.inf),
        ([1, 2, 3, 4], [1, 2, 3, 5], 0.25),
        ([1.0], [1.0, 1.0], 1),
        ([], [], 0),
    ],
)
def test_relative_error(expected, actual, error):
    assert relative_error(np.array(expected), np.array(actual)) == pytest.approx(error)


def test_bf16_arrays_are_floats():
    assert relative_error(*np.array([[4], [5]], ml_dtypes.bfloat16)) == 0.25


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_small_slices_cannot_hide_behind_large_ones(axis):
    expected = normal(40, 40, 40)
    for count, holds in ((2, True), (3, False)):  # 95% of 40 is 38
        scale = np.moveaxis(np.where(np.arange(40) < count, 1e-3, 1)[:, None, None], 0, axis)
        result = verdict(expected * scale, expected * (scale == 1))
        assert result.outputs[0].error < 0.001
        assert result.holds(0.01) == holds


def test_the_worst_row_is_reported():
    expected = normal(50, 8)
    actual = expected.copy()
    actual[7] *= 1.25
    result = verdict(expected, actual)
    assert result.outputs[0].worst_row == pytest.approx(0.25)
    assert np.argmax(result.row_errors) == 7


def test_only_clear_rows_must_keep_their_top_class():
    close, clear = [100.0, 99.99, 99.0], [100.0, 99.8, 99.0]
    flipped = [99.9, 100.0, 99.0]
    assert verdict([clear, close], [clear, flipped]).holds(0.01)
    failed = verdict([clear] * 50, [clear] * 49 + [flipped])
    assert failed.outputs[0].top_class_agreement == 0.98
    assert not failed.holds(0.01)
    assert "top class on 98.0%" in failed.describe(0.01)


def test_token_scores_are_classes_and_hidden_states_are_not():
    rows = normal(4, 6, 5)
    assert verdict(rows, rows, "logits").outputs[0].top_class_agreement == 1
    assert verdict(rows, rows, "hidden").outputs[0].top_class_agreement is None


def test_integers_and_shapes_must_agree():
    assert verdict([[1000, 5]] * 10, [[1001, 5]] + [[1000, 5]] * 9).outputs[0].error == 0.05
    assert verdict([[1.0, 2.0]] * 10, [[1.0]] + [[1.0, 2.0]] * 9).outputs[0].error == 0.1


def test_lengths_may_differ_between_requests():
    rows = [normal(length, 4, seed=length) for length in (3, 9, 0, 5)]
    assert verdict(rows, [row * 1.01 for row in rows]).outputs[0].slice_error == pytest.approx(0.01, rel=1e-3)


def test_an_error_that_rests_on_one_row_leaves_no_margin():
    expected = np.ones((30, 4))
    even, lumped = expected * 1.008, expected.copy()
    lumped[0] *= 1 + 0.008 * 30**0.5
    assert verdict(expected, even).holds(0.01, margin=0.9)
    assert verdict(expected, lumped).holds(0.01)
    assert not verdict(expected, lumped).holds(0.01, margin=0.9)


def test_too_few_rows_cannot_vouch_for_a_percentile():
    expected = np.ones((40, 4)) * np.where(np.arange(40) < 2, 1e-3, 1)[:, None]
    result = verdict(expected, expected + 1e-4)
    assert result.holds(0.01) and not result.holds(0.01, margin=0.9)


def test_two_classes_need_room_for_ties_that_no_sample_shows():
    gaps = np.linspace(0.1, 4, 40)
    expected = np.stack([10 + gaps, np.full(40, 10)], axis=1)
    assert verdict(expected, expected + np.array([0.005, 0])).holds(0.05, margin=0.9)
    risky = verdict(expected, expected + np.array([0.09, 0]))
    assert risky.outputs[0].top_class_agreement == 1 and not risky.holds(0.05, margin=0.9)
