"""Tests of a vector feature in every protocol of a running server."""

import json

import numpy as np
import pandas as pd
import pytest
import tritonclient.http as triton

import knnserve
from tests.app.server.prediction_logs import wait_for_lines
from tests.grpc_support import call_model_infer
from tests.support import start_server
from tests.vector_support import build_model_pair, make_vector_table

FRAME = make_vector_table(3, seed=1).drop(columns="amount")
SAMPLES = FRAME.to_dict("records")
VECTORS = FRAME["embedding"].tolist()
INFER_PATH, V1_PATH = "/v2/models/vectors/infer", "/v1/models/vectors:predict"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return build_model_pair(make_vector_table(), tmp_path_factory.mktemp("mixed"), tolerate="all")


@pytest.fixture(scope="module")
def single_pair(tmp_path_factory):
    frame = make_vector_table()[["embedding", "amount"]]
    return build_model_pair(frame, tmp_path_factory.mktemp("single"))


@pytest.fixture(scope="module")
def server(pair):
    log_path = pair.path.with_name("log.jsonl")
    with start_server(pair.path, "--expose-rows", "--prediction-log", log_path) as server:
        yield server


@pytest.fixture(scope="module")
def single_server(single_pair):
    with start_server(single_pair.path, "--grpc-port", 0) as server:
        yield server


def predict_with_client(server, X):
    with knnserve.Client(server.url) as client:
        return client.predict(X).tolist()


def post_csv(server, samples):
    body = pd.DataFrame(samples).to_csv(index=False)
    return server.client.post("/predict", content=body, headers={"content-type": "text/csv"})


def post_tensors(server, vectors, shape=(3, 6)):
    inputs = [
        {"name": "size", "shape": [3], "datatype": "FP64", "data": FRAME["size"].tolist()},
        {"name": "embedding", "shape": shape, "datatype": "FP32", "data": vectors},
        {"name": "color", "shape": [3], "datatype": "BYTES", "data": FRAME["color"].tolist()},
    ]
    return server.client.post(INFER_PATH, json={"inputs": inputs})


def test_json_csv_and_tensors_are_predicted(pair, server):
    expected = pair.predict_expected(FRAME)
    for response in server.client.post("/predict", json=SAMPLES), post_csv(server, SAMPLES):
        assert [entry["prediction"] for entry in response.json()] == expected
    assert server.client.post("/predict", json=SAMPLES[0]).json()["prediction"] == expected[0]
    assert post_tensors(server, VECTORS).json()["outputs"][0]["data"] == expected
    assert predict_with_client(server, FRAME) == expected


@pytest.mark.parametrize(
    "payload",
    [
        {"instances": SAMPLES},
        {"instances": FRAME.to_numpy().tolist()},
        {"inputs": FRAME.to_dict("list")},
        {"dataframe_split": FRAME.to_dict("split")},
        {"dataframe_records": SAMPLES},
    ],
)
def test_mlflow_payloads_are_predicted(pair, server, payload):
    response = server.client.post("/invocations", json=payload)
    assert response.json() == {"predictions": pair.predict_expected(FRAME)}


@pytest.mark.parametrize(
    ("payload", "sample_count"),
    [
        ({"instances": VECTORS}, 3),
        ({"instances": [[vector] for vector in VECTORS]}, 3),
        ({"instances": [{"embedding": vector} for vector in VECTORS]}, 3),
        ({"inputs": {"embedding": VECTORS}}, 3),
        ({"inputs": {"input-0": VECTORS}}, 3),
        ({"dataframe_split": pd.DataFrame(VECTORS).to_dict("split")}, 3),
        ({"inputs": {"embedding": VECTORS[0]}}, 1),
        ({"inputs": VECTORS[0]}, 1),
    ],
)
def test_bare_vectors_are_accepted_for_a_single_feature(
    single_pair, single_server, payload, sample_count
):
    expected = single_pair.predict_expected(FRAME[["embedding"]])[:sample_count]
    for path in ["/invocations", V1_PATH] if "instances" in payload else ["/invocations"]:
        assert single_server.client.post(path, json=payload).json() == {"predictions": expected}


def test_matrix_is_accepted_as_binary_data_by_grpc_and_by_the_client(single_pair, single_server):
    matrix, expected = np.float32(VECTORS), single_pair.predict_expected(FRAME[["embedding"]])
    tensor = triton.InferInput("embedding", [3, 6], "FP32").set_data_from_numpy(matrix)
    with triton.InferenceServerClient(f"127.0.0.1:{single_server.port}") as client:
        assert client.infer("vectors", [tensor]).as_numpy("predict").ravel().tolist() == expected
    inputs = [{"name": "embedding", "datatype": "FP32", "shape": [3, 6]}]
    outputs = call_model_infer(
        single_server, "vectors", inputs, raw_input_contents=[matrix.tobytes()]
    )
    assert outputs[0].ravel().tolist() == expected
    assert predict_with_client(single_server, matrix) == expected


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        ([0.5] * 5, "found an array of 5 values"),
        ([0.5] * 3072, "found an array of 3,072 values"),
        ([0, 0, np.nan, 0, 0, 0], "found NaN at index 2"),
        ([0, -np.inf, 0, 0, 0, 0], "found -Infinity at index 1"),
        ([0, 0, 0, 0, 0, 1e200], "found 1e+200 at index 5"),
        (0.5, "found "),
    ],
)
def test_invalid_vector_gets_status_422(server, vector, message):
    samples = [SAMPLES[0], SAMPLES[1] | {"embedding": vector}]
    responses = [
        server.client.post("/predict", content=json.dumps(body)) for body in (samples, samples[1])
    ]
    for response in *responses, post_csv(server, samples):
        (detail,) = response.json()["detail"]
        assert (response.status_code, detail["loc"][-1]) == (422, "embedding")
        assert "expected an array of 6 finite numbers" in detail["msg"]
        assert message in detail["msg"]


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        ([0.5] * 5, "5"),
        ([0, np.inf, 0, 0, 0, 0], "Infinity at index 1"),
        ([0, 0, np.nan, 0, 0, 0], "NaN at index 2"),
        ([10**400, 0, 0, 0, 0, 0], ""),
    ],
)
def test_other_protocols_name_invalid_vector_with_status_400(single_server, vector, message):
    tensor = {"name": "embedding", "shape": [1, len(vector)], "datatype": "FP64", "data": vector}
    payload = {"instances": [{"embedding": vector}]}
    bodies_by_path = {
        INFER_PATH: {"inputs": [tensor]},
        V1_PATH: payload,
        "/invocations": payload,
        "/vertex/predict": payload,
    }
    for path, body in bodies_by_path.items():
        response = single_server.client.post(path, content=json.dumps(body))
        error = [*response.json().values()][-1]
        assert response.status_code == 400
        assert '"embedding"' in error and message in error, error


def test_oversized_vector_is_rejected_by_name(server):
    response = server.client.post("/predict", json=SAMPLES[0] | {"embedding": [0] * 50_000})
    assert response.status_code == 422
    assert '6 numbers in "embedding"' in response.json()["detail"][0]["msg"]


def test_client_error_describes_the_invalid_cell(server):
    with pytest.raises(knnserve.SampleError, match=r"row 2.*found an array of 2 values"):
        predict_with_client(server, FRAME.assign(embedding=[*VECTORS[:2], [1.0, 2.0]]))


def test_invalid_tensor_is_rejected(server):
    error = post_tensors(server, [0] * 7 + [None] + [0] * 10).json()["error"]
    assert 'row 1, feature "embedding"' in error
    assert "found NaN at index 1" in error
    assert (
        '"embedding": expected shape [n, 6]'
        in post_tensors(server, [0] * 6, [3, 2]).json()["error"]
    )


@pytest.mark.parametrize(
    ("overrides", "flag"), [({"embedding": None}, "imputed"), ({"color": "green"}, "unknown")]
)
def test_flags_report_feature_names_instead_of_columns(server, overrides, flag):
    response = server.client.post("/predict", json=SAMPLES[0] | overrides).json()
    for name in "extrapolated", "imputed", "unknown":
        assert response[name] == ([*overrides] if name == flag else [])


def test_neighbors_are_decoded_and_filtered(server):
    rows = make_vector_table().drop(columns="amount").to_dict("records")
    neighbors = server.client.post("/neighbors?k=3&same=color", json=SAMPLES[0]).json()["neighbors"]
    assert [entry["features"] for entry in neighbors] == [rows[entry["row"]] for entry in neighbors]
    assert [entry["features"]["color"] for entry in neighbors] == [SAMPLES[0]["color"]] * 3


def test_outlier_is_attributed_to_the_feature(server):
    response = server.client.post("/explain", json=SAMPLES[0] | {"embedding": [9] * 6})
    assert response.json()["unusual"] == ["embedding"]


def test_openapi_and_metadata_describe_the_feature(single_server):
    client = single_server.client
    sample_schema = client.get("/openapi.json").json()["components"]["schemas"]["Sample"]
    schema = sample_schema["properties"]["embedding"]
    assert (schema["items"]["type"], schema["minItems"], schema["maxItems"]) == ("number", 6, 6)
    assert client.post("/predict", json=sample_schema["examples"][0]).status_code == 200
    (tensor,) = client.get("/v2/models/vectors").json()["inputs"]
    assert tensor == {"name": "embedding", "datatype": "FP64", "shape": [-1, 6]}


def test_prediction_log_can_be_scored_again(pair, server):
    log_path = pair.path.with_name("log.jsonl")
    server.client.post("/predict", json=SAMPLES, headers={"x-request-id": "logged"})
    samples = [line["sample"] for line in wait_for_lines(log_path, "logged", len(SAMPLES))]
    assert samples == SAMPLES
    assert pair.model.predict(pd.json_normalize(samples)).tolist() == pair.predict_expected(FRAME)
