"""`RowTable`: a model's reference rows in append-only arrays, and immutable views of them.

A write appends rows, and marks the rows that it replaces or deletes with its revision. A view has
a length and a revision, so no later write is visible in it.
"""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from knnserve.inference.state import ModelState
from knnserve.rows.append_only import AppendOnlyArray, AppendOnlyColumn
from knnserve.rows.category_remapping import compute_code_mapping
from knnserve.rows.decoding import DecodedRow, NewCategory
from knnserve.rows.definition import DefinitionKey, derive_state
from knnserve.rows.row_view import IndexedRows, RowView
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.category_encoder import Scalar
from knnserve.schema.feature import index_by_column
from knnserve.search.index import NeighborIndex
from knnserve.search.ties import TieKeyArray, compute_tie_keys
from knnserve.utils.arrays import FloatArray, IntArray

#: The deletion revision of a current row.
NEVER_DELETED = np.iinfo(np.int64).max


class TableUpdate(NamedTuple):
    """The effect of a batch of changes. It names rows by serial number, not by index."""

    revision: int
    deleted_serials: list[int]
    rows: list[DecodedRow]
    #: One for each of `rows`, ascending and greater than those in the table.
    serials: list[int]
    row_numbers: list[int]


class RowTable:
    """The rows of `state`, which derives from `trained_state`, and the updates applied to them.

    Only one thread may update the table at a time. Any thread may read a view.
    """

    def __init__(
        self,
        trained_state: ModelState,
        state: ModelState,
        index: NeighborIndex,
        serials: IntArray,
        revision: int,
    ) -> None:
        self._trained_state = trained_state
        self._trained_features = index_by_column(
            trained_state.definition.features, CategoricalFeature
        )
        trained_classes = trained_state.definition.target.classes
        #: Training can give a model a class that only its test rows had. It is never dropped.
        self._permanent_classes = set(trained_classes) - set(_count_classes(trained_state))
        self._values = AppendOnlyArray(state.reference_values)
        self._targets = AppendOnlyArray(state.targets)
        self._row_numbers = AppendOnlyArray(state.row_numbers)
        self._serials = AppendOnlyArray(serials)
        self._tie_keys = AppendOnlyArray(_compute_serial_keys(serials))
        self._unindexed_points = AppendOnlyArray(index.tree.points[:0])
        self._deletion_revisions = AppendOnlyArray(np.full(len(serials), NEVER_DELETED))
        self._deletion_ranks = np.zeros(len(serials), np.uint32)
        self._tree_offsets = np.empty(len(serials), np.int64)
        self._tree_offsets[index.tree.row_indices] = np.arange(len(serials))
        self._columns = [AppendOnlyColumn(column) for column in state.metadata_columns]
        self._class_counts = _count_classes(state)
        self._set_definition(state)
        #: The number of rows with each new category, in the order of their codes.
        self._category_counts = Counter(dict.fromkeys(self._category_codes, 0))
        self._category_counts.update(self._find_new_categories(slice(None)))
        self._definition_key = self._compute_definition_key(len(serials))
        self._indexed_rows = IndexedRows(self._get_state(), index)
        self.view = self._create_view(revision, len(serials), 0)

    @classmethod
    def from_view(cls, trained_state: ModelState, view: RowView) -> "RowTable":
        """Create a table in which the current rows of `view` are indexed, and none is deleted."""
        state, mask = view.to_state(), view.get_row_mask()
        index = NeighborIndex(view.get_points()[mask], tie_keys=view.tie_keys[mask])
        index.attach_targets(state.targets, len(state.definition.target.classes))
        return cls(trained_state, state, index, view.serials[mask], view.revision)

    def find_row(self, serial: int) -> int:
        """Return the index of the row with the serial number `serial`, which must exist."""
        return int(self._serials.view.searchsorted(serial))

    def apply_update(self, update: TableUpdate) -> None:
        """Apply `update` and replace `view`. At least one row must remain."""
        deleted_indices = self._serials.view.searchsorted(update.deleted_serials)
        row_count = self.view.row_count + len(update.rows) - len(deleted_indices)
        self._update_counts(update.rows, deleted_indices)
        definition_key = self._compute_definition_key(row_count)
        if definition_key != self._definition_key:
            self._change_definition(definition_key)
        if update.rows:
            self._append_rows(update)
        deleted_indexed_count = self.view.deleted_indexed_count
        for row_index in deleted_indices.tolist():
            self._deletion_revisions.view[row_index] = update.revision
            if row_index < len(self._tree_offsets):
                deleted_indexed_count += 1
                self._deletion_ranks[self._tree_offsets[row_index]] = deleted_indexed_count
        self.view = self._create_view(update.revision, row_count, deleted_indexed_count)

    def _update_counts(self, added_rows: list[DecodedRow], deleted_indices: IntArray) -> None:
        classes = self._state.definition.target.classes
        if classes:
            self._class_counts.update(row.target for row in added_rows)
        self._category_counts.update(pair for row in added_rows for pair in row.new_categories)
        if len(deleted_indices):
            deleted_targets = self._targets.view[deleted_indices].tolist() if classes else []
            self._class_counts -= Counter(classes[int(code)] for code in deleted_targets)
            self._category_counts -= self._find_new_categories(deleted_indices)

    def _find_new_categories(self, row_indices: IntArray | slice) -> Counter[NewCategory]:
        """Count the categories in the rows `row_indices` that the model was not trained on."""
        counts: Counter[NewCategory] = Counter()
        for column_index, categories in self._extended_categories.items():
            codes = self._values.view[row_indices, column_index]
            new_codes = codes[codes >= self._trained_features[column_index].category_count]
            counts.update((column_index, categories[int(code)]) for code in new_codes.tolist())
        return counts

    def _compute_definition_key(self, row_count: int) -> DefinitionKey:
        return DefinitionKey.from_rows(
            self._trained_state,
            self._permanent_classes.union(self._class_counts),
            tuple(self._category_counts),
            row_count,
        )

    def _change_definition(self, key: DefinitionKey) -> None:
        """Adopt the definition that `key` describes, and recode the rows whose codes change.

        Earlier views keep their codes, so recoding needs a copy. Only a deleted row can have a
        code that no longer exists, and it gets the code 0.
        """
        previous_classes = self._state.definition.target.classes
        previous_categories, previous_values = self._extended_categories, self._values
        self._definition_key = key
        self._set_definition(derive_state(self._trained_state, key))
        for column_index, previous in previous_categories.items():
            trained_categories = self._trained_features[column_index].categories
            categories = self._extended_categories.get(column_index, trained_categories)
            if categories[: len(previous)] != previous:
                self._values = AppendOnlyArray(self._values.view)
                codes = self._values.view[:, column_index]
                has_code = codes >= 0
                codes[has_code] = _recode(codes[has_code], previous, categories)
        classes = self._state.definition.target.classes
        if classes != previous_classes:
            self._targets = AppendOnlyArray(_recode(self._targets.view, previous_classes, classes))
        if classes != previous_classes or self._values is not previous_values:
            row_count, index = self.view.indexed_count, copy(self._indexed_rows.index)
            state = replace(
                self._indexed_rows.state,
                reference_values=self._values.view[:row_count],
                targets=self._targets.view[:row_count],
            )
            index.attach_targets(state.targets, len(classes))
            self._indexed_rows = IndexedRows(state, index)

    def _set_definition(self, state: ModelState) -> None:
        """Adopt everything in `state` except its rows."""
        self._state = replace(
            state,
            reference_values=np.empty(0),
            targets=np.empty(0),
            row_numbers=np.empty(0, np.int64),
            metadata_columns=(),
        )
        classes = state.definition.target.classes
        self._class_codes = {value: code for code, value in enumerate(classes)}
        features = index_by_column(state.definition.features, CategoricalFeature)
        #: All categories of each column that has a new one.
        self._extended_categories = {
            column_index: feature.categories
            for column_index, feature in features.items()
            if feature.category_count > self._trained_features[column_index].category_count
        }
        self._category_codes = {
            (column_index, categories[code]): code
            for column_index, categories in self._extended_categories.items()
            for code in range(self._trained_features[column_index].category_count, len(categories))
        }

    def _append_rows(self, update: TableUpdate) -> None:
        values: FloatArray = np.array([row.values for row in update.rows])
        self._unindexed_points.append(self._trained_state.embedding.transform(values))
        for row_index, row in enumerate(update.rows):
            for new_category in row.new_categories:
                values[row_index, new_category[0]] = self._category_codes[new_category]
        targets = [row.target for row in update.rows]
        self._values.append(values)
        self._targets.append([self._class_codes.get(target, target) for target in targets])
        self._row_numbers.append(update.row_numbers)
        self._serials.append(update.serials)
        self._tie_keys.append(_compute_serial_keys(self._serials.view[-len(targets) :]))
        self._deletion_revisions.append([NEVER_DELETED] * len(targets))
        for column_index, column in enumerate(self._columns):
            column.append([row.cells[column_index] for row in update.rows])

    def _get_state(self) -> ModelState:
        return replace(
            self._state,
            reference_values=self._values.view,
            targets=self._targets.view,
            row_numbers=self._row_numbers.view,
            metadata_columns=tuple(column.get_view() for column in self._columns),
        )

    def _create_view(self, revision: int, row_count: int, deleted_indexed_count: int) -> RowView:
        return RowView(
            state=self._get_state(),
            revision=revision,
            row_count=row_count,
            deleted_indexed_count=deleted_indexed_count,
            serials=self._serials.view,
            tie_keys=self._tie_keys.view,
            deletion_revisions=self._deletion_revisions.view,
            deletion_ranks=self._deletion_ranks,
            indexed_rows=self._indexed_rows,
            unindexed_points=self._unindexed_points.view,
        )


def _compute_serial_keys(serials: IntArray) -> TieKeyArray:
    """Return tie keys that, for the trained rows, equal those of the trained model's index."""
    return compute_tie_keys(serials).astype(np.uint32)


def _recode(codes: FloatArray, previous: Sequence[Scalar], current: Sequence[Scalar]) -> FloatArray:
    """Convert indices in `previous` to indices in `current`, with 0 for an absent value."""
    return np.maximum(compute_code_mapping(previous, current), 0)[codes.astype(np.int64)]


def _count_classes(state: ModelState) -> Counter[Scalar]:
    """Return the number of rows in each class that has any. It is empty for regression."""
    classes = state.definition.target.classes
    counts = np.bincount(state.targets.astype(np.int64)).tolist() if classes else []
    return +Counter(dict(zip(classes, counts, strict=False)))
