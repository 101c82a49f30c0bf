"""Throughput, latency, startup time and memory of knnserve and baseline servers of one model."""

import os
import subprocess
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import joblib
import numpy as np

import knnserve
from benchmarks import request_bodies
from benchmarks.baseline_pipeline import fit_baseline_pipeline
from benchmarks.environments import ensure_peer_python
from benchmarks.measurement import compile_bytecode, measure_medians, print_header, print_row
from benchmarks.servers import (
    AVAILABLE_CORES,
    CommandFactory,
    RequestSet,
    ServerProcess,
    build_knnserve_command,
    build_mlserver_command,
    start_server,
)

PEERS_DIRECTORY = Path(__file__).with_name("peers")
BATCH_SIZE = 1000
ROUND_COUNT = 3

#: A server name and a workload name.
Case = tuple[str, str]


def _prepare_servers(directory: Path) -> dict[str, CommandFactory]:
    """Write the wine model in each server's format, and return each server's command factory."""
    trained = knnserve.train()
    trained.save(directory / "model.joblib")
    python = ensure_peer_python("services")
    joblib.dump(
        fit_baseline_pipeline(trained.model, with_feature_names=True), directory / "baseline.joblib"
    )
    joblib.dump(fit_baseline_pipeline(trained.model), directory / "arrays.joblib")
    subprocess.run([python, PEERS_DIRECTORY / "export.py"], cwd=directory, check=True)

    def build_uvicorn_command(module: str, port: int) -> list[str]:
        options = [f"--app-dir={PEERS_DIRECTORY}", f"--port={port}"]
        options += ["--no-access-log", "--no-proxy-headers"]
        return [python, "-m", "uvicorn", f"{module}:app", *options]

    def build_mosec_command(engine: str, port: int) -> list[str]:
        script_path = str(PEERS_DIRECTORY / "mosec_service.py")
        options = ["--address=127.0.0.1", f"--port={port}", "--log-level=error"]
        return ["env", f"ENGINE={engine}", python, script_path, *options]

    return {
        "knnserve": build_knnserve_command(directory / "model.joblib"),
        "tutorial": partial(build_uvicorn_command, "tutorial"),
        "ONNX": partial(build_uvicorn_command, "onnx_service"),
        "mosec + scikit-learn": partial(build_mosec_command, "scikit-learn"),
        "mosec + ONNX": partial(build_mosec_command, "onnxruntime"),
        "MLServer": partial(build_mlserver_command, directory),
    }


def _build_workloads() -> dict[Case, RequestSet]:
    """Return the requests of each case. All of them start with the samples of seed 0."""
    frames = [request_bodies.make_wine_samples(BATCH_SIZE, seed) for seed in range(8)]
    batches = [request_bodies.to_records(frame) for frame in frames]
    samples = batches[0]
    single_requests = request_bodies.build_json_requests("/predict", samples)
    tensor_requests = request_bodies.build_tensor_requests("wine", frames, binary=False)
    array_requests = request_bodies.build_json_requests("/inference", frames[0].to_numpy().tolist())
    return {
        ("knnserve", "single"): single_requests,
        ("tutorial", "single"): single_requests,
        ("ONNX", "single"): single_requests,
        ("mosec + scikit-learn", "single"): array_requests,
        ("mosec + ONNX", "single"): array_requests,
        ("knnserve", "proba"): request_bodies.build_json_requests("/proba", samples),
        ("knnserve", "neighbors"): request_bodies.build_json_requests("/neighbors", samples),
        ("knnserve", "batch"): request_bodies.build_json_requests("/predict", batches),
        ("ONNX", "batch"): request_bodies.build_json_requests("/batch", batches),
        ("knnserve", "tensor"): tensor_requests,
        ("knnserve", "binary"): request_bodies.build_tensor_requests("wine", frames, binary=True),
        ("MLServer", "tensor"): tensor_requests,
    }


def _fetch_predictions(server: ServerProcess, requests: RequestSet) -> list[int]:
    """Return the predictions for the first `BATCH_SIZE` samples, from any response format."""
    predictions: list[int] = []
    for body_index in range(len(requests.bodies)):
        response = server.post(requests, body_index)
        if header_length := response.headers.get("inference-header-content-length"):
            predictions += np.frombuffer(response.content[int(header_length) :], "<i8").tolist()
            continue
        payload = response.json()
        if isinstance(payload, list):
            predictions += [
                item["prediction"] if isinstance(item, dict) else item for item in payload
            ]
        elif "outputs" in payload:
            predictions += payload["outputs"][0]["data"]
        else:
            predictions.append(payload["prediction"])
    return predictions[:BATCH_SIZE]


def _print_comparison(title: str, result: float, baseline: str, baseline_result: float) -> None:
    print_row(title, result, baseline, baseline_result, f"{result / baseline_result:.2f}x")


def _print_load_results(rates: dict[Case, float], latencies: dict[str, float]) -> None:
    single_rate = rates["knnserve", "single"]
    for baseline in "tutorial", "ONNX", "mosec + scikit-learn", "mosec + ONNX":
        _print_comparison("One wine, requests/s", single_rate, baseline, rates[baseline, "single"])
    _print_comparison("Median latency, ms", latencies["knnserve"], "ONNX", latencies["ONNX"])
    for route in "proba", "neighbors":
        _print_comparison(
            f"/{route}, requests/s", rates["knnserve", route], "knnserve /predict", single_rate
        )
    for title, workload, baseline, baseline_workload in [
        ("1,000 named samples", "batch", "ONNX", "batch"),
        ("1,000 rows as a JSON tensor", "tensor", "MLServer", "tensor"),
        ("1,000 rows as a binary tensor", "binary", "MLServer", "tensor"),
    ]:
        row_rate = rates["knnserve", workload] * BATCH_SIZE
        baseline_row_rate = rates[baseline, baseline_workload] * BATCH_SIZE
        _print_comparison(f"{title}, rows/s", row_rate, baseline, baseline_row_rate)


def _benchmark_startup(commands: dict[str, CommandFactory], directory: Path) -> None:
    """Print the startup time and the memory after startup of knnserve and MLServer."""
    readiness_requests = request_bodies.build_tensor_requests(
        "wine", [request_bodies.make_wine_samples(BATCH_SIZE)[:1]], binary=False
    )
    compile_bytecode()
    memory: dict[str, float] = {}

    def measure_startup(name: str) -> float:
        with start_server(commands[name], readiness_requests, directory) as server:
            memory[name] = server.measure_memory_megabytes()
            return server.startup_seconds

    durations = measure_medians(
        {name: partial(measure_startup, name) for name in ("knnserve", "MLServer")}, ROUND_COUNT
    )
    _print_comparison(
        "Time to first response, s", durations["knnserve"], "MLServer", durations["MLServer"]
    )
    _print_comparison("Memory, MB", memory["knnserve"], "MLServer", memory["MLServer"])


def main(directory: Path) -> None:
    commands = _prepare_servers(directory)
    os.sched_setaffinity(0, AVAILABLE_CORES[-1:])
    workloads = _build_workloads()
    # Iterating in reverse leaves each server's first workload as its readiness check.
    readiness_requests = {name: requests for (name, _), requests in reversed(workloads.items())}
    with ExitStack() as stack:
        servers: dict[str, ServerProcess] = {
            name: stack.enter_context(
                start_server(build_command, readiness_requests[name], directory)
            )
            for name, build_command in commands.items()
        }
        expected = (
            joblib.load(directory / "model.joblib")
            .predict(request_bodies.make_wine_samples(BATCH_SIZE))
            .tolist()
        )
        for (name, workload), requests in workloads.items():
            if _fetch_predictions(servers[name], requests) != expected:
                raise RuntimeError(
                    f"{name} returned incorrect predictions for workload {workload!r}"
                )

        def measure_throughput(name: str, workload: str) -> float:
            requests = workloads[name, workload]
            is_single_sample = len(requests.bodies) == BATCH_SIZE
            return servers[name].run_load_test(
                requests, 32 if is_single_sample else 4, duration_seconds=1
            )["rate"]

        def measure_latency(name: str) -> float:
            return servers[name].run_load_test(workloads[name, "single"], 1, duration_seconds=1)[
                "median_ms"
            ]

        rates = measure_medians(
            {case: partial(measure_throughput, *case) for case in workloads}, ROUND_COUNT
        )
        latencies = measure_medians(
            {name: partial(measure_latency, name) for name in ("knnserve", "ONNX")}, ROUND_COUNT
        )

    print_header("Workload", "knnserve", "Baseline", "Baseline's result", "Ratio")
    _print_load_results(rates, latencies)
    _benchmark_startup(commands, directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
