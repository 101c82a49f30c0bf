"""Delta Lake, Hudi and Iceberg tables, whose directories also hold files of deleted rows."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from knnserve.errors import TableError

_EXPORT_REMEDY = "Export its current rows to Parquet or CSV in another directory."
#: The Delta reader features that do not change how a data file is read.
_SUPPORTED_READER_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}


@dataclass(frozen=True)
class DeltaProjection:
    """The columns that a Delta table's log defines for one of its data files."""

    #: The Arrow schema. A file may lack columns that were added later, or have internal ones.
    schema: Any
    #: The file's value of each partition column.
    partition_values: dict[str, Any]

    def project_batch(self, batch: Any) -> Any:
        """Return an Arrow table or record batch with exactly the columns of `schema`."""
        import pyarrow as arrow

        columns = [
            batch[column.name].cast(column.type)
            if column.name in batch.schema.names and column.name not in self.partition_values
            else arrow.repeat(
                arrow.scalar(self.partition_values.get(column.name), column.type), len(batch)
            )
            for column in self.schema
        ]
        return type(batch).from_arrays(columns, names=self.schema.names)

    def drop_partition_columns(self, names: set[str]) -> "DeltaProjection":
        import pyarrow as arrow

        dropped = names & self.partition_values.keys()
        schema = arrow.schema([column for column in self.schema if column.name not in dropped])
        return DeltaProjection(schema, self.partition_values)


@dataclass(frozen=True, eq=False)
class DeltaSnapshot:
    """The current version of a Delta table."""

    root: Path
    #: The data files of this version, by absolute path.
    projections: dict[Path, DeltaProjection]


@dataclass
class SnapshotCache:
    """Finds the table that a path belongs to, and reads each table's log once."""

    _snapshots: dict[Path, DeltaSnapshot | None] = field(default_factory=dict)

    def find_snapshot(self, directory: Path) -> DeltaSnapshot | None:
        """Return the Delta table at or above the real path `directory`; reject other formats."""
        if directory not in self._snapshots:
            snapshot = _read_snapshot(directory)
            if snapshot is None and directory != directory.parent:
                snapshot = self.find_snapshot(directory.parent)
            self._snapshots[directory] = snapshot
        return self._snapshots[directory]

    def locate_file(self, path: Path) -> tuple[DeltaSnapshot | None, DeltaProjection | None]:
        """Return the file's Delta table, and its projection if it is in the current version."""
        # A data file may be a link out of its table, and a link elsewhere may lead into one.
        for location in (Path(os.path.realpath(path.parent), path.name), os.path.realpath(path)):
            if snapshot := self.find_snapshot(Path(location).parent):
                return snapshot, snapshot.projections.get(Path(location))
        return None, None


def check_data_files(paths: list[Path]) -> None:
    """Reject individually specified Parquet files that a table's log may have removed."""
    cache = SnapshotCache()
    for path in paths:
        if path.suffix == ".parquet" and os.path.isfile(path):
            snapshot, projection = cache.locate_file(path)
            if snapshot and not projection:
                raise TableError(
                    f"{path}: this file is not in the current version of the Delta table "
                    f"{snapshot.root}, so its rows may be deleted. Specify the table's directory."
                )


def _read_snapshot(directory: Path) -> DeltaSnapshot | None:
    if os.path.isfile(directory / ".hoodie" / "hoodie.properties"):
        unsupported_format = "Hudi"
    elif os.path.isdir(directory / "_delta_log"):
        return _read_delta_log(directory)
    elif _has_iceberg_metadata(directory):
        unsupported_format = "Iceberg"
    else:
        return None
    raise TableError(
        f"{directory}: this is an Apache {unsupported_format} table, whose files may hold deleted "
        f"rows, and knnserve cannot read its log. {_EXPORT_REMEDY}"
    )


def _has_iceberg_metadata(directory: Path) -> bool:
    metadata_directory = directory / "metadata"
    if not os.path.isdir(metadata_directory):
        return False
    # Iceberg numbers these files: v1.metadata.json, or 00001-UUID.metadata.json.
    patterns = ("v[0-9]*.metadata.json*", "[0-9]*-*-*-*-*-*.metadata.json*")
    return any(any(metadata_directory.glob(pattern)) for pattern in patterns)


def _read_delta_log(root: Path) -> DeltaSnapshot:
    import pyarrow as arrow

    try:
        from deltalake import DeltaTable
    except ImportError:
        raise TableError(
            f"{root}: this is a Delta table, whose files may hold deleted rows. Reading it needs "
            "the deltalake package. Install it with: pip install 'knnserve[delta]'"
        ) from None
    try:
        table = DeltaTable(root)
        unsupported_features = _list_unsupported_features(table)
        schema = arrow.schema(table.schema().to_arrow())
        partition_columns = table.metadata().partition_columns
        actions = arrow.table(table.get_add_actions(flatten=True))
        actions = actions.select(["path", *(f"partition.{name}" for name in partition_columns)])
    except Exception as error:  # deltalake raises plain Exception for some invalid logs.
        reason = str(error).partition("\n")[0]
        raise TableError(
            f"{root}: cannot read the log of this Delta table ({reason}). {_EXPORT_REMEDY}"
        ) from error
    if unsupported_features:
        raise TableError(
            f"{root}: this Delta table uses {', '.join(unsupported_features)}, which knnserve "
            f"cannot read. {_EXPORT_REMEDY}"
        )
    projections = {
        _resolve_data_file(root, action["path"]): DeltaProjection(
            schema, {name: action[f"partition.{name}"] for name in partition_columns}
        )
        for action in actions.to_pylist()
    }
    if not projections:
        raise TableError(f"{root}: the current version of this Delta table has no rows.")
    return DeltaSnapshot(root, projections)


def _list_unsupported_features(table: Any) -> list[str]:
    features = set(table.protocol().reader_features or ()) - {"columnMapping"}
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        features.add("columnMapping")
    return sorted(features - _SUPPORTED_READER_FEATURES)


def _resolve_data_file(root: Path, uri: str) -> Path:
    path = Path(os.path.normpath(root / unquote(uri.removeprefix("file:"))))
    if not path.is_relative_to(root) or not os.path.isfile(path):
        raise TableError(
            f"{root}: the Delta log lists the data file {uri}, which is not in this directory. "
            "Copy the whole table, or export its current rows to Parquet."
        )
    return path
