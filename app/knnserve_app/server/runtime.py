"""The per-worker state that HTTP and gRPC share, and the worker's background tasks."""

import asyncio
import gc
import signal
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import FrameType
from typing import TYPE_CHECKING

from knnserve.errors import KnnserveError
from knnserve.utils import parallel
from knnserve_app.server.auth.policy import AccessPolicy
from knnserve_app.server.inference import PredictionRecorder
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.monitoring import logs
from knnserve_app.server.monitoring.metrics import MetricsRegistry
from knnserve_app.server.monitoring.sliding_window import publish_windows
from knnserve_app.server.platforms.environment import PLATFORM_NAMES, build_route_aliases
from knnserve_app.server.prediction_log import PredictionLog
from knnserve_app.server.registry.model_files import ModelSnapshots
from knnserve_app.server.registry.store import ModelStore
from knnserve_app.server.registry.watcher import watch_model_files
from knnserve_app.server.scheduler import Scheduler
from knnserve_app.server.settings import Settings

if TYPE_CHECKING:
    from knnserve_app.server.row_store.service import RowService

#: The timeout for in-flight requests at shutdown. Together with the drain period and the process
#: exit, it fits in Kubernetes' default grace period of 30 s.
SHUTDOWN_TIMEOUT_SECONDS = 19
_METRICS_INTERVAL_SECONDS = 0.25
_FLUSH_TIMEOUT_SECONDS = 0.2


class Runtime:
    """One worker's settings, access policy, scheduler, models, metrics and logs."""

    def __init__(self, settings: Settings, snapshots: ModelSnapshots | None) -> None:
        parallel.set_process_count(settings.workers)
        self.settings = settings
        self.access_policy = AccessPolicy(settings)
        #: The route that handles each method and path that the platform requests.
        self.route_aliases = build_route_aliases(settings.platform)
        self.scheduler = Scheduler(settings)
        self.metrics = MetricsRegistry(settings.metrics_dir)
        log_path = settings.prediction_log
        self._prediction_log = PredictionLog(log_path, self.metrics) if log_path else None
        self.model_store = ModelStore(settings, self.access_policy, self.metrics, snapshots)
        self.row_service = _create_row_service(settings, self.model_store)
        self.access_log = logs.AccessLog(self.metrics) if settings.access_log else None
        #: If this is set, every request is assigned an ID.
        self.prediction_recorder: PredictionRecorder | None = (
            self._prediction_log.record_batch if self._prediction_log else None
        )
        self.is_draining = False
        if settings.platform in PLATFORM_NAMES:
            self._check_platform_requests()
        logs.stderr_writer.flush(_FLUSH_TIMEOUT_SECONDS)

    def _check_platform_requests(self) -> None:
        """Report settings with which health checks pass but the platform's requests fail."""
        catalog = self.model_store.catalog
        if catalog.default_model is None:
            raise KnnserveError(
                f"expected one model on {PLATFORM_NAMES[self.settings.platform]}, found "
                f"{len(catalog.models)}. Serve one model file, or pass --platform none."
            )
        if self.settings.api_key and not self.settings.trust_platform:
            logs.log_message(f"warning: {self.access_policy.format_platform_advice()}")

    def record_request(
        self,
        loaded_model: LoadedModel | None,
        *,
        client: str | None,
        method: str,
        route: str,
        status: int,
        duration_seconds: float,
        sample_count: int,
    ) -> None:
        """Record a completed request in the metrics and the access log."""
        counters = loaded_model.counters if loaded_model else self.metrics.server_counters
        counters.record_requests(route, status, duration_seconds)
        if self.access_log:
            self.access_log.log_request(
                client=client,
                method=method,
                route=route,
                status=status,
                duration_seconds=duration_seconds,
                sample_count=sample_count,
                model_name=loaded_model.name if loaded_model else None,
                model_version=loaded_model.version if loaded_model else None,
            )

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        """Tune the interpreter and start the background tasks. On exit, flush the logs."""
        self._fail_readiness_on_sigterm()
        # Objects created at start-up are long-lived, and collector scans would delay requests.
        gc.freeze()
        gc.set_threshold(20_000)  # Reference counting alone frees a request's objects.
        # The event loop waits this long for the GIL after each of its system calls.
        sys.setswitchinterval(0.001)
        background_tasks = []
        if directory := self.settings.metrics_dir:
            background_tasks.append(asyncio.create_task(self._publish_metrics()))
        if window_seconds := self.settings.drift_window_seconds:
            publisher = publish_windows(self._publish_drift_counts, directory, window_seconds)
            background_tasks.append(asyncio.create_task(publisher))
        if self.settings.watch:
            watcher = watch_model_files(self.model_store, self.metrics, self._swap_model)
            background_tasks.append(asyncio.create_task(watcher))
        if self.row_service:
            background_tasks.append(asyncio.create_task(self.row_service.poll_store()))
        yield
        for task in background_tasks:
            task.cancel()
        if self._prediction_log:
            self._prediction_log.close()
        self.metrics.publish_counts()
        self._publish_drift_counts()
        for log in filter(None, [self.access_log, logs.stderr_writer]):
            log.flush(_FLUSH_TIMEOUT_SECONDS)

    def _publish_drift_counts(self) -> None:
        for loaded_model in self.model_store.catalog.models.values():
            if loaded_model.drift_monitor:
                loaded_model.drift_monitor.publish_counts()

    async def _swap_model(self, stem: str, loaded_model: LoadedModel) -> None:
        if self.row_service:
            await self.row_service.swap_model(stem, loaded_model)
        else:
            self.model_store.set_model(stem, loaded_model)

    def _fail_readiness_on_sigterm(self) -> None:
        """Wrap uvicorn's SIGTERM handler so that it sets `is_draining` first."""
        previous_handler = signal.getsignal(signal.SIGTERM)
        if callable(previous_handler) and threading.current_thread() is threading.main_thread():

            def handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
                self.is_draining = True
                previous_handler(signal_number, frame)

            signal.signal(signal.SIGTERM, handle_sigterm)

    async def _publish_metrics(self) -> None:
        while True:
            await asyncio.sleep(_METRICS_INTERVAL_SECONDS)
            self.metrics.publish_counts()


def _create_row_service(settings: Settings, model_store: ModelStore) -> "RowService | None":
    if settings.row_store is None:
        return None
    # The import is deferred, so that only a server with a row store imports SQLAlchemy.
    from knnserve_app.server.row_store.service import RowService

    return RowService(settings.row_store, model_store, settings.max_stored_rows)
