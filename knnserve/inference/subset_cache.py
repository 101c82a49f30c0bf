"""Range conditions on the reference rows, and a cache of the searchable subsets that match."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from knnserve.inference.kernel import (
    KernelParameters,
    KernelState,
    attach_row_filter,
    create_kernel_state,
)
from knnserve.search.index import NeighborIndex
from knnserve.search.row_filter import NO_ROW_FILTER, RankArray
from knnserve.utils.arrays import FloatArray, IntArray

#: The key of a missing value. Unlike NaN it equals itself, and it is in no finite range.
MISSING_KEY = np.inf

_CACHE_SIZE = 8


class SortedColumnIndex:
    """One key per reference row, sorted lazily for range queries.

    With a `parent`, the keys are those of the rows that follow the parent's rows.
    """

    def __init__(self, numbers: FloatArray, parent: "SortedColumnIndex | None" = None) -> None:
        self.parent = parent
        self.key_values = np.where(np.isnan(numbers), MISSING_KEY, numbers)

    @cached_property
    def sort_order(self) -> IntArray:
        return np.argsort(self.key_values)

    @cached_property
    def _sorted_keys(self) -> FloatArray:
        return self.key_values[self.sort_order]

    def find_rank_range(self, low: float, high: float) -> tuple[int, int]:
        """Return the start and stop in `sort_order` of the keys in [`low`, `high`]."""
        # For a single key, bisecting a memoryview is faster than calling np.searchsorted.
        sorted_keys: Any = self._sorted_keys.data
        start = 0 if low < sorted_keys[0] else bisect_left(sorted_keys, low)
        return start, bisect_right(sorted_keys, high, start)

    def find_rows_in_range(self, low: float, high: float) -> IntArray:
        return self.sort_order[slice(*self.find_rank_range(low, high))]


class RangeCondition(NamedTuple):
    """Matches the rows whose key is in [`low`, `high`] or, if `is_negated`, all other rows."""

    sorted_index: SortedColumnIndex
    low: float
    high: float
    is_negated: bool = False

    def to_parent_condition(self) -> "RangeCondition":
        """Return the same condition on the parent of `sorted_index`, which must have one."""
        assert self.sorted_index.parent is not None
        return self._replace(sorted_index=self.sorted_index.parent)

    def select_rows(self, row_indices: IntArray) -> IntArray:
        """Return those of `row_indices` that match."""
        keys = self.sorted_index.key_values[row_indices]
        is_in_range = (keys >= self.low) & (keys <= self.high)
        return row_indices[~is_in_range if self.is_negated else is_in_range]


class SubsetCache:
    """LRU caches of row subsets, since requests tend to repeat the same filter."""

    def __init__(
        self, index: NeighborIndex, parameters: KernelParameters, unfiltered_state: KernelState
    ) -> None:
        # The cached functions are closures. Cached methods would form a reference cycle, which
        # would keep a replaced model in memory.
        row_count = len(index.tree.row_indices)
        create_filtered_state = partial(attach_row_filter, unfiltered_state)
        find_rows = lru_cache(_CACHE_SIZE)(partial(_find_matching_rows, row_count))

        @lru_cache(_CACHE_SIZE)
        def compute_ranks(sorted_index: SortedColumnIndex) -> RankArray:
            """Return each row's rank in `sorted_index`, in the tree's row order."""
            ranks = np.empty(len(sorted_index.sort_order), np.uint32)
            ranks[sorted_index.sort_order] = np.arange(len(ranks))
            return ranks[index.tree.row_indices]

        @lru_cache(_CACHE_SIZE)
        def build_state(conditions: tuple[RangeCondition, ...], rebuild_tree: bool) -> KernelState:
            """Return a state with a new tree of the matching rows, or else with a row filter."""
            if rebuild_tree:
                tree = index.build_subset_index(find_rows(conditions)).tree
                return create_kernel_state(parameters._replace(tree=tree), NO_ROW_FILTER)
            # The mask is used as the ranks: the range [1, 2) selects the matching rows.
            mask = np.zeros(row_count, np.uint8)
            mask[find_rows(conditions)] = 1
            return create_filtered_state(mask[index.tree.row_indices].astype(np.uint32), 1, 2)

        self.create_filtered_state = create_filtered_state
        self._row_count = row_count
        self._index = index
        self._unfiltered_state = unfiltered_state
        self.find_rows = find_rows
        self._compute_ranks = compute_ranks
        self._build_state = build_state

    def get_subset(
        self, conditions: tuple[RangeCondition, ...], query_count: int
    ) -> IntArray | KernelState:
        """Return the rows that match all `conditions`, in the form that is fastest to search.

        The result is an array of row indices if brute force is faster for `query_count` queries,
        and otherwise a kernel state that is restricted to those rows.
        """
        if len(conditions) != 1:
            row_indices = self.find_rows(conditions)
            if self._index.is_brute_force_faster(len(row_indices), query_count):
                return row_indices
            rebuild_tree = self._index.is_rebuild_faster(len(row_indices), query_count)
            return self._build_state(conditions, rebuild_tree)
        # A single condition is a contiguous range of its column's sort order, so no row is scanned.
        sorted_index, low, high, is_negated = conditions[0]
        start, stop = sorted_index.find_rank_range(low, high)
        match_count = self._row_count - (stop - start) if is_negated else stop - start
        if self._index.is_brute_force_faster(match_count, query_count):
            if is_negated:
                return self.find_rows(conditions)
            return sorted_index.sort_order[start:stop]
        if match_count == self._row_count:
            return self._unfiltered_state
        if self._index.is_rebuild_faster(match_count, query_count):
            return self._build_state(conditions, True)
        if is_negated:
            start, stop = stop, start  # A row filter with swapped bounds selects the complement.
        return self.create_filtered_state(self._compute_ranks(sorted_index), start, stop)


def _find_matching_rows(row_count: int, conditions: Sequence[RangeCondition]) -> IntArray:
    """Return the indices of the rows that match all `conditions`.

    Only the rows that match the most selective condition are tested against the others.
    """
    rows_by_condition = {
        condition: condition.sorted_index.find_rows_in_range(condition.low, condition.high)
        for condition in conditions
        if not condition.is_negated
    }
    narrowest_condition = min(
        rows_by_condition, key=lambda condition: len(rows_by_condition[condition]), default=None
    )
    row_indices = (
        np.arange(row_count)
        if narrowest_condition is None
        else rows_by_condition[narrowest_condition]
    )
    for condition in conditions:
        if condition != narrowest_condition:
            row_indices = condition.select_rows(row_indices)
    return row_indices
