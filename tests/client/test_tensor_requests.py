"""`Client` sends many samples as tensors, with the same results and errors as in JSON."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import knnserve
from tests.support import make_mixed_table, start_server, wait_until

ROW_COUNT = 150
RANDOM = np.random.default_rng(0)
TABLE = make_mixed_table(ROW_COUNT).assign(
    day=pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(ROW_COUNT) * 7, "h"),
    schema=RANDOM.choice(np.array(["north", "south", None], object), ROW_COUNT),
    vector=list(RANDOM.normal(size=(ROW_COUNT, 8))),
    note=[f"the order {index % 9} of {index % 4} was late" for index in range(ROW_COUNT)],
    large_class=[2**70 + index % 2 for index in range(ROW_COUNT)],
)
MIXED_NAMES = ["model_config", "schema", "ripe", "grade", "gappy", "day", "vector", "note"]
#: Each model's features, target and other training options.
MODELS = {
    "mixed": (MIXED_NAMES, "kind", {"text": "note", "categorical": "grade", "max_error": 0.4}),
    "numeric": (["model_config", "gappy"], "酸度", {}),
    "vector": (["vector"], "ripe", {}),
    "category": (["schema"], "grade", {"task": "classification"}),
    "large_class": (["model_config"], "large_class", {"task": "classification"}),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for name, (features, target, options) in MODELS.items():
        frame, keep = TABLE[["id", *features, target]], [n for n in features if n != "note"]
        trained = knnserve.train(
            frame, target, search="quick", k=5, keep=keep, id="id", no_time=True, **options
        )
        trained.save(directory / f"{name}.joblib")
    return directory


@pytest.fixture(scope="module")
def server(directory):
    options = "--max-samples", 60, "--prediction-log", directory / "log.jsonl"
    with start_server(directory, *options) as server:
        yield server


@pytest.fixture
def recording_client(server, name):
    """Yield a client of the model `name`, and the route and status of each of its POST requests."""

    def record_response(response):
        if response.request.method == "POST":
            requests.append((response.url.path.rpartition("/")[2], response.status_code))

    requests = []
    with knnserve.Client(f"{server.url}/models/{name}") as client:
        client._connection._http.event_hooks = {"response": [record_response]}
        yield client, requests


@pytest.mark.parametrize("name", MODELS)
def test_every_input_type_matches_model(recording_client, directory, name):
    model = knnserve.load(directory / f"{name}.joblib")
    client, requests = recording_client
    frame = TABLE[list(model.schema.names)]
    frame = frame.fillna({"schema": "north"}) if name == "category" else frame
    polars_frame = pl.from_pandas(frame)
    array = np.stack(frame["vector"]) if name == "vector" else frame.to_numpy()
    rows = frame.to_dict("records"), polars_frame.to_dicts(), polars_frame.rows(), array
    methods = ["predict", "kneighbors", *["predict_proba"] * bool(model.classes)]
    for method in methods + ["predict_abstention"] * (name == "mixed"):
        expected = getattr(model, method)(frame)
        for X in frame, polars_frame, pa.table(frame), *rows:
            for predictor in client, model:
                np.testing.assert_array_equal(getattr(predictor, method)(X), expected, strict=True)
    np.testing.assert_array_equal(client.kneighbors(frame, 2), model.kneighbors(frame, 2))
    assert set(requests) == {("infer", 200), ("infer", 413)}


@pytest.mark.parametrize(
    ("name", "value"),
    [("gappy", np.inf), ("gappy", "x"), ("grade", 2**60), ("schema", 1.5), ("day", "soon")],
)
def test_invalid_sample_has_same_error_as_in_json_and_is_counted_once(server, name, value):
    samples = TABLE[MIXED_NAMES].to_dict("records")
    samples[-1][name] = value
    issues = []
    with knnserve.Client(f"{server.url}/models/mixed") as client:
        for X in samples[-1:], samples, pd.DataFrame(samples):
            count = client.fetch_drift()["rejected"]["rows"]
            with pytest.raises(knnserve.SampleError) as error_info:
                client.predict(X)
            (issue,) = error_info.value.problems
            issues.append((issue.row - len(X), issue.feature, issue.type))
            assert 0 < client.fetch_drift()["rejected"]["rows"] - count <= 60
    assert issues[0] == issues[1]
    assert issues[0][:2] == issues[2][:2] == (-1, name)


@pytest.mark.parametrize("first_id", [10**15, 2**62])
def test_prediction_log_has_exact_ids(server, directory, first_id):
    ids = list(range(first_id, first_id + 50))
    with knnserve.Client(f"{server.url}/models/numeric") as client:
        client.predict([{"id": row_id, "model_config": 5, "gappy": None} for row_id in ids])

    def has_all_ids():
        lines = (directory / "log.jsonl").read_text().split("\n")[:-1]
        return {json.loads(line)["sample"].get("id") for line in lines} >= set(ids)

    wait_until(has_all_ids, 30)


@pytest.mark.parametrize("name", ["numeric"])
def test_json_is_sent_if_tensor_route_is_not_found(recording_client, directory, monkeypatch):
    monkeypatch.setattr("knnserve.client.remote_model.quote", lambda text, safe: "unknown")
    client, requests = recording_client
    expected = knnserve.load(directory / "numeric.joblib").predict(TABLE[:50])
    np.testing.assert_array_equal(client.predict(TABLE[:50]), expected)
    assert requests == [("infer", 404), ("predict", 200)]


def test_probabilities_follow_classes_that_another_client_added(mixed_file, tmp_path):
    frame, env = make_mixed_table(ROW_COUNT), {"KNNSERVE_WRITE_KEY": "secret"}
    with (
        start_server(mixed_file, "--row-store", tmp_path / "rows.db", env=env) as server,
        knnserve.Client(server.url, "secret") as reader,
        knnserve.Client(server.url, "secret") as writer,
    ):
        for label in "apple", "zucchini":
            writer.add_rows(frame[:1].assign(id="new", kind=label), force=True)
            probabilities = reader.predict_proba(frame)
            assert label in reader.classes_
            np.testing.assert_array_equal(probabilities[:5], writer.predict_proba(frame[:5]))
