"""Joint histograms of associated features, which detect changes that each histogram hides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from knnserve.drift.kernel import CHANNEL_SIZE, LEVEL_COUNT
from knnserve.drift.two_sample import Evidence, SampleSizes, compare_proportions, normalize_counts
from knnserve.utils.arrays import FloatArray, IntArray

_MAX_PAIRS = 32
#: Pairs are chosen among this many of the most important features, from this many rows.
MAX_CANDIDATES, _MAX_ROWS = 96, 4000
#: A pair needs this correlation and this chi-square statistic, which chance rarely gives.
_MIN_CORRELATION, _MIN_CHI_SQUARE = 0.25, 50


@dataclass(frozen=True, eq=False)
class Relation:
    """The reference distribution of a pair of features."""

    feature_indices: tuple[int, int]
    #: Shape (LEVEL_COUNT, LEVEL_COUNT): the number of reference rows with each pair of levels.
    counts: FloatArray
    #: Shape (2, LEVEL_COUNT): the scores of the levels that maximise the reference correlation.
    scores: FloatArray

    def compute_correlation(self, counts: FloatArray) -> float:
        """Return the correlation of `scores` in the joint histogram `counts`, or 0."""
        joint = normalize_counts(counts)
        marginals = np.array([joint.sum(axis=1), joint.sum(axis=0)])
        centered = self.scores - (marginals * self.scores).sum(axis=1, keepdims=True)
        deviation = np.sqrt((marginals * centered**2).sum(axis=1).prod())
        return float(centered[0] @ joint @ centered[1] / deviation) if deviation > 1e-12 else 0.0

    def compare_counts(self, counts: FloatArray, sizes: SampleSizes) -> Evidence:
        """Test the fraction of rows in the cells that are rarer than under independence."""
        joint = normalize_counts(self.counts)
        ratios = joint / np.maximum(np.outer(joint.sum(axis=1), joint.sum(axis=0)), 1e-12)
        masks = np.array([ratios < 0.25, ratios < 0.7])
        return compare_proportions(
            (masks * joint).sum(axis=(1, 2)),
            (masks * normalize_counts(counts)).sum(axis=(1, 2)),
            sizes,
        )


def compute_levels(bins: IntArray) -> IntArray:
    """Return the level of each bin. A level is a run of bins with about a quarter of the rows."""
    fractions = np.bincount(bins, minlength=CHANNEL_SIZE) / len(bins)
    midpoints = np.cumsum(fractions) - fractions / 2
    return np.asarray(np.minimum(midpoints * LEVEL_COUNT, LEVEL_COUNT - 1), np.int64)


def select_relations(
    row_levels: Mapping[int, IntArray], design_effects: Sequence[float]
) -> list[Relation]:
    """Pair each feature with the one that it is most associated with.

    `row_levels` has each reference row's level by feature index, most important feature first. A
    feature that is already in a pair starts no other.
    """
    if len(candidates := list(row_levels)) < 2:
        return []
    levels = np.array([row_levels[index][:_MAX_ROWS] for index in candidates])
    indicators = (levels[:, None] == np.arange(LEVEL_COUNT)[:, None]).astype(np.float32)
    indicators /= np.sqrt(np.maximum(indicators.sum(axis=2, keepdims=True), 1))
    indicators = indicators.reshape(-1, levels.shape[1])
    products = (indicators @ indicators.T).reshape((len(levels), LEVEL_COUNT) * 2)
    # This is each pair's chi-square statistic, divided by the number of rows.
    associations = (products**2).sum(axis=(1, 3)).astype(np.float64).round(4) - 1
    np.fill_diagonal(associations, 0)
    effects = np.array(design_effects)[candidates]
    min_associations = _MIN_CHI_SQUARE * np.minimum.outer(effects, effects) / levels.shape[1]
    associations[associations < np.maximum(min_associations, _MIN_CORRELATION**2)] = 0
    pairs: list[tuple[int, int]] = []
    for index, row in zip(candidates, associations, strict=True):
        if row.any() and not any(index in pair for pair in pairs):
            pairs.append((index, candidates[int(row.argmax())]))
    return [_fit_relation(row_levels, pair) for pair in pairs[:_MAX_PAIRS]]


def _fit_relation(row_levels: Mapping[int, IntArray], pair: tuple[int, int]) -> Relation:
    """Return the relation with the scores of a correspondence analysis, oriented upwards."""
    cells = row_levels[pair[0]] * LEVEL_COUNT + row_levels[pair[1]]
    counts = np.bincount(cells, minlength=LEVEL_COUNT**2).reshape(LEVEL_COUNT, -1).astype(float)
    joint = normalize_counts(counts)
    roots = np.sqrt(np.maximum([joint.sum(axis=1), joint.sum(axis=0)], 1e-12))
    left, _, right = np.linalg.svd(joint / np.outer(*roots) - np.outer(*roots))
    vectors = np.array([left[:, 0], right[0]])
    signs = np.where((vectors * roots) @ np.arange(LEVEL_COUNT) < 0, -1, 1)
    return Relation(pair, counts, signs[:, None] * vectors / roots)
