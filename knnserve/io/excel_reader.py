"""The workbook reader: sheet selection and conversion of cell values to text."""

from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO
from xml.etree.ElementTree import ParseError

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    MergedCellsNotLoaded,
    MergedCellsNotSupported,
    SheetMetadata,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from knnserve.errors import TableError, format_option, format_value
from knnserve.io.input_file import DECOMPRESSION_ERRORS
from knnserve.io.number_parsing import format_unambiguous_number
from knnserve.io.options import ReadOptions, check_table_size
from knnserve.io.row_source import RowBlock, RowSource
from knnserve.io.table import format_cell
from knnserve.io.xlsx_inspection import inspect_sheets, is_xlsx

_BLOCK_ROWS = 2000
#: A sheet is selected automatically if it has this many times the non-empty cells of any other.
_MIN_SHEET_SIZE_RATIO = 5


def open_excel_source(file: BinaryIO, name: str, options: ReadOptions) -> RowSource:
    """Return a source of the rows of `options.sheet`, or by default of the largest sheet."""
    try:
        is_xlsx_file = is_xlsx(file, name)
        with CalamineWorkbook.from_filelike(file) as workbook:
            entries = [e for e in workbook.sheets_metadata if e.typ == SheetTypeEnum.WorkSheet]
        sheet_names = _list_candidate_sheets(entries, name, options.sheet)
        file.seek(0)
        messages_by_sheet: dict[str, list[str]] = {}
        if is_xlsx_file:
            file, messages_by_sheet = inspect_sheets(file, name, sheet_names)
        with CalamineWorkbook.from_filelike(file) as workbook:
            sheets = [_load_sheet(workbook, sheet_name) for sheet_name in sheet_names]
    except (CalamineError, ParseError, KeyError, *DECOMPRESSION_ERRORS) as error:
        raise TableError(
            f"{name}: cannot read this as a workbook or an archive ({error}). "
            "Save it again, without a password, as .xlsx or .csv."
        ) from error
    sheet = sheets[0] if len(sheets) == 1 else _select_largest_sheet(sheets, name, entries)
    check_table_size(name, sheet.height, sheet.width)
    messages = messages_by_sheet.get(sheet.name, [])
    if len(entries) > 1 and options.sheet is None:
        messages.insert(
            0,
            f"Read the sheet {format_value(sheet.name)}; {format_option('sheet')} selects another.",
        )
    return RowSource(name, partial(_iterate_blocks, sheet, options.skip), "row", messages=messages)


def _list_candidate_sheets(
    entries: list[SheetMetadata], name: str, requested_sheet: str | None
) -> list[str]:
    """Resolve `requested_sheet`, a name or a 1-based number, or else list the visible sheets."""
    if requested_sheet is None:
        return [entry.name for entry in entries if entry.visible == SheetVisibleEnum.Visible]
    names_by_key = {str(number): entry.name for number, entry in enumerate(entries, 1)}
    names_by_key |= {entry.name.casefold(): entry.name for entry in entries}
    if requested_sheet.casefold() not in names_by_key:
        raise TableError(
            f"{name}: there is no sheet {format_value(requested_sheet)}. "
            f"{_format_sheet_choices(entries)}"
        )
    return [names_by_key[requested_sheet.casefold()]]


def _format_sheet_choices(entries: list[SheetMetadata]) -> str:
    sheet_names = ", ".join(format_value(entry.name) for entry in entries)
    return f"Set {format_option('sheet')} to one of {sheet_names}."


def _load_sheet(workbook: CalamineWorkbook, sheet_name: str) -> CalamineSheet:
    try:
        return workbook.get_sheet_by_name(sheet_name, load_merged_cells=True)
    except MergedCellsNotSupported:
        return workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)


def _select_largest_sheet(
    sheets: list[CalamineSheet], name: str, entries: list[SheetMetadata]
) -> CalamineSheet:
    """Return the sheet with the most non-empty cells. Raise TableError if ambiguous."""
    cell_counts = [sum(len(row) - row.count("") for row in sheet.to_python()) for sheet in sheets]
    largest_count, second_count, *_ = [*sorted(cell_counts, reverse=True), 0, 0]
    if not sheets or largest_count < _MIN_SHEET_SIZE_RATIO * second_count:
        raise TableError(
            f"{name}: the sheet to read is ambiguous. {_format_sheet_choices(entries)}"
        )
    return sheets[cell_counts.index(largest_count)]


def _get_merged_ranges(sheet: CalamineSheet) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    try:
        return sheet.merged_cell_ranges
    except (MergedCellsNotSupported, MergedCellsNotLoaded):
        return []


def _iterate_blocks(sheet: CalamineSheet, skip_count: int) -> Iterator[RowBlock]:
    cells: list[list[Any]] = sheet.to_python(preserve_errors=True)
    top, left = sheet.start or (0, 0)
    for (first_row, column), (last_row, last_column) in _get_merged_ranges(sheet):
        # A vertically merged cell, such as a group label, applies to every row that it spans.
        if column == last_column and first_row >= top and 0 <= column - left < sheet.width:
            for row in cells[first_row - top + 1 : last_row - top + 1]:
                row[column - left] = cells[first_row - top][column - left]
    for start in range(max(skip_count - top, 0), len(cells), _BLOCK_ROWS):
        rows = [list(map(_format_sheet_cell, row)) for row in cells[start : start + _BLOCK_ROWS]]
        end = start + len(rows)
        yield RowBlock(rows, list(range(top + start + 1, top + end + 1)), end / len(cells))


def _format_sheet_cell(cell: object) -> str:
    if isinstance(cell, float):
        return format_unambiguous_number(cell)
    return cell.value if isinstance(cell, CellError) else format_cell(cell)
