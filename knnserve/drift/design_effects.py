"""Design effects: the factors by which grouped or repeated rows inflate a sample's variance."""

import numpy as np

from knnserve.drift.kernel import CHANNEL_SIZE
from knnserve.inference.metadata_columns import select_columns_by_role
from knnserve.inference.state import ModelState
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve.utils.text_normalization import MISSING_TOKENS


def get_group_ids(state: ModelState, row_indices: IntArray) -> IntArray:
    """Return consecutive IDs for the groups of the rows. A row without one forms its own group."""
    for column in select_columns_by_role(state.metadata_columns, "group"):
        ids: dict[str | int, int] = {}
        names = ((index, column[index]) for index in row_indices.tolist())
        keys = (index if name in MISSING_TOKENS else name for index, name in names)
        return np.array([ids.setdefault(key, len(ids)) for key in keys])
    return np.arange(len(row_indices))


def compute_duplication_factor(columns: FloatArray) -> float:
    """Return how many copies there are of each row, beyond the duplicates that arise by chance.

    `columns` has shape (columns, rows). Shuffling each column leaves only the chance duplicates.
    """
    rng = np.random.default_rng(0)
    # A row's hash is a random linear function of its bits, which the shift mixes, modulo 2**64.
    bits = columns.view(np.uint64) ^ (columns.view(np.uint64) >> np.uint64(32))
    terms = bits * rng.integers(2**64, size=(len(columns), 1), dtype=np.uint64)
    actual_count, shuffled_count = (
        len(np.unique(array.sum(axis=0))) for array in (terms, rng.permuted(terms, axis=1))
    )
    return max(shuffled_count / actual_count, 1.0)


def compute_mean_design_effect(numbers: FloatArray, group_ids: IntArray) -> float:
    """Return the cluster-robust variance of the mean of `numbers`, relative to independent rows."""
    deviations = numbers - numbers.mean()
    total = float(deviations @ deviations)
    return max(float((np.bincount(group_ids, deviations) ** 2).sum()) / total, 1) if total else 1.0


def compute_histogram_design_effect(bins: IntArray, group_ids: IntArray) -> float:
    """Return the larger of the design effects of the bins' counts and of the mean bin index."""
    group_sizes = np.bincount(group_ids)
    fractions = np.bincount(bins, minlength=CHANNEL_SIZE) / len(bins)
    if len(group_sizes) == len(bins) or fractions.max() == 1:
        return 1.0
    counts = np.bincount(group_ids * CHANNEL_SIZE + bins, minlength=group_sizes.size * CHANNEL_SIZE)
    deviations = counts.reshape(-1, CHANNEL_SIZE) - np.outer(group_sizes, fractions)
    count_effect = (deviations**2).sum() / (len(bins) * (1 - fractions @ fractions))
    return max(float(count_effect), compute_mean_design_effect(bins.astype(float), group_ids))
