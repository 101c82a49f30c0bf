"""Checks of a dataset's numbers before training: their magnitude, and their extreme values."""

from dataclasses import replace

import numpy as np

from knnserve.errors import TableError, format_option, format_value
from knnserve.inference.state import RowNote
from knnserve.io.options import MAX_MAGNITUDE
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.data.dataset import Dataset
from knnserve_training.data.extreme_values import (
    CLIPPING_CRITERION,
    EXCLUSION_CRITERION,
    find_extreme_values,
)

#: Below this range, a column's variance is close to underflow.
MIN_RANGE = 1 / MAX_MAGNITUDE
#: In multiples of the other values' range. Past it, squared distances are close to overflow.
_MAX_RELATIVE_MAGNITUDE = 1e120
_MAX_LISTED_CELLS, _MAX_LISTED_COLUMNS = 5, 10


def check_magnitudes(dataset: Dataset) -> None:
    """Raise TableError if the squares of a numeric column could overflow or underflow."""
    columns = _get_numeric_features(dataset)
    if not dataset.classes:
        columns[dataset.target_name] = dataset.targets
    for name, column in columns.items():
        location = f"{dataset.name}, column {format_value(name)}"
        magnitude = np.fmax.reduce(np.abs(column))
        if magnitude > MAX_MAGNITUDE:
            raise TableError(
                f"{location}: expected numbers within {MAX_MAGNITUDE:g} of 0, found a magnitude "
                f"of {magnitude:g}. Use a larger unit."
            )
        inliers = column[~find_extreme_values(column, CLIPPING_CRITERION)]
        inlier_range = np.fmax.reduce(inliers) - np.fmin.reduce(inliers)
        if 0 < inlier_range < MIN_RANGE:
            raise TableError(
                f"{location}: expected a range (maximum - minimum) of at least {MIN_RANGE:g}, "
                f"found {inlier_range:g}. Use a smaller unit, or take logarithms."
            )
        if 0 < inlier_range < magnitude / _MAX_RELATIVE_MAGNITUDE:
            cell = _format_cells(dataset, column, np.flatnonzero(np.abs(column) == magnitude))
            raise TableError(
                f"{location}: expected a magnitude of at most {_MAX_RELATIVE_MAGNITUDE:g} times "
                f"the range of the other values, {inlier_range:g}, found {cell}. Correct the value."
            )


def exclude_extreme_targets(dataset: Dataset) -> Dataset:
    """Treat rows with an extreme regression target as unlabelled, and list them in a note.

    A prediction is a mean of targets, so one such row would corrupt every vote that includes it.
    """
    if dataset.classes or not dataset.use_heuristics:
        return dataset
    is_extreme = find_extreme_values(dataset.targets, EXCLUSION_CRITERION)
    if not is_extreme.any():
        return dataset
    remedy = (
        "Rows with an extreme target were excluded as unlabelled; "
        f"{format_option('as_is', True)} includes them."
    )
    note = _build_row_note(
        dataset, dataset.target_name, dataset.targets, np.flatnonzero(is_extreme), remedy
    )
    indices = np.flatnonzero(~is_extreme)
    return replace(
        dataset,
        values=dataset.values[indices],
        targets=dataset.targets[indices],
        row_numbers=dataset.row_numbers[indices],
        metadata_columns=tuple(column.take_rows(indices) for column in dataset.metadata_columns),
        groups=None if dataset.groups is None else dataset.groups[indices],
        date_columns={
            name: (date_format, seconds[indices])
            for name, (date_format, seconds) in dataset.date_columns.items()
        },
        unlabeled_count=dataset.unlabeled_count + int(is_extreme.sum()),
        notes=[note.text, *dataset.notes],
        row_notes=(note, *dataset.row_notes),
    )


def annotate_extreme_features(dataset: Dataset) -> Dataset:
    """Return `dataset` with a note for each feature that lists its extreme values, if any."""
    remedy = (
        "For metric learning, extreme values were clipped to the inlier range. Correct them if "
        "they are errors."
    )
    row_notes = [
        _build_row_note(dataset, name, column, indices, remedy)
        for name, column in _get_numeric_features(dataset).items()
        if len(indices := np.flatnonzero(find_extreme_values(column, CLIPPING_CRITERION)))
    ]
    listed_notes = row_notes[:_MAX_LISTED_COLUMNS]
    notes = [note.text for note in listed_notes]
    if unlisted_count := len(row_notes) - len(listed_notes):
        notes.append(f"Further features with extreme values: {unlisted_count:,}.")
    return replace(
        dataset, notes=[*notes, *dataset.notes], row_notes=(*listed_notes, *dataset.row_notes)
    )


def _get_numeric_features(dataset: Dataset) -> dict[str, FloatArray]:
    columns = dict(zip(dataset.feature_names, dataset.values.T, strict=True))
    return {name: columns[name] for name in dataset.numeric_feature_names}


def _build_row_note(
    dataset: Dataset, name: str, column: FloatArray, indices: IntArray, remedy: str
) -> RowNote:
    description = "an extreme value" if len(indices) == 1 else "extreme values"
    text = (
        f"{format_value(name)} has {description}: "
        f"{_format_cells(dataset, column, indices)} (data rows count from 0). {remedy}"
    )
    return RowNote(text, tuple(dataset.row_numbers[indices[:_MAX_LISTED_CELLS]].tolist()))


def _format_cells(dataset: Dataset, column: FloatArray, indices: IntArray) -> str:
    cells = [
        f"{column[i]:.12g} in row {dataset.row_numbers[i]}" for i in indices[:_MAX_LISTED_CELLS]
    ]
    unlisted_count = len(indices) - len(cells)
    return ", ".join(cells) + (f" and {unlisted_count:,} more" if unlisted_count else "")
