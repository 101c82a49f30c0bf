"""Checks of the target and the features of a table, once its columns have their roles."""

from dataclasses import replace

import numpy as np

from knnserve.errors import TableError, format_option, format_value
from knnserve.io import Table
from knnserve.io.options import MAX_MAGNITUDE
from knnserve.io.totals_detection import check_totals
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve_training.columns.roles import ColumnAssignment
from knnserve_training.columns.sentinels import check_sentinels
from knnserve_training.columns.target import ParsedTarget


def check_numeric_columns(
    table: Table,
    row_indices: IntArray,
    assignment: ColumnAssignment,
    target: ParsedTarget,
    target_index: int,
) -> None:
    """Raise TableError for an oversized target, a row of totals or an undeclared sentinel."""
    names = table.column_names
    non_numeric_indices = {*assignment.categories, *assignment.wide_columns}
    non_numeric_indices.update(map(names.index, assignment.date_components))
    numeric_features = {
        index: values
        for index, values in assignment.features.items()
        if index not in non_numeric_indices
    }
    summable_columns = list(numeric_features.values())
    if not target.classes:
        check_magnitude(table, names[target_index], target.values)
        summable_columns.insert(0, target.values[row_indices])
    check_totals(table, row_indices, summable_columns)

    columns = {names[index]: values for index, values in numeric_features.items()}
    if not any(isinstance(label, str) for label in target.classes):
        columns[names[target_index]] = table.columns[target_index].parse_numbers()[row_indices]
    labeled_table = replace(table, line_numbers=table.line_numbers[row_indices])
    check_sentinels(labeled_table, columns, table.sentinels)


def check_magnitude(table: Table, name: str, values: FloatArray) -> None:
    invalid_indices = np.flatnonzero(np.abs(values) > MAX_MAGNITUDE)
    if len(invalid_indices):
        row_index = int(invalid_indices[0])
        raise TableError(
            f"{table.format_location(row_index, name)}: expected a number within "
            f"{MAX_MAGNITUDE:g} of 0, found {values[row_index]:g}. Use a larger unit."
        )


def check_has_features(table: Table, assignment: ColumnAssignment) -> None:
    if assignment.features:
        return
    reasons = "; ".join(
        f"{format_value(table.column_names[index])}: {reason}"
        for index, reason in list(assignment.ignored_reasons.items())[:8]
    )
    remedy = "Check the separator"
    if reasons:
        remedy = f"Pass an ignored column to {format_option('keep')} ({reasons})"
    raise TableError(f"{table.name}: expected at least 1 feature column, found 0. {remedy}.")


def check_unique_feature_names(
    table: Table, assignment: ColumnAssignment, target_index: int
) -> None:
    names = table.column_names
    for index in assignment.features:
        if names.count(names[index]) == 1:
            continue
        positions = [str(number) for number, name in enumerate(names, 1) if name == names[index]]
        positions_text = ", ".join(positions[:2]) + (", ..." if len(positions) > 2 else "")
        remedy = "Make the names unique"
        if (skip_count := int(table.line_numbers[0]) - 1) > 0:
            remedy += (
                f", or pass {format_option('skip', skip_count)} {format_option('header', False)} "
                f"{format_option('target', target_index + 1)} to name the columns by position"
            )
        raise TableError(
            f"{table.name}: {len(positions)} columns are named {format_value(names[index])} "
            f"(columns {positions_text}). {remedy}."
        )
