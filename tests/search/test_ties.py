"""Tests that compare the vote among tied rows with a brute-force vote over all rows."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from knnserve.inference.voting import NO_RADII, WEIGHTINGS, VoteConfig, compute_vote
from knnserve.search.candidates import DETAIL_DISTANCES, DETAIL_INDICES
from knnserve.search.index import NeighborIndex
from knnserve.search.row_filter import RowFilter

#: The row count, width and level count of integer grids, whose distances are exact.
GRIDS = [(40, 1, 3), (3000, 1, 2), (3000, 3, 4), (3000, 4, 40), (900, 14, 2), (9000, 9, 3)]


def compute_expected_weights(distances, k, weighting):
    """Return each row's normalised vote weight, shape (queries, rows)."""
    kth_distance = np.sort(distances, axis=1)[:, [k - 1]]
    is_nearer, is_tied = distances < kth_distance, distances == kth_distance
    remaining_votes = k - is_nearer.sum(axis=1, keepdims=True)
    weights = is_nearer + is_tied * remaining_votes / is_tied.sum(axis=1, keepdims=True)
    min_distance = distances.min(axis=1, keepdims=True)
    if weighting == "softmax":
        weights *= np.exp(min_distance - distances)
    if power := {"distance": 1, "squared_distance": 2}.get(weighting):
        weights *= np.where(min_distance == 0, distances == 0, distances.clip(1e-9) ** -power)
    return weights / weights.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("class_count", [0, 3])
@pytest.mark.parametrize("k", [1, 4, 33])
def test_vote_splits_remaining_weight_among_ties_for_all_search_methods(grid, class_count, k):
    (row_count, width, level_count), rng = grid, np.random.default_rng(k)
    points = rng.integers(level_count, size=(row_count, width)) * 1.0
    queries = rng.integers(2 * level_count, size=(20, width)) / 2
    targets = rng.normal(size=row_count) * 100
    if class_count:
        targets = rng.integers(class_count, size=row_count) * 1.0
    outcomes = np.eye(class_count)[targets.astype(int)] if class_count else targets
    index = NeighborIndex(points)
    index.attach_targets(targets, class_count)

    for is_allowed in np.ones(row_count, bool), np.arange(row_count) % 8 > 0:
        rows = np.flatnonzero(is_allowed)
        distances = np.where(is_allowed, cdist(queries, points), np.inf)
        row_filter = RowFilter(is_allowed[index.tree.row_indices].astype(np.uint32), 1, 2)
        subindex = index.build_subset_index(rows)
        results = [index.search_subset(rng.permutation(rows), queries, k)]
        results += [
            index.search_with_ties(queries, k + extra_count, row_filter=row_filter)
            for extra_count in (0, 1, 90)
        ]
        for min_linear_scan_k in np.inf, 0.0:
            subindex.tree = subindex.tree._replace(min_linear_scan_k=min_linear_scan_k)
            results.append(subindex.search_with_ties(queries, k))
        single_results = [subindex.search_with_ties(query[None], k) for query in queries]
        results.append([*map(np.concatenate, zip(*single_results, strict=True))])

        for weighting in WEIGHTINGS:
            parameters = VoteConfig(k, weighting).to_parameters(class_count)
            expected = compute_expected_weights(distances, k, weighting)
            output_index = 1 if class_count else 0
            baseline = compute_vote(*results[0], NO_RADII, targets, parameters)[output_index]
            np.testing.assert_allclose(baseline, expected @ outcomes, atol=1e-11)
            for result in results:
                vote_result = compute_vote(*result, NO_RADII, targets, parameters)
                np.testing.assert_array_equal(vote_result[output_index], baseline)
                expected_weights = np.take_along_axis(expected, result[0], axis=1) * (
                    result[0] >= 0
                )
                np.testing.assert_allclose(vote_result[2], expected_weights, atol=1e-14)
            detail_level = DETAIL_INDICES if weighting == "uniform" else DETAIL_DISTANCES
            unordered = subindex.search_with_ties(queries, k, detail_level=detail_level)
            vote_result = compute_vote(*unordered, NO_RADII, targets, parameters)
            np.testing.assert_allclose(vote_result[output_index], baseline, atol=1e-11)


@pytest.mark.parametrize("period", [2, 5, 7, 10, 24, 12_000])
def test_search_samples_ties_evenly_from_sorted_or_periodic_table(period):
    is_first_half = np.arange(12_000) % period < period / 2
    for points in np.zeros((12_000, 1)), np.where(is_first_half, -1.0, 1.0)[:, None]:
        (rows,), _ = NeighborIndex(points).search_neighbors(np.zeros((1, 1)), 63)
        assert is_first_half[rows].mean() == pytest.approx(is_first_half.mean(), abs=0.1)
