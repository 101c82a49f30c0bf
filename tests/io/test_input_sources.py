"""Tests for compressed files, JSON, ARFF, standard input, multiple files and directories."""

import bz2
import gzip
import io
import json
import lzma
import sys
import zipfile

import pandas as pd
import pytest

from knnserve.errors import TableError, TooLargeError
from knnserve.io import ReadOptions, options, read_table, stream_table

RECORDS = [
    {"kind": "fig", "size": 1.234},
    {"kind": "a, 'b'", "size": None},
    {"kind": "", "size": 985},
]
EXPECTED_CELLS = {"kind": ["fig", "a, 'b'", ""], "size": ["1.234", "", "985"]}
CSV = b"kind,size\nfig,1.234\n\"a, 'b'\",\n,985\n"
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


def create_zip(**members):
    """Return a ZIP archive of `members`. An underscore in a name becomes a dot."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name.replace("_", "."), data)
    return file.getvalue()


def get_cells(table):
    return {column.name: list(column.to_strings()) for column in table.columns}


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes `data` to `name` under `tmp_path` and returns the path."""

    def write_input_file(data, name="table"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return path

    return write_input_file


CONTENTS_BY_FORMAT = {
    "gzip": gzip.compress(CSV),
    "bzip2": bz2.compress(CSV),
    "xz": lzma.compress(CSV),
    "zip": create_zip(a_csv=CSV, README_txt="Hello"),
    "zipped parquet": create_zip(a=pd.DataFrame(RECORDS).to_parquet()),
    "json lines": JSON_LINES,
    "json lines, gzip": gzip.compress(JSON_LINES),
    "json lines from windows": b"\xef\xbb\xbf" + JSON_LINES.replace(b"\n", b"\r\n\r\n"),
    "json lines with a comment": b"// Fruit\n" + JSON_LINES,
    "fenced array": f"```json\n{json.dumps(RECORDS)}\n```\n",
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "wrapped array": json.dumps({"count": 3, "data": RECORDS}),
    "arff": "% Fruit\n@RELATION f\n@attribute 'kind' string\n@attribute size real\n@DATA\n"
    "fig, 1.234\n% Late\n'a, \\'b\\'',\n'',985\n",
}


@pytest.mark.parametrize("format_name", CONTENTS_BY_FORMAT)
def test_every_format_reads_as_equivalent_csv(write_file, format_name):
    path = write_file(CONTENTS_BY_FORMAT[format_name])
    for table in (read_table(path), *stream_table(path)):
        assert get_cells(table) == EXPECTED_CELLS
        assert table.columns[1].parse_numbers()[0] == 1.234


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(CSV * 99)[:-20], "cannot decompress"),
        (bz2.compress(CSV)[:-9], "cannot decompress"),
        (create_zip(train_csv=CSV, test_csv=CSV), 'found "train.csv", "test.csv"'),
        (gzip.compress(bytes(257) + b"ustar\0" + bytes(300)), "tar archive"),
        (JSON_LINES + b'{"kind": ', "line 4: this is not valid JSON"),
        (JSON_LINES + b"[1]", "line 4: expected an object"),
        ('{"a":' * 200_000, "nested too deeply"),
        (pd.DataFrame(RECORDS).to_json(), 'orient="records"'),
        ("[]", "table is empty"),
        ("@relation r\n@attribute a real\n@data\n{0 1}\n", "line 4: .* sparse"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_invalid_file_error_names_cause(write_file, data, message):
    with pytest.raises(TableError, match=message):
        read_table(write_file(data))


def test_decompressed_size_is_limited_unless_streaming(write_file, monkeypatch):
    monkeypatch.setattr(options, "MAX_DECOMPRESSED_BYTES", 20_000)
    path = write_file(gzip.compress(b"a,b\n" + b"1,2\n" * 9000))
    with pytest.raises(TooLargeError, match="once decompressed"):
        read_table(path)
    assert sum(map(len, stream_table(path))) == 9000


def test_line_limit_includes_empty_lines(write_file, monkeypatch):
    monkeypatch.setattr(options, "MAX_ROWS", 10)
    with pytest.raises(TooLargeError, match="at most 40 lines"):
        read_table(write_file(gzip.compress(CSV + b"\n" * 50)))


def test_total_row_is_skipped_on_standard_input(monkeypatch):
    data = gzip.compress(b"a,b\n" + b"1,2\n" * 50_000 + b"50000,100000\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    table = read_table("-")
    assert (table.name, len(table), table.skipped_row_count) == ("standard input", 50_000, 1)


def test_json_preserves_digits_and_includes_key_from_last_record(write_file):
    path = write_file(
        '{"id": 123456789012345678901, "on": true}\n' * 30_000 + '{"x": NaN, "id": [1, 2]}'
    )
    cells = get_cells(read_table(path))
    assert [column[0] for column in cells.values()] == ["123456789012345678901", "true", ""]
    assert [column[-1] for column in cells.values()] == ["1; 2", "", "NaN"]


@pytest.mark.parametrize("wrapper_key", ["sample", "inputs"])
def test_prediction_log_features_are_read_without_prefix(write_file, wrapper_key):
    line = {"time": "noon", "model": "cars", wrapper_key: {"model": "T", "age": 3}, "y": "a"}
    lines = [line | {"answer": None}, line | {"answer": {"prediction": "a", "shares": {"a": 1}}}]
    expected_columns = () if wrapper_key == "sample" else ("model", "age")
    table = read_table(
        write_file("\n".join(map(json.dumps, lines))),
        ReadOptions(expected_columns=expected_columns),
    )
    assert {name: column[1] for name, column in get_cells(table).items()} == {
        "time": "noon",
        "record.model": "cars",
        "model": "T",
        "age": "3",
        "y": "a",
        "answer.prediction": "a",
        "answer.shares.a": "1",
    }


def test_arff_nominal_attribute_is_categorical(write_file):
    table = read_table(
        write_file("@relation r\n@attribute a{1,2}\n@attribute b real\n@data\n1,?\n2,3\n")
    )
    assert [column.declared_type for column in table.columns] == ["category", None]
    assert table.format_location(1) == "table, line 6"


def test_files_with_different_formats_and_column_orders_are_concatenated(write_file):
    paths = [
        write_file(CSV, "a.csv"),
        write_file("Size;Kind\n2,5;plum\n1.500;fig\nTotal;\n", "b.csv"),
        write_file(pd.DataFrame({"kind": ["kiwi"], "size": [7.125]}).to_parquet(), "c.parquet"),
    ]
    table = read_table(paths)
    assert get_cells(table)["kind"][3:] == ["plum", "fig", "kiwi"]
    assert table.columns[1].parse_numbers()[[0, 2, 3, 4, 5]].tolist() == [
        1.234,
        985,
        2.5,
        1500,
        7.125,
    ]
    locations = [table.format_location(row).rpartition("/")[2] for row in (2, 3, 5)]
    assert locations == ["a.csv, line 4", "b.csv, line 2", "c.parquet, row 1"]
    assert table.skipped_row_count == 1


def test_mismatched_or_duplicate_files_are_rejected(write_file):
    first_path = write_file(CSV, "a.csv")
    with pytest.raises(TableError, match=r'b.csv: .* no single "size", also "mass"'):
        read_table([first_path, write_file("kind,mass\nfig,1\n", "b.csv")])
    with pytest.raises(TableError, match="listed twice"):
        read_table([first_path, first_path.parent])


def test_directory_is_read_with_partition_columns(write_file):
    write_file(CSV, "fruit/year=2023/part-0.csv")
    write_file(b"", "fruit/year=2023/part-1.csv")
    table = read_table(write_file(gzip.compress(CSV), "fruit/year=2024/part-0.csv.gz").parents[1])
    assert (table.name, get_cells(table)["year"]) == ("fruit", ["2023"] * 3 + ["2024"] * 3)
