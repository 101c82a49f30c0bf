"""Tests of a text feature in every protocol of a running server."""

import numpy as np
import pandas as pd
import pytest
import tritonclient.http as triton
from jsonschema import validate

import knnserve
from knnserve.schema.text import MAX_TEXT_LENGTH
from tests.app.server.prediction_logs import wait_for_lines
from tests.grpc_support import build_typed_inputs, call_model_infer
from tests.support import start_server
from tests.text_support import make_ticket_table

TRAINING_FRAME = make_ticket_table().drop(columns="ticket_id")
TEXTS = ['Where is my "parcel",\nplease?', "請求書; help", "password | locked", "NA"]
FRAME = pd.DataFrame({"message": TEXTS, "age": [30.5, 41.0, 52.0, 40.0]})
SAMPLES = FRAME.to_dict("records")
CSV_HEADERS = {"content-type": "text/csv"}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for name, frame in ("mixed", TRAINING_FRAME), ("single", TRAINING_FRAME.drop(columns="age")):
        trained = knnserve.train(frame, "team", text="message", space="neural", name=name)
        trained.save(directory / f"{name}.joblib")
    return directory


@pytest.fixture(scope="module")
def models(directory):
    return {name: knnserve.load(directory / f"{name}.joblib") for name in ("mixed", "single")}


@pytest.fixture(scope="module")
def server(directory):
    options = "--expose-rows", "--prediction-log", directory / "log.jsonl", "--grpc-port", 0
    with start_server(directory / "mixed.joblib", *options) as server:
        yield server


@pytest.fixture(scope="module")
def single_server(directory):
    with start_server(directory / "single.joblib") as server:
        yield server


def build_tensors(texts=TEXTS):
    return [
        {"name": "message", "shape": [4], "datatype": "BYTES", "data": texts},
        {"name": "age", "shape": [4, 1], "datatype": "FP64", "data": FRAME["age"].tolist()},
    ]


def post_csv(server, frame, path="/predict", headers=()):
    body = frame.to_csv(index=False)
    return server.client.post(path, content=body, headers=CSV_HEADERS | dict(headers))


def test_json_csv_and_client_give_the_same_probabilities(models, server):
    expected = models["mixed"].predict_proba(FRAME).tolist()
    for results in (
        server.client.post("/proba", json=SAMPLES).json(),
        [server.client.post("/proba", json=sample).json() for sample in SAMPLES],
        post_csv(server, FRAME, "/proba").json(),
    ):
        assert [[*result["probabilities"].values()] for result in results] == expected
    with knnserve.Client(server.url) as client:
        assert client.predict_proba(FRAME).tolist() == expected
        pairs = zip(client.explain(FRAME), models["mixed"].explain(FRAME), strict=True)
    assert all(a["token_contributions"] == b["token_contributions"] for a, b in pairs)


@pytest.mark.parametrize(
    "texts",
    [TEXTS, ["a;b"], ["my parcel; today", "refund; now"], ["a\tb", "c\td"], ["Total", "#1"]],
)
def test_csv_of_one_text_column_is_not_split(models, single_server, texts):
    results = post_csv(single_server, pd.DataFrame({"message": texts}), "/proba").json()
    expected = models["single"].predict_proba(texts).tolist()
    assert [[*result["probabilities"].values()] for result in results] == expected


def test_punctuation_in_every_text_is_not_taken_for_the_separator(models, server, single_server):
    frame = pd.DataFrame({"message": ["hello; my parcel; thanks"] * 50, "age": 30})
    assert post_csv(server, frame).json()[0]["prediction"] == "shipping"
    body = "Message\nhello, my parcel\nrefund, please\n"
    results = single_server.client.post("/predict", content=body, headers=CSV_HEADERS).json()
    assert [result["prediction"] for result in results] == ["shipping", "billing"]


def test_tensors_are_predicted(models, server):
    expected = models["mixed"].predict(FRAME).tolist()
    assert server.client.get("/v2/models/mixed").json()["inputs"][0] == {
        "name": "message",
        "datatype": "BYTES",
        "shape": [-1, 1],
    }
    matrix = FRAME.astype(str).to_numpy().tolist()
    for inputs in (
        build_tensors(),
        [{"name": "x", "shape": [4, 2], "datatype": "BYTES", "data": matrix}],
    ):
        response = server.client.post("/v2/models/mixed/infer", json={"inputs": inputs})
        assert response.json()["outputs"][0]["data"] == expected
    outputs = call_model_infer(server, "mixed", build_typed_inputs(SAMPLES))
    assert outputs[0].ravel().tolist() == expected


def test_binary_tensor_is_predicted(models, single_server):
    tensor = triton.InferInput("message", [4, 1], "BYTES")
    tensor.set_data_from_numpy(np.array([[text.encode()] for text in TEXTS], object))
    with triton.InferenceServerClient(single_server.url.removeprefix("http://")) as client:
        predictions = client.infer("single", [tensor]).as_numpy("predict")
    assert [*map(bytes.decode, predictions.ravel())] == models["single"].predict(TEXTS).tolist()


def test_mlflow_and_kserve_payloads_are_predicted(models, server, single_server):
    for payload in {"dataframe_split": FRAME.to_dict("split")}, {"inputs": FRAME.to_dict("list")}:
        response = server.client.post("/invocations", json=payload)
        assert response.json() == {"predictions": models["mixed"].predict(FRAME).tolist()}
    response = single_server.client.post("/v1/models/single:predict", json={"instances": TEXTS})
    assert response.json() == {"predictions": models["single"].predict(TEXTS).tolist()}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        pytest.param("x" * (MAX_TEXT_LENGTH + 1), "found 100,001 characters", id="long"),
        (7, "found 7, which is not a string"),
        (["parcel"], "found an array"),
        ("", "no missing values in training"),
    ],
)
def test_invalid_text_gets_status_422(server, value, message):
    sample = SAMPLES[0] | {"message": value}
    for body in sample, [SAMPLES[0], sample]:
        response = server.client.post("/predict", json=body)
        (detail,) = response.json()["detail"]
        assert (response.status_code, detail["loc"][-1]) == (422, "message")
        assert message in detail["msg"]


def test_invalid_csv_cell_tensor_element_and_escape_are_rejected(server):
    texts = [*TEXTS[:3], "x" * 120_000]
    assert "found 120,000 characters" in post_csv(server, FRAME.assign(message=texts)).text
    response = server.client.post("/v2/models/mixed/infer", json={"inputs": build_tensors(texts)})
    assert 'row 3, feature "message"' in response.json()["error"]
    response = server.client.post("/predict", content=rb'{"message": "\ud800", "age": 30}')
    assert response.status_code == 422


def test_neighbors_show_their_text_only_where_rows_are_exposed(server, single_server):
    for neighbor in server.client.post("/neighbors", json=SAMPLES[0]).json()["neighbors"]:
        assert neighbor["features"]["message"] == TRAINING_FRAME["message"][neighbor["row"]]
    responses = [
        *(
            single_server.client.post(path, json={"message": "hi"})
            for path in ("/neighbors", "/explain")
        ),
        *map(single_server.client.get, ("/openapi.json", "/model", "/page/summary")),
    ]
    for response in responses:
        assert response.status_code == 200
        assert not any(message in response.text for message in TRAINING_FRAME["message"])
    response = server.client.post("/neighbors?where=message=NA", json=SAMPLES[0])
    assert response.status_code == 422
    assert "expected a numeric, categorical or date feature" in response.text


def test_tokens_belong_to_their_sample_after_a_rejected_one(models, single_server):
    texts = ["", *TEXTS]
    expected = [entry["token_contributions"] for entry in models["single"].explain(TEXTS)]
    for response in (
        single_server.client.post("/explain?errors=each", json=[{"message": t} for t in texts]),
        post_csv(single_server, pd.DataFrame({"message": texts}), "/explain?errors=each"),
    ):
        assert [entry.get("token_contributions") for entry in response.json()] == [None, *expected]


def test_openapi_describes_the_text_and_its_tokens(server):
    components = server.client.get("/openapi.json").json()["components"]
    text_schema = components["schemas"]["Sample"]["properties"]["message"]
    assert (text_schema["type"], text_schema["maxLength"]) == ("string", MAX_TEXT_LENGTH)
    explanation = server.client.post("/explain", json=SAMPLES[0]).json()
    assert "token_contributions" in components["schemas"]["Explanation"]["required"]
    validate(explanation, {"$ref": "#/components/schemas/Explanation", "components": components})


def test_log_has_the_texts_of_every_protocol(directory, server):
    headers = {"x-request-id": "logged"}
    for body in SAMPLES, *SAMPLES:
        server.client.post("/predict", json=body, headers=headers)
    post_csv(server, FRAME, headers=headers)
    server.client.post("/invocations", json={"instances": SAMPLES}, headers=headers)
    server.client.post("/v2/models/mixed/infer", json={"inputs": build_tensors()}, headers=headers)

    lines = wait_for_lines(directory / "log.jsonl", "logged", 5 * len(SAMPLES))
    assert [line["sample"] for line in lines] == 5 * SAMPLES
