"""Formatting of the metrics in Prometheus' text format, filtered by the caller's access."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, product
from operator import attrgetter
from types import SimpleNamespace

from prometheus_client import Metric, core, generate_latest

from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.monitoring.metrics import (
    COUNTER_DEFINITIONS,
    LATENCY_BUCKETS_SECONDS,
    MetricKey,
)
from knnserve_app.server.protocols.drift_gauges import generate_drift_gauges
from knnserve_app.server.row_status import RowStatus

#: For each counter or the histogram, the value for each tuple of label values.
SeriesByMetric = defaultdict[str, defaultdict[MetricKey, float]]
#: For each scoring route, the status code that it returns for invalid input.
ErrorStatusByRoute = Mapping[str, int]

#: Each gauge's help text, and the function that reads it from a model's `RowStatus`.
_ROW_GAUGES: dict[str, tuple[str, Callable[[RowStatus], int]]] = {
    "row_revision": ("The row store revision being served.", attrgetter("revision")),
    "stored_rows": ("Stored rows that the model file lacks.", attrgetter("stored_row_count")),
    "skipped_rows": ("Stored rows that do not fit the model.", attrgetter("skipped_row_count")),
    "retraining_due": ("Reasons to retrain.", lambda status: len(status.retraining_reasons)),
}
_BUCKET_LABELS = [*map(str, LATENCY_BUCKETS_SECONDS), "+Inf"]


def format_metrics(
    totals: Mapping[MetricKey, float],
    models: Sequence[LoadedModel],
    error_statuses: ErrorStatusByRoute,
    *,
    is_trusted: bool,
    is_row_store_available: bool | None,
) -> bytes:
    """Return `totals` in Prometheus' text format.

    `models` are the models that the caller may access. Unless `is_trusted`, only the public series
    are included. `is_row_store_available` is None without a row store.
    """
    series: SeriesByMetric = defaultdict(lambda: defaultdict(int))
    # Prometheus misses the first increment of a series unless it has scraped it at zero.
    for loaded_model in models:
        for name, *labels in _generate_initial_keys(loaded_model, error_statuses):
            series[name][loaded_model.name, *labels] = 0
    series["lost_lines"]["", "access"] = series["model_swaps"]["", "refused"] = 0
    for name, route, status in product(
        ["requests", "errors"], error_statuses, ["401", "403", "404"]
    ):
        series[name]["", route, status] = 0
    for (model_name, is_public, name, *labels), count in totals.items():
        if not (is_trusted or is_public):
            continue
        # Class and feature names are exposed only while a served model has them.
        label_names = COUNTER_DEFINITIONS[name][1] if name in COUNTER_DEFINITIONS else []
        if label_names not in (["class"], ["feature"]) or (model_name, *labels) in series[name]:
            series[name][model_name, *labels] += count
    families = list(_generate_metric_families(series, models))
    if is_row_store_available is not None:
        families += _generate_row_gauges(models, is_row_store_available)
    families += generate_drift_gauges(models)
    return generate_latest(SimpleNamespace(collect=lambda: families))


def _generate_initial_keys(
    loaded_model: LoadedModel, error_statuses: ErrorStatusByRoute
) -> Iterator[MetricKey]:
    """Yield the counter name and label values of each series that is initialized to zero."""
    model = loaded_model.model
    yield from [("samples",), ("outliers",), ("model_swaps", "served"), ("model_swaps", "refused")]
    yield from product(["predictions"], model.labels)
    yield from product(["extrapolations", "imputations"], model.schema.names)
    yield from (
        ("unknown_categories", feature.name)
        for feature in model.schema.features
        if feature.accepts_unknown_categories
    )
    if loaded_model.row_status:
        yield from product(["row_changes"], ["upsert", "delete"])
    yield from product(["requests"], error_statuses, ["200"])
    for route, error_status in error_statuses.items():
        yield from product(
            ["requests", "errors"], [route], [str(error_status), "413", "500", "503"]
        )


def _generate_metric_families(
    series: SeriesByMetric, models: Sequence[LoadedModel]
) -> Iterator[Metric]:
    """Yield the model info metric, each counter and the request duration histogram."""
    info = core.InfoMetricFamily("knnserve_model", "The models being served.", labels=["model"])
    for loaded_model in models:
        info.add_metric(
            [loaded_model.name], {"name": loaded_model.name, "version": loaded_model.version}
        )
    yield info
    for name, (description, labels) in COUNTER_DEFINITIONS.items():
        counter = core.CounterMetricFamily(
            f"knnserve_{name}", description, labels=["model", *labels]
        )
        for label_values, count in series[name].items():
            counter.add_metric(label_values, count)
        yield counter
    histogram = core.HistogramMetricFamily(
        "knnserve_request_duration_seconds",
        "Request duration in seconds.",
        labels=["model", "route"],
    )
    durations = series["times"]
    for label_values in sorted({key[:2] for key in durations}):
        *bucket_counts, total_seconds = (
            durations[*label_values, index] for index in range(len(_BUCKET_LABELS) + 1)
        )
        histogram.add_metric(
            label_values,
            list(zip(_BUCKET_LABELS, accumulate(bucket_counts), strict=True)),
            total_seconds,
        )
    yield histogram


def _generate_row_gauges(models: Sequence[LoadedModel], is_available: bool) -> Iterator[Metric]:
    """Yield the row store's gauges, as the scraped worker sees them."""
    description = "Whether the row store is reachable."
    gauge = core.GaugeMetricFamily("knnserve_row_store_up", description, labels=["model"])
    gauge.add_metric([""], is_available)
    yield gauge
    for name, (description, get_value) in _ROW_GAUGES.items():
        gauge = core.GaugeMetricFamily(f"knnserve_{name}", description, labels=["model"])
        for loaded_model in models:
            if loaded_model.row_status:
                gauge.add_metric([loaded_model.name], get_value(loaded_model.row_status))
        yield gauge
