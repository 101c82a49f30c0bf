"""Multi-row headers in a DataFrame, whose lower header rows were parsed as data."""

import re
from dataclasses import replace

import numpy as np

from knnserve.io.dataframe_parquet_reader import convert_frame_to_table
from knnserve.io.frames import (
    Frame,
    collect_frame,
    get_column_names,
    is_pandas_frame,
    take_frame_rows,
)
from knnserve.io.multirow_header import (
    count_suspect_rows,
    find_header_span,
    make_header_error,
    merge_header_names,
)
from knnserve.io.options import ReadOptions
from knnserve.io.row_source import TextRow
from knnserve.io.table import Table, format_cell
from knnserve.utils.text_normalization import make_default_column_name

_HEAD_ROWS = 300
_PANDAS_UNNAMED_PATTERN = re.compile(r"Unnamed: \d+(_level_\d+)?")


def read_frame(frame: Frame, name: str, options: ReadOptions) -> Table:
    """Wrap `frame`, whose column labels count as the first of `options.header_rows` rows.

    Without `header_rows`, raise TableError if its first rows look like part of the header.
    """
    frame = collect_frame(frame)
    table = convert_frame_to_table(frame, name, options)
    header = _get_label_rows(frame) if table.has_header else []
    if options.header_rows is None:
        _check_first_rows(table, header, options)
        return table
    row_count = max(options.header_rows - len(header), 0)
    header += _get_first_rows(table, row_count)
    names = merge_header_names(header, options.expected_columns)
    data_rows = take_frame_rows(frame, np.arange(row_count, len(frame)))
    body = convert_frame_to_table(data_rows, name, options)
    # The header cells made every column text, so that dtype says nothing about the data.
    columns = [
        replace(column, name=merged or make_default_column_name(index), has_name=bool(merged))
        for index, (column, merged) in enumerate(zip(body.columns, names, strict=True))
    ]
    columns = [
        replace(c, declared_type=None) if row_count and c.declared_type == "text" else c
        for c in columns
    ]
    sentinels = body.sentinels.record_header(header)
    return replace(
        body,
        columns=columns,
        line_numbers=body.line_numbers + row_count,
        has_header=True,
        sentinels=sentinels,
    )


def _get_label_rows(frame: Frame) -> list[TextRow]:
    if not is_pandas_frame(frame):
        return [get_column_names(frame)]
    levels = map(frame.columns.get_level_values, range(frame.columns.nlevels))
    return [
        [_PANDAS_UNNAMED_PATTERN.sub("", format_cell(label)) for label in level] for level in levels
    ]


def _get_first_rows(table: Table, row_count: int) -> list[TextRow]:
    columns = (column.get_first_cells(row_count) for column in table.columns)
    return [list(row) for row in zip(*columns, strict=True)]


def _check_first_rows(table: Table, header: list[TextRow], options: ReadOptions) -> None:
    if not header or not len(table):
        return
    # A header cell would have given its column a text dtype.
    if any(isinstance(c.cells, np.ndarray) and c.get_cell(0) for c in table.columns):
        return
    rows = _get_first_rows(table, _HEAD_ROWS)
    span = find_header_span([header[-1], *rows], options)
    if span and span.start == 0:
        row_count = len(span) - 1
    else:
        row_count = 0 if options.expected_columns else count_suspect_rows(rows, options)
    if row_count:
        raise make_header_error(table.format_location(0), rows[0], len(header) + row_count)
