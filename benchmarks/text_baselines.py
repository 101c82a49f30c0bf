"""The baselines for tables with text. Each returns its predictions for the test rows.

The linear models and fastText select their settings on the last fifth of the training rows, which
are shuffled unless they are in date order, and are then refitted to all of them.
"""

import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer, SplineTransformer
from sklearn.svm import LinearSVC

from benchmarks.text_datasets import TextDataset

_FASTTEXT_SETTINGS = [
    {"epoch": 5, "lr": 0.5},
    {"epoch": 25, "lr": 1.0},
    {"epoch": 50, "lr": 1.0, "minn": 3, "maxn": 5},
]
#: Small tables get more epochs, as if they had this many rows.
_FASTTEXT_MIN_ROWS = 10_000


def compute_error(dataset: TextDataset, y_true: Any, y_pred: Any) -> float:
    """Return the error rate of a classification, or the RMSE of a regression."""
    if dataset.is_classification:
        return float(np.mean(np.asarray(y_true) != np.asarray(y_pred)))
    return float(root_mean_squared_error(y_true, y_pred))


def _tune_and_predict(
    dataset: TextDataset,
    predict: Callable[[Any, Any, Any, Any], np.ndarray],
    settings: Sequence[Any],
    train_inputs: Any,
    targets: np.ndarray,
    test_inputs: Any,
) -> np.ndarray:
    """Return `predict(setting, train_inputs, targets, test_inputs)` for the best of `settings`."""
    best_setting = _select_setting(dataset, predict, settings, train_inputs, targets)
    return predict(best_setting, train_inputs, targets, test_inputs)


def _select_setting(
    dataset: TextDataset,
    predict: Callable[[Any, Any, Any, Any], np.ndarray],
    settings: Sequence[Any],
    train_inputs: Any,
    targets: np.ndarray,
) -> Any:
    indices = np.arange(len(targets))
    if not dataset.date_column:
        np.random.default_rng(0).shuffle(indices)
    fit_indices, validation_indices = np.split(indices, [len(indices) * 4 // 5])

    def compute_validation_error(setting: Any) -> float:
        y_pred = predict(
            setting,
            train_inputs[fit_indices],
            targets[fit_indices],
            train_inputs[validation_indices],
        )
        return compute_error(dataset, targets[validation_indices], y_pred)

    return min(settings, key=compute_validation_error)


def _fit_and_predict(model: Any, train_inputs: Any, targets: Any, test_inputs: Any) -> np.ndarray:
    return model.fit(train_inputs, targets).predict(test_inputs)


def _list_other_columns(dataset: TextDataset, frame: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Return the names of the numeric and of the categorical columns."""
    others = frame.drop(columns=[dataset.target, *dataset.text_columns])
    numeric_columns = list(others.select_dtypes("number"))
    return numeric_columns, list(others.select_dtypes(exclude=["number", "datetime"]))


def predict_margins_with_tfidf(
    dataset: TextDataset, train: pd.DataFrame, test: pd.DataFrame
) -> np.ndarray:
    """Return the linear SVM's score minus the second highest, shape (rows, sorted classes)."""

    def compute_margins(model: Any, train_inputs: Any, targets: Any, inputs: Any) -> np.ndarray:
        scores = model.fit(train_inputs, targets).decision_function(inputs)
        scores = np.column_stack([-scores, scores]) if scores.ndim == 1 else scores
        return np.asarray(scores - np.sort(scores, axis=1)[:, [-2]])

    return predict_with_tfidf(dataset, train, test, compute_margins)


def predict_with_tfidf(
    dataset: TextDataset,
    train: pd.DataFrame,
    test: pd.DataFrame,
    final_predict: Callable[[Any, Any, Any, Any], np.ndarray] = _fit_and_predict,
) -> np.ndarray:
    """Fit a linear SVM or ridge regression to TF-IDF, one-hot categories and splines of numbers."""
    numeric_columns, categorical_columns = _list_other_columns(dataset, train)
    vectorizers = [
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True),
    ]
    splines = make_pipeline(
        SimpleImputer(strategy="median", add_indicator=True),
        QuantileTransformer(random_state=0),
        SplineTransformer(n_knots=6),
    )
    encoder = make_column_transformer(
        *[(vectorizer, name) for name in dataset.text_columns for vectorizer in vectorizers],
        (OneHotEncoder(handle_unknown="ignore"), categorical_columns),
        (splines, numeric_columns),
    )
    fill_values = dict.fromkeys(dataset.text_columns, "")
    if dataset.is_classification:
        models = [LinearSVC(C=c, tol=0.01, random_state=0) for c in (0.03, 0.1, 0.3, 1)]
    else:
        models = [Ridge(alpha) for alpha in (0.1, 0.3, 1, 3, 10, 30)]
    train_inputs = encoder.fit_transform(train.fillna(fill_values))
    test_inputs = encoder.transform(test.fillna(fill_values))
    targets = train[dataset.target].to_numpy()
    best_model = _select_setting(dataset, _fit_and_predict, models, train_inputs, targets)
    return final_predict(best_model, train_inputs, targets, test_inputs)


def format_fasttext_lines(dataset: TextDataset, frame: pd.DataFrame) -> np.ndarray:
    """Return each row's lower-cased tokens, followed by one token for each of its categories."""
    categorical_columns = _list_other_columns(dataset, frame)[1]
    lines = []
    for row in frame.fillna(dict.fromkeys(dataset.text_columns, "")).to_dict("records"):
        text = " ".join(row[name] for name in dataset.text_columns)
        categories = [re.sub(r"\s", "_", f"{name}={row[name]}") for name in categorical_columns]
        lines.append(" ".join(re.findall(r"\w+|[^\w\s]", text.lower()) + categories))
    return np.array(lines, object)


def _fit_and_predict_fasttext(
    setting: dict[str, Any], train_lines: np.ndarray, targets: np.ndarray, test_lines: np.ndarray
) -> np.ndarray:
    import fasttext

    codes, classes = pd.factorize(targets)
    order = np.random.default_rng(0).permutation(len(codes))
    epoch_count = round(setting["epoch"] * max(1, _FASTTEXT_MIN_ROWS / len(codes)))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "train.txt")
        path.write_text("".join(f"__label__{codes[i]} {train_lines[i]}\n" for i in order))
        model = fasttext.train_supervised(
            str(path),
            **setting | {"epoch": epoch_count},
            dim=64,
            wordNgrams=2,
            bucket=500_000,
            thread=1,
            verbose=0,
        )
    labels = model.predict(list(test_lines))[0]
    return classes[[int(label.removeprefix("__label__")) for (label,) in labels]]


def predict_with_fasttext(
    dataset: TextDataset, train: pd.DataFrame, test: pd.DataFrame
) -> np.ndarray:
    """Fit a fastText classifier with word bigrams."""
    return _tune_and_predict(
        dataset,
        _fit_and_predict_fasttext,
        _FASTTEXT_SETTINGS,
        format_fasttext_lines(dataset, train),
        train[dataset.target].to_numpy(),
        format_fasttext_lines(dataset, test),
    )


def predict_with_skrub(dataset: TextDataset, train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    """Fit skrub's default pipeline: a TableVectorizer and histogram gradient boosting."""
    import skrub
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    # Without the L2 penalty, boosting diverges on tables with rare classes.
    booster = (
        HistGradientBoostingClassifier(l2_regularization=1, random_state=0)
        if dataset.is_classification
        else HistGradientBoostingRegressor(max_iter=300, early_stopping=False, random_state=0)
    )
    return _fit_and_predict(
        skrub.tabular_pipeline(booster),
        train.drop(columns=dataset.target),
        train[dataset.target],
        test.drop(columns=dataset.target),
    )


def predict_with_logistic_regression(
    dataset: TextDataset, train_vectors: np.ndarray, targets: np.ndarray, test_vectors: np.ndarray
) -> np.ndarray:
    """Fit a logistic regression to embeddings of unit length."""
    models = [LogisticRegression(C=c, max_iter=300) for c in (3, 10, 30, 100)]
    return _tune_and_predict(
        dataset, _fit_and_predict, models, train_vectors, targets, test_vectors
    )


def select_baselines(dataset: TextDataset, train: pd.DataFrame) -> dict[str, Callable[..., Any]]:
    """Return the baselines that apply to `dataset`, by name."""
    baselines = {"TF-IDF": predict_with_tfidf}
    if dataset.is_classification:
        baselines["fastText"] = predict_with_fasttext
    if len(train.columns) > len(dataset.text_columns) + 1:
        baselines["skrub"] = predict_with_skrub
    return baselines
