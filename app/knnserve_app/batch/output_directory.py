"""The output directory of a bulk run, whose files appear only if all of them were written."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from knnserve.errors import KnnserveError
from knnserve.io.partitions import PartitionFile
from knnserve.utils.atomic_write import defer_signals, make_temporary_path, unwind_on_termination
from knnserve.utils.permissions import Restrictions, create_output
from knnserve_app.batch.job import FileTask, OutputFormat

PARQUET_EXTENSIONS = ("parquet", "pq")


def infer_output_format(extension: str) -> OutputFormat:
    return "parquet" if extension in PARQUET_EXTENSIONS else "csv"


def plan_file_tasks(
    partition_files: Iterable[PartitionFile],
    output: Path,
    output_format: OutputFormat | None,
    restrictions: Restrictions,
) -> list[FileTask]:
    """Return one task per input file, and mirror the input's subdirectories under `output`."""
    tasks: dict[Path, FileTask] = {}
    for partition_file in partition_files:
        file_format = output_format or infer_output_format(partition_file.extension)
        output_path = output / partition_file.decompressed_path.with_suffix(f".{file_format}")
        if output_path in tasks:
            raise KnnserveError(
                f"{tasks[output_path].input_path} and {partition_file.path} map to the same "
                f"output file, {output_path.name}. Rename one of the input files."
            )
        for parent in reversed(partition_file.relative_path.parents):
            if not (output / parent).exists():
                create_output(output / parent, restrictions, is_directory=True)
        tasks[output_path] = FileTask(
            partition_file.path,
            output_path,
            file_format,
            partition_file.partition_values,
            str(partition_file.relative_path),
            projection=partition_file.projection,
        )
    return list(tasks.values())


@contextmanager
def stage_output_directory(directory: Path, restrictions: Restrictions) -> Iterator[Path]:
    """Yield a staging directory whose files are moved to `directory` if the block succeeds.

    An existing empty directory is filled and never replaced. It may be a mount point or a working
    directory, and its mode, owner and ACL determine who may read the output.
    """
    real_path = Path(os.path.realpath(directory))
    exists = os.path.lexists(real_path)
    staging_directory = make_temporary_path(real_path / "knnserve" if exists else real_path)
    with unwind_on_termination():
        try:
            if exists:
                _check_empty(directory, staging_directory)
            create_output(staging_directory, restrictions, is_directory=True)
            yield staging_directory
            # A worker that was killed leaves its half-written file behind.
            for temp_path in staging_directory.rglob(".*.tmp"):
                if temp_path.is_file():
                    temp_path.unlink(missing_ok=True)
            if exists:
                _check_empty(directory, staging_directory)
                with defer_signals():
                    for entry in list(staging_directory.iterdir()):
                        entry.rename(real_path / entry.name)
            else:
                staging_directory.rename(real_path)
        except OSError as error:
            raise KnnserveError(
                f"{directory}: cannot write the directory ({error.strerror or error}). "
                "Check that its parent exists, is writable and has free space."
            ) from error
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _check_empty(directory: Path, staging_directory: Path) -> None:
    if not directory.is_dir():
        raise KnnserveError(f"-o: expected a new or empty directory, found the file {directory}.")
    # Every new ext4 volume has a lost+found.
    if entries := sorted(set(os.listdir(directory)) - {"lost+found", staging_directory.name}):
        raise KnnserveError(
            f"-o: expected a new or empty directory, but {directory} contains {entries[0]}."
        )
