"""Feature importance by one-at-a-time sensitivity analysis, which works for any embedding."""

import numpy as np

from knnserve.inference.state import ModelState
from knnserve.utils.arrays import FloatArray
from knnserve_training.data.extreme_values import clip_extreme_values
from knnserve_training.data.splits import sample_indices

_MAX_LEVEL_COUNT = 16
_WIDE_LEVEL_COUNT = 64
_MAX_SAMPLED_VALUES = 10_000_000
_MAX_BASE_ROWS = 32
#: In multiply-adds. This limits a wide embedding to one base row, which is exact if it is linear.
_MAX_OPERATION_COUNT = 1e9


def compute_feature_weights(state: ModelState) -> FloatArray:
    """Return each feature's fraction of the variance of the embedded points, shape (features,).

    Each feature in turn is varied over representative levels from the reference rows, while the
    other features are fixed at their values in a sample of base rows.
    """
    schema = state.definition.schema
    embedding = state.embedding
    category_counts = schema.category_counts
    row_count = len(state.reference_values)
    values = state.reference_values[
        sample_indices(row_count, 1 + _MAX_SAMPLED_VALUES // len(category_counts))
    ]
    is_wide = schema.expand_to_columns([feature.width > 1 for feature in schema.features])
    values = clip_extreme_values(values, category_counts + is_wide)
    max_base_count = int(
        _MAX_OPERATION_COUNT / (len(schema.features) * _MAX_LEVEL_COUNT * embedding.cost_per_row)
    )
    base_rows = values[sample_indices(len(values), min(max(max_base_count, 1), _MAX_BASE_ROWS))]
    variances = np.zeros(len(schema.features))
    for index, (feature, columns) in enumerate(zip(schema.features, schema.slices, strict=True)):
        column = values[:, columns.start]
        if feature.width > 1:
            levels, frequencies, correction = _sample_wide_levels(values[:, columns])
        elif feature.category_count:
            levels, frequencies, correction = _compute_category_levels(column)
        else:
            levels, frequencies, correction = _compute_numeric_levels(
                column, *feature.default_values
            )
        perturbed_rows = np.repeat(base_rows, len(levels), axis=0)
        perturbed_rows[:, columns] = np.tile(levels.reshape(len(levels), -1), (len(base_rows), 1))
        points = embedding.transform(perturbed_rows).reshape(len(base_rows), len(levels), -1)
        # Centring on the first level gives constant dimensions a variance of exactly 0.
        points -= points[:, :1].copy()
        point_variances = frequencies @ points**2 - (frequencies @ points) ** 2
        variances[index] = max(point_variances.sum(), 0) * correction
    total_variance = variances.sum()
    return (
        variances / total_variance
        if total_variance
        else np.full(len(variances), 1 / len(variances))
    )


def _sample_wide_levels(block: FloatArray) -> tuple[FloatArray, FloatArray, float]:
    """Return a sample of the rows of `block`, their frequencies, and Bessel's correction."""
    levels = block[sample_indices(len(block), _WIDE_LEVEL_COUNT)]
    count = len(levels)
    return levels, np.full(count, 1 / count), count / max(count - 1, 1)


def _compute_numeric_levels(
    column: FloatArray, median: float
) -> tuple[FloatArray, FloatArray, float]:
    """Return the means of equal-frequency bins, their frequencies, and a variance correction."""
    sorted_values = np.sort(np.where(np.isnan(column), median, column))
    bins = np.array_split(sorted_values, min(_MAX_LEVEL_COUNT, len(sorted_values)))
    means = np.array([bin_values.mean() for bin_values in bins])
    return (
        means,
        np.full(len(means), 1 / len(means)),
        _compute_correction(sorted_values.var(), means.var()),
    )


def _compute_category_levels(column: FloatArray) -> tuple[FloatArray, FloatArray, float]:
    """Return the most frequent codes, their frequencies, and a Gini impurity correction."""
    levels, counts = np.unique(column, return_counts=True)
    top_indices = np.argsort(-counts, kind="stable")[:_MAX_LEVEL_COUNT]
    all_frequencies = counts / counts.sum()
    frequencies = counts[top_indices] / counts[top_indices].sum()
    correction = _compute_correction(
        1 - all_frequencies @ all_frequencies, 1 - frequencies @ frequencies
    )
    return levels[top_indices], frequencies, correction


def _compute_correction(column_variance: float, level_variance: float) -> float:
    """Return the factor that restores the variance lost by reducing a column to its levels."""
    return float(column_variance / level_variance) if level_variance > 0 else 0.0
