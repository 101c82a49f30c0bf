"""The strings of the text features in validated input, which its encoded values do not contain."""

from collections.abc import Mapping, Sequence
from typing import Any

from knnserve.io import Table, convert_frame_to_table, is_frame
from knnserve.schema.schema import Schema
from knnserve.validation.column_alignment import align_columns, find_feature_columns
from knnserve.validation.python_input import to_named_samples

#: Each text feature's texts, by name. A missing text is blank.
RawTexts = Mapping[str, Sequence[str]]


def extract_sample_texts(schema: Schema, samples: Sequence[Mapping[str, Any]]) -> RawTexts:
    """Return the texts of named samples."""
    return {
        name: [sample[name] if isinstance(sample[name], str) else "" for sample in samples]
        for name in schema.text_names
    }


def extract_table_texts(schema: Schema, table: Table) -> RawTexts:
    """Return the texts of every row of `table`."""
    table = align_columns(schema, table)
    column_indices = dict(zip(schema.names, find_feature_columns(schema, table), strict=True))
    return {name: table.columns[column_indices[name]].to_strings() for name in schema.text_names}


def extract_texts(schema: Schema, X: Any) -> RawTexts:
    """Return the texts of any input of `Model` that `collect_input` has returned."""
    if not schema.text_names:
        return {}
    if is_frame(X):
        return extract_table_texts(schema, convert_frame_to_table(X))
    return extract_sample_texts(schema, to_named_samples(schema.names, X))
