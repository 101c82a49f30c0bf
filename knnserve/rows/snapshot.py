"""`Snapshot`: an immutable model of a `RowView`, whose creation does not depend on its size."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnserve.card import Card
from knnserve.inference.filter_columns import FilterColumn, build_filter_columns
from knnserve.inference.kernel import KernelState, attach_row_changes, attach_row_filter
from knnserve.inference.predictor import Predictor
from knnserve.inference.state import ModelState
from knnserve.inference.subset_cache import RangeCondition
from knnserve.model import Model
from knnserve.rows.append_only import skip_rows
from knnserve.rows.definition import derive_card
from knnserve.rows.row_view import RowView
from knnserve.search.index import BRUTE_FORCE_ROW_COUNT
from knnserve.search.unindexed import UnindexedRows, merge_unindexed_rows
from knnserve.utils.arrays import FloatArray, IntArray

#: The cost of one dimension of an unindexed row, in the multiply-adds of `cost_per_sample`.
_UNINDEXED_COST = 8


class _SharedCaches:
    """Everything that the snapshots with one definition and one search index have in common."""

    def __init__(self, trained_model: Model, view: RowView, previous: Model) -> None:
        state = view.state
        self.definition, self.indexed_rows = state.definition, view.indexed_rows
        #: It searches only the indexed rows, including the deleted ones.
        self.predictor = Predictor(state, index=view.indexed_rows.index)
        if previous.state.definition is state.definition:
            card, self.predictor.sample_validator = previous.card, previous.sample_validator
        else:
            card = derive_card(trained_model.card, state.definition)
        #: A snapshot starts with these, before the predictor caches anything about its rows.
        self.attributes = vars(self.predictor).copy()
        self.attributes |= {
            "sample_validator": self.predictor.sample_validator,
            "_kernel_parameters": self.predictor._kernel_parameters,
            "card": card,
            "lineage": trained_model.lineage,
        }


class Snapshot(Model):
    """`trained_model` with the rows of `view`. It reuses the caches of the `previous` snapshot.

    The arrays of `state` include deleted rows, which no search returns. `row_count` and
    `get_row_indices` describe the current rows.
    """

    def __init__(self, trained_model: Model, view: RowView, previous: Model) -> None:
        shared = previous._shared if isinstance(previous, Snapshot) else None
        if not (
            shared
            and shared.definition is view.state.definition
            and shared.indexed_rows is view.indexed_rows
        ):
            shared = _SharedCaches(trained_model, view, previous)
        vars(self).update(shared.attributes)
        self._shared: _SharedCaches = shared
        self._trained_model, self._view = trained_model, view
        self.state, self._targets = view.state, view.state.targets
        self.calibration = self.calibration.replace_targets(self._targets)

    def __reduce__(self) -> tuple[type[Model], tuple[ModelState, Card]]:
        state = replace(self._view.to_state(), definition=self.state.definition)
        return Model, (state, self.card)

    @property
    def row_count(self) -> int:
        return self._view.row_count

    def get_row_indices(self) -> IntArray:
        return np.flatnonzero(self._view.get_row_mask())

    @property
    def trained_model(self) -> Model:
        return self._trained_model

    @property
    def row_layout(self) -> object:
        return self._shared

    def get_reference_points(self) -> FloatArray:
        return self._view.get_points()

    @cached_property
    def cost_per_sample(self) -> int:
        unindexed_cost = _UNINDEXED_COST * self._view.unindexed_points.size
        return self._shared.predictor.cost_per_sample + unindexed_cost

    @cached_property
    def _kernel_state(self) -> KernelState:
        view, state = self._view, self._shared.predictor._kernel_state
        if view.deleted_indexed_count:
            # Ranks are tested a leaf at a time, which is much faster than deletion revisions.
            state = attach_row_filter(state, view.deletion_ranks, view.deleted_indexed_count + 1, 1)
        return self._attach_changes(state, self._unindexed_point_indices, tests_deletions=False)

    @cached_property
    def _unindexed_point_indices(self) -> IntArray:
        """The indices in `unindexed_points` of the rows that are not deleted."""
        view = self._view
        return np.flatnonzero(view.deletion_revisions[view.indexed_count :] > view.revision)

    @cached_property
    def filter_columns(self) -> dict[str, FilterColumn]:
        view = self._view
        unindexed_state = replace(
            self.state,
            reference_values=self.state.reference_values[view.indexed_count :],
            targets=self._targets[view.indexed_count :],
            metadata_columns=tuple(
                skip_rows(column, view.indexed_count) for column in self.state.metadata_columns
            ),
        )
        return build_filter_columns(unindexed_state, view.indexed_rows.filter_columns)

    def find_subset(
        self, conditions: tuple[RangeCondition, ...], query_count: int
    ) -> IntArray | KernelState:
        view, subset_cache = self._view, self._shared.predictor.subset_cache
        point_indices = self._unindexed_point_indices
        for condition in conditions:
            point_indices = condition.select_rows(point_indices)
        indexed_conditions = tuple(condition.to_parent_condition() for condition in conditions)
        subset = subset_cache.get_subset(indexed_conditions, query_count)
        if isinstance(subset, np.ndarray):
            return np.append(view.select_current_rows(subset), view.indexed_count + point_indices)
        # A kernel state must match some row. It matches more than `BRUTE_FORCE_ROW_COUNT` rows if
        # the deleted ones are counted.
        if view.deleted_indexed_count > BRUTE_FORCE_ROW_COUNT and not len(
            view.select_current_rows(subset_cache.find_rows(indexed_conditions))
        ):
            return view.indexed_count + point_indices
        has_deletions = view.deleted_indexed_count > 0
        return self._attach_changes(subset, point_indices, tests_deletions=has_deletions)

    def _attach_changes(
        self, indexed_state: KernelState, point_indices: IntArray, *, tests_deletions: bool
    ) -> KernelState:
        """Return a copy of `indexed_state` that also searches some of the unindexed rows."""
        view = self._view
        return attach_row_changes(
            indexed_state,
            view.deletion_revisions if tests_deletions else view.deletion_revisions[:0],
            view.revision,
            view.unindexed_points,
            point_indices,
            view.tie_keys,
            self._targets,
            self.state.reference_values,
        )

    def search_rows(
        self, row_indices: IntArray, values: FloatArray, neighbor_count: int
    ) -> Sequence[NDArray[Any]]:
        view, points = self._view, self.embed_values(values)
        is_indexed = row_indices < view.indexed_count
        result = self.index.search_subset(row_indices[is_indexed], points, neighbor_count)
        point_indices = row_indices[~is_indexed] - view.indexed_count
        if len(point_indices):
            unindexed = UnindexedRows(
                view.indexed_count,
                view.unindexed_points,
                point_indices,
                view.tie_keys,
                self._targets,
            )
            merge_unindexed_rows(unindexed, len(self.classes), points, *result)
        return result
