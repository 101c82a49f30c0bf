"""Scoring the files of a directory on a Dask cluster whose workers share a file system."""

import os
from concurrent.futures import CancelledError
from contextlib import suppress

from knnserve.errors import KnnserveError
from knnserve_app.batch.job import BatchJob, FileTask, ProgressCallback
from knnserve_app.batch.summary import BatchSummary

try:
    from distributed import Client, KilledWorker, WorkerPlugin, as_completed, get_worker
except ImportError:
    raise KnnserveError(
        "--scheduler requires Dask. Install it with: pip install 'knnserve[dask]'"
    ) from None

_WORKER_TIMEOUT_SECONDS = 120


class _JobPlugin(WorkerPlugin):
    """Sends the model to each worker once, including workers that join or restart later."""

    def __init__(self, job: BatchJob) -> None:
        self.job = job


def _score_file(task: FileTask, plugin_name: str) -> BatchSummary:
    plugin = get_worker().plugins[plugin_name]
    assert isinstance(plugin, _JobPlugin)
    return plugin.job.score_to_file(task)


def score_on_cluster(
    job: BatchJob, tasks: list[FileTask], address: str, progress: ProgressCallback
) -> list[BatchSummary]:
    """Score each file as one Dask task, which Dask retries if its worker fails."""
    name = f"knnserve-{os.urandom(6).hex()}"
    try:
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
            try:
                client.register_plugin(_JobPlugin(job), name=name)
                futures = client.map(_score_file, tasks, plugin_name=name, pure=False)
                # A result is fetched immediately, so that it is not lost with its worker.
                completed_tasks = as_completed(futures, with_results=True, loop=client.loop)
                summaries: dict[object, BatchSummary] = {}
                for future, summary in completed_tasks:
                    if isinstance(summary, BaseException):
                        raise summary
                    summaries[future.key] = summary
                    future.release()
                    progress(len(summaries) / len(tasks))
                return [summaries[future.key] for future in futures]
            finally:
                with suppress(OSError, ValueError):
                    client.unregister_worker_plugin(name)
    except KnnserveError:
        raise
    except (OSError, ValueError, ImportError, CancelledError, KilledWorker) as error:
        raise KnnserveError(
            f"the Dask cluster at {address} failed: {error}. Check the address, and that workers "
            "are running with this release of knnserve and enough memory."
        ) from error
