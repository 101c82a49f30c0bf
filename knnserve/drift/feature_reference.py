"""The reference distribution of each feature."""

from dataclasses import dataclass, replace

import numpy as np

from knnserve.drift.binning import Channel, build_channels, pack_channels
from knnserve.drift.design_effects import compute_histogram_design_effect
from knnserve.drift.kernel import (
    BIN_COUNT,
    CHANNEL_SIZE,
    SQUARE_SUM_INDEX,
    SUM_INDEX,
    measure_channels,
)
from knnserve.inference.held_out_predictions import get_unknown_text_bounds
from knnserve.inference.state import ModelState
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.feature import Feature, ScalarFeature
from knnserve.schema.text import TextFeature
from knnserve.utils.arrays import FloatArray, IntArray

_MAX_PROJECTION_ROWS = 1000
_SKETCH_SIZE = 512


@dataclass(frozen=True, eq=False)
class ReferenceSample:
    """A random sample of the reference rows, in random order."""

    state: ModelState
    row_indices: IntArray
    group_ids: IntArray
    duplication_factor: float


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureReference:
    feature: Feature
    column_index: int
    channels: list[Channel]
    #: Shape (channels, CHANNEL_SIZE): the kernel's counts for reference rows.
    counts: FloatArray
    #: Shape (channels, BIN_COUNT): the rows in each bin that would be unknown if they were new.
    unseen_counts: FloatArray
    #: The number of rows that carry as much information as one independent row.
    design_effect: float
    #: Evenly spaced quantiles of the first channel, in standardised units.
    quantiles: FloatArray
    #: For a date, the largest number of all reference rows that share a value. Otherwise 0.
    max_tie_count: int


def build_feature_reference(
    sample: ReferenceSample, feature: Feature, columns: slice
) -> tuple[FeatureReference, IntArray]:
    """Return the reference of `feature`, and the bins of its first channel for the counted rows."""
    values = sample.state.reference_values[sample.row_indices, columns]
    group_ids = sample.group_ids
    if isinstance(feature, ScalarFeature):
        channels = build_channels(feature, values)
    else:
        # Rows spread more along their own principal axes than new rows do, so others are counted.
        fitted_count = min(len(values) // 2, _MAX_PROJECTION_ROWS)
        channels = build_channels(feature, values[:fitted_count])
        values, group_ids = values[fitted_count:], group_ids[fitted_count:]
    if isinstance(feature, TextFeature):
        max_fraction, unknown_rate = get_unknown_text_bounds(sample.state, feature.name)
        channels = [replace(channel, max_unknown_fraction=max_fraction) for channel in channels]
    parameters = pack_channels(channels, np.zeros(len(channels), np.int64))
    small_bins, standardized = measure_channels(parameters, np.ascontiguousarray(values))
    bins = small_bins.astype(np.int64)
    counts = np.array([np.bincount(row, minlength=CHANNEL_SIZE) for row in bins], np.float64)
    counts[:, SUM_INDEX] = standardized.sum(axis=1)
    counts[:, SQUARE_SUM_INDEX] = (standardized**2).sum(axis=1)

    unseen_counts = np.zeros((len(channels), BIN_COUNT))
    if isinstance(feature, CategoricalFeature):
        unseen_counts[0] = np.bincount(
            channels[0].table.astype(np.int64), _count_unseen_rows(sample, columns), BIN_COUNT
        )
    elif isinstance(feature, TextFeature):
        unseen_counts += unknown_rate * counts[:, :BIN_COUNT]
    numbers = np.sort(standardized[0, bins[0] < BIN_COUNT])
    ranks = (np.arange(_SKETCH_SIZE) + 0.5) * len(numbers) / _SKETCH_SIZE
    group_effect = max(compute_histogram_design_effect(row, group_ids) for row in bins)
    max_tie_count = 0
    if isinstance(feature, DatetimeFeature):
        dates = sample.state.reference_values[:, columns.start]
        max_tie_count = np.unique(dates, return_counts=True, equal_nan=False)[1].max()
    reference = FeatureReference(
        feature=feature,
        column_index=columns.start,
        channels=channels,
        counts=counts,
        unseen_counts=unseen_counts,
        design_effect=max(group_effect, sample.duplication_factor),
        quantiles=numbers[ranks.astype(np.int64)] if len(numbers) > _SKETCH_SIZE else numbers,
        max_tie_count=int(max_tie_count),
    )
    return reference, bins[0]


def _count_unseen_rows(sample: ReferenceSample, columns: slice) -> FloatArray:
    """Return, for each category that only one group has, its number of rows in `sample`.

    This is the Good-Turing estimate of how many new rows have an unknown category.
    """
    all_codes = sample.state.reference_values[:, columns.start]
    category_count = sample.state.definition.schema.category_counts[columns.start]
    total_counts = np.bincount(all_codes[all_codes >= 0].astype(np.int64), minlength=category_count)
    is_present = all_codes[sample.row_indices] >= 0
    codes = all_codes[sample.row_indices[is_present]].astype(np.int64)
    group_ids = sample.group_ids[is_present]
    group_by_code = np.zeros(category_count, np.int64)
    group_by_code[codes] = group_ids
    group_counts = np.bincount(codes, group_ids == group_by_code[codes], category_count)
    is_unseen = (group_counts == total_counts) | (total_counts < sample.duplication_factor + 0.5)
    return np.asarray(is_unseen * np.bincount(codes, minlength=category_count), np.float64)
