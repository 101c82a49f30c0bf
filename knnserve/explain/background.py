"""The background of an explanation: baseline samples that summarise clusters of reference rows."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from knnserve.explain import shapley
from knnserve.inference.predictor import Predictor
from knnserve.inference.state import ModelState
from knnserve.utils.arrays import FloatArray, IntArray

#: A cluster has at least this many rows, so that its summary does not disclose an individual row.
MIN_CLUSTER_SIZE = 10
#: A quarter of this count doubles the error relative to using all reference rows as baselines.
_MAX_CLUSTER_COUNT = 64
#: The limit for one explanation. A larger coalition budget per cluster means fewer clusters.
_MAX_COALITION_COUNT = 16_384
_MAX_SAMPLED_ROW_COUNT = 4096
_POWER_ITERATION_COUNT = 8


class Background(NamedTuple):
    """The baseline samples of a model, one for each cluster."""

    values: FloatArray  # (clusters, schema.width)
    cluster_weights: FloatArray  # (clusters,); fractions of the reference rows
    #: One row per cluster: a random permutation of the features that affect the embedding.
    feature_permutations: IntArray


_backgrounds: WeakKeyDictionary[Predictor, Background] = WeakKeyDictionary()


def get_background(model: Predictor) -> Background:
    """Return the background of `model`, which is built on first use and cached for its lifetime.

    Like the embedding, it summarises the trained rows, so a row change does not move the baselines.
    """
    model = model.trained_model
    background = _backgrounds.get(model)
    if background is None:
        # The result is deterministic, so concurrent first calls need no lock.
        background = _backgrounds[model] = _build_background(model.state)
    return background


def compute_max_cluster_count(state: ModelState) -> int:
    """Return the cluster count that the reference row count and the coalition budget allow."""
    budget = shapley.compute_coalition_budget(len(state.definition.features))
    budget_limit = _MAX_COALITION_COUNT // budget
    size_limit = len(state.reference_values) // MIN_CLUSTER_SIZE
    return max(1, min(_MAX_CLUSTER_COUNT, budget_limit, size_limit))


def compute_representative_sample(values: FloatArray, category_counts: IntArray) -> FloatArray:
    """Return the median of each numeric column of `values` and the mode of each categorical one.

    The median is NaN if more than half of the column is missing. For the mode, NaN is a category.
    """
    sorted_values = np.sort(values, axis=0)  # NaN sorts last.
    valid_counts = (~np.isnan(values)).sum(axis=0)
    middle_indices = np.stack([(valid_counts - 1) // 2, valid_counts // 2])
    medians = np.take_along_axis(sorted_values, middle_indices, axis=0).mean(axis=0)
    sample = np.where(2 * valid_counts < len(values), np.nan, medians)
    for column in np.flatnonzero(category_counts):
        codes, counts = np.unique(sorted_values[:, column], return_counts=True)
        sample[column] = codes[counts.argmax()]
    return sample


def _build_background(state: ModelState) -> Background:
    rng = np.random.default_rng(0)
    category_counts = state.definition.schema.category_counts
    row_indices = rng.permutation(len(state.reference_values))[:_MAX_SAMPLED_ROW_COUNT]
    values = state.reference_values[row_indices]
    representative_sample = compute_representative_sample(values, category_counts)
    active_features = _find_active_features(state, representative_sample)
    clusters = _cluster_points(state.embedding.transform(values), compute_max_cluster_count(state))
    return Background(
        values=np.array(
            [compute_representative_sample(values[rows], category_counts) for rows in clusters]
        ),
        cluster_weights=np.array([len(rows) / len(values) for rows in clusters]),
        feature_permutations=np.array([rng.permutation(active_features) for _ in clusters]),
    )


def _find_active_features(state: ModelState, sample: FloatArray) -> IntArray:
    """Return the indices of the features whose value can change the embedding of `sample`."""
    is_active = []
    definition = state.definition
    for feature, columns in zip(definition.features, definition.schema.slices, strict=True):
        probe_values = feature.build_probe_values()
        perturbed_samples = np.tile(sample, (len(probe_values), 1))
        perturbed_samples[:, columns] = probe_values
        points = state.embedding.transform(perturbed_samples)
        is_active.append((points != points[0]).any())
    return np.flatnonzero(is_active)


def _cluster_points(points: FloatArray, max_cluster_count: int) -> list[IntArray]:
    """Return the row indices of each cluster, by principal direction divisive partitioning.

    The cluster with the largest inertia is bisected until there are `max_cluster_count` clusters
    or none can be split.
    """
    clusters = [np.arange(len(points))]
    priorities = [_compute_split_priority(points)]
    while len(clusters) < max_cluster_count and max(priorities) > 0:
        index = int(np.argmax(priorities))
        parent = clusters[index]
        children = [parent[rows] for rows in _bisect_points(points[parent])]
        clusters[index : index + 1] = children
        priorities[index : index + 1] = [_compute_split_priority(points[rows]) for rows in children]
    return clusters


def _compute_split_priority(points: FloatArray) -> float:
    """Return the inertia (sum of squares) of `points`, or 0 if they are too few to split."""
    if len(points) < 2 * MIN_CLUSTER_SIZE:
        return 0.0
    return float(points.var(axis=0).sum() * len(points))


def _bisect_points(points: FloatArray) -> list[IntArray]:
    """Split the row indices in two by the first principal component, found by power iteration.

    The threshold is as close to the mean as `MIN_CLUSTER_SIZE` allows.
    """
    centered = points - points.mean(axis=0)
    projections = centered[:, centered.var(axis=0).argmax()]
    for _ in range(_POWER_ITERATION_COUNT):
        projections = centered @ (centered.T @ (projections / np.abs(projections).max()))
    split_index = np.clip((projections < 0).sum(), MIN_CLUSTER_SIZE, len(points) - MIN_CLUSTER_SIZE)
    return np.split(np.argsort(projections, kind="stable"), [split_index])
