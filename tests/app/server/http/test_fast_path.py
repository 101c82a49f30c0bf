"""Tests that the fast path and ASGI path produce the same status, headers, body and metrics."""

import json
import time
from contextlib import ExitStack
from threading import Event

import pytest

from knnserve_app.server.routes import predictions
from tests.app.server.raw_http import encode_request, open_raw_connection, start_in_process_server
from tests.support import MIXED_SAMPLE, WINE_SAMPLE

AUTH_HEADER = "Authorization: Bearer secret"


def compare_paths(app, raw_request):
    """Send `raw_request` through both paths and assert that the outcomes are equal.

    Return the status code and whether the fast path served the request.
    """
    outcomes = []
    # A leading blank line is valid HTTP, but forces the request onto the ASGI path.
    for prefix in b"", b"\r\n":
        counts_before, asgi_count_before = app.get_metric_counts(), app.asgi_request_count
        status, headers, body = app.send_request(prefix + raw_request)
        outcomes.append((status, [*headers.items()], body, app.get_metric_counts() - counts_before))
        if not prefix:
            used_fast_path = status == 200 and app.asgi_request_count == asgi_count_before
    assert outcomes[0] == outcomes[1], raw_request
    assert status == 400 or app.asgi_request_count > asgi_count_before
    return status, used_fast_path


@pytest.mark.parametrize("name", ["wine_file", "mixed_file", "regression_file"])
def test_paths_agree_on_every_route_query_and_body(request, name):
    with start_in_process_server(model=request.getfixturevalue(name), expose_rows=True) as app:
        assert_paths_agree_on_samples(app)


def assert_paths_agree_on_samples(app):
    loaded_model = app.runtime.model_store.catalog.default_model
    sample, first_feature = loaded_model.example_sample, loaded_model.model.schema.features[0]
    text = json.dumps(sample).encode()
    fast_path_bodies = [
        sample,
        sample | {first_feature.name: first_feature.limits[1]},
        json.dumps(sample, indent=8).encode(),
        [sample, sample],
        [],
        b"\xef\xbb\xbf" + text,
        [sample],
        json.dumps([sample], indent=8).encode(),
    ]
    if "gappy" in sample:
        fast_path_bodies += [
            MIXED_SAMPLE | {"gappy": None},
            MIXED_SAMPLE | {"id": "12:30"},
            MIXED_SAMPLE | {"schema": " NORTH"},
        ]
    fallback_bodies = [
        *(sample | {first_feature.name: value} for value in (1e99, "1", True, [1])),
        *({}, [{}], [sample, 1], [[sample]], sample | {"unknown": 1}, dict.fromkeys(sample)),
        *(text[:-1], text + b"}", text[:-1] + b"," + text[1:], sample | {"id": [0] * 3000}),
    ]
    for route in predictions.router.routes:
        path = route.path
        is_supported = not route.config.get_unsupported_reason(loaded_model)
        if path == "/explain":
            assert compare_paths(app, encode_request(path, sample))[0] == 200
            continue
        for body in fast_path_bodies:
            assert compare_paths(app, encode_request(path, body)) == (
                (200, True) if is_supported else (404, False)
            )
        for body in fallback_bodies:
            assert not compare_paths(app, encode_request(path, body))[1]
        for query in "k=2", "coverage=0.5", "errors=each", "k=0", "coverge=0.5", "k=1&k=2", "":
            status, used_fast_path = compare_paths(app, encode_request(f"{path}?{query}", sample))
            assert used_fast_path == (status == 200)


def test_paths_agree_on_other_protocols(wine_file):
    row, infer_path = [*WINE_SAMPLE.values()], "/v2/models/wine/infer"
    tensor = {"name": "x", "shape": [2, 13], "datatype": "FP64", "data": [row, row]}
    outputs = [{"name": "predict_proba", "parameters": {"binary_data": True}}, {"name": "predict"}]
    with start_in_process_server(model=wine_file) as app:
        for path, body, status in [
            (infer_path, {"id": "100%", "inputs": [tensor]}, 200),
            (infer_path, {"inputs": [tensor], "outputs": outputs}, 200),
            (infer_path, {"inputs": [tensor | {"shape": [1, 13]}]}, 400),
            ("/v2/models/wine/versions/0/infer", {"inputs": [tensor]}, 404),
            ("/v1/models/wine:predict", {"instances": [row]}, 200),
            ("/invocations", {"dataframe_records": [WINE_SAMPLE] * 3}, 200),
            ("/invocations", {"dataframe_records": [{}]}, 400),
            ("/neighbors?where=ash>2", [WINE_SAMPLE] * 2, 200),
        ]:
            assert compare_paths(app, encode_request(path, body)) == (status, status == 200)
        assert compare_paths(app, encode_request("/neighbors?k=151", [WINE_SAMPLE] * 100)) == (
            200,
            False,
        )
        table = f"{','.join(WINE_SAMPLE)}\n{','.join(map(str, row))}".encode()
        for path in "/predict", "/proba", "/invocations":
            assert (
                compare_paths(app, encode_request(path, table, "Content-Type: text/csv"))[0] == 200
            )
            status, _ = compare_paths(
                app, encode_request(path, WINE_SAMPLE, "Content-Type: text/csv")
            )
            assert status in (400, 422)
        long_table = f"{','.join(WINE_SAMPLE)}\n{','.join(f'{cell:.90f}' for cell in row)}".encode()
        for body, used_fast_path in (long_table, True), (long_table.replace(b",", b";"), False):
            raw_request = encode_request("/predict", body, "Content-Type: text/csv")
            assert compare_paths(app, raw_request) == (200, used_fast_path)


def test_tracing_headers_do_not_create_dispatch_plans(wine_file):
    with start_in_process_server(model=wine_file) as app:
        app.runtime.prediction_recorder = lambda *_: None
        for body in WINE_SAMPLE, [WINE_SAMPLE] * 2:
            for index in range(3):
                tracing_headers = (
                    f"X-Request-Id:  r{index} ",
                    f"traceparent: 00-{index}",
                    f"X-B3-SpanId: {index}",
                )
                assert compare_paths(app, encode_request("/predict", body, *tracing_headers)) == (
                    200,
                    True,
                )
        assert sum(map(len, app.fast_path.plans)) == 2
        for header in "traceparent: \x01", "traceparent: a\nHost: b", "traceparent: a\r\n b":
            assert compare_paths(app, encode_request("/predict", WINE_SAMPLE, header)) == (
                400,
                False,
            )


@pytest.mark.parametrize(
    ("settings", "statuses"),
    [
        ({}, {200, 400, 404, 415, 422}),
        ({"api_key": "secret", "root_path": "/knn"}, {200, 400, 401, 404, 415, 422}),
        ({"allow_anonymous": True, "cors_origin": "https://a.example"}, {200, 400, 404, 415, 422}),
        ({"max_body_bytes": 200, "max_neighbors": 1}, {200, 400, 404, 413, 415, 422}),
    ],
)
def test_paths_agree_on_access_control_and_headers(
    wine_file, mixed_file, tmp_path, settings, statuses
):
    (tmp_path / "open.joblib").symlink_to(wine_file)
    (tmp_path / "私.joblib").symlink_to(mixed_file)
    paths = ["/predict", "/models/none/predict", "/models/%E7%A7%81/predict"]
    requests = [(path, MIXED_SAMPLE) for path in [*paths, "/knn/models/%E7%A7%81/neighbors"]]
    requests += [("/models/open/proba", WINE_SAMPLE), ("/models/%E7%A7%81/neighbors", MIXED_SAMPLE)]
    requests += [("/v1/models/%E7%A7%81:predict", {"instances": [MIXED_SAMPLE]})]
    headers = [
        *("Accept: */*", "Via: 1.1 proxy", "Host: localhost", "Authorization: Bearer wrong"),
        *("Origin: https://a.example", "Origin: http://localhost", "Origin: null"),
        *("Content-Encoding: gzip", "Content-Encoding: Identity", "Content-Type: text/csv"),
        *("Connection: close", "Upgrade: h2c", "Content-Length: 1", "Bad Name: 1"),
    ]
    with start_in_process_server(model=tmp_path, **settings) as app:
        outcomes = [
            compare_paths(app, encode_request(path, body, AUTH_HEADER, header))
            for path, body in requests
            for header in headers
        ]
        outcomes += [
            compare_paths(app, encode_request(*path_and_body, AUTH_HEADER, host="example.com"))
            for path_and_body in requests
        ]
    assert {status for status, _ in outcomes} == statuses
    assert (200, True) in outcomes


@pytest.mark.parametrize("cost", [None, 1e12], ids=["event loop", "thread"])
def test_micro_batch_scores_valid_samples_despite_invalid_ones(wine_file, cost):
    samples = [
        WINE_SAMPLE | {"ash": 99 if index % 3 == 1 else 2 + index / 10} for index in range(9)
    ]
    with start_in_process_server(model=wine_file) as app, ExitStack() as stack:
        model, recorded_batches = app.runtime.model_store.catalog.default_model.model, []
        is_paused, is_sent = Event(), Event()
        model.cost_per_sample = cost or model.cost_per_sample
        app.runtime.prediction_recorder = lambda result, origin: recorded_batches.append(
            dict(zip(origin.request_ids, result.values[:, 2], strict=True))
        )
        connections = [stack.enter_context(open_raw_connection(app.port)) for _ in samples]
        for connection in connections:
            connection.send(encode_request("/health/live", method="GET"))
            connection.read_response()
        # Block the event loop while sending, so that all requests arrive in one iteration.
        app.loop.call_soon_threadsafe(lambda: [is_paused.set(), is_sent.wait(60)])
        is_paused.wait(60)
        for index, (connection, sample) in enumerate(zip(connections, samples, strict=True)):
            connection.send(encode_request("/neighbors", sample, f"X-Request-Id: r{index}"))
        is_sent.set()
        responses = [connection.read_response() for connection in connections]
        assert recorded_batches == [
            {f"r{index}": s["ash"] for index, s in enumerate(samples) if s["ash"] < 99}
        ]
        for index, (connection, sample) in enumerate(zip(connections, samples, strict=True)):
            connection.send(
                b"\r\n" + encode_request("/neighbors", sample, f"X-Request-Id: r{index}")
            )
            assert connection.read_response() == responses[index]


def test_fragmented_and_pipelined_requests_are_served(wine_file):
    predict_request = encode_request("/predict", WINE_SAMPLE)
    proba_request = encode_request("/proba", WINE_SAMPLE)
    with (
        start_in_process_server(model=wine_file) as app,
        open_raw_connection(app.port) as connection,
    ):
        connection.send(predict_request)
        expected = connection.read_response()
        for split_index in (
            10,
            predict_request.index(b"{") - 2,
            predict_request.index(b"{"),
            len(predict_request) - 1,
        ):
            for delay_seconds in 0.005, 0.1:
                connection.send(predict_request[:split_index])
                time.sleep(delay_seconds)
                connection.send(predict_request[split_index:])
                assert connection.read_response() == expected
        for _ in range(100):
            connection.send(predict_request)
            connection.send(proba_request)
        bodies = [connection.read_response()[2] for _ in range(200)]
        assert [b"probabilities" in body for body in bodies] == [False, True] * 100


def test_request_inside_body_is_not_executed(wine_file):
    inner_request = encode_request("/predict", WINE_SAMPLE)
    outer_request = encode_request("/nothing", inner_request)
    with (
        start_in_process_server(model=wine_file) as app,
        open_raw_connection(app.port) as connection,
    ):
        connection.send(outer_request[: -len(inner_request)])
        assert connection.read_response()[0] == 404
        connection.send(inner_request)
        time.sleep(0.05)
        connection.send(encode_request("/health/live", method="GET"))
        assert connection.read_response()[2] == b'{"live":true}'


def test_model_reload_applies_to_open_connection(wine_file, mixed_file):
    raw_request = encode_request("/predict", WINE_SAMPLE, "Via: 1.1 proxy")
    with (
        start_in_process_server(model=wine_file) as app,
        open_raw_connection(app.port) as connection,
    ):
        connection.send(raw_request)
        assert connection.read_response()[0] == 200
        store = app.runtime.model_store
        app.call_on_loop(lambda: store.set_model("model", store.load_model("model", mixed_file)))
        connection.send(raw_request)
        assert connection.read_response()[0] == 403
