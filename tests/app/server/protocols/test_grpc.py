"""The Open Inference Protocol over gRPC."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from threading import Event

import grpc
import numpy as np
import psutil
import pytest
from grpc import StatusCode
from open_inference.grpc import protocol as pb
from sklearn.datasets import load_wine

import knnserve
from knnserve.utils.atomic_write import write_atomically
from tests.grpc_support import (
    CHANNEL_OPTIONS,
    build_infer_request,
    build_typed_inputs,
    call_model_infer,
    decode_output_arrays,
    open_grpc_stub,
)
from tests.support import (
    MIXED_SAMPLE,
    WINE_SAMPLE,
    build_environment,
    make_mixed_table,
    run_cli,
    start_server,
    wait_until,
)

WINE_ROWS = load_wine().data
INFER_METHOD = "/inference.GRPCInferenceService/ModelInfer"
PROXY_METADATA = [("x-forwarded-for", "192.0.2.1")]
AUTH_METADATA = [("authorization", "Bearer sesame")]

# tritonclient registers the same protobuf message names as the server, so it runs in a subprocess.
TRITON_SCRIPT = """
import json, sys
import numpy as np, tritonclient.grpc as triton
from sklearn.datasets import load_wine

client, rows = triton.InferenceServerClient(sys.argv[1]), load_wine().data
assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("open")
assert client.get_server_metadata().name == "knnserve"
tensor = triton.InferInput("x", rows.shape, "FP64").set_data_from_numpy(rows)
results = {"wine": client.infer("open", [tensor]).as_numpy("predict").ravel().tolist()}
sample = json.loads(sys.argv[2])
types = {"BYTES": object, "FP64": float, "BOOL": bool, "INT64": int}
inputs = [
    triton.InferInput(spec.name, [1, 1], spec.datatype).set_data_from_numpy(
        np.array([[sample[spec.name]]], types[spec.datatype])
    )
    for spec in client.get_model_metadata("secret").inputs
]
results["mixed"] = client.infer("secret", inputs).as_numpy("predict")[0, 0].decode()
try:
    client.infer("open", [tensor], outputs=[triton.InferRequestedOutput("predict", class_count=2)])
except triton.InferenceServerException as error:
    results["error"] = error.status()
print(json.dumps(results))
"""


def build_matrix_input(rows, datatype="FP64", **fields):
    return {"name": "x", "datatype": datatype, "shape": np.shape(rows), **fields}


def capture_rpc_error(call, *arguments, **options):
    """Return the status code and details of the `RpcError` that `call` must raise."""
    with pytest.raises(grpc.RpcError) as error_info:
        call(*arguments, **options)
    return error_info.value.code(), error_info.value.details()


@pytest.fixture(scope="module")
def server(wine_file, mixed_file, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    shutil.copy(wine_file, directory / "open.joblib")
    shutil.copy(mixed_file, directory / "secret.joblib")
    limits = "--max-samples", 5_000, "--max-body-bytes", 1_000_000, "--stall-seconds", 2
    with start_server(directory, "--grpc-port", 0, "--access-log", *limits) as server:
        yield server


@pytest.fixture(scope="module")
def stub(server):
    with open_grpc_stub(server) as stub:
        yield stub


def test_triton_client_infers_with_default_options(server, wine_file, mixed_file):
    command = [sys.executable, "-c", TRITON_SCRIPT, server.grpc_address, json.dumps(MIXED_SAMPLE)]
    assert json.loads(subprocess.check_output(command)) == {
        "wine": knnserve.load(wine_file).predict(WINE_ROWS).tolist(),
        "mixed": knnserve.load(mixed_file).predict([MIXED_SAMPLE])[0],
        "error": "StatusCode.INVALID_ARGUMENT",
    }


def test_metadata_matches_http(server, stub):
    http_metadata = server.client.get("/v2/models/secret").json()
    request = pb.ModelMetadataRequest(name="secret", version=http_metadata["versions"][0])
    assert stub.ModelMetadata(request) == pb.ModelMetadataResponse(**http_metadata)


def test_typed_and_raw_contents_match_python_predictions(server, wine_file, mixed_file):
    model, rows = knnserve.load(wine_file), np.tile(WINE_ROWS, (28, 1))
    outputs = ["predict_proba", "neighbor_distances"]
    raw_outputs = call_model_infer(
        server, "open", [build_matrix_input(rows)], outputs, raw_input_contents=[rows.tobytes()]
    )
    typed_outputs = call_model_infer(
        server,
        "open",
        [build_matrix_input(rows, contents={"fp64_contents": rows.ravel()})],
        outputs,
    )
    for probabilities, distances in raw_outputs, typed_outputs:
        assert np.array_equal(probabilities, model.predict_proba(rows))
        assert np.array_equal(distances, model.kneighbors(rows)[0])
    float32_input = build_matrix_input(
        WINE_ROWS[7:8], "FP32", contents={"fp32_contents": WINE_ROWS[7]}
    )
    assert call_model_infer(server, "open", [float32_input])[0].tolist() == [[0]]
    assert call_model_infer(server, "open", [build_matrix_input(WINE_ROWS[:0])])[0].shape == (0, 1)

    frame = make_mixed_table(50, seed=4)
    (predictions,) = call_model_infer(
        server, "secret", build_typed_inputs(frame.to_dict("records"))
    )
    assert predictions.ravel().tolist() == knnserve.load(mixed_file).predict(frame).tolist()


EMPTY_INPUT = build_matrix_input(WINE_ROWS[:1])
TYPED_INPUT = EMPTY_INPUT | {"contents": {"fp64_contents": WINE_ROWS[0]}}


@pytest.mark.parametrize(
    ("message", "expected_text"),
    [
        ({}, "inputs: List should have at least 1 item"),
        ({"inputs": [EMPTY_INPUT]}, "expected 13 elements for its shape, found 0"),
        ({"inputs": [EMPTY_INPUT], "raw_input_contents": [b"1"]}, "expected 104 bytes"),
        ({"inputs": [EMPTY_INPUT], "raw_input_contents": [b"", b""]}, "for all 1 inputs"),
        (
            {"inputs": [TYPED_INPUT], "raw_input_contents": [WINE_ROWS[0].tobytes()]},
            "or the contents field",
        ),
        (
            {"inputs": [TYPED_INPUT | {"datatype": "FP32"}]},
            "FP32 in fp32_contents, found fp64_contents",
        ),
        ({"inputs": [TYPED_INPUT | {"datatype": "REAL"}]}, "inputs.0.datatype"),
        ({"inputs": [TYPED_INPUT | {"shape": [-1, 13]}]}, "inputs.0.shape"),
        ({"inputs": [TYPED_INPUT | {"shape": [1, 1, 13]}]}, "inputs.0.shape"),
        ({"inputs": [TYPED_INPUT, TYPED_INPUT]}, "the duplicate name"),
        ({"inputs": [TYPED_INPUT], "outputs": [{"name": "guess"}]}, "expected outputs among"),
        ({"inputs": build_typed_inputs([WINE_SAMPLE | {"ash": 26.1}])}, 'row 0, feature "ash"'),
        (
            {"inputs": build_typed_inputs([dict.fromkeys(WINE_SAMPLE, "梨" * 99)] * 30)},
            "expected a number",
        ),
        ({"inputs": build_typed_inputs([{"梨" * 40 + str(n): 1 for n in range(30)}])}, "梨梨"),
        (
            {
                "inputs": [
                    EMPTY_INPUT | {"datatype": "BYTES", "contents": {"bytes_contents": [b"\xff"]}}
                ]
            },
            "UTF",
        ),
    ],
)
def test_invalid_request_returns_invalid_argument(stub, message, expected_text):
    code, details = capture_rpc_error(
        stub.ModelInfer, pb.ModelInferRequest(model_name="open", **message)
    )
    assert code == StatusCode.INVALID_ARGUMENT and expected_text in details


def test_limits_are_enforced_and_calls_are_counted(server, stub):
    for count in 5_001, 10_000:
        rows = np.zeros((count, 13))
        message = build_infer_request(
            "open", [build_matrix_input(rows)], raw_input_contents=[rows.tobytes()]
        )
        assert capture_rpc_error(stub.ModelInfer, message)[0] == StatusCode.RESOURCE_EXHAUSTED
    valid_request = build_infer_request("open", [TYPED_INPUT], id="mine")
    stop_event = Event()
    assert stub.ModelInfer(valid_request).id == "mine"
    padded_request = build_infer_request("open", [TYPED_INPUT], id="a" * 9_999)
    gzip = {"compression": grpc.Compression.Gzip}
    assert capture_rpc_error(stub.ModelInfer, padded_request, **gzip)[0] == StatusCode.UNIMPLEMENTED
    with grpc.insecure_channel(server.grpc_address, CHANNEL_OPTIONS) as channel:
        assert (
            capture_rpc_error(channel.unary_unary(INFER_METHOD), b"\xff")[0]
            == StatusCode.INVALID_ARGUMENT
        )
        code, details = capture_rpc_error(
            channel.stream_unary(INFER_METHOD), iter(stop_event.wait, True)
        )
        stop_event.set()
    assert code == StatusCode.DEADLINE_EXCEEDED and "timed out" in details
    metrics = server.client.get("/metrics").text
    for name, status, count in ("open", 413, 1), ("", 413, 1), ("open", 503, 0):
        labels = f'model="{name}",route="{INFER_METHOD}",status="{status}"'
        assert f"requests_total{{{labels}}} {count}.0" in metrics
    wait_until(
        lambda: f'"client":"127.0.0.1","method":"POST","route":"{INFER_METHOD}"' in server.log
    )


@pytest.mark.parametrize(
    ("call_count", "row_count", "channel_count"), [(1_500, 1, 1), (200, 1_000, 1), (3_000, 1, 50)]
)
def test_concurrent_calls_are_queued_and_counted(wine_file, call_count, row_count, channel_count):
    rows = np.resize(WINE_ROWS, (row_count, WINE_ROWS.shape[1]))
    message = build_infer_request(
        "wine", [build_matrix_input(rows)], raw_input_contents=[rows.tobytes()]
    )
    with start_server(wine_file, "--grpc-port", 0) as server, ExitStack() as stack:
        stubs = cycle([stack.enter_context(open_grpc_stub(server)) for _ in range(channel_count)])
        calls = [next(stubs).ModelInfer.future(message) for _ in range(call_count)]
        assert {call.code() for call in calls} == {StatusCode.OK}
        metrics = server.client.get("/metrics").text
    assert (
        f'requests_total{{model="wine",route="{INFER_METHOD}",status="200"}} {call_count}.0'
        in metrics
    )


def test_private_model_is_indistinguishable_from_absent_for_remote_client(stub):
    assert (
        stub.ModelInfer(
            build_infer_request("open", [TYPED_INPUT]), metadata=PROXY_METADATA
        ).model_name
        == "open"
    )
    for call, build_message in [
        (
            stub.ModelInfer,
            lambda name: build_infer_request(name, build_typed_inputs([MIXED_SAMPLE])),
        ),
        (stub.ModelReady, lambda name: pb.ModelReadyRequest(name=name)),
        (stub.ModelMetadata, lambda name: pb.ModelMetadataRequest(name=name)),
    ]:
        assert call(build_message("secret"))
        for name in "secret", "absent", "":
            assert capture_rpc_error(call, build_message(name), metadata=PROXY_METADATA) == (
                StatusCode.NOT_FOUND,
                f'expected the model name "open", found "{name}"',
            )
    outdated_request = build_infer_request("open", [TYPED_INPUT], model_version="1")
    assert capture_rpc_error(stub.ModelInfer, outdated_request)[0] == StatusCode.NOT_FOUND


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="requires root on Linux")
def test_other_local_user_cannot_access_private_model(server):
    program = f"""
import os, grpc
channel = grpc.insecure_channel({server.grpc_address!r}, {CHANNEL_OPTIONS})
os.setuid(65534)
ready = channel.unary_unary("/inference.GRPCInferenceService/ModelReady")
for name in b"open", b"secret":
    print(ready.future(bytes([10, len(name)]) + name).code().name)
"""
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"OK", b"NOT_FOUND"]


def test_workers_authenticate_reload_and_drain(wine_file, mixed_file, tmp_path):
    file = Path(shutil.copy(mixed_file, tmp_path / "a.joblib"))
    env = {"KNNSERVE_API_KEY": "sesame", "KNNSERVE_DRAIN_SECONDS": 5}
    with start_server(tmp_path, "--grpc-port", 0, "--workers", 2, "--watch", env=env) as server:
        port = int(server.grpc_address.rpartition(":")[2])

        def get_listener_pids():
            sockets = [
                connection
                for connection in psutil.net_connections()
                if connection.status == "LISTEN"
            ]
            return {connection.pid for connection in sockets if connection.laddr.port == port}

        wait_until(lambda: len(get_listener_pids()) == 2)
        port_conflict = run_cli("serve", wine_file, "--port", 0, "--grpc-port", port)
        assert port_conflict.returncode and "--grpc-port" in port_conflict.stderr
        with open_grpc_stub(server) as stub, ThreadPoolExecutor(4) as pool:
            assert stub.ServerLive(pb.ServerLiveRequest()).live
            for invalid_metadata in [], [("authorization", "Bearer open")]:
                code, _ = capture_rpc_error(
                    stub.ServerMetadata, pb.ServerMetadataRequest(), metadata=invalid_metadata
                )
                assert code == StatusCode.UNAUTHENTICATED
            assert stub.ModelInfer(
                build_infer_request("a", build_typed_inputs([MIXED_SAMPLE])), metadata=AUTH_METADATA
            ).outputs
            with write_atomically(file) as temporary_path:
                shutil.copy(wine_file, temporary_path)
            request = build_infer_request("a", [TYPED_INPUT])
            version = knnserve.load(wine_file).card["version"]
            wait_until(
                lambda: not stub.ModelInfer.future(request, metadata=AUTH_METADATA).exception()
            )
            assert stub.ModelInfer(request, metadata=AUTH_METADATA).model_version == version

            def call_until_error():
                while not (
                    call := stub.ModelInfer.future(request, metadata=AUTH_METADATA)
                ).exception():
                    assert decode_output_arrays(call.result())[0].tolist() == [[0]]
                return call.code()

            futures = [pool.submit(call_until_error) for _ in range(4)]
            server.process.terminate()
            wait_until(lambda: not stub.ServerReady(pb.ServerReadyRequest()).ready)
            assert stub.ModelInfer(request, metadata=AUTH_METADATA).outputs
            assert {future.result() for future in futures} == {StatusCode.UNAVAILABLE}
        assert server.process.wait(60) == 0


def test_grpc_is_imported_lazily_and_missing_extra_is_reported(wine_file):
    program = f"""
import sys
sys.modules["grpc"] = None
from knnserve_app.application import create_app
from knnserve_app.cli.main import main
from knnserve_app.server.settings import Settings
create_app(Settings(model={str(wine_file)!r}))
assert "google.protobuf" not in sys.modules
sys.argv[1:] = "serve", "--port=0", "--grpc-port=0"
main()
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=build_environment()
    )
    assert result.returncode and "Traceback" not in result.stderr
    assert "'knnserve[grpc]'" in result.stderr
