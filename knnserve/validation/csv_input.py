"""Decoding of DataFrames and CSV request bodies into validated values."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

import numpy as np

from knnserve.errors import MAX_VALIDATION_ISSUES, SampleError, TooLargeError
from knnserve.io import Frame, ReadOptions, Table, convert_frame_to_table, stream_table
from knnserve.schema.schema import Schema
from knnserve.utils.arrays import FloatArray
from knnserve.validation.column_alignment import build_read_options
from knnserve.validation.csv_fast_path import decode_single_row
from knnserve.validation.json_input import RejectedSamples
from knnserve.validation.table_input import decode_table

#: Blank lines take time to parse but are not samples, so the line count is limited too.
_MAX_LINES_PER_ROW = 4


def decode_dataframe(schema: Schema, frame: Frame) -> FloatArray:
    """Return the validated values of `frame`, with shape (samples, schema.width)."""
    decoded_table = decode_table(schema, convert_frame_to_table(frame))
    if not decoded_table.accepted_mask.all():
        raise SampleError(decoded_table.iterate_issues())
    return decoded_table.values


def stream_csv_body(schema: Schema, body: bytes, encoding: str | None) -> Iterator[Table]:
    """Read a request body. Responses are matched by row index, so no row is dropped."""
    options = ReadOptions(encoding=encoding, keep_all_rows=True)
    return stream_table(body, build_read_options(schema, options))


def stream_limited_csv_body(
    schema: Schema, body: bytes, encoding: str | None, max_rows: int
) -> Iterator[Table]:
    """Read a request body, and raise TooLargeError as soon as it exceeds `max_rows`."""
    if max(body.count(b"\n"), body.count(b"\r")) > _MAX_LINES_PER_ROW * max_rows + 1000:
        raise _create_row_limit_error(max_rows)
    yield from limit_row_count(stream_csv_body(schema, body, encoding), max_rows)


def limit_row_count(chunks: Iterable[Table], max_rows: int) -> Iterator[Table]:
    """Yield `chunks`, and raise TooLargeError as soon as they exceed `max_rows` in total."""
    row_count = 0
    for table in chunks:
        row_count += len(table)
        if row_count > max_rows:
            raise _create_row_limit_error(max_rows)
        yield table


def _create_row_limit_error(max_rows: int) -> TooLargeError:
    return TooLargeError(f"expected at most {max_rows:,} rows. Send them in smaller batches.")


def decode_csv(
    schema: Schema,
    body: bytes,
    *,
    max_rows: int,
    encoding: str | None = None,
    rejected: RejectedSamples | None = None,
    single_row_only: bool = False,
) -> tuple[FloatArray, int]:
    """Return the validated values of a CSV body, and the number of title rows above its header.

    Decoding stops at the first chunk with an invalid row, unless `rejected` is given, in which case
    invalid rows are recorded there and excluded. With `single_row_only`, a body that needs the
    table reader raises TooLargeError.
    """
    if (encoding or "utf-8") == "utf-8" and (values := decode_single_row(schema, body)) is not None:
        return values, 0
    if single_row_only:
        raise TooLargeError("expected a CSV body of one header and one unquoted row, found more.")
    chunks = stream_limited_csv_body(schema, body, encoding, max_rows)
    return decode_csv_chunks(schema, chunks, rejected)


def decode_csv_chunks(
    schema: Schema, chunks: Iterable[Table], rejected: RejectedSamples | None = None
) -> tuple[FloatArray, int]:
    """Return the same as `decode_csv`, for a body that has been split into `chunks`."""
    slices, first_row, skipped_row_count = [], 0, 0
    for table in chunks:
        try:
            decoded_table = decode_table(schema, table)
        except SampleError as error:
            raise SampleError(error.problems, len(table)) from None
        if not decoded_table.accepted_mask.all():
            lines = table.line_numbers
            issues = (
                replace(
                    issue,
                    message=f"line {lines[(issue.row or 0) - first_row]}: {issue.message}",
                )
                for issue in decoded_table.iterate_issues(first_row, MAX_VALIDATION_ISSUES)
            )
            if rejected is None:
                raise SampleError(issues, first_row + len(table))
            for row, row_issues in groupby(issues, attrgetter("row")):
                rejected.add_issues(row, row_issues)
        first_row += len(table)
        skipped_row_count += table.skipped_row_count
        slices.append(decoded_table.values[decoded_table.accepted_mask])
    return np.concatenate(slices), skipped_row_count
