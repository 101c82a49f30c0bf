"""Parquet output of bulk scoring.

Many writers store a copy of the schema in the file's key-value metadata, and their readers prefer
it to the file's schema, which would hide the added columns. Only entries that are known to stay
valid are therefore copied.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

import numpy as np

from knnserve.batch.output_columns import ScoredTable, make_unique_names
from knnserve.errors import KnnserveError, format_value
from knnserve.io.arrow_strings import ArrowStrings, call_arrow_function, to_arrow
from knnserve.io.partitions import PartitionColumn
from knnserve.responses.dictionary_column import DictionaryColumn
from knnserve.utils.arrays import FloatArray

_SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"
_SPARK_TYPES = {"string": "string", "double": "double", "int64": "long", "bool": "boolean"}
#: These describe the encoding of the input's values: Spark's calendar, and GeoParquet geometries.
_UNCHANGED_KEYS = (
    b"org.apache.spark.version",
    b"org.apache.spark.legacyDateTime",
    b"org.apache.spark.legacyINT96",
    b"org.apache.spark.timeZone",
    b"geo",
)


def update_parquet_metadata(
    metadata: Mapping[bytes, bytes], added_fields: Sequence[Any]
) -> dict[bytes, bytes]:
    """Return the input's `metadata` for a file that also has the Arrow fields `added_fields`."""
    updated = {key: metadata[key] for key in _UNCHANGED_KEYS if key in metadata}
    # An entry that is absent or cannot be updated is omitted, so readers use the file's schema.
    with suppress(LookupError, TypeError, ValueError):
        # Extending Spark's schema preserves the types that only it records, such as ML vectors.
        spark_schema = json.loads(metadata[_SPARK_SCHEMA_KEY])
        spark_schema["fields"] += [
            {
                "name": field.name,
                "type": _SPARK_TYPES[str(field.type)],
                "nullable": True,
                "metadata": {},
            }
            for field in added_fields
        ]
        updated[_SPARK_SCHEMA_KEY] = json.dumps(spark_schema).encode()
    with suppress(LookupError, TypeError, ValueError):
        # pandas would convert the added names to the type of the input's labels, such as int64.
        pandas_schema = json.loads(metadata[b"pandas"]) | {"column_indexes": []}
        updated[b"pandas"] = json.dumps(pandas_schema).encode()
    return updated


_ROW_GROUP_BYTES = 16 * 2**20
#: A column with more distinct values falls back to plain encoding. With Arrow's default of 1 MiB,
#: continuous values take over three times as long to write, and the file is larger.
_MAX_DICTIONARY_BYTES = 2**16


def encode_scores_as_arrow(scores: ScoredTable) -> Any:
    import pyarrow as arrow

    table = _convert_input_columns(arrow, scores)
    input_column_count = table.num_columns
    # A struct's own name is not among the flattened names that `output_columns` avoids.
    names = make_unique_names(scores.output_columns, table.column_names)
    for name, column in zip(names, scores.output_columns.values(), strict=True):
        table = table.append_column(name, _convert_column(arrow, column))
    added_fields = list(table.schema)[input_column_count:]
    return table.replace_schema_metadata(
        update_parquet_metadata(table.schema.metadata or {}, added_fields)
    )


def write_parquet(chunks: Iterable[Any], file: BinaryIO) -> None:
    import pyarrow as arrow
    from pyarrow.parquet import ParquetWriter

    pending_tables: list[Any] = []
    writer, pending_bytes = None, 0
    with ExitStack() as stack:
        for table in chunks:
            writer = writer or stack.enter_context(
                ParquetWriter(file, table.schema, dictionary_pagesize_limit=_MAX_DICTIONARY_BYTES)
            )
            table = (
                table
                if table.schema == writer.schema
                else _cast_to_schema(arrow, table, writer.schema)
            )
            if pending_bytes > _ROW_GROUP_BYTES:
                writer.write_table(arrow.concat_tables(pending_tables))
                pending_tables, pending_bytes = [], 0
            pending_tables.append(table)
            pending_bytes += table.nbytes
        if writer:
            writer.write_table(arrow.concat_tables(pending_tables))


def _cast_to_schema(arrow: Any, table: Any, schema: Any) -> Any:
    """Cast a later file's `table` to the first file's `schema`, if that changes no value."""
    if table.column_names != schema.names:
        if different_names := sorted(set(table.column_names) ^ set(schema.names)):
            raise KnnserveError(
                f"column {format_value(different_names[0])} is a struct in only some of the "
                "input files, but a Parquet file has a single schema. "
                "Write CSV, or score the files separately."
            )
        table = table.select(schema.names)
    columns = []
    for column, field in zip(table.columns, schema, strict=True):
        with suppress(arrow.ArrowException):
            cast = column.cast(field.type)
            if column.type == field.type or cast.cast(column.type).equals(column):
                columns.append(cast)
                continue
        raise KnnserveError(
            f"column {format_value(field.name)} is {field.type} in the first file and "
            f"{column.type} in a subsequent file, but a Parquet column has a single type. "
            "Write CSV, or score the files separately."
        )
    return arrow.table(columns, schema=schema)


def _convert_input_columns(arrow: Any, scores: ScoredTable) -> Any:
    """Return the input columns as an Arrow table.

    Parquet input keeps its types. Other non-feature columns are strings, because a type inferred
    from one chunk might not fit a later one.
    """
    decoded_table, table = scores.decoded_table, scores.decoded_table.table
    if table.arrow_batch is not None:
        return (
            arrow.Table.from_batches([table.arrow_batch])
            if len(table)
            else arrow.table(table.arrow_batch)
        )
    arrays = {}
    for index, values in decoded_table.numeric_columns.items():
        numbers = table.columns[index].parse_numbers() if table.row_errors else values
        arrays[index] = _convert_column(arrow, numbers)
    for index, column in enumerate(table.columns):
        if index not in arrays:
            texts = ArrowStrings.from_strings(column.to_string_sequence())
            nullable_texts = ArrowStrings.from_offsets(
                texts.buffer, texts.offsets, texts.byte_lengths > 0
            )
            arrays[index] = nullable_texts.array.cast(arrow.string())
    # Parquet readers get partition columns from the directory names, and reject duplicates.
    stored_indices = [
        index
        for index, column in enumerate(table.columns)
        if not isinstance(column, PartitionColumn)
    ]
    names = make_unique_names((table.column_names[index] for index in stored_indices), ())
    return arrow.table([arrays[index] for index in stored_indices], names=names)


def _convert_column(arrow: Any, column: DictionaryColumn | FloatArray) -> Any:
    if not isinstance(column, DictionaryColumn):
        return to_arrow(column, np.isfinite(column))
    dictionary: Any = column.dictionary
    if isinstance(dictionary[0], str):
        dictionary_array = ArrowStrings.from_strings(dictionary).array.cast(arrow.string())
    else:
        dictionary_array = to_arrow(np.array(dictionary))
    return call_arrow_function("take", dictionary_array, to_arrow(column.codes, column.codes >= 0))
