"""A model's rows with the changes of a row store applied, for export and retraining."""

import logging
import os
from typing import NamedTuple

from knnserve.errors import format_value
from knnserve.inference.state import ModelState
from knnserve.model import Model
from knnserve.provenance import get_absorbed_revision, get_origin
from knnserve.row_store.store import StorePosition, open_row_store
from knnserve.rows.live_rows import LiveRows

_MAX_LISTED_IDS = 10

_logger = logging.getLogger("knnserve")


class ReplayedRows(NamedTuple):
    """The rows that a server with the same model and store has at `position`."""

    state: ModelState
    row_ids: list[str]
    position: StorePosition
    #: The number of changes that the model did not include yet, and of the rows that they wrote.
    change_count: int
    written_row_count: int


def replay_row_store(model: Model, url: str | os.PathLike[str]) -> ReplayedRows:
    """Apply the changes in the row store at `url` to the rows of `model`. Neither is modified."""
    names = model.lineage.list_serving_names(model.card)
    with open_row_store(os.fspath(url)) as store:
        changes, position = store.read_changes(store.find_model_name(names, get_origin(model.card)))
    absorbed_revision = get_absorbed_revision(model.card, position.store_id)
    changes = [change for change in changes if change.revision > absorbed_revision]
    live_rows = LiveRows(model)
    live_rows.apply_changes(changes)
    if live_rows.skipped_ids:
        _logger.warning(
            "Stored rows that do not have the model's columns were skipped: %s. Their IDs: %s.",
            f"{len(live_rows.skipped_ids):,}",
            ", ".join(map(format_value, sorted(live_rows.skipped_ids)[:_MAX_LISTED_IDS])),
        )
    state, row_ids = live_rows.export_rows()
    return ReplayedRows(state, row_ids, position, len(changes), live_rows.written_row_count)
