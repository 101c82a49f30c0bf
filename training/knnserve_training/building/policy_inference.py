"""Inference of the unknown categories and missing values that a model should tolerate.

A row with the only occurrence of a category, or with a column's only missing value, would have been
rejected by a model trained on the other rows. The fraction of such rows is the Good-Turing estimate
of the rejection rate on new data.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.feature import Feature, index_by_column
from knnserve.schema.validation_policy import Tolerance
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray

#: The acceptable fraction of valid rows rejected for unknown categories. The same limit applies
#: separately to missing values.
_MAX_REJECTION_RATE = 0.001
#: A feature's category set is open if it has several new categories, at a higher rate than typos.
_MIN_NEW_CATEGORY_COUNT = 2
_MIN_NEW_CATEGORY_RATE = 0.0002
#: Missing values are scattered if the columns have them in this many distinct sets of rows.
_MIN_MISSING_PATTERN_COUNT = 3
_MIN_YEAR = 1500
_MIN_LATEST_YEAR = 1900
_MAX_YEAR = 2100


def infer_validation_policy(
    features: Sequence[Feature], values: FloatArray, groups: IntArray, later_mask: BoolArray
) -> tuple[Feature, ...]:
    """Return `features` with the tolerances required by rows distributed like `values`.

    `values` has shape (rows, columns). `groups` has each row's group ID, and `later_mask` marks the
    chronologically last rows, or none if there is no time order.
    """
    open_names = _find_open_features(features, values, groups, later_mask)
    tolerates_missing = _has_scattered_missing_values(features, values, groups)
    return tuple(
        add_tolerance(
            add_tolerance(feature, "categories", feature.name in open_names),
            "gaps",
            tolerates_missing,
        )
        for feature in features
    )


def add_tolerance(feature: Feature, tolerance: Tolerance, is_needed: bool) -> Feature:
    """Return `feature`, with `tolerance` added if `is_needed`."""
    if not is_needed or tolerance in feature.tolerates:
        return feature
    return replace(feature, tolerates=(*feature.tolerates, tolerance))


def is_year_range(low: float, high: float) -> bool:
    """Return whether the range from `low` to `high` is plausible for calendar years."""
    return low >= _MIN_YEAR and _MIN_LATEST_YEAR <= high <= _MAX_YEAR


def _find_open_features(
    features: Sequence[Feature], values: FloatArray, groups: IntArray, later_mask: BoolArray
) -> set[str]:
    """Return the names of the categorical features that should accept unknown categories."""
    open_names, closed_rates = set(), []
    categorical = index_by_column(features, CategoricalFeature)
    for column_index, feature in categorical.items():
        new_category_count, rate = _estimate_new_category_rate(
            values[:, column_index], groups, later_mask
        )
        if (
            new_category_count >= _MIN_NEW_CATEGORY_COUNT and rate >= _MIN_NEW_CATEGORY_RATE
        ) or _has_year_categories(feature):
            open_names.add(feature.name)
        else:
            closed_rates.append((rate, column_index))
    # The features with the lowest rates stay closed, up to a total of `_MAX_REJECTION_RATE`.
    total_rate = 0.0
    for rate, column_index in sorted(closed_rates):
        total_rate += rate
        if total_rate > _MAX_REJECTION_RATE:
            open_names.add(categorical[column_index].name)
    return open_names


def _estimate_new_category_rate(
    column: FloatArray, groups: IntArray, later_mask: BoolArray
) -> tuple[int, float]:
    """Return the number of new categories in `column`, and the fraction of rows that have one.

    A category counts as new if it occurs in only one group, or only in the rows of `later_mask`.
    """
    is_present = ~np.isnan(column)
    codes, groups, is_later = (
        column[is_present].astype(np.int64),
        groups[is_present],
        later_mask[is_present],
    )
    counts = np.bincount(codes)
    group_by_code = np.zeros(len(counts), np.int64)
    group_by_code[codes] = groups
    is_single_group = (counts > 0) & (np.bincount(codes, groups != group_by_code[codes]) == 0)
    is_later_only = (counts > 0) & (np.bincount(codes, ~is_later) == 0)
    rate = max(
        counts[is_single_group].sum() / len(column),
        counts[is_later_only].sum() / max(later_mask.sum(), 1),
    )
    return int((is_single_group | is_later_only).sum()), float(rate)


def _has_year_categories(feature: CategoricalFeature) -> bool:
    years = list(map(str, feature.categories))
    if not all(len(year) == 4 and year.isdecimal() for year in years):
        return False
    return is_year_range(int(min(years)), int(max(years)))


def _has_scattered_missing_values(
    features: Sequence[Feature], values: FloatArray, groups: IntArray
) -> bool:
    """Return whether missing values are scattered enough to be expected in any feature."""
    patterns = set()
    single_group_row_count = 0
    for column_index, feature in index_by_column(features, Feature).items():  # type: ignore[type-abstract]
        # In a column with one category, such as a checkbox, a missing value means "unchecked".
        if feature.nullable and feature.category_count != 1:
            missing_indices = np.flatnonzero(np.isnan(values[:, column_index]))
            patterns.add(hash(missing_indices.tobytes()))
            if len(missing_indices) and np.ptp(groups[missing_indices]) == 0:
                single_group_row_count += len(missing_indices)
    has_many_patterns = len(patterns) >= _MIN_MISSING_PATTERN_COUNT
    return has_many_patterns or single_group_row_count > _MAX_REJECTION_RATE * len(values)
