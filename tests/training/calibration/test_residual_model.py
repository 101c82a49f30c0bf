"""The false positive rate of the combined outlier score, and the columns that it covers."""

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.inference.novelty import is_outlier_rank
from knnserve_training.calibration.residual_model import compute_score_scale
from tests.training.support import build_frame, train_quick_model

TOLERATE_ALL = ("categories", "gaps", "limits")


def make_correlated_values(rng, row_count, column_count=8):
    return rng.normal(size=(row_count, 1)) + 0.3 * rng.normal(size=(row_count, column_count))


def make_skewed_values(rng, row_count):
    return np.exp(make_correlated_values(rng, row_count))


def make_missing_values(rng, row_count):
    values = make_correlated_values(rng, row_count)
    return np.where(rng.random(values.shape) < 0.15, np.nan, values)


def make_sparse_values(rng, row_count):
    values = make_skewed_values(rng, row_count)
    return np.c_[values * (rng.random(values.shape) < 0.05), values[:, 0], np.ones(row_count)]


def make_wide_values(rng, row_count):
    return make_correlated_values(rng, row_count, 350)


@pytest.mark.parametrize(
    "make_values", [make_skewed_values, make_missing_values, make_sparse_values, make_wide_values]
)
def test_false_positive_rate_is_near_nominal(make_values):
    rng, rates = np.random.default_rng(0), []
    for _ in range(3):
        frame = build_frame(make_values(rng, 1300), rng.normal(size=1300))
        model = train_quick_model(frame[:300], k=5, as_is=True, tolerate=TOLERATE_ALL).model
        assert model.state.residual_model.score_scale > 0
        rates.append(knnserve.evaluate(model, frame[300:])["outliers"])
    assert np.mean(rates) < 0.02


@pytest.mark.parametrize("row_count", [140, 300, 2000])
@pytest.mark.parametrize(("distance_power", "residual_power"), [(0.2, 2), (2, 0.5)])
def test_heavier_tail_does_not_take_the_false_positive_rate(
    row_count, distance_power, residual_power
):
    rng, rates = np.random.default_rng(0), []
    for _ in range(200):
        scores = rng.exponential(size=(2, row_count + 2000)) ** [[distance_power], [residual_power]]
        scores[1] *= compute_score_scale(*scores[:, :row_count])
        ranks = np.sort(scores[:, :row_count].max(axis=0)).searchsorted(scores[:, row_count:])
        rates.append(is_outlier_rank(ranks, row_count, 0.01).mean(axis=1))
    distance_rate, residual_rate = np.mean(rates, axis=0)
    assert distance_rate > 0.006
    assert residual_rate > 0.0005
    assert distance_rate + residual_rate < 0.013


def test_only_a_spectrum_has_band_filters():
    rng = np.random.default_rng(0)
    spectra = rng.normal(size=(200, 80)).cumsum(axis=1)[:, 50:]
    for values, expected_count in (spectra, 60), (make_correlated_values(rng, 200, 30), 30):
        model = train_quick_model(build_frame(values, rng.normal(size=200)), k=5).model
        assert len(model.state.residual_model.column_indices) == expected_count


def test_only_numeric_features_have_residuals():
    rng = np.random.default_rng(0)
    size = rng.uniform(1, 9, 400)
    frame = pd.DataFrame(
        {
            "day": pd.Timestamp("2022-01-03") + pd.to_timedelta(np.arange(400), "D"),
            "embedding": rng.normal(size=(400, 6)).tolist(),
            "shop": rng.choice(["north", "south"], 400),
            "size": size,
            "weight": size + rng.normal(0, 0.02, 400),
            "y": size + np.arange(400) / 50 + rng.normal(0, 0.3, 400),
        }
    )
    model = train_quick_model(frame[:300], time="day", k=5, tolerate=TOLERATE_ALL).model
    offsets = dict(zip(model.schema.names, model.schema.column_offsets, strict=False))
    assert "embedding" in offsets
    expected_indices = [offsets["size"], offsets["weight"]]
    assert model.state.residual_model.column_indices.tolist() == expected_indices
    later = frame[300:].drop(columns="y")
    assert model.predict_table(later)["outlier"].mean() < 0.06
    explanations = model.explain(later[:3].assign(weight=later["weight"][:3] + 0.5))
    assert [set(entry["unusual"]) for entry in explanations] == [{"size", "weight"}] * 3


def test_table_without_numbers_has_no_residual_columns():
    rng = np.random.default_rng(0)
    frame = build_frame(rng.choice(["a", "b", "c"], (120, 3)), rng.normal(size=120))
    assert not train_quick_model(frame, k=5).model.state.residual_model.column_indices.size
