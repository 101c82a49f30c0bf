"""The prediction log, and its use as training and evaluation data."""

import fcntl
import json
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from threading import Lock
from unittest.mock import ANY

import pandas as pd
import pytest

import knnserve
from knnserve.errors import KnnserveError
from knnserve_app.server.monitoring.log_file import JsonLinesFile
from tests.app.server.prediction_logs import read_log, wait_for_lines
from tests.grpc_support import build_infer_request, build_typed_inputs, open_grpc_stub
from tests.support import (
    MIXED_SAMPLE,
    WINE_SAMPLE,
    make_mixed_table,
    make_regression_table,
    run_cli,
    start_server,
    wait_until,
)

CSV_HEADERS = {"content-type": "text/csv"}


def get_dropped_line_count(server):
    text = server.client.get("/metrics").text
    return float(re.search(r'lost_lines_total\{log="predictions".*\} (.*)', text)[1])


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "log.jsonl"


@pytest.fixture(scope="module")
def server(mixed_file, log_path):
    options = "--prediction-log", log_path, "--grpc-port", 0, "--tolerate", "categories"
    with start_server(mixed_file, *options) as server:
        yield server


def test_line_contains_sample_and_prediction(server, log_path):
    start_time = datetime.now(UTC)
    response = server.client.post(
        "/proba", json=MIXED_SAMPLE, headers={"x-request-id": 'a "%s" id'}
    )
    assert response.headers["x-request-id"] == 'a "%s" id'
    (line,) = wait_for_lines(log_path, 'a "%s" id', 1)
    assert start_time <= datetime.fromisoformat(line.pop("time")) <= datetime.now(UTC)
    assert line == {
        "request_id": 'a "%s" id',
        "index": 0,
        "model": "table",
        "model_version": response.headers["x-model-version"],
        "sample": MIXED_SAMPLE,
        "answer": response.json(),
    }
    assert log_path.stat().st_mode & 0o777 == 0o600


def test_request_id_is_omitted_without_log(mixed_server):
    assert "x-request-id" not in mixed_server.client.post("/predict", json=MIXED_SAMPLE).headers


def test_every_protocol_logs_ids_missing_values_and_unknown_categories(server, log_path):
    logged_samples = [
        MIXED_SAMPLE | {"id": 2**60 + 1},
        MIXED_SAMPLE | {"id": 7, "schema": "west", "gappy": None},
    ]
    samples = [sample | {"kind": "fig"} for sample in logged_samples]
    expected = server.client.post("/predict", json=samples).json()
    frame, typed_inputs = pd.DataFrame(samples), build_typed_inputs(samples)
    tensors = [
        {key: tensor[key] for key in ("name", "datatype", "shape")}
        | {"data": [sample[tensor["name"]] for sample in samples]}
        for tensor in typed_inputs
    ]
    table = {"content": frame.to_csv(index=False), "headers": CSV_HEADERS}
    is_csv_by_request_id = {
        server.client.post(path, **body).headers["x-request-id"]: body is table
        for path, body in [
            ("/predict", {"json": samples}),
            ("/neighbors?k=2", {"json": samples}),
            ("/explain", {"json": samples}),
            ("/predict", table),
            ("/invocations", table),
            ("/invocations", {"content": json.dumps({"dataframe_split": frame.to_dict("split")})}),
            ("/v1/models/table:predict", {"json": {"instances": samples}}),
            ("/v2/models/table/infer", {"json": {"inputs": tensors, "id": "in the body"}}),
        ]
    }
    with open_grpc_stub(server) as stub:
        for metadata in [], [("x-request-id", "in the metadata")]:
            response, call = stub.ModelInfer.with_call(
                build_infer_request("table", typed_inputs), metadata=metadata
            )
            assert dict(call.trailing_metadata())["x-request-id"] == response.id
            is_csv_by_request_id[response.id] = False
    assert (
        len(is_csv_by_request_id) == 10
        and {"in the body", "in the metadata"} < is_csv_by_request_id.keys()
    )
    for request_id, is_csv in is_csv_by_request_id.items():
        lines = wait_for_lines(log_path, request_id, 2)
        assert [line["answer"] for line in lines] == expected
        assert [line["index"] for line in lines] == [0, 1]
        csv_samples = [sample | {"id": str(sample["id"])} for sample in logged_samples]
        assert [line["sample"] for line in lines] == (csv_samples if is_csv else logged_samples)


def test_unknown_category_in_matrix_is_logged_verbatim(server, log_path):
    cells = [str(value) for value in (MIXED_SAMPLE | {"schema": "west"}).values()]
    tensor = {"name": "x", "shape": [1, 6], "datatype": "BYTES", "data": cells}
    body = {"inputs": [tensor], "outputs": [{"name": "predict_proba"}], "id": "matrix"}
    (output,) = server.client.post("/v2/models/table/infer", json=body).json()["outputs"]
    (line,) = wait_for_lines(log_path, "matrix", 1)
    assert line["sample"] == MIXED_SAMPLE | {"schema": "west"}
    assert [*line["answer"]["probabilities"].values()] == output["data"]


def test_date_feature_named_time_round_trips(tmp_path):
    days = pd.date_range("2022-01-01", periods=400)
    frame = make_regression_table(400).assign(time=days.strftime("%d/%m/%Y"))
    frame["price"] += 400 * (days.day_of_week > 4)
    model_path, log_path = tmp_path / "model.joblib", tmp_path / "log.jsonl"
    knnserve.train(frame, "price", search="quick").save(model_path)
    new_rows = frame[:30].assign(note="extra")
    with start_server(model_path, "--prediction-log", log_path) as server:
        for rows in new_rows, new_rows[:1].assign(time=None):
            body = {"dataframe_split": rows.to_dict("split")}
            server.client.post("/invocations", json=body).raise_for_status()
    *lines, undated_line = read_log(log_path)
    assert (lines[1]["sample"]["time"], undated_line["sample"]["time"]) == ("2022-01-02", None)
    pd.DataFrame(lines).assign(price=new_rows["price"]).to_json(
        log_path, orient="records", lines=True
    )
    actual = json.loads(run_cli("evaluate", model_path, log_path, "--json").stdout)
    assert actual == knnserve.evaluate(knnserve.load(model_path), new_rows) | {"notes": ANY}


def test_rejected_samples_are_not_logged_and_indices_are_preserved(server, log_path):
    samples = [
        MIXED_SAMPLE | {"id": index, "ripe": [] if index % 7 == 3 else True}
        for index in range(9_000)
    ]
    request_id = server.client.post("/predict?errors=each", json=samples).headers["x-request-id"]
    valid_indices = [index for index in range(9_000) if index % 7 != 3]
    lines = wait_for_lines(log_path, request_id, len(valid_indices))
    assert [(line["index"], line["sample"]["id"]) for line in lines] == [
        (n, n) for n in valid_indices
    ]

    def send_request(index):
        sample = samples[index] | {"id": 10**30 + index}
        return server.client.post("/predict", json=sample, headers={"x-request-id": f"one {index}"})

    with ThreadPoolExecutor(8) as pool:
        for index, response in enumerate(pool.map(send_request, range(40))):
            assert response.headers["x-request-id"] == f"one {index}"
            assert response.is_success == (index in valid_indices)
    for index in valid_indices[:30]:
        assert wait_for_lines(log_path, f"one {index}", 1)[0]["sample"]["id"] == str(10**30 + index)
    assert not any(line["request_id"] == "one 3" for line in read_log(log_path))


def test_workers_write_complete_lines_during_rotation_and_shutdown(wine_file, tmp_path):
    log_path, rotation_lock = tmp_path / "log.jsonl", Lock()
    with start_server(wine_file, "--prediction-log", log_path, "--workers", 2) as server:
        server.client.headers["Connection"] = "close"  # Either worker may accept each request.

        def send_request(request_index):
            batch = [WINE_SAMPLE] * (1 if request_index % 2 else 300)
            response = server.client.post("/predict", json=batch)
            if request_index % 10 == 5:
                with rotation_lock:
                    wait_until(log_path.exists)
                    log_path.rename(tmp_path / f"log.{request_index}")
                server.client.post("/predict", json=WINE_SAMPLE)
            return len(response.json()) + (request_index % 10 == 5)

        with ThreadPoolExecutor(4) as pool:
            line_count = sum(pool.map(send_request, range(40)))
    files = [*tmp_path.iterdir()]
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    lines = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    assert len(lines) == len({(line["request_id"], line["index"]) for line in lines}) == line_count


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="requires resource.prlimit")
def test_full_or_blocked_disk_drops_and_counts_lines_without_blocking(wine_file, tmp_path):
    log_path = tmp_path / "log.jsonl"
    with start_server(wine_file, "--prediction-log", log_path) as server:
        assert get_dropped_line_count(server) == 0
        unlimited = resource.RLIM_INFINITY
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (20_000, unlimited))
        server.client.post("/predict", json=[WINE_SAMPLE] * 100).raise_for_status()
        dropped_count = wait_until(lambda: get_dropped_line_count(server))
        assert len(read_log(log_path)) + dropped_count == 100
        assert log_path.read_bytes().endswith(b"}\n")
        wait_until(lambda: "so lines are dropped" in server.log)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))

        with log_path.open() as locked_file:
            # The lock blocks the writer, which simulates an unresponsive disk.
            fcntl.flock(locked_file, fcntl.LOCK_EX)
            batch = json.dumps({"inputs": [[*WINE_SAMPLE.values()]] * 50_000})
            sent_count = 100
            while get_dropped_line_count(server) == dropped_count:
                server.client.post("/invocations", content=batch).raise_for_status()
                sent_count += 50_000
            dropped_count = get_dropped_line_count(server)
    assert log_path.read_bytes().count(b"\n") + dropped_count == sent_count


@pytest.mark.parametrize(
    ("initial_content", "expected_content"),
    [(b'{"a":1}\n{"b":', b'{"a":1}\n'), (b'{"a', b""), (b'{"a":1}', b'{"a":1}\n')],
)
def test_partial_last_line_is_truncated_and_complete_one_preserved(
    tmp_path, initial_content, expected_content
):
    log_path = tmp_path / "log.jsonl"
    log_path.write_bytes(initial_content)
    log_path.chmod(0o644)
    JsonLinesFile(log_path, pytest.fail).write(b"{}\n")
    assert (log_path.read_bytes(), log_path.stat().st_mode & 0o777) == (
        expected_content + b"{}\n",
        0o600,
    )


def test_invalid_log_path_is_rejected(tmp_path, wine_file):
    for path in tmp_path, tmp_path / "absent" / "log", wine_file:
        with pytest.raises(KnnserveError, match="Set --prediction-log to a different path"):
            JsonLinesFile(path, pytest.fail)


def rename_columns_to_log_keys(frame, target):
    """Rename the features and the target so that they collide with the log's keys and fields."""
    names = {"model_config": "time", "schema": "request_id", "gappy": "novelty", "area": "index"}
    return frame.rename(columns=names | {"kind": target, "price": target})


@pytest.mark.parametrize(
    ("make_table", "target"), [(make_mixed_table, "Model"), (make_regression_table, "prediction")]
)
def test_labelled_log_is_equivalent_to_request_table(tmp_path, make_table, target):
    model_path, log_path, csv_path = (
        tmp_path / name for name in ("m.joblib", "log.jsonl", "later.csv")
    )
    knnserve.train(rename_columns_to_log_keys(make_table(), target), target, search="quick").save(
        model_path
    )
    frame = rename_columns_to_log_keys(make_table(60, seed=8), target)
    if "id" in frame:
        frame = frame.assign(id=frame["id"] + "b").replace({"request_id": {"east": "west"}})
    frame.to_csv(csv_path, index=False)
    with start_server(model_path, "--prediction-log", log_path, "--tolerate", "all") as server:
        samples = json.loads(frame.drop(columns=target).to_json(orient="records"))
        server.client.post("/predict", json=samples).raise_for_status()
    assert (
        f'"{target}" with the true target values, found none'
        in run_cli("evaluate", model_path, log_path).stderr
    )

    labelled_path, flat_path = tmp_path / "labelled.jsonl", tmp_path / "flat.csv"
    lines = pd.DataFrame(read_log(log_path))
    lines.assign(**{target: frame[target]}).to_json(labelled_path, orient="records", lines=True)
    pd.json_normalize(read_log(log_path)).assign(**{target: frame[target]}).to_csv(
        flat_path, index=False
    )
    loaded_model, reference_arrays = knnserve.load(model_path), set()
    # The notes contain the file name.
    expected = knnserve.evaluate(loaded_model, frame) | {"notes": ANY}
    assert knnserve.evaluate(loaded_model, pd.read_csv(flat_path)) == expected
    for path in csv_path, labelled_path:
        result = run_cli("add", model_path, path, "-o", path.with_suffix(".joblib"))
        assert result.returncode == 0, result.stderr
        updated_state = knnserve.load(path.with_suffix(".joblib")).state
        assert len(updated_state.row_numbers) == len(loaded_model.state.row_numbers) + 60
        reference_arrays.add(updated_state.reference_values.tobytes())
    assert len(reference_arrays) == 1
    assert json.loads(run_cli("evaluate", model_path, labelled_path, "--json").stdout) == expected
