"""The PostgreSQL backend of the row store."""

from typing import Any

from sqlalchemy import Connection, create_engine, event, func, make_url, select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.exc import ArgumentError

from knnserve.errors import RowStoreError

#: libpq's defaults are to wait indefinitely. The URL's query string overrides these.
_CONNECTION_DEFAULTS = {
    "application_name": "knnserve",
    "client_encoding": "utf8",
    "connect_timeout": "3",
    "keepalives_idle": "5",
    "keepalives_interval": "1",
    "tcp_user_timeout": "5000",
}
# The idle timeout releases the lock of a client that stops in the middle of a write.
_SESSION_SETUP = """
SET lock_timeout = '3s';
SET idle_in_transaction_session_timeout = '10s';
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off'
"""
_SCHEMA_LOCK_KEY = int.from_bytes(b"knnserve")


class PostgresBackend:
    """A connection pool for a `postgresql://` URL."""

    insert = staticmethod(insert)
    sample_prefix = ""

    def __init__(self, url_text: str) -> None:
        try:
            url = make_url(url_text)
        except (ArgumentError, ValueError):
            url = None
        # After an unescaped @, the rest of a password would be parsed, and logged, as the host.
        if url is None or "@" in f"{url.host}{url.database}":
            raise RowStoreError(
                "expected a row store URL such as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
                "with special characters percent-encoded. The URL found is not shown, because it "
                "may contain a password."
            )
        self.description = f"postgresql://{url.host or ''}/{url.database or ''}"
        url = url.set(drivername="postgresql+psycopg", query=_CONNECTION_DEFAULTS | dict(url.query))
        try:
            self.engine = create_engine(
                url,
                hide_parameters=True,
                max_overflow=-1,
                isolation_level="READ COMMITTED",
                pool_pre_ping=True,
            )
        except ImportError:
            raise RowStoreError(
                "a PostgreSQL row store requires the package psycopg, which is not installed. "
                "Install the extra: pip install 'knnserve[postgres]'."
            ) from None
        except ArgumentError:
            raise RowStoreError(
                f"row store {self.description}: expected matching hosts and integer ports in the "
                "URL's query string."
            ) from None
        event.listen(self.engine, "connect", _configure_session)

    def lock_schema(self, connection: Connection) -> None:
        connection.execute(select(func.pg_advisory_xact_lock(_SCHEMA_LOCK_KEY)))

    def prepare_writes(self) -> None:
        """Do nothing, since the database server owns the files."""

    def verify_commit(self) -> None:
        """Do nothing, since the database server's acknowledgement is final."""

    def erase_old_values(self) -> bool:
        """Return True. Autovacuum removes dead tuples on its own schedule."""
        return True


def _configure_session(driver_connection: Any, _: object) -> None:
    driver_connection.execute(_SESSION_SETUP)
    driver_connection.commit()
