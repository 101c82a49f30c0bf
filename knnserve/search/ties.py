"""Tie handling: the order of equidistant rows, and the accumulation of those not returned.

A tie accumulator is a float64 vector: the row count, then the count of each class or, for
regression, the sum of the targets as a rounded sum and its rounding error. Counts are exact, and
the compensated sum is exact unless the targets span more than about 12 orders of magnitude. An
accumulator therefore does not depend on the order of traversal, and the accumulators of two indexes
can be added.
"""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from knnserve.jit import compile_inline, compile_kernel
from knnserve.utils.arrays import FloatArray, IntArray

TIE_ROW_COUNT, TIE_FIRST_CLASS = 0, 1
TIE_TARGET_SUM, TIE_ROUNDING_ERROR = 1, 2

#: 2**32 over the golden ratio. It is odd, so distinct rows have distinct keys.
_KEY_MULTIPLIER, _KEY_MASK = 2654435769, 2**32 - 1

#: Shape (rows,): a key for each row, or empty if the keys are `compute_tie_keys` of the indices.
TieKeyArray = NDArray[np.uint32]
DEFAULT_TIE_KEYS: TieKeyArray = np.empty(0, np.uint32)

_RowIndices = TypeVar("_RowIndices", int, IntArray)


def compute_tie_keys(rows: _RowIndices) -> _RowIndices:
    """Return the keys that order rows at equal distances, lowest first.

    This is Fibonacci hashing: the rows with the lowest keys are spread evenly over any range of
    row indices, so they are an unbiased sample of a sorted or extended table. The padding row -1
    has the lowest key.
    """
    return (rows + 1) * _KEY_MULTIPLIER & _KEY_MASK


#: `compute_tie_keys` for one row, in a kernel.
compute_tie_key = compile_inline(compute_tie_keys)


@compile_inline
def get_accumulator_width(class_count: int) -> int:
    """Return the length of an accumulator. `class_count` is 0 for regression."""
    return TIE_FIRST_CLASS + class_count if class_count else TIE_ROUNDING_ERROR + 1


@compile_inline
def _add_compensated(accumulator: FloatArray, value: float) -> None:
    """Add `value` to the target sum by Knuth's TwoSum."""
    previous = accumulator[TIE_TARGET_SUM]
    total = previous + value
    rounded_value = total - previous
    accumulator[TIE_ROUNDING_ERROR] += (previous - (total - rounded_value)) + (
        value - rounded_value
    )
    accumulator[TIE_TARGET_SUM] = total


@compile_inline
def add_target(accumulator: FloatArray, class_count: int, target: float, sign: float) -> None:
    """Add one row to `accumulator` if `sign` is 1.0, or subtract it if `sign` is -1.0."""
    accumulator[TIE_ROW_COUNT] += sign
    if class_count:
        accumulator[np.uint64(TIE_FIRST_CLASS + np.int64(target))] += sign
    else:
        _add_compensated(accumulator, sign * target)


@compile_inline
def merge_accumulator(accumulator: FloatArray, class_count: int, other: FloatArray) -> None:
    """Add the accumulator at the start of `other` to `accumulator`."""
    if class_count:
        for column in range(len(accumulator)):
            accumulator[column] += other[column]
    else:
        accumulator[TIE_ROW_COUNT] += other[TIE_ROW_COUNT]
        _add_compensated(accumulator, other[TIE_TARGET_SUM])
        accumulator[TIE_ROUNDING_ERROR] += other[TIE_ROUNDING_ERROR]


@compile_inline
def clear_accumulator(accumulator: FloatArray) -> None:
    for column in range(len(accumulator)):
        accumulator[column] = 0.0


@compile_inline
def add_leading_ties(
    accumulator: FloatArray,
    class_count: int,
    targets: FloatArray,
    rows: NDArray[np.int32],
    distances: FloatArray,
    distance: float,
) -> None:
    """Add the leading `rows` that lie at `distance`. `distances` must be ascending."""
    count = 0
    while count < len(rows) and distances[count] == distance:
        add_target(accumulator, class_count, targets[np.uint64(rows[count])], 1.0)
        count += 1


@compile_kernel
def compute_point_accumulators(
    row_offsets: IntArray, row_indices: IntArray, targets: FloatArray, class_count: int
) -> FloatArray:
    """Return `SearchTree.point_accumulators`, so that a query need not visit each duplicate row."""
    width, accumulators = get_accumulator_width(class_count), np.zeros(len(row_indices))
    for point in range(len(row_offsets) - 1):
        start, stop = row_offsets[point], row_offsets[point + 1]
        if stop - start >= width:
            for index in range(start, stop):
                add_target(
                    accumulators[start : start + width],
                    class_count,
                    targets[row_indices[index]],
                    1.0,
                )
    return accumulators
