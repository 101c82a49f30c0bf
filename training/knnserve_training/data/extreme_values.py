"""Detection of extreme values: isolated outliers beyond the tail of a column's distribution.

The test is on absolute deviations from the median, in descending order. In a Pareto tail, the log
of the ratio of two successive deviations is at most exponential with the tail index as its mean.
The Hill estimator gives that index from the remaining deviations, so a heavier tail needs a larger
ratio.
"""

from dataclasses import dataclass

import numpy as np

from knnserve.utils.arrays import BoolArray, FloatArray, IntArray

#: This many values may be extreme, however few rows the column has.
_ALLOWED_COUNT = 5
#: The number of other values that must differ from the median: in all, and per extreme value.
_MIN_SUPPORT, _SUPPORT_PER_VALUE = 10, 3
_HILL_SAMPLE_SIZE = 30
#: Tied values give a tail index of 0, at which any ratio would be significant.
_MIN_TAIL_INDEX = 0.25


@dataclass(frozen=True)
class ExtremeValueCriterion:
    """The thresholds for classifying a value as extreme."""

    #: The negative log of the probability that the fitted tail gives such a ratio.
    min_surprisal: float
    #: Caps the fitted index, so that a large enough ratio is extreme in any tail.
    max_tail_index: float
    #: A larger fraction of the rows is a subpopulation.
    max_fraction: float


#: For clipping during learning, where a false positive costs little. Ratios from 5.8 to 100.
CLIPPING_CRITERION = ExtremeValueCriterion(
    min_surprisal=7.0, max_tail_index=0.66, max_fraction=0.02
)
#: For narrowing limits, excluding targets and clipping during calibration. Ratios from 9.5 to about
#: 1,000.
EXCLUSION_CRITERION = ExtremeValueCriterion(
    min_surprisal=9.0, max_tail_index=0.77, max_fraction=0.005
)


def find_extreme_values(column: FloatArray, criterion: ExtremeValueCriterion) -> BoolArray:
    """Return a mask of the extreme values in `column`. NaN is never extreme."""
    finite_values = column[np.isfinite(column)]
    if len(finite_values) <= _MIN_SUPPORT:
        return np.zeros(len(column), np.bool_)
    deviations = np.abs(column - np.median(finite_values))
    # Values at the median, such as the zeros of a zero-inflated column, are not in the tail.
    descending = np.sort(deviations[deviations > 0])[::-1]
    max_count = max(_ALLOWED_COUNT, int(criterion.max_fraction * len(finite_values)))
    max_count = min(
        max_count, len(descending) - _MIN_SUPPORT, len(descending) // (_SUPPORT_PER_VALUE + 1)
    )
    logs = np.log(descending[: max(max_count, 0) + _HILL_SAMPLE_SIZE + 1])
    log_ratios = -np.diff(logs[: max(max_count, 0) + 1])
    counts = 1 + np.flatnonzero(log_ratios > criterion.min_surprisal * _MIN_TAIL_INDEX)
    # The largest count is tested first, so that one extreme value cannot mask a smaller one.
    for count in counts[::-1]:
        end = count + min(_HILL_SAMPLE_SIZE, (len(descending) - count) // 2)
        tail_index = min(logs[count:end].mean() - logs[end], criterion.max_tail_index)
        if log_ratios[count - 1] > criterion.min_surprisal * tail_index:
            return np.asarray(deviations > descending[count])
    return np.zeros(len(column), np.bool_)


def mask_extreme_values(column: FloatArray) -> FloatArray:
    """Return a copy of `column` with NaN for each value that meets `EXCLUSION_CRITERION`."""
    return np.where(find_extreme_values(column, EXCLUSION_CRITERION), np.nan, column)


def clip_extreme_values(
    values: FloatArray,
    category_counts: IntArray,
    criterion: ExtremeValueCriterion = CLIPPING_CRITERION,
) -> FloatArray:
    """Return `values` with each extreme value clipped to its column's inlier range.

    `values` has shape (rows, features) and is not modified. Only columns whose entry in
    `category_counts` is 0 are numeric.
    """
    clipped = values
    for index in np.flatnonzero(category_counts == 0):
        column = values[:, index]
        if (is_extreme := find_extreme_values(column, criterion)).any():
            clipped = values.copy() if clipped is values else clipped
            inliers = column[~is_extreme]
            clipped[:, index] = column.clip(np.nanmin(inliers), np.nanmax(inliers))
    return clipped
