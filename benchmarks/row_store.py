"""The latency and throughput of `/rows`, and the cost of a row store to predictions.

python -m benchmarks.row_store [latency] [writes] [predictions] [--large-row-count N]
"""

import argparse
import http.client
import json
import os
import sqlite3
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

import knnserve
from benchmarks.measurement import make_timer, measure_medians, print_header, print_row
from benchmarks.servers import (
    KNNSERVE_EXECUTABLE,
    RequestSet,
    ServerProcess,
    build_knnserve_command,
    start_server,
)
from benchmarks.training import make_classification_table

WRITE_KEY = "benchmark"
WRITE_HEADERS = {"Authorization": f"Bearer {WRITE_KEY}"}
STORED_ROW_COUNT = 10_000
QUERY_COUNT = 1_000
CONNECTION_COUNT = 32
TIMED_WRITE_COUNT = 200


@dataclass
class Scenario:
    """A model file, labelled rows that it lacks, and requests for other unseen samples."""

    model_path: Path
    new_rows: list[dict]
    queries: RequestSet


def _build_scenario(directory: Path, row_count: int) -> Scenario:
    frame = make_classification_table(row_count + STORED_ROW_COUNT + QUERY_COUNT, 13)
    model_path = directory / f"rows-{row_count}.joblib"
    trained = knnserve.train(frame[:row_count], "y", search="quick", tolerate="limits")
    trained.save(model_path)
    rows = frame[row_count:].to_dict("records")
    queries = RequestSet("/predict", [json.dumps(row).encode() for row in rows[:QUERY_COUNT]])
    return Scenario(model_path, rows[QUERY_COUNT:], queries)


@contextmanager
def _serve_model(scenario: Scenario, *options: str, has_store: bool) -> Iterator[ServerProcess]:
    build_command = build_knnserve_command(scenario.model_path)
    with tempfile.TemporaryDirectory(dir=scenario.model_path.parent) as directory:
        if has_store:
            options += "--row-store=rows.db", "--max-stored-rows=1000000"
        with start_server(
            lambda port: [*build_command(port), *options], scenario.queries, Path(directory)
        ) as server:
            yield server


def _post_json(connection: http.client.HTTPConnection, path: str, payload: object) -> dict:
    connection.request("POST", path, json.dumps(payload).encode(), WRITE_HEADERS)
    response = connection.getresponse()
    body = response.read()
    if response.status != 200:
        raise RuntimeError(f"{path} returned status {response.status}: {body!r}")
    return json.loads(body)


def _wait_for_row(connection: http.client.HTTPConnection, row: dict) -> None:
    """Return once `row` is its own nearest neighbour, and so takes part in the prediction."""
    while _post_json(connection, "/neighbors?k=1", row)["neighbors"][0]["distance"] > 1e-6:
        time.sleep(0.01)


def _connect(server: ServerProcess) -> closing[http.client.HTTPConnection]:
    # httpx would add about 1 ms to each request.
    return closing(http.client.HTTPConnection(server.url.removeprefix("http://")))


def _measure_latencies(scenario: Scenario, add_count: int) -> tuple[float, float]:
    """Return the median seconds from a write to a changed prediction, by `/rows` and by `add`."""
    rows_seconds, add_seconds = [], []
    with _serve_model(scenario, has_store=True) as server, _connect(server) as connection:
        for row in scenario.new_rows[:TIMED_WRITE_COUNT]:
            start_time = time.perf_counter()
            _post_json(connection, "/rows", row)
            _wait_for_row(connection, row)
            rows_seconds.append(time.perf_counter() - start_time)
    table_path = scenario.model_path.with_suffix(".csv")
    with _serve_model(scenario, "--watch", has_store=False) as server:
        for row in scenario.new_rows[:add_count]:
            pd.DataFrame([row]).to_csv(table_path, index=False)
            start_time = time.perf_counter()
            command = [KNNSERVE_EXECUTABLE, "add", scenario.model_path, table_path]
            subprocess.run(command, check=True, capture_output=True)
            with _connect(server) as connection:
                _wait_for_row(connection, row)
            add_seconds.append(time.perf_counter() - start_time)
    return statistics.median(rows_seconds), statistics.median(add_seconds)


def _benchmark_latency(directory: Path, large_row_count: int) -> None:
    print_header("Write to changed prediction", "`/rows`, ms", "`add` and `--watch`, ms", "Ratio")
    for row_count, add_count in (10_000, 3), (large_row_count, 1):
        scenario = _build_scenario(directory, row_count)
        rows_seconds, add_seconds = _measure_latencies(scenario, add_count)
        cells = rows_seconds * 1000, add_seconds * 1000, add_seconds / rows_seconds
        print_row(f"{row_count:,} rows", *cells)


def _measure_rate(server: ServerProcess, requests: RequestSet, connection_count: int) -> float:
    return server.run_load_test(requests, connection_count, duration_seconds=1)["rate"]


def _benchmark_writes(directory: Path) -> None:
    scenario = _build_scenario(directory, 10_000)
    bodies = [json.dumps(row).encode() for row in scenario.new_rows]
    writes = replace(scenario.queries, path="/rows", bodies=bodies, headers=WRITE_HEADERS)
    with (
        closing(sqlite3.connect(directory / "bare.db", isolation_level=None)) as database,
        _serve_model(scenario, has_store=True) as server,
    ):
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE rows (sample)"
        )
        time_commit = make_timer(
            partial(database.execute, "INSERT INTO rows VALUES (?)", bodies[:1]), 1
        )
        rates = measure_medians(
            {
                "Bare SQLite commits": lambda: 1 / time_commit(),
                **{
                    f"`/rows`, connections: {count}": partial(_measure_rate, server, writes, count)
                    for count in (1, CONNECTION_COUNT)
                },
            }
        )
    _print_rates("Durable single-row writes", rates)


def _benchmark_predictions(directory: Path) -> None:
    scenario = _build_scenario(directory, 100_000)
    names = "No row store", "An idle, empty store", f"{STORED_ROW_COUNT:,} stored rows"
    with ExitStack() as stack:
        servers = [
            stack.enter_context(_serve_model(scenario, has_store=has_store))
            for has_store in (False, True, True)
        ]
        with _connect(servers[-1]) as connection:
            for start in range(0, STORED_ROW_COUNT, 100):
                _post_json(connection, "/rows?force=true", scenario.new_rows[start : start + 100])
        rates = measure_medians(
            {
                name: partial(_measure_rate, server, scenario.queries, CONNECTION_COUNT)
                for name, server in zip(names, servers, strict=True)
            },
            round_count=9,
        )
    _print_rates("Predictions on 100,000 rows", rates)


def _print_rates(title: str, rates: dict[str, float]) -> None:
    print_header(title, "Per second", "Relative")
    for name, rate in rates.items():
        print_row(name, rate, f"{rate / next(iter(rates.values())):.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["latency", "writes", "predictions"])
    parser.add_argument("--large-row-count", type=int, default=1_000_000)
    arguments = parser.parse_args()
    benchmarks = {
        "latency": partial(_benchmark_latency, large_row_count=arguments.large_row_count),
        "writes": _benchmark_writes,
        "predictions": _benchmark_predictions,
    }
    os.environ["KNNSERVE_WRITE_KEY"] = WRITE_KEY
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as directory:
            benchmarks[name](Path(directory))


if __name__ == "__main__":
    main()
