"""`RowChange`: one write to a model's rows, in a form that applies to any version of the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class RowChange:
    """An upsert or a deletion of the row with the ID `row_id`."""

    #: The change's position in the order of all writes, from 1. No two changes share a revision.
    revision: int
    #: The stored form of the ID. See `RowIds.to_stored_id`.
    row_id: str
    #: The JSON values by column name, including the target. None deletes the row.
    sample: Mapping[str, Any] | None
