"""Removal of reference rows from a model, so that its file contains none of their values."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from knnserve.card import Card
from knnserve.errors import KnnserveError, ModelFileError, format_option, format_suggestion
from knnserve.inference.metadata_columns import select_columns_by_role
from knnserve.inference.state import MIN_ROWS, ModelState
from knnserve.io.table import format_cell
from knnserve.model import Model
from knnserve.rows.definition import limit_neighbor_counts
from knnserve.utils.arrays import BoolArray, FloatArray
from knnserve.utils.text_normalization import MISSING_TOKENS, normalize_category, normalize_text
from knnserve_training.building.model_state import refit_features
from knnserve_training.calibration.residual_model import refit_residual_model
from knnserve_training.card import format_quoted_list
from knnserve_training.updates.data_erasure import (
    erase_unused_ngrams,
    erase_values_from_embedding,
    find_removed_strings,
    redact_card_notes,
)
from knnserve_training.updates.held_out_rows import drop_held_out_rows, erase_removed_categories
from knnserve_training.updates.history import drop_row_notes, get_fitted_mask, revert_additions
from knnserve_training.updates.model_version import (
    Updated,
    build_updated_card,
    build_updated_model,
    get_updatable_state,
)
from knnserve_training.updates.recalibration import retract_calibration
from knnserve_training.updates.retraining import count_training_rows, format_retraining_notes
from knnserve_training.updates.row_merging import drop_empty_classes, take_reference_rows

_INCOMPLETE_UNLEARNING_NOTE = (
    "The model file no longer contains the removed rows' values or IDs, but the embedding, the "
    "calibration and the test metrics still reflect them. Run `knnserve retrain` to remove "
    "their influence."
)


def remove_rows(model: Model, ids: Iterable[object], row_numbers: Iterable[int]) -> Updated:
    """Return a new version of `model` without the rows that have these `ids` or `row_numbers`.

    The remaining rows keep their row numbers, and the removed numbers are never reused.
    """
    previous_state = get_updatable_state(model)
    normalized_ids = [normalize_text(format_cell(row_id)) for row_id in ids]
    row_numbers = list(row_numbers)
    previous_state, held_out_ids = drop_held_out_rows(
        previous_state, set(normalized_ids), set(row_numbers)
    )
    removed_mask = _match_ids(model, normalized_ids, set(held_out_ids.values()))
    removed_mask |= _match_row_numbers(
        previous_state, [number for number in row_numbers if number not in held_out_ids]
    )
    removed_numbers = {*previous_state.row_numbers[removed_mask].tolist(), *held_out_ids}
    remaining_indices = np.flatnonzero(~removed_mask)
    if not removed_numbers:
        raise KnnserveError(
            "expected the rows to remove, found none. "
            f"Pass {format_option('id')} or {format_option('row')}."
        )
    remaining_targets = previous_state.targets[remaining_indices]
    if len(remaining_targets) < MIN_ROWS or not np.ptp(remaining_targets):
        raise KnnserveError(
            f"expected at least {MIN_ROWS} rows and 2 distinct targets to remain, found "
            f"{len(remaining_targets):,} and {len(np.unique(remaining_targets)):,}. Remove fewer "
            "rows, or delete the model and retrain when more rows are available."
        )
    previous_state = retract_calibration(previous_state, removed_mask)
    state = take_reference_rows(previous_state, remaining_indices)
    state = limit_neighbor_counts(state, len(remaining_indices))
    state, resolved_reasons = revert_additions(erase_unused_ngrams(refit_features(state)))
    fitted_mask = removed_mask & get_fitted_mask(previous_state)
    state = _drop_empty_classes(state, model.card, previous_state.targets[fitted_mask])
    state = erase_removed_categories(previous_state, state)
    embedding = state.embedding
    if fitted_mask.any():
        # The replacement values may come from any remaining row.
        embedding = erase_values_from_embedding(
            state, previous_state.reference_values[removed_mask]
        )
        state = replace(
            state,
            residual_model=refit_residual_model(state),
            update_history=replace(state.update_history, first_unfitted_row_number=None),
        )
    is_stale = embedding is not state.embedding
    state = replace(state, embedding=embedding)
    state, card = build_updated_card(model.card, state, resolved_reasons=resolved_reasons)
    redact_card_notes(card, find_removed_strings(previous_state, state, removed_mask))
    state, card = drop_row_notes(state, card, removed_numbers)
    points = np.empty((0, 0)) if is_stale else model.get_reference_points()[remaining_indices]
    stale_mask = np.full(len(remaining_indices), is_stale)
    updated_model, pipeline = build_updated_model(model, state, card, points, stale_mask)
    notes = [_INCOMPLETE_UNLEARNING_NOTE] if fitted_mask.any() else []
    notes += format_retraining_notes(card)
    if dropped_labels := [label for label in model.labels if label not in updated_model.labels]:
        notes.insert(
            0, f"Removed classes with no remaining rows: {format_quoted_list(dropped_labels)}."
        )
    return Updated(
        model=updated_model,
        pipeline=pipeline,
        rows=sorted(removed_numbers),
        notes=notes,
    )


def _match_ids(model: Model, ids: Sequence[str], held_out_ids: Collection[object]) -> BoolArray:
    """Return a mask of the reference rows with any of `ids`, which must exist or be held out."""
    generated_ids = select_columns_by_role(model.state.metadata_columns, "row_id")
    column = (
        next(iter(generated_ids), None) if model.state.id_column is None else model.state.id_column
    )
    if not ids:
        return np.zeros(len(model.state.row_numbers), bool)
    if column is None:
        raise ModelFileError(
            f"the model {model.card['name']} has no ID column. Pass row numbers with "
            f"{format_option('row')}, or retrain with {format_option('id')}."
        )
    row_ids = list(column)
    existing_ids = set(row_ids) - MISSING_TOKENS
    if unknown_ids := [
        row_id for row_id in ids if row_id not in existing_ids and row_id not in held_out_ids
    ]:
        # Suggestions are limited to IDs that match after normalization, ignoring leading zeros.
        unknown_key = normalize_category(unknown_ids[0])
        similar_ids = [
            row_id
            for row_id in existing_ids
            if normalize_category(row_id).lstrip("0") == unknown_key
        ]
        raise KnnserveError(
            "no rows were removed, because the model has no row with the ID "
            + format_quoted_list(unknown_ids)
            + (format_suggestion(unknown_ids[0], similar_ids) or ".")
        )
    return np.fromiter(map(set(ids).__contains__, row_ids), bool, len(row_ids))


def _match_row_numbers(state: ModelState, row_numbers: Sequence[int]) -> BoolArray:
    """Return a mask of the reference rows with `row_numbers`, which must all be in `state`."""
    existing_numbers = set(state.row_numbers.tolist()) if row_numbers else set()
    if unknown_numbers := [number for number in row_numbers if number not in existing_numbers]:
        raise KnnserveError(
            "no rows were removed, because the model has no row "
            f"{format_quoted_list(unknown_numbers)}."
        )
    return np.isin(state.row_numbers, row_numbers)


def _drop_empty_classes(state: ModelState, card: Card, removed_targets: FloatArray) -> ModelState:
    """Drop the classes without rows. `removed_targets` are the removed fitted rows' targets."""
    target = state.definition.target
    if not target.classes:
        return state
    class_indices = np.arange(len(target.classes))
    # Training can give a model a class that only its test rows had.
    is_trained = (count_training_rows(card) > 0) & ~np.isin(class_indices, removed_targets)
    return drop_empty_classes(state, set(compress(target.classes, is_trained)))
