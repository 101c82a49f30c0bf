"""Serving speed for text and vector features, against fastText, faiss and scikit-learn.

    python -m benchmarks.wide_serving TEXT_DIRECTORY VECTOR_DIRECTORY

TEXT_DIRECTORY has NAME.csv and NAME_test.csv, with a text column and then a label column.
VECTOR_DIRECTORY has the embeddings of their rows in NAME.npy and NAME_test.npy.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

import knnserve
from benchmarks.environments import ensure_peer_python
from benchmarks.measurement import measure_medians, print_header, print_row
from benchmarks.request_bodies import build_json_requests
from benchmarks.servers import (
    AVAILABLE_CORES,
    CommandFactory,
    RequestSet,
    ServerProcess,
    build_knnserve_command,
    start_server,
)

_REQUEST_COUNT = 500
_CONNECTION_COUNT = 32


def _read_split(arguments: argparse.Namespace, suffix: str) -> pd.DataFrame:
    """Return the columns text, label and embedding of the training or test split."""
    name = arguments.table + suffix
    frame = pd.read_csv(arguments.text_directory / f"{name}.csv", keep_default_na=False)
    vectors = np.load(arguments.vector_directory / f"{name}.npy").astype(np.float32)
    return frame.set_axis(["text", "label"], axis=1).assign(embedding=list(vectors))


def _ensure_model(train: pd.DataFrame, feature_name: str, directory: Path) -> Path:
    """Return the path of a default model of one feature, training it if the file is absent."""
    path = directory / f"{feature_name}.joblib"
    if not path.exists():
        knnserve.train(train[[feature_name, "label"]], "label").save(path)
    return path


def _build_peer_command(python: str, *application: str) -> CommandFactory:
    options = [f"--app-dir={Path(__file__).with_name('peers').resolve()}", "--host=127.0.0.1"]
    options += ["--no-access-log", "--no-proxy-headers"]
    return lambda port: [python, "-m", "uvicorn", *application, *options, f"--port={port}"]


def _measure_load(server: ServerProcess, requests: RequestSet) -> tuple[float, float]:
    """Return the requests per second, and the server's CPU microseconds per request."""
    start_seconds = sum(server.process.cpu_times()[:2])
    rate = server.run_load_test(requests, _CONNECTION_COUNT, duration_seconds=1)["rate"]
    return rate, 1e6 * (sum(server.process.cpu_times()[:2]) - start_seconds) / rate


def _compare_servers(
    title: str, commands: Mapping[str, CommandFactory], samples: pd.DataFrame, directory: Path
) -> None:
    """Print the throughput of each server on `samples`. The first server is knnserve."""
    records = samples.drop(columns="label").map(lambda cell: np.asarray(cell).tolist())
    requests = build_json_requests("/predict", records.to_dict("records"))
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(start_server(command, requests, directory))
            for name, command in commands.items()
        }
        rounds = [
            [_measure_load(server, requests) for server in servers.values()] for _ in range(3)
        ]
        medians = np.median(rounds, axis=0)
        print_header(title, "Accuracy", "Requests/s", "CPU µs/request", "knnserve's ratio")
        for (name, server), (rate, cpu_time) in zip(servers.items(), medians, strict=True):
            responses = [server.post(requests, index).json() for index in range(len(samples))]
            accuracy = (samples["label"] == [entry["prediction"] for entry in responses]).mean()
            print_row(name, f"{accuracy:.1%}", rate, cpu_time, f"{medians[0, 0] / rate:.2f}x")


def _measure_cpu_seconds(function: Callable[[], object]) -> float:
    start_seconds = time.process_time()
    function()
    return time.process_time() - start_seconds


def _compare_batches(model_path: Path, train: pd.DataFrame, test: pd.DataFrame) -> None:
    """Print the texts per CPU second of `Model.predict` and of scikit-learn's pipelines."""
    words = partial(TfidfVectorizer, ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
    vectorizers = {"words and characters": make_union(words(), characters), "words": words()}
    predictors = {"knnserve": partial(knnserve.load(model_path).predict, test[["text"]])}
    for name, vectorizer in vectorizers.items():
        pipeline = make_pipeline(vectorizer, LinearSVC()).fit(train["text"], train["label"])
        predictors[f"TF-IDF of {name} + LinearSVC"] = partial(pipeline.predict, test["text"])
    accuracies = {name: (predict() == test["label"]).mean() for name, predict in predictors.items()}
    seconds = measure_medians(
        {name: partial(_measure_cpu_seconds, predict) for name, predict in predictors.items()}
    )
    print_header(f"A batch of {len(test):,} texts", "Accuracy", "Texts/CPU s", "knnserve's ratio")
    for name, accuracy in accuracies.items():
        ratio = seconds[name] / seconds["knnserve"]
        print_row(name, f"{accuracy:.1%}", len(test) / seconds[name], f"{ratio:.2f}x")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_directory", type=Path)
    parser.add_argument("vector_directory", type=Path)
    parser.add_argument("--table", default="banking77")
    parser.add_argument("--only", choices=["vector", "text", "batch"], help="run one comparison")
    parser.add_argument("--peer-python", help="an interpreter with FastAPI, faiss and fastText")
    parser.add_argument("--work-directory", type=Path, help="keep the models here, and reuse them")
    return parser.parse_args()


def _run_comparisons(arguments: argparse.Namespace, directory: Path) -> None:
    python = arguments.peer_python or ensure_peer_python("wide_services")
    train, test = _read_split(arguments, ""), _read_split(arguments, "_test")
    train[["text", "label"]].to_csv(directory / "train.csv", index=False)
    np.save(directory / "train.npy", np.stack(train["embedding"]))
    samples = test.sample(_REQUEST_COUNT, random_state=0)
    if arguments.only in (None, "vector"):
        build_faiss_command = partial(_build_peer_command, python, "--factory")
        commands = {
            "knnserve": build_knnserve_command(_ensure_model(train, "embedding", directory)),
            "FastAPI + faiss, exact": build_faiss_command("faiss_service:create_exact_app"),
            "FastAPI + faiss, HNSW": build_faiss_command("faiss_service:create_approximate_app"),
        }
        _compare_servers("One vector", commands, samples[["embedding", "label"]], directory)
    if arguments.only in (None, "text"):
        commands = {
            "knnserve": build_knnserve_command(_ensure_model(train, "text", directory)),
            "FastAPI + fastText": _build_peer_command(python, "fasttext_service:app"),
        }
        _compare_servers("One text", commands, samples[["text", "label"]], directory)
    if arguments.only in (None, "batch"):
        model_path = _ensure_model(train, "text", directory)
        os.sched_setaffinity(0, AVAILABLE_CORES[:1])
        _compare_batches(model_path, train, test)


def main() -> None:
    arguments = _parse_arguments()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (arguments.work_directory or Path(temporary_directory)) / arguments.table
        directory.mkdir(parents=True, exist_ok=True)
        _run_comparisons(arguments, directory.resolve())


if __name__ == "__main__":
    main()
