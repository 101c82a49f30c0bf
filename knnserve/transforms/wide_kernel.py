"""Kernel operations for features that own many columns, such as vectors.

See `knnserve.transforms.kernel` for the layout of `source` and `target`.
"""

import numpy as np

from knnserve.jit import compile_inline
from knnserve.utils.arrays import FloatArray

OP_SELECT_COLUMNS = 120
OP_APPEND_COLUMNS = 121
OP_NORMALIZE = 122

#: A smaller norm is treated as zero, as in scikit-learn's `normalize`.
_MIN_NORM = 10 * 2.0**-52


@compile_inline
def select_columns(
    column_indices: FloatArray,
    source: FloatArray,
    target: FloatArray,
    row_count: int,
    input_width: int,
    output_width: int,
) -> None:
    """Apply `SelectColumns`."""
    for row in range(row_count):
        inputs, outputs = source[row * input_width :], target[row * output_width :]
        for index in range(output_width):
            outputs[index] = inputs[int(column_indices[index])]


@compile_inline
def append_columns(
    column_indices: FloatArray,
    values: FloatArray,
    source: FloatArray,
    target: FloatArray,
    input_width: int,
    output_width: int,
) -> None:
    """Apply `AppendColumns`. `values` has the block's rows before the first step."""
    for row in range(len(values)):
        inputs, outputs = source[row * input_width :], target[row * output_width :]
        for column in range(input_width):
            outputs[column] = inputs[column]
        for index in range(output_width - input_width):
            outputs[input_width + index] = values[row, int(column_indices[index])]


@compile_inline
def normalize_ranges(
    bounds: FloatArray, source: FloatArray, target: FloatArray, row_count: int, width: int
) -> None:
    """Apply `Normalize`. `bounds` has the number of ranges, their starts and their stops."""
    range_count = int(bounds[0])
    for index in range(row_count * width):
        target[index] = source[index]
    for row in range(row_count):
        for range_index in range(range_count):
            start, stop = int(bounds[1 + range_index]), int(bounds[1 + range_count + range_index])
            vector = target[row * width + start : row * width + stop]
            squared_norm = 0.0
            for column in range(len(vector)):
                value = vector[column] if vector[column] == vector[column] else 0.0
                vector[column] = value
                squared_norm += value * value
            norm = np.sqrt(squared_norm)
            factor = 1 / norm if norm >= _MIN_NORM else 1.0
            for column in range(len(vector)):
                vector[column] *= factor
