"""Decoding of numeric columns that contain sentinels: fitted in training, reapplied later."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from knnserve.errors import format_value
from knnserve.io.number_parsing import UNPARSABLE
from knnserve.io.sentinels import (
    SENTINEL_CHARACTERS,
    Sentinels,
    SentinelType,
    impute_below_limit,
    parse_numeric_tokens,
)
from knnserve.io.table import Column, Table
from knnserve.utils.arrays import BoolArray, FloatArray

_SAMPLE_CELL_COUNT = 200
#: A target with at most this many distinct integers is treated as class labels.
_MAX_CLASS_COUNT = 30
_MESSAGE_TEMPLATES: dict[SentinelType, str] = {
    "gap": "{cell} was read as a missing value",
    "below_limit": "{cell} was read as {imputed_value:g}, half the minimum value in training",
    "less_than": '"<x" was read as half of x',
    "more_than": '">x" was read as x',
    "duration": "durations were read as seconds",
}


@dataclass(frozen=True)
class _DecodedColumn:
    """A column with all sentinels decoded except "below_limit", which needs an imputed value."""

    values: FloatArray
    #: The row mask of each sentinel type that occurs.
    masks: dict[SentinelType, BoolArray]
    #: The cells that were written as numbers, with NaN for each sentinel.
    literal_values: FloatArray

    @property
    def min_literal_value(self) -> float:
        is_finite = np.isfinite(self.literal_values)
        return float(self.literal_values.min(initial=UNPARSABLE, where=is_finite))


def _decode_sentinels(column: Column, sentinels: Sentinels) -> _DecodedColumn:
    numbers = column.parse_numbers()
    candidate_mask = np.isinf(numbers)
    if sentinels.has_declared_tokens:
        # A declared token may parse as a number, such as -999, or as missing, such as NA.
        tokens = [*sentinels.missing_tokens, *sentinels.below_limit_tokens]
        token_values = column.number_format.parse_cells(tokens)
        candidate_mask |= np.isin(numbers, parse_numeric_tokens(tokens))
        candidate_mask |= np.isin(numbers, token_values)
        candidate_mask |= np.isnan(numbers) & np.isnan(token_values).any()
    indices = np.flatnonzero(candidate_mask)
    if not len(indices):
        return _DecodedColumn(numbers, {}, numbers)
    distinct_cells, codes = column.take_rows(indices).factorize_cells()
    parsed = [sentinels.parse_cell(cell, column.number_format) for cell in distinct_cells]
    values = numbers.copy()
    masks: dict[SentinelType, BoolArray] = {}
    for sentinel_type in filter(None, dict.fromkeys(cell_type for cell_type, _ in parsed)):
        has_type = np.array([cell_type == sentinel_type for cell_type, _ in parsed])[codes]
        row_indices = indices[has_type]
        masks[sentinel_type] = np.zeros(len(numbers), dtype=bool)
        masks[sentinel_type][row_indices] = True
        values[row_indices] = np.array([value for _, value in parsed])[codes[has_type]]
        numbers[row_indices] = np.nan
    return _DecodedColumn(values, masks, numbers)


def decode_numeric_column(
    column: Column, name: str, sentinels: Sentinels, training_minimum: float | None = None
) -> tuple[FloatArray, list[str]]:
    """Decode `column` for the trained feature or target `name`; return values and messages.

    If training imputed no value for tokens such as `<LOD`, it is derived from
    `training_minimum`, or else from the minimum of `column`.
    """
    decoded = _decode_sentinels(column, sentinels)
    if not decoded.masks:
        return decoded.values, []
    if "duration" in decoded.masks and name not in sentinels.duration_columns:
        decoded.values[decoded.masks.pop("duration")] = UNPARSABLE
    minimum = decoded.min_literal_value if training_minimum is None else training_minimum
    imputed_value = sentinels.below_limit_values.get(name, impute_below_limit(minimum))
    return _fill_below_limit(decoded, imputed_value), _format_messages(
        column, decoded, imputed_value
    )


def fit_sentinels(
    table: Table, *, excluded_indices: Collection[int | None], target_index: int | None
) -> Table:
    """Convert each column that has only numbers and sentinels to a numeric array.

    The columns in `excluded_indices` are unchanged, and so is the one at `target_index` if it
    looks like class labels, such as 1, 2 and ">2". The result's `sentinels` record what is needed
    to decode later tables identically.
    """
    columns, messages = list(table.columns), list(table.messages)
    imputed_values: dict[str, float] = {}
    duration_columns = []
    for index, column in enumerate(table.columns):
        if index in excluded_indices or not _can_have_sentinels(column, table.sentinels):
            continue
        decoded = _decode_sentinels(column, table.sentinels)
        literals = decoded.literal_values[np.isfinite(decoded.literal_values)]
        has_durations = "duration" in decoded.masks
        # Without numbers, "<18" and ">65" are categories. Among numbers, "1:30" may be a ratio.
        if not decoded.masks or has_durations == bool(len(literals)):
            continue
        if index == target_index and not has_durations and _is_class_like(literals):
            continue
        imputed_value = impute_below_limit(decoded.min_literal_value)
        values = _fill_below_limit(decoded, imputed_value)
        if "below_limit" in decoded.masks and not has_durations:
            table.check_numbers(column, values)
            imputed_values[column.name] = imputed_value
        if not np.isinf(values).any() and (has_durations or not _has_leading_zeros(column)):
            columns[index] = Column(column.name, values, has_name=column.has_name)
            messages += _format_messages(column, decoded, imputed_value)
            if has_durations:
                duration_columns.append(column.name)
    sentinels = replace(
        table.sentinels, below_limit_values=imputed_values, duration_columns=tuple(duration_columns)
    )
    return replace(table, columns=columns, messages=messages, sentinels=sentinels)


def _is_class_like(values: FloatArray) -> bool:
    return not (values % 1).any() and len(np.unique(values)) <= _MAX_CLASS_COUNT


def _can_have_sentinels(column: Column, sentinels: Sentinels) -> bool:
    """Apply a cheap pre-check, which avoids parsing most columns twice."""
    if column.declared_type in ("category", "date"):
        return False
    head = _decode_sentinels(
        replace(column, cells=column.get_first_cells(_SAMPLE_CELL_COUNT)), sentinels
    )
    if np.isinf(head.values).any() and not np.isfinite(head.values).any() and not head.masks:
        return False
    return sentinels.has_declared_tokens or column.has_any_substring(SENTINEL_CHARACTERS)


def _has_leading_zeros(column: Column) -> bool:
    """Return whether the first cells include one such as "007", which indicates identifiers."""
    return any(
        cell[:1] == "0" and cell[1:2].isdigit()
        for cell in column.get_first_cells(_SAMPLE_CELL_COUNT)
    )


def _fill_below_limit(decoded: _DecodedColumn, imputed_value: float) -> FloatArray:
    mask = decoded.masks.get("below_limit")
    return decoded.values if mask is None else np.where(mask, imputed_value, decoded.values)


def _format_messages(column: Column, decoded: _DecodedColumn, imputed_value: float) -> list[str]:
    """Return one message that says how the sentinels in `column` were decoded, or none."""
    clauses = [
        _MESSAGE_TEMPLATES[sentinel_type].format(
            cell=format_value(column.get_cell(int(mask.argmax())).strip()),
            imputed_value=imputed_value,
        )
        for sentinel_type, mask in sorted(decoded.masks.items())
    ]
    return [f"In column {format_value(column.name)}, {'; '.join(clauses)}."] if clauses else []
