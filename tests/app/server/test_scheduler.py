"""Queueing, resource limits and cancellation of expensive requests."""

import json
import tracemalloc
from contextlib import ExitStack
from threading import Event

import numpy as np
import pandas as pd
import pytest

import knnserve
from knnserve.utils.parallel import get_core_count
from knnserve_app.server import inference
from tests.app.server.raw_http import encode_request, open_raw_connection, start_in_process_server
from tests.support import WINE_SAMPLE, make_regression_table, wait_until

BATCH_REQUEST = encode_request("/predict", [WINE_SAMPLE] * 320)
TENSOR = {
    "name": "x",
    "shape": [320, 13],
    "datatype": "FP64",
    "data": [*WINE_SAMPLE.values()] * 320,
}


@pytest.fixture
def slow_app(wine_file, monkeypatch):
    """Yield a server with a high cost estimate, whose batches block until `resume_event` is set."""
    with start_in_process_server(model=wine_file, max_queue=8) as app:
        app.runtime.model_store.catalog.default_model.model.cost_per_sample = 1e9
        app.resume_event = Event()
        app.block_sizes = []
        compute_predictions = inference.compute_predictions

        def predict_after_resume(loaded_model, values, *arguments):
            if len(values) > 1:
                app.block_sizes.append(len(values))
                assert app.resume_event.wait(60)
            return compute_predictions(loaded_model, values, *arguments)

        monkeypatch.setattr(inference, "compute_predictions", predict_after_resume)
        yield app
        app.resume_event.set()


def test_single_samples_and_probes_bypass_full_queue(slow_app):
    table = f"{','.join(WINE_SAMPLE)}\n{','.join(map(str, WINE_SAMPLE.values()))}".encode()
    single_requests = [
        encode_request("/predict", WINE_SAMPLE),
        encode_request("/predict", json.dumps([WINE_SAMPLE], indent=16).encode() + b"\n"),
        encode_request("/predict", table, "Content-Type: text/csv"),
        encode_request(
            "/v2/models/wine/infer",
            {"inputs": [TENSOR | {"shape": [13], "data": TENSOR["data"][:13]}]},
        ),
        encode_request("/health/ready", method="GET"),
    ]
    with ExitStack() as stack:
        *batch_connections, extra_connection = [
            stack.enter_context(open_raw_connection(slow_app.port)) for _ in range(9)
        ]
        for connection in batch_connections:
            connection.send(BATCH_REQUEST)
        wait_until(lambda: not slow_app.runtime.scheduler.free_slots)
        extra_connection.send(BATCH_REQUEST)
        assert extra_connection.read_response()[0] == 503
        for raw_request in single_requests:
            extra_connection.send(raw_request)
            assert extra_connection.read_response()[0] == 200
        slow_app.resume_event.set()
        assert [
            len(json.loads(connection.read_response()[2])) for connection in batch_connections
        ] == [320] * 8


@pytest.mark.parametrize("path", ["/explain", "/neighbors?k=151"])
def test_expensive_single_sample_is_queued_as_batch(slow_app, path, monkeypatch):
    monkeypatch.setattr(inference, "_MAX_BLOCK_VALUES", 2_000)
    slow_app.runtime.scheduler.free_slots = 0
    with open_raw_connection(slow_app.port) as connection:
        for request_path, status in (path, 503), ("/neighbors", 200):
            connection.send(encode_request(request_path, WINE_SAMPLE))
            assert connection.read_response()[0] == status


def test_cost_estimate_increases_with_k():
    table = make_regression_table(1000)
    small_k_model, large_k_model = (
        knnserve.train(table, "price", search="quick", k=[k]).model for k in (5, 256)
    )
    assert large_k_model.cost_per_sample > 10 * small_k_model.cost_per_sample


def test_many_class_model_uses_bounded_memory(tmp_path):
    classes = np.arange(10_000) % 1000
    table = pd.DataFrame(
        {"x": classes + np.linspace(0, 0.5, 10_000), "y": map("c{}".format, classes)}
    )
    knnserve.train(table, "y", search="quick", k=[1]).save(tmp_path / "many.joblib")
    tensor = {"name": "x", "shape": [50_000], "datatype": "FP64", "data": [5.1] * 50_000}
    with (
        start_in_process_server(model=tmp_path) as app,
        open_raw_connection(app.port) as connection,
    ):
        tracemalloc.start()
        try:
            for outputs, status in ([], 200), ([{"name": "predict_proba"}], 413):
                body = {"inputs": [tensor], "outputs": outputs}
                connection.send(encode_request("/v2/models/many/infer", body))
                assert connection.read_response()[0] == status
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak_bytes < 20 * 2**20


@pytest.mark.parametrize(
    "raw_request",
    [BATCH_REQUEST, encode_request("/v2/models/wine/infer", {"inputs": [TENSOR]})],
    ids=["rest", "v2"],
)
def test_job_is_cancelled_on_client_disconnect(slow_app, raw_request):
    scheduler = slow_app.runtime.scheduler
    with open_raw_connection(slow_app.port) as connection:
        connection.send(raw_request)
        wait_until(lambda: slow_app.block_sizes)
    wait_until(lambda: scheduler.free_slots == 8)
    slow_app.resume_event.set()
    scheduler.batch_executor.shutdown()
    assert slow_app.block_sizes == [32]
    assert [key[-1] for key in slow_app.get_metric_counts() if key[2] == "requests"] == ["499"]


def test_upload_bytes_are_bounded_and_released(wine_file):
    limits = {"max_body_bytes": 10**6, "max_queue_bytes": 10**6}
    batch_request = encode_request("/predict", [WINE_SAMPLE] * 1000)
    with start_in_process_server(model=wine_file, **limits) as app:
        scheduler = app.runtime.scheduler
        with open_raw_connection(app.port) as upload_connection:
            upload_connection.send(encode_request("/predict", b" " * 900_001)[:-1])
            # The first 64 KiB of a body need no reservation.
            wait_until(lambda: scheduler.free_bytes == 10**6 - 900_000 + 2**16)
            status, headers, _ = app.send_request(batch_request)
            assert (status, headers["retry-after"]) == (503, "1")
            assert app.send_request(encode_request("/predict", WINE_SAMPLE))[0] == 200
        wait_until(lambda: scheduler.free_bytes == 10**6)
        assert app.send_request(batch_request)[0] == 200


def test_queue_slot_is_released_if_client_does_not_read(wine_file):
    samples, free_slot_counts = [WINE_SAMPLE] * 5000, set()
    with (
        start_in_process_server(model=wine_file, max_queue=1, stall_seconds=2) as app,
        open_raw_connection(app.port) as idle_connection,
    ):
        scheduler = app.runtime.scheduler
        app.runtime.prediction_recorder = lambda *_: free_slot_counts.add(scheduler.free_slots)
        idle_connection.send(encode_request("/neighbors?k=151", samples))
        assert idle_connection.read(12) == b"HTTP/1.1 200"
        assert free_slot_counts == {0}
        wait_until(lambda: scheduler.free_slots)
        assert app.send_request(encode_request("/predict", samples))[0] == 200


def test_unread_response_bytes_are_bounded(wine_file):
    data = [round(value) for value in WINE_SAMPLE.values()] * 32_000
    tensor = TENSOR | {"shape": [32_000, 13], "data": data}
    body = {"inputs": [tensor], "outputs": [{"name": "neighbor_distances"}]}
    raw_request = encode_request("/v2/models/wine/infer", body)
    limits = {"max_body_bytes": 2**21, "max_queue_bytes": 2**22}
    with (
        start_in_process_server(model=wine_file, **limits) as app,
        open_raw_connection(app.port) as connection,
    ):
        with open_raw_connection(app.port) as idle_connection:
            idle_connection.send(raw_request)
            assert idle_connection.read(12) == b"HTTP/1.1 200"
            for next_request, status in (
                (encode_request("/predict", WINE_SAMPLE), 200),
                (raw_request, 503),
            ):
                connection.send(next_request)
                assert connection.read_response()[0] == status
        wait_until(lambda: app.runtime.scheduler.free_bytes == 2**22)
        connection.send(raw_request)
        assert connection.read_response()[0] == 200


def test_explanation_is_cancelled_on_client_disconnect(slow_app, monkeypatch):
    model = slow_app.runtime.model_store.catalog.default_model.model
    chunk_sizes = []
    predict_output = model.predict_output
    scheduler = slow_app.runtime.scheduler

    def predict_after_resume(values, *arguments, **options):
        chunk_sizes.append(len(values))
        assert slow_app.resume_event.wait(60)
        return predict_output(values, *arguments, **options)

    monkeypatch.setattr(model, "predict_output", predict_after_resume)
    with open_raw_connection(slow_app.port) as connection:
        connection.send(encode_request("/explain", WINE_SAMPLE))
        wait_until(lambda: chunk_sizes)
    wait_until(lambda: scheduler.free_slots == 8)
    slow_app.resume_event.set()
    scheduler.batch_executor.shutdown()
    assert chunk_sizes == [128] * len(chunk_sizes)
    assert len(chunk_sizes) <= get_core_count()
