"""The compiled form of an embedding, and the kernel that interprets it.

BLAS rounds differently for different batch sizes. This kernel accumulates every sum in a fixed
order, so equal rows always map to equal points.

Each operation reads a block of rows from `source` and writes as many rows to `target`. Both are
flat, row-major buffers. `parameters` starts with the step's `Transform.kernel_parameters`.
"""

from typing import NamedTuple

import numpy as np

from knnserve.jit import compile_inline, compile_kernel
from knnserve.jit.simd_float32 import count_set_bits, count_trailing_zeros
from knnserve.jit.simd_float64 import TILE_ROW_COUNT, VECTOR_WIDTH_F64, store_product_tile
from knnserve.transforms.category_kernel import (
    OP_APPEND_INDICATORS,
    OP_REMAP_CATEGORIES,
    append_category_indicators,
    remap_category_codes,
)
from knnserve.transforms.date_kernel import OP_DATE_COMPONENTS, extract_date_components
from knnserve.transforms.wide_kernel import (
    OP_APPEND_COLUMNS,
    OP_NORMALIZE,
    OP_SELECT_COLUMNS,
    append_columns,
    normalize_ranges,
    select_columns,
)
from knnserve.utils.arrays import FloatArray, IntArray

OP_IMPUTE, OP_ONE_HOT, OP_SCALE, OP_LINEAR, OP_LOOKUP, OP_RELU = range(6)

#: Rows pass through all steps in blocks, which bounds the memory for a wide intermediate result.
_BLOCK_ROW_COUNT = 16
#: The number of columns that one int64 bit mask covers.
_MASK_COLUMN_COUNT = 60


class TransformProgram(NamedTuple):
    """The steps of an embedding, flattened into two arrays."""

    #: Shape (steps, 4): opcode, input width, output width and offset into `parameters`.
    instructions: IntArray
    parameters: FloatArray


@compile_inline
def _apply_impute(
    parameters: FloatArray,
    source: FloatArray,
    target: FloatArray,
    row_count: int,
    input_width: int,
    output_width: int,
) -> None:
    fill_values, indicator_columns = parameters, parameters[input_width:]
    for row in range(row_count):
        inputs, outputs = source[row * input_width :], target[row * output_width :]
        for index in range(output_width - input_width):
            outputs[input_width + index] = np.isnan(inputs[int(indicator_columns[index])])
        for column in range(input_width):
            value = inputs[column]
            outputs[column] = value if value == value else fill_values[column]


@compile_inline
def _apply_one_hot(
    category_counts: FloatArray,
    source: FloatArray,
    target: FloatArray,
    row_count: int,
    input_width: int,
    output_width: int,
) -> None:
    for index in range(row_count * output_width):
        target[index] = 0.0
    offset = 0
    for row in range(row_count):
        for column in range(input_width):
            value = source[row * input_width + column]
            category_count = int(category_counts[column])
            if category_count == 0:
                target[offset] = value
            elif 0 <= value < category_count:
                target[offset + int(value)] = 1.0
            offset += max(category_count, 1)


@compile_inline
def _apply_scale(
    parameters: FloatArray, source: FloatArray, target: FloatArray, row_count: int, width: int
) -> None:
    center, factor = parameters, parameters[width:]
    for row in range(row_count):
        inputs, outputs = source[row * width :], target[row * width :]
        for column in range(width):
            outputs[column] = (inputs[column] - center[column]) * factor[column]


@compile_inline
def _apply_linear(
    matrix: FloatArray,
    source: FloatArray,
    target: FloatArray,
    row_count: int,
    input_width: int,
    output_width: int,
) -> None:
    """Multiply the rows by `matrix`: in SIMD tiles if they are dense, otherwise one by one.

    Both paths add the products in column order, and adding a zero changes no sum, so the result
    does not depend on the path.
    """
    tiled_row_count, zero_count = 0, 0
    # The first row serves as an estimate of the sparsity of the block.
    if row_count >= TILE_ROW_COUNT and output_width >= VECTOR_WIDTH_F64:
        for column in range(input_width):
            zero_count += source[column] == 0
    while (
        row_count - tiled_row_count >= TILE_ROW_COUNT
        and output_width >= VECTOR_WIDTH_F64
        and 4 * zero_count < 3 * input_width
    ):
        for start in range(0, output_width, VECTOR_WIDTH_F64):
            # The last tile overlaps the previous one instead of overrunning the row.
            dimension = min(start, output_width - VECTOR_WIDTH_F64)
            store_product_tile(
                source[tiled_row_count * input_width :],
                input_width,
                matrix[dimension:],
                output_width,
                target[tiled_row_count * output_width + dimension :],
            )
        tiled_row_count += TILE_ROW_COUNT

    for index in range(tiled_row_count * output_width, row_count * output_width):
        target[index] = 0.0
    # Zeros are frequent and would cause branch mispredictions, so a bit mask skips them.
    for first_column in range(0, input_width, _MASK_COLUMN_COUNT):
        weights = matrix[first_column * output_width :]
        for row in range(tiled_row_count, row_count):
            inputs, sums = source[row * input_width + first_column :], target[row * output_width :]
            mask = 0
            for column in range(min(_MASK_COLUMN_COUNT, input_width - first_column)):
                mask |= int(inputs[column] != 0) << column
            # The loop is unrolled over four nonzero columns, whose indices are i0 to i3.
            while count_set_bits(mask) >= 4:
                i0, mask = count_trailing_zeros(mask), mask & (mask - 1)
                i1, mask = count_trailing_zeros(mask), mask & (mask - 1)
                i2, mask = count_trailing_zeros(mask), mask & (mask - 1)
                i3, mask = count_trailing_zeros(mask), mask & (mask - 1)
                w0, w1 = weights[i0 * output_width :], weights[i1 * output_width :]
                w2, w3 = weights[i2 * output_width :], weights[i3 * output_width :]
                x0, x1, x2, x3 = inputs[i0], inputs[i1], inputs[i2], inputs[i3]
                for dimension in range(output_width):
                    partial_sum = sums[dimension] + x0 * w0[dimension] + x1 * w1[dimension]
                    sums[dimension] = partial_sum + x2 * w2[dimension] + x3 * w3[dimension]
            while mask:
                i0, mask = count_trailing_zeros(mask), mask & (mask - 1)
                x0, w0 = inputs[i0], weights[i0 * output_width :]
                for dimension in range(output_width):
                    sums[dimension] += x0 * w0[dimension]


@compile_inline
def _apply_lookup(
    parameters: FloatArray,
    source: FloatArray,
    target: FloatArray,
    row_count: int,
    input_width: int,
    output_width: int,
) -> None:
    """Sum one table row for each input column, computing common prefixes only once.

    Consecutive coalition samples of an explanation mostly have equal leading columns. A row gets
    separate sums only from the first column in which it differs from the previous row, or from the
    last column. Until then it uses the sums of the nearest earlier row that has diverged.
    """
    category_counts = parameters
    knot_counts = parameters[input_width:]
    knots = parameters[2 * input_width :]
    table = knots
    for column in range(input_width):
        table = table[int(knot_counts[column]) :]
    for dimension in range(output_width):
        target[dimension] = 0.0
    diverged_mask = 1  # Bit i is set once row i has separate sums.
    for column in range(input_width):
        category_count, knot_count = int(category_counts[column]), int(knot_counts[column])
        prefix_sums = target
        for row in range(1, row_count):
            value, sums = source[row * input_width + column], target[row * output_width :]
            if diverged_mask >> row & 1:
                prefix_sums = sums
            elif value != source[(row - 1) * input_width + column] or column == input_width - 1:
                diverged_mask |= 1 << row
                for dimension in range(output_width):
                    sums[dimension] = prefix_sums[dimension]
        for row in range(row_count):
            value, sums = source[row * input_width + column], target[row * output_width :]
            if not diverged_mask >> row & 1:
                continue
            if knot_count:
                segment = 0
                for knot_index in range(1, knot_count - 1):
                    segment += knots[knot_index] <= value
                fraction = (value - knots[segment]) / (knots[segment + 1] - knots[segment])
                fraction = min(max(fraction, 0.0), 1.0)
                low, high = table[segment * output_width :], table[(segment + 1) * output_width :]
                for dimension in range(output_width):
                    sums[dimension] += low[dimension] + fraction * (
                        high[dimension] - low[dimension]
                    )
            elif 0 <= value < category_count:
                entry = table[int(value) * output_width :]
                for dimension in range(output_width):
                    sums[dimension] += entry[dimension]
        knots = knots[knot_count:]
        table = table[(category_count + knot_count) * output_width :]


@compile_inline
def _apply_relu(
    lower_bounds: FloatArray, source: FloatArray, target: FloatArray, row_count: int, width: int
) -> None:
    for row in range(row_count):
        inputs, outputs = source[row * width :], target[row * width :]
        for column in range(width):
            outputs[column] = max(inputs[column], lower_bounds[column])


@compile_kernel
def run_transform_program(
    instructions: IntArray, program_parameters: FloatArray, values: FloatArray
) -> FloatArray:
    """Map `values` of shape (rows, features) to points of shape (rows, dimensions).

    The fields of the `TransformProgram` are separate arguments, because Numba takes 20 µs to infer
    the type of a named tuple.
    """
    total_row_count, feature_count = values.shape
    dimension_count = instructions[len(instructions) - 1, 2]
    max_width = feature_count
    for step_index in range(len(instructions)):
        max_width = max(max_width, instructions[step_index, 2])
    buffer_size = min(total_row_count, _BLOCK_ROW_COUNT) * max_width
    points = np.empty((total_row_count, dimension_count))
    scratch = np.empty(2 * buffer_size)
    source, target = scratch[:buffer_size], scratch[buffer_size:]
    for first_row in range(0, total_row_count, _BLOCK_ROW_COUNT):
        row_count = min(_BLOCK_ROW_COUNT, total_row_count - first_row)
        for row in range(row_count):
            for column in range(feature_count):
                source[row * feature_count + column] = values[first_row + row, column]
        for step_index in range(len(instructions)):
            opcode = instructions[step_index, 0]
            input_width, output_width = instructions[step_index, 1], instructions[step_index, 2]
            parameters = program_parameters[instructions[step_index, 3] :]
            if opcode == OP_IMPUTE:
                _apply_impute(parameters, source, target, row_count, input_width, output_width)
            elif opcode == OP_ONE_HOT:
                _apply_one_hot(parameters, source, target, row_count, input_width, output_width)
            elif opcode == OP_REMAP_CATEGORIES:
                remap_category_codes(parameters, source, target, row_count, input_width)
            elif opcode == OP_APPEND_INDICATORS:
                block_values = values[first_row : first_row + row_count]
                append_category_indicators(
                    parameters, block_values, source, target, input_width, output_width
                )
            elif opcode == OP_DATE_COMPONENTS:
                extract_date_components(
                    parameters, source, target, row_count, input_width, output_width
                )
            elif opcode == OP_LOOKUP:
                _apply_lookup(parameters, source, target, row_count, input_width, output_width)
            elif opcode == OP_RELU:
                _apply_relu(parameters, source, target, row_count, input_width)
            elif opcode == OP_SCALE:
                _apply_scale(parameters, source, target, row_count, input_width)
            elif opcode == OP_LINEAR:
                _apply_linear(parameters, source, target, row_count, input_width, output_width)
            elif opcode == OP_NORMALIZE:
                normalize_ranges(parameters, source, target, row_count, input_width)
            elif opcode == OP_SELECT_COLUMNS:
                select_columns(parameters, source, target, row_count, input_width, output_width)
            elif opcode == OP_APPEND_COLUMNS:
                block_values = values[first_row : first_row + row_count]
                append_columns(parameters, block_values, source, target, input_width, output_width)
            source, target = target, source
        for row in range(row_count):
            for dimension in range(dimension_count):
                points[first_row + row, dimension] = source[row * dimension_count + dimension]
    return points
