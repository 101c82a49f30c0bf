"""Model metrics on held-out labelled rows: the test set, or a separate evaluation table."""

from typing import Any, NamedTuple, cast

import numpy as np
from scipy.sparse import csc_array, csr_array, vstack

from knnserve.card import Assessment
from knnserve.inference.class_metrics import compute_precision_recall_f1
from knnserve.inference.conformal import DEFAULT_COVERAGE
from knnserve.inference.predictor import Predictor
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve_training.evaluation.baseline import (
    get_positive_index,
    get_vote_config,
    select_primary_metric,
)
from knnserve_training.evaluation.metrics import (
    compute_class_counts,
    compute_confidence_intervals,
    compute_metrics,
    round_metric,
    round_metrics,
)
from knnserve_training.evaluation.probability_metrics import (
    compute_calibration_bins,
    compute_probability_metrics,
    get_class_probabilities,
)
from knnserve_training.evaluation.risk_coverage import evaluate_abstention
from knnserve_training.evaluation.task_metrics import compute_task_intervals, compute_task_metrics

_HISTOGRAM_BIN_COUNT = 20
# Bounds the size of the dense probability array when there are many rows and many classes.
_MAX_CHUNK_ELEMENTS = 5_000_000


class RowOutcomes(NamedTuple):
    """A model's predictions for labelled rows. Each array has one entry for each row."""

    y_true: FloatArray
    y_pred: FloatArray
    is_outlier: BoolArray
    is_rejected: BoolArray
    #: Whether the prediction set or interval contains the target.
    is_covered: BoolArray
    #: The size of the prediction set, or the width of the prediction interval.
    region_sizes: FloatArray
    #: Shape (rows, labels). It has no columns for regression.
    probabilities: csr_array

    def take_rows(self, indices: IntArray) -> "RowOutcomes":
        return RowOutcomes._make(array[indices] for array in self)


def evaluate_model(
    model: Predictor, values: FloatArray, y_true: FloatArray, group_ids: IntArray
) -> Assessment:
    """Return the model card's "test" entry for the encoded rows `values` and targets `y_true`."""
    outcomes = predict_outcomes(model, values, y_true, len(model.labels))
    return assess_outcomes(model, outcomes, group_ids, model.labels)


def predict_outcomes(
    model: Predictor, values: FloatArray, y_true: FloatArray, label_count: int
) -> RowOutcomes:
    """Predict `values`, including the rows that the service would reject.

    `label_count` may include classes in `y_true` that the model does not have.
    """
    chunk_size = _MAX_CHUNK_ELEMENTS // max(label_count, 1)
    chunks = [
        _predict_chunk(
            model, values[start : start + chunk_size], y_true[start : start + chunk_size]
        )
        for start in range(0, len(y_true), chunk_size)
    ]
    *column_chunks, probability_chunks = zip(*chunks, strict=True)
    probabilities = csr_array(vstack(probability_chunks))
    probabilities.resize(len(y_true), label_count)
    return RowOutcomes._make([*map(np.concatenate, column_chunks), probabilities])


def _predict_chunk(model: Predictor, values: FloatArray, y_true: FloatArray) -> RowOutcomes:
    batch = model.predict_batch(values, coverage=DEFAULT_COVERAGE)
    if model.classes:
        is_covered = (batch.sets & (y_true[:, None] == np.arange(len(model.classes)))).any(axis=1)
        region_sizes = batch.sets.sum(axis=1)
    else:
        lower, upper = batch.intervals.T
        is_covered = (lower <= y_true) & (y_true <= upper)
        region_sizes = upper - lower
    return RowOutcomes(
        y_true=y_true,
        y_pred=batch.predictions.astype(np.float64),
        is_outlier=batch.outlier,
        is_rejected=np.asarray(model.schema.find_invalid(values).any(axis=1)),
        is_covered=is_covered,
        region_sizes=region_sizes,
        probabilities=csr_array(batch.probabilities),
    )


def score_outcomes(model: Predictor, outcomes: RowOutcomes, group_ids: IntArray) -> dict[str, Any]:
    """Return the metrics with their `intervals`, the `coverage` and the fraction of `outliers`."""
    y_true, y_pred, label_count = outcomes.y_true, outcomes.y_pred, outcomes.probabilities.shape[1]
    config = get_vote_config(model)
    scores: dict[str, Any] = round_metrics(compute_metrics(y_true, y_pred, label_count))
    scores |= compute_task_metrics(y_true, y_pred, label_count, config)
    intervals = compute_confidence_intervals(y_true, y_pred, label_count, group_ids)
    intervals |= compute_task_intervals(y_true, y_pred, label_count, config, group_ids)
    if label_count:
        probability_scores, probability_intervals = compute_probability_metrics(
            y_true.astype(np.int64),
            csc_array(outcomes.probabilities),
            get_positive_index(model),
            group_ids,
        )
        scores |= probability_scores
        intervals |= probability_intervals
    size_key = "mean_size" if label_count else "mean_width"
    coverage = {"measured": outcomes.is_covered.mean(), size_key: outcomes.region_sizes.mean()}
    return scores | {
        "intervals": intervals,
        "coverage": {"nominal": DEFAULT_COVERAGE, **round_metrics(coverage)},
        "outliers": round_metric("outliers", outcomes.is_outlier.mean()),
    }


def assess_outcomes(
    model: Predictor, outcomes: RowOutcomes, group_ids: IntArray, labels: list[str]
) -> Assessment:
    """Return the result of `score_outcomes`, with the tables and curves of the model card."""
    result = score_outcomes(model, outcomes, group_ids)
    y_true, y_pred = outcomes.y_true, outcomes.y_pred
    if labels:
        probabilities = csc_array(outcomes.probabilities)
        true_codes, predicted_codes = y_true.astype(np.int64), y_pred.astype(np.int64)
        result |= _build_calibration(model, true_codes, predicted_codes, probabilities, group_ids)
        result |= _build_class_report(y_true, y_pred, outcomes.is_covered, labels)
        confidences = get_class_probabilities(predicted_codes, probabilities)
        result |= evaluate_abstention(
            model, true_codes, predicted_codes, confidences, outcomes.is_outlier
        )
    else:
        result["predicted_vs_actual"] = _build_histogram(y_true, y_pred)
    result["judged_by"] = select_primary_metric(model, has_auc=result.get("auc") is not None)
    result["refused"] = round_metric("refused", outcomes.is_rejected.mean())
    return cast(Assessment, result)


def _build_calibration(
    model: Predictor,
    y_true: IntArray,
    y_pred: IntArray,
    probabilities: csc_array,
    group_ids: IntArray,
) -> dict[str, Any]:
    """Return the calibration curve of the positive class, or else of the predicted class."""
    positive_index = get_positive_index(model)
    class_indices = y_pred if positive_index is None else np.full(len(y_true), positive_index)
    confidences = get_class_probabilities(class_indices, probabilities)
    return {
        "calibration": {
            "label": None if positive_index is None else model.labels[positive_index],
            "bins": compute_calibration_bins(confidences, y_true == class_indices, group_ids),
        },
        "zero_shares": int((get_class_probabilities(y_true, probabilities) == 0).sum()),
    }


def _build_class_report(
    y_true: FloatArray, y_pred: FloatArray, is_covered: BoolArray, labels: list[str]
) -> dict[str, Any]:
    """Return the confusion matrix and each class's precision, recall, F1 and coverage."""
    class_count = len(labels)
    flat_indices = (y_true * class_count + y_pred).astype(np.int64)
    confusion = np.bincount(flat_indices, minlength=class_count**2)
    counts = compute_class_counts(y_true, y_pred, class_count)
    covered_counts = np.bincount(y_true.astype(np.int64), is_covered, class_count)
    class_rows = zip(
        labels, counts[1], *compute_precision_recall_f1(counts), covered_counts, strict=True
    )
    return {
        "confusion": confusion.reshape(class_count, class_count).tolist(),
        "per_class": [
            {
                "label": label,
                "support": int(support),
                **round_metrics({"precision": precision, "recall": recall, "f1": f1}),
                "coverage": round_metric("coverage", covered_count / support) if support else None,
            }
            for label, support, precision, recall, f1, covered_count in class_rows
        ],
    }


def _build_histogram(y_true: FloatArray, y_pred: FloatArray) -> dict[str, Any]:
    """Return the 2-D histogram `counts[actual][predicted]`, with the same edges on both axes.

    The edges are round numbers, so that they do not disclose any row's target.
    """
    minimum, maximum = min(y_true.min(), y_pred.min()), max(y_true.max(), y_pred.max())
    min_width = max(maximum - minimum, 1e-9 * abs(maximum)) / _HISTOGRAM_BIN_COUNT or 1.0
    magnitude = 10 ** np.floor(np.log10(min_width))
    multiples = (magnitude * factor for factor in (1, 2, 2.5, 5, 10, 20))
    bin_width = next(width for width in multiples if width >= min_width)
    first_bin = np.floor(minimum / bin_width)
    bin_count = int(np.floor(maximum / bin_width) - first_bin) + 1
    true_bins, predicted_bins = (
        (np.floor(targets / bin_width) - first_bin).astype(np.int64) for targets in (y_true, y_pred)
    )
    edges = (first_bin + np.arange(bin_count + 1)) * bin_width
    counts = np.bincount(true_bins * bin_count + predicted_bins, minlength=bin_count**2)
    return {
        "edges": [float(f"{edge:.14g}") for edge in edges],
        "counts": counts.reshape(bin_count, bin_count).tolist(),
    }
