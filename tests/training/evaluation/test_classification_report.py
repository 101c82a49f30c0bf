"""Tests of the model card's test metrics, and of evaluation on a later table."""

import json

import numpy as np
import pytest
from sklearn import metrics

import knnserve
from knnserve_training.evaluation import model_evaluation
from tests.training.support import (
    has_note,
    make_blobs_table,
    select_held_out_rows,
    train_quick_model,
)


def test_card_probability_metrics_match_pipeline(monkeypatch):
    monkeypatch.setattr(model_evaluation, "_MAX_CHUNK_ELEMENTS", 30)
    frame = make_blobs_table([100, 80, 60], class_separation=1)
    trained = train_quick_model(frame)
    test_frame, test = select_held_out_rows(trained, frame), trained.card["test"]
    probabilities = trained.pipeline.predict_proba(test_frame.drop(columns="y"))
    auc = metrics.roc_auc_score(test_frame["y"], probabilities, multi_class="ovr")
    assert test["auc"] == pytest.approx(auc, abs=1e-4)
    assert test["log_loss"] == pytest.approx(
        metrics.log_loss(test_frame["y"], probabilities), abs=1e-4
    )
    assert (test["judged_by"], test["calibration"]["label"]) == ("accuracy", None)
    correct_count = sum(entry["rows"] * entry["observed"] for entry in test["calibration"]["bins"])
    assert correct_count / len(test_frame) == pytest.approx(test["accuracy"], abs=1e-3)


@pytest.fixture(scope="module")
def imbalanced_model():
    return train_quick_model(make_blobs_table([100, 1900], class_separation=1.2), k=101)


def test_imbalanced_target_uses_auc_as_primary_metric(imbalanced_model):
    test, baseline = imbalanced_model.card["test"], imbalanced_model.card["baseline"]
    assert test["accuracy"] <= baseline["accuracy"]
    assert (test["judged_by"], test["calibration"]["label"]) == ("auc", "a")
    assert baseline["average_precision"] == 0.05
    assert imbalanced_model.card["beats_baseline"] and not has_note(imbalanced_model, "baseline")


def test_uninformative_imbalanced_model_reports_baseline_note():
    assert has_note(
        train_quick_model(make_blobs_table([100, 1900], class_separation=0), k=101),
        "for ranking the rows at random",
    )


def test_evaluate_handles_absent_and_unknown_classes(imbalanced_model):
    frame = make_blobs_table([20, 200], class_separation=1.2, seed=1)
    result = knnserve.evaluate(imbalanced_model.model, frame[frame["y"] == "b"])
    assert (result["auc"], result["baseline"]["auc"], result["judged_by"]) == (None, None, "brier")
    json.dumps(result, allow_nan=False)

    original_result = knnserve.evaluate(imbalanced_model.model, frame)
    frame.loc[frame.index[frame["y"] == "b"][:5], "y"] = "new"
    result = knnserve.evaluate(imbalanced_model.model, frame)
    assert result["zero_shares"] == original_result["zero_shares"] + 5
    assert result["auc"] == original_result["auc"]
    assert np.isfinite(result["log_loss"]) and result["log_loss"] > original_result["log_loss"]
