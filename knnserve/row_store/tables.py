"""The row store's SQL schema."""

from sqlalchemy import BigInteger, Column, Index, Integer, MetaData, Table, Text

SCHEMA_VERSION = 1

metadata = MetaData()

#: One row. Every later schema version must keep this table, so that older releases can read it.
schema_table = Table("knnserve_schema", metadata, Column("version", Integer, nullable=False))

models_table = Table(
    "knnserve_models",
    metadata,
    Column("model", Text, primary_key=True),
    # A random token, which distinguishes these revisions from those of another store.
    Column("store_id", Text, nullable=False),
    Column("revision", BigInteger, nullable=False),
    # The origin of the model file that was last served under this name.
    Column("origin", Text, nullable=False),
)

#: The latest change to each ID.
rows_table = Table(
    "knnserve_rows",
    metadata,
    Column("model", Text, primary_key=True),
    Column("row_id", Text, primary_key=True),
    Column("revision", BigInteger, nullable=False),
    # The labelled sample as a JSON object, or NULL for a deletion.
    Column("sample", Text),
    Index("knnserve_rows_by_revision", "model", "revision", unique=True),
    sqlite_with_rowid=False,
)
