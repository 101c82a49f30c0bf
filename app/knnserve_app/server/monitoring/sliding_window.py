"""Sums of count arrays over a sliding time window, across the workers of a server.

Time is divided into buckets by the wall clock, so all workers agree on the boundaries. As for the
metrics, each worker periodically replaces its own file in a shared directory, and a reader sums
the files. A reader never sees a partial update. An exited worker's counts remain until they
expire, and its replacement starts from zero in a new file.
"""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from threading import Lock
from time import monotonic, thread_time, time

import numpy as np

from knnserve.utils.arrays import FloatArray

BUCKET_COUNT = 12
_FILE_PREFIX = "window-"
_PUBLISH_INTERVAL_SECONDS, _CLEANUP_INTERVAL_SECONDS = 0.25, 60
#: The interval grows if publishing would use more than this fraction of a core.
_MAX_PUBLISH_CPU_FRACTION = 0.01


class SlidingWindow:
    """One worker's counts of the last `seconds`. Its methods may be called from any thread.

    To update the counts, use the window as a context manager. That locks it and returns the
    current bucket, an array of shape (size,).

    Parameters
    ----------
    group, name : str
        Windows with the same `group`, `name`, `size` and `seconds` are summed.
    size : int
        The number of counts.
    seconds : int
        The window's length. Counts expire one bucket at a time.
    directory : Path or None
        The directory that the workers share, or None if there is one worker.
    """

    def __init__(
        self, group: str, name: str, size: int, seconds: int, directory: Path | None
    ) -> None:
        self._size, self._bucket_seconds = size, seconds / BUCKET_COUNT
        self._buckets: dict[int, FloatArray] = {}
        self._lock = Lock()
        self._is_modified = False
        self._file_prefix = f"{_get_group_prefix(group)}-{name}-{size}-{seconds}"
        self._file = directory and directory / f"{self._file_prefix}-{os.urandom(8).hex()}.bin"

    def __enter__(self) -> FloatArray:
        self._lock.acquire()
        self._is_modified = True
        bucket_index = int(time() / self._bucket_seconds)
        bucket = self._buckets.get(bucket_index)
        if bucket is None:
            self._delete_expired_buckets()
            bucket = self._buckets[bucket_index] = np.zeros(self._size)
        return bucket

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def sum_counts(self) -> FloatArray:
        """Return the sum over the window and over all workers, of shape (size,)."""
        rows = np.concatenate([self._copy_rows(), *self._read_other_workers()])
        totals: FloatArray = rows[np.isin(rows[:, 0], self._get_bucket_indices()), 1:].sum(axis=0)
        return totals

    def publish_counts(self) -> None:
        """Replace this worker's file if it is stale or deleted, ignoring I/O errors."""
        if not (self._file and self._buckets) or (not self._is_modified and self._file.exists()):
            return
        self._is_modified = False
        temp_path = self._file.with_suffix(".tmp")
        try:
            temp_path.touch(0o600)
            temp_path.write_bytes(self._copy_rows().data)
            temp_path.replace(self._file)
        except OSError:
            self._is_modified = True

    def _get_bucket_indices(self) -> range:
        current_index = int(time() / self._bucket_seconds)
        return range(current_index - BUCKET_COUNT + 1, current_index + 1)

    def _delete_expired_buckets(self) -> None:
        for bucket_index in self._buckets.keys() - self._get_bucket_indices():
            del self._buckets[bucket_index]

    def _copy_rows(self) -> FloatArray:
        """Return a row for each bucket: its index, then its counts. This is the file's layout."""
        with self._lock:
            self._delete_expired_buckets()
            rows = np.empty((len(self._buckets), 1 + self._size))
            for row, (bucket_index, counts) in zip(rows, self._buckets.items(), strict=True):
                row[0], row[1:] = bucket_index, counts
        return rows

    def _read_other_workers(self) -> Iterator[FloatArray]:
        for file in self._file.parent.glob(f"{self._file_prefix}-*.bin") if self._file else ():
            if file != self._file:
                # The file may have been deleted, or truncated by a power failure.
                with suppress(OSError, ValueError):
                    yield np.frombuffer(file.read_bytes()).reshape(-1, 1 + self._size)


def _get_group_prefix(group: str) -> str:
    return _FILE_PREFIX + sha256(ascii(group).encode()).hexdigest()[:32]


def list_group_files(directory: Path | None, group: str) -> list[Path]:
    """Return every worker's files of the windows in `group`."""
    return [*directory.glob(f"{_get_group_prefix(group)}-*")] if directory else []


def delete_group_files(directory: Path | None, group: str) -> None:
    """Delete every worker's files of `group`. A window that is still in use is published again."""
    for file in list_group_files(directory, group):
        with suppress(OSError):
            file.unlink()


def delete_expired_files(directory: Path, window_seconds: int) -> None:
    """Delete the files of any window in `directory` that were last written before the window."""
    for file in directory.glob(f"{_FILE_PREFIX}*"):
        with suppress(OSError):
            if file.stat().st_mtime < time() - window_seconds:
                file.unlink()


async def publish_windows(
    publish: Callable[[], None], directory: Path | None, window_seconds: int
) -> None:
    """Call `publish` and delete expired files periodically, until the task is cancelled."""
    cleanup_time = 0.0
    while True:
        start_seconds = thread_time()
        publish()
        if directory and monotonic() >= cleanup_time:
            delete_expired_files(directory, window_seconds)
            cleanup_time = monotonic() + _CLEANUP_INTERVAL_SECONDS
        cpu_seconds = thread_time() - start_seconds
        await asyncio.sleep(max(_PUBLISH_INTERVAL_SECONDS, cpu_seconds / _MAX_PUBLISH_CPU_FRACTION))
