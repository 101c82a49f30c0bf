"""Among many classes, none is in every prediction set only because it has few calibration rows."""

import numpy as np
import pytest

import knnserve
from knnserve.inference.conformal import ConformalCalibration, fit_calibration
from tests.training.support import build_frame


def is_absent_class_in_set(class_scores, coverage, parameters=(1, 1, 1)):
    """Return whether class 1 is in the set of a sample whose only neighbour has class 0."""
    arrays = {
        "scores": np.array([2.0] * 500 + class_scores),
        "counts": np.array([500.0, len(class_scores)]),
        "parameters": np.array(parameters, float),
    }
    calibration = ConformalCalibration(arrays, np.array([0.0, 1.0]), 2)
    neighbors = np.zeros((1, 1), np.int64), np.ones((1, 1))
    return calibration.predict_sets(*neighbors, np.zeros(1), coverage)[0, 1]


@pytest.mark.parametrize(
    ("class_scores", "coverage"), [([2.0] * 11 + [0.0], 0.9), ([2.0] * 12, 0.95)]
)
def test_only_pooling_excludes_a_small_class_without_support(class_scores, coverage):
    assert not is_absent_class_in_set(class_scores, coverage)
    assert is_absent_class_in_set(class_scores, coverage, parameters=(1, 1))


def test_a_class_that_is_often_absent_stays_in_every_set():
    assert is_absent_class_in_set([2.0] * 6 + [0.0] * 6, 0.9)


def predict_cluster_sets(is_misclassified, *, neighbor_count, k, coverage):
    """Return the prediction sets and the classes of 1,000 queries among 10 clusters."""
    targets, y_true = np.repeat(np.arange(10.0), 150), np.arange(1000.0) % 10
    predictions = (y_true + is_misclassified) % 10
    indices = (150 * predictions.astype(int)[:, None] + 149 - np.arange(neighbor_count)) % 1500
    distances = np.tile(np.arange(float(neighbor_count)), (1000, 1))
    arrays = fit_calibration(
        indices, distances, predictions, y_true, targets, 10, k=k, reference_fraction=1.0
    )
    calibration = ConformalCalibration(arrays, targets, 10)
    return calibration.predict_sets(indices, distances, predictions, coverage), y_true


def test_score_uses_k_neighbors_if_classes_are_often_absent_from_fewer():
    """Each class is a cluster of 150 rows, and 30% of the queries are nearer to the next class."""
    is_misclassified = np.random.default_rng(0).random(1000) < 0.3
    sets, y_true = predict_cluster_sets(is_misclassified, neighbor_count=255, k=255, coverage=0.9)
    assert sets[np.arange(1000), y_true.astype(int)].mean() >= 0.9
    assert sets.sum(axis=1).max() <= 2


def test_sets_of_many_small_classes_are_small_and_reach_their_coverage(tmp_path):
    rng = np.random.default_rng(0)
    class_indices = np.arange(3600) % 40
    values = 2 * rng.normal(size=(40, 6))[class_indices] + rng.normal(size=(3600, 6))
    frame = build_frame(values, np.char.add("class ", class_indices.astype(str)))
    knnserve.train(frame[:600], "y", search="quick").save(tmp_path / "model.joblib")
    model = knnserve.load(tmp_path / "model.joblib")
    sets = model.predict_batch(values[600:], coverage=0.95).sets
    is_true_class = np.array(frame["y"][600:].tolist())[:, None] == model.classes
    assert sets[is_true_class].mean() > 0.93
    assert sets.sum(axis=1).mean() < 4


def test_score_uses_more_neighbors_than_k_if_high_coverage_needs_them():
    """Each class is a cluster of 150 rows, and 3% of the queries are nearer to the next class."""
    is_misclassified = np.arange(1000) < 30
    sets, y_true = predict_cluster_sets(is_misclassified, neighbor_count=400, k=63, coverage=0.99)
    assert sets[np.arange(1000), y_true.astype(int)].mean() >= 0.99
    assert sets.sum(axis=1).max() <= 2
