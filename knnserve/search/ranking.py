"""Sorting a query's candidates by exact distance, and the max-heap of its k nearest rows."""

import numpy as np
from numpy.typing import NDArray

from knnserve.jit import compile_inline
from knnserve.jit.simd_float32 import VECTOR_WIDTH, load_vector, mask_trailing_lanes, store_ranks
from knnserve.jit.simd_float64 import VECTOR_WIDTH_F64, store_distances
from knnserve.search.ties import TieKeyArray, compute_tie_key
from knnserve.utils.arrays import Float32Array, FloatArray, IntArray

BINS_PER_POINT = 2

Int32Array = NDArray[np.int32]
#: An unsigned index avoids Numba's check for negative indices, which doubles the cost of a tight
#: loop.
to_uint64 = np.uint64


@compile_inline
def sort_approximately(
    points: Int32Array, squares: Float32Array, count: int, output: Int32Array, scratch: Int32Array
) -> int:
    """Write the first `count` `points` to `output`, approximately sorted by `squares`.

    Return an estimate of the maximum displacement from sorted order. It is 0 only if the order is
    exact and all squared distances are distinct.
    """
    if count <= VECTOR_WIDTH:
        # Equal values share the higher rank, so ties make the sum of the ranks too large.
        vector = mask_trailing_lanes(load_vector(squares, 0), count)
        if 2 * store_ranks(scratch, vector, count) == count * (count + 1):
            for index in range(count):
                output[to_uint64(scratch[index] - 1)] = points[index]
            return 0
    return _sort_into_bins(points, squares, count, output, scratch)


@compile_inline
def _sort_into_bins(
    points: Int32Array,
    squares: Float32Array,
    count: int,
    output: Int32Array,
    bin_offsets: Int32Array,
) -> int:
    """Counting-sort `points` into bins of equal width, and return the largest bin's size."""
    low = high = squares[0]
    for index in range(count):
        low, high = min(low, squares[index]), max(high, squares[index])
    bin_count, max_bin_size = BINS_PER_POINT * count, 0
    bin_scale = (bin_count - 1) / (np.float64(high - low) + 1e-300)
    for bin_index in range(bin_count + 1):
        bin_offsets[bin_index] = 0
    for index in range(count):
        bin_offsets[to_uint64(int((squares[index] - low) * bin_scale) + 1)] += 1
    total = 0
    for bin_index in range(bin_count + 1):
        max_bin_size = max(max_bin_size, bin_offsets[bin_index])
        total += bin_offsets[bin_index]
        bin_offsets[bin_index] = total
    for index in range(count):
        point_bin = to_uint64(int((squares[index] - low) * bin_scale))
        output[to_uint64(bin_offsets[point_bin])] = points[index]
        bin_offsets[point_bin] += 1
    return max_bin_size


@compile_inline
def compute_exact_distances(
    coordinates: FloatArray,
    query: FloatArray,
    points: Int32Array,
    count: int,
    distances: FloatArray,
) -> None:
    """Write the float64 distances from `query` to the first `count` `points` to `distances`.

    `points` and `distances` need capacity for `VECTOR_WIDTH_F64` elements of padding.
    """
    for padding_index in range(VECTOR_WIDTH_F64):
        points[to_uint64(count + padding_index)] = 0
    for start in range(0, count, VECTOR_WIDTH_F64):
        store_distances(coordinates, query, len(query), points, start, distances)


@compile_inline
def partition_nearest(
    rows: Int32Array, distances: FloatArray, count: int, k: int, tie_keys: TieKeyArray
) -> None:
    """Move the k nearest rows to the front, unordered except that the nearest is first.

    The other rows follow in ascending order. This is a partial selection sort, so `count` should be
    only slightly greater than k.
    """
    for size in range(count, k, -1):
        farthest_index, distance, row = 0, distances[0], rows[0]
        for index in range(size):
            if distances[index] >= distance and is_ranked_after(
                distances[index], rows[index], distance, row, tie_keys
            ):
                farthest_index, distance, row = index, distances[index], rows[index]
        rows[farthest_index], distances[farthest_index] = rows[size - 1], distances[size - 1]
        rows[size - 1], distances[size - 1] = row, distance
    nearest_index, distance = 0, distances[0]
    for index in range(min(count, k)):
        if distances[index] < distance:
            nearest_index, distance = index, distances[index]
    rows[0], rows[nearest_index], distances[0], distances[nearest_index] = (
        rows[nearest_index],
        rows[0],
        distance,
        distances[0],
    )


@compile_inline
def sort_by_exact_distance(
    points: Int32Array,
    distances: FloatArray,
    rows: Int32Array,
    count: int,
    max_displacement: int,
    tie_keys: TieKeyArray,
) -> None:
    """Shellsort `points`, `distances` and `rows` together, by distance and then by tie key.

    `max_displacement` estimates how far an element is from its sorted index, and sets the first
    gap.
    """
    gap = 0
    for index in range(1, count):
        gap |= distances[to_uint64(index - 1)] >= distances[to_uint64(index)]
    while 0 < 9 * gap < max_displacement:
        gap = 3 * gap + 1
    while gap:
        for index in range(gap, count):
            if distances[to_uint64(index - gap)] < distances[to_uint64(index)]:
                continue
            point = points[to_uint64(index)]
            distance = distances[to_uint64(index)]
            row = rows[to_uint64(index)]
            insert_index = index
            while insert_index >= gap and is_ranked_after(
                distances[to_uint64(insert_index - gap)],
                rows[to_uint64(insert_index - gap)],
                distance,
                row,
                tie_keys,
            ):
                destination, insert_index = to_uint64(insert_index), insert_index - gap
                points[destination], distances[destination], rows[destination] = (
                    points[to_uint64(insert_index)],
                    distances[to_uint64(insert_index)],
                    rows[to_uint64(insert_index)],
                )
            (
                points[to_uint64(insert_index)],
                distances[to_uint64(insert_index)],
                rows[to_uint64(insert_index)],
            ) = (
                point,
                distance,
                row,
            )
        gap //= 3


@compile_inline
def is_ranked_after(
    distance: float, row: int, other_distance: float, other_row: int, tie_keys: TieKeyArray
) -> bool:
    """Return whether `row` sorts after `other_row`, by distance and then by tie key."""
    if len(tie_keys) and distance == other_distance and min(row, other_row) >= 0:
        return bool(tie_keys[to_uint64(row)] > tie_keys[to_uint64(other_row)])
    has_higher_key = compute_tie_key(row) > compute_tie_key(other_row)
    return (distance > other_distance) | ((distance == other_distance) & has_higher_key)


@compile_inline
def _replace_root(
    rows: IntArray,
    distances: FloatArray,
    size: int,
    row: int,
    distance: float,
    tie_keys: TieKeyArray,
) -> None:
    """Replace the root of the max-heap of `size` rows, and sift the new row down."""
    parent, child = 0, 1
    while child < size:
        sibling = min(child + 1, size - 1)
        child += is_ranked_after(
            distances[sibling], rows[sibling], distances[child], rows[child], tie_keys
        )
        if not is_ranked_after(distances[child], rows[child], distance, row, tie_keys):
            break
        rows[parent], distances[parent] = rows[child], distances[child]
        parent, child = child, 2 * child + 1
    rows[parent], distances[parent] = row, distance


@compile_inline
def push_heap(
    rows: IntArray,
    distances: FloatArray,
    sorted_count: int,
    row: int,
    distance: float,
    tie_keys: TieKeyArray,
) -> int:
    """Replace the farthest row of the max-heap with `row`, and return the new `sorted_count`.

    While rows arrive in ascending order they fill the heap from its end, which keeps it sorted
    without sifting. `sorted_count` counts those rows, and is -1 once a row has needed sifting.
    """
    free_index = len(rows) - 1 - sorted_count
    if sorted_count == 0 or (
        0 < sorted_count < len(rows)
        and is_ranked_after(
            distance, row, distances[free_index + 1], rows[free_index + 1], tie_keys
        )
    ):
        rows[free_index], distances[free_index] = row, distance
        return sorted_count + 1
    _replace_root(rows, distances, len(rows), row, distance, tie_keys)
    return -1


@compile_inline
def sort_heap(
    rows: IntArray, distances: FloatArray, sorted_count: int, tie_keys: TieKeyArray
) -> None:
    """Sort the max-heap in place, nearest first. If `sorted_count` >= 0, reversal suffices."""
    if sorted_count >= 0:
        for left in range(len(rows) // 2):
            right = to_uint64(len(rows) - 1 - left)
            rows[left], rows[right] = rows[right], rows[left]
            distances[left], distances[right] = distances[right], distances[left]
        return
    for size in range(len(rows) - 1, 0, -1):
        row, distance = rows[size], distances[size]
        rows[size], distances[size] = rows[0], distances[0]
        _replace_root(rows, distances, size, row, distance, tie_keys)
