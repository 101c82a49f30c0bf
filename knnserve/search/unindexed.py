"""The search of the rows that were added after a tree was built."""

from typing import NamedTuple

import numpy as np

from knnserve.jit import compile_allocating_subroutine, compile_inline, compile_kernel
from knnserve.jit.simd_float64 import VECTOR_WIDTH_F64
from knnserve.search.ranking import compute_exact_distances, is_ranked_after, to_uint64
from knnserve.search.ties import TieKeyArray, add_target, clear_accumulator
from knnserve.utils.arrays import FloatArray, IntArray


class UnindexedRows(NamedTuple):
    """The rows that follow those of a tree."""

    #: The row index of `points[0]`.
    first_row: int
    #: Shape (unindexed rows, width).
    points: FloatArray
    #: The indices in `points` of the rows to search.
    point_indices: IntArray
    #: Shape (rows,): the tie keys of all rows, including the tree's.
    tie_keys: TieKeyArray
    #: Shape (rows,): the targets of all rows. Empty if the model's rows have not changed.
    targets: FloatArray


@compile_inline
def _insert_row(
    unindexed: UnindexedRows,
    class_count: int,
    rows: IntArray,
    distances: FloatArray,
    accumulator: FloatArray,
    row: int,
    distance: float,
) -> None:
    """Insert `row`, which is at most as far as the last of the sorted `rows`, and drop the last."""
    rank = len(rows) - 1
    omitted_row, omitted_distance = row, distance
    if is_ranked_after(distances[rank], rows[rank], distance, row, unindexed.tie_keys):
        omitted_row, omitted_distance = rows[rank], distances[rank]
        while rank and is_ranked_after(
            distances[rank - 1], rows[rank - 1], distance, row, unindexed.tie_keys
        ):
            rows[rank], distances[rank] = rows[rank - 1], distances[rank - 1]
            rank -= 1
        rows[rank], distances[rank] = row, distance
    if omitted_row >= 0 and omitted_distance == distances[-1]:
        add_target(accumulator, class_count, unindexed.targets[omitted_row], 1.0)
    else:
        clear_accumulator(accumulator)


@compile_allocating_subroutine
def insert_unindexed_rows(
    unindexed: UnindexedRows,
    class_count: int,
    queries: FloatArray,
    neighbor_indices: IntArray,
    distances: FloatArray,
    tie_accumulators: FloatArray,
) -> None:
    """Update the sorted result of a search in place, as if it had included the `unindexed` rows."""
    count = len(unindexed.point_indices)
    if not count:
        return
    point_indices = np.empty(count + VECTOR_WIDTH_F64, np.int32)
    point_distances = np.empty(count + VECTOR_WIDTH_F64)
    for index in range(count):
        point_indices[index] = unindexed.point_indices[index]
    for query_index in range(len(queries)):
        compute_exact_distances(
            unindexed.points, queries[query_index], point_indices, count, point_distances
        )
        kth_distance = distances[query_index, -1]
        for index in range(count):
            if point_distances[to_uint64(index)] <= kth_distance:
                _insert_row(
                    unindexed,
                    class_count,
                    neighbor_indices[query_index],
                    distances[query_index],
                    tie_accumulators[query_index],
                    unindexed.first_row + point_indices[index],
                    point_distances[index],
                )
                kth_distance = distances[query_index, -1]


@compile_kernel
def merge_unindexed_rows(
    unindexed: UnindexedRows,
    class_count: int,
    queries: FloatArray,
    neighbor_indices: IntArray,
    distances: FloatArray,
    tie_accumulators: FloatArray,
) -> None:
    """Call `insert_unindexed_rows` from Python."""
    insert_unindexed_rows(
        unindexed, class_count, queries, neighbor_indices, distances, tie_accumulators
    )
