"""Clients that send unbounded data, never read the response, or disconnect early."""

import socket

from tests.app.server.raw_http import encode_request, open_raw_connection
from tests.support import WINE_SAMPLE

CHUNKED_HEADER = "Transfer-Encoding: chunked"
_MAX_FLOOD_BYTES = 100 * 2**20


def build_flood_payloads(path, auth_header):
    """Return, for each kind of flood, the bytes to send once and the bytes to repeat."""
    return {
        "probes": (b"", encode_request("/health/live", method="GET")),
        "samples": (b"", encode_request(path, WINE_SAMPLE, auth_header)),
        "trailers": (encode_request(path, b"", CHUNKED_HEADER) + b"0\r\n", b"x-trailer: 1\r\n"),
        "one trailer": (
            encode_request(path, b"", CHUNKED_HEADER, auth_header) + b"0\r\nx-trailer: ",
            b"y",
        ),
        "chunk extension": (encode_request(path, b"", CHUNKED_HEADER) + b"1;", b"y"),
        "headers": (b"GET / HTTP/1.1\r\n", b"x: y\r\n"),
    }


def is_disconnected_by_server(port, prefix, repeated_bytes, after_each_send=lambda: None):
    """Send data without reading, and return whether the server closes the connection."""
    flood_payload = repeated_bytes * (2**18 // len(repeated_bytes))
    with open_raw_connection(port) as connection:
        connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        try:
            connection.send(prefix)
            for _ in range(_MAX_FLOOD_BYTES // len(flood_payload)):
                connection.send(flood_payload)
                after_each_send()
        except ConnectionError:
            return True
    return False


def disconnect_early(port, raw_request, *, after_bytes):
    """Send `raw_request`, read `after_bytes` bytes of the response, and disconnect."""
    with open_raw_connection(port) as connection:
        connection.send(raw_request)
        connection.read(after_bytes)
