"""Parsing of dates and timestamps in common formats to seconds since 1970.

A cell's *template* is its text with every digit replaced by 0. Even a million cells have few
templates, so the patterns are matched once per template, and the digits of all cells with that
template are parsed in one vectorized operation.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import inf, isfinite, isnan, nan
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnserve.errors import format_value
from knnserve.io.number_parsing import is_missing_cell
from knnserve.io.table import Column, format_cell
from knnserve.io.time_zones import TrainingZone
from knnserve.utils.arrays import BoolArray, FloatArray, IntArray

DateOrder = Literal["dmy", "mdy", "ymd"]
TimestampUnit = Literal["excel", "s", "ms", "us", "ns"]

#: For each numeric timestamp unit: lower bound, upper bound, seconds per unit, and value in 1970.
TIMESTAMP_UNITS: dict[TimestampUnit, tuple[float, float, float, int]] = {
    "excel": (1e4, 8e4, 86400, 25569),
    "s": (1e8, 5e9, 1, 0),
    "ms": (1e11, 5e12, 1e-3, 0),
    "us": (1e14, 5e15, 1e-6, 0),
    "ns": (1e17, 5e18, 1e-9, 0),
}
_DATE_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
#: UTC offsets in hours. The American abbreviations are as in RFC 2822.
ZONE_OFFSET_HOURS = {"z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}
ZONE_OFFSET_HOURS |= {
    "est": -5,
    "edt": -4,
    "cst": -6,
    "cdt": -5,
    "mst": -7,
    "mdt": -6,
    "pst": -8,
    "pdt": -7,
}
MISSING_DATE_TOKENS = {"NaT", "0000-00-00", "0000-00-00 00:00:00"}
_TO_TEMPLATE = str.maketrans("123456789\xa0\u202f", "000000000  ")
_MAX_CELL_LENGTH = 80
#: A cell with only digits is detected as a date only from 1900 to 2100.
_PLAUSIBLE_SECONDS_RANGE = (-2.21e9, 4.11e9)

_YEAR, _ANY_YEAR = "(?P<year>0000)", "(?P<year>0000|00)"
_MONTH, _DAY = "(?P<month>00?)", "(?P<day>00?)(?:st|nd|rd|th)?"
_MONTH_NAME = (
    "(?P<name>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_OFFSET = "(?P<sign>[+-])(?P<offset_hours>00?)(?::?(?P<offset_minutes>00))?"
_ZONE = rf"(?: ?(?P<zone>{'|'.join(ZONE_OFFSET_HOURS)}))?(?: ?{_OFFSET})?"
_SECOND = "(?P<second>00)(?:[.,](?P<fraction>0{1,9}))?"
_MERIDIEM = r"(?P<meridiem>[ap])\.?m\.?"
_TIME_OF_DAY = rf"(?P<hour>00?)[:.](?P<minute>00)(?:[:.]{_SECOND})?(?: ?{_MERIDIEM})?{_ZONE}"
_TIME = f"(?:(?:[t_:, ]+| at ){_TIME_OF_DAY})?"
_DATE_REGEXES = [
    rf"{_YEAR}(?P<sep>[-/.]){_MONTH}(?P=sep){_DAY}{_TIME}",
    rf"{_YEAR}(?P<month>00)(?P<day>00)"
    rf"(?:[t_ ]?(?P<hour>00):?(?P<minute>00):?(?:{_SECOND})?{_ZONE})?",
    rf"(?P<a>00?)(?P<sep>[-/.]) ?(?P<b>00?)(?P=sep) ?(?P<c>0000){_TIME}",
    # The lookahead excludes version numbers such as 1.2.10.
    rf"(?!0\.|00\.0\.)(?P<a>00?)(?P<sep>[-/.])(?P<b>00?)(?P=sep)(?P<c>00){_TIME}",
    rf"{_DAY}[-./ ]*{_MONTH_NAME}[-/, ]*{_ANY_YEAR}{_TIME}",  # SAS, e-mail, web server logs.
    rf"{_MONTH_NAME}[-/ ]+{_DAY}[-/, ]+{_ANY_YEAR}{_TIME}",
    rf"{_MONTH_NAME} +{_DAY} {_TIME_OF_DAY} {_YEAR}",  # As `date` prints it.
    rf"{_YEAR}[-/ ]?{_MONTH_NAME}(?:[-/ ]?{_DAY}{_TIME})?",
    rf"{_YEAR}年{_MONTH}月(?:{_DAY}日{_TIME})?",
    rf"{_MONTH_NAME}(?:[-/, ]*(?=0000)|-){_ANY_YEAR}",
    rf"{_YEAR}[-/m](?P<month>00)",
    rf"(?P<month>00)/{_YEAR}",
    rf"{_YEAR}[- ]?q(?P<quarter>0)",
]
_WEEKDAY = r"(?:(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?[.,]? +)?"
_DATE_PATTERNS = [
    re.compile(rf"\s*\[?{_WEEKDAY}{regex}\]?\s*", re.IGNORECASE) for regex in _DATE_REGEXES
]


class ParsedDates(NamedTuple):
    """Date cells before any time zone conversion. Each array has one entry for each cell."""

    #: Seconds since 1970 as written: NaN for a missing value, inf for an invalid one.
    local_times: FloatArray
    #: Seconds east of UTC, or NaN where the cell has no offset.
    offsets: FloatArray
    has_two_digit_year: BoolArray


@dataclass(frozen=True)
class DateFormat:
    """Column-level settings for ambiguous dates. An unambiguous date is parsed in any format."""

    #: The field order in a date such as 01/02/2024. If None, an ambiguous cell is rejected.
    order: DateOrder | None = None
    #: The unit of numeric timestamps.
    unit: TimestampUnit | None = None
    #: Return local time, as an hour or a weekday needs, instead of UTC.
    is_local_time: bool = False
    #: The zone of that local time. If None, a cell's offset is ignored.
    time_zone: TrainingZone | None = None
    #: Two-digit years are mapped to the 100 years that start here. The default is POSIX's.
    pivot_year: int = 1969

    def parse_column(self, column: Column) -> FloatArray:
        """Return each cell's seconds since 1970: NaN if it is missing, infinity if invalid."""
        if self.unit is None:
            return self._parse_timestamps(column.to_strings())
        seconds = self._convert_timestamps(column.parse_numbers())
        text_indices = np.flatnonzero(np.isinf(seconds))
        seconds[text_indices] = self._parse_timestamps(column.take_rows(text_indices).to_strings())
        return np.asarray(seconds)

    def parse_cell(self, cell: str | float) -> float:
        """Parse one string or number like `parse_column`."""
        text = format_cell(cell)
        is_numeric = self.unit is not None and text.strip().replace(".", "", 1).isdecimal()
        if is_numeric and (seconds := float(self._convert_timestamps(float(text)))) != inf:
            return seconds
        if is_missing_cell(text) or text.strip() in MISSING_DATE_TOKENS:
            return nan
        match = (
            _match_template(text.translate(_TO_TEMPLATE)) if len(text) <= _MAX_CELL_LENGTH else None
        )
        if not match:
            return inf

        def read_digits(start: int, end: int) -> int:
            return int(text[start:end])

        local_time = float(self._resolve_date_order(match, read_digits))
        return self.convert_time(local_time, _parse_offset(match, read_digits))

    def convert_time(self, local_time: float, offset: float) -> float:
        """Convert a time written with `offset`, which is NaN if absent, to the column's zone."""
        if isnan(offset) or not isfinite(local_time):
            return local_time
        if not self.is_local_time:
            return local_time - offset
        return self.time_zone.convert_time(local_time, offset) if self.time_zone else local_time

    def format_parse_error(self, cell: str | float) -> str:
        """Return the error message for a `cell` that could not be parsed."""
        format_without_zone = replace(self, time_zone=None)
        if self.time_zone and format_without_zone.parse_cell(cell) < inf:
            return self.time_zone.describe_ambiguity(format_value(cell))
        is_valid_in_some_order = any(
            replace(format_without_zone, order=order).parse_cell(cell) < inf
            for order in _DATE_ORDERS
        )
        if is_valid_in_some_order and self.order is None:
            return f"ambiguous day-month order in {format_value(cell)}. Write dates as 2024-01-31"
        alternative = {"dmy": " or 31/01/2024", "mdy": " or 01/31/2024"}.get(self.order or "", "")
        return f"expected a date such as 2024-01-31{alternative}, found {format_value(cell)}"

    def _convert_timestamps(self, numbers: Any) -> Any:
        """Convert a number or an array from `unit` to seconds, with infinity if out of range."""
        minimum, maximum, step, origin = TIMESTAMP_UNITS[self.unit or "s"]
        seconds = np.round((numbers - origin) * step, 3)
        return np.where((numbers < minimum) | (numbers > maximum), inf, seconds)

    def _parse_timestamps(self, cells: Sequence[str]) -> FloatArray:
        seconds, offsets, _ = self.parse_texts(cells)
        has_offset = np.isfinite(seconds) & np.isfinite(offsets)
        if not self.is_local_time:
            seconds[has_offset] -= offsets[has_offset]
        elif self.time_zone and has_offset.any():
            converted = self.time_zone.convert_times(seconds[has_offset], offsets[has_offset])
            seconds[has_offset] = converted
        return seconds

    def parse_texts(self, cells: Sequence[str]) -> ParsedDates:
        """Parse `cells` to local times and UTC offsets, without time zone conversion."""
        seconds = np.full(len(cells), inf)
        parsed = ParsedDates(seconds, np.full(len(cells), nan), np.zeros(len(cells), bool))
        if not len(cells):
            return parsed
        joined = "\0".join(cells)
        templates = joined.translate(_TO_TEMPLATE).split("\0")
        codes = {template: code for code, template in enumerate(dict.fromkeys(templates))}
        template_codes = np.fromiter(map(codes.__getitem__, templates), np.int64, len(cells))
        lengths = np.array([len(template) + 1 for template in codes])[template_codes]
        starts = np.cumsum(lengths) - lengths
        text = np.frombuffer(joined.encode("ascii", "replace"), np.uint8)
        rows_by_template = np.split(
            np.argsort(template_codes, kind="stable"), np.cumsum(np.bincount(template_codes))[:-1]
        )
        for template, rows in zip(codes, rows_by_template, strict=True):
            if is_missing_cell(template):
                seconds[rows] = nan
            elif len(template) <= _MAX_CELL_LENGTH and (match := _match_template(template)):
                read_digits = partial(_parse_digit_arrays, text, starts[rows])
                seconds[rows] = self._resolve_date_order(match, read_digits)
                parsed.offsets[rows] = _parse_offset(match, read_digits)
                year_group = "year" if "year" in match.re.groupindex else "c"
                parsed.has_two_digit_year[rows] = len(match[year_group]) == 2
        invalid_indices = np.flatnonzero(seconds == inf).tolist()
        seconds[[row for row in invalid_indices if cells[row].strip() in MISSING_DATE_TOKENS]] = nan
        return parsed

    def _resolve_date_order(
        self, match: re.Match[str], read_digits: Callable[[int, int], Any]
    ) -> Any:
        """Return the seconds under `order`. If that is None, an ambiguous date gives infinity."""
        parse = partial(_compute_seconds, match, read_digits, pivot=self.pivot_year)
        if self.order is not None or "a" not in match.re.groupindex:
            return parse(self.order)
        day_first, month_first = parse("dmy"), parse("mdy")
        is_unambiguous = (day_first == month_first) | (np.maximum(day_first, month_first) == inf)
        # A two-digit year may also be the first field.
        is_unambiguous &= len(match["c"]) == 4 or parse("ymd") == inf
        return np.where(is_unambiguous, np.minimum(day_first, month_first), inf)


def detect_date_format(column: Column, *, expected: bool = False) -> DateFormat | None:
    """Return the date format of `column`, or None if it does not contain dates.

    Numeric timestamps are detected only if dates are `expected`, from an option or the column name.
    """
    column = column.unpack_cells()
    if expected and (unit := _infer_timestamp_unit(column.parse_numbers())):
        return DateFormat(unit=unit)
    count = len(column.cells if isinstance(column.cells, np.ndarray) else column.to_strings())
    sample = _parse_in_each_order(
        column.take_rows(np.arange(0, count, 1 + count // 200)).to_strings()
    ).min(axis=0)
    if np.isinf(sample).sum() > 20 + 10 * np.isfinite(sample).sum():
        return None
    cells = column.to_strings()
    seconds_by_order = _parse_in_each_order(cells)
    best = seconds_by_order.min(axis=0)
    is_date, invalid_indices = np.isfinite(best), np.flatnonzero(np.isinf(best)).tolist()
    if not is_date.any() or len(invalid_indices) > is_date.sum():
        return None
    if cells[int(is_date.argmax())].strip().isdecimal():
        # About one arbitrary eight-digit number in thirty has a valid month and day by chance.
        is_plausible = (
            _PLAUSIBLE_SECONDS_RANGE[0] <= best[is_date].min()
            and best[is_date].max() <= _PLAUSIBLE_SECONDS_RANGE[1]
        )
        has_evidence = expected or len(np.unique(best[is_date])) >= 5
        return DateFormat() if is_plausible and has_evidence and not invalid_indices else None
    # An out-of-range cell such as the season 2013-14 shows that 2011-12 is not a month either.
    out_of_range_count = sum(
        bool(_match_template(cells[row][:_MAX_CELL_LENGTH].translate(_TO_TEMPLATE)))
        for row in invalid_indices
    )
    return (
        None
        if out_of_range_count > is_date.sum() / 20
        else DateFormat(_infer_date_order(seconds_by_order[:, is_date]))
    )


def _parse_in_each_order(cells: Sequence[str]) -> FloatArray:
    """Return seconds with dimensions (orders, cells), or (1, cells) if the order is irrelevant."""
    if not re.search(r"\0[^\0\d]*\d\d?[-/.] ?\d\d?[-/.]", "\0".join(["", *cells])):
        return DateFormat()._parse_timestamps(cells)[None]
    return np.array([DateFormat(order)._parse_timestamps(cells) for order in _DATE_ORDERS])


def _infer_date_order(seconds_by_order: FloatArray) -> DateOrder | None:
    """Return the only order under which every cell is a valid date, or None."""
    pairs = zip(_DATE_ORDERS, seconds_by_order, strict=False)
    spans = {order: np.ptp(seconds) for order, seconds in pairs if seconds.max() < inf}
    # Nearly any 31/01/24 is also a day in 2031, but days parsed as years span decades.
    if len(spans) > 1 and spans.get("ymd", 0) > min(spans.values()):
        del spans["ymd"]
    return next(iter(spans)) if len(spans) == 1 < len(seconds_by_order) else None


def _infer_timestamp_unit(numbers: FloatArray) -> TimestampUnit | None:
    non_missing = numbers[~np.isnan(numbers)]
    low, high = non_missing.min(initial=inf), non_missing.max(initial=-inf)
    if low >= 1.9e11 and high <= 2.1e11:
        return None  # Compact dates such as 202401311030, not milliseconds in 1976.
    units = (
        unit
        for unit, (minimum, maximum, *_) in TIMESTAMP_UNITS.items()
        if minimum <= low <= high <= maximum
    )
    return next(units, None)


@lru_cache(maxsize=4096)
def _match_template(template: str) -> re.Match[str] | None:
    return next(filter(None, (regex.fullmatch(template) for regex in _DATE_PATTERNS)), None)


def _parse_digit_arrays(text: NDArray[np.uint8], starts: IntArray, begin: int, end: int) -> Any:
    """Parse the characters `begin:end` of each cell, at `starts` in `text`, as an integer."""
    return sum(
        (text[starts + i].astype(np.int64) - 48) * 10 ** (end - i - 1) for i in range(begin, end)
    )


def _compute_seconds(
    match: re.Match[str],
    read_digits: Callable[[int, int], Any],
    order: DateOrder | None,
    *,
    pivot: int,
) -> Any:
    """Return the seconds of one cell or of an array of them, with infinity if invalid."""
    groups = {
        key: group_text.lower() for key, group_text in match.groupdict().items() if group_text
    }
    names = {"y": "year", "m": "month", "d": "day"}
    group_names = {names[letter]: key for letter, key in zip(order or "", "abc", strict=False)}
    group_names = group_names if "a" in groups else {}

    def parse_field(name: str, default: int = 0) -> Any:
        key = group_names.get(name, name)
        return read_digits(*match.span(key)) if key in groups else default

    year, month, day = parse_field("year"), parse_field("month", 1), parse_field("day", 1)
    year_digits = len(groups[group_names.get("year", "year")])
    if year_digits == 2:
        year = pivot + (year - pivot) % 100
    if "name" in groups:
        month = _MONTHS.index(groups["name"][:3]) + 1
    elif "quarter" in groups:
        month = 3 * parse_field("quarter") - 2
    hour, minute, second = parse_field("hour"), parse_field("minute"), parse_field("second")
    month_start = _count_days_since_epoch(year, month)
    is_valid = (year_digits > 1) & (year >= 1) & (month >= 1) & (month <= 12) & (day >= 1)
    is_valid &= (
        (month_start + day <= _count_days_since_epoch(year, month + 1))
        & (minute < 60)
        & (second <= 60)
    )
    is_valid &= hour <= 12 if "meridiem" in groups else (hour * 60 + minute) * 60 + second <= 86400
    if "meridiem" in groups:
        hour = hour % 12 + 12 * (groups["meridiem"] == "p")
    second = second + parse_field("fraction") / 10 ** len(groups.get("fraction", ""))
    return np.where(
        is_valid, (((month_start + day - 1) * 24 + hour) * 60 + minute) * 60 + second, inf
    )


def _parse_offset(match: re.Match[str], read_digits: Callable[[int, int], Any]) -> Any:
    """Return the UTC offset in seconds of one cell or of an array of them, or NaN if absent."""
    groups = match.groupdict()
    if not (groups.get("zone") or groups.get("sign")):
        return nan
    hours, minutes = (
        read_digits(*match.span(k)) if groups[k] else 0 for k in ("offset_hours", "offset_minutes")
    )
    sign = -1 if groups["sign"] == "-" else 1
    zone_hours = ZONE_OFFSET_HOURS[(groups["zone"] or "z").lower()]
    return 3600 * zone_hours + sign * (3600 * hours + 60 * minutes)


def _count_days_since_epoch(year: Any, month: Any) -> Any:
    """Return the days from 1970 to the first of `month` (Hinnant's days-from-civil algorithm)."""
    # Years start in March, so that a leap day is the last day of its year.
    year, month = year + (month - 3) // 12, (month - 3) % 12
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 - 719468
