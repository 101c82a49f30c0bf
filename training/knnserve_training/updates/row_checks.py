"""Checks that reject new rows for too many categories, duplicates, wrong units or wrong labels."""

import numpy as np

from knnserve.errors import GateError, TableError, TooLargeError, format_option, format_value
from knnserve.inference.metadata_columns import select_columns_by_role
from knnserve.inference.state import ModelState
from knnserve.model import Model
from knnserve.schema.categorical import MAX_CATEGORIES
from knnserve.schema.feature import index_by_column
from knnserve.schema.numeric import NumericFeature
from knnserve.utils.arrays import BoolArray, FloatArray
from knnserve.utils.text_normalization import MISSING_TOKENS, format_count
from knnserve_training.columns.dataset_builder import MAX_ONE_HOT_WIDTH
from knnserve_training.data.splits import compute_duplicate_mask
from knnserve_training.evaluation.formatting import (
    METRIC_NAMES,
    extract_metrics,
    format_metric_values,
    format_number,
)
from knnserve_training.evaluation.metrics import compute_confidence_intervals, compute_metrics
from knnserve_training.updates.corrections import are_plausible_corrections
from knnserve_training.updates.new_rows import NewRows
from knnserve_training.updates.shuffled_labels import are_labels_shuffled

#: Fewer rows could all be duplicates or out of range by chance.
MIN_EVIDENCE_ROWS = 5
#: Fewer rows could be mispredicted by chance.
_MIN_LABEL_CHECK_ROWS = 30
#: A factor of 10, reduced to allow for the sampling error of a median.
UNIT_MISMATCH_FACTOR = 7


def check_category_limits(model: Model, new_rows: NewRows) -> None:
    """Raise TooLargeError if new categories make a feature exceed the size limits of training."""
    one_hot_width = sum(feature.category_count or feature.width for feature in new_rows.features)
    for previous, feature in zip(model.schema.features, new_rows.features, strict=True):
        category_count = feature.category_count
        if category_count == previous.category_count:
            continue
        if category_count > MAX_CATEGORIES:
            excess = (
                f"{MAX_CATEGORIES:,} categories including the model's, found {category_count:,}"
            )
        elif one_hot_width > MAX_ONE_HOT_WIDTH:
            excess = (
                f"{MAX_ONE_HOT_WIDTH:,} numeric features and categories in total, "
                f"found {one_hot_width:,}"
            )
        else:
            continue
        raise TooLargeError(
            f"{new_rows.table.name}, column {format_value(feature.name)}: expected at most "
            f"{excess}. Merge the rare categories, or retrain with "
            f"{format_option('drop', feature.name)}."
        )


def check_ids(state: ModelState, new_rows: NewRows) -> None:
    """Raise TableError if an ID in `new_rows` is already in `state`, or is repeated.

    If the model's IDs are not unique, they identify subjects instead of rows, and only a row with
    both the ID and the feature values of a reference row is rejected.
    """
    if state.id_column is None:
        return
    column_name = state.id_column.spec.name
    existing_ids = list(state.id_column)
    new_ids = list(select_columns_by_role(new_rows.metadata_columns, "id")[0])
    distinct_ids = set(existing_ids) - MISSING_TOKENS
    missing_id_count = sum(map(MISSING_TOKENS.__contains__, existing_ids))
    has_unique_ids = len(distinct_ids) == len(existing_ids) - missing_id_count

    conflict_mask = np.array([row_id in distinct_ids for row_id in new_ids])
    if not has_unique_ids and conflict_mask.any():
        codes_by_id = {row_id: code for code, row_id in enumerate({*existing_ids, *new_ids})}
        existing_codes = np.array([codes_by_id[row_id] for row_id in existing_ids])
        new_codes = np.array([codes_by_id[row_id] for row_id in new_ids])
        conflict_mask &= _match_existing_rows(
            existing_codes, state.reference_values, new_codes, new_rows.values
        )
    if conflict_mask.any():
        first_index = int(conflict_mask.argmax())
        location = new_rows.table.format_location(
            int(new_rows.row_indices[first_index]), column_name
        )
        raise TableError(
            f"{location}: the model already has the ID {format_value(new_ids[first_index])} "
            f"({format_count(int(conflict_mask.sum()), 'conflicting row')} in total). Omit these "
            f"rows, assign new IDs, or pass {format_option('replace', True)} to replace the rows."
        )
    if not has_unique_ids:
        return

    seen_ids: set[str] = set()
    for row_index, row_id in zip(new_rows.row_indices.tolist(), new_ids, strict=True):
        if row_id in seen_ids and row_id not in MISSING_TOKENS:
            raise TableError(
                f"{new_rows.table.format_location(row_index, column_name)}: the ID "
                f"{format_value(row_id)} occurs twice in the table. Assign a unique ID to each row."
            )
        seen_ids.add(row_id)


def check_duplicate_rows(model: Model, state: ModelState, new_rows: NewRows) -> None:
    """Raise TableError if every new row duplicates a reference row.

    This detects a table that is added twice, where there are no IDs for `check_ids` to compare.
    """
    has_ids = (
        state.id_column is not None
        and state.id_column.spec.name not in new_rows.missing_column_names
    )
    has_many_duplicates = model.card["data"]["repeated_rows"] > model.card["rows"]["total"] / 10
    if has_ids or has_many_duplicates or len(new_rows.values) < MIN_EVIDENCE_ROWS:
        return
    if _match_existing_rows(
        state.targets, state.reference_values, new_rows.targets, new_rows.values
    ).all():
        raise TableError(
            f"{new_rows.table.name}: the model already contains all {len(new_rows.values):,} "
            "rows, with the same targets. If they are new observations, pass "
            f"{format_option('force', True)}."
        )


def _match_existing_rows(
    keys: FloatArray, values: FloatArray, new_keys: FloatArray, new_values: FloatArray
) -> BoolArray:
    """Return a mask of the new rows that equal an existing row in both key and values."""
    return compute_duplicate_mask(np.c_[new_keys, new_values], np.c_[keys, values])


def check_units(model: Model, new_rows: NewRows) -> None:
    """Raise TableError if a numeric feature of `new_rows` is probably in another unit.

    That is when most values are out of range, and their median differs from the model's by at
    least `UNIT_MISMATCH_FACTOR`.
    """
    # Rows of a new class are excluded, because they may legitimately be far from the others.
    existing_codes = [
        code for code, value in enumerate(new_rows.target.classes) if value in model.classes
    ]
    values = (
        new_rows.values[np.isin(new_rows.targets, existing_codes)]
        if existing_codes
        else new_rows.values
    )
    for index, feature in index_by_column(model.schema.features, NumericFeature).items():
        column = values[~np.isnan(values[:, index]), index]
        if len(column) < MIN_EVIDENCE_ROWS or not feature.default_value:
            continue
        low, high = feature.bounds
        observed_min = feature.observed[0]
        # A positive feature's lower limit may be 0, which values in a larger unit never cross.
        is_out_of_range = (column > high) | (column < (observed_min if observed_min > 0 else low))
        ratio = abs(np.median(column) / feature.default_value)
        if (
            is_out_of_range.mean() > 0.5
            and not 1 / UNIT_MISMATCH_FACTOR < ratio < UNIT_MISMATCH_FACTOR
        ):
            raise TableError(
                f"{new_rows.table.name}, column {format_value(feature.name)}: expected a median "
                f"near {format_number(feature.default_value)}, as in the reference rows, found "
                f"{format_number(float(np.median(column)))}. Convert the values to the model's "
                f"unit or, if they are correct, pass {format_option('force', True)}."
            )


def check_labels_before_update(model: Model, new_rows: NewRows) -> None:
    """Apply `check_labels` to the predictions of `model` for the `new_rows` of its own classes."""
    values, y_true = new_rows.encode_known_rows(model)
    if len(y_true) >= _MIN_LABEL_CHECK_ROWS:
        predictions = model.predict_batch(values).predictions
        check_labels(model, new_rows, model.state, y_true, predictions)


def check_labels(
    model: Model, new_rows: NewRows, state: ModelState, y_true: FloatArray, predictions: FloatArray
) -> None:
    """Raise GateError if the targets `y_true` of the added rows appear unrelated to the features.

    `predictions` come from the updated `state`, so other added rows can be neighbours. Poor
    predictions are accepted if `new_rows` look like corrections of the errors of `model`.
    """
    scores = describe_baseline_level_scores(model, new_rows, state, y_true, predictions)
    if scores and not are_plausible_corrections(model, new_rows):
        raise GateError(
            f"The updated model is no better than its baseline on the new rows: {scores}. The rows "
            "do not look like corrections of its errors either. Check the labels or, if they are "
            f"correct, pass {format_option('force', True)}."
        )


def describe_baseline_level_scores(
    model: Model, new_rows: NewRows, state: ModelState, y_true: FloatArray, predictions: FloatArray
) -> str | None:
    """Return the scores of `predictions` as text if they are at the baseline's level, else None.

    That is when they are not significantly better than a constant baseline, and chance does not
    explain it: they are significantly worse than the test metric, or `new_rows` fail a permutation
    test. It never holds if `model` did not beat its baseline in training.
    """
    if len(y_true) < _MIN_LABEL_CHECK_ROWS or not model.card["beats_baseline"]:
        return None
    class_count = len(state.definition.target.classes)
    if class_count:
        metric, constant = "accuracy", np.bincount(state.targets.astype(np.int64)).argmax()
    else:
        metric, constant = "rmse", state.targets.mean()
    score = compute_metrics(y_true, predictions, class_count)[metric]
    baseline_score = compute_metrics(y_true, np.full(len(y_true), constant), class_count)[metric]
    singleton_groups = np.arange(len(y_true))
    intervals = compute_confidence_intervals(y_true, predictions, class_count, singleton_groups)
    low, high = intervals[metric]
    test_low, test_high = model.card["test"]["intervals"][metric]
    # Intervals are compared because shuffled labels often beat the baseline slightly by chance.
    if class_count:
        beats_baseline, is_worse_than_test = low > baseline_score, high < test_low
    else:
        beats_baseline, is_worse_than_test = high < baseline_score, low > test_high
    if beats_baseline or not (is_worse_than_test or are_labels_shuffled(model, new_rows)):
        return None
    test_score = extract_metrics(model.card["test"])[metric]
    score_text, baseline_text, test_text = format_metric_values(
        metric, [score, baseline_score, test_score]
    )
    return (
        f"{METRIC_NAMES[metric]} {score_text}, against {baseline_text} for the baseline and "
        f"{test_text} on the test set"
    )
