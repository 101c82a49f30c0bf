"""Totals by class of a vote, which account for the neighbours that a response does not list."""

import numpy as np

from knnserve.jit import compile_kernel
from knnserve.utils.arrays import FloatArray, IntArray, ensure_c_contiguous

#: A smaller fraction of a probability cannot be distinguished from its rounding error.
ROUNDING_TOLERANCE = 1e-12


def count_votes(
    neighbor_indices: IntArray,
    weights: FloatArray,
    probabilities: FloatArray,
    targets: FloatArray,
    k: int,
) -> IntArray:
    """Return the number of voting rows in each class, shape (samples, classes).

    These are the `k` nearest rows and, unless the last has a negligible weight, all that tie with
    it. `neighbor_indices` and their normalised `weights` must include the `k` nearest rows, and may
    be padded with index -1.
    """
    if not probabilities.shape[1]:
        return np.empty(probabilities.shape, np.int64)
    return _count_votes(
        ensure_c_contiguous(neighbor_indices, np.int64),
        ensure_c_contiguous(weights, np.float64),
        probabilities.copy(),
        targets,
        min(k, neighbor_indices.shape[1]),
    )


@compile_kernel
def _count_votes(
    neighbor_indices: IntArray,
    weights: FloatArray,
    remainders: FloatArray,
    targets: FloatArray,
    k: int,
) -> IntArray:
    """Implement `count_votes`. `remainders` starts as the probabilities, and is overwritten."""
    counts = np.zeros(remainders.shape, np.int64)
    for sample in range(len(counts)):
        for rank in range(k):
            if neighbor_indices[sample, rank] >= 0:
                class_index = int(targets[neighbor_indices[sample, rank]])
                counts[sample, class_index] += 1
                remainders[sample, class_index] -= weights[sample, rank]
        # The remainders belong to the other tied rows, and each has the k-th neighbour's weight.
        tie_weight = weights[sample, k - 1]
        if tie_weight >= ROUNDING_TOLERANCE:
            for class_index in range(remainders.shape[1]):
                counts[sample, class_index] += round(remainders[sample, class_index] / tie_weight)
    return counts


def sum_weights_by_class(
    neighbor_classes: FloatArray, weights: FloatArray, probabilities: FloatArray
) -> FloatArray:
    """Return the part of each of `probabilities` that the neighbours with `weights` have.

    A part that differs from its probability only by rounding error is returned as that probability.
    """
    return _sum_weights_by_class(
        ensure_c_contiguous(neighbor_classes, np.float64),
        ensure_c_contiguous(weights, np.float64),
        ensure_c_contiguous(probabilities, np.float64),
    )


@compile_kernel
def _sum_weights_by_class(
    neighbor_classes: FloatArray, weights: FloatArray, probabilities: FloatArray
) -> FloatArray:
    sums = np.zeros(probabilities.shape)
    for sample in range(len(sums)):
        for rank in range(weights.shape[1]):
            if weights[sample, rank] > 0:
                sums[sample, int(neighbor_classes[sample, rank])] += weights[sample, rank]
        for class_index in range(probabilities.shape[1]):
            probability = probabilities[sample, class_index]
            if sums[sample, class_index] > (1 - ROUNDING_TOLERANCE) * probability:
                sums[sample, class_index] = probability
    return sums
