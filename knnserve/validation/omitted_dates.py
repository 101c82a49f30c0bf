"""Detecting a date that was sent under a wrong column name.

A date feature may be omitted or empty, and is then imputed. Unknown columns of a table are ignored.
Without these checks, a misspelled name would therefore be imputed silently.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from knnserve.errors import SampleError, ValidationIssue, format_suggestion, format_value
from knnserve.io import Table
from knnserve.schema.datetime import DatetimeFeature
from knnserve.schema.feature import Feature
from knnserve.schema.schema import Schema
from knnserve.utils.text_normalization import normalize_column_name

OMITTED_DATE_ADVICE = "To have the date imputed, send it as null or empty."
_MAX_INSPECTED_ROWS = 256


def check_omitted_dates(schema: Schema, table: Table, omitted: Sequence[Feature]) -> None:
    """Raise SampleError if a column of `table` that is not in `schema` may be an `omitted` date.

    Such a column contains a date or has a similar name.
    """
    known_keys = set(map(normalize_column_name, schema.names + schema.ignored_names))
    unknown_columns = [
        item for item in table.columns if normalize_column_name(item.name) not in known_keys
    ]
    rows = np.arange(0, len(table), 1 + len(table) // _MAX_INSPECTED_ROWS)
    for feature in (item for item in omitted if isinstance(item, DatetimeFeature)):
        candidates = chain(
            (item for item in unknown_columns if format_suggestion(feature.name, [item.name])),
            (item for item in unknown_columns if feature.detect_dates(item.take_rows(rows)).any()),
        )
        if (candidate := next(candidates, None)) is not None:
            message = (
                f"expected this date column in {table.name}, "
                f"found {format_value(candidate.name)}, which may be a misspelling of it. "
                "Rename that column or, to impute the date, remove "
                f"it or replace it with an empty column {format_value(feature.name)}."
            )
            raise SampleError([ValidationIssue(None, feature.name, "missing", message)])


def find_misspelled_dates(
    schema: Schema, table: Table, column_indices: Sequence[int]
) -> Iterator[tuple[int, int, str]]:
    """Find the rows whose date is empty while a similarly named, unknown column has a date.

    That is what a table looks like when only some of its records misspell a key. `column_indices`
    has each feature's column index, or -1. Yields the row index, feature index and error message.
    """
    if not any(feature.is_optional for feature in schema.features):
        return
    ignored_keys = set(map(normalize_column_name, schema.ignored_names))
    known_names = {*schema.names, *(table.columns[i].name for i in column_indices if i >= 0)}
    unknown_columns = [
        column
        for column in table.columns
        if column.name not in known_names and normalize_column_name(column.name) not in ignored_keys
    ]
    for index, (feature, column_index) in enumerate(
        zip(schema.features, column_indices, strict=True)
    ):
        if not isinstance(feature, DatetimeFeature) or column_index < 0:
            continue
        for column in unknown_columns:
            if not format_suggestion(feature.name, [column.name]):
                continue
            is_missing = np.isnan(feature.date_format.parse_column(table.columns[column_index]))
            has_date = feature.detect_dates(column)
            # A column that is usually filled together with the feature is a different variable.
            if 2 * (has_date & ~is_missing).sum() > (~is_missing).sum():
                continue
            message = (
                f"expected the date under this name, found it under {format_value(column.name)}. "
                "Correct that name or, to impute the date, remove that column"
            )
            for row in np.flatnonzero(is_missing & has_date).tolist():
                yield row, index, message
