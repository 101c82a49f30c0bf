"""Health check latency while the server handles valid and invalid requests of maximum size."""

import json
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx

import knnserve
from benchmarks import request_bodies
from benchmarks.measurement import print_header, print_row
from benchmarks.servers import AVAILABLE_CORES, RequestSet, build_knnserve_command, start_server

CLIENT_COUNT = 3
MAX_BODY_BYTES = 2**24


def _build_max_body(prefix: bytes, item: bytes, suffix: bytes) -> bytes:
    """Return a body that repeats `item` as often as fits in `MAX_BODY_BYTES`."""
    return prefix + item * ((MAX_BODY_BYTES - len(prefix) - len(suffix)) // len(item)) + suffix


def _build_workloads() -> dict[str, RequestSet]:
    frame = request_bodies.make_wine_samples(50_000)
    samples = request_bodies.to_records(frame)
    json_body = json.dumps(samples, separators=(",", ":")).encode()
    csv_headers = {"Content-Type": "text/csv"}
    csv_prefix = frame[:0].to_csv(index=False).encode()
    infer_path = "/v2/models/wine/infer"
    tensor_prefix = b'{"inputs":[{"name":"x","shape":[1,13],"datatype":"FP64","data":['
    return {
        "10,000 samples": request_bodies.build_json_requests("/predict", [samples[:10_000]]),
        "50,000 samples": RequestSet("/predict", [json_body]),
        "1,000,000 neighbours with features": RequestSet("/neighbors?k=20", [json_body]),
        "50,000 rows of CSV": request_bodies.build_csv_requests("/predict", [frame]),
        "50,000 rows as a JSON tensor": request_bodies.build_tensor_requests(
            "wine", [frame], binary=False
        ),
        "50,000 samples, the last one invalid": RequestSet("/predict", [json_body[:-2] + b"e9}]"]),
        "16 MiB of unknown keys": RequestSet(
            "/predict", [_build_max_body(b"{", b'"a":1,', b'"a":1}')]
        ),
        "16 MiB of empty objects": RequestSet("/predict", [_build_max_body(b"[", b"{},", b"{}]")]),
        "16 MiB of CSV rows": RequestSet(
            "/predict", [_build_max_body(csv_prefix, b"x\n", b"")], csv_headers
        ),
        "16 MiB of CSV cells": RequestSet(
            "/predict", [_build_max_body(csv_prefix, b"1,", b"")], csv_headers
        ),
        "16 MiB of tensor numbers": RequestSet(
            infer_path, [_build_max_body(tensor_prefix, b"0.5,", b"1]}]}")]
        ),
        "16 MiB of tensor arrays": RequestSet(
            infer_path, [_build_max_body(tensor_prefix, b"[],", b"1]}]}")]
        ),
    }


def _time_request(url: str, requests: RequestSet) -> tuple[int, float]:
    """Post the first body and discard the response; return the status and the elapsed seconds."""
    body = requests.bodies[0]
    start_time = time.perf_counter()
    with httpx.stream(
        "POST",
        url + requests.path,
        content=body,
        headers=requests.headers,
        timeout=120,
        trust_env=False,
    ) as response:
        for _ in response.iter_raw():
            pass
    return response.status_code, time.perf_counter() - start_time


def main(directory: Path) -> None:
    model_path = directory / "model.joblib"
    knnserve.train().save(model_path)
    workloads = _build_workloads()
    os.sched_setaffinity(0, AVAILABLE_CORES[-1:])
    print_header(
        f"Body posted by {CLIENT_COUNT} clients",
        "Status",
        "Slowest response, s",
        "Slowest health check, s",
    )
    with (
        ProcessPoolExecutor(CLIENT_COUNT) as pool,
        start_server(
            build_knnserve_command(model_path), workloads["10,000 samples"], directory
        ) as server,
    ):
        for workload, requests in workloads.items():
            futures = [
                pool.submit(_time_request, server.url, requests) for _ in range(2 * CLIENT_COUNT)
            ]
            max_probe_latency = 0.0
            while not all(future.done() for future in futures):
                start_time = time.perf_counter()
                server.client.get(f"{server.url}/health/ready").raise_for_status()
                max_probe_latency = max(max_probe_latency, time.perf_counter() - start_time)
                time.sleep(0.005)
            statuses, latencies = zip(*(future.result() for future in futures), strict=True)
            print_row(
                workload,
                ", ".join(map(str, sorted(set(statuses)))),
                max(latencies),
                max_probe_latency,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
