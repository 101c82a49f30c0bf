"""The time per row of every interface on several kinds of dataset, to reveal slow combinations."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import pandas as pd
from open_inference.grpc.protocol import ModelInferRequest

import knnserve
from benchmarks import request_bodies
from benchmarks.measurement import make_timer, print_header, print_row
from benchmarks.servers import (
    KNNSERVE_EXECUTABLE,
    build_knnserve_command,
    find_free_port,
    start_server,
)

BATCH_SIZE = 1000
#: A request for more samples can exceed the cost limit of a wide model.
EXPLAINED_ROW_COUNT = 1
FILE_ROW_COUNT = 100_000
_NEURAL_OPTIONS = {"space": "neural"}
_QUICK_OPTIONS = {"search": "quick"}

#: Functions to time, by interface. For `_parse_row_count`, a key ends with its rows per call.
Calls = dict[str, Callable[[], object]]


def _generate_datasets() -> Iterator[tuple[str, pd.DataFrame, dict[str, str]]]:
    """Yield the title, the rows and the training options of each synthetic dataset."""
    rng = np.random.default_rng(7)

    def make_numeric_features(row_count: int, feature_count: int) -> pd.DataFrame:
        signal = rng.normal(size=(row_count, 6)) @ rng.normal(size=(6, feature_count))
        return pd.DataFrame(signal + rng.normal(size=signal.shape)).round(3).add_prefix("n")

    def make_categorical_features(
        row_count: int, feature_count: int, category_count: int
    ) -> pd.DataFrame:
        categories = np.array([f"kind {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"])
        codes = rng.integers(category_count, size=(row_count, feature_count))
        return pd.DataFrame(categories[codes]).add_prefix("c")

    def add_class_labels(frame: pd.DataFrame, class_count: int = 4) -> pd.DataFrame:
        return frame.assign(y=pd.qcut(frame.n0 + frame.n1, class_count, labels=False))

    yield (
        "20,000 x 16, neural",
        add_class_labels(make_numeric_features(20_000, 16)),
        _NEURAL_OPTIONS,
    )

    mixed = make_numeric_features(5000, 8).join(make_categorical_features(5000, 5, 8))
    offsets = pd.to_timedelta(rng.integers(1000, size=5000), unit="D")
    mixed["day"] = (pd.Timestamp("2022-01-01") + offsets).strftime("%Y-%m-%d")
    mixed["y"] = mixed.n0 * mixed.n1 + (offsets.days % 7) + (mixed.c0 > "kind c")
    mixed[["n2", "n3"]] = mixed[["n2", "n3"]].mask(rng.random((5000, 2)) < 0.2)
    yield (
        "5,000 x 14, neural regression, categories, missing values, a date",
        mixed,
        _NEURAL_OPTIONS,
    )

    categorical = make_categorical_features(8000, 20, 5)
    categorical["y"] = categorical.c0 > categorical.c1
    yield "8,000 x 20, all categories", categorical, _QUICK_OPTIONS

    grid = (make_numeric_features(100_000, 4) / 2).round()
    grid["y"] = grid.n0 > rng.normal(size=len(grid))
    yield "100,000 x 4, many ties", grid, _QUICK_OPTIONS

    wide = add_class_labels(make_numeric_features(5000, 200), 26)
    yield "5,000 x 200, 26 classes", wide, _QUICK_OPTIONS


def _time_repeated_calls(calls: Calls) -> dict[str, float]:
    """Return the mean seconds of each call over 0.1 s, after one warm-up call."""
    durations = {}
    for interface, call in calls.items():
        call()
        durations[interface] = make_timer(call, 0.1)()
    return durations


def _time_single_calls(calls: Calls) -> dict[str, float]:
    return {interface: make_timer(call, 0)() for interface, call in calls.items()}


def _parse_row_count(interface: str) -> int:
    """Return the number at the end of a name such as "JSON, 1,000"."""
    return int(interface.split()[-1].replace(",", ""))


def _serialize_grpc_request(model_name: str, batch: pd.DataFrame) -> bytes:
    request = ModelInferRequest(model_name=model_name)
    for column_name, column in batch.items():
        is_numeric = column.dtype.kind == "f"
        datatype = "FP64" if is_numeric else "BYTES"
        tensor = request.inputs.add(name=column_name, datatype=datatype, shape=[len(batch)])
        if is_numeric:
            tensor.contents.fp64_contents.extend(column)
        else:
            tensor.contents.bytes_contents.extend(map(str.encode, column))
    return request.SerializeToString()


def _time_server_interfaces(
    model_path: Path, model_name: str, batch: pd.DataFrame, where: str
) -> dict[str, float]:
    """Serve the model, and return the seconds per request of each network interface."""
    samples = request_bodies.to_records(batch)
    single_requests = {
        "JSON, 1": request_bodies.build_json_requests("/predict", samples),
        "CSV, 1": request_bodies.build_csv_requests(
            "/predict", [batch[index : index + 1] for index in range(50)]
        ),
    }
    partly_invalid_samples = [
        sample | {batch.columns[0]: []} if index % 10 == 0 else sample
        for index, sample in enumerate(samples)
    ]
    batch_requests = {
        "JSON, 1,000": request_bodies.build_json_requests("/predict", [samples]),
        "?errors=each, 10% invalid, 1,000": request_bodies.build_json_requests(
            "/predict?errors=each", [partly_invalid_samples]
        ),
        "CSV, 1,000": request_bodies.build_csv_requests("/predict", [batch]),
        "/v2 binary, 1,000": request_bodies.build_tensor_requests(model_name, [batch], binary=True),
        "/invocations, 1,000": request_bodies.build_json_requests(
            "/invocations", [{"dataframe_records": samples}]
        ),
        "V1, 1,000": request_bodies.build_json_requests(
            f"/v1/models/{model_name}:predict", [{"instances": samples}]
        ),
        "/neighbors?k=5, 1,000": request_bodies.build_json_requests("/neighbors?k=5", [samples]),
        "The same with a filter, 1,000": request_bodies.build_json_requests(
            f"/neighbors?k=5&where={where}", [samples]
        ),
        f"/explain, {EXPLAINED_ROW_COUNT}": request_bodies.build_json_requests(
            "/explain", [samples[:EXPLAINED_ROW_COUNT]]
        ),
    }
    grpc_port = find_free_port()

    def build_command(http_port: int) -> list[str]:
        return [*build_knnserve_command(model_path)(http_port), f"--grpc-port={grpc_port}"]

    with (
        start_server(build_command, single_requests["CSV, 1"], model_path.parent) as server,
        knnserve.Client(server.url) as client,
        grpc.insecure_channel(f"127.0.0.1:{grpc_port}") as channel,
    ):
        durations = {
            interface: 1 / server.run_load_test(requests, 2, duration_seconds=1)["rate"]
            for interface, requests in single_requests.items()
        }
        calls: Calls = {
            interface: partial(server.post, requests)
            for interface, requests in batch_requests.items()
        }
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        grpc_request = _serialize_grpc_request(model_name, batch)
        calls["gRPC, 1,000"] = partial(infer, grpc_request, wait_for_ready=True)
        calls["Client, DataFrame, 1"] = partial(client.predict, batch[:1])
        calls["Client, DataFrame, 1,000"] = partial(client.predict, batch)
        return durations | _time_repeated_calls(calls)


def _benchmark_dataset(
    frame: pd.DataFrame, train_options: dict[str, Any], directory: Path
) -> dict[str, float]:
    """Train a model, and return its K and the microseconds per row of each interface."""
    trained = knnserve.train(frame, target="y", all_rows=False, **train_options)
    model_path = directory / "model.joblib"
    trained.save(model_path)
    model = trained.model
    test = frame.drop(index=model.state.row_numbers)
    test = test[model.predict_table(test).error.isna()]
    labeled_batch = test.sample(BATCH_SIZE, replace=True, random_state=0)
    batch = labeled_batch.drop(columns="y")
    filter_column = frame.columns[0]
    if batch[filter_column].dtype.kind == "f":
        where = f"{filter_column}>=0"
    else:
        where = f"{filter_column}={batch[filter_column].iloc[0]}"
    durations = _time_server_interfaces(model_path, trained.card["name"], batch, where)
    durations |= _time_repeated_calls(
        {
            "Python, dict, 1": partial(model.predict, request_bodies.to_records(batch[:1])),
            "Python, DataFrame, 1": partial(model.predict, batch[:1]),
            "Pipeline, 1": partial(trained.pipeline.predict, batch[:1]),
            "Python, DataFrame, 1,000": partial(model.predict, batch),
            "Pipeline, 1,000": partial(trained.pipeline.predict, batch),
        }
    )
    header_line, _, data_lines = batch.to_csv(index=False).partition("\n")
    input_path = directory / "input.csv"
    input_path.write_text(f"{header_line}\n{data_lines * (FILE_ROW_COUNT // BATCH_SIZE)}")
    command = [
        KNNSERVE_EXECUTABLE,
        "predict",
        model_path,
        input_path,
        "-o",
        directory / "output.csv",
    ]
    run_command = partial(subprocess.run, check=True, capture_output=True)
    durations |= _time_single_calls(
        {
            "Command, 100,000": partial(run_command, command),
            "The same with --neighbors 5, 100,000": partial(
                run_command, [*command, "--neighbors=5"]
            ),
            "add, 1,000": partial(knnserve.add, model, labeled_batch, force=True),
        }
    )
    microseconds_per_row = {
        interface: 1e6 * duration / _parse_row_count(interface)
        for interface, duration in durations.items()
    }
    return {"K": model.k} | microseconds_per_row


def _benchmark_estimator_and_audit(frame: pd.DataFrame) -> None:
    """Time the interfaces that learn an embedding, which are too slow to run on every dataset."""
    features = frame.drop(columns="y")
    estimator = knnserve.KNNClassifier()
    calls: Calls = {
        "KNNClassifier.fit": partial(estimator.fit, features, frame.y),
        "KNNClassifier.predict": partial(estimator.predict, features),
        "audit": partial(knnserve.audit, frame, target="y"),
    }
    print_header(f"{len(frame):,} x {features.shape[1]}", "Seconds")
    for interface, duration in _time_single_calls(calls).items():
        print_row(interface, duration)


def main(directory: Path) -> None:
    datasets = list(_generate_datasets())
    results = {
        title: _benchmark_dataset(frame, options, directory) for title, frame, options in datasets
    }
    first_title, first_frame, _ = datasets[0]
    print_header("µs per row", *results)
    for interface in results[first_title]:
        print_row(interface, *(result[interface] for result in results.values()))
    _benchmark_estimator_and_audit(first_frame[:2000])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
