"""Weighted voting, which turns neighbours into predictions and class probabilities.

The rules are scikit-learn's, except for ties at the k-th distance: all rows at that distance divide
the remaining votes equally. This equals the mean over all ways to break the tie, so the order of
the reference rows does not affect a prediction.
"""

from dataclasses import dataclass
from math import factorial, log
from typing import Literal, NamedTuple, get_args

import numpy as np

from knnserve.jit import compile_inline, compile_kernel, compile_subroutine
from knnserve.search.ties import (
    TIE_FIRST_CLASS,
    TIE_ROUNDING_ERROR,
    TIE_ROW_COUNT,
    TIE_TARGET_SUM,
    add_target,
    clear_accumulator,
    get_accumulator_width,
    merge_accumulator,
)
from knnserve.utils.arrays import FloatArray, IntArray

#: "squared_distance" is scikit-learn's "distance" under the cosine metric, for `from_pipeline`.
Weighting = Literal["uniform", "distance", "softmax", "squared_distance"]
WEIGHTINGS: tuple[Weighting, ...] = get_args(Weighting)
_UNIFORM, _DISTANCE, _SOFTMAX, _SQUARED_DISTANCE = range(4)

#: The decision threshold at which the more probable class is predicted.
MAJORITY_THRESHOLD = 0.5
# Softmax weighting uses hundreds of neighbours, and the distant ones carry no information about
# whether a sample is an outlier.
_SOFTMAX_OUTLIER_NEIGHBOR_COUNT = 2
#: Adding this constant rounds a float64 to an integer, stored in the low bits of the mantissa.
_ROUNDING_CONSTANT = 1.5 * 2.0**52
_LOG2_E, _LN2_HIGH, _LN2_LOW = 1 / log(2), 0.6931471803691238, 1.9082149292705877e-10
_TAYLOR_COEFFICIENTS = tuple(1 / factorial(power) for power in range(2, 14))
_UNDERFLOW_EXPONENT = 708.0
_NO_ACCUMULATORS, NO_RADII = np.empty((0, 0)), np.empty(0)
#: Beyond the radius, weights fall with this power of the distance. Powers from 4 to 8 score alike
#: on the tables of benchmarks/filtered_prediction.py.
_TAPER_POWER = 6
#: A radius of 0 defines no scale, so it is widened to include this many neighbours.
_MIN_TAPER_NEIGHBOR_COUNT = 3


class VoteParameters(NamedTuple):
    """A `VoteConfig` as a named tuple of scalars, which kernels can accept."""

    class_count: int  # 0 for regression
    k: int
    #: The number of nearest neighbours whose mean distance is the outlier score.
    outlier_neighbor_count: int
    weighting: int
    positive_index: int
    threshold: float


@dataclass(frozen=True)
class VoteConfig:
    """The neighbour count, weighting and decision threshold of a model's vote."""

    k: int
    weights: Weighting
    #: In binary classification, the class predicted when its probability reaches `threshold`.
    positive_index: int | None = None
    threshold: float = MAJORITY_THRESHOLD
    #: The costs of a false negative and a false positive, if they determined `threshold`.
    error_costs: tuple[float, float] | None = None
    #: Whether the search selected `threshold` for macro F1, in which case it implies no costs.
    is_threshold_tuned: bool = False

    def to_parameters(self, class_count: int) -> VoteParameters:
        """Return the kernel parameters of this vote. `class_count` is 0 for regression."""
        weighting = WEIGHTINGS.index(self.weights)
        outlier_neighbor_count = (
            min(self.k, _SOFTMAX_OUTLIER_NEIGHBOR_COUNT) if weighting == _SOFTMAX else self.k
        )
        return VoteParameters(
            class_count,
            self.k,
            outlier_neighbor_count,
            weighting,
            self.positive_index or 0,
            float(self.threshold),
        )


@compile_inline
def _compute_negative_exp(x: float) -> float:
    """Return `exp(-x)` to within two rounding errors, by range reduction and a Taylor series.

    Unlike a call to the math library, this lets LLVM vectorise the calling loop.
    """
    x = min(x, _UNDERFLOW_EXPONENT)
    shifted = _ROUNDING_CONSTANT - x * _LOG2_E
    binary_exponent = shifted - _ROUNDING_CONSTANT
    remainder = -x - binary_exponent * _LN2_HIGH - binary_exponent * _LN2_LOW
    c2, c3, c4, c5, c6, c7, c8, c9, c10, c11, c12, c13 = _TAYLOR_COEFFICIENTS
    square = remainder * remainder
    even_terms = c2 + square * (c4 + square * (c6 + square * (c8 + square * (c10 + square * c12))))
    odd_terms = c3 + square * (c5 + square * (c7 + square * (c9 + square * (c11 + square * c13))))
    power_of_two = np.int64(np.float64(shifted).view(np.int64) + 1023 << 52).view(np.float64)
    return float(
        (1 + (remainder + square * (even_terms + odd_terms * remainder)))
        * power_of_two
        * (x < _UNDERFLOW_EXPONENT)
    )


@compile_inline
def _fill_weights(weighting: int, distances: FloatArray, weights: FloatArray) -> None:
    """Write the unnormalised neighbour weights to `weights`. `distances[0]` must be the minimum."""
    min_distance = distances[0]
    if weighting == _SOFTMAX:
        for rank in range(len(weights)):
            weights[rank] = _compute_negative_exp(
                distances[rank] - min_distance if distances[rank] > min_distance else 0.0
            )
        return
    for rank in range(len(weights)):
        weights[rank] = 1.0
    if weighting != _UNIFORM:
        for rank in range(len(weights)):
            weights[rank] = (
                1.0 * (distances[rank] == 0) if min_distance == 0 else 1 / distances[rank]
            )
    if weighting == _SQUARED_DISTANCE:
        for rank in range(len(weights)):
            weights[rank] *= weights[rank]


@compile_inline
def _taper_weights(radius: float, k: int, distances: FloatArray, weights: FloatArray) -> None:
    """Reduce the weights of the neighbours beyond `radius`. `distances` must be ascending."""
    if radius == 0:
        radius = distances[min(min(_MIN_TAPER_NEIGHBOR_COUNT, k), len(weights)) - 1]
    radius = max(radius, distances[0])
    for rank in range(len(weights)):
        if distances[rank] > radius:
            weights[rank] *= (radius / distances[rank]) ** _TAPER_POWER


@compile_inline
def _select_class(probabilities: FloatArray, parameters: VoteParameters) -> int:
    """Return the predicted class index, by the decision threshold or else by argmax."""
    if parameters.threshold != MAJORITY_THRESHOLD:
        return (
            parameters.positive_index
            if probabilities[parameters.positive_index] >= parameters.threshold
            else 1 - parameters.positive_index
        )
    best_index = 0
    for class_index in range(parameters.class_count):
        if probabilities[class_index] > probabilities[best_index]:
            best_index = class_index
    return best_index


@compile_subroutine
def _accumulate_tied_votes(
    neighbor_indices: IntArray,
    distances: FloatArray,
    targets: FloatArray,
    parameters: VoteParameters,
    accumulator: FloatArray,
    weights: FloatArray,
    probabilities: FloatArray,
) -> tuple[float, float]:
    """Accumulate one sample's vote when more than k rows lie within the k-th distance.

    On entry, `accumulator` has the tied rows that are not in `neighbor_indices`. The `weights` of
    the tied rows that are in it are scaled to their fraction of the remaining votes. Return the
    total weight and the weighted sum of the targets.
    """
    farthest_rank = 0
    for rank in range(len(neighbor_indices)):
        farthest_rank = rank if distances[rank] > distances[farthest_rank] else farthest_rank
    tied_weight = weights[farthest_rank]
    vote_count = parameters.k
    total_weight = 0.0
    weighted_sum = 0.0
    for rank in range(len(neighbor_indices)):
        target = targets[np.uint64(neighbor_indices[rank])]
        if distances[rank] == distances[farthest_rank]:
            add_target(accumulator, parameters.class_count, target, 1.0)
        else:
            weighted_sum += _add_weighted_vote(probabilities, weights[rank], target)
            total_weight += weights[rank]
            vote_count -= 1
    tied_count = accumulator[TIE_ROW_COUNT]
    for rank in range(len(neighbor_indices)):
        if distances[rank] == distances[farthest_rank]:
            weights[rank] = tied_weight * (vote_count / tied_count)
    for class_index in range(parameters.class_count):
        probabilities[class_index] += tied_weight * (
            vote_count * accumulator[TIE_FIRST_CLASS + class_index] / tied_count
        )
    if not parameters.class_count:
        mean = (accumulator[TIE_TARGET_SUM] + accumulator[TIE_ROUNDING_ERROR]) / tied_count
        weighted_sum += tied_weight * vote_count * mean
    return total_weight + tied_weight * vote_count, weighted_sum


@compile_inline
def _add_weighted_vote(probabilities: FloatArray, weight: float, target: float) -> float:
    """Add `weight` to the probability of class `target`. For regression, return their product."""
    if not len(probabilities):
        return weight * target
    probabilities[np.uint64(np.int64(target))] += weight
    return 0.0


def compute_vote_from_neighbors(
    neighbor_indices: IntArray,
    distances: FloatArray,
    targets: FloatArray,
    parameters: VoteParameters,
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return `compute_vote` of only `neighbor_indices`, whose ties are an unbiased sample."""
    return compute_vote(
        neighbor_indices, distances, _NO_ACCUMULATORS, NO_RADII, targets, parameters
    )


@compile_kernel
def compute_vote(
    neighbor_indices: IntArray,
    distances: FloatArray,
    tie_accumulators: FloatArray,
    radii: FloatArray,
    targets: FloatArray,
    parameters: VoteParameters,
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Compute each sample's vote among its k nearest rows and all rows tied with the k-th.

    `tie_accumulators` is empty, or summarises each sample's omitted rows at its k-th distance.
    `radii` is empty, or for a filtered search has each sample's k-th distance among all reference
    rows. The weighting was selected for neighbours within that radius, so farther ones are
    down-weighted.

    Return the predictions (class indices or regression values), the probabilities of shape
    (samples, classes), the normalised weights with the shape of `neighbor_indices`, and the outlier
    scores. An outlier score is the mean distance of the k neighbours, or of the nearest two with
    softmax weighting.
    """
    (sample_count, column_count) = neighbor_indices.shape
    class_count = parameters.class_count
    outlier_neighbor_count = parameters.outlier_neighbor_count
    predictions, outlier_scores = np.zeros(sample_count), np.zeros(sample_count)
    probabilities, weights = np.zeros((sample_count, class_count)), np.zeros(neighbor_indices.shape)
    accumulator = np.empty(get_accumulator_width(class_count))
    for sample in range(sample_count):
        sample_neighbors, neighbor_count = neighbor_indices[sample], min(parameters.k, column_count)
        while neighbor_count and sample_neighbors[neighbor_count - 1] < 0:
            neighbor_count -= 1
        while (
            0 < neighbor_count < column_count
            and distances[sample, neighbor_count] == distances[sample, neighbor_count - 1]
        ):
            neighbor_count += 1
        _fill_weights(parameters.weighting, distances[sample], weights[sample, :neighbor_count])
        if len(radii) and neighbor_count:
            _taper_weights(
                radii[sample], parameters.k, distances[sample], weights[sample, :neighbor_count]
            )
        has_omitted_ties = (
            neighbor_count == column_count
            and len(tie_accumulators) > 0
            and tie_accumulators[sample, TIE_ROW_COUNT] > 0
        )
        total_weight, distance_sum, weighted_sum = 0.0, 0.0, 0.0
        if neighbor_count > parameters.k or has_omitted_ties:
            clear_accumulator(accumulator)
            if has_omitted_ties:
                merge_accumulator(accumulator, class_count, tie_accumulators[sample])
            total_weight, weighted_sum = _accumulate_tied_votes(
                sample_neighbors[:neighbor_count],
                distances[sample],
                targets,
                parameters,
                accumulator,
                weights[sample],
                probabilities[sample],
            )
        else:
            for rank in range(neighbor_count):
                weight = weights[sample, rank]
                weighted_sum += _add_weighted_vote(
                    probabilities[sample], weight, targets[np.uint64(sample_neighbors[rank])]
                )
                total_weight += weight
        for rank in range(min(neighbor_count, outlier_neighbor_count)):
            distance_sum += distances[sample, rank]
        for class_index in range(class_count):
            probabilities[sample, class_index] /= total_weight
        for weight_index in range(neighbor_count):
            weights[sample, weight_index] /= total_weight
        predictions[sample] = (
            _select_class(probabilities[sample], parameters)
            if class_count
            else weighted_sum / total_weight
        )
        outlier_scores[sample] = (
            distance_sum / min(neighbor_count, outlier_neighbor_count) if neighbor_count else np.inf
        )
    return predictions, probabilities, weights, outlier_scores
