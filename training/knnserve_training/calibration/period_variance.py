"""Adjustment of conformal coverage and score intervals for the variation between periods.

Rows of one period are correlated, for example through weather or prices, so their effective sample
size is much smaller than their count.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csc_array

from knnserve.card import Assessment
from knnserve.inference.conformal import DEFAULT_COVERAGE, ConformalCalibration
from knnserve.inference.voting import VoteConfig, compute_vote_from_neighbors
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve_training.building.model_state import FittedComponents
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import sample_indices
from knnserve_training.evaluation.formatting import LOSS_METRICS, extract_metrics
from knnserve_training.evaluation.metrics import compute_metrics, round_interval
from knnserve_training.evaluation.probability_metrics import compute_probability_metrics
from knnserve_training.evaluation.task_metrics import compute_task_metrics
from knnserve_training.selection.cross_validation import Neighbors, find_out_of_fold_neighbors
from knnserve_training.selection.hyperparameter_search import SelectionResult

_MAX_ROWS_PER_PERIOD = 2000
#: Candidate multipliers of the miscoverage rate, tried in order until every period is covered.
_MISCOVERAGE_FACTORS = 0.9 ** np.arange(23)


@dataclass(frozen=True)
class PeriodPredictions:
    """The predictions for the held-out rows of one time series fold."""

    neighbors: Neighbors
    y_true: FloatArray
    predictions: FloatArray
    #: Shape (rows, classes). It has no columns in regression.
    probabilities: FloatArray


def predict_periods(
    training_set: TrainingSet, selection: SelectionResult, fitted: FittedComponents
) -> list[PeriodPredictions]:
    """Predict a sample of the held-out rows of each fold in `selection` from earlier rows."""
    neighbor_count = max(selection.vote_config.k, int(fitted.calibration["parameters"][0]))
    periods = []
    for fold, embedding in zip(
        selection.validation_plan.folds, selection.fold_embeddings, strict=True
    ):
        query_indices = fold.validation_indices[
            sample_indices(len(fold.validation_indices), _MAX_ROWS_PER_PERIOD)
        ]
        neighbors = find_out_of_fold_neighbors(
            training_set, [fold], [embedding], query_indices, neighbor_count
        )
        vote_parameters = selection.vote_config.to_parameters(training_set.class_count)
        predictions, probabilities, _, _ = compute_vote_from_neighbors(
            *neighbors, training_set.targets, vote_parameters
        )
        periods.append(
            PeriodPredictions(
                neighbors, training_set.targets[query_indices], predictions, probabilities
            )
        )
    return periods


def adjust_period_coverage(
    periods: Sequence[PeriodPredictions], training_set: TrainingSet, fitted: FittedComponents
) -> FittedComponents:
    """Return `fitted` with prediction sets or intervals widened to cover each of `periods`."""
    arrays = fitted.calibration
    class_scores = np.split(arrays["scores"], np.cumsum(arrays["counts"][:-1]).astype(np.int64))
    for factor in _MISCOVERAGE_FACTORS:
        inflated = [scores[_compute_inflated_ranks(len(scores), factor)] for scores in class_scores]
        arrays = arrays | {"scores": np.concatenate(inflated)}
        calibration = ConformalCalibration(arrays, training_set.targets, training_set.class_count)
        masks = [_compute_coverage_mask(period, calibration) for period in periods]
        # Each half is checked separately, because a distribution shift may begin mid-period.
        if all(_has_nominal_coverage(half) for mask in masks for half in np.array_split(mask, 2)):
            break
    return replace(fitted, calibration=arrays)


def _compute_inflated_ranks(score_count: int, factor: float) -> IntArray:
    """Return indices into sorted scores that raise each quantile level to the power `factor`."""
    levels = (np.arange(1, score_count + 1) / max(score_count, 1)) ** factor
    return np.asarray(np.round(levels * score_count) - 1, np.int64)


def _compute_coverage_mask(
    period: PeriodPredictions, calibration: ConformalCalibration
) -> BoolArray:
    """Return whether each row's prediction set or interval contains its true target."""
    arguments = (*period.neighbors, period.predictions, DEFAULT_COVERAGE)
    y_true = period.y_true
    if period.probabilities.shape[1]:
        labels = y_true.astype(np.int64)
        is_covered = calibration.predict_sets(*arguments)[np.arange(len(labels)), labels]
        # Classes that are absent from earlier rows are skipped, because no set can contain them.
        return np.asarray(is_covered[period.probabilities.sum(axis=0)[labels] > 0])
    lower, upper = calibration.predict_intervals(*arguments).T
    return np.asarray((lower <= y_true) & (y_true <= upper))


def _has_nominal_coverage(is_covered: BoolArray) -> bool:
    """Return whether the coverage is at most one standard error below `DEFAULT_COVERAGE`."""
    tolerance = np.sqrt(DEFAULT_COVERAGE * (1 - DEFAULT_COVERAGE) * len(is_covered))
    return bool(is_covered.sum() >= DEFAULT_COVERAGE * len(is_covered) - tolerance)


def compute_next_period_intervals(
    test: Assessment, periods: Sequence[PeriodPredictions], config: VoteConfig
) -> dict[str, list[float]]:
    """Return the score intervals of `test`, widened to the range expected for the next period."""
    period_scores = [_score_period(period, config) for period in periods]
    intervals = {}
    for metric, bounds in test["intervals"].items():
        test_score = extract_metrics(test)[metric]
        earlier_scores = [scores[metric] for scores in period_scores if metric in scores]
        bounds = [*bounds, *_compute_score_range(metric, np.array([test_score, *earlier_scores]))]
        intervals[metric] = round_interval(metric, test_score, [min(bounds), max(bounds)])
    return intervals


def _compute_score_range(metric: str, scores: FloatArray) -> FloatArray:
    """Return the range of `scores`, extended by one standard deviation at each end.

    A 95% prediction interval from four periods can span a factor of 50, which is uninformative.
    """
    if metric == "r2":
        return 1 - _compute_score_range("rmse", 1 - scores)
    is_log_scale = metric in LOSS_METRICS and scores.min() > 0
    values = np.log(scores) if is_log_scale else scores
    bounds = np.array([values.min() - values.std(), values.max() + values.std()])
    bounds = np.exp(bounds) if is_log_scale else bounds.clip(0)
    is_unbounded = metric in LOSS_METRICS and metric != "false_positive_rate"
    return np.asarray(bounds if is_unbounded else bounds.clip(max=1))


def _score_period(period: PeriodPredictions, config: VoteConfig) -> dict[str, float]:
    class_count = period.probabilities.shape[1]
    scores = compute_metrics(period.y_true, period.predictions, class_count)
    scores |= compute_task_metrics(period.y_true, period.predictions, class_count, config)
    if class_count:
        labels = period.y_true.astype(np.int64)
        singleton_groups = np.arange(len(labels))
        probabilities = csc_array(period.probabilities)
        probability_metrics = compute_probability_metrics(
            labels, probabilities, config.positive_index, singleton_groups
        )[0]
        scores |= {
            metric: value for metric, value in probability_metrics.items() if value is not None
        }
    return scores
