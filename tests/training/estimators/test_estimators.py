"""Tests of `KNNClassifier` and `KNNRegressor`."""

import pickle

import joblib
import numpy as np
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

import knnserve
from knnserve import KNNClassifier, KNNRegressor
from tests.support import make_mixed_table
from tests.training.support import has_note, make_blobs_table, make_linear_table, train_quick_model


def split_features_and_target(frame, target="y"):
    return frame.drop(columns=target), frame[target]


@parametrize_with_checks([KNNClassifier(), KNNRegressor()])
@pytest.mark.filterwarnings("default")
def test_estimator_passes_sklearn_checks(estimator, check):
    # These checks fit once for each sparse format, which takes a minute with the default search.
    is_slow = "sparse" in check.func.__name__
    check(clone(estimator).set_params(space="standard") if is_slow else estimator)


def test_cross_validation_on_random_labels_scores_near_chance():
    X, y = split_features_and_target(
        make_blobs_table([60, 60], class_separation=0, feature_count=60)
    )
    assert cross_val_score(KNNClassifier(space="learned"), X, y, cv=3).mean() < 0.62


def test_pipeline_with_supervised_embedding_rejects_refit():
    frame = make_blobs_table([60, 60], class_separation=0, feature_count=60)
    with pytest.raises(ValueError, match=r"knnserve\.KNNClassifier"):
        cross_val_score(
            train_quick_model(frame, space="learned").pipeline, *split_features_and_target(frame)
        )
    assert (
        cross_val_score(train_quick_model(frame).pipeline, *split_features_and_target(frame)).mean()
        < 0.62
    )


def test_classifier_supports_sklearn_meta_estimators():
    X, y = split_features_and_target(make_blobs_table([60, 60], class_separation=3))
    estimator = KNNClassifier(space="standard")
    search = GridSearchCV(estimator, {"n_neighbors": [1, 15]}, scoring="neg_log_loss", cv=3)
    assert search.fit(X, y).best_estimator_.n_neighbors_ == 15
    assert CalibratedClassifierCV(estimator, cv=3).fit(X, y).score(X, y) > 0.85
    importance = permutation_importance(search.best_estimator_, X, y, random_state=0)
    assert importance.importances_mean.argmax() == 0


def test_fit_uses_every_row_and_column():
    X, y = split_features_and_target(make_linear_table(60).assign(id=np.arange(60)))
    estimator = KNNRegressor(space="standard").fit(X, y)
    assert estimator.kneighbors(X, 1)[1][:, 0].tolist() == list(range(60))
    assert (estimator.kneighbors(X.assign(id=-9), 1)[0] > 0).all()


def test_predict_accepts_unknown_missing_and_out_of_range_values():
    X, y = split_features_and_target(make_mixed_table().drop(columns="id"), "kind")
    estimator = KNNClassifier(space="standard", categorical_features=["grade"]).fit(X, y)
    X_new = X.assign(schema="west", grade=9, ripe=None)
    assert estimator.score(X_new, y) > 0.6
    probabilities = pickle.loads(pickle.dumps(estimator)).predict_proba(
        X_new.assign(model_config=1e6)
    )
    assert probabilities.sum(axis=1) == pytest.approx(1)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_save_preserves_predictions_and_notes_repeated_search(task, tmp_path):
    is_classification = task == "classification"
    frame = make_mixed_table(120).drop(columns="id")
    X, y = split_features_and_target(frame, "kind" if is_classification else "酸度")
    estimator = (KNNClassifier if is_classification else KNNRegressor)(space="learned").fit(X, y)
    estimator.save(tmp_path / "model.joblib")
    model = knnserve.load(tmp_path / "model.joblib")
    np.testing.assert_array_equal(model.kneighbors(X)[1], estimator.kneighbors(X)[1])
    np.testing.assert_array_equal(model.predict(X), estimator.predict(X))
    assert len(joblib.load(tmp_path / "model.joblib").predict(X)) == 120
    assert (model.card["target"], model.card["rows"]["reference"]) == (y.name, 120)
    assert has_note(model, "repeating the search")
    knnserve.write_report(model, tmp_path / "report.html")


@pytest.mark.parametrize("convert", [pl.DataFrame.lazy, pl.DataFrame.to_arrow])
def test_polars_and_arrow_input_equals_pandas_input(convert):
    X, y = split_features_and_target(make_mixed_table(120).drop(columns="id"), "kind")
    frame = convert(pl.from_pandas(X))
    expected = KNNClassifier(space="standard").fit(X, y)
    actual = KNNClassifier(space="standard").fit(frame, pl.from_pandas(y))
    np.testing.assert_array_equal(actual.predict_proba(frame), expected.predict_proba(X))
    assert actual.feature_names_in_.tolist() == list(X)


def test_polars_frame_supports_cross_validation():
    frame = pl.from_pandas(make_mixed_table(120)).drop("id")
    scores = cross_val_score(KNNClassifier(space="standard"), frame.drop("kind"), frame["kind"])
    assert scores.mean() > 0.6


def test_kneighbors_has_signature_of_sklearn():
    X, y = split_features_and_target(make_linear_table(60))
    estimator = KNNRegressor(4, space="unscaled", weights="uniform").fit(X, y)
    reference = KNeighborsRegressor(4).fit(X, y)
    for arguments in {}, {"n_neighbors": 59}, {"X": X[:5], "n_neighbors": 2}:
        actual, expected = (knn.kneighbors(**arguments) for knn in (estimator, reference))
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    np.testing.assert_array_equal(estimator.kneighbors(X, 3, False), reference.kneighbors(X, 3)[1])
    with pytest.raises(ValueError, match="from 1 to 59, found 60"):
        estimator.kneighbors(n_neighbors=60)


def test_duplicate_sample_is_not_its_own_neighbor():
    X, y = np.repeat([[0.0], [1.0]], 20, axis=0), np.arange(40) % 2
    distances, indices = KNNClassifier(3, space="standard").fit(X, y).kneighbors()
    assert not distances.any()
    assert (indices != np.arange(40)[:, None]).all()
