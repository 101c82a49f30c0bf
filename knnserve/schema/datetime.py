"""The datetime feature type. A date is encoded as seconds since 1970."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from math import inf, isnan, nan
from typing import Any, NotRequired, Self

import numpy as np
from numpy.typing import NDArray

from knnserve.errors import format_value
from knnserve.io import Column
from knnserve.io.date_parsing import DateFormat
from knnserve.io.sentinels import Sentinels
from knnserve.io.time_zones import format_offset
from knnserve.schema.category_encoder import Scalar
from knnserve.schema.feature import (
    INVALID,
    ExtremeValueMasker,
    ScalarFeature,
    compute_default_value,
    compute_range,
)
from knnserve.schema.validation_policy import ValidationPolicy
from knnserve.utils.arrays import BoolArray, FloatArray

#: The first and last second that have a four-digit year.
DATE_LIMITS = (-62_135_596_800.0, 253_402_300_799.0)
_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)
_ISO_8601 = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)?)?")
_MAX_TEXT_LENGTH = 100
#: An offset that changes both the weekday and the hour.
_PROBE_OFFSET_SECONDS = 1e5


@dataclass(frozen=True, kw_only=True)
class DatetimeFeature(ScalarFeature):
    """A date, with or without a time. It may always be null or omitted, and has no limits.

    Attributes
    ----------
    observed : (float, float)
        The first and last date among the reference rows.
    date_format : DateFormat
        The conventions of the training column, which resolve ambiguous input.
    components : tuple of str
        What the embedding derives from the date, such as "weekday".
    """

    observed: tuple[float, float] = (0.0, 0.0)
    date_format: DateFormat = field(default_factory=DateFormat)
    components: tuple[str, ...] = ()

    type_name = "date"
    error_type = "date_parsing"
    is_optional = True
    filter_kind = "date"

    @property
    def bounds(self) -> tuple[float, float]:
        return DATE_LIMITS

    @property
    def observed_bounds(self) -> tuple[float, float]:
        """New samples are normally later than the reference rows, so that is not flagged."""
        return self.observed[0], inf

    def build_probe_values(self) -> FloatArray:
        shifted = self.default_value + _PROBE_OFFSET_SECONDS
        return np.array([*self.observed, *DATE_LIMITS, nan, shifted])[:, None]

    def with_statistics(self, values: FloatArray, mask_extremes: ExtremeValueMasker) -> Self:
        seconds = values[:, 0]
        median = compute_default_value(seconds, 0)
        # The lower median is an actual value. The mean of two midnights could be a noon.
        lower_half = seconds[seconds <= median]
        return replace(
            self,
            default_value=float(lower_half.max()) if len(lower_half) else median,
            nullable=bool(np.isnan(seconds).any()),
            observed=compute_range(seconds),
        )

    def with_policy(self, tolerate: ValidationPolicy) -> Self:
        return replace(self, tolerates=(), nullable=True)

    def encode_value(self, value: object) -> float:
        if (seconds := parse_date(self.date_format, value)) == INVALID:
            raise ValueError(f"{self.name}: expected a date, found {format_value(value)}")
        return seconds

    def encode_table_column(
        self, column: Column, sentinels: Sentinels
    ) -> tuple[FloatArray, list[str]]:
        return self.date_format.parse_column(column), []

    def _encode_elements(self, elements: Sequence[Any]) -> FloatArray:
        return np.array([parse_date(self.date_format, element) for element in elements], np.float64)

    def encode_csv_cell(self, cell: str) -> float | None:
        # A serial number depends on the table's number format.
        return parse_date(self.date_format, cell) if self.date_format.unit is None else None

    def detect_dates(self, column: Column) -> BoolArray:
        """Return a mask of the cells that are dates in its format or in either day-month order."""
        formats = self.date_format, DateFormat(order="dmy"), DateFormat(order="mdy")
        return np.asarray(
            np.any(
                [np.isfinite(date_format.parse_column(column)) for date_format in formats], axis=0
            )
        )

    def decode_value(self, encoded: Sequence[float]) -> str | None:
        return None if isnan(encoded[0]) else format_date(encoded[0], self.date_format)

    def decode_column(self, values: FloatArray) -> NDArray[Any]:
        return np.round(values[:, 0] * 1e6).astype("M8[us]")

    def parse_filter_value(self, value: Scalar) -> float:
        if (seconds := parse_date(self.date_format, value)) == INVALID:
            raise ValueError(self.date_format.format_parse_error(value))
        return seconds

    def describe_values(self) -> str:
        return "a date such as 2024-01-31"

    def describe_error(self, value: object) -> str:
        if isinstance(value, str | date):
            return self.date_format.format_parse_error(str(value))
        return super().describe_error(value)

    def build_annotation(self, sentinels: Sentinels) -> Any:
        json_schema: dict[str, Any] = {"type": "string", "examples": [self.example_value]}
        if self.date_format.unit:
            json_schema = {"anyOf": [json_schema, {"type": "number"}]}
        description = "A date, with or without a time, preferably in ISO 8601. It may be omitted."
        return NotRequired[self.annotate_json_schema(json_schema, description)]

    def build_card_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "span": [format_date(seconds, self.date_format) for seconds in self.observed],
            "parts": list(self.components),
        }
        time_zone = self.date_format.time_zone
        if time_zone and time_zone.declared_name:
            fields["time_zone"] = time_zone.declared_name
        elif time_zone and time_zone.utc_offsets:
            fields["utc_offsets"] = list(map(format_offset, time_zone.utc_offsets))
        return fields


def parse_date(date_format: DateFormat, value: object) -> float:
    """Return the seconds since 1970, NaN for a missing value, or `INVALID`."""
    if not isinstance(value, str):
        if value is None or value != value:
            return nan
        # A pandas Timestamp is a datetime, but it may have nanoseconds.
        has_nanoseconds = getattr(value, "nanosecond", 0)
        if isinstance(value, datetime) and value.tzinfo is None and not has_nanoseconds:
            return _convert_datetime(date_format, value)
        if isinstance(value, int | float) and not isinstance(value, bool):
            return _parse_cell(date_format, value) if abs(value) < 1e19 else INVALID
        if not isinstance(value, date | np.datetime64):
            return INVALID
    text = str(value)
    # Nearly all requests use ISO 8601, which the standard library parses much faster.
    if _ISO_8601.fullmatch(text):
        try:
            return _convert_datetime(date_format, datetime.fromisoformat(text))
        except ValueError:
            pass  # The general parser also accepts a leap second and 24:00.
    return _parse_cell(date_format, text) if len(text) <= _MAX_TEXT_LENGTH else INVALID


def _convert_datetime(date_format: DateFormat, timestamp: datetime) -> float:
    if (offset := timestamp.utcoffset()) is None:
        # A pandas Timestamp's own subtraction is ten times slower.
        return _check_limits(datetime.__sub__(timestamp, _EPOCH).total_seconds())
    local_time = (timestamp - _UTC_EPOCH + offset).total_seconds()
    return _check_limits(date_format.convert_time(local_time, offset.total_seconds()))


@lru_cache(maxsize=4096)
def _parse_cell(date_format: DateFormat, cell: str | float) -> float:
    return _check_limits(date_format.parse_cell(cell))


def _check_limits(seconds: float) -> float:
    return INVALID if seconds < DATE_LIMITS[0] or seconds > DATE_LIMITS[1] else seconds


def format_date(seconds: float, date_format: DateFormat) -> str:
    """Return ISO 8601 text, with the UTC offset if it is known. Otherwise midnight is omitted."""
    timestamp = _EPOCH + timedelta(seconds=min(max(seconds, DATE_LIMITS[0]), DATE_LIMITS[1]))
    offset = date_format.time_zone.find_offset(seconds) if date_format.time_zone else None
    # ISO 8601 cannot express the seconds in the offset of a local mean time.
    if offset is not None and offset % 60 == 0:
        return timestamp.isoformat() + format_offset(offset)
    return timestamp.isoformat().removesuffix("T00:00:00")
