"""Connection handling: resource limits, pipelining and HTTP conformance."""

import json
import socket

import psutil
import pytest

from knnserve_app.server.process.launcher import create_listening_socket
from tests.app.server.misbehaving_clients import (
    CHUNKED_HEADER,
    build_flood_payloads,
    is_disconnected_by_server,
)
from tests.app.server.raw_http import encode_request, open_raw_connection
from tests.support import WINE_SAMPLE, start_server, wait_until

AUTH_HEADER = "Authorization: Bearer secret"
LIVENESS_REQUEST = encode_request("/health/live", method="GET")
FLOOD_PAYLOADS = build_flood_payloads("/predict", AUTH_HEADER)


@pytest.fixture(scope="module")
def authenticated_server(wine_file):
    with start_server(
        wine_file, "--stall-seconds", 1, env={"KNNSERVE_API_KEY": "secret"}
    ) as server:
        yield server


def encode_chunked_body(body, *trailers):
    return b"%x\r\n%b\r\n0\r\n%b\r\n" % (
        len(body),
        body,
        b"".join(trailer + b"\r\n" for trailer in trailers),
    )


@pytest.mark.parametrize("name", FLOOD_PAYLOADS)
def test_flooding_client_is_disconnected_with_bounded_memory(authenticated_server, name):
    process = psutil.Process(authenticated_server.process.pid)
    rss_samples = [process.memory_info().rss]
    assert is_disconnected_by_server(
        authenticated_server.port,
        *FLOOD_PAYLOADS[name],
        lambda: rss_samples.append(process.memory_info().rss),
    )
    assert max(rss_samples) - rss_samples[0] < 16 * 2**20
    assert authenticated_server.client.get("/health/live").is_success


def test_client_that_never_reads_large_response_is_disconnected(authenticated_server):
    def is_connected(port):
        connections = psutil.Process(authenticated_server.process.pid).net_connections()
        return any(
            connection_info.raddr and connection_info.raddr.port == port
            for connection_info in connections
        )

    with open_raw_connection(authenticated_server.port) as connection:
        connection.send(encode_request("/neighbors?k=151", [WINE_SAMPLE] * 1000, AUTH_HEADER))
        assert connection.read(12) == b"HTTP/1.1 200"
        wait_until(lambda: not is_connected(connection.socket.getsockname()[1]))


def test_pipelined_responses_keep_order_until_malformed_request(authenticated_server):
    with open_raw_connection(authenticated_server.port) as connection:
        connection.send(
            (
                LIVENESS_REQUEST
                + encode_request("/predict", WINE_SAMPLE, AUTH_HEADER)
                + encode_request("/x")
            )
            * 100
            + b"broken\r\n"
        )
        assert [connection.read_response()[0] for _ in range(301)] == [200, 200, 401] * 100 + [400]


def test_trailer_is_not_treated_as_header(authenticated_server, wine_server):
    body = json.dumps(WINE_SAMPLE).encode()
    with open_raw_connection(authenticated_server.port) as connection:
        connection.send(
            encode_request("/predict", b"", CHUNKED_HEADER)
            + encode_chunked_body(body, AUTH_HEADER.encode())
        )
        assert connection.read_response()[0] == 401
        connection.send(
            encode_request("/predict", b"", CHUNKED_HEADER, AUTH_HEADER)
            + encode_chunked_body(body, b"Content-Type: text/csv")
        )
        assert json.loads(connection.read_response()[2])["label"] == "class_0"


@pytest.mark.parametrize(
    ("raw_request", "expected_status"),
    [
        (encode_request("/predict", WINE_SAMPLE, host=None), 400),
        (encode_request("/predict", WINE_SAMPLE, "Host: localhost"), 400),
        (encode_request("/predict", WINE_SAMPLE, host="a b"), 400),
        (encode_request("/predict", WINE_SAMPLE, host=None, version="1.0"), 200),
        (encode_request("/predict", [WINE_SAMPLE], "Content-Encoding: Identity"), 200),
    ],
)
def test_request_headers_are_validated_per_http_specification(
    wine_server, raw_request, expected_status
):
    with open_raw_connection(wine_server.port) as connection:
        connection.send(raw_request)
        actual_status, _, body = connection.read_response()
    assert (actual_status, b"Host" in body) == (expected_status, expected_status == 400)


def test_large_http_1_0_response_is_not_chunked(wine_server):
    samples = [WINE_SAMPLE] * 500
    with open_raw_connection(wine_server.port) as connection:
        connection.send(encode_request("/neighbors", samples, version="1.0"))
        head, _, body = connection.read().partition(b"\r\n\r\n")
    assert b"transfer-encoding" not in head
    assert body == wine_server.client.post("/neighbors", json=samples).content


def test_ipv6_socket_accepts_ipv4():
    if not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    # The IPv4-mapped loopback address is used instead of "::", which listens on every interface.
    with (
        create_listening_socket("::ffff:127.0.0.1", 0) as listener,
        open_raw_connection(listener.getsockname()[1]),
    ):
        assert not listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
