"""Selection of the k smallest float32 values, by SIMD counting against a threshold."""

from typing import Any

import numpy as np

from knnserve.jit import compile_inline, compile_subroutine
from knnserve.jit.simd_float32 import (
    VECTOR_WIDTH,
    broadcast_scalar,
    compare_less_equal,
    compute_maximum,
    compute_minimum,
    count_less_equal,
    load_vector,
    reduce_max,
    select_by_rank,
    store_bit_indices,
    store_vector,
)
from knnserve.search.ranking import Int32Array
from knnserve.utils.arrays import Float32Array

_MAX_ITERATION_COUNT = 32
#: Up to this k, the k-th smallest of the per-lane minima is already a tight bound.
_MAX_K_FOR_LANE_MINIMA = 20


@compile_subroutine
def find_kth_upper_bound(values: Float32Array, count: int, k: int, max_excess: int) -> Any:
    """Return a float32 upper bound on the k-th smallest of `values[:count]`, or infinity.

    Interpolation search lowers the bound until about `k + max_excess` values are within it, unless
    ties prevent that. The values must be non-negative, except for NaN padding in the last vector.
    The `VECTOR_WIDTH` elements after `count` are overwritten.
    """
    store_vector(values, count, broadcast_scalar(np.nan))
    lane_minima, lane_maxima = broadcast_scalar(np.inf), broadcast_scalar(0.0)
    for offset in range(0, count, VECTOR_WIDTH):
        vector = load_vector(values, offset)
        lane_minima, lane_maxima = (
            compute_minimum(vector, lane_minima),
            compute_maximum(vector, lane_maxima),
        )
    high = np.float32(
        select_by_rank(lane_minima, min(count, VECTOR_WIDTH), k) if k <= VECTOR_WIDTH else np.inf
    )
    if count <= VECTOR_WIDTH or (k <= _MAX_K_FOR_LANE_MINIMA and max_excess):
        return high
    low, middle, high = np.float32(0), min(high, reduce_max(lane_maxima)), np.float32(np.inf)
    low_root = high_root = np.float32(0)
    target_root = np.sqrt(np.float32(k + 0.5 * max_excess))
    for _ in range(_MAX_ITERATION_COUNT):
        selected_count = count_less_equal(values, count, middle)
        if selected_count < k:
            low, low_root = middle, np.sqrt(np.float32(selected_count))
        else:
            high, high_root = middle, np.sqrt(np.float32(selected_count))
        # The count grows faster than linearly with the threshold, so its square root is
        # interpolated.
        fraction = min(
            max((target_root - low_root) / (high_root - low_root), np.float32(0.1)), np.float32(0.9)
        )
        middle = low + fraction * (high - low)
        if k <= selected_count <= k + max_excess or not low < middle < high:
            break
    return high


@compile_inline
def collect_indices_less_equal(
    values: Float32Array, count: int, limit: float, output: Int32Array
) -> int:
    """Write the indices of the `values` that are at most `limit` to `output`.

    Return their count, or -1 if `output` is too small. `values` must have the NaN padding that
    `find_kth_upper_bound` writes.
    """
    selected_count, capacity = 0, len(output) - 2 * VECTOR_WIDTH
    for offset in range(0, count, VECTOR_WIDTH):
        mask = compare_less_equal(load_vector(values, offset), limit)
        if mask:
            selected_count = store_bit_indices(output, selected_count, mask, offset)
            if selected_count > capacity:
                return -1
    return selected_count
