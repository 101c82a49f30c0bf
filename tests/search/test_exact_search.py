"""Tests that compare the search with brute force, and the vote with scikit-learn."""

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from knnserve.inference.voting import VoteConfig, compute_vote_from_neighbors
from knnserve.search.candidates import DETAIL_DISTANCES, DETAIL_INDICES
from knnserve.search.index import NeighborIndex
from knnserve.search.row_filter import RowFilter
from knnserve.search.ties import compute_tie_keys
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import Linear, Scale
from knnserve.utils import parallel

DISTRIBUTIONS = {
    "normal": lambda rng, row_count, width: rng.normal(size=(row_count, width)),
    "ties": lambda rng, row_count, width: rng.integers(0, 3, (row_count, width)).astype(float),
    "duplicates": lambda rng, row_count, width: rng.normal(size=(row_count // 20 + 1, width))[
        rng.integers(row_count // 20 + 1, size=row_count)
    ],
    "offset": lambda rng, row_count, width: rng.normal(size=(row_count, width)) + 1e9,
    "far clusters": lambda rng, row_count, width: (
        rng.normal(size=(row_count, width)) * 1e-4 + rng.integers(2, size=(row_count, 1)) * 1e5
    ),
    "correlated": lambda rng, row_count, width: (
        rng.normal(size=(row_count, 2)) @ rng.normal(size=(2, width))
    ),
    "correlated ties": lambda rng, row_count, width: (
        rng.integers(0, 9, (row_count, width)).cumsum(axis=1) * 0.1
    ),
    "mixed scales": lambda rng, row_count, width: (
        rng.normal(size=(row_count, width)) * 10.0 ** rng.integers(-9, 9, width)
    ),
    "heavy tails": lambda rng, row_count, width: rng.standard_cauchy((row_count, width)) ** 3,
    "tiny": lambda rng, row_count, width: rng.normal(size=(row_count, width)) * 1e-60,
    "constant": lambda rng, row_count, width: np.full((row_count, width), 7.0),
}


def compute_expected_neighbors(points, queries, k, is_excluded=None):
    """Return the k nearest row indices and distances by brute force, with ties in key order."""
    squares = np.zeros((len(queries), len(points)))
    for dimension in range(points.shape[1]):
        squares += (queries[:, dimension, None] - points[:, dimension]) ** 2
    distances = np.sqrt(squares)
    if is_excluded is not None:
        distances[is_excluded] = np.inf
    key_order = np.argsort(compute_tie_keys(np.arange(len(points))))
    rows = key_order[np.argsort(distances[:, key_order], axis=1, kind="stable")[:, :k]]
    neighbor_distances = np.take_along_axis(distances, rows, axis=1)
    return np.where(np.isinf(neighbor_distances), -1, rows), neighbor_distances


def assert_traversal_and_scan_equal(expected, index, queries, k):
    for min_linear_scan_k in np.inf, 0.0:
        index.tree = index.tree._replace(min_linear_scan_k=min_linear_scan_k)
        assert_neighbors_equal(index.search_neighbors(queries, k), expected)


def assert_neighbors_equal(actual, expected):
    np.testing.assert_array_equal(actual[0], expected[0])
    np.testing.assert_array_equal(actual[1], expected[1])


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("seed", range(12))
def test_search_equals_brute_force(distribution, seed):
    rng = np.random.default_rng(seed)
    row_count = [1, 2, 31, 33, 151, 1024, 1025, 3000][seed % 8]
    width = int(rng.choice([1, 2, 5, 13, 33, 70]))
    table = DISTRIBUTIONS[distribution](rng, row_count + 30, width)
    points, queries = table[:row_count], table[-45:]
    k = min(row_count, int(rng.choice([1, 5, 15, 32, 33, 300])))
    assert_traversal_and_scan_equal(
        compute_expected_neighbors(points, queries, k), NeighborIndex(points), queries, k
    )


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("k", [33, 64, 256, 1600])
def test_search_with_large_k_equals_brute_force(distribution, k):
    table = DISTRIBUTIONS[distribution](np.random.default_rng(k), 6010, 6)
    points, queries = table[:6000], table[-15:]
    assert_traversal_and_scan_equal(
        compute_expected_neighbors(points, queries, k), NeighborIndex(points), queries, k
    )


@pytest.mark.parametrize("distribution", ["normal", "ties", "far clusters", "correlated ties"])
def test_search_with_multiple_top_level_nodes_equals_brute_force(distribution):
    table = DISTRIBUTIONS[distribution](np.random.default_rng(1), 70_030, 11)
    points, queries = table[:70_000], table[-40:]
    assert_traversal_and_scan_equal(
        compute_expected_neighbors(points, queries, 15), NeighborIndex(points), queries, 15
    )


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("row_count", "k"), [(40, 7), (3000, 15), (3000, 100)])
def test_search_among_sparse_points_equals_brute_force(distribution, row_count, k):
    rng = np.random.default_rng(row_count + k)
    one_hot = np.eye(9)[rng.integers(9, size=(row_count + 20, 5))].reshape(-1, 45)
    table = np.hstack(
        [
            one_hot * rng.choice([0.3, 0.7], 45) - 0.1,
            DISTRIBUTIONS[distribution](rng, row_count + 20, 3),
        ]
    )
    points, index = table[:row_count], NeighborIndex(table[:row_count])
    queries = np.vstack([table[-25:], rng.normal(size=(3, 48)) * [[1], [1e6], [1e30]]])
    assert index.tree.is_sparse
    assert_traversal_and_scan_equal(
        compute_expected_neighbors(points, queries, k), index, queries, k
    )
    is_excluded = np.arange(row_count) % 3 > 0
    expected = compute_expected_neighbors(
        points, queries, 7, np.tile(is_excluded, (len(queries), 1))
    )
    assert_neighbors_equal(
        index.build_subset_index(np.flatnonzero(~is_excluded)).search_neighbors(queries, 7),
        expected,
    )


@pytest.mark.parametrize("query_scale", [1e3, 1e8, 1e20, 1e60])
def test_search_with_distant_queries_equals_brute_force(query_scale):
    rng = np.random.default_rng(2)
    points, queries = rng.normal(size=(2000, 4)), rng.normal(size=(10, 4)) * query_scale
    assert_traversal_and_scan_equal(
        compute_expected_neighbors(points, queries, 7), NeighborIndex(points), queries, 7
    )


@pytest.mark.parametrize("distribution", ["normal", "ties", "duplicates"])
@pytest.mark.parametrize("group_count", [1, 2, 50, 1500])
@pytest.mark.parametrize("k", [9, 100])
def test_search_skips_excluded_group(distribution, group_count, k):
    rng = np.random.default_rng(group_count)
    points, group_ids = (
        DISTRIBUTIONS[distribution](rng, 1500, 4),
        rng.integers(group_count, size=1500),
    )
    actual = NeighborIndex(points, group_ids).search_neighbors(
        points[:200], k, excluded_groups=group_ids[:200]
    )
    assert_neighbors_equal(
        actual,
        compute_expected_neighbors(points, points[:200], k, group_ids[:200, None] == group_ids),
    )


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("seed", range(6))
def test_filtered_search_equals_brute_force(distribution, seed):
    rng = np.random.default_rng(seed)
    row_count, width = [1, 33, 151, 1025, 3000, 40_000][seed], int(rng.choice([1, 2, 5, 13, 33]))
    table = DISTRIBUTIONS[distribution](rng, row_count + 8, width)
    points, queries = table[:row_count], table[-12:]
    index = NeighborIndex(points)
    random_masks = [rng.random(row_count) < fraction for fraction in (0, 0.001, 0.05, 0.5, 1)]
    for is_allowed in *random_masks, points[:, 0] > np.quantile(points[:, 0], 0.7):
        k, rows = min(row_count, int(rng.choice([1, 15, 33, 300]))), np.flatnonzero(is_allowed)
        expected = compute_expected_neighbors(
            points, queries, k, np.tile(~is_allowed, (len(queries), 1))
        )
        shuffled_rows, ranks = (
            rng.permutation(rows),
            is_allowed[index.tree.row_indices].astype(np.uint32),
        )
        assert_neighbors_equal(
            index.search_neighbors(queries, k, row_filter=RowFilter(ranks, 1, 2)), expected
        )
        assert_neighbors_equal(
            index.search_neighbors(queries, k, row_filter=RowFilter(1 - ranks, 2, 1)), expected
        )
        assert_neighbors_equal(index.search_subset(shuffled_rows, queries, k), expected)
        if len(rows):
            assert_neighbors_equal(
                index.build_subset_index(shuffled_rows).search_neighbors(queries, k), expected
            )


def test_search_is_independent_of_batch_size_and_thread_count(monkeypatch):
    rng = np.random.default_rng(3)
    table = DISTRIBUTIONS["correlated ties"](rng, 6000, 9)
    center, matrix = rng.normal(size=9), rng.normal(size=(9, 9))
    embedding = Embedding((Scale(center, np.ones(len(center))), Linear(matrix)))
    points = embedding.transform(table)
    index = NeighborIndex(points[:4000])
    single_results = [
        index.search_neighbors(embedding.transform(row[None]), 5) for row in table[3000:]
    ]
    for core_count in 1, 3:
        monkeypatch.setattr(parallel, "get_core_count", lambda core_count=core_count: core_count)
        assert_neighbors_equal(
            index.search_neighbors(points[3000:], 5),
            [*map(np.concatenate, zip(*single_results, strict=True))],
        )
    assert all(distances[0, 0] == 0 for _, distances in single_results[:1000])


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("k", [1, 2, 4, 15])
@pytest.mark.parametrize("distribution", ["normal", "offset", "ties", "duplicates"])
def test_vote_matches_sklearn_without_ties(distribution, k, weights):
    rng = np.random.default_rng(k)
    table = DISTRIBUTIONS[distribution](rng, 700, 12)
    if distribution == "duplicates":
        table[::2] += rng.normal(size=(350, 12))
    points, queries = table[:400], table[300:]
    labels, values = rng.integers(4, size=400), rng.normal(size=400)
    rows, distances = NeighborIndex(points).search_neighbors(queries, k + 1)
    is_untied = distances[:, k - 1] < distances[:, k]
    assert is_untied.sum() >= 20
    options = {"n_neighbors": k, "weights": weights, "algorithm": "kd_tree"}

    estimator = KNeighborsClassifier(**options).fit(points, labels)
    predicted_classes, probabilities, _, _ = compute_vote_from_neighbors(
        rows, distances, labels * 1.0, VoteConfig(k, weights).to_parameters(4)
    )
    np.testing.assert_allclose(
        probabilities[is_untied], estimator.predict_proba(queries)[is_untied], atol=1e-12
    )
    np.testing.assert_array_equal(
        predicted_classes[is_untied], estimator.predict(queries)[is_untied]
    )

    expected = KNeighborsRegressor(**options).fit(points, values).predict(queries)
    predicted, _, neighbor_weights, _ = compute_vote_from_neighbors(
        rows, distances, values, VoteConfig(k, weights).to_parameters(0)
    )
    np.testing.assert_allclose(predicted[is_untied], expected[is_untied], atol=1e-12)
    np.testing.assert_allclose(neighbor_weights.sum(axis=1), 1)
    np.testing.assert_array_equal(neighbor_weights[is_untied, k], 0)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("row_count", "k"), [(20, 20), (700, 15), (700, 255), (9000, 5)])
def test_lower_detail_levels_return_same_neighbors(distribution, row_count, k):
    table = DISTRIBUTIONS[distribution](np.random.default_rng(k), row_count + 30, 7)
    table[: row_count // 20] = table[row_count // 20 : row_count // 20 * 2]
    points, queries = table[:row_count], table[-45:]
    index, (rows, distances) = NeighborIndex(points), compute_expected_neighbors(points, queries, k)
    neighbor_indices = index.search_neighbors(queries, k, detail_level=DETAIL_INDICES)[0]
    np.testing.assert_array_equal(np.sort(neighbor_indices), np.sort(rows))
    actual = index.search_neighbors(queries, k, detail_level=DETAIL_DISTANCES)
    np.testing.assert_array_equal(actual[1][:, 0], distances[:, 0])
    order = np.lexsort((compute_tie_keys(actual[0]), actual[1]))
    assert_neighbors_equal(
        [np.take_along_axis(array, order, axis=1) for array in actual], (rows, distances)
    )


def test_softmax_weights_match_exp_to_machine_precision():
    exponents = np.append(0, np.geomspace(1e-18, 700, 5000))
    distances, parameters = (
        np.append(exponents, [710, 1e9, 1e300])[None],
        VoteConfig(5004, "softmax").to_parameters(0),
    )
    (weights,) = compute_vote_from_neighbors(
        np.zeros((1, 5004), np.int64), distances, np.zeros(1), parameters
    )[2]
    np.testing.assert_allclose(weights[:-3] / weights[0], np.exp(-exponents), rtol=1e-15)
    assert not weights[-3:].any()
