"""Time series splits and folds, in which every held-out row is later than all training rows.

Rows with equal times stay in one partition. Times may be any numbers in chronological order.
"""

import numpy as np

from knnserve.transforms.steps import NO_UPPER_BOUND
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import TEST_FRACTION, DatasetSplit
from knnserve_training.selection.cross_validation import Fold, ValidationPlan

#: `_FOLD_COUNT` folds hold out this fraction of the rows, so each is about as long as the test set.
_HELD_OUT_FRACTION = 0.5
_FOLD_COUNT = 3
_LARGE_TABLE_FOLD_COUNT = 2
_LARGE_TABLE_ROWS = 50_000
_MIN_TRAIN_ROWS = 3
#: The fraction of the reference rows that makes the validation set as large as the test set.
_VALIDATION_FRACTION = TEST_FRACTION / (1 - TEST_FRACTION)


def split_by_time(
    times: FloatArray, groups: IntArray | None, seed: int, *, separate_validation_groups: bool
) -> DatasetSplit | None:
    """Return a split that tests on the latest 15% of rows, or None if `times` has too few values.

    Test rows never have a group in common with reference rows. The same holds for validation and
    training rows only if `separate_validation_groups` is true.
    """
    dated_indices = np.flatnonzero(~np.isnan(times))
    sorted_indices = dated_indices[np.argsort(times[dated_indices], kind="stable")]
    reference, test = _split_tail(sorted_indices, TEST_FRACTION, times, groups, seed)
    train, validation = _split_tail(reference, _VALIDATION_FRACTION, times, groups, seed)
    if len(train) < _MIN_TRAIN_ROWS or not len(validation) or not len(test):
        return None
    if not separate_validation_groups:
        train, validation = _split_tail(reference, _VALIDATION_FRACTION, times, None, seed)
    excluded = np.setdiff1d(np.arange(len(times)), np.concatenate([train, validation, test]))
    return DatasetSplit(train, validation, test, np.empty(0, np.int64), excluded)


def build_time_series_plan(
    rows: TrainingSet,
    times: FloatArray,
    groups: IntArray | None,
    recency_mask: BoolArray,
    seed: int,
) -> ValidationPlan:
    """Return expanding-window folds, in which each period is predicted from all earlier rows.

    `rows` must be sorted by `times`. `recency_mask` selects the columns that increase with time.
    """
    fold_count = _FOLD_COUNT if len(rows) <= _LARGE_TABLE_ROWS else _LARGE_TABLE_FOLD_COUNT
    fractions = 1 - _HELD_OUT_FRACTION * np.arange(fold_count, 0, -1) / _FOLD_COUNT
    starts = sorted({_find_time_boundary(times, fraction) for fraction in fractions})
    index_pairs = [
        _separate_groups(np.arange(start), np.arange(start, end), groups, seed)
        for start, end in zip(starts, [*starts[1:], len(rows)], strict=True)
    ]
    index_pairs = [pair for pair in index_pairs if len(pair[0]) >= _MIN_TRAIN_ROWS]
    if not index_pairs:
        index_pairs = [_split_tail(np.arange(len(rows)), _VALIDATION_FRACTION, times, groups, seed)]
    folds = tuple(build_period_fold(rows, *pair, recency_mask) for pair in index_pairs)
    periods = "1 period" if len(folds) == 1 else f"{len(folds)} periods"
    return ValidationPlan(folds, f"forward validation over {periods}", is_temporal=True)


def build_period_fold(
    rows: TrainingSet, train_indices: IntArray, held_out_indices: IntArray, recency_mask: BoolArray
) -> Fold:
    """Return a fold whose recency columns are clipped to their maxima over `train_indices`."""
    bounds = np.full(len(recency_mask), NO_UPPER_BOUND)
    bounds[recency_mask] = compute_recency_upper_bounds(rows.values[:, recency_mask][train_indices])
    return Fold(
        validation_indices=held_out_indices, train_indices=train_indices, upper_bounds=bounds
    )


def compute_recency_upper_bounds(columns: FloatArray) -> FloatArray:
    """Return the maximum of each column. A column with only missing values is unbounded."""
    return np.asarray(np.nan_to_num(np.fmax.reduce(columns, axis=0), nan=NO_UPPER_BOUND))


def _split_tail(
    sorted_indices: IntArray,
    tail_fraction: float,
    times: FloatArray,
    groups: IntArray | None,
    seed: int,
) -> tuple[IntArray, IntArray]:
    """Split `sorted_indices` into the earlier rows and about `tail_fraction` later rows."""
    boundary = _find_time_boundary(times[sorted_indices], 1 - tail_fraction)
    return _separate_groups(sorted_indices[:boundary], sorted_indices[boundary:], groups, seed)


def _find_time_boundary(sorted_times: FloatArray, fraction: float) -> int:
    """Return the index nearest to `fraction` of the rows at which `sorted_times` changes."""
    starts = np.flatnonzero(np.diff(sorted_times)) + 1
    if not len(starts):
        return len(sorted_times)
    return int(starts[np.abs(starts - fraction * len(sorted_times)).argmin()])


def _separate_groups(
    earlier: IntArray, later: IntArray, groups: IntArray | None, seed: int
) -> tuple[IntArray, IntArray]:
    """Drop indices from `earlier` and `later` until they have no group in common.

    Later rows of new groups are always retained. If they are under a third of `later`, as when the
    same shops report every week, a random third of the common groups lose their earlier rows. The
    other common groups lose their later rows.
    """
    if groups is None:
        return earlier, later
    is_held_out = ~np.isin(groups[later], groups[earlier])
    if 3 * is_held_out.sum() < len(later):
        rng = np.random.default_rng(seed)
        common_groups = rng.permutation(np.unique(groups[later[~is_held_out]]))
        is_held_out |= np.isin(groups[later], common_groups[: max(1, len(common_groups) // 3)])
    return earlier[~np.isin(groups[earlier], groups[later[is_held_out]])], later[is_held_out]
