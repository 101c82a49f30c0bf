"""CSV output: UTF-8, commas and decimal points, with spreadsheet formulas escaped."""

from collections.abc import Iterable, Mapping, Sequence
from operator import is_
from typing import Any, BinaryIO

import numpy as np
import orjson
from numpy.typing import NDArray

from knnserve.batch.output_columns import ScoredTable
from knnserve.io import Column
from knnserve.io.arrow_strings import ArrowStrings, call_arrow_function
from knnserve.io.output_escaping import escape_formula
from knnserve.responses.dictionary_column import DictionaryColumn
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve.utils.text_normalization import WHITESPACE_LEAD_BYTES

_FORMULA_LEAD_BYTES = b"=+-@'" + WHITESPACE_LEAD_BYTES
_SAFE_CELL_PATTERN = r"^([+-][0-9]+(\.[0-9]+)?$| *[\pL\pN])"
_MAX_SMALL_DICTIONARY_SIZE = 100

#: The column names and the encoded data lines.
CsvChunk = tuple[list[str], Any]


def encode_scores_as_csv(scores: ScoredTable) -> CsvChunk:
    decoded_table = scores.decoded_table
    return encode_csv_chunk(
        decoded_table.table.columns,
        decoded_table.numeric_columns,
        scores.output_columns,
        decoded_table.table.raw_lines,
    )


def encode_csv_chunk(
    input_columns: Sequence[Column],
    numbers_by_column: Mapping[int, FloatArray],
    output_columns: Mapping[str, DictionaryColumn | FloatArray],
    raw_lines: ArrowStrings | None = None,
) -> CsvChunk:
    """Encode input and output columns as CSV lines.

    `numbers_by_column` has the parsed values of the numeric input columns, by column index.
    `raw_lines`, the input's own lines, are reused if no cell needs reformatting.
    """
    columns = [
        _format_input_column(column, numbers_by_column.get(index))
        for index, column in enumerate(input_columns)
    ]
    if raw_lines and all(map(is_, columns, (column.cells for column in input_columns))):
        columns = [raw_lines]
    columns += _format_output_columns(output_columns.values())
    lines = ArrowStrings(call_arrow_function("binary_join_element_wise", *columns, ","))
    return [*(column.name for column in input_columns), *output_columns], lines.buffer


def write_csv(chunks: Iterable[CsvChunk], file: BinaryIO) -> None:
    for chunk_index, (names, lines) in enumerate(chunks):
        if not chunk_index:
            file.write(
                _escape_cells(ArrowStrings.from_strings(names)).join_cells(",").encode() + b"\n"
            )
        file.write(lines)


def _format_input_column(column: Column, numbers: FloatArray | None) -> ArrowStrings:
    """Return an input column's cells unchanged, except for escapes and commas in `numbers`."""
    if isinstance(column.cells, np.ndarray):
        return _format_numbers(column.cells)
    texts = ArrowStrings.from_strings(column.to_string_sequence())
    if numbers is None:
        return _escape_cells(texts)
    is_number = np.isfinite(numbers)
    cells = (
        texts
        if is_number.all()
        else texts.transform_masked(~is_number & (texts.byte_lengths > 0), _escape_cells)
    )
    if column.number_format.decimal_separator == ",":
        return cells.transform_masked(
            is_number,
            lambda number_cells: _replace_decimal_commas(number_cells, numbers[is_number]),
        )
    if not texts.has_any_byte(b",\r\n"):
        return cells
    is_number &= texts.match_any_byte(b",\r\n")
    return cells.transform_masked(is_number, lambda _: _format_numbers(numbers[is_number]))


def _replace_decimal_commas(texts: ArrowStrings, numbers: FloatArray) -> ArrowStrings:
    """Replace each decimal comma with a point, and reformat numbers that have other symbols."""
    cells = texts.replace_byte(b",", b".")
    data = np.frombuffer(texts.buffer, np.uint8)
    # The range from "," to "9" has the minus sign and the digits, and also "." and "/".
    if (data - np.uint8(ord(",")) <= ord("9") - ord(",")).all() and not texts.has_any_byte(b"./"):
        return cells
    needs_formatting = texts.match_regex("[^0-9,-]")
    return cells.transform_masked(
        needs_formatting, lambda _: _format_numbers(numbers[needs_formatting])
    )


def _format_output_columns(columns: Iterable[DictionaryColumn | FloatArray]) -> list[ArrowStrings]:
    """Return the cells that end each line, including the line break.

    The cost of joining is proportional to the cell count, so a constant column is appended to the
    cells of the preceding one.
    """
    cells, suffix = list[ArrowStrings](), "\n"
    for index, column in reversed(list(enumerate(columns))):
        dictionary, codes = _format_dictionary(column)
        if index and codes is not None and len(codes) and (codes == codes[0]).all():
            suffix = f",{dictionary[int(codes[0])]}{suffix}"
            continue
        dictionary = (
            dictionary.apply_function("binary_join_element_wise", "", suffix)
            if suffix
            else dictionary
        )
        cells.append(dictionary if codes is None else dictionary.take(codes))
        suffix = ""
    return cells[::-1]


def _format_dictionary(
    column: DictionaryColumn | FloatArray,
) -> tuple[ArrowStrings, IntArray | None]:
    """Return the formatted dictionary and each row's code, or one cell per row and None."""
    if not isinstance(column, DictionaryColumn):
        return _format_numbers(column), None
    is_large = (
        len(column.dictionary) > _MAX_SMALL_DICTIONARY_SIZE and type(column.dictionary[0]) is int
    )
    if is_large and (dictionary := np.array(column.dictionary)).dtype.kind == "i":
        cells = _format_numbers(dictionary[column.codes])
        return cells.transform_masked(
            column.codes < 0, lambda null: ArrowStrings.from_strings([""] * len(null))
        ), None
    value_texts = [
        str(value).lower() if isinstance(value, bool) else str(value) for value in column.dictionary
    ]
    return _escape_cells(ArrowStrings.from_strings(["", *value_texts])), column.codes + 1


def _format_numbers(numbers: NDArray[Any]) -> ArrowStrings:
    """Return the shortest text that round-trips each number, or an empty cell for NaN."""
    if not len(numbers):
        return ArrowStrings.from_strings([])
    text = orjson.dumps(np.ascontiguousarray(numbers), option=orjson.OPT_SERIALIZE_NUMPY)
    commas = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(","))
    starts, stops = np.append(1, commas + 1), np.append(commas, len(text) - 1)
    stops = np.where(np.isfinite(numbers), stops, starts)
    cells = ArrowStrings.from_spans(text, np.column_stack([starts, stops]))
    is_infinite = np.isinf(numbers)
    return cells.transform_masked(
        is_infinite,
        lambda _: _escape_cells(ArrowStrings.from_strings(list(map(str, numbers[is_infinite])))),
    )


def _escape_cells(texts: ArrowStrings) -> ArrowStrings:
    """Escape spreadsheet formulas, and quote the cells that CSV requires to be quoted."""
    if (may_be_formula := texts.match_first_byte(_FORMULA_LEAD_BYTES)).any():
        may_be_formula &= ~texts.match_regex(_SAFE_CELL_PATTERN)
        texts = texts.transform_masked(
            may_be_formula, lambda cells: cells.map_cells(escape_formula)
        )
    if texts.has_any_byte(b',"\r\n'):
        texts = texts.transform_masked(texts.match_any_byte(b',"\r\n'), _quote_cells)
    return texts


def _quote_cells(texts: ArrowStrings) -> ArrowStrings:
    if texts.has_any_byte(b'"'):
        texts = texts.apply_function("replace_substring", pattern='"', replacement='""')
    return ArrowStrings(call_arrow_function("binary_join_element_wise", '"', texts, '"', ""))
