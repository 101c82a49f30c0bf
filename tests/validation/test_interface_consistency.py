"""Every input interface decodes the same raw value to the same encoded value.

Each `query_*` function submits one sample through one interface, and returns the distance to the
nearest neighbour, or None if the sample is rejected. Equal distances indicate equal decoding.
"""

import json
import re

import grpc
import pandas as pd
import pytest

import knnserve
from tests.grpc_support import build_typed_inputs, call_model_infer
from tests.support import MIXED_SAMPLE, start_server, wait_until


def is_accepted(response):
    assert response.status_code in (200, 400, 422), response.text
    return response.status_code == 200


def compute_nearest_distance(model, samples):
    try:
        return model.kneighbors(samples)[0][0, 0]
    except knnserve.SampleError:
        return None


def request_nearest_distance(server, **request_options):
    response = server.client.post("/neighbors", **request_options)
    if not is_accepted(response):
        return None
    body = response.json()
    prediction = body[0] if isinstance(body, list) else body
    return prediction["neighbors"][0]["distance"]


def compute_logged_sample_distance(server, model, path, body):
    """Post `body` to a route that returns no distances, and search with the logged sample."""
    response = server.client.post(path, json=body)
    if not is_accepted(response):
        return None
    assert response.json()
    log_path, request_id = server.prediction_log, response.headers["x-request-id"]
    (line,) = wait_until(lambda: re.findall(f".*{request_id}.*\n", log_path.read_text()))
    return compute_nearest_distance(model, [json.loads(line)["sample"]])


def query_json_object(server, model, sample):
    return request_nearest_distance(server, json=sample)


def query_json_array(server, model, sample):
    return request_nearest_distance(server, json=[sample])


def query_csv(server, model, sample):
    body = pd.DataFrame([sample]).to_csv(index=False)
    return request_nearest_distance(server, content=body, headers={"content-type": "text/csv"})


def query_tensors(server, model, sample):
    datatypes = {str: "BYTES", bool: "BOOL", int: "INT64", float: "FP64"}
    inputs = [
        {"name": name, "shape": [1], "datatype": datatypes[type(value)], "data": [value]}
        for name, value in sample.items()
    ]
    body = {"inputs": inputs, "outputs": [{"name": "neighbor_distances"}]}
    response = server.client.post("/v2/models/table/infer", content=json.dumps(body))
    return response.json()["outputs"][0]["data"][0] if is_accepted(response) else None


def query_grpc(server, model, sample):
    inputs = build_typed_inputs([sample])
    try:
        return call_model_infer(server, "table", inputs, ["neighbor_distances"])[0][0, 0]
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
        return None


def query_mlflow_dataframe(server, model, sample):
    split = {"columns": [*sample], "data": [[*sample.values()]]}
    return compute_logged_sample_distance(server, model, "/invocations", {"dataframe_split": split})


def query_mlflow_columns(server, model, sample):
    columns = {name: [value] for name, value in sample.items()}
    return compute_logged_sample_distance(server, model, "/invocations", {"inputs": columns})


def query_kserve_v1(server, model, sample):
    body = {"instances": [sample]}
    return compute_logged_sample_distance(server, model, "/v1/models/table:predict", body)


def query_python_dict(server, model, sample):
    return compute_nearest_distance(model, [sample])


def query_small_dataframe(server, model, sample):
    return compute_nearest_distance(model, pd.DataFrame([sample]))


def query_large_dataframe(server, model, sample):
    return compute_nearest_distance(model, pd.DataFrame([sample] * 50))


QUERY_FUNCTIONS = [function for name, function in [*globals().items()] if name.startswith("query_")]


@pytest.fixture(scope="module")
def mixed_server(mixed_file, tmp_path_factory):
    log_path = tmp_path_factory.mktemp("log") / "log.jsonl"
    with start_server(mixed_file, "--grpc-port", 0, "--prediction-log", log_path) as server:
        server.prediction_log = log_path
        yield server


@pytest.fixture(scope="module")
def model(mixed_file):
    return knnserve.load(mixed_file)


@pytest.mark.parametrize(
    ("feature", "raw_value", "canonical_value"),
    [
        ("schema", "NORTH", "north"),
        ("schema", " South ", "south"),
        ("schema", "east.", "east"),
        ("schema", "nort", None),
        ("schema", 1, None),
        ("schema", "NA", None),
        ("ripe", 1, True),
        ("ripe", 0.0, False),
        ("ripe", "true", True),
        ("ripe", "FALSE", False),
        ("ripe", "1", True),
        ("ripe", "no", False),
        ("ripe", 2, None),
        ("ripe", "maybe", None),
        ("grade", 3.0, 3),
        ("grade", "1", 1),
        ("grade", "3.0", 3),
        ("grade", "03", 3),
        ("grade", 2.5, None),
        ("grade", True, None),
    ],
)
def test_all_interfaces_decode_value_identically(
    mixed_server, model, feature, raw_value, canonical_value
):
    """Verify that `raw_value` decodes as `canonical_value`, or is rejected if that is None."""
    expected = None
    if canonical_value is not None:
        expected = compute_nearest_distance(model, [MIXED_SAMPLE | {feature: canonical_value}])
        assert expected is not None
    sample = MIXED_SAMPLE | {feature: raw_value}
    actual = {query.__name__: query(mixed_server, model, sample) for query in QUERY_FUNCTIONS}
    assert actual == dict.fromkeys(actual, expected)


@pytest.mark.parametrize("value", ["5.0", True])
def test_numeric_feature_rejects_strings_and_booleans(mixed_server, model, value):
    for query in (
        query_json_object,
        query_json_array,
        query_python_dict,
        query_mlflow_dataframe,
        query_kserve_v1,
        query_grpc,
    ):
        assert query(mixed_server, model, MIXED_SAMPLE | {"model_config": value}) is None
