"""The estimators with the inputs and parameter types that scikit-learn code passes them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import knnserve
from tests.support import make_mixed_table

TABLE = make_mixed_table(60)
X, Y = TABLE.drop(columns=["id", "kind"]), TABLE["kind"]
NUMBERS = X[["model_config", "gappy", "grade"]]


def create_classifier(**parameters):
    return knnserve.KNNClassifier(3, space="standard", weights="distance").set_params(**parameters)


@pytest.mark.parametrize(
    ("frame", "convert_frame"),
    [
        (X, pd.DataFrame.to_numpy),
        (X, lambda frame: frame.to_numpy().tolist()),
        (X, lambda frame: frame.to_dict("records")),
        (X[["schema"]], lambda frame: frame.to_numpy(str)),
        (NUMBERS, lambda frame: frame.convert_dtypes().to_numpy()),
    ],
    ids=["objects", "lists", "dicts", "strings", "nullable"],
)
def test_rows_with_strings_or_nulls_equal_frame(frame, convert_frame):
    expected = create_classifier().fit(frame[:40], Y[:40]).predict_proba(frame[40:])
    classifier = create_classifier().fit(convert_frame(frame[:40]), Y[:40])
    np.testing.assert_array_equal(classifier.predict_proba(convert_frame(frame[40:])), expected)


def test_dicts_are_matched_by_key():
    classifier = create_classifier().fit(X, Y)
    records = X.iloc[:, ::-1].to_dict("records")
    np.testing.assert_array_equal(classifier.predict_proba(records), classifier.predict_proba(X))


def test_few_rows_are_decoded_like_many():
    frame = X.assign(day=pd.date_range("2024", periods=len(X)), span=pd.to_timedelta(X.index, "h"))
    classifier = create_classifier()
    samples = frame.assign(schema=frame["schema"].mask(frame.index == 1, "west"))
    samples = pd.concat([samples.reindex([*range(9), -1])] * 20)
    for column_names in ["day", "span"], ["day"]:
        subset = samples[[*X, *column_names]]
        expected = classifier.fit(frame[subset.columns], Y).predict_proba(subset)
        for count in 1, 9, 10:
            np.testing.assert_array_equal(
                classifier.predict_proba(subset[:count]), expected[:count]
            )
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(classifier)).predict_proba(subset), expected
    )


def test_column_transformer_may_pass_strings_through():
    transformer = make_column_transformer(("drop", ["grade"]), remainder="passthrough")
    assert make_pipeline(transformer, create_classifier()).fit(X, Y).score(X, Y) == 1


def test_boolean_mask_selects_categorical_features():
    expected, actual = (
        create_classifier(categorical_features=features).fit(NUMBERS, Y).kneighbors()
        for features in (["grade"], [False, False, True])
    )
    np.testing.assert_array_equal(actual, expected)
    with pytest.raises(ValueError, match=r"expected a mask of shape \(3,\)"):
        create_classifier(categorical_features=[True]).fit(NUMBERS, Y)


@pytest.mark.parametrize(
    ("y", "dtype"),
    [(TABLE["ripe"], "boolean"), (TABLE["grade"] + 2**60, "Int64"), (Y, "string[pyarrow]")],
)
def test_nullable_labels_keep_their_type(y, dtype):
    predictions = create_classifier().fit(NUMBERS, y.astype(dtype)).predict(NUMBERS)
    np.testing.assert_array_equal(predictions, y.to_numpy(), strict=True)


def test_numpy_integer_is_same_seed_as_int():
    assert create_classifier(random_state=np.int64(7)).fit(NUMBERS, Y)._settings.seed == 7


@pytest.mark.parametrize("name", ["n_neighbors", "random_state"])
def test_failed_fit_names_parameter_and_leaves_estimator_unfitted(name):
    classifier = create_classifier().fit(NUMBERS, Y).set_params(**{name: -1})
    with pytest.raises(knnserve.KnnserveError, match=f"^{name}: expected an integer"):
        classifier.fit(NUMBERS, TABLE["grade"])
    with pytest.raises(NotFittedError):
        classifier.predict(NUMBERS)
