"""The choice between a random split and a time series split, and of the date features."""

from dataclasses import replace

import numpy as np

from knnserve.errors import TableError, format_option, format_value
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.columns.datetime_columns import build_time_column
from knnserve_training.columns.leakage import detect_target_leakage
from knnserve_training.data.dataset import Dataset
from knnserve_training.data.splits import DatasetSplit, split_rows
from knnserve_training.settings import TrainingSettings
from knnserve_training.temporal.component_selection import add_date_features, select_date_components
from knnserve_training.temporal.surrogate_forest import MIN_SURROGATE_ROWS, SurrogateForest
from knnserve_training.temporal.time_column_detection import find_time_column
from knnserve_training.temporal.time_series_split import split_by_time

_MAX_DATE_COLUMNS = 8
_MAX_MISSING_FRACTION = 0.1


def split_dataset(
    dataset: Dataset, groups: IntArray, settings: TrainingSettings
) -> tuple[Dataset, DatasetSplit]:
    """Return `dataset` with its time column and predictive date features, and its split.

    The time column and the date features are selected on the reference rows only.
    """
    date_seconds = _collect_candidate_dates(dataset)
    split = _try_time_split(dataset, settings)
    if split is None and dataset.time_column:
        raise _build_time_split_error(
            dataset, dataset.time_column.spec.name, dataset.time_column.numeric_values
        )
    split = split or split_rows(
        dataset, groups, settings.seed, ignore_class_order=settings.search != "quick"
    )
    if dataset.selected_dates:
        components = [
            (name, component)
            for name in dataset.selected_dates
            for component in dataset.date_components[name]
        ]
        return add_date_features(dataset, dataset.selected_dates, components), split
    if (
        not (date_seconds and dataset.use_heuristics)
        or len(split.reference_indices) < MIN_SURROGATE_ROWS
    ):
        return dataset, split

    surrogate = SurrogateForest.from_dataset(
        dataset, np.sort(split.reference_indices), groups, date_seconds
    )
    if dataset.detect_time_column and (
        detection := find_time_column(dataset, surrogate, date_seconds)
    ):
        temporal_dataset = _assign_time_column(dataset, *detection)
        if time_split := _try_time_split(temporal_dataset, settings):
            dataset, split = temporal_dataset, time_split
            surrogate = SurrogateForest.from_dataset(
                dataset, np.sort(split.reference_indices), groups, date_seconds
            )

    if dataset.time_column:
        time_name = dataset.time_column.spec.name
        folds = surrogate.build_time_series_folds(dataset.time_column.numeric_values)
    else:
        time_name = None
        folds = surrogate.build_random_folds()
    components = select_date_components(surrogate, folds, time_name) if folds else []
    return add_date_features(dataset, date_seconds, components), split


def _assign_time_column(dataset: Dataset, name: str, note: str) -> Dataset:
    """Return `dataset` with the date column `name` as its time column and `note` listed first."""
    metadata = (*dataset.metadata_columns, build_time_column(name, *dataset.date_columns[name]))
    reasons = {
        column: "the time column" if column == name else reason
        for column, reason in dataset.ignored_columns.items()
    }
    return replace(
        dataset, metadata_columns=metadata, ignored_columns=reasons, notes=[note, *dataset.notes]
    )


def _collect_candidate_dates(dataset: Dataset) -> dict[str, FloatArray]:
    """Return the date columns that may become features, including a numeric time column."""
    date_seconds = {
        name: seconds
        for name, (_, seconds) in dataset.date_columns.items()
        if name in dataset.feature_names or not _can_leak_target(seconds, dataset.targets)
    }
    if dataset.time_column:
        date_seconds = {
            dataset.time_column.spec.name: dataset.time_column.numeric_values
        } | date_seconds
    eligible_names = [
        name
        for name in date_seconds
        if name not in dataset.excluded_columns and dataset.column_names.count(name) == 1
    ]
    return {name: date_seconds[name] for name in eligible_names[:_MAX_DATE_COLUMNS]}


def _can_leak_target(seconds: FloatArray, targets: FloatArray) -> bool:
    """Return whether the missing values in `seconds` suggest target leakage.

    A date that only some rows have, such as a cancellation date, often records the outcome.
    """
    is_missing = np.isnan(seconds)
    if is_missing.mean() > _MAX_MISSING_FRACTION:
        return True
    return bool(is_missing.any() and detect_target_leakage(is_missing.astype(np.float64), targets))


def _try_time_split(dataset: Dataset, settings: TrainingSettings) -> DatasetSplit | None:
    """Return a time series split whose reference targets vary, or None if there is none."""
    if dataset.time_column is None:
        return None
    is_quick = settings.search == "quick"
    split = split_by_time(
        dataset.time_column.numeric_values,
        dataset.groups,
        settings.seed,
        separate_validation_groups=is_quick,
    )
    return split if split and np.ptp(dataset.targets[split.reference_indices]) else None


def _build_time_split_error(dataset: Dataset, name: str, times: FloatArray) -> TableError:
    time_count = len(np.unique(times[~np.isnan(times)]))
    if time_count < 3:
        cause = f"expected at least 3 distinct times for a time series split, found {time_count}"
    else:
        cause = "the training period has too few rows with distinct targets for a time series split"
        if dataset.groups is not None:
            cause += " that separates the groups"
    return TableError(
        f"{dataset.name}: time column {format_value(name)}: {cause}. Add rows, or omit "
        f"{format_option('time')}."
    )
