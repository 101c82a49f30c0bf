import numpy as np
import pytest

from knnserve.inference.abstention import RECORDS_KEY, AbstentionCalibration, build_records
from knnserve.inference.risk_control import select_threshold


def select(probabilities, is_error, group_ids=None, max_error=0.05):
    group_ids = np.arange(len(is_error)) if group_ids is None else group_ids
    return select_threshold(
        probabilities, is_error, group_ids, max_error=max_error, significance=0.1
    )


@pytest.mark.parametrize(
    ("row_count", "error_count", "is_supported"),
    [(44, 0, False), (45, 0, True), (76, 1, False), (77, 1, True), (0, 0, False), (9, 9, False)],
)
def test_tied_rows_get_one_exact_binomial_test(row_count, error_count, is_supported):
    threshold = select(np.ones(row_count), np.arange(row_count) < error_count)
    assert threshold == (1 if is_supported else np.inf)


def test_error_in_the_most_confident_row_does_not_end_the_sequence():
    probabilities = np.linspace(1, 0.6, 1000)
    assert select(probabilities, np.arange(1000) == 0) == 0.6


def test_sequence_starts_where_the_probabilities_predict_a_rejection():
    # Only samples of about 100 to 300 rows pass, and the probabilities are calibrated.
    probabilities = np.r_[np.linspace(0.99, 0.98, 200), np.linspace(0.8, 0.7, 800)]
    is_error = np.r_[np.arange(200) % 70 == 0, np.arange(800) % 4 == 0]
    assert 0.79 < select(probabilities, is_error) < 0.8


def test_overconfident_probabilities_still_select_a_threshold():
    probabilities = np.linspace(1, 0.999, 5000)
    is_error = np.r_[np.zeros(1000, bool), np.arange(4000) % 2 == 0]
    assert probabilities[1100] < select(probabilities, is_error) < probabilities[1000]


def test_copies_of_rows_add_no_evidence():
    probabilities, is_error = np.ones(400), np.zeros(400, bool)
    assert select(probabilities, is_error, np.arange(400) // 10) == np.inf
    assert select(probabilities, is_error, np.arange(400) // 8) == 1


@pytest.mark.parametrize("group_size", [1, 5])
def test_true_error_rate_exceeds_the_bound_in_under_a_tenth_of_calibrations(group_size):
    # A row with the probability p is an error with probability (1 - p) / 2, and p is uniform. The
    # error rate from the threshold t on is therefore (1 - t) / 4, which is 5% at 0.8.
    rng = np.random.default_rng(0)
    thresholds = []
    for _ in range(400):
        probabilities = rng.random(3000)
        is_error = rng.random(3000) < (1 - probabilities) / 2
        group_ids = np.repeat(np.arange(3000), group_size)
        thresholds.append(select(probabilities[group_ids], is_error[group_ids], group_ids))
    assert np.mean(np.less(thresholds, 0.8)) <= 0.1
    assert np.median(thresholds) < 0.9


def test_error_rate_just_above_the_bound_passes_in_under_a_tenth_of_calibrations():
    rng = np.random.default_rng(0)
    thresholds = [select(1 - rng.random(1000) / 20, rng.random(1000) < 0.052) for _ in range(500)]
    assert np.isfinite(thresholds).mean() <= 0.1


@pytest.mark.parametrize(
    ("rare_count", "expected_thresholds"), [(58, [1, np.inf]), (59, [np.inf, 1])]
)
def test_class_with_too_few_predictions_leaves_its_significance(rare_count, expected_thresholds):
    # One error in 80 rows passes at a significance of 10%, and fails at 5%.
    predictions = np.repeat([0, 1], [80, rare_count])
    indices = np.arange(len(predictions))
    records = build_records(
        row_numbers=indices,
        group_ids=indices,
        y_true=np.where(indices == 0, 1, predictions),
        predictions=predictions,
        probabilities=np.eye(2)[predictions],
        novelty=np.zeros(len(indices)),
    )
    calibration = AbstentionCalibration({RECORDS_KEY: records}, 2, len(records))
    assert calibration.get_thresholds(0.05, 0.01).tolist() == expected_thresholds
