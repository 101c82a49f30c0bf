"""Tests of fault tolerance: signals, blocked pipes and temporary directory failures."""

import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.app.server.raw_http import encode_request, open_raw_connection
from tests.app.server.workers import replace_workers, wait_for_two_workers
from tests.support import (
    KNNSERVE_EXECUTABLE,
    MIXED_SAMPLE,
    WINE_SAMPLE,
    build_environment,
    start_server,
    wait_until,
)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def start_piped_server(*arguments, prelude=None):
    """Start a server with piped stdout and stderr, after running the Python code `prelude`."""
    script = f"{prelude}; from knnserve_app.cli.main import main; main()"
    program = [sys.executable, "-c", script] if prelude else [KNNSERVE_EXECUTABLE]
    command = [*program, "serve", *map(str, arguments), "--port=0", "--drain-seconds=0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=build_environment(), text=True, **pipes) as process:
        try:
            url = re.search(r"http://\S+", process.stderr.readline())[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield process, client
        finally:
            process.terminate()
            assert process.wait(60) == 0


def test_server_tolerates_unread_stdout_and_closed_stderr(wine_file, mixed_file, tmp_path):
    path = shutil.copy(wine_file, tmp_path / "model.joblib")
    prelude = (
        "from knnserve_app.server.monitoring.logs import AsyncLineWriter;"
        "AsyncLineWriter.__init__.__kwdefaults__['max_buffer_bytes'] = 10_000"
    )
    with start_piped_server(path, "--access-log", "--watch", prelude=prelude) as (process, client):
        process.stderr.close()
        with open_raw_connection(client.base_url.port) as connection:
            for _ in range(1500):
                connection.send(encode_request("/predict", WINE_SAMPLE))
                assert connection.read_response()[0] == 200
        assert re.search(r'lost_lines_total{log="access".*} [1-9]', client.get("/metrics").text)
        for source, sample in (mixed_file, MIXED_SAMPLE), (wine_file, WINE_SAMPLE):
            shutil.copy(source, path)
            wait_until(lambda sample=sample: client.post("/predict", json=sample).is_success)


def test_request_exceeding_shutdown_timeout_returns_503(wine_file):
    prelude = (
        "import time; from knnserve_app.server import inference;"
        "from knnserve_app.server.process import launcher;"
        "launcher.SHUTDOWN_TIMEOUT_SECONDS = 1; inference._MAX_BLOCK_VALUES = 100;"
        "predict = inference.compute_predictions;"
        "inference.compute_predictions = lambda *args: time.sleep(0.1) or predict(*args)"
    )
    row_count = 20_000
    tensor = {
        "name": "x",
        "shape": [row_count, 13],
        "datatype": "FP64",
        "data": [[*WINE_SAMPLE.values()]] * row_count,
    }
    with (
        start_piped_server(wine_file, prelude=prelude) as (process, client),
        open_raw_connection(client.base_url.port) as connection,
    ):
        connection.send(encode_request("/v2/models/wine/infer", {"inputs": [tensor]}))
        wait_until(lambda: re.search(r"samples_total.* [1-9]", client.get("/metrics").text))
        process.terminate()
        status, headers, _ = connection.read_response()
        assert (status, headers["retry-after"]) == (503, "1")
        # The request would take three minutes if it were not cancelled.
        assert process.wait(60) == 0
        assert "Traceback" not in process.stderr.read()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGHUP])
def test_workers_exit_and_clean_up_with_parent(wine_file, tmp_path, signal_number):
    with start_server(wine_file, "--workers", 2, env={"TMPDIR": tmp_path}) as server:
        workers = wait_for_two_workers(server.process)
        assert [*tmp_path.glob("knnserve-*/*.joblib")]
        try:
            server.process.send_signal(signal_number)
            server.process.wait(60)
            wait_until(lambda: all(map(has_exited, workers)))
        finally:
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
    assert not [*tmp_path.glob("knnserve-*")]


def test_metrics_and_new_workers_tolerate_deleted_temporary_directory(wine_file, tmp_path):
    def get_sample_count():
        response = httpx.get(f"{server.url}/metrics", trust_env=False, timeout=120)
        return re.search(r"samples_total{.*} (\d+)", response.raise_for_status().text)[1]

    with start_server(wine_file, "--workers", 2, env={"TMPDIR": tmp_path}) as server:
        old_workers = wait_for_two_workers(server.process)
        server.client.post("/predict", json=[WINE_SAMPLE] * 3).raise_for_status()
        (directory,) = tmp_path.glob("knnserve-*")
        directory.rename(tmp_path / "deleted")
        assert get_sample_count() in ("0", "3")
        wait_until(
            lambda: any(b'"samples"],3' in file.read_bytes() for file in directory.glob("*.json"))
        )
        replace_workers(server.process, old_workers)
        assert get_sample_count() == "3"


def test_metrics_and_new_workers_tolerate_full_temporary_directory(wine_file):
    # Files are limited to 64 bytes, so bytecode caching is disabled to avoid truncated files.
    prelude = (
        "import os, resource, sys; sys.dont_write_bytecode = True;"
        "os.environ['PYTHONDONTWRITEBYTECODE'] = '1';"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))"
    )
    with start_piped_server(wine_file, "--workers", 2, prelude=prelude) as (process, client):
        client.post("/predict", json=WINE_SAMPLE).raise_for_status()
        assert 'samples_total{model="wine"} 1.0' in client.get("/metrics").text
        replace_workers(process, wait_for_two_workers(process))
        assert client.get("/metrics").is_success
