"""Calibration on tables with many identical rows, or with a rare value far from the others."""

import numpy as np
import pytest
from scipy.special import expit

from knnserve_training.data.splits import group_rows
from tests.training.support import build_frame, has_note, make_blobs_table, train_quick_model


def make_labeled_table(features, rng):
    probabilities = expit(features @ [0.5, -0.3, 0.2])
    return build_frame(features, (rng.random(len(features)) < probabilities).astype(int))


def make_binary_feature_table(row_count, rng):
    return make_labeled_table(rng.choice([-1.0, 1.0], (row_count, 3)), rng)


def make_zero_inflated_table(row_count, rng):
    is_active = rng.random((row_count, 1)) > 0.35
    return make_labeled_table(rng.normal(size=(row_count, 3)) * is_active, rng)


@pytest.mark.parametrize("make_table", [make_binary_feature_table, make_zero_inflated_table])
@pytest.mark.parametrize("seed", range(4))
def test_prediction_sets_cover_each_class_of_table_with_identical_rows(make_table, seed):
    rng = np.random.default_rng(seed)
    model = train_quick_model(make_table(4000, rng), k=15, as_is=True, all_rows=True).model
    test_frame = make_table(10_000, rng)
    sets = model.predict_batch(test_frame.drop(columns="y").to_numpy(), coverage=0.9).sets
    for class_index in range(2):
        assert sets[test_frame["y"] == class_index, class_index].mean() > 0.88
    assert sets.sum(axis=1).mean() < 1.9


def test_point_mass_is_split_and_supports_abstention():
    frame = make_zero_inflated_table(1000, np.random.default_rng(0))
    is_zero = frame["x0"] == 0
    frame.loc[is_zero, "y"] = (np.arange(is_zero.sum()) % 100 == 0).astype(int)
    trained = train_quick_model(frame, k=15, max_error=0.05)
    assert 0.8 < is_zero[trained.model.state.row_numbers].sum() / is_zero.sum() < 0.9
    assert not trained.model.predict_batch(np.zeros((1, 3))).abstain[0]
    assert has_note(trained, f"the most frequent ones ({is_zero.sum()} rows)")


@pytest.mark.parametrize(
    ("row_counts", "has_equal_targets", "expected_group_count"),
    [
        ([33] + [1] * 50, False, 83),
        ([32] + [1] * 50, False, 51),
        ([33] + [1] * 50, True, 51),
        # These may be the visits of 50 patients, whose features are constant.
        ([40] * 50, False, 50),
    ],
)
def test_only_point_masses_are_ungrouped(row_counts, has_equal_targets, expected_group_count):
    rng = np.random.default_rng(0)
    values = np.repeat(rng.random((len(row_counts), 4)), row_counts, axis=0)
    targets = np.zeros(len(values)) if has_equal_targets else rng.random(len(values))
    assert group_rows(values, targets, None).groups.max() + 1 == expected_group_count


def test_extreme_values_that_recur_do_not_raise_outlier_rate():
    frame = make_blobs_table([6000, 6000])
    rng = np.random.default_rng(1)
    frame["x3"] += np.where(rng.random(len(frame)) < 0.017, rng.uniform(60, 100, len(frame)), 0)
    trained = train_quick_model(frame[:3000], k=15, as_is=True)
    values = frame[3000:].drop(columns="y").to_numpy()
    assert 0.005 < trained.model.predict_batch(values).outlier.mean() < 0.015
