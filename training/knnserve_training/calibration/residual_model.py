"""Fitting of a `ResidualModel`, and its combination with the mean neighbour distance."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knnserve.inference.kernel import OUTLIER_RATE
from knnserve.inference.residuals import (
    MAX_ORDINARY_RESIDUAL,
    NO_RESIDUAL_MODEL,
    ResidualModel,
    apply_residual_scores,
    compress_values,
)
from knnserve.inference.state import ModelState
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray, ensure_c_contiguous
from knnserve_training.data.dataset import Dataset, TrainingSet
from knnserve_training.data.extreme_values import EXCLUSION_CRITERION, clip_extreme_values
from knnserve_training.data.splits import sample_indices
from knnserve_training.selection.cross_validation import Fold

#: The sample sizes for the regressions, and for selecting each column's compression.
_MAX_FIT_ROWS, _MAX_COMPRESSION_ROWS = 4000, 500
_MAX_BLOCK_SIZE = 64
#: With fewer rows per regressor, the errors of a fold's model say little about the final model's.
_MIN_ROWS_PER_REGRESSOR = 3
#: It is small because the low-variance directions of collinear columns are the most sensitive.
_RIDGE, _SPECTRUM_RIDGE = 1e-5, 1e-6
#: Columns form a spectrum if they fill a block of this size, and if the median correlation of
#: adjacent columns reaches this value.
_MIN_SPECTRUM_BLOCK_SIZE, _MIN_SPECTRUM_CORRELATION = 16, 0.95
#: The full width at half maximum of a band filter, as a fraction of the spectrum.
_BAND_WIDTH = 0.25
#: The factors of a column with unit variance, from nearly linear to nearly logarithmic compression.
_COMPRESSION_FACTORS = np.array([1 / 64, 1 / 4, 1, 4, 16, 64])
#: A residual is scaled down if this quantile exceeds that of an absolute standard normal variable.
_TAIL_LEVEL, _NORMAL_TAIL_QUANTILE = 0.995, 2.8
#: The distance keeps this fraction of the false positives, and with it the power to detect a new
#: class. The residual score gets the rest of `OUTLIER_RATE`, and at least `_MIN_RESIDUAL_RATE`.
_DISTANCE_FRACTION, _MIN_RESIDUAL_RATE = 0.75, OUTLIER_RATE / 10
#: The bounds on the number of highest residual scores to which an exponential tail is fitted.
_MIN_TAIL_SIZE, _MAX_TAIL_SIZE = 10, 30


class _BlockLayout(NamedTuple):
    """The division of the columns into blocks, which all folds share."""

    size: int
    is_spectrum: bool


class NumericColumns(NamedTuple):
    """The features that a residual model covers."""

    feature_indices: IntArray
    #: Shape (rows, len(feature_indices)), clipped as in `ReferenceSet.calibration_set`.
    values: FloatArray

    @classmethod
    def from_rows(cls, dataset: Dataset, rows: TrainingSet) -> "NumericColumns":
        """Select the numeric features of `rows`, except times, which are new in every sample.

        The built-in example model is plain KNN with published results, so none is selected for it.
        """
        time_names = {*dataset.date_components}
        if dataset.time_column:
            time_names.add(dataset.time_column.spec.name)
        is_time = np.array([name in time_names for name in dataset.feature_names])
        indices = np.flatnonzero((rows.category_counts == 0) & ~is_time & (not dataset.is_public))
        return cls(indices, ensure_c_contiguous(rows.values[:, indices], np.float64))


def calibrate_residual_model(
    columns: NumericColumns,
    folds: Sequence[Fold],
    query_indices: IntArray,
    neighbor_indices: IntArray,
    distance_scores: FloatArray,
    is_uniform: BoolArray,
) -> tuple[ResidualModel, FloatArray]:
    """Return the model of all rows, and the combined outlier scores of the rows `query_indices`.

    Each query is scored by a model of its fold's training rows. `neighbor_indices` has its K
    out-of-fold neighbours, and `is_uniform` marks the queries that are a uniform sample of rows.
    """
    values = columns.values
    if not values.size:
        return NO_RESIDUAL_MODEL, distance_scores
    layout = _select_block_layout(values)
    residual_scores = np.zeros(len(query_indices))
    for fold in folds:
        in_fold = np.isin(query_indices, fold.validation_indices)
        train_indices = fold.train_indices[sample_indices(len(fold.train_indices), _MAX_FIT_ROWS)]
        scores = residual_scores[in_fold]
        apply_residual_scores(
            _fit_residual_model(values[train_indices], layout),
            values[query_indices[in_fold]],
            values,
            ensure_c_contiguous(neighbor_indices[in_fold], np.int64),
            neighbor_indices.shape[1],
            scores,
        )
        residual_scores[in_fold] = scores
    score_scale = compute_score_scale(distance_scores[is_uniform], residual_scores[is_uniform])
    model = _fit_residual_model(values[sample_indices(len(values), _MAX_FIT_ROWS)], layout)
    model = model._replace(
        column_indices=columns.feature_indices[model.column_indices], score_scale=score_scale
    )
    return model, np.maximum(distance_scores, score_scale * residual_scores)


def refit_residual_model(state: ModelState) -> ResidualModel:
    """Return the residual model of `state`, with statistics of its current rows only.

    A removed row could otherwise be recovered by subtracting the remaining rows from the means.
    """
    column_indices = np.unique(state.residual_model.column_indices)
    if not len(column_indices):
        return state.residual_model
    row_indices = sample_indices(len(state.reference_values), _MAX_FIT_ROWS)
    values = state.reference_values[np.ix_(row_indices, column_indices)]
    values = clip_extreme_values(values, np.zeros_like(column_indices), EXCLUSION_CRITERION)
    model = _fit_residual_model(values, _select_block_layout(values))
    return model._replace(
        column_indices=column_indices[model.column_indices],
        score_scale=state.residual_model.score_scale,
    )


def compute_score_scale(distance_scores: FloatArray, residual_scores: FloatArray) -> float:
    """Return the factor that maps the residual score's threshold to the distance's.

    The two scores have very different tails, so aligning them at any other point would let the
    heavier tail take the whole false positive rate.
    """
    is_finite = np.isfinite(distance_scores)
    if (row_count := int(is_finite.sum())) <= _MIN_TAIL_SIZE:
        return 0.0
    # The conformal test rounds this count down, which leaves part of `OUTLIER_RATE` unused.
    outlier_count = max(1, int(OUTLIER_RATE * (row_count + 1)))
    distance_rate = math.ceil(_DISTANCE_FRACTION * outlier_count) / (row_count + 1)
    residual_rate = max(OUTLIER_RATE - distance_rate, _MIN_RESIDUAL_RATE)
    residual_threshold = _estimate_upper_quantile(residual_scores[is_finite], residual_rate)
    distance_threshold = np.sort(distance_scores[is_finite])[-outlier_count]
    return float(distance_threshold / max(residual_threshold, MAX_ORDINARY_RESIDUAL))


def _estimate_upper_quantile(scores: FloatArray, rate: float) -> float:
    """Return the value that a fraction `rate` of new scores exceeds.

    A small table has no row that far out, so the highest `scores` are extrapolated as an
    exponential tail. The empirical quantile is a lower bound, for tails that are heavier.
    """
    scores, row_count = np.sort(scores)[::-1], len(scores)
    tail_size = min(max(row_count // 10, _MIN_TAIL_SIZE), _MAX_TAIL_SIZE)
    mean_excess = scores[:tail_size].mean() - scores[tail_size]
    extrapolated = scores[tail_size] + mean_excess * math.log(tail_size / (rate * row_count))
    return float(max(extrapolated, scores[int(rate * row_count)]))


def _select_block_layout(values: FloatArray) -> _BlockLayout:
    sample = values[sample_indices(len(values), _MAX_FIT_ROWS)]
    distinct_count = len({row.tobytes() for row in sample})
    max_size = min(_MAX_BLOCK_SIZE, max(1, distinct_count // _MIN_ROWS_PER_REGRESSOR))
    column_count = values.shape[1]
    size = math.ceil(column_count / math.ceil(column_count / max_size))
    if size < _MIN_SPECTRUM_BLOCK_SIZE:
        return _BlockLayout(size, is_spectrum=False)
    means, inverse_deviations = _compute_moments(sample)
    standardized = (sample - means) * inverse_deviations
    correlations = _compute_means(standardized[:, 1:] * standardized[:, :-1])
    return _BlockLayout(size, bool(np.median(correlations) >= _MIN_SPECTRUM_CORRELATION))


def _fit_residual_model(values: FloatArray, layout: _BlockLayout) -> ResidualModel:
    """Fit a model of all columns of `values`, with a `score_scale` of 1."""
    column_count = values.shape[1]
    block_count = math.ceil(column_count / layout.size)
    # Interleaving gives each block the whole range of a spectrum or of a time series.
    column_indices = np.argsort(np.arange(column_count) % block_count, kind="stable")
    if layout.is_spectrum:
        band_centers = np.linspace(0, column_count - 1, layout.size).round().astype(np.int64)
        column_indices = np.r_[band_centers, column_indices]
    standardization = np.empty((3, len(column_indices)))
    coefficients = np.zeros((len(column_indices), layout.size))
    for start in range(0, len(column_indices), layout.size):
        block = slice(start, start + layout.size)
        block_values = values[:, column_indices[block]]
        factors = _select_compression_factors(block_values)
        compressed = compress_values(block_values * factors)
        means, inverse_deviations = _compute_moments(compressed)
        standardization[:, block] = factors, means, inverse_deviations
        is_band_block = layout.is_spectrum and start == 0
        coefficients[block, : len(means)] = _fit_coefficients(
            (compressed - means) * inverse_deviations,
            patterns=_build_band_patterns(len(means)) if is_band_block else np.eye(len(means)),
            ridge=_SPECTRUM_RIDGE if layout.is_spectrum else _RIDGE,
        )
    return ResidualModel(column_indices, standardization, coefficients, 1.0)


def _build_band_patterns(size: int) -> FloatArray:
    """Return a square matrix whose columns are Gaussian bands, one centred on each index."""
    offsets = np.subtract.outer(np.arange(size), np.arange(size)) / (_BAND_WIDTH * size)
    return np.asarray(0.5 ** (2 * offsets) ** 2)


def _compute_means(values: FloatArray) -> FloatArray:
    """Return the mean of each column without NaN, or 0 if it has only NaN."""
    counts = np.maximum((values == values).sum(axis=0), 1)
    return np.asarray(np.nansum(values, axis=0) / counts)


def _compute_moments(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each column's mean and inverse standard deviation, which is 0 for a constant."""
    means = _compute_means(values)
    deviations = np.sqrt(_compute_means((values - means) ** 2))
    is_variable = deviations > 1e-12 * np.abs(means)
    return means, np.divide(1, deviations, out=np.zeros_like(means), where=is_variable)


def _select_compression_factors(values: FloatArray) -> FloatArray:
    """Return the factor under which each column is most likely normal, as in a Box-Cox fit."""
    factors = _COMPRESSION_FACTORS[:, None] * _compute_moments(values)[1]
    sample = values[sample_indices(len(values), _MAX_COMPRESSION_ROWS)]
    # Zeros are omitted, because the likelihood of a zero-inflated column has no maximum.
    scaled = np.where(sample == 0, np.nan, sample)[:, None] * factors
    # The derivative of `compress_values` is proportional to `(1 + abs(x)) ** (-7 / 8)`.
    likelihoods = (
        _compute_moments(compress_values(scaled))[1]
        * _COMPRESSION_FACTORS[:, None]
        * np.exp(-7 / 8 * _compute_means(np.log1p(np.abs(scaled))))
    )
    return np.asarray(factors[likelihoods.argmax(axis=0), np.arange(values.shape[1])])


def _fit_coefficients(standardized: FloatArray, patterns: FloatArray, ridge: float) -> FloatArray:
    """Return the matrix that maps a row of `standardized` to its standardised residuals.

    Each residual is the matched filter for adding a column of `patterns` to a row. For a unit
    vector, that is the error of predicting one value from the others.
    """
    is_complete = ~np.isnan(standardized).any(axis=1)
    column_count = standardized.shape[1]
    # Imputed values would hide the low-variance directions, so complete rows are preferred.
    if is_complete.sum() >= max(len(standardized) / 2, 2 * column_count):
        standardized = standardized[is_complete]
    rows = np.nan_to_num(standardized)
    covariance = rows.T @ rows / len(rows)
    np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), 1) + ridge)
    filters = np.linalg.solve(covariance, patterns)
    coefficients = filters / np.sqrt((patterns * filters).sum(axis=0))
    tails = np.quantile(np.abs(rows @ coefficients), _TAIL_LEVEL, axis=0)
    return np.asarray(coefficients / np.maximum(tails / _NORMAL_TAIL_QUANTILE, 1))
