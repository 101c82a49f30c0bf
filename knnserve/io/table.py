"""The `Table` and `Column` types. Cells stay raw until they are parsed or factorized."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import chain
from math import ceil
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from knnserve.errors import TableError, format_option, format_value
from knnserve.io.arrow_strings import ArrowStrings
from knnserve.io.float32 import widen_float, widen_floats
from knnserve.io.number_parsing import NumberFormat
from knnserve.io.row_source import LocationUnit
from knnserve.io.sentinels import NO_SENTINELS, Sentinels
from knnserve.io.vector_cells import VectorCells, format_vector
from knnserve.utils.arrays import FloatArray, IntArray
from knnserve.utils.text_normalization import normalize_text

DeclaredType = Literal["text", "category", "date", "list"]

#: A numeric column with at most this many cells is factorized in Python instead of NumPy.
_MAX_SMALL_COLUMN_LENGTH = 100
_NARROW_FLOAT_TYPES = np.float32, np.float16
#: Below this many cells, importing Arrow could take longer than processing a column in Python.
_MIN_ARROW_CELLS = 10_000


@dataclass(frozen=True)
class PackedStrings:
    """Cells stored as a few NUL-separated strings, in a tenth of the memory of a list."""

    chunks: list[str] = field(default_factory=list)
    #: The index of the first row of each chunk, followed by the row count.
    row_offsets: list[int] = field(default_factory=lambda: [0])

    def append_cells(self, cells: Sequence[str]) -> None:
        if cells:
            text = cells.join_cells("\0") if isinstance(cells, ArrowStrings) else "\0".join(cells)
            self.chunks.append(text)
            self.row_offsets.append(self.row_offsets[-1] + len(cells))

    def get_cell(self, row_index: int) -> str:
        chunk_index = bisect_right(self.row_offsets, row_index) - 1
        return self.chunks[chunk_index].split("\0")[row_index - self.row_offsets[chunk_index]]

    def to_list(self) -> list[str]:
        return list(chain.from_iterable(chunk.split("\0") for chunk in self.chunks))

    def to_arrow_strings(self) -> ArrowStrings:
        data = "\0".join([*self.chunks, ""]).encode()
        stops = np.flatnonzero(np.frombuffer(data, np.uint8) == 0) - np.arange(self.row_offsets[-1])
        return ArrowStrings.from_offsets(data.replace(b"\0", b""), np.append(0, stops))


@dataclass(frozen=True)
class Column:
    """A named column of text cells, or of numbers if the source has a numeric type."""

    name: str
    cells: Sequence[str] | PackedStrings | NDArray[Any]
    number_format: NumberFormat = field(default_factory=NumberFormat)
    #: False if the source has no name for the column, so that `name` was generated.
    has_name: bool = True
    #: The type that a DataFrame or Parquet file declares.
    declared_type: DeclaredType | None = None
    #: The time zone that a DataFrame or Parquet file declares for a column of timestamps.
    time_zone: str | None = None

    def to_strings(self) -> Sequence[str]:
        """Return the raw cells as Python strings, with "" for a null."""
        if isinstance(self.cells, np.ndarray):
            return [format_cell(number) for number in widen_floats(self.cells).tolist()]
        if isinstance(self.cells, ArrowStrings):
            return self.cells.tolist()
        return self.cells.to_list() if isinstance(self.cells, PackedStrings) else self.cells

    def to_string_sequence(self) -> Sequence[str]:
        """Return the same cells as `to_strings`, in an Arrow array if the column is long."""
        if isinstance(self.cells, PackedStrings) and self.cells.row_offsets[-1] >= _MIN_ARROW_CELLS:
            return self.cells.to_arrow_strings()
        return self.cells if isinstance(self.cells, ArrowStrings) else self.to_strings()

    def get_first_cells(self, count: int) -> Sequence[str]:
        """Return the first `count` cells as strings."""
        if isinstance(self.cells, PackedStrings):
            chunk_count = bisect_right(self.cells.row_offsets, count)
            return PackedStrings(self.cells.chunks[:chunk_count]).to_list()[:count]
        return replace(self, cells=self.cells[:count]).to_strings()

    def get_cell(self, row_index: int) -> str:
        """Return the cell at `row_index` as a string."""
        if isinstance(self.cells, np.ndarray):
            return format_cell(widen_floats(self.cells[[row_index]]).item())
        if isinstance(self.cells, PackedStrings):
            return self.cells.get_cell(row_index)
        return self.cells[row_index]

    def has_any_substring(self, substrings: Iterable[str]) -> bool:
        """Return whether any text cell contains one of `substrings`."""
        if isinstance(self.cells, np.ndarray):
            return False
        chunks = (
            self.cells.chunks if isinstance(self.cells, PackedStrings) else ["\0".join(self.cells)]
        )
        return any(substring in chunk for substring in substrings for chunk in chunks)

    def parse_numbers(self) -> FloatArray:
        """Parse the cells, with NaN for a missing value and infinity for an invalid cell."""
        if isinstance(self.cells, np.ndarray):
            return self.cells.astype(np.float64)
        return self.number_format.parse_cells(self.to_string_sequence())

    def widen_floats(self) -> "Column":
        """Return the column with each float32 as the decimal that its string shows."""
        cells = self.cells
        return replace(self, cells=widen_floats(cells)) if isinstance(cells, np.ndarray) else self

    def factorize_cells(self) -> tuple[list[str], IntArray]:
        """Return the distinct normalized cells in order of occurrence, and each row's code."""
        codes: dict[str, int] = {}
        if isinstance(self.cells, ArrowStrings):
            raw_cells, raw_codes = self.cells.factorize_cells()
            remapping = [codes.setdefault(normalize_text(cell), len(codes)) for cell in raw_cells]
            return list(codes), np.array(remapping, np.int64)[raw_codes]
        if isinstance(self.cells, np.ndarray) and len(self.cells) > _MAX_SMALL_COLUMN_LENGTH:
            # Compare bit patterns, since 0 and -0 are equal but are formatted differently.
            bits = self.cells.view(f"u{self.cells.itemsize}")
            _, first_indices, raw_codes = np.unique(bits, return_index=True, return_inverse=True)
            order = np.argsort(first_indices)
            formatted_cells = self.take_rows(first_indices[order]).to_strings()
            remapping = [codes.setdefault(cell, len(codes)) for cell in formatted_cells]
            return list(codes), np.array(remapping, np.int64)[np.argsort(order)][raw_codes]
        cells = self.to_strings()
        codes_by_cell = {
            cell: codes.setdefault(normalize_text(cell), len(codes))
            for cell in dict.fromkeys(cells)
        }
        return list(codes), np.fromiter(map(codes_by_cell.__getitem__, cells), np.int64, len(cells))

    def take_rows(self, row_indices: IntArray) -> "Column":
        """Return a column of the cells at `row_indices`."""
        if isinstance(self.cells, np.ndarray):
            return replace(self, cells=self.cells[row_indices])
        cells = self.to_string_sequence()
        if isinstance(cells, ArrowStrings | VectorCells):
            return replace(self, cells=cells.take(row_indices))
        return replace(self, cells=list(map(cells.__getitem__, row_indices.tolist())))

    def unpack_cells(self) -> "Column":
        """Return the column with packed cells converted to a list, for fast repeated access."""
        return (
            replace(self, cells=self.to_strings())
            if isinstance(self.cells, PackedStrings)
            else self
        )


def format_cell(value: object) -> str:
    """Format a Python `value` as the equivalent CSV cell. None and NaN become ""."""
    if isinstance(value, float):
        return "" if value != value else str(value).removesuffix(".0")
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    elif isinstance(value, _NARROW_FLOAT_TYPES):
        return format_cell(widen_float(value))
    elif isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iuf":
        return format_vector(value)
    elif isinstance(value, timedelta) and value.days >= 0:
        minutes, seconds = divmod(value.total_seconds(), 60)
        value = f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}".rstrip("0").rstrip(".")
    return "" if value is None else str(value).replace("\0", "")


@dataclass(frozen=True)
class SourceFile:
    """One file of a concatenated table, in which line numbers continue from file to file."""

    #: The amount that was added to this file's line numbers.
    line_offset: int
    name: str
    location_unit: LocationUnit


@dataclass(frozen=True)
class Table:
    """The data rows of a table, or one chunk of them if it is streamed."""

    name: str
    columns: list[Column]
    #: The line or row number of each row in its source, as `location_unit` specifies.
    line_numbers: IntArray
    location_unit: LocationUnit = "line"
    has_header: bool = True
    #: The error of each invalid row, by row index. Such a row is resized to the table's width.
    row_errors: dict[int, str] = field(default_factory=dict)
    #: Messages for the user, such as which title or totals rows were skipped.
    messages: list[str] = field(default_factory=list)
    #: The number of skipped rows, including repeated headers.
    skipped_row_count: int = 0
    #: Whether the user disabled the heuristics that drop rows and columns.
    as_is: bool = False
    sentinels: Sentinels = NO_SENTINELS
    source_files: Sequence[SourceFile] = ()
    #: The fraction of the source that has been read so far.
    progress: float = 1.0
    #: The Arrow data of these rows, if they are from a Parquet file.
    arrow_batch: Any = None
    #: The source line of each row, if every line is exactly its cells joined with commas.
    raw_lines: ArrowStrings | None = None

    def __len__(self) -> int:
        return len(self.line_numbers)

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]

    def take_rows(self, row_indices: IntArray) -> "Table":
        """Return a table of the rows at `row_indices`."""
        invalid_indices = np.flatnonzero(np.isin(row_indices, list(self.row_errors))).tolist()
        row_errors = {index: self.row_errors[row_indices[index]] for index in invalid_indices}
        return replace(
            self,
            columns=[column.take_rows(row_indices) for column in self.columns],
            line_numbers=self.line_numbers[row_indices],
            row_errors=row_errors,
            arrow_batch=None,
            raw_lines=None,
        )

    def iterate_chunks(self, max_row_count: int) -> Iterator["Table"]:
        """Yield evenly sized chunks of at most `max_row_count` rows. The first has the messages."""
        if len(self) <= max_row_count:
            yield self
            return
        chunk_count = ceil(len(self) / max_row_count)
        chunk_size = ceil(len(self) / chunk_count)
        cells = [
            c.to_strings() if isinstance(c.cells, PackedStrings) else c.cells for c in self.columns
        ]
        for start in range(0, len(self), chunk_size):
            rows = slice(start, start + chunk_size)
            row_errors = {
                index - start: error
                for index, error in self.row_errors.items()
                if start <= index < start + chunk_size
            }
            yield replace(
                self,
                columns=[replace(c, cells=cells[i][rows]) for i, c in enumerate(self.columns)],
                line_numbers=self.line_numbers[rows],
                row_errors=row_errors,
                messages=[] if start else self.messages,
                skipped_row_count=0 if start else self.skipped_row_count,
                arrow_batch=None if self.arrow_batch is None else self.arrow_batch[rows],
                raw_lines=self.raw_lines and self.raw_lines[rows],
            )

    def format_location(self, row_index: int, column_name: str | None = None) -> str:
        """Return the file, line number and optional column name, as the prefix of a message."""
        line_number = int(self.line_numbers[row_index])
        default_file = SourceFile(0, self.name, self.location_unit)
        file = next(
            (f for f in reversed(self.source_files) if f.line_offset < line_number), default_file
        )
        location = f"{file.name}, {file.location_unit} {line_number - file.line_offset}"
        return (
            location if column_name is None else f"{location}, column {format_value(column_name)}"
        )

    def check_rows(self) -> None:
        """Raise TableError for the first entry in `row_errors`, if there is any."""
        if self.row_errors:
            row_index = min(self.row_errors)
            other_count = len(self.row_errors) - 1
            suffix = f" {other_count:,} more rows are invalid." if other_count else ""
            raise TableError(
                f"{self.format_location(row_index)}: {self.row_errors[row_index]}.{suffix}"
            )

    def check_numbers(self, column: Column, numbers: FloatArray, extra_remedy: str = "") -> None:
        """Raise TableError if `numbers`, parsed from `column`, has an unparsable (infinite) entry.

        `extra_remedy` is appended to the remedy in the message.
        """
        indices = np.flatnonzero(np.isinf(numbers))
        if not len(indices):
            return
        # A sentinel such as "<0.01" is valid once the other cells are, so report those instead.
        distinct_cells, codes = column.take_rows(indices).factorize_cells()
        is_invalid = [
            self.sentinels.parse_cell(cell, column.number_format)[0] in (None, "duration")
            for cell in distinct_cells
        ]
        if any(is_invalid):
            indices = indices[np.array(is_invalid)[codes]]
        cell = column.get_cell(int(indices[0])).strip()
        default_message = (
            f"expected a number, found {format_value(cell)}. {_suggest_number_remedy(cell)}"
        )
        separator_error = column.number_format.format_separator_error(cell)
        message = f"{separator_error or default_message + extra_remedy}."
        if len(indices) > 1:
            line_list = ", ".join(map(str, self.line_numbers[indices[1:6]]))
            if len(indices) > 6:
                line_list += ", ..."
            locations = "" if self.source_files else f" ({self.location_unit} {line_list})"
            message += f" The column has {len(indices) - 1:,} more{locations}."
        raise TableError(f"{self.format_location(int(indices[0]), column.name)}: {message}")


def _suggest_number_remedy(cell: str) -> str:
    """Return the remedy for an unparsable `cell` in a numeric column."""
    if cell.startswith("#"):
        return "Replace it with a number (or NA, if the value is unknown)"
    # A cell with a digit carries information, so never suggest treating it as missing.
    if len(cell) <= 20 and not any(map(str.isdigit, cell)) and "inf" not in cell.lower():
        return (
            f"Specify {format_option('gap', cell)} if it is a missing value, or "
            f"{format_option('below_limit', cell)} if it means below the detection limit. "
            "Otherwise replace it with a number"
        )
    return "Replace it with a number"
