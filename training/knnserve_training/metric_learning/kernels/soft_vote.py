"""The NCA loss and its gradient, and the auxiliary ridge loss of regression.

Queries are processed in blocks, one per SIMD lane, so no matrix of all pairs is stored.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnserve.jit import compile_allocating_subroutine, compile_kernel, compile_subroutine
from knnserve.jit.simd_float32 import (
    VECTOR_WIDTH,
    broadcast_scalar,
    compute_maximum,
    compute_minimum,
    load_vector,
    store_vector,
)
from knnserve.jit.simd_math import (
    accumulate_product,
    add_scaled,
    add_vectors,
    approximate_exp,
    compute_square_root,
    divide_vectors,
    mask_equal_lanes,
    multiply_vectors,
    reduce_sum,
    scale_vector,
    subtract_vectors,
)
from knnserve.utils.arrays import Float32Array, IntArray
from knnserve_training.metric_learning.kernels.matrices import (
    PLAIN,
    TRANSPOSED,
    add_matrix_product,
    allocate_matrix,
    transpose_matrix,
)

_LOG_EPSILON = 1e-3
_RIDGE_PENALTY = 0.1
# A distance this large effectively removes a pair of rows from the softmax.
_MASKED_DISTANCE = 1e4
# This bound avoids subnormal numbers, which are a hundred times slower.
_MIN_EXPONENT = -30.0
# Squared norms are inflated by more than their rounding error, so squared distances stay positive
# and the gradient stays finite between equal points.
_NORM_FACTOR, _NORM_OFFSET = 1.00001, 5e-4


class VoteInputs(NamedTuple):
    """Arrays of shape (rows,) that describe each row's contribution to a vote."""

    #: The class, or 0 for regression.
    output_indices: NDArray[np.int32]
    #: What the row adds to that output: its weight for a class, or its standardised target.
    values: Float32Array
    weights: Float32Array
    group_ids: NDArray[np.int32]


class LossParameters(NamedTuple):
    """The loss on a training set."""

    vote_inputs: VoteInputs
    class_count: int  # 0 for regression
    label_smoothing: float
    ridge_weight: float


@compile_kernel
def evaluate_loss(
    parameters: LossParameters,
    points: Float32Array,
    row_indices: IntArray,
    query_count: int,
    gradient: Float32Array,
) -> float:
    """Return the loss of the first `query_count` of `points`, each predicted from other groups.

    `points` belong to the training rows at `row_indices`. Unless `gradient` is empty, it must be
    zero, and receives the gradient of the smoothed loss and of the ridge loss.
    """
    inputs, class_count, label_smoothing, ridge_weight = parameters
    # The last block of queries reads up to `VECTOR_WIDTH` group IDs after the last row's.
    integers = np.zeros((2, len(points) + VECTOR_WIDTH), np.int32)
    floats = allocate_matrix(2, len(points))
    batch = VoteInputs(integers[0], floats[0], floats[1], integers[1])
    for row in range(len(points)):
        index = row_indices[row]
        batch.output_indices[row] = inputs.output_indices[index]
        batch.values[row], batch.weights[row] = inputs.values[index], inputs.weights[index]
        batch.group_ids[row] = inputs.group_ids[index]
    loss = _evaluate_soft_vote(points, batch, query_count, class_count, label_smoothing, gradient)
    if ridge_weight and len(gradient):
        _add_ridge_gradient(gradient, points, batch.values, ridge_weight)
    return loss


@compile_allocating_subroutine
def _evaluate_soft_vote(
    points: Float32Array,
    vote_inputs: VoteInputs,
    query_count: int,
    class_count: int,
    label_smoothing: float,
    gradient: Float32Array,
) -> float:
    """Implement `evaluate_loss` without the ridge loss. `vote_inputs` correspond to `points`."""
    row_count, width = points.shape
    norms = allocate_matrix(1, row_count + VECTOR_WIDTH)
    smoothing = allocate_matrix(1, class_count + 1)
    weight_sum = 0.0
    for row in range(query_count):
        weight_sum += vote_inputs.weights[row]
    for row in range(row_count):
        smoothing[0, vote_inputs.output_indices[row]] += (
            label_smoothing * vote_inputs.weights[row] / weight_sum
        )
        for start in range(row * width, (row + 1) * width, VECTOR_WIDTH):
            vector = load_vector(points, start)
            norms[0, row] += reduce_sum(multiply_vectors(vector, vector))
        norms[0, row] = norms[0, row] * _NORM_FACTOR + _NORM_OFFSET

    queries = allocate_matrix(width, VECTOR_WIDTH)
    distances = allocate_matrix(row_count, VECTOR_WIDTH)
    pair_weights = allocate_matrix(row_count, VECTOR_WIDTH)
    pair_sums = allocate_matrix(row_count, VECTOR_WIDTH)
    # One row for each output, and a last row for the softmax denominator.
    sums = allocate_matrix(max(class_count, 1) + 1, VECTOR_WIDTH)
    loss = 0.0
    for start in range(0, query_count, VECTOR_WIDTH):
        stop = min(start + VECTOR_WIDTH, query_count)
        transpose_matrix(queries, points[start:stop])
        _compute_distances(distances, points, queries, norms, start)
        _sum_votes(sums, pair_weights, distances, vote_inputs, start)
        loss += _differentiate_sums(sums, vote_inputs, start, stop, class_count, smoothing)
        if len(gradient):
            _differentiate_pairs(pair_weights, pair_sums, sums, vote_inputs, start, stop)
            add_matrix_product(gradient, pair_weights, points[start:stop], PLAIN)
            add_matrix_product(gradient[start:stop], pair_weights, points, TRANSPOSED)
    loss /= weight_sum
    scale = 1 / weight_sum if class_count else 1 / (weight_sum * np.sqrt(loss + 1e-6))
    # Row i of the gradient is the sum over j of (w[i, j] + w[j, i]) * (points[j] - points[i]).
    for row in range(len(gradient)):
        pair_sum = reduce_sum(load_vector(pair_sums, row * VECTOR_WIDTH))
        for start in range(row * width, (row + 1) * width, VECTOR_WIDTH):
            vector = add_scaled(load_vector(gradient, start), load_vector(points, start), -pair_sum)
            store_vector(gradient, start, scale_vector(vector, scale))
    return loss if class_count else float(np.sqrt(loss))


@compile_subroutine
def _compute_distances(
    distances: Float32Array,
    points: Float32Array,
    queries: Float32Array,
    norms: Float32Array,
    start: int,
) -> None:
    """Write -1/2 of the squared distances from `points` to `queries`, the rows from `start`."""
    query_terms = scale_vector(load_vector(norms, start), -0.5)
    for row in range(len(points)):
        terms = add_scaled(query_terms, broadcast_scalar(norms[0, row]), -0.5)
        store_vector(distances, row * VECTOR_WIDTH, terms)
    add_matrix_product(distances, points, queries, PLAIN)


@compile_subroutine
def _sum_votes(
    sums: Float32Array,
    pair_weights: Float32Array,
    distances: Float32Array,
    vote_inputs: VoteInputs,
    start: int,
) -> None:
    """Write the weighted `sums`, and each pair's softmax numerator divided by its distance."""
    query_groups = vote_inputs.group_ids[start:]
    nearest = broadcast_scalar(_MASKED_DISTANCE)
    for row in range(len(distances)):
        vector = scale_vector(load_vector(distances, row * VECTOR_WIDTH), -2.0)
        # The unused lanes of the last block hold stale queries, and could be negative.
        vector = compute_square_root(compute_maximum(vector, broadcast_scalar(_NORM_OFFSET)))
        vector = mask_equal_lanes(
            vector, query_groups, vote_inputs.group_ids[row], _MASKED_DISTANCE
        )
        store_vector(distances, row * VECTOR_WIDTH, vector)
        nearest = compute_minimum(vector, nearest)
    denominator = broadcast_scalar(0.0)
    for output_index in range(len(sums)):
        store_vector(sums, output_index * VECTOR_WIDTH, denominator)
    for row in range(len(distances)):
        vector = load_vector(distances, row * VECTOR_WIDTH)
        exponent = subtract_vectors(nearest, vector)
        numerator = approximate_exp(compute_maximum(exponent, broadcast_scalar(_MIN_EXPONENT)))
        offset = vote_inputs.output_indices[row] * VECTOR_WIDTH
        accumulate_product(sums, offset, numerator, vote_inputs.values[row])
        denominator = add_scaled(denominator, numerator, vote_inputs.weights[row])
        store_vector(pair_weights, row * VECTOR_WIDTH, divide_vectors(numerator, vector))
    store_vector(sums, (len(sums) - 1) * VECTOR_WIDTH, denominator)


@compile_subroutine
def _differentiate_sums(
    sums: Float32Array,
    vote_inputs: VoteInputs,
    start: int,
    stop: int,
    class_count: int,
    smoothing: Float32Array,
) -> float:
    """Replace `sums` with the loss's derivatives with respect to them. Return the total loss."""
    loss, denominator_index = 0.0, len(sums) - 1
    for lane in range(VECTOR_WIDTH):
        # The lanes after `stop` repeat the last query's target, with a weight of 0.
        row = min(start + lane, stop - 1)
        weight = vote_inputs.weights[row] * (start + lane < stop)
        inverse, denominator_derivative = 1 / sums[denominator_index, lane], 0.0
        for output_index in range(denominator_index):
            prediction = sums[output_index, lane] * inverse
            if class_count:
                is_true_class = output_index == vote_inputs.output_indices[row]
                target = is_true_class + smoothing[0, output_index]
                derivative = -target / (prediction + _LOG_EPSILON)
                if is_true_class:
                    loss -= weight * np.log(prediction + 10 * _LOG_EPSILON)
            else:
                derivative = prediction - vote_inputs.values[row]
                loss += weight * derivative * derivative
            sums[output_index, lane] = weight * inverse * derivative
            denominator_derivative -= weight * inverse * derivative * prediction
        sums[denominator_index, lane] = denominator_derivative
    return loss


@compile_subroutine
def _differentiate_pairs(
    pair_weights: Float32Array,
    pair_sums: Float32Array,
    derivatives: Float32Array,
    vote_inputs: VoteInputs,
    start: int,
    stop: int,
) -> None:
    """Multiply `pair_weights` by the derivatives, and add each to both of its rows' `pair_sums`."""
    denominator_derivatives = load_vector(derivatives, (len(derivatives) - 1) * VECTOR_WIDTH)
    query_sums = broadcast_scalar(0.0)
    for row in range(len(pair_weights)):
        offset = row * VECTOR_WIDTH
        vector = add_scaled(
            scale_vector(denominator_derivatives, vote_inputs.weights[row]),
            load_vector(derivatives, vote_inputs.output_indices[row] * VECTOR_WIDTH),
            vote_inputs.values[row],
        )
        vector = multiply_vectors(vector, load_vector(pair_weights, offset))
        store_vector(pair_weights, offset, vector)
        accumulate_product(pair_sums, offset, vector, 1.0)
        query_sums = add_vectors(query_sums, vector)
    store_vector(derivatives, 0, query_sums)
    for row in range(start, stop):
        pair_sums[row, 0] += derivatives[0, row - start]


@compile_allocating_subroutine
def _add_ridge_gradient(
    gradient: Float32Array, points: Float32Array, targets: Float32Array, weight: float
) -> None:
    """Add `weight` times the gradient of the RMSE of a ridge regression on `points`.

    This auxiliary loss has less variance than the soft vote within one batch.
    """
    row_count, width = points.shape
    centered = allocate_matrix(row_count, width)
    for start in range(0, width, VECTOR_WIDTH):
        total = broadcast_scalar(0.0)
        for offset in range(start, row_count * width, width):
            total = add_vectors(total, load_vector(points, offset))
        for offset in range(start, row_count * width, width):
            vector = add_scaled(load_vector(points, offset), total, -1 / row_count)
            store_vector(centered, offset, vector)
    gram, coefficients = allocate_matrix(width, width), allocate_matrix(1, width)
    add_matrix_product(gram, centered, centered, TRANSPOSED)
    errors, target_mean = allocate_matrix(1, row_count), 0.0
    for row in range(row_count):
        target_mean += targets[row] / row_count
    for row in range(row_count):
        errors[0, row] = target_mean - targets[row]
    add_matrix_product(coefficients, errors, centered, PLAIN)
    # The right-hand side was negated, and so are the coefficients.
    _solve_ridge(gram, coefficients)
    squared_error = 0.0
    for row in range(row_count):
        for start in range(0, width, VECTOR_WIDTH):
            vector = load_vector(centered, row * width + start)
            errors[0, row] -= reduce_sum(multiply_vectors(vector, load_vector(coefficients, start)))
        squared_error += errors[0, row] * errors[0, row]
    scale = -weight / (row_count * np.sqrt(squared_error / row_count + 1e-6))
    for row in range(row_count):
        errors[0, row] *= scale
    add_matrix_product(gradient, errors, coefficients, TRANSPOSED)


@compile_subroutine
def _solve_ridge(gram: Float32Array, solution: Float32Array) -> None:
    """Penalise `gram`, and solve in place for the right-hand side `solution`, by Gauss-Jordan."""
    width, trace, varying_count = len(gram), 0.0, 0
    for index in range(width):
        trace += gram[index, index]
        varying_count += gram[index, index] > 0
    for index in range(width):
        gram[index, index] += _RIDGE_PENALTY * trace / max(varying_count, 1) + 1e-6
    for pivot in range(width):
        for row in range(width):
            if row != pivot:
                factor = -gram[row, pivot] / gram[pivot, pivot]
                solution[0, row] += factor * solution[0, pivot]
                for start in range(0, width, VECTOR_WIDTH):
                    vector = load_vector(gram, pivot * width + start)
                    accumulate_product(gram, row * width + start, vector, factor)
    for index in range(width):
        solution[0, index] /= gram[index, index]
