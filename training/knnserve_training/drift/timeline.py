"""Drift counts by calendar period, in bounded memory.

Periods start as seconds, and are merged into longer ones whenever there are too many.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from knnserve.drift.kernel import ROW_COUNT_INDEX
from knnserve.drift.reference import DriftReference
from knnserve.drift.report import build_report
from knnserve.drift.report_types import DriftReport
from knnserve.utils.arrays import FloatArray, IntArray

MAX_PERIOD_COUNT = 31
#: Enough days to form `MAX_PERIOD_COUNT` weeks.
_MAX_STORED_PERIOD_COUNT = 7 * MAX_PERIOD_COUNT
#: Periods are lengthened until the median one has this many rows, since fewer show only noise.
_MIN_MEDIAN_ROW_COUNT = 50


class _PeriodLength(NamedTuple):
    name: str
    #: A unit of `numpy.datetime64`, and the number of them in one period.
    unit: str
    unit_count: int
    #: The unit to which a period's start is printed.
    label_unit: str
    #: The number of units from 1970 to the start of a period.
    origin: int = 0

    def find_starts(self, seconds: IntArray) -> IntArray:
        """Return the start of the period that contains each of `seconds`."""
        units = seconds.astype("M8[s]").astype(f"M8[{self.unit}]").astype(np.int64)
        starts = units - (units - self.origin) % self.unit_count
        return starts.astype(f"M8[{self.unit}]").astype("M8[s]").astype(np.int64)

    def format_start(self, seconds: int) -> str:
        start = np.datetime64(seconds, "s").astype(f"M8[{self.label_unit}]")
        return str(start).replace("T", " ")


#: Weeks start on Monday. They span months, so counts are never stored by week.
_WEEK = _PeriodLength("week", "D", 7, "D", origin=4)
_PERIOD_LENGTHS = (
    _PeriodLength("second", "s", 1, "s"),
    _PeriodLength("10 seconds", "s", 10, "s"),
    _PeriodLength("minute", "m", 1, "m"),
    _PeriodLength("10 minutes", "m", 10, "m"),
    _PeriodLength("hour", "h", 1, "m"),
    _PeriodLength("6 hours", "h", 6, "m"),
    _PeriodLength("day", "D", 1, "D"),
    _WEEK,
    _PeriodLength("month", "M", 1, "M"),
    _PeriodLength("quarter", "M", 3, "M"),
    _PeriodLength("year", "Y", 1, "Y"),
    _PeriodLength("decade", "Y", 10, "Y"),
    _PeriodLength("century", "Y", 100, "Y", origin=30),
    _PeriodLength("millennium", "Y", 1000, "Y", origin=30),
)


class Period(NamedTuple):
    """The drift of the rows of one period, which `label` names by its start."""

    label: str
    report: DriftReport


@dataclass(frozen=True)
class Timeline:
    """The periods that have rows, in order."""

    #: The source of the times, such as a column's name.
    time_name: str
    #: The length of a period, such as "day" or "6 hours".
    period_name: str
    periods: list[Period]


class PeriodCounts:
    """The counts of `reference`, for each period that has rows and for the rows without a time."""

    def __init__(self, reference: DriftReference) -> None:
        self._reference = reference
        self._undated_counts = reference.create_counts()
        self._counts_by_start: dict[int, FloatArray] = {}
        self._length = _PERIOD_LENGTHS[0]

    def add_rows(self, values: FloatArray, seconds: FloatArray) -> None:
        """Count the rows `values` in the periods of their times `seconds`."""
        for counts, rows in self._group_rows(seconds):
            self._reference.count_batch(counts, values[rows])

    def add_predictions(self, summary: FloatArray, seconds: FloatArray) -> None:
        """Count the `PredictionBatch.summary` of a uniform sample of the rows."""
        no_values = np.empty((0, self._reference.definition.schema.width))
        for counts, rows in self._group_rows(seconds):
            self._reference.count_batch(counts, no_values, summary[rows])

    def _group_rows(self, seconds: FloatArray) -> Iterator[tuple[FloatArray, IntArray | slice]]:
        """Yield the counts of each period in `seconds`, and the indices of its rows."""
        is_dated = np.isfinite(seconds)
        if not is_dated.any():
            yield self._undated_counts, slice(None)
            return
        yield self._undated_counts, np.flatnonzero(~is_dated)
        indices = np.flatnonzero(is_dated)
        indices = indices[np.argsort(seconds[indices], kind="stable")]
        sorted_seconds = np.floor(seconds[indices]).astype(np.int64)
        for length in self._list_period_lengths(include_weeks=False):
            starts, offsets = np.unique(length.find_starts(sorted_seconds), return_index=True)
            if length != self._length:
                self._length, self._counts_by_start = length, self._merge_periods(length)
            if len({*self._counts_by_start, *starts.tolist()}) <= _MAX_STORED_PERIOD_COUNT:
                break
        for start, rows in zip(starts.tolist(), np.split(indices, offsets[1:]), strict=True):
            yield self._counts_by_start.setdefault(start, self._reference.create_counts()), rows

    def _list_period_lengths(self, *, include_weeks: bool) -> list[_PeriodLength]:
        """Return the current period length and the longer ones."""
        lengths = _PERIOD_LENGTHS[_PERIOD_LENGTHS.index(self._length) :]
        return [length for length in lengths if include_weeks or length != _WEEK]

    def _merge_periods(self, length: _PeriodLength) -> dict[int, FloatArray]:
        starts = length.find_starts(np.array(list(self._counts_by_start), np.int64))
        merged: dict[int, FloatArray] = {}
        for start, counts in zip(starts.tolist(), self._counts_by_start.values(), strict=True):
            merged[start] = merged.get(start, 0) + counts
        return merged

    def compute_total(self) -> FloatArray:
        return sum(self._counts_by_start.values(), self._undated_counts)

    def build_timeline(self, time_name: str) -> Timeline | None:
        """Return the shortest periods that are few and large enough, or None if there is one."""
        selected: tuple[_PeriodLength, Mapping[int, FloatArray]] | None = None
        for length in self._list_period_lengths(include_weeks=True):
            merged = self._merge_periods(length)
            if len(merged) < 2:
                break
            row_counts = [counts[ROW_COUNT_INDEX] for counts in merged.values()]
            if len(merged) <= MAX_PERIOD_COUNT:
                selected = length, merged
                if np.median(row_counts) >= _MIN_MEDIAN_ROW_COUNT:
                    break
        if selected is None:
            return None
        length, counts_by_start = selected
        periods = [
            Period(
                length.format_start(start), build_report(self._reference, counts_by_start[start])
            )
            for start in sorted(counts_by_start)
        ]
        return Timeline(time_name, length.name, periods)
