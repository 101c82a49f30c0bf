"""Dispatch of a bulk job by its output: standard output, a file or a directory."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from knnserve.errors import KnnserveError
from knnserve.io.delta_lake import check_data_files
from knnserve.io.partitions import list_partition_files
from knnserve.utils.atomic_write import is_stream
from knnserve.utils.permissions import restrict_stream
from knnserve_app.batch.job import BatchJob, FileTask, OutputFormat, ProgressCallback
from knnserve_app.batch.output_directory import (
    PARQUET_EXTENSIONS,
    infer_output_format,
    plan_file_tasks,
    stage_output_directory,
)
from knnserve_app.batch.summary import BatchSummary
from knnserve_app.console import STDOUT_PATH, stderr_console


def run_batch_job(
    job: BatchJob,
    tables: list[Path],
    output: Path | None,
    output_format: OutputFormat | None,
    scheduler: str | None,
) -> BatchSummary:
    table, extra_paths = tables[0], tuple(tables[1:])
    if extra_paths and (directory := next(filter(Path.is_dir, tables), None)):
        raise KnnserveError(
            f"expected a single directory or only files as input, found the directory {directory} "
            f"among {len(tables)} paths."
        )
    if table.is_dir():
        if output is None:
            raise KnnserveError(
                f"-o is required because the input {table} is a directory. Set it to a new output "
                "directory."
            )
        return _score_directory(job, table, output, output_format, scheduler)
    if scheduler is not None:
        raise KnnserveError(f"--scheduler: expected a directory to score, found {table}.")
    check_data_files(tables)
    if output is None:
        return _score_to_standard_output(
            job, FileTask(table, STDOUT_PATH, output_format or "csv", extra_input_paths=extra_paths)
        )
    task = FileTask(
        table, output, output_format or _get_output_format(output), extra_input_paths=extra_paths
    )
    with _show_progress() as progress:
        return job.score_to_file(task, progress)


def _score_to_standard_output(job: BatchJob, task: FileTask) -> BatchSummary:
    restrict_stream(1, STDOUT_PATH, job.restrictions)
    # Output is spooled to disk, so that a pipe's reader gets nothing from a failed run.
    with ExitStack() as stack:
        try:
            spool = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            with open(spool.fileno(), "wb", closefd=False) as file, _show_progress() as progress:
                summary = job.score_to_stream(task, file, progress)
        except OSError as error:
            raise KnnserveError(
                f"cannot buffer the output in the temporary directory ({error.strerror}). "
                "Use -o, or set TMPDIR."
            ) from error
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    return summary


def _get_output_format(output: Path) -> OutputFormat:
    extension = output.suffix.lower().removeprefix(".")
    if extension not in ("", "csv", *PARQUET_EXTENSIONS) and not is_stream(output):
        raise KnnserveError(f"-o: expected the file extension .csv or .parquet, found {output}.")
    return infer_output_format(extension)


def _score_directory(
    job: BatchJob,
    directory: Path,
    output: Path,
    output_format: OutputFormat | None,
    scheduler: str | None,
) -> BatchSummary:
    if Path(os.path.realpath(output)).is_relative_to(directory.resolve()):
        raise KnnserveError(
            f"-o: expected a path outside the input directory {directory}, found {output}."
        )
    listing = list_partition_files(directory)
    with (
        stage_output_directory(output, job.restrictions) as staging_directory,
        _show_progress() as progress,
    ):
        tasks = plan_file_tasks(
            listing.partition_files, staging_directory, output_format, job.restrictions
        )
        if scheduler is None:
            summaries = _score_locally(job, tasks, progress)
        else:
            from knnserve_app.batch.dask_cluster import score_on_cluster

            summaries = score_on_cluster(job, tasks, scheduler, progress)
    for note in listing.messages:
        stderr_console.print(note)
    total = BatchSummary.create_empty(len(job.model.schema.names))
    for summary in summaries:
        total.add_summary(summary)
    return total


def _score_locally(
    job: BatchJob, tasks: list[FileTask], progress: ProgressCallback
) -> list[BatchSummary]:
    summaries: list[BatchSummary] = []
    for task in tasks:
        summaries.append(
            job.score_to_file(
                task, lambda fraction: progress((len(summaries) + fraction) / len(tasks))
            )
        )
    return summaries


@contextmanager
def _show_progress() -> Iterator[ProgressCallback]:
    if not stderr_console.is_terminal:
        yield lambda _: None
        return
    from rich.progress import Progress

    with Progress(console=stderr_console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Scoring", total=1.0)
        yield lambda fraction: bar.update(task, completed=fraction)
