"""Tests of the estimators on sparse matrices."""

import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import knnserve
from knnserve import KNNClassifier, KNNRegressor
from knnserve_training.estimators.sparse_input import MAX_DENSIFIED_COLUMNS
from tests.support import make_mixed_table


def make_texts(row_count=300):
    """Return texts with two of their class's keywords among rare words, and their classes."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=row_count)
    words = np.hstack(
        [5 * y[:, None] + rng.integers(5, size=(row_count, 2)), rng.integers(15, 3000, (len(y), 6))]
    )
    return [" ".join(f"w{word}" for word in row) for row in words], y


def test_narrow_sparse_matrix_equals_dense_array(tmp_path):
    frame = make_mixed_table(120)
    X, y = frame[["schema", "grade", "ripe"]], frame["kind"]
    actual, expected = (
        make_pipeline(encoder, KNNClassifier(space="standard")).fit(X, y)
        for encoder in (OneHotEncoder(), OneHotEncoder(sparse_output=False))
    )
    np.testing.assert_array_equal(actual.predict_proba(X), expected.predict_proba(X))
    actual[-1].save(tmp_path / "model.joblib")


@pytest.mark.parametrize("vectorizer", [TfidfVectorizer(), HashingVectorizer(n_features=2**30)])
def test_classifier_learns_from_wide_matrix(vectorizer):
    texts, y = make_texts()
    pipeline = make_pipeline(vectorizer, KNNClassifier()).fit(texts[:200], y[:200])
    assert pickle.loads(pickle.dumps(pipeline)).score(texts[200:], y[200:]) > 0.9
    assert pipeline.predict_proba(["", "unseen"]).sum(axis=1) == pytest.approx(1)
    distances, indices = pipeline[-1].kneighbors(pipeline[0].transform(texts[:5]), 1)
    assert (indices[:, 0].tolist(), distances.max()) == ([0, 1, 2, 3, 4], 0)


@pytest.mark.parametrize("estimator_class", [KNNClassifier, KNNRegressor])
def test_saved_model_takes_dense_rows_of_wide_matrix(estimator_class, tmp_path):
    texts, y = make_texts(160)
    counts = 3 * CountVectorizer().fit_transform(texts)
    assert counts.shape[1] > MAX_DENSIFIED_COLUMNS
    estimator = estimator_class(5, search="quick").fit(counts[:120], y[:120])
    estimator.save(tmp_path / "model.joblib")
    model, vectors = knnserve.load(tmp_path / "model.joblib"), counts[120:].toarray()
    expected = estimator.predict(counts[120:])
    np.testing.assert_allclose(model.predict(vectors), expected, atol=1e-4)
    np.testing.assert_allclose(
        model.kneighbors(vectors)[0], estimator.kneighbors(counts[120:])[0], atol=1e-4
    )
    frame = pd.DataFrame({"X": list(vectors), "y": y[120:]})
    np.testing.assert_allclose(
        joblib.load(tmp_path / "model.joblib").predict(frame), expected, atol=1e-4
    )
    assert knnserve.add(model, frame).model.row_count == len(y)


def test_matrix_wider_than_vector_limit_is_not_saved(tmp_path):
    texts, y = make_texts(60)
    X = HashingVectorizer(n_features=4097).transform(texts)
    with pytest.raises(knnserve.TooLargeError, match=r"4,096 columns.*\(60, 4097\)"):
        KNNClassifier(3, search="quick").fit(X, y).save(tmp_path / "model.joblib")
    assert not list(tmp_path.iterdir())


def test_regressor_rescales_large_column_of_wide_matrix():
    texts, y = make_texts()
    noise = np.random.default_rng(1).normal(0, 1e6, (len(y), 1))
    X = sparse.hstack([TfidfVectorizer().fit_transform(texts), noise], format="csr")
    regressor = KNNRegressor(search="quick", space="neural").fit(X[:200].tocoo(), y[:200])
    assert regressor.score(X[200:], y[200:]) > 0.5
    np.testing.assert_array_equal(regressor.predict(X[200:].toarray()), regressor.predict(X[200:]))
    with pytest.raises(ValueError, match="features"):
        regressor.predict(X[:, :-1])


def test_matrices_beyond_limits_are_rejected():
    X, y = sparse.identity(250_001, format="csr"), np.arange(250_001) % 2
    with pytest.raises(knnserve.TooLargeError, match="250,000 sparse columns"):
        KNNClassifier().fit(X, y)
    with pytest.raises(knnserve.TooLargeError, match="must be densified"):
        KNNClassifier(categorical_features=[0]).fit(X, y)


def test_wide_matrix_of_zeros_is_rejected():
    with pytest.raises(ValueError, match=r"expected a nonzero value.*\(20, 600\)"):
        KNNClassifier().fit(sparse.csr_array((20, 600)), np.arange(20) % 2)


@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_frame_of_sparse_columns_equals_dense_frame(fill_value):
    rng = np.random.default_rng(0)
    frame, y = pd.DataFrame(rng.choice([0, 1, 2.5, np.nan], (40, 4))), np.arange(40) % 2
    expected, actual = (
        KNNClassifier(3, space="standard").fit(X, y).predict_proba(X)
        for X in (frame, frame.astype(pd.SparseDtype(float, fill_value)))
    )
    assert np.array_equal(actual, expected)
