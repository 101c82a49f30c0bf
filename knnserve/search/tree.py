"""The search tree's memory layout and construction.

Distinct points are rotated to their principal axes, scaled into the unit ball and split as in a k-d
tree. Every node has `VECTOR_WIDTH` children: a leaf contains points, a branch contains leaves, and
a top-level node contains branches. Children are stored dimension by dimension (structure of
arrays), so one SIMD pass computes the distances to all of them.

Points whose columns are mostly one-hot are sparse. They are centred on each dimension's median and
are not rotated, so a query only needs to visit its few nonzero dimensions.
"""

from typing import NamedTuple

import numpy as np

from knnserve.jit.simd_float32 import VECTOR_WIDTH
from knnserve.search.ties import (
    TieKeyArray,
    compute_point_accumulators,
    compute_tie_keys,
)
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.kernel import TransformProgram, run_transform_program
from knnserve.transforms.steps import Linear, Scale
from knnserve.utils.arrays import Float32Array, FloatArray, IntArray

MAX_BOX_DIMENSIONS = 24
_MAX_UNSPLIT_POINT_COUNT = 2048
_MAX_ROTATED_WIDTH = 1024
_SAMPLE_SIZE = 4096
#: Points are sparse if they have at least this many dimensions, and at most this fraction of their
#: values differs from the median.
_MIN_SPARSE_WIDTH = 32
_MAX_SPARSE_DENSITY = 0.3
#: Costs in units of one dimension of one point: the overhead per point of a linear scan, the fixed
#: cost of a traversal, and a traversal's cost per neighbour.
_POINT_COST = 8
_TRAVERSAL_COST = 25_000
_NEIGHBOR_COST = 800
_NO_TARGETS = np.empty(0)


class SearchTree(NamedTuple):
    """The arrays of a search tree, as a named tuple that kernels can accept."""

    #: Shape (points, width): the distinct points, in leaf order.
    points: FloatArray
    #: Shape (points + 1,): the offset of each point's first row in `row_indices`.
    row_offsets: IntArray
    #: Shape (rows,): grouped by point, and sorted by tie key within a point.
    row_indices: IntArray
    #: Shape (rows,), or empty if the rows have no groups.
    group_ids: IntArray
    tie_keys: TieKeyArray
    # Centres a point, then multiplies it by `scale` times an orthogonal matrix.
    rotation: TransformProgram
    scale: float
    #: Shape (leaves, 2): the dimension and threshold of the split that precedes each leaf.
    splits: FloatArray
    #: Shape (leaves, width, VECTOR_WIDTH): the rotated points, padded with NaN.
    leaves: Float32Array
    #: Shape (branches, dimensions, 2, VECTOR_WIDTH): the bounding box of each leaf.
    leaf_boxes: Float32Array
    #: Shape (top-level nodes, dimensions, 2, VECTOR_WIDTH): the bounding box of each branch.
    branch_boxes: Float32Array
    #: Shape (leaves, VECTOR_WIDTH): the squared norms of the rotated points.
    squared_norms: Float32Array
    is_sparse: bool
    #: The smallest k for which a linear scan is faster than a tree traversal.
    min_linear_scan_k: float
    #: Shape (rows,), or empty if searches do not compute tie accumulators.
    targets: FloatArray = _NO_TARGETS
    class_count: int = 0  # 0 for regression
    #: Parallel to `row_indices`. A point with at least as many rows as the accumulator width stores
    #: its accumulator at its first offset.
    point_accumulators: FloatArray = _NO_TARGETS


def build_tree(points: FloatArray, group_ids: IntArray, tie_keys: TieKeyArray) -> SearchTree:
    """Return the search tree of `points`, shape (rows, width). `group_ids` may be empty."""
    width = points.shape[1]
    sparse_center = _find_sparse_center(points)
    # The median is used because one outlier could shift the mean so far that float32 could not
    # distinguish the other points.
    center = (
        np.median(points[:: len(points) // _SAMPLE_SIZE + 1], axis=0)
        if sparse_center is None
        else sparse_center
    )
    rows, first_offsets = _group_duplicates(points, center, tie_keys)
    distinct_points = points[rows[first_offsets]]
    radius = float(np.linalg.norm(np.maximum(points.max(0) - center, center - points.min(0))))
    scale = 1.0 / radius if radius > 0 else 1.0
    rotation_steps = (
        _fit_pca_rotation(distinct_points)
        if sparse_center is None
        else _fit_variance_ordering(distinct_points)
    )
    rotation = Embedding((Scale(center, np.full(width, scale)), *rotation_steps))
    rotated = rotation.transform(distinct_points).astype(np.float32)
    return _assemble_tree(
        distinct_points,
        rotated,
        rows,
        first_offsets,
        group_ids=group_ids,
        tie_keys=tie_keys,
        rotation=rotation.program,
        scale=scale,
        is_sparse=sparse_center is not None,
    )


def attach_targets(
    tree: SearchTree, targets: FloatArray = _NO_TARGETS, class_count: int = 0
) -> SearchTree:
    """Return a tree whose searches accumulate the `targets` of tied rows; by default, none."""
    point_accumulators = _NO_TARGETS
    if len(targets) and len(tree.points) < len(tree.row_indices):
        point_accumulators = compute_point_accumulators(
            tree.row_offsets, tree.row_indices, targets, class_count
        )
    return tree._replace(
        targets=targets, class_count=class_count, point_accumulators=point_accumulators
    )


def build_subset_tree(tree: SearchTree, rows: IntArray, point_indices: IntArray) -> SearchTree:
    """Return a tree of only `rows`, whose coordinates are `tree.points[point_indices]`."""
    order = _argsort_by_point(rows, point_indices, tree.tie_keys)
    point_indices, rows = point_indices[order], rows[order]
    first_offsets = np.flatnonzero(
        np.concatenate([[True], point_indices[1:] != point_indices[:-1]])
    )
    distinct_points = tree.points[point_indices[first_offsets]]
    subtree = _assemble_tree(
        distinct_points,
        run_transform_program(*tree.rotation, distinct_points).astype(np.float32),
        rows,
        first_offsets,
        group_ids=tree.group_ids,
        tie_keys=tree.tie_keys,
        rotation=tree.rotation,
        scale=tree.scale,
        is_sparse=tree.is_sparse,
        # The points are in the parent tree's order, which is almost as good as a new split for a
        # small subset.
        should_split=len(first_offsets) > _MAX_UNSPLIT_POINT_COUNT,
    )
    return attach_targets(subtree, tree.targets, tree.class_count)


def _argsort_by_point(rows: IntArray, point_indices: IntArray, tie_keys: TieKeyArray) -> IntArray:
    """Return the order of `rows` by their point index and then by their tie key."""
    row_keys = tie_keys[rows] if len(tie_keys) else compute_tie_keys(rows)
    return np.argsort(point_indices << 32 | row_keys)


def _assemble_tree(
    distinct_points: FloatArray,
    rotated: Float32Array,
    rows: IntArray,
    first_offsets: IntArray,
    *,
    group_ids: IntArray,
    tie_keys: TieKeyArray,
    rotation: TransformProgram,
    scale: float,
    is_sparse: bool,
    should_split: bool = True,
) -> SearchTree:
    """Arrange the points into leaves and compute the bounding boxes.

    `first_offsets` has the offset in `rows` of each distinct point's first row. Unless
    `should_split` is true, the points keep their order.
    """
    row_offsets = np.append(first_offsets, len(rows))
    splits = np.zeros((-(-len(distinct_points) // VECTOR_WIDTH), 2))
    if should_split:
        order, splits = _split_points(rotated)
        distinct_points, rotated = distinct_points[order], rotated[order]
        duplicate_counts = np.diff(row_offsets)[order]
        row_offsets = np.concatenate([[0], np.cumsum(duplicate_counts)])
        rows = rows[
            np.repeat(first_offsets[order] - row_offsets[:-1], duplicate_counts)
            + np.arange(len(rows))
        ]
    leaves = _pack_into_vectors(rotated)
    leaf_boxes = _compute_bounding_boxes(leaves[:, :MAX_BOX_DIMENSIONS, None, :])
    return SearchTree(
        points=distinct_points,
        row_offsets=row_offsets,
        row_indices=rows,
        group_ids=group_ids,
        tie_keys=tie_keys,
        rotation=rotation,
        scale=scale,
        splits=splits,
        leaves=leaves,
        leaf_boxes=leaf_boxes,
        branch_boxes=_compute_bounding_boxes(leaf_boxes),
        squared_norms=np.einsum("lap,lap->lp", leaves, leaves, dtype=np.float64).astype(np.float32),
        is_sparse=is_sparse,
        min_linear_scan_k=(
            distinct_points.size + len(distinct_points) * _POINT_COST - _TRAVERSAL_COST
        )
        / _NEIGHBOR_COST,
    )


def _group_duplicates(
    points: FloatArray, center: FloatArray, tie_keys: TieKeyArray
) -> tuple[IntArray, IntArray]:
    """Return a row order in which duplicates are adjacent, and the offset of each group."""
    hash_projection = np.sin(np.arange(1.0, points.shape[1] + 1) ** 2)[:, None] + 2
    keys = Embedding((Scale(center, np.ones(len(center))), Linear(hash_projection))).transform(
        points
    )
    rows = np.argsort(keys[:, 0], kind="stable")
    sorted_points = points[rows]
    first_offsets = np.flatnonzero(
        np.concatenate([[True], (sorted_points[1:] != sorted_points[:-1]).any(axis=1)])
    )
    # The search is fastest if each point is one row, so duplicates are not merged when they are
    # rare.
    duplicate_counts = np.diff(first_offsets, append=len(rows))
    if len(first_offsets) > 0.8 * len(rows) and duplicate_counts.max() <= VECTOR_WIDTH:
        return rows, np.arange(len(rows))
    return rows[
        _argsort_by_point(
            rows, np.repeat(np.arange(len(first_offsets)), duplicate_counts), tie_keys
        )
    ], first_offsets


def _find_sparse_center(points: FloatArray) -> FloatArray | None:
    """Return the median of each dimension if `points` are sparse, and None otherwise."""
    if points.shape[1] < _MIN_SPARSE_WIDTH:
        return None
    sample = np.sort(points[:: 8 * len(points) // _SAMPLE_SIZE + 1], axis=0)
    medians: FloatArray = sample[len(sample) // 2].copy()
    return medians if np.mean(sample != medians) <= _MAX_SPARSE_DENSITY else None


def _fit_variance_ordering(points: FloatArray) -> list[Linear]:
    """Return a step that sorts dimensions by descending variance, or no step if not worthwhile.

    The bounding boxes cover only the first `MAX_BOX_DIMENSIONS` dimensions.
    """
    point_count, width = points.shape
    if point_count <= VECTOR_WIDTH * VECTOR_WIDTH or width > _MAX_ROTATED_WIDTH:
        return []
    return [
        Linear(
            np.eye(width)[:, np.argsort(-points[:: point_count // _SAMPLE_SIZE + 1].var(axis=0))]
        )
    ]


def _fit_pca_rotation(points: FloatArray) -> list[Linear]:
    """Return a step that rotates `points` to their principal axes, or no step if not worthwhile."""
    point_count, width = points.shape
    if point_count <= VECTOR_WIDTH * VECTOR_WIDTH or not 1 < width <= _MAX_ROTATED_WIDTH:
        return []
    covariance = np.cov(points[:: point_count // _SAMPLE_SIZE + 1], rowvar=False)
    variances, eigenvectors = np.linalg.eigh(covariance)
    # If the dimensions are nearly uncorrelated, they split equally well without a rotation.
    if variances[-1] < 1.1 * covariance.diagonal().max() * (1 + (width / _SAMPLE_SIZE) ** 0.5) ** 2:
        return []
    return [Linear(eigenvectors[:, ::-1])]


def _split_points(points: Float32Array) -> tuple[IntArray, FloatArray]:
    """Return the k-d tree order of `points`, and `SearchTree.splits`.

    Each node is split along its dimension of highest variance. The left child's size is a power of
    two, so the bits of a leaf's index encode its path from the root.
    """
    order = np.arange(len(points))
    leaf_count = -(-len(points) // VECTOR_WIDTH)
    splits = np.zeros((leaf_count, 2))
    for level in reversed(range((leaf_count - 1).bit_length())):
        left_size = VECTOR_WIDTH << level
        full_nodes_end = len(points) // (2 * left_size) * 2 * left_size
        for start, stop, node_size in (
            (0, full_nodes_end, 2 * left_size),
            (full_nodes_end, len(points), len(points) - full_nodes_end),
        ):
            if stop - start <= left_size:
                continue
            nodes = order[start:stop].reshape(-1, node_size)
            split_dimensions = (
                points[nodes[:, :: node_size // 64 + 1], :MAX_BOX_DIMENSIONS]
                .var(axis=1)
                .argmax(axis=1)
            )
            keys = points[nodes, split_dimensions[:, None]]
            partition_order = np.argpartition(keys, left_size, axis=1)
            nodes[:] = np.take_along_axis(nodes, partition_order, axis=1)
            split_indices = (np.arange(start, stop, node_size) + left_size) // VECTOR_WIDTH
            splits[split_indices, 0] = split_dimensions
            splits[split_indices, 1] = keys[np.arange(len(keys)), partition_order[:, left_size]]
    return order, splits


def _pack_into_vectors(items: Float32Array) -> Float32Array:
    """Reshape (n, ...) to (ceil(n / VECTOR_WIDTH), ..., VECTOR_WIDTH).

    The result is padded with NaN and aligned to a 64-byte cache line.
    """
    vector_count = -(-len(items) // VECTOR_WIDTH)
    item_shape = items.shape[1:]
    padded = np.full((vector_count * VECTOR_WIDTH, *item_shape), np.nan, dtype=np.float32)
    padded[: len(items)] = items
    buffer = np.empty(padded.size + VECTOR_WIDTH, dtype=np.float32)
    alignment_offset = -buffer.ctypes.data % 64 // buffer.itemsize
    packed = buffer[alignment_offset : alignment_offset + padded.size].reshape(
        vector_count, *item_shape, VECTOR_WIDTH
    )
    packed.reshape(vector_count, -1, VECTOR_WIDTH)[:] = padded.reshape(
        vector_count, VECTOR_WIDTH, -1
    ).transpose(0, 2, 1)
    return packed


def _compute_bounding_boxes(children: Float32Array) -> Float32Array:
    """Return the bounding box of each node's `children`, packed into vectors."""
    low = np.fmin.reduce(children[:, :, 0], axis=-1)
    high = np.fmax.reduce(children[:, :, -1], axis=-1)
    return _pack_into_vectors(np.stack([low, high], axis=-1))
