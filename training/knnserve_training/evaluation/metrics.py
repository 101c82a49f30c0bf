"""Classification and regression metrics, their confidence intervals and their rounding."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from knnserve.inference.class_metrics import compute_classification_metrics
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.evaluation.formatting import TARGET_UNIT_METRICS, format_distinct_values

MetricValues = dict[str, float]

# The standard normal quantile for a two-sided 95% interval.
_Z_95 = 1.959964
_RESAMPLE_COUNT = 1000
#: Keeps R² finite where the errors exceed the targets' deviations by a larger factor than this.
_MAX_SCALE_RATIO = 1e120


def compute_class_counts(y_true: FloatArray, y_pred: FloatArray, class_count: int) -> FloatArray:
    """Return shape (3, class_count): each class's true positives, support and predicted count."""
    label_arrays = y_true[y_true == y_pred], y_true, y_pred
    counts = [np.bincount(array.astype(np.int64), minlength=class_count) for array in label_arrays]
    return np.array(counts, float)


def compute_binary_scale(values: FloatArray) -> float:
    """Return the power of two just above the largest magnitude in `values`, or 1 if that is 0.

    Dividing by it is exact, and keeps squares from overflowing or underflowing.
    """
    return math.ldexp(1.0, math.frexp(np.abs(values).max(initial=0.0))[1])


def _compute_moments(
    y_true: FloatArray, y_pred: FloatArray
) -> tuple[FloatArray, tuple[float, float]]:
    """Return the per-row terms (5, rows) of the regression metrics, and the two scales in them.

    The terms are 1, the squared and absolute error, and the target's deviation and its square.
    """
    errors, deviations = y_pred - y_true, y_true - y_true.mean()
    scales = compute_binary_scale(errors), compute_binary_scale(deviations)
    errors, deviations = errors / scales[0], deviations / scales[1]
    moments = [np.ones(len(y_true)), errors**2, np.abs(errors), deviations, deviations**2]
    return np.array(moments), scales


def _compute_regression_metrics(
    sums: FloatArray, scales: tuple[float, float]
) -> dict[str, FloatArray]:
    """Return RMSE, MAE and R² from the `sums` of the terms that `_compute_moments` returns."""
    error_scale, deviation_scale = scales
    mse, mae, mean, second_moment = sums[1:] / sums[0]
    variance = second_moment - mean**2
    has_variance = variance > 1e-12 * second_moment
    scale_ratio = min(error_scale / deviation_scale, _MAX_SCALE_RATIO)
    unexplained_fraction = mse / np.where(has_variance, variance, 1) * scale_ratio**2
    # As in scikit-learn, R² of a constant target is 1 for exact predictions and otherwise 0.
    r2 = np.where(has_variance, 1 - unexplained_fraction, mse == 0)
    return {"rmse": np.sqrt(mse) * error_scale, "mae": mae * error_scale, "r2": r2}


def compute_metrics(y_true: FloatArray, y_pred: FloatArray, class_count: int) -> MetricValues:
    """Return accuracy and macro averages or, if `class_count` is 0, RMSE, MAE and R²."""
    if class_count:
        metrics = compute_classification_metrics(compute_class_counts(y_true, y_pred, class_count))
    else:
        moments, scales = _compute_moments(y_true, y_pred)
        metrics = _compute_regression_metrics(moments.sum(axis=1), scales)
    return {name: float(value) for name, value in metrics.items()}


def round_metric(name: str, value: float, extra_digits: int = 0) -> float:
    """Round `value` of the metric `name` for the model card.

    A metric in target units has six significant digits. Any other has four decimals, or enough to
    retain two significant digits of its distance from 0 and from 1.
    """
    if name in TARGET_UNIT_METRICS:
        return float(f"{value:.{6 + extra_digits}g}")
    distance = min(abs(value), abs(1 - value))
    decimals = 1 - math.floor(math.log10(distance)) if 1e-12 < distance < 1e-3 else 4
    return round(float(value), decimals + extra_digits) + 0.0


def round_interval(name: str, value: float, bounds: Sequence[float]) -> list[float]:
    """Round `bounds` without making them equal, and widen them to include the rounded `value`."""
    lower, upper = format_distinct_values(bounds, partial(round_metric, name), 0)
    return [min(lower, round_metric(name, value)), max(upper, round_metric(name, value))]


def compute_effective_sample_size(group_ids: IntArray) -> float:
    """Return Kish's effective sample size, assuming perfect correlation within each group."""
    return len(group_ids) ** 2 / float((np.unique(group_ids, return_counts=True)[1] ** 2).sum())


def round_metrics(metrics: MetricValues) -> MetricValues:
    """Round each of `metrics` for the model card."""
    return {name: round_metric(name, value) for name, value in metrics.items()}


def compute_confidence_intervals(
    y_true: FloatArray, y_pred: FloatArray, class_count: int, group_ids: IntArray
) -> dict[str, list[float]]:
    """Return a 95% confidence interval for each metric, treating each group as one observation.

    Accuracy has a Wilson interval, and the other metrics use a Bayesian bootstrap.
    """
    metrics = compute_metrics(y_true, y_pred, class_count)
    effective_size = compute_effective_sample_size(group_ids)
    if class_count:
        counts = _resample_class_counts(y_true, y_pred, class_count, effective_size)
        resamples = compute_classification_metrics(counts)
    else:
        moments, scales = _compute_moments(y_true, y_pred)
        resamples = _compute_regression_metrics(_resample_sums(moments, group_ids), scales)
    bounds = {
        name: tuple(np.quantile(values, [0.025, 0.975])) for name, values in resamples.items()
    }
    if class_count:
        bounds["accuracy"] = compute_wilson_interval(metrics["accuracy"], effective_size)
    return {name: round_interval(name, metrics[name], pair) for name, pair in bounds.items()}


def compute_mean_interval(values: FloatArray, group_ids: IntArray) -> tuple[float, float]:
    """Return a 95% interval for the mean of `values`, by a Bayesian bootstrap of the groups."""
    sums = _resample_sums(np.array([values, np.ones(len(values))]), group_ids)
    lower, upper = np.quantile(sums[0] / sums[1], [0.025, 0.975])
    return lower, upper


def _resample_sums(terms: FloatArray, group_ids: IntArray) -> FloatArray:
    """Return the Bayesian bootstrap sums of `terms` (terms, rows), of shape (terms, resamples)."""
    group_codes = np.unique(group_ids, return_inverse=True)[1]
    group_sums = np.array([np.bincount(group_codes, term) for term in terms])
    group_count, rng = group_sums.shape[1], np.random.default_rng(0)
    sums = [group_sums @ rng.standard_exponential(group_count) for _ in range(_RESAMPLE_COUNT)]
    return np.array(sums).T


def compute_wilson_interval(proportion: float, trial_count: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a `proportion` observed in `trial_count` trials."""
    center = proportion + _Z_95**2 / (2 * trial_count)
    variance = proportion * (1 - proportion) / trial_count
    half_width = _Z_95 * math.sqrt(variance + (_Z_95 / (2 * trial_count)) ** 2)
    divisor = 1 + _Z_95**2 / trial_count
    return max(0.0, (center - half_width) / divisor), min(1.0, (center + half_width) / divisor)


def _resample_class_counts(
    y_true: FloatArray, y_pred: FloatArray, class_count: int, effective_size: float
) -> FloatArray:
    """Return class counts (3, classes, resamples) by a Bayesian bootstrap of the confusion matrix.

    The prior is one correct and one incorrect pseudo-observation, divided among the observed
    classes. It gives a perfect metric an interval of nonzero width.
    """
    flat_indices = (y_true * class_count + y_pred).astype(np.int64)
    pairs, pair_counts = np.unique(flat_indices, return_counts=True)
    observed = np.unique(y_true).astype(np.int64)
    incorrect = np.roll(observed, 1) if len(observed) > 1 else (observed + 1) % class_count
    true_classes = np.concatenate([pairs // class_count, observed, observed])
    predicted_classes = np.concatenate([pairs % class_count, observed, incorrect])
    prior_counts = np.full(2 * len(observed), 1 / len(observed))
    concentrations = np.append(pair_counts * effective_size / len(y_true), prior_counts)
    pair_count = len(concentrations)
    rng = np.random.default_rng(0)
    weights = rng.standard_gamma(concentrations[:, None], (pair_count, _RESAMPLE_COUNT))

    def sum_by_class(class_indices: IntArray, factors: FloatArray) -> FloatArray:
        coordinates = class_indices, np.arange(pair_count)
        return np.asarray(csr_array((factors, coordinates), (class_count, pair_count)) @ weights)

    is_correct = (true_classes == predicted_classes).astype(np.float64)
    return np.array(
        [
            sum_by_class(true_classes, is_correct),
            sum_by_class(true_classes, np.ones(pair_count)),
            sum_by_class(predicted_classes, np.ones(pair_count)),
        ]
    )
