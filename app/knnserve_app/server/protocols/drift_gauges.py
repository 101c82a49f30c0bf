"""The Prometheus gauges of the models' live drift reports."""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.monitoring.drift_monitor import DriftMonitor

#: Only this many of a model's features have gauges. A report lists the worst ones first.
MAX_FEATURE_COUNT = 50

#: Each gauge's help text, and its labels after `model`.
_GAUGE_DEFINITIONS = {
    "drift_detected": ("Whether the recent samples have drifted.", []),
    "drift_window_samples": ("Recent samples that were scored.", []),
    "drift_rejected_samples": ("Recent samples that were rejected as invalid.", []),
    "drift_outlier_rate": ("The fraction of recent samples that are outliers.", []),
    "drift_feature_detected": ("Whether the feature has drifted.", ["feature"]),
    "drift_feature_distance": ("The size of the feature's drift, from 0 to 1.", ["feature"]),
    "drift_feature_rejection_rate": (
        "The fraction of recent values that are invalid.",
        ["feature"],
    ),
    "estimate_reliable": ("Whether the estimated scores are reliable.", []),
    "estimated_score": ("A score of the recent samples, estimated without labels.", ["score"]),
    "estimated_score_lower": ("The lower bound of the estimate's 95% interval.", ["score"]),
    "estimated_score_upper": ("The upper bound of the estimate's 95% interval.", ["score"]),
    "reference_score": ("The same score on the model's held-out rows.", ["score"]),
}


def generate_drift_gauges(models: Sequence[LoadedModel]) -> Iterator[Metric]:
    """Yield the gauges of the monitored `models`. This function blocks."""
    gauges = {
        name: GaugeMetricFamily(f"knnserve_{name}", description, labels=["model", *labels])
        for name, (description, labels) in _GAUGE_DEFINITIONS.items()
    }
    for loaded_model in models:
        if monitor := loaded_model.drift_monitor:
            for name, labels, value in _generate_series(monitor):
                gauges[name].add_metric([loaded_model.name, *labels], value)
    yield from (gauge for gauge in gauges.values() if gauge.samples)


def _generate_series(monitor: DriftMonitor) -> Iterator[tuple[str, list[str], float]]:
    """Yield the gauge name, the label values after `model` and the value of each series."""
    if monitor.is_unused():  # A scrape must not build the reference of every idle model.
        yield from ((name, [], 0) for name, (_, labels) in _GAUGE_DEFINITIONS.items() if not labels)
        return
    if (report := monitor.build_report()) is None:
        return
    yield "drift_detected", [], report["drifted"]
    yield "drift_window_samples", [], report["rows"]
    yield "drift_rejected_samples", [], report["rejected"]["rows"]
    yield "drift_outlier_rate", [], report["outlier_rate"]
    yield "estimate_reliable", [], report["estimate_reliable"]
    rejection_rates = {entry["name"]: entry["fraction"] for entry in report["rejected"]["features"]}
    for feature in report["features"][:MAX_FEATURE_COUNT]:
        name = feature["name"]
        yield "drift_feature_detected", [name], feature["drifted"]
        yield "drift_feature_distance", [name], feature["distance"]
        yield "drift_feature_rejection_rate", [name], rejection_rates.get(name, 0)
    for name, score in report["estimated_scores"].items():
        yield "estimated_score", [name], score["value"]
        yield "estimated_score_lower", [name], score["interval"][0]
        yield "estimated_score_upper", [name], score["interval"][1]
        yield "reference_score", [name], score["reference"]
