"""Selecting and appending the reference rows of a model state, and nothing else of it."""

from collections.abc import Collection
from dataclasses import replace
from itertools import compress

import numpy as np

from knnserve.inference.state import ModelState
from knnserve.rows.category_remapping import replace_categories
from knnserve.rows.class_remapping import replace_classes
from knnserve.schema.category_encoder import Scalar
from knnserve.utils.arrays import IntArray
from knnserve_training.updates.new_rows import NewRows


def take_reference_rows(state: ModelState, row_indices: IntArray) -> ModelState:
    """Return `state` with only the reference rows at `row_indices`, in that order."""
    return replace(
        state,
        reference_values=state.reference_values[row_indices],
        targets=state.targets[row_indices],
        row_numbers=state.row_numbers[row_indices],
        metadata_columns=tuple(column.take_rows(row_indices) for column in state.metadata_columns),
    )


def extend_codes(state: ModelState, new_rows: NewRows) -> ModelState:
    """Return `state` with the categories and classes of `new_rows`, and its rows recoded."""
    return replace_classes(replace_categories(state, new_rows.features), new_rows.target)


def append_rows(state: ModelState, new_rows: NewRows, row_numbers: IntArray) -> ModelState:
    """Return `state`, which must be the result of `extend_codes`, followed by `new_rows`."""
    return replace(
        state,
        reference_values=np.concatenate([state.reference_values, new_rows.values]),
        targets=np.append(state.targets, new_rows.targets),
        row_numbers=np.append(state.row_numbers, row_numbers),
        metadata_columns=tuple(
            existing.concatenate_rows(appended)
            for existing, appended in zip(
                state.metadata_columns, new_rows.metadata_columns, strict=True
            )
        ),
    )


def drop_empty_classes(state: ModelState, retained_classes: Collection[Scalar] = ()) -> ModelState:
    """Return `state` without the classes that have no rows, except `retained_classes`."""
    target = state.definition.target
    has_rows = np.isin(np.arange(len(target.classes)), state.targets)
    is_retained = has_rows | np.array([value in retained_classes for value in target.classes], bool)
    classes = tuple(compress(target.classes, is_retained))
    labels = tuple(compress(target.labels, is_retained))
    return replace_classes(state, replace(target, classes=classes, labels=labels))
