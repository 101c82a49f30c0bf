"""The drift window across workers, worker failures, model swaps and row changes."""

import random
import shutil

import numpy as np
import pytest

from knnserve import load
from knnserve.drift.reference import DriftReference
from knnserve_app.server.monitoring.drift_monitor import DriftMonitor
from knnserve_app.server.monitoring.scored_samples import MAX_EXACT_ROW_COUNT
from tests.app.server.workers import suspend_worker, wait_for_two_workers
from tests.rows_support import parse_response, start_row_server
from tests.support import MIXED_SAMPLE, WINE_SAMPLE, start_server, wait_until

#: Each request then has its own connection, which any worker may accept.
CLOSE_HEADERS = {"Connection": "close"}


def fetch_report(server):
    return parse_response(server.client.get("/drift", headers=CLOSE_HEADERS))


def post_samples(server, sample, sample_count):
    parse_response(
        server.client.post("/predict", json=[sample] * sample_count, headers=CLOSE_HEADERS)
    )


def call_on_each_worker(workers, function):
    """Return the results of calling `function` while only one of two `workers` is running."""
    results = []
    for other_worker in reversed(workers):
        with suspend_worker(other_worker):
            results.append(function())

    return results


def wait_for_report(server, **expected):
    """Wait until both workers report the `expected` keys."""

    def is_expected():
        return expected.items() <= fetch_report(server).items()

    workers = wait_for_two_workers(server.process)
    wait_until(lambda: all(call_on_each_worker(workers, is_expected)))


def test_workers_share_a_window_until_the_model_is_swapped(wine_file, mixed_file, tmp_path):
    path = shutil.copy(wine_file, tmp_path / "model.joblib")
    wine_version, mixed_version = (load(file).card["version"] for file in (wine_file, mixed_file))
    with start_server(path, "--workers", 2, "--watch") as server:
        server.client.get("/health/live", headers=CLOSE_HEADERS)
        workers = wait_for_two_workers(server.process)
        call_on_each_worker(workers, lambda: post_samples(server, WINE_SAMPLE, 7))
        wait_for_report(server, rows=14)

        workers[0].kill()
        workers = wait_for_two_workers(server.process, excluding=workers[:1])
        call_on_each_worker(workers, lambda: post_samples(server, WINE_SAMPLE, 50))
        wait_for_report(server, rows=114)

        shutil.copy(mixed_file, path)
        wait_for_report(server, model_version=mixed_version, rows=0)
        post_samples(server, MIXED_SAMPLE, 3)
        wait_for_report(server, rows=3)
        shutil.copy(wine_file, path)
        wait_for_report(server, model_version=wine_version, rows=0)


def test_row_changes_keep_the_window(mixed_file, tmp_path):
    with start_row_server(mixed_file, tmp_path / "rows.db") as server:
        label = parse_response(server.client.post("/predict", json=MIXED_SAMPLE))["label"]
        # The new class sorts first, so every other class gets a new index.
        new_sample = MIXED_SAMPLE | {"model_config": 9.5, "酸度": -1.5, "schema": "west"}
        rows = [new_sample | {"id": f"new{index}", "kind": "apple"} for index in range(100)]
        parse_response(server.client.post("/rows?force=true", json=rows))
        results = parse_response(server.client.post("/predict", json=[MIXED_SAMPLE, new_sample]))
        assert [result["label"] for result in results] == [label, "apple"]

        report = fetch_report(server)
        assert report["rows"] == 3
        histogram = report["predictions"]["histogram"]
        assert histogram["current"][histogram["labels"].index(label)] == pytest.approx(2 / 3)
        unknown_counts = {feature["name"]: feature["unknown"] for feature in report["features"]}
        assert unknown_counts["schema"] == 1


def test_heavy_traffic_is_subsampled_without_bias(wine_file):
    model = load(wine_file)
    monitor = DriftMonitor(model, "wine", 3600, None)
    monitor.build_reference()
    random.seed(0)
    # The order is periodic: every eighth row lacks the first feature.
    values = model.state.reference_values[np.arange(1001) % model.row_count]
    summary = model.predict_batch(values).summary
    values[::8, 0] = np.nan
    batch_count = 20 * MAX_EXACT_ROW_COUNT // len(values)
    for _ in range(batch_count):
        monitor.record_batch(model, values, summary)
    report = monitor.build_report()
    assert report["rows"] == report["predicted_rows"] == batch_count * len(values)
    assert report["features"][0]["missing"] / report["rows"] == pytest.approx(1 / 8, abs=0.05)
    assert sum(feature["drifted"] for feature in report["features"]) == 1


def test_failed_reference_does_not_fail_scoring(wine_file, monkeypatch, caplog):
    def raise_memory_error(model):
        raise MemoryError

    monkeypatch.setattr(DriftReference, "from_model", raise_memory_error)
    model = load(wine_file)
    monitor, values = DriftMonitor(model, "wine", 60, None), model.state.reference_values
    for _ in range(2):
        monitor.record_batch(model, values, model.predict_batch(values).summary)
        assert monitor.build_report() is None
    assert caplog.text.count("drift monitoring is disabled for wine") == 1
