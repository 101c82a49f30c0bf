"""Tests that the built-in wine model reproduces the results of scikit-learn."""

import json
from dataclasses import replace

import numpy as np
import pytest

import knnserve
from knnserve.provenance import is_same_card
from knnserve.validation.decoder import check_values
from knnserve_training.data.wine import load_wine_dataset
from knnserve_training.settings import TrainingSettings
from knnserve_training.trainer import train_model
from tests.support import WINE_SAMPLE

WINE = load_wine_dataset()


@pytest.fixture(scope="module")
def model(wine_file):
    return knnserve.load(wine_file)


def test_split_is_stratified(model):
    assert model.card["rows"] == {"total": 178, "reference": 151, "test": 27}
    assert model.card["data"]["class_counts"] == {
        "train": [41, 50, 33],
        "validation": [9, 10, 8],
        "test": [9, 11, 7],
    }


def test_quick_search_scores_all_candidates_and_breaks_tie_by_larger_k(model):
    scores = dict.fromkeys([1, 3, 5, 7, 9, 11, 15], (0.9259, 0.9259))
    scores[1] = scores[15] = (0.963, 0.9628)
    assert model.card["candidates"] == [
        {"k": k, "weights": weights, "space": "standard", "accuracy": accuracy, "f1_macro": f1}
        for k, (accuracy, f1) in scores.items()
        for weights in ("uniform", "distance")
    ]
    assert model.card["selected"] == {"k": 15, "weights": "uniform", "space": "standard"}


def test_card_reports_test_and_baseline_metrics(model):
    card = model.card
    assert card["baseline"] == {
        "accuracy": 0.4074, "precision_macro": 0.1358, "recall_macro": 0.3333, "f1_macro": 0.193,
        "auc": 0.5, "average_precision": 0.3333, "log_loss": 1.0824, "brier": 0.6559,
    }  # fmt: skip
    assert [card["test"][name] for name in card["baseline"]][:6] == [1.0] * 6
    assert card["test"]["confusion"] == [[9, 0, 0], [0, 11, 0], [0, 0, 7]]
    assert card["beats_baseline"] is True


def test_perfect_metrics_have_nonzero_interval_width(model):
    intervals = model.card["test"]["intervals"]
    assert intervals["accuracy"] == [0.8754, 1.0]
    perfect_intervals = [
        bounds for name, bounds in intervals.items() if model.card["test"][name] == 1
    ]
    assert len(perfect_intervals) == 6
    assert all(0.8 < lower < 0.92 and upper == 1 for lower, upper in perfect_intervals)


def test_kneighbors_returns_expected_rows_and_distances(model):
    distances, rows = model.kneighbors([WINE_SAMPLE])
    assert model.predict([WINE_SAMPLE]).tolist() == [0]
    assert rows[0].tolist() == [53, 34, 15, 54, 16, 22, 45, 57, 0, 33, 6, 26, 36, 19, 17]
    assert distances[0].round(4).tolist() == [
        1.7932, 1.8397, 2.0447, 2.2061, 2.2169, 2.3021, 2.3545, 2.3548,
        2.3811, 2.3932, 2.4513, 2.4605, 2.4668, 2.4737, 2.5071,
    ]  # fmt: skip


def test_synthetic_sample_is_predicted_as_class_0(model):
    sample = np.median(model.state.reference_values, axis=0)
    feature_indices = [
        WINE.feature_names.index(name) for name in ("alcohol", "color_intensity", "proline")
    ]
    sample[feature_indices] = np.percentile(
        model.state.reference_values[:, feature_indices], 75, axis=0
    )
    expected = [13.66, 1.86, 2.36, 19.5, 98, 2.4, 2.13, 0.34, 1.56, 6.34, 0.96, 2.78, 1005]
    assert sample == pytest.approx(expected, abs=0.006)
    assert model.predict_proba(np.array([expected])).tolist() == [[1.0, 0.0, 0.0]]


def test_sample_outside_observed_range_is_predicted_and_flagged(model):
    batch = model.predict_batch(check_values(model.schema, WINE.values[[121]]))
    assert batch.predictions.tolist() == [1]
    assert np.array(WINE.feature_names)[batch.extrapolated[0]].tolist() == ["ash", "flavanoids"]


def test_value_scaled_by_ten_is_rejected_or_flagged(model):
    scaled_values = (WINE.values[:, None, :] * (1 + 9 * np.eye(13))).reshape(-1, 13)
    assert (
        model.schema.find_invalid(scaled_values).any(axis=1)
        | model.predict_batch(scaled_values).outlier
    ).mean() >= 0.99


@pytest.mark.parametrize("search", ["quick", "thorough"])
def test_modified_test_rows_affect_only_test_metrics(search):
    settings = TrainingSettings(search, space=["standard", "learned"])
    original_trained = train_model(WINE, settings)
    values = WINE.values.copy()
    test_indices = np.setdiff1d(WINE.row_numbers, original_trained.model.state.row_numbers)
    values[test_indices] = 50 * np.random.default_rng(0).random((len(test_indices), 13))
    modified_trained = train_model(replace(WINE, values=values), settings)

    # Permutation importance is a test metric.
    for entry in *modified_trained.card["features"], *original_trained.card["features"]:
        del entry["importance"]
    for key in ("version", "candidates", "selected", "features"):
        assert modified_trained.card[key] == original_trained.card[key]
    original_scaler, modified_scaler = (
        trained.pipeline["scale"] for trained in (original_trained, modified_trained)
    )
    assert (original_scaler.mean_.tolist(), original_scaler.scale_.tolist()) == (
        modified_scaler.mean_.tolist(),
        modified_scaler.scale_.tolist(),
    )
    assert modified_trained.card["test"]["accuracy"] < 0.7
    assert modified_trained.card["test"]["refused"] == 1
    assert np.sum(modified_trained.card["test"]["confusion"]) == 27


def test_card_round_trips_through_json_and_model_file(model):
    card = knnserve.train().card
    assert json.loads(json.dumps(card, allow_nan=False)) == card
    assert is_same_card(card, model.card)
    assert card["public"] is True
    assert sum(feature["weight"] for feature in card["features"]) == pytest.approx(1)
