"""Detection of sentinels: numbers such as -999 that encode a missing value."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from knnserve.errors import TableError, format_option, format_value
from knnserve.io import Table
from knnserve.io.sentinels import Sentinels, parse_numeric_tokens
from knnserve.io.table import format_cell
from knnserve.utils.arrays import FloatArray

#: A single extreme value is an outlier, which training tolerates.
_MIN_OCCURRENCES = 2
#: The number of distinct values that is inspected at each end of a column.
_MAX_CODES_PER_END = 4
#: A column with fewer distinct values may be a designed scale, such as -100, 0, 50.
_MIN_DISTINCT_MEASUREMENTS = 10
_CONVENTIONAL_CODE = re.compile(
    r"-?(9+[6-9](\.9+|\.25)?|7{2,}|8{2,}|3276[78]|65535|214748364[78])|-[789]|-(\d)\3{2,}"
)
_ROUND_NEGATIVE = re.compile(r"-[1-9]00+")


def _is_conventional_code(value: float) -> bool:
    """Return whether `value` is a conventional missing-value code, such as -9, 999 or -32768."""
    return bool(_CONVENTIONAL_CODE.fullmatch(format_cell(value)))


def find_sentinels(values: FloatArray) -> list[float]:
    """Return the repeated code-like extremes of `values` that are isolated from all others."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    allow_round = len(distinct) > _MIN_DISTINCT_MEASUREMENTS
    low_count = _count_leading_codes(distinct, allow_round)
    high_count = _count_leading_codes(distinct[::-1], allow_round)
    # The innermost candidates may be measurements, such as -9 and -8 in a column of -9 to 30.
    start, stop = low_count, len(distinct) - high_count
    if stop - start < 2:
        return []
    while start and not _is_isolated(distinct[start - 1], distinct[start:stop]):
        start -= 1
    while stop < len(distinct) and not _is_isolated(distinct[stop], distinct[start:stop]):
        stop += 1
    indices = [*range(start), *range(stop, len(distinct))]
    return [float(distinct[index]) for index in indices if counts[index] >= _MIN_OCCURRENCES]


def check_sentinels(
    table: Table,
    columns: Mapping[str, FloatArray],
    declared_sentinels: Sentinels,
    reference: Mapping[str, FloatArray] | None = None,
) -> None:
    """Raise TableError if a column has a sentinel that `declared_sentinels` does not allow.

    `columns` has one value for each row of `table`. `reference` has a model's existing values of
    the same columns: they give the expected range, and none of them is a sentinel.
    """
    if table.as_is:
        return
    real_values = parse_numeric_tokens(declared_sentinels.non_missing_tokens)
    sentinels: dict[str, list[float]] = {}
    for name, values in columns.items():
        existing = np.empty(0) if reference is None else reference[name]
        candidates = find_sentinels(np.concatenate([existing, values]))
        codes = [code for code in candidates if code not in real_values and code not in existing]
        if codes:
            sentinels[name] = codes
    if sentinels:
        raise TableError(_format_sentinel_error(table, columns, sentinels))


def clear_sentinel_labels(table: Table, target_index: int) -> Table:
    """Clear the target cells that contain a conventional code passed to the `gap` option.

    Other class labels are read verbatim: `gap=0` must not remove the class 0.
    """
    codes = list(filter(_is_conventional_code, table.sentinels.missing_numbers))
    column = table.columns[target_index]
    if not codes or not (is_code := np.isin(column.parse_numbers(), codes)).any():
        return table
    columns = list(table.columns)
    columns[target_index] = replace(
        column, cells=np.where(is_code, "", column.to_strings()).tolist()
    )
    return replace(table, columns=columns)


def _format_sentinel_error(
    table: Table, columns: Mapping[str, FloatArray], sentinels: Mapping[str, list[float]]
) -> str:
    name, *other_names = sentinels
    values, code = columns[name], sentinels[name][0]
    row_indices = np.flatnonzero(values == code)
    all_codes = sorted(set().union(*sentinels.values()))
    missing_options, valid_options = (
        " ".join(format_option(option, value) for value in all_codes)
        for option in ("gap", "not_gap")
    )
    other_columns = ""
    if other_names:
        names_text = ", ".join(map(format_value, other_names[:5]))
        ellipsis = ", ..." if len(other_names) > 5 else ""
        other_columns = f" (sentinels also occur in {names_text}{ellipsis})"
    return (
        f"{table.format_location(int(row_indices[0]), name)}: {format_value(code)} occurs in "
        f"{len(row_indices):,} rows, far from the other values, and is probably a sentinel for a "
        f"missing value{other_columns}. Pass {missing_options} if it is a missing value, or "
        f"{valid_options} if it is a real value."
    )


def _count_leading_codes(distinct: FloatArray, allow_round: bool) -> int:
    count = 0
    for value in distinct[:_MAX_CODES_PER_END].tolist():
        is_round = allow_round and _ROUND_NEGATIVE.fullmatch(format_cell(value))
        if not (is_round or _is_conventional_code(value)):
            break
        count += 1
    return count


def _is_isolated(code: float, measurements: FloatArray) -> bool:
    """Return whether `code` cannot belong to the sorted distinct `measurements`."""
    minimum, maximum = measurements[0], measurements[-1]
    if code <= -99 and minimum >= 0:
        return True
    if 0 < code < min(100, 2 * maximum):
        return False  # This may be a percentage, an age or a two-digit year.
    if code > 0 and np.mean(measurements % 10 == 9) > 0.5:
        return False  # These are prices such as 199, 349 and 999.
    return bool(max(minimum - code, code - maximum) > maximum - minimum)
