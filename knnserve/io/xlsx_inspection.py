"""Inspection of .xlsx XML for what calamine does not report: outlying cells and empty formulas.

calamine allocates the full bounding box of a sheet's non-empty cells, so a cell far from the table
must be removed before the sheet is loaded.
"""

import io
import re
import zipfile
from collections.abc import Collection
from typing import BinaryIO
from xml.etree import ElementTree

import numpy as np

from knnserve.errors import format_value
from knnserve.io.options import check_decompressed_size, check_table_size
from knnserve.utils.arrays import BoolArray, IntArray

#: A bounding box with up to this many cells is cheap to load, however sparse it is.
_MAX_UNCHECKED_CELLS = 100_000
#: A cell is outlying if more than this many rows or columns separate it from the table.
_MAX_ROW_DISTANCE, _MAX_COLUMN_DISTANCE = 1000, 100
#: More outlying cells than this, in total or in one row, may be data and are retained.
_MAX_OUTLYING_CELLS, _MAX_OUTLYING_CELLS_PER_ROW = 20, 2

_ROW_NUMBER_PATTERN = re.compile(rb'row r="(\d{1,9})')
_COLUMN_LETTERS_PATTERN = re.compile(rb'c r="([A-Z]{1,3})\d')
#: Groups 2 and 3 are the column letters and the row number.
_NON_EMPTY_CELL_PATTERN = re.compile(
    rb'<((?:\w+:)?c) r="([A-Z]{1,3})(\d{1,9})"[^>]*+(?<!/)>.*?</\1>', re.DOTALL
)
#: A cheap pre-check for `_UNCALCULATED_CELL_PATTERN`.
_EMPTY_FORMULA_PATTERN = re.compile(rb"(?:</f>|<f [^>]*/>)(?:<v ?/>|<v></v>)?</c>")
#: A calculated formula always has a value, unless its result is an empty string (t="str").
_UNCALCULATED_CELL_PATTERN = re.compile(
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f(?:[^>]*/>|[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)


def inspect_sheets(
    file: BinaryIO, name: str, sheet_names: Collection[str]
) -> tuple[BinaryIO, dict[str, list[str]]]:
    """Return the workbook without outlying cells in `sheet_names`, and each sheet's messages."""
    messages: dict[str, list[str]] = {sheet_name: [] for sheet_name in sheet_names}
    modified_members: dict[str, bytes] = {}
    with zipfile.ZipFile(file) as archive:
        for sheet_name, path in _read_sheet_paths(archive).items():
            if sheet_name not in sheet_names:
                continue
            xml = archive.read(path)
            if cells := _find_outlying_cells(xml, f"{name}, sheet {format_value(sheet_name)}"):
                addresses = _format_addresses([cell[2] + cell[3] for cell in cells])
                messages[sheet_name].append(
                    f"Skipped the outlying cells beyond the table: {addresses}."
                )
                modified_members[path] = _remove_matches(xml, cells)
            if _EMPTY_FORMULA_PATTERN.search(xml) and (
                formula_addresses := _UNCALCULATED_CELL_PATTERN.findall(xml)
            ):
                messages[sheet_name].append(
                    f"The formulas in {_format_addresses(formula_addresses)} have no saved value, "
                    "and were read as missing values. Open the workbook in a spreadsheet program "
                    "and save it, so that they are calculated."
                )
        if modified_members:
            file = io.BytesIO()
            with zipfile.ZipFile(file, "w") as new_archive:
                for path in dict.fromkeys(archive.namelist()):
                    new_archive.writestr(path, modified_members.get(path) or archive.read(path))
    file.seek(0)
    return file, messages


def is_xlsx(file: BinaryIO, name: str) -> bool:
    """Return whether `file` is .xlsx, and check the decompressed size of any zip-based workbook."""
    try:
        file.seek(0)
        if file.read(2) != b"PK":
            return False
        with zipfile.ZipFile(file) as archive:
            check_decompressed_size(name, sum(member.file_size for member in archive.infolist()))
            return "xl/workbook.xml" in archive.namelist()
    finally:
        file.seek(0)


def _read_sheet_paths(archive: zipfile.ZipFile) -> dict[str, str]:
    """Return the archive path of each sheet's XML, by sheet name."""
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {element.get("Id"): element.get("Target", "") for element in relationships}
    return {
        sheet.get("name", ""): "xl/" + targets[value].removeprefix("/").removeprefix("xl/")
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        for attribute, value in sheet.items()
        if attribute.endswith("}id")
    }


def _find_outlying_cells(xml: bytes, location: str) -> list[re.Match[bytes]]:
    """Return the few cells far from the table, and check the size of the remaining bounding box."""
    last_row = _ROW_NUMBER_PATTERN.match(xml, max(xml.rfind(b'row r="'), 0))
    width = max(map(_parse_column_letters, set(_COLUMN_LETTERS_PATTERN.findall(xml))), default=0)
    # A non-empty cell takes over 20 bytes of XML, so a dense sheet always returns here.
    if not last_row or int(last_row[1]) * width <= max(_MAX_UNCHECKED_CELLS, len(xml) // 10):
        return []
    cells = list(_NON_EMPTY_CELL_PATTERN.finditer(xml))
    if not cells:
        return []
    rows = np.array([int(cell[3]) for cell in cells])
    columns = np.array([_parse_column_letters(cell[2]) for cell in cells])
    cells_per_row = np.unique(rows, return_counts=True)[1][_compute_dense_ranks(rows)]
    is_in_distant_row = _is_outside_largest_cluster(rows, _MAX_ROW_DISTANCE)
    is_outlying = _is_outside_largest_cluster(columns, _MAX_COLUMN_DISTANCE)
    is_outlying |= is_in_distant_row & (cells_per_row <= _MAX_OUTLYING_CELLS_PER_ROW)
    if is_outlying.sum() > min(_MAX_OUTLYING_CELLS, len(cells) - 1):
        is_outlying[:] = False
    row_count = int(np.ptp(rows[~is_outlying])) + 1
    column_count = int(np.ptp(columns[~is_outlying])) + 1
    check_table_size(location, row_count, column_count)
    return [cells[index] for index in np.flatnonzero(is_outlying)]


def _remove_matches(xml: bytes, matches: list[re.Match[bytes]]) -> bytes:
    bounds = [0, *(offset for match in matches for offset in match.span()), len(xml)]
    return b"".join(xml[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True))


def _compute_dense_ranks(numbers: IntArray) -> IntArray:
    return np.unique(numbers, return_inverse=True)[1]


def _is_outside_largest_cluster(coordinates: IntArray, max_distance: int) -> BoolArray:
    """Cluster `coordinates` by single linkage; return the mask of all but the largest cluster."""
    distinct = np.unique(coordinates)
    is_cluster_start = np.diff(distinct, prepend=distinct[0]) > max_distance
    cluster_ids = np.cumsum(is_cluster_start)[_compute_dense_ranks(coordinates)]
    return np.asarray(cluster_ids != np.bincount(cluster_ids).argmax())


def _parse_column_letters(letters: bytes) -> int:
    """Return the 1-based column number of `letters`, such as 27 for AA."""
    return sum(26**power * (letter - 64) for power, letter in enumerate(reversed(letters)))


def _format_addresses(addresses: list[bytes]) -> str:
    text = b", ".join(addresses[:3]).decode()
    return f"{text} and {len(addresses) - 3:,} more cells" if len(addresses) > 3 else text
