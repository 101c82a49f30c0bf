"""Vectorized operations on text cells in an Arrow array, which run without the GIL.

pyarrow is imported on first use. Its conversions from Python objects and to or from NumPy import
pandas, which takes as long as scoring half a million rows, so this module converts raw buffers.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from knnserve.utils.arrays import BoolArray, FloatArray, IntArray

_FLOAT_LITERAL_REGEX = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"


def call_arrow_function(name: str, *arguments: Any, **options: Any) -> Any:
    """Call the `pyarrow.compute` function `name`. A `str` argument is broadcast to every row."""
    import pyarrow.compute

    return getattr(pyarrow.compute, name)(*map(_to_arrow_operand, arguments), **options)


def _to_arrow_operand(argument: Any) -> Any:
    if isinstance(argument, str):
        return ArrowStrings.from_strings([argument]).array[0]
    if isinstance(argument, np.ndarray):
        return to_arrow(argument)
    return argument.array if isinstance(argument, ArrowStrings) else argument


def _to_bitmap(mask: BoolArray) -> Any:
    import pyarrow as arrow

    return arrow.py_buffer(np.packbits(mask, bitorder="little"))


def to_arrow(values: NDArray[Any], valid_mask: BoolArray | None = None) -> Any:
    """Convert numbers or booleans to an Arrow array, with nulls where `valid_mask` is False."""
    import pyarrow as arrow

    if values.dtype == bool:
        data = _to_bitmap(values)
    else:
        data = arrow.py_buffer(np.ascontiguousarray(values))
    buffers = [None if valid_mask is None else _to_bitmap(valid_mask), data]
    return arrow.Array.from_buffers(arrow.from_numpy_dtype(values.dtype), len(values), buffers)


def to_numpy(array: Any) -> NDArray[Any]:
    """Convert an Arrow array of numbers or booleans to a NumPy array, which may be read-only.

    Only a float array may contain nulls, which become NaN.
    """
    import pyarrow as arrow

    if arrow.types.is_boolean(array.type):
        return to_numpy(array.cast(arrow.uint8())).view(bool)
    dtype = np.dtype(array.type.to_pandas_dtype())
    values = np.frombuffer(array.buffers()[1] or b"", dtype)[array.offset :][: len(array)]
    return np.where(to_numpy(array.is_valid()), values, np.nan) if array.null_count else values


class ArrowStrings(Sequence[str]):
    """A sequence of text cells backed by an Arrow `large_string` array without nulls."""

    def __init__(self, array: Any) -> None:
        self.array = array

    @classmethod
    def from_offsets(
        cls, data: Any, offsets: IntArray, valid_mask: BoolArray | None = None
    ) -> "ArrowStrings":
        """Wrap UTF-8 `data` without copying. Cell i is `data[offsets[i]:offsets[i + 1]]`."""
        import pyarrow as arrow

        bitmap = None if valid_mask is None else _to_bitmap(valid_mask)
        buffers = [bitmap, arrow.py_buffer(offsets), arrow.py_buffer(data)]
        return cls(arrow.Array.from_buffers(arrow.large_string(), len(offsets) - 1, buffers))

    @classmethod
    def from_spans(cls, data: bytes, spans: IntArray) -> "ArrowStrings":
        """Extract cells from UTF-8 `data`. `spans`, of shape (cells, 2), has starts and stops."""
        return cls.from_offsets(data, spans.ravel()).take(np.arange(0, spans.size, 2))

    @classmethod
    def from_strings(cls, cells: Sequence[str]) -> "ArrowStrings":
        """Convert `cells`, or return them unchanged if they are already backed by Arrow."""
        if isinstance(cells, ArrowStrings):
            return cells
        text = "".join(cells)
        byte_lengths = map(len, cells if text.isascii() else map(str.encode, cells))
        offsets = np.zeros(len(cells) + 1, np.int64)
        np.cumsum(np.fromiter(byte_lengths, np.int64, len(cells)), out=offsets[1:])
        return cls.from_offsets(text.encode(), offsets)

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[str]:
        return iter(self.tolist())

    @overload
    def __getitem__(self, key: int) -> str: ...
    @overload
    def __getitem__(self, key: slice) -> "ArrowStrings": ...
    def __getitem__(self, key: int | slice) -> "str | ArrowStrings":
        return ArrowStrings(self.array[key]) if isinstance(key, slice) else self.array[key].as_py()

    def __contains__(self, cell: object) -> bool:
        if not isinstance(cell, str) or not (self.byte_lengths == len(cell.encode())).any():
            return False
        return bool(to_numpy(call_arrow_function("equal", self, cell)).any())

    def tolist(self) -> list[str]:
        cells: list[str] = self.array.to_pylist()
        return cells

    def join_cells(self, separator: str) -> str:
        """Return `separator.join(self)` without creating a Python string for each cell."""
        terminated_cells = self.apply_function("binary_join_element_wise", "", separator)
        return terminated_cells.data.decode().removesuffix(separator)

    @cached_property
    def _buffer_offsets(self) -> IntArray:
        """The cell offsets in Arrow's data buffer, which need not start at 0 after slicing."""
        offsets = np.frombuffer(self.array.buffers()[1] or bytes(8), np.int64)
        return offsets[self.array.offset :][: len(self) + 1] if len(self) else np.zeros(1, np.int64)

    @property
    def offsets(self) -> IntArray:
        """The start of each cell in `data`, then the end of the last one. Shape (cells + 1,)."""
        offsets = self._buffer_offsets
        return offsets - offsets[0] if offsets[0] else offsets

    @cached_property
    def byte_lengths(self) -> IntArray:
        """The length of each cell in UTF-8 bytes."""
        return self._buffer_offsets[1:] - self._buffer_offsets[:-1]

    @property
    def buffer(self) -> memoryview:
        """A view of the concatenated cells in UTF-8."""
        offsets = self._buffer_offsets
        return memoryview(self.array.buffers()[2] or b"")[offsets[0] : offsets[-1]]

    @cached_property
    def data(self) -> bytes:
        """A copy of the concatenated cells in UTF-8."""
        return bytes(self.buffer)

    def has_any_byte(self, byte_values: bytes) -> bool:
        """Return whether any cell contains one of `byte_values`."""
        return any(map(self.data.__contains__, byte_values))

    def match_any_byte(self, byte_values: bytes) -> BoolArray:
        """Return the mask of cells that contain one of `byte_values`, with one pass for each."""
        data = np.frombuffer(self.data, np.uint8)
        mask = np.zeros(len(self), bool)
        for byte_value in filter(self.data.__contains__, byte_values):
            byte_indices = np.flatnonzero(data == byte_value)
            mask[np.searchsorted(self.offsets, byte_indices, side="right") - 1] = True
        return mask

    def match_first_byte(self, byte_values: bytes) -> BoolArray:
        """Return the mask of cells whose first byte is in `byte_values`."""
        return self._match_bytes(self.offsets[:-1], byte_values)

    def match_last_byte(self, byte_values: bytes) -> BoolArray:
        """Return the mask of cells whose last byte is in `byte_values`."""
        return self._match_bytes(self.offsets[1:] - 1, byte_values)

    def _match_bytes(self, byte_indices: IntArray, byte_values: bytes) -> BoolArray:
        lookup_table = np.zeros(256, bool)
        lookup_table[np.frombuffer(byte_values, np.uint8)] = True
        cell_bytes = np.frombuffer(self.data or b"\0", np.uint8).take(byte_indices, mode="clip")
        return np.asarray(lookup_table.take(cell_bytes) & (self.byte_lengths > 0))

    def match_regex(self, pattern: str) -> BoolArray:
        """Return the mask of cells that contain a match of `pattern`, in RE2 syntax."""
        return to_numpy(call_arrow_function("match_substring_regex", self, pattern=pattern))

    def apply_function(self, name: str, *arguments: Any, **options: Any) -> "ArrowStrings":
        """Apply the `pyarrow.compute` function `name`, which must return strings."""
        return ArrowStrings(call_arrow_function(name, self, *arguments, **options))

    def replace_byte(self, old: bytes, new: bytes) -> "ArrowStrings":
        """Replace one ASCII character with another."""
        data = np.frombuffer(self.buffer, np.uint8)
        # This is several times faster than `np.where` and `bytes.translate`.
        changes = (data == ord(old)).view(np.uint8) * np.uint8(ord(old) ^ ord(new))
        return ArrowStrings.from_offsets(data ^ changes, self.offsets)

    def take(self, indices: IntArray) -> "ArrowStrings":
        return self.apply_function("take", indices)

    def factorize_cells(self) -> tuple[list[str], IntArray]:
        """Return the distinct cells in order of first occurrence, and each row's code."""
        encoded = self.array.dictionary_encode()
        return encoded.dictionary.to_pylist(), to_numpy(encoded.indices).astype(np.int64)

    def map_cells(self, function: Callable[[str], str]) -> "ArrowStrings":
        """Apply a Python `function` to the cells, calling it once for each distinct cell."""
        cells, codes = self.factorize_cells()
        return ArrowStrings.from_strings(list(map(function, cells))).take(codes)

    def transform_masked(
        self, mask: BoolArray, transform: Callable[["ArrowStrings"], "ArrowStrings"]
    ) -> "ArrowStrings":
        """Return the cells with `transform` applied to those that `mask` selects."""
        indices = np.flatnonzero(mask)
        if not len(indices):
            return self
        if len(indices) == len(self):
            return transform(self)
        return self.apply_function("replace_with_mask", mask, transform(self.take(indices)))

    def parse_floats(self, mask: BoolArray) -> FloatArray:
        """Parse the float literals among the cells that `mask` selects. Other cells give NaN."""
        import pyarrow as arrow

        def cast_cells(valid_mask: BoolArray) -> FloatArray:
            cells = (
                self
                if valid_mask.all()
                else ArrowStrings.from_offsets(self.data, self.offsets, valid_mask)
            )
            return np.require(to_numpy(cells.array.cast(arrow.float64())), requirements="W")

        # A failed cast is slow, so exclude most missing values and every form of "nan" and "inf".
        if self.has_any_byte(b"nN?") or not self.byte_lengths.all():
            mask = mask & self.match_last_byte(b"0123456789")
        try:
            return cast_cells(mask)
        except arrow.ArrowInvalid:
            return cast_cells(mask & self.match_regex(_FLOAT_LITERAL_REGEX))
