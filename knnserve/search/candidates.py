"""The candidate lists and result heaps of a block of queries.

A float32 distance only makes a point a candidate. `prune_candidates` recomputes the candidates'
distances in float64, so float32 rounding never changes a result. A query's pruning bound decreases
to the k-th smallest distance seen: after every leaf if k <= `VECTOR_WIDTH`, and otherwise whenever
the list reaches its prune threshold. A linear scan has all distances at once, so `fill_candidates`
builds its list in one pass.
"""

from typing import NamedTuple

import numpy as np

from knnserve.jit import compile_inline, compile_subroutine
from knnserve.jit.simd_float32 import (
    VECTOR_WIDTH,
    broadcast_scalar,
    clamp_vector,
    count_trailing_zeros,
    load_vector,
    shift_lanes,
    store_vector,
)
from knnserve.search.kth_smallest import collect_indices_less_equal, find_kth_upper_bound
from knnserve.search.ranking import (
    BINS_PER_POINT,
    Int32Array,
    compute_exact_distances,
    is_ranked_after,
    partition_nearest,
    push_heap,
    sort_approximately,
    sort_by_exact_distance,
    sort_heap,
    to_uint64,
)
from knnserve.search.row_filter import RowFilter, has_allowed_row, is_filter_active, is_row_allowed
from knnserve.search.ties import (
    TIE_ROW_COUNT,
    add_leading_ties,
    add_target,
    clear_accumulator,
    merge_accumulator,
)
from knnserve.search.tree import SearchTree
from knnserve.utils.arrays import Float32Array, FloatArray, IntArray

#: The detail levels of a result: only the neighbours' indices; their distances too, with the
#: nearest first; or indices and distances fully sorted. `DETAIL_APPROXIMATE` is the only inexact
#: level: it is `DETAIL_DISTANCES`, but may use the float32 distances.
DETAIL_INDICES, DETAIL_APPROXIMATE, DETAIL_DISTANCES, DETAIL_SORTED = range(4)
#: With more than this many candidates beyond k, sorting is faster than `partition_nearest`.
_MAX_PARTITION_EXCESS = 8


class QueryBlock(NamedTuple):
    """The state of the queries that traverse the tree together. Each occupies one slot."""

    #: Shape (queries, width).
    queries: FloatArray
    #: Shape (queries,): the group ID that each query skips. Empty to skip none.
    excluded_groups: IntArray
    row_filter: RowFilter
    detail_level: int
    #: Shape (queries, k). With `distances`, a max-heap whose root is the farthest neighbour.
    neighbor_indices: IntArray
    distances: FloatArray
    #: Shape (queries, accumulator width): the rows outside the heap that tie with its root.
    tie_accumulators: FloatArray
    #: Shape (slots, width + 1): the rotated query, followed by its squared norm.
    rotated_queries: Float32Array
    #: Shape (slots, 1 + width), for sparse trees: the count of nonzero dimensions, then their
    #: indices.
    nonzero_dimensions: Int32Array
    #: Shape (slots,): the maximum error in a squared distance from rounding the query to float32.
    rounding_margins: FloatArray
    #: Shape (slots,): no point beyond this squared float32 distance can be a neighbour.
    pruning_bounds: Float32Array
    #: Shape (slots, VECTOR_WIDTH): the smallest squared distances seen, ascending. Used only if k
    #: <= VECTOR_WIDTH.
    smallest_squared_distances: Float32Array
    #: Shape (slots, 5), indexed by the `SLOT_*` constants.
    slot_states: IntArray
    #: Shape (slots, capacity): the candidates' point indices.
    candidate_points: Int32Array
    #: Shape (slots, capacity): the candidates' squared float32 distances.
    candidate_squared_distances: Float32Array
    #: Shape (capacity,): scratch space for the float64 distances of one slot's candidates.
    exact_distances: FloatArray
    #: Shape (sort buffer size,): scratch space for sorting one slot's candidates.
    sort_buffer: Int32Array


# The columns of `QueryBlock.slot_states`: the query index, the last result of `push_heap`, the
# candidate count, the count that triggers the next pruning, and the number of candidates whose rows
# may all be in the excluded group.
(
    SLOT_QUERY_INDEX,
    SLOT_SORTED_COUNT,
    SLOT_CANDIDATE_COUNT,
    SLOT_PRUNE_THRESHOLD,
    SLOT_EXCLUDED_COUNT,
) = range(5)


@compile_inline
def compute_buffer_sizes(k: int) -> tuple[int, int]:
    """Return the capacity of a candidate list and the size of `QueryBlock.sort_buffer`."""
    # The capacity is odd, so that different slots map to different cache sets.
    capacity = (2 * k + 5 * VECTOR_WIDTH) | 1
    return capacity, (BINS_PER_POINT + 1) * capacity + 2


@compile_inline
def _tighten_bound(block: QueryBlock, slot: int, squared_distance: float) -> None:
    """Lower the slot's pruning bound, given that k rows lie within `squared_distance`.

    With unit roundoff u = 2**-24, rounding changes a distance r by at most u * (2 * |query| + r).
    Summation adds a relative error of width * u to its square, or twice that with dot products. The
    margin covers both errors twice: for the k-th point seen, and for a pruned point.
    """
    margin = 1.0002 + 7e-7 * block.rotated_queries.shape[1]
    block.pruning_bounds[slot] = min(
        block.pruning_bounds[slot], squared_distance * margin + block.rounding_margins[slot]
    )


@compile_inline
def _compact_candidates(block: QueryBlock, slot: int) -> int:
    """Remove the candidates beyond the pruning bound, and return the remaining count."""
    points, squares, limit = (
        block.candidate_points[slot],
        block.candidate_squared_distances[slot],
        block.pruning_bounds[slot],
    )
    retained_count = 0
    for index in range(block.slot_states[slot, SLOT_CANDIDATE_COUNT]):
        squared_distance = squares[index]
        points[to_uint64(retained_count)], squares[to_uint64(retained_count)] = (
            points[index],
            squared_distance,
        )
        retained_count += squared_distance <= limit
    return retained_count


@compile_inline
def fill_candidates(block: QueryBlock, slot: int, squares: Float32Array, point_count: int) -> bool:
    """Select the slot's candidates from the squared distances of all `point_count` points.

    Return False if ties make the candidates exceed the list's capacity.
    """
    k, points, candidate_squares = (
        block.neighbor_indices.shape[1],
        block.candidate_points[slot],
        block.candidate_squared_distances[slot],
    )
    _tighten_bound(
        block,
        slot,
        find_kth_upper_bound(squares, point_count, k, 1 + min(k >> 2, point_count >> 8)),
    )
    candidate_count = collect_indices_less_equal(
        squares, point_count, block.pruning_bounds[slot], points
    )
    for index in range(candidate_count):
        candidate_squares[index] = squares[to_uint64(points[index])]
    block.slot_states[slot, SLOT_CANDIDATE_COUNT] = max(candidate_count, 0)
    return candidate_count >= 0


@compile_subroutine
def prune_candidates(
    tree: SearchTree, block: QueryBlock, first_slot: int, stop_slot: int, is_final: np.bool_
) -> None:
    """Prune a range of slots in one call, because passing `tree` and `block` is expensive."""
    for slot in range(first_slot, stop_slot):
        _prune_slot(tree, block, slot, is_final)


@compile_inline
def _prune_slot(tree: SearchTree, block: QueryBlock, slot: int, is_final: np.bool_) -> None:
    """Discard the slot's candidates that lie beyond its tightened pruning bound.

    If the list is still nearly full, or if `is_final`, compute the exact distances and merge the
    candidates into the query's result.
    """
    state, k, capacity = (
        block.slot_states[slot],
        block.neighbor_indices.shape[1],
        block.candidate_points.shape[1],
    )
    candidates, squares, count = (
        block.candidate_points[slot],
        block.candidate_squared_distances[slot],
        state[SLOT_CANDIDATE_COUNT],
    )
    required_count = k + state[SLOT_EXCLUDED_COUNT]
    if count > required_count + (required_count >> 7):
        _tighten_bound(
            block, slot, find_kth_upper_bound(squares, count, required_count, required_count >> 7)
        )
        count = _compact_candidates(block, slot)
    state[SLOT_CANDIDATE_COUNT], state[SLOT_PRUNE_THRESHOLD] = (
        count,
        min(count + k // 2 + VECTOR_WIDTH, capacity - 2 * VECTOR_WIDTH),
    )
    if not is_final and count + k // 4 + VECTOR_WIDTH < capacity - 2 * VECTOR_WIDTH:
        return
    state[SLOT_CANDIDATE_COUNT], state[SLOT_PRUNE_THRESHOLD], state[SLOT_EXCLUDED_COUNT] = (
        0,
        get_initial_prune_threshold(k),
        0,
    )

    query_index, sorted_count = state[SLOT_QUERY_INDEX], state[SLOT_SORTED_COUNT]
    rows = block.neighbor_indices[query_index]
    distances = block.distances[query_index]
    exact_distances = block.exact_distances
    tie_accumulator = block.tie_accumulators[query_index]
    # The heap can be bypassed if it is empty, each point is one row and no group is excluded.
    can_skip_heap = (
        is_final
        and not (sorted_count or len(block.excluded_groups))
        and len(tree.points) == len(tree.row_indices)
    )
    needs_sort = (
        not can_skip_heap
        or block.detail_level == DETAIL_SORTED
        or count > k + _MAX_PARTITION_EXCESS
    )
    points = block.sort_buffer if needs_sort else candidates
    scratch = block.sort_buffer[capacity:]
    max_displacement = 0
    if needs_sort:
        max_displacement = sort_approximately(candidates, squares, count, points, scratch)
    for index in range(count):
        point = to_uint64(points[index])
        scratch[index] = tree.row_indices[
            point if can_skip_heap else to_uint64(tree.row_offsets[point])
        ]
    if can_skip_heap and block.detail_level == DETAIL_INDICES and count <= k:
        for rank in range(count):
            rows[rank] = scratch[rank]
        return
    # A query far from the centre has a rounding margin of more than one unit of distance.
    is_accurate = block.rounding_margins[slot] < tree.scale * tree.scale
    if block.detail_level == DETAIL_APPROXIMATE and is_accurate and not needs_sort:
        inverse_scale = 1 / tree.scale
        for index in range(count):
            exact_distances[index] = np.sqrt(squares[index]) * inverse_scale
    else:
        query = block.queries[query_index]
        compute_exact_distances(tree.points, query, points, count, exact_distances)
    if needs_sort:
        sort_by_exact_distance(
            points, exact_distances, scratch, count, max_displacement, tree.tie_keys
        )
    else:
        partition_nearest(scratch, exact_distances, count, k, tree.tie_keys)
    if can_skip_heap:
        for rank in range(min(count, k)):
            rows[rank], distances[rank] = scratch[rank], exact_distances[rank]
        if count > k and len(tree.targets):
            kth_distance = exact_distances[k - 1]
            for rank in range(0 if needs_sort else k):
                kth_distance = max(kth_distance, exact_distances[rank])
            add_leading_ties(
                tie_accumulator,
                tree.class_count,
                tree.targets,
                scratch[k:count],
                exact_distances[k:],
                kth_distance,
            )
        return
    for index in range(count):
        point, distance = to_uint64(points[index]), exact_distances[index]
        if distance > distances[0]:
            break
        for row_offset in range(tree.row_offsets[point], tree.row_offsets[point + to_uint64(1)]):
            row = tree.row_indices[to_uint64(row_offset)]
            if not is_ranked_after(distances[0], rows[0], distance, row, tree.tie_keys):
                if len(tree.targets) and rows[0] >= 0 and distance == distances[0]:
                    _accumulate_duplicates(tree, block, query_index, points[index], row_offset)
                break
            if not _is_eligible(tree, block, query_index, row_offset):
                continue
            evicted_row, evicted_distance = rows[0], distances[0]
            sorted_count = push_heap(rows, distances, sorted_count, row, distance, tree.tie_keys)
            if len(tree.targets) and evicted_row >= 0:
                if evicted_distance == distances[0]:
                    add_target(
                        tie_accumulator, tree.class_count, tree.targets[to_uint64(evicted_row)], 1.0
                    )
                elif tie_accumulator[TIE_ROW_COUNT]:
                    clear_accumulator(tie_accumulator)
    state[SLOT_SORTED_COUNT] = sorted_count
    scaled_kth_distance = distances[0] * tree.scale
    _tighten_bound(block, slot, scaled_kth_distance * scaled_kth_distance)
    if is_final:
        sort_heap(rows, distances, sorted_count, tree.tie_keys)


@compile_inline
def _is_eligible(tree: SearchTree, block: QueryBlock, query_index: int, row_offset: int) -> bool:
    """Return whether `tree.row_indices[row_offset]` passes the filter and group exclusion."""
    if not is_row_allowed(tree, block.row_filter, row_offset):
        return False
    return (
        len(block.excluded_groups) == 0
        or tree.group_ids[tree.row_indices[to_uint64(row_offset)]]
        != block.excluded_groups[query_index]
    )


@compile_inline
def _accumulate_duplicates(
    tree: SearchTree, block: QueryBlock, query_index: int, point: int, first_offset: int
) -> None:
    """Add the eligible rows of `point`, from `first_offset` on, to the query's tie accumulator."""
    accumulator, start, stop = (
        block.tie_accumulators[query_index],
        tree.row_offsets[point],
        tree.row_offsets[point + 1],
    )
    sign, is_unrestricted = (
        1.0,
        not (is_filter_active(block.row_filter) or len(block.excluded_groups)),
    )
    if is_unrestricted and stop - first_offset >= len(accumulator) + first_offset - start:
        # It is faster to add the point's accumulator and subtract the rows before `first_offset`.
        merge_accumulator(accumulator, tree.class_count, tree.point_accumulators[start:])
        sign, first_offset, stop = -1.0, start, first_offset
    for row_offset in range(first_offset, stop):
        if _is_eligible(tree, block, query_index, row_offset):
            add_target(
                accumulator,
                tree.class_count,
                tree.targets[to_uint64(tree.row_indices[to_uint64(row_offset)])],
                sign,
            )


@compile_inline
def get_initial_prune_threshold(k: int) -> int:
    """Return the candidate count above which a new list is first pruned."""
    return k + k // 2 if k > VECTOR_WIDTH else 3 * VECTOR_WIDTH


@compile_inline
def add_candidates(
    tree: SearchTree,
    block: QueryBlock,
    slot: int,
    first_point: int,
    mask: int,
    squares: Float32Array,
) -> None:
    """Append the point `first_point + lane` for each lane set in `mask`, and prune if needed.

    `squares[lane]` is that point's squared float32 distance.
    """
    points, candidate_squares, state = (
        block.candidate_points[slot],
        block.candidate_squared_distances[slot],
        block.slot_states[slot],
    )
    candidate_count = state[SLOT_CANDIDATE_COUNT]
    k = block.neighbor_indices.shape[1]
    smallest = load_vector(block.smallest_squared_distances, slot * VECTOR_WIDTH)
    has_deletions = len(block.row_filter.deletion_revisions) > 0
    while mask:
        lane = count_trailing_zeros(mask)
        mask &= mask - 1
        point, squared_distance = first_point + lane, squares[to_uint64(lane)]
        if has_deletions and not has_allowed_row(tree, block.row_filter, point):
            continue
        points[to_uint64(candidate_count)], candidate_squares[to_uint64(candidate_count)] = (
            point,
            squared_distance,
        )
        candidate_count += 1
        if len(block.excluded_groups):
            group_id = tree.group_ids[tree.row_indices[tree.row_offsets[point]]]
            if group_id == block.excluded_groups[state[SLOT_QUERY_INDEX]]:
                state[SLOT_EXCLUDED_COUNT] += 1
                continue
        if k <= VECTOR_WIDTH:
            # This is a branchless insertion into a sorted vector.
            smallest = clamp_vector(
                broadcast_scalar(squared_distance),
                shift_lanes(broadcast_scalar(0.0), smallest),
                smallest,
            )
    state[SLOT_CANDIDATE_COUNT] = candidate_count
    if k <= VECTOR_WIDTH:
        store_vector(block.smallest_squared_distances, slot * VECTOR_WIDTH, smallest)
        _tighten_bound(block, slot, block.smallest_squared_distances[slot, k - 1])
    if candidate_count > state[SLOT_PRUNE_THRESHOLD]:
        # Numba would compile a separate specialisation for each Python literal.
        prune_candidates(tree, block, slot, slot + 1, np.bool_(False))
