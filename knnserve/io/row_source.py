"""The common interface of all file readers except Parquet: blocks of rows of text cells."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import Literal

from knnserve.errors import TableError
from knnserve.io.arrow_strings import ArrowStrings
from knnserve.utils.arrays import IntArray

TextRow = list[str]
LocationUnit = Literal["line", "row"]


class EmptyFileError(TableError):
    """A file has neither rows nor a header."""

    @classmethod
    def from_name(cls, name: str) -> "EmptyFileError":
        return cls(f"{name}: the table is empty. Check that the export succeeded.")


@dataclass(frozen=True)
class ColumnarRows:
    """Rows of equal length, stored as Arrow columns."""

    columns: list[ArrowStrings]
    #: The source line of each row, if every line is exactly its cells joined with commas.
    raw_lines: ArrowStrings | None = None

    def __iter__(self) -> Iterator[TextRow]:
        return map(list, zip(*self.columns, strict=True))

    def __getitem__(self, key: slice) -> "ColumnarRows":
        return ColumnarRows(
            [column[key] for column in self.columns], self.raw_lines and self.raw_lines[key]
        )


@dataclass(frozen=True)
class RowBlock:
    """Consecutive rows, with the line number on which each starts."""

    rows: list[TextRow] | ColumnarRows
    line_numbers: list[int] | IntArray
    progress: float

    def drop_empty_rows(self, *, keep_delimited: bool = False) -> "RowBlock":
        """Drop the rows whose cells are all blank. `ColumnarRows` of delimited text have none.

        With `keep_delimited`, a row such as `,,` is kept, and only blank lines are dropped.
        """
        if isinstance(self.rows, ColumnarRows):
            return self
        mask = [
            row and (row[0].strip() or (keep_delimited and len(row) > 1) or "".join(row).strip())
            for row in self.rows
        ]
        rows, lines = self.to_lists()
        return RowBlock(list(compress(rows, mask)), list(compress(lines, mask)), self.progress)

    def to_lists(self) -> tuple[list[TextRow], list[int]]:
        """Return the rows and their line numbers as Python lists."""
        if isinstance(self.line_numbers, list):
            return list(self.rows), self.line_numbers
        return list(self.rows), self.line_numbers.tolist()

    def __getitem__(self, key: slice) -> "RowBlock":
        return RowBlock(self.rows[key], self.line_numbers[key], self.progress)

    def __add__(self, other: "RowBlock") -> "RowBlock":
        (rows, lines), (other_rows, other_lines) = self.to_lists(), other.to_lists()
        return RowBlock(rows + other_rows, lines + other_lines, other.progress)


@dataclass(frozen=True)
class RowSource:
    """A rereadable source of rows, with the metadata that its format declares."""

    name: str
    #: Returns a new iterator from the first row on every call.
    read_blocks: Callable[[], Iterator[RowBlock]]
    location_unit: LocationUnit
    separator: str | None = None
    messages: list[str] = field(default_factory=list)
    #: Declared by the format. If it has `column_names`, every row is a sample.
    decimal_separator: str | None = None
    column_names: list[str] | None = None
    categorical_columns: Collection[str] = ()
    #: The columns whose cells are arrays, with the elements joined by semicolons.
    list_columns: Collection[str] = ()
    #: Whether this is a request body, whose errors must not suggest command-line options.
    is_request: bool = False
