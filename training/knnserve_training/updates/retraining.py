"""The reasons to retrain a model whose rows have changed.

A model's history identifies each reason by a code, so the messages here can be reworded freely.
"""

from collections.abc import Sequence

import numpy as np

from knnserve.card import Card, Updates
from knnserve.inference.state import MAX_CHANGED_FRACTION, ModelState, RetrainingReason
from knnserve.utils.arrays import IntArray
from knnserve_training.building.new_categories import compute_unseen_category_mask

#: The fraction of rows with an unseen category above which the embedding is out of date.
_MAX_NEW_CATEGORY_FRACTION = 0.05

RETRAINING_MESSAGES: dict[RetrainingReason, str] = {
    "new_class": "its embedding was learned without one of its classes",
    "changed_rows": f"over {MAX_CHANGED_FRACTION:.0%} of its rows have changed",
    "new_categories": (
        f"over {_MAX_NEW_CATEGORY_FRACTION:.0%} of its rows have a category unseen in training"
    ),
    "degraded_score": "it scored significantly worse on added rows than on its test rows",
}


def find_retraining_reasons(
    state: ModelState,
    card: Card,
    updates: Updates,
    *,
    new_reasons: Sequence[RetrainingReason],
    resolved: Sequence[RetrainingReason],
) -> tuple[RetrainingReason, ...]:
    """Return the reasons that apply to `state`, oldest first.

    `card` has the classes of `state`. Its row counts and `updates` describe the previous version.
    `new_reasons` and `resolved` add and remove reasons that cannot be derived from the rows.
    """
    net_added_count = updates["added"] - updates["removed"]
    trained_count = card["rows"]["reference"] - net_added_count
    table_row_count = card["rows"]["total"] - net_added_count + card["data"]["unlabelled_rows"]
    # Retraining preserves row numbers, so they may exceed the row count.
    record = state.update_history.training_record
    first_added_row_number = record.first_added_row_number if record else table_row_count
    remaining_count = int((state.row_numbers < first_added_row_number).sum())
    changed_count = len(state.row_numbers) + trained_count - 2 * remaining_count
    conditions: dict[RetrainingReason, bool] = {
        "new_class": not count_training_rows(card).all(),
        "changed_rows": changed_count > MAX_CHANGED_FRACTION * trained_count,
        "new_categories": compute_unseen_category_mask(state).mean() > _MAX_NEW_CATEGORY_FRACTION,
    }
    return tuple(
        reason
        for reason in dict.fromkeys(
            [*state.update_history.retraining_reasons, *new_reasons, *conditions]
        )
        if conditions.get(reason, reason not in resolved)
    )


def format_retraining_notes(card: Card) -> list[str]:
    """Return one note that lists the card's reasons to retrain, or none if it has no reason."""
    messages = card["updates"]["retraining_due"]
    provenance = card.get("provenance")
    command = "retrain" if provenance and provenance["options"] else "train"
    note = f"Retraining is due: {'; '.join(messages)}. Run `knnserve {command}`."
    return [note] if messages else []


def count_training_rows(card: Card) -> IntArray:
    """Return the number of rows that each class had in the training table, test rows included."""
    counts = card["data"].get("class_counts", {}).values()
    return np.array([sum(by_split) for by_split in zip(*counts, strict=True)], np.int64)
