"""Conformal prediction sets and intervals, calibrated on out-of-fold predictions."""

import math
from collections.abc import Mapping
from copy import copy
from functools import lru_cache, partial

import numpy as np

from knnserve.inference.conformal_kernels import (
    compute_prediction_intervals,
    compute_prediction_sets,
    compute_true_class_support,
)
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray, ensure_c_contiguous

DEFAULT_COVERAGE = 0.9
#: The minimum number of calibration rows for which a quantile at the default coverage exists.
MIN_CLASS_ROW_COUNT = 9
#: The neighbour counts that a conformity score can use. If a rare class is too often absent from
#: the default count, its threshold is 0 and it appears in every prediction set. With many classes,
#: a score can also use k, or all the neighbours that calibration is given.
DEFAULT_SCORE_NEIGHBOR_COUNT, MAX_SCORE_NEIGHBOR_COUNT = 32, 128

# More neighbours take longer, so they are used only if they reduce the mean set size below this
# ratio.
_MAX_SET_SIZE_RATIO = 0.95
#: Among this many classes, some have a threshold of 0 only because they have few calibration rows.
#: They use the pooled threshold instead.
MIN_POOLED_CLASS_COUNT = 10
# With that many classes, the size of the sets at this coverage counts too.
_HIGH_COVERAGE = 0.99
_SHARPNESS_GRID = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
_SPREAD_OFFSET_GRID = (0.1, 0.3, 1.0, 3.0)
# The predicted class is always in the set, so its score exceeds every possible support.
_PREDICTED_CLASS_SCORE = 2.0
_MIN_POSITIVE_SUPPORT = 1e-300

CalibrationArrays = dict[str, FloatArray]


def _compute_class_thresholds(
    scores_by_class: list[FloatArray], is_pooled: bool, coverage: float
) -> FloatArray:
    """Return the minimum support for each class to be in a prediction set, shape (classes,)."""
    pooled_threshold = _compute_conformal_quantile(
        np.sort(np.concatenate(scores_by_class))[::-1], coverage, 0.0
    )

    def compute_threshold(scores: FloatArray) -> float:
        threshold = _compute_conformal_quantile(scores, coverage, 0.0)
        is_zero_by_chance = is_pooled and not threshold and not _is_often_absent(scores, coverage)
        if len(scores) >= MIN_CLASS_ROW_COUNT and not is_zero_by_chance:
            return threshold
        # With its own threshold, the class would appear in every set.
        min_score = scores.min(initial=_PREDICTED_CLASS_SCORE)
        return min(pooled_threshold, max(min_score, _MIN_POSITIVE_SUPPORT))

    return np.array([*map(compute_threshold, scores_by_class)])


def _is_often_absent(scores: FloatArray, coverage: float) -> bool:
    """Return whether significantly more of a class's `scores` are 0 than `coverage` allows."""
    allowed_count = len(scores) * (1 - coverage)
    standard_deviation = math.sqrt(allowed_count * coverage)
    return bool(np.count_nonzero(scores == 0) > allowed_count + 2 * standard_deviation)


class ConformalCalibration:
    """Computes prediction sets or intervals from the arrays that `fit_calibration` returns.

    "scores" has the calibration scores, grouped by class and ordered from most to least conforming.
    "counts" has the number of scores in each class, or one count for regression. "parameters" has
    the neighbour count, then the sharpness (classification) or the spread offset (regression).
    An optional third parameter is 1 if classes may use the pooled threshold.
    """

    def __init__(
        self, arrays: Mapping[str, FloatArray], targets: FloatArray, class_count: int
    ) -> None:
        keys = "scores", "counts", "parameters"
        scores, counts, parameters = (arrays.get(key, np.empty(0)) for key in keys)
        if not (
            (scores.ndim, counts.shape) == (1, (max(class_count, 1),))
            and parameters.shape in ((2,), (3,))
            and all(
                np.isfinite(array).all() and (array >= 0).all()
                for array in (scores, counts, parameters)
            )
            and 0 < len(scores) == np.floor(counts).sum()
            and 1 <= parameters[0] <= len(targets)
        ):
            raise ValueError(
                "invalid calibration: expected finite, non-negative arrays, with "
                f"{max(class_count, 1)} counts that sum to the number of scores and 2 or 3 "
                f"parameters, the first from 1 to {len(targets)}; "
                "found scores of shape "
                f"{scores.shape}, counts of shape {counts.shape} and parameters of shape "
                f"{parameters.shape}"
            )
        #: The number of neighbours that a conformity score uses, independent of the model's k.
        self.neighbor_count = int(parameters[0])
        self._targets = targets
        self._score_parameter = float(parameters[1])
        self._scores = np.split(scores, np.cumsum(counts[:-1].astype(np.int64)))
        # Caching a bound method would create a reference cycle, which would keep the targets of an
        # unloaded model in memory.
        self._get_thresholds = lru_cache(maxsize=64)(
            partial(_compute_class_thresholds, self._scores, bool(parameters[2:].any()))
        )

    def replace_targets(self, targets: FloatArray) -> "ConformalCalibration":
        """Return a calibration with the same scores and cache, for rows with these `targets`."""
        calibration = copy(self)
        calibration._targets = targets
        return calibration

    def predict_sets(
        self,
        neighbor_indices: IntArray,
        distances: FloatArray,
        predictions: FloatArray,
        coverage: float,
    ) -> BoolArray:
        """Return the prediction sets as a boolean mask, shape (samples, classes).

        `neighbor_indices` and `distances` must have at least `neighbor_count` columns.
        """
        return compute_prediction_sets(
            neighbor_indices,
            distances,
            predictions.copy(),
            self._targets,
            self._get_thresholds(coverage),
            self.neighbor_count,
            self._score_parameter,
        )

    def predict_intervals(
        self,
        neighbor_indices: IntArray,
        distances: FloatArray,
        predictions: FloatArray,
        coverage: float,
    ) -> FloatArray:
        """Return the lower and upper bounds of the prediction intervals, shape (samples, 2).

        If there are too few calibration scores for `coverage`, the largest score is used.
        """
        scores = self._scores[0]
        factor = _compute_conformal_quantile(scores, coverage, scores[-1])
        return compute_prediction_intervals(
            neighbor_indices,
            predictions.copy(),
            self._targets,
            self.neighbor_count,
            self._score_parameter,
            factor,
        )


def _compute_conformal_quantile(scores: FloatArray, coverage: float, fallback: float) -> float:
    """Return the finite-sample `coverage` quantile of `scores`, ordered most conforming first.

    Return `fallback` if the rank of that quantile exceeds the number of scores.
    """
    rank = max(1, math.ceil((len(scores) + 1) * coverage - 1e-9))
    return float(scores[rank - 1] if rank <= len(scores) else fallback)


def fit_calibration(
    neighbor_indices: IntArray,
    distances: FloatArray,
    predictions: FloatArray,
    y_true: FloatArray,
    targets: FloatArray,
    class_count: int,
    *,
    k: int,
    reference_fraction: float | FloatArray,
) -> CalibrationArrays:
    """Return the arrays of a `ConformalCalibration`, fitted on out-of-fold predictions.

    The embedding must not have been fitted on `y_true`. The neighbours were searched among
    `reference_fraction` of the reference rows, which may have one value for each prediction. The
    neighbour count is scaled by that fraction to cover the same radius as the full count does among
    all rows. `class_count` is 0 for regression.
    """
    predictions = ensure_c_contiguous(predictions, np.float64)
    neighbor_counts = [
        min(neighbor_count, neighbor_indices.shape[1])
        for neighbor_count in (DEFAULT_SCORE_NEIGHBOR_COUNT, MAX_SCORE_NEIGHBOR_COUNT)
    ]
    if not class_count:
        return _fit_regression_calibration(
            neighbor_indices, predictions, y_true, targets, neighbor_counts[0]
        )
    true_classes, has_many_classes = y_true.astype(np.int64), class_count >= MIN_POOLED_CLASS_COUNT
    coverages = [DEFAULT_COVERAGE, _HIGH_COVERAGE] if has_many_classes else [DEFAULT_COVERAGE]

    def fit_with_neighbor_count(neighbor_count: int) -> tuple[CalibrationArrays, float]:
        scaled_counts = np.rint(neighbor_count * np.reshape(reference_fraction, (-1, 1))).clip(1)
        is_used = np.arange(neighbor_count) < scaled_counts
        scored_indices = np.where(is_used, neighbor_indices[:, :neighbor_count], -1)
        true_class_support, sharpness = _fit_sharpness(
            scored_indices, distances, true_classes, targets, class_count, neighbor_count
        )
        scores = np.where(predictions == y_true, _PREDICTED_CLASS_SCORE, true_class_support)
        sorted_scores = scores[np.lexsort((-scores, true_classes))]
        counts = np.bincount(true_classes, minlength=class_count)
        arrays = _pack_calibration_arrays(sorted_scores, counts, neighbor_count, sharpness)
        calibration = ConformalCalibration(arrays, targets, class_count)
        return arrays, math.prod(
            calibration.predict_sets(neighbor_indices, distances, predictions, coverage).mean()
            for coverage in coverages
        )

    if k > DEFAULT_SCORE_NEIGHBOR_COUNT:
        # The vote's search finds k neighbours anyway, among which fewer classes are absent.
        del neighbor_counts[0]
    if has_many_classes:
        column_count = neighbor_indices.shape[1]
        neighbor_counts += [max(min(k, column_count), neighbor_counts[-1]), column_count]
    (best_arrays, best_set_size), *others = map(
        fit_with_neighbor_count, sorted(set(neighbor_counts))
    )
    for arrays, set_size in others:
        if set_size < _MAX_SET_SIZE_RATIO * best_set_size:
            best_arrays, best_set_size = arrays, set_size
    return best_arrays


def compute_conformity_scores(
    arrays: Mapping[str, FloatArray],
    neighbors: tuple[IntArray, FloatArray],
    *,
    predictions: FloatArray,
    y_true: FloatArray,
    targets: FloatArray,
    class_count: int,
) -> FloatArray:
    """Return the scores of new calibration rows under the parameters in `arrays`."""
    neighbor_count, score_parameter = int(arrays["parameters"][0]), float(arrays["parameters"][1])
    if not class_count:
        intervals = compute_prediction_intervals(
            neighbors[0], predictions, targets, neighbor_count, score_parameter, 1.0
        )
        return np.asarray(np.abs(y_true - predictions) / (intervals[:, 1] - predictions))
    true_class_support = compute_true_class_support(
        *neighbors, y_true.astype(np.int64), targets, class_count, neighbor_count, score_parameter
    )
    return np.where(predictions == y_true, _PREDICTED_CLASS_SCORE, true_class_support)


def _fit_sharpness(
    neighbor_indices: IntArray,
    distances: FloatArray,
    true_classes: IntArray,
    targets: FloatArray,
    class_count: int,
    neighbor_count: int,
) -> tuple[FloatArray, float]:
    """Return each row's true-class support, and the maximum-likelihood sharpness that gives it."""
    support_by_sharpness = {
        sharpness: compute_true_class_support(
            neighbor_indices,
            distances,
            true_classes,
            targets,
            class_count,
            neighbor_count,
            sharpness,
        )
        for sharpness in _SHARPNESS_GRID
    }
    best_sharpness = max(
        support_by_sharpness,
        key=lambda sharpness: np.log(support_by_sharpness[sharpness] + 0.01).mean(),
    )
    return support_by_sharpness[best_sharpness], best_sharpness


def _fit_regression_calibration(
    neighbor_indices: IntArray,
    predictions: FloatArray,
    y_true: FloatArray,
    targets: FloatArray,
    neighbor_count: int,
) -> CalibrationArrays:
    """Return the calibration arrays for regression, whose scores are normalised residuals."""
    errors = np.abs(y_true - predictions)
    spreads = (
        compute_prediction_intervals(
            neighbor_indices, predictions, targets, neighbor_count, 0.0, 1.0
        )[:, 1]
        - predictions
    )
    error_scale = float(spreads.mean() + errors.mean()) / 2 or 1.0

    def compute_negative_log_likelihood(spread_offset: float) -> float:
        """Score the errors as exponential, with means proportional to the interval widths."""
        scales = spreads + spread_offset
        return float(np.log(scales).mean() + np.log((errors / scales).mean() + 1e-12))

    spread_offset = min(
        (error_scale * multiplier for multiplier in _SPREAD_OFFSET_GRID),
        key=compute_negative_log_likelihood,
    )
    return _pack_calibration_arrays(
        np.sort(errors / (spreads + spread_offset)),
        np.array([len(errors)]),
        neighbor_count,
        spread_offset,
    )


def _pack_calibration_arrays(
    scores: FloatArray, counts: IntArray, neighbor_count: int, score_parameter: float
) -> CalibrationArrays:
    parameters = np.array([neighbor_count, score_parameter], np.float64)
    if len(counts) >= MIN_POOLED_CLASS_COUNT:
        parameters = np.append(parameters, 1.0)
    return {"scores": scores, "counts": counts.astype(np.float64), "parameters": parameters}
