"""Tree traversal for exact k-nearest-neighbour search.

Nearby queries are processed as a block, so that each leaf is read from memory once and compared
with two queries at a time. A query first scans the leaf that contains it and then the rest of that
branch, which usually gives a bound tight enough to prune most other nodes.

If k is a large fraction of the points, bounding boxes prune little and the bound decreases slowly.
The queries then do a linear scan of all leaves and select their candidates afterwards.
"""

from typing import Any

import numpy as np

from knnserve.jit import compile_inline, compile_kernel, compile_subroutine
from knnserve.jit.simd_float32 import (
    VECTOR_WIDTH,
    add_squared_difference,
    broadcast_element,
    broadcast_scalar,
    clamp_vector,
    compare_less_equal,
    count_trailing_zeros,
    load_vector,
    store_vector,
)
from knnserve.search.candidates import (
    SLOT_CANDIDATE_COUNT,
    SLOT_EXCLUDED_COUNT,
    SLOT_PRUNE_THRESHOLD,
    SLOT_QUERY_INDEX,
    SLOT_SORTED_COUNT,
    QueryBlock,
    add_candidates,
    compute_buffer_sizes,
    fill_candidates,
    get_initial_prune_threshold,
    prune_candidates,
)
from knnserve.search.row_filter import RowFilter, compute_allowed_mask, is_filter_active
from knnserve.search.squared_distances import (
    store_distances_by_differences,
    store_distances_by_products,
)
from knnserve.search.ties import get_accumulator_width
from knnserve.search.tree import SearchTree
from knnserve.transforms.kernel import run_transform_program
from knnserve.utils.arrays import Float32Array, FloatArray, IntArray

_TRAVERSAL_SLOT_COUNT = 256
_LINEAR_SCAN_SLOT_COUNT = 8
# Numba would compile an extra specialisation of a function for the Python literal 0.
_INT64_ZERO: Any = np.int64(0)
# Clamping to this magnitude keeps float32 squares finite. A query that is clamped has a rounding
# margin that makes every point a candidate.
_MAX_COORDINATE = 1e15


@compile_inline
def _find_query_leaf(tree: SearchTree, rotated_query: FloatArray) -> int:
    """Return the index of the leaf whose region contains `rotated_query`."""
    leaf, bit = 0, 1
    while bit < len(tree.splits):
        bit *= 2
    while bit > 1:
        bit >>= 1
        if leaf + bit < len(tree.splits):
            dimension, threshold = tree.splits[leaf + bit, 0], tree.splits[leaf + bit, 1]
            leaf += bit * (rotated_query[int(dimension)] >= threshold)
    return leaf


@compile_inline
def _scan_leaf(
    tree: SearchTree, block: QueryBlock, leaf: int, slots: IntArray, squares_buffer: Float32Array
) -> None:
    """Add the points of `leaf` within each slot's pruning bound to that slot's candidates."""
    allowed_mask = compute_allowed_mask(tree, block.row_filter, leaf)
    if not allowed_mask:
        return
    for start in range(0, len(slots), 2):
        pair = slots[start : start + 2]
        if tree.is_sparse:
            store_distances_by_products(
                tree, block, leaf, pair[0], pair[-1], squares_buffer, _INT64_ZERO
            )
        elif not store_distances_by_differences(
            tree, block, leaf, pair[0], pair[-1], squares_buffer
        ):
            continue
        for pair_index in range(len(pair)):
            slot, squares = pair[pair_index], squares_buffer[pair_index]
            mask = (
                compare_less_equal(load_vector(squares, 0), block.pruning_bounds[slot])
                & allowed_mask
            )
            if mask:
                add_candidates(tree, block, slot, leaf * VECTOR_WIDTH, mask, squares)


@compile_inline
def _scan_all_leaves(
    tree: SearchTree, block: QueryBlock, active_count: int, squares_buffer: Float32Array
) -> bool:
    """Compute the distances to all points, then select each active slot's candidates.

    Return False, with every candidate list empty, if one of the lists overflows.
    """
    for leaf in range(len(tree.leaves)):
        for slot in range(0, active_count, 2):
            start = slot * squares_buffer.shape[1] + leaf * VECTOR_WIDTH
            store_distances_by_products(
                tree, block, leaf, slot, min(slot + 1, active_count - 1), squares_buffer, start
            )
    for slot in range(active_count):
        if not fill_candidates(block, slot, squares_buffer[slot], len(tree.points)):
            block.slot_states[:, SLOT_CANDIDATE_COUNT] = 0
            return False
    return True


@compile_inline
def _assign_slots_to_children(
    boxes: Float32Array,
    node: int,
    block: QueryBlock,
    slots: IntArray,
    visited_nodes: IntArray,
    child_slots: IntArray,
    slot_counts: IntArray,
) -> None:
    """List, for each child of `node`, the slots whose pruning bound reaches its bounding box.

    The lists are written to `child_slots` and their lengths to `slot_counts`. A slot skips the
    child `visited_nodes[slot]`, which it has already scanned.
    """
    dimension_count, stride = boxes.shape[1], block.rotated_queries.shape[1]
    slot_counts[:] = 0
    for slot in slots:
        total = broadcast_scalar(0.0)
        for dimension in range(dimension_count):
            offset = (node * dimension_count + dimension) * 2 * VECTOR_WIDTH
            query = broadcast_element(block.rotated_queries, slot * stride + dimension)
            closest_point = clamp_vector(
                query, load_vector(boxes, offset), load_vector(boxes, offset + VECTOR_WIDTH)
            )
            total = add_squared_difference(total, query, closest_point)
        mask = compare_less_equal(total, block.pruning_bounds[slot])
        if visited_nodes[slot] // VECTOR_WIDTH == node:
            mask &= ~(1 << visited_nodes[slot] % VECTOR_WIDTH)
        while mask:
            child = count_trailing_zeros(mask)
            mask &= mask - 1
            child_slots[child, slot_counts[child]] = slot
            slot_counts[child] += 1


@compile_subroutine
def _visit_branch(
    tree: SearchTree,
    block: QueryBlock,
    branch: int,
    slots: IntArray,
    query_leaves: IntArray,
    child_slots: IntArray,
    slot_counts: IntArray,
    squares_buffer: Float32Array,
    is_first_pass: bool | np.bool_,
) -> None:
    """Scan the leaves of `branch` that `slots` reach, or only `query_leaves` if `is_first_pass`."""
    if is_first_pass:
        for child in range(VECTOR_WIDTH):
            slot_counts[child] = 0
        for slot in slots:
            child = query_leaves[slot] % VECTOR_WIDTH
            child_slots[child, slot_counts[child]] = slot
            slot_counts[child] += 1
    else:
        _assign_slots_to_children(
            tree.leaf_boxes, branch, block, slots, query_leaves, child_slots, slot_counts
        )
    # A leaf's index encodes its path, so XOR with the query's leaf visits near leaves first. Other
    # branches are visited sequentially, which suits the hardware prefetcher.
    first_child = (
        query_leaves[slots[0]] % VECTOR_WIDTH
        if query_leaves[slots[0]] // VECTOR_WIDTH == branch
        else 0
    )
    for visit_index in range(VECTOR_WIDTH):
        child = visit_index ^ first_child
        if slot_counts[child]:
            _scan_leaf(
                tree,
                block,
                branch * VECTOR_WIDTH + child,
                child_slots[child, : slot_counts[child]],
                squares_buffer,
            )


@compile_inline
def _find_run_end(keys: IntArray, start: int, count: int) -> int:
    """Return the end index of the run of equal `keys` that begins at `start`."""
    stop = start + 1
    while stop < count and keys[stop] == keys[start]:
        stop += 1
    return stop


@compile_inline
def _traverse_tree(
    tree: SearchTree,
    block: QueryBlock,
    slots: IntArray,
    query_nodes: IntArray,
    child_slots: IntArray,
    slot_counts: IntArray,
    squares_buffer: Float32Array,
) -> None:
    """Add every point that can be a neighbour to the candidates of `slots`.

    `query_nodes` has shape (2, slots): the leaf that contains each query, and its branch.
    """
    query_leaves, start = query_nodes[0], 0
    while start < len(slots):
        stop = _find_run_end(query_nodes[1], start, len(slots))
        for pass_index in range(2):
            query_branch = query_nodes[1, start]
            branch_slots = slots[start:stop]
            is_first_pass = pass_index == 0
            _visit_branch(
                tree,
                block,
                query_branch,
                branch_slots,
                query_leaves,
                child_slots[0],
                slot_counts[0],
                squares_buffer,
                is_first_pass,
            )
        start = stop
    if len(tree.leaf_boxes) == 1:
        return
    query_branch = query_nodes[1, len(slots) // 2]
    for top_visit_index in range(2 * len(tree.branch_boxes)):
        top_node = top_visit_index ^ (query_branch // VECTOR_WIDTH)
        if top_node < len(tree.branch_boxes):
            _assign_slots_to_children(
                tree.branch_boxes,
                top_node,
                block,
                slots,
                query_nodes[1],
                child_slots[1],
                slot_counts[1],
            )
            for visit_index in range(VECTOR_WIDTH):
                child = visit_index ^ (query_branch % VECTOR_WIDTH)
                if slot_counts[1, child]:
                    branch = top_node * VECTOR_WIDTH + child
                    branch_slots = child_slots[1, child, : slot_counts[1, child]]
                    _visit_branch(
                        tree,
                        block,
                        branch,
                        branch_slots,
                        query_leaves,
                        child_slots[0],
                        slot_counts[0],
                        squares_buffer,
                        np.bool_(False),
                    )


@compile_inline
def _sort_by_leaf(leaves: IntArray, order: IntArray, bin_offsets: IntArray) -> None:
    """Counting-sort the query indices into `order` by leaf, using `len(bin_offsets) - 1` bins."""
    leaf_count = 1
    for leaf in leaves:
        leaf_count = max(leaf_count, leaf + 1)
    bin_offsets[:] = 0
    for leaf in leaves:
        bin_offsets[leaf * (len(bin_offsets) - 1) // leaf_count + 1] += 1
    for bin_index in range(1, len(bin_offsets)):
        bin_offsets[bin_index] += bin_offsets[bin_index - 1]
    for query_index in range(len(leaves)):
        bin_index = leaves[query_index] * (len(bin_offsets) - 1) // leaf_count
        order[bin_offsets[bin_index]] = query_index
        bin_offsets[bin_index] += 1


@compile_inline
def _initialize_slot(
    block: QueryBlock, slot: int, query_index: int, rotated: FloatArray, is_linear_scan: bool
) -> None:
    """Load the `rotated` query into `slot`, and reset its pruning bound, candidates and heap."""
    squared_norm = 0.0
    clamped_squared_norm = 0.0
    nonzero_dimensions = block.nonzero_dimensions[slot]
    term_count = len(rotated)
    for dimension in range(len(rotated)):
        coordinate = np.float32(min(max(rotated[dimension], -_MAX_COORDINATE), _MAX_COORDINATE))
        block.rotated_queries[slot, dimension] = coordinate
        clamped_squared_norm += np.float64(coordinate) * coordinate
        squared_norm += rotated[dimension] * rotated[dimension]
    block.rotated_queries[slot, len(rotated)] = clamped_squared_norm
    rounding_margin = 4e-9 * squared_norm + 1e-30
    if len(nonzero_dimensions):
        term_count = 0
        for dimension in range(len(rotated)):
            nonzero_dimensions[term_count + 1] = dimension
            term_count += rotated[dimension] != 0
        nonzero_dimensions[0] = term_count
    if len(nonzero_dimensions) or is_linear_scan:
        # Each addition rounds a value of at most (|point| + |query|)² <= 8 |query|² + 2 distance²,
        # and the error can apply twice. The relative margin of the pruning bound covers the second
        # term.
        rounding_margin += 1.1e-6 * (term_count + 4) * squared_norm
    state = block.slot_states[slot]
    state[SLOT_QUERY_INDEX], state[SLOT_PRUNE_THRESHOLD] = (
        query_index,
        get_initial_prune_threshold(block.neighbor_indices.shape[1]),
    )
    state[SLOT_SORTED_COUNT] = state[SLOT_CANDIDATE_COUNT] = state[SLOT_EXCLUDED_COUNT] = 0
    block.rounding_margins[slot], block.pruning_bounds[slot] = rounding_margin, np.inf
    store_vector(block.smallest_squared_distances, slot * VECTOR_WIDTH, broadcast_scalar(np.inf))
    rows, distances = block.neighbor_indices[query_index], block.distances[query_index]
    for rank in range(len(rows)):
        rows[rank], distances[rank] = -1, np.inf


@compile_kernel
def find_nearest_neighbors(
    tree: SearchTree,
    queries: FloatArray,
    k: int,
    excluded_groups: IntArray,
    row_filter: RowFilter,
    detail_level: int,
) -> tuple[IntArray, FloatArray, FloatArray]:
    """Return the neighbours' row indices and distances, each (queries, k), and tie accumulators.

    `detail_level` determines how much of the result is computed and sorted. Equal distances are
    ordered by tie key. If fewer than k rows are eligible, the result is padded with index -1 and an
    infinite distance. If the tree has targets, a query's tie accumulator summarises the omitted
    rows at its k-th distance. `excluded_groups` is empty, or has one group ID per query to skip.
    """
    query_count, width = queries.shape
    rotated = run_transform_program(tree.rotation.instructions, tree.rotation.parameters, queries)
    query_leaves, order = np.empty(query_count, np.int64), np.empty(query_count, np.int64)
    is_linear_scan = k >= tree.min_linear_scan_k and not (
        len(excluded_groups) or is_filter_active(row_filter)
    )
    for query_index in range(query_count):
        query_leaves[query_index] = (
            0 if is_linear_scan else _find_query_leaf(tree, rotated[query_index])
        )
    _sort_by_leaf(
        query_leaves, order, np.empty(min(4 * query_count, len(tree.leaves)) + 1, np.int64)
    )

    block_size = max(
        1, min(query_count, _LINEAR_SCAN_SLOT_COUNT if is_linear_scan else _TRAVERSAL_SLOT_COUNT)
    )
    capacity, sort_buffer_size = compute_buffer_sizes(k)
    block = QueryBlock(
        queries,
        excluded_groups,
        row_filter,
        detail_level,
        np.empty((query_count, k), np.int64),
        np.empty((query_count, k), np.float64),
        np.zeros((query_count, get_accumulator_width(tree.class_count))),
        np.empty((block_size, width + 1), np.float32),
        np.empty((block_size, width + 1 if tree.is_sparse else 0), np.int32),
        np.empty(block_size, np.float64),
        np.empty(block_size, np.float32),
        np.empty((block_size, VECTOR_WIDTH), np.float32),
        np.empty((block_size, 5), np.int64),
        np.empty((block_size, capacity), np.int32),
        np.empty((block_size, capacity), np.float32),
        np.empty(capacity, np.float64),
        np.empty(sort_buffer_size, np.int32),
    )
    slots, query_nodes = np.empty(block_size, np.int64), np.empty((2, block_size), np.int64)
    child_slots = np.empty((2, VECTOR_WIDTH, block_size + 1), np.int64)
    slot_counts = np.empty((2, VECTOR_WIDTH), np.int64)
    # The buffer has one row per query whose distances are pending, and one to complete an odd pair.
    squares_buffer = np.empty(
        (
            block_size + 1 if is_linear_scan else 2,
            (len(tree.leaves) * is_linear_scan + 1) * VECTOR_WIDTH,
        ),
        np.float32,
    )
    for start in range(0, query_count, block_size):
        active_count = min(block_size, query_count - start)
        for slot in range(active_count):
            query_index = order[start + slot]
            slots[slot] = slot
            query_nodes[0, slot] = query_leaves[query_index]
            query_nodes[1, slot] = query_leaves[query_index] // VECTOR_WIDTH
            _initialize_slot(block, slot, query_index, rotated[query_index], is_linear_scan)
        if not (is_linear_scan and _scan_all_leaves(tree, block, active_count, squares_buffer)):
            _traverse_tree(
                tree,
                block,
                slots[:active_count],
                query_nodes,
                child_slots,
                slot_counts,
                squares_buffer,
            )
        prune_candidates(tree, block, _INT64_ZERO, active_count, np.bool_(True))
    return block.neighbor_indices, block.distances, block.tie_accumulators
