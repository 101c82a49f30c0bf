"""The exclusive lock that serialises the writers of one model file."""

import fcntl
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from knnserve.utils.atomic_write import is_stream

#: The thread, device and inode of each lock that this process holds.
_acquired_locks: set[tuple[int, int, int]] = set()


@contextmanager
def lock_model_file(path: Path, on_wait: Callable[[], None] | None = None) -> Iterator[None]:
    """Hold an advisory lock on the file at `path`. The lock is reentrant within a thread.

    `on_wait` is called before blocking on another writer. Nothing is locked if `path` is not an
    existing, writable regular file.
    """
    while (descriptor := _open_for_locking(path)) is not None:
        try:
            status = os.fstat(descriptor)
            key = threading.get_ident(), status.st_dev, status.st_ino
            if key in _acquired_locks:
                break
            _acquire_lock(descriptor, on_wait)
            # The previous holder may have renamed a new file over the locked inode.
            if path.exists() and os.path.samestat(status, path.stat()):
                _acquired_locks.add(key)
                try:
                    yield
                finally:
                    _acquired_locks.remove(key)
                return
        finally:
            os.close(descriptor)
    yield


def _open_for_locking(path: Path) -> int | None:
    with suppress(OSError):
        if path.is_file() and not is_stream(path):
            # NFS grants an exclusive lock only on a descriptor that is open for writing.
            return os.open(path, os.O_WRONLY)
    return None


def _acquire_lock(descriptor: int, on_wait: Callable[[], None] | None) -> None:
    with suppress(OSError):  # Some network file systems do not support locks.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if on_wait:
                on_wait()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
