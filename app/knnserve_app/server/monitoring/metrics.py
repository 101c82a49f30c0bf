"""Counters of requests and predictions.

A request only increments in-process numbers. Each worker periodically writes its counts to a file
in a shared directory, and the worker that is scraped sums all files. An exited worker's file is
retained, so that no counter decreases.
"""

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import orjson

from knnserve.inference.kernel import EXTRAPOLATED_FLAG, IMPUTED_FLAG, UNKNOWN_FLAG
from knnserve.inference.prediction import PredictionBatch
from knnserve.model import Model

LATENCY_BUCKETS_SECONDS = (
    0.0001,
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.01,
    0.025,
    0.1,
    0.25,
    1.0,
    2.5,
    10.0,
)
#: Each counter's help text, and its labels after `model`.
COUNTER_DEFINITIONS = {
    "requests": ("Requests completed.", ["route", "status"]),
    "errors": ("Requests rejected or failed.", ["route", "status"]),
    "samples": ("Samples scored.", []),
    "predictions": ("Predictions of each class.", ["class"]),
    "outliers": ("Samples flagged as outliers.", []),
    "extrapolations": ("Values outside a feature's observed range.", ["feature"]),
    "imputations": ("Missing values that were imputed.", ["feature"]),
    "unknown_categories": ("Categories absent from the reference rows.", ["feature"]),
    "model_swaps": ("Model files that workers reloaded or rejected.", ["result"]),
    "row_changes": ("Rows written or deleted through /rows.", ["operation"]),
    "lost_lines": ("Log lines that were dropped.", ["log"]),
}

_COUNTER_NAMES_BY_FLAG = {
    EXTRAPOLATED_FLAG: "extrapolations",
    IMPUTED_FLAG: "imputations",
    UNKNOWN_FLAG: "unknown_categories",
}
#: Up to this many samples are counted faster by Python than by NumPy.
_MAX_PYTHON_LOOP_SAMPLES = 16

#: The model's name, whether it is public, the counter's name, then its other labels' values.
MetricKey = tuple[Any, ...]


class ModelCounters:
    """One model's counters in this worker. They persist across model reloads."""

    def __init__(self) -> None:
        # For each route and status, the count in each bucket and then the total latency.
        self._latency_histograms: defaultdict[MetricKey, list[float]] = defaultdict(
            lambda: [0] * (len(LATENCY_BUCKETS_SECONDS) + 2)
        )
        self._counts: defaultdict[MetricKey, float] = defaultdict(int)
        self._lock = Lock()

    def record_requests(self, route: str, status: int, seconds: float, count: int = 1) -> None:
        """Count `count` requests of `seconds` each. It must be called from the event loop."""
        histogram = self._latency_histograms[route, status]
        histogram[bisect_left(LATENCY_BUCKETS_SECONDS, seconds)] += count
        histogram[-1] += seconds * count

    def increment_counter(self, name: str, label: str, delta: int = 1) -> None:
        with self._lock:
            self._counts[name, label] += delta

    def record_predictions(self, model: Model, batch: PredictionBatch) -> None:
        """Count a batch's samples, classes, outliers and feature flags, from any thread."""
        counts, labels, names = self._counts, model.labels, model.schema.names
        with self._lock:
            counts["samples",] += len(batch.summary)
            if len(batch.summary) <= _MAX_PYTHON_LOOP_SAMPLES:
                for sample_index, (prediction, _, is_outlier, is_flagged) in enumerate(
                    batch.summary_rows
                ):
                    if labels:
                        counts["predictions", labels[int(prediction)]] += 1
                    if is_outlier:
                        counts["outliers",] += 1
                    if is_flagged:
                        for name, flag in zip(
                            names, batch.feature_flags[sample_index].tobytes(), strict=True
                        ):
                            if flag:
                                counts[_COUNTER_NAMES_BY_FLAG[flag], name] += 1
                return
            if labels:
                self._count_label_indices("predictions", labels, batch.predictions)
            counts["outliers",] += int(np.count_nonzero(batch.outlier))
            for flag, name in _COUNTER_NAMES_BY_FLAG.items():
                self._count_label_indices(
                    name, names, np.flatnonzero(batch.feature_flags == flag) % len(names)
                )

    def _count_label_indices(self, name: str, labels: Iterable[str], label_indices: Any) -> None:
        for label, delta in zip(labels, np.bincount(label_indices).tolist(), strict=False):
            if delta:
                self._counts[name, label] += delta

    def iterate_counts(self) -> Iterator[tuple[MetricKey, float]]:
        """Yield the key and value of each counter and each latency bucket."""
        with self._lock:
            counts = list(self._counts.items())
        yield from counts
        for (route, status), histogram in self._latency_histograms.items():
            for name in ("requests", "errors") if status >= 400 else ("requests",):
                yield (name, route, str(status)), sum(histogram[:-1])
            yield from (
                (("times", route, bucket_index), value)
                for bucket_index, value in enumerate(histogram)
                if value
            )


class MetricsRegistry:
    """The counters of all models. They must be read from the event loop."""

    def __init__(self, directory: Path | None = None) -> None:
        self._file = directory and directory / f"metrics-{os.urandom(8).hex()}.json"
        self._published_json = b""
        self._json_by_worker: dict[str, bytes] = {}
        self._models: dict[tuple[str, bool], ModelCounters] = {}
        #: The counters of events that belong to no model.
        self.server_counters = self.get_model_counters("", is_public=True)

    def get_model_counters(self, name: str, *, is_public: bool) -> ModelCounters:
        """Return a model's counters. A private and a public model of one name never share them."""
        return self._models.setdefault((name, is_public), ModelCounters())

    def _serialize_counts(self) -> bytes:
        models = list(self._models.items())
        return orjson.dumps(
            [
                (model + key, value)
                for model, counters in models
                for key, value in counters.iterate_counts()
            ]
        )

    def publish_counts(self) -> None:
        """Write this worker's counts to the shared directory, ignoring I/O errors."""
        if self._file and (
            (text := self._serialize_counts()) != self._published_json or not self._file.exists()
        ):
            with suppress(OSError):
                temp_path = self._file.with_suffix(".tmp")
                temp_path.write_bytes(text)
                temp_path.replace(self._file)
                self._published_json = text

    def aggregate_counts(self) -> defaultdict[MetricKey, float]:
        """Return the sums over all workers, using the last counts read from an unreadable file."""
        if self._file:
            # Publishing first ensures that no later scrape of another worker reports lower counts.
            self.publish_counts()
            for file in self._file.parent.glob("metrics-*.json"):
                if file != self._file:
                    with suppress(OSError):
                        self._json_by_worker[file.name] = file.read_bytes()
        totals: defaultdict[MetricKey, float] = defaultdict(int)
        for text in self._serialize_counts(), *self._json_by_worker.values():
            for key, delta in orjson.loads(text):
                totals[tuple(key)] += delta
        return totals
