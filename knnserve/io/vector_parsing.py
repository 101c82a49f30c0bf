"""Parsing and detection of vector columns, whose cells are equally long lists of numbers.

A text cell may be a JSON array, a printed tuple or NumPy array, or numbers separated by
semicolons, which is how the JSON reader formats an array.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from knnserve.errors import TableError, TooLargeError, format_value
from knnserve.io.arrow_strings import ArrowStrings, call_arrow_function, to_numpy
from knnserve.io.options import MAX_MAGNITUDE, check_table_size
from knnserve.io.table import Column, Table
from knnserve.io.vector_cells import VectorCells
from knnserve.utils.arrays import FloatArray
from knnserve.utils.parallel import map_chunks
from knnserve.utils.text_normalization import MISSING_TOKENS, format_count

MAX_DIMENSION_COUNT = 4096

#: Detection reads this many cells, of which this fraction must be lists of one length.
_SAMPLE_SIZE, _MIN_VECTOR_FRACTION = 100, 0.9
#: The time to parse one number, in multiply-adds, and its memory, in array elements.
_PARSING_COST, _PARSING_MEMORY_FACTOR = 500, 8
_NUMBER_TYPES = frozenset({int, float})
#: How NumPy 2 prints a scalar in a list, such as `np.float32(0.5)`.
_NUMPY_SCALAR = re.compile(r"np\.(?:float|int)\d\d\(([^()]*+)\)")
_TRUNCATED_ARRAY = re.compile(r"\[[-+\d\s.e]{1,200}\s\.\.\.\s[-+\d\s.e]{1,200}\]")
_TRUNCATION_MESSAGE = (
    'an array that NumPy truncated with "..." when the file was written, so most of its numbers '
    "are lost. Write the table as Parquet, or convert each array with tolist() before to_csv"
)


class VectorError(ValueError):
    """A value is not a valid vector. The message describes what was found instead."""


def check_vector(value: object, dimension_count: int) -> list[float]:
    """Return `value` if it is a list of `dimension_count` finite numbers, or raise VectorError."""
    if not isinstance(value, list):
        raise VectorError(format_value(value))
    if len(value) != dimension_count:
        raise VectorError(f"an array of {format_count(len(value), 'value')}")
    for index, number in enumerate(value):
        if not _is_number(number) or not -MAX_MAGNITUDE <= number <= MAX_MAGNITUDE:
            is_too_large = _is_number(number) and MAX_MAGNITUDE < abs(number) < np.inf
            reason = f", whose absolute value exceeds {MAX_MAGNITUDE:g}" if is_too_large else ""
            raise VectorError(f"{format_value(number)} at index {index}{reason}")
    return value


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def split_vector_cell(cell: str) -> list[Any]:
    """Return the elements of a text cell, or raise VectorError if it is not a list.

    An element that is not a number is returned as it is, for `check_vector` to report.
    """
    text = cell.strip()
    if text.startswith("(") and text.endswith(")"):
        text = f"[{text[1:-1]}]"
    elif ";" in text and "," in text:  # The commas may be decimal separators.
        raise VectorError(format_value(cell))
    elif not text.startswith("["):
        text = f"[{text.replace(';', ',')}]"
    with suppress(orjson.JSONDecodeError):
        elements: list[Any] = orjson.loads(text)
        return elements
    if _TRUNCATED_ARRAY.fullmatch(text):
        raise VectorError(_TRUNCATION_MESSAGE)
    content = _NUMPY_SCALAR.sub(r"\1", text[1:-1])
    tokens = [*map(str.strip, content.split(","))] if "," in content else content.split()
    elements = [*map(_parse_element, tokens)]
    if not text.endswith("]") or float not in map(type, elements):
        raise VectorError(format_value(cell))
    return elements


def _parse_element(token: str) -> float | str:
    try:
        return token if "_" in token else float(token)
    except ValueError:
        return token


def parse_vectors(column: Column, dimension_count: int) -> FloatArray:
    """Return the cells with shape (rows, dimension_count).

    The row of a missing cell is NaN. The row of a cell that `check_vector` rejects is infinite.
    """
    cells = column.to_string_sequence()
    if isinstance(cells, VectorCells) and cells.matrix.shape[1] == dimension_count:
        vectors, null_mask = cells.matrix.astype(np.float64), cells.null_mask
    else:
        vectors = np.full((len(cells), dimension_count), np.nan)
        null_mask = np.zeros(len(cells), bool)
        if isinstance(cells, ArrowStrings):
            map_chunks(
                lambda chunk: _parse_regular_cells(cells[chunk], vectors[chunk]),
                len(cells),
                cost_per_row=_PARSING_COST * dimension_count,
                elements_per_row=_PARSING_MEMORY_FACTOR * dimension_count,
            )
        for row in np.flatnonzero(np.isnan(vectors).any(axis=1)).tolist():
            if (cell := cells[row]).strip() in MISSING_TOKENS:
                null_mask[row] = True
                continue
            with suppress(VectorError):
                elements = split_vector_cell(cell)
                if len(elements) == dimension_count and {*map(type, elements)} <= _NUMBER_TYPES:
                    vectors[row] = elements
    is_valid = (vectors.min(axis=1) >= -MAX_MAGNITUDE) & (vectors.max(axis=1) <= MAX_MAGNITUDE)
    vectors[~is_valid] = np.inf
    vectors[null_mask] = np.nan
    return vectors


def _parse_regular_cells(cells: ArrowStrings, vectors: FloatArray) -> None:
    """Parse JSON arrays, or else numbers between semicolons, into `vectors`.

    A row keeps at least one NaN if its cell has another form or length.
    """
    if cells.has_any_byte(b",["):
        is_regular = cells.match_first_byte(b"[") & cells.match_last_byte(b"]")
        cells = cells.transform_masked(is_regular, _strip_brackets)
        lists = call_arrow_function("split_pattern", cells, pattern=",")
    else:
        is_regular = np.ones(len(cells), bool)
        lists = call_arrow_function("split_pattern", cells, pattern=";")
    is_regular &= to_numpy(lists.value_lengths()) == vectors.shape[1]
    if not is_regular.all():
        lists = call_arrow_function("filter", lists, is_regular)
    elements = ArrowStrings(lists.flatten())
    if elements.has_any_byte(b" "):
        elements = elements.apply_function("ascii_ltrim", characters=" ")
    numbers = elements.parse_floats(np.ones(len(elements), bool))
    vectors[is_regular] = numbers.reshape(-1, vectors.shape[1])


def _strip_brackets(cells: ArrowStrings) -> ArrowStrings:
    return cells.apply_function("utf8_slice_codeunits", start=1, stop=-1)


def format_json_arrays(column: Column) -> Column:
    """Return a column of a JSON file with its arrays in JSON syntax, instead of with semicolons."""
    if column.declared_type != "list":
        return column
    cells = ArrowStrings.from_strings(column.to_string_sequence())
    arrays = ArrowStrings(
        call_arrow_function(
            "binary_join_element_wise", "[", cells.replace_byte(b";", b","), "]", ""
        )
    )
    is_array = cells.match_regex(";")
    return Column(
        column.name, ArrowStrings(call_arrow_function("if_else", is_array, arrays, cells))
    )


def describe_vector_error(value: object, dimension_count: int, *, is_cell: bool = False) -> str:
    """Describe a rejected value or text cell, as the text that follows "found" in a message."""
    try:
        check_vector(split_vector_cell(str(value)) if is_cell else value, dimension_count)
    except VectorError as error:
        return str(error)
    return format_value(value)


def parse_vector_column(
    table: Table, column: Column, *, is_declared: bool = False
) -> FloatArray | None:
    """Detect and parse a vector column of a training table.

    Parameters
    ----------
    table : Table
    column : Column
    is_declared : bool
        Whether the user declared the column a vector, so that detection is skipped.

    Returns
    -------
    ndarray of shape (rows, dimensions) or None
        The row of a missing cell is NaN. None if the column is not a vector column.

    Raises
    ------
    TableError
        If a vector column has an invalid cell.
    TooLargeError
        If it has more than `MAX_DIMENSION_COUNT` dimensions, or too many values in total.
    """
    if isinstance(column.cells, np.ndarray) and not is_declared:
        return None
    sample = _sample_present_cells(column, len(table))
    location = f"{table.name}, column {format_value(column.name)}"
    if sum(bool(_TRUNCATED_ARRAY.fullmatch(cell)) for cell in sample) > len(sample) / 2:
        raise TableError(f"{location}: expected an array of numbers, found {_TRUNCATION_MESSAGE}.")
    # Without brackets, only a JSON file shows that a cell is an array.
    has_arrays = column.declared_type == "list" or any(cell[0] == "[" for cell in sample)
    if not (has_arrays or is_declared):
        return None
    lists = [elements for cell in sample if (elements := _split_numeric_cell(cell))]
    lengths = Counter(map(len, lists))
    dimension_count = max(lengths, key=lengths.__getitem__, default=0)
    is_uniform = lengths[dimension_count] >= _MIN_VECTOR_FRACTION * len(sample)
    if not is_declared and not (is_uniform and dimension_count > 1):
        return None
    if not dimension_count:
        actual = format_value(sample[0]) if sample else "only missing values"
        raise TableError(f"{location}: expected arrays of numbers, found {actual}.")
    _check_vector_size(location, len(table), dimension_count)

    vectors = parse_vectors(column, dimension_count)
    vectors[list(table.row_errors)] = np.nan
    invalid_rows = np.flatnonzero(np.isinf(vectors[:, 0]))
    if not len(invalid_rows):
        return vectors
    if not is_declared and all({*map(type, elements)} == {int} for elements in lists):
        return None  # Lists of ids may have equal lengths by chance.
    row = int(invalid_rows[0])
    actual = describe_vector_error(column.get_cell(row), dimension_count, is_cell=True)
    suffix = f" The column has {len(invalid_rows) - 1:,} more." if len(invalid_rows) > 1 else ""
    raise TableError(
        f"{table.format_location(row, column.name)}: expected an array of "
        f"{format_count(dimension_count, 'finite number')}, found {actual}.{suffix}"
    )


def _check_vector_size(location: str, row_count: int, dimension_count: int) -> None:
    if dimension_count > MAX_DIMENSION_COUNT:
        raise TooLargeError(
            f"{location}: expected arrays of at most {MAX_DIMENSION_COUNT:,} numbers, "
            f"found {dimension_count:,}. Reduce the dimensions, for example with PCA."
        )
    check_table_size(location, row_count, dimension_count)


def _sample_present_cells(column: Column, row_count: int) -> Sequence[str]:
    """Return the first `_SAMPLE_SIZE` cells that are not missing."""
    count = _SAMPLE_SIZE
    while True:
        cells = map(str.strip, column.get_first_cells(count))
        present_cells = [cell for cell in cells if cell not in MISSING_TOKENS]
        if len(present_cells) >= _SAMPLE_SIZE // 2 or count >= row_count:
            return present_cells[:_SAMPLE_SIZE]
        count *= 4


def _split_numeric_cell(cell: str) -> list[Any] | None:
    """Return the elements of `cell` if it is a list of numbers and nulls, and else None."""
    with suppress(VectorError):
        elements = split_vector_cell(cell)
        if {*map(type, elements)} - {type(None)} in ({int}, {float}, _NUMBER_TYPES):
            return elements
    return None
