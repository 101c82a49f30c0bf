"""Streaming one input file through the model, locally or on a Dask worker."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal

from knnserve.batch.explanation_columns import ExplanationOptions
from knnserve.batch.output_columns import ScoredTable, score_table
from knnserve.io import ReadOptions, Table, stream_table
from knnserve.io.delta_lake import DeltaProjection
from knnserve.io.partitions import add_partition_columns
from knnserve.io.reader import stream_files
from knnserve.io.vector_parsing import format_json_arrays
from knnserve.model import Model
from knnserve.schema.vector import list_vector_names
from knnserve.utils.atomic_write import write_atomically
from knnserve.utils.parallel import map_with_prefetch
from knnserve.utils.permissions import OWNER_ONLY, Restrictions
from knnserve.validation.column_alignment import build_read_options
from knnserve_app.batch.csv_output import encode_scores_as_csv, write_csv
from knnserve_app.batch.parquet_output import encode_scores_as_arrow, write_parquet
from knnserve_app.batch.summary import BatchSummary

_FLUSH_INTERVAL_BYTES = 2**24


class _WriteBehindFile(io.FileIO):
    """A file that starts writing to disk while later rows are scored.

    Linux would otherwise cache the whole output, and the CPUs would idle during the final fsync.
    """

    _unflushed_bytes = 0

    def write(self, data: Any, /) -> int:
        self._unflushed_bytes += (size := super().write(data))
        if self._unflushed_bytes >= _FLUSH_INTERVAL_BYTES:
            self._unflushed_bytes = 0
            with suppress(AttributeError, OSError):  # posix_fadvise is not available everywhere.
                os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return size


@contextmanager
def open_output_file(path: Path, restrictions: Restrictions) -> Iterator[BinaryIO]:
    """Open `path` for an atomic write."""
    with (
        write_atomically(path, restrictions) as temp_path,
        io.BufferedWriter(_WriteBehindFile(temp_path, "w")) as file,
    ):
        yield file


OutputFormat = Literal["csv", "parquet"]
ProgressCallback = Callable[[float], None]

#: For each format, the encoder that threads run in parallel and the sequential writer.
_ENCODERS_AND_WRITERS: dict[
    OutputFormat, tuple[Callable[[ScoredTable], Any], Callable[[Iterable[Any], BinaryIO], None]]
] = {
    "csv": (encode_scores_as_csv, write_csv),
    "parquet": (encode_scores_as_arrow, write_parquet),
}
_MAX_CHUNK_OUTPUT_CELLS = 2**19
_MAX_CHUNK_COST = 10**11
_MAX_EXPLAINED_CHUNK_ROWS = 64


@dataclass(frozen=True)
class FileTask:
    """One input file to score, and its output path."""

    input_path: Path
    output_path: Path
    output_format: OutputFormat
    partition_values: Mapping[str, str] = field(default_factory=dict)
    #: The name for messages, since files in different partitions often have the same base name.
    display_name: str | None = None
    #: Further files, whose rows follow in the same output.
    extra_input_paths: tuple[Path, ...] = ()
    projection: DeltaProjection | None = None


@dataclass(frozen=True)
class BatchJob:
    """The model and options of a bulk run. It is pickled and sent to Dask workers."""

    model: Model
    read_options: ReadOptions
    include_probabilities: bool
    coverage: float
    explanation_options: ExplanationOptions = field(default_factory=ExplanationOptions)
    #: The access restrictions of the model and input files, which the output inherits.
    restrictions: Restrictions = OWNER_ONLY

    @property
    def _max_chunk_rows(self) -> int:
        """The row count of a chunk, which bounds memory use and the delay after Ctrl-C."""
        if self.explanation_options.explain:
            return _MAX_EXPLAINED_CHUNK_ROWS
        columns_per_neighbor = 4 + len(self.model.state.display_columns)
        output_column_count = (
            10
            # A wide feature's encoded values may be far larger than its cells.
            + self.model.schema.has_wide_features * self.model.schema.width
            + self.include_probabilities * len(self.model.classes)
            + self.explanation_options.neighbor_count * columns_per_neighbor
        )
        return max(
            min(
                _MAX_CHUNK_OUTPUT_CELLS // output_column_count,
                _MAX_CHUNK_COST // self.model.cost_per_sample,
            ),
            256,
        )

    def score_to_stream(
        self, task: FileTask, file: BinaryIO, progress: ProgressCallback | None = None
    ) -> BatchSummary:
        """Score the task's input in chunks, and write the result to `file`."""
        summary = BatchSummary.create_empty(len(self.model.schema.names))

        encode, write = _ENCODERS_AND_WRITERS[task.output_format]

        def read_chunks() -> Iterator[Table]:
            options = build_read_options(
                self.model.schema, replace(self.read_options, keep_all_rows=True)
            )
            if task.extra_input_paths:
                chunks = stream_files([task.input_path, *task.extra_input_paths], options)
            else:
                chunks = stream_table(
                    task.input_path, options, name=task.display_name, projection=task.projection
                )
            for table in chunks:
                if table.has_header:  # Otherwise columns are matched by position.
                    table = add_partition_columns(table, task.partition_values)
                yield from table.iterate_chunks(self._max_chunk_rows)

        vector_names = list_vector_names(self.model.schema.features)

        def score_chunk(table: Table) -> tuple[Any, BatchSummary, float]:
            if vector_names:
                columns = [
                    format_json_arrays(c) if c.name in vector_names else c for c in table.columns
                ]
                table = replace(table, columns=columns)
            scores = score_table(
                self.model,
                table,
                proba=self.include_probabilities,
                coverage=self.coverage,
                explanation_options=self.explanation_options,
            )
            return encode(scores), BatchSummary.from_scores(scores), table.progress

        def record_chunks(chunks: Iterable[tuple[Any, BatchSummary, float]]) -> Iterator[Any]:
            for encoded, chunk_summary, fraction in chunks:
                summary.add_summary(chunk_summary)
                yield encoded
                if progress:
                    progress(fraction)

        with closing(map_with_prefetch(score_chunk, read_chunks())) as chunks:
            write(record_chunks(chunks), file)
        return summary

    def score_to_file(
        self, task: FileTask, progress: ProgressCallback | None = None
    ) -> BatchSummary:
        """Score the task's input, and write its output file atomically."""
        with open_output_file(task.output_path, self.restrictions) as file:
            return self.score_to_stream(task, file, progress)
