"""Tests for listing the partition files of a directory."""

import pytest

from knnserve import TableError
from knnserve.io import read_table
from knnserve.io.partitions import add_partition_columns, list_partition_files


def create_files(directory, *relative_paths):
    for name in relative_paths:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("a,b\n1,2\n")
    return directory


def get_relative_paths(listing):
    return [partition_file.relative_path.as_posix() for partition_file in listing.partition_files]


def test_listing_includes_tables_with_any_name_prefix(tmp_path):
    expected = [".a.csv", ".old/b.tsv", "_2.csv", "_10.csv", "_new/c.CSV.gz", "part-00000"]
    listing = list_partition_files(create_files(tmp_path, *expected, "_SUCCESS", ".part-00000.crc"))
    assert (get_relative_paths(listing), listing.messages) == (expected, [])


def test_listing_reports_skipped_paths(tmp_path):
    internal_paths = ["._a.csv", ".ipynb_checkpoints/a.csv", "_temporary/0/a.csv", "~$a.xlsx"]
    listing = list_partition_files(create_files(tmp_path, "a.csv", "schema.json", *internal_paths))
    assert get_relative_paths(listing) == ["a.csv"]
    assert listing.messages == [
        "Skipped 4 paths (internal to another program): "
        "._a.csv, .ipynb_checkpoints, _temporary, ...",
        "Skipped 1 path (no table extension): schema.json.",
    ]


def test_listing_reports_empty_file(tmp_path):
    (create_files(tmp_path, "a.csv") / "b.csv").touch()
    listing = list_partition_files(tmp_path)
    assert (get_relative_paths(listing), listing.messages) == (
        ["a.csv"],
        ["Skipped 1 path (empty file): b.csv."],
    )


def test_listing_rejects_file_with_compressed_duplicate(tmp_path):
    with pytest.raises(TableError, match=r"both a\.csv and a\.csv\.gz"):
        list_partition_files(create_files(tmp_path, "a.csv", "a.csv.gz"))


def test_listing_uses_json_files_if_no_other_tables_exist(tmp_path):
    assert get_relative_paths(
        list_partition_files(create_files(tmp_path, "a.json", "notes.md"))
    ) == ["a.json"]


def test_listing_follows_symlinks_without_duplicates(tmp_path):
    directory = create_files(tmp_path, "in/may/a.csv", "elsewhere/b.csv", "beside/c.csv") / "in"
    links = {"june": "../elsewhere", "latest": "may", "a.csv": "may/a.csv", "may/up": "../.."}
    for name, target in (links | {"may/loop": ".."}).items():
        (directory / name).symlink_to(target)
    listing = list_partition_files(directory)
    assert get_relative_paths(listing) == ["june/b.csv", "may/a.csv"]
    (duplicate_paths,) = listing.skipped_paths.values()
    assert sorted(map(str, duplicate_paths)) == ["a.csv", "latest", "may/loop", "may/up"]


@pytest.mark.parametrize(
    ("name", "target"), [("b.csv", "missing"), ("june", "missing"), ("self", "self")]
)
def test_listing_rejects_broken_symlink(tmp_path, name, target):
    (create_files(tmp_path, "a.csv") / name).symlink_to(target)
    with pytest.raises(TableError, match=f"{name}: cannot read"):
        list_partition_files(tmp_path)


def test_listing_rejects_directory_without_tables(tmp_path):
    with pytest.raises(TableError, match="found none"):
        list_partition_files(create_files(tmp_path, "notes.md"))


def test_partition_directories_are_read_as_columns(tmp_path):
    create_files(tmp_path, "city=S%C3%A3o%20Paulo/plain/b=9/zip=__HIVE_DEFAULT_PARTITION__/x=1.csv")
    (partition_file,) = list_partition_files(tmp_path).partition_files
    table = add_partition_columns(read_table(partition_file.path), partition_file.partition_values)
    cells = {column.name: column.get_cell(0) for column in table.columns}
    assert cells == {"a": "1", "b": "2", "city": "São Paulo", "zip": ""}
