"""Live drift monitoring: the counts of one model's recent samples, and their report."""

import logging
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from threading import Lock, Thread
from typing import TYPE_CHECKING

from knnserve.drift.report_types import DriftReport
from knnserve.errors import KnnserveError, ValidationIssue
from knnserve.model import Model
from knnserve.utils.arrays import FloatArray
from knnserve_app.server.errors import to_request_error
from knnserve_app.server.monitoring.rejections import RejectionCounter, Rejections, apply_rejections
from knnserve_app.server.monitoring.sliding_window import (
    SlidingWindow,
    delete_group_files,
    list_group_files,
)

if TYPE_CHECKING:
    from knnserve_app.server.monitoring.scored_samples import ScoredSamples, ScoredValues

_logger = logging.getLogger(__name__)

#: A request with this header set to "true" is scored, but is not counted for drift.
EXCLUSION_HEADER = "X-Exclude-From-Drift"
_EXCLUSION_KEY = EXCLUSION_HEADER.lower().encode()

#: The buffer is counted once it has this many batches or values, including probabilities.
#: Concatenating more would allocate new memory pages, which costs more than counting the rows.
_MAX_BUFFERED_BATCHES, _MAX_BUFFERED_VALUES = 256, 2**13
#: If the buffer has this many values before the reference is built, scoring waits for it.
_MAX_BACKLOG_VALUES = 2**19


def is_excluded_from_drift(headers: dict[bytes, bytes]) -> bool:
    """Return whether HTTP `headers` or gRPC metadata set `EXCLUSION_HEADER`."""
    return headers.get(_EXCLUSION_KEY, b"").lower() == b"true"


class LiveDriftReport(DriftReport):
    """A drift report of the samples that a server received in the last `window_seconds`."""

    window_seconds: int
    rejected: Rejections


class DriftMonitor:
    """Counts the samples of one model file in this worker. It may be used from any thread.

    Batches are buffered until the next `publish_counts` at most, because one kernel call for each
    small request would take over 5% of its time. The drift reference is built on a thread when the
    first samples arrive, so that it delays neither start-up nor a request.
    """

    def __init__(
        self, model: Model, name: str, window_seconds: int, directory: Path | None
    ) -> None:
        self._model, self._window_seconds, self._directory = model, window_seconds, directory
        #: The same for all workers that serve this model file under `name`.
        self._group = f"{name} (version {model.card['version']})"
        self._rejection_counter = RejectionCounter(model.schema.names)
        self._rejections = self._create_window("rejected", self._rejection_counter.size)
        self._scored: ScoredSamples | None = None
        self._buffer: deque[ScoredValues] = deque()
        #: Concurrent updates may be lost, which only delays a flush.
        self._buffered_value_count = 0
        self._has_build_started = self._has_build_ended = False
        self._flush_lock, self._build_lock = Lock(), Lock()

    def record_batch(self, model: Model, values: FloatArray, summary: FloatArray) -> None:
        """Count `values` and their `PredictionBatch.summary`, from the model or its snapshot."""
        self._buffer.append((model, values, summary))
        self._buffered_value_count += values.size + summary.size
        if not self._has_build_ended:
            self._request_reference()
        elif (
            self._buffered_value_count >= _MAX_BUFFERED_VALUES
            or len(self._buffer) >= _MAX_BUFFERED_BATCHES
        ):
            self._flush_buffer()

    def record_error(self, error: KnnserveError) -> None:
        """Count the samples of a request that was rejected with `error`, if they were invalid."""
        request_error = to_request_error(error)
        if issues := request_error.issues:
            with self._rejections as counts:
                counts += self._rejection_counter.count_request(issues, request_error.sample_count)

    def record_rejected_samples(self, issues: Iterable[Sequence[ValidationIssue]]) -> None:
        """Count the samples that were excluded from a batch, given the `issues` of each."""
        new_counts = self._rejection_counter.count_samples(issues)
        with self._rejections as counts:
            counts += new_counts

    def build_report(self) -> LiveDriftReport | None:
        """Return the report of all workers' samples, or None if the reference failed to build.

        This method blocks, so it must not be called from the event loop.
        """
        self.build_reference()
        self._flush_buffer()
        if not self._scored:
            return None
        report = self._scored.build_report()
        rejection_counts = self._rejections.sum_counts()
        rejections = self._rejection_counter.summarize_counts(rejection_counts, report["rows"])
        return {
            **apply_rejections(report, rejections),
            "window_seconds": self._window_seconds,
            "rejected": rejections,
        }

    def publish_counts(self) -> None:
        """Count the buffered batches, and share this worker's counts with the other workers."""
        if self._has_build_ended:
            self._flush_buffer()
        self._rejections.publish_counts()
        if self._scored:
            self._scored.window.publish_counts()

    def delete_shared_counts(self) -> None:
        """Delete the published counts of all workers, including those that have exited."""
        delete_group_files(self._directory, self._group)

    def is_unused(self) -> bool:
        """Return whether no worker has received a sample, without building the reference."""
        return (
            not self._has_build_started
            and not self._rejections.sum_counts().any()
            and not list_group_files(self._directory, self._group)
        )

    def build_reference(self) -> None:
        """Build the reference and load its kernel, unless that is done."""
        with self._build_lock:
            if self._has_build_ended:
                return
            self._has_build_started = True
            try:
                # The import is deferred to keep the statistics out of start-up.
                from knnserve_app.server.monitoring.scored_samples import ScoredSamples

                self._scored = ScoredSamples(self._model, partial(self._create_window, "scored"))
            except Exception:  # Predictions must not depend on monitoring.
                _logger.exception("drift monitoring is disabled for %s", self._group)
            self._has_build_ended = True

    def _request_reference(self) -> None:
        if self._buffered_value_count >= _MAX_BACKLOG_VALUES:
            self.build_reference()
        elif not self._has_build_started:
            self._has_build_started = True
            Thread(target=self.build_reference, name="drift-reference").start()

    def _flush_buffer(self) -> None:
        with self._flush_lock:
            self._buffered_value_count = 0
            batches = [self._buffer.popleft() for _ in range(len(self._buffer))]
            if self._scored:
                self._scored.add_batches(batches)

    def _create_window(self, name: str, size: int) -> SlidingWindow:
        return SlidingWindow(self._group, name, size, self._window_seconds, self._directory)
