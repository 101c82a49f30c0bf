"""Dimensions of the embedding for categories that it was not fitted on."""

from dataclasses import replace

import numpy as np

from knnserve.inference.state import ModelState
from knnserve.rows.category_remapping import assemble_embedding, split_embedding
from knnserve.schema.categorical import UNKNOWN_CATEGORY
from knnserve.utils.arrays import BoolArray, FloatArray
from knnserve_training.data.splits import sample_indices

#: Each dimension adds 8 bytes to every reference row and slows every search.
MAX_NEW_CATEGORY_DIMENSIONS = 32
_SCALE_SAMPLE_SIZE = 64


def add_category_dimensions(state: ModelState, previous_row_count: int) -> ModelState:
    """Return `state` with an indicator dimension for each of the most frequent new categories.

    An indicator is scaled by the distance of the learned categories from their mean. In the
    standard embedding this equals one-hot encoding, and a feature with zero weight keeps it.
    A category that occurs in the first `previous_row_count` rows gets no dimension, because that
    would move the points of those rows.
    """
    codes_by_column, learned_steps, indicators = split_embedding(state.embedding)
    candidates = []
    for column_index, learned_codes in codes_by_column.items():
        new_codes = np.setdiff1d(
            np.flatnonzero(learned_codes < 0),
            state.reference_values[:previous_row_count, column_index],
        )
        if len(new_codes) and (
            scale := _estimate_indicator_scale(state, column_index, learned_codes)
        ):
            column = state.reference_values[:, column_index]
            counts = np.bincount(column[column >= 0].astype(np.int64), minlength=len(learned_codes))
            candidates += [
                (counts[code] * scale**2, (column_index, float(code), scale)) for code in new_codes
            ]
    available_count = MAX_NEW_CATEGORY_DIMENSIONS - len(indicators)
    indicators += [indicator for _, indicator in sorted(candidates, reverse=True)[:available_count]]
    if not candidates:
        return state
    return replace(state, embedding=assemble_embedding(codes_by_column, learned_steps, indicators))


def compute_unseen_category_mask(state: ModelState) -> BoolArray:
    """Return a mask of the reference rows with a category that the embedding was not fitted on."""
    unseen_mask = np.zeros(len(state.reference_values), bool)
    for column_index, learned_codes in split_embedding(state.embedding)[0].items():
        unseen_mask |= np.isin(
            state.reference_values[:, column_index], np.flatnonzero(learned_codes < 0)
        )
    return unseen_mask


def _estimate_indicator_scale(
    state: ModelState, column_index: int, learned_codes: FloatArray
) -> float:
    """Return the RMS displacement of a point when its learned category is replaced by unknown."""
    column = state.reference_values[:, column_index]
    row_indices = np.flatnonzero(np.isin(column, np.flatnonzero(learned_codes >= 0)))
    if not len(row_indices):
        return 0.0
    values = state.reference_values[
        row_indices[sample_indices(len(row_indices), _SCALE_SAMPLE_SIZE)]
    ]
    points = state.embedding.transform(values)
    values[:, column_index] = UNKNOWN_CATEGORY
    displacements = points - state.embedding.transform(values)
    return float(np.sqrt((displacements**2).sum(axis=1).mean()))
