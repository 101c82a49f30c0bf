"""Metrics that only some models have: the positive class's rates, the mean cost, and MAPE."""

from dataclasses import dataclass

import numpy as np

from knnserve.inference.voting import MAJORITY_THRESHOLD, VoteConfig
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.evaluation.formatting import RATE_METRICS
from knnserve_training.evaluation.metrics import (
    MetricValues,
    compute_effective_sample_size,
    compute_mean_interval,
    compute_wilson_interval,
    round_interval,
    round_metric,
)


@dataclass(frozen=True)
class ErrorCosts:
    """The costs of the two kinds of error of a binary model."""

    positive_index: int
    false_negative_cost: float
    false_positive_cost: float
    #: False if the costs were inferred from a decision threshold.
    is_explicit: bool

    def compute_row_costs(self, y_true: FloatArray, y_pred: FloatArray) -> FloatArray:
        """Return each row's cost. Both arrays hold class indices."""
        is_positive = y_true == self.positive_index
        is_error = is_positive != (y_pred == self.positive_index)
        costs = np.where(is_positive, self.false_negative_cost, self.false_positive_cost)
        return np.where(is_error, costs, 0.0)


def get_error_costs(config: VoteConfig, class_indices: FloatArray) -> ErrorCosts | None:
    """Return the costs that `config` minimises, or None if it was selected for macro F1.

    `class_indices` maps the model's classes to those of the compared predictions. A fixed
    threshold t implies the costs (1 - t) / t and 1.
    """
    if config.positive_index is None:
        return None
    positive_index = int(class_indices[config.positive_index])
    if config.error_costs is not None:
        return ErrorCosts(positive_index, *config.error_costs, is_explicit=True)
    if config.is_threshold_tuned or config.threshold == MAJORITY_THRESHOLD:
        return None
    return ErrorCosts(
        positive_index, (1 - config.threshold) / config.threshold, 1, is_explicit=False
    )


def compute_task_metrics(
    y_true: FloatArray, y_pred: FloatArray, class_count: int, config: VoteConfig
) -> MetricValues:
    """Return the metrics that are defined for `config` and `y_true`, rounded for the card."""
    terms = _compute_row_terms(y_true, y_pred, class_count, config)
    return {name: round_metric(name, _compute_mean(values)) for name, values in terms.items()}


def compute_task_intervals(
    y_true: FloatArray,
    y_pred: FloatArray,
    class_count: int,
    config: VoteConfig,
    group_ids: IntArray,
) -> dict[str, list[float]]:
    """Return a 95% confidence interval for each metric of `compute_task_metrics`."""
    intervals = {}
    for name, values in _compute_row_terms(y_true, y_pred, class_count, config).items():
        mean, counted_group_ids = _compute_mean(values), group_ids[~np.isnan(values)]
        if name not in RATE_METRICS:
            bounds = compute_mean_interval(values, group_ids)
        elif len(counted_group_ids):
            bounds = compute_wilson_interval(mean, compute_effective_sample_size(counted_group_ids))
        else:
            bounds = 0.0, 1.0
        intervals[name] = round_interval(name, mean, bounds)
    return intervals


def _compute_row_terms(
    y_true: FloatArray, y_pred: FloatArray, class_count: int, config: VoteConfig
) -> dict[str, FloatArray]:
    """Return, by metric, the terms whose mean it is. A row that does not count has NaN."""
    terms = {}
    if not class_count and y_true.min() > 0:
        with np.errstate(over="ignore"):
            relative_errors = np.abs(y_pred - y_true) / y_true
            if np.isfinite(relative_errors.sum() ** 2):
                terms["mape"] = relative_errors
    if (positive_index := config.positive_index) is None:
        return terms
    is_positive, is_predicted_positive = y_true == positive_index, y_pred == positive_index
    terms["precision"] = np.where(is_predicted_positive, is_positive, np.nan)
    for name, row_mask in ("recall", is_positive), ("false_positive_rate", ~is_positive):
        if row_mask.any():
            terms[name] = np.where(row_mask, is_predicted_positive, np.nan)
    costs = get_error_costs(config, np.arange(2.0))
    if costs and costs.is_explicit:
        terms["cost"] = costs.compute_row_costs(y_true, y_pred)
    return terms


def _compute_mean(terms: FloatArray) -> float:
    """Return the mean of the terms that count or, as scikit-learn does, 0 if there is none."""
    counted_terms = terms[~np.isnan(terms)]
    return float(counted_terms.mean()) if len(counted_terms) else 0.0
