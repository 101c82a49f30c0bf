"""Decoding of CSV bodies without a header, whose columns are the features in order.

Nothing is inferred from the rows, so a row has the same meaning in any batch: the separator is a
comma, the decimal separator is a point, and every record is a sample.
"""

import csv
import io
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

import numpy as np

from knnserve.errors import TableError, format_value
from knnserve.io import Column, Table
from knnserve.io.number_parsing import NumberFormat, is_number
from knnserve.io.text_decoding import BLOCK_CHARACTER_COUNT, LineReader
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.feature import Feature
from knnserve.schema.schema import Schema
from knnserve.schema.vector import list_vector_names
from knnserve.utils.text_normalization import normalize_column_name

_BODY_NAME = "CSV body"
_VALUES_PER_CHUNK = 50_000
_MAX_LISTED_NAMES = 20
#: A quoted "1,234" is rejected, because its comma could be a decimal separator.
_NUMBER_FORMAT = NumberFormat(ambiguous_separators=",")


def read_first_record(body: bytes, encoding: str | None) -> list[str]:
    """Return the cells of the first record of `body`, which are none if it is empty."""
    return next((cells for _, cells in _iterate_records(body, encoding)), [])


def is_header(schema: Schema, cells: list[str]) -> bool:
    """Return whether a first record is a header. Raise TableError if it may also be a sample."""
    feature_keys = {*map(normalize_column_name, schema.names)}
    cell_keys = [*map(normalize_column_name, cells)]
    has_all_names = feature_keys <= {*cell_keys}
    features = dict(enumerate(schema.features))
    name_count = sum(
        key in feature_keys and not _is_plausible_value(features.get(index), cells[index])
        for index, key in enumerate(cell_keys)
    )
    has_sample_length = len(cells) in (len(schema.names), schema.input_width)
    if has_all_names and (name_count > 1 or (name_count and not has_sample_length)):
        return True
    if has_all_names or name_count:
        name = next(cell for cell, key in zip(cells, cell_keys, strict=True) if key in feature_keys)
        raise TableError(
            f"{_BODY_NAME}, line 1: this row could be a header or a sample, because it has the "
            f'feature name {format_value(name)}. Add "; header=absent" or "; header=present" to '
            "the content type."
        )
    return False


def _is_plausible_value(feature: Feature | None, cell: str) -> bool:
    """Return whether `cell`, which equals a feature's name, is also an ordinary value."""
    return is_number(cell) or (
        isinstance(feature, CategoricalFeature) and cell in feature.categories
    )


def stream_headerless_body(schema: Schema, body: bytes, encoding: str | None) -> Iterator[Table]:
    """Yield the rows in chunks, with the features' names. Raise TableError if there are none."""
    if len(schema.names) > 1:  # With one feature, a blank line is a sample with a missing value.
        body = body.rstrip(b"\r\n")
    records = _iterate_records(body, encoding)
    chunk_size = max(1, _VALUES_PER_CHUNK // schema.input_width)
    chunk = [*islice(records, chunk_size)]
    if not chunk:
        raise TableError(f"{_BODY_NAME}: expected at least one row, found none.")
    while chunk:
        rows = [_group_cells(schema, cells, line_number) for line_number, cells in chunk]
        columns = [
            Column(name, cells, _NUMBER_FORMAT)
            for name, cells in zip(schema.names, zip(*rows, strict=True), strict=True)
        ]
        yield Table(_BODY_NAME, columns, np.array([line_number for line_number, _ in chunk]))
        chunk = [*islice(records, chunk_size)]


def _iterate_records(body: bytes, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's last line number and its cells. A blank line has one empty cell."""
    line_reader = LineReader(io.BytesIO(body), _BODY_NAME, encoding, is_request=True)
    lines = chain.from_iterable(iter(partial(line_reader.read_lines, BLOCK_CHARACTER_COUNT), []))
    reader = csv.reader(lines, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield reader.line_num, cells or [""]
    except csv.Error as error:
        raise TableError(f"{_BODY_NAME}, line {reader.line_num}: invalid CSV ({error}).") from None


def _group_cells(schema: Schema, cells: list[str], line_number: int) -> list[str]:
    """Return one cell for each feature. A vector may take one cell for each of its dimensions."""
    if len(cells) == len(schema.names):
        return cells
    if len(cells) == schema.input_width:
        vector_names = list_vector_names(schema.features)
        return [
            f"[{','.join(cells[span])}]" if name in vector_names else cells[span.start]
            for name, span in zip(schema.names, schema.input_slices, strict=True)
        ]
    counts = " or ".join(map(str, sorted({len(schema.names), schema.input_width})))
    names = ", ".join(map(format_value, schema.names[:_MAX_LISTED_NAMES]))
    ellipsis = ", ..." if len(schema.names) > _MAX_LISTED_NAMES else ""
    raise TableError(
        f"{_BODY_NAME}, line {line_number}: expected {counts} comma-separated values, found "
        f"{len(cells)}. Without a header, send only the features, in the order {names}{ellipsis}."
    )
