import numpy as np
import pytest
from scipy import stats

from knnserve.drift.two_sample import (
    SampleSizes,
    compare_histograms,
    compare_proportions,
    compare_ranks,
    compute_distance,
)


@pytest.mark.parametrize("counts", [(30, 60), (0, 9), (250, 180)])
def test_proportion_test_matches_scipy(counts):
    sizes = SampleSizes(1000, 500)
    table = np.array([counts, np.subtract(sizes, counts)])
    expected = stats.chi2_contingency(table, lambda_="log-likelihood").pvalue
    reference, current = np.divide(counts, sizes)[:, None]
    assert compare_proportions(reference, current, sizes).p_value == pytest.approx(expected)


def test_rank_test_matches_scipy():
    histograms = np.array([[50, 60, 70, 20], [10, 30, 30, 30]])
    samples = [np.repeat(range(4), counts) for counts in histograms]
    expected = stats.mannwhitneyu(*samples, use_continuity=False).pvalue
    actual = compare_ranks(histograms[0] / 200, histograms[1] / 100, SampleSizes(200, 100))
    assert actual.p_value == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("sizes", [(40, 50_000), (150, 1000), (10_000, 30)])
@pytest.mark.parametrize("probabilities", [[1 / 16] * 16, [0.96, 0.02, 0.01, 0.007, 0.003]])
def test_p_values_are_conservative_for_any_sample_sizes(sizes, probabilities):
    rng = np.random.default_rng(0)
    samples = zip(*(rng.multinomial(n, probabilities, 400) / n for n in sizes), strict=True)
    outcomes = [compare_histograms(*pair, SampleSizes(*sizes), 16) for pair in samples]
    assert np.mean([outcome.p_value <= 0.05 for outcome in outcomes]) <= 0.05


def test_distance_is_the_fraction_of_rows_that_moved():
    reference, current = np.array([0.25] * 4), np.array([0.35, 0.15, 0.35, 0.15])
    assert compute_distance(reference, current, 0) == pytest.approx(0.2)
    assert compute_distance(reference, current, 4) == pytest.approx(0.1)
