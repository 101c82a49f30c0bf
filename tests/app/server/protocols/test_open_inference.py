"""The Open Inference Protocol over HTTP, through tritonclient and through raw JSON."""

import json
from contextlib import closing, suppress

import numpy as np
import orjson
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_wine
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import knnserve
from knnserve.schema.categorical import CategoricalFeature
from knnserve.schema.numeric import NumericFeature
from knnserve.schema.schema import Schema
from knnserve_app.server.protocols.open_inference import request as infer_request
from tests.support import WINE_SAMPLE, make_mixed_table, make_regression_table

WINE_ROWS = load_wine().data
ROW = list(WINE_SAMPLE.values())
INFER_PATH = "/v2/models/wine/infer"
DETERMINISTIC_SETTINGS = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def open_triton_client(server):
    return closing(triton.InferenceServerClient(f"127.0.0.1:{server.port}"))


def build_triton_input(name, array, **options):
    infer_input = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return infer_input.set_data_from_numpy(array, **options)


def build_json_tensor(**overrides):
    return {"name": "x", "shape": [1, 13], "datatype": "FP64", "data": ROW} | overrides


def test_tritonclient_reads_health_and_metadata(wine_server):
    with open_triton_client(wine_server) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        metadata = client.get_model_metadata("wine")
        assert client.is_model_ready("wine", metadata["versions"][0])
        assert not client.is_model_ready("wine", "1")
        assert not client.is_model_ready("beer")
    assert [entry["name"] for entry in metadata["inputs"]] == list(WINE_SAMPLE)
    assert metadata["outputs"][0] == {"name": "predict", "datatype": "INT64", "shape": [-1, 1]}
    assert wine_server.client.get("/v2/health/live").json() == {"live": True}
    assert wine_server.client.get("/v2/health/ready").json() == {"ready": True}
    assert wine_server.client.get("/v2/models/wine/ready").json() == {"name": "wine", "ready": True}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tritonclient_defaults_return_only_predict_output(wine_server, wine_file, dtype):
    with open_triton_client(wine_server) as client:
        result = client.infer(
            "wine", [build_triton_input("any", WINE_ROWS.astype(dtype))], request_id="r1"
        )
    assert [output["name"] for output in result.get_response()["outputs"]] == ["predict"]
    assert result.get_response()["id"] == "r1"
    expected = knnserve.load(wine_file).predict(WINE_ROWS)[:, None]
    np.testing.assert_array_equal(result.as_numpy("predict"), expected)


@pytest.mark.parametrize("is_binary", [True, False])
def test_named_inputs_return_same_outputs_as_json_routes(mixed_server, is_binary):
    frame = make_mixed_table(40, seed=2).drop(columns="kind")
    samples = json.loads(frame.to_json(orient="records"))
    if not is_binary:  # JSON cannot represent NaN.
        frame, samples = frame.dropna(), [s for s in samples if s["gappy"] is not None]
    proba_results = mixed_server.client.post("/proba", json=samples).json()
    neighbor_results = mixed_server.client.post("/neighbors", json=samples).json()
    neighbor_lists = [entry["neighbors"] for entry in neighbor_results]
    vote_lists = [entry["votes"].values() for entry in neighbor_results]
    expected = {
        "predict": [
            [entry["prediction"].encode() if is_binary else entry["prediction"]]
            for entry in proba_results
        ],
        "predict_proba": [list(entry["probabilities"].values()) for entry in proba_results],
        "novelty": [[entry["novelty"]] for entry in proba_results],
        "outlier": [[entry["outlier"]] for entry in proba_results],
        "neighbor_rows": [[n["row"] for n in neighbors] for neighbors in neighbor_lists],
        "neighbor_distances": [[n["distance"] for n in neighbors] for neighbors in neighbor_lists],
        "neighbor_weights": [[n["weight"] for n in neighbors] for neighbors in neighbor_lists],
        "listed_weight": [[entry["listed_weight"]] for entry in neighbor_results],
        "vote_counts": [[vote["count"] for vote in votes] for votes in vote_lists],
        "vote_listed_weights": [[vote["listed_weight"] for vote in votes] for votes in vote_lists],
    }
    inputs = [
        build_triton_input(name, frame[name].to_numpy(), binary_data=is_binary) for name in frame
    ][::-1]
    outputs = [triton.InferRequestedOutput(name, binary_data=is_binary) for name in expected]
    with open_triton_client(mixed_server) as client:
        name = mixed_server.client.get("/model").json()["name"]
        result = client.infer(name, inputs, outputs=outputs)
    assert {name: result.as_numpy(name).tolist() for name in expected} == expected


@pytest.mark.parametrize("is_binary", [True, False])
def test_mixed_model_accepts_single_bytes_tensor(mixed_server, mixed_file, is_binary):
    model = knnserve.load(mixed_file)
    frame = make_mixed_table(40, seed=2)[list(model.schema.names)]
    cells, name = frame.astype(object).map(str).to_numpy(object), model.card["name"]
    outputs = [triton.InferRequestedOutput("predict_proba")]
    with open_triton_client(mixed_server) as client:
        result = client.infer(
            name, [build_triton_input("x", cells, binary_data=is_binary)], outputs=outputs
        )
        np.testing.assert_array_equal(result.as_numpy("predict_proba"), model.predict_proba(frame))
        cells[3, 0] = "4,5"
        with pytest.raises(InferenceServerException, match=r'row 3, .*found "4,5"'):
            client.infer(name, [build_triton_input("x", cells, binary_data=is_binary)])


def test_unsupported_extension_is_rejected(wine_server):
    classification_output = triton.InferRequestedOutput("predict", class_count=2)
    shared_memory_output = triton.InferRequestedOutput("predict")
    valid_input = build_triton_input("x", WINE_ROWS[:1])
    shared_memory_output.set_shared_memory("region", 8)
    shared_memory_input = triton.InferInput("x", [1, 13], "FP64").set_shared_memory("region", 104)
    with open_triton_client(wine_server) as client:
        for inputs, outputs in (
            ([valid_input], [classification_output]),
            ([valid_input], [shared_memory_output]),
            ([shared_memory_input], None),
        ):
            with pytest.raises(InferenceServerException, match="is not supported"):
                client.infer("wine", inputs, outputs=outputs)


def test_regression_model_returns_numbers(regression_server, regression_file):
    model, rows = knnserve.load(regression_file), make_regression_table(9, 1).iloc[:, :2].to_numpy()
    with open_triton_client(regression_server) as client:
        result = client.infer(model.card["name"], [build_triton_input("x", rows)])
    np.testing.assert_array_equal(result.as_numpy("predict")[:, 0], model.predict(rows))


def test_tritonclient_receives_validation_message(wine_server):
    rows = WINE_ROWS[:3].copy()
    rows[2, 2] = 99
    message = 'row 2, feature "ash": expected a number from 0'
    with (
        open_triton_client(wine_server) as client,
        pytest.raises(InferenceServerException, match=message),
    ):
        client.infer("wine", [build_triton_input("x", rows)])


@pytest.mark.parametrize("overrides", [{}, {"data": [ROW]}, {"shape": [13]}, {"extra": 1}])
def test_json_tensor_accepts_flat_and_nested_data(wine_server, overrides):
    request = {
        "inputs": [build_json_tensor(**overrides)],
        "parameters": {"content_type": "np"},
        "unknown": [1],
    }
    (output,) = wine_server.client.post(INFER_PATH, json=request).json()["outputs"]
    assert output == {"name": "predict", "shape": [1, 1], "datatype": "INT64", "data": [0]}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "inputs: Field required"),
        ({"inputs": [build_json_tensor(shape=[13, 1])]}, "expected shape [n, 13]"),
        ({"inputs": [build_json_tensor(shape=[2, 13])]}, "expected 26 elements"),
        ({"inputs": [build_json_tensor(data=[ROW[:6], ROW[6:]])]}, "expected nested data"),
        ({"inputs": [build_json_tensor(data=[True, *ROW[1:]])]}, "type FP64, found true"),
        ({"inputs": [build_json_tensor(data=["14", *ROW[1:]])]}, 'type FP64, found "14"'),
        ({"inputs": [build_json_tensor(data=[None, *ROW[1:]])]}, "found null"),
        ({"inputs": [build_json_tensor(datatype="BYTES", data=["1"] * 13)]}, "expected a number"),
        ({"inputs": [build_json_tensor(datatype="FLOAT")]}, "inputs.0.datatype"),
        ({"inputs": [build_json_tensor(), build_json_tensor()]}, "the duplicate name"),
        (
            {"inputs": [build_json_tensor(name="ash", shape=[13])]},
            '"alcohol": this feature is missing',
        ),
        (
            {"inputs": [build_json_tensor(parameters={"binary_data_size": 104})]},
            "104 bytes after the JSON",
        ),
        (
            {"inputs": [build_json_tensor()], "outputs": [{"name": "x"}]},
            "expected outputs among predict",
        ),
    ],
)
def test_invalid_request_returns_protocol_error_format(wine_server, body, message):
    response = wine_server.client.post(INFER_PATH, json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]


@pytest.mark.parametrize(
    "path", ["/v2/models/beer/infer", "/v2/models/wine/versions/1/infer", "/v2/x"]
)
def test_unknown_model_returns_404(wine_server, path):
    response = wine_server.client.post(path, json={"inputs": [build_json_tensor()]})
    assert (response.status_code, list(response.json())) == (404, ["error"])


SCHEMA = Schema(
    [
        NumericFeature("n", nullable=True, limits=(0, 100)),
        CategoricalFeature("c", nullable=True, categories=("a", "é")),
    ]
)
DTYPES = ["uint8", "int16", "uint32", "int64", "float16", "float32", "float64"]


def encode_request_body(numbers, texts, is_binary):
    """Return the request body and the value of its Inference-Header-Content-Length header."""
    inputs = [
        build_triton_input("n", numbers, binary_data=is_binary),
        build_triton_input("c", texts, binary_data=is_binary),
    ]
    body, header_length = triton.InferenceServerClient.generate_request_body(inputs)
    return body, None if header_length is None else b"%d" % header_length


@DETERMINISTIC_SETTINGS
@given(
    st.lists(st.tuples(st.integers(0, 100), st.integers(0, 1)), min_size=1, max_size=9),
    st.sampled_from(DTYPES),
    st.booleans(),
)
def test_client_encoding_round_trips(rows, dtype, is_binary):
    table = np.array(rows)
    texts = np.array(["a", "é"], dtype=object)[table[:, 1]]
    body, header_length = encode_request_body(
        table[:, 0].astype(dtype), texts, is_binary or dtype == "float16"
    )
    np.testing.assert_array_equal(
        infer_request.decode_request(SCHEMA, body, header_length, 9)[2], table
    )


@DETERMINISTIC_SETTINGS
@given(st.data())
def test_corrupt_binary_request_is_rejected_or_valid(data):
    body, header_length = encode_request_body(
        np.array([1.0, 2.0]), np.array(["a", "é"], dtype=object), True
    )
    start = data.draw(st.integers(0, len(body)) | st.integers(int(header_length), len(body)))
    body = (
        body[:start]
        + data.draw(st.binary(max_size=4))
        + body[start + data.draw(st.integers(0, 4)) :]
    )
    with suppress(knnserve.KnnserveError):
        assert not SCHEMA.find_invalid(
            infer_request.decode_request(SCHEMA, body, header_length, 9)[2]
        ).any()


@DETERMINISTIC_SETTINGS
@given(
    st.lists(st.sampled_from([0, 1, 2, 2**63]), max_size=3),
    st.sampled_from(["FP32", "INT8", "BYTES", "BOOL"]),
    st.recursive(st.sampled_from([None, True, 1, 0.5, "a", {}]), lambda x: st.lists(x, max_size=4)),
)
def test_arbitrary_json_tensor_is_rejected_or_valid(shape, datatype, data):
    body = orjson.dumps({"inputs": [build_json_tensor(shape=shape, datatype=datatype, data=data)]})
    with suppress(knnserve.KnnserveError):
        assert not SCHEMA.find_invalid(infer_request.decode_request(SCHEMA, body, None, 9)[2]).any()
