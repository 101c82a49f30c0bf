"""Helpers that find and suspend the worker processes of a server."""

from contextlib import contextmanager, suppress

import psutil

from tests.support import wait_until


def wait_for_two_workers(process, *, excluding=()):
    """Return the workers of `process`, once it has two that are not in `excluding`."""

    def find_workers():
        with suppress(psutil.NoSuchProcess):
            workers = [
                child
                for child in psutil.Process(process.pid).children()
                if child not in excluding and "--multiprocessing-fork" in child.cmdline()
            ]
            return len(workers) == 2 and workers

    return wait_until(find_workers)


def replace_workers(process, workers):
    """Kill `workers`, and wait until `process` has started their replacements."""
    for worker in workers:
        worker.kill()
    wait_for_two_workers(process, excluding=workers)


@contextmanager
def suspend_worker(worker):
    """Suspend `worker` while it holds no kernel cache lock, which would block other processes."""

    def suspend_if_unlocked():
        worker.resume()
        if has_lock_file():
            return False
        worker.suspend()
        wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
        return not has_lock_file()

    def has_lock_file():
        return any(file.path.endswith(".lock") for file in worker.open_files())

    try:
        wait_until(suspend_if_unlocked)
        yield
    finally:
        worker.resume()
