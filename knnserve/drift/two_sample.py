"""Two-sample tests on histograms. Each gives a p-value and an effect size.

Effect sizes are Cohen's h for proportions and Cohen's d for means, which share a scale. The
reference rows are a sample too, so no test treats their distribution as known.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from knnserve.drift.report_types import DistributionDrift, DriftHistogram
from knnserve.utils.arrays import FloatArray

#: The bound on the probability that a report has any false alarm.
SIGNIFICANCE_LEVEL = 0.01
#: A quarter of a standard deviation, or a proportion that changes from 50% to 62% or 0% to 1.6%.
MIN_EFFECT_SIZE = 0.25
#: Fewer rows have no verdict, since the tests' normal approximations need about this many.
MIN_ROW_COUNT = 30


class SampleSizes(NamedTuple):
    """The numbers of independent rows that the two samples are equivalent to."""

    reference: float
    current: float


class Evidence(NamedTuple):
    """The outcome of one or more tests, with Bonferroni's correction."""

    p_value: float
    #: The smallest p-value of the tests whose effect is large enough to matter.
    material_p_value: float

    def adjust_p_values(self, test_count: float) -> "Evidence":
        return Evidence(*(min(1.0, p_value * test_count) for p_value in self))

    @property
    def is_drift(self) -> bool:
        return self.material_p_value <= SIGNIFICANCE_LEVEL


NO_EVIDENCE = Evidence(1.0, 1.0)


def combine_evidence(outcomes: Iterable[Evidence]) -> Evidence:
    """Return the strongest of `outcomes`, corrected for their number."""
    p_values, material_p_values = zip(*outcomes, strict=True)
    return Evidence(min(p_values), min(material_p_values)).adjust_p_values(len(p_values))


def _compute_p_value(chi_square: float) -> float:
    return math.erfc(math.sqrt(max(chi_square, 0) / 2))


def compare_proportions(
    reference: FloatArray,
    current: FloatArray,
    sizes: SampleSizes,
    min_effect_size: float = MIN_EFFECT_SIZE,
) -> Evidence:
    """Compare corresponding proportions by G-tests with Yates's continuity correction."""
    proportions = np.clip([reference, current], 0, 1)
    effect_sizes = 2 * np.abs(np.diff(np.arcsin(np.sqrt(proportions)), axis=0)[0])
    row_counts = np.array(sizes)[:, None]
    pooled = (proportions * row_counts).sum(axis=0) / row_counts.sum()
    expected = np.maximum(np.array([pooled, 1 - pooled])[:, None] * row_counts, 1e-12)
    excess = np.array([proportions, 1 - proportions]) * row_counts - expected
    observed = np.maximum(expected + excess - excess.clip(-0.5, 0.5), 1e-12)
    statistics = 2 * (observed * np.log(observed / expected)).sum(axis=(0, 1))
    material_statistics = statistics[effect_sizes >= min_effect_size]
    evidence = Evidence(
        _compute_p_value(statistics.max(initial=0)),
        _compute_p_value(material_statistics.max(initial=0)),
    )
    return evidence.adjust_p_values(int(np.sum((pooled > 0) & (pooled < 1))) or 1)


def compare_means(
    difference: float, variance: float, sizes: SampleSizes, min_effect_size: float = MIN_EFFECT_SIZE
) -> Evidence:
    """Test a `difference` of means by a z-test. `variance` is that of one row."""
    if variance <= 0 or min(sizes) <= 0:
        return NO_EVIDENCE
    squared_effect = difference**2 / variance
    p_value = _compute_p_value(squared_effect / (1 / sizes.reference + 1 / sizes.current))
    return Evidence(p_value, p_value if squared_effect >= min_effect_size**2 else 1.0)


def compare_ranks(reference: FloatArray, current: FloatArray, sizes: SampleSizes) -> Evidence:
    """Compare the fractions of rows in ordered bins by the Mann-Whitney test."""
    pooled = sizes.reference * reference + sizes.current * current
    # A value that most rows have would skew the statistic, so the other rows are compared.
    is_compared = pooled <= pooled.sum() / 2
    reference, current, pooled = (array * is_compared for array in (reference, current, pooled))
    fractions = float(reference.sum()), float(current.sum())
    compared_sizes = SampleSizes(sizes.reference * fractions[0], sizes.current * fractions[1])
    if min(compared_sizes) < MIN_ROW_COUNT / 2 or pooled.max() > pooled.sum() / 2:
        return NO_EVIDENCE
    pooled /= pooled.sum()
    ranks = np.cumsum(pooled) - pooled / 2 - 0.5
    return compare_means(
        float(ranks @ (current / fractions[1] - reference / fractions[0])),
        float(pooled @ ranks**2),
        compared_sizes,
        # A change in fewer rows must be larger to matter as much.
        MIN_EFFECT_SIZE / math.sqrt(min(fractions)),
    )


def compare_histograms(
    reference: FloatArray, current: FloatArray, sizes: SampleSizes, ordered_bin_count: int
) -> Evidence:
    """Compare the fractions of rows in bins, of which the first `ordered_bin_count` are ordered.

    Each bin is tested, and so are the cumulative fractions and the mean rank of the ordered bins.
    """
    is_used = reference + current > 0
    is_ordered = is_used & (np.arange(len(reference)) < ordered_bin_count)
    if is_ordered.sum() <= 2:
        return compare_proportions(reference[is_used], current[is_used], sizes)
    reference_fractions, current_fractions = (
        np.append(histogram[is_used], np.cumsum(histogram[is_ordered])[1:-2])
        for histogram in (reference, current)
    )
    return combine_evidence(
        [
            compare_proportions(reference_fractions, current_fractions, sizes),
            compare_ranks(reference[is_ordered], current[is_ordered], sizes),
        ]
    )


def compute_distance(reference: FloatArray, current: FloatArray, ordered_bin_count: int) -> float:
    """Return Kuiper's distance for ordered bins, and otherwise the total variation distance.

    Kuiper's distance is the largest change in the fraction of rows in any range of bins.
    """
    if not current.any():
        return 0.0
    differences = current - reference
    if not ordered_bin_count:
        return float(np.abs(differences).sum() / 2)
    return float(np.ptp(np.cumsum(differences)))


def normalize_counts(counts: FloatArray) -> FloatArray:
    """Return `counts` as fractions of their sum, or zeros if that is 0."""
    return np.asarray(counts / (counts.sum() or 1))


def build_distribution_drift(
    labels: Sequence[str],
    reference: FloatArray,
    current: FloatArray,
    distance: float,
    evidence: Evidence,
) -> DistributionDrift:
    """Return the report's entry. Empty bins are omitted, and bins with equal labels are merged."""
    bars: dict[str, tuple[float, float]] = {}
    for label, *fractions in zip(labels, reference.tolist(), current.tolist(), strict=True):
        if any(fractions):
            previous = bars.get(label, (0.0, 0.0))
            bars[label] = previous[0] + fractions[0], previous[1] + fractions[1]
    return DistributionDrift(
        drifted=evidence.is_drift,
        distance=round(distance, 4),
        p_value=float(f"{evidence.p_value:.3g}"),
        histogram=DriftHistogram(
            labels=list(bars),
            reference=[round(bar[0], 6) for bar in bars.values()],
            current=[round(bar[1], 6) for bar in bars.values()],
        ),
    )
