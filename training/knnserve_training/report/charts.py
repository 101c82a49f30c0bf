"""Layout of the charts in the model summary.

Coordinates are percentages of the plot area, measured from its top left corner, so a chart
scales to any width without scaling its text.
"""

import math
from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

from knnserve.card import (
    CalibrationBin,
    CalibrationCurve,
    CandidateEntry,
    Card,
    Histogram,
    RiskCoveragePoint,
)
from knnserve_training.evaluation.formatting import (
    format_compact_number,
    format_distinct_values,
    format_percent,
)
from knnserve_training.report.card_summary import get_candidate_metrics, get_selected_candidate

_COLOR_LEVEL_COUNT = 5
_MAX_K_TICKS = 12
_MIN_RISK_AXIS_LIMIT = 0.01
#: The number of tick label characters that fit along an axis on a mobile screen.
MAX_AXIS_CHARACTERS = 32
#: The number of confusion matrix characters that fit across a printed page.
_MAX_PRINTED_CHARACTERS = 90


class Tick(NamedTuple):
    """An axis tick's offset and label."""

    offset_percent: float
    text: str


class CandidatePoint(NamedTuple):
    """A candidate's coordinates on a validation curve."""

    x: float
    y: float
    candidate: CandidateEntry


class ValidationCurveChart(NamedTuple):
    """The candidates' validation metric against K."""

    metric_name: str
    #: The selected embedding's curve for each weighting scheme.
    curves_by_weights: dict[str, list[CandidatePoint]]
    #: Each other embedding's curve with the selected weighting scheme.
    curves_by_embedding: dict[str, list[CandidatePoint]]
    selected_point: CandidatePoint
    x_ticks: list[Tick]
    y_ticks: list[Tick]


class HeatmapCell(NamedTuple):
    """A non-empty heatmap bin. `x` and `y` locate its top left corner."""

    x: float
    y: float
    color_level: int
    row_count: int
    actual_range: Sequence[float]
    predicted_range: Sequence[float]


class Heatmap(NamedTuple):
    """A two-dimensional histogram of predicted against actual values."""

    cells: list[HeatmapCell]
    cell_size: float
    x_ticks: list[Tick]
    y_ticks: list[Tick]


class ReliabilityPoint(NamedTuple):
    """A calibration bin's coordinates, with the confidence interval of its observed rate."""

    x: float
    y: float
    y_low: float
    y_high: float
    bin: CalibrationBin


class ReliabilityDiagram(NamedTuple):
    """The observed rate of a class against its predicted probability."""

    points: list[ReliabilityPoint]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


class RiskCoverageMarker(NamedTuple):
    """The coordinates of the test results at one `max_error`."""

    x: float
    y: float
    entry: RiskCoveragePoint


class RiskCoverageChart(NamedTuple):
    """The error rate of the automated rows against their share of all rows."""

    points: list[RiskCoverageMarker]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def compute_color_level(count: int, max_count: int) -> int:
    """Return 0 if `count` is 0, and otherwise a level from 1 to 5 in proportion to `max_count`."""
    return math.ceil(_COLOR_LEVEL_COUNT * count / max_count) if count else 0


def build_validation_curves(card: Card) -> ValidationCurveChart:
    """Lay out the validation metric against K.

    The chart has the candidates that share the selected embedding or the selected weights.
    """
    candidates, selected = card["candidates"], card["selected"]
    metric_name = next(key for key in ("loss", "f1_macro", "rmse") if key in candidates[0])
    k_values = sorted({entry["k"] for entry in candidates})
    x_by_k = {k: round(100 * (index + 0.5) / len(k_values), 2) for index, k in enumerate(k_values)}
    plotted_candidates = [
        entry
        for entry in sorted(candidates, key=lambda entry: entry["k"])
        if entry["space"] == selected["space"] or entry["weights"] == selected["weights"]
    ]
    tick_values = compute_tick_values(
        [get_candidate_metrics(entry)[metric_name] for entry in plotted_candidates]
    )

    def compute_y(value: float) -> float:
        return round(100 * (tick_values[-1] - value) / (tick_values[-1] - tick_values[0]), 2)

    def build_point(entry: CandidateEntry) -> CandidatePoint:
        return CandidatePoint(
            x_by_k[entry["k"]], compute_y(get_candidate_metrics(entry)[metric_name]), entry
        )

    curves_by_weights: dict[str, list[CandidatePoint]] = {}
    curves_by_embedding: dict[str, list[CandidatePoint]] = {}
    for entry in plotted_candidates:
        if entry["space"] == selected["space"]:
            curves_by_weights.setdefault(entry["weights"], []).append(build_point(entry))
        else:
            curves_by_embedding.setdefault(entry["space"], []).append(build_point(entry))
    tick_stride = math.ceil(len(k_values) / _MAX_K_TICKS)
    x_ticks = [Tick(x_by_k[k], str(k)) for k in k_values[::tick_stride]]
    tick_texts = format_distinct_values(tick_values, format_compact_number, 6)
    y_ticks = [*map(Tick, map(compute_y, tick_values), tick_texts)]
    selected_point = build_point(get_selected_candidate(card))
    return ValidationCurveChart(
        metric_name, curves_by_weights, curves_by_embedding, selected_point, x_ticks, y_ticks
    )


def build_heatmap(histogram: Histogram) -> Heatmap:
    """Lay out the non-empty bins of `histogram`, with actual values on x and predictions on y."""
    edges, counts = histogram["edges"], histogram["counts"]
    cell_size = 100 / len(counts)
    max_count = max(map(max, counts))
    cells = [
        HeatmapCell(
            actual_index * cell_size,
            100 - (predicted_index + 1) * cell_size,
            compute_color_level(count, max_count),
            count,
            edges[actual_index : actual_index + 2],
            edges[predicted_index : predicted_index + 2],
        )
        for actual_index, row in enumerate(counts)
        for predicted_index, count in enumerate(row)
        if count
    ]
    ticks = [
        Tick(index * cell_size, text)
        for index, text in enumerate(format_distinct_values(edges, format_compact_number, 6))
    ]
    max_tick_count = min(5, MAX_AXIS_CHARACTERS // max(len(tick.text) + 2 for tick in ticks))
    ticks = ticks[:: math.ceil(len(counts) / max_tick_count)]
    return Heatmap(cells, cell_size, ticks, _flip_ticks(ticks))


def build_reliability_diagram(calibration: CalibrationCurve) -> ReliabilityDiagram:
    """Lay out the bins of `calibration`, with the same scale on both axes."""
    bins = calibration["bins"]
    bin_maxima = [max(entry["predicted"], entry["interval"][1]) for entry in bins]
    tick_values = compute_tick_values([0, *bin_maxima])

    def compute_offset(probability: float) -> float:
        return round(100 * probability / tick_values[-1], 2)

    def build_point(entry: CalibrationBin) -> ReliabilityPoint:
        rates = entry["observed"], *entry["interval"]
        y, y_low, y_high = (100 - compute_offset(rate) for rate in rates)
        return ReliabilityPoint(compute_offset(entry["predicted"]), y, y_low, y_high, entry)

    ticks = [Tick(compute_offset(value), format_percent(value)) for value in tick_values]
    return ReliabilityDiagram([*map(build_point, bins)], ticks, _flip_ticks(ticks))


def build_risk_coverage_chart(curve: Sequence[RiskCoveragePoint]) -> RiskCoverageChart:
    """Lay out the entries of `curve` at which some rows are automated."""
    entries = [(entry, rate) for entry in curve if (rate := entry["error_rate"]) is not None]
    rate_ticks = compute_tick_values([0, _MIN_RISK_AXIS_LIMIT, *(rate for _, rate in entries)])

    def compute_y(error_rate: float) -> float:
        return round(100 - 100 * error_rate / rate_ticks[-1], 2)

    points = [
        RiskCoverageMarker(round(100 * entry["automated"], 2), compute_y(rate), entry)
        for entry, rate in entries
    ]
    return RiskCoverageChart(
        sorted(points, key=lambda point: point.x),
        [Tick(percent, f"{percent}%") for percent in range(0, 101, 25)],
        [Tick(compute_y(rate), format_percent(rate)) for rate in rate_ticks],
    )


def format_column_letter(index: int) -> str:
    """Return the spreadsheet column name for the zero-based `index`: A to Z, then AA and so on.

    Classes are abbreviated with letters because a number could be read as part of a label.
    """
    prefix = format_column_letter(index // 26 - 1) if index >= 26 else ""
    return prefix + ascii_uppercase[index % 26]


def split_matrix_columns(confusion: Sequence[Sequence[int]]) -> list[range]:
    """Split the columns of `confusion` evenly into the fewest blocks that fit a printed page."""
    class_count = len(confusion)
    digit_count = max(2, len(str(max(map(max, confusion)))))
    block_count = math.ceil(class_count * (digit_count + 1) / _MAX_PRINTED_CHARACTERS)
    return [
        range(index * class_count // block_count, (index + 1) * class_count // block_count)
        for index in range(block_count)
    ]


def _flip_ticks(ticks: Sequence[Tick]) -> list[Tick]:
    """Convert x-axis `ticks` to y-axis ticks, whose offsets are measured from the top."""
    return [Tick(100 - offset, text) for offset, text in ticks]


def compute_tick_values(values: Sequence[float]) -> list[float]:
    """Return evenly spaced values that span `values`, in steps of 1, 2 or 5 times a power of 10."""
    low, high = min(values), max(values)
    if high - low <= 1e-4 * abs(high):
        low, high = (0.9 * low, high) if high else (0.0, 1.0)
    min_step = (high - low) / 5
    magnitude = 10.0 ** math.floor(math.log10(min_step))
    step = next(
        magnitude * factor for factor in (1, 2, 5, 10, 20) if magnitude * factor >= min_step
    )
    first_index = math.floor(low / step + 1e-9)
    last_index = math.ceil(high / step - 1e-9)
    return [index * step for index in range(first_index, last_index + 1)]
