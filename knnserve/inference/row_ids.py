"""The ID of each reference row, by which a row is replaced or deleted.

It is the row's value in the model's ID column. If there is no such column, or its values repeat and
so identify subjects instead of rows, it is the ID that the row store generated for the row, or else
the row's number.
"""

import re
from dataclasses import dataclass

from knnserve.card import Card
from knnserve.inference.metadata_columns import ColumnSpec, MetadataColumn, select_columns_by_role
from knnserve.inference.state import ModelState
from knnserve.io.output_escaping import EXPORTED_ID_COLUMN
from knnserve.provenance import get_origin, get_row_number_scope
from knnserve.utils.arrays import IntArray
from knnserve.utils.text_normalization import MISSING_TOKENS

#: The metadata column of generated IDs. Its text is empty for a row that has none.
ROW_ID_SPEC = ColumnSpec(EXPORTED_ID_COLUMN, "row_id")
#: It distinguishes a row number from a numeric value of the ID column.
ROW_NUMBER_PREFIX = "row-"
_STORED_ROW_NUMBER_PATTERN = re.compile(
    rf"(?P<origin>[0-9a-f]{{12}})(-[0-9a-f]{{12}})?:(?P<row_id>({ROW_NUMBER_PREFIX})?\d{{1,18}})"
)
_ROW_NUMBER_PATTERN = re.compile(r"\d{1,18}")


@dataclass(frozen=True, eq=False)
class RowIds:
    """The IDs of a model's reference rows."""

    row_numbers: IntArray
    #: The ID column, the column of generated IDs, or None if every ID is a row number.
    column: MetadataColumn | None

    @classmethod
    def from_state(cls, state: ModelState) -> "RowIds":
        """Find the column that identifies the rows of `state`. This reads every ID."""
        if generated_ids := select_columns_by_role(state.metadata_columns, "row_id"):
            return cls(state.row_numbers, generated_ids[0])
        column = state.id_column
        ids = [text for text in column or () if text not in MISSING_TOKENS]
        is_usable = column is not None and column.spec.name and len(set(ids)) == len(ids)
        return cls(state.row_numbers, column if is_usable else None)

    @property
    def id_column_name(self) -> str | None:
        """The name of the model's ID column if it identifies the rows, and otherwise None."""
        return self.column.spec.name if self.column and self.column.spec.role == "id" else None

    @property
    def _row_number_prefix(self) -> str:
        return "" if self.id_column_name is None else ROW_NUMBER_PREFIX

    def __getitem__(self, row_index: int) -> str:
        if self.column is None or self.column[row_index] in MISSING_TOKENS:
            return f"{self._row_number_prefix}{self.row_numbers[row_index]}"
        return self.column[row_index]

    def to_list(self) -> list[str]:
        prefix, texts = self._row_number_prefix, self.column or [""] * len(self.row_numbers)
        return [
            f"{prefix}{row_number}" if text in MISSING_TOKENS else text
            for text, row_number in zip(texts, self.row_numbers.tolist(), strict=True)
        ]

    def is_row_number(self, row_id: str) -> bool:
        """Return whether `row_id` names a row by its number, which holds only within a lineage."""
        prefix = self._row_number_prefix
        return row_id.startswith(prefix) and bool(
            _ROW_NUMBER_PATTERN.fullmatch(row_id, len(prefix))
        )

    def to_stored_id(self, row_id: str, card: Card) -> str:
        """Return the row store's ID for `row_id` in the model with `card`."""
        return _add_scope(row_id, card) if self.is_row_number(row_id) else row_id

    def to_public_id(self, stored_id: str, card: Card) -> str:
        """Invert `to_stored_id`. A row number of another scope keeps its prefix."""
        row_id = remove_scope(stored_id, card)
        return row_id if self.is_row_number(row_id) else stored_id


def _add_scope(row_id: str, card: Card) -> str:
    row_number = int(row_id.removeprefix(ROW_NUMBER_PREFIX))
    return f"{get_row_number_scope(card, row_number)}:{row_id}"


def remove_scope(stored_id: str, card: Card) -> str:
    """Return `stored_id` without its scope if it is a row number of the model with `card`."""
    match = _STORED_ROW_NUMBER_PATTERN.fullmatch(stored_id)
    return (
        match["row_id"] if match and _add_scope(match["row_id"], card) == stored_id else stored_id
    )


def is_foreign_row_number(stored_id: str, card: Card) -> bool:
    """Return whether `stored_id` has the form of a row number of another lineage than `card`'s."""
    match = _STORED_ROW_NUMBER_PATTERN.fullmatch(stored_id)
    return match is not None and match["origin"] != get_origin(card)
