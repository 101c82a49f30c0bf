"""Selection of a probability threshold that bounds the error rate, by Learn then Test.

Each candidate threshold has the null hypothesis that the error rate of the samples that reach it
exceeds `max_error`. The hypotheses are tested from the highest threshold down with exact binomial
tests, until one is not rejected (fixed-sequence testing). The sequence starts at the candidate that
the probabilities predict to pass most clearly, which does not depend on the labels. This bounds the
probability of any false rejection, without assuming that the probabilities are calibrated or that
the error rate is monotonic.
"""

import math

import numpy as np

from knnserve.utils.arrays import BoolArray, FloatArray, IntArray

#: The sequence starts within this multiple of the smallest sample that can reject a hypothesis,
#: because overconfident probabilities would select a start whose error rate is too high.
_MAX_START_MULTIPLE = 12
#: Each candidate accepts about this many times the rows of the previous one.
_CANDIDATE_RATIO = 1.02


def select_threshold(
    probabilities: FloatArray,
    is_error: BoolArray,
    group_ids: IntArray,
    *,
    max_error: float,
    significance: float,
) -> float:
    """Return the lowest probability from which the error rate is at most `max_error`.

    The arrays describe held-out predictions, of which those in one group may be dependent. The
    bound fails with a probability of at most `significance`. The result is infinity if the rows
    support no threshold.
    """
    if not len(probabilities):
        return math.inf
    order = np.argsort(-probabilities, kind="stable")
    probabilities = probabilities[order]
    row_counts = _list_candidate_row_counts(probabilities)
    sample_sizes = _compute_effective_sample_sizes(group_ids[order])[row_counts - 1]
    error_rates = np.cumsum(is_error[order])[row_counts - 1] / row_counts
    expected_error_rates = np.cumsum(1 - probabilities)[row_counts - 1] / row_counts
    start = _select_start(sample_sizes, expected_error_rates, max_error, significance)
    is_rejected = _compute_p_values(sample_sizes, error_rates, max_error) <= significance
    accepted_counts = row_counts[start:][np.logical_and.accumulate(is_rejected[start:])]
    return float(probabilities[accepted_counts[-1] - 1]) if len(accepted_counts) else math.inf


def compute_min_sample_size(max_error: float, significance: float) -> float:
    """Return the number of rows without an error that rejects a hypothesis at `significance`."""
    return math.log(significance) / math.log1p(-max_error)


def _list_candidate_row_counts(descending_probabilities: FloatArray) -> IntArray:
    """Return the number of rows that reach each candidate threshold, in ascending order."""
    row_count = len(descending_probabilities)
    step_count = math.ceil(math.log(row_count, _CANDIDATE_RATIO))
    indices = np.geomspace(1, row_count, step_count + 1).round().astype(np.int64) - 1
    # A threshold accepts all rows with an equal probability.
    ascending = -descending_probabilities
    return np.unique(ascending.searchsorted(ascending[indices], "right"))


def _compute_effective_sample_sizes(group_ids: IntArray) -> FloatArray:
    """Return Kish's effective sample size of each prefix of `group_ids`.

    It assumes that the errors within a group are perfectly correlated, which is the worst case.
    """
    order = np.argsort(group_ids, kind="stable")
    sorted_ids = group_ids[order]
    rank_in_group = np.empty(len(order))
    rank_in_group[order] = np.arange(len(order)) - sorted_ids.searchsorted(sorted_ids)
    squared_group_size_sums = np.cumsum(2 * rank_in_group + 1)
    return np.asarray(np.arange(1, len(order) + 1) ** 2 / squared_group_size_sums)


def _select_start(
    sample_sizes: FloatArray,
    expected_error_rates: FloatArray,
    max_error: float,
    significance: float,
) -> int:
    """Return the index of the candidate with the lowest p-value at its expected error rate."""
    min_size = compute_min_sample_size(max_error, significance)
    first, last = (
        np.maximum.accumulate(sample_sizes)
        .searchsorted([min_size, _MAX_START_MULTIPLE * min_size])
        .clip(max=len(sample_sizes) - 1)
    )
    p_values = _compute_p_values(sample_sizes, expected_error_rates, max_error)
    return int(first + p_values[first : last + 1].argmin())


def _compute_p_values(
    sample_sizes: FloatArray, error_rates: FloatArray, max_error: float
) -> FloatArray:
    """Return the binomial distribution function at each error count, which may be fractional."""
    # The server imports SciPy's special functions only if it abstains.
    from scipy.special import betainc

    error_counts = sample_sizes * error_rates.clip(0, 1)
    p_values = betainc(sample_sizes - error_counts, error_counts + 1, 1 - max_error)
    return np.where(error_rates < 1, p_values, 1.0)
