"""Start-up, model reloading, overload and shutdown."""

import asyncio
import gc
import json
import shutil
import socket
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from operator import attrgetter
from threading import Event
from types import SimpleNamespace

import grpc
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import knnserve
from knnserve_app.application import create_app
from knnserve_app.server.protocols.grpc.server import run_grpc_server
from knnserve_app.server.registry.watcher import watch_model_files
from knnserve_app.server.settings import Settings, read_settings
from tests import grpc_support
from tests.app.server.raw_http import encode_request, open_raw_connection
from tests.app.server.workers import replace_workers, wait_for_two_workers
from tests.support import (
    MIXED_SAMPLE,
    WINE_SAMPLE,
    build_environment,
    run_cli,
    start_server,
    wait_until,
)

VALID_BODY = json.dumps(WINE_SAMPLE).encode()


def read_metrics(server):
    """Return the value of each metric, keyed by its name and its labels other than `model`."""
    families = text_string_to_metric_families(
        request_on_new_connection(server, "GET", "/metrics").text
    )
    samples = [sample for family in families for sample in family.samples]
    assert all(sample.labels.pop("model") in ("wine", "") for sample in samples)
    return {(s.name.removeprefix("knnserve_"), *s.labels.values()): s.value for s in samples}


def request_on_new_connection(server, method, path, **options):
    """Send a request on a new connection, which any worker may accept."""
    return server.client.request(method, path, headers={"connection": "close"}, **options)


def begin_upload(server, content_length, initial_bytes):
    """Start a POST request that declares `content_length` and sends only `initial_bytes`."""
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", "/predict", initial_bytes, {"content-length": content_length})
    return closing(connection)


def test_wine_model_is_served_by_default():
    with start_server(None) as server:
        assert server.client.post("/predict", json=WINE_SAMPLE).json()["label"] == "class_0"


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        (["nothing.joblib"], {}, "nothing.joblib: cannot open the model"),
        ([], {"KNNSERVE_API_KEY": ""}, "KNNSERVE_API_KEY: expected non-empty"),
        (["--allow-anonymous"], {"KNNSERVE_API_KEY": "secret"}, "mutually exclusive"),
        ([], {"KNNSERVE_WORKERS": "two"}, "KNNSERVE_WORKERS: Input should be a valid integer"),
        (["--port", "99999"], {}, "--port: Input should be less than"),
        (["--watch"], {}, "--watch requires a model file"),
    ],
)
def test_startup_error_prints_one_line(options, env, message):
    result = run_cli("serve", *options, env=env)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
    assert "secret" not in result.stderr


def test_port_in_use_prints_one_line(wine_server, wine_file):
    result = run_cli("serve", wine_file, "--port", wine_server.port)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "Specify a different --host or --port" in result.stderr


def test_unknown_variables_are_reported_except_kubernetes_ones(monkeypatch, capsys):
    for name in "PORT", "PORT_80_TCP_ADDR", "SERVICE_HOST", "SERVICE_PORT_HTTP", "WORKER":
        monkeypatch.setenv(f"KNNSERVE_{name}", "tcp://127.0.0.1:80")
    assert read_settings().port == 8000
    assert capsys.readouterr().err == (
        'warning: KNNSERVE_WORKER is not a setting. Did you mean "KNNSERVE_WORKERS"?\n'
    )


def test_port_variable_is_fallback_for_knnserve_port(monkeypatch):
    monkeypatch.setenv("PORT", "9001")
    assert (read_settings().port, read_settings(port=0).port) == (9001, 0)
    for knnserve_port, port in ("9002", 9002), ("tcp://127.0.0.1:80", 9001):
        monkeypatch.setenv("KNNSERVE_PORT", knnserve_port)
        assert read_settings().port == port


def test_reload_is_retried_after_transient_error(wine_file, mixed_file, tmp_path, monkeypatch):
    path, pending_errors = shutil.copy(wine_file, tmp_path / "model.joblib"), [MemoryError()]
    runtime = create_app(Settings(model=path, watch=True)).runtime

    def load_model_or_raise(path):
        if pending_errors:
            raise pending_errors.pop()
        return knnserve.load(path)

    async def wait_for_reload():
        is_reloaded = asyncio.Event()
        runtime.model_store.catalog_listeners.append(is_reloaded.set)
        watcher = watch_model_files(runtime.model_store, runtime.metrics, runtime._swap_model)
        watcher_task = asyncio.create_task(watcher)
        await asyncio.wait_for(is_reloaded.wait(), 60)
        watcher_task.cancel()

    monkeypatch.setattr("knnserve_app.server.registry.store.load", load_model_or_raise)
    shutil.copy(mixed_file, path)
    asyncio.run(wait_for_reload())
    assert not pending_errors
    assert not runtime.model_store.catalog.default_model.is_public


def test_serving_does_not_import_heavy_modules(mixed_file):
    script = f"""
import asyncio, sys, httpx
from app import main
from knnserve_app.cli import main as cli
from knnserve_app.server.process import launcher
cli.build_cli("serve")
def print_imported(*names):
    print(sorted({{"sklearn", "pandas", "pyarrow", "grpc", *names}} & sys.modules.keys()))
async def send_requests():
    transport = httpx.ASGITransport(main.create_app())
    client = httpx.AsyncClient(transport=transport, base_url="http://localhost")
    for path in "/predict", "/proba", "/neighbors":
        (await client.post(path, json={MIXED_SAMPLE!r})).raise_for_status()
    print_imported("knnserve_training", "joblib", "jinja2", "prometheus_client", "scipy.linalg")
    for path in "/", "/model", "/metrics", "/openapi.json", "/page/summary":
        (await client.get(path)).raise_for_status()
asyncio.run(send_requests())
print_imported("matplotlib")
"""
    environment = build_environment({"KNNSERVE_MODEL": mixed_file})
    # Numba imports scipy.linalg to compile, and to load a kernel that calls np.asarray or the like.
    # The first run fills the kernel cache.
    command = [sys.executable, "-c", script]
    outputs = [subprocess.check_output(command, env=environment) for _ in range(2)]
    assert outputs[1] == b"[]\n[]\n"


@pytest.mark.parametrize("worker_count", [1, 2])
def test_metrics_aggregate_all_workers(wine_file, worker_count):
    outlier = WINE_SAMPLE | {"ash": 4.9, "proline": 2900}
    version = knnserve.load(wine_file).card["version"]
    expected = {
        ("requests_total", "/predict", "200"): 21,
        ("errors_total", "/predict", "422"): 1,
        ("errors_total", "other", "404"): 1,
        ("request_duration_seconds_count", "/predict"): 22,
        ("samples_total",): 23,
        ("predictions_total", "class_0"): 23,
        ("predictions_total", "class_1"): 0,
        ("outliers_total",): 3,
        ("extrapolations_total", "ash"): 3,
        ("model_info", "wine", version): 1,
    }
    with start_server(wine_file, "--workers", worker_count) as server:
        for body in [*[WINE_SAMPLE] * 19, outlier, [outlier, WINE_SAMPLE, outlier], {}]:
            request_on_new_connection(server, "POST", "/predict", json=body)
        request_on_new_connection(server, "GET", "/chosen-by-a-client")
        wait_until(lambda: expected.items() <= read_metrics(server).items())
        assert "chosen" not in server.client.get("/metrics").text


def test_watch_reloads_model_without_failed_requests(wine_file, mixed_file, tmp_path):
    path, stop_event = shutil.copy(wine_file, tmp_path / "model.joblib"), Event()
    old_model, new_model = knnserve.load(wine_file), knnserve.train(k=[3])
    neighbor_counts = {old_model.card["version"]: 15, new_model.card["version"]: 3}
    seen_versions = set()

    def send_requests(url):
        with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
            while not stop_event.is_set():
                response = client.post("/neighbors", json=WINE_SAMPLE).raise_for_status()
                seen_versions.add(version := response.headers["x-model-version"])
                assert len(response.json()["neighbors"]) == neighbor_counts[version]

    with start_server(path, "--watch") as server, ThreadPoolExecutor() as pool:
        client_future = pool.submit(send_requests, server.url)
        try:
            wait_until(lambda: seen_versions or client_future.done())
            path.write_bytes(wine_file.read_bytes()[:5000])
            wait_until(lambda: "damaged" in server.log)
            assert server.client.get("/model").json() == old_model.card
            new_model.save(path)
            wait_until(lambda: len(seen_versions) == 2 or client_future.done())
        finally:
            stop_event.set()
        client_future.result(60)
        shutil.copy(mixed_file, path)
        wait_until(lambda: "model_config" in server.client.get("/openapi.json").text)
        assert server.client.post("/predict", json=MIXED_SAMPLE).is_success
        assert server.client.get("/model", headers={"via": "proxy"}).status_code == 403


def test_replaced_model_is_freed_without_garbage_collection(wine_file, mixed_file):
    with socket.create_server(("127.0.0.1", 0)) as temporary_socket:
        port = temporary_socket.getsockname()[1]
    app = create_app(Settings(model=wine_file, grpc_port=port, allow_anonymous=True))
    store, server = app.runtime.model_store, SimpleNamespace(grpc_address=f"127.0.0.1:{port}")
    get_model_objects = attrgetter("model", "model.calibration")
    weak_references = [*map(weakref.ref, get_model_objects(store.catalog.default_model))]

    def assert_grpc_rejects(sample_count):
        inputs = grpc_support.build_typed_inputs([WINE_SAMPLE] * sample_count)
        inputs[0]["shape"] = [sample_count + 1]
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            grpc_support.call_model_infer(server, "wine", inputs)

    async def use_and_replace_model():
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        for path in "/proba", "/neighbors", "/page/map":
            (await client.post(path, json=WINE_SAMPLE)).raise_for_status()
        (await client.get("/page/summary")).raise_for_status()
        async with run_grpc_server(app.runtime):
            for sample_count in 1, 2_000:  # The larger batch is scored on a thread.
                (
                    await client.post("/predict", json=[WINE_SAMPLE] * sample_count)
                ).raise_for_status()
                response = await client.post("/predict", json=[MIXED_SAMPLE] * sample_count)
                assert response.status_code == 422
                await asyncio.to_thread(assert_grpc_rejects, sample_count)
        store.set_model("model", store.load_model("model", mixed_file))

    gc.disable()
    try:
        asyncio.run(use_and_replace_model())
        # The thread that builds the drift reference may still be using the model.
        wait_until(lambda: [reference() for reference in weak_references] == [None, None])
    finally:
        gc.enable()


def test_killed_worker_is_replaced_after_model_file_is_deleted(wine_file, tmp_path):
    path = shutil.copy(wine_file, tmp_path / "model.joblib")
    with start_server(path, "--workers", 2) as server:
        old_workers = wait_for_two_workers(server.process)
        path.unlink()
        replace_workers(server.process, old_workers)
        assert server.client.post("/predict", json=WINE_SAMPLE).json()["label"] == "class_0"
    assert server.process.returncode == 0


def test_sigterm_fails_readiness_but_not_liveness(wine_file):
    with start_server(wine_file, "--drain-seconds", 600) as server:
        server.process.terminate()
        try:
            wait_until(lambda: server.client.get("/health/ready").status_code == 503)
            assert server.client.get("/v2/health/ready").json() == {"ready": False}
            assert request_on_new_connection(server, "GET", "/health/live").status_code == 200
        finally:
            server.process.kill()


def test_sigterm_finishes_requests_in_flight(wine_file):
    def has_stopped_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port))

    with (
        start_server(wine_file, "--drain-seconds", 1) as server,
        begin_upload(server, len(VALID_BODY), VALID_BODY[:9]) as upload,
    ):
        # The response to a later connection shows that the upload's was accepted.
        request_on_new_connection(server, "GET", "/health/live")
        server.process.terminate()
        wait_until(has_stopped_listening)
        upload.send(VALID_BODY[9:])
        assert json.load(upload.getresponse())["label"] == "class_0"
        assert server.process.wait(60) == 0


def test_stalled_upload_times_out(wine_file):
    with start_server(wine_file, "--stall-seconds", 0.2) as server:
        with begin_upload(server, 1000, b"{") as upload:
            response = upload.getresponse()
            assert (response.status, json.load(response)["detail"][0]["type"]) == (408, "timeout")
        with open_raw_connection(server.port) as connection:  # One write cannot stall.
            connection.send(encode_request("/predict", WINE_SAMPLE))
            assert connection.read_response()[0] == 200


@pytest.mark.parametrize(
    "initial_bytes", [b"", b"POST /pre", b"GET / HTTP/1.1\r\nx: " + b"y" * 200_000]
)
def test_incomplete_request_head_closes_connection(wine_file, initial_bytes):
    with (
        start_server(wine_file, "--keep-alive-seconds", 1) as server,
        socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection,
        suppress(ConnectionError),
    ):
        connection.sendall(initial_bytes)
        assert connection.recv(12) in (b"", b"HTTP/1.1 400")
