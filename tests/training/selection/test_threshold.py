"""Tests of decision threshold tuning and of fixed thresholds."""

import joblib
import numpy as np
import pytest

import knnserve
from knnserve_training.selection.threshold import tune_threshold
from tests.training.support import make_blobs_table, train_quick_model


def make_calibrated_probabilities(mean_logit, row_count=4000):
    rng = np.random.default_rng(0)
    probabilities = 1 / (1 + np.exp(-rng.normal(mean_logit, 1, row_count)))
    return probabilities, rng.random(row_count) < probabilities, np.arange(row_count)


def test_threshold_changes_only_for_significant_gain():
    assert 0.1 < tune_threshold(*make_calibrated_probabilities(-3)) < 0.3
    assert tune_threshold(*make_calibrated_probabilities(-0.3)) == 0.5
    assert tune_threshold(*make_calibrated_probabilities(-3, row_count=40)) == 0.5


def test_imbalanced_target_lowers_threshold():
    card = knnserve.train(
        make_blobs_table([100, 1900], class_separation=1.2), "y", space="standard"
    ).card
    assert card["selected"]["positive"] == "a"
    assert card["selected"]["threshold"] < 0.35
    assert card["test"]["per_class"][0]["recall"] > 0
    assert f"0.5 and not the model's {card['selected']['threshold']}" in card["selection"]


def test_max_error_disables_threshold_tuning():
    table = make_blobs_table([100, 1900], class_separation=1.2)
    model = knnserve.train(table, "y", space="standard", max_error=0.1).model
    assert model.state.definition.vote_config.threshold == 0.5
    assert model.predict_abstention(table).mean() < 0.03


@pytest.mark.parametrize(
    ("classes", "options", "positive", "threshold"),
    [
        (["no", "yes"], {"threshold": 0.2}, "yes", 0.2),
        (["no", "yes"], {"threshold": 0.8, "positive": "no", "weights": "uniform"}, "no", 0.8),
        ([True, False], {"cost": (9, 1), "positive": "true"}, True, 0.1),
        ([1, 0], {"cost": (1, 3), "positive": "0", "weights": "softmax"}, 0, 0.75),
        ([0.5, 1.5], {"threshold": 0.3, "positive": 0.5}, "0.5", 0.3),
    ],
)
def test_fixed_threshold_applies_to_model_and_pipeline(
    classes, options, positive, threshold, tmp_path
):
    frame, samples = (
        make_blobs_table([90, 40], class_separation=1),
        make_blobs_table([100, 100], seed=1),
    )
    frame["y"] = frame["y"].map(dict(zip("ab", classes, strict=True)))
    train_quick_model(frame, k=5, task="classification", **options).save(tmp_path / "model.joblib")
    model, pipeline = (load(tmp_path / "model.joblib") for load in (knnserve.load, joblib.load))
    assert model.card["selected"].items() >= {("positive", positive), ("threshold", threshold)}
    probabilities, predicted = model.predict_proba(samples), model.predict(samples)
    is_above_threshold = probabilities[:, model.classes.index(positive)] >= threshold
    assert (predicted == positive).tolist() == is_above_threshold.tolist()
    assert pipeline.predict(samples).tolist() == predicted.tolist()
    np.testing.assert_allclose(pipeline.predict_proba(samples), probabilities, atol=1e-9)
