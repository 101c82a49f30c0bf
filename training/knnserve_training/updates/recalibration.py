"""Updates to the outlier score and conformal calibration when rows are added or removed."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from knnserve.card import Card
from knnserve.inference.conformal import compute_conformity_scores
from knnserve.inference.metadata_columns import select_columns_by_role
from knnserve.inference.predictor import Predictor
from knnserve.inference.residuals import apply_residual_scores
from knnserve.inference.state import ModelState
from knnserve.inference.voting import compute_vote_from_neighbors
from knnserve.search.index import NeighborIndex
from knnserve.search.ties import compute_tie_keys
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray, ensure_c_contiguous
from knnserve_training.calibration.held_out_records import (
    append_records,
    build_held_out_records,
    compute_novelty,
    drop_records,
)
from knnserve_training.columns.metadata import compute_stored_group_ids
from knnserve_training.data.splits import encode_wide_features, group_rows, sample_indices

_MAX_CALIBRATION_ROWS = 10_000
#: The number of rows needed to check the labels of a batch, or to calibrate a new class.
_MIN_SAMPLE_SIZE = 200
#: The key of a calibration array of shape (measured rows, 3). It has each added row's number, its
#: conformity score and its outlier score, with NaN for a value that was not used in calibration.
_MEASUREMENTS_KEY = "added"


def compute_reference_groups(state: ModelState, card: Card) -> IntArray:
    """Return a group ID for each reference row, equal for duplicates and within a stored group."""
    group_ids, _ = compute_stored_group_ids(state.metadata_columns, card)
    values = encode_wide_features(state.reference_values, state.definition.schema)
    return group_rows(values, state.targets, group_ids).groups


def extend_calibration(
    state: ModelState, previous_model: Predictor, groups: IntArray
) -> tuple[ModelState, IntArray, FloatArray]:
    """Calibrate on the rows of `state` that `previous_model` lacks, leaving out each row's group.

    The embedding was not fitted on the added rows, so they need no cross-validation. They are
    sampled at the same rate as the previous rows, so that both are proportionally represented.

    Returns the new state, the indices of the predicted rows, and their predictions.
    """
    targets = state.targets
    previous_row_count = len(previous_model.state.targets)
    added_count = len(targets) - previous_row_count
    class_count = len(state.definition.target.classes)
    vote_parameters = state.definition.vote_config.to_parameters(class_count)
    sampling_rate = min(1.0, len(state.outlier_scores) / previous_row_count)
    shuffled_indices = previous_row_count + np.random.default_rng(0).permutation(added_count)
    uniform_indices = shuffled_indices[
        : min(math.ceil(sampling_rate * added_count), _MAX_CALIBRATION_ROWS)
    ]
    supplementary_indices = (
        _sample_underrepresented_classes(state, shuffled_indices)
        if class_count
        else shuffled_indices[:0]
    )
    label_check_indices = previous_row_count + sample_indices(added_count, _MIN_SAMPLE_SIZE)
    query_indices = np.unique(np.r_[uniform_indices, supplementary_indices, label_check_indices])

    neighbor_indices, distances = _search_merged_neighbors(
        state, previous_model, groups, query_indices
    )
    predictions, probabilities, _, outlier_scores = compute_vote_from_neighbors(
        neighbor_indices, distances, targets, vote_parameters
    )
    is_usable = neighbor_indices[:, 0] >= 0
    predicted_indices, label_check_predictions = query_indices[is_usable], predictions[is_usable]
    if time_columns := select_columns_by_role(state.metadata_columns, "time"):
        # As in training, a row is used for calibration only if it is predicted from earlier rows.
        neighbor_indices, distances = _search_merged_neighbors(
            state, previous_model, groups, query_indices, include_added=False
        )
        predictions, probabilities, _, outlier_scores = compute_vote_from_neighbors(
            neighbor_indices, distances, targets, vote_parameters
        )
        latest_time = np.fmax.reduce(time_columns[0].numeric_values[:previous_row_count])
        is_usable = (neighbor_indices[:, 0] >= 0) & (
            time_columns[0].numeric_values[query_indices] > latest_time
        )
    values = ensure_c_contiguous(state.reference_values, np.float64)
    apply_residual_scores(
        state.residual_model,
        values[query_indices],
        values,
        neighbor_indices,
        vote_parameters.k,
        outlier_scores,
    )
    is_scored = is_usable & np.isin(query_indices, np.r_[uniform_indices, supplementary_indices])
    measurements = np.full((len(query_indices), 3), np.nan)
    measurements[:, 0] = state.row_numbers[query_indices]
    measurements[is_scored, 1] = compute_conformity_scores(
        state.calibration,
        (neighbor_indices[is_scored], distances[is_scored]),
        predictions=predictions[is_scored],
        y_true=targets[query_indices[is_scored]],
        targets=targets,
        class_count=class_count,
    )
    is_uniform = is_usable & np.isin(query_indices, uniform_indices)
    measurements[:, 2] = np.where(is_uniform, outlier_scores, np.nan)
    records = build_held_out_records(
        row_numbers=state.row_numbers[query_indices],
        group_ids=groups[query_indices],
        y_true=targets[query_indices],
        predictions=predictions,
        probabilities=probabilities,
        novelty=compute_novelty(outlier_scores, state.outlier_scores),
    )
    state = append_records(state, records[is_uniform], groups)
    recorded = np.vstack([_get_measurements(state), measurements[is_scored]])
    state = _merge_measurements(state, measurements[is_scored], recorded, _insert_values)
    return state, predicted_indices, label_check_predictions


def retract_calibration(state: ModelState, removed_mask: BoolArray) -> ModelState:
    """Return `state` without the calibration scores that the rows in `removed_mask` added.

    Their held-out records are dropped too, even if they are from training.
    """
    state = drop_records(state, removed_mask)
    recorded = _get_measurements(state)
    is_removed = np.isin(recorded[:, 0], state.row_numbers[removed_mask])
    if not is_removed.any():
        return state
    return _merge_measurements(state, recorded[is_removed], recorded[~is_removed], _delete_values)


def _get_measurements(state: ModelState) -> FloatArray:
    return state.calibration.get(_MEASUREMENTS_KEY, np.empty((0, 3)))


def _merge_measurements(
    state: ModelState,
    measurements: FloatArray,
    recorded: FloatArray,
    merge: Callable[[FloatArray, FloatArray], FloatArray],
) -> ModelState:
    """Merge `measurements` into the outlier and conformity scores, and store `recorded`.

    `merge` takes the stored scores and the measured ones, and returns scores in ascending order.
    """
    row_numbers, scores, outlier_scores = measurements.T
    stored = state.calibration
    is_classifier = bool(state.definition.target.classes)
    if is_classifier:
        class_indices = state.targets[pd.Index(state.row_numbers).get_indexer(row_numbers)]
    else:
        # Regression has a single list of scores, at index 0.
        class_indices = np.zeros(len(row_numbers))
    scores_by_class = np.split(stored["scores"], np.cumsum(stored["counts"][:-1]).astype(np.int64))
    # Class scores are stored in descending order, and regression scores in ascending order.
    scores_by_class = [
        merge(class_scores, scores[class_indices == index])[:: -1 if is_classifier else 1]
        for index, class_scores in enumerate(scores_by_class)
    ]
    calibration = {name: array for name, array in stored.items() if name != _MEASUREMENTS_KEY} | {
        "scores": np.concatenate(scores_by_class),
        "counts": np.array(list(map(len, scores_by_class)), np.float64),
    }
    return replace(
        state,
        outlier_scores=merge(state.outlier_scores, outlier_scores[~np.isnan(outlier_scores)]),
        calibration=calibration | ({_MEASUREMENTS_KEY: recorded} if len(recorded) else {}),
    )


def _insert_values(values: FloatArray, inserted: FloatArray) -> FloatArray:
    return np.sort(np.append(values, inserted))


def _delete_values(values: FloatArray, deleted: FloatArray) -> FloatArray:
    """Return the multiset difference in ascending order."""
    values, deleted = np.sort(values), np.sort(deleted)
    occurrence = np.arange(len(deleted)) - np.searchsorted(deleted, deleted)
    return np.delete(values, np.searchsorted(values, deleted) + occurrence)


def _search_merged_neighbors(
    state: ModelState,
    previous_model: Predictor,
    groups: IntArray,
    query_indices: IntArray,
    *,
    include_added: bool = True,
) -> tuple[IntArray, FloatArray]:
    """Return the neighbour indices and distances of the added rows at `query_indices`.

    It merges results from the index of `previous_model` and, if `include_added`, from an index of
    the added rows, which avoids reindexing all rows. Each query's group is excluded.
    """
    previous_row_count = len(previous_model.state.targets)
    query_groups = groups[query_indices]
    neighbor_count = max(state.definition.vote_config.k, int(state.calibration["parameters"][0]))
    points = state.embedding.transform(state.reference_values[previous_row_count:])
    queries = points[query_indices - previous_row_count]
    projected_queries, extra_coordinates = np.hsplit(
        queries, [previous_model.state.embedding.output_width]
    )
    previous_tree = previous_model.index.copy_with_groups(groups[:previous_row_count])
    previous_indices, previous_distances = previous_tree.search_neighbors(
        projected_queries, neighbor_count, excluded_groups=query_groups
    )
    # The previous rows have the coordinate 0 in the dimensions of new categories.
    previous_distances = np.hypot(
        previous_distances, np.linalg.norm(extra_coordinates, axis=1, keepdims=True)
    )
    if not include_added:
        return previous_indices, previous_distances
    added_tree = NeighborIndex(points, groups[previous_row_count:])
    added_indices, added_distances = added_tree.search_neighbors(
        queries, neighbor_count, excluded_groups=query_groups
    )
    distances = np.hstack([previous_distances, added_distances])
    neighbor_indices = np.hstack(
        [
            previous_indices,
            np.where(added_indices < 0, added_indices, previous_row_count + added_indices),
        ]
    )
    # Each index breaks ties by the lowest key, so merging by key favours neither index.
    tie_keys = compute_tie_keys(np.hstack([previous_indices, added_indices]))
    order = np.lexsort((tie_keys, distances))[:, :neighbor_count]
    return np.take_along_axis(neighbor_indices, order, 1), np.take_along_axis(distances, order, 1)


def _sample_underrepresented_classes(state: ModelState, shuffled_indices: IntArray) -> IntArray:
    """Return the added rows that raise each class's calibration count to `_MIN_SAMPLE_SIZE`."""
    labels = state.targets[shuffled_indices].astype(np.int64)
    rank_in_class = pd.Series(labels).groupby(labels).cumcount().to_numpy()
    preceding_counts = state.calibration["counts"][labels] + rank_in_class
    return np.asarray(shuffled_indices[preceding_counts < _MIN_SAMPLE_SIZE])
