"""The residual score: detection, attribution, consistency across interfaces, and updates."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.inference.residuals import NO_RESIDUAL_MODEL, compute_residuals
from knnserve.rows.changes import RowChange
from knnserve.rows.live_rows import LiveRows
from tests.support import start_server
from tests.training.support import build_frame, train_quick_model

CHANNELS = np.arange(40)
BAND = np.where((CHANNELS >= 20) & (CHANNELS < 23), 0.03, 0)
BROAD_BAND = 0.02 * 0.5 ** (2 * (CHANNELS - 28) / 10) ** 2
BAND_NAMES = {"x20", "x21", "x22"}


def make_spectra(row_count, seed=0):
    """Return mixtures of three broad peaks, with noise far below the height of `BAND`."""
    rng = np.random.default_rng(seed)
    peaks = np.exp(-(((CHANNELS - np.array([[5], [20], [35]])) / 12) ** 2))
    amounts = rng.uniform(1, 2, (row_count, 3))
    values = 2 + amounts @ peaks + rng.normal(0, 0.001, (row_count, len(CHANNELS)))
    return build_frame(values, amounts[:, 0])


SPECTRA = make_spectra(300)
CLEAN_SAMPLES = make_spectra(100, seed=1).drop(columns="y")
BAND_SAMPLES = CLEAN_SAMPLES + BAND


@pytest.fixture(scope="module")
def trained():
    return train_quick_model(SPECTRA, k=5, tolerate=["gaps", "limits"])


@pytest.fixture(scope="module")
def model(trained):
    return trained.model


def find_outliers(model, samples):
    return model.predict_table(samples)["outlier"].to_numpy(bool)


def test_added_band_is_flagged_only_by_residual_score(model):
    distance_model = knnserve.Model(
        replace(model.state, residual_model=NO_RESIDUAL_MODEL), model.card
    )
    assert find_outliers(distance_model, BAND_SAMPLES).mean() < 0.05
    assert find_outliers(model, BAND_SAMPLES).all()
    assert find_outliers(model, CLEAN_SAMPLES).mean() < 0.05


def test_broad_band_is_flagged_and_located(model):
    samples = CLEAN_SAMPLES + BROAD_BAND
    assert find_outliers(model, samples).mean() >= 0.9
    for explanation in model.explain(samples[:5]):
        assert abs(int(explanation["unusual"][0].removeprefix("x")) - 28) <= 3


def test_residuals_match_least_squares_regression():
    values = np.random.default_rng(0).normal(size=(2000, 3)) @ np.triu(np.ones((3, 3))) + 1000
    state = train_quick_model(
        build_frame(values, values[:, 0] ** 2 + values[:, 1]), k=5
    ).model.state
    rows = state.reference_values
    design = np.c_[np.ones(len(rows)), rows[:, 1:]]
    errors = rows[:, 0] - design @ np.linalg.lstsq(design, rows[:, 0], rcond=None)[0]
    residuals = [compute_residuals(state.residual_model, row)[0] for row in rows]
    np.testing.assert_allclose(residuals, np.abs(errors) / errors.std(), rtol=0.1, atol=0.02)


def test_missing_value_does_not_make_collinear_sample_an_outlier(model):
    samples = CLEAN_SAMPLES.assign(x7=np.nan)
    batch = model.predict_batch(samples.to_numpy())
    residuals = [
        compute_residuals(model.state.residual_model, row) for row in samples.values.copy()
    ]
    assert np.max(residuals) < 4
    assert batch.outlier.mean() < 0.05


def test_unusual_lists_band_channels_first(model):
    for explanation in model.explain(BAND_SAMPLES[:5]):
        assert set(explanation["unusual"][:3]) == BAND_NAMES


def test_score_is_same_in_every_interface_and_batch_size(trained, tmp_path):
    # Fractions of the band give residual scores throughout the calibrated range.
    samples = CLEAN_SAMPLES[:8] + np.linspace(0, 0.6, 8)[:, None] * BAND
    values = samples.to_numpy()
    trained.save(tmp_path / "spectra.joblib")
    expected = trained.model.predict_batch(values).novelty.tolist()
    assert len(set(expected)) > 2
    model = knnserve.load(tmp_path / "spectra.joblib")
    assert [model.predict_batch(row[None]).novelty[0] for row in values] == expected
    assert model.predict_batch(values, neighbor_count=50).novelty.tolist() == expected
    table = model.predict_table(samples, explain=True)
    assert table["novelty"].tolist() == expected
    with start_server(tmp_path / "spectra.joblib") as server:
        for route in ("/predict", "/neighbors", "/explain"):
            results = server.client.post(route, json=samples.to_dict("records")).json()
            assert [result["novelty"] for result in results] == expected
    assert ["; ".join(result["unusual"]) for result in results] == table["unusual"].tolist()
    assert results[0]["unusual"] == [] != results[-1]["unusual"]


def add_live_row(model, sample):
    rows = LiveRows(model)
    [(row_id, stored_sample)] = rows.prepare_rows([sample])
    return rows.apply_changes([RowChange(1, row_id, stored_sample)])


def add_file_row(model, sample):
    return knnserve.add(model, pd.DataFrame([sample]), force=True).model


@pytest.mark.parametrize("add_row", [add_live_row, add_file_row])
def test_added_row_and_similar_samples_are_not_outliers(model, add_row):
    sample = BAND_SAMPLES[:1]
    updated = add_row(model, sample.iloc[0].to_dict() | {"y": 1.5})
    assert not find_outliers(updated, pd.concat([sample, sample + 1e-4])).any()
    assert find_outliers(updated, CLEAN_SAMPLES + np.roll(BAND, 10)).all()


@pytest.mark.parametrize("add_row", [add_live_row, add_file_row])
def test_added_distant_row_is_not_an_outlier(model, add_row):
    sample = 3 * CLEAN_SAMPLES[:1].assign(x3=np.nan)
    assert find_outliers(model, sample).all()
    updated = add_row(model, sample.iloc[0].to_dict() | {"x3": None, "y": 1.5})
    assert not find_outliers(updated, sample).any()


def test_deleted_live_row_is_an_outlier_again(model):
    rows = LiveRows(model)
    [(row_id, sample)] = rows.prepare_rows([BAND_SAMPLES.iloc[0].to_dict() | {"y": 1.5}])
    rows.apply_changes([RowChange(1, row_id, sample)])
    assert not find_outliers(rows.compact(), BAND_SAMPLES[:1]).any()
    assert find_outliers(rows.apply_changes([RowChange(2, row_id, None)]), BAND_SAMPLES[:1]).all()


def test_statistics_after_remove_do_not_depend_on_removed_row(model):
    row_number = int(model.state.row_numbers[0])
    changed_table = SPECTRA.copy()
    changed_table.iloc[row_number, :-1] += BAND
    changed = train_quick_model(changed_table, k=5, tolerate=["gaps", "limits"]).model
    assert not np.array_equal(
        model.state.residual_model.coefficients, changed.state.residual_model.coefficients
    )
    first, second = (knnserve.remove(parent, row=row_number).model for parent in (model, changed))
    for name in ("standardization", "coefficients"):
        np.testing.assert_array_equal(
            getattr(first.state.residual_model, name), getattr(second.state.residual_model, name)
        )
    assert first.state.residual_model.coefficients.shape == (80, 40)
    assert find_outliers(first, BAND_SAMPLES).all()
    assert find_outliers(first, CLEAN_SAMPLES).mean() < 0.05


@pytest.mark.parametrize(
    "changes",
    [
        {"column_indices": np.arange(80)},
        {"coefficients": np.zeros((80, 0))},
        {"standardization": np.zeros((2, 80))},
        {"score_scale": np.nan},
    ],
)
def test_invalid_residual_model_is_rejected(model, changes):
    state = replace(model.state, residual_model=model.state.residual_model._replace(**changes))
    with pytest.raises(ValueError, match="residual"):
        state.validate_arrays()
