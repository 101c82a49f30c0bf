"""Reference rows as samples. A text feature's strings are stored in a metadata column."""

from collections.abc import Sequence
from typing import Any

from knnserve.inference.metadata_columns import ColumnSpec, MetadataColumn, select_columns_by_role
from knnserve.inference.state import ModelState
from knnserve.io.table import Column
from knnserve.utils.arrays import IntArray


def build_text_column(name: str, texts: Sequence[str]) -> MetadataColumn:
    """Return the column that stores the reference rows' `texts` for the text feature `name`."""
    return MetadataColumn.from_column(ColumnSpec(name, "text"), Column(name, texts))


def get_text_columns(state: ModelState) -> dict[str, MetadataColumn]:
    """Return the stored texts of each text feature, by its name."""
    columns = select_columns_by_role(state.metadata_columns, "text")
    return {column.spec.name: column for column in columns}


def get_reference_texts(
    state: ModelState, row_indices: Sequence[int] | IntArray
) -> dict[str, list[str | None]]:
    """Return each text feature's texts in the rows at `row_indices`, with None if missing."""
    return {
        name: [column[index] or None for index in row_indices]
        for name, column in get_text_columns(state).items()
    }


def decode_reference_rows(
    state: ModelState, row_indices: Sequence[int] | IntArray
) -> list[dict[str, Any]]:
    """Return the features of the rows at `row_indices` as JSON samples. A missing number is NaN."""
    samples = state.definition.schema.decode_rows(state.reference_values[row_indices])
    for name, texts in get_reference_texts(state, row_indices).items():
        for sample, text in zip(samples, texts, strict=True):
            sample[name] = text
    return samples
