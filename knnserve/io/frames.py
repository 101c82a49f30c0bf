"""The in-memory tables that the Python API accepts, and all code that depends on their library.

pandas is read directly. Any other table is read through the Arrow PyCapsule interface, except that
a Polars DataFrame gives its rows or numbers without it, which is faster for a few rows. Polars is
never imported, and pandas and pyarrow only on use.
"""

import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from knnserve.errors import KnnserveError, TableError
from knnserve.io.table import format_cell
from knnserve.utils.arrays import FloatArray, IntArray

if TYPE_CHECKING:
    import pandas as pd

#: A pandas or Polars DataFrame, a Polars LazyFrame, or any table that exports an Arrow stream.
Frame: TypeAlias = Any

#: Polars exports an Object as its memory address, and these integers in a private format.
_NON_ARROW_POLARS_TYPES = frozenset({"Object", "Int128", "UInt128"})
_POLARS_NUMBER_TYPE = re.compile(r"(Float|U?Int)(8|16|32|64)")
_SEQUENCE_TYPES = (list, np.ndarray, tuple)


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Call `isinstance` without importing the class, whose instances imply its import."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def is_pandas_frame(X: object) -> bool:
    return _is_instance(X, "pandas", "DataFrame")


def _is_polars_frame(X: object) -> bool:
    return _is_instance(X, "polars", "DataFrame")


def is_frame(X: object) -> bool:
    """Return whether `X` is a `Frame`, instead of an array, a series or a list of samples."""
    if isinstance(X, _SEQUENCE_TYPES):
        return False
    # The class is inspected, because reading the columns of a lazy frame runs its query planner.
    cls = type(X)
    is_series = hasattr(cls, "to_list") or hasattr(cls, "to_pylist")
    return hasattr(cls, "columns") or (hasattr(cls, "__arrow_c_stream__") and not is_series)


def collect_frame(frame: Frame) -> Frame:
    """Return a pandas DataFrame, a Polars DataFrame or an Arrow table, which can be read again.

    Raises KnnserveError if `frame` is not a `Frame`.
    """
    if is_pandas_frame(frame) or _is_polars_frame(frame):
        return frame
    if _is_instance(frame, "polars", "LazyFrame"):
        return frame.collect()
    if is_frame(frame) and hasattr(frame, "__arrow_c_stream__"):
        return to_arrow_table(frame)
    library = type(frame).__module__.partition(".")[0]
    name = f"{library}.{type(frame).__name__}".removeprefix("builtins.")
    raise KnnserveError(f"expected a pandas or Polars DataFrame, or an Arrow table, found {name}.")


def collect_input(X: Any) -> Any:
    """Collect a frame, convert a Polars Series or an Arrow array to a list, or else return `X`."""
    if isinstance(X, _SEQUENCE_TYPES):
        return X
    if is_frame(X):
        return collect_frame(X)
    if _is_instance(X, "polars", "Series"):
        return X.to_list()
    return X.to_pylist() if hasattr(X, "to_pylist") else X


def to_arrow_table(frame: Frame) -> Any:
    """Convert a frame that exports an Arrow stream to a `pyarrow.Table`, mostly without copying."""
    import pyarrow as arrow

    if isinstance(frame, arrow.Table):
        return frame
    try:
        return arrow.table(_format_non_arrow_columns(frame) if _is_polars_frame(frame) else frame)
    except arrow.ArrowException as error:
        raise TableError(f"cannot read this {type(frame).__name__} as Arrow ({error}).") from error


def _format_non_arrow_columns(frame: Any) -> Any:
    """Return a Polars `frame` with strings in the columns whose type Arrow does not have."""
    series_class = sys.modules["polars"].Series
    columns = [
        series_class(name, [format_cell(value) or None for value in frame[name]], str)
        for name, dtype in zip(frame.columns, frame.dtypes, strict=True)
        if type(dtype).__name__ in _NON_ARROW_POLARS_TYPES
    ]
    return frame.with_columns(columns) if columns else frame


# The functions below take a frame that `collect_frame` has returned.


def to_pandas_frame(frame: Frame) -> "pd.DataFrame":
    result: pd.DataFrame = (
        frame if is_pandas_frame(frame) else to_arrow_table(frame).to_pandas(date_as_object=False)
    )
    return result


def get_column_names(frame: Frame) -> list[Any]:
    if is_pandas_frame(frame):
        return list(frame.columns.tolist())
    return list(frame.columns if _is_polars_frame(frame) else frame.column_names)


def list_rows(frame: Frame, *, has_strings: bool) -> Sequence[Sequence[Any]]:
    """Return each row as Python values. `has_strings` affects only the speed."""
    if _is_polars_frame(frame):
        return list(frame.rows())
    if not is_pandas_frame(frame):
        return list(zip(*(column.to_pylist() for column in frame.columns), strict=True))
    # With Arrow-backed strings, indexing a single row is faster than converting the columns.
    if has_strings and len(frame) == 1 and (row := frame.iloc[0]).dtype.kind == "O":
        return [row.tolist()]
    return list(frame.to_numpy(object).tolist())


def extract_number_matrix(frame: Frame, names: Sequence[str]) -> FloatArray | None:
    """Return the numeric columns `names` of a pandas or Polars frame in one call, or else None."""
    if not (is_pandas_frame(frame) or _is_polars_frame(frame)):
        return None
    column_names = get_column_names(frame)
    if column_names != list(names):
        distinct_names = set(column_names)
        if len(distinct_names) < len(column_names) or not distinct_names.issuperset(names):
            return None
        frame = frame[list(names)]
    if is_pandas_frame(frame):
        is_numeric = all(dtype.kind in "iuf" for dtype in set(frame.dtypes.tolist()))
        return np.asarray(frame.to_numpy(np.float64, na_value=np.nan)) if is_numeric else None
    type_names = {type(dtype).__name__ for dtype in frame.dtypes}
    is_numeric = all(map(_POLARS_NUMBER_TYPE.fullmatch, type_names))
    return np.asarray(frame.to_numpy(order="c"), np.float64) if is_numeric else None


def take_frame_rows(frame: Frame, row_indices: IntArray) -> Frame:
    if is_pandas_frame(frame):
        return frame.iloc[row_indices]
    if _is_polars_frame(frame):
        return frame[row_indices]
    import pyarrow as arrow

    # pyarrow has no `take` for string views, but it can concatenate slices of any type.
    def take_column(column: Any) -> Any:
        if "view" not in str(column.type):
            return column.take(row_indices)
        array = column.combine_chunks()
        return arrow.concat_arrays([array[:0], *(array[i : i + 1] for i in row_indices.tolist())])

    return arrow.table([*map(take_column, frame.columns)], schema=frame.schema)


def convert_to_frame_type(columns: "pd.DataFrame", frame: Frame) -> Frame:
    """Convert the pandas frame `columns` to the type of `frame`. NaN becomes null."""
    if is_pandas_frame(frame):
        return columns
    import pyarrow as arrow

    table = arrow.Table.from_pandas(columns, preserve_index=False).replace_schema_metadata()
    return type(frame)(table) if _is_polars_frame(frame) else table


def concatenate_columns(frame: Frame, columns: "pd.DataFrame") -> Frame:
    """Return a copy of `frame` with `columns` appended, which are aligned by position."""
    if is_pandas_frame(frame):
        import pandas as pd

        return pd.concat([frame, columns.set_axis(frame.index)], axis=1)
    converted = convert_to_frame_type(columns, frame)
    if _is_polars_frame(frame):
        return frame.hstack(converted)
    for field, column in zip(converted.schema, converted.columns, strict=True):
        frame = frame.append_column(field, column)
    return frame
