"""The lookup of a model's trained rows by ID."""

from collections.abc import Iterable

import numpy as np

from knnserve.card import Card
from knnserve.inference.metadata_columns import MetadataColumn
from knnserve.inference.row_ids import ROW_NUMBER_PREFIX, RowIds, remove_scope


class RowIdIndex:
    """Finds the rows of the model with `card` by their stored ID."""

    def __init__(self, row_ids: RowIds, id_column: MetadataColumn | None, card: Card) -> None:
        self._row_ids, self._card = row_ids, card
        self._public_ids = _HashIndex(row_ids, row_ids.to_list())
        #: The index of an ID column that does not identify the rows, since some values repeat.
        self._repeating_ids = None
        if id_column is not None and row_ids.id_column_name is None:
            self._repeating_ids = _HashIndex(id_column, id_column)

    def find_row(self, stored_id: str) -> int | None:
        """Return the index of the row that has `stored_id`, or None."""
        public_id = self._row_ids.to_public_id(stored_id, self._card)
        if self._row_ids.to_stored_id(public_id, self._card) != stored_id:
            return None  # It is a number from another model's ID column.
        return self._public_ids.find_unique_row(public_id)

    def find_changed_row(self, stored_id: str) -> int | None:
        """Return the index of the row that a change to `stored_id` replaces or deletes, or None.

        The change may have been made to a version of the model that identified rows differently,
        because one repeated value in the ID column makes every ID a row number.
        """
        if (row_index := self.find_row(stored_id)) is not None:
            return row_index
        row_id = remove_scope(stored_id, self._card)
        if row_id == stored_id:
            return self._repeating_ids.find_unique_row(row_id) if self._repeating_ids else None
        number_text = row_id.removeprefix(ROW_NUMBER_PREFIX)
        if self._row_ids.is_row_number(row_id) or not number_text.isdecimal():
            return None
        return next(
            iter(np.flatnonzero(self._row_ids.row_numbers == int(number_text)).tolist()), None
        )


class _HashIndex:
    """Finds a text in `column`, whose values are `texts`."""

    def __init__(self, column: RowIds | MetadataColumn, texts: Iterable[str]) -> None:
        self._column = column
        # Sorted hashes take a tenth of the memory of a dictionary of strings.
        hashes = np.fromiter(map(hash, texts), np.int64)
        self._sort_order = np.argsort(hashes, kind="stable")
        self._sorted_hashes = hashes[self._sort_order]

    def find_unique_row(self, text: str) -> int | None:
        """Return the index of the row with `text`, or None unless there is exactly one."""
        start = self._sorted_hashes.searchsorted(hash(text))
        stop = self._sorted_hashes.searchsorted(hash(text), "right")
        candidates: list[int] = self._sort_order[start:stop].tolist()
        matches = [index for index in candidates if self._column[index] == text]
        return matches[0] if len(matches) == 1 else None
