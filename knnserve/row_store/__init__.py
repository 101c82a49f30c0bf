"""The durable store of the rows written through `/rows`, in SQLite or PostgreSQL.

Importing this package imports SQLAlchemy, so other modules import it only when a store is used.
"""

from knnserve.row_store.store import RowStore, RowWrite, StorePosition, open_row_store

__all__ = ["RowStore", "RowWrite", "StorePosition", "open_row_store"]
