"""The HTTP, gRPC and misbehaving clients of the soak test."""

import itertools
import random
from collections import Counter
from contextlib import suppress

import grpc
import httpx

from tests import grpc_support
from tests.app.server import misbehaving_clients, raw_http
from tests.soak.models import GRPC_OUTPUTS, RELOADED_MODEL, STATIC_MODEL, TRANSIENT_MODEL
from tests.soak.runner import AUTH_HEADERS
from tests.support import WINE_SAMPLE

#: Each entry is the expected status and the arguments of `httpx.Client.post`.
INVALID_REQUESTS = [
    (422, {"content": b'{"broken": '}),
    (422, {"content": b'[{"ash": NaN, "gappy": 1e999}]'}),
    (422, {"content": b"\xff\xfe\x00"}),
    (422, {"content": b"[" * 5_000}),
    (422, {"content": b"a,b\n1,2\n", "headers": {"Content-Type": "text/csv"}}),
    (413, {"content": b"[" + b"{}," * 50_000 + b"{}]"}),
    (415, {"content": b"{}", "headers": {"Content-Encoding": "gzip"}}),
    (401, {"content": b"{}", "headers": {"Authorization": "Bearer wrong"}}),
]


def run_http_client(run, models, seed):
    """Send random HTTP requests, and reconnect occasionally so that every worker gets load."""
    rng = random.Random(seed)
    counts = Counter()
    kill_count_at_last_error = 0
    with httpx.Client(
        base_url=run.server.url, headers=AUTH_HEADERS, timeout=60, trust_env=False
    ) as client:
        while not run.stop_event.is_set():
            try:
                _send_http_request(models, client, rng, counts)
            except httpx.TransportError:
                # Each kill may drop the one request that this client has in flight.
                if kill_count_at_last_error == run.kill_count:
                    raise
                kill_count_at_last_error = run.kill_count
                counts["requests dropped by a killed worker"] += 1
            if rng.random() < 0.02:
                with suppress(httpx.TransportError):
                    client.get("/metrics", headers={"Connection": "close"}).raise_for_status()
    return counts


def _send_http_request(models, client, rng, counts):
    """Send one random request, invalid with probability 0.2, and check its response."""
    route = rng.choice(["/predict", "/proba", "/neighbors"])
    model_name = _choose_model_name(rng)
    if rng.random() < 0.2:
        expected_status, request = rng.choice(INVALID_REQUESTS)
        response = client.post(f"/models/{RELOADED_MODEL}{route}", **request)
        assert response.status_code == expected_status, response.text[:500]
    else:
        (pool,) = rng.choices(models.sample_pools, [3, 1])
        (body_format,) = rng.choices(["object", "array", "csv"], [80, 15, 5])
        sample_count = 1
        if body_format != "object":
            (sample_count,) = rng.choices([1, 30, 2_000], [20, 78, 2])
        indices = rng.choices(range(len(pool.samples)), k=sample_count)
        request = pool.build_request(indices, body_format)
        response = client.post(f"/models/{model_name}{route}", **request)
        if (model_name, response.status_code) != (TRANSIENT_MODEL, 404):
            assert response.headers["x-model-version"] in models.bytes_by_version
            pool.check_http_response(route, indices, response)
        if response.is_success:
            counts["samples checked"] += sample_count
    counts[f"responses with status {response.status_code}"] += 1


def run_grpc_client(run, models, seed):
    """Send random gRPC calls, and reconnect after every 50 so that every worker gets load."""
    rng = random.Random(seed)
    counts = Counter()
    kill_count_at_last_error = 0
    while not run.stop_event.is_set():
        with grpc_support.open_grpc_stub(run.server) as stub:
            for _ in range(50):
                code = _send_grpc_call(models, stub, rng, counts)
                counts[f"gRPC calls with status {code.name}"] += 1
                if code == grpc.StatusCode.UNAVAILABLE:
                    assert kill_count_at_last_error < run.kill_count, (
                        "a gRPC call was dropped although no worker was killed"
                    )
                    kill_count_at_last_error = run.kill_count
                    break
    return counts


def _send_grpc_call(models, stub, rng, counts):
    """Send one random call, check its response, and return its status code."""
    model_name = _choose_model_name(rng)
    pool = (
        models.sample_pools[-1] if model_name == STATIC_MODEL else rng.choice(models.sample_pools)
    )
    (sample_count,) = rng.choices([1, 30, 2_000], [80, 19, 1])
    indices = rng.choices(range(len(pool.samples)), k=sample_count)
    inputs = grpc_support.build_typed_inputs([pool.samples[index] for index in indices])
    authorization = AUTH_HEADERS["Authorization"]
    # Only the static model is certain to exist and to have the schema of these samples.
    allowed_codes = {
        STATIC_MODEL: {"OK"},
        RELOADED_MODEL: {"OK", "INVALID_ARGUMENT"},
        TRANSIENT_MODEL: {"OK", "INVALID_ARGUMENT", "NOT_FOUND"},
    }[model_name]
    random_value = rng.random()
    if random_value < 0.05:
        authorization = "Bearer wrong"
        allowed_codes = {"UNAUTHENTICATED"}
    elif random_value < 0.2:
        inputs[0]["shape"] = [sample_count + 1]
        allowed_codes = (allowed_codes - {"OK"}) | {"INVALID_ARGUMENT"}
    request = grpc_support.build_infer_request(model_name, inputs, GRPC_OUTPUTS)
    metadata = [("authorization", authorization)]
    future = stub.ModelInfer.future(request, 60, metadata, wait_for_ready=True)
    assert future.code().name in {*allowed_codes, "UNAVAILABLE"}, future.details()
    if not future.exception():
        pool.check_grpc_response(indices, future.result())
        counts["samples checked over gRPC"] += sample_count
    return future.code()


def run_misbehaving_clients(run):
    """Flood the server, and disconnect before reading large responses."""
    counts = Counter()
    auth_header = f"Authorization: {AUTH_HEADERS['Authorization']}"
    payloads = itertools.cycle(
        misbehaving_clients.build_flood_payloads(
            f"/models/{STATIC_MODEL}/predict", auth_header
        ).items()
    )
    large_request = raw_http.encode_request(
        f"/models/{STATIC_MODEL}/neighbors?k=100", [WINE_SAMPLE] * 2_000, auth_header
    )
    while not run.stop_event.wait(0.5):
        name, payload = next(payloads)
        assert misbehaving_clients.is_disconnected_by_server(run.server.port, *payload), name
        with suppress(ConnectionError):  # The connection's worker may have been killed.
            for after_bytes in 0, 100:
                misbehaving_clients.disconnect_early(
                    run.server.port, large_request, after_bytes=after_bytes
                )
        counts.update({"flooding clients disconnected": 1, "large responses abandoned": 2})
    return counts


def _choose_model_name(rng):
    return rng.choices([RELOADED_MODEL, STATIC_MODEL, TRANSIENT_MODEL], [7, 2, 1])[0]
