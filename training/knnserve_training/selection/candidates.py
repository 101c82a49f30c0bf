"""Evaluation of every k and weight function in one embedding, from a single neighbour search."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from knnserve.inference.voting import VoteConfig, Weighting, compute_vote_from_neighbors
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.evaluation.metrics import MetricValues, compute_binary_scale, compute_metrics
from knnserve_training.evaluation.probability_metrics import MIN_PROBABILITY, compute_brier_scores
from knnserve_training.selection.cross_validation import Neighbors

# The search bounds for log(distance scale * median distance difference).
_LOG_SCALE_BOUNDS = np.log([0.02, 50.0])
_SCALE_NEIGHBOR_COUNT = 16
#: How many neighbours after the k-th are retained, as a sample of the rows that tie with it.
EXTRA_TIE_NEIGHBORS = 48


class Candidate(NamedTuple):
    """One combination of hyperparameters. `space` is the name of the embedding."""

    space: str
    k: int
    weights: Weighting


@dataclass(frozen=True, kw_only=True)
class CandidateResult:
    """The result of evaluating a candidate on validation rows."""

    metrics: MetricValues
    #: The log loss or the RMSE.
    loss: float
    #: The standard error of `loss`.
    standard_error: float
    #: The mean of `compute_brier_scores`, or 0 for regression.
    brier_score: float = 0.0
    #: The mean top probability minus the accuracy, or 0 if that is negative or for regression.
    overconfidence: float = 0.0
    #: The factor applied to distances. For softmax weights, it is the inverse temperature.
    distance_scale: float
    #: Shape (rows, 2) for binary classification, and otherwise None.
    probabilities: FloatArray | None


def evaluate_candidates(
    embedding_name: str,
    neighbors: Neighbors,
    y_true: FloatArray,
    training_set: TrainingSet,
    *,
    k_values: Sequence[int],
    weight_functions: Sequence[Weighting],
) -> Iterator[tuple[Candidate, CandidateResult]]:
    """Yield each combination of `k_values` and `weight_functions` with its result.

    `neighbors` holds indices into `training_set`, with one row for each element of `y_true`.
    """
    is_unreachable = _compute_unreachable_mask(
        neighbors.indices[:, : max(k_values)], y_true, training_set
    )
    for k, weights in product(k_values, weight_functions):
        count = k + EXTRA_TIE_NEIGHBORS if has_ties_at(neighbors, k) else k
        nearest = Neighbors(
            neighbors.indices[:, :count].copy(), neighbors.distances[:, :count].copy()
        )
        result = _evaluate_vote(
            nearest, y_true, training_set, VoteConfig(k, weights), is_unreachable
        )
        yield Candidate(embedding_name, k, weights), result


def has_ties_at(neighbors: Neighbors, k: int) -> bool:
    """Return whether any query has a neighbour `k + 1` at the same distance as neighbour `k`."""
    if k >= neighbors.indices.shape[1]:
        return False
    is_tied = neighbors.distances[:, k] == neighbors.distances[:, k - 1]
    return bool((is_tied & (neighbors.indices[:, k] >= 0)).any())


def adjust_scale_for_duplicates(
    result: CandidateResult,
    candidate: Candidate,
    neighbors: Neighbors,
    y_true: FloatArray,
    training_set: TrainingSet,
) -> CandidateResult:
    """Lower the distance scale of `result` to the optimum for `neighbors`, which have duplicates.

    Duplicates with conflicting targets require a higher softmax temperature. Duplicates that agree
    may be one observation recorded twice, so they never lower the temperature.
    """
    embedding_name, k, weights = candidate
    ((_, duplicate_result),) = evaluate_candidates(
        embedding_name, neighbors, y_true, training_set, k_values=[k], weight_functions=[weights]
    )
    return replace(
        result, distance_scale=min(result.distance_scale, duplicate_result.distance_scale)
    )


def _compute_unreachable_mask(
    neighbor_indices: IntArray, y_true: FloatArray, training_set: TrainingSet
) -> BoolArray:
    """Return which queries have no neighbour of their true class, even at the largest k.

    Their probability is taken as 1 / len(training_set). With the log loss of probability 0, two or
    three such queries would determine which embedding is selected.
    """
    if not training_set.class_count:
        return np.zeros(len(y_true), np.bool_)
    is_other_class = training_set.targets[neighbor_indices] != y_true[:, None]
    return np.asarray((is_other_class | (neighbor_indices < 0)).all(axis=1))


def _evaluate_vote(
    neighbors: Neighbors,
    y_true: FloatArray,
    training_set: TrainingSet,
    vote_config: VoteConfig,
    is_unreachable: BoolArray,
) -> CandidateResult:
    """Return the metrics and loss of `vote_config`, after tuning its softmax temperature."""
    class_count = training_set.class_count
    parameters = vote_config.to_parameters(class_count)

    def predict_at_scale(scale: float) -> tuple[FloatArray, FloatArray]:
        distances = neighbors.distances * scale
        return compute_vote_from_neighbors(
            neighbors.indices, distances, training_set.targets, parameters
        )[:2]

    scale = 1.0
    if vote_config.weights == "softmax":
        difference = _compute_median_difference(neighbors.distances[:, : vote_config.k])
        if difference:
            optimum = minimize_scalar(
                lambda log_scale: _compute_row_losses(
                    y_true, *predict_at_scale(np.exp(log_scale) / difference)
                ).mean(),
                bounds=_LOG_SCALE_BOUNDS,
                options={"xatol": 0.15},
            )
            scale = float(np.exp(optimum.x) / difference)
    y_pred, probabilities = predict_at_scale(scale)
    losses = _compute_row_losses(y_true, y_pred, probabilities)
    losses = np.where(is_unreachable, np.log(len(training_set)), losses)
    loss = float(losses.mean())
    # The variance of squared errors is a fourth power, which overflows for errors near 1e77.
    loss_scale = compute_binary_scale(losses)
    standard_error = float((losses / loss_scale).std() * loss_scale / len(losses) ** 0.5)
    metrics = compute_metrics(y_true, y_pred, class_count)
    brier_score = overconfidence = 0.0
    if class_count:
        brier_score = float(compute_brier_scores(y_true, probabilities).mean())
        overconfidence = max(float(probabilities.max(axis=1).mean()) - metrics["accuracy"], 0.0)
        miss_count = _estimate_zero_probability_count(probabilities, vote_config.k)
        loss += miss_count * -np.log(MIN_PROBABILITY) / len(y_true)
    else:
        # Convert the MSE to an RMSE, and its standard error by the delta method.
        loss = loss**0.5
        standard_error /= 2 * loss or 1.0
    return CandidateResult(
        metrics=metrics,
        loss=loss,
        standard_error=standard_error,
        brier_score=brier_score,
        overconfidence=overconfidence,
        distance_scale=scale,
        probabilities=probabilities if class_count == 2 else None,
    )


def _estimate_zero_probability_count(probabilities: FloatArray, k: int) -> float:
    """Return a pseudo-count, below 1, of rows whose true class has probability 0.

    A class that none of the `k` neighbours has is still the true class about once in `k` rows. That
    is rare enough to be absent from a validation sample by chance.
    """
    zero_count = np.count_nonzero(probabilities == 0) / max(probabilities.shape[1] - 1, 1)
    return float(zero_count / (zero_count + k))


def _compute_median_difference(distances: FloatArray) -> float:
    """Return the median amount by which the next few distances exceed the nearest, or 0.

    If the first few neighbours all tie, all neighbours are used.
    """
    for nearest_distances in distances[:, :_SCALE_NEIGHBOR_COUNT], distances:
        differences = nearest_distances[:, 1:] - nearest_distances[:, :1]
        differences = differences[np.isfinite(differences) & (differences > 0)]
        if len(differences):
            return float(np.median(differences))
    return 0.0


def _compute_row_losses(
    y_true: FloatArray, y_pred: FloatArray, probabilities: FloatArray
) -> FloatArray:
    """Return squared errors, or log losses with label smoothing of 1 / (rows + 1).

    Without smoothing, a few hundred rows that are all correct by chance would favour
    overconfident probabilities.
    """
    if not probabilities.shape[1]:
        return (y_pred - y_true) ** 2
    class_losses = -np.log(np.maximum(probabilities, MIN_PROBABILITY))
    smoothing = 1 / (len(y_true) + 1)
    true_class_losses = class_losses[np.arange(len(y_true)), y_true.astype(np.int64)]
    return np.asarray((1 - smoothing) * true_class_losses + smoothing * class_losses.mean(axis=1))
