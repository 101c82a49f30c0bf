"""Parsing of the `same` and `where` options, which restrict a sample's neighbours."""

import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from knnserve.errors import (
    KnnserveError,
    SampleError,
    ValidationIssue,
    format_option,
    format_suggestion,
    format_value,
)
from knnserve.inference.filter_columns import UNMATCHED_KEY, FilterColumn
from knnserve.inference.subset_cache import MISSING_KEY, RangeCondition
from knnserve.io import Table
from knnserve.io.float32 import MAX_INTENDED_DIGITS, has_float32_precision, widen_float
from knnserve.io.time_zones import SECONDS_PER_DAY
from knnserve.utils.arrays import FloatArray
from knnserve.utils.text_normalization import find_name_indices
from knnserve.validation.python_input import to_json_type

MAX_CONDITIONS = 16

FilterColumns = Mapping[str, FilterColumn]

_OPERATOR_PATTERN = re.compile("[<>!=]=|[<>=]")
_TIME_OF_DAY_PATTERN = re.compile(r":|\d{8}[t_ ]?\d{4}", re.IGNORECASE)
_MAX_FLOAT = sys.float_info.max


class PrivateColumnError(KnnserveError):
    """A filter names a non-feature column, and the server does not expose its rows."""


class NeighborFilter(NamedTuple):
    """The parsed `same` and `where` options."""

    #: The columns in which a row must have the same value as the sample.
    same: tuple[FilterColumn, ...] = ()
    where: tuple[RangeCondition, ...] = ()

    @property
    def is_active(self) -> bool:
        return bool(self.same or self.where)

    @property
    def non_feature_columns(self) -> list[FilterColumn]:
        """The `same` columns that samples must include in addition to their features."""
        return [column for column in self.same if column.column_index is None]


def parse_filter(
    columns: FilterColumns, same: Sequence[str] | str, where: Sequence[str] | str
) -> NeighborFilter:
    """Parse `same` and `where` for a caller that has the model, and so may name any column."""
    return NeighborFilter(
        _parse_option_values("same", find_filter_column, columns, same),
        _parse_option_values("where", parse_condition, columns, where),
    )


def _parse_option_values(
    name: str,
    parse_text: Callable[[FilterColumns, str], Any],
    columns: FilterColumns,
    option_value: Any,
) -> tuple[Any, ...]:
    """Apply `parse_text` to each string in the value of the option `name`."""
    try:
        if isinstance(option_value, str):
            return (parse_text(columns, option_value),)
        if isinstance(option_value, tuple) and not option_value:
            return ()
        if isinstance(option_value, Sequence) and all(
            isinstance(text, str) for text in option_value
        ):
            return tuple(parse_text(columns, text) for text in option_value)
    except ValueError as error:
        raise KnnserveError(f"{format_option(name)}: {error}") from None
    raise KnnserveError(
        f"{format_option(name)}: expected a string or a list of strings, "
        f"found {format_value(option_value)}."
    )


def find_filter_column(
    columns: FilterColumns, name: str, *, features_only: bool = False
) -> FilterColumn:
    """Return the column that `name` matches, exactly or after normalisation.

    Raises ValueError with a user-facing message if there is no unique match, and
    `PrivateColumnError` if `features_only` is set and the column is not a feature.
    """
    column = columns.get(name)
    if column is None:
        names = list(columns)
        matching_indices = find_name_indices(name, names)
        if len(matching_indices) != 1:
            expected = "a numeric, categorical or date feature"
            if features_only:
                names = [other for other in names if columns[other].column_index is not None]
            else:
                expected += ", the target or a metadata column"
            raise ValueError(
                f"expected {expected}, found {format_value(name)}{format_suggestion(name, names)}"
            )
        column = columns[names[matching_indices[0]]]
    if features_only and column.column_index is None:
        raise PrivateColumnError(
            f"expected a feature, found {format_value(column.name)}. This server does not expose "
            "its rows, so filters can name only features."
        )
    return column


def parse_condition(
    columns: FilterColumns, text: str, *, features_only: bool = False
) -> RangeCondition:
    """Parse `text` as COL=VALUE, where the operator may also be ==, !=, <, <=, > or >=.

    Raises ValueError with a user-facing message if `text` is invalid.
    """
    name, operator, value = _split_condition(columns, text)
    column = find_filter_column(columns, name, features_only=features_only)
    first_key = last_key = column.parse_value(value)
    if math.isnan(first_key):
        first_key = last_key = MISSING_KEY
    elif column.column_type == "date":
        last_key = _compute_period_end(value, first_key)
    elif len(value) > MAX_INTENDED_DIGITS and has_float32_precision(first_key):
        # It may be the exact value of a float32, which is compared by its decimal.
        first_key = last_key = column.to_keys(np.array([first_key], np.float64)).item()
    if operator in ("=", "==", "!="):
        return RangeCondition(column.sorted_index, first_key, last_key, is_negated=operator == "!=")
    if column.column_type == "category" or first_key == MISSING_KEY:
        raise ValueError(
            f"expected = or !=, found {format_value(text)}: "
            "ordering operators require a numeric or date column"
        )
    if operator[0] == ">":
        low = first_key if operator == ">=" else math.nextafter(last_key, math.inf)
        return RangeCondition(column.sorted_index, low, _MAX_FLOAT)
    high = last_key if operator == "<=" else math.nextafter(first_key, -math.inf)
    return RangeCondition(column.sorted_index, -_MAX_FLOAT, high)


def _split_condition(columns: FilterColumns, text: str) -> tuple[str, str, str]:
    """Split `text` into a column name, an operator and a value.

    Both the name and the value may contain an operator, so the split is at the last operator
    that follows a column name, or else at the first operator.
    """
    matches = _OPERATOR_PATTERN.finditer(text)
    separator = next(matches, None)
    if separator is None:
        raise ValueError(
            f"expected COL=VALUE, COL>=VALUE or COL<=VALUE, found {format_value(text)}"
        )
    for match in matches:
        if text[: match.start()].strip() in columns:
            separator = match
    return text[: separator.start()].strip(), separator[0], text[separator.end() :].strip()


def _compute_period_end(text: str, start: float) -> float:
    """Return the last timestamp of the day, month or quarter in `text`, which begins at `start`.

    This makes `<=2024-01-31` include that entire day. A value with a time of day returns `start`.
    """
    if _TIME_OF_DAY_PATTERN.search(text) or start % SECONDS_PER_DAY:
        return start
    end = start + SECONDS_PER_DAY
    tokens = re.findall(r"\d+|[a-z]+", text.lower())
    if len(tokens) == 2 or "q" in tokens:
        month_count = 3 if "q" in tokens else 1
        end_month = np.datetime64(int(start), "s").astype("M8[M]") + month_count
        end = float(end_month.astype("M8[s]").astype(np.int64))
    return math.nextafter(end, -math.inf)


def extract_sample_filter_values(
    neighbor_filter: NeighborFilter, samples: Sequence[Any]
) -> FloatArray:
    """Encode the filter's non-feature columns from `samples`, as shape (samples, columns)."""
    filter_values = np.empty((len(samples), len(neighbor_filter.non_feature_columns)))
    for column_index, column in enumerate(neighbor_filter.non_feature_columns):
        for row_index, sample in enumerate(samples):
            if not isinstance(sample, Mapping) or column.name not in sample:
                raise _create_missing_column_error(column, row_index)
            filter_values[row_index, column_index] = _encode_sample_value(
                column, to_json_type(widen_float(sample[column.name]))
            )
    return filter_values


def extract_table_filter_values(neighbor_filter: NeighborFilter, table: Table) -> FloatArray:
    """Encode the filter's non-feature columns from `table`, as shape (rows, columns)."""
    filter_values = np.empty((len(table), len(neighbor_filter.non_feature_columns)))
    for column_index, column in enumerate(neighbor_filter.non_feature_columns):
        matching_indices = find_name_indices(column.name, table.column_names)
        if len(matching_indices) != 1:
            raise _create_missing_column_error(column, None)
        table_column = table.columns[matching_indices[0]]
        if column.column_type == "number":
            numbers = table_column.widen_floats().parse_numbers()
            filter_values[:, column_index] = np.where(np.isinf(numbers), UNMATCHED_KEY, numbers)
        else:
            distinct_values, codes = table_column.factorize_cells()
            keys = np.array([_encode_sample_value(column, value) for value in distinct_values])
            filter_values[:, column_index] = keys[codes]
    return filter_values


def _encode_sample_value(column: FilterColumn, value: Any) -> float:
    """Encode a sample's `value` in `column`. An unparsable value matches no row."""
    if value is None:
        return math.nan
    with suppress(ValueError):
        return column.parse_value(value if isinstance(value, int | float) else str(value))
    return UNMATCHED_KEY


def _create_missing_column_error(column: FilterColumn, row_index: int | None) -> SampleError:
    message = "expected this column once, because the `same` filter compares its value"
    return SampleError([ValidationIssue(row_index, column.name, "missing", message)])
