"""The audit of a table: its rows ranked by label error probability, and the output columns."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from knnserve.batch.output_columns import append_columns, make_unique_names
from knnserve.errors import TableError, format_option, format_value
from knnserve.io import Frame, Table
from knnserve.io.frames import take_frame_rows
from knnserve.responses.dictionary_column import DictionaryColumn
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.audit.label_errors import (
    PRIOR_ERROR_RATE,
    LabelErrorScores,
    resolve_duplicate_conflicts,
    score_classification_labels,
    score_regression_targets,
)
from knnserve_training.audit.out_of_fold_neighbors import WeightedNeighbors, find_weighted_neighbors
from knnserve_training.columns import ColumnOptions, build_dataset
from knnserve_training.data.dataset import Dataset, TrainingSet
from knnserve_training.data.splits import MIN_GROUPS, group_dataset_rows
from knnserve_training.reference_set import ReferenceSet
from knnserve_training.settings import ProgressCallback, TrainingSettings, ignore_progress
from knnserve_training.temporal.split_strategy import split_dataset
from knnserve_training.trainer import check_trainable

_ROUND_COUNT = 2
_PROGRESS_LABEL = "Cross-validating labels"


@dataclass(frozen=True)
class AuditResult:
    """The result of auditing a table's labels."""

    dataset: Dataset
    #: The table's row indices by descending error probability. Unlabeled rows are last.
    row_order: IntArray
    #: The output columns in `row_order`, under names that the table does not use.
    output_columns: dict[str, DictionaryColumn | FloatArray]
    #: The number of rows whose error probability exceeds 0.5.
    suspect_count: int
    #: The number of rows that have a duplicate with a different target.
    conflict_count: int

    def to_annotated_frame(self, frame: Frame) -> Frame:
        """Return `frame` in `row_order`, with `output_columns` appended."""
        # The audited table excludes any leading rows of the frame that belong to the header.
        row_indices = self.row_order + len(frame) - len(self.row_order)
        return append_columns(take_frame_rows(frame, row_indices), self.output_columns)


def audit_table(
    table: Table,
    roles: ColumnOptions,
    settings: TrainingSettings,
    progress: ProgressCallback = ignore_progress,
) -> AuditResult:
    """Estimate the label error probability of each row of `table` from its nearest neighbors."""
    dataset = build_dataset(table, roles)
    check_trainable(dataset)
    dataset = _select_date_features(dataset, settings)
    rows = TrainingSet.from_dataset(dataset, group_dataset_rows(dataset).groups)
    _check_group_count(dataset, rows.groups)
    expanded_rows = ReferenceSet.from_dataset(
        dataset, rows, np.arange(len(rows)), settings.seed
    ).training_set
    scores, conflict_indices = resolve_duplicate_conflicts(
        rows, _score_rows(expanded_rows, settings.seed, progress)
    )

    ranking = np.argsort(-scores.log_odds, kind="stable")
    order = np.append(
        dataset.row_numbers[ranking], np.setdiff1d(np.arange(len(table)), dataset.row_numbers)
    )
    row_range = range(len(table))
    is_suspect = scores.log_odds > 0
    conflict_rows = np.where(conflict_indices < 0, -1, dataset.row_numbers[conflict_indices])

    def sort_and_pad(column: FloatArray | IntArray, fill_value: float) -> FloatArray:
        """Return `column` in rank order, followed by `fill_value` for each unlabeled row."""
        return np.append(column[ranking], np.full(dataset.unlabeled_count, fill_value))

    def build_codes(column: FloatArray | IntArray, fill_value: int = -1) -> IntArray:
        return sort_and_pad(column, fill_value).astype(np.int64)

    suggestions: DictionaryColumn | FloatArray
    if dataset.classes:
        suggestions = DictionaryColumn(dataset.classes, build_codes(scores.suggested_targets))
    else:
        suggestions = sort_and_pad(scores.suggested_targets, np.nan)
    columns: dict[str, DictionaryColumn | FloatArray] = {
        "row": DictionaryColumn(row_range, order),
        "suggested": suggestions,
        "doubt": sort_and_pad(scores.error_probabilities, np.nan),
        "suspect": DictionaryColumn([False, True], build_codes(is_suspect.astype(np.int64), 0)),
        "disagrees_with": DictionaryColumn(row_range, build_codes(conflict_rows)),
    }
    columns = dict(
        zip(make_unique_names(columns, table.column_names), columns.values(), strict=True)
    )
    return AuditResult(
        dataset, order, columns, int(is_suspect.sum()), int((conflict_indices >= 0).sum())
    )


def _select_date_features(dataset: Dataset, settings: TrainingSettings) -> Dataset:
    """Return `dataset` with its predictive date features.

    Time column detection is disabled, because an audit may use later rows as neighbors.
    """
    if not dataset.date_columns:
        return dataset
    groups = group_dataset_rows(dataset).groups
    _check_group_count(dataset, groups)
    return split_dataset(replace(dataset, detect_time_column=False), groups, settings)[0]


def _score_rows(rows: TrainingSet, seed: int, progress: ProgressCallback) -> LabelErrorScores:
    """Return label error scores from `_ROUND_COUNT` rounds of cross-validation.

    Each round draws new folds, and fits without the rows that the previous round scored highest.
    """

    def report_progress(round_index: int, fraction: float) -> None:
        progress(_PROGRESS_LABEL, round(100 * (round_index + fraction) / _ROUND_COUNT), 100)

    rounds: list[WeightedNeighbors] = []
    is_reliable = np.ones(len(rows), np.bool_)
    for round_index in range(_ROUND_COUNT):
        callback = partial(report_progress, round_index)
        rounds.append(
            find_weighted_neighbors(
                rows, train_mask=is_reliable, seed=seed + round_index, progress_callback=callback
            )
        )
        if rows.class_count:
            scores = score_classification_labels(rounds, rows.targets, rows.class_count)
        else:
            scores = score_regression_targets(rounds, rows.targets)
        is_reliable = scores.log_odds <= float(np.quantile(scores.log_odds, 1 - PRIOR_ERROR_RATE))
    report_progress(_ROUND_COUNT, 0)
    return scores


def _check_group_count(dataset: Dataset, groups: IntArray) -> None:
    group_count = int(groups.max()) + 1
    if group_count >= MIN_GROUPS:
        return
    if dataset.group_column_name is None:
        raise TableError(
            f"{dataset.name}: expected at least {MIN_GROUPS} distinct rows, found {group_count}."
        )
    raise TableError(
        f"{dataset.name}: expected at least {MIN_GROUPS} groups in "
        f"{format_value(dataset.group_column_name)}, found {group_count}. An audit compares each "
        f"row with rows of other groups. Choose another {format_option('group')}, or pass "
        f"{format_option('no_group', True)}."
    )
