"""Recovery of the embedding of an affine Pipeline by finite differences.

Transforming rows that differ in one feature gives that feature's rows of the affine map's matrix,
so no attribute of the Pipeline's steps has to be read.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from knnserve.schema.categorical import UNKNOWN_CATEGORY
from knnserve.schema.feature import compute_default_value
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Impute, Linear, OneHot, Scale, Transform
from knnserve.utils.arrays import FloatArray
from knnserve_training.data.dataset import Dataset
from knnserve_training.metric_learning.standard import build_weighting_transform

#: Substitutes each value into one column of a fixed row, and returns the transformed points.
ColumnEvaluator = Callable[[Sequence[Any]], FloatArray]


def extract_affine_embedding(
    transform: Callable[[pd.DataFrame], FloatArray],
    frame: pd.DataFrame,
    dataset: Dataset,
    *,
    exact: bool,
) -> Embedding:
    """Return an embedding with the pairwise distances of `transform`, or if `exact` its points.

    `transform` takes rows with the columns of `frame`, and `dataset` is the encoded `frame`.
    """
    fill_values, category_counts, centers, blocks = [], [], [], []
    indicator_indices, indicator_rows = [], []
    columns = zip(dataset.feature_names, dataset.values.T, strict=True)
    for index, (name, column) in enumerate(columns):
        evaluator = _make_column_evaluator(transform, frame, name)
        if name in dataset.categories:
            block, fill_value = _extract_categorical_block(evaluator, frame[name], column)
            centers += [0.0] * len(block)
            category_counts.append(len(block))
        else:
            median = compute_default_value(column, 0)
            step_size = np.nanstd(column) or abs(median) or 1.0
            block, fill_value, indicator_row = _extract_numeric_block(evaluator, median, step_size)
            centers.append(median)
            category_counts.append(0)
            if indicator_row is not None:
                indicator_indices.append(index)
                indicator_rows.append(indicator_row)
        fill_values.append(fill_value)
        blocks.append(block)
    matrix = np.vstack([*blocks, *indicator_rows])
    center = np.append(centers, np.zeros(len(indicator_indices)))
    encoding = Embedding(
        (
            Impute(np.array(fill_values), np.array(indicator_indices, np.int64)),
            OneHot(np.array(category_counts + [0] * len(indicator_indices))),
        )
    )
    if exact:
        (first_point,) = transform(frame[:1])
        (linear_part,) = encoding.transform(dataset.values[:1]) @ matrix
        # Normalisation would amplify the rounding error in a point that should be zero.
        is_zero = np.isclose(first_point, linear_part, 1e-10, 1e-12 * np.abs(first_point).max())
        offset = np.where(is_zero, 0.0, first_point - linear_part)
        return encoding.append_steps(*_build_affine_steps(matrix, offset))
    # If no output depends on two inputs, one weight per input gives the same distances.
    is_separable = (np.count_nonzero(matrix, axis=0) <= 1).all()
    return encoding.append_steps(
        Scale(center, np.ones(len(center))),
        build_weighting_transform(np.linalg.norm(matrix, axis=1))
        if is_separable
        else Linear(matrix),
    )


def extract_affine_steps(
    transform: Callable[[FloatArray], FloatArray], input_width: int
) -> list[Transform]:
    """Return steps that equal the affine `transform` of numeric points."""
    points = transform(np.eye(input_width + 1, input_width))
    return _build_affine_steps(points[:-1] - points[-1], points[-1])


def _build_affine_steps(matrix: FloatArray, offset: FloatArray) -> list[Transform]:
    """Return steps that compute `x @ matrix + offset`."""
    return [Linear(matrix), Scale(-offset, np.ones(len(offset)))]


def _make_column_evaluator(
    transform: Callable[[pd.DataFrame], FloatArray], frame: pd.DataFrame, name: str
) -> ColumnEvaluator:
    """Return the evaluator that varies the column `name` in the first row of `frame`."""

    # A value from the column determines its type in Polars or Arrow, even if `values` are null.
    typed_values = frame[name].dropna()[:1].tolist()

    def transform_values(values: Sequence[Any]) -> FloatArray:
        values = [*typed_values, *values]
        rows = frame.iloc[[0] * len(values)].reset_index(drop=True)
        is_numeric = frame[name].dtype.kind in "iuf"
        rows[name] = pd.Series(values, dtype=np.float64 if is_numeric else object)
        return transform(rows)[len(typed_values) :]

    return transform_values


def _try_transform_value(evaluator: ColumnEvaluator, value: object) -> FloatArray | None:
    """Return the point for `value`, or None if it is not finite or the Pipeline rejects `value`."""
    with suppress(ValueError, TypeError):
        point = evaluator([value])[0]
        if np.isfinite(point).all():
            return np.asarray(point)
    return None


def _extract_numeric_block(
    evaluator: ColumnEvaluator, median: float, step_size: float
) -> tuple[FloatArray, float, FloatArray | None]:
    """Return a numeric feature's slope, its imputed value and its missing indicator's matrix row.

    The slope has shape (1, dimensions). The indicator's row is the part of a missing value's
    displacement that is orthogonal to the slope, or None if that part is negligible.
    """
    start, stop = evaluator([median, median + step_size])
    slope = (stop - start) / step_size
    missing_point = _try_transform_value(evaluator, np.nan)
    if missing_point is None:
        return slope[None], median, None
    offset = float((missing_point - start) @ slope / (slope @ slope)) if slope.any() else 0.0
    residual = missing_point - start - offset * slope
    has_indicator = np.linalg.norm(residual) > 1e-9 * np.linalg.norm(stop - start)
    indicator_row = np.where(abs(residual) > 1e-12, residual, 0) if has_indicator else None
    return slope[None], median + offset, indicator_row


def _extract_categorical_block(
    evaluator: ColumnEvaluator, raw_values: "pd.Series[Any]", codes: FloatArray
) -> tuple[FloatArray, float]:
    """Return a categorical feature's matrix rows, and the code of its missing values.

    There is one row per category, and a last row for missing values if the Pipeline accepts them.
    The origin is the point of an unknown category or, if the Pipeline rejects those, the mean.
    """
    present_indices = np.flatnonzero(~np.isnan(codes))
    _, first_indices, counts = np.unique(
        codes[present_indices], return_index=True, return_counts=True
    )
    points = evaluator(raw_values.iloc[present_indices[first_indices]].tolist())
    unknown_value = -1e15 if raw_values.dtype.kind in "iuf" else "\0"
    unknown_point = _try_transform_value(evaluator, unknown_value)
    origin = counts @ points / counts.sum() if unknown_point is None else unknown_point
    # An imputer distinguishes None from NaN, so the column's representation is reused.
    missing_values = raw_values[np.isnan(codes)]
    missing_value = missing_values.iloc[0] if len(missing_values) else np.nan
    missing_point = _try_transform_value(evaluator, missing_value)
    if missing_point is None:
        return points - origin, UNKNOWN_CATEGORY
    return np.vstack([points, missing_point]) - origin, float(len(points))
