"""Erasure of removed rows' values from the embedding's parameters, vocabularies and card notes."""

from dataclasses import replace
from itertools import compress

import numpy as np

from knnserve.card import Card
from knnserve.errors import format_value
from knnserve.inference.reference_samples import get_text_columns
from knnserve.inference.state import ModelState
from knnserve.io.table import format_cell
from knnserve.rows.category_remapping import find_changed_categories
from knnserve.schema.feature import compute_default_value
from knnserve.schema.text import TextFeature
from knnserve.transforms.embedding import Embedding
from knnserve.transforms.steps import DateComponents, Impute, Lookup
from knnserve.transforms.wide_steps import AppendColumns, SelectColumns
from knnserve.utils.arrays import BoolArray, FloatArray
from knnserve.utils.text_normalization import MISSING_TOKENS, normalize_category

#: A shorter string occurs in many notes by chance, so it is matched only with its quotation marks.
_MIN_UNQUOTED_LENGTH = 6


def erase_values_from_embedding(state: ModelState, removed_values: FloatArray) -> Embedding:
    """Return the embedding of `state` without the numbers that occur only in `removed_values`.

    An embedding stores individual values as date bounds, imputation values and spline knots. If
    none of those is affected, the result is the object `state.embedding` itself.
    """
    embedding = state.embedding
    steps = list(embedding.steps)
    numeric_mask = state.definition.schema.category_counts == 0
    for step_index, step in enumerate(steps):
        if isinstance(step, AppendColumns):
            break  # The steps for wide features hold no individual values.
        if isinstance(step, SelectColumns):
            numeric_mask = numeric_mask[step.column_indices.astype(np.int64)]
        if not isinstance(step, DateComponents | Impute | Lookup):
            continue
        remaining, removed = state.reference_values, removed_values
        if step_index:
            preceding = Embedding(embedding.steps[:step_index])
            remaining, removed = preceding.transform(remaining), preceding.transform(removed)
        if isinstance(step, DateComponents):
            steps[step_index] = _replace_upper_bounds(step, remaining, removed)
            numeric_mask = numeric_mask[step.column_indices.astype(np.int64)]
        elif isinstance(step, Impute):
            steps[step_index] = _replace_fill_values(step, remaining, removed, numeric_mask)
        else:
            steps[step_index] = _replace_knots(step, remaining, removed)
    return embedding if tuple(steps) == embedding.steps else Embedding(tuple(steps))


def _replace_upper_bounds(
    step: DateComponents, remaining: FloatArray, removed: FloatArray
) -> DateComponents:
    """Return `step` with each bound at a removed date lowered to the latest remaining date."""
    bounds = step.upper_bounds.copy()
    for output_index, column_index in enumerate(step.column_indices.astype(np.int64)):
        bound, dates = bounds[output_index], remaining[:, column_index]
        if bound in removed[:, column_index] and bound not in dates:
            earlier_dates = dates[dates < bound]
            # Without an earlier date, rounding down to 1e7 seconds (116 days) hides the value.
            bounds[output_index] = earlier_dates.max() if len(earlier_dates) else bound // 1e7 * 1e7
    return step if np.array_equal(bounds, step.upper_bounds) else replace(step, upper_bounds=bounds)


def _replace_fill_values(
    step: Impute, remaining: FloatArray, removed: FloatArray, numeric_mask: BoolArray
) -> Impute:
    """Return `step` with each median that was a removed value recomputed from `remaining`."""
    erase_mask = (
        (removed == step.fill_values).any(axis=0)
        & ~(remaining == step.fill_values).any(axis=0)
        & numeric_mask
    )
    if not erase_mask.any():
        return step
    fill_values = step.fill_values.copy()
    fill_values[erase_mask] = [
        compute_default_value(column, 0) for column in remaining[:, erase_mask].T
    ]
    return replace(step, fill_values=fill_values)


def _replace_knots(step: Lookup, remaining: FloatArray, removed: FloatArray) -> Lookup:
    """Return `step` with each knot at a removed value moved to the nearest remaining value.

    Knots are quantiles of the training values, including the extremes. The outputs at a moved knot
    are interpolated from the original piecewise linear function.
    """
    knot_counts = step.knot_counts.astype(np.int64)
    knots = np.split(step.knots, np.cumsum(knot_counts)[:-1])
    table_sizes = knot_counts + step.category_counts.astype(np.int64)
    tables = np.split(step.table, np.cumsum(table_sizes)[:-1])
    is_changed = False
    for column_index in np.flatnonzero(knot_counts):
        old_knots, table = knots[column_index], tables[column_index]
        values = remaining[:, column_index]
        erased_values = np.setdiff1d(removed[:, column_index], values)
        inner_knots = old_knots[1:-1].copy()
        for knot_index in np.flatnonzero(np.isin(inner_knots, erased_values)):
            inner_knots[knot_index] = values[np.abs(values - inner_knots[knot_index]).argmin()]
            is_changed = True
        inner_knots = np.unique(inner_knots)
        inner_outputs = np.array(
            [np.interp(inner_knots, old_knots, output) for output in table.T]
        ).T
        # The two outer knots are a round offset from the extremes and would reveal them, so they
        # move with the extremes.
        lower_knot = inner_knots[0] - np.round(old_knots[1] - old_knots[0])
        upper_knot = inner_knots[-1] + np.round(old_knots[-1] - old_knots[-2])
        knots[column_index] = np.r_[lower_knot, inner_knots, upper_knot]
        outer_outputs = table[[0, -1]] - table[[1, -2]] + inner_outputs[[0, -1]]
        tables[column_index] = np.vstack([outer_outputs[0], inner_outputs, outer_outputs[1]])
    if not is_changed:
        return step
    knot_counts = np.array(list(map(len, knots)))
    return Lookup(step.category_counts, knot_counts, np.concatenate(knots), np.vstack(tables))


def erase_unused_ngrams(state: ModelState) -> ModelState:
    """Return `state` with only the n-grams that its rows contain. Their values do not change."""
    texts = get_text_columns(state)
    features = tuple(
        replace(feature, encoder=feature.encoder.without_unused_ngrams([*texts[feature.name]]))
        if isinstance(feature, TextFeature)
        else feature
        for feature in state.definition.features
    )
    return replace(state, definition=replace(state.definition, features=features))


def find_removed_strings(
    old_state: ModelState, new_state: ModelState, removed_mask: BoolArray
) -> set[str]:
    """Return the labels, categories and metadata values that only the removed rows had.

    `removed_mask` marks the rows of `old_state` that are not in `new_state`.
    """
    old_definition, new_definition = old_state.definition, new_state.definition
    strings = set(old_definition.target.labels) - set(new_definition.target.labels)
    changed_categories = find_changed_categories(old_definition.features, new_definition.features)
    for old_categories, new_categories in changed_categories.values():
        strings |= set(map(format_cell, set(old_categories) - set(new_categories)))
    for old_column, new_column in zip(
        old_state.metadata_columns, new_state.metadata_columns, strict=True
    ):
        strings |= set(compress(old_column, removed_mask)) - set(new_column)
    return strings - MISSING_TOKENS


def redact_card_notes(card: Card, strings: set[str]) -> None:
    """Delete the notes of `card` that contain any of `strings`, in place."""
    quoted = {format_value(string) for string in strings}
    unquoted = {string for string in strings if len(string) >= _MIN_UNQUOTED_LENGTH}
    keys = set(map(normalize_category, quoted | unquoted))
    card["notes"] = [
        note for note in card["notes"] if not any(map(normalize_category(note).count, keys))
    ]
