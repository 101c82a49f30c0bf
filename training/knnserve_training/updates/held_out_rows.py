"""The test rows that a model trained with `all_rows=False` stores for retraining only."""

from collections.abc import Collection
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import pandas as pd

from knnserve.inference.held_out_rows import HeldOutRows
from knnserve.inference.row_ids import RowIds
from knnserve.inference.state import ModelState
from knnserve.io import ReadOptions, convert_frame_to_table
from knnserve.schema.categorical import CategoricalFeature
from knnserve_training.updates.new_rows import read_new_rows
from knnserve_training.updates.row_merging import append_rows, extend_codes


def restore_held_out_rows(state: ModelState) -> ModelState:
    """Return `state` with its held-out rows as reference rows, except any that were added again."""
    record = state.update_history.training_record
    if record is None or not record.held_out_rows:
        return state
    if (row_ids := RowIds.from_state(state)).id_column_name:
        added_indices = np.flatnonzero(state.row_numbers >= record.first_added_row_number)
        added_ids = {row_ids[index] for index in added_indices.tolist()}
        state, _ = drop_held_out_rows(state, added_ids, ())
    rows = HeldOutRows.from_state(state)
    if not rows.row_numbers:
        return state
    frame = pd.DataFrame(
        {name: pd.Series(rows.columns[name], dtype=object) for name in rows.columns}
    )
    table = convert_frame_to_table(frame, "the test rows", ReadOptions(as_is=True))
    new_rows = read_new_rows(state, table)
    row_numbers = np.array(rows.row_numbers)[new_rows.row_indices]
    return append_rows(extend_codes(state, new_rows), new_rows, row_numbers)


def drop_held_out_rows(
    state: ModelState, ids: Collection[str], row_numbers: Collection[int]
) -> tuple[ModelState, dict[int, str | None]]:
    """Return `state` without the held-out rows that have one of `ids` or `row_numbers`.

    Also returns the ID, or None, of each dropped row by its row number.
    """
    rows, id_column = HeldOutRows.from_state(state), state.id_column
    row_ids = rows.columns.get("" if id_column is None else id_column.spec.name)
    dropped_ids = {
        row_number: row_id
        for row_number, row_id in zip_longest(rows.row_numbers, row_ids or ())
        if row_id in ids or row_number in row_numbers
    }
    return _drop_rows(state, rows, dropped_ids), dropped_ids


def erase_removed_categories(previous_state: ModelState, state: ModelState) -> ModelState:
    """Drop the held-out rows that have a class or category which `state` no longer has."""
    rows = HeldOutRows.from_state(state)
    previous, current = previous_state.definition, state.definition
    removed_values = {current.target.name: {*previous.target.classes} - {*current.target.classes}}
    for old, new in zip(previous.features, current.features, strict=True):
        if isinstance(old, CategoricalFeature) and isinstance(new, CategoricalFeature):
            removed_values[old.name] = {*old.categories} - {*new.categories}
    row_numbers = {
        row_number
        for name, values in removed_values.items()
        for row_number, cell in zip(rows.row_numbers, rows.columns.get(name, ()), strict=True)
        if cell in values
    }
    return _drop_rows(state, rows, row_numbers)


def _drop_rows(state: ModelState, rows: HeldOutRows, row_numbers: Collection[int]) -> ModelState:
    """Return `state`, whose held-out rows are `rows`, without those that have `row_numbers`."""
    record = state.update_history.training_record
    if record is None or not row_numbers:
        return state
    indices = [index for index, number in enumerate(rows.row_numbers) if number not in row_numbers]
    record = replace(record, held_out_rows=rows.take_rows(indices).to_json())
    return replace(state, update_history=replace(state.update_history, training_record=record))
