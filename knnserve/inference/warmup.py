"""Kernel warm-up, which moves JIT compilation from the first request to model loading."""

import numpy as np

from knnserve.inference.conformal import DEFAULT_COVERAGE
from knnserve.inference.kernel import attach_radii, attach_row_changes, fill_coalition_samples
from knnserve.inference.predictor import Predictor
from knnserve.inference.residuals import NO_RESIDUAL_MODEL, apply_residual_scores, compute_residuals
from knnserve.inference.vote_totals import count_votes, sum_weights_by_class
from knnserve.inference.voting import NO_RADII, VoteConfig, compute_vote_from_neighbors
from knnserve.search.brute_force import search_brute_force
from knnserve.search.row_filter import NO_ROW_FILTER
from knnserve.search.ties import DEFAULT_TIE_KEYS
from knnserve.search.unindexed import UnindexedRows, merge_unindexed_rows
from knnserve.utils.arrays import FloatArray
from knnserve.validation.limits_kernel import is_within_limits

_VOTE_PARAMETERS = VoteConfig(1, "uniform").to_parameters(0)


def warm_up_kernels(model: Predictor, values: FloatArray) -> None:
    """Call every inference kernel once on `values`, of shape (1, features).

    Only the types of the arguments matter. The filter columns and the explanation background are
    still built on first use.
    """
    is_within_limits(values, model.schema.limits)
    model.predict_batch(values, coverage=DEFAULT_COVERAGE)

    sample = values[0]
    indices = np.zeros(1, np.int64)
    neighbor_indices, distances, tie_accumulators = search_brute_force(
        values, indices, sample, 0, DEFAULT_TIE_KEYS, indices, values, 1
    )
    compute_vote_from_neighbors(neighbor_indices, distances, sample, _VOTE_PARAMETERS)
    subset_cache = model.trained_model.subset_cache
    state = attach_radii(subset_cache.create_filtered_state(*NO_ROW_FILTER[:3]), NO_RADII)
    unindexed = UnindexedRows(0, values, indices[:0], DEFAULT_TIE_KEYS, sample)
    attach_row_changes(state, indices, 0, *unindexed[1:], values)
    merge_unindexed_rows(unindexed, 0, values, neighbor_indices, distances, tie_accumulators)

    ones = np.ones((1, 1))
    count_votes(indices[None], ones, ones, np.zeros(1), 1)
    sum_weights_by_class(np.zeros((1, 1)), ones, ones)

    compute_residuals(NO_RESIDUAL_MODEL, sample)
    apply_residual_scores(NO_RESIDUAL_MODEL, values, values, indices[None], 1, np.zeros(1))

    offsets = model.schema.column_offsets
    coalitions = np.ones((1, 1), np.bool_)
    output = np.empty_like(values)
    fill_coalition_samples(sample, values, offsets, indices[None], coalitions, 0, output)
