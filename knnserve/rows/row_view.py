"""`RowView`: a model's reference rows at one revision."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from knnserve.inference.filter_columns import FilterColumn, build_filter_columns
from knnserve.inference.state import ModelState
from knnserve.search.index import NeighborIndex
from knnserve.search.row_filter import RankArray
from knnserve.search.ties import TieKeyArray
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class IndexedRows:
    """The rows that existed at the last compaction, and their search and filter indexes."""

    state: ModelState
    index: NeighborIndex

    @cached_property
    def filter_columns(self) -> dict[str, FilterColumn]:
        return build_filter_columns(self.state)


class RowView(NamedTuple):
    """The indexed rows, followed by the unindexed ones. The arrays include the deleted rows."""

    state: ModelState
    revision: int
    #: The number of rows that are not deleted.
    row_count: int
    deleted_indexed_count: int
    #: Shape (rows,), ascending: a number for each row that is the same on every replica and is not
    #: changed by compaction.
    serials: IntArray
    #: They are computed from `serials`, so compaction does not change the order of tied rows.
    tie_keys: TieKeyArray
    #: Shape (rows,): a row is deleted if this is at most `revision`.
    deletion_revisions: IntArray
    #: Shape (indexed rows,), in the tree's row order: the rows are numbered from 1 as they are
    #: deleted, so those deleted in this view have the ranks 1 to `deleted_indexed_count`.
    deletion_ranks: RankArray
    indexed_rows: IndexedRows
    #: Shape (unindexed rows, dimensions).
    unindexed_points: FloatArray

    @property
    def indexed_count(self) -> int:
        return len(self.serials) - len(self.unindexed_points)

    def get_row_mask(self) -> BoolArray:
        """Return a mask of the rows that are not deleted."""
        return self.deletion_revisions > self.revision

    def select_current_rows(self, row_indices: IntArray) -> IntArray:
        """Return those of `row_indices` that are not deleted."""
        return row_indices[self.deletion_revisions[row_indices] > self.revision]

    def get_points(self) -> FloatArray:
        """Return the embedded rows, shape (rows, dimensions)."""
        return np.concatenate([self.indexed_rows.index.get_points(), self.unindexed_points])

    def to_state(self) -> ModelState:
        """Return a copy of `state` without the deleted rows."""
        state, mask = self.state, self.get_row_mask()
        return replace(
            state,
            reference_values=state.reference_values[mask],
            targets=state.targets[mask],
            row_numbers=state.row_numbers[mask],
            metadata_columns=tuple(column.filter_rows(mask) for column in state.metadata_columns),
        )
