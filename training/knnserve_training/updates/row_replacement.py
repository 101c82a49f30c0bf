"""Matching a table's rows to reference rows by ID, for `add --replace` and `retrain --replace`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from knnserve.batch.reference_table import decode_reference_columns
from knnserve.errors import TableError, format_option, format_value
from knnserve.inference.metadata_columns import MetadataColumn
from knnserve.inference.row_ids import ROW_ID_SPEC, RowIds
from knnserve.inference.state import ModelState
from knnserve.io import Column, Table, convert_frame_to_table
from knnserve.io.output_escaping import EXPORTED_ID_COLUMN
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve.utils.text_normalization import MISSING_TOKENS, find_name_indices, normalize_text
from knnserve.validation.column_alignment import align_columns
from knnserve_training.updates.new_rows import NewRows
from knnserve_training.updates.row_merging import extend_codes, take_reference_rows

_NO_ROW = -1


class Replacement(NamedTuple):
    """The rows of a table that are new or differ from the reference row with their ID."""

    new_rows: NewRows
    #: For each of `new_rows`, the number of the row that it replaces, or else an unused number.
    row_numbers: IntArray
    #: Shape (reference rows,): the rows that `new_rows` replace.
    replaced_mask: BoolArray
    #: The number of the table's labelled rows that equal their reference row.
    unchanged_count: int = 0


def complete_table(state: ModelState, table: Table) -> Table:
    """Return `table` with each column that it lacks copied from the rows that it replaces.

    A table of only IDs and labels therefore relabels rows.
    """
    schema = state.definition.schema
    table = align_columns(schema, table)
    reference_indices = _match_rows(state, table)
    is_new = reference_indices == _NO_ROW
    columns = decode_reference_columns(take_reference_rows(state, np.maximum(reference_indices, 0)))
    del columns[state.definition.target.name]
    absent_names = [name for name in columns if not find_name_indices(name, table.column_names)]
    required_names = set(schema.names) - set(schema.optional_names)
    if is_new.any() and (names := [name for name in absent_names if name in required_names]):
        raise TableError(
            f"{table.format_location(int(is_new.argmax()))}: expected the ID of a reference row, "
            f"since the table has no column {format_value(names[0])}, found another ID "
            f"({int(is_new.sum()):,} in total). Correct the IDs, or supply every feature."
        )
    frame = pd.DataFrame({name: pd.Series(columns[name], dtype=object) for name in absent_names})
    frame.loc[is_new[: len(frame)]] = None
    return replace(table, columns=[*table.columns, *convert_frame_to_table(frame).columns])


def plan_replacement(
    state: ModelState, new_rows: NewRows, next_row_number: int, *, by_id: bool
) -> Replacement:
    """Match `new_rows` to the rows of `state`. Unless `by_id` is true, every row is new."""
    row_numbers = next_row_number + new_rows.row_indices
    replaced_mask = np.zeros(len(state.row_numbers), bool)
    if not by_id:
        return Replacement(new_rows, row_numbers, replaced_mask)
    reference_indices = _match_rows(state, new_rows.table)[new_rows.row_indices]
    is_matched = reference_indices != _NO_ROW
    _check_unique_matches(new_rows, reference_indices)
    matched = extend_codes(take_reference_rows(state, np.maximum(reference_indices, 0)), new_rows)
    new_rows = _copy_generated_ids(new_rows, matched, is_matched)
    is_changed = ~is_matched | _find_changed_rows(matched, new_rows)
    replaced_mask[reference_indices[is_matched & is_changed]] = True
    return Replacement(
        new_rows.take_rows(np.flatnonzero(is_changed)),
        np.where(is_matched, matched.row_numbers, row_numbers)[is_changed],
        replaced_mask,
        int((~is_changed).sum()),
    )


def _match_rows(state: ModelState, table: Table) -> IntArray:
    """Return the index of the reference row with each table row's ID, or `_NO_ROW`."""
    row_ids = RowIds.from_state(state)
    names = [name for name in (row_ids.id_column_name, EXPORTED_ID_COLUMN) if name]
    columns = [
        table.columns[index]
        for name in names
        for index in find_name_indices(name, table.column_names)
    ]
    if not columns:
        cause = "" if row_ids.id_column_name else " The model has no ID column with unique values."
        raise TableError(
            f"{format_option('replace', True)}: expected a column {format_value(names[0])} with "
            f"the ID of each row to replace, found none in {table.name}.{cause} "
            "`knnserve export` writes the rows with their IDs."
        )
    indices_by_id = {row_id: index for index, row_id in enumerate(row_ids.to_list())}
    indices = np.full(len(table), _NO_ROW)
    for row_index, cells in enumerate(zip(*(c.to_strings() for c in columns), strict=True)):
        row_id = next((id_ for id_ in map(normalize_text, cells) if id_ not in MISSING_TOKENS), "")
        indices[row_index] = indices_by_id.get(row_id, _NO_ROW)
        # A new row can have a new value of the ID column, but only knnserve assigns other IDs.
        if row_id and row_id not in indices_by_id and not row_ids.id_column_name:
            raise TableError(
                f"{table.format_location(row_index, EXPORTED_ID_COLUMN)}: expected the ID of a "
                f"reference row, found {format_value(row_id)}. Leave the cell empty to add a row."
            )
    return indices


def _check_unique_matches(new_rows: NewRows, reference_indices: IntArray) -> None:
    is_repeated = pd.Index(reference_indices).duplicated() & (reference_indices != _NO_ROW)
    if is_repeated.any():
        first, second, *_ = new_rows.row_indices[
            reference_indices == reference_indices[is_repeated.argmax()]
        ].tolist()
        raise TableError(
            f"{new_rows.table.format_location(second)}: expected each ID once, found the same ID "
            f"as at {new_rows.table.format_location(first)}. Remove one of the rows."
        )


def _copy_generated_ids(new_rows: NewRows, matched: ModelState, is_matched: BoolArray) -> NewRows:
    """Give each of `new_rows` the generated ID, if any, of its row in `matched`."""
    columns = list(new_rows.metadata_columns)
    for index, column in enumerate(matched.metadata_columns):
        if column.spec == ROW_ID_SPEC:
            ids = np.where(is_matched, list(column), "").tolist()
            columns[index] = MetadataColumn.from_column(ROW_ID_SPEC, Column("", ids))
    return replace(new_rows, metadata_columns=tuple(columns))


def _find_changed_rows(matched: ModelState, new_rows: NewRows) -> BoolArray:
    """Return a mask of the `new_rows` that differ from the row of `matched` at the same index."""
    is_changed = _find_differences(matched.reference_values, new_rows.values).any(axis=1)
    is_changed |= matched.targets != new_rows.targets
    for old, new in zip(matched.metadata_columns, new_rows.metadata_columns, strict=True):
        if old.spec.column_type == "text":
            is_changed |= np.array(list(old), object) != np.array(list(new), object)
        else:
            is_changed |= _find_differences(old.numeric_values, new.numeric_values)
    return np.asarray(is_changed)


def _find_differences(first: FloatArray, second: FloatArray) -> BoolArray:
    return np.asarray((first != second) & ~(np.isnan(first) & np.isnan(second)))
