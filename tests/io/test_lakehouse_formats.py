"""Tests of reading a Delta table's current version, and of rejecting Hudi and Iceberg."""

import json
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from knnserve.errors import TableError
from knnserve.io import read_table


@pytest.fixture
def delta_directory(tmp_path):
    """Return a partitioned Delta table from which IDs 2 and 4 were deleted."""
    path = tmp_path / "lake" / "customers"
    rows = pa.table({"id": [1, 2, 3, 4], "region": ["north %", "north %", None, "west"]})
    write_deltalake(path, rows, partition_by=["region"])
    DeltaTable(path).delete("id = 2 or id = 4")
    return path


def read_rows(source, names=("id", "region")):
    columns = {column.name: column.to_strings() for column in read_table(source).columns}
    assert sorted(columns) == sorted(names)
    return sorted(zip(*(columns[name] for name in names), strict=True))


def append_commit(directory, *actions):
    log_directory = directory / "_delta_log"
    version = len(list(log_directory.glob("*.json")))
    (log_directory / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


@pytest.mark.parametrize("source", ["table", "parent", "link", "checkpoint"])
def test_deleted_rows_are_not_read(delta_directory, tmp_path, source):
    path = delta_directory.parent if source == "parent" else delta_directory
    if source == "link":
        path = tmp_path / "links"
        path.mkdir()
        (path / "table").symlink_to(delta_directory)
    if source == "checkpoint":
        DeltaTable(path).create_checkpoint()
        (path / "_delta_log" / f"{0:020}.json").unlink()
    assert read_rows(path) == [("1", "north %"), ("3", "")]


def test_partition_directory_is_read_at_the_current_version(delta_directory):
    assert read_rows(next(delta_directory.glob("region=north*"))) == [("1", "north %")]
    with pytest.raises(TableError, match="no rows here"):
        read_table(delta_directory / "region=west")


def test_removed_file_is_rejected_when_named(delta_directory):
    with pytest.raises(TableError, match="not in the current version of the Delta table"):
        read_table(sorted(delta_directory.glob("region=north*/*.parquet")))
    assert read_rows(list(delta_directory.glob("region=__HIVE*/*.parquet")), ["id"]) == [("3",)]


def test_csv_files_inside_delta_table_are_read_only_when_requested(delta_directory):
    (delta_directory / "exports").mkdir()
    (delta_directory / "exports" / "a.csv").write_text("id,region\n7,east\n")
    assert read_rows(delta_directory / "exports") == [("7", "east")]
    assert len(read_rows(delta_directory)) == 2


def test_column_added_later_is_missing_in_older_rows(delta_directory):
    rows = pa.table({"id": [5], "region": ["east"], "car": [{"doors": 3}]})
    write_deltalake(delta_directory, rows, mode="append", schema_mode="merge")
    assert read_rows(delta_directory, ["id", "car.doors", "region"]) == [
        ("1", "", "north %"),
        ("3", "", ""),
        ("5", "3", "east"),
    ]


def test_deletion_vectors_are_rejected(delta_directory):
    protocol_features = {
        "readerFeatures": ["deletionVectors"],
        "writerFeatures": ["deletionVectors"],
    }
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    append_commit(delta_directory, {"protocol": versions | protocol_features})
    with pytest.raises(TableError, match="uses deletionVectors"):
        read_table(delta_directory)


def test_column_mapping_is_rejected(tmp_path):
    configuration = {"delta.columnMapping.mode": "name"}
    write_deltalake(tmp_path, pa.table({"id": [1]}), configuration=configuration)
    with pytest.raises(TableError, match="uses columnMapping"):
        read_table(tmp_path)


def test_missing_data_file_is_rejected(delta_directory):
    shutil.rmtree(next(delta_directory.glob("region=north*")))
    with pytest.raises(TableError, match="which is not in this directory"):
        read_table(delta_directory)


def test_invalid_log_is_rejected(delta_directory):
    (delta_directory / "_delta_log" / f"{1:020}.json").write_text("{")
    with pytest.raises(TableError, match="cannot read the log of this Delta table"):
        read_table(delta_directory)


def test_error_names_the_extra_when_deltalake_is_not_installed(delta_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(TableError, match=r"Delta table.*knnserve\[delta\]"):
        read_table(delta_directory)


def write_table_with_marker(directory, marker):
    for path in (directory / marker, directory / "data" / "a.parquet"):
        path.parent.mkdir(parents=True)
    (directory / marker).write_text("{}")
    pq.write_table(pa.table({"id": [1]}), directory / "data" / "a.parquet")


@pytest.mark.parametrize("source", [".", "table", "table/data", "table/data/a.parquet"])
@pytest.mark.parametrize(
    ("marker", "format_name"),
    [
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("metadata/00001-2f8ca955-e791-40d1-a50c-e70e09f08f9d.gz.metadata.json", "Iceberg"),
    ],
)
def test_hudi_and_iceberg_are_rejected(tmp_path, source, marker, format_name):
    write_table_with_marker(tmp_path / "table", marker)
    with pytest.raises(TableError, match=f"Apache {format_name} table"):
        read_table(tmp_path / source)


def test_other_metadata_directory_is_not_iceberg(tmp_path):
    write_table_with_marker(tmp_path, "metadata/survey.metadata.json")
    assert read_rows(tmp_path, ["id"]) == [("1",)]
