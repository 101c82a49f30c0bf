"""Every use of uvicorn's private API: its HTTP/1.1 protocol class and its worker supervisor.

`check_uvicorn_compatibility` stops the server from starting on a uvicorn that lacks any of it.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from time import perf_counter
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.supervisors.multiprocess import Multiprocess, Process

from knnserve.errors import KnnserveError
from knnserve_app.server.http.head_parser import InvalidHostError, check_host_header

#: The limit on consecutive bytes that are not part of a body: a head, or trailers.
_MAX_HEAD_BYTES = 65_536
#: The parser creates a request object for everything that it is fed, so it is fed at most this
#: many bytes at once, unless they are known to be part of a body.
_FEED_BYTES = 4_096
#: A larger write is sent immediately, so that a slow reader applies back pressure.
_MAX_BUFFERED_BYTES = 16_384

#: The methods and attributes that this module overrides or uses. If uvicorn renamed one, an
#: override or an assignment would silently stop enforcing a limit.
_REQUIRED_MEMBERS: dict[type, str] = {
    HttpToolsProtocol: "_should_upgrade _start_asgi_task app_state config cycle flow headers loop "
    "on_body on_header on_headers_complete on_message_begin on_message_complete "
    "on_response_complete parser pipeline send_400_response server_state shutdown tasks "
    "timeout_keep_alive transport",
    RequestResponseCycle: "chunked_encoding disconnected expected_content_length message_event "
    "response_started scope",
    FlowControl: "pause_reading resume_reading write_paused",
    Multiprocess: "init_processes keep_subprocess_alive processes sockets terminate_all",
    Process: "child_conn",
}


def check_uvicorn_compatibility() -> None:
    """Raise `KnnserveError` if uvicorn lacks a private member that this module relies on."""
    missing = [
        f"{owner.__name__}.{name}"
        for owner, names in _REQUIRED_MEMBERS.items()
        for name in names.split()
        # An instance attribute is visible only as a name in the constructor's code.
        if not hasattr(owner, name) and name not in vars(owner)["__init__"].__code__.co_names
    ]
    if missing:
        raise KnnserveError(
            f"uvicorn {uvicorn.__version__} is not supported, because it lacks "
            f"{', '.join(missing)}. Reinstall knnserve to get a supported version."
        )


class _BufferedTransport:
    """A transport that combines small writes until the end of the event loop iteration.

    uvicorn writes a response's head and body separately, and a packet costs as much as a
    prediction.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._call_soon = transport, loop.call_soon
        self._buffer = b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if not self._buffer:
            self._call_soon(self.flush)
        self._buffer += data
        if len(data) > _MAX_BUFFERED_BYTES:
            self.flush()

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def flush(self) -> None:
        data, self._buffer = self._buffer, b""
        if data and not self.is_closing():
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class _PausableFlowControl(FlowControl):
    """Flow control with a forced pause, since uvicorn resumes reading when a body is awaited."""

    is_pause_forced = False

    def resume_reading(self) -> None:
        if not self.is_pause_forced:
            super().resume_reading()


class BoundedHttpProtocol(HttpToolsProtocol):
    """uvicorn's protocol, with memory use bounded regardless of client behaviour.

    One timer for each connection enforces the idle and write timeouts. uvicorn would set a timer
    for every request.
    """

    flow: _PausableFlowControl
    stall_seconds: float

    def get_application(self) -> Any:
        return self.config.loaded_app

    def get_client_host(self) -> str | None:
        return self.client[0] if self.client else None

    def set_scope_state(self, key: str, value: object) -> None:
        """Add an entry to `scope["state"]` for this connection's requests only."""
        self.app_state = {**self.app_state, key: value}

    def encode_default_headers(self) -> bytes:
        """Return the header lines that uvicorn adds to every response."""
        return b"".join([b"%b: %b\r\n" % header for header in self.server_state.default_headers])

    def close_transport(self) -> None:
        self.transport.close()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._buffered_transport = _BufferedTransport(transport, self.loop)
        self.transport = self._buffered_transport  # type: ignore[assignment]
        self.flow = _PausableFlowControl(transport)
        self.unparsed_data = b""
        #: Whether the parser holds no partial request and no request awaits its response.
        self.is_between_requests = True
        self.is_writing_paused = False
        #: The request being handled. uvicorn's `cycle` is the last one parsed.
        self._active_cycle: RequestResponseCycle | None = None
        self._is_in_head = self._is_in_body = False
        self._head_bytes = self._remaining_body_bytes = 0
        self._error_message = ""
        self.idle_since = self._write_paused_since = perf_counter()
        self._enforce_timeouts()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.unparsed_data = b""
        if self._active_cycle:
            self._active_cycle.disconnected = True
            self._active_cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self.unparsed_data += data
        self.parse_requests()

    def parse_requests(self) -> None:
        """Parse `unparsed_data`, until a pipelined request has to wait for the previous one."""
        data, offset = self.unparsed_data, 0
        while offset < len(data) and not (
            self.pipeline or self._error_message or self.transport.is_closing()
        ):
            chunk = data[offset : offset + max(self._remaining_body_bytes, _FEED_BYTES)]
            self._head_bytes += len(chunk)
            try:
                self.parser.feed_data(chunk)
                offset += len(chunk)
            except httptools.HttpParserUpgrade as upgrade:
                data, offset = self._remove_upgrade_header() + data[offset + upgrade.args[0] :], 0
            except httptools.HttpParserError as error:
                is_invalid_host = isinstance(error.__context__, InvalidHostError)
                self._error_message = (
                    str(InvalidHostError()) if is_invalid_host else "The HTTP request is malformed."
                )
            if self._head_bytes > _MAX_HEAD_BYTES:
                self._error_message = f"The request headers exceed {_MAX_HEAD_BYTES:,} bytes."
        self.unparsed_data = data[offset:]
        self.set_reading_paused(bool(self.pipeline or self._error_message))
        if self._error_message and not self.transport.is_closing():
            self._reject_request()
        self.is_between_requests = not (
            self._active_cycle or self._is_in_head or self._is_in_body or self.unparsed_data
        )

    def set_reading_paused(self, is_paused: bool) -> None:
        """Pause or resume reading from the socket."""
        was_paused, self.flow.is_pause_forced = self.flow.is_pause_forced, is_paused
        if is_paused and not self.transport.is_closing():
            self.flow.pause_reading()
        elif was_paused and not self.transport.is_closing():
            self.flow.resume_reading()

    def _reject_request(self) -> None:
        """Send status 400 once earlier requests are finished, unless a response has started."""
        is_in_current_body = self._is_in_body and self._active_cycle in (None, self.cycle)
        if is_in_current_body and self.cycle.response_started:
            self.transport.close()
        elif is_in_current_body or not self._active_cycle:
            self.send_400_response(self._error_message)

    def on_message_begin(self) -> None:
        self._is_in_head = True
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_in_head:  # Trailers must not be merged into headers (RFC 9110, section 6.5).
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        check_host_header(self.headers, self.parser.get_http_version())
        super().on_headers_complete()
        self._is_in_head, self._is_in_body, self._head_bytes = False, True, 0
        self._remaining_body_bytes = int(dict(self.headers).get(b"content-length", 0))

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._remaining_body_bytes -= len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_body, self._head_bytes = False, 0
        super().on_message_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._active_cycle = cycle
        if cycle.scope["http_version"] == "1.0":
            app = partial(_run_without_chunked_encoding, cycle, app)
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        # Consecutive writes cost less, so the flush is deferred while other requests are running.
        if len(self.tasks) == 1:
            self._buffered_transport.flush()
        self._active_cycle, self.idle_since = None, perf_counter()
        if not self.transport.is_closing():
            if self.pipeline:
                self._start_asgi_task(*self.pipeline.pop())
            self.parse_requests()
            self.flow.resume_reading()

    def _should_upgrade(self) -> bool:
        """Make uvicorn skip a request with an Upgrade header, which is then parsed again."""
        return True

    def _remove_upgrade_header(self) -> bytes:
        """Reset the parser, and return the request head without its Upgrade header.

        Java's client offers HTTP/2 by default, and the parser would treat the body as HTTP/2.
        """
        lines = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(lines) == len(self.headers):
            self._error_message = "The CONNECT method is not supported."
        version = self.parser.get_http_version().encode()
        request_line = b"%s %s HTTP/%s\r\n" % (self.parser.get_method(), self.url, version)
        self.parser, self._remaining_body_bytes = httptools.HttpRequestParser(self), 0
        return b"".join([request_line, *lines, b"\r\n"])

    def pause_writing(self) -> None:
        super().pause_writing()
        self.is_writing_paused, self._write_paused_since = True, perf_counter()

    def resume_writing(self) -> None:
        self.is_writing_paused = False
        super().resume_writing()

    def is_idle(self) -> bool:
        return self._active_cycle is None

    def _enforce_timeouts(self) -> None:
        now = perf_counter()
        remaining_seconds = min(
            self.timeout_keep_alive - self.is_idle() * (now - self.idle_since),
            self.stall_seconds - self.flow.write_paused * (now - self._write_paused_since),
        )
        if remaining_seconds > 0:
            self._timer = self.loop.call_later(remaining_seconds, self._enforce_timeouts)
        else:
            self.transport.abort()


async def _run_without_chunked_encoding(
    cycle: RequestResponseCycle, app: Any, scope: Any, receive: Any, send: Any
) -> None:
    """Run `app` for HTTP/1.0, where closing the connection ends a response of unknown length."""
    has_length = True

    async def send_unchunked(message: Any) -> None:
        nonlocal has_length
        if "status" in message and b"content-length" not in dict(message.get("headers", ())):
            cycle.chunked_encoding = has_length = False
        elif not has_length:
            cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    await app(scope, receive, send_unchunked)


class WorkerSupervisor(Multiprocess):
    """uvicorn's supervisor, which enters `spawn_context()` whenever it may start a worker."""

    def __init__(
        self,
        config: uvicorn.Config,
        sockets: list[socket.socket],
        spawn_context: Callable[[], AbstractContextManager[None]],
    ) -> None:
        super().__init__(config, sockets)
        self._spawn_context = spawn_context

    def init_processes(self) -> None:
        with self._spawn_context():
            super().init_processes()

    def keep_subprocess_alive(self) -> None:
        # While this process also holds the worker's end of the pipe, it cannot see the pipe close,
        # and a health check of a dead worker would last for the whole timeout.
        for process in self.processes:
            process.child_conn.close()
        with self._spawn_context():
            super().keep_subprocess_alive()

    def terminate_all(self) -> None:
        # Otherwise connections would queue on these sockets after the workers have closed theirs.
        for listener in self.sockets:
            listener.close()
        super().terminate_all()
