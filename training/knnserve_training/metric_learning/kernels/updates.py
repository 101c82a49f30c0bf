"""The parameter updates of AdamW and Muon."""

from typing import NamedTuple

import numpy as np

from knnserve.jit import compile_allocating_subroutine, compile_subroutine
from knnserve.jit.simd_float32 import VECTOR_WIDTH, load_vector, store_vector
from knnserve.jit.simd_math import add_scaled, scale_vector
from knnserve.utils.arrays import Float32Array
from knnserve_training.metric_learning.kernels.layers import Network
from knnserve_training.metric_learning.kernels.matrices import (
    PLAIN,
    TRANSPOSED,
    add_matrix_product,
    allocate_matrix,
)

#: A Muon update costs as much as a forward and a backward pass, and the momentum changes slowly.
#: The hidden layer therefore takes a proportionally larger update at this interval of steps.
MUON_INTERVAL = 3
# Adam's decay rates for the first and second moments.
_BETA1, _BETA2 = 0.9, 0.99
# Polynomial-decay averaging covers about the last tenth of the steps. It replaces a decaying
# learning rate.
_AVERAGING_EXPONENT = 8
# From Jordan et al., "Muon" (2024).
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
_NEWTON_SCHULZ_ITERATIONS = 4


class OptimizerState(NamedTuple):
    """A network in training. The first six arrays are flat, in the order of `Network`'s fields."""

    values: Float32Array
    gradient: Float32Array
    first_moments: Float32Array
    #: The hidden layer has none.
    second_moments: Float32Array
    #: The moving average of `values`.
    averages: Float32Array
    learning_rates: Float32Array
    #: Views of `values`, `gradient` and `first_moments`.
    network: Network
    gradients: Network
    hidden_momentum: Float32Array
    weight_decay: float
    muon_step_size: float


@compile_allocating_subroutine
def apply_gradients(optimizer: OptimizerState, step_number: int) -> None:
    """Take the step `step_number`, counted from 1, and reset the gradient to zero."""
    _apply_adam_step(optimizer, float(step_number))
    if optimizer.hidden_momentum.size and step_number % MUON_INTERVAL == 0:
        apply_muon_step(
            optimizer.network.hidden, optimizer.hidden_momentum, optimizer.muon_step_size
        )


@compile_subroutine
def _apply_adam_step(optimizer: OptimizerState, step_count: float) -> None:
    """Take an AdamW step, update the averages, and reset the gradient to zero.

    The hidden layer gets only momentum, weight decay and averaging.
    """
    values, gradient, first_moments, second_moments, averages, learning_rates = optimizer[:6]
    weight_decay = np.float32(optimizer.weight_decay)
    correction = np.float32(np.sqrt(1 - _BETA2**step_count) / (1 - _BETA1**step_count))
    averaging_weight = np.float32((_AVERAGING_EXPONENT + 1) / (_AVERAGING_EXPONENT + step_count))
    for index in range(len(values)):
        first_moments[index] += np.float32(1 - _BETA1) * (gradient[index] - first_moments[index])
        values[index] -= values[index] * learning_rates[index] * weight_decay
    for index in range(len(second_moments)):
        square = gradient[index] * gradient[index]
        second_moments[index] += np.float32(1 - _BETA2) * (square - second_moments[index])
        denominator = np.sqrt(second_moments[index]) + np.float32(1e-8)
        values[index] -= first_moments[index] * learning_rates[index] * correction / denominator
    for index in range(len(values)):
        averages[index] += averaging_weight * (values[index] - averages[index])
        gradient[index] = 0


@compile_allocating_subroutine
def apply_muon_step(matrix: Float32Array, momentum: Float32Array, step_size: float) -> None:
    """Subtract from `matrix` `step_size` times `momentum` with its singular values set near 1.

    Directions with small gradients are then updated as much as the dominant ones. The Newton-Schulz
    iteration runs on the small Gram matrix, so it needs only two products with `momentum`.
    """
    width = matrix.shape[1]
    gram, product = allocate_matrix(width, width), allocate_matrix(width, width)
    add_matrix_product(gram, momentum, momentum, TRANSPOSED)
    squared_norm = 1e-18
    for index in range(width):
        squared_norm += gram[index, index]
    for offset in range(0, gram.size, VECTOR_WIDTH):
        store_vector(gram, offset, scale_vector(load_vector(gram, offset), 1 / squared_norm))
    constant, linear, quadratic = _NEWTON_SCHULZ_COEFFICIENTS
    for iteration in range(_NEWTON_SCHULZ_ITERATIONS):
        factor = _multiply_matrices(gram, gram)
        for offset in range(0, gram.size, VECTOR_WIDTH):
            vector = scale_vector(load_vector(factor, offset), quadratic)
            store_vector(factor, offset, add_scaled(vector, load_vector(gram, offset), linear))
        for index in range(width):
            factor[index, index] += constant
        product = _multiply_matrices(product, factor) if iteration else factor
        if iteration + 1 < _NEWTON_SCHULZ_ITERATIONS:
            gram = _multiply_matrices(_multiply_matrices(factor, gram), factor)
    scale = -step_size / np.sqrt(squared_norm)
    for offset in range(0, product.size, VECTOR_WIDTH):
        store_vector(product, offset, scale_vector(load_vector(product, offset), scale))
    add_matrix_product(matrix, momentum, product, PLAIN)


@compile_allocating_subroutine
def _multiply_matrices(left: Float32Array, right: Float32Array) -> Float32Array:
    product = allocate_matrix(len(left), right.shape[1])
    add_matrix_product(product, left, right, PLAIN)
    return product
