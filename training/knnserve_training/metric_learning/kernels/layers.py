"""The forward and backward passes of the network that `network.py` describes.

The first layer does not expand its piecewise linear and one-hot inputs. It reads one or two table
rows for each column, so its cost does not depend on the number of bins or categories.
"""

from typing import NamedTuple

import numpy as np

from knnserve.jit import compile_allocating_subroutine, compile_kernel
from knnserve.jit.simd_float32 import VECTOR_WIDTH, broadcast_scalar, load_vector, store_vector
from knnserve.jit.simd_math import (
    accumulate_product,
    add_scaled,
    add_vectors,
    multiply_vectors,
    reduce_sum,
    scale_vector,
)
from knnserve.utils.arrays import Float32Array
from knnserve_training.metric_learning.kernels.matrices import (
    PLAIN,
    TRANSPOSED,
    add_matrix_product,
    allocate_matrix,
    transpose_matrix,
)


class Network(NamedTuple):
    """A network's parameters. The numbers of units and outputs are multiples of `VECTOR_WIDTH`."""

    gate: Float32Array  # (inputs,)
    skip: Float32Array  # (inputs, outputs)
    bias: Float32Array  # (units,)
    output: Float32Array  # (units, outputs)
    hidden: Float32Array  # (inputs, units)


class InputLayout(NamedTuple):
    """How a compact row expands to a network's inputs: scalars, then bins, then one-hot inputs.

    A compact row holds the scalars, a position for each piecewise column, and the index of each
    one-hot input that is 1. The bins of all columns are numbered consecutively, and position `p`
    adds `clip(p - b, 0, 1)` to every bin `b`. An input is then `(expanded - offset) * scale`.
    """

    scalar_count: int
    position_count: int
    bin_count: int
    offsets: Float32Array  # (inputs,)
    scales: Float32Array  # (inputs,)


@compile_kernel
def run_forward_pass(
    network: Network, layout: InputLayout, rows: Float32Array, dropout_mask: Float32Array
) -> tuple[Float32Array, Float32Array]:
    """Return the points and the hidden activations of the compact `rows`."""
    activations = _apply_first_layer(network.hidden, network.gate, layout, rows)
    bias = network.bias
    for row in range(len(rows)):
        for unit in range(len(bias)):
            value = activations[row, unit] + bias[unit]
            activations[row, unit] = value * dropout_mask[row, unit] * (value > 0)
    points = _apply_first_layer(network.skip, network.gate, layout, rows)
    add_matrix_product(points, activations, network.output, PLAIN)
    return points, activations


@compile_allocating_subroutine
def run_backward_pass(
    gradients: Network,
    network: Network,
    layout: InputLayout,
    rows: Float32Array,
    dropout_mask: Float32Array,
    activations: Float32Array,
    point_gradient: Float32Array,
) -> None:
    """Write the gradient of each parameter to `gradients`, which must be zero."""
    unit_count, output_width = network.output.shape
    add_matrix_product(gradients.output, activations, point_gradient, TRANSPOSED)
    transposed_output = allocate_matrix(output_width, unit_count)
    transpose_matrix(transposed_output, network.output)
    unit_gradient = allocate_matrix(len(rows), unit_count)
    add_matrix_product(unit_gradient, point_gradient, transposed_output, PLAIN)
    bias_gradient = gradients.bias
    for row in range(len(rows)):
        for unit in range(unit_count):
            value = (
                unit_gradient[row, unit] * dropout_mask[row, unit] * (activations[row, unit] > 0)
            )
            unit_gradient[row, unit] = value
            bias_gradient[unit] += value
    _differentiate_first_layer(
        gradients.hidden, gradients.gate, network.hidden, network.gate, layout, rows, unit_gradient
    )
    _differentiate_first_layer(
        gradients.skip, gradients.gate, network.skip, network.gate, layout, rows, point_gradient
    )


@compile_allocating_subroutine
def _apply_first_layer(
    matrix: Float32Array, gate: Float32Array, layout: InputLayout, rows: Float32Array
) -> Float32Array:
    """Return `(inputs * gate) @ matrix` for the inputs that the compact `rows` expand to."""
    input_count, width = matrix.shape
    scalar_count, position_count, bin_count, offsets, scales = layout
    # The last position of the last column reads one row past its bins.
    table = allocate_matrix(input_count + 1, VECTOR_WIDTH)
    prefix_sums = allocate_matrix(bin_count + 1, VECTOR_WIDTH)
    scalar_weights, result = allocate_matrix(scalar_count, width), allocate_matrix(len(rows), width)
    for start in range(0, width, VECTOR_WIDTH):
        constant = prefix_sum = broadcast_scalar(0.0)
        for index in range(input_count):
            vector = load_vector(matrix, index * width + start)
            vector = scale_vector(vector, gate[index] * scales[index])
            store_vector(table, index * VECTOR_WIDTH, vector)
            constant = add_scaled(constant, vector, -offsets[index])
            if index < scalar_count:
                store_vector(scalar_weights, index * width + start, vector)
            elif index < scalar_count + bin_count:
                prefix_sum = add_vectors(prefix_sum, vector)
                store_vector(prefix_sums, (index - scalar_count + 1) * VECTOR_WIDTH, prefix_sum)
        for row in range(len(rows)):
            total = constant
            for column in range(scalar_count, scalar_count + position_count):
                position = rows[row, column]
                index = int(position)
                vector = add_scaled(
                    load_vector(prefix_sums, index * VECTOR_WIDTH),
                    load_vector(table, (scalar_count + index) * VECTOR_WIDTH),
                    position - np.float32(index),
                )
                total = add_vectors(total, vector)
            for column in range(scalar_count + position_count, rows.shape[1]):
                total = add_vectors(
                    total, load_vector(table, int(rows[row, column]) * VECTOR_WIDTH)
                )
            store_vector(result, row * width + start, total)
    add_matrix_product(result, rows, scalar_weights, PLAIN)
    return result


@compile_allocating_subroutine
def _differentiate_first_layer(
    matrix_gradient: Float32Array,
    gate_gradient: Float32Array,
    matrix: Float32Array,
    gate: Float32Array,
    layout: InputLayout,
    rows: Float32Array,
    result_gradient: Float32Array,
) -> None:
    """Backpropagate `result_gradient` through `_apply_first_layer`."""
    input_count, width = matrix.shape
    scalar_count, position_count, bin_count, offsets, scales = layout
    add_matrix_product(matrix_gradient[:scalar_count], rows, result_gradient, TRANSPOSED)
    for start in range(0, width, VECTOR_WIDTH):
        table = allocate_matrix(input_count + 1, VECTOR_WIDTH)
        prefix_sums = allocate_matrix(bin_count + 1, VECTOR_WIDTH)
        total = suffix_sum = broadcast_scalar(0.0)
        for row in range(len(rows)):
            vector = load_vector(result_gradient, row * width + start)
            total = add_vectors(total, vector)
            for column in range(scalar_count, scalar_count + position_count):
                position = rows[row, column]
                index = int(position)
                accumulate_product(prefix_sums, index * VECTOR_WIDTH, vector, 1.0)
                offset = (scalar_count + index) * VECTOR_WIDTH
                accumulate_product(table, offset, vector, position - np.float32(index))
            for column in range(scalar_count + position_count, rows.shape[1]):
                accumulate_product(table, int(rows[row, column]) * VECTOR_WIDTH, vector, 1.0)
        for index in range(input_count - 1, -1, -1):
            offset = index * width + start
            vector = add_scaled(load_vector(table, index * VECTOR_WIDTH), total, -offsets[index])
            if index < scalar_count:
                vector = add_vectors(vector, load_vector(matrix_gradient, offset))
            elif index < scalar_count + bin_count:
                next_sum = load_vector(prefix_sums, (index - scalar_count + 1) * VECTOR_WIDTH)
                suffix_sum = add_vectors(suffix_sum, next_sum)
                vector = add_vectors(vector, suffix_sum)
            vector = scale_vector(vector, scales[index])
            gate_gradient[index] += reduce_sum(
                multiply_vectors(vector, load_vector(matrix, offset))
            )
            store_vector(matrix_gradient, offset, scale_vector(vector, gate[index]))
