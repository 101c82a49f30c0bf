"""The /explain route and its limit on the number of samples."""

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve_app.server.inference import (
    ScoringJob,
    ScoringOptions,
    check_explanation_limit,
    estimate_explanation_cost,
)
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.monitoring.metrics import MetricsRegistry
from knnserve_app.server.settings import Settings
from tests.support import MIXED_SAMPLE, WINE_SAMPLE


def test_explain_returns_prediction_and_python_explanation(mixed_server, mixed_file):
    prediction = mixed_server.client.post("/predict", json=MIXED_SAMPLE).json()
    (explanation,) = knnserve.load(mixed_file).explain([MIXED_SAMPLE])
    assert (
        mixed_server.client.post("/explain", json=MIXED_SAMPLE).json() == prediction | explanation
    )
    batch = mixed_server.client.post("/explain", json=[MIXED_SAMPLE] * 70).json()
    assert batch == [prediction | explanation] * 70
    assert mixed_server.client.post("/explain", json=[]).json() == []


def test_contrast_has_neighbor_format(wine_server):
    result = wine_server.client.post("/explain", json=WINE_SAMPLE).json()
    neighbors = wine_server.client.post("/neighbors?k=151", json=WINE_SAMPLE).json()["neighbors"]
    assert result["contrast"] == next(n for n in neighbors if n["label"] != result["label"])


def test_regression_explanation_has_no_contrast(regression_server):
    result = regression_server.client.post("/explain", json={"area": 180, "age": 40}).json()
    total = result["base"] + sum(result["contributions"].values())
    assert total == pytest.approx(result["prediction"])
    assert result["contributions"]["area"] > 150 > 20 > abs(result["contributions"]["age"])
    assert "contrast" not in result


def test_explain_rejects_too_many_samples(wine_server):
    response = wine_server.client.post("/explain", json=[WINE_SAMPLE] * 257)
    assert response.status_code == 413
    assert "at most 256 samples to explain" in response.json()["detail"][0]["msg"]


def train_random_model(row_count, feature_count):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, feature_count)))
    table = table.add_prefix("x").assign(label=np.where(table[0] > 0, "a", "b"))
    return knnserve.train(table, "label", space="standard", k=5, weights="uniform").model


def test_limit_decreases_with_model_width():
    model = train_random_model(200, 1_000)
    loaded_model = LoadedModel(model, Settings(), MetricsRegistry(None))
    values = model.state.reference_values
    assert (
        ScoringJob(loaded_model, values[:20], ScoringOptions(needs_explanations=True)).block_size
        == 1
    )
    # The number of searches alone would admit 47 samples.
    with pytest.raises(knnserve.TooLargeError, match=r"at most [23]\d samples to explain"):
        ScoringJob(loaded_model, values[:45], ScoringOptions(needs_explanations=True))


def test_model_above_cost_limit_explains_one_sample_per_request(wine_file):
    model = knnserve.load(wine_file)
    model.cost_per_sample = 10**9  # The cost of a search among a million rows of 1,000 features.
    check_explanation_limit(model, 1, 50_000)
    with pytest.raises(knnserve.TooLargeError, match="at most 1 samples to explain"):
        check_explanation_limit(model, 2, 50_000)


def test_cost_estimate_accounts_for_pruning_in_low_dimensions():
    small_cost, large_cost = (
        estimate_explanation_cost(train_random_model(n, 3)) for n in (1_000, 20_000)
    )
    assert large_cost == pytest.approx(small_cost, rel=0.1)
