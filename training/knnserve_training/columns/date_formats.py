"""Inference of a date column's time zone and of the century of its two-digit years."""

import re
from bisect import bisect_left
from dataclasses import replace
from datetime import date
from functools import cache
from zoneinfo import available_timezones

import numpy as np

from knnserve.io import Column
from knnserve.io.date_parsing import DateFormat, ParsedDates
from knnserve.io.time_zones import (
    SECONDS_PER_DAY,
    TrainingZone,
    get_utc_offset,
    get_utc_offsets,
    is_zone_name,
)
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray
from knnserve_training.columns.name_heuristics import is_birth_date_name

_UTC_ZONE = TrainingZone(("UTC",))
#: Other prefixes are legacy aliases, which some systems omit, or Antarctic stations.
_ZONE_NAME = re.compile("(Africa|America|Asia|Atlantic|Australia|Etc|Europe|Indian|Pacific)/")
_SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY
#: Zones whose offsets are equal until this long after the last training row count as one.
_COMPARISON_HORIZON = 520 * _SECONDS_PER_WEEK
_MAX_COMPARISON_SPAN = 100 * 52 * _SECONDS_PER_WEEK
_PROBE_COUNT = 32

#: The bounds of the latest two-digit year, relative to the year of training.
_MAX_YEARS_BEFORE, _MAX_YEARS_AFTER = 25, 41
#: Tables mostly record the past, so a year in the future counts as this many in the past.
_FUTURE_WEIGHT = 4
#: The cost of a year of span, relative to a year of mean distance from the present.
_SPAN_WEIGHT = 2
#: Two-digit years that span this many for every pivot do not show where the century ends.
_FULL_SPAN = 90
#: Birth years up to this many years after the latest one in training are parsed as recent.
_BIRTH_MARGIN = 10


def infer_date_format(date_format: DateFormat, column: Column) -> DateFormat:
    """Return `date_format` with the time zone and the century that a training `column` implies."""
    if date_format.unit not in (None, "excel"):
        return replace(date_format, time_zone=_UTC_ZONE)
    date_format = replace(date_format, is_local_time=True)
    if date_format.unit:
        times = date_format.parse_column(column)
        parsed = ParsedDates(times, np.full(len(times), np.nan), np.zeros(len(times), bool))
    else:
        parsed = date_format.parse_texts(column.to_strings())
    is_date = np.isfinite(parsed.local_times)
    if not is_date.any():
        return date_format
    local_times, offsets = parsed.local_times[is_date], parsed.offsets[is_date]
    years = local_times.astype("M8[s]").astype("M8[Y]").astype(np.int64) + 1970
    first_year = infer_first_year(
        years,
        parsed.has_two_digit_year[is_date],
        get_current_year(),
        is_birth_date_name(column.name),
    )
    date_format = replace(date_format, pivot_year=first_year)
    if parsed.has_two_digit_year.any():
        local_times = date_format.parse_texts(column.to_strings()).local_times[is_date]
    time_zone = _infer_time_zone(column.time_zone, local_times, offsets)
    return replace(date_format, is_local_time=time_zone != _UTC_ZONE, time_zone=time_zone)


def get_current_year() -> int:
    return date.today().year


def infer_first_year(
    years: IntArray, has_two_digits: BoolArray, current_year: int, is_birth: bool
) -> int:
    """Return the first of the 100 years to which two-digit years are mapped.

    The range is centred on the column's `years`, whose century is arbitrary where `has_two_digits`.
    """
    years = years.copy()
    if has_two_digits.any():
        last_year = _choose_last_year(years, has_two_digits, current_year, is_birth)
        years[has_two_digits] = last_year - (last_year - years[has_two_digits]) % 100
    last_year = int(np.median(years)) + 50
    if is_birth:
        latest_birth = int(years[years <= current_year].max(initial=0))
        last_year = min(last_year, max(current_year, latest_birth + _BIRTH_MARGIN))
    if has_two_digits.any():
        resolved = years[has_two_digits]
        last_year = int(np.clip(last_year, resolved.max(), resolved.min() + 99))
    return int(np.clip(last_year - 99, 1000, 9900))


def _choose_last_year(
    years: IntArray, has_two_digits: BoolArray, current_year: int, is_birth: bool
) -> int:
    """Return the last year of the 100-year window that minimises the range and age of `years`."""
    two_digit_years, counts = np.unique(years[has_two_digits], return_counts=True)
    max_year = current_year if is_birth else current_year + _MAX_YEARS_AFTER
    last_years = np.arange(current_year - _MAX_YEARS_BEFORE, max_year + 1)
    resolved_years = last_years[:, None] - (last_years[:, None] - two_digit_years) % 100
    spans = np.ptp(resolved_years, axis=1)
    if spans.min() >= _FULL_SPAN:
        return current_year
    distances = np.maximum(
        current_year - resolved_years, _FUTURE_WEIGHT * (resolved_years - current_year)
    )
    if not has_two_digits.all():
        # Four-digit years in the same column are better evidence than the present.
        distances = np.abs(resolved_years - np.median(years[~has_two_digits]))
    costs = _SPAN_WEIGHT * spans + np.average(distances, axis=1, weights=counts)
    return int(last_years[costs.argmin()])


def _infer_time_zone(
    declared_name: str | None, local_times: FloatArray, offsets: FloatArray
) -> TrainingZone | None:
    """Return None for calendar dates, which have no time of day and hence no time zone."""
    if declared_name and is_zone_name(declared_name):
        return TrainingZone((declared_name,))
    has_offset = np.isfinite(offsets) & np.isfinite(local_times)
    if not has_offset.any():
        has_time = (local_times[np.isfinite(local_times)] % SECONDS_PER_DAY).any()
        return TrainingZone() if has_time else None
    instants, offsets = (local_times - offsets)[has_offset], offsets[has_offset]
    if not offsets.any():
        return _UTC_ZONE
    distinct_offsets = tuple(map(int, np.unique(offsets)))
    return TrainingZone(_find_consistent_zones(instants, offsets), distinct_offsets)


def _find_consistent_zones(instants: FloatArray, offsets: FloatArray) -> tuple[str, ...]:
    """Return one IANA zone for each set of rules that gives `offsets` at `instants`."""
    indices = np.linspace(0, len(instants) - 1, _PROBE_COUNT).astype(np.int64)
    probes = list(zip(instants[indices].tolist(), offsets[indices].tolist(), strict=True))
    start = int(instants.min())
    end = min(int(instants.max()), start + _MAX_COMPARISON_SPAN) + _COMPARISON_HORIZON
    names_by_rules: dict[tuple[tuple[int, float], ...], str] = {}
    for name in _list_zone_names():
        if all(get_utc_offset(name, instant) == offset for instant, offset in probes):
            names_by_rules.setdefault(_list_transitions(name, start, end), name)
    return tuple(
        name
        for name in names_by_rules.values()
        if np.array_equal(get_utc_offsets(name, instants), offsets)
    )


@cache
def _list_zone_names() -> list[str]:
    return sorted(filter(_ZONE_NAME.match, available_timezones()))


def _list_transitions(zone_name: str, start: int, end: int) -> tuple[tuple[int, float], ...]:
    """Return the offset at `start`, and each later instant with the offset that begins there."""
    transitions = [(start, get_utc_offset(zone_name, start))]
    for week_start in range(start, end, _SECONDS_PER_WEEK):
        offset = get_utc_offset(zone_name, week_start + _SECONDS_PER_WEEK)
        if offset != transitions[-1][1]:
            delay = bisect_left(
                range(week_start, week_start + _SECONDS_PER_WEEK),
                True,
                key=lambda instant: get_utc_offset(zone_name, instant) != transitions[-1][1],
            )
            transitions.append((week_start + delay, offset))
    return tuple(transitions)
