"""Tests of scale invariance, and of the rejection of out-of-range magnitudes."""

import numpy as np
import pytest

import knnserve
from knnserve.errors import GateError, TableError
from knnserve_training.evaluation.metrics import compute_confidence_intervals, compute_metrics
from tests.training.support import make_linear_table, train_quick_model

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

#: About 1e98 and 1e-99. Powers of two change no rounding, so results must be equal.
SCALES = [2.0**325, 2.0**-329]


def scale_column(frame, column, scale):
    return frame.assign(**{column: frame[column] * scale})


def compute_relative_results(column, scale):
    train_frame, test_frame = (
        scale_column(make_linear_table(80, seed=seed), column, scale) for seed in range(2)
    )
    model = knnserve.train(train_frame, "y", space=["neural", "standard"]).model
    unit = scale if column == "y" else 1
    results = [model.card["selected"]["k"], model.card["features"][0]["weight"]]
    for scores in model.card["test"], knnserve.evaluate(model, test_frame):
        results += [scores["r2"], *scores["intervals"]["r2"], scores["outliers"]]
        in_target_units = scores["rmse"], scores["mae"], scores["coverage"]["mean_width"]
        results += [value / unit for value in (*in_target_units, *scores["intervals"]["rmse"])]
    return results


@pytest.fixture(scope="module")
def unscaled_results():
    return compute_relative_results("y", 1)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("column", ["y", "x0"])
def test_results_are_independent_of_scale(column, scale, unscaled_results):
    assert compute_relative_results(column, scale) == pytest.approx(unscaled_results, rel=1e-4)


@pytest.mark.parametrize("scale", SCALES)
def test_gate_is_independent_of_scale(scale):
    frame = scale_column(make_linear_table(300), "y", scale)
    accurate_model, underfit_model = (
        train_quick_model(frame, space="weighted"),
        train_quick_model(frame, k=150),
    )
    train_quick_model(frame, space="weighted", must_beat=underfit_model, require=f"rmse<={scale}")
    with pytest.raises(GateError, match="does not outperform"):
        train_quick_model(frame, k=150, must_beat=accurate_model)


@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e170])
def test_scores_are_independent_of_scale(scale):
    y_true, y_pred = np.array([1.0, 2, 3, 6]), np.array([2.0, 2, 2, 6])
    scores = compute_metrics(y_true * scale, y_pred * scale, 0)
    assert scores["r2"] == pytest.approx(1 - 2 / 14)
    assert scores["rmse"] / scale == pytest.approx(0.5**0.5)
    expected = compute_confidence_intervals(y_true, y_pred, 0, np.arange(4))["r2"]
    assert (
        compute_confidence_intervals(y_true * scale, y_pred * scale, 0, np.arange(4))["r2"]
        == expected
    )


def test_r2_is_finite_and_negative_for_targets_in_a_far_smaller_unit():
    model = train_quick_model(make_linear_table(100)).model
    r2 = knnserve.evaluate(model, scale_column(make_linear_table(50, seed=1), "y", 1e-170))["r2"]
    assert -np.inf < r2 < -1e100


@pytest.mark.parametrize("column", ["y", "x0"])
@pytest.mark.parametrize(
    ("scale", "message"), [(1e-170, "range .* of at least 1e-100"), (1e170, r"within 1e\+100 of 0")]
)
def test_out_of_range_magnitude_is_rejected(column, scale, message):
    frame = scale_column(make_linear_table(50), column, scale)
    with pytest.raises(TableError, match=f'column "{column}".*{message}'):
        train_quick_model(frame)
    with pytest.raises(TableError, match=f'column "{column}".*{message}'):
        knnserve.KNNRegressor(search="quick").fit(frame.drop(columns="y"), frame.y)


def test_value_whose_squared_distance_would_overflow_is_rejected():
    frame = scale_column(make_linear_table(50), "x0", 1e-90)
    frame.loc[3, "x0"] = 1e90
    with pytest.raises(TableError, match=r"found 1e\+90 in row 3"):
        train_quick_model(frame)
