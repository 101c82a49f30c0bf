"""The choice of decoder for Python input: an array, a DataFrame, or a list of samples."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnserve.errors import SampleError
from knnserve.inference.predictor import Predictor
from knnserve.io.frames import Frame, collect_frame, collect_input, is_frame
from knnserve.schema.schema import Schema
from knnserve.utils.arrays import FloatArray
from knnserve.validation.decoder import check_values, decode_columns
from knnserve.validation.python_input import (
    create_shape_error,
    extract_feature_matrix,
    list_small_frame_samples,
)
from knnserve.validation.python_tensors import convert_rows_to_tensors


def decode_samples(model: Predictor, X: Any) -> FloatArray:
    """Validate `X` and return its encoded values, shape (samples, features)."""
    if isinstance(X, np.ndarray) and X.dtype.kind in "fiu" and model.schema.is_numeric:
        return _decode_matrix(model.schema, X)
    if is_frame(X):
        return _decode_frame(model, collect_frame(X))
    return _decode_rows(model, collect_input(X))


def _decode_matrix(schema: Schema, matrix: NDArray[Any]) -> FloatArray:
    if matrix.shape[1:] != schema.category_counts.shape:
        raise create_shape_error(schema.names, f"shape {matrix.shape}")
    return check_values(schema, matrix)


def _decode_rows(model: Predictor, X: Any) -> FloatArray:
    """Try the column decoder, then pydantic, which accepts more and words the errors."""
    schema = model.schema
    if tensors := convert_rows_to_tensors(schema, X):
        with suppress(SampleError):
            columns = [tensors[name] for name in schema.names]
            return decode_columns(schema, columns, len(X)).validate_values()
    return model.sample_validator.decode_rows(X)


def _decode_frame(model: Predictor, frame: Frame) -> FloatArray:
    """Try the fast paths, then the table decoder, which accepts more and words the errors."""
    schema = model.schema
    with suppress(SampleError):
        if (samples := list_small_frame_samples(schema, frame)) is not None:
            return _decode_rows(model, samples)
        if (matrix := extract_feature_matrix(schema, frame)) is not None:
            return _decode_matrix(schema, matrix)
    from knnserve.validation.csv_input import decode_dataframe

    return decode_dataframe(schema, frame)
