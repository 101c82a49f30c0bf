"""Empirical coverage of prediction sets and intervals, and the outlier rate, on new rows."""

import numpy as np
import pytest

import knnserve
from knnserve.inference.conformal import ConformalCalibration
from tests.training.support import (
    build_frame,
    make_blobs_table,
    make_linear_table,
    train_quick_model,
)


def predict_frame(trained, frame, coverage=0.9, **options):
    values = frame.drop(columns="y").to_numpy()
    return trained.model.predict_batch(values, coverage=coverage, **options)


@pytest.mark.parametrize("options", [{"k": 1}, {}, {"space": "learned"}])
@pytest.mark.parametrize("coverage", [0.8, 0.95])
def test_prediction_sets_reach_nominal_coverage_for_each_class(options, coverage):
    trained = train_quick_model(make_blobs_table([2000, 700, 300]), **options)
    test_frame = make_blobs_table([4000, 4000, 4000], seed=1)
    batch = predict_frame(trained, test_frame, coverage)
    for class_index, label in enumerate("abc"):
        assert batch.sets[test_frame["y"] == label, class_index].mean() > coverage - 0.04
    assert batch.sets[np.arange(len(test_frame)), batch.predictions].all()
    assert batch.sets.sum(axis=1).mean() < 2


def test_prediction_sets_are_singletons_for_separable_classes():
    trained = train_quick_model(make_blobs_table([200, 200], class_separation=5))
    test_frame = make_blobs_table([500, 500], class_separation=5, seed=1)
    assert (predict_frame(trained, test_frame).sets.sum(axis=1) == 1).all()


def test_rare_class_increases_calibration_neighbor_count():
    rare_class_frame = make_blobs_table([0, 2000], class_separation=1.5, seed=99)
    # The class has 85 calibration rows, so its coverage varies by about 3 percentage points.
    models = [
        train_quick_model(make_blobs_table([3000, 100], class_separation=1.5, seed=seed), k=5)
        for seed in range(6)
    ]
    assert 128 in {trained.model.calibration.neighbor_count for trained in models}
    assert np.mean([trained.card["test"]["coverage"]["mean_size"] for trained in models]) < 1.8
    assert (
        np.mean([predict_frame(trained, rare_class_frame).sets[:, 1].mean() for trained in models])
        > 0.88
    )
    assert knnserve.train().model.calibration.neighbor_count == 32


def test_unattainable_coverage_returns_all_classes():
    trained = train_quick_model(make_blobs_table([30, 30]))
    assert predict_frame(trained, make_blobs_table([9, 9]), 0.999).sets.all()


def test_prediction_sets_include_rare_class_only_near_its_rows():
    frame = make_blobs_table([200, 200, 2], class_separation=8)
    prediction_sets = predict_frame(train_quick_model(frame), frame).sets[:, 2]
    assert prediction_sets[frame["y"] == "c"].all()
    assert not prediction_sets[frame["y"] == "a"].any()


@pytest.mark.parametrize("options", [{"k": 1}, {"space": "weighted"}])
def test_prediction_intervals_reach_nominal_coverage(options):
    test_frame = make_linear_table(5000, seed=1)
    low, high = predict_frame(
        train_quick_model(make_linear_table(1500), **options), test_frame
    ).intervals.T
    assert 0.88 <= ((low <= test_frame["y"]) & (test_frame["y"] <= high)).mean() <= 0.93


def test_prediction_intervals_widen_with_noise_and_are_finite():
    trained = train_quick_model(make_linear_table(1000), space="weighted")
    test_frame = make_linear_table(1000, seed=1)
    widths = np.ptp(predict_frame(trained, test_frame).intervals, axis=1)
    assert widths[test_frame["x0"] > 0.8].mean() > 2 * widths[test_frame["x0"] < 0.2].mean()
    assert np.isfinite(predict_frame(trained, test_frame, 0.999999).intervals).all()


@pytest.mark.parametrize("frame", [make_blobs_table([100, 100]), make_linear_table(200)])
def test_neighbor_count_does_not_change_conformal_regions(frame):
    trained = train_quick_model(frame)
    default_batch, extended_batch = (
        predict_frame(trained, frame),
        predict_frame(trained, frame, neighbor_count=120),
    )
    assert default_batch.conformal_regions.tolist() == extended_batch.conformal_regions.tolist()


@pytest.mark.parametrize("embedding_name", ["standard", "whitened", "blended"])
def test_outlier_rate_is_low_in_distribution(embedding_name):
    trained = train_quick_model(
        make_blobs_table([150, 150], feature_count=60), space=embedding_name
    )
    test_frame = make_blobs_table([2000, 2000], feature_count=60, seed=1)
    assert predict_frame(trained, test_frame).outlier.mean() <= 0.02


@pytest.mark.parametrize("embedding_name", ["standard", "weighted"])
def test_outlier_rate_is_low_for_skewed_columns(embedding_name):
    values = np.exp(np.random.default_rng(0).normal(size=(4000, 300)))
    frame = build_frame(values, values[:, 0] > 1)
    assert (
        predict_frame(
            train_quick_model(frame[:300], space=embedding_name), frame[300:]
        ).outlier.mean()
        <= 0.02
    )


def test_neural_embedding_is_calibrated_on_random_labels():
    """With about 100 calibration rows, coverage varies by several percentage points by seed."""
    evaluations = []
    for rng in map(np.random.default_rng, range(6)):
        frame = build_frame(rng.normal(size=(720, 140)), rng.permutation(720) % 2)
        model = knnserve.train(frame[:120], "y", space="neural", tolerate="all").model
        evaluations.append(knnserve.evaluate(model, frame[120:]))
    coverages = [evaluation["coverage"]["measured"] for evaluation in evaluations]
    assert coverages[0] > 0.85
    assert np.mean(coverages) > 0.88
    assert max(evaluation["outliers"] for evaluation in evaluations) < 0.03


def test_novelty_is_corrected_for_fold_size():
    """In two dimensions, neighbour distances are about 12% larger in a fold than in the model."""
    values = np.random.default_rng(0).random((26_000, 2))
    frame = build_frame(values, values[:, 0] > 0.5)
    trained = knnserve.train(frame[:6000], "y", space="standard", all_rows=False)
    novelty = predict_frame(trained, frame[6000:]).novelty
    assert novelty.mean() == pytest.approx(0.5, abs=0.03)
    assert (novelty >= 0.99).mean() == pytest.approx(0.01, abs=0.005)


def test_outlier_rate_is_calibrated_with_near_duplicates():
    """Additional rows give more samples a near duplicate, but barely reduce the largest scores."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(2000, 10))[rng.integers(2000, size=24_000)]
    values = centers + rng.normal(size=centers.shape) / 100
    frame = build_frame(values, values[:, 0] + rng.random(len(values)) > 0.8)
    trained = knnserve.train(frame[:4000], "y", space="standard", all_rows=False)
    assert 0.005 < predict_frame(trained, frame[4000:]).outlier.mean() < 0.02


def test_wine_outlier_scores_equal_leave_one_out_distances():
    model = knnserve.train().model
    distances = model.kneighbors(model.state.reference_values, 16)[0]
    assert model.state.outlier_scores == pytest.approx(np.sort(distances[:, 1:].mean(axis=1)))


@pytest.mark.parametrize(
    "corrupt_arrays",
    [
        {"counts": np.array([151.0])},
        {"counts": np.array([50.0, 50, 50])},
        {"counts": np.array([-1.0, 2, 150])},
        {"scores": np.zeros((151, 1))},
        {"scores": np.full(151, np.nan)},
        {"parameters": np.empty(0)},
        {"parameters": np.array([0.0, 1])},
    ],
)
def test_calibration_rejects_corrupt_arrays(corrupt_arrays):
    state = knnserve.train().model.state
    with pytest.raises(ValueError, match="invalid calibration"):
        ConformalCalibration(state.calibration | corrupt_arrays, state.targets, 3)
