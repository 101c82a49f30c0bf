"""Tied votes among duplicate rows, in training, `add` and the saved Pipeline."""

import joblib
import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve_training.settings import WEIGHT_FUNCTIONS

SAMPLE = pd.DataFrame({"a": [1], "b": [1]})


def make_grid_table(row_count, positive_rate, seed=0):
    """Return rows at 25 distinct points, whose target `y` is 1 with probability `positive_rate`."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers(5, size=(row_count, 2)), columns=["a", "b"])
    return table.assign(y=(rng.random(row_count) < positive_rate) * 1)


def train_quick_model(table, task="classification", weights="uniform"):
    options = {"search": "quick", "k": 15, "weights": weights, "all_rows": True}
    return knnserve.train(table, "y", task=task, **options)


def predict_mean(predictor, task, samples=SAMPLE):
    if task == "regression":
        return predictor.predict(samples)
    return predictor.predict_proba(samples)[:, 1]


def compute_positive_rate_at_sample(table):
    return table.query("a == 1 and b == 1")["y"].mean()


@pytest.mark.parametrize("weights", WEIGHT_FUNCTIONS)
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_vote_includes_all_duplicates_in_table_sorted_by_target(task, weights, tmp_path):
    table = make_grid_table(5000, 0.6).sort_values("y")
    train_quick_model(table, task, weights).save(tmp_path / "model.joblib")
    expected = compute_positive_rate_at_sample(table)
    model, pipeline = (load(tmp_path / "model.joblib") for load in (knnserve.load, joblib.load))
    assert predict_mean(model, task) == pytest.approx(expected, abs=1e-12)
    tolerance = 1e-12 if task == "regression" else 1 / 15
    assert predict_mean(pipeline, task) == pytest.approx(expected, abs=tolerance)


def test_vote_includes_added_duplicates():
    initial_table, added_table = make_grid_table(1000, 0.35), make_grid_table(12_000, 0.63, seed=1)
    model = knnserve.add(train_quick_model(initial_table).model, added_table, force=True).model
    expected = compute_positive_rate_at_sample(pd.concat([initial_table, added_table]))
    assert model.predict_proba(SAMPLE)[0, 1] == pytest.approx(expected, abs=1e-12)


def test_filter_and_explanation_count_all_duplicates():
    table = make_grid_table(5000, 0.6).sort_values("y")
    model = train_quick_model(table, "regression").model
    (explanation,) = model.explain(SAMPLE)
    total = explanation["base"] + sum(explanation["contributions"].values())
    assert total == pytest.approx(compute_positive_rate_at_sample(table))
    for where in "a=1", "a<4", ["a=1", "b=1"]:
        output_table = model.predict_table(SAMPLE, where=where)
        assert output_table["filtered_prediction"][0] == pytest.approx(
            compute_positive_rate_at_sample(table)
        )


def test_selection_scores_vote_of_all_tied_rows():
    table = make_grid_table(5000, 0.5).sort_values("y")
    card = knnserve.train(table, "y", task="regression", search="quick", k=1).model.card
    # One duplicate's vote has an RMSE of 0.71, and the mean of all has 0.5.
    assert max(entry["rmse"] for entry in card["candidates"]) < 0.55
