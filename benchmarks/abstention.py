"""The error rate and the automated share of abstention, against baselines under the same test.

python -m benchmarks.abstention DATA_DIRECTORY [--splits N] [--resume]

Prints the tables of "Abstention" in docs/quality.md. DATA_DIRECTORY holds the text tables that
benchmarks/text_quality.py reads. Predictions are stored in build/abstention. The baselines' are
always reused, and knnserve's only with --resume.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import knnserve
from benchmarks import datasets, text_datasets
from benchmarks.baselines import predict_with_catboost
from benchmarks.environments import REPOSITORY_ROOT
from benchmarks.measurement import print_header, print_row
from benchmarks.text_baselines import predict_margins_with_tfidf
from knnserve.inference.abstention import (
    RECORDS_KEY,
    AbstentionCalibration,
    build_records,
    get_predicted_probabilities,
)
from knnserve.inference.kernel import OUTLIER_RATE
from knnserve.inference.novelty import flag_outliers

_TABULAR_NAMES = [
    *("mlc_churn", "hpc_data", "lending_club", "email", "spambase", "ring", "magic", "phoneme"),
    *("satimage", "wa_churn", "Caravan", "nassCDS", "HealthInsurance", "chess", "twonorm"),
]
_TEXT_NAMES = ["banking77", "hwu64", "stackoverflow_titles", "eclipse_bugs", "repair_cafe"]
_MAX_ERRORS = 0.02, 0.05, 0.1, 0.2
_MAX_TRAIN_ROWS, _MAX_TEST_ROWS = 1000, 4000
_CACHE_DIRECTORY = REPOSITORY_ROOT / "build" / "abstention"


class Split(NamedTuple):
    """Disjoint rows of one table, whose target column is "y"."""

    train: pd.DataFrame
    #: As many rows as `train`, for the baseline. knnserve calibrates within `train`.
    calibration: pd.DataFrame
    test: pd.DataFrame
    text_columns: tuple[str, ...]


class Predictions(NamedTuple):
    """A model's calibration records, and its predictions for the test rows."""

    class_count: Any
    outlier_score_count: Any
    calibration_records: np.ndarray
    predictions: np.ndarray
    confidences: np.ndarray
    novelty: np.ndarray
    is_error: np.ndarray


def _load_split(name: str, data_directory: Path, seed: int) -> Split:
    text_columns: tuple[str, ...] = ()
    if name in _TEXT_NAMES:
        dataset = text_datasets.DATASETS_BY_NAME[name]
        frame = pd.concat(dataset.load_split(data_directory), ignore_index=True)
        frame = frame.drop(columns=dataset.date_column or []).rename(columns={dataset.target: "y"})
        text_columns = dataset.text_columns
    else:
        specs = datasets.DEVELOPMENT_DATASETS + datasets.HOLDOUT_DATASETS
        frame = next(spec for spec in specs if spec.name == name).load()
    frame = frame.dropna(subset="y").astype({"y": str}).sample(frac=1, random_state=seed)
    count = min(_MAX_TRAIN_ROWS, len(frame) // 3)
    test = frame[2 * count :][:_MAX_TEST_ROWS]
    return Split(frame[:count], frame[count : 2 * count], test, text_columns)


def _predict_with_knnserve(split: Split) -> Predictions:
    # Every `max_error` gives the same model, so the scores can apply other rates to its records.
    model = knnserve.train(
        split.train, "y", task="classification", tolerate="all", max_error=_MAX_ERRORS[0]
    ).model
    outputs = model.predict_table(split.test.drop(columns="y"), proba=True)
    labels = outputs["prediction"].astype(str)
    predictions = pd.Index(map(str, model.classes)).get_indexer(labels)
    probabilities = outputs[[f"proba_{label}" for label in model.labels]].to_numpy()
    return Predictions(
        len(model.classes),
        len(model.state.outlier_scores),
        model.state.calibration[RECORDS_KEY],
        predictions,
        # A rejected row has no probability, and abstains.
        np.nan_to_num(get_predicted_probabilities(predictions, probabilities), nan=-1),
        outputs["novelty"].to_numpy(),
        (labels != split.test["y"]).to_numpy(bool),
    )


def _convert_margins(margins: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    """Return `margins` as probabilities, by Platt scaling on the first `len(is_correct)` rows."""
    top_margins = margins[: len(is_correct)].max(axis=1, keepdims=True)
    regression = LogisticRegression(C=np.inf).fit(top_margins, is_correct)
    return expit(margins * regression.coef_.item() + regression.intercept_.item())


def _predict_with_baseline(split: Split) -> Predictions:
    held_out, count = pd.concat([split.calibration, split.test]), len(split.calibration)
    if split.text_columns:
        dataset = text_datasets.TextDataset("", "y", split.text_columns)
        scores = predict_margins_with_tfidf(dataset, split.train, held_out)
    else:
        scores = predict_with_catboost(split.train, held_out, is_classification=True)
    y_true = pd.Index(np.unique(split.train["y"])).get_indexer(held_out["y"])
    predictions, novelty = scores.argmax(axis=1), np.zeros(len(held_out))
    if split.text_columns:
        scores = _convert_margins(scores, (predictions == y_true)[:count])
    records = build_records(
        row_numbers=np.arange(len(held_out)),
        group_ids=np.arange(len(held_out)),
        y_true=y_true,
        predictions=predictions,
        probabilities=scores,
        novelty=novelty,
    )
    test_arrays = predictions, scores.max(axis=1), novelty, predictions != y_true
    return Predictions(
        scores.shape[1], count, records[:count], *(array[count:] for array in test_arrays)
    )


def _load_or_predict(name: str, predict: Callable[[], Predictions], *, reuse: bool) -> Predictions:
    path = _CACHE_DIRECTORY / f"{name}.npz"
    if not (reuse and path.exists()):
        predictions = predict()
        _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.savez(path, **predictions._asdict())
    return Predictions(**np.load(path))


def score_abstention(result: Predictions, max_error: float) -> dict[str, float]:
    """Return the automated share, and whether the test error rate is within `max_error`."""
    class_count, score_count = int(result.class_count), int(result.outlier_score_count)
    calibration = AbstentionCalibration(
        {RECORDS_KEY: result.calibration_records}, class_count, score_count
    )
    is_automated = ~calibration.flag_abstentions(
        result.predictions,
        result.confidences,
        flag_outliers(result.novelty, score_count, OUTLIER_RATE),
        max_error=max_error,
        outlier_rate=OUTLIER_RATE,
    )
    strata = result.predictions if class_count == 2 else np.zeros(len(is_automated))
    error_rates = pd.Series(result.is_error[is_automated]).groupby(strata[is_automated]).mean()
    return {"automated": is_automated.mean(), "holds": (error_rates <= max_error).all()}


def _iterate_scores(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for seed in range(options.splits):
        for name in _TABULAR_NAMES + _TEXT_NAMES:
            split = _load_split(name, options.data_directory, seed)
            for model, predict, reuse in (
                ("knnserve", _predict_with_knnserve, options.resume),
                ("baseline", _predict_with_baseline, True),
            ):
                key = f"{name}-{seed}-{model}"
                result = _load_or_predict(key, partial(predict, split), reuse=reuse)
                for max_error in _MAX_ERRORS:
                    scores = score_abstention(result, max_error)
                    yield {"table": name, "model": model, "max_error": max_error, **scores}


def _print_summary(scores: pd.DataFrame) -> None:
    print_header("Cases", "Bound holds", "Baseline", "Automated", "Baseline")
    subsets = {f"`max_error` {rate:g}": scores["max_error"] == rate for rate in _MAX_ERRORS}
    is_text = scores["table"].isin(_TEXT_NAMES)
    subsets |= {"Tables without text": ~is_text, "Tables with text": is_text}
    for title, subset in [
        *((name, scores[mask]) for name, mask in subsets.items()),
        ("All", scores),
    ]:
        means = subset.groupby("model")[["holds", "automated"]].mean()
        cells = means.loc[["knnserve", "baseline"]].to_numpy().ravel("F")
        print_row(title, *(f"{cell:.1%}" for cell in cells))


def _print_tables(scores: pd.DataFrame) -> None:
    print_header("Table", *(f"Automated at {rate:g}" for rate in _MAX_ERRORS), "Bound missed")
    for name, rows in scores.groupby("table", sort=False):
        means = rows.groupby(["max_error", "model"])["automated"].mean()
        cells = [
            f"{means[rate, 'knnserve']:.0%} ({means[rate, 'baseline']:.0%})" for rate in _MAX_ERRORS
        ]
        holds = rows.loc[rows["model"] == "knnserve", "holds"]
        print_row(str(name), *cells, f"{(~holds).sum()} of {len(holds)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--splits", type=int, default=2, help="the number of splits of each table")
    parser.add_argument("--resume", action="store_true", help="reuse knnserve's predictions")
    scores = pd.DataFrame(_iterate_scores(parser.parse_args()))
    _print_summary(scores)
    _print_tables(scores)


if __name__ == "__main__":
    main()
