"""Construction of the model card, and of its notes on how to interpret the metrics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import sklearn

from knnserve.card import (
    Assessment,
    Card,
    Data,
    FeatureEntry,
    Scores,
    Selected,
    build_feature_entry,
    build_sentinel_entry,
)
from knnserve.errors import format_value
from knnserve.inference.conformal import DEFAULT_COVERAGE, MIN_CLASS_ROW_COUNT
from knnserve.inference.state import ModelState
from knnserve.io.sentinels import NO_SENTINELS
from knnserve.persistence.format3 import FORMAT_VERSION, compute_model_version
from knnserve.utils.arrays import IntArray
from knnserve.utils.text_normalization import format_count
from knnserve_training.building.feature_weights import compute_feature_weights
from knnserve_training.data.dataset import Dataset
from knnserve_training.data.splits import MIN_GROUPS, DatasetSplit, RowGroups
from knnserve_training.evaluation.baseline import build_baseline_notes
from knnserve_training.provenance import build_provenance
from knnserve_training.selection.hyperparameter_search import SelectionResult
from knnserve_training.settings import TrainingSettings

_MAX_LISTED_CLASSES = 10


@dataclass(frozen=True, kw_only=True)
class TrainingRun:
    """The inputs and results of a training run, from which the model card is built."""

    dataset: Dataset
    settings: TrainingSettings
    row_groups: RowGroups
    split: DatasetSplit
    selection: SelectionResult
    range_margin: float
    test_metrics: Assessment
    #: Each feature's permutation importance on the test set.
    importances: list[float]
    #: For a time series split, the confidence intervals that replace those in `test_metrics`.
    temporal_intervals: dict[str, list[float]] | None
    baseline_metrics: Scores
    beats_baseline: bool


def build_card(state: ModelState, run: TrainingRun) -> Card:
    """Return the card of the model that has `state` and was produced by `run`."""
    dataset, split = run.dataset, run.split
    test: Assessment = {
        **run.test_metrics,
        "intervals": run.temporal_intervals or run.test_metrics["intervals"],
    }
    return {
        "format": FORMAT_VERSION,
        "name": dataset.name,
        "version": compute_model_version(state),
        "task": dataset.task,
        "task_reason": dataset.task_reason,
        "target": dataset.target_name,
        "public": dataset.is_public,
        "sklearn_version": sklearn.__version__,
        "rows": {
            "total": len(dataset.targets),
            "reference": len(state.targets),
            "test": len(split.test_indices),
        },
        "data": _build_data_entry(dataset, run.row_groups, split),
        "columns": dataset.column_names,
        "ignored_columns": [
            {"name": name, "reason": reason} for name, reason in dataset.ignored_columns.items()
        ],
        "classes": [
            {"value": value, "label": label}
            for value, label in zip(dataset.classes, dataset.labels, strict=True)
        ],
        "features": build_feature_entries(state, run.importances),
        "range_margin": run.range_margin,
        "search": run.settings.search or "",
        "selection": run.selection.description,
        "candidates": run.selection.to_candidate_entries(),
        "selected": _build_selected_entry(state, run.selection.best_candidate.space),
        "uncalibrated_classes": find_uncalibrated_classes(state),
        "outlier_rate": state.definition.outlier_rate,
        "test": test,
        "baseline": run.baseline_metrics,
        "beats_baseline": run.beats_baseline,
        "provenance": build_provenance(state, dataset, run.settings),
        "notes": run.split.warnings
        + build_baseline_notes(test, run.baseline_metrics, run.beats_baseline)
        + _build_notes(state, run),
    }


def _build_selected_entry(state: ModelState, embedding_name: str) -> Selected:
    vote, classes = state.definition.vote_config, state.definition.target.classes
    selected: Selected = {"k": vote.k, "weights": vote.weights, "space": embedding_name}
    if vote.positive_index is not None:
        selected["positive"], selected["threshold"] = classes[vote.positive_index], vote.threshold
    return selected


def _build_data_entry(dataset: Dataset, row_groups: RowGroups, split: DatasetSplit) -> Data:
    indices_by_split = {
        "train": split.train_indices,
        "validation": split.validation_indices,
        "test": split.test_indices,
    }
    data: Data = {
        "gaps": int(np.isnan(dataset.values).sum()),
        "infinities": int(np.isinf(dataset.values).sum()),
        "repeated_rows": row_groups.duplicate_count,
        "unlabelled_rows": dataset.unlabeled_count,
        "group_column": dataset.group_column_name,
        "time_column": dataset.time_column.spec.name if dataset.time_column else None,
        "split": {name: len(indices) for name, indices in indices_by_split.items()},
    }
    if dataset.classes:
        data["class_counts"] = {
            name: _count_rows_by_class(dataset, indices).tolist()
            for name, indices in indices_by_split.items()
        }
    if dataset.sentinels != NO_SENTINELS:
        data["markers"] = build_sentinel_entry(dataset.sentinels)
    return data


def build_feature_entries(
    state: ModelState, importances: Sequence[float | None]
) -> list[FeatureEntry]:
    """Return the card's `features`, with their `importances` and their weights in `state`."""
    weights = compute_feature_weights(state).round(10).tolist()
    return list(map(build_feature_entry, state.definition.schema.features, weights, importances))


def find_uncalibrated_classes(state: ModelState) -> list[str]:
    """Return the labels of the classes with too few rows for class-conditional coverage."""
    class_counts = zip(state.definition.target.labels, state.calibration["counts"], strict=False)
    return [label for label, count in class_counts if count < MIN_CLASS_ROW_COUNT]


def _build_notes(state: ModelState, run: TrainingRun) -> list[str]:
    """Return the notes on the data, the split and the limitations of the model."""
    dataset, split = run.dataset, run.split
    notes, reference_count = list(dataset.notes), len(split.reference_indices)
    if dataset.group_column_name is not None:
        notes.append(
            f"The test metrics are for values of {format_value(dataset.group_column_name)} that "
            "were not in the training data."
        )
    notes += build_temporal_notes(dataset, split, all_rows=run.settings.all_rows)
    if run.row_groups.has_independent_duplicates:
        notes.append(
            "At least half of the rows are duplicates, so duplicates are treated as independent "
            "samples."
        )
    elif run.row_groups.duplicate_count and not dataset.time_column:
        row_count = run.row_groups.point_mass_row_count
        exception = f", except for the most frequent ones ({row_count:,} rows)"
        notes.append(
            f"{format_count(run.row_groups.duplicate_count, 'row')} with the same features as an "
            f"earlier row: duplicates were grouped in every split{exception if row_count else ''}."
        )
    if len(split.unsplit_class_indices):
        unit = "distinct rows" if dataset.group_column_name is None else "groups"
        labels = [dataset.labels[index] for index in split.unsplit_class_indices]
        notes.append(
            f"Classes with fewer than {MIN_GROUPS} {unit} were assigned to the reference rows and "
            f"excluded from the test set: {format_quoted_list(labels)}."
        )
    if uncalibrated_classes := find_uncalibrated_classes(state):
        notes.append(
            f"The coverage of prediction sets may be below {DEFAULT_COVERAGE:.0%} for these "
            f"classes, as each has fewer than {MIN_CLASS_ROW_COUNT} reference rows: "
            f"{format_quoted_list(uncalibrated_classes)}."
        )
    min_reference_count = math.ceil(1 / state.definition.outlier_rate) - 1
    if reference_count < min_reference_count:
        notes.append(
            f"No sample can be flagged as an outlier: expected at least {min_reference_count} "
            f"reference rows, found {reference_count}."
        )
    max_k = max(candidate.k for candidate in run.selection.candidate_results)
    if max_k < max(run.settings.k, default=0):
        notes.append(f"K was capped at {max_k:,}, the number of neighbours available.")
    if len(state.targets) > reference_count:
        note = (
            f"The {len(split.test_indices):,} test rows were added to the model after it was "
            "tested, so every row can be a neighbour and the metrics predate the addition."
        )
        if run.selection.needs_refit:
            note += " The embedding was then refitted on all rows."
        notes.append(note)
    return notes


def build_temporal_notes(dataset: Dataset, split: DatasetSplit, *, all_rows: bool) -> list[str]:
    """Return the notes about date features and the time series split.

    No note quotes a date, because it would remain in the card after its row is removed.
    """
    notes = [
        f"{format_value(name)} is an optional date feature with the components "
        f"{', '.join(components)}."
        for name, components in dataset.date_components.items()
        if name in dataset.date_columns
    ]
    if dataset.time_column is None:
        return notes
    name = format_value(dataset.time_column.spec.name)
    notes.append(
        f"The test rows are the latest by {name}, and no row was predicted from a later one. The "
        f"metrics' confidence intervals include the variation between periods."
    )
    outcome = "added to the model after the test" if all_rows else "excluded"
    if missing_count := int(np.isnan(dataset.time_column.numeric_values).sum()):
        notes.append(f"{format_count(missing_count, 'row')} without a value of {name}: {outcome}.")
    if overlap_count := len(split.excluded_indices) - missing_count:
        notes.append(
            f"{format_count(overlap_count, 'row')} of groups that occur on both sides of the "
            f"split: {outcome}."
        )
    unseen_classes = np.setdiff1d(
        dataset.targets[split.test_indices], dataset.targets[split.reference_indices]
    )
    if dataset.classes and len(unseen_classes):
        labels = ", ".join(
            format_value(dataset.labels[int(code)]) for code in unseen_classes[:_MAX_LISTED_CLASSES]
        )
        notes.append(
            f"Test rows of classes that are absent from the training period count as errors: "
            f"{labels}" + (", and more." if len(unseen_classes) > _MAX_LISTED_CLASSES else ".")
        )
    return notes


def _count_rows_by_class(dataset: Dataset, indices: IntArray) -> IntArray:
    return np.bincount(dataset.targets[indices].astype(np.int64), minlength=len(dataset.classes))


def format_quoted_list(labels: Sequence[object]) -> str:
    """Return the first `_MAX_LISTED_CLASSES` labels in quotes, and the count of any others."""
    omitted_count = len(labels) - _MAX_LISTED_CLASSES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    # Labels are not truncated, because long ones often differ only at the end.
    return ", ".join(f'"{label}"' for label in labels[:_MAX_LISTED_CLASSES]) + suffix
