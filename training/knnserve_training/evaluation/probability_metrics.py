"""Metrics of class probabilities, as scikit-learn defines them, and calibration curves.

`probabilities` has shape (rows, classes). It is sparse: a row has at most k nonzero values.
`positive_index` is the positive class of a binary model, and None for a multiclass model.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from knnserve.card import CalibrationBin
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve_training.evaluation.metrics import (
    compute_effective_sample_size,
    compute_wilson_interval,
    round_interval,
    round_metric,
    round_metrics,
)

#: Log loss clips probabilities to this, so that a probability of 0 costs 36 instead of infinity.
MIN_PROBABILITY = float(np.finfo(np.float64).eps)
_CALIBRATION_BIN_COUNT = 10


class MetricEstimate(NamedTuple):
    """A metric with its influence function, which gives an interval without a costly bootstrap."""

    value: float
    #: Shape (rows,): the derivative of the metric with respect to each row's weight.
    influence: FloatArray
    #: The row count. For a ranking metric, only the smaller of the two sides is counted.
    sample_size: float
    #: The metric's upper bound. Its lower bound is 0.
    max_value: float = 1.0

    def compute_confidence_interval(self, group_ids: IntArray) -> list[float]:
        """Return the 95% Wilson interval of a proportion that has this metric's variance.

        One pseudo-observation at the opposite bound gives a perfect value a nonzero width.
        """
        proportion = self.value / self.max_value
        variance = float((np.bincount(group_ids, self.influence / self.max_value) ** 2).sum())
        effective_size = (
            self.sample_size * compute_effective_sample_size(group_ids) / len(group_ids)
        )
        trial_count = (proportion * (1 - proportion) + 1 / effective_size) / (
            variance + 1 / effective_size**2
        )
        return [
            self.max_value * bound for bound in compute_wilson_interval(proportion, trial_count)
        ]


def compute_probability_metrics(
    y_true: IntArray, probabilities: csc_array, positive_index: int | None, group_ids: IntArray
) -> tuple[dict[str, float | None], dict[str, list[float]]]:
    """Return AUC, average precision, log loss and Brier score, and their 95% intervals.

    AUC and average precision are None if `y_true` has only one class.
    """
    likelihoods = get_class_probabilities(y_true, probabilities)
    log_losses = -np.log(np.clip(likelihoods, MIN_PROBABILITY, 1 - MIN_PROBABILITY))
    squared_errors = np.maximum((probabilities**2).sum(axis=1) - 2 * likelihoods + 1, 0)
    # The worst case is that the true class has the lowest probability, even if no row shows it.
    max_log_loss = -math.log(max(probabilities.min(), MIN_PROBABILITY))
    estimates = _estimate_ranking_metrics(y_true, probabilities, positive_index)
    estimates["log_loss"] = _estimate_mean(log_losses, upper_bound=max_log_loss)
    if positive_index is None:
        estimates["brier"] = _estimate_mean(squared_errors, upper_bound=2)
    else:
        estimates["brier"] = _estimate_mean(squared_errors / 2, upper_bound=1)
    metrics = round_metrics({name: estimate.value for name, estimate in estimates.items()})
    confidence_intervals = {
        name: round_interval(name, estimate.value, estimate.compute_confidence_interval(group_ids))
        for name, estimate in estimates.items()
    }
    return {"auc": None, "average_precision": None, **metrics}, confidence_intervals


def compute_brier_scores(y_true: FloatArray, probabilities: FloatArray) -> FloatArray:
    """Return each row's squared error, summed over the columns of dense `probabilities`."""
    errors = probabilities - (y_true[:, None] == np.arange(probabilities.shape[1]))
    return np.asarray((errors**2).sum(axis=1))


def compute_prior_metrics(
    y_true: IntArray, frequencies: FloatArray, positive_index: int | None
) -> dict[str, float | None]:
    """Return the probability metrics of predicting the class `frequencies` for every row."""
    # The appended 0 is for labels that the model lacks, which have the last class index.
    likelihoods = np.append(frequencies, 0)[y_true]
    squared_error = float((frequencies**2).sum() - 2 * likelihoods.mean() + 1)
    metrics = {
        "log_loss": -np.log(np.maximum(likelihoods, MIN_PROBABILITY)).mean(),
        "brier": squared_error if positive_index is None else squared_error / 2,
    }
    if class_indices := _find_rankable_classes(y_true, positive_index):
        mean_prevalence = np.isin(y_true, class_indices).mean() / len(class_indices)
        metrics |= {"auc": 0.5, "average_precision": mean_prevalence}
    return {"auc": None, "average_precision": None, **round_metrics(metrics)}


def compute_calibration_bins(
    probabilities: FloatArray, outcomes: BoolArray, group_ids: IntArray
) -> list[CalibrationBin]:
    """Return the observed rate of `outcomes` in each non-empty bin of `probabilities` (rows,)."""
    inner_edges = np.linspace(0, 1, _CALIBRATION_BIN_COUNT + 1)[1:-1]
    bin_indices = np.searchsorted(inner_edges, probabilities)

    def build_bin(row_mask: BoolArray) -> CalibrationBin:
        observed_rate = float(outcomes[row_mask].mean())
        bounds = compute_wilson_interval(
            observed_rate, compute_effective_sample_size(group_ids[row_mask])
        )
        return {
            "rows": int(row_mask.sum()),
            "predicted": round_metric("predicted", probabilities[row_mask].mean()),
            "observed": round_metric("observed", observed_rate),
            "interval": round_interval("observed", observed_rate, bounds),
        }

    return [build_bin(bin_indices == index) for index in np.unique(bin_indices)]


def get_class_probabilities(class_indices: IntArray, probabilities: csc_array) -> FloatArray:
    """Return `probabilities[i, class_indices[i]]` for each row i."""
    return np.ravel(probabilities.tocsr()[np.arange(len(class_indices)), class_indices])


def _estimate_mean(losses: FloatArray, upper_bound: float) -> MetricEstimate:
    mean = min(float(losses.mean()), upper_bound)
    return MetricEstimate(mean, (losses - mean) / len(losses), len(losses), upper_bound)


def _find_rankable_classes(y_true: IntArray, positive_index: int | None) -> list[int]:
    """Return the evaluated classes that have both positive and negative rows in `y_true`."""
    class_indices: list[int] = np.unique(y_true).tolist()
    if len(class_indices) < 2:
        return []
    return [index for index in class_indices if positive_index in (None, index)]


def _estimate_ranking_metrics(
    y_true: IntArray, probabilities: csc_array, positive_index: int | None
) -> dict[str, MetricEstimate]:
    """Return the one-vs-rest macro averages of AUC and average precision, if they are defined."""
    class_indices = _find_rankable_classes(y_true, positive_index)
    if not class_indices:
        return {}
    class_count = len(class_indices)
    values, influences = np.zeros(2), np.zeros((2, len(y_true)))
    for index in class_indices:
        class_probabilities = probabilities[:, [index]].toarray().ravel()
        value, influence = _compute_binary_ranking(y_true == index, class_probabilities)
        values += value / class_count
        influences += influence / class_count
    supports = np.bincount(y_true)[class_indices]
    minority_counts = np.minimum(supports, len(y_true) - supports)
    effective_size = class_count**2 / float((1 / minority_counts).sum())
    return {
        name: MetricEstimate(min(float(value), 1.0), influence, effective_size)
        for name, value, influence in zip(
            ("auc", "average_precision"), values, influences, strict=True
        )
    }


def _compute_binary_ranking(
    is_positive: BoolArray, probabilities: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return AUC and average precision, shape (2,), and their influence values, shape (2, rows)."""
    # Dense ranks: rank 0 is the highest probability, and equal probabilities have equal ranks.
    ranks = np.unique(-probabilities, return_inverse=True)[1]
    positives, negatives = np.bincount(ranks, is_positive), np.bincount(ranks, ~is_positive)
    positive_count, negative_count = positives.sum(), negatives.sum()

    # DeLong's placement values: the fraction of the opposite class that a row is ranked correctly
    # against. Each pair of influence values below is for a negative row and a positive row.
    positive_placements = 1 - (negatives.cumsum() - negatives / 2) / negative_count
    negative_placements = (positives.cumsum() - positives / 2) / positive_count
    auc = positives @ positive_placements / positive_count
    auc_influence = (
        (negative_placements - auc) / negative_count,
        (positive_placements - auc) / positive_count,
    )

    retrieved_counts = (positives + negatives).cumsum()
    precision = positives.cumsum() / retrieved_counts
    average_precision = positives @ precision / positive_count
    # A row affects the precision at its rank and at every later rank.
    decrease, increase = (
        np.flip(np.flip(positives * rate / retrieved_counts).cumsum())
        for rate in (precision, 1 - precision)
    )
    precision_influence = (
        -decrease / positive_count,
        (precision - average_precision + increase) / positive_count,
    )
    influences = np.array([auc_influence, precision_influence])
    return np.array([auc, average_precision]), influences[:, is_positive.astype(np.int64), ranks]
