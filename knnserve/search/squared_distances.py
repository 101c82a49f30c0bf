"""Squared float32 distances from queries to the points of a leaf.

Each call processes the queries in `slot_a` and `slot_b`, or one query if they are equal. The
accumulators of more queries would not fit in the AVX2 registers.
"""

import numpy as np

from knnserve.jit import compile_inline
from knnserve.jit.simd_float32 import (
    VECTOR_WIDTH,
    Float32Vector,
    add_product,
    add_squared_difference,
    broadcast_element,
    broadcast_scalar,
    compare_less_equal,
    compute_maximum,
    load_vector,
    prefetch_vector,
    store_vector,
)
from knnserve.search.candidates import QueryBlock
from knnserve.search.ranking import to_uint64
from knnserve.search.tree import SearchTree
from knnserve.utils.arrays import Float32Array

_EARLY_EXIT_INTERVAL = 32


@compile_inline
def store_distances_by_differences(
    tree: SearchTree, block: QueryBlock, leaf: int, slot_a: int, slot_b: int, output: Float32Array
) -> bool:
    """Write the sums of squared differences to the first two rows of `output`.

    Return False, without writing, as soon as every point exceeds the pruning bounds.
    """
    width, bounds, rotated = tree.leaves.shape[1], block.pruning_bounds, block.rotated_queries
    sum_a = sum_b = broadcast_scalar(0.0)
    dimension, stride = 0, width + 1
    while dimension < width:
        stop = min(dimension + _EARLY_EXIT_INTERVAL, width)
        while dimension < stop:
            points = load_vector(tree.leaves, (leaf * width + dimension) * VECTOR_WIDTH)
            sum_a = add_squared_difference(
                sum_a, points, broadcast_element(rotated, slot_a * stride + dimension)
            )
            if slot_a != slot_b:
                sum_b = add_squared_difference(
                    sum_b, points, broadcast_element(rotated, slot_b * stride + dimension)
                )
            else:
                # A single query is memory-bound, and it is likely to scan the next leaf too.
                prefetch_vector(tree.leaves, ((leaf + 1) * width + dimension) * VECTOR_WIDTH)
            dimension += 1
        in_bound_mask = compare_less_equal(sum_a, bounds[slot_a])
        if slot_a != slot_b:
            in_bound_mask |= compare_less_equal(sum_b, bounds[slot_b])
        if not in_bound_mask:
            return False
    store_vector(output, 0, sum_a)
    store_vector(output, output.shape[1], sum_b)
    return True


@compile_inline
def store_distances_by_products(
    tree: SearchTree,
    block: QueryBlock,
    leaf: int,
    slot_a: int,
    slot_b: int,
    output: Float32Array,
    start: int,
) -> None:
    """Write |point|² + |query|² - 2 point·query to two rows of `output`, from offset `start`.

    This needs half the arithmetic of the differences, and far less for sparse points, but has a
    larger rounding error.
    """
    width, rotated = tree.leaves.shape[1], block.rotated_queries
    stride = width + 1
    sum_a = sum_b = broadcast_scalar(0.0)
    if tree.is_sparse:
        sum_a = _compute_sparse_dot_products(tree, block, leaf, slot_a)
        if slot_a != slot_b:
            sum_b = _compute_sparse_dot_products(tree, block, leaf, slot_b)
    else:
        for dimension in range(width):
            points = load_vector(tree.leaves, (leaf * width + dimension) * VECTOR_WIDTH)
            sum_a = add_product(
                sum_a, points, broadcast_element(rotated, slot_a * stride + dimension)
            )
            if slot_a != slot_b:
                sum_b = add_product(
                    sum_b, points, broadcast_element(rotated, slot_b * stride + dimension)
                )
    point_norms = load_vector(tree.squared_norms, leaf * VECTOR_WIDTH)
    store_vector(
        output,
        start,
        _combine_norms_and_products(
            point_norms, sum_a, broadcast_element(rotated, slot_a * stride + width)
        ),
    )
    store_vector(
        output,
        start + output.shape[1],
        _combine_norms_and_products(
            point_norms, sum_b, broadcast_element(rotated, slot_b * stride + width)
        ),
    )


@compile_inline
def _compute_sparse_dot_products(
    tree: SearchTree, block: QueryBlock, leaf: int, slot: int
) -> Float32Vector:
    """Return the dot products of a query with a leaf's points, over its nonzero dimensions."""
    width, nonzero_dimensions, total = (
        tree.leaves.shape[1],
        block.nonzero_dimensions[slot],
        broadcast_scalar(0.0),
    )
    for index in range(nonzero_dimensions[0]):
        dimension = np.int64(nonzero_dimensions[to_uint64(index + 1)])
        points = load_vector(tree.leaves, (leaf * width + dimension) * VECTOR_WIDTH)
        total = add_product(
            total, points, broadcast_element(block.rotated_queries, slot * (width + 1) + dimension)
        )
    return total


@compile_inline
def _combine_norms_and_products(
    point_norms: Float32Vector, products: Float32Vector, query_norm: Float32Vector
) -> Float32Vector:
    total = add_product(
        add_product(point_norms, products, broadcast_scalar(-2.0)),
        query_norm,
        broadcast_scalar(1.0),
    )
    # Rounding can make the result negative. Padding lanes remain NaN.
    return compute_maximum(broadcast_scalar(0.0), total)
