"""Recording the side effects of an addition, and reverting them when its rows are removed."""

from collections.abc import Sequence
from dataclasses import replace

from knnserve.card import Card
from knnserve.inference.state import AdditionRecord, ModelState, RetrainingReason
from knnserve.schema.feature import Feature
from knnserve.utils.arrays import BoolArray


def record_addition(
    state: ModelState,
    previous_features: Sequence[Feature],
    first_row_number: int,
    retraining_reasons: Sequence[RetrainingReason],
) -> ModelState:
    """Return `state` with a history entry for the rows numbered from `first_row_number`."""
    history = state.update_history
    tolerances = tuple(
        (index, tolerance)
        for index, feature in enumerate(state.definition.features)
        for tolerance in feature.tolerates
        if tolerance not in previous_features[index].tolerates
    )
    if tolerances or retraining_reasons:
        addition = AdditionRecord(first_row_number, tolerances, tuple(retraining_reasons))
        history = replace(history, additions=(*history.additions, addition))
    if history.first_unfitted_row_number is None:
        history = replace(history, first_unfitted_row_number=first_row_number)
    return replace(state, update_history=history)


def revert_additions(state: ModelState) -> tuple[ModelState, list[RetrainingReason]]:
    """Revert each addition whose rows, and all rows added after it, have been removed.

    Also returns the retraining reasons that those additions recorded.
    """
    last_row_number = state.row_numbers.max()
    additions = state.update_history.additions
    remaining = tuple(
        addition for addition in additions if addition.first_row_number <= last_row_number
    )
    reverted = additions[len(remaining) :]
    revoked = {pair for addition in reverted for pair in addition.tolerances}
    features = tuple(
        replace(
            feature,
            tolerates=tuple(
                tolerance for tolerance in feature.tolerates if (index, tolerance) not in revoked
            ),
        )
        for index, feature in enumerate(state.definition.features)
    )
    state = replace(
        state,
        definition=replace(state.definition, features=features),
        update_history=replace(state.update_history, additions=remaining),
    )
    return state, [reason for addition in reverted for reason in addition.retraining_reasons]


def drop_row_notes(state: ModelState, card: Card, row_numbers: set[int]) -> tuple[ModelState, Card]:
    """Drop the notes that quote any of `row_numbers` from both the card and the history.

    The history also loses its copy of any row note that `card` no longer has.
    """
    row_notes = state.update_history.row_notes
    dropped = {note.text for note in row_notes if not row_numbers.isdisjoint(note.row_numbers)}
    notes = [note for note in card["notes"] if note not in dropped]
    remaining = tuple(note for note in row_notes if note.text in notes)
    history = replace(state.update_history, row_notes=remaining)
    return replace(state, update_history=history), {**card, "notes": notes}


def get_fitted_mask(state: ModelState) -> BoolArray:
    """Return a mask of the rows whose values may be stored in the embedding's parameters."""
    first_unfitted_row_number = state.update_history.first_unfitted_row_number
    if first_unfitted_row_number is None:
        first_unfitted_row_number = state.row_numbers.max() + 1
    return state.row_numbers < first_unfitted_row_number
