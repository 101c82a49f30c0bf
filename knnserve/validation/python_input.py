"""Conversion of Python dicts, rows, arrays and small frames to samples with JSON types."""

import re
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from itertools import chain
from typing import Any

import numpy as np

from knnserve.errors import SampleError, ValidationIssue, format_value
from knnserve.io.frames import Frame, extract_number_matrix, get_column_names, list_rows
from knnserve.schema.schema import Schema
from knnserve.utils.arrays import FloatArray

#: The type names of pandas' null values. Comparing names avoids importing pandas.
_NULL_TYPES = frozenset(["NAType", "NaTType"])
BUILTIN_SCALAR_TYPES = frozenset([float, int, bool, str, date, datetime, type(None)])
#: Every date has one, and no spelling of a missing value does.
_NONZERO_DIGIT = re.compile("[1-9]")


def to_named_samples(
    names: Sequence[str], X: Any, *, is_single_vector: bool = False
) -> list[Mapping[str, Any]]:
    """Return one mapping per sample. `X` holds mappings, or rows in the order of `names`.

    If `is_single_vector`, the only feature is a vector, and a row may be that vector itself.
    Likewise, a string is a whole row if there is only one feature.
    """
    is_array = isinstance(X, np.ndarray) or (len(names) == 1 and hasattr(X, "tolist"))
    samples = X.tolist() if is_array else X
    if isinstance(samples, Mapping) or hasattr(samples, "to_dict"):
        advice = "Pass one sample as a list of one dict"
        raise create_shape_error(names, f"a {type(samples).__name__}. {advice}")
    if not isinstance(samples, list | tuple):
        raise create_shape_error(names, format_value(samples))
    if is_single_vector:
        samples = [*map(nest_bare_vector, samples)]
    sample_types = set(map(type, samples))
    if sample_types == {dict}:
        return list(samples)
    if sample_types <= {list, tuple} and set(map(len, samples)) == {len(names)}:
        return [dict(zip(names, row, strict=True)) for row in samples]
    return [
        sample if isinstance(sample, Mapping) else _convert_row_to_sample(names, sample)
        for sample in samples
    ]


def extract_feature_matrix(schema: Schema, frame: Frame) -> FloatArray | None:
    """Return the features of `frame` if they are all numbers that need no parsing."""
    is_numeric = schema.is_numeric and not schema.sentinels.has_declared_tokens
    return extract_number_matrix(frame, schema.names) if is_numeric else None


def _is_small_frame(schema: Schema, frame: Frame) -> bool:
    """Return whether `frame` is faster to read by row. Numbers and vectors have cheap columns."""
    has_cheap_columns = schema.is_numeric or schema.input_width > len(schema.names)
    return len(frame) <= (16 if has_cheap_columns else 100)


def list_small_frame_samples(schema: Schema, frame: Frame) -> list[dict[str, Any]] | None:
    """Return the features of each row, or None if `frame` needs the table decoder.

    This fast path exists because accessing one column of a frame takes longer than a prediction.
    """
    # Only the table decoder recognises declared sentinels, such as -999 for a missing value.
    if not _is_small_frame(schema, frame) or schema.sentinels.has_declared_tokens:
        return None
    columns, names = get_column_names(frame), schema.names
    column_indices = dict(zip(columns, range(len(columns)), strict=True))
    if len(column_indices) != len(columns) or not all(map(column_indices.__contains__, names)):
        return None
    rows = list_rows(frame, has_strings=not schema.is_numeric)
    samples = [{name: row[column_indices[name]] for name in names} for row in rows]
    # A missing date may be in another column, under a misspelled name.
    dates = (str(sample[name]) for name in schema.optional_names for sample in samples)
    if len(columns) > len(names) and not all(map(_NONZERO_DIGIT.search, dates)):
        return None
    return samples


def nest_bare_vector(row: Any) -> Any:
    """Return `[row]` if `row` is itself a vector or null, instead of a sample that contains one."""
    if isinstance(row, Mapping):
        return row
    has_one_item = isinstance(row, list | tuple) and len(row) == 1
    is_nested = has_one_item and isinstance(row[0], list | tuple | np.ndarray | None)
    return row if is_nested else [row]


def _convert_row_to_sample(names: Sequence[str], row: Any) -> dict[str, Any]:
    if (
        len(names) == 1
        and not isinstance(row, np.ndarray)
        and isinstance(to_json_type(row), str | None)
    ):
        return {names[0]: row}
    if not isinstance(row, list | tuple | np.ndarray):
        raise create_shape_error(names, f"{format_value(row)} for a sample")
    if len(row) != len(names):
        raise create_shape_error(names, f"a sample of {len(row)} values")
    return dict(zip(names, row, strict=True))


def create_shape_error(names: Sequence[str], actual: str) -> SampleError:
    expected = f"a DataFrame, a list of dicts or an array of shape (samples, {len(names)})"
    return SampleError(
        [ValidationIssue(None, None, "shape", f"expected {expected}, found {actual}")]
    )


def has_builtin_scalars(samples: Sequence[Any]) -> bool:
    """Return whether `samples` are dicts in which `to_json_types` could change only a NaN."""
    if set(map(type, samples)) != {dict}:
        return False
    return BUILTIN_SCALAR_TYPES.issuperset(
        map(type, chain.from_iterable(map(dict.values, samples)))
    )


def to_json_types(sample: Any) -> Any:
    """Apply `to_json_type` to a mapping's values. Other input is left for validation to reject."""
    if not isinstance(sample, Mapping):
        return sample
    return {k: v if type(v) is float and v == v else to_json_type(v) for k, v in sample.items()}


def to_json_type(value: Any) -> Any:
    """Convert NumPy values to Python types, and NaN and pandas' null values to None."""
    if isinstance(value, np.datetime64):
        return str(value)
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple):
        has_numpy_scalars = value and isinstance(value[0], np.generic)
        return [*map(to_json_type, value)] if has_numpy_scalars else list(value)
    scalar = value.item() if isinstance(value, np.generic) else value
    is_null = (
        scalar != scalar if isinstance(scalar, float) else type(scalar).__name__ in _NULL_TYPES
    )
    return None if is_null else scalar
