"""`RowStore`: the latest change to each row ID of each model, ordered by revision."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import orjson
from sqlalchemy import Connection, Engine, and_, bindparam, delete, insert, inspect, select, update
from sqlalchemy.engine.interfaces import DBAPICursor
from sqlalchemy.exc import DBAPIError

from knnserve.errors import RowStoreError, format_value
from knnserve.row_store.postgres import PostgresBackend
from knnserve.row_store.sqlite import SqliteBackend
from knnserve.row_store.tables import (
    SCHEMA_VERSION,
    metadata,
    models_table,
    rows_table,
    schema_table,
)
from knnserve.rows.changes import RowChange

_POSTGRES_URL_PATTERN = re.compile(r"postgres(ql)?(\+psycopg)?://")
#: Another database's URL, a mistyped URL, or a libpq connection string.
_CONNECTION_STRING_PATTERN = re.compile(r"://|^postgres(ql)?:|:.*@|\b(host|password)\s*=")

_models, _rows = models_table.c, rows_table.c
_SELECT_ALL_POSITIONS = select(_models.model, _models.store_id, _models.revision)
_SELECT_POSITION = select(_models.store_id, _models.revision).where(
    _models.model == bindparam("name")
)
# One statement reads one snapshot, so the changes always agree with the position.
_SELECT_CHANGES = (
    _SELECT_POSITION.add_columns(_rows.revision, _rows.row_id, _rows.sample)
    .outerjoin(
        rows_table,
        and_(_rows.model == _models.model, _rows.revision > bindparam("after_revision")),
    )
    .order_by(_rows.revision)
)
_ADVANCE_REVISION = (
    update(models_table)
    .where(_models.model == bindparam("name"))
    .values(revision=_models.revision + bindparam("change_count"))
)
_DELETE_ROW = delete(rows_table).where(
    _rows.model == bindparam("model"), _rows.row_id == bindparam("row_id")
)
_WRITE_STATEMENTS = _ADVANCE_REVISION, _SELECT_POSITION, _DELETE_ROW, insert(rows_table)


class RowWrite(NamedTuple):
    """An upsert or a deletion that is not yet committed."""

    row_id: str
    #: The labelled sample by column name, or None to delete the row.
    sample: Mapping[str, Any] | None


class StorePosition(NamedTuple):
    """A model's latest revision. Revisions are comparable only within one `store_id`."""

    store_id: str = ""
    revision: int = 0


class RowStore:
    """A thread-safe row store. Every method raises `RowStoreError` if the database fails."""

    def __init__(self, backend: SqliteBackend | PostgresBackend) -> None:
        self._backend = backend
        #: The file path, or the URL without credentials.
        self.description = backend.description
        #: Whether the files may still contain the values of a deleted or replaced row.
        self.has_old_values = True
        self._write_sql = [
            str(statement.compile(backend.engine)) for statement in _WRITE_STATEMENTS
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the idle connections. A later call opens a new one."""
        self._backend.engine.dispose()

    def create_schema(self) -> None:
        """Create the tables unless they exist. Several processes may call this concurrently."""
        with _translate_errors(self.description):
            with self._backend.engine.begin() as connection:
                self._backend.lock_schema(connection)
                if not self._has_schema(connection):
                    metadata.create_all(connection)
                    connection.execute(insert(schema_table), {"version": SCHEMA_VERSION})
            self._backend.prepare_writes()

    def check_schema(self) -> None:
        """Raise RowStoreError unless the database has the tables of this schema version."""
        with _translate_errors(self.description), self._backend.engine.connect() as connection:
            if not self._has_schema(connection):
                raise RowStoreError(
                    f"row store {self.description}: expected the table {schema_table.name}, found "
                    "none. Pass the same --row-store as to `knnserve serve`."
                )

    def _has_schema(self, connection: Connection) -> bool:
        if not inspect(connection).has_table(schema_table.name):
            return False
        version = connection.scalar(select(schema_table.c.version))
        if version != SCHEMA_VERSION:
            raise RowStoreError(
                f"row store {self.description}: expected schema version {SCHEMA_VERSION}, found "
                f"{version}. Upgrade knnserve to the release that wrote the store."
            )
        return True

    def register_model(self, model_name: str, origin: str) -> StorePosition:
        """Record that a model of `origin` is served as `model_name`, which enables writes to it.

        If that is already recorded, nothing is written, so a server can start on a full disk.
        """
        statement = (
            self._backend.insert(models_table)
            .values(model=model_name, store_id=os.urandom(8).hex(), revision=0, origin=origin)
            .on_conflict_do_update(
                index_elements=[_models.model],
                set_={"origin": origin},
                where=_models.origin != origin,
            )
        )
        with _translate_errors(self.description), self._backend.engine.begin() as connection:
            connection.execute(statement)
            return StorePosition(*connection.execute(_SELECT_POSITION, {"name": model_name}).one())

    def skip_to_revision(self, model_name: str, revision: int) -> None:
        """Ensure that the model's next change gets a revision above `revision`."""
        is_behind = and_(_models.model == model_name, _models.revision < revision)
        with _translate_errors(self.description), self._backend.engine.begin() as connection:
            connection.execute(update(models_table).where(is_behind).values(revision=revision))

    def find_model_name(self, candidate_names: Sequence[str], origin: str) -> str:
        """Return the name under which a model of `origin` was served.

        That is its file's stem if several models were served, and otherwise the name in its card.
        `candidate_names` has these two, in that order.
        """
        with _translate_errors(self.description), self._backend.engine.connect() as connection:
            records = connection.execute(select(_models.model, _models.origin)).all()
        all_names = sorted(name for name, _ in records)
        related_names = [name for name, served_origin in records if served_origin == origin]
        matches = (
            [name for name in candidate_names if name in related_names]
            or (related_names if len(related_names) == 1 else [])
            or [name for name in candidate_names if name in all_names]
        )
        if not matches:
            raise RowStoreError(
                f"row store {self.description}: expected a model named "
                f"{' or '.join(map(format_value, dict.fromkeys(candidate_names)))}, found "
                f"{', '.join(map(format_value, all_names)) or 'none'}. Give the model file the "
                "name under which it is served."
            )
        return matches[0]

    def read_positions(self) -> dict[str, StorePosition]:
        """Return the position of each registered model, by name."""
        with _translate_errors(self.description), self._backend.engine.connect() as connection:
            records = connection.execute(_SELECT_ALL_POSITIONS).all()
        return {name: StorePosition(store_id, revision) for name, store_id, revision in records}

    def read_changes(
        self, model_name: str, after_revision: int = 0
    ) -> tuple[list[RowChange], StorePosition]:
        """Return the changes after `after_revision`, oldest first, and the model's position.

        Revisions commit in order, so a caller that passes the previous position's revision misses
        no change. Both results come from one snapshot of the database.
        """
        parameters = {"name": model_name, "after_revision": after_revision}
        with _translate_errors(self.description), self._backend.engine.connect() as connection:
            records = connection.execute(_SELECT_CHANGES, parameters).all()
        changes = [
            RowChange(revision, row_id, sample and orjson.loads(sample))
            for _, _, revision, row_id, sample in records
            if revision is not None
        ]
        return changes, StorePosition(*records[0][:2]) if records else StorePosition()

    def has_sample(self, model_name: str, row_id: str) -> bool:
        """Return whether the store has the values of the row with `row_id`."""
        statement = select(_rows.revision).where(
            _rows.model == model_name, _rows.row_id == row_id, _rows.sample.is_not(None)
        )
        with _translate_errors(self.description), self._backend.engine.connect() as connection:
            return connection.scalar(statement) is not None

    def write_changes(self, model_name: str, writes: Sequence[RowWrite]) -> StorePosition:
        """Commit one or more `writes` to a registered model in one durable transaction.

        They get consecutive revisions, of which the returned position has the last.
        """
        records_by_id = {
            row_id: {
                "model": model_name,
                "row_id": row_id,
                "revision": revision_offset,
                "sample": self._serialize_sample(sample),
            }
            for revision_offset, (row_id, sample) in enumerate(writes, 1 - len(writes))
        }
        records: list[dict[str, Any]] = list(records_by_id.values())
        parameters = {"name": model_name, "change_count": len(writes)}
        advance_revision, select_position, delete_row, insert_row = self._write_sql
        with _translate_errors(self.description):
            with _begin_driver_transaction(self._backend.engine) as cursor:
                # This locks the model's record until the commit, which orders the revisions.
                cursor.execute(advance_revision, parameters)
                if not cursor.rowcount:
                    raise RowStoreError(
                        f"row store {self.description}: the model {format_value(model_name)} is "
                        "not registered."
                    )
                cursor.execute(select_position, parameters)
                position = StorePosition(*cursor.fetchall()[0])
                for record in records:
                    record["revision"] += position.revision
                cursor.executemany(delete_row, records)
                replaced_count = cursor.rowcount
                cursor.executemany(insert_row, records)
            self._backend.verify_commit()
        if replaced_count:
            self.has_old_values = True
        return position

    def _serialize_sample(self, sample: Mapping[str, Any] | None) -> str | None:
        if sample is None:
            return None
        return self._backend.sample_prefix + orjson.dumps(sample).decode()

    def erase_old_values(self) -> None:
        """Remove the values of deleted and replaced rows from SQLite's files, if any remain.

        A concurrent reader can prevent that, in which case the next call tries again.
        """
        if not self.has_old_values:
            return
        # Clearing the flag afterwards would lose a concurrent write that sets it.
        self.has_old_values = is_erased = False
        try:
            with _translate_errors(self.description):
                is_erased = self._backend.erase_old_values()
        finally:
            if not is_erased:
                self.has_old_values = True


def open_row_store(url: str | os.PathLike[str], *, create: bool = False) -> RowStore:
    """Open the row store at `url`, which is a SQLite file's path or a `postgresql://` URL.

    If `create`, a missing file and missing tables are created. Raises RowStoreError if the store
    is unreachable, is not a row store, or has a newer schema. No message contains a password.
    """
    store = RowStore(_create_backend(os.fspath(url), create=create))
    try:
        if create:
            store.create_schema()
        else:
            store.check_schema()
    except RowStoreError:
        store.close()
        raise
    return store


def _create_backend(url: str, *, create: bool) -> SqliteBackend | PostgresBackend:
    if _POSTGRES_URL_PATTERN.match(url):
        return PostgresBackend(url)
    path = url.removeprefix("sqlite:///")
    if path in ("", ":memory:") or _CONNECTION_STRING_PATTERN.search(path):
        raise RowStoreError(
            "expected the row store to be the path of a SQLite file or a postgresql:// URL. The "
            "value found is not shown, because it may contain a password."
        )
    with _translate_errors(path):
        return SqliteBackend(Path(path), create=create)


@contextmanager
def _begin_driver_transaction(engine: Engine) -> Iterator[DBAPICursor]:
    """Yield a cursor of the database driver, and commit unless the block raises an exception.

    SQLAlchemy's execution layer takes longer than a durable commit of one row to SQLite.
    """
    try:
        with closing(engine.raw_connection()) as connection:
            try:
                yield connection.cursor()
                connection.commit()
            except engine.dialect.loaded_dbapi.Error:
                connection.invalidate()  # The pool would log a traceback for a broken connection.
                raise
    except engine.dialect.loaded_dbapi.Error as error:
        raise DBAPIError(None, None, error) from None


@contextmanager
def _translate_errors(description: str) -> Iterator[None]:
    """Convert a database error to a RowStoreError, without the statement or its parameters."""
    try:
        yield
    except DBAPIError as error:
        # PostgreSQL quotes row values in the lines after the first.
        cause = str(error.orig).partition("\n")[0].rstrip(".")
        raise RowStoreError(f"row store {description}: {cause}.") from None
    except OSError as error:
        raise RowStoreError(f"row store {description}: {error.strerror}.") from None
