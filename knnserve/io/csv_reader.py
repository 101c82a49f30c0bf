"""The reader for delimited text: separator detection and splitting into rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, takewhile

from knnserve.errors import TableError
from knnserve.io.csv_arrow import split_csv_with_arrow
from knnserve.io.number_parsing import is_number
from knnserve.io.options import MAX_LINE_LENGTH, WHITESPACE_SEPARATOR, ReadOptions
from knnserve.io.row_source import RowBlock, RowSource, TextRow
from knnserve.io.text_decoding import BLOCK_CHARACTER_COUNT, LineReader
from knnserve.utils.text_normalization import normalize_column_name

#: The separator for a table of one column. Texts do not contain this control character.
_UNIT_SEPARATOR = "\x1f"
#: Matches Excel's separator declaration, a first line such as "sep=;".
_SEPARATOR_LINE_PATTERN = re.compile(r'"?sep=(.)"?[,;\t ]*\n?', re.IGNORECASE)
#: Matches a cell that appears to contain a separator still.
_UNSPLIT_CELL_PATTERN = re.compile(r"[,;\t|]|^\d+ -?\d+$|\d  +-?\d")
#: Matches a quoted cell between any separators, or one that continues past the end of the text.
_QUOTED_CELL_PATTERN = re.compile(r'(?<![^,;\t| \n])"[^"]*+(?:""[^"]*+)*+(?:"(?![^,;\t| \n])|\Z)')
#: Matches a cell that is an unquoted array of numbers, whose commas and spaces separate no cells.
_ARRAY_CELL_PATTERN = re.compile(r"(?<![^,;\t|\n])\[[-+\d.eE, nNaif]++\](?![^,;\t|\n])")


def open_csv_source(reader: LineReader, options: ReadOptions) -> RowSource:
    """Detect the separator, unless `options` sets it, and return a source of the rows."""
    first_lines, declared_separator = _read_first_lines(reader, options.skip)
    separator = (
        options.delimiter
        or declared_separator
        or _find_header_separator(first_lines, options.text_columns)
        or detect_separator(first_lines)
    )

    def iterate_blocks() -> Iterator[RowBlock]:
        lines, _ = _read_first_lines(reader, options.skip)
        head = [(reader.line_count - len(lines) + 1, lines)] if lines else []
        chunks = reader.iterate_chunks(
            partial(split_csv_with_arrow, separator=separator), balance_quotes=True
        )
        # Blank lines at the end of a single text column are not rows, so they are held back.
        blank_blocks: list[RowBlock] = []
        for first_line, chunk in chain(head, chunks):
            blank_count = 0
            if isinstance(chunk, list):
                rows, line_numbers = _split_rows(chunk, first_line, reader, separator)
                block = RowBlock(rows, line_numbers, reader.get_progress())
                if separator == _UNIT_SEPARATOR:
                    blank_count = _count_trailing_blank_rows(chunk, line_numbers[-1] - first_line)
            else:
                columnar_rows, line_offsets = chunk
                block = RowBlock(columnar_rows, first_line + line_offsets, reader.get_progress())
            if blank_count < len(block.line_numbers):
                yield from blank_blocks
                blank_blocks.clear()
                yield block[:-blank_count] if blank_count else block
            if blank_count:
                blank_blocks.append(block[-blank_count:])

    return RowSource(reader.name, iterate_blocks, "line", separator, is_request=reader.is_request)


def _count_trailing_blank_rows(lines: list[str], last_row_index: int) -> int:
    """Count the blank lines that end `lines`, whose last row starts at `lines[last_row_index]`."""
    if last_row_index != len(lines) - 1:
        return 0  # They are inside a quoted cell.
    return len([*takewhile(str.isspace, reversed(lines))])


def _read_first_lines(reader: LineReader, skip_count: int) -> tuple[list[str], str | None]:
    """Return the first non-blank batch of lines, and the separator if its first line sets one."""
    reader.seek_line(skip_count)
    lines = reader.read_lines(BLOCK_CHARACTER_COUNT)
    while lines and not "".join(lines).strip():
        lines = reader.read_lines(BLOCK_CHARACTER_COUNT)
    declaration = _SEPARATOR_LINE_PATTERN.fullmatch(lines[0]) if lines else None
    return (lines[1:], declaration[1]) if declaration else (lines, None)


def _parse_csv(lines: Iterable[str], separator: str, *, strict: bool = False) -> Iterator[TextRow]:
    if separator == WHITESPACE_SEPARATOR:
        lines = (line.replace("\t", WHITESPACE_SEPARATOR).strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _split_rows(
    lines: list[str], first_line: int, reader: LineReader, separator: str
) -> tuple[list[TextRow], list[int]]:
    """Return the rows in `lines`, the last lines from `reader`, and their line numbers."""
    line_numbers = list(range(first_line, first_line + len(lines)))
    text = "".join(lines).removesuffix("\n")
    is_padded = text.startswith(" ") or (" " in text and (f"{separator} " in text or "\n " in text))
    if not (is_padded or separator == WHITESPACE_SEPARATOR or '"' in text):
        # `str.split` gives the same result as `csv` here, without its field size limit.
        return [line.split(separator) for line in text.split("\n")], line_numbers
    try:
        # The extra line becomes a separate row only if the last quoted cell is closed.
        rows = list(_parse_csv(chain(lines, ["\n"]), separator))
        if len(rows) == len(lines) + 1:
            return rows[:-1], line_numbers
    except csv.Error:
        pass  # Parsing row by row reports the error with its line number.
    return _split_multiline_rows(lines, first_line, reader, separator)


def _split_multiline_rows(
    lines: list[str], line_number: int, reader: LineReader, separator: str
) -> tuple[list[TextRow], list[int]]:
    """Parse `lines` row by row, and read further if a quoted cell continues past the last one."""
    rows: list[TextRow] = []
    line_numbers: list[int] = []
    current_row_lines: list[str] = []
    line_stack = lines[::-1]

    def iterate_lines() -> Iterator[str]:
        row_length = 0
        while line_stack or current_row_lines:
            row_length = row_length + len(current_row_lines[-1]) if current_row_lines else 0
            if not line_stack:
                line_stack.extend(reversed(reader.read_lines(1)))
            if not line_stack or row_length > MAX_LINE_LENGTH:
                raise csv.Error
            current_row_lines.append(line_stack.pop())
            yield current_row_lines[-1]

    try:
        for row in _parse_csv(iterate_lines(), separator):
            if len(current_row_lines) > 1:
                # An unpaired quote merges later rows into one cell. Strict mode usually detects it.
                list(_parse_csv(current_row_lines, separator, strict=True))
            rows.append(row)
            line_numbers.append(line_number)
            line_number += len(current_row_lines)
            current_row_lines.clear()
    except csv.Error:
        raise TableError(
            f"{reader.name}, line {line_number}: a quote opens a cell and is not closed, or a cell "
            f"has over {csv.field_size_limit():,} characters. Close the quote, or double it if it "
            "is part of the text."
        ) from None
    return rows, line_numbers


def _find_header_separator(lines: list[str], text_columns: tuple[str, ...]) -> str | None:
    """Return the separator with which the first line names all of a model's `text_columns`.

    Punctuation in texts can outweigh the real separator in `detect_separator`.
    """
    expected_keys = set(map(normalize_column_name, text_columns))
    header = next(filter(str.strip, lines), "")
    # Normalisation ignores punctuation, so the header ",body" would also match as one column.
    separators = [*filter(header.__contains__, ",;\t|"), _UNIT_SEPARATOR]
    for separator in separators if expected_keys else []:
        names = (cell.strip().strip('"') for cell in header.split(separator))
        if expected_keys <= set(map(normalize_column_name, names)):
            return separator
    return None


def detect_separator(lines: list[str]) -> str:
    """Return the separator that splits `lines` most consistently and completely, or a default."""
    if any('"' in line for line in lines[:200]):
        lines = _QUOTED_CELL_PATTERN.sub("x", "".join(lines), count=5000).splitlines(keepends=True)
    sample_lines = [line for line in lines[:200] if line.strip()][:100]
    has_commas = any("," in line for line in sample_lines)
    sample_lines = [_ARRAY_CELL_PATTERN.sub("x", line) for line in sample_lines]
    text = "".join(sample_lines)
    # In a table of one column, an unquoted array must not be split at its commas.
    default_separator = "\t" if has_commas and "," not in text else ","
    candidates = [separator for separator in "\t;|," if separator in text]
    if WHITESPACE_SEPARATOR in text or "\t" in text:
        candidates.append(WHITESPACE_SEPARATOR)
    if len(candidates) == 1 and candidates != [WHITESPACE_SEPARATOR]:
        return candidates[0]
    scores = {separator: _score_separator(sample_lines, separator) for separator in candidates}
    best_separator = max(scores, key=scores.__getitem__, default=default_separator)
    return best_separator if scores.get(best_separator) else default_separator


def _score_separator(lines: list[str], separator: str) -> float:
    """Return the count of rows of the modal length, weighted by the fraction of split cells."""
    try:
        rows = [row for row in _parse_csv(lines, separator) if len(row) > 1]
    except csv.Error:
        return 0.0
    if len(rows) <= (len(lines) / 2 if separator == WHITESPACE_SEPARATOR else 0):
        return 0.0
    modal_length, row_count = Counter(map(len, rows)).most_common(1)[0]
    modal_rows = [row for row in rows if len(row) == modal_length]
    cells = [cell.strip() for row in modal_rows[-3:] for cell in row[:50]]
    # Free text also contains spaces, but has no numbers and a varying token count.
    if (
        separator == WHITESPACE_SEPARATOR
        and row_count < len(lines)
        and not any(map(is_number, cells))
    ):
        return 0.0
    split_count = sum(not _UNSPLIT_CELL_PATTERN.search(cell) or is_number(cell) for cell in cells)
    # Whitespace also occurs inside cells, so it is penalized relative to the other separators.
    return (
        row_count
        * (split_count / len(cells) + 0.1)
        * (0.6 if separator == WHITESPACE_SEPARATOR else 1.0)
    )
