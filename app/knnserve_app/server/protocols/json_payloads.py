"""Decoding of MLflow and KServe V1 JSON payloads, which hold records, rows or columns."""

import json
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from knnserve.errors import SampleError, format_value
from knnserve.schema.schema import Schema
from knnserve.schema.vector import is_single_vector, list_vector_names
from knnserve.utils.arrays import FloatArray
from knnserve.validation.decoder import build_missing_issue, check_values, create_sample_limit_error
from knnserve.validation.json_input import Sample
from knnserve.validation.python_input import nest_bare_vector
from knnserve_app.server.errors import create_bad_request_error
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.protocols.open_inference.request import limit_json_parsing

#: Validation holds the GIL, so it processes this many values at a time.
_VALUES_PER_CHUNK = 20_000


class PositionalSamples:
    """Rows of values with shared column `names`. Slicing converts rows to dictionaries."""

    def __init__(self, names: Sequence[str], rows: Sequence[Any]) -> None:
        for row_index, row in enumerate(rows):
            if not isinstance(row, list | tuple) or len(row) != len(names):
                actual = len(row) if isinstance(row, list) else format_value(row)
                expected = (
                    f"an array of {len(names)} values, starting with {format_value(names[0])}"
                )
                raise create_bad_request_error(
                    f"row {row_index}: expected {expected}, found {actual}"
                )
        self.names, self.rows = tuple(names), rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row_slice: slice) -> list[Sample]:
        return [dict(zip(self.names, row, strict=True)) for row in self.rows[row_slice]]


class DecodedPayload(NamedTuple):
    #: The validated values, of shape (samples, features).
    values: FloatArray
    #: The samples as the client sent them.
    samples: PositionalSamples | list[Sample]
    #: The unvalidated value of the key "parameters", or None.
    parameters: Any


def decode_payload(
    loaded_model: LoadedModel, schema: Schema, body: bytes, payload_keys: Sequence[str]
) -> DecodedPayload:
    """Validate and encode `body`, a JSON object with exactly one of `payload_keys`."""
    max_samples = loaded_model.settings.max_samples
    with limit_json_parsing(
        body, schema, max_samples, keys_per_sample=len(schema.names) + len(schema.ignored_names)
    ):
        payload_key, payload = _parse_payload(body, payload_keys)
        samples = _PAYLOAD_READERS[payload_key](schema, payload[payload_key], max_samples)
    chunk_size = max(1, _VALUES_PER_CHUNK // schema.input_width)
    is_dataframe = payload_key.startswith("dataframe")
    row_slices = (
        slice(start, start + chunk_size) for start in range(0, len(samples) or 1, chunk_size)
    )
    try:
        value_chunks = [
            _decode_chunk(loaded_model, schema, samples, row_slice, is_dataframe=is_dataframe)
            for row_slice in row_slices
        ]
    except SampleError as error:
        raise SampleError(error.problems, len(samples)) from None
    return DecodedPayload(np.concatenate(value_chunks), samples, payload.get("parameters"))


def _parse_payload(body: bytes, payload_keys: Sequence[str]) -> tuple[str, Any]:
    """Return the one key of `payload_keys` that `body` contains, and the parsed object."""
    text = body.removeprefix(BOM_UTF8)
    try:
        # This parser accepts NaN, which MLflow's client sends for a missing value.
        payload = from_json(text)
    except ValueError as error:
        raise create_bad_request_error(f"expected JSON: {error}") from None
    matching_keys = (
        [payload_key for payload_key in payload_keys if payload_key in payload]
        if isinstance(payload, dict)
        else []
    )
    if len(matching_keys) != 1:
        actual_keys = (
            [*map(format_value, matching_keys or [*payload][:3])]
            if isinstance(payload, dict)
            else []
        )
        raise create_bad_request_error(
            f"expected an object with exactly one of the keys {', '.join(payload_keys)}, "
            f"found {', '.join(actual_keys) or format_value(payload)}"
        )
    if payload.get("params"):
        raise create_bad_request_error(
            'expected no "params" key, found one. For probabilities, post the samples to /proba.'
        )
    content = payload[matching_keys[0]]
    objects = content if isinstance(content, list) else [content]
    # Each key has one colon, so surplus colons may indicate keys that the parser merged.
    key_count = len(payload) + sum(len(item) for item in objects if type(item) is dict)
    if text.count(b":") > key_count:
        json.loads(text, object_pairs_hook=_reject_duplicate_keys, parse_int=len, parse_float=len)
    return matching_keys[0], payload


def _reject_duplicate_keys(pairs: Sequence[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        ((name, count),) = Counter(name for name, _ in pairs).most_common(1)
        raise create_bad_request_error(
            f"expected the name {format_value(name)} once, found it {count} times"
        )


def _check_array(content: Any, description: str, max_samples: int) -> list[Any]:
    """Return `content` if it is a list of at most `max_samples` items, or else raise."""
    if not isinstance(content, list):
        raise create_bad_request_error(
            f"expected {description} to be an array, found {format_value(content)}"
        )
    if len(content) > max_samples:
        raise create_sample_limit_error(max_samples)
    return content


def _read_dataframe_records(schema: Schema, content: Any, max_samples: int) -> list[Sample]:
    return _check_array(content, "dataframe_records", max_samples)


def _read_dataframe_split(schema: Schema, content: Any, max_samples: int) -> PositionalSamples:
    """Read the output of pandas' `to_dict(orient="split")`."""
    if not isinstance(content, dict) or "data" not in content or {*content} - _SPLIT_KEYS:
        raise create_bad_request_error(
            'expected dataframe_split to be an object of "data", "columns" and optionally "index", '
            'as returned by to_dict(orient="split"), found '
            + format_value([*content] if isinstance(content, dict) else content)
        )
    columns = content.get("columns") or schema.names
    if not isinstance(columns, list | tuple):
        raise create_bad_request_error(
            f"expected columns to be an array, found {format_value(columns)}"
        )
    names = [*map(str, columns)]
    _reject_duplicate_keys([(name, None) for name in names])
    # A DataFrame created from an array has the column labels 0, 1, 2 and so on.
    column_count = len(names) if is_single_vector(schema.features) else len(schema.names)
    is_unnamed = columns == [*range(column_count)] and {*names} != {*schema.names}
    rows = _check_array(content["data"], "data", max_samples)
    if is_unnamed or not content.get("columns"):
        return _read_rows(schema, rows)
    return PositionalSamples(names, rows)


def _read_rows(schema: Schema, rows: list[Any]) -> PositionalSamples:
    """Read rows in feature order. If the only feature is a vector, a row may be that vector."""
    if is_single_vector(schema.features):
        rows = [*map(nest_bare_vector, rows)]
    return PositionalSamples(schema.names, rows)


def _read_tensor_payload(
    schema: Schema, content: Any, max_samples: int
) -> PositionalSamples | list[Sample]:
    """Read TensorFlow Serving's formats: a list of samples, or a column for each feature."""
    if isinstance(content, dict):
        return (
            _read_columns(schema, content, max_samples)
            if _has_columns(schema, content)
            else [content]
        )
    if not isinstance(content, list):
        raise create_bad_request_error(
            f"expected the samples in an array, found {format_value(content)}"
        )
    first_item = content[0] if content else []
    if not isinstance(first_item, list | dict):
        # A flat array has one value for each sample, or is one sample, which may be one vector.
        is_bare_vector = is_single_vector(schema.features) and first_item is not None
        is_column = len(schema.names) == 1 and not is_bare_vector
        content = [[value] for value in content] if is_column else [content]
    samples = _check_array(content, "the samples", max_samples)
    if not isinstance(first_item, dict):
        return _read_rows(schema, samples)
    if not _has_columns(schema, first_item):
        return samples
    # KServe's built-in servers convert each instance to a DataFrame, so clients wrap every value
    # in an array.
    frames, samples = samples, []
    for frame in frames:
        samples += (
            _read_columns(schema, frame, max_samples)[:] if _has_columns(schema, frame) else [frame]
        )
        _check_array(samples, "the samples", max_samples)
    return samples


def _has_columns(schema: Schema, content: Any) -> bool:
    """Return whether `content` is a non-empty object of arrays, none of which is one vector."""
    return (
        isinstance(content, dict)
        and {*map(type, content.values())} == {list}
        and all(
            isinstance(value, list | None)
            for name in list_vector_names(schema.features)
            for value in content.get(name, ())
        )
    )


def _read_columns(
    schema: Schema, columns: dict[str, list[Any]], max_samples: int
) -> PositionalSamples:
    """Transpose `columns` into rows. A single 2-D array with a non-feature name is a matrix."""
    name, first_column = next(iter(columns.items()))
    _check_array(first_column, name, max_samples)
    if (
        len(columns) == 1
        and name not in schema.names
        and first_column
        and isinstance(first_column[0], list)
    ):
        return _read_rows(schema, first_column)
    for other_name, values in columns.items():
        if len(values) != len(first_column):
            expected = f"{len(first_column)} values as in {format_value(name)}"
            raise create_bad_request_error(
                f"column {format_value(other_name)}: expected {expected}, found {len(values)}"
            )
    vector_names = list_vector_names(schema.features)
    flat_columns = [
        values
        if name in vector_names
        else [value[0] if type(value) is list and len(value) == 1 else value for value in values]
        for name, values in columns.items()
    ]
    return PositionalSamples([*columns], [*zip(*flat_columns, strict=True)])


_SPLIT_KEYS = {"columns", "data", "index"}
_PAYLOAD_READERS: dict[str, Any] = {
    "dataframe_split": _read_dataframe_split,
    "dataframe_records": _read_dataframe_records,
    "instances": _read_tensor_payload,
    "inputs": _read_tensor_payload,
}
PAYLOAD_KEYS = [*_PAYLOAD_READERS]


def _decode_chunk(
    loaded_model: LoadedModel,
    schema: Schema,
    samples: PositionalSamples | list[Sample],
    row_slice: slice,
    *,
    is_dataframe: bool,
) -> FloatArray:
    """Validate and encode `samples[row_slice]`. Errors use request-level row indices."""
    if (
        schema.is_numeric
        and (values := _decode_numeric_samples(schema, samples, row_slice)) is not None
    ):
        return check_values(schema, values, row_slice.start)
    named_samples = samples[row_slice]
    if is_dataframe:
        named_samples = _drop_extra_columns(schema, named_samples)
    try:
        values = loaded_model.model.sample_validator.decode_mappings(named_samples)
        _check_required_dates(schema, named_samples)
        return values
    except SampleError as error:
        shifted_issues = (
            replace(issue, row=(issue.row or 0) + row_slice.start) for issue in error.problems
        )
        raise SampleError(shifted_issues) from None


def _check_required_dates(schema: Schema, samples: list[Sample]) -> None:
    """Raise `SampleError` if a sample lacks a date that `schema` requires.

    The model's sample validator does not check this, because it treats such dates as optional.
    """
    error = SampleError(
        build_missing_issue(feature, row)
        for feature in schema.features
        if feature.is_optional and feature.name not in schema.optional_names
        for row, sample in enumerate(samples)
        if feature.name not in sample
    )
    if error.problems:
        raise error


def _decode_numeric_samples(
    schema: Schema, samples: PositionalSamples | list[Sample], row_slice: slice
) -> FloatArray | None:
    """Return the values if each sample has only a number or null per feature, or else None."""
    names = schema.names
    with suppress(KeyError, TypeError, OverflowError):
        if isinstance(samples, PositionalSamples) and samples.names == names:
            values = [*chain.from_iterable(samples.rows[row_slice])]
        else:
            named_samples = samples[row_slice]
            values = [sample[name] for sample in named_samples for name in names]
            if sum(map(len, named_samples)) > len(values):
                return None
        if {*map(type, values)} <= {int, float, type(None)}:
            return np.array(values, np.float64).reshape(-1, len(names))
    return None


def _drop_extra_columns(schema: Schema, samples: list[Sample]) -> list[Sample]:
    """Drop the non-feature columns of each sample that has all required features.

    Other samples are unchanged, so that validation can report a misspelled feature name.
    """
    features = {*schema.names}
    required = features - schema.optional_names
    return [
        {name: sample[name] for name in features & sample.keys()}
        if isinstance(sample, dict) and sample.keys() >= required and not sample.keys() <= features
        else sample
        for sample in samples
    ]
