"""Hot reload of model files that are added, replaced or removed."""

import asyncio
import gc
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from knnserve.provenance import is_same_card
from knnserve_app.server.loaded_model import LoadedModel
from knnserve_app.server.monitoring.logs import log_message
from knnserve_app.server.monitoring.metrics import MetricsRegistry
from knnserve_app.server.registry.model_files import read_file_signature
from knnserve_app.server.registry.store import ModelStore

_POLL_INTERVAL_SECONDS = 0.25
_MAX_RETRY_DELAY_SECONDS = 60


@dataclass
class _WatchedFile:
    signature: object
    #: The monotonic time of the next attempt to load the file, or infinity once it is loaded.
    next_load_time: float = 0
    failure_count: int = 0


#: Starts serving a loaded model under a file's stem. It raises to keep the previous model.
ModelSwapper = Callable[[str, LoadedModel], Awaitable[None]]


async def watch_model_files(
    store: ModelStore, metrics: MetricsRegistry, swap_model: ModelSwapper
) -> None:
    """Poll the model files and update `store` until the task is cancelled."""
    files = {
        stem: _WatchedFile(signature, next_load_time=math.inf)
        for stem, signature in store.initial_file_signatures.items()
    }

    def scan_files() -> dict[str, tuple[Path | None, object]]:
        paths = dict.fromkeys(store.models_by_stem) | store.model_files.list_paths_by_stem()
        return {stem: (path, read_file_signature(path)) for stem, path in paths.items()}

    while True:
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        with suppress(OSError):  # An unreadable directory must not unload its models.
            current_files = await asyncio.to_thread(scan_files)
            files = {stem: file for stem, file in files.items() if stem in current_files}
            for stem, (path, signature) in current_files.items():
                file = files.get(stem)
                # A file that changed since the last poll may still be incomplete.
                if file is None or file.signature != signature:
                    files[stem] = _WatchedFile(signature)
                elif path is None:
                    log_message(f"No longer serving {stem}")
                    store.set_model(stem, None)
                elif file.next_load_time <= monotonic():
                    await _reload_model(store, metrics, swap_model, stem, path, file)
                    # The old model's pydantic type is a reference cycle, and automatic full
                    # collections are rare under the server's GC threshold.
                    gc.collect()


async def _reload_model(
    store: ModelStore,
    metrics: MetricsRegistry,
    swap_model: ModelSwapper,
    stem: str,
    path: Path,
    file: _WatchedFile,
) -> None:
    """Load `path` and serve it. On failure, keep the previous model and schedule a retry."""
    previous_model = store.models_by_stem.get(stem)
    try:
        loaded_model = await asyncio.to_thread(store.load_model, stem, path)
        is_changed = previous_model is None or not is_same_card(
            loaded_model.model.card, previous_model.model.card
        )
        if is_changed:
            await swap_model(stem, loaded_model)
    except Exception as error:  # An invalid file must not stop the watcher.
        # The error may be transient, such as a lack of memory, so retry with exponential backoff.
        file.next_load_time = monotonic() + min(2**file.failure_count, _MAX_RETRY_DELAY_SECONDS)
        file.failure_count += 1
        if file.failure_count == 1:
            counters = previous_model.counters if previous_model else metrics.server_counters
            counters.increment_counter("model_swaps", "refused")
            outcome = (
                f"still serving version {previous_model.version}"
                if previous_model
                else "not served"
            )
            log_message(f"error: {outcome}: {error}")
        return
    file.next_load_time = math.inf
    if is_changed:
        loaded_model.counters.increment_counter("model_swaps", "served")
        log_message(f"Serving {loaded_model.name} (version {loaded_model.version})")
