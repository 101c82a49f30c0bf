"""Conversion of many Python rows to one tensor for each column, which is faster to decode.

Only regular input is converted: every row has the same columns, and every value a type that suits
its feature. Otherwise the functions return None, and the rows must be validated one by one.
"""

from collections.abc import Sequence
from datetime import date
from itertools import chain
from operator import itemgetter
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnserve.io.vector_cells import VectorCells
from knnserve.schema.feature import Feature
from knnserve.schema.schema import Schema
from knnserve.schema.vector import VectorFeature, is_single_vector
from knnserve.utils.arrays import FloatArray
from knnserve.validation.python_input import BUILTIN_SCALAR_TYPES, to_json_type

#: By column name: float64 for a number or a vector, with NaN if missing, and otherwise objects.
Tensors = dict[str, NDArray[Any]]

#: Fewer rows are faster to process one by one.
MIN_TENSOR_ROW_COUNT = 48
#: Columns are extracted from this many rows at a time, which then stay in the CPU's cache.
_CHUNK_ROW_COUNT = 1024

_NUMBER_TYPES = frozenset([float, int, np.float64, np.float32, np.int64, np.int32])


def convert_rows_to_tensors(schema: Schema, X: Any) -> Tensors | None:
    """Convert dicts, rows in feature order or a 2-D array. Dicts may have ignored columns too."""
    is_array = isinstance(X, np.ndarray) and X.ndim == 2
    if not (is_array or isinstance(X, list | tuple)) or len(X) < MIN_TENSOR_ROW_COUNT:
        return None
    if is_array and X.dtype.kind in "fiu" and (tensors := split_number_matrix(schema, X)):
        return tensors
    features = dict(zip(schema.names, schema.features, strict=True))
    chunks: list[Tensors] = []
    for start in range(0, len(X), _CHUNK_ROW_COUNT):
        chunks.append({})
        for name, values in _transpose_rows(schema, X[start : start + _CHUNK_ROW_COUNT]).items():
            if (tensor := _convert_column(features.get(name), values)) is None:
                return None
            chunks[-1][name] = tensor
        if not chunks[-1] or chunks[-1].keys() != chunks[0].keys():
            return None
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def split_number_matrix(schema: Schema, matrix: NDArray[Any]) -> Tensors | None:
    """Return views of `matrix` if its columns are the numeric features, or the only vector."""
    if matrix.shape[1] != schema.width:
        return None
    if is_single_vector(schema.features):
        return {schema.names[0]: matrix}
    return dict(zip(schema.names, matrix.T, strict=True)) if schema.is_numeric else None


def _transpose_rows(schema: Schema, rows: Any) -> dict[str, Sequence[Any]]:
    """Return the values of each column, or no column if the rows are irregular."""
    names = schema.names
    if isinstance(rows, np.ndarray):
        return dict(zip(names, rows.T.tolist(), strict=True)) if rows.shape[1] == len(names) else {}
    row_types = set(map(type, rows))
    if not (row_types == {dict} or row_types <= {list, tuple}) or len(set(map(len, rows))) > 1:
        return {}
    if row_types != {dict}:
        columns = zip(*rows, strict=True)
        return dict(zip(names, columns, strict=True)) if len(rows[0]) == len(names) else {}
    if not {*names} <= rows[0].keys() <= {*names, *schema.ignored_names}:
        return {}
    try:
        return {name: [*map(itemgetter(name), rows)] for name in rows[0]}
    except KeyError:
        return {}


def _convert_column(feature: Feature | None, values: Sequence[Any]) -> NDArray[Any] | None:
    """Return the tensor of `feature`, or of an ignored column if it is None."""
    if isinstance(feature, VectorFeature):
        return _convert_vectors(values, feature.dimension_count)
    is_numeric = feature is not None and feature.is_numeric
    if not _has_supported_types(values, is_numeric=is_numeric):
        values = [*map(to_json_type, values)]
        if not _has_supported_types(values, is_numeric=is_numeric):
            return None
    try:
        return np.fromiter(values, np.float64 if is_numeric else object, len(values))
    except OverflowError:
        return None


def _has_supported_types(values: Sequence[Any], *, is_numeric: bool) -> bool:
    value_types = set(map(type, values)) - {NoneType}
    if is_numeric:
        return value_types <= _NUMBER_TYPES
    return all(issubclass(value_type, date) for value_type in value_types - BUILTIN_SCALAR_TYPES)


def _convert_vectors(values: Sequence[Any], dimension_count: int) -> FloatArray | None:
    vectors = [vector for vector in values if vector is not None]
    # NumPy would convert a boolean among numbers, which is invalid.
    if set(map(type, vectors)) == {list}:
        has_numbers = _NUMBER_TYPES.issuperset(map(type, chain.from_iterable(vectors)))
    else:
        has_numbers = all(type(v) is np.ndarray and v.dtype.kind in "fiu" for v in vectors)
    cells = VectorCells.from_objects(values) if has_numbers else None
    # In a tensor, a vector of NaN would be a missing value instead of an error.
    if cells is None or cells.matrix.shape[1] != dimension_count or np.isnan(cells.matrix).any():
        return None
    return np.where(cells.null_mask[:, None], np.nan, cells.matrix)
