"""Metadata columns, which are stored with the reference rows beside their encoded values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from knnserve.io.date_parsing import DateFormat
from knnserve.io.table import Column
from knnserve.text.tokenization import is_blank
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve.utils.text_normalization import MISSING_TOKENS, normalize_text

MetadataRole = Literal["id", "group", "time", "shown", "row_id", "text"]
MetadataType = Literal["text", "number", "date"]

_EXACT_INTEGER_LIMIT = 2**53
_NO_NUMBERS: FloatArray = np.empty(0)


@dataclass(frozen=True)
class ColumnSpec:
    """A metadata column's name, role and type. A column with two roles is stored once for each."""

    name: str
    role: MetadataRole
    column_type: MetadataType = "text"
    #: The training table's date format, which is also used to parse later tables.
    date_format: DateFormat | None = None


@dataclass(frozen=True, eq=False)
class MetadataColumn:
    """One value per reference row. The text is a single buffer, so large columns load quickly."""

    spec: ColumnSpec
    #: The values in UTF-8, each terminated by a NUL byte.
    text_buffer: bytes | memoryview
    #: Shape (rows,): numbers or Unix timestamps, NaN if unparsable. Empty for a text column.
    numeric_values: FloatArray

    @classmethod
    def from_column(cls, spec: ColumnSpec, column: Column) -> "MetadataColumn":
        """Create a metadata column from a table's `column`, parsed as `spec` describes."""
        column = column.unpack_cells().widen_floats()
        numbers = _NO_NUMBERS
        if spec.column_type != "text":
            numbers = (
                spec.date_format.parse_column(column)
                if spec.date_format
                else column.parse_numbers()
            )
        if spec.role == "time":
            return cls.from_numbers(spec, numbers)
        clean_cell = _clean_feature_text if spec.role == "text" else normalize_text
        text = "\0".join([*map(clean_cell, column.to_strings()), ""]).encode(errors="replace")
        return cls(spec, text, np.where(np.isfinite(numbers), numbers, np.nan))

    @classmethod
    def from_numbers(cls, spec: ColumnSpec, numbers: FloatArray) -> "MetadataColumn":
        """Create a column with empty text, for a role that is stored only as numbers."""
        return cls(spec, bytes(len(numbers)), np.where(np.isfinite(numbers), numbers, np.nan))

    @classmethod
    def from_buffers(
        cls, spec: ColumnSpec, text: memoryview, text_offsets: IntArray, numbers: FloatArray
    ) -> "MetadataColumn":
        """Create a column in constant time, without copying or scanning `text`."""
        column = cls(spec, text, numbers)
        vars(column)["text_offsets"] = text_offsets
        return column

    @cached_property
    def text_offsets(self) -> IntArray:
        """Shape (rows + 1,): the start of each value in `text_buffer`, then the buffer's length."""
        return np.append(0, np.flatnonzero(np.frombuffer(self.text_buffer, np.uint8) == 0) + 1)

    def __len__(self) -> int:
        return len(self.text_offsets) - 1

    def __getitem__(self, row_index: int) -> str:
        start, stop = self.text_offsets[row_index], self.text_offsets[row_index + 1] - 1
        return str(self.text_buffer[start:stop], errors="replace")

    def __iter__(self) -> Iterator[str]:
        return iter(str(self.text_buffer, errors="replace").split("\0")[:-1])

    def get_value(self, row_index: int) -> str | float | None:
        """Return a row's value for a response: a number, its original text, or None if missing."""
        if self.spec.column_type == "number":
            number = float(self.numeric_values[row_index])
            if not math.isnan(number):
                is_exact_integer = number.is_integer() and abs(number) < _EXACT_INTEGER_LIMIT
                return int(number) if is_exact_integer else number
        text = self[row_index]
        if self.spec.role == "text":
            return text or None
        return None if text in MISSING_TOKENS else text

    @cached_property
    def is_integer_valued(self) -> bool:
        """Whether `get_value` returns only integers and None."""
        is_number = ~np.isnan(self.numeric_values)
        numbers = self.numeric_values[is_number]
        if ((numbers != np.rint(numbers)) | (np.abs(numbers) >= _EXACT_INTEGER_LIMIT)).any():
            return False
        return all(
            self[row_index] in MISSING_TOKENS for row_index in np.flatnonzero(~is_number).tolist()
        )

    def take_rows(self, row_indices: IntArray) -> "MetadataColumn":
        texts = bytes(self.text_buffer).split(b"\0")
        text = b"\0".join([*map(texts.__getitem__, row_indices.tolist()), b""])
        return replace(
            self,
            text_buffer=text,
            numeric_values=self.numeric_values[row_indices]
            if len(self.numeric_values)
            else _NO_NUMBERS,
        )

    def filter_rows(self, mask: BoolArray) -> "MetadataColumn":
        """Return the rows in `mask`. Unlike `take_rows`, this does not hold the GIL for long."""
        byte_mask = np.repeat(mask, np.diff(self.text_offsets))
        text = np.frombuffer(self.text_buffer, np.uint8)[byte_mask].tobytes()
        numbers = self.numeric_values[mask] if len(self.numeric_values) else _NO_NUMBERS
        return replace(self, text_buffer=text, numeric_values=numbers)

    def concatenate_rows(self, other: "MetadataColumn") -> "MetadataColumn":
        numbers = np.concatenate([self.numeric_values, other.numeric_values])
        return replace(
            self,
            text_buffer=b"".join([self.text_buffer, other.text_buffer]),
            numeric_values=numbers,
        )

    def has_row_count(self, row_count: int) -> bool:
        """Return whether both the text and the numeric values fit `row_count` rows."""
        number_count = 0 if self.spec.column_type == "text" else row_count
        return len(self) == row_count and self.numeric_values.shape == (number_count,)


def _clean_feature_text(text: str) -> str:
    """Keep a text as it was written, since the model file derives the row's values from it."""
    return "" if is_blank(text) else text.replace("\0", "")


def select_columns_by_role(
    columns: Sequence[MetadataColumn], role: MetadataRole
) -> list[MetadataColumn]:
    return [column for column in columns if column.spec.role == role]
