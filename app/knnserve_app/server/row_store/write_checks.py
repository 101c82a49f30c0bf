"""The checks of `knnserve add` for probable mistakes, applied to the samples of a write."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from knnserve.errors import GateError, TableError, format_option
from knnserve.io import Column, Table
from knnserve.io.table import format_cell
from knnserve.model import Model
from knnserve.validation.json_input import Sample
from knnserve_app.server.errors import RequestError

if TYPE_CHECKING:
    from knnserve_app.server.row_store.replica import RowReplica


def can_skip_checks(model: Model, samples: Sequence[Sample], max_target_magnitude: float) -> bool:
    """Return whether `samples` is at most one row with a familiar target, which no check rejects.

    That is the common write, and the checks take much longer than committing it.
    """
    if len(samples) != 1:
        return not samples
    target = samples[0][model.target.name]
    return target in model.classes if model.classes else abs(target) <= max_target_magnitude


def check_for_mistakes(
    replica: "RowReplica", samples: Sequence[Sample], row_ids: Sequence[str]
) -> None:
    """Raise RequestError if valid `samples`, with these public `row_ids`, are probably wrong."""
    # These modules import scikit-learn, which is too slow for start-up.
    from knnserve_training.updates import row_checks
    from knnserve_training.updates.collapse_check import check_collapsed_features
    from knnserve_training.updates.new_rows import read_new_rows
    from knnserve_training.updates.row_merging import extend_codes, take_reference_rows
    from knnserve_training.updates.target_checks import check_targets

    model, names = replica.loaded_model.model, replica.column_names
    columns = [_build_column(name, [sample.get(name) for sample in samples]) for name in names]
    table = Table("the request", columns, np.arange(len(samples)), location_unit="row")
    try:
        new_rows = read_new_rows(model.state, table)
        if model.state.id_column is None:  # With IDs, a repeated request replaces its own rows.
            current_state = take_reference_rows(model.state, model.get_row_indices())
            row_checks.check_duplicate_rows(model, extend_codes(current_state, new_rows), new_rows)
        row_checks.check_units(model, new_rows)
        check_targets(model, new_rows)
        check_collapsed_features(model, new_rows, sum(map(replica.live_rows.has_row, row_ids)))
        row_checks.check_labels_before_update(model, new_rows)
    except (TableError, GateError) as error:
        message = str(error).replace(format_option("force", True), "?force=true")
        raise RequestError(422, "probable_mistake", message, ["body"]) from None


def _build_column(name: str, values: Sequence[Any]) -> Column:
    cells = [
        orjson.dumps(value).decode() if isinstance(value, list) else format_cell(value)
        for value in values
    ]
    return Column(name, cells)
