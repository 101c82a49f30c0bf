"""Builders of the table columns that represent response fields in bulk scoring."""

import numpy as np

from knnserve.inference.metadata_columns import MetadataColumn
from knnserve.inference.predictor import Predictor
from knnserve.inference.reference_samples import get_text_columns
from knnserve.responses.dictionary_column import DictionaryColumn
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray

OutputColumn = DictionaryColumn | FloatArray
NamedColumns = list[tuple[str, OutputColumn]]


def scatter_column(column: OutputColumn, mask: BoolArray, fill_code: int = -1) -> OutputColumn:
    """Put the column's values in the rows of `mask`, and null or `fill_code` in the other rows."""
    if mask.all():
        return column
    if isinstance(column, DictionaryColumn):
        codes = np.full(len(mask), fill_code)
        codes[mask] = column.codes
        return DictionaryColumn(column.dictionary, codes)
    numbers = np.full(len(mask), np.nan)
    numbers[mask] = column
    return numbers


def build_target_column(model: Predictor, targets: FloatArray) -> OutputColumn:
    """Convert class indices or regression values to a column, in which NaN becomes null."""
    if not model.classes:
        return targets
    return DictionaryColumn(model.classes, np.nan_to_num(targets, nan=-1).astype(np.int64))


def build_neighbor_columns(
    model: Predictor, prefix: str, indices: IntArray, distances: FloatArray
) -> NamedColumns:
    """Return the output columns for one neighbour per sample, with nulls where its index is -1."""
    state, is_absent = model.state, indices < 0
    # Index 0 is always included, so that the levels have a type even without any neighbour.
    unique_indices, inverse = np.unique(np.append(np.maximum(indices, 0), 0), return_inverse=True)
    codes = np.where(is_absent, -1, inverse[:-1])

    def take_numbers(row_values: FloatArray) -> FloatArray:
        return np.where(is_absent, np.nan, row_values[indices])

    def take_metadata(column: MetadataColumn) -> OutputColumn:
        if column.spec.column_type == "number" and not column.is_integer_valued:
            return take_numbers(column.numeric_values)
        levels = list(map(column.get_value, unique_indices.tolist()))
        is_missing = np.array([level is None for level in levels])
        placeholder = 0 if column.spec.column_type == "number" else ""
        return DictionaryColumn(
            [level or placeholder for level in levels], np.where(is_missing[codes], -1, codes)
        )

    targets = build_target_column(model, take_numbers(state.targets))
    columns: NamedColumns = [
        ("row", DictionaryColumn(state.row_numbers[unique_indices].tolist(), codes)),
        ("distance", np.where(is_absent, np.nan, distances)),
        ("label" if model.classes else "value", targets),
    ]
    if state.id_column is not None:
        columns.append(("id", take_metadata(state.id_column)))
    shown_columns = state.display_columns | get_text_columns(state)
    columns += [(name, take_metadata(column)) for name, column in shown_columns.items()]
    return [(f"{prefix}_{name}", column) for name, column in columns]
