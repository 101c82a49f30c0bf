"""The rows to retrain on: the model's own, with a row store's changes and a table's rows."""

import os
from dataclasses import dataclass, replace

import numpy as np

from knnserve.card import RowStoreRevision
from knnserve.errors import TableError, format_value
from knnserve.inference.metadata_columns import MetadataColumn
from knnserve.inference.row_ids import ROW_ID_SPEC, RowIds
from knnserve.inference.state import ModelState
from knnserve.io import Column, Table
from knnserve.model import Model
from knnserve.provenance import get_absorbed_revision, get_next_row_number
from knnserve.rows.category_remapping import replace_categories
from knnserve.schema.categorical import CategoricalFeature
from knnserve_training.building.model_state import refit_features
from knnserve_training.updates.collapse_check import check_collapsed_features
from knnserve_training.updates.held_out_rows import restore_held_out_rows
from knnserve_training.updates.new_rows import read_new_rows
from knnserve_training.updates.row_addition import check_new_rows
from knnserve_training.updates.row_merging import append_rows, extend_codes, take_reference_rows
from knnserve_training.updates.row_replacement import complete_table, plan_replacement


@dataclass(frozen=True)
class RetrainingRows:
    """The rows to retrain on. Of `state`, only the definition and the rows are up to date."""

    state: ModelState
    next_row_number: int
    #: The row store whose changes the rows include, from this or an earlier retraining.
    row_store: RowStoreRevision | None
    #: Whether a row was written or deleted, and whether the row store wrote one.
    is_changed: bool = False
    has_stored_rows: bool = False


def collect_model_rows(model: Model) -> RetrainingRows:
    """Return the rows that `model` was trained on, as `add` and `remove` have changed them."""
    return RetrainingRows(
        restore_held_out_rows(model.state),
        get_next_row_number(model.card),
        model.card["provenance"]["row_store"],
    )


def apply_row_store(
    rows: RetrainingRows, model: Model, url: str | os.PathLike[str]
) -> RetrainingRows:
    """Return `rows`, which are those of `model`, with the changes in the row store at `url`."""
    from knnserve.row_store.replay import replay_row_store

    if rows.state is not model.state:
        lineage, model = model.lineage, Model(rows.state, model.card)
        model.lineage = lineage
    replayed = replay_row_store(model, url)
    store_id, revision = replayed.position
    # A store that was restored from a backup can be behind the model.
    revision = max(revision, get_absorbed_revision(model.card, store_id))
    rows = replace(rows, row_store={"id": store_id, "revision": revision})
    if not replayed.change_count:
        return rows
    state = _store_generated_ids(replayed.state, replayed.row_ids, RowIds.from_state(rows.state))
    return replace(
        rows,
        state=refit_features(_sort_categories(state)),
        next_row_number=max(rows.next_row_number, int(state.row_numbers.max()) + 1),
        is_changed=True,
        has_stored_rows=replayed.written_row_count > 0,
    )


def apply_table(
    rows: RetrainingRows, model: Model, table: Table, *, replace_by_id: bool, force: bool
) -> RetrainingRows:
    """Return `rows` and the labelled rows of `table`, which are checked as by `add` to `model`."""
    if replace_by_id:
        table = complete_table(rows.state, table)
    new_rows = read_new_rows(rows.state, table)
    if not len(new_rows.targets):
        raise TableError(
            f"{table.name}: expected a row with a value for {format_value(model.target.name)}, "
            "found none."
        )
    replacement = plan_replacement(rows.state, new_rows, rows.next_row_number, by_id=replace_by_id)
    new_rows = replacement.new_rows
    if not len(new_rows.targets):
        return rows
    state = take_reference_rows(rows.state, np.flatnonzero(~replacement.replaced_mask))
    state = extend_codes(state, new_rows)
    check_new_rows(model, state, new_rows, force=force)
    if not force:
        check_collapsed_features(model, new_rows, int(replacement.replaced_mask.sum()))
    return replace(
        rows,
        state=refit_features(append_rows(state, new_rows, replacement.row_numbers)),
        next_row_number=rows.next_row_number + len(table),
        is_changed=True,
    )


def _store_generated_ids(state: ModelState, row_ids: list[str], previous_ids: RowIds) -> ModelState:
    """Return `state` with a column of the `row_ids` that are neither in its ID column nor numbers.

    The column also records that the ID column does not identify rows, even if deletions have made
    its values unique.
    """
    if previous_ids.id_column_name:
        return state
    generated_ids = ["" if previous_ids.is_row_number(row_id) else row_id for row_id in row_ids]
    columns = [column for column in state.metadata_columns if column.spec != ROW_ID_SPEC]
    if any(generated_ids) or state.id_column is not None:
        columns.append(MetadataColumn.from_column(ROW_ID_SPEC, Column("", generated_ids)))
    return replace(state, metadata_columns=tuple(columns))


def _sort_categories(state: ModelState) -> ModelState:
    """Return `state` with sorted categories. A row store's new categories follow the others."""
    features = [
        replace(feature, categories=tuple(sorted(feature.categories)))
        if isinstance(feature, CategoricalFeature)
        else feature
        for feature in state.definition.features
    ]
    return replace_categories(state, features)
