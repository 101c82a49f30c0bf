"""Leave-one-out offsets keep the vote calibrated on texts with noisy labels."""

from functools import partial

import joblib
import numpy as np
import pytest
from scipy.sparse import csr_array

import knnserve
from knnserve.text.offsets import compute_digests
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.metric_learning.design_matrix import DesignMatrix
from knnserve_training.metric_learning.nca import NCAObjective
from knnserve_training.metric_learning.wide_map import train_wide_map
from tests.training.wide_features.support import TOPIC_WORDS, make_noise_texts, make_ticket_table


def make_noisy_table(row_count, *, seed=0):
    """Return tickets with distinctive words, of which half have a random label."""
    rng = np.random.default_rng([2, seed])
    frame = make_ticket_table(row_count, seed=seed)
    random_labels = rng.choice(list(TOPIC_WORDS), row_count)
    return frame.assign(
        text=frame["text"] + " " + make_noise_texts(row_count, seed=seed + 10),
        y=frame["y"].mask(rng.random(row_count) < 0.5, random_labels),
    )


def get_offsets(model):
    return model.schema.features[0].encoder.offsets


@pytest.fixture(scope="module")
def frame():
    return make_noisy_table(700)


@pytest.fixture(scope="module")
def trained(frame):
    return knnserve.train(frame, "y", k=[127])


def test_confidence_matches_the_accuracy(trained):
    samples = make_noisy_table(2000, seed=1)
    confidence = trained.model.predict_proba(samples).max(axis=1).mean()
    accuracy = np.mean(trained.model.predict(samples) == samples["y"])
    assert accuracy > 0.6
    assert confidence == pytest.approx(accuracy, abs=0.07)


def test_confidence_matches_the_accuracy_with_small_classes():
    model = knnserve.train(make_noisy_table(240), "y").model
    samples = make_noisy_table(2000, seed=1)
    confidence = model.predict_proba(samples).max(axis=1).mean()
    assert confidence == pytest.approx(np.mean(model.predict(samples) == samples["y"]), abs=0.07)


def test_map_shifts_undo_what_a_row_memorised_in_its_own_ngram():
    row_count = 60
    training_set = TrainingSet(
        values=np.empty((row_count, 0)),
        targets=np.arange(row_count) % 3.0,
        groups=np.arange(row_count),
        category_counts=np.empty(0, np.int64),
        has_missing_category=np.empty(0, bool),
        class_count=3,
    )
    ngrams = csr_array(np.eye(row_count, dtype=np.float32))
    design = DesignMatrix(ngrams, np.empty((row_count, 0), np.float32))
    train_map = partial(
        train_wide_map, NCAObjective(training_set), design, np.empty((0, 0)), output_width=8
    )
    short, long = (train_map(step_count=count, normalize=True, seed=0) for count in (2, 50))
    assert not np.allclose(short.weights, long.weights, atol=0.01)
    # Both sums are the initial weights.
    np.testing.assert_allclose(short.weights + short.shifts, long.weights + long.shifts, atol=1e-5)


def test_model_file_and_pipeline_apply_the_offsets(trained, frame, tmp_path):
    trained.save(tmp_path / "model.joblib")
    model = knnserve.load(tmp_path / "model.joblib")
    assert len(get_offsets(model).digests) == len(frame)
    samples = frame[["text"]].head(50).assign(text=lambda rows: rows["text"].str.upper())
    expected = trained.model.predict_proba(samples)
    np.testing.assert_array_equal(model.predict_proba(samples), expected)
    pipeline = joblib.load(tmp_path / "model.joblib")
    np.testing.assert_allclose(pipeline.predict_proba(samples), expected, atol=1e-6)


def test_remove_erases_the_offset_of_a_row(trained, frame):
    (digest,) = compute_digests([frame["text"][3]])
    updated = knnserve.remove(trained, row=3).model
    assert {*get_offsets(trained.model).digests} - {*get_offsets(updated).digests} == {digest}


def test_texts_that_mostly_repeat_get_no_offsets(frame):
    rows = frame.iloc[[*range(250), *range(200), *range(200)]]
    assert get_offsets(knnserve.train(rows, "y", search="quick", space="neural").model) is None
