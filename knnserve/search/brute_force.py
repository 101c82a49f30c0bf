"""Brute-force search over a small subset of rows, for which building a tree is slower."""

import numpy as np

from knnserve.jit import compile_kernel
from knnserve.jit.simd_float32 import VECTOR_WIDTH
from knnserve.jit.simd_float64 import TILE_ROW_COUNT, VECTOR_WIDTH_F64, store_squared_distance_tile
from knnserve.search.kth_smallest import collect_indices_less_equal, find_kth_upper_bound
from knnserve.search.ranking import (
    BINS_PER_POINT,
    sort_approximately,
    sort_by_exact_distance,
    to_uint64,
)
from knnserve.search.ties import TieKeyArray, add_leading_ties, get_accumulator_width
from knnserve.utils.arrays import FloatArray, IntArray


@compile_kernel
def search_brute_force(
    points: FloatArray,
    point_indices: IntArray,
    targets: FloatArray,
    class_count: int,
    tie_keys: TieKeyArray,
    subset_rows: IntArray,
    queries: FloatArray,
    k: int,
) -> tuple[IntArray, FloatArray, FloatArray]:
    """Return the same arrays as `find_nearest_neighbors`, searching only `subset_rows`.

    The coordinates of a row are `points[point_indices[row]]`.
    """
    row_count, width = len(subset_rows), points.shape[1]
    padded_count, capacity = (
        (row_count + VECTOR_WIDTH_F64 - 1) // VECTOR_WIDTH_F64 * VECTOR_WIDTH_F64,
        row_count + 3 * VECTOR_WIDTH,
    )
    transposed, tile = np.empty(width * padded_count), np.empty(TILE_ROW_COUNT * width)
    tile_squares, exact_distances = np.empty(TILE_ROW_COUNT * padded_count), np.empty(capacity)
    float32_squares = np.empty(capacity, np.float32)
    workspace = np.empty((4 + BINS_PER_POINT) * capacity, np.int32)
    candidates = workspace[:capacity]
    sorted_candidates = workspace[capacity:]
    scratch = workspace[2 * capacity :]
    neighbor_indices, distances = np.empty((len(queries), k), np.int64), np.empty((len(queries), k))
    tie_accumulators = np.zeros((len(queries), get_accumulator_width(class_count)))
    for index in range(padded_count):
        candidates[index] = index
        point_index = point_indices[subset_rows[min(index, row_count - 1)]]
        for dimension in range(width):
            transposed[to_uint64(dimension * padded_count + index)] = points[point_index, dimension]
    for query_index in range(len(queries)):
        if query_index % TILE_ROW_COUNT == 0:
            for tile_row in range(TILE_ROW_COUNT):
                source_index = min(query_index + tile_row, len(queries) - 1)
                for dimension in range(width):
                    tile[to_uint64(tile_row * width + dimension)] = queries[
                        to_uint64(source_index), dimension
                    ]
            for start in range(0, padded_count, VECTOR_WIDTH_F64):
                store_squared_distance_tile(
                    tile, width, transposed[start:], padded_count, tile_squares[start:]
                )
        query_squares = tile_squares[query_index % TILE_ROW_COUNT * padded_count :]
        candidate_count = row_count
        for index in range(padded_count):
            float32_squares[index] = min(query_squares[index], 1e38)
        if row_count > max(k, VECTOR_WIDTH):
            # The margin retains distinct squared distances that have the same square root.
            limit = (
                find_kth_upper_bound(float32_squares, row_count, k, 1 + (k >> 3)) * 1.000001 + 1e-30
            )
            candidate_count = collect_indices_less_equal(
                float32_squares, row_count, limit, candidates
            )
            for index in range(candidate_count):
                float32_squares[index] = float32_squares[to_uint64(candidates[index])]
        max_displacement = sort_approximately(
            candidates, float32_squares, candidate_count, sorted_candidates, scratch
        )
        # If the order is already exact, only the next row can tie with the k-th.
        candidate_count = candidate_count if max_displacement else min(candidate_count, k + 1)
        for index in range(candidate_count):
            candidate = to_uint64(sorted_candidates[index])
            exact_distances[index] = query_squares[candidate]
            scratch[index] = subset_rows[candidate]
        for index in range(candidate_count):
            exact_distances[index] = np.sqrt(exact_distances[index])
        sort_by_exact_distance(
            sorted_candidates, exact_distances, scratch, candidate_count, max_displacement, tie_keys
        )
        for rank in range(min(k, candidate_count)):
            neighbor_indices[query_index, rank] = scratch[rank]
        for rank in range(min(k, candidate_count)):
            distances[query_index, rank] = exact_distances[rank]
        for rank in range(candidate_count, k):
            neighbor_indices[query_index, rank], distances[query_index, rank] = -1, np.inf
        if candidate_count > k and len(targets):
            add_leading_ties(
                tie_accumulators[query_index],
                class_count,
                targets,
                scratch[k:candidate_count],
                exact_distances[k:],
                exact_distances[k - 1],
            )
    return neighbor_indices, distances, tie_accumulators
