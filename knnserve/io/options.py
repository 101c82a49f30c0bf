"""Options for reading a table, and the size limits on input."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from knnserve.errors import TableError, TooLargeError, format_option, format_value
from knnserve.io.sentinels import Sentinels, parse_numeric_tokens
from knnserve.utils.text_normalization import normalize_category, normalize_text

#: The row and cell limits apply only to in-memory tables; a stream may have any length.
MAX_ROWS = 5_000_000
MAX_CELLS = 100_000_000
MAX_COLUMNS = 10_000
#: Squared distances overflow for larger values.
MAX_MAGNITUDE = 1e100
MAX_HEADER_ROWS = 50
MAX_LINE_LENGTH = 2**20
#: The maximum decompressed size of a compressed file or workbook that is read into memory.
MAX_DECOMPRESSED_BYTES = 2**31
#: The maximum characters in one JSON document, which takes ten times as much memory once parsed.
MAX_JSON_DOCUMENT_LENGTH = 2**28

WHITESPACE_SEPARATOR = " "
_SEPARATOR_NAMES = {
    "tab": "\t",
    "\\t": "\t",
    "blank": WHITESPACE_SEPARATOR,
    "space": WHITESPACE_SEPARATOR,
}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Options for reading a table. An option that is None is detected from the table."""

    sheet: str | None = None
    encoding: str | None = None
    header: bool | None = None
    #: The number of rows that the header spans, including empty ones.
    header_rows: int | None = None
    separator: str | None = None
    decimal: str | None = None
    #: The number of lines or sheet rows to skip at the top.
    skip: int = 0
    #: Disables every heuristic that drops a row.
    as_is: bool = False
    #: Set where results are matched to rows by position. No row below the header is dropped;
    #: one that is not a sample, such as a totals row, is listed in `Table.row_errors`.
    keep_all_rows: bool = False
    #: Skip and count the lines of JSON Lines that are not valid JSON, such as a log's partial last.
    skip_invalid_json: bool = False
    #: Tokens in numeric columns, such as "ND", that denote a missing value.
    gap: Sequence[str] = ()
    #: Tokens in numeric columns that denote a value below the detection limit.
    below_limit: Sequence[str] = ()
    #: Numbers that resemble missing-value codes, such as -999, but are real values.
    not_gap: Sequence[str] = ()
    #: The columns that a model was trained on. They identify the header row.
    expected_columns: tuple[str, ...] = ()
    #: The `Sentinels.header_cells` of that model.
    expected_header: tuple[tuple[str, ...], ...] = ()
    #: The categories of its features. Such a label never marks a row as a total or a footnote.
    known_categories: tuple[tuple[object, ...], ...] = ()
    #: The names of its text features, whose cells may contain any separator.
    text_columns: tuple[str, ...] = ()
    #: Set for a model trained without a header: this many columns are retained even if empty.
    min_column_count: int | None = None

    def __post_init__(self) -> None:
        for field_name in ("gap", "below_limit", "not_gap"):
            tokens = tuple(normalize_text(str(token)) for token in getattr(self, field_name))
            object.__setattr__(self, field_name, tokens)
        if self.decimal not in (None, ".", ","):
            raise TableError(
                f'{format_option("decimal")}: expected "." or ",", '
                f"found {format_value(self.decimal)}."
            )
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise TableError(
                f'{format_option("separator")}: expected one character, "tab" or "blank", '
                f"found {format_value(self.separator)}."
            )
        self._check_header_rows()
        self._check_not_gap()
        gap_keys = set(map(normalize_category, self.gap))
        if conflicts := gap_keys.intersection(map(normalize_category, self.below_limit)):
            raise TableError(
                f"{format_value(min(conflicts))} is listed in both {format_option('gap')} and "
                f"{format_option('below_limit')}. Remove it from one of them."
            )

    def _check_header_rows(self) -> None:
        if self.header_rows is None:
            return
        if (
            not isinstance(self.header_rows, Integral)
            or not 1 <= self.header_rows <= MAX_HEADER_ROWS
        ):
            raise TableError(
                f"{format_option('header_rows')}: expected an integer from 1 to {MAX_HEADER_ROWS}, "
                f"found {format_value(self.header_rows)}."
            )
        if self.header is False:
            raise TableError(
                f"{format_option('header_rows')} and {format_option('header', False)} contradict "
                "each other. Specify one of them."
            )

    def _check_not_gap(self) -> None:
        for token in self.not_gap:
            if not (numbers := parse_numeric_tokens([token])):
                raise TableError(
                    f"{format_option('not_gap')}: expected a number, found {format_value(token)}."
                )
            if numbers[0] in parse_numeric_tokens(self.gap):
                raise TableError(
                    f"{token} is listed in both {format_option('gap')} and "
                    f"{format_option('not_gap')}. Remove it from one of them."
                )

    @property
    def sentinels(self) -> Sentinels:
        return Sentinels(
            tuple(self.gap), tuple(self.below_limit), non_missing_tokens=tuple(self.not_gap)
        )

    @property
    def delimiter(self) -> str | None:
        return _SEPARATOR_NAMES.get(self.separator or "", self.separator)


def check_column_count(name: str, column_count: int) -> None:
    """Raise TooLargeError if the table `name` has more than `MAX_COLUMNS` columns."""
    if column_count > MAX_COLUMNS:
        raise TooLargeError(
            f"{name}: expected at most {MAX_COLUMNS:,} columns, found {column_count:,}. "
            "Remove the columns that the model does not need."
        )


def check_line_count(name: str, line_count: int) -> None:
    """Limit the line count, since empty lines take time to read but do not count as rows."""
    max_line_count = 4 * MAX_ROWS
    if line_count > max_line_count:
        raise TooLargeError(
            f"{name}: expected at most {max_line_count:,} lines, found at least {line_count:,}. "
            "Remove the empty lines."
        )


def check_decompressed_size(name: str, byte_count: int) -> None:
    """Raise TooLargeError if `byte_count` exceeds the limit on decompressed data."""
    if byte_count > MAX_DECOMPRESSED_BYTES:
        raise TooLargeError(
            f"{name}: expected at most {MAX_DECOMPRESSED_BYTES:,} bytes once decompressed, "
            f"found at least {byte_count:,}. Use a sample of the rows."
        )


def check_table_size(name: str, row_count: int, column_count: int) -> None:
    """Raise TooLargeError if an in-memory table has too many rows, columns or cells."""
    check_column_count(name, column_count)
    max_row_count = min(MAX_ROWS, MAX_CELLS // max(column_count, 1))
    if row_count > max_row_count:
        raise TooLargeError(
            f"{name}: expected at most {max_row_count:,} rows of {column_count:,} columns, "
            f"found at least {row_count:,}. Use a sample of the rows."
        )
