"""Exact nearest-neighbour search over a fixed set of points."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnserve.search import tree
from knnserve.search.brute_force import search_brute_force
from knnserve.search.candidates import DETAIL_SORTED
from knnserve.search.row_filter import NO_ROW_FILTER, RowFilter
from knnserve.search.ties import DEFAULT_TIE_KEYS, TieKeyArray
from knnserve.search.traversal import find_nearest_neighbors
from knnserve.utils.arrays import FloatArray, IntArray, concatenate_chunks, ensure_c_contiguous
from knnserve.utils.parallel import map_chunks

_NO_GROUPS = np.empty(0, dtype=np.int64)
#: Building a tree costs as much per row as skipping this many filtered rows.
_BUILD_COST_PER_ROW = 2000
#: Callers cache subset trees, so each is limited to this fraction of the rows to bound memory.
_MAX_SUBSET_FRACTION = 1 / 8
#: A subset of at most this many rows is always searched by brute force.
BRUTE_FORCE_ROW_COUNT = 512
#: So is a larger subset, if there are few (row, query) pairs and it is so selective that a tree
#: traversal would skip many rows for each match.
_MAX_BRUTE_FORCE_PAIR_COUNT = 600_000
_SELECTIVITY_FACTOR = 64
#: The cost of a float64 multiply-add, in float32 multiply-adds.
_FLOAT64_COST = 4
#: The cost per row of selecting the k nearest, in float64 multiply-adds.
_SELECTION_COST_PER_ROW = 4


class NeighborIndex:
    """An exact Euclidean index of `points`, shape (rows, width), with optional group IDs."""

    def __init__(
        self,
        points: FloatArray,
        group_ids: IntArray | None = None,
        tie_keys: TieKeyArray = DEFAULT_TIE_KEYS,
    ) -> None:
        if group_ids is not None and len(group_ids) != len(points):
            raise ValueError(f"expected {len(points)} group IDs, found {len(group_ids)}")
        row_group_ids = (
            _NO_GROUPS if group_ids is None else ensure_c_contiguous(group_ids, np.int64)
        )
        self.tree = tree.build_tree(
            ensure_c_contiguous(points, np.float64), row_group_ids, tie_keys
        )
        #: The worst-case number of multiply-adds per query. The constant covers sorting the
        #: neighbours.
        self.cost_per_query = self.tree.leaves.size + 30_000

    def search_neighbors(
        self,
        queries: FloatArray,
        k: int,
        *,
        excluded_groups: IntArray | None = None,
        row_filter: RowFilter = NO_ROW_FILTER,
        detail_level: int = DETAIL_SORTED,
    ) -> tuple[IntArray, FloatArray]:
        """Return the row indices and distances of the k nearest neighbours, each (queries, k).

        Neighbours are sorted by distance unless `detail_level` is lower than `DETAIL_SORTED`.
        `excluded_groups` has one group ID per query, whose rows that query skips. If fewer than k
        rows are eligible, the result is padded with index -1 and an infinite distance.
        """
        neighbor_indices, distances, _ = self.search_with_ties(
            queries,
            k,
            excluded_groups=excluded_groups,
            row_filter=row_filter,
            detail_level=detail_level,
        )
        return neighbor_indices, distances

    def search_with_ties(
        self,
        queries: FloatArray,
        k: int,
        *,
        excluded_groups: IntArray | None = None,
        row_filter: RowFilter = NO_ROW_FILTER,
        detail_level: int = DETAIL_SORTED,
    ) -> tuple[IntArray, FloatArray, FloatArray]:
        """Return the arrays of `search_neighbors`, and each query's tie accumulator.

        A tie accumulator summarises the rows at the k-th distance that are not among the k
        returned. The accumulators are zero unless `attach_targets` was called.
        """
        query_points = ensure_c_contiguous(queries, np.float64)
        excluded_ids = (
            _NO_GROUPS
            if excluded_groups is None
            else ensure_c_contiguous(excluded_groups, np.int64)
        )
        if k < 1 or query_points.shape[1:] != self.tree.points.shape[1:]:
            raise ValueError(
                f"expected k >= 1 and queries of shape (n, {self.tree.points.shape[1]}), "
                f"found k={k} and shape {query_points.shape}"
            )
        if excluded_groups is not None and (
            len(excluded_ids) != len(query_points) or not len(self.tree.group_ids)
        ):
            raise ValueError(
                f"expected {len(query_points)} excluded_groups and an index with group IDs, "
                f"found {len(excluded_ids)} excluded_groups "
                f"and {len(self.tree.group_ids)} group IDs"
            )
        chunk_results = map_chunks(
            lambda chunk: find_nearest_neighbors(
                self.tree,
                query_points[chunk],
                int(k),
                excluded_ids[chunk],
                row_filter,
                detail_level,
            ),
            len(query_points),
            cost_per_row=self.cost_per_query,
            elements_per_row=query_points.shape[1] + 2 * k + self.tree.class_count,
        )
        neighbor_indices, distances, tie_accumulators = concatenate_chunks(chunk_results)
        return neighbor_indices, distances, tie_accumulators

    def attach_targets(self, targets: FloatArray, class_count: int) -> None:
        """Set the rows' targets: class indices, or values if `class_count` is 0."""
        if len(targets) != len(self.tree.row_indices):
            raise ValueError(f"expected {len(self.tree.row_indices)} targets, found {len(targets)}")
        self.tree = tree.attach_targets(
            self.tree, ensure_c_contiguous(targets, np.float64), class_count
        )

    def get_points(self) -> FloatArray:
        """Return the indexed points in their original row order, shape (rows, width)."""
        return self.tree.points[self._point_indices]

    def copy_with_groups(self, group_ids: IntArray) -> "NeighborIndex":
        """Return a shallow copy of the index with these `group_ids` and without targets."""
        index = copy(self)
        row_group_ids = ensure_c_contiguous(group_ids, np.int64).reshape(len(self.tree.row_indices))
        index.tree = tree.attach_targets(self.tree._replace(group_ids=row_group_ids))
        return index

    def is_slowed_by_filter(self, k: int) -> bool:
        """Return whether a row filter, however permissive, disables a faster search for `k`."""
        has_duplicates = len(self.tree.points) < len(self.tree.row_indices)
        return has_duplicates or k >= self.tree.min_linear_scan_k

    def is_brute_force_faster(self, row_count: int, query_count: int) -> bool:
        """Return whether `search_subset` is the fastest search of a subset of `row_count` rows."""
        is_selective = row_count * row_count <= _SELECTIVITY_FACTOR * len(self.tree.row_indices)
        return row_count <= BRUTE_FORCE_ROW_COUNT or (
            is_selective and row_count * query_count <= _MAX_BRUTE_FORCE_PAIR_COUNT
        )

    def search_subset(
        self, subset_rows: IntArray, queries: FloatArray, k: int
    ) -> Sequence[NDArray[Any]]:
        """Return the arrays of `search_with_ties`, by brute force over `subset_rows`.

        `subset_rows` and `queries` must already satisfy `ensure_c_contiguous`.
        """
        points = self.tree.points
        reference_arguments = (
            points,
            self._point_indices,
            self.tree.targets,
            self.tree.class_count,
            self.tree.tie_keys,
        )
        if len(queries) == 1:
            return search_brute_force(*reference_arguments, subset_rows, queries, k)
        chunk_results = map_chunks(
            lambda chunk: search_brute_force(*reference_arguments, subset_rows, queries[chunk], k),
            len(queries),
            cost_per_row=len(subset_rows)
            * (points.shape[1] + _SELECTION_COST_PER_ROW)
            * _FLOAT64_COST,
            elements_per_row=2 * k + self.tree.class_count,
        )
        return concatenate_chunks(chunk_results)

    def is_rebuild_faster(self, row_count: int, query_count: int) -> bool:
        """Return whether a new tree of `row_count` rows is faster than filtering this tree."""
        total_row_count = len(self.tree.row_indices)
        return (
            query_count * total_row_count > _BUILD_COST_PER_ROW * row_count
            and row_count <= total_row_count * _MAX_SUBSET_FRACTION
        )

    def build_subset_index(self, subset_rows: IntArray) -> "NeighborIndex":
        """Return an index of only `subset_rows`, which keep their original row indices."""
        index = object.__new__(NeighborIndex)
        index.tree = tree.build_subset_tree(
            self.tree, subset_rows, self._point_indices[subset_rows]
        )
        index.cost_per_query = self.cost_per_query
        return index

    @cached_property
    def _point_indices(self) -> IntArray:
        """Each row's index in `tree.points`, shape (rows,)."""
        point_indices = np.empty_like(self.tree.row_indices)
        duplicate_counts = np.diff(self.tree.row_offsets)
        point_indices[self.tree.row_indices] = np.repeat(
            np.arange(len(duplicate_counts)), duplicate_counts
        )
        return point_indices
