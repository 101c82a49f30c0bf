"""gRPC throughput compared with MLServer, and HTTP throughput with and without a prediction log."""

import asyncio
import itertools
import json
import os
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import grpc
import joblib
import numpy as np
import uvloop
from open_inference.grpc.protocol import ModelInferRequest, ModelInferResponse

import knnserve
from benchmarks import request_bodies
from benchmarks.baseline_pipeline import fit_baseline_pipeline
from benchmarks.measurement import measure_medians, print_header, print_row
from benchmarks.servers import (
    AVAILABLE_CORES,
    ServerProcess,
    build_knnserve_command,
    build_mlserver_command,
    find_free_port,
    start_server,
)

BATCH_SIZE = 1000
ROUND_COUNT = 3
_INFER_METHOD = "/inference.GRPCInferenceService/ModelInfer"


def _serialize_request(rows: np.ndarray, *, raw: bool) -> bytes:
    """Return a ModelInfer request for `rows`, with raw or typed tensor contents."""
    request = ModelInferRequest(model_name="wine")
    tensor = request.inputs.add(name="x", datatype="FP64", shape=rows.shape)
    if raw:
        request.raw_input_contents.append(rows.tobytes())
    else:
        tensor.contents.fp64_contents.extend(rows.ravel())
    return request.SerializeToString()


def _fetch_predictions(port: int, message: bytes) -> list[int]:
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        response_bytes = channel.unary_unary(_INFER_METHOD)(
            message, timeout=60, wait_for_ready=True
        )
    response = ModelInferResponse.FromString(response_bytes)
    if response.raw_output_contents:
        return np.frombuffer(response.raw_output_contents[0], "<i8").tolist()
    return list(response.outputs[0].contents.int64_contents)


async def _measure_call_rate(
    port: int, messages: list[bytes], concurrency: int, duration_seconds: float = 1
) -> float:
    """Return the gRPC calls per second for serialized `messages`. A failed call raises an error."""
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        await channel.channel_ready()
        infer = channel.unary_unary(_INFER_METHOD)
        message_cycle = itertools.cycle(messages)
        call_count = 0
        start_time = time.perf_counter()

        async def send_calls() -> None:
            nonlocal call_count
            while time.perf_counter() - start_time < duration_seconds:
                await infer(next(message_cycle))
                call_count += 1

        await asyncio.gather(*(send_calls() for _ in range(concurrency)))
        return call_count / (time.perf_counter() - start_time)


def _benchmark_grpc(ports: dict[str, int], batches: list[np.ndarray], expected: list[int]) -> None:
    """Check each server against the `expected` predictions of `batches[0]`; print its call rate."""
    # Each workload is a list of messages and the number of concurrent callers.
    workloads = {}
    for encoding, raw in ("raw", True), ("typed", False):
        single_messages = [_serialize_request(sample[None], raw=raw) for sample in batches[0]]
        batch_messages = [_serialize_request(batch, raw=raw) for batch in batches]
        workloads[f"One row, {encoding}"] = single_messages, 32
        workloads[f"1,000 rows, {encoding}"] = batch_messages, 4
    for (messages, _), port in itertools.product(workloads.values(), ports.values()):
        actual = _fetch_predictions(port, messages[0])
        if not actual or actual != expected[: len(actual)]:
            raise RuntimeError(
                f"gRPC port {port}: expected predictions {expected[:5]}, found {actual[:5]}"
            )

    def measure_throughput(workload: str, server_name: str) -> float:
        return uvloop.run(_measure_call_rate(ports[server_name], *workloads[workload]))

    cases = itertools.product(workloads, ports)
    rates = measure_medians(
        {case: partial(measure_throughput, *case) for case in cases}, ROUND_COUNT
    )
    print_header("gRPC, calls/s", "knnserve", "MLServer", "Ratio")
    for workload in sorted(workloads, reverse=True):
        rate, baseline_rate = rates[workload, "knnserve"], rates[workload, "MLServer"]
        print_row(workload, rate, baseline_rate, f"{rate / baseline_rate:.2f}x")


def main(directory: Path) -> None:
    trained = knnserve.train()
    trained.save(directory / "model.joblib")
    joblib.dump(fit_baseline_pipeline(trained.model), directory / "arrays.joblib")
    os.sched_setaffinity(0, AVAILABLE_CORES[-1:])

    log_path = directory / "log.jsonl"
    build_command = build_knnserve_command(directory / "model.joblib")
    grpc_ports = {"knnserve": find_free_port(), "MLServer": find_free_port()}
    commands = {
        "knnserve": lambda port: [*build_command(port), f"--grpc-port={grpc_ports['knnserve']}"],
        "logging": lambda port: [*build_command(port), f"--prediction-log={log_path}"],
        "MLServer": partial(build_mlserver_command, directory, grpc_port=grpc_ports["MLServer"]),
    }
    frames = [request_bodies.make_wine_samples(BATCH_SIZE, seed) for seed in range(8)]
    batches = [request_bodies.to_records(frame) for frame in frames]
    split_payloads = [
        {"dataframe_split": json.loads(frame.to_json(orient="split"))} for frame in frames
    ]
    workloads = {
        "/predict, one": request_bodies.build_json_requests("/predict", batches[0]),
        "/predict, 1,000": request_bodies.build_json_requests("/predict", batches),
        "/invocations, one record": request_bodies.build_json_requests(
            "/invocations", [{"dataframe_records": [sample]} for sample in batches[0]]
        ),
        "/invocations, 1,000 split": request_bodies.build_json_requests(
            "/invocations", split_payloads
        ),
        "V1, 1,000 named": request_bodies.build_json_requests(
            "/v1/models/wine:predict", [{"instances": batch} for batch in batches]
        ),
    }
    readiness_requests = request_bodies.build_tensor_requests("wine", [frames[0][:1]], binary=False)
    with ExitStack() as stack:
        servers: dict[str, ServerProcess] = {
            name: stack.enter_context(start_server(command, readiness_requests, directory))
            for name, command in commands.items()
        }
        expected = trained.model.predict(frames[0]).tolist()
        _benchmark_grpc(grpc_ports, [frame.to_numpy() for frame in frames], expected)

        def measure_throughput(workload: str, server_name: str) -> float:
            requests = workloads[workload]
            connection_count = 32 if len(requests.bodies) == BATCH_SIZE else 4
            rate = servers[server_name].run_load_test(
                requests, connection_count, duration_seconds=1
            )["rate"]
            log_path.unlink(missing_ok=True)
            return rate

        cases = itertools.product(workloads, ["knnserve", "logging"])
        rates = measure_medians(
            {case: partial(measure_throughput, *case) for case in cases}, ROUND_COUNT
        )
        metrics = servers["logging"].client.get(f"{servers['logging'].url}/metrics").text
        if 'lost_lines_total{log="predictions",model=""} 0.0' not in metrics:
            raise RuntimeError(
                f"expected lost_lines_total to be 0, found these metrics:\n{metrics}"
            )
    print_header("HTTP, requests/s", "Without the log", "With the log", "Overhead per sample, µs")
    for workload, requests in workloads.items():
        rate, logging_rate = rates[workload, "knnserve"], rates[workload, "logging"]
        samples_per_request = 1 if len(requests.bodies) == BATCH_SIZE else BATCH_SIZE
        print_row(
            workload, rate, logging_rate, (1e6 / logging_rate - 1e6 / rate) / samples_per_request
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
