"""The residual score, which detects outliers in the input space.

An embedding discards the directions that do not predict the target, so a sample can be close to its
neighbours and still unlike every reference row. A `ResidualModel` predicts each numeric feature
from the others by linear regression, and the residual score is the largest standardised error.
"""

from typing import Any, NamedTuple

import numpy as np

from knnserve.jit import compile_inline, compile_kernel, compile_subroutine
from knnserve.utils.arrays import FloatArray, IntArray

#: The number of nearest rows that a sample is compared with.
RESIDUAL_NEIGHBOR_COUNT = 2
#: A residual up to this value is not unusual, even if nearly every reference row's is 0.
MAX_ORDINARY_RESIDUAL = 1.0


class ResidualModel(NamedTuple):
    """The regressions of a model's numeric columns on each other.

    Consecutive entries of `column_indices` form blocks, and a column is regressed only on the
    others in its block. The cost is therefore linear in the number of columns. A spectrum's
    first block repeats some columns, and its residuals measure a broad band around each of them.
    """

    #: Shape (columns,): indices into `values`.
    column_indices: IntArray
    #: Shape (3, columns): `a`, `b` and `c` of the standardised value `(compress(a * x) - b) * c`.
    standardization: FloatArray
    #: Shape (columns, block size): each standardised value's coefficient in its block's residuals.
    coefficients: FloatArray
    #: The factor from a residual to the scale of the mean neighbour distance.
    score_scale: float

    def validate_arrays(self, column_count: int) -> None:
        """Raise ValueError unless the kernels can apply this model to `column_count` columns."""
        indices = self.column_indices
        shapes = indices.shape, self.standardization.shape, self.coefficients.shape
        block_size = max(self.coefficients.shape[-1], 1)
        expected_shapes = (indices.size,), (3, indices.size), (indices.size, block_size)
        if shapes != expected_shapes:
            raise ValueError(
                f"expected residual arrays of shapes {expected_shapes}, found {shapes}"
            )
        if (invalid_indices := indices[(indices < 0) | (indices >= column_count)]).size:
            raise ValueError(
                f"expected residual column indices from 0 to {column_count - 1}, "
                f"found {invalid_indices[:3].tolist()}"
            )
        if not all(np.isfinite(array).all() for array in self[1:]):
            raise ValueError("expected finite residual parameters, found NaN or inf")


#: A model without columns, which leaves every outlier score unchanged.
NO_RESIDUAL_MODEL = ResidualModel(np.empty(0, np.int64), np.empty((3, 0)), np.empty((0, 1)), 0.0)


def compress_values(values: Any) -> Any:
    """Return a signed eighth root, which reduces skewness like `log1p` but is faster to compute."""
    return np.copysign(np.sqrt(np.sqrt(np.sqrt(1 + np.abs(values)))) - 1, values)


_compress_value = compile_inline(compress_values)


@compile_inline
def _standardize_sample(model: ResidualModel, sample: FloatArray, output: FloatArray) -> None:
    # The gather has its own loop, so that LLVM vectorises the square roots.
    for index in range(len(output)):
        output[index] = sample[np.uint64(model.column_indices[index])]
    parameters = model.standardization
    for index in range(len(output)):
        compressed = _compress_value(output[index] * parameters[0, index])
        output[index] = (compressed - parameters[1, index]) * parameters[2, index]


@compile_inline
def _replace_missing(value: float) -> float:
    return value if value == value else 0.0


@compile_inline
def _multiply_block(
    coefficients: FloatArray, standardized: FloatArray, start: int, output: FloatArray
) -> None:
    """Write the signed residuals of the block that begins at `start` to `output`."""
    size = len(output)
    for offset in range(size):
        output[offset] = 0.0
    # Adding four rows in one pass saves most of the loads and stores of `output`.
    unrolled_stop = start + size // 4 * 4
    for index in range(start, unrolled_stop, 4):
        a, row_a = _replace_missing(standardized[index]), coefficients[index]
        b, row_b = _replace_missing(standardized[index + 1]), coefficients[index + 1]
        c, row_c = _replace_missing(standardized[index + 2]), coefficients[index + 2]
        d, row_d = _replace_missing(standardized[index + 3]), coefficients[index + 3]
        for offset in range(size):
            first_sum = a * row_a[offset] + b * row_b[offset]
            output[offset] += first_sum + (c * row_c[offset] + d * row_d[offset])
    for index in range(unrolled_stop, start + size):
        value, row = _replace_missing(standardized[index]), coefficients[index]
        for offset in range(size):
            output[offset] += value * row[offset]


@compile_subroutine
def _fill_residuals(
    coefficients: FloatArray,
    standardized: FloatArray,
    residuals: FloatArray,
    scales: FloatArray,
    limit: float,
) -> float:
    """Write each column's absolute residual to `residuals`, and return the largest.

    A missing value is replaced by the mean, and has the residual 0. The other residuals are divided
    by an upper bound on the standard deviation that results. `scales` is a work buffer. The
    remaining blocks are skipped once a residual exceeds `limit`.
    """
    column_count, block_size = coefficients.shape
    max_residual = 0.0
    for start in range(0, column_count, block_size):
        stop = min(start + block_size, column_count)
        block_residuals, block_scales = residuals[start:stop], scales[start:stop]
        block_values, size = standardized[start:stop], stop - start
        _multiply_block(coefficients, standardized, start, block_residuals)
        for offset in range(size):
            block_scales[offset] = 1.0
        for index in range(size):
            if block_values[index] != block_values[index]:
                row = coefficients[start + index]
                for offset in range(size):
                    block_scales[offset] += abs(row[offset])
                block_scales[index] = np.inf
        for offset in range(size):
            block_residuals[offset] = abs(block_residuals[offset]) / block_scales[offset]
        for offset in range(size):
            max_residual = max(max_residual, block_residuals[offset])
        if max_residual > limit:
            break
    return max_residual


@compile_kernel
def compute_residuals(model: ResidualModel, sample: FloatArray) -> FloatArray:
    """Return the absolute standardised residuals of `sample` at `model.column_indices`."""
    buffers = np.empty((3, len(model.column_indices)))
    residuals: FloatArray = buffers[1]
    _standardize_sample(model, sample, buffers[0])
    _fill_residuals(model.coefficients, buffers[0], residuals, buffers[2], np.inf)
    return residuals


@compile_kernel
def apply_residual_scores(
    model: ResidualModel,
    values: FloatArray,
    reference_values: FloatArray,
    neighbor_indices: IntArray,
    k: int,
    outlier_scores: FloatArray,
) -> None:
    """Raise each of `outlier_scores` to its sample's residual score, in place.

    The residuals are measured from the mean and from each of the sample's nearest rows, and the
    lowest score counts. Rows that are added later therefore extend the distribution without a
    refit. `neighbor_indices` must be sorted by distance, and only its first `k` columns are read.
    """
    buffers = np.empty((4, len(model.column_indices)))
    standardized, offsets, residuals, scales = buffers[0], buffers[1], buffers[2], buffers[3]
    coefficients, score_scale = model.coefficients, model.score_scale
    neighbor_count = min(min(k, RESIDUAL_NEIGHBOR_COUNT), neighbor_indices.shape[1])
    for row in range(len(values)):
        _standardize_sample(model, values[row], standardized)
        residual = _fill_residuals(coefficients, standardized, residuals, scales, np.inf)
        for rank in range(neighbor_count):
            if (
                residual <= MAX_ORDINARY_RESIDUAL
                or score_scale * residual <= outlier_scores[row]
                or neighbor_indices[row, rank] < 0
            ):
                break
            _standardize_sample(model, reference_values[neighbor_indices[row, rank]], offsets)
            for index in range(len(offsets)):
                offsets[index] = standardized[index] - _replace_missing(offsets[index])
            offset_residual = _fill_residuals(coefficients, offsets, residuals, scales, residual)
            residual = min(residual, offset_residual)
        outlier_scores[row] = max(outlier_scores[row], score_scale * residual)
