"""Tests that imputation is always reported, and is never caused by a misspelled feature name."""

import io
import json

import grpc
import pandas as pd
import pytest

import knnserve
from tests.grpc_support import build_infer_request, build_typed_inputs, open_grpc_stub
from tests.support import build_json_inputs, make_temporal_table, run_cli, start_server

SAMPLE_WITHOUT_DATE = {"size": 0.1, "shop": "north"}
SAMPLE = SAMPLE_WITHOUT_DATE | {"day": "2023-01-07"}
MISNAMED_DATES = [
    {"dya": "2023-01-07"},
    {"dya": "yesterday"},
    {"when": "07/01/2023"},
    {"timestamp": "2023-01-07"},
    {"note": "text", "when": "7 Jan 2023"},
]
CSV_HEADERS = {"content-type": "text/csv"}
V1_PREDICT, V2_INFER = "/v1/models/table:predict", "/v2/models/table/infer"
REQUEST_FORMATS = [
    ("/invocations", "dataframe_split", "split"),
    ("/invocations", "dataframe_records", "records"),
    ("/invocations", "instances", "records"),
    ("/invocations", "inputs", "list"),
    (V1_PREDICT, "instances", "records"),
    (V1_PREDICT, "inputs", "list"),
]


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("imputation") / "model.joblib"
    table = make_temporal_table(trend=4, weekend_effect=3).assign(shipped="2022-01-01")
    options = {"time": "day", "drop": ["shipped"], "tolerate": "all", "search": "quick"}
    knnserve.train(table, "amount", **options).save(path)
    return path


@pytest.fixture(scope="module")
def server(model_file):
    with start_server(model_file, "--grpc-port", 0) as server:
        yield server


def post_mlflow_and_v1(server, samples):
    """Yield the response to `samples` in each MLflow and KServe V1 request format."""
    frame = pd.DataFrame(samples)
    yield server.client.post("/invocations", content=frame.to_csv(index=False), headers=CSV_HEADERS)
    for path, key, orient in REQUEST_FORMATS:
        yield server.client.post(path, content=json.dumps({key: frame.to_dict(orient)}))


def post_v2(server, sample, outputs=()):
    inputs = build_json_inputs(sample)
    body = {"inputs": inputs, "outputs": [{"name": name} for name in outputs]}
    return server.client.post(V2_INFER, json=body)


def call_grpc(server, sample, outputs=()):
    with open_grpc_stub(server) as stub:
        return stub.ModelInfer(build_infer_request("table", build_typed_inputs([sample]), outputs))


@pytest.mark.parametrize("misnamed_date", MISNAMED_DATES)
def test_every_protocol_rejects_misnamed_date(server, misnamed_date):
    sample = SAMPLE_WITHOUT_DATE | misnamed_date
    text = pd.DataFrame([sample]).to_csv(index=False)
    for response in (
        *post_mlflow_and_v1(server, [sample]),
        post_v2(server, sample),
        post_v2(server, sample, ["imputed"]),
        server.client.post("/v1/models/table:explain", json={"instances": [sample]}),
        server.client.post("/predict", json=sample),
        server.client.post("/predict", content=text, headers=CSV_HEADERS),
    ):
        assert response.status_code in (400, 422)
        assert "day" in response.text or [*misnamed_date][-1] in response.text
    with pytest.raises(grpc.RpcError, match=[*misnamed_date][-1]):
        call_grpc(server, sample, ["imputed"])


@pytest.mark.parametrize("misnamed_date", MISNAMED_DATES)
def test_python_api_rejects_misnamed_date(server, model_file, misnamed_date):
    model, frame = knnserve.load(model_file), pd.DataFrame([SAMPLE_WITHOUT_DATE | misnamed_date])
    name = [*misnamed_date][-1]
    with knnserve.Client(server.url) as client:
        for predict in model.predict, client.predict:
            for samples in frame, pd.concat([frame] * 20), frame.to_dict("records"):
                with pytest.raises(knnserve.SampleError, match=name):
                    predict(samples)
    with pytest.raises(knnserve.SampleError, match=name):
        model.predict_table(frame)
    with pytest.raises(knnserve.SampleError, match=name):
        knnserve.evaluate(model, frame.assign(amount=1.0))


def test_bulk_scoring_rejects_misnamed_date(model_file):
    result = run_cli("predict", model_file, "-", input="size,shop,dya\n0.1,north,2023-01-07\n")
    assert (result.returncode, result.stdout) == (1, "")
    assert 'found "dya"' in result.stderr


@pytest.mark.parametrize("key", ["dya", "Day"])
@pytest.mark.parametrize("valid_count", [1, 20])
def test_date_key_misspelled_in_some_records_is_rejected(server, model_file, key, valid_count):
    model = knnserve.load(model_file)
    frame = pd.DataFrame(
        [SAMPLE_WITHOUT_DATE | {key: "2023-01-07"}, SAMPLE_WITHOUT_DATE, *[SAMPLE] * valid_count]
    )
    with knnserve.Client(server.url) as client:
        for predict in model.predict, client.predict:
            with pytest.raises(knnserve.SampleError, match=key) as error_info:
                predict(frame)
            (issue,) = error_info.value.problems
            assert (issue.row, issue.feature, issue.type) == (0, "day", "missing")
    assert model.predict_table(frame)["error"].notna().tolist()[:3] == [True, False, False]
    evaluation = knnserve.evaluate(model, frame.assign(amount=1.0))
    assert evaluation["rows"]["unreadable"] == 1
    assert any(f'found it under "{key}"' in note for note in evaluation["notes"])


def test_bulk_scoring_rejects_records_with_misspelled_date_key(model_file, tmp_path):
    path = tmp_path / "records.jsonl"
    path.write_text(
        "\n".join(map(json.dumps, [SAMPLE, SAMPLE_WITHOUT_DATE | {"dya": "2023-01-07"}]))
    )
    result = run_cli("predict", model_file, path)
    errors = pd.read_csv(io.StringIO(result.stdout))["error"]
    assert errors.isna().tolist() == [True, False]
    assert 'found it under "dya"' in errors[1]


def test_similarly_named_column_is_ignored_when_date_is_present(model_file):
    frame = pd.DataFrame([SAMPLE, SAMPLE, SAMPLE_WITHOUT_DATE]).assign(payday="2023-01-31")
    assert knnserve.load(model_file).predict_table(frame)["imputed"].tolist() == ["", "", "day"]


@pytest.mark.parametrize(
    "extra_columns",
    [
        {"note": "text", "count": 2023, "version": "1.2.10", "blank": None},
        {"shipped": "2023-01-07", "amount": 1.0},
        {"Shipped": "2023-01-07"},
        {"day": None, "timestamp": "2023-01-07"},
    ],
)
def test_other_columns_do_not_prevent_omitting_date(server, model_file, extra_columns):
    model, frame = knnserve.load(model_file), pd.DataFrame([SAMPLE_WITHOUT_DATE | extra_columns])
    (expected,) = model.predict([SAMPLE_WITHOUT_DATE])
    with knnserve.Client(server.url) as client:
        assert [*model.predict(frame), *client.predict(frame)] == [expected] * 2
    (result,) = server.client.post("/predict", content=frame.to_csv(), headers=CSV_HEADERS).json()
    assert (result["prediction"], result["imputed"]) == (expected, ["day"])


def test_omitted_date_is_rejected_where_response_has_only_predictions(server):
    for response in (
        *post_mlflow_and_v1(server, [SAMPLE_WITHOUT_DATE]),
        post_v2(server, SAMPLE_WITHOUT_DATE),
    ):
        assert response.status_code == 400
        assert "day" in response.text and "send it as null" in response.text
    with pytest.raises(grpc.RpcError, match="send it as null"):
        call_grpc(server, SAMPLE_WITHOUT_DATE)
    response = server.client.post(
        "/invocations", json={"dataframe_records": [SAMPLE, SAMPLE_WITHOUT_DATE]}
    )
    assert response.json()["message"].startswith('row 1, feature "day"')


def test_omitted_date_is_accepted_where_each_sample_reports_it(server):
    response = server.client.post(
        "/v1/models/table:explain", json={"instances": [SAMPLE_WITHOUT_DATE]}
    )
    assert response.json()["explanations"][0]["imputed"] == ["day"]
    assert post_v2(server, SAMPLE_WITHOUT_DATE, ["imputed"]).json()["outputs"][0]["data"] == [
        0,
        1,
        0,
    ]
    assert call_grpc(server, SAMPLE_WITHOUT_DATE, ["imputed"]).raw_output_contents == [
        bytes([0, 1, 0])
    ]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, {}),
        ({"size": -1.0}, {}),
        ({"size": None}, {"imputed": ["size"]}),
        ({"day": "", "shop": "nort"}, {"imputed": ["day"], "unknown": ["shop"]}),
    ],
)
def test_every_protocol_reports_substituted_values(server, model_file, overrides, expected):
    sample = SAMPLE | overrides
    predictions = knnserve.load(model_file).predict([SAMPLE, sample]).tolist()
    for response in post_mlflow_and_v1(server, [SAMPLE, sample]):
        assert response.json() == {"predictions": predictions} | expected
    http_parameters = post_v2(server, sample).json().get("parameters", {})
    assert {key: json.loads(text) for key, text in http_parameters.items()} == expected
    grpc_parameters = call_grpc(server, sample).parameters
    assert {
        key: parameter.string_param for key, parameter in grpc_parameters.items()
    } == http_parameters


def test_streamed_response_reports_imputation(server):
    samples = [SAMPLE] * 7_000 + [SAMPLE | {"day": None}]
    body = server.client.post("/invocations", json={"instances": samples}).json()
    assert (len(body["predictions"]), body["imputed"]) == (len(samples), ["day"])
