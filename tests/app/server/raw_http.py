"""Raw HTTP for requests that client libraries cannot send, and an in-process server."""

import asyncio
import json
import socket
from collections import Counter
from contextlib import contextmanager
from http.client import HTTPResponse
from threading import Thread

import uvicorn
from uvicorn.server import ServerState

from knnserve_app.application import create_app
from knnserve_app.server.http.connection import Connection
from knnserve_app.server.settings import Settings


def encode_request(path, body=b"", *headers, method="POST", host="localhost", version="1.1"):
    """Return the bytes of an HTTP request. A `body` that is not bytes is encoded as JSON."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"{method} {path} HTTP/{version}", *([f"Host: {host}"] if host else []), *headers]
    if body:
        lines.append(f"Content-Length: {len(body)}")
    return "\r\n".join([*lines, "", ""]).encode() + body


class RawConnection:
    """A socket adapter for `HTTPResponse` that shares one read buffer between all responses."""

    def __init__(self, client_socket):
        self.socket = client_socket
        self.send = client_socket.sendall
        self.file = client_socket.makefile("rb")

    def makefile(self, _):
        return self

    def close(self):
        """Keep the shared buffer open when `HTTPResponse` finishes a response."""

    def __getattr__(self, name):
        return getattr(self.file, name)

    def read_response(self):
        """Return the status, headers and body of the next response."""
        response = HTTPResponse(self)
        response.begin()
        return response.status, dict(response.getheaders()), response.read()


@contextmanager
def open_raw_connection(port):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as client_socket:
        client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = RawConnection(client_socket)
        with connection.file:
            yield connection


class InstrumentedApp:
    """An application wrapper that counts the requests that take the ASGI path."""

    def __init__(self, **settings):
        self.app = create_app(Settings(**settings))
        self.asgi_request_count = 0
        self.fast_path, self.runtime = self.app.fast_path, self.app.runtime

    async def __call__(self, scope, receive, send):
        self.asgi_request_count += 1
        await self.app(scope, receive, send)

    def send_request(self, raw_request):
        """Return the status, headers and body of the response, using a new connection."""
        with open_raw_connection(self.port) as connection:
            connection.send(raw_request)
            return connection.read_response()

    def call_on_loop(self, function):
        """Call `function` on the server's event loop and return its result."""

        async def call_function():
            return function()

        return asyncio.run_coroutine_threadsafe(call_function(), self.loop).result(60)

    def get_metric_counts(self):
        """Return the metric counters, except for durations, which vary between runs."""
        totals = self.call_on_loop(self.runtime.metrics.aggregate_counts)
        return Counter({key: count for key, count in totals.items() if key[2] != "times"})


@contextmanager
def start_in_process_server(**settings):
    """Serve on a background thread, so that a test can inspect and patch the application."""
    app, state = InstrumentedApp(**settings), ServerState()
    config = uvicorn.Config(app, proxy_headers=False, ws="none", log_config=None, access_log=False)
    state.default_headers = [(b"date", b"today")]
    loop = app.loop = asyncio.new_event_loop()
    server_coroutine = loop.create_server(lambda: Connection(config, state, {}), "127.0.0.1", 0)
    server = loop.run_until_complete(server_coroutine)
    app.port = server.sockets[0].getsockname()[1]
    thread = Thread(target=loop.run_forever)
    thread.start()

    def close_sockets():
        server.close()
        for connection in list(state.connections):
            connection.transport.abort()

    try:
        yield app
    finally:
        app.call_on_loop(close_sockets)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
