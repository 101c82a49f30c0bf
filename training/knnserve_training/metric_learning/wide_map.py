"""NCA training of a linear map of a wide design matrix, by Adagrad with dropout."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from knnserve.utils.arrays import Float32Array
from knnserve_training.metric_learning.design_matrix import DesignMatrix
from knnserve_training.metric_learning.nca import NCAObjective
from knnserve_training.metric_learning.network import compute_row_dot_products

_BATCH_SIZE = 512
# The factor from points to the softmax's distances. On the unit sphere it grows with the row count,
# because a sharper softmax overfits few rows.
_UNNORMALIZED_SCALE = 5.0
_NORMALIZED_SCALE_PER_SQRT_ROW, _NORMALIZED_SCALE_BOUNDS = 0.25, (12.0, 18.0)
_SPARSE_DROPOUT_RATE, _DENSE_DROPOUT_RATE = 0.6, 0.1
_SPARSE_LEARNING_RATE, _DENSE_LEARNING_RATE = 0.1, 0.05
# The initial outputs: random for the sparse columns, and principal components for the dense ones.
_SPARSE_INITIAL_SCALE, _DENSE_INITIAL_SCALE = 0.03, 0.4
# The result is the mean of this many checkpoints from the second half of the steps.
_CHECKPOINT_COUNT = 8
_EPSILON = 1e-12


class WideMap(NamedTuple):
    """A linear map of a design matrix."""

    #: Shape (columns, outputs).
    weights: Float32Array
    #: Shape (rows, outputs). The change in a row's outputs if the updates that its own gradients
    #: made to the sparse columns' weights were undone. This is its self-influence, as in TracIn
    #: (Pruthi et al., NeurIPS 2020).
    shifts: Float32Array


def train_wide_map(
    objective: NCAObjective,
    design: DesignMatrix,
    dense_components: Float32Array,
    *,
    output_width: int,
    step_count: int,
    normalize: bool,
    seed: int,
) -> WideMap:
    """Return the map to `output_width` dimensions that minimises the NCA loss of its outputs.

    `dense_components` has the leading principal components of the dense columns, as columns. With
    `normalize`, the loss is that of the L2-normalised outputs.
    """
    rng = np.random.default_rng([2, seed])
    weights = np.zeros((design.width, output_width), np.float32)
    table, matrix = np.split(weights, [design.sparse_width])
    rng.standard_normal(dtype=np.float32, out=table)
    table *= _SPARSE_INITIAL_SCALE / output_width**0.5
    components = dense_components[:, :output_width]
    matrix[:, : components.shape[1]] = _DENSE_INITIAL_SCALE * components

    normalized_scale = float(
        np.clip(_NORMALIZED_SCALE_PER_SQRT_ROW * len(design) ** 0.5, *_NORMALIZED_SCALE_BOUNDS)
    )
    table_accumulators, matrix_accumulator = np.full(len(table), _EPSILON, np.float32), _EPSILON
    checkpoint_steps = np.unique(
        np.linspace(step_count // 2, step_count - 1, _CHECKPOINT_COUNT, dtype=np.int64)
    )
    shifts = np.zeros((len(design), output_width), np.float32)
    weight_sums, shift_sums = np.zeros_like(weights), np.zeros_like(shifts)
    for step in range(step_count):
        row_indices = rng.choice(len(design), min(_BATCH_SIZE, len(design)), replace=False)
        batch = design[row_indices]
        _apply_dropout(batch.sparse.data, _SPARSE_DROPOUT_RATE, rng)
        _apply_dropout(batch.dense, _DENSE_DROPOUT_RATE, rng)
        batch.sparse.eliminate_zeros()
        points = batch @ weights
        if normalize:
            norms = np.linalg.norm(points, axis=1, keepdims=True) + 1e-3
            points /= norms
            gradient = objective.compute_gradient(points * normalized_scale, row_indices)
            gradient -= points * compute_row_dot_products(gradient, points)[:, None]
            gradient /= norms
        else:
            gradient = objective.compute_gradient(points * _UNNORMALIZED_SCALE, row_indices)
        if not step:
            # Without this, a rare n-gram's first update would be a full step, however small its
            # gradient.
            table_accumulators += compute_row_dot_products(gradient, gradient).mean()
        step_sizes = _update_table(table, table_accumulators, batch.sparse, gradient)
        # Without dropout, the row's values are smaller by this factor.
        shifts[row_indices] += (1 - _SPARSE_DROPOUT_RATE) * step_sizes[:, None] * gradient
        matrix_gradient = batch.dense.T @ gradient
        matrix_accumulator += float(np.square(matrix_gradient).sum()) / max(len(matrix), 1)
        matrix -= _DENSE_LEARNING_RATE / matrix_accumulator**0.5 * matrix_gradient
        if step in checkpoint_steps:
            weight_sums += weights
            shift_sums += shifts
    checkpoint_count = np.float32(len(checkpoint_steps))
    return WideMap(weight_sums / checkpoint_count, shift_sums / checkpoint_count)


def _apply_dropout(values: Float32Array, rate: float, rng: np.random.Generator) -> None:
    values *= (rng.random(values.shape, np.float32) > rate) / np.float32(1 - rate)


def _update_table(
    table: Float32Array, accumulators: Float32Array, batch: csr_array, gradient: Float32Array
) -> Float32Array:
    """Take a row-wise Adagrad step, in place, on the rows of `table` that `batch` uses.

    Return the factor by which each row of `gradient` was subtracted from its own row's outputs.
    """
    transposed = batch.T.tocsr()
    ngram_indices = np.flatnonzero(np.diff(transposed.indptr))
    transposed = transposed[ngram_indices]
    squares = transposed.power(2)
    accumulators[ngram_indices] += squares @ compute_row_dot_products(gradient, gradient)
    rates = _SPARSE_LEARNING_RATE / np.sqrt(accumulators[ngram_indices])
    transposed.data *= np.repeat(rates, np.diff(transposed.indptr))
    table[ngram_indices] -= transposed @ gradient
    return np.asarray(rates @ squares)
