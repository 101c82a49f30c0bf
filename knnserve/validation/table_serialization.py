"""Conversion of a table's rows to JSON samples. Only the table's structure is checked here."""

from collections.abc import Iterable, Sequence
from typing import Any

from knnserve.errors import SampleError, ValidationIssue
from knnserve.io import Column, Table
from knnserve.io.output_escaping import EXPORTED_ID_COLUMN
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.feature import Feature
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.schema import Schema
from knnserve.schema.target import Task
from knnserve.utils.text_normalization import find_name_indices
from knnserve.validation.column_alignment import OMITTED, find_feature_columns
from knnserve.validation.omitted_dates import find_misspelled_dates


def list_label_columns(target: str, task: Task, other_names: Iterable[str]) -> list[Feature]:
    """Return the `optional_columns` of a labelled table. All but a numeric target stay text."""
    target_type = NumericFeature if task == "regression" else CategoricalFeature
    names = dict.fromkeys([*other_names, EXPORTED_ID_COLUMN])
    return [target_type(target), *(CategoricalFeature(name) for name in names if name)]


def serialize_table(
    schema: Schema, table: Table, optional_columns: Sequence[Feature] = ()
) -> list[dict[str, Any]]:
    """Return one sample for each row, with the columns that `match_columns` finds."""
    sentinels = schema.sentinels | table.sentinels
    columns = {
        feature.name: feature.serialize_table_column(column, sentinels)
        for feature, column in match_columns(schema, table, optional_columns)
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def match_columns(
    schema: Schema, table: Table, optional_columns: Sequence[Feature] = ()
) -> list[tuple[Feature, Column]]:
    """Return the column of each feature, and of each of `optional_columns` that `table` has.

    Raises SampleError if a feature's column is absent, or a column is repeated.
    """
    column_indices = find_feature_columns(schema, table)
    if misspelled_dates := sorted(find_misspelled_dates(schema, table, column_indices)):
        raise SampleError(
            ValidationIssue(row_index, schema.names[feature_index], "missing", message)
            for row_index, feature_index, message in misspelled_dates
        )
    pairs = list(zip(schema.features, column_indices, strict=True))
    for feature in optional_columns:
        matches = find_name_indices(feature.name, table.column_names)
        if len(matches) > 1:
            message = f"expected one column of this name in {table.name}, found {len(matches)}"
            raise SampleError([ValidationIssue(None, feature.name, "repeated_key", message)])
        if matches and feature.name not in schema.names:
            pairs.append((feature, matches[0]))
    return [(feature, table.columns[index]) for feature, index in pairs if index != OMITTED]
