"""Label error scores and suggested targets, computed from each row's weighted neighbors.

The scores are then adjusted for conflicting duplicates: equal features with different targets.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import expit, softmax

from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.audit.out_of_fold_neighbors import WeightedNeighbors
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import factorize_rows

#: The prior probability that a target is wrong.
PRIOR_ERROR_RATE = 0.05

_REWEIGHTING_ITERATIONS = 3
_MIN_RELIABILITY = 1e-300
_PROBABILITY_SMOOTHING = 1e-3
# The weight of the prior in a class's noise rate, as a number of label errors.
_PRIOR_ERROR_COUNT = 3
_MAX_NOISE_RATE = 0.1
# A row's residual scale is a mean of the table's, with this weight, and that of its neighbors.
_POOLED_SCALE_WEIGHT = 0.3
# Scaled residuals follow Student's t for correct targets, and a Cauchy distribution for errors.
_DEGREES_OF_FREEDOM = 4
_CAUCHY_SCALE = 10.0
# Duplicates are coincidental unless this many times as frequent as with each column shuffled.
_MIN_DUPLICATE_RATIO = 10


class LabelErrorScores(NamedTuple):
    """The label error scores of a dataset. Each array has shape (rows,)."""

    #: A class index in classification, or a value in regression.
    suggested_targets: FloatArray
    #: The log odds that the target is wrong. They still rank rows whose probability rounds to 1.
    log_odds: FloatArray

    @property
    def error_probabilities(self) -> FloatArray:
        """The probability that each target is wrong."""
        return np.asarray(expit(self.log_odds))

    @property
    def reliability_weights(self) -> FloatArray:
        """The probability that each target is correct, clipped to remain positive."""
        return np.asarray(np.maximum(expit(-self.log_odds), _MIN_RELIABILITY))


def score_classification_labels(
    rounds: Sequence[WeightedNeighbors], targets: FloatArray, class_count: int
) -> LabelErrorScores:
    """Score each label by its likelihood under label noise, relative to its predicted probability.

    Class probabilities are the normalized geometric mean over `rounds`. Each iteration reweights
    the neighbors by the probability that their labels are correct.
    """
    labels = targets.astype(np.int64)
    row_indices = np.arange(len(targets))
    reliability = np.ones(len(labels))
    for _ in range(_REWEIGHTING_ITERATIONS):
        estimates = (
            neighbors.scale_weights(reliability).compute_probabilities(labels, class_count)
            for neighbors in rounds
        )
        log_sum = sum(np.log(estimate + _PROBABILITY_SMOOTHING) for estimate in estimates)
        probabilities = softmax(log_sum / len(rounds), axis=1)
        suggestions = probabilities.argmax(axis=1)
        label_probabilities = probabilities[row_indices, labels]
        probabilities[row_indices, labels] = 0
        noise_rates = _estimate_noise_rates(probabilities, labels, label_probabilities)
        error_likelihoods = probabilities.max(axis=1) * noise_rates[labels]
        log_odds = np.log(error_likelihoods / label_probabilities)
        scores = LabelErrorScores(suggestions.astype(np.float64), log_odds)
        reliability = scores.reliability_weights
    return scores


def _estimate_noise_rates(
    probabilities: FloatArray, labels: IntArray, label_probabilities: FloatArray
) -> FloatArray:
    """Return, for each class, its label's frequency among the rows with the lowest probability.

    That frequency indicates label noise only if the class is predictable, so it is scaled down
    otherwise. A single rate for all classes would flag every row of a rare, unpredictable class.
    `label_probabilities` has each row's probability of its label, which is 0 in `probabilities`.
    """
    class_count = probabilities.shape[1]
    rates = []
    for label, row_count in enumerate(np.bincount(labels, minlength=class_count)):
        other_count = max(1, len(labels) - row_count)
        has_label = labels == label
        class_probabilities = np.where(has_label, label_probabilities, probabilities[:, label])
        rank = (other_count + 1) // 2
        is_unlikely = class_probabilities <= np.partition(class_probabilities, rank)[rank]
        prior_rate = PRIOR_ERROR_RATE * min(1, max(row_count / other_count, 1 / class_count))
        error_count = np.count_nonzero(has_label & is_unlikely) + _PRIOR_ERROR_COUNT
        rate = error_count / (np.count_nonzero(is_unlikely) + _PRIOR_ERROR_COUNT / prior_rate)
        # The added 1 treats a class of one or two rows as a typo, not as an unpredictable class.
        predictability = (2 * label_probabilities[has_label].sum() + 1) / max(1, row_count)
        rates.append(rate * min(1, predictability))
    return np.minimum(rates, _MAX_NOISE_RATE)


def score_regression_targets(
    rounds: Sequence[WeightedNeighbors], targets: FloatArray
) -> LabelErrorScores:
    """Score each regression target by its residual, relative to the residuals of its neighbors."""
    # The first estimate uses medians, because one outlier would distort the means around it.
    predictions = np.mean([neighbors.compute_median(targets) for neighbors in rounds], axis=0)
    residuals = np.abs(targets - predictions)
    local_scales = np.mean([neighbors.compute_median(residuals) for neighbors in rounds], axis=0)
    for _ in range(_REWEIGHTING_ITERATIONS):
        reliability = LabelErrorScores(
            predictions, _compute_log_odds(residuals, local_scales)
        ).reliability_weights
        reweighted = [neighbors.scale_weights(reliability) for neighbors in rounds]
        predictions = np.mean([neighbors.compute_mean(targets) for neighbors in reweighted], axis=0)
        residuals = np.abs(targets - predictions)
        local_scales = np.mean(
            [neighbors.compute_mean(residuals) for neighbors in reweighted], axis=0
        )
    return LabelErrorScores(predictions, _compute_log_odds(residuals, local_scales))


def _compute_log_odds(residuals: FloatArray, local_scales: FloatArray) -> FloatArray:
    """Return the posterior log odds that each absolute residual comes from a wrong target."""
    # Zero residuals are excluded, so that zero-inflated targets still have a positive scale.
    pooled_scale = np.median(residuals[residuals > 0]) if residuals.any() else 1.0
    scales = (1 - _POOLED_SCALE_WEIGHT) * local_scales + _POOLED_SCALE_WEIGHT * pooled_scale
    scaled_residuals = np.minimum(residuals / scales, 1e100)
    error_log_density = stats.cauchy.logpdf(scaled_residuals, scale=_CAUCHY_SCALE)
    correct_log_density = stats.t.logpdf(scaled_residuals, _DEGREES_OF_FREEDOM)
    prior_log_odds = np.log(PRIOR_ERROR_RATE / (1 - PRIOR_ERROR_RATE))
    return np.asarray(error_log_density - correct_log_density + prior_log_odds)


def resolve_duplicate_conflicts(
    rows: TrainingSet, scores: LabelErrorScores
) -> tuple[LabelErrorScores, IntArray]:
    """Return the adjusted `scores`, and each row's index of a conflicting duplicate or -1.

    If duplicates are one sample recorded several times, only one of their labels can be correct:
    the majority label or, in a tie, the one with the lowest score. The other rows become suspects.
    """
    duplicate_ids = factorize_rows(rows.values)
    labeled_ids = factorize_rows(np.column_stack([duplicate_ids, rows.targets]))
    order = np.lexsort((scores.log_odds, -np.bincount(labeled_ids)[labeled_ids], duplicate_ids))
    accepted_indices = _find_first_duplicates(duplicate_ids, order)[duplicate_ids]
    is_rejected = rows.targets != rows.targets[accepted_indices]
    first_rejected = _find_first_duplicates(duplicate_ids, order[is_rejected[order]])
    conflict_indices = np.where(is_rejected, accepted_indices, first_rejected[duplicate_ids])
    if (
        not rows.class_count
        or not is_rejected.any()
        or _has_coincidental_duplicates(rows.values, duplicate_ids)
    ):
        return scores, conflict_indices
    has_conflict = conflict_indices >= 0
    suggestions = np.where(has_conflict, rows.targets[accepted_indices], scores.suggested_targets)
    # Softplus makes the log odds positive for rejected rows and negative for accepted rows, and
    # preserves the ranking within each set.
    adjusted_log_odds = np.where(
        is_rejected, np.logaddexp(scores.log_odds, 0), -np.logaddexp(-scores.log_odds, 0)
    )
    log_odds = np.where(has_conflict, adjusted_log_odds, scores.log_odds)
    return LabelErrorScores(suggestions, log_odds), conflict_indices


def _find_first_duplicates(duplicate_ids: IntArray, indices: IntArray) -> IntArray:
    """Return, for each duplicate id, the first of `indices` that has this id, or -1."""
    first_indices = np.full(duplicate_ids.max() + 1, -1)
    unique_ids, offsets = np.unique(duplicate_ids[indices], return_index=True)
    first_indices[unique_ids] = indices[offsets]
    return first_indices


def _has_coincidental_duplicates(values: FloatArray, duplicate_ids: IntArray) -> bool:
    """Return whether independent columns would produce a comparable number of duplicates."""
    shuffled_ids = factorize_rows(np.random.default_rng(0).permuted(values, axis=0))
    actual_count = len(values) - 1 - int(duplicate_ids.max())
    expected_count = len(values) - 1 - int(shuffled_ids.max())
    return actual_count < _MIN_DUPLICATE_RATIO * expected_count
