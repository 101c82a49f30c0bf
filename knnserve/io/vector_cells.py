"""`VectorCells`: a typed column of equally long lists of numbers, held as a matrix."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np
import orjson
from numpy.typing import NDArray

from knnserve.io.arrow_strings import to_numpy
from knnserve.utils.arrays import BoolArray, IntArray

_NUMBER_TYPES = (int, float, np.integer, np.floating)


class VectorCells(Sequence[str]):
    """Cells that are formatted as JSON arrays only if they are read as text.

    Parameters
    ----------
    matrix : ndarray of shape (rows, dimensions)
        Integers or floats. The row of a null cell is arbitrary.
    null_mask : ndarray of shape (rows,)
    """

    def __init__(self, matrix: NDArray[Any], null_mask: BoolArray) -> None:
        self.matrix, self.null_mask = matrix, null_mask

    @classmethod
    def from_present_rows(cls, rows: NDArray[Any], null_mask: BoolArray) -> "VectorCells":
        """Create the cells from `rows`, which has one row for each cell that is not null."""
        if not null_mask.any():
            return cls(rows, null_mask)
        matrix = np.zeros((len(null_mask), rows.shape[1]), rows.dtype)
        matrix[~null_mask] = rows
        return cls(matrix, null_mask)

    @classmethod
    def from_arrow(cls, array: Any) -> "VectorCells | None":
        """Convert an Arrow array, or return None unless it has equally long lists of numbers."""
        import pyarrow as arrow

        array = array.storage if isinstance(array, arrow.ExtensionArray) else array
        list_types = arrow.ListType, arrow.LargeListType, arrow.FixedSizeListType
        if not isinstance(array.type, list_types):
            return None
        elements = array.flatten()
        is_integer = arrow.types.is_integer(elements.type) and not elements.null_count
        if not len(elements) or not (is_integer or arrow.types.is_floating(elements.type)):
            return None
        lengths = to_numpy(array.value_lengths().drop_null())
        if (lengths != lengths[0]).any():
            return None
        rows = to_numpy(elements).reshape(len(lengths), -1)
        return cls.from_present_rows(rows, to_numpy(array.is_null()))

    @classmethod
    def from_objects(cls, values: Sequence[Any]) -> "VectorCells | None":
        """Convert lists or arrays and None, or return None unless they form a numeric matrix."""
        first = next((value for value in values if value is not None), None)
        if not _is_numeric_list(first):
            return None
        try:
            rows = np.array([value for value in values if value is not None])
        except ValueError:  # The lengths differ.
            return None
        if rows.ndim != 2 or rows.dtype.kind not in "iuf":
            return None
        return cls.from_present_rows(rows, np.array([value is None for value in values]))

    @classmethod
    def from_parts(cls, parts: Sequence[object]) -> "VectorCells | None":
        """Concatenate `parts`, or return None unless all are `VectorCells` of one length."""
        cells = [part for part in parts if isinstance(part, VectorCells)]
        if len(cells) < len(parts) or len({part.matrix.shape[1] for part in cells}) != 1:
            return None
        return cls(
            np.concatenate([part.matrix for part in cells]),
            np.concatenate([part.null_mask for part in cells]),
        )

    def __len__(self) -> int:
        return len(self.matrix)

    @overload
    def __getitem__(self, key: int) -> str: ...
    @overload
    def __getitem__(self, key: slice) -> "VectorCells": ...
    def __getitem__(self, key: int | slice) -> "str | VectorCells":
        if isinstance(key, slice):
            return VectorCells(self.matrix[key], self.null_mask[key])
        return "" if self.null_mask[key] else format_vector(self.matrix[key])

    def take(self, indices: IntArray) -> "VectorCells":
        return VectorCells(self.matrix[indices], self.null_mask[indices])


def format_vector(vector: NDArray[Any]) -> str:
    """Format a 1-D array of numbers as Python formats a list, without NumPy's truncation."""
    if not np.isfinite(vector).all():
        return str(vector.tolist())
    # orjson is ten times faster than `str`, but it writes null for NaN and infinity.
    return orjson.dumps(vector.tolist()).decode().replace(",", ", ")


def _is_numeric_list(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.size > 0
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], _NUMBER_TYPES)
