"""The encoding of the test rows that a model trained with `all_rows=False` stores."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from knnserve.inference.row_ids import ROW_NUMBER_PREFIX
from knnserve.inference.state import ModelState
from knnserve.utils.text_normalization import MISSING_TOKENS


class HeldOutRows(NamedTuple):
    """The labelled rows that training excluded from the reference rows, as JSON values."""

    row_numbers: list[int]
    columns: dict[str, list[Any]]

    @classmethod
    def from_state(cls, state: ModelState) -> Self:
        """Return the held-out rows that the training record of `state` has, if any."""
        record = state.update_history.training_record
        if record is None or not record.held_out_rows:
            return cls([], {})
        stored = json.loads(record.held_out_rows)
        return cls(stored["rows"], stored["columns"])

    def list_ids(self, id_column_name: str | None) -> list[str]:
        """Return each row's public ID, for a model whose rows `id_column_name` identifies."""
        if id_column_name is None:
            return list(map(str, self.row_numbers))
        pairs = zip(self.columns.get(id_column_name, ()), self.row_numbers, strict=True)
        return [
            f"{ROW_NUMBER_PREFIX}{row_number}" if (row_id or "") in MISSING_TOKENS else row_id
            for row_id, row_number in pairs
        ]

    def take_rows(self, indices: Sequence[int]) -> "HeldOutRows":
        return HeldOutRows(
            [self.row_numbers[index] for index in indices],
            {name: [cells[index] for index in indices] for name, cells in self.columns.items()},
        )

    def to_json(self) -> str:
        if not self.row_numbers:
            return ""
        stored = {"rows": self.row_numbers, "columns": self.columns}
        return json.dumps(stored, default=np.ndarray.tolist, separators=(",", ":"))
