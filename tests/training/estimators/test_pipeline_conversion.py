"""Tests of `knnserve.from_pipeline`."""

import warnings

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.sparse import csr_array
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_diabetes, load_wine
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectFromModel, SelectKBest, VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import (
    MinMaxScaler,
    Normalizer,
    OneHotEncoder,
    OrdinalEncoder,
    PowerTransformer,
    RobustScaler,
    StandardScaler,
)

import knnserve
from tests.support import make_mixed_table
from tests.training.support import has_note

KNN = KNeighborsClassifier
WINE = load_wine(return_X_y=True)


@pytest.mark.parametrize(
    "pipeline",
    [
        KNN(3),
        make_pipeline(StandardScaler(), KNN(7, weights="distance")),
        make_pipeline(MinMaxScaler(), PCA(4, whiten=True), KNN()),
        make_pipeline(make_column_transformer((RobustScaler(), slice(2, 9))), KNN()),
        GridSearchCV(make_pipeline(RobustScaler(), KNN()), {"kneighborsclassifier__p": [2]}),
        make_pipeline(RobustScaler(), GridSearchCV(KNN(), {"n_neighbors": [3, 5]})),
        make_pipeline(StandardScaler(), KNN(metric="cosine")),
        make_pipeline(StandardScaler(), KNN(metric="cosine", weights="distance")),
        make_pipeline(MinMaxScaler(), Normalizer(), PCA(4), KNN(weights="distance")),
        make_pipeline(
            make_column_transformer(
                (Normalizer(), [0, 1, 2]),
                (StandardScaler(), [6]),
                (make_pipeline(StandardScaler(), Normalizer()), slice(7, 12)),
            ),
            KNN(weights="distance"),
        ),
        make_pipeline(VarianceThreshold(0.5), StandardScaler(), SelectKBest(k=4), KNN()),
        make_pipeline(StandardScaler(), make_union(PCA(2), LinearDiscriminantAnalysis()), KNN()),
    ],
)
def test_conversion_preserves_class_probabilities(pipeline, tmp_path):
    X, y = WINE
    knnserve.from_pipeline(pipeline.fit(X[::2], y[::2]), X[::2], y[::2]).save(tmp_path / "m")
    model = knnserve.load(tmp_path / "m")
    samples = [{f"x{index}": value for index, value in enumerate(row)} for row in X[1::2]]
    assert model.predict_proba(samples) == pytest.approx(pipeline.predict_proba(X[1::2]))
    exported = joblib.load(tmp_path / "m")
    assert exported.predict_proba(pd.DataFrame(samples)) == pytest.approx(
        model.predict_proba(samples)
    )
    knnserve.write_report(model, tmp_path / "report.html")


def test_conversion_preserves_regression_predictions():
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(StandardScaler(), KNeighborsRegressor(9)).fit(X[:300], y[:300])
    model = knnserve.from_pipeline(pipeline, X[:300], y[:300]).model
    assert model.predict(X[300:]) == pytest.approx(pipeline.predict(X[300:]))


@pytest.mark.parametrize(
    ("imputer", "encoder"),
    [
        (SimpleImputer(), OneHotEncoder(handle_unknown="ignore")),
        (SimpleImputer(add_indicator=True), OneHotEncoder(drop="first")),
        (SimpleImputer(strategy="constant", fill_value=-1), OrdinalEncoder()),
    ],
)
def test_conversion_preserves_imputation_and_category_encoding(imputer, encoder):
    frame = make_mixed_table(400)
    frame.loc[::9, "schema"] = np.nan
    X, y = frame.drop(columns="kind"), frame["kind"]
    columns = make_column_transformer(
        (make_pipeline(imputer, StandardScaler()), make_column_selector(dtype_include=float)),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), encoder), ["schema"]),
        (OneHotEncoder(), ["grade", "ripe"]),
    )
    pipeline = make_pipeline(columns, KNN(weights="distance")).fit(X[:300], y[:300])
    trained = knnserve.from_pipeline(pipeline, X[:300], y[:300])
    assert trained.model.predict_proba(X[300:]) == pytest.approx(pipeline.predict_proba(X[300:]))
    assert [column["name"] for column in trained.card["ignored_columns"]] == ["id"]


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (make_pipeline(Normalizer("l1"), KNN()), "\"normalizer\", a Normalizer.* not 'l1'"),
        (make_pipeline(SimpleImputer(missing_values=0), KNN()), "SimpleImputer.*missing_values=0"),
        (make_pipeline(MinMaxScaler(clip=True), KNN()), "do not clip"),
        (
            make_pipeline(make_column_transformer((PowerTransformer(), [0, 1])), KNN()),
            "columntransformer__powertransformer",
        ),
        (make_pipeline(make_union(Normalizer(), PCA(2)), KNN()), "featureunion__normalizer"),
        (make_pipeline(StandardScaler(), KNN(p=1)), "Euclidean metric, not manhattan"),
        (make_pipeline(RandomForestClassifier(2)), "end with KNeighborsClassifier"),
    ],
)
def test_conversion_error_names_unsupported_step(pipeline, message):
    with pytest.raises(knnserve.KnnserveError, match=message):
        knnserve.from_pipeline(pipeline.fit(*WINE), *WINE)


def test_conversion_rejects_unfitted_pipeline_and_different_data():
    X, y = WINE
    pipeline = make_pipeline(StandardScaler(), KNN())
    with pytest.raises(knnserve.KnnserveError, match="fitted first"):
        knnserve.from_pipeline(pipeline, X, y)
    with pytest.raises(knnserve.KnnserveError, match="fitted on, found 100 rows instead of 178"):
        knnserve.from_pipeline(pipeline.fit(X, y), X[:100], y[:100])
    with pytest.raises(knnserve.KnnserveError, match="have different neighbours"):
        knnserve.from_pipeline(pipeline, X * 1.05, y)
    with pytest.raises(knnserve.KnnserveError, match="different values in row 0 of X"):
        knnserve.from_pipeline(pipeline, X[::-1], y)
    with pytest.raises(knnserve.KnnserveError, match='found "a" instead of 0 in row 0 of y'):
        knnserve.from_pipeline(pipeline, X, np.array(["a", "b", "c"])[y])


@pytest.mark.parametrize("is_frame", [False, True])
def test_conversion_error_names_text_vectorizer(is_frame):
    texts, y = [f"{word} {row}0" for row, word in enumerate(["cat", "dog"] * 20)], [0, 1] * 20
    X = pd.DataFrame({"text": texts}) if is_frame else texts
    step = make_column_transformer((TfidfVectorizer(), "text")) if is_frame else TfidfVectorizer()
    with pytest.raises(knnserve.KnnserveError, match='tfidfvectorizer", a TfidfVectorizer'):
        knnserve.from_pipeline(make_pipeline(step, KNN()).fit(X, y), X, y)


def test_conversion_takes_integer_column_names_and_target_frame():
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    X, y = X.set_axis(range(10), axis=1), y.to_frame("progress")
    pipeline = make_pipeline(StandardScaler(), KNeighborsRegressor()).fit(X[:300], y[:300])
    model = knnserve.from_pipeline(pipeline, X[:300], y[:300]).model
    assert model.predict(X[300:]) == pytest.approx(pipeline.predict(X[300:])[:, 0])
    assert model.card["target"] == "progress"


def test_conversion_takes_sparse_matrix():
    X, y = csr_array(WINE[0]), WINE[1]
    pipeline = make_pipeline(TruncatedSVD(5), KNN()).fit(X[::2], y[::2])
    model = knnserve.from_pipeline(pipeline, X[::2], y[::2]).model
    assert model.predict_proba(WINE[0][1::2]) == pytest.approx(pipeline.predict_proba(X[1::2]))


def test_conversion_takes_polars_frame_with_null_categories():
    pytest.importorskip("sklearn", "1.9", "older versions cannot select Polars 2 columns by name")
    frame = make_mixed_table()[["model_config", "酸度", "schema", "kind"]]
    frame.loc[::9, "schema"] = None
    X, y = pl.from_pandas(frame).drop("kind"), pl.from_pandas(frame["kind"])
    columns = make_column_transformer((OneHotEncoder(), ["schema"]), remainder=StandardScaler())
    pipeline = make_pipeline(columns, KNN(weights="distance")).fit(X[:200], y[:200])
    model = knnserve.from_pipeline(pipeline, X[:200], y[:200]).model
    assert model.predict_proba(X[200:]) == pytest.approx(pipeline.predict_proba(X[200:]))


def test_conversion_follows_columns_through_chained_column_transformers():
    frame = make_mixed_table()
    X, y = frame[["grade", "酸度", "gappy", "model_config"]], frame["kind"]
    pipeline = make_pipeline(
        make_column_transformer((SimpleImputer(), [2]), remainder="passthrough"),
        make_column_transformer((OneHotEncoder(), [1]), remainder="passthrough"),
        KNN(weights="distance"),
    ).fit(X[:200], y[:200])
    model = knnserve.from_pipeline(pipeline, X[:200], y[:200]).model.tolerating("all")
    assert [entry["type"] for entry in model.card["features"]] == ["category", *["number"] * 3]
    assert model.predict_proba(X[200:]) == pytest.approx(pipeline.predict_proba(X[200:]))


def test_zero_row_is_orthogonal_to_every_sample_under_cosine_metric():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(80, 30)), np.arange(80.0)
    X[0] = 0
    pipeline = KNeighborsRegressor(3, metric="cosine").fit(X[:60], y[:60])
    with pytest.warns(UserWarning, match="1.7% of 60 rows"):  # The zero row ties with all rows.
        model = knnserve.from_pipeline(pipeline, X[:60], y[:60]).model
    assert model.tolerating("all").predict(X[60:]) == pytest.approx(pipeline.predict(X[60:]))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_conversion_reports_share_of_predictions_that_ties_change(is_sparse):
    frame = make_mixed_table()
    X, y = frame[["schema", "grade", "ripe"]], frame["kind"]
    pipeline = make_pipeline(OneHotEncoder(sparse_output=is_sparse), KNN()).fit(X, y)
    with pytest.warns(UserWarning, match="rows tie at the K-th distance") as records:
        model = knnserve.from_pipeline(pipeline, X, y).model
    share = np.mean(model.predict(X) != pipeline.predict(X))
    assert share > 0.03
    assert f"{share:.1%} of 300 rows of X" in str(records[0].message)
    assert has_note(model, str(records[0].message))


def test_extreme_target_does_not_hide_changed_predictions():
    rng = np.random.default_rng(0)
    X, y = rng.integers(4, size=(200, 3)), np.append(rng.normal(size=199), 1e7)
    pipeline = make_pipeline(OneHotEncoder(), KNeighborsRegressor()).fit(X, y)
    with pytest.warns(UserWarning, match="rows tie") as records:
        model = knnserve.from_pipeline(pipeline, X, y).model
    share = np.mean(abs(model.predict(X) - pipeline.predict(X)) > 1e-4)
    assert share > 0.5
    assert f"{share:.1%} of 200 rows of X" in str(records[0].message)


@pytest.mark.filterwarnings("error")
def test_projection_with_column_names_gives_no_warning():
    X, y = load_wine(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(PCA(3), KNN()).fit(X, y)
    assert (knnserve.from_pipeline(pipeline, X, y).model.predict(X) == pipeline.predict(X)).all()


def test_metrics_exclude_leakage_from_supervised_step():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 180)), np.arange(200) % 2
    pipeline = make_pipeline(LinearDiscriminantAnalysis(), KNN()).fit(X, y)
    assert pipeline.score(X, y) > 0.95
    trained = knnserve.from_pipeline(pipeline, X, y)
    assert trained.card["test"]["accuracy"] < 0.75
    assert (trained.model.predict(X) == pipeline.predict(X)).all()


@pytest.mark.parametrize(
    "step", [StandardScaler(), make_column_transformer((StandardScaler(), [0]))]
)
def test_conversion_names_unfitted_step_before_fitted_estimator(step):
    X, y = np.arange(40.0)[:, None], np.arange(40) % 2
    pipeline = make_pipeline(step, KNeighborsClassifier().fit(X, y))
    with pytest.raises(knnserve.KnnserveError, match=f"{type(step).__name__}.*fitted first"):
        knnserve.from_pipeline(pipeline, X, y)


def test_refitted_selector_keeps_categories_of_test_rows():
    frame = make_mixed_table(100)
    X, y = frame[["id", "model_config", "酸度"]], frame["kind"]
    columns = make_column_transformer((OneHotEncoder(), ["id"]), (SelectKBest(k=1), [1, 2]))
    pipeline = make_pipeline(columns, KNN(weights="distance")).fit(X, y)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Rows may tie.
        model = knnserve.from_pipeline(pipeline, X, y).model
    assert has_note(model, "fitting it again")
    assert model.predict(X).tolist() == pipeline.predict(X).tolist()


def test_prefitted_selector_is_converted():
    X, y = WINE
    selector = SelectFromModel(RandomForestClassifier(5, random_state=0).fit(X, y), prefit=True)
    pipeline = make_pipeline(selector, KNN(weights="distance")).fit(X, y)
    model = knnserve.from_pipeline(pipeline, X, y).model
    assert has_note(model, "cannot be fitted again")
    assert (model.predict(X) == pipeline.predict(X)).all()


@pytest.mark.filterwarnings("ignore:The model's predictions differ")
@pytest.mark.parametrize("handle_unknown", ["error", "ignore"])
def test_refitted_selector_that_encodes_other_columns_is_not_evaluated(handle_unknown):
    X, y = np.random.default_rng(0).integers(4, size=(100, 60)), np.arange(100) % 2
    pipeline = make_pipeline(SelectKBest(k=15), OneHotEncoder(handle_unknown=handle_unknown), KNN())
    model = knnserve.from_pipeline(pipeline.fit(X, y), X, y).model
    assert has_note(model, "cannot be fitted again")
