"""Entry points for reading a table in any format, into memory or as a stream of chunks."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from knnserve.errors import TableError
from knnserve.io.arff_reader import ARFF_START_PATTERN, open_arff_source
from knnserve.io.chunking import iterate_table_chunks
from knnserve.io.concat import (
    align_to_first_file,
    concatenate_file_tables,
    concatenate_table_chunks,
)
from knnserve.io.csv_reader import open_csv_source
from knnserve.io.dataframe_parquet_reader import read_parquet_chunks
from knnserve.io.delta_lake import DeltaProjection, check_data_files
from knnserve.io.input_file import STDIN_PATH, open_input_file
from knnserve.io.json_reader import JSON_START_PATTERN, open_json_source
from knnserve.io.options import ReadOptions
from knnserve.io.partitions import PartitionFile, add_partition_columns, list_partition_files
from knnserve.io.row_source import EmptyFileError, RowSource
from knnserve.io.table import Table
from knnserve.io.text_decoding import LineReader

_DEFAULT_OPTIONS = ReadOptions()

FilePath = str | os.PathLike[str]
#: A path, "-" for standard input, or a request body of delimited text.
TableSource = FilePath | bytes


def read_table(
    source: TableSource | Sequence[FilePath], options: ReadOptions = _DEFAULT_OPTIONS
) -> Table:
    """Read `source` into memory. Several files, or those in a directory, are concatenated."""
    if isinstance(source, bytes):
        return concatenate_table_chunks(stream_table(source, options))
    paths = [Path(source)] if isinstance(source, str | os.PathLike) else list(map(Path, source))
    check_data_files(paths)
    if len(paths) == 1 and not paths[0].is_dir():
        name = _get_display_name(paths[0])
        return concatenate_table_chunks(
            _read_file_chunks(paths[0], name, options, is_in_memory=True)
        )
    files, messages = _list_files(paths)

    def read_files() -> Iterator[Table]:
        for file_name, file in files:
            chunks = _read_file_chunks(
                file.path, file_name, options, is_in_memory=True, projection=file.projection
            )
            yield add_partition_columns(concatenate_table_chunks(chunks), file.partition_values)

    table = concatenate_file_tables(
        _get_display_name(Path(os.path.abspath(paths[0]))), read_files()
    )
    return replace(table, messages=messages + table.messages)


def stream_table(
    source: TableSource,
    options: ReadOptions = _DEFAULT_OPTIONS,
    *,
    name: str | None = None,
    projection: DeltaProjection | None = None,
) -> Iterator[Table]:
    """Yield the rows of one file in chunks. There is at least one chunk, which may be empty.

    `name` replaces the file name in messages. `projection` is set for a Delta table's data file.
    """
    if not isinstance(source, bytes):
        name = name or _get_display_name(Path(source))
        return _read_file_chunks(source, name, options, is_in_memory=False, projection=projection)
    reader = LineReader(io.BytesIO(source), "CSV body", options.encoding, is_request=True)
    return iterate_table_chunks(open_csv_source(reader, options), options)


def stream_files(paths: Sequence[Path], options: ReadOptions = _DEFAULT_OPTIONS) -> Iterator[Table]:
    """Stream several files that have the same columns, in any order, as one table."""
    first_chunk = None
    files, _ = _list_files(list(paths))
    for name, file in files:
        for chunk in stream_table(file.path, options, name=name, projection=file.projection):
            if first_chunk is None:
                first_chunk = chunk
            yield align_to_first_file(chunk, first_chunk)


def stream_each_file(paths: list[Path], options: ReadOptions) -> Iterator[Table]:
    """Stream files and directories whose columns may differ. An empty file is skipped."""
    check_data_files(paths)
    files, messages = _list_files(paths)
    for name, file in files:
        with suppress(EmptyFileError):
            for chunk in stream_table(file.path, options, name=name, projection=file.projection):
                table = replace(chunk, messages=messages + chunk.messages)
                messages = []
                # Without a header, columns are matched by position.
                yield add_partition_columns(
                    table, file.partition_values if table.has_header else {}
                )


def _get_display_name(path: Path) -> str:
    return "standard input" if str(path) == STDIN_PATH else path.name


def _list_files(paths: list[Path]) -> tuple[list[tuple[str, PartitionFile]], list[str]]:
    """Expand directories. Return (display name, file) pairs, and messages about skipped paths."""
    files: list[tuple[str, PartitionFile]] = []
    messages = []
    for path in paths:
        if path.is_dir():
            listing = list_partition_files(path)
            files += [(str(path / file.relative_path), file) for file in listing.partition_files]
            messages += listing.messages
        else:
            name = _get_display_name(path) if str(path) == STDIN_PATH else str(path)
            files.append((name, PartitionFile(path, Path(path.name))))
    real_paths = set()
    for name, file in files:
        if (real_path := os.path.realpath(file.path)) in real_paths:
            raise TableError(f"{name}: this file is listed twice. Remove the duplicate path.")
        real_paths.add(real_path)
    return files, messages


def _read_file_chunks(
    path: FilePath,
    name: str,
    options: ReadOptions,
    *,
    is_in_memory: bool,
    projection: DeltaProjection | None = None,
) -> Iterator[Table]:
    """Open `path` and dispatch to the reader for its format."""
    with open_input_file(path, name, is_in_memory=is_in_memory) as input_file:
        if input_file.file_format == "parquet":
            yield from read_parquet_chunks(
                input_file.file, name, options, is_in_memory=is_in_memory, projection=projection
            )
        elif input_file.file_format == "workbook":
            from knnserve.io.excel_reader import open_excel_source

            yield from iterate_table_chunks(
                open_excel_source(input_file.file, name, options), options
            )
        else:
            reader = LineReader(
                input_file.file,
                name,
                options.encoding,
                input_file.get_progress,
                is_in_memory=is_in_memory,
            )
            with reader.text_stream:
                yield from iterate_table_chunks(_open_text_source(reader, options), options)


def _open_text_source(reader: LineReader, options: ReadOptions) -> RowSource:
    """Detect JSON, ARFF or delimited text. An explicit separator implies delimited text."""
    head = "" if options.separator else reader.read_head(options.skip)
    if JSON_START_PATTERN.match(head):
        return open_json_source(reader, options)
    if ARFF_START_PATTERN.match(head):
        return open_arff_source(reader, options)
    return open_csv_source(reader, options)
