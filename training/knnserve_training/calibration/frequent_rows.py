"""Leave-one-out predictions of the rows that have many independent duplicates.

All samples with the same features get the same prediction set, so a small difference between a
fold's score and the final model's can remove a class from the sets of a large fraction of them. The
difference arises because a fold has another sample of the tied rows. Such rows are therefore scored
by the final model. That is valid because one of them has little influence on its embedding.
"""

import numpy as np

from knnserve.inference.voting import NO_RADII, compute_vote
from knnserve.search.index import NeighborIndex
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve_training.data.dataset import TrainingSet
from knnserve_training.data.splits import factorize_rows
from knnserve_training.selection.hyperparameter_search import SelectionResult

_MIN_GROUP_COUNT = 32


def find_frequent_rows(rows: TrainingSet) -> BoolArray:
    """Return a mask of the `rows` whose features occur in at least `_MIN_GROUP_COUNT` groups."""
    duplicate_ids = factorize_rows(rows.values)
    pairs = np.unique(rows.groups * len(rows) + duplicate_ids)
    return np.asarray(np.bincount(pairs % len(rows))[duplicate_ids] >= _MIN_GROUP_COUNT)


def predict_leave_one_out(
    reference: TrainingSet, selection: SelectionResult, query_indices: IntArray, neighbor_count: int
) -> tuple[IntArray, FloatArray, FloatArray]:
    """Return the neighbour indices, distances and predictions of the rows at `query_indices`.

    They are those of the final model without each row's group, provided that `reference` has that
    model's rows in the same order, which determines the order of tied neighbours.
    """
    points = selection.embedding.transform(reference.values)
    index = NeighborIndex(points, reference.groups)
    index.attach_targets(reference.targets, reference.class_count)
    indices, distances, tie_accumulators = index.search_with_ties(
        points[query_indices], neighbor_count, excluded_groups=reference.groups[query_indices]
    )
    vote_parameters = selection.vote_config.to_parameters(reference.class_count)
    vote = compute_vote(
        indices, distances, tie_accumulators, NO_RADII, reference.targets, vote_parameters
    )
    return indices, distances, vote[0]
