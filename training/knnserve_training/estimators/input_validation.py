"""Validation of scikit-learn's `X` and `y`, and their conversion to a `Dataset`."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.utils import check_array

from knnserve.batch.output_columns import make_unique_names
from knnserve.errors import SampleError
from knnserve.io import ReadOptions, convert_frame_to_table
from knnserve.io.frames import collect_input, is_frame, to_pandas_frame
from knnserve.schema.category_encoder import Scalar
from knnserve.schema.schema import Schema
from knnserve.schema.target import Task
from knnserve.utils.arrays import FloatArray
from knnserve.validation.table_input import decode_table
from knnserve_training.columns import ColumnOptions, build_dataset
from knnserve_training.columns.target import format_label
from knnserve_training.data.dataset import Dataset
from knnserve_training.estimators.sparse_input import densify_matrix


def to_pandas_input(X: Any) -> Any:
    """Convert a frame or a series from Polars or Arrow. Any other input is returned as it is."""
    collected = collect_input(X)
    if is_frame(collected):
        return to_pandas_frame(collected)
    return X if collected is X else pd.Series(collected, name=getattr(X, "name", None) or None)


def convert_records(X: Any, feature_names: Sequence[str] = ()) -> Any:
    """Convert a list of dicts to a DataFrame, with its keys in the order of `feature_names`."""
    if not (isinstance(X, list | tuple) and X and all(isinstance(row, dict) for row in X)):
        return X
    frame = pd.DataFrame(X)
    return frame[list(feature_names)] if set(frame) == set(feature_names) else frame


def to_target_array(y: Any) -> Any:
    """Unwrap a nullable Series without nulls, whose labels scikit-learn would convert to floats."""
    is_nullable = isinstance(y, pd.Series) and hasattr(y.dtype, "numpy_dtype")
    return y.to_numpy() if is_nullable and not y.hasnans else y


def get_feature_names(X: Any, feature_count: int) -> list[str]:
    """Return the column labels of a DataFrame as strings, and otherwise x0, x1 and so on."""
    names = list(map(str, getattr(X, "columns", ())))
    return names or [f"x{index}" for index in range(feature_count)]


def get_target_name(y: Any) -> object:
    return y.columns[0] if isinstance(y, pd.DataFrame) else getattr(y, "name", None)


def to_named_frame(X: Any, names: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame(X).infer_objects().set_axis(list(names), axis=1)


def is_text_sequence(X: Any) -> bool:
    """Return whether `X` is a list, Series or 1-D array of strings, as a text vectoriser takes."""
    is_flat = isinstance(X, list | tuple) or (getattr(X, "ndim", None) == 1 and not issparse(X))
    return is_flat and any(isinstance(element, str) for element in X)


def is_all_numeric(X: Any) -> bool:
    """Return whether the columns are numeric. An array's are, unless it has strings or dates."""
    if isinstance(X, pd.DataFrame):
        return all(dtype.kind in "iuf" for dtype in X.dtypes)
    if not (isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.dtype.kind in "OU")):
        return True
    cell_types = set(map(type, np.asarray(X, object).flat))
    return not any(issubclass(cls, (str, date, type(pd.NA))) for cls in cell_types)


def to_float_array(X: Any) -> NDArray[np.float64]:
    if issparse(X):
        X = densify_matrix(X)
    elif isinstance(X, pd.DataFrame) and any(isinstance(t, pd.SparseDtype) for t in X.dtypes):
        X = X.to_numpy(np.float64)  # `check_array` would convert it to a sparse matrix.
    return np.asarray(check_array(X, dtype=np.float64, order="C", ensure_all_finite="allow-nan"))


def decode_samples(schema: Schema, frame: pd.DataFrame) -> FloatArray:
    """Return the values of `frame`. As in a numeric array, a sample may be entirely missing."""
    decoded = decode_table(schema, convert_frame_to_table(frame))
    is_blank = np.isnan(decoded.values).all(axis=1)
    if not (decoded.accepted_mask | is_blank).all():
        blank_rows = set(np.flatnonzero(is_blank).tolist())
        raise SampleError(i for i in decoded.iterate_issues() if i.row not in blank_rows)
    return decoded.values


def build_dataset_from_xy(
    X: Any,
    y: NDArray[Any],
    task: Task,
    *,
    feature_names: Sequence[str],
    column_options: ColumnOptions,
    target_name: object = None,
) -> Dataset:
    """Return a dataset in which every row of `X` is a sample and every column is a feature.

    `column_options` declares the types of columns. Its target and task are not used.
    """
    (name,) = make_unique_names(
        [target_name if isinstance(target_name, str) else "y"], feature_names
    )
    classes: list[Scalar] = []
    if task == "classification":
        unique_labels, y = np.unique(y, return_inverse=True)
        classes = [
            value if isinstance(value, str | int | float) else str(value)
            for value in unique_labels.tolist()
        ]
    targets = np.array(y, np.float64)
    if is_all_numeric(X) and column_options == ColumnOptions():
        values, row_numbers = to_float_array(X).copy(), np.arange(len(targets))
        dataset = Dataset(
            "table", name, task, "", list(feature_names), {}, values, targets, row_numbers
        )
    else:
        # The table reader would normalise the labels, so it gets a placeholder target instead.
        frame = to_named_frame(X, feature_names).assign(**{name: np.arange(len(targets)) + 0.5})
        column_options = replace(column_options, target=name, task="regression")
        dataset = build_dataset(
            convert_frame_to_table(frame, "table", ReadOptions(as_is=True)), column_options
        )
    return replace(
        dataset,
        task=task,
        task_reason=f"the estimator is for {task}",
        targets=targets,
        classes=classes,
        labels=list(map(format_label, classes)),
        column_names=[*feature_names, name],
    )
