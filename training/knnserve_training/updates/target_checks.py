"""Checks that reject new rows whose target is misspelt, recoded or in another unit."""

import numpy as np

from knnserve.errors import TableError, format_option, format_value
from knnserve.inference.prediction import PredictionBatch
from knnserve.inference.voting import MAJORITY_THRESHOLD
from knnserve.model import Model
from knnserve.rows.category_remapping import remap_category_codes
from knnserve.utils.arrays import BoolArray, IntArray
from knnserve.utils.text_normalization import format_count
from knnserve_training.card import format_quoted_list
from knnserve_training.data.splits import sample_indices
from knnserve_training.evaluation.formatting import format_number
from knnserve_training.updates.new_rows import NewRows
from knnserve_training.updates.row_checks import MIN_EVIDENCE_ROWS, UNIT_MISMATCH_FACTOR
from knnserve_training.updates.typos import find_intended_label, is_numbered_variant

_MAX_SAMPLED_ROWS = 1000
#: Targets whose magnitude is in this fraction at either end of the model's are extreme.
_TAIL_FRACTION = 0.01
#: The prediction for an outlier is unreliable, so only a factor near 100 indicates another unit.
_OUTLIER_UNIT_FACTOR = 50


def check_targets(model: Model, new_rows: NewRows) -> None:
    """Raise TableError if the targets of `new_rows` are probably wrong for `model`."""
    if not model.classes:
        _check_target_unit(model, new_rows)
        return
    row_counts = np.bincount(
        new_rows.targets.astype(np.int64), minlength=len(new_rows.target.classes)
    )
    new_class_counts = {
        label: int(row_count)
        for value, label, row_count in zip(
            new_rows.target.classes, new_rows.target.labels, row_counts, strict=True
        )
        if value not in model.classes
    }
    if new_class_counts:
        _check_spelling(model, new_rows, new_class_counts)
        _check_label_set(model, new_rows, new_class_counts)
        _check_threshold_loss(model, new_rows, new_class_counts)


def _check_label_set(model: Model, new_rows: NewRows, new_class_counts: dict[str, int]) -> None:
    """Raise TableError if the labels are probably recoded classes, such as 0/1 for no/yes."""
    labels = list(new_class_counts)
    if sum(new_class_counts.values()) < len(new_rows.targets):
        return
    has_text_labels = all(
        isinstance(value, str) and not value.isdecimal() for value in model.classes
    )
    is_numbered = has_text_labels and all(map(str.isdecimal, labels))
    if is_numbered or _is_renaming(model, new_rows, labels):
        raise TableError(
            f"{new_rows.table.name}, column {format_value(new_rows.target.name)}: expected the "
            f"model's labels, {format_quoted_list(model.labels)}, found only "
            f"{format_quoted_list(labels)}. Use the model's labels or, if these are all new "
            f"classes, pass {format_option('force', True)}."
        )


def _is_renaming(model: Model, new_rows: NewRows, labels: list[str]) -> bool:
    """Return whether `labels`, which are all new, are probably the model's classes renamed."""
    if len(labels) < 2 or all(is_numbered_variant(label, model.labels) for label in labels):
        return False
    # Renaming yields about as many labels as a random sample of the model's rows has classes.
    row_count, targets = len(new_rows.targets), model.state.targets
    priors = np.bincount(targets.astype(np.int64)) / len(targets)
    if len(labels) < (1 - (1 - priors) ** row_count).sum() / 2:
        return False
    batch = _predict_rows(model, new_rows, sample_indices(row_count, _MAX_SAMPLED_ROWS))
    return bool(batch.outlier.mean() <= 0.5)


def _check_spelling(model: Model, new_rows: NewRows, new_class_counts: dict[str, int]) -> None:
    """Raise TableError if a new label is probably a typo for another label."""
    if not isinstance(model.classes[0], str):
        return
    for label, row_count in new_class_counts.items():
        # A new class can be misspelt too, in a small minority of its rows.
        frequent_labels = [
            other for other, count in new_class_counts.items() if count >= 3 * row_count
        ]
        if intended := find_intended_label(label, [*model.labels, *frequent_labels]):
            raise TableError(
                f"{_locate_label(new_rows, label)}: the label {format_value(label)}, in "
                f"{format_count(row_count, 'row')}, is probably a typo for "
                f"{format_value(intended)}. Correct it or, if it is a new class, pass "
                f"{format_option('force', True)}."
            )


def _check_threshold_loss(
    model: Model, new_rows: NewRows, new_class_counts: dict[str, int]
) -> None:
    """Raise TableError if a rare new label would suspend the decision threshold."""
    label = max(new_class_counts, key=new_class_counts.__getitem__)
    threshold = model.state.definition.vote_config.threshold
    if threshold != MAJORITY_THRESHOLD and new_class_counts[label] < MIN_EVIDENCE_ROWS:
        raise TableError(
            f"{_locate_label(new_rows, label)}: expected one of "
            f"{format_quoted_list(model.labels)}, found {format_value(label)} in only "
            f"{format_count(new_class_counts[label], 'row')}. A third class suspends the decision "
            f"threshold of {threshold:g}. Correct the label or, if it is a new class, pass "
            f"{format_option('force', True)}."
        )


def _check_target_unit(model: Model, new_rows: NewRows) -> None:
    """Raise TableError if an extreme target differs from its prediction by a large factor.

    Zeros are ignored, because they are the same in every unit.
    """
    reference_magnitudes, magnitudes = np.abs(model.state.targets), np.abs(new_rows.targets)
    low, high = np.quantile(
        reference_magnitudes[reference_magnitudes > 0], [_TAIL_FRACTION, 1 - _TAIL_FRACTION]
    )
    too_high = _find_mispredicted_rows(model, new_rows, magnitudes > high, direction=1)
    too_low = _find_mispredicted_rows(
        model, new_rows, (magnitudes > 0) & (magnitudes < low), direction=-1
    )
    suspect_indices = max(too_high, too_low, key=len)
    is_majority = 2 * len(suspect_indices) > np.count_nonzero(magnitudes)
    if len(suspect_indices) < MIN_EVIDENCE_ROWS or not is_majority:
        # A minority of the rows is rejected only if it far exceeds the model's largest target.
        suspect_indices = too_high[
            magnitudes[too_high] > UNIT_MISMATCH_FACTOR * reference_magnitudes.max()
        ]
    if len(suspect_indices):
        first_index = suspect_indices[0]
        location = new_rows.table.format_location(
            int(new_rows.row_indices[first_index]), new_rows.target.name
        )
        prediction = _predict_rows(model, new_rows, suspect_indices[:1]).predictions[0]
        raise TableError(
            f"{location}: expected a target near the prediction of {format_number(prediction)}, "
            f"found {format_number(new_rows.targets[first_index])} "
            f"({format_count(len(suspect_indices), 'such row')} in total). Convert the values to "
            f"the model's unit or, if they are correct, pass {format_option('force', True)}."
        )


def _find_mispredicted_rows(
    model: Model, new_rows: NewRows, mask: BoolArray, *, direction: int
) -> IntArray:
    """Return the indices in `mask` whose target differs from the prediction by a unit factor.

    `direction` is 1 to find targets that are too large, and -1 for those that are too small.
    """
    indices = np.flatnonzero(mask)
    if not len(indices):
        return indices
    batch = _predict_rows(model, new_rows, indices)
    larger, smaller = (np.abs(new_rows.targets[indices]), np.abs(batch.predictions))[::direction]
    factors = np.where(batch.outlier, _OUTLIER_UNIT_FACTOR, UNIT_MISMATCH_FACTOR)
    return np.asarray(indices[larger >= factors * smaller])


def _predict_rows(model: Model, new_rows: NewRows, indices: IntArray) -> PredictionBatch:
    return model.predict_batch(
        remap_category_codes(new_rows.values[indices], new_rows.features, model.schema.features)
    )


def _locate_label(new_rows: NewRows, label: str) -> str:
    """Return the table location of the first row with `label`, for an error message."""
    first_index = (new_rows.targets == new_rows.target.labels.index(label)).argmax()
    return new_rows.table.format_location(
        int(new_rows.row_indices[first_index]), new_rows.target.name
    )
