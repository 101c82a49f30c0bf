"""Addition of labelled rows to a trained model."""

from dataclasses import replace
from itertools import compress

import numpy as np

from knnserve.card import Card
from knnserve.errors import (
    ModelFileError,
    TableError,
    format_option,
    format_suggestion,
    format_value,
)
from knnserve.inference.metadata_columns import select_columns_by_role
from knnserve.inference.state import MIN_ROWS, ModelState, RetrainingReason
from knnserve.io import Table
from knnserve.model import Model
from knnserve.rows.category_remapping import (
    find_changed_categories,
    remap_category_codes,
)
from knnserve.rows.definition import limit_neighbor_counts
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.category_encoder import Scalar
from knnserve.schema.feature import index_by_column
from knnserve.schema.numeric import NumericFeature
from knnserve.utils.arrays import BoolArray
from knnserve_training.building.model_state import refit_features
from knnserve_training.building.new_categories import add_category_dimensions
from knnserve_training.building.policy_inference import infer_validation_policy
from knnserve_training.card import format_quoted_list
from knnserve_training.evaluation.degradation import is_significantly_degraded
from knnserve_training.evaluation.table_evaluation import Evaluation, evaluate_table
from knnserve_training.updates import row_checks
from knnserve_training.updates.collapse_check import check_collapsed_features
from knnserve_training.updates.history import record_addition
from knnserve_training.updates.model_version import (
    Updated,
    build_updated_card,
    build_updated_model,
    get_updatable_state,
    get_update_summary,
)
from knnserve_training.updates.new_rows import NewRows, read_new_rows
from knnserve_training.updates.recalibration import (
    compute_reference_groups,
    extend_calibration,
    retract_calibration,
)
from knnserve_training.updates.retraining import format_retraining_notes
from knnserve_training.updates.row_merging import (
    append_rows,
    drop_empty_classes,
    extend_codes,
    take_reference_rows,
)
from knnserve_training.updates.row_replacement import Replacement, plan_replacement
from knnserve_training.updates.target_checks import check_targets

#: With fewer rows, a confidence interval is too unreliable to recommend retraining.
_MIN_EVALUATION_ROWS = 20


def read_and_evaluate_rows(model: Model, table: Table) -> tuple[NewRows, Evaluation]:
    """Decode `table`, and evaluate `model` on its labelled rows, including rejected ones."""
    _check_format(model)
    evaluation = evaluate_table(model.tolerating("all"), table)
    new_rows = read_new_rows(get_updatable_state(model), table)
    invalid_mask = model.schema.find_invalid(
        remap_category_codes(new_rows.values, new_rows.features, model.schema.features)
    )
    evaluation["refused"] = round(float(invalid_mask.any(axis=1).mean()), 4)
    return new_rows, evaluation


def add_rows(
    model: Model,
    new_rows: NewRows,
    evaluation: Evaluation,
    *,
    force: bool,
    replace_by_id: bool = False,
) -> Updated:
    """Return a new version of `model` with `new_rows` appended.

    Existing rows keep their row numbers and embedded points. `evaluation` has the metrics of
    `model` on `new_rows`. `force` skips the heuristic checks for probable mistakes. With
    `replace_by_id`, a row replaces the reference row with its ID, and keeps that row number.
    """
    next_row_number = get_update_summary(model.card)["next_row"]
    replacement = plan_replacement(model.state, new_rows, next_row_number, by_id=replace_by_id)
    new_rows = replacement.new_rows
    if not len(new_rows.targets):
        state, card = build_updated_card(model.card, get_updatable_state(model))
        return _build_result(
            model, model, state, card, _build_replacement_notes(replacement), evaluation
        )
    remaining_state, remaining_model = _drop_replaced_rows(model, replacement.replaced_mask)
    previous_state = extend_codes(remaining_state, new_rows)
    check_new_rows(remaining_model, previous_state, new_rows, force=force)
    if not force:
        check_collapsed_features(model, new_rows, int(replacement.replaced_mask.sum()))
    previous_row_count = len(previous_state.targets)
    state = append_rows(previous_state, new_rows, replacement.row_numbers)
    if replacement.replaced_mask.any():
        state = _drop_relabelled_classes(state, model)
    state = add_category_dimensions(refit_features(state), previous_row_count)
    groups = compute_reference_groups(state, model.card)
    later_mask = np.zeros(len(state.row_numbers), bool)
    features = infer_validation_policy(
        state.definition.features, state.reference_values, groups, later_mask
    )
    state = replace(state, definition=replace(state.definition, features=features))
    state, predicted_indices, predictions = extend_calibration(state, remaining_model, groups)
    if not force:
        y_true = state.targets[predicted_indices]
        row_checks.check_labels(remaining_model, new_rows, state, y_true, predictions)

    reasons = _detect_degraded_score(model, new_rows, evaluation)
    state = record_addition(state, previous_state.definition.features, next_row_number, reasons)
    state, card = build_updated_card(
        model.card,
        state,
        next_row_number=next_row_number + len(new_rows.table),
        new_reasons=reasons,
    )
    notes = _build_replacement_notes(replacement) + _build_change_notes(model, state, new_rows)
    return _build_result(model, remaining_model, state, card, notes, evaluation)


def check_new_rows(model: Model, state: ModelState, new_rows: NewRows, *, force: bool) -> None:
    """Raise if `new_rows` cannot join the rows of `state`, which has their categories and classes.

    Unless `force` is true, this also rejects rows that are probable mistakes for `model`.
    """
    row_checks.check_category_limits(model, new_rows)
    row_checks.check_ids(state, new_rows)
    if not force:
        row_checks.check_duplicate_rows(model, state, new_rows)
        row_checks.check_units(model, new_rows)
        check_targets(model, new_rows)


def _drop_replaced_rows(model: Model, replaced_mask: BoolArray) -> tuple[ModelState, Model]:
    """Return the state of `model` without the replaced rows, and a model to search its rows."""
    if not replaced_mask.any():
        return model.state, model
    indices = np.flatnonzero(~replaced_mask)
    if len(indices) < MIN_ROWS:
        raise TableError(
            f"{format_option('replace', True)}: expected at least {MIN_ROWS} reference rows to "
            f"stay unchanged, found {len(indices)}. Replace them with `knnserve retrain` instead."
        )
    state = take_reference_rows(retract_calibration(model.state, replaced_mask), indices)
    points = model.get_reference_points()[indices]
    return state, Model(limit_neighbor_counts(state, len(indices)), model.card, points)


def _drop_relabelled_classes(state: ModelState, model: Model) -> ModelState:
    """Drop the classes of `model` whose rows all have another class in `state`."""
    if not np.ptp(state.targets):
        raise TableError(
            f"{format_option('replace', True)}: expected at least 2 distinct targets among the "
            "model's rows, found 1. Check the labels."
        )
    empty_classes = set(model.classes) - set(
        drop_empty_classes(model.state).definition.target.classes
    )
    return drop_empty_classes(state, empty_classes)


def _build_result(
    parent: Model,
    remaining_model: Model,
    state: ModelState,
    card: Card,
    notes: list[str],
    evaluation: Evaluation,
) -> Updated:
    """Return the update of `parent` to `state`, whose first rows are those of `remaining_model`."""
    added_mask = np.arange(len(state.row_numbers)) >= len(remaining_model.state.row_numbers)
    model, pipeline = build_updated_model(
        parent, state, card, remaining_model.get_reference_points(), added_mask
    )
    return Updated(
        model=model,
        pipeline=pipeline,
        rows=sorted(state.row_numbers[added_mask].tolist()),
        notes=[*notes, *format_retraining_notes(card)],
        evaluation=evaluation,
    )


def _build_replacement_notes(replacement: Replacement) -> list[str]:
    replaced_count = int(replacement.replaced_mask.sum())
    if not replaced_count and not replacement.unchanged_count:
        return []
    return [
        f"Rows replaced: {replaced_count:,}; new: {len(replacement.row_numbers) - replaced_count:,}"
        f"; already in the model with the same values: {replacement.unchanged_count:,}."
    ]


def _check_format(model: Model) -> None:
    """Raise ModelFileError if `model` was saved in format 1 without data that addition needs."""
    state, card = model.state, model.card
    if card["data"]["group_column"] and not select_columns_by_role(state.metadata_columns, "group"):
        missing_data = "the groups of its rows"
    elif state.id_column is not None and not state.id_column.spec.name:
        missing_data = "the name of its ID column"
    else:
        return
    raise ModelFileError(
        f"the model {card['name']} was saved in format 1, which does not store {missing_data}, "
        "so rows cannot be added to it. Retrain on a table that includes the new rows."
    )


def _detect_degraded_score(
    model: Model, new_rows: NewRows, evaluation: Evaluation
) -> list[RetrainingReason]:
    """Return the retraining reason that `evaluation` implies, unless it is already recorded."""
    if "degraded_score" in model.state.update_history.retraining_reasons:
        return []
    if len(new_rows.row_indices) < _MIN_EVALUATION_ROWS:
        return []
    return ["degraded_score"] if is_significantly_degraded(evaluation, model.card) else []


def _build_change_notes(model: Model, state: ModelState, new_rows: NewRows) -> list[str]:
    """Return notes on the new classes, categories and values, which may be data errors."""
    notes = []
    if labels := _format_new_values(new_rows.target.labels, model.target.labels):
        notes.append(f"New classes: {labels}")
        previous_threshold = model.state.definition.vote_config.threshold
        if previous_threshold != state.definition.vote_config.threshold:
            notes.append(
                "The decision threshold is suspended while the model has more than two classes. "
                "The class with the highest probability is predicted."
            )

    features = model.schema.features
    categorical = index_by_column(features, CategoricalFeature)
    for index, (previous, current) in find_changed_categories(features, new_rows.features).items():
        name = format_value(categorical[index].name)
        notes.append(f"New categories of {name}: {_format_new_values(current, previous)}")

    out_of_range = []
    for index, feature in index_by_column(features, NumericFeature).items():
        column = new_rows.values[:, index]
        low, high = feature.bounds
        if value_count := ((column < low) | (column > high)).sum():
            out_of_range.append(f"{format_value(feature.name)} ({value_count:,})")
    if out_of_range:
        notes.append(
            f"Check the values outside the previous limits: {', '.join(out_of_range[:10])}."
        )

    became_nullable = np.isnan(new_rows.values).any(axis=0) & ~model.schema.nullable
    feature_mask = model.schema.reduce_to_features(became_nullable)
    if names := list(compress(model.schema.names, feature_mask)):
        notes.append(
            "Features that had no missing values, and now accept null: "
            f"{format_quoted_list(names)}."
        )
    if new_rows.missing_column_names:
        notes.append(
            f"The table has no column {format_quoted_list(new_rows.missing_column_names)}, so "
            "these values are missing in the new rows."
        )
    return notes


def _format_new_values(current: tuple[Scalar, ...], previous: tuple[Scalar, ...]) -> str:
    """Return the values only in `current` as the end of a sentence, or "" if there are none.

    A single new value may be a typo, so a similar value in `previous` is suggested.
    """
    new_values = sorted(set(current) - set(previous))
    if not new_values:
        return ""
    suggestion = ""
    if len(new_values) == 1:
        candidates = [value for value in previous if isinstance(value, str)]
        suggestion = format_suggestion(str(new_values[0]), candidates)
    return format_quoted_list(new_values) + (suggestion or ".")
