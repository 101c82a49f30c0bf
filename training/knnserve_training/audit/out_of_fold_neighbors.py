"""Each row's weighted neighbors, in an embedding fitted without the row and its group."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from knnserve.inference.voting import VoteConfig, compute_vote_from_neighbors
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.extreme_values import clip_extreme_values
from knnserve_training.data.splits import factorize_classes, sample_indices
from knnserve_training.metric_learning.coded_embedding import fit_training_embedding
from knnserve_training.metric_learning.registry import get_default_embedding_names
from knnserve_training.metric_learning.standard import fit_standard_embedding
from knnserve_training.selection.candidates import evaluate_candidates
from knnserve_training.selection.cross_validation import (
    Neighbors,
    build_k_fold_plan,
    find_out_of_fold_neighbors,
)
from knnserve_training.tasks import limit_blas_threads

_MIN_NEIGHBORS = 15
_MAX_NEIGHBORS = 127
# Large tables use fewer neighbors per row, to limit the size of the (rows, neighbors) arrays.
_MAX_ARRAY_ELEMENTS = 16_000_000
_MAX_SCALE_TUNING_ROWS = 10_000
# Label noise biases tuning towards a wide softmax. The audit downweights noisy labels, so it can
# use a narrower one.
_SHARPENING_FACTOR = 1.4


class WeightedNeighbors(NamedTuple):
    """Neighbor indices and weights of shape (rows, neighbors). Each row's weights sum to 1."""

    indices: IntArray
    weights: FloatArray

    def scale_weights(self, factors: FloatArray) -> "WeightedNeighbors":
        """Multiply each neighbor's weight by its positive entry in `factors`, and renormalize."""
        weights = self.weights * factors[self.indices]
        return WeightedNeighbors(self.indices, weights / weights.sum(axis=1, keepdims=True))

    def compute_mean(self, values: FloatArray) -> FloatArray:
        """Return the weighted mean of `values` over each row's neighbors."""
        return np.asarray((self.weights * values[self.indices]).sum(axis=1))

    def compute_median(self, values: FloatArray) -> FloatArray:
        """Return the weighted median of `values` over each row's neighbors."""
        neighbor_values = values[self.indices]
        order = np.argsort(neighbor_values, axis=1)
        cumulative_weights = np.take_along_axis(self.weights, order, axis=1).cumsum(axis=1)
        median_ranks = (cumulative_weights >= 0.5).argmax(axis=1)
        row_indices = np.arange(len(order))
        return np.asarray(neighbor_values[row_indices, order[row_indices, median_ranks]])

    def compute_probabilities(self, labels: IntArray, class_count: int) -> FloatArray:
        """Return the total weight of each class, with shape (rows, class_count)."""
        row_count = len(self.indices)
        flat_indices = np.arange(row_count)[:, None] * class_count + labels[self.indices]
        sums = np.bincount(flat_indices.ravel(), self.weights.ravel(), row_count * class_count)
        return sums.reshape(-1, class_count).astype(np.float64, copy=False)


def find_weighted_neighbors(
    rows: TrainingSet,
    *,
    train_mask: BoolArray,
    seed: int,
    progress_callback: Callable[[float], None],
) -> WeightedNeighbors:
    """Return the out-of-fold neighbors of each of `rows`, with softmax weights.

    Each embedding is fitted on the rows in `train_mask`, unless that excludes half of its training
    rows or more. `progress_callback` receives the completed fraction before each fold.
    """
    # Regression targets are rank transformed, so that outliers cannot distort the embedding.
    encode_targets = factorize_classes if rows.class_count else _compute_normal_scores
    values = clip_extreme_values(rows.values, rows.category_counts)
    rows = replace(rows, values=values, targets=encode_targets(rows.targets))
    folds = build_k_fold_plan(rows, seed, use_all_folds=True).folds
    name = get_default_embedding_names(rows)[0]
    standard_embedding = fit_standard_embedding(rows)
    embeddings = []
    with limit_blas_threads():
        for fold_index, fold in enumerate(folds):
            progress_callback(fold_index / len(folds))
            indices = fold.train_indices[train_mask[fold.train_indices]]
            if 2 * len(indices) <= len(fold.train_indices):
                indices = fold.train_indices
            embeddings.append(
                fit_training_embedding(name, rows[indices], standard_embedding, for_validation=True)
            )
    k = min(len(rows) - 1, _MAX_NEIGHBORS, max(_MIN_NEIGHBORS, _MAX_ARRAY_ELEMENTS // len(rows)))
    neighbors = find_out_of_fold_neighbors(rows, folds, embeddings, np.arange(len(rows)), k)

    tuning_indices = sample_indices(len(rows), _MAX_SCALE_TUNING_ROWS)
    sample = Neighbors(neighbors.indices[tuning_indices], neighbors.distances[tuning_indices])
    results = evaluate_candidates(
        name, sample, rows.targets[tuning_indices], rows, k_values=[k], weight_functions=["softmax"]
    )
    distances = neighbors.distances * (_SHARPENING_FACTOR * next(results)[1].distance_scale)
    # The weights do not depend on the task, so a regression vote computes them in both cases.
    weights = compute_vote_from_neighbors(
        neighbors.indices, distances, rows.targets, VoteConfig(k, "softmax").to_parameters(0)
    )[2]
    return WeightedNeighbors(neighbors.indices, weights)


def _compute_normal_scores(values: FloatArray) -> FloatArray:
    return np.asarray(ndtri(rankdata(values) / (len(values) + 1)))
