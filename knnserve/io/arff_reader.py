"""The reader for Weka's ARFF format: attribute declarations, then comma-separated rows."""

import re
from collections.abc import Iterator

from knnserve.errors import TableError
from knnserve.io.options import ReadOptions
from knnserve.io.row_source import RowBlock, RowSource, TextRow
from knnserve.io.text_decoding import BLOCK_CHARACTER_COUNT, LineReader

ARFF_START_PATTERN = re.compile(r"(?:\s*+%.*+)*+\s*+@relation\s", re.IGNORECASE)

_QUOTED_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+" """.strip()
#: Group 1 is the attribute's name. Group 2 is the brace that opens a list of nominal values.
_ATTRIBUTE_PATTERN = re.compile(
    rf"@attribute\s+({_QUOTED_STRING}|[^\s{{]+)\s*(\{{?)", re.IGNORECASE
)
_CELL_PATTERN = re.compile(rf"(?:^|,)\s*({_QUOTED_STRING}|[^,]*)")


def open_arff_source(reader: LineReader, options: ReadOptions) -> RowSource:
    """Parse the ARFF header and return a source of the rows in the @data section."""
    column_names, nominal_columns = [], set[str]()
    reader.seek_line(options.skip)
    while not (line := "".join(reader.read_lines(1))).lstrip().lower().startswith("@data"):
        if not line:
            raise TableError(f"{reader.name}: expected @data in this ARFF file, found none.")
        if attribute := _ATTRIBUTE_PATTERN.match(line.strip()):
            column_names.append(_unquote_string(attribute[1]))
            if attribute[2]:
                nominal_columns.add(column_names[-1])
    header_line_count = reader.line_count

    def iterate_blocks() -> Iterator[RowBlock]:
        reader.seek_line(header_line_count)
        while batch := reader.read_lines(BLOCK_CHARACTER_COUNT):
            numbered_lines = enumerate(map(str.strip, batch), reader.line_count - len(batch) + 1)
            data_lines = {
                number: line for number, line in numbered_lines if line and line[0] != "%"
            }
            rows = [_parse_row(line, reader.name, number) for number, line in data_lines.items()]
            yield RowBlock(rows, list(data_lines), reader.get_progress())

    return RowSource(
        reader.name,
        iterate_blocks,
        "line",
        decimal_separator=".",
        column_names=column_names,
        categorical_columns=nominal_columns,
    )


def _parse_row(line: str, file_name: str, line_number: int) -> TextRow:
    if line[0] == "{":
        raise TableError(
            f"{file_name}, line {line_number}: expected a dense row, found a sparse one. "
            "Convert the ARFF file with Weka's SparseToNonSparse filter."
        )
    return [_unquote_string(cell.strip()) for cell in _CELL_PATTERN.findall(line)]


def _unquote_string(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return re.sub(r"\\([\\'\"%])", r"\1", text[1:-1]) if is_quoted else text
