"""Reading request bodies and writing responses over ASGI, with size limits and I/O timeouts."""

from asyncio import CancelledError, Task, TimerHandle, create_task, current_task, get_running_loop
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from starlette.types import Receive, Send

from knnserve.errors import TooLargeError
from knnserve_app.server.settings import Settings

JSON_HEADERS = ((b"content-type", b"application/json"),)
#: The cancellation messages that `BodyStream` passes to `Task.cancel`.
TIMED_OUT, DISCONNECTED = "timed out", "disconnected"

#: An upload times out unless this many bytes arrive within `stall_seconds`.
_MIN_PROGRESS_BYTES = 65_536
_MAX_WRITE_BYTES = 262_144


class EncodedResponse(NamedTuple):
    body: bytes
    #: The remainder of a large body, generated lazily so that it is never entirely in memory.
    remaining_chunks: Iterator[bytes] | None = None
    headers: Sequence[tuple[bytes, bytes]] = JSON_HEADERS


class BodyStream:
    """The ASGI I/O of one request. A timeout or a disconnect cancels the current task."""

    has_started_response = False
    _timer: TimerHandle | None = None
    _disconnect_task: Task[None] | None = None

    def __init__(self, settings: Settings, receive: Receive, send: Send) -> None:
        self._settings, self._receive, self._send = settings, receive, send
        self.task = cast(Task[Any], current_task())

    async def read_body(self, reserve_bytes: Callable[[int], None]) -> bytes:
        """Return the request body, calling `reserve_bytes` for each chunk of a large one."""
        limit, chunks, size = self._settings.max_body_bytes, [], 0
        self._start_timer()
        while True:
            event = await self._receive()
            if event["type"] == "http.disconnect":
                raise CancelledError(DISCONNECTED)
            chunk = event.get("body", b"")
            chunks.append(chunk)
            size += len(chunk)
            if size > limit:
                raise create_body_too_large_error(limit)
            if size > _MIN_PROGRESS_BYTES:  # A full queue never rejects a small request.
                reserve_bytes(min(len(chunk), size - _MIN_PROGRESS_BYTES))
            if not event.get("more_body"):
                self._stop_timer()
                return b"".join(chunks)
            if size % _MIN_PROGRESS_BYTES < len(chunk):
                self._start_timer()

    def cancel_on_disconnect(self) -> None:
        """Cancel the task if the client disconnects. Call this only after `read_body`."""

        async def wait_for_disconnect() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            self.task.cancel(DISCONNECTED)

        self._disconnect_task = self._disconnect_task or create_task(wait_for_disconnect())

    async def send_response(
        self, response: EncodedResponse, run_task: Callable[..., Awaitable[Any]]
    ) -> None:
        """Send `response` with status 200.

        `run_task` produces each remaining chunk only after the previous one has been written.
        """
        chunk = response.body
        remaining_chunks = response.remaining_chunks
        headers = list(response.headers)
        if remaining_chunks is None:
            headers.append((b"content-length", b"%d" % len(chunk)))
        self.has_started_response = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        while chunk is not None:
            for start in range(0, len(chunk), _MAX_WRITE_BYTES):
                stop = start + _MAX_WRITE_BYTES
                has_more_body = remaining_chunks is not None or stop < len(chunk)
                if has_more_body or start:
                    self._start_timer()
                body = chunk[start:stop]
                await self._send(
                    {"type": "http.response.body", "body": body, "more_body": has_more_body}
                )
            if remaining_chunks is None:
                return
            self._stop_timer()
            chunk = await run_task(partial(next, remaining_chunks, None))
        await self._send({"type": "http.response.body", "body": b""})

    def close(self) -> None:
        """Cancel the timeout and stop waiting for a disconnect."""
        self._stop_timer()
        if self._disconnect_task:
            self._disconnect_task.cancel()
            # The task's traceback references this object, which would keep the body and the model
            # alive in a reference cycle.
            self._disconnect_task = None

    def _start_timer(self) -> None:
        self._stop_timer()
        timeout_seconds = self._settings.stall_seconds
        self._timer = get_running_loop().call_later(timeout_seconds, self.task.cancel, TIMED_OUT)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()


def create_body_too_large_error(limit: int) -> TooLargeError:
    return TooLargeError(
        f"expected a body of at most {limit:,} bytes. Split the samples across several requests."
    )
