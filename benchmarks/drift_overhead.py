"""The cost of live drift monitoring: one server with it and one without, in about 80 seconds."""

import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import knnserve
from benchmarks.measurement import print_header, print_row
from benchmarks.request_bodies import (
    build_json_requests,
    build_tensor_requests,
    make_wine_samples,
    to_records,
)
from benchmarks.servers import RequestSet, ServerProcess, build_knnserve_command, start_server

_ROUND_COUNT = 5
_BATCH_SIZE = 1000


class Workload(NamedTuple):
    name: str
    requests: RequestSet
    connection_count: int


def _make_text_table(row_count: int, seed: int) -> pd.DataFrame:
    """Return texts of 10 random words, whose frequencies depend on one of 20 topics."""
    rng = np.random.default_rng(seed)
    topics = rng.integers(20, size=row_count)
    word_ids = (rng.zipf(1.3, (row_count, 10)) + 50 * topics[:, None]) % 1000
    texts = [" ".join(f"word{word_id}" for word_id in row) for row in word_ids]
    return pd.DataFrame({"text": texts, "topic": [f"topic {topic}" for topic in topics]})


def _generate_workloads(name: str, samples: pd.DataFrame) -> Iterator[Workload]:
    records = to_records(samples)
    single_requests = build_json_requests("/predict", records)
    yield Workload(f"{name}: one sample", single_requests, 32)
    yield Workload(f"{name}: 1,000 named samples", build_json_requests("/predict", [records]), 4)
    if name == "wine":
        yield Workload("wine: one sample, one connection", single_requests, 1)
        tensor_requests = build_tensor_requests(name, [samples], binary=True)
        yield Workload("wine: 1,000 rows as a binary tensor", tensor_requests, 4)


def _measure_rate(server: ServerProcess, workload: Workload) -> float:
    return server.run_load_test(workload.requests, workload.connection_count, 1)["rate"]


def _compare_servers(model_path: Path, workloads: list[Workload]) -> None:
    """Print each workload's request rates, and the median ratio of consecutive rounds."""
    build_command = build_knnserve_command(model_path)
    start = partial(
        start_server, readiness_requests=workloads[0].requests, directory=model_path.parent
    )
    with (
        start(lambda port: [*build_command(port), "--drift-window-seconds=0"]) as baseline,
        start(build_command) as monitored,
    ):
        # This waits for the drift reference, so that building it is not timed.
        monitored.client.get(f"{monitored.url}/drift").raise_for_status()
        for workload in workloads:
            rates = [
                (_measure_rate(baseline, workload), _measure_rate(monitored, workload))
                for _ in range(_ROUND_COUNT)
            ]
            ratio = statistics.median(rate / baseline_rate for baseline_rate, rate in rates)
            medians = map(statistics.median, zip(*rates, strict=True))
            print_row(workload.name, *medians, f"{ratio:.3f}")


def main(directory: Path) -> None:
    text_result = knnserve.train(_make_text_table(2000, 0), "topic", text="text", search="quick")
    cases = {
        "wine": (knnserve.train(), make_wine_samples(_BATCH_SIZE)),
        "text": (text_result, _make_text_table(_BATCH_SIZE, 1)[["text"]]),
    }
    print_header("Requests/s", "Without monitoring", "With monitoring", "Ratio")
    for name, (trained, samples) in cases.items():
        trained.save(model_path := directory / f"{name}.joblib")
        _compare_servers(model_path, [*_generate_workloads(name, samples)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
