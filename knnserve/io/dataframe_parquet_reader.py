"""Readers for sources with typed columns: frames and Parquet files."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import time, timezone
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from knnserve.errors import TableError
from knnserve.io.arrow_strings import ArrowStrings, call_arrow_function, to_numpy
from knnserve.io.float32 import widen_floats
from knnserve.io.frames import Frame, collect_frame, is_pandas_frame, to_arrow_table
from knnserve.io.nested_columns import KeyPath, build_column_names, flatten_dicts, flatten_struct
from knnserve.io.number_parsing import infer_number_formats
from knnserve.io.options import ReadOptions, check_column_count, check_table_size
from knnserve.io.table import Column, DeclaredType, Table, format_cell
from knnserve.io.time_zones import find_declared_zone
from knnserve.io.vector_cells import VectorCells

if TYPE_CHECKING:
    import pandas as pd

    from knnserve.io.delta_lake import DeltaProjection

_DEFAULT_OPTIONS = ReadOptions()
_BATCH_CELLS = 2**19
#: A series of at most this length is converted in Python, without Arrow.
_MAX_PYTHON_PATH_ROWS = 200
#: A Python string can contain a lone surrogate, but an Arrow string cannot.
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
_PANDAS_INDEX_PATTERN = re.compile(r"__index_level_\d+__")


def convert_frame_to_table(
    frame: Frame, name: str = "table", options: ReadOptions = _DEFAULT_OPTIONS
) -> Table:
    """Wrap `frame`. A pandas index is not a column, and rows are counted from 0."""
    frame = collect_frame(frame)
    if is_pandas_frame(frame):
        labels = list(frame.columns)
        leaves = [
            leaf for label, series in frame.items() for leaf in _flatten_series(str(label), series)
        ]
    else:
        frame = to_arrow_table(frame)
        labels = frame.column_names
        pairs = zip(labels, frame.columns, strict=True)
        leaves = [leaf for pair in pairs for leaf in _flatten_frame_array(*pair)]
    return Table(
        name,
        _rename_nested_columns(leaves, options),
        np.arange(len(frame)),
        "row",
        has_header=labels != list(range(len(labels))),
        as_is=options.as_is,
        sentinels=options.sentinels,
    )


def _flatten_frame_array(name: str, array: Any) -> list[tuple[KeyPath, Column]]:
    """Convert a column of an Arrow table to the same cells as the equivalent pandas column."""
    import pyarrow as arrow

    if _PANDAS_INDEX_PATTERN.fullmatch(name):
        return []
    # `combine_chunks` does not support every type if there is no chunk.
    array = array.combine_chunks() if array.num_chunks else arrow.nulls(0, array.type)
    if arrow.types.is_timestamp(array.type):
        return [((name,), _convert_timestamps(name, array))]
    return _flatten_array(arrow, name, array)


def _convert_timestamps(name: str, array: Any) -> Column:
    """Format an Arrow `array` of timestamps as `format_cell` does, which Arrow's cast does not."""
    import pyarrow as arrow

    with suppress(arrow.ArrowInvalid):  # The cast would lose nanoseconds, or overflow.
        if array.type.tz is None:
            return Column(name, _format_local_times(arrow, array), declared_type="date")
        if len(array) > _MAX_PYTHON_PATH_ROWS:
            zone = find_declared_zone(array.drop_null()[:1].to_pylist())
            cells = _format_zoned_times(arrow, array.to_pandas())
            return Column(name, cells, declared_type="date", time_zone=zone)
    return _convert_objects(name, array.to_pylist(), "date")


def _format_local_times(arrow: Any, array: Any) -> ArrowStrings:
    cells = _cast_to_strings(arrow, array.cast(arrow.timestamp("us")))
    return cells.apply_function("replace_substring", pattern=".000000", replacement="")


def _format_zoned_times(arrow: Any, series: "pd.Series[Any]") -> list[str]:
    """Format each local time with its UTC offset. Arrow has no daylight saving time after 2037."""
    local_times = series.dt.tz_localize(None)
    codes, offsets = (local_times - series.dt.tz_convert(None)).factorize()
    # A null has the code -1.
    suffixes = [time(tzinfo=timezone(offset)).isoformat()[8:] for offset in offsets] + [""]
    cells = _format_local_times(arrow, arrow.array(local_times)).tolist()
    return [cell + suffixes[code] for cell, code in zip(cells, codes.tolist(), strict=True)]


def _flatten_series(name: str, series: "pd.Series[Any]") -> list[tuple[KeyPath, Column]]:
    """Return one column, or one for each leaf if every value is a struct, a dict or null."""
    if str(getattr(series.dtype, "pyarrow_dtype", "")).startswith("struct<"):
        import pyarrow as arrow

        return _flatten_array(arrow, name, arrow.array(series))
    if series.dtype == object and any(
        issubclass(value_type, Mapping) for value_type in set(map(type, series.to_numpy()))
    ):
        null: Any = None  # pandas accepts None, but its type stubs do not.
        records = series.to_numpy(object, na_value=null).tolist()
        if all(isinstance(record, Mapping | None) for record in records):
            leaves = flatten_dicts(name, records).items()
            return [(keys, _convert_objects(name, values, None)) for keys, values in leaves]
    return [((name,), _convert_series(name, series))]


def _flatten_array(arrow: Any, name: str, array: Any) -> list[tuple[KeyPath, Column]]:
    return [
        (keys, _convert_arrow_array(arrow, name, leaf))
        for keys, leaf in flatten_struct((name,), array)
    ]


def _rename_nested_columns(
    leaves: list[tuple[KeyPath, Column]], options: ReadOptions
) -> list[Column]:
    """Name the leaves as in JSON, so that every format gives the same columns."""
    if all(len(keys) == 1 for keys, _ in leaves):
        return [column for _, column in leaves]
    names = build_column_names([keys for keys, _ in leaves], options.expected_columns)
    return [replace(column, name=name) for (_, column), name in zip(leaves, names, strict=True)]


def _convert_series(name: str, series: "pd.Series[Any]") -> Column:
    """Convert `series` to a numeric column if its dtype allows it, and else to text cells."""
    dtype = series.dtype
    if dtype.kind in "iuf" and (isinstance(dtype, np.dtype) or not series.hasnans):
        return Column(name, series.to_numpy())
    if dtype.kind == "f" and (numpy_dtype := getattr(dtype, "numpy_dtype", None)):
        return Column(name, series.to_numpy(numpy_dtype, na_value=np.nan))
    if dtype.name == "category" and series.cat.categories.dtype.kind == "f":
        series = series.cat.rename_categories(list(widen_floats(series.cat.categories.to_numpy())))
    if dtype.kind == "m":
        return Column(name, series.dt.total_seconds().to_numpy(np.float64, na_value=np.nan))
    is_long = len(series) > _MAX_PYTHON_PATH_ROWS
    is_arrow_backed = getattr(dtype, "storage", "") == "pyarrow"
    is_sparse = dtype.name.startswith("Sparse")
    if is_long and not is_sparse and dtype.kind in ("OUbiu" if is_arrow_backed else "biu"):
        import pyarrow as arrow

        return _convert_arrow_array(arrow, name, arrow.array(series))
    if is_long and dtype.name.startswith("datetime64"):
        import pyarrow as arrow

        if series.dt.tz is None:
            return _convert_timestamps(name, arrow.array(series))
        with suppress(arrow.ArrowInvalid):
            zone = find_declared_zone(series.dropna().iloc[:1].tolist())
            cells = _format_zoned_times(arrow, series)
            return Column(name, cells, declared_type="date", time_zone=zone)
    if is_long and dtype.name == "category":
        categories = _convert_series(name, series.cat.categories.to_series().astype(object))
        levels = categories.to_strings()
        if not _SURROGATE_PATTERN.search("".join(levels)):
            codes = series.cat.codes.to_numpy().astype(np.int64) + 1
            strings = ArrowStrings.from_strings(["", *levels]).take(codes)
            return Column(name, strings, declared_type="category", time_zone=categories.time_zone)
    null: Any = None  # pandas accepts None, but its type stubs do not.
    # Without `astype`, a datetime column would keep NaT instead of `na_value`.
    values = series.astype(object).to_numpy(na_value=null).tolist()
    if dtype.name == "category":
        return _convert_objects(name, values, "category")
    return _convert_objects(name, values, "date" if dtype.kind == "M" else None)


def _convert_objects(name: str, values: list[Any], declared_type: DeclaredType | None) -> Column:
    if vectors := VectorCells.from_objects(values):
        return Column(name, vectors)
    value_types = set(map(type, values)) - {type(None)}
    if declared_type is None and value_types <= {str, bytes}:
        declared_type = "text"
    if value_types == {str}:
        cells = [value.replace("\0", "") if value else "" for value in values]
    else:
        cells = list(map(format_cell, values))
    column = _build_text_column(name, cells, declared_type)
    return replace(column, time_zone=find_declared_zone(values))


def _cast_to_strings(arrow: Any, array: Any) -> ArrowStrings:
    """Format the values of an Arrow `array` as `format_cell` does."""
    cells = array.cast(arrow.large_string())
    cells = ArrowStrings(call_arrow_function("coalesce", cells, "") if cells.null_count else cells)
    return cells.map_cells(format_cell) if cells.has_any_byte(b"\0") else cells


def _build_text_column(
    name: str, texts: Sequence[str], declared_type: DeclaredType | None
) -> Column:
    if declared_type != "text":
        return Column(name, texts, declared_type=declared_type)
    (number_format,) = infer_number_formats([list(texts[:1000])], None, None)
    return Column(name, texts, number_format, declared_type=declared_type)


def read_parquet_chunks(
    file: BinaryIO,
    name: str,
    options: ReadOptions,
    *,
    is_in_memory: bool,
    projection: "DeltaProjection | None",
) -> Iterator[Table]:
    """Yield a Parquet file in chunks, or as one if `is_in_memory`. Rows are numbered from 1."""
    import pyarrow as arrow
    from pyarrow.parquet import ParquetFile

    try:
        # Without a buffer, a row group is loaded entirely, regardless of its size.
        # INT96 timestamps overflow the default unit, nanoseconds, outside the years 1677 to 2262.
        parquet = ParquetFile(
            file, buffer_size=2**16, pre_buffer=False, coerce_int96_timestamp_unit="us"
        )
        row_count, column_count = parquet.metadata.num_rows, parquet.metadata.num_columns
        check_column_count(name, column_count)
        batches: Iterable[Any]
        if is_in_memory or not row_count:
            check_table_size(name, row_count, column_count)
            batches = [parquet.read()]
        else:
            batch_size = max(_BATCH_CELLS // _count_values_per_row(parquet.metadata), 256)
            batches = parquet.iter_batches(batch_size, use_threads=False)
        if utc_columns := find_utc_columns(parquet):
            batches = (declare_utc(batch, utc_columns) for batch in batches)
        rows_read = 0
        number_formats = None
        for batch in map(projection.project_batch, batches) if projection else batches:
            pairs = zip(batch.schema.names, batch.columns, strict=True)
            leaves = [leaf for pair in pairs for leaf in _flatten_array(arrow, *pair)]
            columns = _rename_nested_columns(leaves, options)
            # The number formats of the first batch apply to all later batches.
            number_formats = number_formats or [column.number_format for column in columns]
            columns = [
                replace(
                    column,
                    number_format=number_format,
                    has_name=not _PANDAS_INDEX_PATTERN.fullmatch(column.name),
                )
                for column, number_format in zip(columns, number_formats, strict=True)
            ]
            lines = np.arange(rows_read, rows_read + len(batch)) + 1
            rows_read += len(batch)
            yield Table(
                name,
                columns,
                lines,
                "row",
                as_is=options.as_is,
                sentinels=options.sentinels,
                progress=rows_read / (row_count or 1),
                arrow_batch=batch,
            )
    except (arrow.ArrowException, OSError) as error:
        raise TableError(
            f"{name}: cannot read this as Parquet ({error}). Export or copy the file again."
        ) from error


def _count_values_per_row(metadata: Any) -> int:
    """Return the mean count of scalars and list elements in a row of the largest row group."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    group = max(groups, key=lambda candidate: candidate.num_rows)
    value_count = sum(group.column(index).num_values for index in range(group.num_columns))
    return int(max(value_count // group.num_rows, 1))


def _convert_arrow_array(arrow: Any, name: str, array: Any) -> Column:
    types, arrow_type = arrow.types, array.type
    array = array.combine_chunks() if isinstance(array, arrow.ChunkedArray) else array
    declared_type: DeclaredType | None = "category" if types.is_dictionary(arrow_type) else None
    value_type = arrow_type.value_type if declared_type else arrow_type
    if types.is_string_view(value_type):
        # Few Arrow functions take string views, which are Polars' strings.
        value_type = arrow.large_string()
        array = array.cast(
            arrow.dictionary(arrow_type.index_type, value_type) if declared_type else value_type
        )
    if types.is_floating(arrow_type) or (types.is_integer(arrow_type) and not array.null_count):
        column = Column(name, to_numpy(array))
    elif types.is_floating(value_type):
        numbers = widen_floats(to_numpy(array.dictionary_decode()))
        column = _convert_objects(name, numbers.tolist(), declared_type)
    elif types.is_duration(arrow_type):
        column = Column(name, array.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
    elif types.is_timestamp(arrow_type) or types.is_date(arrow_type) or types.is_time(arrow_type):
        column = _build_text_column(name, _cast_to_strings(arrow, array), "date")
        column = replace(column, time_zone=getattr(arrow_type, "tz", None))
    elif types.is_string(value_type) or types.is_large_string(value_type):
        array.validate(full=True)
        column = _build_text_column(name, _cast_to_strings(arrow, array), declared_type or "text")
    elif types.is_integer(arrow_type) and array.null_count < len(array):
        column = Column(name, _cast_to_strings(arrow, array))
    elif types.is_boolean(arrow_type) and array.null_count < len(array):
        column = Column(name, _cast_to_strings(arrow, array).apply_function("ascii_capitalize"))
    elif vectors := VectorCells.from_arrow(array):
        column = Column(name, vectors)
    else:
        column = _convert_objects(name, array.to_pylist(), declared_type)
    return column


def find_utc_columns(parquet_file: Any) -> set[str]:
    """Return the dotted paths of the INT96 columns, if Spark wrote the file.

    Spark's INT96 timestamps are instants in UTC, but the Parquet type declares no time zone.
    """
    if not any(
        key.startswith(b"org.apache.spark.") for key in parquet_file.metadata.metadata or ()
    ):
        return set()
    return {column.path for column in parquet_file.schema if column.physical_type == "INT96"}


def declare_utc(batch: Any, paths: set[str]) -> Any:
    """Return an Arrow table or record batch in which the timestamps at `paths` are in UTC."""
    import pyarrow as arrow

    def convert_field(field: Any, prefix: str = "") -> Any:
        path = prefix + field.name
        if arrow.types.is_struct(field.type):
            return field.with_type(arrow.struct([convert_field(f, f"{path}.") for f in field.type]))
        return field.with_type(arrow.timestamp("us", "UTC")) if path in paths else field

    schema = arrow.schema(map(convert_field, batch.schema), batch.schema.metadata)
    columns = [array.cast(field.type) for array, field in zip(batch.columns, schema, strict=True)]
    return type(batch).from_arrays(columns, schema=schema)
