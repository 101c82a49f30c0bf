"""Tests of the SQL layer, on SQLite and on PostgreSQL."""

import random
import re
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier

import pytest
from sqlalchemy import create_engine, text

from knnserve.errors import RowStoreError
from knnserve.row_store import RowWrite, open_row_store
from knnserve.row_store.sqlite import SqliteBackend
from knnserve.rows.changes import RowChange
from tests.postgres_support import PASSWORD


@pytest.fixture
def store(store_url):
    with open_row_store(store_url, create=True) as store:
        store.register_model("fruit", "origin-1")
        yield store


@pytest.fixture
def sqlite_store(tmp_path, default_umask):
    with open_row_store(tmp_path / "rows.db", create=True) as store:
        store.register_model("fruit", "origin-1")
        yield store


def read_file_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.iterdir())


def test_store_keeps_latest_change_of_each_id(store):
    sample = {"酸度": 1.5, "note": "'); DROP TABLE knnserve_rows; --\0", "ripe": None}
    store.write_changes("fruit", [RowWrite("a", {"x": 1}), RowWrite("b/%", {"x": 2})])
    writes = [RowWrite("a", {"x": 3}), RowWrite("b/%", None), RowWrite("a", sample)]
    position = store.write_changes("fruit", writes)
    assert position.revision == 5
    changes = [RowChange(4, "b/%", None), RowChange(5, "a", sample)]
    assert store.read_changes("fruit") == (changes, position)
    assert store.read_changes("fruit", 4) == (changes[1:], position)
    assert store.read_changes("fruit", 5) == ([], position)


def test_models_have_separate_rows_and_revisions(store):
    store.register_model("nuts", "origin-2")
    store.write_changes("fruit", [RowWrite("a", {"x": 1}), RowWrite("b", None)])
    store.write_changes("nuts", [RowWrite("a", None)])
    assert store.read_changes("fruit")[0] == [RowChange(1, "a", {"x": 1}), RowChange(2, "b", None)]
    revisions = {name: position.revision for name, position in store.read_positions().items()}
    assert revisions == {"fruit": 2, "nuts": 1}


def test_model_name_is_found_by_origin_and_then_by_name(sqlite_store):
    sqlite_store.register_model("nuts", "origin-2")
    assert sqlite_store.find_model_name(["copy", "fruit"], "origin-2") == "nuts"
    assert sqlite_store.find_model_name(["copy", "fruit"], "origin-3") == "fruit"
    with pytest.raises(RowStoreError, match='named "copy", found "fruit", "nuts"'):
        sqlite_store.find_model_name(["copy"], "origin-3")


def test_concurrent_first_starts_and_writes_are_all_seen_by_poller(store_url):
    barrier = Barrier(5)

    def write_rows(writer_index):
        barrier.wait()
        with open_row_store(store_url, create=True) as store:
            store.register_model("fruit", "")
            for index in range(30):
                store.write_changes("fruit", [RowWrite(f"{writer_index}-{index}", {"x": index})])

    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(write_rows, index) for index in range(4)]
        barrier.wait()
        revisions, last_revision, is_finished = [], 0, False
        with open_row_store(store_url, create=True) as store:
            while not is_finished:
                is_finished = all(future.done() for future in futures)
                changes, (_, last_revision) = store.read_changes("fruit", last_revision)
                revisions += [change.revision for change in changes]
    assert [future.exception() for future in futures] == [None] * 4
    assert revisions == list(range(1, 121))


@pytest.mark.parametrize("create", [False, True])
def test_newer_schema_is_rejected(store, store_url, create):
    is_postgres = store_url.startswith("postgresql")
    engine = create_engine(
        store_url.replace(":", "+psycopg:", 1) if is_postgres else f"sqlite:///{store_url}"
    )
    with engine.begin() as connection:
        connection.execute(text("UPDATE knnserve_schema SET version = 2"))
    engine.dispose()
    with pytest.raises(RowStoreError, match=r"expected schema version 1, found 2\. Upgrade"):
        open_row_store(store_url, create=create)


def test_reader_does_not_create_store(store_url, tmp_path):
    with pytest.raises(RowStoreError, match=r"No such file|expected the table"):
        open_row_store(store_url)
    assert list(tmp_path.iterdir()) == []


def test_other_file_is_rejected_and_unchanged(tmp_path, default_umask):
    path = tmp_path / "table.csv"
    path.write_text("a,b\n" * 100)
    with pytest.raises(RowStoreError, match="not a database"):
        open_row_store(path, create=True)
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("a,b\n" * 100, 0o644)


@pytest.mark.parametrize("is_precreated", [False, True])
def test_sqlite_files_have_mode_600(tmp_path, default_umask, is_precreated):
    path = tmp_path / "rows ?#%41.db"
    if is_precreated:
        path.touch()
    with open_row_store(path, create=True) as store:
        store.register_model("fruit", "")
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}
    assert modes == {path.name + suffix: 0o600 for suffix in ("", "-wal", "-shm")}


def test_old_values_leave_sqlite_files_after_rebalancing(sqlite_store, tmp_path):
    rng, markers_by_id = random.Random(0), {}
    for batch_index in range(60):
        writes = []
        for marker in range(100 * batch_index, 100 * batch_index + 100):
            row_id = str(rng.randrange(1500))
            is_upsert = rng.random() < (0.9 if batch_index < 30 else 0.3)
            markers_by_id[row_id] = marker if is_upsert else None
            sample = {"x": f"<<{marker}>>" * rng.randrange(3, 90)} if is_upsert else None
            writes.append(RowWrite(row_id, sample))
        sqlite_store.write_changes("fruit", writes)
        if batch_index % 5 == 4:
            sqlite_store.erase_old_values()
            stored_markers = set(map(int, re.findall(rb"<<(\d+)>>", read_file_bytes(tmp_path))))
            assert stored_markers == set(markers_by_id.values()) - {None}


def test_erasure_is_retried_after_reader_finishes(sqlite_store, tmp_path):
    sqlite_store.write_changes("fruit", [RowWrite("a", {"x": "private value"})])
    with closing(sqlite3.connect(tmp_path / "rows.db")) as reader:
        reader.executescript("BEGIN; SELECT * FROM knnserve_rows")
        sqlite_store.write_changes("fruit", [RowWrite("a", None)])
        sqlite_store.erase_old_values()
        assert b"private value" in read_file_bytes(tmp_path)
    sqlite_store.erase_old_values()
    assert b"private value" not in read_file_bytes(tmp_path)


def test_deletion_during_erasure_is_erased_by_next_call(sqlite_store, tmp_path, monkeypatch):
    erase_old_values = SqliteBackend.erase_old_values

    def erase_then_delete(backend):
        is_erased = erase_old_values(backend)
        sqlite_store.write_changes("fruit", [RowWrite("a", None)])
        return is_erased

    sqlite_store.write_changes("fruit", [RowWrite("a", {"x": "private value"})])
    with monkeypatch.context() as patch:
        patch.setattr(SqliteBackend, "erase_old_values", erase_then_delete)
        sqlite_store.erase_old_values()
    sqlite_store.erase_old_values()
    assert b"private value" not in read_file_bytes(tmp_path)


def test_write_to_unlinked_sqlite_file_is_not_acknowledged(sqlite_store, tmp_path):
    (tmp_path / "rows.db").unlink()
    with pytest.raises(RowStoreError, match="No such file"):
        sqlite_store.write_changes("fruit", [RowWrite("a", None)])


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://user:{password}@/rows?host={directory}",
        "postgres:///rows?host={directory}&password={password}",
        "postgresql://user:p@{password}@/rows?host={directory}",
        "postgresql://user:{password}/rows?host={directory}",
        "postgresql:/user:{password}@/rows",
        "mysql://user:{password}@/rows",
        "host={directory} password={password}",
    ],
)
def test_error_omits_password(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RowStoreError) as raised:
        open_row_store(template.format(password=PASSWORD, directory=tmp_path), create=True)
    assert PASSWORD not in str(raised.value)
    assert list(tmp_path.iterdir()) == []
