"""Layout of the drift report's histograms and timeline, in the coordinates of `charts`."""

import math
from collections.abc import Sequence
from itertools import starmap
from typing import TYPE_CHECKING, NamedTuple

from knnserve.drift.report_types import DriftHistogram, DriftReport
from knnserve_training.evaluation.formatting import (
    format_compact_number,
    format_distinct_values,
)
from knnserve_training.report.charts import MAX_AXIS_CHARACTERS, Tick, compute_tick_values
from knnserve_training.report.drift_summary import is_tested

if TYPE_CHECKING:
    from knnserve_training.drift.timeline import Period

_MAX_PLOTTED_FEATURES = 3
#: Small distances are drawn on an axis of at least this height, so that noise looks flat.
_MIN_DISTANCE_AXIS_LIMIT = 0.2


class HistogramRow(NamedTuple):
    """One bin's fractions of the reference rows and of the current rows."""

    label: str
    reference: float
    current: float


class TimelinePoint(NamedTuple):
    """A period's coordinates. `y_low` and `y_high` equal `y` if the value has no interval."""

    x: float
    y: float
    y_low: float
    y_high: float
    period: "Period"
    value: float


class TimelineChart(NamedTuple):
    """One curve over the periods for each score or feature."""

    curves: dict[str, list[TimelinePoint]]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    #: The height of the value that is expected without drift.
    reference_y: float


#: A period's index, and a value with the bounds of its interval.
_Measurement = tuple[int, float, float, float]


def list_histogram_rows(histogram: DriftHistogram) -> list[HistogramRow]:
    return [*map(HistogramRow, histogram["labels"], histogram["reference"], histogram["current"])]


def build_score_chart(report: DriftReport, periods: Sequence["Period"]) -> TimelineChart:
    """Lay out the first of the report's estimated scores, in the periods that have enough rows."""
    name, overall_score = next(iter(report["estimated_scores"].items()))
    measurements = [
        (index, score["value"], score["interval"][0], score["interval"][1])
        for index, period in enumerate(periods)
        if (score := period.report["estimated_scores"].get(name)) and is_tested(period.report)
    ]
    return _build_chart(periods, {name: measurements}, overall_score["reference"])


def build_distance_chart(report: DriftReport, periods: Sequence["Period"]) -> TimelineChart:
    """Lay out the distances of the features that drift in the most periods, or else rank first."""
    by_name = [{f["name"]: f for f in period.report["features"]} for period in periods]
    names = [f["name"] for f in report["features"] if f["drifted"] or not f["is_time"]]
    names.sort(key=lambda name: -sum(features[name]["drifted"] for features in by_name))
    measurements = {
        name: [
            (index, distance, distance, distance)
            for index, distance in enumerate(features[name]["distance"] for features in by_name)
            if is_tested(periods[index].report)
        ]
        for name in names[:_MAX_PLOTTED_FEATURES]
    }
    return _build_chart(periods, measurements, 0.0, _MIN_DISTANCE_AXIS_LIMIT)


def _build_chart(
    periods: Sequence["Period"],
    measurements: dict[str, list[_Measurement]],
    reference_value: float,
    *other_axis_values: float,
) -> TimelineChart:
    values = [value for curve in measurements.values() for entry in curve for value in entry[1:]]
    tick_values = compute_tick_values([reference_value, *other_axis_values, *values])

    def compute_x(index: int) -> float:
        return round(100 * (index + 0.5) / len(periods), 2)

    def compute_y(value: float) -> float:
        return round(100 * (tick_values[-1] - value) / (tick_values[-1] - tick_values[0]), 2)

    def build_point(index: int, value: float, low: float, high: float) -> TimelinePoint:
        y, y_low, y_high = map(compute_y, (value, low, high))
        return TimelinePoint(compute_x(index), y, y_low, y_high, periods[index], value)

    curves = {name: [*starmap(build_point, curve)] for name, curve in measurements.items()}
    tick_texts = format_distinct_values(tick_values, format_compact_number, 6)
    y_ticks = [*map(Tick, map(compute_y, tick_values), tick_texts)]
    labels = _shorten_labels([period.label for period in periods])
    # Each label is centred in an equal share of the axis, which is narrow on a mobile screen.
    stride = math.ceil(len(labels) / max(MAX_AXIS_CHARACTERS // (len(labels[0]) + 2), 2))
    x_ticks = [Tick(compute_x(i), labels[i]) for i in range(stride // 2, len(labels), stride)]
    return TimelineChart(curves, x_ticks, y_ticks, compute_y(reference_value))


def _shorten_labels(labels: list[str]) -> list[str]:
    """Omit the date from times on a single day, and the year from other times."""
    if " " not in labels[0]:
        return labels
    is_one_day = labels[0].split()[0] == labels[-1].split()[0]
    return [label.partition(" " if is_one_day else "-")[2] for label in labels]
