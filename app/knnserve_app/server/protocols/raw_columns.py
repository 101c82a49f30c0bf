"""A second pass over a validated request body, for values that the first pass discards.

The prediction log needs ignored columns, such as an ID, texts and unknown categories. An
explanation needs texts. A filter may need columns that are not features. Parsing twice keeps
that cost out of all other requests.
"""

import json
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic_core import from_json

from knnserve.errors import SampleError
from knnserve.filtering.filters import (
    NeighborFilter,
    extract_sample_filter_values,
    extract_table_filter_values,
)
from knnserve.schema.schema import Schema
from knnserve.utils.arrays import FloatArray
from knnserve.utils.text_normalization import find_name_indices
from knnserve.validation.column_alignment import align_columns, find_feature_columns
from knnserve.validation.json_input import RejectedSamples, Sample
from knnserve_app.server.errors import to_request_error
from knnserve_app.server.http.request_context import RequestContext


def read_raw_json_samples(body: bytes) -> list[Sample]:
    """Return the samples in a JSON `body` that contains one sample or an array of samples."""
    payload = from_json(body.removeprefix(BOM_UTF8))
    return payload if isinstance(payload, list) else [payload]


def read_raw_csv_samples(schema: Schema, body: bytes, charset: str | None) -> list[Sample]:
    """Return each CSV row's ignored columns, texts and features that accept unknown categories."""
    from knnserve.validation.csv_input import stream_csv_body

    samples = []
    for chunk in stream_csv_body(schema, body, charset):
        table = align_columns(schema, chunk)
        pairs = zip(schema.features, find_feature_columns(schema, table), strict=True)
        column_indices = {
            feature.name: index
            for feature, index in pairs
            if feature.accepts_unknown_categories or feature.name in schema.text_names
        }
        column_indices |= {
            name: index
            for name in schema.ignored_columns
            for index in find_name_indices(name, table.column_names)[:1]
        }
        columns = {
            name: table.columns[index].to_strings() for name, index in column_indices.items()
        }
        samples += convert_columns_to_samples(columns, len(table))
    return samples


def convert_columns_to_samples(
    columns: Mapping[str, Sequence[Any]], sample_count: int
) -> list[Sample]:
    """Transpose `columns` into one dictionary per sample."""
    return [
        {name: values[row_index] for name, values in columns.items()}
        for row_index in range(sample_count)
    ]


def read_filter_values(
    context: RequestContext, row_filter: NeighborFilter, body: bytes, rejected: RejectedSamples
) -> FloatArray | None:
    """Return the values in the non-feature columns of `row_filter`, or None if it has none.

    The shape is (samples, columns), without the samples in `rejected`.
    """
    if not row_filter.non_feature_columns:
        return None
    if context.is_csv:
        from knnserve.validation.csv_input import stream_csv_body

        schema = context.loaded_model.model.schema
        chunks = stream_csv_body(schema, body, context.charset)
        value_chunks = [
            extract_table_filter_values(row_filter, align_columns(schema, chunk))
            for chunk in chunks
        ]
        return np.delete(np.concatenate(value_chunks), [*rejected], axis=0)
    payload = json.loads(body)
    is_array = isinstance(payload, list)
    empty_sample = dict.fromkeys(column.name for column in row_filter.non_feature_columns)
    samples = [
        empty_sample if row_index in rejected else sample
        for row_index, sample in enumerate(payload if is_array else [payload])
    ]
    try:
        return np.delete(extract_sample_filter_values(row_filter, samples), [*rejected], axis=0)
    except SampleError as error:
        raise to_request_error(error, is_array=is_array) from None
