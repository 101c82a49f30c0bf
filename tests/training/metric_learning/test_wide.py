"""The learner of text and vector features, called as model selection calls it."""

from dataclasses import replace

import numpy as np
import pytest

from knnserve.text.vocabulary import fit_vocabulary
from knnserve.transforms.embedding import Embedding
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.metric_learning.wide import fit_wide_embedding
from knnserve_training.metric_learning.wide_inputs import WideInput

TRAIN_COUNT, ROW_COUNT = 160, 240
KEYWORDS = np.array(["refund", "password", "delivery", "invoice"])


def make_texts(labels):
    """Return texts of one keyword that gives the label, among words that are unrelated to it."""
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefghijklmnop"), 6)) for _ in range(30)]
    return [" ".join([*rng.choice(words, 5), keyword]) for keyword in KEYWORDS[labels]]


def make_text_input(texts):
    sparse, unknown = fit_vocabulary(texts[:TRAIN_COUNT]).vectorize(texts)
    return WideInput(sparse, np.empty((len(texts), 0)), unknown)


def compute_points(targets, inputs, *, values=None, class_count=4, name="neural", normalize=False):
    """Fit an embedding to the first `TRAIN_COUNT` rows, and return the points of all rows."""
    values = np.empty((len(targets), 0)) if values is None else values
    training_set = TrainingSet(
        values=values,
        targets=targets.astype(float),
        groups=np.arange(len(targets)),
        category_counts=np.zeros(values.shape[1], np.int64),
        has_missing_category=np.zeros(values.shape[1], bool),
        class_count=class_count,
    )[:TRAIN_COUNT]
    training_inputs = [
        WideInput(*(None if part is None else part[:TRAIN_COUNT] for part in vars(item).values()))
        for item in inputs
    ]
    fit = fit_wide_embedding(
        name, training_set, training_inputs, normalize=normalize, for_validation=True
    )
    blocks = [fit.tabular.transform(values)] if fit.tabular else []
    for item, table in zip(inputs, fit.tables, strict=True):
        blocks += [item.dense] if table is None else [item.sparse @ table, item.dense, item.unknown]
    return Embedding(fit.steps).transform(np.column_stack(blocks))


def compute_distances(points):
    return np.linalg.norm(points[TRAIN_COUNT:, None] - points[:TRAIN_COUNT], axis=2)


def predict_nearest(points, targets):
    return targets[compute_distances(points).argmin(axis=1)]


def compute_accuracy(points, labels):
    return (predict_nearest(points, labels) == labels[TRAIN_COUNT:]).mean()


@pytest.fixture(scope="module")
def labels():
    return np.arange(ROW_COUNT) % len(KEYWORDS)


def test_supervision_finds_the_keyword_among_unrelated_words(labels):
    inputs = [make_text_input(make_texts(labels))]
    assert compute_accuracy(compute_points(labels, inputs), labels) > 0.95
    assert compute_accuracy(compute_points(labels, inputs, name="standard"), labels) < 0.85


def test_unsupervised_embedding_ignores_the_targets(labels):
    inputs = [make_text_input(make_texts(labels))]
    expected = compute_points(labels, inputs, name="standard")
    np.testing.assert_array_equal(compute_points(labels[::-1], inputs, name="standard"), expected)


def test_text_without_a_known_token_is_farthest_from_the_training_rows(labels):
    texts = [*make_texts(labels)[:-1], "щщщ ъъъ"]
    distances = compute_distances(compute_points(labels, [make_text_input(texts)])).min(axis=1)
    assert distances[-1] > distances[:-1].max()


def test_regression_combines_text_and_a_number(labels):
    values = np.random.default_rng(1).uniform(0, 4, (ROW_COUNT, 1))
    targets = labels + values[:, 0]
    inputs = [make_text_input(make_texts(labels))]
    points = compute_points(targets, inputs, values=values, class_count=0)
    errors = predict_nearest(points, targets) - targets[TRAIN_COUNT:]
    # Either feature alone leaves an error with a standard deviation above 1.1.
    assert errors.std() < 0.8


def test_text_does_not_hide_an_interaction_of_two_numbers(labels):
    values = np.random.default_rng(1).uniform(-1, 1, (ROW_COUNT, 2))
    targets = values.prod(axis=1) + 0.05 * labels
    inputs = [make_text_input(make_texts(labels))]
    points = compute_points(targets, inputs, values=values, class_count=0)
    errors = predict_nearest(points, targets) - targets[TRAIN_COUNT:]
    assert errors.std() < 0.5 * targets.std()


def test_normalized_vectors_ignore_length_and_accept_missing_rows(labels):
    rng = np.random.default_rng(2)
    vectors = rng.normal(size=(ROW_COUNT, 20)) + 5 * np.eye(20)[labels]
    vectors[::40] = np.nan
    vectors[-1] = 1000 * vectors[-2]
    points = compute_points(labels, [WideInput(None, vectors, None)], normalize=True)
    assert np.isfinite(points).all()
    np.testing.assert_allclose(points[-1], points[-2], atol=1e-9)
    assert compute_accuracy(points, labels) > 0.9


def test_constant_and_empty_inputs_leave_the_informative_text_usable(labels):
    text = make_text_input(make_texts(labels))
    inputs = [
        WideInput(None, np.ones((ROW_COUNT, 3)), None),
        replace(text, sparse=text.sparse[:, :0]),
        text,
    ]
    assert compute_accuracy(compute_points(labels, inputs), labels) > 0.95


def test_missing_vectors_are_not_the_neighbors_of_other_rows(labels):
    vectors = np.random.default_rng(3).normal(size=(ROW_COUNT, 200)) + 6 * np.eye(200)[labels]
    vectors[:4] = np.nan
    points = compute_points(labels, [WideInput(None, vectors, None)], name="standard")
    assert compute_distances(points).argmin(axis=1).min() >= 4
