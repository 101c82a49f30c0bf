"""Tests for spreadsheets, Parquet files and DataFrames."""

import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from knnserve.errors import TableError
from knnserve.io import ReadOptions, convert_frame_to_table, read_table, stream_table

ROWS = [["kind", "size\n(cm)"], ["fig", 1.234], ["007", 985], ["plum", 2]]


def write_workbook(path, merged_range=None, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    if merged_range:
        sheet.merge_cells(merged_range)
    workbook.save(path)
    return path


def test_sheet_locations_use_spreadsheet_row_numbers(tmp_path):
    rows = [[], [None, "Harvest"], [], *([None, *row] for row in ROWS)]
    table = read_table(write_workbook(tmp_path / "a.xlsx", data=rows))
    assert table.column_names == ["kind", "size (cm)"]
    assert table.columns[0].to_strings() == ["fig", "007", "plum"]
    assert table.columns[1].parse_numbers().tolist() == [1.234, 985, 2]
    assert table.format_location(0, "kind") == 'a.xlsx, row 5, column "kind"'


def test_numeric_cell_is_unaffected_by_decimal_comma_text(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", data=[["a", "b"], [1.234, "2,5"], [5.678, "3,5"]])
    actual = [column.parse_numbers().tolist() for column in read_table(path).columns]
    assert actual == [[1.234, 5.678], [2.5, 3.5]]


def test_error_cell_is_retained_and_merged_cell_fills_range(tmp_path):
    rows = [*ROWS, [None, "#DIV/0!"], ["fig", 3], ["fig", 4]]
    table = read_table(write_workbook(tmp_path / "a.xlsx", merged_range="A4:A5", data=rows))
    assert [column.get_cell(3) for column in table.columns] == ["plum", "#DIV/0!"]


def test_sheet_is_selected_automatically_only_if_unambiguous(tmp_path):
    assert len(read_table(write_workbook(tmp_path / "a.xlsx", about=[["Read me"]], data=ROWS))) == 3
    path = write_workbook(tmp_path / "b.xlsx", one=ROWS, two=ROWS[:3])
    with pytest.raises(TableError, match='sheet to one of "one", "two"'):
        read_table(path)
    assert [len(read_table(path, ReadOptions(sheet=sheet))) for sheet in ("TWO", "1")] == [2, 3]
    with pytest.raises(TableError, match='no sheet "three"'):
        read_table(path, ReadOptions(sheet="three"))


@pytest.mark.parametrize("magic_bytes", [b"PK\x03\x04", b"PAR1\x15"])
def test_corrupt_file_is_rejected(tmp_path, magic_bytes):
    (tmp_path / "a").write_bytes(magic_bytes + b"cut short")
    with pytest.raises(TableError, match="cannot read this as"):
        read_table(tmp_path / "a")


def test_parquet_and_dataframe_read_as_equal_cells(tmp_path):
    frame = pd.DataFrame(
        {
            "x": [0.1, np.nan, 3.0],
            "n": pd.array([2**60 + 1, None, 3]),
            "flag": [True, False, None],
            "word": ["NA", None, "007"],
        }
    )
    frame.to_parquet(tmp_path / "a.parquet")
    expected = [
        ["0.1", "", "3"],
        [str(2**60 + 1), "", "3"],
        ["True", "False", ""],
        ["NA", "", "007"],
    ]
    path = tmp_path / "a.parquet"
    for table in (convert_frame_to_table(frame), read_table(path), *stream_table(path)):
        assert [column.to_strings() for column in table.columns] == expected


def test_reading_csv_imports_no_heavy_libraries():
    script = (
        "import sys, knnserve.validation.csv_input, knnserve.io, knnserve_app.cli.predict;"
        "knnserve.io.read_table(b'a,b\\n1,2').columns[0].parse_numbers();"
        "print({'pandas', 'pyarrow', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_open_document_sheet_is_read(tmp_path):
    text_template = (
        '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    )
    number_template = '<table:table-cell office:value-type="float" office:value="{}"/>'
    rows = [
        "".join(
            (text_template if isinstance(value, str) else number_template).format(value)
            for value in row
        )
        for row in ROWS
    ]
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as workbook:
        workbook.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        workbook.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        workbook.writestr("content.xml", f'<table:table table:name="data">{body}</table:table>')
    assert read_table(tmp_path / "a.ods").columns[1].parse_numbers().tolist() == [1.234, 985, 2]


@pytest.mark.parametrize("cell", ["Z1048576", "XFD1048576", "XFD9"])
@pytest.mark.parametrize("sheet", ["data", "about"])
def test_isolated_distant_cell_is_skipped(tmp_path, sheet, cell):
    path = write_workbook(tmp_path / "a.xlsx", about=[["Read me"]], data=ROWS + ROWS[1:] * 3)
    workbook = openpyxl.load_workbook(path)
    workbook[sheet][cell] = "x"
    workbook.save(path)
    table = read_table(path)
    assert (len(table), len(table.columns)) == (12, 2)
    assert (cell in table.messages[-1]) == (sheet == "data")


def test_formula_without_cached_value_is_reported(tmp_path):
    table = read_table(
        write_workbook(tmp_path / "a.xlsx", data=[*ROWS, ["fig", "=B2*2"], ["fig", 3]])
    )
    assert "formulas in B5 have no saved value" in table.messages[0]


def test_binary_text_and_durations_read_as_text_and_seconds(tmp_path):
    frame = pd.DataFrame(
        {"kind": ["Adélie".encode(), None], "lap": pd.to_timedelta([81.5, 9e4], "s")}
    )
    frame.to_parquet(tmp_path / "a.parquet")
    for table in (convert_frame_to_table(frame), read_table(tmp_path / "a.parquet")):
        assert [column.to_strings() for column in table.columns] == [
            ["Adélie", ""],
            ["81.5", "90000"],
        ]
    rows = [["kind", "lap"], *(["a", lap.to_pytimedelta()] for lap in frame["lap"])]
    table = read_table(write_workbook(tmp_path / "a.xlsx", data=rows))
    assert table.columns[1].to_strings() == ["0:01:21.5", "25:00:00"]
