"""The SQLite backend of the row store."""

import os
import sqlite3
import time
from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection, QueuePool, create_engine
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.exc import OperationalError

_FILE_MODE = 0o600
_LOCK_TIMEOUT_MILLISECONDS = 3_000
#: A checkpoint blocks writers while it waits for readers, so it waits only briefly.
_CHECKPOINT_TIMEOUT_MILLISECONDS = 100
_SESSION_SETUP = f"""
PRAGMA busy_timeout = {_LOCK_TIMEOUT_MILLISECONDS};
PRAGMA page_size = 1024;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = ON;
PRAGMA temp_store = MEMORY;
"""


class SqliteBackend:
    """A connection pool for a SQLite file in WAL mode."""

    insert = staticmethod(insert)
    #: Whitespace that moves a sample's JSON into overflow pages. Rebalancing a B-tree leaves stale
    #: copies of cells that `secure_delete` never erases, whereas overflow pages are never copied.
    sample_prefix = ""

    def __init__(self, path: Path, *, create: bool) -> None:
        self.description = str(path)
        self._path = path = Path(os.path.realpath(path))
        if create:
            # Closing a descriptor of an existing file would release this process's SQLite locks.
            with suppress(FileExistsError):
                path.touch(_FILE_MODE, exist_ok=False)
        self._file_status = path.stat()
        self.engine = create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=QueuePool,
            max_overflow=-1,
            hide_parameters=True,
            paramstyle="named",
        )

    def _connect(self) -> sqlite3.Connection:
        # With mode=rw, SQLite does not recreate a deleted file with default permissions.
        connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode=rw",
            uri=True,
            isolation_level="IMMEDIATE",
            check_same_thread=False,
        )
        try:
            connection.executescript(_SESSION_SETUP)
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def lock_schema(self, connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def prepare_writes(self) -> None:
        """Restrict the files to their owner, and enable the write-ahead log."""
        for suffix in "", "-wal", "-shm":
            with suppress(FileNotFoundError):
                if os.stat(path := f"{self._path}{suffix}").st_mode & 0o777 != _FILE_MODE:
                    os.chmod(path, _FILE_MODE)
        with self.engine.connect() as connection:
            page_size = connection.exec_driver_sql("PRAGMA page_size").scalar_one()
        # The maximum payload in a cell of a WITHOUT ROWID table, from SQLite's file format.
        self.sample_prefix = " " * ((page_size - 12) * 64 // 255 - 23)
        deadline = time.monotonic() + _LOCK_TIMEOUT_MILLISECONDS / 1000
        while True:
            try:
                with self.engine.connect() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
                return
            except OperationalError:  # Changing the journal mode ignores busy_timeout.
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def verify_commit(self) -> None:
        """Raise OSError if the file was unlinked, in which case the commit is not durable."""
        if not os.path.samestat(self._path.stat(), self._file_status):
            raise OSError(0, "the file was replaced while it was open. Restart the server")

    def erase_old_values(self) -> bool:
        """Checkpoint and truncate the write-ahead log. Return False if a reader prevented it."""
        with self.engine.connect() as connection:
            execute = connection.exec_driver_sql
            execute(f"PRAGMA busy_timeout = {_CHECKPOINT_TIMEOUT_MILLISECONDS}").close()
            try:
                return not execute("PRAGMA wal_checkpoint(TRUNCATE)").scalar_one()
            finally:
                execute(f"PRAGMA busy_timeout = {_LOCK_TIMEOUT_MILLISECONDS}").close()
