"""Factories for the scikit-learn transformers that `Transform.to_sklearn` returns.

scikit-learn and pandas are imported inside the functions, because inference needs neither.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from knnserve.transforms.date_kernel import (
    COMPONENT_CYCLE_COSINE,
    COMPONENT_CYCLE_INDEX,
    COMPONENT_RECENCY,
)
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray


def make_function_transformer(function: Any, **keyword_arguments: Any) -> Any:
    """Return a FunctionTransformer that computes `function(X, **keyword_arguments)`."""
    from sklearn.preprocessing import FunctionTransformer

    return FunctionTransformer(function, kw_args=keyword_arguments)


def make_column_selector(column_indices: IntArray) -> Any:
    """Return a FunctionTransformer that computes `X[:, column_indices]`."""
    return make_function_transformer(np.take, indices=column_indices.astype(np.int64), axis=1)


def make_ordered_column_transformer(
    transformers: Sequence[tuple[str, Any, Any]], sort_keys: IntArray
) -> Any:
    """Return a ColumnTransformer whose output columns are stably sorted by `sort_keys`.

    `transformers` has (name, transformer, columns) tuples. Those without columns are omitted.
    """
    from sklearn.compose import ColumnTransformer
    from sklearn.pipeline import Pipeline

    column_transformer = ColumnTransformer([entry for entry in transformers if len(entry[2])])
    if (np.diff(sort_keys) >= 0).all():
        return column_transformer
    order = np.argsort(sort_keys, kind="stable")
    return Pipeline([("columns", column_transformer), ("order", make_column_selector(order))])


def make_range_normalizer(ranges: Sequence[range], width: int) -> Any:
    """Return a fitted transformer that L2-normalises each of the column `ranges`. NaN becomes 0."""
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import Normalizer

    normalized_columns = [column for columns in ranges for column in columns]
    unchanged_columns = np.setdiff1d(np.arange(width), normalized_columns)
    normalizer = make_pipeline(make_function_transformer(np.nan_to_num), Normalizer())
    transformers = [
        ("kept", "passthrough", unchanged_columns),
        *[(f"x{columns.start}", normalizer, np.array(columns)) for columns in ranges],
    ]
    source_columns = np.append(unchanged_columns, normalized_columns)
    return make_ordered_column_transformer(transformers, source_columns).fit(np.zeros((1, width)))


def make_fitted_scaler(center: FloatArray, scale: FloatArray) -> Any:
    """Return a fitted StandardScaler that computes `(X - center) / scale`."""
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler()
    scaler.mean_ = center
    scaler.scale_ = scale
    scaler.var_ = scale**2
    scaler.n_features_in_ = len(center)
    scaler.n_samples_seen_ = 1
    return scaler


def make_one_hot_encoder(category_counts: IntArray, *, sparse: bool) -> Any:
    """Return an unfitted OneHotEncoder for category codes. An unknown code encodes as zeros."""
    from sklearn.preprocessing import OneHotEncoder

    codes = [np.arange(float(category_count)) for category_count in category_counts]
    return OneHotEncoder(categories=codes, sparse_output=sparse, handle_unknown="ignore")


def make_date_component_union(
    *,
    component_types: IntArray,
    column_indices: IntArray,
    tick_seconds: FloatArray,
    periods: FloatArray,
    origins: FloatArray,
    upper_bounds: FloatArray,
) -> Any:
    """Return a FeatureUnion equivalent to the `DateComponents` step with these fields."""
    import pandas as pd
    from sklearn.pipeline import FeatureUnion, make_pipeline

    tick_seconds, periods, origins, upper_bounds = np.array(
        [tick_seconds, periods, origins, upper_bounds], np.float64
    )

    def make_phase_steps(mask: BoolArray) -> list[Any]:
        # A FunctionTransformer passes arguments by keyword, which NumPy's `subtract` and `mod` do
        # not accept for an operand. The DataFrame methods do.
        return [
            make_column_selector(column_indices[mask]),
            make_fitted_scaler(np.zeros(mask.sum()), tick_seconds[mask]),
            make_function_transformer(np.floor),
            make_function_transformer(pd.DataFrame),
            make_function_transformer(pd.DataFrame.sub, other=origins[mask]),
            make_function_transformer(pd.DataFrame.mod, other=periods[mask]),
            make_function_transformer(np.asarray),
        ]

    is_acyclic = component_types <= COMPONENT_RECENCY
    is_cycle_index = component_types == COMPONENT_CYCLE_INDEX
    is_cycle_cosine = component_types == COMPONENT_CYCLE_COSINE
    fill_values = np.where(component_types == COMPONENT_RECENCY, upper_bounds, np.nan)
    acyclic_pipeline = make_pipeline(
        make_column_selector(column_indices[is_acyclic]),
        make_function_transformer(np.nan_to_num, nan=fill_values[is_acyclic]),
        make_function_transformer(np.clip, a_min=None, a_max=upper_bounds[is_acyclic]),
    )
    index_pipeline = make_pipeline(
        *make_phase_steps(is_cycle_index), make_function_transformer(np.floor)
    )
    cosine_pipeline = make_pipeline(
        *make_phase_steps(is_cycle_cosine),
        make_fitted_scaler(np.zeros(is_cycle_cosine.sum()), periods[is_cycle_cosine] / (2 * np.pi)),
        make_function_transformer(np.cos),
    )
    branches = [
        ("columns", acyclic_pipeline, is_acyclic),
        ("cycle_indices", index_pipeline, is_cycle_index),
        ("cycle_cosines", cosine_pipeline, is_cycle_cosine),
    ]
    return FeatureUnion([(name, pipeline) for name, pipeline, mask in branches if mask.any()])
