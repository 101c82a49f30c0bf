"""Construction of a model's features, with the limits outside which a value is rejected."""

import math
from dataclasses import replace
from itertools import chain

import numpy as np

from knnserve.errors import KnnserveError, format_option, format_suggestion, format_value
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.feature import Feature, compute_range
from knnserve.schema.numeric import NumericFeature
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve_training.building.policy_inference import (
    add_tolerance,
    infer_validation_policy,
    is_year_range,
)
from knnserve_training.data.dataset import Dataset, TrainingSet
from knnserve_training.data.extreme_values import mask_extreme_values
from knnserve_training.settings import TrainingSettings

MIN_ACCEPTED_FRACTION = 0.995
#: In range widths. Limits with a larger margin would accept values in the wrong unit.
_MAX_MARGIN = 4


def check_ranges(dataset: Dataset, settings: TrainingSettings) -> None:
    """Raise KnnserveError if `settings.ranges` has a name that is not a numeric feature."""
    numeric_names = dataset.numeric_feature_names
    for name in settings.ranges:
        if name not in numeric_names:
            raise KnnserveError(
                f"{format_option('ranges')}: expected the name of a numeric feature, "
                f"found {format_value(name)}" + (format_suggestion(name, numeric_names) or ".")
            )


def build_features(
    dataset: Dataset, training_set: TrainingSet, later_mask: BoolArray, settings: TrainingSettings
) -> tuple[tuple[Feature, ...], float]:
    """Return the features of a model with the rows of `training_set`, and their range margin.

    `later_mask` marks the chronologically last rows, as in `infer_validation_policy`. A wide
    feature gets a placeholder with its tolerances, which `build_model_state` replaces.
    """
    margin, unlimited_indices = settings.range_margin, set[int]()
    if margin is None:
        # Time columns grow without bound, so they are excluded by marking them as categorical.
        is_temporal = np.isin(dataset.feature_names, list(dataset.date_components))
        margin, unlimited_indices = estimate_range_margin(
            replace(training_set, category_counts=training_set.category_counts + is_temporal)
        )
    features = []
    for index, (name, column) in enumerate(
        zip(dataset.feature_names, training_set.values.T, strict=True)
    ):
        feature: Feature
        if name in dataset.categories:
            feature = CategoricalFeature(name, categories=dataset.categories[name])
        elif name in dataset.date_columns:
            date_format = dataset.date_columns[name][0]
            components = dataset.date_components[name]
            feature = DatetimeFeature(name, date_format=date_format, components=components)
        elif name in dataset.wide_columns:
            feature = NumericFeature(name)
        elif name in settings.ranges:
            low, high = map(float, settings.ranges[name])
            feature = NumericFeature(name, limits=(low, high))
        else:
            is_year = settings.range_margin is None and is_year_range(
                *compute_range(mask_extreme_values(column))
            )
            is_period = name in dataset.date_components and not is_year
            feature = NumericFeature(name, margin=margin, is_year=is_year)
            feature = add_tolerance(feature, "limits", index in unlimited_indices or is_period)
        features.append(feature.with_statistics(column[:, None], mask_extreme_values))
    values, groups = training_set.values, training_set.groups
    return infer_validation_policy(features, values, groups, later_mask), margin


def estimate_range_margin(training_set: TrainingSet) -> tuple[float, set[int]]:
    """Return the range margin, and the indices of the columns that should tolerate any value.

    The margin is the smallest whole number of range widths at which the limits accept
    `MIN_ACCEPTED_FRACTION` of the rows, each with its group left out. A column whose range does not
    predict its held-out values is excluded, because it would widen every other column's limits.
    """
    excesses = {}
    for index in np.flatnonzero(training_set.category_counts == 0).tolist():
        column = mask_extreme_values(training_set.values[:, index])
        excesses[index] = [
            _compute_excess(signed_column, training_set.groups)
            for signed_column in (column, -column)
        ]
    max_excess = {
        index: max(excess for excess, _ in both_ends) for index, both_ends in excesses.items()
    }
    unlimited_indices = {
        index
        for index in excesses
        if max_excess[index] == np.inf and not np.ptp(compute_range(training_set.values[:, index]))
    }
    margin = _compute_margin(
        [excesses[index] for index in excesses if index not in unlimited_indices], len(training_set)
    )
    if margin > _MAX_MARGIN:
        unlimited_indices = {index for index in excesses if max_excess[index] > _MAX_MARGIN}
        margin = _compute_margin(
            [excesses[index] for index in excesses if index not in unlimited_indices],
            len(training_set),
        )
    return margin, unlimited_indices


def _compute_excess(column: FloatArray, groups: IntArray) -> tuple[float, IntArray]:
    """Return how far the maximum of `column` exceeds the other groups' range, in range widths.

    Also returns the indices of the rows above that range. The excess is infinite if the other
    groups are constant.
    """
    in_group = groups == groups[np.nanargmax(column)]
    low, high = compute_range(column[~in_group] if not in_group.all() else column)
    row_indices = np.flatnonzero(in_group & (column > high))
    if high - low <= 1e-12 * max(abs(low), abs(high)):
        return np.inf, row_indices
    return float(np.nanmax(column) - high) / (high - low), row_indices


def _compute_margin(excesses: list[list[tuple[float, IntArray]]], row_count: int) -> float:
    """Return the `MIN_ACCEPTED_FRACTION` quantile of each row's largest excess, rounded up."""
    excess_by_row = np.zeros(row_count)
    for excess, row_indices in chain.from_iterable(excesses):
        excess_by_row[row_indices] = np.maximum(excess_by_row[row_indices], excess)
    rank = min(math.ceil((row_count + 1) * MIN_ACCEPTED_FRACTION), row_count)
    return max(1.0, float(np.ceil(np.partition(excess_by_row, rank - 1)[rank - 1])))
