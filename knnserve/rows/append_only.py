"""Arrays and metadata columns that grow without changing the views taken from them earlier."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnserve.inference.metadata_columns import MetadataColumn
from knnserve.io import Column

#: Spare capacity takes no physical memory until it is written.
_GROWTH_FACTOR, _MIN_SPARE_CAPACITY = 1.5, 1024


class AppendOnlyArray:
    """An array that grows along its first axis. Growth does not change an earlier `view`."""

    def __init__(self, initial: NDArray[Any]) -> None:
        self._buffer = self.view = initial[:0]
        self.append(initial)

    def append(self, rows: NDArray[Any] | Sequence[Any]) -> None:
        start, stop = len(self.view), len(self.view) + len(rows)
        if stop >= len(self._buffer):
            capacity = int(stop * _GROWTH_FACTOR) + _MIN_SPARE_CAPACITY
            self._buffer = np.empty((capacity, *self.view.shape[1:]), self.view.dtype)
            self._buffer[:start] = self.view
        self._buffer[start:stop] = rows
        self.view = self._buffer[:stop]


class AppendOnlyColumn:
    """A metadata column in append-only arrays."""

    def __init__(self, column: MetadataColumn) -> None:
        self._spec = column.spec
        self._text = AppendOnlyArray(np.frombuffer(column.text_buffer, np.uint8))
        self._text_offsets = AppendOnlyArray(column.text_offsets)
        self._numbers = AppendOnlyArray(column.numeric_values)

    def append(self, cells: list[str]) -> None:
        column = MetadataColumn.from_column(self._spec, Column(self._spec.name, cells))
        self._text_offsets.append(column.text_offsets[1:] + len(self._text.view))
        self._text.append(np.frombuffer(column.text_buffer, np.uint8))
        self._numbers.append(column.numeric_values)

    def get_view(self) -> MetadataColumn:
        return MetadataColumn.from_buffers(
            self._spec, self._text.view.data, self._text_offsets.view, self._numbers.view
        )


def skip_rows(column: MetadataColumn, row_count: int) -> MetadataColumn:
    """Return a view of the rows of `column` that follow the first `row_count`."""
    offsets = column.text_offsets[row_count:]
    text = memoryview(column.text_buffer)[offsets[0] :]
    numbers = column.numeric_values[row_count:]
    return MetadataColumn.from_buffers(column.spec, text, offsets - offsets[0], numbers)
