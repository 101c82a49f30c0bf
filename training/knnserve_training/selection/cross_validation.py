"""Cross-validation plans, and the search for the neighbours that a validation row may use.

Cross-validation excludes a row's duplicates from its neighbours. A new sample can match
duplicates, so `add_duplicate_neighbors` restores them for tuning the softmax temperature.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from knnserve.search.index import NeighborIndex
from knnserve.search.ties import compute_tie_keys
from knnserve.transforms.embedding import Embedding
from knnserve.utils.arrays import FloatArray, IntArray, concatenate_chunks
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import assign_folds

_FOLD_COUNT = 5
# A large training set uses only enough folds to validate this many rows in total, and this many
# rows of its rarest class.
_MIN_VALIDATION_ROWS, _MIN_VALIDATION_CLASS_ROWS = 1500, 150
# A rare class adds no further fold once rows times folds exceeds this. The second limit is for
# tables with text or vectors, which cost more to fit and often have many small classes.
_MAX_ROWS_TIMES_FOLDS, _MAX_WIDE_ROWS_TIMES_FOLDS = 200_000, 15_000
_MAX_DUPLICATES = 8


@dataclass(frozen=True, kw_only=True)
class Fold:
    """One validation split, as ascending indices into the training set."""

    validation_indices: IntArray
    #: The rows that the fold's embedding is fitted to, and that may be neighbours. A validation
    #: row's group is always excluded from its neighbours.
    train_indices: IntArray
    #: Shape (features,). Validation values are clipped to these, which caps recency at the latest
    #: training date.
    upper_bounds: FloatArray | float = np.inf


@dataclass(frozen=True)
class ValidationPlan:
    """The folds that model selection and calibration use."""

    folds: tuple[Fold, ...]
    #: The validation method, as text for the model card.
    description: str
    #: Whether each fold is a time period that must be predicted from earlier rows only.
    is_temporal: bool = False

    @property
    def validation_indices(self) -> IntArray:
        """The validation indices of all folds, in ascending order."""
        return np.sort(np.concatenate([fold.validation_indices for fold in self.folds]))


class Neighbors(NamedTuple):
    """Arrays of shape (queries, neighbours), nearest first, padded with -1 and infinity."""

    indices: IntArray
    distances: FloatArray


def build_k_fold_plan(
    training_set: TrainingSet, seed: int, *, use_all_folds: bool = False
) -> ValidationPlan:
    """Return a shuffled group k-fold plan. Unless `use_all_folds`, a large set uses fewer folds.

    As for a new sample, a validation row's neighbours are only rows that the embedding was fitted
    to. Fitting separates those rows by target, so other validation rows would be unrepresentative.
    """
    row_count = len(training_set)
    fold_count = min(_FOLD_COUNT, len(np.unique(training_set.groups)))
    rng = np.random.default_rng(seed)
    fold_ids = assign_folds(
        training_set.targets, training_set.class_count, training_set.groups, fold_count, rng
    )
    validation_fraction = _MIN_VALIDATION_ROWS / row_count
    if training_set.class_count:
        min_class_size = np.unique(training_set.targets, return_counts=True)[1].min()
        class_fraction = _MIN_VALIDATION_CLASS_ROWS / min_class_size
        budget = _MAX_WIDE_ROWS_TIMES_FOLDS if training_set.wide_columns else _MAX_ROWS_TIMES_FOLDS
        max_fraction = budget / (fold_count * row_count)
        validation_fraction = max(validation_fraction, min(class_fraction, max_fraction))
    required_count = math.ceil(fold_count * validation_fraction)
    used_count = fold_count if use_all_folds else min(fold_count, required_count)
    folds = tuple(
        Fold(
            validation_indices=np.flatnonzero(fold_ids == fold_id),
            train_indices=np.flatnonzero(fold_ids != fold_id),
        )
        for fold_id in range(used_count)
    )
    description = f"{fold_count}-fold cross-validation"
    if used_count < fold_count:
        description = f"{used_count} of the folds of {description}"
    return ValidationPlan(folds, description)


def build_leave_one_out_plan(training_set: TrainingSet) -> ValidationPlan:
    """Return a leave-one-out plan, which is valid only for an unsupervised embedding."""
    indices = np.arange(len(training_set))
    fold = Fold(validation_indices=indices, train_indices=indices)
    return ValidationPlan((fold,), "leave-one-out")


def find_out_of_fold_neighbors(
    training_set: TrainingSet,
    folds: Sequence[Fold],
    embeddings: Sequence[Embedding],
    query_indices: IntArray,
    neighbor_count: int,
    *,
    query_values: FloatArray | None = None,
) -> Neighbors:
    """Return the neighbours of the rows at `query_indices`, each in its fold's embedding.

    `query_values`, if provided, replace the feature values of those rows.
    """
    query_values = training_set.values[query_indices] if query_values is None else query_values
    output_indices, chunks = [], []
    for fold, embedding in zip(folds, embeddings, strict=True):
        fold_queries = np.flatnonzero(np.isin(query_indices, fold.validation_indices))
        reference_points = embedding.transform(training_set.values[fold.train_indices])
        index = NeighborIndex(reference_points, training_set.groups[fold.train_indices])
        query_points = embedding.transform(
            np.minimum(query_values[fold_queries], fold.upper_bounds)
        )
        query_groups = training_set.groups[query_indices[fold_queries]]
        indices, distances = index.search_neighbors(
            query_points, neighbor_count, excluded_groups=query_groups
        )
        output_indices.append(fold_queries)
        chunks.append((np.where(indices < 0, -1, fold.train_indices[indices]), distances))
    order = np.argsort(np.concatenate(output_indices))
    return Neighbors(*(array[order] for array in concatenate_chunks(chunks)))


def add_duplicate_neighbors(
    neighbors: Neighbors, training_set: TrainingSet, query_indices: IntArray
) -> Neighbors | None:
    """Return `neighbors` preceded by a few duplicates of each query row, at distance 0.

    Cross-validation excludes a row's duplicates, but a new sample can match such rows exactly. The
    result is None if no row at `query_indices` has a duplicate.
    """
    order = np.lexsort((compute_tie_keys(np.arange(len(training_set))), training_set.groups))
    sorted_groups, query_groups = training_set.groups[order], training_set.groups[query_indices]
    starts = sorted_groups.searchsorted(query_groups)
    ends = sorted_groups.searchsorted(query_groups, "right")
    offsets = starts[:, None] + np.arange(_MAX_DUPLICATES + 1)
    member_indices = order[np.minimum(offsets, len(order) - 1)]
    is_duplicate = (offsets < ends[:, None]) & (member_indices != query_indices[:, None])
    query_values = training_set.values[query_indices]
    for mask_column, index_column in zip(is_duplicate.T, member_indices.T, strict=True):
        member_values = training_set.values[index_column]
        both_missing = np.isnan(member_values) & np.isnan(query_values)
        mask_column &= ((member_values == query_values) | both_missing).all(axis=1)
    if not is_duplicate.any():
        return None
    indices = np.hstack([np.where(is_duplicate, member_indices, -1), neighbors.indices])
    distances = np.hstack([np.where(is_duplicate, 0.0, np.inf), neighbors.distances])
    nearest = np.argsort(distances, axis=1, kind="stable")[:, : neighbors.indices.shape[1]]
    return Neighbors(
        np.take_along_axis(indices, nearest, 1), np.take_along_axis(distances, nearest, 1)
    )
