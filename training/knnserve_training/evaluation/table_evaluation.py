"""Evaluation of a saved model on a labelled table, with its baseline and notes."""

from typing import NotRequired, cast

import numpy as np

from knnserve.card import Assessment, Card, Scores
from knnserve.errors import TableError, format_value
from knnserve.io import Table
from knnserve.io.options import MAX_MAGNITUDE
from knnserve.model import Model
from knnserve.utils.arrays import IntArray
from knnserve.utils.text_normalization import find_name_indices
from knnserve.validation.table_input import decode_table, decode_targets
from knnserve_training.columns.column_profile import ColumnProfile
from knnserve_training.columns.group_detection import split_dominant_groups
from knnserve_training.columns.roles import ColumnName, find_column_index
from knnserve_training.columns.sentinels import check_sentinels
from knnserve_training.data.splits import compute_duplicate_mask, encode_wide_features, group_rows
from knnserve_training.evaluation.baseline import build_baseline_notes, compare_with_baseline
from knnserve_training.evaluation.degradation import build_degradation_notes
from knnserve_training.evaluation.metrics import round_metric
from knnserve_training.evaluation.model_evaluation import assess_outcomes, predict_outcomes
from knnserve_training.evaluation.subgroups import SubgroupScores, evaluate_subgroups

_UNKNOWN_CLASS_LABEL = "(unknown labels)"
_MAX_REPORTED_LABELS = 5
_UNLABELED_ADVICE = "Without labels, `knnserve drift` estimates the scores and detects drift."


class Evaluation(Assessment):
    """The metrics of a model on a table, with row counts, the baseline and notes."""

    name: str
    version: str
    rows: dict[str, int]
    baseline: Scores
    beats_baseline: bool
    notes: list[str]
    groups: NotRequired[list[SubgroupScores]]


def evaluate_table(model: Model, table: Table, by: ColumnName | None = None) -> Evaluation:
    """Compute the model card's metrics on the labelled rows of `table`.

    `by` adds the metrics for each value of that column. Raises TableError if no row has both
    a label and parsable features.
    """
    batch = decode_table(model.schema, table)
    by_index = None if by is None else find_column_index(batch.table, by, "by")
    try:
        targets = decode_targets(model.schema, model.target, table)
    except TableError as error:
        if find_name_indices(model.target.name, batch.table.column_names):
            raise
        raise TableError(f"{error} {_UNLABELED_ADVICE}") from None
    if not model.classes:
        name, sentinels = model.target.name, model.schema.sentinels | table.sentinels
        check_sentinels(table, {name: targets.values}, sentinels, {name: model.state.targets})
    is_labeled = ~targets.unlabeled_mask & ~(np.abs(targets.values) > MAX_MAGNITUDE)
    is_parsed = batch.readable_mask & ~(np.abs(batch.values) > MAX_MAGNITUDE).any(axis=1)
    is_evaluated = is_labeled & is_parsed
    first_error = ""
    for issue in batch.iterate_issues() if not batch.accepted_mask.all() else ():
        if issue.row is not None and not is_parsed[issue.row]:
            first_error = f"{table.format_location(issue.row, issue.feature)}: {issue.message}"
            break
    if not is_labeled.any():
        raise TableError(
            f"{table.name}: no row has a value for {format_value(model.target.name)}. "
            f"{_UNLABELED_ADVICE}"
        )
    if not is_evaluated.any():
        raise TableError(f"No labelled row can be scored. The first error is at {first_error}")

    # Unknown labels form one extra class, which the model never predicts.
    y_true = np.nan_to_num(targets.values[is_evaluated], nan=len(model.classes))
    labels = [*model.labels, _UNKNOWN_CLASS_LABEL] if targets.unknown_label_counts else model.labels
    values = batch.values[is_evaluated]
    row_indices = np.flatnonzero(is_evaluated)
    group_ids = group_rows(
        encode_wide_features(values, model.schema),
        y_true,
        _read_group_ids(model.card, batch.table, row_indices),
    ).groups
    outcomes = predict_outcomes(model, values, y_true, len(labels))
    metrics = assess_outcomes(model, outcomes, group_ids, labels)
    metrics["refused"] = round_metric("refused", 1 - batch.accepted_mask[is_labeled].mean())
    baseline, beats_baseline = compare_with_baseline(model, y_true, metrics)

    outlier_rate = model.state.definition.outlier_rate
    notes = build_degradation_notes(metrics, group_ids, model.card, outlier_rate)
    notes += build_baseline_notes(metrics, baseline, beats_baseline)
    notes += batch.table.messages
    if unlabeled_count := int((~is_labeled).sum()):
        notes.append(f"Rows without a label were excluded: {unlabeled_count:,}.")
    if unparsed_count := int((is_labeled & ~is_parsed).sum()):
        notes.append(
            "Rows that cannot be parsed count as rejected and were not scored: "
            f"{unparsed_count:,}. The first is at {first_error}"
        )
    if targets.unknown_label_counts:
        label_counts = list(targets.unknown_label_counts.items())[:_MAX_REPORTED_LABELS]
        summary = ", ".join(f"{format_value(label)} ({count:,})" for label, count in label_counts)
        notes.append(f"Labels that are not classes of the model count as errors: {summary}.")
    if duplicate_count := int(compute_duplicate_mask(values, model.state.reference_values).sum()):
        notes.append(
            f"Rows with the same features as a reference row: {duplicate_count:,}. If the model "
            "was trained on these rows, the metrics are optimistically biased."
        )
    entries = {
        "name": model.card["name"],
        "version": model.card["version"],
        "rows": {
            "total": len(table),
            "scored": len(y_true),
            "unlabelled": unlabeled_count,
            "unreadable": unparsed_count,
        },
        **metrics,
        "baseline": baseline,
        "beats_baseline": beats_baseline,
        "notes": notes,
    }
    if by_index is not None:
        column = batch.table.columns[by_index].take_rows(row_indices)
        entries["groups"] = evaluate_subgroups(model, column, outcomes, group_ids)
    return cast(Evaluation, entries)


def _read_group_ids(card: Card, table: Table, row_indices: IntArray) -> IntArray | None:
    """Return the rows' IDs in the model's group column, or None if `table` lacks that column.

    A table of very few groups cannot show how groups vary, so its metrics describe those groups.
    """
    name = card["data"]["group_column"]
    if name is None or not (indices := find_name_indices(name, table.column_names)):
        return None
    column = table.columns[indices[0]].take_rows(row_indices)
    return split_dominant_groups(ColumnProfile(column).compute_group_ids())[0]
