"""The wording of a drift report, shared by the terminal, the HTML report and the web UI."""

from typing import NamedTuple

from knnserve.drift.report_types import DriftReport, FeatureDrift
from knnserve.drift.two_sample import MIN_ROW_COUNT
from knnserve.utils.text_normalization import format_count
from knnserve_training.evaluation.formatting import METRIC_NAMES, format_metric_values

_DISPLAYED_SCORES = ("accuracy", "f1_macro", "auc", "precision", "recall", "cost", "rmse", "mae")


class EstimateRow(NamedTuple):
    """An estimated score as text."""

    name: str
    value: str
    interval: str
    reference: str


def format_estimates(report: DriftReport) -> list[EstimateRow]:
    """Return the main estimated scores. The JSON object has more."""
    rows = []
    for name in _DISPLAYED_SCORES:
        if score := report["estimated_scores"].get(name):
            value, low, high = format_metric_values(name, [score["value"], *score["interval"]])
            (reference,) = format_metric_values(name, [score["reference"]])
            rows.append(EstimateRow(METRIC_NAMES[name], value, f"{low} to {high}", reference))
    return rows


def list_drifted_features(report: DriftReport) -> list[FeatureDrift]:
    return [feature for feature in report["features"] if feature["drifted"]]


def is_tested(report: DriftReport) -> bool:
    return report["rows"] >= MIN_ROW_COUNT


def format_drift_status(report: DriftReport) -> str:
    """Return one sentence that says what drifted."""
    total = format_count(len(report["features"]), "feature")
    if not report["drifted"] and not is_tested(report):
        return "Too few rows to test for drift."
    if not report["drifted"]:
        return f"No drift detected in {total}."
    if drifted_count := len(list_drifted_features(report)):
        return f"Drift detected in {drifted_count:,} of {total}."
    return "Drift detected in the combination of features, but in no single feature."
