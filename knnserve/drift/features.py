"""The comparison of one feature's current counts with its reference."""

from typing import Any, cast

import numpy as np

from knnserve.drift.diagnosis import compute_moments, diagnose_drift, has_collapsed
from knnserve.drift.feature_reference import FeatureReference
from knnserve.drift.kernel import BIN_COUNT, MISSING_BIN, UNKNOWN_BIN
from knnserve.drift.report_types import FeatureDrift
from knnserve.drift.two_sample import (
    MIN_ROW_COUNT,
    NO_EVIDENCE,
    Evidence,
    SampleSizes,
    build_distribution_drift,
    combine_evidence,
    compare_histograms,
    compare_means,
    compare_proportions,
    compute_distance,
    normalize_counts,
)
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.text import TextFeature
from knnserve.utils.arrays import FloatArray

_HISTOGRAM_SIZE = UNKNOWN_BIN + 1
_SECONDS_PER_YEAR = 365 * 86_400
#: No real day has this many times the rows of the most frequent reference date.
_PLACEHOLDER_TIE_FACTOR = 10


def compare_feature(
    reference: FeatureReference,
    counts: FloatArray,
    *,
    importance: float,
    is_time: bool,
    test_count: float,
) -> FeatureDrift:
    """Return the report's entry for a feature with these `counts`, shape (channels, CHANNEL_SIZE).

    Its p-values are multiplied by `test_count`.
    """
    feature = reference.feature
    is_time = is_time or _is_advancing_year(reference, counts)
    is_time = is_time and not _is_placeholder_date(reference, counts)
    current = np.array([normalize_counts(row[:_HISTOGRAM_SIZE]) for row in counts])
    expected = _compute_expected_fractions(reference, current[0, UNKNOWN_BIN])
    evidence = _test_feature(reference, counts, expected, is_time).adjust_p_values(test_count)
    ordered_bin_count = 0 if isinstance(feature, CategoricalFeature) else BIN_COUNT
    distances = [
        compute_distance(expected_fractions, fractions, ordered_bin_count)
        for expected_fractions, fractions in zip(expected, current, strict=True)
    ]
    if is_time and current.any():
        distances = [float(np.abs(current - expected)[0, MISSING_BIN:].max())]
    shown_index = int(np.argmax(distances))
    labels = reference.channels[shown_index].labels
    labels += ("",) * (BIN_COUNT - len(labels)) + ("(missing)", "(unknown)")
    out_of_range_bins = [0, len(reference.channels[0].edges)]
    reason = description = None
    if evidence.is_drift:
        reason, description = diagnose_drift(reference, counts, expected[0], is_time=is_time)
    return FeatureDrift(
        name=feature.name,
        type=cast(Any, feature.type_name),
        **build_distribution_drift(
            labels, expected[shown_index], current[shown_index], max(distances), evidence
        ),
        importance=round(importance, 4),
        is_time=is_time,
        missing=round(counts[0, MISSING_BIN]),
        unknown=round(counts[0, UNKNOWN_BIN]),
        out_of_range=round(counts[0, out_of_range_bins].sum())
        if isinstance(feature, NumericFeature)
        else 0,
        reason=reason,
        description=description,
    )


def _is_advancing_year(reference: FeatureReference, counts: FloatArray) -> bool:
    """Return whether the feature is a calendar year that has moved forward, as years do."""
    feature, channel = reference.feature, reference.channels[0]
    if not (isinstance(feature, NumericFeature) and feature.is_year):
        return False
    old_mean, mean = (
        channel.center + channel.scale * compute_moments(array[0])[0]
        for array in (reference.counts, counts)
    )
    return old_mean < mean <= feature.limits[1]


def _is_placeholder_date(reference: FeatureReference, counts: FloatArray) -> bool:
    """Return whether all rows have one old date, such as 1970-01-01, by mistake."""
    feature, channel = reference.feature, reference.channels[0]
    if not (isinstance(feature, DatetimeFeature) and has_collapsed(reference, counts)):
        return False
    seconds = channel.center + channel.scale * compute_moments(counts[0])[0]
    is_before_range = counts[0, 0] > 0
    is_too_frequent = (
        counts[0, :BIN_COUNT].sum() >= _PLACEHOLDER_TIE_FACTOR * reference.max_tie_count
    )
    return bool(
        seconds < feature.observed[1] - _SECONDS_PER_YEAR and (is_before_range or is_too_frequent)
    )


def _compute_expected_fractions(reference: FeatureReference, unknown_rate: float) -> FloatArray:
    """Return the reference histograms, with as much of `unknown_rate` as new rows explain."""
    counts = reference.counts[:, :_HISTOGRAM_SIZE].copy()
    row_count = counts[0].sum()
    if unseen_count := reference.unseen_counts[0].sum():
        excess_count = unknown_rate * row_count - counts[0, UNKNOWN_BIN]
        moved_counts = reference.unseen_counts * np.clip(excess_count / unseen_count, 0, 1)
        counts[:, :BIN_COUNT] -= moved_counts
        counts[:, UNKNOWN_BIN] += moved_counts.sum(axis=1)
    return np.asarray(counts.clip(0) / row_count)


def _test_feature(
    reference: FeatureReference, counts: FloatArray, expected: FloatArray, is_time: bool
) -> Evidence:
    feature, histograms = reference.feature, counts[:, :_HISTOGRAM_SIZE]
    row_count = histograms[0].sum()
    if row_count < MIN_ROW_COUNT:
        return NO_EVIDENCE
    sizes = SampleSizes(
        reference.counts[0, :_HISTOGRAM_SIZE].sum() / reference.design_effect,
        max(row_count / reference.design_effect, 1),
    )
    current = histograms / row_count
    absence = compare_proportions(expected[0, MISSING_BIN:], current[0, MISSING_BIN:], sizes)
    if is_time:
        return absence
    is_collapsed = has_collapsed(reference, counts)
    if isinstance(feature, TextFeature) and not is_collapsed:
        # The encoder was fitted to the reference texts, so it separates their classes more sharply
        # than those of new texts. That changes the shape of a histogram, but hardly its mean.
        outcomes = [
            _compare_channel_means(*pair, reference.design_effect)
            for pair in zip(reference.counts, counts, strict=True)
        ]
        return combine_evidence([absence, combine_evidence(outcomes)])
    ordered_bin_count = 0 if isinstance(feature, CategoricalFeature) else BIN_COUNT
    evidence = combine_evidence(
        compare_histograms(*pair, sizes, ordered_bin_count)
        for pair in zip(expected, current, strict=True)
    )
    # The loss of all variation matters, however little there was.
    return evidence._replace(material_p_value=evidence.p_value) if is_collapsed else evidence


def _compare_channel_means(
    reference: FloatArray, current: FloatArray, design_effect: float
) -> Evidence:
    (old_mean, old_variance), (mean, variance) = map(compute_moments, (reference, current))
    sizes = SampleSizes(
        *(array[:BIN_COUNT].sum() / design_effect for array in (reference, current))
    )
    return compare_means(mean - old_mean, max(old_variance, variance), sizes)
