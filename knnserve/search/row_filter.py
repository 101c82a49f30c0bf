"""Row filters for the search. They are evaluated per leaf, so they need no preprocessing."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnserve.jit import compile_inline
from knnserve.jit.simd_float32 import VECTOR_WIDTH, compare_in_range
from knnserve.search.ranking import to_uint64
from knnserve.search.tree import SearchTree
from knnserve.utils.arrays import IntArray

RankArray = NDArray[np.uint32]

_NO_DELETIONS = np.empty(0, np.int64)


class RowFilter(NamedTuple):
    """Allows the rows whose rank is in [`start`, `stop`), modulo 2**32, unless deleted.

    Swapping `start` and `stop` therefore selects the complement.
    """

    #: Shape (rows,), parallel to `SearchTree.row_indices`. Empty to allow every row.
    ranks: RankArray
    start: int
    stop: int
    #: Shape (rows,), by row index: a row is deleted if its entry is at most `revision`. Empty if
    #: no row is deleted.
    deletion_revisions: IntArray = _NO_DELETIONS
    revision: int = 0


NO_ROW_FILTER = RowFilter(np.empty(0, np.uint32), 0, 0)


@compile_inline
def is_filter_active(row_filter: RowFilter) -> bool:
    return len(row_filter.ranks) + len(row_filter.deletion_revisions) > 0


@compile_inline
def is_row_allowed(tree: SearchTree, row_filter: RowFilter, row_offset: int) -> bool:
    """Return whether `row_filter` allows the row `tree.row_indices[row_offset]`."""
    if len(row_filter.ranks):
        relative_rank = np.uint32(row_filter.ranks[to_uint64(row_offset)] - row_filter.start)
        if relative_rank >= np.uint32(row_filter.stop - row_filter.start):
            return False
    if not len(row_filter.deletion_revisions):
        return True
    row = to_uint64(tree.row_indices[to_uint64(row_offset)])
    return bool(row_filter.deletion_revisions[row] > row_filter.revision)


@compile_inline
def has_allowed_row(tree: SearchTree, row_filter: RowFilter, point: int) -> bool:
    """Return whether `row_filter` allows at least one of the rows at `point`."""
    row_offset, stop = tree.row_offsets[point], tree.row_offsets[point + 1]
    while row_offset < stop and not is_row_allowed(tree, row_filter, row_offset):
        row_offset += 1
    return bool(row_offset < stop)


@compile_inline
def compute_allowed_mask(tree: SearchTree, row_filter: RowFilter, leaf: int) -> int:
    """Return the bit mask of the points in `leaf` that have at least one allowed row.

    It may include deleted rows. They are rare, so they are tested only if they become candidates.
    """
    if not len(row_filter.ranks):
        return -1
    first_point, mask = leaf * VECTOR_WIDTH, 0
    if first_point + VECTOR_WIDTH <= len(tree.points) == len(tree.row_indices):
        return int(
            compare_in_range(row_filter.ranks, first_point, row_filter.start, row_filter.stop)
        )
    for point in range(first_point, min(first_point + VECTOR_WIDTH, len(tree.points))):
        if has_allowed_row(tree, row_filter, point):
            mask |= 1 << point - first_point
    return mask
