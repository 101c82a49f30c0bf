"""Worker processes. One that exits or hangs is replaced, and all exit with their parent."""

import asyncio
import multiprocessing
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from pathlib import Path
from threading import Thread

import uvicorn

from knnserve.errors import KnnserveError
from knnserve_app.server.http.uvicorn_internals import WorkerSupervisor
from knnserve_app.server.monitoring import logs

_WATCHDOG_TIMEOUT_SECONDS = 30
_RETRY_SECONDS = 3
_HAS_POSIX_SIGNALS = sys.platform != "win32"


def install_sighup_handler() -> None:
    """Handle SIGHUP as SIGTERM, unless it is ignored, as under nohup."""
    if _HAS_POSIX_SIGNALS and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


@contextmanager
def _block_sigint() -> Iterator[None]:
    """Block SIGINT, so that Ctrl-C cannot interrupt the imports of a worker spawned meanwhile.

    A worker inherits the signal mask. `start_worker` unblocks SIGINT once uvicorn handles it.
    """
    if not _HAS_POSIX_SIGNALS:
        yield
        return
    resource_tracker.ensure_running()  # Starting it unblocks SIGINT, so it must start first.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def run_workers(config: uvicorn.Config, listener: socket.socket, directories: set[Path]) -> None:
    """Start the worker processes, and replace any that exits until the server is stopped."""

    @contextmanager
    def prepare_spawn() -> Iterator[None]:
        for directory in directories:  # A temporary file cleaner may have deleted it.
            with suppress(OSError):
                directory.mkdir(0o700, exist_ok=True)
        with _block_sigint():
            yield

    # uvicorn's handlers restart the workers on SIGHUP, and add or remove one on the other two.
    signals = [signal.SIGHUP, signal.SIGTTIN, signal.SIGTTOU] if _HAS_POSIX_SIGNALS else []
    original_handlers = {number: signal.getsignal(number) for number in signals}
    supervisor = WorkerSupervisor(config, [listener], prepare_spawn)
    for number, handler in original_handlers.items():
        signal.signal(number, handler)
    supervisor.run()


def start_worker(create_app: Callable[[], object], run_directory: Path) -> object:
    """Create a worker's application. uvicorn calls this factory on the worker's event loop."""
    install_sighup_handler()
    if _HAS_POSIX_SIGNALS:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    Thread(target=_exit_with_parent, args=[run_directory], daemon=True).start()
    try:
        app = create_app()
    except KnnserveError as error:
        logs.log_message(f"error: worker start-up failed and will be retried: {error}")
        time.sleep(_RETRY_SECONDS)
        sys.exit(1)
    if _HAS_POSIX_SIGNALS:
        _reset_watchdog()
    return app


def _reset_watchdog() -> None:
    """Postpone SIGALRM every second, so that it terminates a worker whose event loop hangs.

    uvicorn's own health check cannot detect that, because a separate thread responds to it.
    """
    signal.alarm(_WATCHDOG_TIMEOUT_SECONDS)
    asyncio.get_running_loop().call_later(1, _reset_watchdog)


def _exit_with_parent(run_directory: Path) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        shutil.rmtree(run_directory, ignore_errors=True)
        signal.raise_signal(signal.SIGTERM)
