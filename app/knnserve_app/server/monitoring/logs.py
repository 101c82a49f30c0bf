"""Non-blocking logs: the server's messages on stderr, and its access log on stdout.

A slow or closed reader causes dropped lines, and never blocks or stops the server.
"""

import logging
import os
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from threading import Condition, Thread
from time import sleep

import orjson

from knnserve_app.server.monitoring.metrics import MetricsRegistry

_MAX_BUFFER_BYTES = 4 * 2**20
#: A pipe write of up to this size is atomic (PIPE_BUF on Linux).
_ATOMIC_WRITE_BYTES = 4096
_BATCH_DELAY_SECONDS = 0.002


class AsyncLineWriter:
    """Buffers lines and passes them to `write` on a background thread.

    `on_dropped_lines` receives the number of lines that overflow the buffer or fail to be written.
    """

    def __init__(
        self,
        write: Callable[[bytes], object],
        on_dropped_lines: Callable[[int], object] = lambda line_count: None,
        *,
        max_buffer_bytes: int = _MAX_BUFFER_BYTES,
        batch_delay_seconds: float = _BATCH_DELAY_SECONDS,
    ) -> None:
        self._write = write
        self._on_dropped_lines = on_dropped_lines
        self._free_bytes = max_buffer_bytes
        self._max_buffer_bytes, self._batch_delay_seconds = max_buffer_bytes, batch_delay_seconds
        self._queue: deque[bytes] = deque()
        self._condition = Condition()
        self._thread: Thread | None = None

    def enqueue_lines(self, lines: bytes) -> None:
        """Queue complete lines. This method is thread-safe."""
        with self._condition:
            if len(lines) > self._free_bytes:
                self._on_dropped_lines(lines.count(b"\n"))
                return
            self._free_bytes -= len(lines)
            self._queue.append(lines)
            if self._thread is None:
                self._thread = Thread(target=self._run_write_loop, name="lines", daemon=True)
                self._thread.start()
            if len(self._queue) == 1:
                self._condition.notify_all()

    def flush(self, timeout_seconds: float) -> bool:
        """Wait until the buffer is empty, and return False if the timeout expires first."""
        with self._condition:
            return self._condition.wait_for(
                lambda: self._free_bytes == self._max_buffer_bytes, timeout_seconds
            )

    def _run_write_loop(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._queue)
            sleep(self._batch_delay_seconds)
            with self._condition:
                text = b"".join(self._queue)
                self._queue.clear()
            try:
                self._write(text)
            except OSError:
                self._on_dropped_lines(text.count(b"\n"))
            with self._condition:
                self._free_bytes += len(text)
                self._condition.notify_all()


def write_complete_lines(descriptor: int, text: bytes) -> None:
    """Write `text` in chunks that end at line breaks, so that workers' lines do not interleave."""
    start = 0
    while start < len(text):
        stop = text.rfind(b"\n", start, start + _ATOMIC_WRITE_BYTES) + 1 or len(text)
        start += os.write(descriptor, text[start:stop])


_HTTP_METHODS = frozenset(["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"])

stderr_writer = AsyncLineWriter(partial(write_complete_lines, 2))


def log_message(message: str) -> None:
    """Queue one line for stderr."""
    stderr_writer.enqueue_lines(f"{message}\n".encode(errors="backslashreplace"))


class AsyncLogHandler(logging.Handler):
    """Forwards the log records of uvicorn and asyncio to `log_message`."""

    def emit(self, record: logging.LogRecord) -> None:
        log_message(f"{record.levelname.lower()}: {self.format(record)}")


class AccessLog(AsyncLineWriter):
    """Writes one JSON line to stdout for each request."""

    def __init__(self, metrics: MetricsRegistry) -> None:
        super().__init__(
            partial(write_complete_lines, 1),
            partial(metrics.server_counters.increment_counter, "lost_lines", "access"),
        )

    def log_request(
        self,
        *,
        client: str | None,
        method: str,
        route: str,
        status: int,
        duration_seconds: float,
        sample_count: int,
        model_name: str | None,
        model_version: str | None,
    ) -> None:
        """Log a request by its route template, so that no client-supplied text is logged."""
        line = {
            "time": datetime.now(UTC),
            "client": client,
            "method": method if method in _HTTP_METHODS else "other",
            "route": route,
            "status": status,
            "ms": round(duration_seconds * 1000, 3),
            "samples": sample_count,
            "model": model_name,
            "model_version": model_version,
        }
        self.enqueue_lines(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))
