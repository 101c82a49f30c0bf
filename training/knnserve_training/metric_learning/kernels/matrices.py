"""Small matrix products inside kernels.

A training step has about ten products of a few microseconds each. Calling BLAS for them from
Python would hold the global interpreter lock between calls, and BLAS would repack every operand.
The width of each product is a multiple of `VECTOR_WIDTH`.
"""

import numpy as np

from knnserve.jit import compile_allocating_subroutine, compile_subroutine
from knnserve.jit.simd_float32 import (
    VECTOR_WIDTH,
    add_product,
    broadcast_element,
    load_vector,
    store_vector,
)
from knnserve.utils.arrays import Float32Array

#: The values of `transpose_left`. They are not literals, so Numba compiles one version for both.
PLAIN, TRANSPOSED = np.uint8(0), np.uint8(1)


def pad_columns(matrix: Float32Array) -> Float32Array:
    """Return `matrix` as float32, with zero columns up to a multiple of `VECTOR_WIDTH`."""
    if padding := -matrix.shape[1] % VECTOR_WIDTH:
        matrix = np.pad(matrix, ((0, 0), (0, padding)))
    return np.ascontiguousarray(matrix, np.float32)


@compile_allocating_subroutine
def allocate_matrix(row_count: int, column_count: int) -> Float32Array:
    """Return a matrix of zeros."""
    return np.zeros((row_count, column_count), np.float32)


@compile_subroutine
def add_matrix_product(
    total: Float32Array, left: Float32Array, right: Float32Array, transpose_left: np.uint8
) -> None:
    """Add `left @ right` or `left.T @ right` to `total`. `left` may have excess columns."""
    row_count, width = total.shape
    row_stride, inner_stride = (1, left.shape[1]) if transpose_left else (left.shape[1], 1)
    for start in range(0, width, VECTOR_WIDTH):
        # The sums of more than two rows would not fit in AVX2's registers.
        for first_row in range(0, row_count, 2):
            # An odd last row is computed twice.
            second_row = min(first_row + 1, row_count - 1)
            first_sum = load_vector(total, first_row * width + start)
            second_sum = load_vector(total, second_row * width + start)
            for inner in range(len(right)):
                vector, offset = load_vector(right, inner * width + start), inner * inner_stride
                first_factor = broadcast_element(left, first_row * row_stride + offset)
                second_factor = broadcast_element(left, second_row * row_stride + offset)
                first_sum = add_product(first_sum, vector, first_factor)
                second_sum = add_product(second_sum, vector, second_factor)
            store_vector(total, first_row * width + start, first_sum)
            store_vector(total, second_row * width + start, second_sum)


@compile_subroutine
def transpose_matrix(destination: Float32Array, source: Float32Array) -> None:
    """Write `source.T` to the first rows and columns of `destination`."""
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            destination[column, row] = source[row, column]
