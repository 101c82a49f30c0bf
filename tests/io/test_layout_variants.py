"""Tests that variants of a CSV layout read as the clean file does, or raise TableError."""

import numpy as np
import pytest

from knnserve.errors import TableError, TooLargeError
from knnserve.io import ReadOptions, options, read_table

COLUMN_NAMES = ["kind", "length", "mass"]
EXPECTED_ROWS = [["fig", 1.5, 1200], ["plum", 2.25, 985], ["fig", 0.75, 13400]] * 3
BODY = "fig,1.5,1200\nplum,2.25,985\nfig,0.75,13400\n" * 3
CLEAN_CSV = "kind,length,mass\n" + BODY


def read_text(text, **read_options):
    return read_table(
        text if isinstance(text, bytes) else text.encode(), ReadOptions(**read_options)
    )


def parse_rows(table):
    table.check_rows()
    categories, codes = table.columns[0].factorize_cells()
    numbers = [column.parse_numbers().tolist() for column in table.columns[1:]]
    return [list(row) for row in zip([categories[code] for code in codes], *numbers, strict=True)]


LAYOUT_VARIANTS = {
    "clean": CLEAN_CSV,
    "bom and crlf": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "doubled cr": CLEAN_CSV.replace("\n", "\r\r\n"),
    "no last line end": CLEAN_CSV.rstrip(),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "doubled tab": CLEAN_CSV.replace(",", "\t").replace("\t985", "\t\t985", 1),
    "pipes": CLEAN_CSV.replace(",", "|"),
    "aligned": CLEAN_CSV.replace(",", "   ").replace("fig", " fig"),
    "aligned decimal commas": CLEAN_CSV.replace(",", "  ").replace(".", ","),
    "decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "thousands points": CLEAN_CSV.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands spaces": CLEAN_CSV.replace("13400", "13\u202f400"),
    "thousands commas": CLEAN_CSV.replace("1200", '"1,200"').replace("13400", '"13,400"'),
    "currency": CLEAN_CSV.replace("1200", '"$1,200"').replace("985", "$985"),
    "sep line": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN_CSV.splitlines()),
    "spaces around cells": CLEAN_CSV.replace(",", " , "),
    "trailing separator": CLEAN_CSV.replace("\n", ",\n"),
    "trailing separator on rows only": "kind,length,mass\n" + BODY.replace("\n", ",\n"),
    "empty rows": CLEAN_CSV.replace("985\n", "985\n\n,,\n  \n") + ",,\n",
    "title": "Harvest, by tree\n\n" + CLEAN_CSV,
    "padded title": "Harvest,,\n,,\n" + CLEAN_CSV,
    "export details": "Exported,2024-01-31\nRows,9\n\n" + CLEAN_CSV,
    "comments": "# made by a logger, v2, site B\n" + CLEAN_CSV,
    "commented header": "# " + CLEAN_CSV,
    "group names": "Fruit,Size,Size\n" + CLEAN_CSV,
    "units": "kind,length,mass\n,cm,g\n" + BODY,
    "totals": CLEAN_CSV + "Total,13.5,46755\n",
    "totals without a label": CLEAN_CSV + ",13.5,46755\n",
    "total of one column": CLEAN_CSV + ",,46755\n",
    "means": CLEAN_CSV + "Mean,1.5,5195\n",
    "statistics and a note": CLEAN_CSV + "\nMean,1.5,5195\nMax,2.25,13400\nSource: our orchard\n",
    "mean and deviation": CLEAN_CSV + "\nMean,1.5,5195\nStandard deviation,0.61,5801\n",
    "code fence": f"```csv\n{CLEAN_CSV}```\n",
    "concatenated files": "kind,length,mass\n" + BODY.replace("985\n", "985\nkind,length,mass\n"),
}


@pytest.mark.parametrize("variant", LAYOUT_VARIANTS)
def test_layout_variant_reads_as_clean_csv(variant):
    table = read_text(LAYOUT_VARIANTS[variant])
    assert table.column_names == COLUMN_NAMES
    assert parse_rows(table) == EXPECTED_ROWS


@pytest.mark.parametrize("variant", LAYOUT_VARIANTS)
def test_layout_variant_reads_as_clean_csv_with_expected_columns(variant):
    assert (
        parse_rows(read_text(LAYOUT_VARIANTS[variant], expected_columns=("length", "mass")))
        == EXPECTED_ROWS
    )


@pytest.mark.parametrize("text", [BODY, "Harvest\n\n" + BODY, BODY.replace(",", " ")])
def test_headerless_columns_use_default_names(text):
    table = read_text(text)
    assert table.column_names == ["column_1", "column_2", "column_3"]
    assert parse_rows(table) == EXPECTED_ROWS


def test_mostly_missing_first_row_is_read_as_data():
    assert len(read_text("1,,,,,\n" + "1.5,2,7,4,1,1\n" * 5)) == 6


def test_text_only_header_is_detected_by_unique_values():
    rows = "p,x,s\ne,x,y\ne,b,s\np,b,y\n" * 3
    assert read_text("type,cap,skin\n" + rows).column_names == ["type", "cap", "skin"]
    assert len(read_text(rows)) == 12


@pytest.mark.parametrize("header", ["400,410,420,class", "0,1,2,3"])
def test_evenly_spaced_numbers_are_detected_as_header(header):
    assert read_text(header + "\n" + "0.5,0.25,0.75,1\n" * 6).column_names == header.split(",")


def test_unnamed_row_label_column_uses_default_name():
    table = read_text('"a" "b"\n"1" 0.5 3\n"2" 0.7 4\n"3" 0.2 3\n')
    assert table.column_names == ["column_1", "a", "b"]
    assert table.columns[1].parse_numbers().tolist() == [0.5, 0.7, 0.2]


def test_ambiguous_header_requires_header_option():
    text = "kind,2019,2020\n" + BODY
    with pytest.raises(TableError, match=r"line 1: .* header=True or header=False"):
        read_text(text)
    assert read_text(text, header=True).column_names == ["kind", "2019", "2020"]
    assert len(read_text(text, header=False)) == 10


def test_recurring_text_in_numeric_column_is_not_header():
    assert (
        len(read_text("5more,more,low\n" + "2,2,high\n3,4,low\n5more,4,low\n4,more,high\n" * 4))
        == 17
    )


def test_concatenated_text_only_files_skip_repeated_headers():
    table = read_text("type,cap\np,x\ne,x\ne,b\np,b\n" * 3)
    assert (table.column_names, len(table), table.skipped_row_count) == (["type", "cap"], 12, 2)


def test_first_row_with_unseen_text_is_retained():
    assert len(read_text("kind,length,mass\nkiwi,pending,lost\n" + BODY)) == 10


@pytest.mark.parametrize("separator", ",;\t")
def test_long_quoted_cell_does_not_affect_separator_detection(separator):
    cell = "Steps:" + "\n- called, wrote; waited | asked" * 300
    text = 'a,b,c\n1,fine,2\n3,"CELL",4\n5,fine,6\n'.replace(",", separator)
    table = read_text(text.replace("CELL", cell))
    assert (table.column_names, table.columns[1].to_strings()) == (
        ["a", "b", "c"],
        ["fine", cell, "fine"],
    )


def test_single_text_column_is_not_split_at_spaces():
    table = read_text("division\n" + "East South Central\nPacific\nWest North Central\n" * 4)
    assert (table.column_names, len(table)) == (["division"], 12)


def test_metadata_above_narrow_table_is_skipped():
    assert read_text("Date:,2024\nBy:,me\n\nx,y\n" + "1.5,a\n2.5,b\n" * 3).column_names == [
        "x",
        "y",
    ]


def test_invalid_first_row_is_not_detected_as_units():
    assert len(read_text("kind,length,mass\nfig,unknown,lost\n" + BODY)) == 10


def test_line_numbers_include_titles_empty_rows_and_multiline_cells():
    table = read_text('Title\n\na,b,c\n1,"x\ny",2\n\n3,z,4\n')
    assert table.line_numbers.tolist() == [4, 7]
    assert table.columns[1].to_strings() == ["x\ny", "z"]


@pytest.mark.parametrize(("row", "cell_count"), [("fig,1,5,1200", 4), ("fig,1200", 2)])
def test_row_with_wrong_cell_count_is_rejected(row, cell_count):
    with pytest.raises(TableError, match=f"line 11: expected 3 cells, found {cell_count}"):
        read_text(f"{CLEAN_CSV}{row}\n{BODY}").check_rows()


@pytest.mark.parametrize("remaining_text", ["3,x\n", '3,"x"\n4,y\n'])
def test_unclosed_quote_is_rejected(remaining_text):
    with pytest.raises(TableError, match="line 3: a quote opens"):
        read_text('a,b\n1,x\n2,"x\n' + remaining_text)


def test_encoding_error_names_line_and_option():
    data = (CLEAN_CSV + "pêche,1,2\n").encode("cp1252")
    with pytest.raises(TableError, match=r"line 11: .*charset="):
        read_text(data)
    assert read_text(data, encoding="cp1252").columns[0].to_strings()[-1] == "pêche"
    assert parse_rows(read_text(CLEAN_CSV.encode("utf-16"), encoding="utf-16")) == EXPECTED_ROWS
    with pytest.raises(TableError, match="not a known encoding"):
        read_text(data, encoding="klingon")


def test_ambiguous_decimal_separator_requires_decimal_option():
    text = "a;b\n1.065;2\n985;3\n"
    column = read_text(text).columns[0]
    assert np.isinf(column.parse_numbers()[0])
    assert "Write 1065 or 1.0650" in column.number_format.format_separator_error("1.065")
    assert read_text(text, decimal=",").columns[0].parse_numbers().tolist() == [1065, 985]
    assert read_text(text, decimal=".").columns[0].parse_numbers().tolist() == [1.065, 985]


def test_inconsistent_decimal_separator_in_later_chunk_is_unparsable():
    numbers = read_text("a;b\n" + "1,5;2\n" * 40_000 + "2.5;3\n1,5;2\n").columns[0].parse_numbers()
    assert np.isinf(numbers).nonzero()[0].tolist() == [40_000]


def test_percentage_column_parses_as_fractions_and_rejects_unitless_number():
    assert read_text("a,b\n12.3%,1\n7%,2\n5,3\n").columns[0].parse_numbers().tolist() == [
        0.123,
        0.07,
        np.inf,
    ]


@pytest.mark.parametrize("cell", ["1_000", "inf", "0x10", "<0.01", "12 mm", "1.2.3", "-", "true"])
def test_malformed_number_is_unparsable(cell):
    assert np.isinf(read_text(f"a,b\n1.5,1\n{cell},2\n2.5,3\n").columns[0].parse_numbers()[1])


def test_empty_or_missing_file_is_rejected(tmp_path):
    with pytest.raises(TableError, match="table is empty"):
        read_text(" \n,,\n")
    with pytest.raises(TableError, match="cannot read the file"):
        read_table(tmp_path / "absent.csv")


def test_table_above_size_limits_is_rejected(monkeypatch):
    with pytest.raises(TooLargeError, match="10,000 columns"):
        read_text("1," * 10_001)
    with pytest.raises(TooLargeError, match=r"line 2: .* characters in a line"):
        read_text("a\n" + "x" * 2**21)
    monkeypatch.setattr(options, "MAX_ROWS", 8)
    with pytest.raises(TooLargeError, match="at most 8 rows"):
        read_text(CLEAN_CSV)


@pytest.mark.parametrize("expected_columns", [(), ("length", "mass")])
def test_first_sample_with_dashes_is_not_detected_as_units(expected_columns):
    assert (
        len(read_text("kind,length,mass\nfig,-,-\n" + BODY, expected_columns=expected_columns))
        == 10
    )
    assert (
        len(read_text("kind,length,mass\n-,-,-\n" + BODY, expected_columns=expected_columns)) == 9
    )
