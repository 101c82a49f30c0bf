"""Metric names and number formatting for notes, terminal output and the report.

Rounding never formats distinct values identically, gives zero a sign, or widens a range.
"""

from collections.abc import Callable, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import TypeVar

from knnserve.card import Scores

T = TypeVar("T")

#: Display names, capitalised for use inside a sentence, in display order.
METRIC_NAMES = {
    "accuracy": "accuracy",
    "precision_macro": "macro precision",
    "recall_macro": "macro recall",
    "f1_macro": "macro F1",
    "precision": "precision",
    "recall": "recall",
    "false_positive_rate": "false-positive rate",
    "cost": "mean cost",
    "auc": "AUC",
    "average_precision": "average precision",
    "log_loss": "log loss",
    "brier": "Brier score",
    "rmse": "RMSE",
    "mae": "MAE",
    "mape": "MAPE",
    "r2": "R²",
}
LOSS_METRICS = frozenset(
    {"log_loss", "brier", "rmse", "mae", "mape", "false_positive_rate", "cost", "loss"}
)
#: The metrics of the positive class of a binary model.
RATE_METRICS = ("precision", "recall", "false_positive_rate")
TARGET_UNIT_METRICS = frozenset({"rmse", "mae", "mean_width", "loss"})

# This many significant digits distinguish any two float64 values.
_MAX_DIGITS = 17


def extract_metrics(entry: Scores) -> dict[str, float]:
    """Return the numeric metrics in `entry`. Older cards have fewer, and AUC can be None."""
    values = {name: entry.get(name) for name in METRIC_NAMES}
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def format_number(value: float, digits: int = 7) -> str:
    """Format `value` with `digits` significant digits, or its full integer part if longer."""
    if abs(value) >= 1e15:
        return f"{value:.{digits}g}"
    return _format_exact(float(f"{value:.{max(digits, _count_integer_digits(value))}g}"))


def _format_exact(value: float) -> str:
    # Adding 0.0 converts -0.0 to 0.0.
    return format(value + 0.0, "," if abs(value) >= 1e4 else "").removesuffix(".0")


def _count_integer_digits(value: float) -> int:
    return len(str(int(abs(value)))) if abs(value) < 1e15 else 0


def format_compact_number(value: float, digits: int) -> str:
    """Format `value` with a k, M or B suffix, unless `digits` is too large for that to be short."""
    for multiplier, suffix in (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if max(multiplier, 1e4) <= abs(value) < 1e12 and digits <= 6:
            return f"{value / multiplier:.{digits}g}{suffix}"
    return format_number(value, digits) if abs(value) < 1e12 else f"{value:.{digits}g}"


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage, which is 0% or 100% only for exactly 0 or 1."""
    if 0 < fraction < 0.0005:
        return "<0.1%"
    if 0.9995 <= fraction < 1:
        return ">99.9%"
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def format_distinct_values(
    values: Sequence[float], formatter: Callable[[float, int], T], digits: int
) -> list[T]:
    """Apply `formatter` with the fewest digits, at least `digits`, that keep `values` distinct."""
    formatted = [formatter(value, digits) for value in values]
    if len(set(formatted)) == len(set(values)) or digits >= _MAX_DIGITS:
        return formatted
    return format_distinct_values(values, formatter, digits + 1)


def format_metric_values(metric_name: str, values: Sequence[float], decimals: int = 3) -> list[str]:
    """Format `values` of one metric, such as an estimate and its bounds, with equal precision."""
    if metric_name in TARGET_UNIT_METRICS:
        return format_distinct_values(values, format_compact_number, decimals + 1)
    # Including the optimum prevents a nearly perfect value from being rounded to it.
    optimum = 0.0 if metric_name in LOSS_METRICS else 1.0
    return format_distinct_values(
        [*values, optimum], lambda value, digits: f"{value:z.{digits}f}", decimals
    )[:-1]


def format_range_bounds(bounds: Sequence[float], digits: int = 7) -> list[str]:
    """Format a range's `bounds` rounded inwards, so that each printed value is in the range."""
    lower, upper = bounds
    for precision in range(max(digits, *map(_count_integer_digits, bounds)), _MAX_DIGITS):
        rounded_lower = float(Context(precision, ROUND_CEILING).create_decimal(repr(lower)))
        rounded_upper = float(Context(precision, ROUND_FLOOR).create_decimal(repr(upper)))
        if rounded_upper - rounded_lower >= 0.99 * (upper - lower):
            return [_format_exact(rounded_lower), _format_exact(rounded_upper)]
    return [_format_exact(lower), _format_exact(upper)]
