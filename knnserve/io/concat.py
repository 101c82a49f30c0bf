"""Concatenation of a file's chunks, and of several files, into one table."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from knnserve.errors import TableError, format_value
from knnserve.io.number_parsing import UNPARSABLE, NumberFormat, format_unambiguous_number
from knnserve.io.options import check_table_size
from knnserve.io.table import Column, PackedStrings, SourceFile, Table
from knnserve.io.vector_cells import VectorCells
from knnserve.utils.text_normalization import find_name_indices

#: Accepts either decimal separator, and rejects ambiguous numbers such as 1,234.
_COMMON_NUMBER_FORMAT = NumberFormat(ambiguous_separators=".,")


def concatenate_table_chunks(chunks: Iterable[Table]) -> Table:
    """Concatenate the `chunks` of one file in packed form, enforcing the table size limits."""
    packed_columns: list[PackedStrings] = []
    chunk_metadata: list[Table] = []
    row_count = 0
    for chunk in chunks:
        if chunk.arrow_batch is not None:
            return replace(chunk, arrow_batch=None)  # An in-memory Parquet file is a single chunk.
        packed_columns = packed_columns or [PackedStrings() for _ in chunk.columns]
        for packed, column in zip(packed_columns, chunk.columns, strict=True):
            packed.append_cells(column.to_string_sequence())
        row_count += len(chunk)
        check_table_size(chunk.name, row_count, len(packed_columns))
        chunk_metadata.append(replace(chunk, columns=[], raw_lines=None))
    pairs = zip(chunk.columns, packed_columns, strict=True)
    return _merge_row_metadata(chunk_metadata, [replace(c, cells=cells) for c, cells in pairs])


def concatenate_file_tables(name: str, file_tables: Iterable[Table]) -> Table:
    """Concatenate tables that have the same columns, in any order, into one called `name`."""
    tables: list[Table] = []
    for table in file_tables:
        aligned = replace(table, columns=_align_columns(table, tables[0])) if tables else table
        tables.append(aligned)
        check_table_size(name, sum(map(len, tables)), len(table.columns))
    columns = [_concatenate_column(tables, index) for index in range(len(tables[0].columns))]
    renumbered_tables, source_files = [], []
    line_offset = 0
    for table in tables:
        messages = [f"{table.name}: {message}" for message in table.messages]
        renumbered_tables.append(
            replace(table, line_numbers=table.line_numbers + line_offset, messages=messages)
        )
        source_files.append(SourceFile(line_offset, table.name, table.location_unit))
        line_offset += int(table.line_numbers.max(initial=0))
    return replace(
        _merge_row_metadata(renumbered_tables, columns), name=name, source_files=source_files
    )


def align_to_first_file(table: Table, first_table: Table) -> Table:
    """Return a chunk of a later file with the column order and names of `first_table`."""
    if table.column_names == first_table.column_names:
        return table
    columns = _align_columns(table, first_table)
    indices_by_id = {id(column): index for index, column in enumerate(table.columns)}
    order = [indices_by_id[id(column)] for column in columns]
    batch = table.arrow_batch
    # Struct fields have no top-level index; the Parquet writer matches such columns by name.
    if batch is not None and batch.schema.names == table.column_names:
        batch = batch.select(order).rename_columns(first_table.column_names)
    return replace(
        table,
        columns=[
            replace(c, name=name) for c, name in zip(columns, first_table.column_names, strict=True)
        ],
        has_header=first_table.has_header,
        arrow_batch=batch,
        raw_lines=None,
    )


def _merge_row_metadata(tables: Sequence[Table], columns: list[Column]) -> Table:
    """Return a table of `columns` with the line numbers, errors and messages of all `tables`."""
    row_offsets = np.cumsum([0, *map(len, tables)]).tolist()
    row_errors = {
        row_offsets[table_index] + row_index: error
        for table_index, table in enumerate(tables)
        for row_index, error in table.row_errors.items()
    }
    return replace(
        tables[0],
        columns=columns,
        line_numbers=np.concatenate([table.line_numbers for table in tables]),
        row_errors=row_errors,
        messages=[message for table in tables for message in table.messages],
        skipped_row_count=sum(table.skipped_row_count for table in tables),
        progress=1.0,
    )


def _align_columns(table: Table, first_table: Table) -> list[Column]:
    """Return the columns of `table` in the order of `first_table`; by index if unnamed."""
    names = table.column_names
    column_count = len(first_table.columns)
    if names == first_table.column_names or (not table.has_header and len(names) == column_count):
        return table.columns
    matches = {name: find_name_indices(name, names) for name in first_table.column_names}
    order = [indices[0] for indices in matches.values() if len(indices) == 1]
    if sorted(order) == list(range(len(names))) and len(order) == column_count:
        return [table.columns[index] for index in order]
    differences = [
        f"no single {format_value(name)}" for name, indices in matches.items() if len(indices) != 1
    ]
    differences += [
        f"also {format_value(name)}" for index, name in enumerate(names) if index not in order
    ]
    raise TableError(
        f"{table.name}: expected the columns of {first_table.name}, found "
        f"{', '.join(differences[:4]) or 'others'}. All input files must have the same columns."
    )


def _concatenate_column(tables: Sequence[Table], column_index: int) -> Column:
    """Concatenate one column of `tables`: as an array if the dtypes agree, and else as text."""
    non_empty_tables = [table for table in tables if len(table)] or tables
    columns = [table.columns[column_index] for table in non_empty_tables]
    first = tables[0].columns[column_index]
    declared_type = next((column.declared_type for column in columns if column.declared_type), None)
    arrays = [column.cells for column in columns if isinstance(column.cells, np.ndarray)]
    if len(arrays) == len(columns) and len({array.dtype for array in arrays}) == 1:
        return Column(
            first.name, np.concatenate(arrays), has_name=first.has_name, declared_type=declared_type
        )
    if vectors := VectorCells.from_parts([column.cells for column in columns]):
        return Column(first.name, vectors, has_name=first.has_name)
    number_formats = {column.number_format for column in columns}
    has_single_format = len(number_formats) == 1
    cells = PackedStrings()
    for table, column in zip(non_empty_tables, columns, strict=True):
        cells.append_cells(
            column.to_strings() if has_single_format else _convert_to_common_format(table, column)
        )
    number_format = number_formats.pop() if has_single_format else _COMMON_NUMBER_FORMAT
    time_zone = next((column.time_zone for column in columns if column.time_zone), None)
    return Column(
        first.name, cells, number_format, first.has_name, declared_type, time_zone=time_zone
    )


def _convert_to_common_format(table: Table, column: Column) -> Sequence[str]:
    """Return the cells, reformatting numbers that the common format would parse differently."""
    cells = list(column.to_strings())
    original = column.number_format.parse_cells(cells)
    common = _COMMON_NUMBER_FORMAT.parse_cells(cells)
    # A cell that is invalid in its file must not become valid through concatenation.
    table.check_numbers(column, np.where(np.isinf(original) & np.isfinite(common), UNPARSABLE, 0))
    for index in np.flatnonzero(np.isfinite(original) & (original != common)).tolist():
        cells[index] = format_unambiguous_number(float(original[index]))
    return cells
