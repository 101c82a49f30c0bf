"""The most evident explanation of a feature's drift."""

import math
from typing import NamedTuple

import numpy as np

from knnserve.drift.binning import OTHER_LABEL, format_number
from knnserve.drift.feature_reference import FeatureReference
from knnserve.drift.kernel import BIN_COUNT, MISSING_BIN, SQUARE_SUM_INDEX, SUM_INDEX, UNKNOWN_BIN
from knnserve.drift.report_types import DriftReason
from knnserve.drift.two_sample import MIN_ROW_COUNT, compute_distance, normalize_counts
from knnserve.errors import format_value
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.text import TextFeature
from knnserve.utils.arrays import FloatArray

#: A shift or a scaling is named only if it leaves at most this fraction of the distance.
_MAX_UNEXPLAINED_FRACTION = 0.6


class Diagnosis(NamedTuple):
    reason: DriftReason
    description: str


def compute_moments(counts: FloatArray) -> tuple[float, float]:
    """Return the mean and the variance of a channel's standardised values, or zeros."""
    mean, mean_square = counts[[SUM_INDEX, SQUARE_SUM_INDEX]] / (counts[:BIN_COUNT].sum() or 1)
    # A smaller variance is the rounding error of the sums.
    variance = mean_square - mean**2
    return float(mean), float(variance) if variance > 1e-12 * mean_square else 0.0


def has_collapsed(reference: FeatureReference, counts: FloatArray) -> bool:
    """Return whether the current values are all equal, unlike the reference values."""
    return bool(
        counts[0, :BIN_COUNT].sum() >= MIN_ROW_COUNT / 2
        and counts[0, UNKNOWN_BIN] == 0
        and not any(compute_moments(channel_counts)[1] for channel_counts in counts)
        and compute_moments(reference.counts[0])[1]
    )


def diagnose_drift(
    reference: FeatureReference, counts: FloatArray, expected: FloatArray, *, is_time: bool
) -> Diagnosis:
    """Explain the drift of the feature whose first channel should have the fractions `expected`."""
    current = normalize_counts(counts[0, : UNKNOWN_BIN + 1])
    changes = np.abs(current - expected)
    value_distance = changes[:BIN_COUNT].sum() / 2
    if is_time or changes[MISSING_BIN:].sum() >= value_distance:
        if changes[MISSING_BIN] >= changes[UNKNOWN_BIN]:
            return Diagnosis("missing", _compare_rates("missing", current, expected, MISSING_BIN))
        subject = "unknown or invalid"
        if isinstance(reference.feature, TextFeature):
            subject = "with many unknown words"
        return Diagnosis("unknown", _compare_rates(subject, current, expected, UNKNOWN_BIN))
    channel, feature = reference.channels[0], reference.feature
    if has_collapsed(reference, counts):
        label = channel.labels[int(current[:BIN_COUNT].argmax())]
        if isinstance(feature, CategoricalFeature) and label != OTHER_LABEL:
            return Diagnosis("constant", f"constant: always {format_value(label)}")
        return Diagnosis("constant", "constant: every row has the same value")
    if isinstance(feature, CategoricalFeature):
        return Diagnosis("categories", _describe_categories(channel.labels, current, expected))
    if isinstance(feature, NumericFeature):
        return _diagnose_numbers(reference, counts[0])
    return Diagnosis("distribution", "the distribution has changed")


def _format_percentage(fraction: float) -> str:
    return f"{fraction:.1%}" if 0 < min(fraction, 1 - fraction) < 0.01 else f"{fraction:.0%}"


def _compare_rates(subject: str, current: FloatArray, expected: FloatArray, index: int) -> str:
    return (
        f"{_format_percentage(current[index])} {subject}, "
        f"{_format_percentage(expected[index])} in the reference"
    )


def _describe_categories(labels: tuple[str, ...], current: FloatArray, expected: FloatArray) -> str:
    """Describe the named category with the largest effect size."""
    changes = np.abs(np.sqrt(current) - np.sqrt(expected))[:BIN_COUNT]
    if labels[index := int(changes.argmax())] == OTHER_LABEL:
        return "the frequencies of rare categories have changed"
    return _compare_rates(f"are {format_value(labels[index])}", current, expected, index)


def _diagnose_numbers(reference: FeatureReference, counts: FloatArray) -> Diagnosis:
    """Test whether shifting or scaling the reference values reproduces the current histogram."""
    channel, current = reference.channels[0], normalize_counts(counts[:BIN_COUNT])
    (old_mean, old_variance), (mean, variance) = map(compute_moments, (reference.counts[0], counts))
    old_mean, mean = (channel.center + channel.scale * number for number in (old_mean, mean))
    old_values = channel.center + channel.scale * reference.quantiles
    spread_ratio = math.sqrt(variance / old_variance) if variance and old_variance else 1.0

    def compute_misfit(values: FloatArray) -> float:
        bins = np.bincount(channel.edges.searchsorted(values, "right"), minlength=BIN_COUNT)
        return compute_distance(normalize_counts(bins.astype(float)), current, BIN_COUNT)

    shift, sign = mean - old_mean, "+" if mean > old_mean else ""
    # The ratio of the means is imprecise for values around 0, and that of the spreads is not.
    is_centered = abs(old_mean) <= channel.scale * math.sqrt(old_variance) / 4
    factor = spread_ratio if is_centered else mean / old_mean
    candidates = [
        (1.0, shift, Diagnosis("shifted", f"shifted by about {sign}{format_number(shift, 2)}"))
    ]
    if (factor_text := format_number(factor, 3)) != "1":
        candidates.append((factor, 0.0, Diagnosis("scaled", f"scaled by about {factor_text}")))
    max_misfit = _MAX_UNEXPLAINED_FRACTION * compute_misfit(old_values)
    # Histograms cannot distinguish values that are out of range, but their spread can.
    fits = sorted(
        (abs(math.log(abs(slope) / spread_ratio)), diagnosis)
        for slope, offset, diagnosis in candidates
        if 0.5 < abs(slope) / spread_ratio < 2
        and compute_misfit(slope * old_values + offset) <= max_misfit
    )
    if not fits:
        description = (
            f"mean {format_number(mean, 3)}, {format_number(old_mean, 3)} in the reference"
        )
        if (ratio_text := format_number(spread_ratio, 2)) != "1":
            description += f"; standard deviation {ratio_text} times as large"
        return Diagnosis("distribution", description)
    # The spread has a sampling error, within which both explanations are named.
    row_counts = np.array([counts[:BIN_COUNT].sum(), reference.counts[0, :BIN_COUNT].sum()])
    tolerance = 2 * math.sqrt((reference.design_effect / row_counts).sum())
    phrases = [diagnosis.description for error, diagnosis in fits if error <= tolerance]
    return fits[0][1]._replace(description=", or ".join(phrases) or fits[0][1].description)
