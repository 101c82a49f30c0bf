"""Tests of detecting, reporting and clipping extreme values, and of false positives."""

import numpy as np
import pytest

import knnserve
from knnserve.errors import TableError
from knnserve_training.data.extreme_values import (
    CLIPPING_CRITERION,
    EXCLUSION_CRITERION,
    clip_extreme_values,
    find_extreme_values,
)
from tests.training.support import has_note, make_blobs_table, make_linear_table, train_quick_model

ROW_COUNT = 500
DISTRIBUTIONS = {
    "normal": lambda rng: rng.normal(50, 5, ROW_COUNT),
    "lognormal": lambda rng: rng.lognormal(0, 1.5, ROW_COUNT),
    "pareto": lambda rng: rng.pareto(2, ROW_COUNT),
    "student": lambda rng: rng.standard_t(2, ROW_COUNT),
    "binary": lambda rng: rng.integers(2, size=ROW_COUNT) * 1.0,
    "counts": lambda rng: rng.negative_binomial(0.3, 0.2, ROW_COUNT) * 1.0,
    "zero_inflated": lambda rng: rng.lognormal(3, 1, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.06),
}


def replace_cells(frame, cells):
    frame = frame.copy()
    for (row, column), value in cells.items():
        frame.loc[row, column] = value
    return frame


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_distribution_tails_are_rarely_flagged_as_extreme(distribution):
    rng = np.random.default_rng(0)
    columns = [DISTRIBUTIONS[distribution](rng) for _ in range(300)]
    assert sum(find_extreme_values(column, CLIPPING_CRITERION).any() for column in columns) <= 3
    assert not any(find_extreme_values(column, EXCLUSION_CRITERION).any() for column in columns)


@pytest.mark.parametrize("criterion", [CLIPPING_CRITERION, EXCLUSION_CRITERION])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("extremes", [[9999999], [-9999999], [1e8] * 5, [1e8, -1e12, 1e90]])
def test_only_injected_values_are_flagged_as_extreme(distribution, extremes, criterion):
    column = DISTRIBUTIONS[distribution](np.random.default_rng(1))
    column[: len(extremes)], column[-20:] = extremes, np.nan
    assert np.flatnonzero(find_extreme_values(column, criterion)).tolist() == [
        *range(len(extremes))
    ]


@pytest.mark.parametrize(
    "column",
    [
        np.r_[np.zeros(499), 1e6],
        np.r_[np.zeros(495), 1, 1, 2, 3, 5000],
        np.r_[np.linspace(0, 1, 470), np.linspace(1e6, 2e6, 30)],
        np.array([1, 2, 3, 4, 1e6]),
        np.full(50, np.nan),
    ],
    ids=["constant", "few_nonzero", "subpopulation", "few_rows", "all_missing"],
)
def test_inconclusive_column_has_no_extreme_values(column):
    assert not find_extreme_values(column, CLIPPING_CRITERION).any()


def test_clipping_preserves_input_missing_values_and_categories():
    column = np.r_[np.arange(50.0), np.nan, 1e6]
    values = np.column_stack([column, column])
    clipped = clip_extreme_values(values, np.array([0, 10**6 + 1]))
    np.testing.assert_array_equal(clipped, np.column_stack([np.r_[column[:-1], 49], column]))
    np.testing.assert_array_equal(values[:, 0], column)


@pytest.mark.parametrize("space", ["neural", "standard", "blended"])
def test_extreme_features_do_not_increase_regression_error(space):
    baseline_frame, test_frame = make_linear_table(300), make_linear_table(1000, seed=1)
    corrupted = replace_cells(
        baseline_frame, {(7, "x0"): 9999999, (9, "x0"): -1e30, (11, "x1"): 1e100}
    )
    models = [
        train_quick_model(frame, space=space, k=9).model for frame in (baseline_frame, corrupted)
    ]
    expected, actual = (knnserve.evaluate(model, test_frame) for model in models)
    assert actual["rmse"] < 1.05 * expected["rmse"]
    assert actual["coverage"]["measured"] > 0.85
    assert actual["outliers"] < 0.05
    expected_weight, weight = (model.card["features"][0]["weight"] for model in models)
    assert weight == pytest.approx(expected_weight, abs=0.1)


def test_extreme_features_do_not_reduce_accuracy_or_hide_outliers():
    baseline_frame, test_frame = (
        make_blobs_table([150, 150], class_separation=4),
        make_blobs_table([500, 500], class_separation=4, seed=1),
    )
    corrupted = replace_cells(baseline_frame, {(row, "x0"): 1e7 * row for row in range(1, 6)})
    models = [
        train_quick_model(frame, tolerate="limits").model for frame in (baseline_frame, corrupted)
    ]
    expected, actual = (knnserve.evaluate(model, test_frame)["accuracy"] for model in models)
    assert actual > expected - 0.01
    assert knnserve.evaluate(models[1], test_frame.assign(x0=test_frame.x0 + 40))["outliers"] == 1


def test_extreme_feature_is_reported_and_excluded_from_limits():
    frame = replace_cells(make_linear_table(200), {(7, "x0"): 9999999})
    trained = train_quick_model(frame, all_rows=True)
    assert has_note(trained, '"x0" has an extreme value: 9999999 in row 7 ')
    feature, inliers = trained.card["features"][0], frame.x0.drop(7)
    assert feature["observed"] == [inliers.min(), inliers.max()]
    assert feature["limits"][1] < 2
    assert feature["tolerates"] == []
    assert 9999999 in trained.model.state.reference_values


def test_remove_drops_only_the_note_of_the_removed_cell():
    frame = replace_cells(make_linear_table(200), {(7, "x0"): 9999999, (70, "x1"): -8888888})
    updated = knnserve.remove(train_quick_model(frame, all_rows=True).model, row=[7])
    assert not has_note(updated, "9999999")
    assert has_note(updated, "-8888888 in row 70")


def test_extreme_targets_are_excluded_and_reported():
    baseline_frame, test_frame = make_linear_table(200), make_linear_table(100, seed=1)
    corrupted = replace_cells(baseline_frame, {(7, "y"): 9999999, (150, "y"): -5000})
    trained = train_quick_model(corrupted, all_rows=True)
    assert has_note(trained, '"y" has extreme values: 9999999 in row 7, -5000 in row 150 ')
    assert sorted(trained.model.state.row_numbers) == baseline_frame.drop([7, 150]).index.tolist()
    assert trained.card["data"]["unlabelled_rows"] == 2
    expected = train_quick_model(baseline_frame.drop([7, 150]), all_rows=True).model.predict(
        test_frame
    )
    np.testing.assert_array_equal(trained.model.predict(test_frame), expected)


def test_as_is_keeps_extreme_targets():
    trained = train_quick_model(
        replace_cells(make_linear_table(200), {(7, "y"): 9999999}), all_rows=True, as_is=True
    )
    assert trained.model.state.targets.max() == 9999999


def test_heavy_tailed_table_is_unchanged():
    frame = make_linear_table(400)
    frame = frame.assign(y=np.exp(frame.y), x1=1 / frame.x1, x2=(frame.x2 > 0.9) * 1e4 * frame.x3)
    trained = train_quick_model(frame, all_rows=True)
    assert not has_note(trained, "extreme")
    assert trained.card["rows"]["reference"] == 400
    assert trained.card["features"][1]["observed"][1] == frame.x1.max()


def test_add_rejects_an_extreme_target_unless_forced():
    model = train_quick_model(make_linear_table(200), all_rows=True).model
    new_rows = replace_cells(make_linear_table(20, seed=1), {(3, "y"): 9999999})
    with pytest.raises(TableError, match="found 9,999,999"):
        knnserve.add(model, new_rows)
    assert knnserve.add(model, new_rows, force=True).card["rows"]["reference"] == 220
