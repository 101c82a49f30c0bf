"""Partitioned tables: listing a directory's data files, and the columns encoded in their paths."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

from knnserve.errors import TableError
from knnserve.io.delta_lake import DeltaProjection, SnapshotCache
from knnserve.io.table import Column, Table
from knnserve.utils.text_normalization import find_name_indices, format_count

_TABLE_EXTENSIONS = (
    *("csv", "tsv", "jsonl", "ndjson", "arff"),
    *("xlsx", "xlsm", "xls", "ods", "parquet", "pq"),
)
#: Read only if there are no other tables, since otherwise they are schemas, READMEs or backups.
_FALLBACK_EXTENSIONS = ("json", "txt", "data", "zip")
_COMPRESSION_SUFFIX_PATTERN = re.compile(r"(\.(gz|bz2|xz|zst))$|(?<=\.[ct]sv)\.zip$", re.IGNORECASE)
#: Spark and Hadoop name partition files like this in every format.
_HADOOP_PART_PATTERN = re.compile(r"part-(?:[mr]-)?\d{5}")

# A data file's name may also start with "_" or ".", so only names from known tools are excluded.
#: These files are skipped without a message.
_MARKER_FILE_PATTERN = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|\..*\.crc|\.DS_Store|lost\+found"
)
_TOOL_FILE_PATTERN = re.compile(
    r"_temporary|_delta_log|_spark_metadata|\.hoodie|\.(spark|hive)-staging.*"
    r"|\.ipynb_checkpoints|\.git|\.dvc|\.snapshots?|\.zfs|\.Trash(es|-\d+)?|\.\..+"
    r"|__MACOSX|\._.*|~\$.*|\.~lock\..*|\.#.*"
)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_MAX_PATHS_PER_MESSAGE = 3


@dataclass(frozen=True)
class PartitionFile:
    """One file of a partitioned table."""

    #: Absolute, so that it is valid in a worker process with another working directory.
    path: Path
    relative_path: Path
    #: Set for a data file of a Delta table.
    projection: DeltaProjection | None = field(default=None, compare=False)

    @property
    def partition_values(self) -> dict[str, str]:
        """The column name and value of each `key=value` parent directory. A null value is ""."""
        pairs = (name.partition("=") for name in self.relative_path.parent.parts)
        return {
            unquote(key): "" if value == _NULL_PARTITION else unquote(value)
            for key, separator, value in pairs
            if key and separator
        }

    @property
    def decompressed_path(self) -> Path:
        """The relative path without a compression suffix such as .gz."""
        name = self.relative_path.name
        return self.relative_path.with_name(_COMPRESSION_SUFFIX_PATTERN.sub("", name) or name)

    @property
    def extension(self) -> str:
        """The lowercase extension before any compression suffix, without the dot."""
        return self.decompressed_path.suffix.lower().removeprefix(".")


@dataclass(frozen=True)
class DirectoryListing:
    """The data files in a directory, and the paths that were skipped."""

    #: In natural sort order of their paths. Never empty.
    partition_files: list[PartitionFile]
    #: The skipped files and directories, by reason.
    skipped_paths: dict[str, list[Path]]

    @property
    def messages(self) -> list[str]:
        """One message for each reason for which paths were skipped."""
        messages = []
        for reason, paths in self.skipped_paths.items():
            examples = ", ".join(map(str, paths[:_MAX_PATHS_PER_MESSAGE]))
            suffix = ", ..." if len(paths) > _MAX_PATHS_PER_MESSAGE else "."
            messages.append(
                f"Skipped {format_count(len(paths), 'path')} ({reason}): {examples}{suffix}"
            )
        return messages


class PartitionColumn(Column):
    """A column whose value comes from a directory name instead of the file's content."""


def list_partition_files(directory: Path) -> DirectoryListing:
    """List each table under `directory` once, recursively and following symbolic links."""
    skipped: defaultdict[str, list[Path]] = defaultdict(list)
    try:
        files = sorted(_walk_directory(directory.resolve(), skipped), key=_make_natural_sort_key)
    except OSError as error:
        raise TableError(
            f"{error.filename}: cannot read this directory entry ({error.strerror}). "
            "Fix its link target or its permissions, or move it out of the directory."
        ) from error
    files = _select_current_files(directory, files, skipped)
    candidates = list(filter(_is_table_file, files))
    if not candidates:
        candidates = [file for file in files if file.extension in _FALLBACK_EXTENSIONS]
    if not candidates:
        extensions = ", ".join(f".{name}" for name in _TABLE_EXTENSIONS + _FALLBACK_EXTENSIONS)
        raise TableError(f"{directory}: expected files that end in {extensions}, found none.")
    candidate_paths = {file.relative_path for file in candidates}
    # Spark writes an empty file for a partition without rows.
    non_empty_files = {f for f in candidates if f.path.stat().st_size or not f.path.is_file()}
    data_files = []
    for file in files:
        if file.relative_path not in candidate_paths:
            skipped["no table extension"].append(file.relative_path)
        elif non_empty_files and file not in non_empty_files:
            skipped["empty file"].append(file.relative_path)
        else:
            data_files.append(file)
    for file in data_files:
        if (
            file.decompressed_path != file.relative_path
            and file.decompressed_path in candidate_paths
        ):
            raise TableError(
                f"{directory}: found both {file.decompressed_path} and {file.relative_path}, "
                "whose rows may be duplicates. Remove one, or rename it if they differ."
            )
    return DirectoryListing(data_files, dict(skipped))


def add_partition_columns(table: Table, partition_values: Mapping[str, str]) -> Table:
    """Append a constant column for each of `partition_values` that `table` does not have."""
    partition_columns = [
        PartitionColumn(key, [value] * len(table))
        for key, value in partition_values.items()
        if not find_name_indices(key, table.column_names)
    ]
    return (
        replace(table, columns=[*table.columns, *partition_columns], raw_lines=None)
        if partition_columns
        else table
    )


def _select_current_files(
    directory: Path, files: list[PartitionFile], skipped: defaultdict[str, list[Path]]
) -> list[PartitionFile]:
    """Return `files` without those that are in a Delta table but not in its current version."""
    cache = SnapshotCache()
    file_snapshots = [(file, *cache.locate_file(file.path)) for file in files]
    # A directory without Parquet files has no Delta data files, even if it is inside a table.
    snapshots = {
        snapshot for file, snapshot, _ in file_snapshots if snapshot and file.extension == "parquet"
    }
    current_files = []
    for file, snapshot, projection in file_snapshots:
        if projection:
            # `add_partition_columns` adds the partition columns that are in the relative path.
            projection = projection.drop_partition_columns(set(file.partition_values))
            current_files.append(replace(file, projection=projection))
        elif snapshot in snapshots:
            skipped["not in the Delta table's current version"].append(file.relative_path)
        else:
            current_files.append(file)
    if snapshots and not current_files:
        raise TableError(f"{directory}: the Delta table's current version has no rows here.")
    return current_files


def _is_table_file(file: PartitionFile) -> bool:
    return (
        bool(file.projection)
        or file.extension in _TABLE_EXTENSIONS
        or bool(_HADOOP_PART_PATTERN.match(file.relative_path.name))
    )


def _make_natural_sort_key(file: PartitionFile) -> list[list[str]]:
    """Return a key that compares digits numerically, so that part-2 precedes part-10."""
    names = file.relative_path.parts
    return [[re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name] for name in names]


def _walk_directory(root: Path, skipped: defaultdict[str, list[Path]]) -> Iterator[PartitionFile]:
    """Yield the files under `root` breadth-first, and add any skipped paths to `skipped`.

    Symbolic links are visited last, so that a file is listed under its real name.
    """
    # A link to an ancestor would cause a cycle, and would include the siblings of `root`.
    visited = {str(ancestor) for ancestor in root.parents}
    path_queue, link_queue = deque([root]), deque[Path]()
    while path_queue or link_queue:
        path = (path_queue or link_queue).popleft()
        file = PartitionFile(path, path.relative_to(root))
        real_path = os.path.realpath(path)
        if real_path in visited:
            skipped["link to a path already visited"].append(file.relative_path)
        elif path.is_dir():
            visited.add(real_path)
            for entry in sorted(path.iterdir()):
                if _MARKER_FILE_PATTERN.fullmatch(entry.name):
                    continue
                if _TOOL_FILE_PATTERN.fullmatch(entry.name):
                    skipped["internal to another program"].append(entry.relative_to(root))
                else:
                    (link_queue if entry.is_symlink() else path_queue).append(entry)
        else:
            if _is_table_file(file) or not path.suffix:
                path.stat()  # Raise for a broken link, so that its rows are not silently omitted.
                visited.add(real_path)
            yield file
