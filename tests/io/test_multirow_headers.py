"""Tests for headers that span multiple rows."""

import csv
import io

import pandas as pd
import pytest

import knnserve
from knnserve.errors import TableError
from knnserve.io import ReadOptions, read_table
from tests.support import run_cli

BODY = "".join(
    f"{1000 + 37 * row},{row % 7},{('east', 'west')[row % 2]},{'Yes' if row % 7 > 3 else 'No'}\n"
    for row in range(60)
)
COLUMN_NAMES = ["id", "visits", "region", "renew"]
HEADER_ROW = "id,visits,region,renew\n"
IMPORT_IDS = ",".join(f'"{{""ImportId"":""QID{index}""}}"' for index in range(4)) + "\n"
QUESTION_HEADER = "Your id,How many visits?,Which region?,Would you renew?\n"
EXPORT_HEADERS = {
    "surveymonkey": (HEADER_ROW + ",Open-Ended Response,Response,Response\n", COLUMN_NAMES),
    "qualtrics": (HEADER_ROW + QUESTION_HEADER + IMPORT_IDS, COLUMN_NAMES),
    "orange": (HEADER_ROW + "string,continuous,discrete,discrete\nmeta,,,class\n", COLUMN_NAMES),
    "orange letters": (HEADER_ROW + "s,c,east west,d\n,,,class\n", COLUMN_NAMES),
    "orange without flags": (
        HEADER_ROW + "string,continuous,discrete,discrete\n,,,\n",
        COLUMN_NAMES,
    ),
    "matrix": ("id,Travel,,renew\n,visits,region,Response\n", COLUMN_NAMES),
    "merged cells": ("id,Travel,,renew\n,visits,region,\n", COLUMN_NAMES),
    "repeated names": ("id,A,B,B\nid,x,x,y\n", ["id", "A", "B - x", "B - y"]),
}


def read_text(text, **options):
    return read_table(text.encode(), ReadOptions(**options))


@pytest.mark.parametrize("title", ["", "Customer survey\n\n"])
@pytest.mark.parametrize(("header", "names"), EXPORT_HEADERS.values(), ids=EXPORT_HEADERS)
def test_export_header_is_read_with_or_without_the_option(header, names, title):
    for header_rows in None, header.count("\n"):
        table = read_text(title + header + BODY, header_rows=header_rows)
        assert (table.column_names, len(table), table.columns[0].get_cell(0)) == (names, 60, "1000")


@pytest.mark.parametrize("header_rows", [None, 2])
def test_spreadsheet_header_is_read_like_text(tmp_path, header_rows):
    import openpyxl

    workbook = openpyxl.Workbook()
    for row in csv.reader(io.StringIO(EXPORT_HEADERS["matrix"][0] + BODY)):
        workbook.active.append(row)
    workbook.active.merge_cells("B1:C1")
    workbook.active.merge_cells("A1:A2")
    workbook.save(tmp_path / "survey.xlsx")
    table = read_table(tmp_path / "survey.xlsx", ReadOptions(header_rows=header_rows))
    assert (table.column_names, len(table)) == (COLUMN_NAMES, 60)


def test_concatenated_exports_skip_all_header_rows():
    assert len(read_text((EXPORT_HEADERS["qualtrics"][0] + BODY) * 2)) == 120


@pytest.mark.parametrize(
    ("extra_rows", "row_count"),
    [
        (QUESTION_HEADER, 2),
        (QUESTION_HEADER + "int,int,text,text\n", 3),
        (",,,outcome\n", 2),
        ('"Your\nid",Visits?,Where?,Again?\n', 2),
    ],
)
def test_unrecognized_header_row_requires_header_rows_option(extra_rows, row_count):
    with pytest.raises(TableError, match=rf"line 2.*header_rows={row_count} .*header_rows=1 "):
        read_text(HEADER_ROW + extra_rows + BODY)
    table = read_text(HEADER_ROW + extra_rows + BODY, header_rows=row_count)
    assert (table.column_names, len(table)) == (COLUMN_NAMES, 60)
    assert len(read_text(HEADER_ROW + extra_rows + BODY, header_rows=1)) == 59 + row_count


def test_numeric_header_row_below_a_title_is_read_with_the_option():
    text = "Sales report\nid,Sales,,renew\n,2023,2024,\n" + "7,1.5,2.5,No\n8,3.5,1.5,Yes\n" * 10
    table = read_text(text, header_rows=2)
    assert (table.column_names, len(table)) == (["id", "2023", "2024", "renew"], 20)


@pytest.mark.parametrize(
    "rows",
    [
        "5,3,north,Maybe\n",
        ",,north,Yes\n",
        ",,,Yes\n",
        ",,Response,Response\n5,1,Response,Response\n",
        ",,discrete,continuous\n5,1,discrete,No\n",
    ],
)
def test_unusual_first_sample_is_retained(rows):
    assert len(read_text(HEADER_ROW + rows + BODY)) == 60 + rows.count("\n")


def test_known_category_is_not_detected_as_header():
    options = {
        "expected_columns": tuple(COLUMN_NAMES),
        "known_categories": (("Response", "Relapse"),),
    }
    assert len(read_text(HEADER_ROW + ",,Response,Response\n", **options)) == 1


@pytest.mark.parametrize(
    "options", [{"header_rows": 0}, {"header_rows": "2"}, {"header_rows": 2, "header": False}]
)
def test_invalid_header_rows_is_rejected(options):
    with pytest.raises(TableError, match="header_rows"):
        ReadOptions(**options)


@pytest.mark.parametrize("header", [EXPORT_HEADERS["matrix"][0], HEADER_ROW + QUESTION_HEADER])
def test_dataframe_requires_and_accepts_header_rows(header):
    frame = pd.read_csv(io.StringIO(header + BODY))
    with pytest.raises(TableError, match=r"row 0.*header_rows=2"):
        knnserve.train(frame, "renew")
    trained = knnserve.train(frame, "renew", header_rows=2, search="quick")
    assert list(trained.model.classes) == ["No", "Yes"]
    with pytest.raises(TableError, match="header_rows=2"):
        knnserve.evaluate(trained, frame)
    assert knnserve.evaluate(trained, frame, header_rows=2)["rows"]["scored"] == 60
    assert sorted(knnserve.audit(frame, "renew", header_rows=2).index) == list(range(1, 61))


def test_predict_and_add_recognize_training_header(tmp_path):
    (tmp_path / "first.csv").write_text(HEADER_ROW + QUESTION_HEADER + BODY)
    (tmp_path / "later.csv").write_text(
        HEADER_ROW + QUESTION_HEADER + "1,6,east,Yes\n2,0,west,No\n"
    )
    train_arguments = "train", "first.csv", "--target", "renew", "--search", "quick"
    assert "--header-rows 2" in run_cli(*train_arguments, cwd=tmp_path).stderr
    assert run_cli(*train_arguments, "--header-rows", "2", cwd=tmp_path).returncode == 0
    arguments = "model.joblib", "later.csv"
    assert "Scored 2 of 2 rows" in run_cli("predict", *arguments, cwd=tmp_path).stderr
    assert run_cli("add", *arguments, cwd=tmp_path).returncode == 0
    model = knnserve.load(tmp_path / "model.joblib")
    assert (len(model.state.row_numbers), list(model.classes)) == (62, ["No", "Yes"])
