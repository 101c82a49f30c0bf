"""The Arrow fast path for splitting large chunks of regular delimited text.

Python's `csv` module defines the result. If Arrow might split a chunk differently, or a row is
irregular, the fast path returns None and the caller falls back to `csv`.
"""

import csv
import io

import numpy as np

from knnserve.io.arrow_strings import ArrowStrings, call_arrow_function, to_numpy
from knnserve.io.options import MAX_COLUMNS, WHITESPACE_SEPARATOR
from knnserve.io.row_source import ColumnarRows
from knnserve.utils.arrays import IntArray
from knnserve.utils.text_normalization import WHITESPACE_LEAD_BYTES

_NON_WHITESPACE_LEAD_BYTES = bytes(set(range(256)) - set(WHITESPACE_LEAD_BYTES))
#: In a wider chunk, the Arrow calls for each column are slower than a loop over its cells.
_MAX_COLUMNS_PER_LINE = 2


def split_csv_with_arrow(
    data: bytes, line_count: int, *, separator: str
) -> tuple[ColumnarRows, IntArray] | None:
    """Return the rows of `data` and the 0-based line on which each starts, or None to fall back."""
    if separator == WHITESPACE_SEPARATOR or not separator.isascii():
        return None
    max_column_count = min(MAX_COLUMNS, _MAX_COLUMNS_PER_LINE * line_count)
    if not (columns := _parse_columns(data, separator, max_column_count)):
        return None
    has_quotes, has_spaces = b'"' in data, b" " in data
    is_padded = False
    for index, column in enumerate(columns):
        if has_spaces and column.has_any_byte(b" ") and column.match_first_byte(b" ").any():
            if has_quotes:
                return None  # Leading spaces are padding only outside quotes.
            columns[index] = column.apply_function("ascii_ltrim", characters=" ")
            is_padded = True
        if has_quotes and column.byte_lengths.max() >= csv.field_size_limit():
            return None
    if _has_empty_row(columns):
        return None
    lines_per_row = np.ones(len(columns[0]), np.int64)
    if multiline_columns := [
        column for column in columns if has_quotes and column.has_any_byte(b"\n")
    ]:
        if not _has_valid_quoting(data, separator):
            return None
        lines_per_row += sum(
            to_numpy(call_arrow_function("count_substring", column, pattern="\n"))
            for column in multiline_columns
        )
    if lines_per_row.sum() != line_count:
        return None
    raw_lines = None if has_quotes or is_padded or separator != "," else _split_lines(data)
    return ColumnarRows(columns, raw_lines), np.cumsum(lines_per_row) - lines_per_row


def _split_lines(data: bytes) -> ArrowStrings:
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    return ArrowStrings.from_spans(data, np.column_stack([np.append(0, ends[:-1] + 1), ends]))


def _parse_columns(data: bytes, separator: str, max_column_count: int) -> list[ArrowStrings]:
    """Parse `data` into string columns. Return [] if it is invalid, ragged or too wide."""
    import pyarrow as arrow
    from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

    try:
        first_row = next(csv.reader(map(bytes.decode, io.BytesIO(data)), delimiter=separator))
    except csv.Error:
        return []
    if not 0 < len(first_row) <= max_column_count:
        return []
    names = list(map(str, range(len(first_row))))
    types = dict.fromkeys(names, arrow.large_string())
    try:
        table = read_csv(
            arrow.BufferReader(data),
            ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            ParseOptions(delimiter=separator, newlines_in_values=True, ignore_empty_lines=False),
            ConvertOptions(check_utf8=False, column_types=types),
        )
    except arrow.ArrowInvalid:
        return []
    arrays = (c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns)
    return list(map(ArrowStrings, arrays)) if len(table) else []


def _has_empty_row(columns: list[ArrowStrings]) -> bool:
    """Return whether any row has only whitespace. Each cell's first byte rules out most rows."""
    candidate_mask = np.ones(len(columns[0]), bool)
    for column in columns:
        candidate_mask &= ~column.match_first_byte(_NON_WHITESPACE_LEAD_BYTES)
        if not candidate_mask.any():
            return False
    rows = zip(*(column.take(np.flatnonzero(candidate_mask)) for column in columns), strict=True)
    return not all("".join(row).strip() for row in rows)


def _has_valid_quoting(data: bytes, separator: str) -> bool:
    """Return whether every cell that starts with a quote also ends with one."""
    delimiter = rf"\x{ord(separator):02x}"
    cell = rf'(?:"(?:[^"]|"")*"|[^"\n{delimiter}][^\n{delimiter}]*|)'
    text = ArrowStrings.from_offsets(data, np.array([0, len(data)]))
    return bool(text.match_regex(rf"^(?:{cell}[\n{delimiter}])*$")[0])
