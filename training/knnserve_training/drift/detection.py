"""Comparison of a stream of tables with a model's reference rows, in constant memory.

Every row counts towards the features' histograms. Only a uniform sample is predicted, because a
prediction costs far more than reading a row.
"""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from knnserve.drift.kernel import ROW_COUNT_INDEX
from knnserve.drift.reference import DriftReference
from knnserve.drift.report import build_report
from knnserve.drift.report_types import DriftReport
from knnserve.errors import TableError
from knnserve.io import ReadOptions, Table
from knnserve.io.options import MAX_MAGNITUDE
from knnserve.io.reader import stream_each_file
from knnserve.model import Model
from knnserve.utils.parallel import map_with_prefetch
from knnserve.validation.column_alignment import align_columns, build_read_options
from knnserve_training.drift.log_records import RecordSelector
from knnserve_training.drift.reservoir import Reservoir
from knnserve_training.drift.samples import (
    MALFORMED_SUBJECT,
    Occurrences,
    SampleBlock,
    decode_samples,
)
from knnserve_training.drift.timeline import PeriodCounts, Timeline

MAX_PREDICTED_ROWS = 20_000
#: These bound the memory for text and vector features, whose encoding has many columns.
_MAX_RESERVOIR_ELEMENTS = 2**23
_MAX_BLOCK_ELEMENTS = 2**20
_MAX_INPUT_NOTES = 10
#: If more of the rows equal a reference row, the input may be the training table.
_MAX_MATCH_FRACTION = 0.5


@dataclass(frozen=True)
class DriftResult:
    """The drift of all rows, and of each period if a timeline was requested and is possible."""

    report: DriftReport
    timeline: Timeline | None


def compare_files(
    model: Model, paths: list[Path], options: ReadOptions, *, with_timeline: bool = False
) -> DriftResult:
    """Apply `compare_tables` to files and directories, or to standard input for the path "-"."""
    options = build_read_options(model.schema, replace(options, skip_invalid_json=True))
    return compare_tables(model, stream_each_file(paths, options), with_timeline=with_timeline)


def compare_tables(
    model: Model, tables: Iterable[Table], *, with_timeline: bool = False
) -> DriftResult:
    """Compare the rows of `tables`, which may differ in their columns, with the reference rows.

    Raises TableError if there is no row or most rows are malformed, and SampleError if a table
    lacks most of the features.
    """
    model = model.tolerating("all")
    reference = DriftReference.from_model(model)
    selector = RecordSelector(model)
    counters = {is_matching: _RowCounter(model, reference) for is_matching in (True, False)}
    max_block_rows = max(_MAX_BLOCK_ELEMENTS // model.schema.width, 1)
    chunks = (
        (is_matching, chunk)
        for table in tables
        for is_matching, records in selector.split_records(align_columns(model.schema, table))
        for chunk in records.iterate_chunks(max_block_rows)
    )

    def decode_chunk(item: tuple[bool, Table]) -> tuple[bool, SampleBlock]:
        return item[0], decode_samples(model, item[1], with_timestamps=with_timeline)

    with closing(map_with_prefetch(decode_chunk, chunks)) as blocks:
        for is_matching, block in blocks:
            counters[is_matching].add_block(block)
    uses_matching_records, notes = selector.choose_records()
    return counters[uses_matching_records].build_result(notes)


class _RowCounter:
    """The counts, the sample to predict and the notes for the blocks that were read so far."""

    def __init__(self, model: Model, reference: DriftReference) -> None:
        self._model, self._reference = model, reference
        self._period_counts = PeriodCounts(reference)
        width = model.schema.width
        self._reservoir = Reservoir(
            min(MAX_PREDICTED_ROWS, _MAX_RESERVOIR_ELEMENTS // width), width
        )
        self._time_name = ""
        self._notes: list[str] = []
        self._occurrences: dict[str, Occurrences] = {}

    def add_block(self, block: SampleBlock) -> None:
        self._notes = [*dict.fromkeys(self._notes + block.notes)][:_MAX_INPUT_NOTES]
        for entry in block.occurrences:
            first = self._occurrences.get(entry.subject, entry._replace(total=0))
            self._occurrences[entry.subject] = first._replace(total=first.total + entry.total)
        time_name, seconds = block.timestamps or ("", np.full(len(block.values), np.nan))
        self._time_name = self._time_name or time_name
        self._period_counts.add_rows(block.values, seconds)
        self._reservoir.add_rows(block.values, seconds)

    def build_result(self, extra_notes: list[str]) -> DriftResult:
        """Predict the sampled rows, and summarize all rows. Call this once."""
        notes = [*self._notes, *extra_notes]
        notes += [
            f"{subject}: {total:,}. The first is at {location}."
            for subject, total, location in self._occurrences.values()
        ]
        values, seconds = self._reservoir.get_sample()
        counts = self._period_counts.compute_total()
        malformed = self._occurrences.get(MALFORMED_SUBJECT)
        if malformed and malformed.total > counts[ROW_COUNT_INDEX]:
            raise TableError(
                f"{malformed.first_location}: expected a cell for each column, but "
                f"{malformed.total:,} rows, starting with this one, have too few or too many. "
                "Check the separator and the quoting."
            )
        if not len(values):
            raise TableError(
                " ".join(["expected at least one row to compare, found none.", *notes])
            )
        # A value that is unparsable, or large enough to overflow a distance, is imputed.
        imputed = np.where(np.abs(values) > MAX_MAGNITUDE, np.nan, values)
        batch = self._model.predict_batch(imputed, neighbor_count=1)
        self._period_counts.add_predictions(batch.summary, seconds)
        match_fraction = np.mean(batch.distances[:, 0] == 0)
        if match_fraction > _MAX_MATCH_FRACTION and self._reference.estimator:
            notes.append(
                f"{match_fraction:.0%} of the rows equal a reference row. If the model was trained "
                "on them, the estimated scores are optimistic."
            )
        report = build_report(self._reference, self._period_counts.compute_total())
        report["notes"] += notes
        return DriftResult(report, self._period_counts.build_timeline(self._time_name))
