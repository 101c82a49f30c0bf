"""Parsing of date and time columns, and the candidate components of a date feature."""

import numpy as np

from knnserve.errors import TableError, format_option, format_value
from knnserve.inference.metadata_columns import ColumnSpec, MetadataColumn
from knnserve.io import Table
from knnserve.io.date_parsing import DateFormat, detect_date_format
from knnserve.utils.arrays import FloatArray
from knnserve_training.columns.column_profile import ColumnProfile
from knnserve_training.columns.date_formats import infer_date_format

SECONDS_PER_DAY = 86_400.0
SECONDS_PER_YEAR = 365.2425 * SECONDS_PER_DAY
RECENCY_COMPONENT = "recency"
DAY_OF_YEAR_COMPONENT = "day of the year"
#: Larger numbers in a time column may be Unix timestamps. Smaller ones are periods, such as years.
_MIN_TIMESTAMP = 1e8


def find_candidate_components(seconds: FloatArray) -> tuple[str, ...]:
    """Return the components that vary in `seconds` and whose period is nearly covered."""
    unique_seconds = np.unique(seconds[np.isfinite(seconds)])
    if len(unique_seconds) < 2:
        return (RECENCY_COMPONENT,)
    span = unique_seconds[-1] - unique_seconds[0]
    days = np.unique(unique_seconds // SECONDS_PER_DAY)
    is_candidate = {
        "season": span >= 0.75 * SECONDS_PER_YEAR
        and len(np.unique(days * SECONDS_PER_DAY % SECONDS_PER_YEAR // (30 * SECONDS_PER_DAY))) > 2,
        # The weekday of monthly dates varies but is uninformative, so closer dates are required.
        "weekday": span >= 7 * SECONDS_PER_DAY and np.diff(days).min() < 7,
        "hour": span >= 0.75 * SECONDS_PER_DAY
        and len(np.unique(unique_seconds % SECONDS_PER_DAY // 3600)) > 1,
        RECENCY_COMPONENT: True,
    }
    return tuple(component for component in is_candidate if is_candidate[component])


def parse_time_column(table: Table, profile: ColumnProfile) -> MetadataColumn:
    """Parse a time column of dates or numbers. `table` gives the row locations for errors."""
    date_format, values = profile.date_format, profile.finite_values
    if date_format is None and values.min(initial=0) >= 0 and np.any(values > _MIN_TIMESTAMP):
        date_format = detect_date_format(profile.column, expected=True)
    if date_format is not None:
        return build_time_column(profile.name, *parse_date_column(table, profile, date_format))
    invalid_indices = np.flatnonzero(np.isinf(profile.numeric_values))
    if len(invalid_indices):
        row_index = int(invalid_indices[0])
        raise TableError(
            f"{table.format_location(row_index, profile.name)}: expected a date such as "
            "2024-01-31, or a number such as a year, found "
            f"{format_value(profile.column.get_cell(row_index))}. Correct it, or choose another "
            f"{format_option('time')}."
        )
    return build_time_column(profile.name, None, profile.numeric_values)


def build_time_column(
    name: str, date_format: DateFormat | None, times: FloatArray
) -> MetadataColumn:
    """Return the metadata column for `times`, which are numbers if `date_format` is None."""
    spec = ColumnSpec(name, "time", "date" if date_format else "number", date_format)
    return MetadataColumn.from_numbers(spec, times)


def parse_date_column(
    table: Table, profile: ColumnProfile, detected_format: DateFormat
) -> tuple[DateFormat, FloatArray]:
    """Return the column's date format, with time zone and century, and its dates in seconds.

    Raise TableError if a non-missing cell is an invalid or ambiguous date.
    """
    date_format = infer_date_format(detected_format, profile.column)
    seconds = date_format.parse_column(profile.column)
    invalid_indices = np.flatnonzero(np.isinf(seconds))
    if len(invalid_indices):
        row_index = int(invalid_indices[0])
        reason = date_format.format_parse_error(profile.column.get_cell(row_index))
        message = f"{table.format_location(row_index, profile.name)}: {reason}."
        if len(invalid_indices) > 1:
            message += f" Invalid dates in the column: {len(invalid_indices):,}."
        raise TableError(message)
    return date_format, seconds
