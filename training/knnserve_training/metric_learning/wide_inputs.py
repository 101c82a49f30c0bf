"""The inputs of the text and vector learner, and their standardisation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, hstack
from sklearn.preprocessing import normalize as normalize_rows

from knnserve.transforms.steps import Impute, Relu, Scale, Transform
from knnserve.transforms.wide_steps import Normalize
from knnserve.utils.arrays import BoolArray, Float32Array, FloatArray, IntArray
from knnserve_training.metric_learning.design_matrix import DesignMatrix

# Ordinary texts have some unknown n-grams, so only the fraction above this one adds distance.
_MAX_IGNORED_UNKNOWN_FRACTION = 0.5
# The distance that a text with no known n-gram adds. The points have an RMS radius near 1.
_UNKNOWN_TEXT_DISTANCE = 4.0
#: The bound with which `Relu` leaves a column unchanged.
NO_LOWER_BOUND = -1e300
_MIN_RELATIVE_RADIUS = 1e-10


@dataclass(frozen=True)
class WideInput:
    """One text or vector feature, with one row for each training row."""

    #: A text's TF-IDF, of shape (rows, vocabulary). None for a vector.
    sparse: csr_array | None
    #: A vector as sent, or a text's static embedding, which may have no columns. NaN if missing.
    dense: FloatArray
    #: The fraction of a text's n-grams that are not in the vocabulary. None for a vector.
    unknown: FloatArray | None
    #: Which rows have a text that can take a leave-one-out offset. None if no row has.
    offset_mask: BoolArray | None = None


@dataclass(frozen=True, kw_only=True)
class StandardizedInputs:
    """The inputs with each part (tabular, n-grams, dense) scaled to an RMS radius near 1."""

    #: The training rows: each text's n-grams, then the tabular points and each input's dense part.
    design: DesignMatrix
    #: The same standardisation of the columns that `WideFit.steps` read.
    steps: tuple[Transform, ...]
    #: Among those columns, the indices of `design.dense`, of each text's `sparse @ table` (one row
    #: for each text), of the unknown fractions, and of the appended missing-value indicators.
    dense_columns: IntArray
    table_columns: IntArray
    unknown_columns: IntArray
    indicator_columns: IntArray
    #: The columns after the tabular points, which the steps leave unchanged.
    additive_columns: IntArray
    #: The factor by which `design` and `steps` multiply the n-grams.
    sparse_factor: float


def standardize_inputs(
    tabular_points: FloatArray,
    inputs: Sequence[WideInput],
    *,
    table_width: int,
    normalize: bool,
    additive_width: int = 0,
) -> StandardizedInputs:
    """Standardise the inputs. With `normalize`, each vector is first divided by its L2 norm.

    The steps leave `additive_width` columns after the tabular points unchanged.
    """
    row_count, tabular_width = tabular_points.shape
    dense_blocks = [(tabular_points, 0, False)]
    matrices, table_starts, unknown_columns, nullable_columns = [], [], [], []
    width = tabular_width + additive_width
    for item in inputs:
        if item.sparse is not None:
            matrices.append(item.sparse)
            table_starts.append(width)
            width += table_width
        dense_blocks.append((item.dense, width, normalize and item.sparse is None))
        width += item.dense.shape[1]
        if item.unknown is not None:
            unknown_columns.append(width)
            width += 1
        # An imputed row lies at the centre, where it would be a near neighbour of every sample.
        if np.isnan(item.dense[:, 0] if item.unknown is None else item.unknown).any():
            nullable_columns.append(width - 1)
    input_width, width = width, width + len(nullable_columns)

    fill_values, center, factor = np.zeros(width), np.zeros(width), np.ones(width)
    dense_parts, dense_columns, normalized_ranges = [], [], []
    for block, start, is_normalized in dense_blocks:
        stop = start + block.shape[1]
        values, fill_values[start:stop], center[start:stop], factor[start:stop] = (
            _standardize_block(block, normalize=is_normalized)
        )
        dense_parts.append(values)
        dense_columns.append(np.arange(start, stop))
        if is_normalized:
            normalized_ranges.append((start, stop))

    sparse = csr_array(hstack([csr_array((row_count, 0)), *matrices]), dtype=np.float32, copy=True)
    mean_squared_norm = float(np.square(sparse.data).sum()) / row_count / max(len(matrices), 1)
    table_columns = np.add.outer(np.array(table_starts, np.int64), np.arange(table_width))
    factor[table_columns] = sparse_factor = (mean_squared_norm or 1.0) ** -0.5
    sparse.data *= sparse_factor

    steps: list[Transform] = [
        Impute(fill_values[:input_width], np.array(nullable_columns, np.int64))
    ]
    if normalized_ranges:
        starts, stops = np.array(normalized_ranges).T
        steps.append(Normalize(starts, stops, np.array([width])))
    if unknown_columns:
        lower_bounds = np.full(width, NO_LOWER_BOUND)
        lower_bounds[unknown_columns] = center[unknown_columns] = _MAX_IGNORED_UNKNOWN_FRACTION
        factor[unknown_columns] = _UNKNOWN_TEXT_DISTANCE / (1 - _MAX_IGNORED_UNKNOWN_FRACTION)
        steps.append(Relu(lower_bounds))
    return StandardizedInputs(
        design=DesignMatrix(sparse, np.hstack(dense_parts)),
        steps=(*steps, Scale(center, factor)),
        dense_columns=np.concatenate(dense_columns),
        table_columns=table_columns,
        unknown_columns=np.array(unknown_columns, np.int64),
        indicator_columns=np.arange(input_width, width),
        additive_columns=tabular_width + np.arange(additive_width),
        sparse_factor=sparse_factor,
    )


def _standardize_block(
    block: FloatArray, *, normalize: bool
) -> tuple[Float32Array, FloatArray, FloatArray, float]:
    """Return `block` standardised, and the fill values, centre and factor that do so.

    All columns share one factor, which preserves the geometry of a vector.
    """
    is_missing = np.isnan(block).any(axis=1, keepdims=True)
    values = np.where(is_missing, 0.0, block)
    fill_values = values.sum(axis=0) / max(np.count_nonzero(~is_missing), 1)
    np.copyto(values, fill_values, where=is_missing)
    if normalize:
        values = normalize_rows(values, copy=False)
    center = values.mean(axis=0)
    values -= center
    radius = float(np.linalg.norm(values)) / len(values) ** 0.5
    # The radius of a constant block is rounding error, which must not be amplified.
    factor = 1 / radius if radius > _MIN_RELATIVE_RADIUS * np.linalg.norm(center) else 1.0
    values *= factor
    return values.astype(np.float32), fill_values, center, factor
